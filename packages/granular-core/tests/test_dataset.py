import json
import pickle
import random
import shutil
import threading

import cloudpickle
import msgpack
import numpy as np
import pytest

import granular
from granular import CorruptBagError, DatasetReader, DatasetWriter, Ragged

COLUMNS = {"n": "int", "text": "utf8", "meta": "msgpack", "x": "array"}
SEQUENCES = {**COLUMNS, "words": "utf8[]", "ids": "int[]", "steps": "array[]"}


@pytest.mark.parametrize("spec", [COLUMNS, SEQUENCES], ids=["columns", "refs"])
@pytest.mark.parametrize("options", [{}, {"shardlen": 7}, {"shardsize": 900}], ids=str)
@pytest.mark.parametrize("count", [0, 1, 40])
def test_agrees_with_a_list_of_dicts(anywhere, write, make_datapoints, plain, spec, options, count):
    data = make_datapoints(spec, count)
    with granular.open(write(anywhere, spec, data, **options)) as reader:
        assert (len(reader), reader.spec) == (count, spec)
        assert plain(list(reader)) == plain(data)
        order = random.Random(0).choices(range(-count, count), k=count)
        lists = {key: [data[i][key] for i in order] for key in spec}
        assert plain(reader[order]) == plain(lists)
        assert plain(reader[3:99:2]) == plain({k: [d[k] for d in data[3:99:2]] for k in spec})
        columns = reader.take(order, ragged=["x"])
        columns.update(n=np.array(columns["n"]).tolist(), x=list(columns["x"]))
        assert plain(columns) == plain(lists)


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


def test_cached_keys_need_no_file(tmp_path, write):
    write(tmp_path, {"a": "int[]", "none": "int[]"}, [{"a": [1, 2], "none": []}])
    with pytest.raises(KeyError, match="no key 'b'"):
        DatasetReader(tmp_path, cache_keys=["b"])
    reader = DatasetReader(tmp_path, cache_keys=["a", "none", "refs"])
    for path in tmp_path.iterdir():
        path.write_bytes(b"")
    assert reader[0] == {"a": [1, 2], "none": []}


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


def test_parallel_decodes_keys_at_the_same_time(tmp_path, write):
    write(tmp_path, {"a": "bytes", "b": "bytes"}, [{"a": b"", "b": b""}])
    barrier = threading.Barrier(2, timeout=30)

    def decode(_):
        barrier.wait()
        return threading.current_thread().name[:4]

    with DatasetReader(tmp_path, {"bytes": decode}, parallel=True, pool_name="mine") as reader:
        assert reader[0] == {"a": "mine", "b": "mine"}
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("mine")]


def test_readers_pickle_and_copies_are_independent(anywhere, write, make_datapoints, plain):
    data = make_datapoints(SEQUENCES, 5)
    reader = granular.open(write(anywhere, SEQUENCES, data, shardlen=2), cache_keys=["text"])
    reader.copy().close()
    again = pickle.loads(pickle.dumps(reader.copy()))
    reader.close()
    assert plain(list(again)) == plain(data)
    with pytest.raises(ValueError, match="closed"):
        reader[0]


@pytest.mark.parametrize(
    ("spec", "layout", "files"),
    [
        ({"a": "int"}, None, {"a.bag", "a.idx"}),
        ({"a": "int"}, "refs", {"a.bag", "refs.bag"}),
        ({"refs": "int"}, None, {"refs.bag", "refs.idx"}),
        ({"b": "int[]", "a": "int"}, None, {"a.bag", "b.bag", "refs.bag"}),
    ],
)
def test_files_and_sizes(tmp_path, make_datapoints, spec, layout, files):
    data = make_datapoints(spec, 9)
    with DatasetWriter(tmp_path, spec, layout=layout, checksums=False) as writer:
        assert [writer.append(d, flush=i < 4) for i, d in enumerate(data)] == list(range(9))
        size = writer.size
    assert {path.name for path in tmp_path.iterdir()} == files | {"spec.json"}
    assert list(json.loads((tmp_path / "spec.json").read_text()).items()) == sorted(spec.items())
    reader = DatasetReader(tmp_path)
    assert size == writer.size == reader.size == sum((tmp_path / f).stat().st_size for f in files)
    assert list(reader) == data


