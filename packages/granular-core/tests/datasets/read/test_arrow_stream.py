"""Readers as Arrow streams."""

import json
import subprocess
import sys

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


SPEC = {"n": "int", "text": "utf8?", "words": "utf8[]", "tokens": "array", "blob": "bytes"}
ROWS = [
    {
        "n": n,
        "text": f"é{n}" if n % 3 else None,
        "words": ["w"] * (n % 4),
        "tokens": np.arange(n % 5, dtype="f2"),
        "blob": bytes([n]) * 300,
    }
    for n in range(50)
]


@pytest.fixture(params=["pyarrow", "duckdb", "polars"])
def rows_of(request):
    """A function that has a library read a stream."""
    library = pytest.importorskip(request.param)

    def duckdb(source):
        with library.connect(config={"autoinstall_known_extensions": False}) as connection:
            found = connection.sql("select * from source")
            return [dict(zip(found.columns, row, strict=True)) for row in found.fetchall()]

    return {
        "pyarrow": lambda source: pa.table(source).to_pylist(),
        "duckdb": duckdb,
        "polars": lambda source: library.DataFrame(source).to_dicts(),
    }[request.param]


def write(path, keys, shardlen):
    with granular.ShardedDatasetWriter(
        path, {k: SPEC[k] for k in keys}, shardlen=shardlen
    ) as writer:
        writer.extend({key: row[key] for key in keys} for row in ROWS)
    return path


def test_libraries_read_shards_and_joins(tmp_path, monkeypatch, rows_of):
    monkeypatch.setattr("granular.interchange.batches.BATCH_BYTES", 2000)
    wanted = [{key: plain(value) for key, value in row.items()} for row in ROWS]
    assert rows_of(granular.open(write(tmp_path / "all", SPEC, 7))) == wanted
    left = write(tmp_path / "left", ["n", "words", "blob"], 11)
    joined = granular.join(left, write(tmp_path / "right", ["n", "text", "tokens"], 3))
    assert rows_of(joined) == wanted
    some = joined.arrow(["words", "text"])
    assert rows_of(some) == rows_of(some) == [{k: r[k] for k in ("words", "text")} for r in wanted]


def test_damage_is_named_and_other_keys_are_not_read(tmp_path, rows_of):
    with (write(tmp_path, SPEC, 20) / "000001/blob.bag").open("r+b") as file:
        file.seek(5000)
        file.write(b"x")
    reader = granular.open(tmp_path)
    assert rows_of(reader.arrow(["n"])) == [{"n": n} for n in range(50)]
    with pytest.raises(Exception, match=r"Datapoint 33, key 'blob'.*blob\.bag is damaged"):
        rows_of(reader)
    with pytest.raises(granular.CorruptBagError):
        list(reader.arrow())


@pytest.mark.parametrize(
    ("type_name", "sound", "bad"),
    [
        ("utf8", b"a", b"\xc3"),
        ("utf8?", b"\0", b"\0a"),
        ("utf8?", b"\1", b""),
        ("float", bytes(8), bytes(7)),
        ("bool", b"\1", b"\2"),
        ("bytes[]?", b"\0", b"\1\x91\x01"),
    ],
)
def test_a_record_that_does_not_decode_is_named(tmp_path, type_name, sound, bad):
    with granular.DatasetWriter(tmp_path, {"a": type_name}, None) as writer:
        writer.append_batch({"a": [sound, bad, sound]})
    with pytest.raises(granular.CorruptBagError, match="Datapoint 1, key 'a'"):
        list(granular.open(tmp_path).arrow())


def test_a_query_that_stops_early_lets_the_process_end(tmp_path):
    pytest.importorskip("duckdb")
    with granular.DatasetWriter(tmp_path, {"n": "i64"}) as writer:
        writer.append_batch({"n": np.arange(500_000)})
    script = (
        "import sys, duckdb, granular; data = granular.open(sys.argv[1]);"
        "print(duckdb.sql('select n from data limit 2').fetchall())"
    )
    output = subprocess.check_output([sys.executable, "-c", script, tmp_path], timeout=120)
    assert output.strip() == b"[(0,), (1,)]"
