"""Which files of a source are imported, and by which importer."""

import os

import pytest

import granular
from granular.tools import import_data


def test_a_folder_is_one_dataset(write_rows, tmp_path):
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


def test_plugins_add_formats(python, tmp_path):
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