@pytest.mark.parametrize("spec", [{"a": "int", "b": "utf8"}, {"a": "int[]", "b": "utf8"}])
def test_a_failed_append_changes_nothing(tmp_path, make_datapoints, spec):
    first, second = make_datapoints(spec, 2)
    with pytest.raises(TypeError, match="key 'b'"), DatasetWriter(tmp_path, spec) as writer:
        writer.append(first, flush=False)
        with pytest.raises(ValueError, match=r"Missing: \['b'\]. Extra: \['c'\]"):
            writer.append({"a": first["a"], "c": 1})
        with pytest.raises(TypeError, match="dict"):
            writer.append([1, 2])
        with pytest.raises(TypeError, match="key 'b'"):
            writer.append({**first, "b": 5})
        assert writer.append(second, flush=False) == 1
        writer.append({**first, "b": 5})
    assert list(DatasetReader(tmp_path, strict=False)) == [first, second]


@pytest.mark.parametrize("value", ["word", b"word"])
def test_a_string_is_not_a_sequence(tmp_path, write, value):
    with pytest.raises(TypeError, match=r"key 'a'.*expected a sequence"):
        write(tmp_path, {"a": "utf8[]"}, [{"a": value}])


def test_unusual_keys_are_stored(tmp_path, write):
    keys = ["Foo", "1a", "a.b", "a", "spec", "a.bag", "größe", "a b", "writer", "$(x)"]
    datapoint = {key: index for index, key in enumerate(keys)}
    assert DatasetReader(write(tmp_path, dict.fromkeys(keys, "int"), [datapoint]))[0] == datapoint


@pytest.mark.parametrize("kind", [DatasetWriter, granular.ShardedDatasetWriter])
@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ({"a/b": "int"}, "'a/b'"),
        ({"": "int"}, "''"),
        ({"x" * 300: "int"}, "200 bytes"),
        ({"a": "int", "A": "int"}, "'a' and 'A'"),
        ({"refs": "int[]"}, "'refs'"),
        ({"Refs": "int[]"}, "'Refs'"),
        ({"a": "nope"}, "'nope'"),
        ({"a": int}, "type names"),
        ({}, "one or more"),
    ],
)
def test_a_bad_spec_is_refused_before_any_file_is_made(tmp_path, kind, spec, message):
    with pytest.raises((TypeError, ValueError), match=message):
        kind(tmp_path / "data", spec)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("text", ['{"../secret": "bytes"}', '["a"]', '{"a": 1}', '{"a"', ""])
def test_a_bad_spec_file_is_named(tmp_path, text):
    (tmp_path / "spec.json").write_text(text)
    with pytest.raises(CorruptBagError, match=r"spec\.json"):
        granular.open(tmp_path)


@pytest.mark.parametrize("spec", [COLUMNS, SEQUENCES], ids=["columns", "refs"])
def test_appending_while_others_read(tmp_path, write, make_datapoints, plain, spec):
    data = make_datapoints(spec, 9)
    readers = [DatasetReader(write(tmp_path, spec, data[:3]))]
    with DatasetWriter(tmp_path, spec, append=True) as writer:
        with pytest.raises(granular.BagLockedError):
            DatasetWriter(tmp_path, spec, append=True)
        for datapoint in data[3:]:
            writer.append(datapoint)
            readers.append(DatasetReader(tmp_path))
    assert [plain(list(reader)) for reader in readers] == [plain(data[:n]) for n in range(3, 10)]


def test_a_writer_refuses_what_it_cannot_continue(tmp_path, write):
    write(tmp_path, {"a": "int"}, [{"a": 1}])
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(ValueError, match=r"key 'a' is 'utf8' in your spec, but 'int'"):
        DatasetWriter(tmp_path, {"a": "utf8"})
    with pytest.raises(ValueError, match="layout"):
        DatasetWriter(tmp_path, {"a": "int"}, layout="refs", append=True)
    with pytest.raises(FileExistsError, match="already has 1"):
        DatasetWriter(tmp_path, {"a": "int"}, append=False)
    with pytest.raises(ValueError, match="not sharded"):
        granular.ShardedDatasetWriter(tmp_path, {"a": "int"})
    assert before == {path: path.read_bytes() for path in tmp_path.iterdir()}
    (tmp_path / "spec.json").unlink()
    with pytest.raises(FileExistsError, match=r"no spec\.json"):
        DatasetWriter(tmp_path, {"a": "utf8"})


