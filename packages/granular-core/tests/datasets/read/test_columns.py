"""Batches, lengths and decoding, a key at a time."""

import cloudpickle
import numpy as np
import pytest

import granular
from granular import CorruptBagError, DatasetReader, Ragged


def test_take_gives_arrays_where_records_agree(tmp_path, write):
    spec = {"n": "int", "even": "array", "uneven": "array", "ids": "int[]"}
    data = [
        {"n": i, "even": np.full(2, i), "uneven": np.arange(i), "ids": range(i)} for i in range(4)
    ]
    reader = granular.open(write(tmp_path, spec, data, shardlen=3))
    batch = reader.take([3, 0, 1])
    assert batch["n"].tolist() == [3, 0, 1] and batch["even"].tolist() == [[3, 3], [0, 0], [1, 1]]
    assert type(batch["uneven"]) is list and batch["ids"] == [[0, 1, 2], [], [0]]
    batch = reader.take([3, 0, 1], ("even", "uneven", "ids"), ragged=["even", "uneven", "ids"])
    assert all(isinstance(column, Ragged) for column in batch.values())
    assert batch["ids"].padded(9).tolist() == [[0, 1, 2], [9, 9, 9], [0, 9, 9]]
    assert batch["uneven"].padded(9).tolist() == batch["ids"].padded(9).tolist()
    assert reader.take([0], ragged=["ids"])["ids"].shapes.tolist() == [[0]]


def test_own_codecs_and_raw_bytes(tmp_path, write):
    encoders = {"shout": lambda text: bytearray(text.upper(), "ascii")}
    write(tmp_path / "own", {"a": "shout[]"}, [{"a": iter(["hi"])}], encoders=encoders)
    reader = DatasetReader(tmp_path / "own", {"shout": lambda data: data.decode() + "!"})
    assert reader.custom_decoders
    assert cloudpickle.loads(cloudpickle.dumps(reader)).take([0]) == {"a": [["HI!"]]}
    assert DatasetReader(tmp_path / "own", None)[0] == {"a": [b"HI"]}
    with pytest.raises(KeyError, match=r"key 'a'.*'shout'.*Installed: .*utf8"):
        DatasetReader(tmp_path / "own")
    write(tmp_path / "raw", {"a": "utf8"}, [{"a": b"hi"}], encoders=None)
    assert DatasetReader(tmp_path / "raw")[0] == {"a": "hi"}


def test_a_failing_decoder_is_traced_to_its_record(tmp_path, write):
    write(tmp_path, {"a": "utf8"}, [{"a": b"ok"}, {"a": b"\xff"}], encoders=None)
    with pytest.raises(CorruptBagError, match=r"Datapoint 1, key 'a'.*record 1 of .*a\.bag"):
        DatasetReader(tmp_path).take([0, 1])
    with pytest.raises(ZeroDivisionError, match=r"record 1 of .*key 'a'"):
        DatasetReader(tmp_path, {"utf8": lambda data: 1 / (len(data) - 1)})[:]


def test_limits_name_the_datapoint(tmp_path, write, monkeypatch):
    write(tmp_path, {"a": "bytes"}, [{"a": b""}, {"a": bytes(200_000)}])
    monkeypatch.setenv("GRANULAR_MAX_RECORD_BYTES", "100000")
    with pytest.raises(granular.LimitError, match="Datapoint 1, key 'a'"):
        granular.open(tmp_path).take([0, 1])
    with pytest.raises(granular.LimitError, match="key 'a'"):
        write(tmp_path, {"a": "bytes"}, [{"a": bytes(200_000)}], append=True)


@pytest.mark.parametrize("key", ["ids", "x", "text", "blob", "wide"])
def test_lengths_are_those_of_the_values(anywhere, write, make_datapoints, key):
    spec = {"ids": "int[]", "x": "array", "text": "utf8", "blob": "bytes"}
    shapes = [(0,), (127, 1), (128,), (300, 2), (70_000,)]
    data = [
        {**datapoint, "wide": np.zeros(shapes[index % 5], ["u1", "c16", "?"][index % 3])}
        for index, datapoint in enumerate(make_datapoints(spec, 10))
    ]
    reader = granular.join(write(anywhere, {**spec, "wide": "array"}, data, shardlen=4))
    order = [9, 0, 3, 3, 4, 7, 1]
    assert reader.lengths(order, key).tolist() == [len(data[index][key]) for index in order]
    assert reader.lengths([], key).tolist() == []


@pytest.mark.parametrize(("kind", "value"), [("int", 1), ("array", np.zeros(())), ("tree", {})])
def test_some_values_have_no_length(tmp_path, write, kind, value):
    with pytest.raises(TypeError, match="'a' has no length"):
        granular.open(write(tmp_path, {"a": kind}, [{"a": value}])).lengths([0], "a")


def test_a_large_take_of_small_rows_across_shards(tmp_path, write):
    vectors = np.random.default_rng(0).random((5000, 32), np.float32)
    data = [{"n": n, "x": vector} for n, vector in enumerate(vectors)]
    data[-1]["x"] = vectors[-1].view(np.int32)  # The same size, but another header.
    reader = granular.open(write(tmp_path, {"n": "int", "x": "array"}, data, shardlen=700))
    order = np.random.default_rng(1).permutation(4999)
    batch = reader.take(order)
    assert (batch["n"] == order).all() and (batch["x"] == vectors[order]).all()
    assert [x.dtype for x in reader.take([*order, -1])["x"][-2:]] == [np.float32, np.int32]


@pytest.mark.parametrize("dtype", ["u1", "<i4", ">f8"])
def test_a_large_take_of_uneven_vectors(tmp_path, write, dtype):
    rng = np.random.default_rng(0)
    rows = [rng.integers(0, 99, size).astype(dtype) for size in rng.integers(0, 400, 2000)]
    rows.append(np.zeros(5, "<u4"))
    reader = granular.open(write(tmp_path, {"x": "array"}, [{"x": x} for x in rows], shardlen=700))
    order = rng.permutation(2000)
    found = reader.take(order, ragged=["x"])["x"]
    assert found.dtype == dtype and found.shapes[:, 0].tolist() == [len(rows[i]) for i in order]
    assert found.values.tobytes() == b"".join(rows[i].tobytes() for i in order)
    assert reader.take([*order, -1], ragged=["x"])["x"][-1].dtype == "<u4"


def test_records_whose_sizes_only_average_out_are_not_taken_for_even(tmp_path, write):
    blobs = [b"ab"] * 1200 + [b"a", b"abc"]
    reader = granular.open(write(tmp_path, {"x": "bytes"}, [{"x": x} for x in blobs], shardlen=700))
    assert reader[:]["x"] == reader[:]["x"] == blobs
