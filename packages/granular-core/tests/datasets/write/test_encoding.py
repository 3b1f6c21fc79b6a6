"""Encoding on threads, with options, and a column at a time."""

import pickle
import threading
from pathlib import Path

import numpy as np
import pytest

import granular
from granular.datasets import EncodedColumn

SPEC = {"n": "int", "x": "own", "frames": "own[]"}
ENCODERS = {**granular.encoders, "own": lambda array: array.tobytes()}


def reusing_one_array(count):
    array = np.zeros(3, np.uint8)
    for n in range(count):
        array[:] = n
        yield {"n": n, "x": array, "frames": (array + step for step in range(n % 4))}


@pytest.mark.parametrize("workers", [None, 0, 1, 3])
def test_extend_writes_what_append_does(tmp_path, write, workers):
    one = write(tmp_path / "one", SPEC, reusing_one_array(90), encoders=ENCODERS, shardlen=50)
    with granular.ShardedDatasetWriter(tmp_path / "many", SPEC, ENCODERS, 50) as writer:
        writer.extend(reusing_one_array(90), workers)
        assert granular.open(tmp_path / "many", None)[:] == granular.open(one, None)[:]


def test_extend_encodes_at_the_same_time(tmp_path):
    barrier = threading.Barrier(3, timeout=30)

    def encode(view):
        barrier.wait()
        return view

    with granular.DatasetWriter(tmp_path, {"a": "own"}, {"own": encode}) as writer:
        writer.extend(({"a": bytes([n])} for n in range(6)), workers=3)
    assert granular.open(tmp_path, None)[:] == {"a": [bytes([n]) for n in range(6)]}
    assert not [thread for thread in threading.enumerate() if "encoder" in thread.name]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("fault", [{"n": "text"}, {"x": None}, {"frames": [None]}, {"y": 1}, None])
def test_extend_stops_at_the_first_bad_datapoint(tmp_path, workers, fault):
    def datapoints():
        for n, datapoint in enumerate(reusing_one_array(90)):
            yield datapoint | fault if n == 40 else datapoint  # With None, the source raises.

    with granular.DatasetWriter(tmp_path, SPEC, ENCODERS) as writer:
        named = f"'{min(fault)}'" if fault else "unsupported operand"
        with pytest.raises((TypeError, ValueError, AttributeError), match=named):
            writer.extend(datapoints(), workers)
        assert len(writer) == 40
    assert len(granular.open(tmp_path, None)) == 40


def test_options_and_compression_by_key(tmp_path, write):
    pytest.importorskip("zstandard")
    text = Path(granular.loading.loader.__file__).read_text()
    spec = {"plain": "utf8", "fast": "utf8+zstd", "small": "utf8+zstd[]"}
    datapoint = {"plain": text, "fast": text, "small": [text]}
    options = {"fast": {"zstd_level": 1}, "small": {"zstd_level": 19}}
    assert (
        granular.open(write(tmp_path / "data", spec, [datapoint], options=options))[0] == datapoint
    )
    plain, fast, small = ((tmp_path / "data" / f"{key}.bag").stat().st_size for key in spec)
    assert small < fast and small < plain / 2
    for bad, message in ({"nope": {}}, "no key 'nope'"), ({"plain": {"loud": 1}}, "'plain'.*loud"):
        with pytest.raises((KeyError, TypeError, ValueError), match=message):
            granular.DatasetWriter(tmp_path / "bad", spec, options=bad)
    assert not (tmp_path / "bad").exists()


def columns_of(spec, datapoints):
    """Encode in reverse order of keys, and pass the result on as a worker would."""
    columns = {
        key: EncodedColumn(spec[key], (d[key] for d in datapoints)) for key in reversed(spec)
    }
    return pickle.loads(pickle.dumps(columns))


def files_below(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


@pytest.mark.parametrize("limits", [{}, {"shardlen": 7}, {"shardsize": 900}])
@pytest.mark.parametrize("spec", [{"n": "int", "b": "bytes"}, {"n": "int", "words": "utf8[]"}])
def test_encoded_columns_give_the_files_that_append_does(
    tmp_path, write, make_datapoints, spec, limits
):
    datapoints = make_datapoints(spec, 60)
    kind = granular.ShardedDatasetWriter if limits else granular.DatasetWriter
    with kind(tmp_path / "columns", spec, **limits) as writer:
        for start, stop in (0, 1), (1, 1), (1, 25), (25, 60):
            writer.extend_encoded(columns_of(spec, datapoints[start:stop]))
            assert len(writer) == stop
    rows = write(tmp_path / "rows", spec, datapoints, **limits)
    assert files_below(tmp_path / "columns") == files_below(rows)
    with pytest.raises(ValueError, match="closed"):
        writer.extend_encoded(columns_of(spec, datapoints))


def test_columns_that_do_not_fit_the_spec_add_nothing(tmp_path):
    one, two = EncodedColumn("int", [1]), EncodedColumn("int", [1, 2])
    with granular.DatasetWriter(tmp_path, {"a": "int", "b": "int"}) as writer:
        for columns, message in [
            ([one, one], "must be a dict"),
            ({"a": one, "c": one}, r"Missing: \['b'\]. Extra: \['c'\]"),
            ({"a": one, "b": [b"1"]}, "'b' needs an EncodedColumn"),
            ({"a": one, "b": EncodedColumn("utf8", ["1"])}, "encoded as 'utf8'"),
            ({"a": one, "b": two}, "one length"),
        ]:
            with pytest.raises((TypeError, ValueError), match=message):
                writer.extend_encoded(columns)
        assert len(writer) == 0


def test_a_column_takes_records_but_checks_and_copies_them(tmp_path, monkeypatch):
    reused = bytearray(b"ab")
    column = EncodedColumn("utf8[]", [[reused, b"c"], []], encoders=None)
    reused[:] = b"xy"
    with granular.DatasetWriter(tmp_path, {"words": "utf8[]"}) as writer:
        writer.extend_encoded({"words": column})
    assert granular.open(tmp_path)[:] == {"words": [["ab", "c"], []]}
    with pytest.raises(TypeError, match="must be bytes"):
        EncodedColumn("utf8", ["text"], encoders=None)
    with pytest.raises(TypeError, match="Expected a sequence"):
        EncodedColumn("utf8[]", ["text"])
    monkeypatch.setenv("GRANULAR_MAX_RECORD_BYTES", "100000")
    with pytest.raises(granular.LimitError):
        EncodedColumn("bytes", [bytes(100_001)])


def test_an_encoder_may_reuse_its_buffer(tmp_path):
    buffer = bytearray(1)

    def encode(value):
        buffer[0] = value
        return buffer

    spec, encoders = {"one": "u8", "many": "u8[]"}, {"u8": encode}
    with granular.DatasetWriter(tmp_path / "data", spec, encoders) as writer:
        writer.append({"one": 1, "many": [2, 3]})
        values = {"one": [4, 5], "many": [[6, 7], []]}
        writer.extend_encoded({k: EncodedColumn(spec[k], values[k], encoders) for k in spec})
    found = granular.open(tmp_path / "data", {"u8": ord})[:]
    assert found == {"one": [1, 4, 5], "many": [[2, 3], [6, 7], []]}
