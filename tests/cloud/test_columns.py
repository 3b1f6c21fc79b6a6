"""Changing the columns of a dataset in a bucket, against a list of dicts."""

import os

import pytest

import granular
from bagfile import as_path
from granular import sources, tools

pytestmark = pytest.mark.usefixtures("short_pauses", "spools")

ROWS = [{"n": n, "text": "x" * (n % 4), "words": ["w"] * (n % 3)} for n in range(12)]
SPEC = {"n": "int", "text": "utf8", "words": "utf8[]"}


def write(url, keys=("n", "text"), **options):
    kind = granular.ShardedDatasetWriter if "shardlen" in options else granular.DatasetWriter
    rows = [{key: row[key] for key in keys} for row in ROWS]
    with kind(url, {key: SPEC[key] for key in keys}, **options) as writer:
        writer.extend(rows)
    return rows


def double(batch):
    print(batch["n"][0])
    if os.environ.get("STOP_AT") == str(batch["n"][0]):
        raise InterruptedError
    return {"double": batch["n"] * 2}


@pytest.mark.parametrize(
    ("keys", "options"),
    [(("n", "text"), {}), (SPEC, {"shardlen": 7}), (("n", "text"), {"checksums": False})],
)
def test_a_history_of_changes(bucket, s3, proxy, spools, keys, options):
    rows = write(url := f"{bucket}/d", keys, **options)

    def check():
        with granular.open(url) as reader:
            assert [dict(sorted(row.items())) for row in rows] == list(reader)
            assert [[row["n"] for row in part] for part in sources.split(reader, [1, 1])] == parts
        assert tools.verify(url).ok and not os.listdir(spools)
        stems = {name.rpartition("/")[2].partition(".")[0] for name in s3.find(bucket)}
        assert stems - {"spec", "manifest", "shards", "refs"} == rows[0].keys()
        assert not [name for name in s3.find(bucket) if ".granular" in name]

    parts = [[row["n"] for row in part] for part in sources.split(granular.open(url), [1, 1])]
    proxy.reset()
    assert tools.add_columns(url, double, batch_size=5) == {"double": "int"}
    rows = [row | {"double": 2 * row["n"]} for row in rows]
    check()
    tools.add_columns(url, lambda batch: {"letters": [*map(list, batch["text"])]})
    tools.add_columns(url, lambda batch: {"empty": [b""] * len(batch["n"])})
    tools.rename_columns(url, {"empty": "void"})
    assert granular.open(url)[:]["void"] == [b""] * len(rows)
    tools.drop_columns(url, "void")
    tools.rename_columns(url, {"text": "double", "double": "text"})
    rows = [
        row | {"letters": list(row["text"]), "text": row["double"], "double": row["text"]}
        for row in rows
    ]
    check()
    tools.add_columns(url, lambda batch: {"text": batch["text"] / 4}, overwrite=True)
    tools.drop_columns(url, "double")
    rows = [
        {k: v for k, v in row.items() if k != "double"} | {"text": row["n"] / 2} for row in rows
    ]
    check()
    assert {each.method for each in proxy.requests if "/n." in each.path} <= {"GET", "HEAD"}


@pytest.mark.parametrize(
    ("same_machine", "computed"), [(True, "0 1 9 10 11"), (False, "0 1 5 6 7 8 9 10 11")]
)
def test_a_stopped_call_goes_on(bucket, spools, monkeypatch, capsys, same_machine, computed):
    rows = write(url := f"{bucket}/d", shardlen=6)
    with monkeypatch.context() as patch, pytest.raises(InterruptedError):
        patch.setenv("STOP_AT", "10")
        tools.add_columns(url, double, batch_size=1)
    assert list(granular.open(url)) == rows and tools.verify(url).ok
    for folder in () if same_machine else spools.iterdir():
        folder.rename(spools.parent / "lost")
    capsys.readouterr()
    tools.add_columns(url, double, batch_size=1)
    assert capsys.readouterr().out.split() == computed.split()
    assert granular.open(url)[:]["double"] == [2 * row["n"] for row in rows]


def refuse_writes_after(count):
    """Return a fault for the proxy, which stops a job as a kill would."""
    left = [count]

    def fault(request):
        if request.method not in ("GET", "HEAD"):
            left[0] -= 1
            return "forbid" if left[0] < 0 else None
        return None

    return fault


def test_wherever_a_change_stops_it_is_made_once_and_never_seen_in_part(bucket, proxy):
    def change(url):
        tools.add_columns(url, lambda batch: {"n": batch["n"] + 100}, overwrite=True)

    seen = set()
    for count in range(0, 100, 6):
        old = write(url := f"{bucket}/{count}", SPEC, shardlen=7)
        new = [row | {"n": row["n"] + 100} for row in old]
        proxy.fault = refuse_writes_after(count)
        with pytest.raises(PermissionError):
            change(url)
        proxy.fault = None
        try:
            seen.add(state := ["old", "new"][[old, new].index(list(granular.open(url)))])
        except granular.UnfinishedError as error:
            seen.add(state := "refused")
            assert "run the same call again" in str(error)
            for call in tools.index, lambda url: write(url, SPEC, shardlen=7, append=True):
                with pytest.raises(granular.UnfinishedError):
                    call(url)
        if state == "new":
            break
        change(url)
        assert list(granular.open(url)) == new
    assert seen == {"old", "refused", "new"}


def test_another_call_finishes_a_stopped_change_and_says_so(bucket, proxy):
    write(url := f"{bucket}/d")
    proxy.fault = lambda r: "forbid" if r.method == "PUT" and r.path.endswith("d/m.bag") else None
    with pytest.raises(PermissionError):
        tools.rename_columns(url, {"n": "m"})
    proxy.fault = None
    with pytest.raises(granular.BagLockedError, match=r"now finished.*\['m', 'text'\]"):
        tools.drop_columns(url, "text")
    assert granular.open(url)[3] == {"m": 3, "text": "xxx"}


def test_a_refusal_changes_nothing(bucket):
    rows = write(url := f"{bucket}/d", shardlen=7)
    (as_path(url) / "000001/mine.bag").put(b"mine")
    with pytest.raises(FileExistsError, match="Move that file"):
        tools.rename_columns(url, {"text": "mine"})
    with pytest.raises(ValueError, match="only a shard"):
        tools.drop_columns(f"{url}/000001", "n")
    assert list(granular.open(url)) == rows

    def append_meanwhile(batch):
        write(url, shardlen=7, append=True)
        return double(batch)

    with pytest.raises(granular.BagLockedError, match="meanwhile"):
        tools.add_columns(url, append_meanwhile)
    assert list(granular.open(url)) == rows + rows
