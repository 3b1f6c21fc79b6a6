"""Readers as Arrow streams."""

import json

import numpy as np
import pytest

import granular

pa = pytest.importorskip("pyarrow")


def stream(path, monkeypatch, type_name, values, batch_bytes):
    monkeypatch.setattr("granular.interchange.batches.BATCH_BYTES", batch_bytes)
    with granular.DatasetWriter(path, {"a": type_name}) as writer:
        writer.append_batch({"a": values})
    table = pa.table(granular.open(path))
    table.validate(full=True)
    return table["a"]


def plain(value):
    if isinstance(value, list):
        return [*map(plain, value)]
    return value.tolist() if isinstance(value, np.ndarray) else value


@pytest.mark.parametrize("batch_bytes", [1, 1 << 20])
@pytest.mark.parametrize(
    ("type_name", "values"),
    [
        ("int", []),
        ("int", [1, -(2**63)]),
        ("int", [1, 2**70]),
        ("u64", [2**64 - 1]),
        ("float?", [None, 0.1]),
        ("bool", [True, False]),
        ("utf8[]", [[], ["a\0b", ""]]),
        ("bytes?[]", [[None], [b"a"]]),
        ("int[]?", [None, [], [1]]),
        ("array", [np.ones((2, 3), ">i2"), np.ones((0, 1), ">i2"), np.ones((2, 0), ">i2")]),
        ("array", [np.array(0.1, "f4")]),
        ("array?", [None, np.array([0.1]), None, np.array([1.0, 2.0])]),
        ("array[]", [[], [np.arange(2), np.arange(3)]]),
        ("array[]", [[]]),
        ("tree", [{"x": None, "y": []}, {"x": 1, "y": ["a"]}]),
        ("tree", [np.arange(2), np.arange(2)]),
        ("msgpack", [1, 0.5]),
    ],
)
def test_values_arrive_unchanged(tmp_path, monkeypatch, type_name, values, batch_bytes):
    column = stream(tmp_path, monkeypatch, type_name, values, batch_bytes)
    assert column.to_pylist() == plain(values)


@pytest.mark.parametrize("batch_bytes", [1, 1 << 20])
@pytest.mark.parametrize(
    ("type_name", "values"),
    [
        ("tree", [{"x": 1}, {"y": 2}]),
        ("msgpack", [1, "a"]),
        ("msgpack", [2**60 + 1, 0.5]),
        ("int", [1, 10**50]),
    ],
)
def test_values_of_no_one_type_are_json_text(tmp_path, monkeypatch, type_name, values, batch_bytes):
    column = stream(tmp_path, monkeypatch, type_name, values, batch_bytes)
    assert [*map(json.loads, column.to_pylist())] == values


def test_media_are_the_bytes_of_their_files(tmp_path):
    with granular.DatasetWriter(tmp_path, {"a": "jpg?"}, None) as writer:
        writer.append_batch({"a": [b"\0", b"\1file"]})
    assert pa.table(granular.open(tmp_path, None)).to_pydict() == {"a": [None, b"file"]}


@pytest.mark.parametrize("late", [np.ones(1, "f4"), np.ones((1, 1))])
def test_arrays_that_differ_from_the_first_are_refused(tmp_path, monkeypatch, late):
    with pytest.raises(ValueError, match="key 'a' differ in dtype or rank"):
        stream(tmp_path, monkeypatch, "array", [np.ones(1), late], 1)
