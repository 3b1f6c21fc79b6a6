"""Only a dataset that all its writers have closed counts as finished."""

import gc
import itertools
import shutil
import subprocess
import sys

import pytest

import granular
from granular import DatasetWriter, ShardedDatasetWriter, UnfinishedError, tools

pytestmark = pytest.mark.filterwarnings("ignore:The keys of")
SPEC = {"x": "i64", "y": "i64"}
WAITS = """
import sys, granular
writer = getattr(granular, sys.argv[2])(sys.argv[1], {"x": "i64", "y": "i64"})
writer.append({"x": 0, "y": 0})
print(flush=True)
input()
"""
REOPENS = """
import sys, granular
for _ in range(int(sys.argv[3])):
    with getattr(granular, sys.argv[2])(sys.argv[1], {"x": "i64", "y": "i64"}, append=True) as w:
        w.append({"x": len(w), "y": len(w)})
"""


def rows(count, changed=()):
    """Versions that differ early have files of one size, with the same last blocks."""
    return [dict.fromkeys(SPEC, -i if i in changed else i) for i in range(count)]


def files(folder):
    return {path.relative_to(folder) for path in folder.rglob("*") if path.is_file()}


def read(path, **options):
    with granular.open(path, **options) as reader:
        return reader[:]


@pytest.mark.parametrize("checksums", [True, False])
@pytest.mark.parametrize("options", [{}, {"shardlen": 2}])
@pytest.mark.parametrize("end", ["raise", "exit", "drop"])
def test_only_a_clean_close_finishes(tmp_path, write, options, end, checksums):
    kind = ShardedDatasetWriter if options else DatasetWriter
    writer = kind(tmp_path, SPEC, checksums=checksums, **options)
    writer.extend(rows(4))
    assert len(granular.open(tmp_path)) == 4
    if end == "drop":
        del writer
        gc.collect()
    else:
        error = KeyError if end == "raise" else SystemExit
        with pytest.raises(error), writer:
            raise error
        writer.close()
    with pytest.raises(UnfinishedError, match=r"append=True.*strict=False"):
        granular.open(tmp_path)
    report = tools.verify(tmp_path)
    assert report.unfinished and not report.damage and tools.info(tmp_path)["unfinished"]
    with pytest.raises(UnfinishedError):
        tools.export(tmp_path, tmp_path.parent / "rows.jsonl")
    with pytest.raises(FileExistsError, match="append=True"):
        kind(tmp_path, SPEC)
    assert list(granular.open(tmp_path, strict=False)) == rows(4)
    write(tmp_path, SPEC, rows(6)[4:], append=True, checksums=checksums, **options)
    assert list(granular.open(tmp_path)) == rows(6)
    assert checksums or {name.suffix for name in files(tmp_path)} == {".bag", ".idx", ".json"}


@pytest.mark.parametrize("kind", [DatasetWriter, ShardedDatasetWriter])
def test_a_writer_that_fails_before_it_adds_anything_changes_nothing(tmp_path, kind):
    with kind(tmp_path, SPEC) as writer:
        writer.extend(rows(2))
    with pytest.raises(KeyError), kind(tmp_path, SPEC, append=True):
        raise KeyError
    assert list(granular.open(tmp_path)) == rows(2)


@pytest.mark.parametrize("kind", ["DatasetWriter", "ShardedDatasetWriter"])
@pytest.mark.parametrize("killed", [True, False])
def test_another_process_is_read_while_it_lives(tmp_path, kind, killed):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", WAITS, tmp_path, kind], **pipes) as child:
        child.stdout.readline()
        assert list(granular.open(tmp_path)) == rows(1)
        child.kill() if killed else child.communicate(b"\n")
    with pytest.raises(UnfinishedError):
        granular.open(tmp_path)