def test_a_column_that_another_program_pushed_ahead(tmp_path, write):
    spec = {"a": "utf8", "b": "utf8"}
    write(tmp_path, spec, [{"a": "0", "b": "0"}])
    with granular.BagWriter(tmp_path / "a.bag", append=True) as column:
        column.append(b"1")
        column.append(b"2")
    ahead = granular.BagReader(tmp_path / "a.bag")
    with pytest.warns(UserWarning, match="different numbers of records"):
        assert len(DatasetReader(tmp_path)) == 1
    with DatasetWriter(tmp_path, spec, append=True) as writer:
        assert writer.append({"a": "1", "b": "1"}) == 1
        with pytest.raises(ValueError, match="Record mismatch"):
            writer.append({"a": "x", "b": "x"}, flush=False)
    write(tmp_path, spec, [{"a": "x", "b": "x"}], append=True, repair=True)
    assert DatasetReader(tmp_path)[:] == {"a": ["0", "1", "x"], "b": ["0", "1", "x"]}
    assert ahead[:] == [b"0", b"1", b"2"]


def with_refs(folder, write, *references):
    write(
        folder, {"a": "int", "b": "int[]"}, [{"a": i, "b": [i]} for i in range(3)], checksums=False
    )
    (folder / "refs.bag").unlink()
    with granular.BagWriter(folder / "refs.bag", version=2) as refs:
        for reference in references:
            refs.append(msgpack.packb(reference))
    return DatasetReader(folder)


def test_references_are_followed(tmp_path, write):
    reader = with_refs(tmp_path, write, [2, []], [0, [1, 2]])
    assert reader[:] == {"a": [2, 0], "b": [[], [1, 2]]}
    assert reader[1] == {"a": 0, "b": [1, 2]}


@pytest.mark.parametrize(
    "reference", [[3, []], [-1, []], [0, [0, 2**40]], [0, [2, -1]], [0], [0.0, []], [0, 1], "ab"]
)
def test_bad_references_are_refused(tmp_path, write, reference):
    reader = with_refs(tmp_path, write, [0, []], reference)
    for index in 1, [0, 1]:
        with pytest.raises(CorruptBagError, match=r"Datapoint 1, record 1 of .*refs\.bag"):
            reader[index]


@pytest.mark.parametrize("name", ["a.bag", "a.idx"])
def test_a_missing_file_is_named(tmp_path, write, name):
    (write(tmp_path, {"a": "int"}, [{"a": 1}]) / name).unlink()
    for attempt in granular.open, lambda path: DatasetWriter(path, {"a": "int"}, append=True):
        with pytest.raises(FileNotFoundError, match=name):
            attempt(tmp_path)


def test_a_cut_index_does_not_make_a_writer_cut_the_other_keys(tmp_path, write):
    spec = {"a": "i64", "b": "utf8"}
    write(tmp_path, spec, [{"a": n, "b": str(n)} for n in range(500)], checksums=False)
    (tmp_path / "a.idx").write_bytes((tmp_path / "a.idx").read_bytes()[:803])
    DatasetWriter(tmp_path, spec, append=True).close()
    assert len(granular.BagReader(tmp_path / "b.bag")) == 500


def test_a_reader_does_not_mix_old_data_with_a_rewrite(tmp_path, write):
    spec = {"x": "i64", "y": "i64"}
    reader = granular.open(write(tmp_path / "data", spec, [{"x": 0, "y": 0}]))
    assert reader[0, "x"] == {"x": 0}
    shutil.rmtree(tmp_path / "data")
    write(tmp_path / "data", spec, [{"x": 1, "y": 1}])
    with pytest.raises(CorruptBagError, match=r"y\.bag no longer starts with"):
        reader[0]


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
