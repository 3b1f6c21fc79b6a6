import pickle
import shutil
import threading
from pathlib import Path

import numpy as np
import pytest

import granular
from granular import sources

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


def numbered(path, write, start, stop, **options):
    rows = [{"n": n} for n in range(start, stop)]
    if "shardstep" not in options:
        return write(path, {"n": "int"}, rows, append=True, **options)
    for first in 0, 1:
        write(path, {"n": "int"}, rows[first::2], shardstart=first, append=True, **options)
    return path


def nested(reader, weights):
    both = sources.Concat([sources.Select(reader, ["n"]), [{"n": -1}]])
    first, rest = sources.split(both, [0.5, 0.5], seed=3)
    return [first, *sources.split(rest, weights)]


def filtered(reader, weights):
    numbers = np.arange(len(reader))
    even = np.array([row["n"] % 7 != 0 for row in reader])
    return [
        sources.Subset(reader, numbers[~even]),
        *sources.split(sources.Subset(reader, numbers[even]), weights),
    ]


@pytest.mark.parametrize("split", [sources.split, nested, filtered])
@pytest.mark.parametrize("weights", [[0.9, 0.1], [0.7, 0.2, 0.1], [0.80001, 0.19999]])
@pytest.mark.parametrize("options", [{}, {"shardlen": 700}, {"shardlen": 150, "shardstep": 2}])
@pytest.mark.parametrize("checksums", [True, False], ids=["ours", "upstream's"])
def test_split_keeps_each_item_in_its_part(tmp_path, write, split, weights, options, checksums):
    before, length = None, 0
    for more in 200, 1, 1, 37, 3000, 2:
        numbered(
            tmp_path, write, length, length + more, checksums=checksums or length > 0, **options
        )
        reader, length = granular.open(tmp_path), length + more
        parts = split(reader, weights)
        found = [[n for rows in granular.Loader(p, 512) for n in rows["n"].tolist()] for p in parts]
        assert [part[len(part) - 1]["n"] for part in parts] == [own[-1] for own in found]
        assert sorted(n for own in found for n in own if n >= 0) == [*range(length)]
        before = before or [[row["n"] for row in part] for part in split(list(reader), weights)]
        assert all(
            own[: len(old)] == old or {*old} < {*own}
            for old, own in zip(before, found, strict=True)
        )
        assert length > 200 or found == before
        before = found
    sizes = np.array([len(own) for own in found[-len(weights) :]])
    np.testing.assert_allclose(sizes / sizes.sum(), weights, atol=0.02)
    assert len({n % 10 for n in found[-1] if n > 300}) == 10


def test_split_waits_for_a_first_writer_but_not_for_a_later_one(tmp_path):
    with granular.DatasetWriter(tmp_path, {"n": "int"}) as writer:
        writer.extend({"n": n} for n in range(50))
        with pytest.raises(ValueError, match="first writer"):
            sources.split(granular.open(tmp_path), [1, 1])
    with granular.DatasetWriter(tmp_path, {"n": "int"}, append=True) as writer:
        writer.extend({"n": n} for n in range(50, 75))
        early = list(sources.split(granular.open(tmp_path), [1, 1])[1])
        writer.extend({"n": n} for n in range(75, 99))
    assert list(sources.split(granular.open(tmp_path), [1, 1])[1])[: len(early)] == early


def held_out(source):
    return {row["n"] for row in sources.split(source, [0.8, 0.2])[1]}


def test_split_keeps_its_history(tmp_path, write):
    before = held_out(granular.open(path := numbered(tmp_path / "a", write, 0, 100, shardlen=25)))
    for start, rows in enumerate([[], [{"n": n} for n in range(100, 140)], []]):
        write(path, {"n": "int"}, rows, shardlen=25, shardstart=start, shardstep=3, append=True)
    reader = granular.open(path)
    labels = write(tmp_path / "labels", {"label": "int"}, [{"label": 0}] * 140)
    assert before < held_out(reader) == held_out(granular.join(labels, reader))
    assert held_out(sources.Truncate(reader, 999)) == held_out(reader)
    for hidden in sources.Epochs(reader, epochs=1), sources.Subset(reader, range(139, 0, -1)):
        with pytest.raises(ValueError, match="appended to through"):
            held_out(hidden)


def test_a_copy_has_the_same_parts_whatever_its_name(tmp_path, write):
    path = numbered(numbered(tmp_path / "202401", write, 0, 50), write, 50, 150)
    assert held_out(granular.open(path)) == held_out(
        granular.open(shutil.copytree(path, tmp_path / "b"))
    )
