"""What a bucket's writer has flushed reaches the bucket with the next one, or stays on the disk."""

import itertools
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import granular
from granular import BagWriter, DatasetWriter, ShardedDatasetWriter

pytestmark = pytest.mark.usefixtures("short_pauses", "spools")

SPEC = {"n": "int"}
KILLED = """
import os, sys, granular
url, kind, number = sys.argv[1:]
if kind == "bag":
    writer, row = granular.BagWriter(url, version=2, append=True), bytes
elif kind == "shards":
    writer = granular.ShardedDatasetWriter(url, {"n": "int"}, shardlen=2, append=True)
    row = lambda n: {"n": n}
else:
    writer = granular.DatasetWriter(url, {"n": "int"}, layout=kind, append=True)
    row = lambda n: {"n": n}
for _ in range(5):
    writer.append(row(len(writer)), flush=False)
writer.flush(sync=kind != "shards")
os.kill(os.getpid(), int(number))
"""


def killed(url, kind, number=signal.SIGKILL):
    run = subprocess.run([sys.executable, "-c", KILLED, url, kind, str(int(number))], check=False)
    assert run.returncode == -number


def fill(writer, numbers):
    with writer:
        for n in numbers:
            writer.append({"n": n})


def numbers(path, **options):
    return granular.open(path, **options)[:]["n"]


def kept(message):
    return Path(message.rpartition(" in ")[2].removesuffix("."))


def fail_to_store(proxy, writer, numbers):
    proxy.fault = lambda request: "forbid" if request.method == "PUT" else None
    with pytest.raises(PermissionError, match="append=True") as raised:
        fill(writer, numbers)
    proxy.reset()
    return kept(str(raised.value))


@pytest.mark.parametrize("kind", ["bag", "columns", "refs", "shards"])
def test_flushed_rows_survive_one_kill_after_another(bucket, spools, caplog, kind):
    url = f"{bucket}/x.bag" if kind == "bag" else bucket
    for number in signal.SIGTERM, signal.SIGKILL:
        killed(url, kind, number)
    if kind == "bag":
        with BagWriter(url, version=2, append=True) as writer:
            assert writer.append(bytes(10)) == 10
        assert granular.BagReader(url)[:] == [bytes(n) for n in range(11)]
    else:
        writer = (ShardedDatasetWriter if kind == "shards" else DatasetWriter)(
            url, SPEC, append=True
        )
        fill(writer, [len(writer)])
        assert numbers(url) == list(range(11))
    assert not caplog.messages and not list(spools.iterdir())


@pytest.mark.parametrize("kind", [DatasetWriter, ShardedDatasetWriter])
@pytest.mark.parametrize("fault", ["forbid", "lost"])
def test_an_upload_that_fails_from_any_request_on_is_finished(
    bucket, proxy, spools, monkeypatch, kind, fault
):
    monkeypatch.setenv("GRANULAR_ATTEMPTS", "1")
    for sound in itertools.count():
        url = f"{bucket}/{sound}"
        writer = kind(url, SPEC)
        proxy.reset()
        proxy.fault = lambda _, sound=sound: fault if len(proxy.requests) >= sound else None
        try:
            fill(writer, range(3))
            break
        except OSError:
            proxy.reset()
        try:
            kind(url, SPEC, append=True).close()
        except FileExistsError:
            assert kind is DatasetWriter  # Only the last answers were missing.
        assert numbers(url) == [0, 1, 2]
        assert not list(spools.iterdir())
    assert sound > 5


def test_rows_follow_a_large_file_whose_parts_could_not_be_joined(bucket, proxy):
    spec, rows = {"x": "bytes"}, [bytes(17 << 20), b"more"]
    proxy.fault = lambda r: "forbid" if r.method == "POST" and "uploadId" in r.query else None
    with pytest.raises(PermissionError), DatasetWriter(bucket, spec) as writer:
        writer.append({"x": rows[0]})
    proxy.reset()
    with DatasetWriter(bucket, spec, append=True) as writer:
        writer.append({"x": rows[1]})
    assert granular.open(bucket)[:]["x"] == rows


@pytest.mark.parametrize(
    ("kind", "spec", "options", "reason"),
    [
        (DatasetWriter, SPEC, {}, "append=True"),
        (DatasetWriter, {"m": "int"}, {"append": True}, "spec"),
        (DatasetWriter, SPEC, {"append": True, "layout": "refs"}, "layout"),
        (ShardedDatasetWriter, SPEC, {"append": True}, "another kind"),
    ],
)
def test_rows_that_are_not_taken_up_are_kept(bucket, proxy, caplog, kind, spec, options, reason):
    folder = fail_to_store(proxy, DatasetWriter(bucket, SPEC), range(3))
    kind(bucket, spec, **options).close()
    (message,) = caplog.messages
    assert reason in message and kept(message) == folder
    assert (len(granular.open(bucket)), numbers(folder, strict=False)) == (0, [0, 1, 2])