@pytest.mark.parametrize("kind", ["DatasetWriter", "ShardedDatasetWriter"])
def test_readers_and_a_writer_that_keeps_reopening_do_not_disturb_each_other(tmp_path, kind):
    command = [sys.executable, "-c", REOPENS, tmp_path, kind]
    subprocess.check_call([*command, "1"])
    with subprocess.Popen([*command, "99"]) as child:
        while child.poll() is None:
            found = list(granular.open(tmp_path))
            assert found == rows(len(found))
    assert child.returncode == 0 and len(granular.open(tmp_path)) == 100


@pytest.mark.parametrize("order", itertools.permutations(range(3)))
def test_several_writers_finish_together_however_uneven(tmp_path, write, order):
    shares = [rows(7), [], rows(1)]
    for start in order:
        with pytest.raises((UnfinishedError, FileNotFoundError)):
            granular.open(tmp_path)
        write(tmp_path, SPEC, shares[start], shardlen=2, shardstart=start, shardstep=3)
    assert read(tmp_path)["x"] == [0, 1, 0, 2, 3, 4, 5, 6]
    assert tools.verify(tmp_path).ok
    assert [path.name for path in tmp_path.rglob("shards*")] == ["shards.json"]
    write(tmp_path, SPEC, rows(2), shardlen=2, shardstart=1, shardstep=3, append=True)
    assert read(tmp_path)["x"] == [0, 1, 0, 1, 0, 2, 3, 4, 5, 6]
    for lost in "000001", "000009":
        (tmp_path / lost).rename(tmp_path / "away")
        with pytest.raises(FileNotFoundError, match=f"lacks the shard {lost}"):
            granular.open(tmp_path)
        (tmp_path / "away").rename(tmp_path / lost)


def test_writers_of_one_shard_each_in_any_order(tmp_path, write):
    for start in 2, 0, 1:
        write(tmp_path, SPEC, rows(start + 1)[start:], shardstart=start)
    assert list(granular.open(tmp_path)) == rows(3)
    shutil.rmtree(tmp_path / "000002")
    with pytest.raises(FileNotFoundError, match="lacks the shard 000002"):
        granular.open(tmp_path)


def test_a_reader_of_some_shards_needs_only_their_writer(tmp_path, write):
    write(tmp_path, SPEC, rows(4), shardstep=2)
    assert len(granular.ShardedDatasetReader(tmp_path, shardstep=2)) == 4
    with pytest.raises(UnfinishedError, match="shardstart=1 and shardstep=2"):
        granular.open(tmp_path)


def test_an_import_is_refused_while_it_runs_and_a_writer_can_finish_it(tmp_path, write):
    (tmp_path / "a.jsonl").write_text('{"x": 1}\n' * 5)

    def stop(done, total):
        if total:
            with pytest.raises(UnfinishedError, match="unfinished import"):
                granular.open(tmp_path / "data")
            raise KeyError

    with pytest.raises(KeyError):
        tools.import_data(tmp_path / "a.jsonl", tmp_path / "data", progress=stop, workers=0)
    write(tmp_path / "data", {"x": "int"}, [], shardlen=9, append=True)
    assert len(granular.open(tmp_path / "data")) == 5


def test_a_rerun_with_more_writers_is_refused(tmp_path, write):
    write(tmp_path, SPEC, rows(9), shardlen=100)
    with pytest.raises(FileExistsError, match="append=True"):
        write(tmp_path, SPEC, rows(4), shardstart=1, shardstep=2)
    assert list(granular.open(tmp_path)) == rows(9)


def test_the_writer_that_stopped_is_named(tmp_path, write):
    with ShardedDatasetWriter(tmp_path, SPEC, shardstep=2) as first:
        first.append(rows(1)[0])
        assert len(granular.open(tmp_path)) == 1
    with (
        pytest.raises(KeyError),
        ShardedDatasetWriter(tmp_path, SPEC, shardstart=1, shardstep=2) as second,
    ):
        second.append(rows(2)[1])
        raise KeyError
    with pytest.raises(UnfinishedError, match=r"shardstart=1 and shardstep=2.*append=True"):
        granular.open(tmp_path)
    write(tmp_path, SPEC, [], shardstart=1, shardstep=2, append=True)
    assert list(granular.open(tmp_path)) == rows(2)
