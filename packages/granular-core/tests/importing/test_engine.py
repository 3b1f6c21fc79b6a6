"""What a second run does: after a finished import, a kill, or a change of the source."""

import json
import os
import signal
import subprocess

import pytest

import granular
from granular.datasets import unfinished
from granular.importing.formats import _text_files
from granular.tools import import_data

posix = pytest.mark.skipif(os.name != "posix", reason="sends signals")


def contents(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def test_a_second_run_changes_nothing_or_is_refused(write_rows, tmp_path):
    source, out = tmp_path / "a.jsonl", tmp_path / "out"
    write_rows(source, 10)
    assert import_data(source, out, dry_run=True).length == 10
    assert not out.exists()
    assert import_data(source, out).written == 10
    before = contents(out)
    source.touch()
    assert import_data(source, out).written == 0
    for options in {"keys": ["n"]}, {"types": {"n": "i64"}}, {"shardlen": 3}, {"encoding": "ascii"}:
        with pytest.raises(FileExistsError, match="holds an import with"):
            import_data(source, out, **options)
    source.write_text(source.read_text().replace('"n": 5', '"n": 6'))
    with pytest.raises(FileExistsError, match="before they changed"):
        import_data(source, out)
    assert contents(out) == before
    with granular.ShardedDatasetWriter(tmp_path / "other", {"n": "int"}) as writer:
        writer.append({"n": 1})
    for taken in tmp_path / "other", tmp_path, source:
        with pytest.raises(FileExistsError, match="Name a new folder"):
            import_data(source, taken)
    assert unfinished(tmp_path / "other") is None


def test_two_imports_cannot_share_a_folder(write_rows, tmp_path):
    source, out = tmp_path / "a.jsonl", tmp_path / "out"
    rows = write_rows(source, 4)

    def again(done, total):
        if total:
            with pytest.raises(granular.BagLockedError):
                import_data(source, out, shardlen=2)

    import_data(source, out, shardlen=2, progress=again)
    assert list(granular.open(out)) == rows


def test_a_source_that_changes_meanwhile_is_noticed(tmp_path):
    source = tmp_path / "a.csv"
    source.write_text("a\n1\n")
    with pytest.raises(ValueError, match="changed while it was read"):
        import_data(source, tmp_path / "out", planned=lambda _: source.write_text("a\n22\n"))
    assert "should reach 1 datapoints" in unfinished(tmp_path / "out")


STOPPED = """
import signal, sys
from granular.importing.formats import _text_files
from granular.tools import import_data

def progress(done, total):
    if total and done >= int(sys.argv[1]):
        print(flush=True)
        sys.stdin.read()

signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell may ignore it.
_text_files.BLOCK = 50_000
import_data("a.jsonl", "out", shardsize=700_000, workers=int(sys.argv[2]), progress=progress)
"""


@posix
def test_a_killed_import_goes_on_to_the_same_bytes(write_rows, python, tmp_path, monkeypatch):
    monkeypatch.setattr(_text_files, "BLOCK", 50_000)
    source, out = tmp_path / "a.jsonl", tmp_path / "out"
    rows = write_rows(source, 12_000)
    lengths = []
    for stop, workers, number in (
        (1, 0, signal.SIGKILL),
        (5000, 2, signal.SIGKILL),
        (9000, 1, signal.SIGINT),
    ):
        child = python(
            tmp_path,
            STOPPED,
            str(stop),
            str(workers),
            stdin=subprocess.PIPE,
            start_new_session=True,
        )
        assert child.stdout.readline() == "\n", child.communicate()[1]
        # Ctrl-C reaches the whole group. A kill does not, so the workers must notice it.
        (os.killpg if number == signal.SIGINT else os.kill)(child.pid, number)
        _, errors = child.communicate(timeout=30)  # This ends once no worker has the pipes.
        assert errors.count("Traceback") == (number == signal.SIGINT)
        with pytest.raises(granular.UnfinishedError, match=r"import.*12,000.*append=True"):
            granular.open(out)
        lengths.append(len(granular.open(out, strict=False)))
    assert lengths[0] < lengths[1] < lengths[2] < len(rows)
    assert import_data(source, out, shardsize=700_000).written == len(rows) - lengths[2]
    import_data(source, tmp_path / "whole", shardsize=700_000, workers=0)
    assert contents(out) == contents(tmp_path / "whole")
    assert unfinished(out) is None
    assert granular.open(out)[:] == {key: [row[key] for row in rows] for key in rows[0]}


@posix
def test_more_keys_than_the_usual_allowance_of_files(tmp_path):
    import resource

    (tmp_path / "a.jsonl").write_text(json.dumps({f"k{n}": n for n in range(100)}))
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    try:
        with pytest.raises(ZeroDivisionError):
            import_data(tmp_path / "a.jsonl", tmp_path / "out", progress=lambda _, n: n and n / 0)
        import_data(tmp_path / "a.jsonl", tmp_path / "out")
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert granular.open(tmp_path / "out")[0]["k99"] == 99


@pytest.mark.parametrize("short", [False, True])
def test_an_import_that_an_earlier_release_cut_otherwise(tmp_path, monkeypatch, short):
    source, out = tmp_path / "a.csv", tmp_path / "out"
    source.write_text("n,x\n" + "".join(f"{n},a\n" for n in range(100)) + "100\n" * short)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(_text_files, "BLOCK", 50)
        import_data(source, out, keep_rows=["short"], progress=lambda _, n: n and n / 0)
    journal = json.loads((path := out / "000000" / "import.json").read_text())
    del journal["plan"]["cuts"], journal["request"]["options"]["keep_rows"]
    path.write_text(json.dumps(journal))
    if short:
        with pytest.raises(ValueError, match=r"Another release.*Delete that folder"):
            import_data(source, out)
    else:
        assert 0 < import_data(source, out).written < 100
        assert granular.open(out)[:]["n"] == list(range(100))


def test_a_damaged_plan_is_named(write_rows, tmp_path):
    write_rows(source := tmp_path / "a.jsonl", 1)
    import_data(source, tmp_path / "out")
    journal = tmp_path / "out" / "000000" / "import.json"
    journal.write_text(journal.read_text().replace('"counts"', '"other"'))
    with pytest.raises(granular.CorruptBagError, match=r"import\.json in .* is damaged"):
        import_data(source, tmp_path / "out")


@pytest.mark.parametrize("name", ["shardlen", "shardsize", "workers"])
def test_counts_are_checked_before_the_source_is_read(tmp_path, name):
    for value in 1.5, "2", True, float("inf"):
        with pytest.raises(TypeError, match=f"{name} must be an integer"):
            import_data(tmp_path / "absent.csv", tmp_path / "out", **{name: value})
    with pytest.raises(ValueError, match=f"{name} must be at least ., but it is -1"):
        import_data(tmp_path / "absent.csv", tmp_path / "out", **{name: -1.0})