def test_a_writer_that_is_refused_says_where_the_rows_are(bucket, proxy):
    folder = fail_to_store(proxy, DatasetWriter(bucket, SPEC), range(3))
    fill(DatasetWriter(bucket, SPEC), [7, 8, 9])
    for _ in range(2):
        with pytest.raises(FileExistsError, match=f"kept in {folder.parent}"):
            DatasetWriter(bucket, SPEC, append=True)
    assert (numbers(bucket), numbers(folder, strict=False)) == ([7, 8, 9], [0, 1, 2])


@pytest.mark.parametrize("other", [[], [7], [0, 7]], ids=["deleted", "rewritten", "continued"])
def test_shards_never_follow_other_shards_than_their_own(bucket, proxy, s3, caplog, other):
    fill(ShardedDatasetWriter(bucket, SPEC), [0])
    folder = fail_to_store(proxy, ShardedDatasetWriter(bucket, SPEC, append=True), [1])
    s3.rm(s3.find(bucket))
    if other:
        fill(ShardedDatasetWriter(bucket, SPEC, shardlen=1), other)
    ShardedDatasetWriter(bucket, SPEC, append=True).close()
    assert "has changed" in caplog.messages[-1] and kept(caplog.messages[-1]) == folder
    assert (numbers(bucket), numbers(folder, strict=False)) == (other, [1])


def test_each_writer_takes_up_its_own_rows(bucket, proxy, caplog):
    def writer(name, start):
        url = f"{bucket}/{name}"
        return ShardedDatasetWriter(url, SPEC, shardstart=start, shardstep=2, append=True)

    places = [("a", 0), ("a", 1), ("b", 0), ("b", 1)]
    for n, place in enumerate(places):
        fail_to_store(proxy, writer(*place), [n])
    for place in places:
        writer(*place).close()
    assert (numbers(f"{bucket}/a"), numbers(f"{bucket}/b"), caplog.messages) == ([0, 1], [2, 3], [])


def test_the_rows_of_a_writer_that_is_alive_are_left_to_it(bucket):
    with DatasetWriter(bucket, SPEC) as first:
        first.append({"n": 0})
        with pytest.raises(KeyError), DatasetWriter(bucket, SPEC, append=True) as second:
            raise KeyError
        assert len(second) == 0
    assert numbers(bucket) == [0]


def test_a_spool_of_another_machine_waits_for_the_users_word(bucket, monkeypatch, spools, caplog):
    killed(bucket, "columns")
    monkeypatch.setattr("socket.gethostname", lambda: "elsewhere")
    with pytest.raises(KeyError), DatasetWriter(bucket, SPEC, append=True) as writer:
        raise KeyError
    (lock,) = spools.glob("*/spool.lock")
    assert len(writer) == 0 and f"delete {lock}" in caplog.text
    lock.unlink()
    DatasetWriter(bucket, SPEC, append=True).close()
    assert numbers(bucket) == list(range(5))


@pytest.mark.parametrize("flaw", ["writable", "link", "owner"])
def test_a_spool_that_someone_else_could_have_made_is_ignored(
    bucket, proxy, tmp_path, monkeypatch, flaw
):
    spool = fail_to_store(proxy, DatasetWriter(bucket, SPEC), range(3)).parent
    assert spool.stat().st_mode & 0o777 == 0o700
    if flaw == "writable":
        spool.chmod(0o777)
    elif flaw == "link":
        spool.symlink_to(spool.rename(tmp_path / "elsewhere"))
    else:
        monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    DatasetWriter(bucket, SPEC, append=True).close()
    assert (numbers(bucket), numbers(spool / "dataset", strict=False)) == ([], [0, 1, 2])


def test_an_import_takes_up_no_rows_of_another_source(
    bucket, proxy, s3, tmp_path, spools, monkeypatch
):
    def refuse_the_bag_last(request):
        """A file that was still on its way at the refusal could arrive in the emptied bucket."""
        if request.method != "PUT" or not request.path.endswith(".bag"):
            return None
        stored = {Path(r.path).name for r in proxy.requests if (r.method, r.status) == ("PUT", 200)}
        return "forbid" if {"n.idx", "n.bag.sum", "import.json"} <= stored else "throttle"

    monkeypatch.setenv("GRANULAR_ATTEMPTS", "100")
    (tmp_path / "old.csv").write_text("n\n0\n1\n")
    (tmp_path / "new.csv").write_text("n\n7\n8\n9\n")
    proxy.fault = refuse_the_bag_last
    with pytest.raises(PermissionError):
        granular.tools.import_data(tmp_path / "old.csv", bucket, workers=0)
    proxy.reset()
    s3.rm(s3.find(bucket))
    granular.tools.import_data(tmp_path / "new.csv", bucket, workers=0)
    assert numbers(bucket) == [7, 8, 9]
    assert not list(spools.glob("granular-spool-*"))
