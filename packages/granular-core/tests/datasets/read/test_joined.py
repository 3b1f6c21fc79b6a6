"""Readers that add the columns of one dataset to those of another."""

import pickle

import numpy as np
import pytest

import granular

BASE = {"n": "int", "text": "utf8", "ids": "int[]"}
EXTRA = {"text": "bytes", "x": "array"}


@pytest.fixture
def parts(tmp_path, write, make_datapoints):
    base, extra = make_datapoints(BASE, 11), make_datapoints(EXTRA, 11, seed=1)
    write(tmp_path / "base", BASE, base, shardlen=4)
    write(tmp_path / "extra", EXTRA, extra)
    return tmp_path / "base", tmp_path / "extra", [a | b for a, b in zip(base, extra, strict=True)]


def test_join_adds_and_replaces_columns(parts, plain):
    base, extra, data = parts
    reader = granular.join(base, granular.open(extra))
    for shard in base.iterdir():  # The replaced column is never read.
        (shard / "text.bag").write_bytes(b"")
    assert (len(reader), reader.spec) == (11, BASE | EXTRA)
    assert plain(list(reader)) == plain(data)
    assert reader[2:5, {"ids": slice(1, None), "text": True}] == {
        "ids": [datapoint["ids"][1:] for datapoint in data[2:5]],
        "text": [datapoint["text"] for datapoint in data[2:5]],
    }
    assert reader.available(3) == dict.fromkeys(reader.spec, True) | {
        "ids": range(len(data[3]["ids"]))
    }
    assert plain(reader[3, {"x": np.s_[:, 0]}]) == plain({"x": data[3]["x"][:, 0]})


@pytest.mark.parametrize("executor", ["inline", "process"])
def test_a_joined_reader_loads(parts, plain, executor):
    base, extra, data = parts
    reader = granular.join(granular.join(base), extra)
    (batch,) = granular.Loader(reader, 11, ragged=["x", "ids"], executor=executor, workers=1)
    assert batch["n"].tolist() == [datapoint["n"] for datapoint in data]
    assert plain(list(batch["x"])) == plain([datapoint["x"] for datapoint in data])


def test_closing_a_join_leaves_its_parts_and_copies_open(parts, plain):
    base, extra, data = parts
    part = granular.open(base)
    with granular.join(part, extra) as reader:
        copies = reader.copy(), pickle.loads(pickle.dumps(reader))
    with pytest.raises(ValueError, match="closed"):
        reader[0]
    assert part[0]["n"] == data[0]["n"]
    part.close()
    assert [plain(copy[10]) for copy in copies] == [plain(data[10])] * 2


def test_join_needs_equal_lengths(parts):
    with pytest.raises(ValueError, match=r"\[11, 4\]"):
        granular.join(parts[0], parts[0] / "000000")


@pytest.mark.parametrize(
    ("type_name", "make"),
    [("int", int), ("utf8", str), ("array", lambda n: np.array([n, np.nan][: 1 + n % 2]))],
)
def test_matching_on_a_key(tmp_path, type_name, make):
    ids = [*range(5000)]
    for name, order in ("a", ids), ("b", ids), ("c", [*ids[:-2], 4999, 4998]):
        with granular.DatasetWriter(tmp_path / name, {"id": type_name, name: "int"}) as writer:
            writer.append_batch({"id": [*map(make, order)], name: order})
    assert granular.join(tmp_path / "a", tmp_path / "b", on="id")[7, ("a", "b")] == {"a": 7, "b": 7}
    with pytest.raises(ValueError, match=r"datapoint 4998 .* dataset 2"):
        granular.join(tmp_path / "a", tmp_path / "b", tmp_path / "c", on="id")
    with pytest.raises(KeyError, match="Dataset 1 of the join has no key 'a'"):
        granular.join(tmp_path / "a", tmp_path / "b", on=["id", "a"])
