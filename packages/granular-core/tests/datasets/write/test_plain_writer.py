"""Writing a dataset in one folder, and continuing it."""

import json

import pytest

import granular
from granular import DatasetReader, DatasetWriter

COLUMNS = {"n": "int", "text": "utf8", "meta": "msgpack", "x": "array"}
SEQUENCES = {**COLUMNS, "words": "utf8[]", "ids": "int[]", "steps": "array[]"}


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
    with pytest.raises(ValueError, match=r"a\.bag holds .* from record 1 on.*repair=True"):
        DatasetWriter(tmp_path, spec, append=True)
    write(tmp_path, spec, [{"a": "x", "b": "x"}], append=True, repair=True)
    assert DatasetReader(tmp_path)[:] == {"a": ["0", "x"], "b": ["0", "x"]}
    assert ahead[:] == [b"0", b"1", b"2"]


def test_a_cut_index_does_not_make_a_writer_cut_the_other_keys(tmp_path, write):
    spec = {"a": "i64", "b": "utf8"}
    write(tmp_path, spec, [{"a": n, "b": str(n)} for n in range(500)], checksums=False)
    (tmp_path / "a.idx").write_bytes((tmp_path / "a.idx").read_bytes()[:803])
    with pytest.raises(ValueError, match=r"\.idx file is cut short"):
        DatasetWriter(tmp_path, spec, append=True)
    assert len(granular.BagReader(tmp_path / "b.bag")) == 500
