"""Adding, dropping and renaming columns, against a list of dicts."""

import os
import subprocess
import sys
import threading

import numpy as np
import pytest

import granular
from granular import sources, tools
from granular.datasets.write.columns import on_disk

ROWS = [{"n": n, "text": "x" * (n % 4), "words": ["w"] * (n % 3)} for n in range(23)]
SPEC = {"n": "int", "text": "utf8", "words": "utf8[]"}


def write(path, keys=("n", "text"), rows=ROWS, **options):
    kind = granular.ShardedDatasetWriter if "shardlen" in options else granular.DatasetWriter
    rows = [{key: row[key] for key in keys} for row in rows]
    with kind(path, {key: SPEC[key] for key in keys}, **options) as writer:
        writer.extend(rows)
    return rows


def double(batch):
    return {"double": batch["n"] * 2}


@pytest.mark.parametrize("options", [{}, {"shardlen": 7}, {"checksums": False}])
@pytest.mark.parametrize("keys", [("n", "text"), ("n", "text", "words")])
def test_a_history_of_changes(tmp_path, keys, options):
    path = tmp_path / "data"
    rows = write(path, keys, **options)
    (path / "README").write_text("mine")
    inodes = {file: file.stat().st_ino for file in path.rglob("n.bag")}

    def check():
        assert list(granular.open(path)) == rows
        assert tools.verify(path).ok
        assert os.listdir(tmp_path) == ["data"] and not list(path.rglob("*.lock"))

    assert tools.add_columns(path, double, batch_size=5) == {"double": "int"}
    rows = [row | {"double": 2 * row["n"]} for row in rows]
    check()
    tools.add_columns(path, lambda b: {"letters": [*map(list, b["text"])]}, keys="text")
    rows = [row | {"letters": list(row["text"])} for row in rows]
    check()
    tools.rename_columns(path, {"text": "double", "double": "text"})
    rows = [row | {"text": row["double"], "double": row["text"]} for row in rows]
    check()
    tools.add_columns(path, lambda b: {"text": b["text"] / 4}, overwrite=True)
    tools.drop_columns(path, "double")
    rows = [
        {k: v for k, v in row.items() if k != "double"} | {"text": row["n"] / 2} for row in rows
    ]
    check()
    assert inodes == {file: file.stat().st_ino for file in inodes}
    assert (path / "README").read_text() == "mine"
    kind = granular.ShardedDatasetWriter if "shardlen" in options else granular.DatasetWriter
    with kind(path, granular.open(path).spec, append=True) as writer:
        writer.append(rows[5])
    rows.append(rows[5])
    check()


def test_attributes_splits_permissions_and_open_readers_survive(tmp_path, monkeypatch):
    path = tmp_path / "data"
    write(path, SPEC, shardlen=7, attrs={"classes": ["a"]})
    rows = ROWS + write(path, SPEC, [row | {"n": -1} for row in ROWS], shardlen=7, append=True)
    for file in path.rglob("*.bag"):
        file.chmod(0o600)

    def parts():
        return [[row["n"] for row in part] for part in sources.split(granular.open(path), [1, 1])]

    before, reader = parts(), granular.open(path)
    assert list(reader) == rows
    monkeypatch.chdir(path)
    tools.add_columns(".", double)
    assert parts() == before and granular.open(".").attrs == {"classes": ["a"]}
    assert granular.open(path).id != reader.id
    assert len({file.stat().st_mode for file in path.rglob("*.bag")}) == 1
    assert list(reader) == rows


KILLED = """
import os, sys
from granular import tools

def function(batch):
    print(batch["n"][0], flush=True)
    if batch["n"][0] == 15 and os.environ["KILL"]:
        os._exit(9)
    return {"m": [[str(n * FACTOR)] for n in batch["n"]]}

FACTOR = int(sys.argv[2])
tools.add_columns(sys.argv[1], function, batch_size=3, workers=0)
"""


@pytest.mark.parametrize(
    ("factor", "computed"), [(2, "0 3 12 15 18 21"), (3, "0 3 6 9 12 15 18 21")]
)
def test_a_killed_job_goes_on_unless_the_function_has_changed(tmp_path, factor, computed):
    rows = write(path := tmp_path / "data", shardlen=6)

    def run(factor, kill):
        command = [sys.executable, "-c", KILLED, path, str(factor)]
        env = os.environ | {"KILL": kill}
        return subprocess.run(command, env=env, capture_output=True, text=True, check=False)

    assert run(2, "yes").returncode == 9
    assert list(granular.open(path)) == rows
    result = run(factor, "")
    assert result.stdout.split() == computed.split(), result.stderr
    assert granular.open(path)[:]["m"] == [[str(n * factor)] for n in range(23)]


