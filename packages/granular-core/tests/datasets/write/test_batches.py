"""`append_batch` against `append`."""

import errno
import itertools
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import granular
from bagfile.storage.outputs import LocalOutput

EDGES = st.builds(
    lambda bits, sign, off: sign * 2**bits + off,
    st.sampled_from([7, 15, 31, 55, 63]),
    st.sampled_from([1, -1]),
    st.integers(-1, 1),
)
VALUES = {
    "int": st.integers(-300, 300) | EDGES,
    "i64": st.integers(-(2**63), 2**63 - 1),
    "u64": st.integers(0, 2**64 - 1),
    "float": st.floats() | st.integers(0, 3),
    "bool": st.booleans(),
    "utf8": st.text(max_size=4),
    "bytes": st.binary(max_size=4) | st.just(bytes(5000)),
    "msgpack": st.lists(st.integers(0, 9), max_size=2),
}
ARRAYS = st.builds(
    arrays.arrays,
    st.sampled_from(["<i4", ">i2", "f4", "?", "U2", "M8[s]"]),
    st.sampled_from([(), (0,), (2, 3), st.integers(0, 200), st.tuples(*[st.integers(0, 2)] * 2)]),
)


@st.composite
def tables(draw):
    spec, columns, length = {}, {}, draw(st.integers(0, 12))
    for key in "abc"[: draw(st.integers(1, 3))]:
        base = draw(st.sampled_from([*VALUES, "array", "array"]))
        values = draw(ARRAYS) if base == "array" else VALUES[base]
        suffix = draw(st.sampled_from(["", "", "?", "[]", "?[]", "[]?"]))
        for part in suffix.replace("[]", "*"):
            values = st.none() | values if part == "?" else st.lists(values, max_size=3)
        spec[key] = base + suffix
        columns[key] = draw(st.lists(values, min_size=length, max_size=length))
    return spec, columns


def files(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


@settings(max_examples=60, deadline=None)
@given(
    tables(),
    st.sampled_from([{}, {}, {"shardlen": 5}, {"shardsize": 100}, {"shardsize": 250}]),
    st.lists(st.integers(0, 12), max_size=3),
    st.sampled_from(["lists", "take", "ragged"]),
)
def test_batches_write_the_bytes_that_append_does(table, limits, cuts, form):
    (spec, columns), length = table, len(table[1]["a"])
    kind = granular.ShardedDatasetWriter if limits else granular.DatasetWriter
    rows = [{key: columns[key][index] for key in spec} for index in range(length)]
    with tempfile.TemporaryDirectory() as temporary:
        singly, batched = Path(temporary, "singly"), Path(temporary, "batched")
        with kind(singly, spec, **limits) as writer:
            for row in rows:
                writer.append(row)
        edges = sorted(min(cut, length) for cut in [0, *cuts, length])
        with granular.open(singly) as reader, kind(batched, spec, **limits) as writer:
            for start, stop in itertools.pairwise(edges):
                batch = {key: column[start:stop] for key, column in columns.items()}
                # A column of 0-d arrays has NumPy scalars for items, which may have another dtype.
                plain = not any(t.startswith("array") for t in spec.values()) or all(
                    "shape=()" not in describe(column) for column in columns.values()
                )
                if form != "lists" and plain:
                    batch = reader.take(range(start, stop), ragged=spec if form == "ragged" else ())
                if stop - start == 1 and not limits:
                    writer.append(rows[start], flush=False)
                else:
                    assert writer.append_batch(batch) == start
        assert files(batched) == files(singly)


def describe(value):
    if isinstance(value, list):
        return "".join(map(describe, value))
    return f"shape={getattr(value, 'shape', None)}"


@pytest.mark.parametrize(
    ("type_name", "column"),
    [
        ("int", np.array([1.5, 2.0])),
        ("int", np.ma.array([1, 2], mask=[0, 1])),
        ("i64", np.array([1, 2**63], np.uint64)),
        ("u64", np.array([1, -1])),
        ("u64", [1, -1]),
        ("float", np.array([1, 2**53 + 1])),
        ("bool", np.array([1, 2])),
        ("utf8", "ab"),
        ("utf8", ["a", b"b"]),
        ("utf8[]", ["a", "b"]),
        ("bytes", [b"a", np.zeros(2, np.uint8)]),
        ("array", np.array([[None], [None]])),
        ("int?", [None, "1"]),
    ],
)
def test_a_refused_value_adds_nothing(tmp_path, type_name, column):
    with granular.DatasetWriter(tmp_path, {"a": "int", "z": type_name}) as writer:
        with pytest.raises((TypeError, ValueError, OverflowError), match="the key 'z'"):
            writer.append_batch({"a": [1, 2], "z": column})
        assert len(writer) == 0


def test_columns_must_fit_the_spec_and_each_other(tmp_path):
    with granular.DatasetWriter(tmp_path, {"a": "int", "b": "int"}) as writer:
        with pytest.raises(ValueError, match="one length"):
            writer.append_batch({"a": [1, 2], "b": [1]})
        with pytest.raises(ValueError, match=r"Missing: \['b'\]"):
            writer.append_batch({"a": [1]})
    with pytest.raises(ValueError, match="closed"):
        writer.append_batch({"a": [1], "b": [1]})


@pytest.mark.parametrize("failing", range(4))
@pytest.mark.parametrize("type_name", ["int[]", "msgpack"])
def test_a_writer_goes_on_after_a_full_disk(tmp_path, monkeypatch, failing, type_name):
    write, calls = LocalOutput.write, iter(range(99))

    def fail_once(self, data, offset):
        if next(calls) == failing:
            raise OSError(errno.ENOSPC, "full")
        write(self, data, offset)

    with granular.DatasetWriter(tmp_path, {"a": type_name, "b": "int"}) as writer:
        writer.append({"a": [1], "b": 1})
        monkeypatch.setattr(LocalOutput, "write", fail_once)
        with pytest.raises(OSError, match="full"):
            writer.append_batch({"a": [[2, 2], []], "b": [2, 2]})
        assert writer.append_batch({"a": [[3]], "b": [3]}) == 1
        writer.append({"a": [4], "b": 4})
    assert granular.open(tmp_path)[:] == {"a": [[1], [3], [4]], "b": [1, 3, 4]}
