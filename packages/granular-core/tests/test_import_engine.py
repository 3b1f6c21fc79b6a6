"""Sources, plugins, workers, and what a second run does."""

import json
import os
import signal
import subprocess
import sys

import pytest

import granular
from granular.datasets import unfinished
from granular.importing.formats import _text_files
from granular.tools import import_data
from granular_cli import main

posix = pytest.mark.skipif(os.name != "posix", reason="sends signals")


def write_rows(path, count, start=0):
    rows = [
        {"n": n, "words": ["w"] * (n % 3), "text": "x" * (n % 300)} for n in range(start, count)
    ]
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return rows


def contents(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def python(tmp_path, script, *args, **options):
    """Start a script that has no `__main__` guard, and finds plugins in this folder."""
    (tmp_path / "script.py").write_text(script)
    return subprocess.Popen(
        [sys.executable, "script.py", *args],
        cwd=tmp_path,
        env={**os.environ, "PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        **options,
    )


def test_a_folder_is_one_dataset(tmp_path):
    source = tmp_path / "in"
    rows = write_rows(source / "part-2.jsonl", 3) + write_rows(source / "part-10.JSONL", 5, 3)
    (source / "z").mkdir()
    (source / "z" / "more.json").write_text('{"n": 5, "new": 1}\n{"n": 6}\n')
    for name in ".DS_Store", "._part-2.jsonl", "README.md", "info.json":
        (source / name).write_text('{\n"a": 1}')
    for _ in range(2):  # The dataset, inside the source, is not part of it.
        found = import_data(source, source / "out", shardlen=2)
    assert found.spec == {"n": "int", "words": "utf8[]?", "text": "utf8?", "new": "int?"}
    assert sorted(skipped.what for skipped in found.skipped) == ["README.md", "info.json"]
    reader = granular.open(source / "out")
    assert (reader[:]["n"], reader[4], reader.shards) == ([*range(7)], rows[4] | {"new": None}, 4)
    assert sorted(os.listdir(source / "out")) == [f"{n:06}" for n in range(4)]
    (source / "a.csv").write_text("a\n1\n")
    with pytest.raises(ValueError, match=r"csv \(a.csv\) and jsonl .* --format"):
        import_data(source, tmp_path / "both")
    assert import_data(source, tmp_path / "both", format="csv").spec == {"a": "int"}


def test_a_second_run_changes_nothing_or_is_refused(tmp_path):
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


def test_two_imports_cannot_share_a_folder(tmp_path):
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
def test_a_killed_import_goes_on_to_the_same_bytes(tmp_path, monkeypatch):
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


PLUGIN = """
import os, granular
from granular.importing import Chunk, Option

def read(word):
    if word == "die":
        os._exit(3)
    if word == "fail":
        raise ValueError("a bad word")
    return [{"word": word, "pid": os.getpid()}]

def split(files, upper=False):
    for file in files:
        for word in file.path.read_text().split():
            types = {"word": "utf8", "pid": "i64" if word == "a" else "u64?"}
            word = word.upper() if upper else word
            yield Chunk(lambda w=word: read(w), file.name, types=types, length=1)

@granular.hookimpl
def granular_importers():
    claims, options = lambda path: path.name.endswith(".words"), [Option("upper", "100%", bool)]
    return [granular.Importer(n, claims=claims, split=split, options=options) for n in NAMES]
"""

USER = """
import os, granular
from granular_cli import main
for name, text in ("a", "a b"), ("fail", "a fail"), ("die", "die"):
    with open(f"{name}.words", "w") as file:
        file.write(text)
for out, options in ("here", ["--upper"]), ("there", ["--workers", "1"]):
    main(["import", "a.words", out, *options])
    print("=", [(row["word"], row["pid"] == os.getpid()) for row in granular.open(out)])
print("=", granular.open("there").spec)
main(["import", "fail.words", "x", "--workers", "1"])
main(["import", "die.words", "y", "--workers", "1"])
main(["import", "a.words", "z", "--format", "csv"])
"""


def test_plugins_add_formats(tmp_path):
    plugins = {
        "good": PLUGIN + "NAMES = ['words']",
        "rival": PLUGIN + "NAMES = ['csv']",
        "broken": PLUGIN + "NAMES = ['Bad Name']",
    }
    for name, source in plugins.items():
        (tmp_path / f"{name}.py").write_text(source)
        info = tmp_path / f"{name}-1.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1\n")
        (info / "entry_points.txt").write_text(f"[granular]\n{name} = {name}\n")
    output, errors = python(tmp_path, USER).communicate(timeout=60)
    assert [line for line in output.splitlines() if line.startswith("=")] == [
        "= [('A', True), ('B', True)]",  # So little work starts no process.
        "= [('a', False), ('b', False)]",
        "= {'pid': 'int?', 'word': 'utf8'}",
    ]
    *_, failed, died, clashed = errors.splitlines()
    assert failed == "granular: a bad word (while reading fail.words)"
    assert "keep dying on the rows from die.words, row 1" in died
    assert "'csv' is claimed by granular-core and by the plugin 'rival'" in clashed
    assert "could not load the plugin 'broken'" in clashed


def test_the_command_prints_the_spec_and_the_rule(tmp_path, capsys):
    source, out = tmp_path / "a.csv", tmp_path / "out"
    source.write_text("Prices\n\nid;€/kg;rest\n1;2,5;x\n2;-;y\n", "cp1252")
    line = f"import {source} {out} --encoding cp1252 --decimal-comma --missing - --keys id,€/kg"
    line += " --type id=utf8 --shard-size 0.01k"
    assert main(line.split()) == 0
    lines = capsys.readouterr().out.splitlines()
    assert [row.split() for row in lines[1:3]] == [
        ["id", "utf8"],
        ["€_kg", "float?", "from", "'€/kg'"],
    ]
    assert lines[3].startswith("Keys name files")
    assert "split at ';'" in lines[4]
    assert "a title, 'Prices'" in lines[5]
    reader = granular.open(out)
    assert (reader[:], reader.shards) == ({"id": ["1", "2"], "€_kg": [2.5, None]}, 2)
    assert main(line.split()) == 0
    assert "already has them all" in capsys.readouterr().out
