"""Masks pick keys, windows of sequences and parts of arrays."""

import numpy as np
import pytest

import granular
from granular import DatasetReader


def test_masks_and_windows_follow_list_slicing(anywhere, write, make_datapoints):
    spec = {"n": "int", "ids": "int[]"}
    data = make_datapoints(spec, 12)
    reader = granular.open(write(anywhere, spec, data, shardlen=5))
    ends = None, -2, 0, 1, 4, 9
    for window in (slice(a, b, c) for a in ends for b in ends for c in (None, 2, -1)):
        wanted = [datapoint["ids"][window] for datapoint in data]
        assert reader[:, {"ids": window}] == {"ids": wanted}
        assert reader[7, {"ids": window, "n": False}] == {"ids": wanted[7]}
    for index, datapoint in enumerate(data):
        available = reader.available(index)
        assert available == {"ids": range(len(datapoint["ids"])), "n": True}
        assert reader[index, available] == datapoint
        assert reader[index, {"ids": range(1, 3)}] == {"ids": datapoint["ids"][1:3]}
        assert reader[index, ("n",)] == reader[index, "n"] == {"n": datapoint["n"]}
    assert reader[0, {}] == reader[0, ()] == {}


@pytest.mark.parametrize(
    ("index", "error", "message"),
    [
        (2, IndexError, "Index 2 .* length 2"),
        ((0, {"n": 12}), TypeError, "'n'"),
        ((0, {"n": range(1)}), TypeError, "'n'"),
        ((0, {"ids": range(-1, 1)}), IndexError, "negative"),
        ((0, ("nope",)), KeyError, "no key 'nope'"),
        ((0, 1), TypeError, "tuple of keys"),
        ((0, 1, 1), TypeError, "mask"),
        ("n", TypeError, "integer"),
    ],
)
def test_bad_selections_say_what_is_wrong(tmp_path, write, index, error, message):
    write(tmp_path, {"n": "int", "ids": "int[]"}, [{"n": 1, "ids": [1]}] * 2)
    with pytest.raises(error, match=message):
        DatasetReader(tmp_path)[index]


def test_a_part_of_an_array(tmp_path, write):
    volumes = [np.arange(12 * n).reshape(n, 3, 4) for n in (2, 5)]
    reader = granular.open(write(tmp_path, {"x": "array"}, [{"x": x} for x in volumes]))
    for index in np.s_[1:], np.s_[1, :, ::2], np.s_[..., np.int64(-1)]:
        np.testing.assert_equal(reader[1, {"x": index}], {"x": volumes[1][index]})
        np.testing.assert_equal(reader[:, {"x": index}], {"x": [x[index] for x in volumes]})
    assert reader.take([0, 1], {"x": np.s_[:2]})["x"].shape == (2, 2, 3, 4)
    with pytest.raises(IndexError, match="key 'x'"):
        reader[0, {"x": (2,)}]
    with pytest.raises(TypeError, match="integers, slices"):
        reader[0, {"x": ([0, 1],)}]


def test_a_range_of_a_sequence_is_one_read(memory_path, write):
    frames = [bytes([index]) * 3000 for index in range(100)]
    write(memory_path, {"frames": "bytes[]", "n": "int"}, [{"frames": frames, "n": 1}] * 2)
    reader = DatasetReader(memory_path, cache_keys=["n"])
    reader[0]
    memory_path.reads.clear()
    assert reader[1, {"frames": range(20, 60), "n": True}] == {"frames": frames[20:60], "n": 1}
    assert memory_path.reads == ["frames.bag"]
    reader = DatasetReader(memory_path, cache_index=False)
    reader[0]
    memory_path.reads.clear()
    assert reader[1, {"n": True}] == {"n": 1}
    assert {"refs.bag", "n.bag"} == set(memory_path.reads)


def test_a_window_for_each_row(anywhere, write, make_datapoints, plain):
    spec = {"ids": "int[]", "x": "array"}
    data = make_datapoints(spec, 30)
    reader = granular.open(write(anywhere, spec, data, shardlen=7))
    spans = np.random.default_rng(0).integers(0, 6, (30, 2))
    found = reader.take(range(30), dict.fromkeys(spec, spans))
    for key in spec:
        wanted = [row[key][start:stop] for row, (start, stop) in zip(data, spans, strict=True)]
        assert plain(list(found[key])) == plain(wanted)
    for bad in spans[1:], -spans, spans / 2:
        with pytest.raises(ValueError, match=r"'ids' must be a \(30, 2\) array"):
            reader.take(range(30), {"ids": bad})
    assert plain(reader.__getitems__([4, 2])) == plain([data[4], data[2]])


@pytest.mark.parametrize("inner", [(), (2,), (0,), (2, 3)])
@pytest.mark.parametrize("dtype", ["u2", ">f4", "?", "M8[s]"])
def test_each_row_may_have_its_own_window_into_an_array(tmp_path, write, plain, dtype, inner):
    rng = np.random.default_rng(0)
    arrays = [rng.integers(0, 9, (size, *inner)).astype(dtype) for size in (300, 0, 7, 40_000)]
    reader = granular.open(write(tmp_path / "d", {"x": "array"}, [{"x": x} for x in arrays]))
    rows = rng.integers(0, 4, 300)
    spans = rng.integers(0, 12, (300, 2))
    expected = [arrays[row][start:stop] for row, (start, stop) in zip(rows, spans, strict=True)]
    assert plain(reader.take(rows, {"x": spans})["x"]) == plain(expected)
    assert plain(list(reader.take(rows, {"x": spans}, ragged="x")["x"])) == plain(expected)
    even = reader.take([0, 2], {"x": np.array([[9, 12], [4, 99]])})["x"]
    assert plain(even) == plain(np.stack([arrays[0][9:12], arrays[2][4:]], dtype=dtype))