def test_without_links_or_an_exchange(tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise PermissionError

    rows = write(path := tmp_path / "data", SPEC)
    monkeypatch.setattr(os, "link", refuse)
    monkeypatch.setattr(on_disk, "exchange", lambda *_: False)
    path.rename(tmp_path / ".data.granular-last")  # As a kill between the renames leaves it.
    tools.add_columns(path, double)
    assert list(granular.open(path)) == [row | {"double": 2 * row["n"]} for row in rows]
    assert os.listdir(tmp_path) == ["data"]


def test_processes_keep_the_order(tmp_path):
    write(path := tmp_path / "data")
    done = []
    tools.add_columns(
        path,
        lambda batch: {"m": batch["n"], "pid": [os.getpid()] * len(batch["n"])},
        batch_size=3,
        workers=2,
        progress=lambda *pair: done.append(pair),
    )
    columns = granular.open(path)[:]
    assert columns["m"] == columns["n"] and os.getpid() not in columns["pid"][3:]
    assert done == [(min(stop, 23), 23) for stop in range(3, 25, 3)]


def test_types_follow_from_the_first_batch(tmp_path):
    write(path := tmp_path / "data", rows=ROWS[:4])
    lock = threading.Lock()  # It cannot be pickled.

    def function(batch):
        with lock:
            n = batch["n"].tolist()
        return {
            "tokens": [[7] * (k % 2) if k < 2 else [] for k in n],
            "maybe": [None if k % 2 else [0.5] for k in n],
            "vector": np.ones((len(n), 2), np.float32),
            "meta": [{"k": k} for k in n],
            "wide": n,
        }

    added = tools.add_columns(path, function, batch_size=2, spec={"wide": "i64"})
    assert list(added.values()) == ["array", "array?", "array", "tree", "i64"]
    columns = granular.open(path)[:]
    assert [(a.dtype, a.tolist()) for a in columns["tokens"]] == [
        (np.int64, tokens) for tokens in ([], [7], [], [])
    ]
    assert columns["maybe"][2].tolist() == [0.5] and columns["maybe"][3] is None


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda b: b, "overwrite=True"),
        (lambda b: None, "must return a dict"),
        (lambda b: {"m": [1]}, "gave 1 values"),
        (lambda b: {"m": "abcde"}, "a value for each"),
        (lambda b: {"N": b["n"]}, "share a file"),
        (lambda b: {"../m": b["n"]}, "cannot name a file"),
        (lambda b: {f"m{b['n'][0]}": b["n"]}, "gave the keys"),
        (lambda b: {"m": [n if n < 9 else 0.5 for n in b["n"]]}, "'m' of datapoints 5 to 9"),
        (lambda b: {"m": [[n if n < 9 else 0.5] for n in b["n"]]}, "arrays of int64"),
        (lambda b: {"other": b["n"]}, "Move that file"),
    ],
)
def test_a_refusal_changes_nothing(tmp_path, function, message):
    write(path := tmp_path / "data")
    (path / "other.bag").write_text("mine")

    def files():
        return {file: file.read_bytes() for file in path.iterdir()}

    before = files()
    with pytest.raises((TypeError, ValueError, FileExistsError), match=message):
        tools.add_columns(path, function, batch_size=5)
    assert files() == before


def test_what_cannot_be_changed(tmp_path):
    write(path := tmp_path / "data", shardlen=7)
    with pytest.raises(ValueError, match="needs a key"):
        tools.drop_columns(path, ["n", "text"])
    with pytest.raises(KeyError, match="no key 'm'"):
        tools.drop_columns(path, "m")
    with pytest.raises(ValueError, match="both be named"):
        tools.rename_columns(path, {"n": "text"})
    with pytest.raises(ValueError, match="only a shard"):
        tools.drop_columns(path / "000001", "n")
    with pytest.raises(FileNotFoundError):
        tools.drop_columns(tmp_path / "absent", "n")
    with (
        granular.ShardedDatasetWriter(path, granular.open(path).spec, append=True),
        pytest.raises(granular.UnfinishedError, match="at work"),
    ):
        tools.drop_columns(path, "n")
    with pytest.raises(granular.BagLockedError):
        tools.add_columns(path, lambda _: write(path, shardlen=7, append=True))
    assert len(granular.open(path)) == len(ROWS)


def test_a_tensor_of_scores_gives_floats(tmp_path):
    torch = pytest.importorskip("torch")
    write(path := tmp_path / "data")
    weight = torch.tensor(0.5, requires_grad=True)
    added = tools.add_columns(path, lambda batch: {"score": torch.tensor(batch["n"]) * weight})
    assert added == {"score": "float"} and granular.open(path)[3]["score"] == 1.5


ATTRS = {
    "class_names": {"n": ["a", "b"]},
    "source_types": {"n": "int32", "text": "large_string"},
    "column_order": ["text", "n"],
    "by": "me",
}


def test_attributes_follow_their_keys(tmp_path):
    write(path := tmp_path / "data", attrs=ATTRS)
    tools.add_columns(path, double)
    tools.rename_columns(path, {"n": "text", "text": "z"})
    assert granular.open(path).attrs == {
        "class_names": {"text": ["a", "b"]},
        "source_types": {"text": "int32", "z": "large_string"},
        "column_order": ["z", "text", "double"],
        "by": "me",
    }
    tools.drop_columns(path, "z")
    tools.add_columns(path, lambda batch: {"text": batch["text"] / 2}, overwrite=True)
    assert granular.open(path).attrs == {"column_order": ["text", "double"], "by": "me"}


def test_attributes_of_a_join_and_of_a_saved_view(tmp_path):
    write(tmp_path / "a", attrs=ATTRS)
    write(tmp_path / "b", ("n", "words"), attrs={"source_types": {"words": "list<string>"}})
    assert granular.join(tmp_path / "a", tmp_path / "b").attrs == {
        "source_types": {"text": "large_string", "words": "list<string>"},
        "column_order": ["text", "n", "words"],
        "by": "me",
    }
    reader = granular.open(tmp_path / "a")
    tools.save(sources.Select(reader, "n"), tmp_path / "selected")
    only_n = {"source_types": {"n": "int32"}, "column_order": ["n"]}
    assert granular.open(tmp_path / "selected").attrs == ATTRS | only_n
    merged = sources.Transform(reader, lambda row: row | {"n": min(row["n"], 21)})
    tools.save(merged, tmp_path / "merged", attrs={"by": "you"})
    assert granular.open(tmp_path / "merged").attrs == {
        "source_types": {"text": "large_string"},
        "column_order": ["text", "n"],
        "by": "you",
    }
