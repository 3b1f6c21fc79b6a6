"""What a tool sees of a dataset: its records in parts or in order, and their sizes."""

import os

import msgpack
import numpy as np
import pytest

import granular
from granular import CorruptBagError, UnfinishedError
from granular.datasets import StoredDataset, unfinished

COLUMNS = {"n": "int", "text": "utf8", "x": "array"}
SPECS = pytest.mark.parametrize("spec", [COLUMNS, {**COLUMNS, "ids": "int[]"}], ids=len)


def decoded(found):
    if hasattr(found, "at"):
        return [found.at(item).decode() for item in range(found.length)]
    return found.decode()


@SPECS
@pytest.mark.parametrize("options", [{}, {"shardlen": 4}], ids=str)
def test_agrees_with_a_list_of_dicts(anywhere, write, make_datapoints, plain, spec, options):
    data = make_datapoints(spec, 10)
    with StoredDataset.open(write(anywhere, spec, data, **options)) as stored:
        assert (stored.length, stored.spec) == (10, spec)
        assert len(stored.folders) == (3 if options else 1)
        assert stored.layout == ("refs" if "ids" in spec else "columns")
        assert stored.size("n") < stored.size() == granular.open(anywhere).size
        for index in 9, 0, 5, -2:
            found = {key: decoded(stored.find(index, key)) for key in spec}
            assert plain(found) == plain(data[index])
        rows = [dict(zip(spec, row, strict=True)) for row in stored.scan(spec)]
        assert plain(rows) == plain(data)
        assert list(stored.scan(["text"], raw=["text"])) == [(d["text"].encode(),) for d in data]
        lengths = stored.lengths("x", max_rows=100, max_bytes=1 << 20)
        assert lengths.values.tolist() == [len(datapoint["x"]) for datapoint in data]


def test_a_part_of_a_record_is_read_without_the_rest(tmp_path, write):
    array = np.arange(1 << 20, dtype="<i4").reshape(-1, 4)
    write(tmp_path, {"x": "array?"}, [{"x": array}, {"x": None}])
    with (tmp_path / "x.bag").open("r+b") as file:
        file.seek(2 << 20)
        file.write(b"damage")
    with StoredDataset.open(tmp_path) as stored:
        assert stored.find(1, "x").content is None
        value = stored.find(0, "x")
        dtype, shape, start = value.array_header()
        assert (value.base, dtype, shape) == ("array", array.dtype, array.shape)
        assert value.content.read(start + 16, start + 32) == array[1].tobytes()
        with pytest.raises(CorruptBagError, match=r"x\.bag"):
            value.decode()


def test_a_joined_reader_gives_the_part_that_has_the_key(tmp_path, write):
    write(tmp_path / "a", {"a": "int", "b": "int"}, [{"a": 1, "b": 2}])
    write(tmp_path / "b", {"b": "utf8"}, [{"b": "new"}])
    own = granular.open(tmp_path / "b", {"utf8": bytes.upper})
    with granular.join(tmp_path / "a", own) as reader, reader.stored("b") as stored:
        assert stored.folders == [tmp_path / "b"]
        assert stored.find(0, "b").decode() == b"NEW" and list(stored.scan(["b"])) == [(b"NEW",)]
        with pytest.raises(KeyError, match="no key 'c'"):
            reader.stored("c")
    with pytest.raises(ValueError, match="closed"):
        reader.stored("a")


def test_a_bad_index_or_key_is_named(tmp_path, write):
    stored = StoredDataset.open(write(tmp_path, {"a": "int"}, [{"a": 1}]))
    with pytest.raises(IndexError, match="length 1"):
        stored.find(1, "a")
    for call in stored.size, lambda key: stored.find(0, key), lambda key: list(stored.scan([key])):
        with pytest.raises(KeyError, match="no key 'b'"):
            call("b")


def test_a_bad_reference_spoils_only_its_datapoint(tmp_path, write):
    write(tmp_path, {"a": "int[]"}, [{"a": [n]} for n in range(5)], checksums=False)
    (tmp_path / "refs.bag").unlink()
    with granular.BagWriter(tmp_path / "refs.bag", version=2) as refs:
        for n in range(5):
            refs.append(msgpack.packb("?" if n == 3 else [[n, 1]]))
    with StoredDataset.open(tmp_path) as stored:
        assert decoded(stored.find(4, "a")) == [4]
        with pytest.raises(CorruptBagError, match="Datapoint 3"):
            stored.find(3, "a")
        with pytest.raises(CorruptBagError, match=r"Record 3 of .*refs\.bag"):
            list(stored.scan(["a"]))
    audit, kept = granular.datasets.DatasetAudit(tmp_path), []
    assert [damage.indices for damage in audit.check(keep=kept.append).damage] == [range(3, 4)]
    assert [granular.decoders["int"](row["a"][0]) for row in kept] == [0, 1, 2, 4]


def test_an_unfinished_dataset_says_why(tmp_path):
    with pytest.raises(KeyError), granular.DatasetWriter(tmp_path, {"a": "int"}) as writer:
        writer.append({"a": 1})
        assert unfinished(tmp_path) is None and "at work" in unfinished(tmp_path, at_work=True)
        raise KeyError
    assert "has not closed it" in unfinished(tmp_path)
    with pytest.raises(UnfinishedError):
        StoredDataset.open(tmp_path)
    assert StoredDataset.open(tmp_path, strict=False).length == 1


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="counts open files as Linux does")
def test_a_wide_table_keeps_few_files_open(tmp_path, write):
    datapoint = {f"key{n}": [n] for n in range(80)}
    write(tmp_path, dict.fromkeys(datapoint, "int[]"), [datapoint])
    before = len(os.listdir("/proc/self/fd"))
    with StoredDataset.open(tmp_path) as stored:
        assert {key: decoded(stored.find(0, key)) for key in datapoint} == datapoint
        assert len(os.listdir("/proc/self/fd")) < before + 60
    assert len(os.listdir("/proc/self/fd")) <= before
