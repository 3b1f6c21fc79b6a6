"""Writing to a bucket gives the files that a disk would hold, whatever goes wrong on the way."""

import gc
import io
import json
import multiprocessing
import os
import random
import shutil
import subprocess
import sys
import threading
import types
from pathlib import Path

import elements
import fsspec
import loopback
import numpy as np
import pyarrow.parquet as pq
import pytest
import s3fs
import upath

import bagfile
import granular
from granular import BagWriter, DatasetWriter, ShardedDatasetWriter
from granular_cli import main

pytestmark = pytest.mark.usefixtures("short_pauses", "spools")

SPEC = {"n": "int"}


def stored(s3, url):
    prefix = url.removeprefix("s3://") + "/"
    return {name.removeprefix(prefix): s3.cat(name) for name in s3.find(url)}


def on_disk(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def fill(writer, numbers):
    with writer:
        for n in numbers:
            writer.append({"n": n})


def failing(error):
    yield from range(3)
    raise error


def kept(message):
    return Path(message.rpartition(" in ")[2].removesuffix("."))


def numbers(url, **options):
    return granular.open(url, **options)[:]["n"]


def is_put(request, name):
    return request.method == "PUT" and request.path.endswith(name)


def write_everything(root):
    rng = np.random.default_rng(0)
    for name, version in ("a.bag", None), ("b.bag", 2), ("c.bagz", None):
        with BagWriter(f"{root}/{name}", version=version) as writer:
            assert [writer.append(rng.bytes(n)) for n in (0, 5000, 3)] == [0, 1, 2]
    for name, spec in ("columns", {"x": "array"}), ("refs", {"x": "array[]"}):
        for writer in (
            DatasetWriter(f"{root}/{name}", spec),
            ShardedDatasetWriter(f"{root}/{name} shards", spec, shardlen=3),
        ):
            with writer:
                writer.extend({"x": rng.random((n, 200))} for n in range(4))
            assert len(writer) == 4
    ShardedDatasetWriter(f"{root}/empty", SPEC).close()


def test_the_files_are_those_on_a_disk_despite_faults(bucket, proxy, s3, tmp_path, spools):
    write_everything(tmp_path / "disk")
    proxy.fault = loopback.at_random(0.15)
    write_everything(bucket)
    assert {request.fault for request in proxy.requests} == {None, *loopback.PASSING}
    assert stored(s3, bucket) == on_disk(tmp_path / "disk")
    assert not list(spools.iterdir())


def test_a_put_whose_answer_was_lost_is_no_race(bucket, proxy):
    seen = set()

    def lose_once(request):
        first = request.method == "PUT" and request.path not in seen
        seen.update([request.path] * first)
        return "lost" if first else None

    proxy.fault = lose_once
    fill(ShardedDatasetWriter(bucket, SPEC, shardlen=2), range(3))
    assert numbers(bucket) == [0, 1, 2]


def test_a_upath_is_written_like_a_url(bucket, s3, tmp_path):
    fill(DatasetWriter(upath.UPath(bucket) / "data", SPEC), range(3))
    fill(DatasetWriter(tmp_path / "data", SPEC), range(3))
    assert stored(s3, f"{bucket}/data") == on_disk(tmp_path / "data")


def test_a_dataset_begun_through_a_upath_is_finished_through_its_url(bucket, s3):
    with pytest.raises(KeyError):
        fill(DatasetWriter(upath.UPath(bucket), SPEC), failing(KeyError()))
    assert not s3.find(bucket)
    fill(DatasetWriter(bucket, SPEC, append=True), [3])
    assert numbers(bucket) == [0, 1, 2, 3]


def test_a_bag_through_a_upath_can_be_written_anew_or_have_its_index_elsewhere(bucket, s3):
    data, index = upath.UPath(bucket) / "x.bag", upath.UPath(bucket) / "tables" / "x.idx"
    for record, options in (b"a", {"version": 2}), (b"b", {}), (b"c", {"idx_path": index}):
        with BagWriter(data, **options) as writer:
            writer.append(record)
        assert granular.BagReader(data, options.get("idx_path"))[:] == [record]
        s3.rm([f"{bucket}/x.bag", f"{bucket}/x.idx"])  # The checksums stay.


def test_an_elements_path_flushes_and_appends_through_its_own_client(bucket, proxy, tmp_path):
    def local(url):
        return tmp_path / url.removeprefix("s3://")

    class Path(elements.path.TFPath):
        __module__ = "elements.path"  # As if it were one of the library's own.
        gfile = types.SimpleNamespace(
            GFile=lambda url, mode: fsspec.filesystem("file").open(local(url), mode),
            exists=lambda url: local(url).exists(),
            glob=lambda url: [f"{url[:-1]}{path.name}" for path in local(url).parent.iterdir()],
            makedirs=lambda url: local(url).mkdir(parents=True, exist_ok=True),
        )

    for n in range(2):
        for kind, name in (DatasetWriter, ""), (ShardedDatasetWriter, "000000"):
            path = Path(bucket) / kind.__name__
            with kind(path, SPEC, append=True) as writer:
                writer.append({"n": n})
                assert numbers(local(str(path)) / name, strict=False) == list(range(n + 1))
            assert numbers(path) == list(range(n + 1))
        with BagWriter(Path(bucket) / "x.bag", append=True) as writer:
            assert writer.append(b"x") == n
    assert not proxy.requests


@pytest.mark.parametrize("change", ["configuration", "client"])
def test_a_upath_keeps_what_fsspec_was_told(bucket, proxy, s3_server, monkeypatch, request, change):
    class Direct(s3fs.S3FileSystem):
        def __init__(self):
            super().__init__(endpoint_url=s3_server)

    if change == "client":
        fsspec.register_implementation("s3", Direct, clobber=True)
        request.addfinalizer(lambda: fsspec.register_implementation("s3", Direct.__base__, True))
    else:
        monkeypatch.setitem(fsspec.config.conf, "s3", {"endpoint_url": s3_server})
    fill(DatasetWriter(upath.UPath(bucket) / "data", SPEC), [1])
    assert numbers(upath.UPath(bucket) / "data") == [1]
    assert not proxy.requests
    assert numbers(f"{bucket}/data") == [1]


def test_a_large_file_goes_in_parts(bucket, proxy, s3):
    record = random.Random(0).randbytes(17 << 20)
    with BagWriter(f"{bucket}/x.bag") as writer:
        writer.append(record)
    assert max(request.sent for request in proxy.requests) < len(record)
    assert s3.cat(f"{bucket}/x.bag") == record


def test_shards_go_up_while_the_next_fill_and_appear_in_order(bucket, proxy, spools):
    proxy.delay, most = 0.01, 0
    with ShardedDatasetWriter(bucket, SPEC, shardlen=1) as writer:
        for n in range(11):
            writer.append({"n": n})
            most = max(most, len(list(spools.glob("*/0*"))))
    assert 2 < most <= 9
    puts = [r.path.split("/", 2)[2] for r in proxy.requests if r.method == "PUT"]
    assert [p for p in puts if "spec" in p] == [f"{n:06}/spec.json" for n in range(11)]
    for n in range(11):
        own = [p for p in puts if p.startswith(f"{n:06}/") and "shards.json" not in p]
        assert (own[0], own[-1]) == (f"{n:06}/writer.lock", f"{n:06}/spec.json")


def test_only_a_sync_stores_a_shard_that_is_not_full(bucket, s3):
    with ShardedDatasetWriter(bucket, SPEC, shardlen=10) as writer:
        writer.append({"n": 0})
        writer.flush()
        assert (len(writer), list(stored(s3, bucket))) == (1, ["000000/shards.json"])
        writer.flush(sync=True)
        assert numbers(bucket) == [0]
        writer.append({"n": 1})
    assert (numbers(bucket), writer.shards) == ([0, 1], 2)


def test_a_sharded_dataset_is_continued_in_a_new_shard(bucket, s3):
    fill(ShardedDatasetWriter(bucket, SPEC, shardlen=2), range(3))
    with pytest.raises(FileExistsError, match="3 records"):
        ShardedDatasetWriter(bucket, SPEC, append=False)
    with pytest.raises(ValueError, match="one spec"):
        ShardedDatasetWriter(bucket, {"n": "utf8"}, append=True)
    with ShardedDatasetWriter(bucket, SPEC, shardlen=2, append=True) as writer:
        assert writer.append({"n": 3}) == 3
        writer.flush(sync=True)
        assert numbers(bucket) == [0, 1, 2, 3]
    listed = json.loads(s3.cat(f"{bucket}/000000/shards.json"))["shards"]
    assert [bags[0][0] for _, bags, *_ in listed] == [2, 1, 1]


def test_writers_share_a_prefix(bucket):
    writers = [ShardedDatasetWriter(bucket, SPEC, granular.encoders, 1, n, 2) for n in range(2)]
    fill(writers[1], [1, 3])
    fill(writers[0], [0, 2])
    assert numbers(bucket) == [0, 1, 2, 3]


def test_what_exists_is_refused_on_opening(bucket, s3):
    fill(DatasetWriter(f"{bucket}/plain", SPEC), [1])
    fill(ShardedDatasetWriter(f"{bucket}/shards", SPEC), [1])
    s3.rm(f"{bucket}/shards/000000/spec.json")
    before = stored(s3, bucket)
    for error, message, attempt in [
        (
            FileExistsError,
            "cannot append",
            lambda: DatasetWriter(f"{bucket}/plain", SPEC, append=True),
        ),
        (FileExistsError, "cannot append", lambda: BagWriter(f"{bucket}/plain/n.bag", append=True)),
        (FileExistsError, "another bag", lambda: BagWriter(f"{bucket}/plain/n.train")),
        (FileExistsError, "sharded", lambda: DatasetWriter(f"{bucket}/shards", SPEC)),
        (ValueError, "shardstart=0", lambda: DatasetWriter(f"{bucket}/shards/000000", SPEC)),
        (ValueError, "not sharded", lambda: ShardedDatasetWriter(f"{bucket}/plain", SPEC)),
        (FileNotFoundError, "missing", lambda: ShardedDatasetWriter(f"{bucket}/shards", SPEC)),
        (FileNotFoundError, "bucket", lambda: DatasetWriter("s3://absent/data", SPEC)),
    ]:
        with pytest.raises(error, match=message):
            attempt()
    assert stored(s3, bucket) == before


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_a_web_server_is_refused_without_a_request(proxy, scheme):
    url = proxy.url.replace("http", scheme) + "/data"
    for kind, *spec in [BagWriter], [DatasetWriter, SPEC], [ShardedDatasetWriter, SPEC]:
        with pytest.raises(PermissionError, match="s3://"):
            kind(url, *spec)
    assert not proxy.requests


@pytest.mark.parametrize("kind", [KeyError, KeyboardInterrupt, SystemExit])
def test_an_exception_inside_with_keeps_half_a_dataset_local(bucket, s3, caplog, kind):
    with pytest.raises(kind, match=r"Nothing was written.* 3 records") as dataset:
        fill(DatasetWriter(bucket, SPEC), failing(kind()))
    with pytest.raises(kind) as bag, BagWriter(f"{bucket}/x.bag") as writer:
        for n in failing(kind()):
            writer.append(bytes(n))
    notes = dataset.value.__notes__ + bag.value.__notes__
    assert (s3.find(bucket), caplog.messages) == ([], [] if kind is KeyError else notes)
    assert numbers(kept(notes[0]), strict=False) == [0, 1, 2]
    assert granular.BagReader(kept(notes[1]) / "x.bag")[:] == [bytes(n) for n in range(3)]


def test_an_exception_inside_with_stores_shards_since_they_can_be_continued(bucket):
    with pytest.raises(KeyboardInterrupt):
        fill(ShardedDatasetWriter(bucket, SPEC, shardlen=2), failing(KeyboardInterrupt()))
    assert numbers(bucket, strict=False) == [0, 1, 2]


@pytest.mark.parametrize(
    ("fault", "error"), [("forbid", PermissionError), ("error", bagfile.StoreError)]
)
def test_a_failed_upload_says_what_is_stored_and_keeps_the_rest(
    bucket, proxy, spools, monkeypatch, fault, error
):
    monkeypatch.setenv("GRANULAR_ATTEMPTS", "2")
    proxy.fault = lambda request: fault if is_put(request, "000001/n.bag") else None
    writer = ShardedDatasetWriter(bucket, SPEC, shardlen=2)
    with pytest.raises(error, match=r"000001/n\.bag.* has 2 records") as raised:
        fill(writer, range(100))
    assert numbers(bucket, strict=False) == [0, 1]
    with pytest.raises(ValueError, match="closed"):
        writer.append({"n": 0})
    proxy.reset()
    assert f"The {len(writer) - 2} after" in str(raised.value)
    assert numbers(kept(str(raised.value)), strict=False) == list(range(2, len(writer)))
    fill(ShardedDatasetWriter(bucket, SPEC, append=True), [len(writer)])
    assert numbers(bucket) == list(range(len(writer) + 1))
    assert not list(spools.iterdir())


KILLED = """
import sys, granular
kind, url = getattr(granular, sys.argv[2]), sys.argv[1]
with kind(url, {"n": "int"}, granular.encoders, *map(int, sys.argv[3:])) as writer:
    writer.extend({"n": n} for n in range(6))
"""
UNCLOSED = """
import sys, granular
writer = granular.ShardedDatasetWriter(sys.argv[1], {"n": "int"}, shardlen=1)
writer.append({"n": 0})
writer.append({"n": 1})
"""


def kill_at(proxy, name, *arguments):
    """Run a writer, and kill it while it waits for the answer to a put."""
    reached = threading.Event()
    proxy.fault = lambda request: (reached.set() or "stall") if is_put(request, name) else None
    with subprocess.Popen([sys.executable, "-c", KILLED, *arguments]) as child:
        try:
            assert reached.wait(60)
        finally:
            child.kill()
    proxy.reset()


def test_a_killed_upload_is_unseen_and_then_replaced(bucket, proxy, s3, tmp_path, spools):
    kill_at(proxy, "000001/n.bag", bucket, "ShardedDatasetWriter", "2")
    (spool,) = spools.iterdir()
    shutil.rmtree(spool)  # As on another machine.
    with ShardedDatasetWriter(bucket, SPEC, shardlen=2, append=True) as writer:
        # The first shard may have been on its way too.
        found = list(range(len(writer)))
        assert found in ([], [0, 1])
        if found:
            assert numbers(bucket, strict=False) == found
        writer.extend({"n": n} for n in [*range(len(writer), 2), 100])
    fill(ShardedDatasetWriter(tmp_path / "disk", SPEC, shardlen=2), [0, 1, 100])
    files = stored(s3, bucket)
    files.pop("000000/writer.lock", None)  # The kill may have come just before its removal.
    assert files == on_disk(tmp_path / "disk")
    assert not list(spools.iterdir())


def test_an_unfinished_upload_is_neither_an_empty_dataset_nor_a_silent_gap(bucket, proxy):
    kill_at(proxy, "000000/spec.json", bucket, "ShardedDatasetWriter", "8", "0", "2")
    with pytest.raises(granular.CorruptBagError, match="unfinished"):
        granular.open(bucket)
    fill(ShardedDatasetWriter(bucket, SPEC, shardstart=1, shardstep=2), [8])
    with pytest.raises(granular.CorruptBagError, match="unfinished"):
        granular.open(bucket)
    assert numbers(bucket, strict=False) == [8]


def test_the_commands_write_to_a_bucket_despite_faults(bucket, proxy, s3, tmp_path):
    rows = [{"n": n, "text": f"row {n}"} for n in range(5)]
    (tmp_path / "in.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    data, listed = f"{bucket}/data", f"{bucket}/data/000000/shards.json"
    proxy.fault = loopback.at_random(0.1)
    assert main(["import", str(tmp_path / "in.jsonl"), data, "--shard-len", "3"]) == 0
    before = json.loads(s3.cat(listed))["id"]
    s3.rm(listed)
    assert (main(["index", data]), json.loads(s3.cat(listed))["id"]) == (0, before)
    assert main(["verify", data, "--copy-to", f"{bucket}/copy"]) == 0
    assert main(["export", f"{bucket}/copy", f"{bucket}/out.jsonl"]) == 0
    assert list(map(json.loads, s3.cat(f"{bucket}/out.jsonl").splitlines())) == rows
    assert main(["export", data, f"{bucket}/out.parquet"]) == 0
    assert pq.read_table(io.BytesIO(s3.cat(f"{bucket}/out.parquet"))).to_pylist() == rows
    names = sorted(name.rpartition("/")[2] for name in s3.ls(bucket))
    assert names == ["copy", "data", "out.jsonl", "out.parquet"]


def test_an_import_goes_on_after_its_first_upload_failed(bucket, proxy, tmp_path):
    (tmp_path / "in.csv").write_text("n\n0\n1\n2\n")
    for name in "000000/writer.lock", "000000/spec.json":
        proxy.fault = lambda request, name=name: "forbid" if is_put(request, name) else None
        with pytest.raises(PermissionError):
            granular.tools.import_data(tmp_path / "in.csv", bucket, shardlen=2)
    proxy.reset()
    granular.tools.import_data(tmp_path / "in.csv", bucket, shardlen=2)
    assert numbers(bucket) == [0, 1, 2]


def test_a_killed_upload_of_another_spec_is_replaced(bucket, proxy, s3, caplog):
    kill_at(proxy, "spec.json", bucket, "DatasetWriter")
    with pytest.raises(FileNotFoundError):
        granular.open(bucket)
    DatasetWriter(bucket, {"m": "int"}).close()
    assert numbers(kept(caplog.messages[0]), strict=False) == list(range(6))
    assert sorted(stored(s3, bucket)) == [
        "m.bag",
        "m.bag.sum",
        "m.idx",
        "manifest.json",
        "spec.json",
    ]


def test_the_later_of_two_writers_fails_and_changes_nothing(bucket, s3):
    first, second = (ShardedDatasetWriter(bucket, SPEC, shardlen=1) for _ in range(2))
    fill(first, [0])
    before = stored(s3, bucket)
    with pytest.raises(FileExistsError, match="Another writer"):
        fill(second, [0, 11, 12])
    assert stored(s3, bucket) == before


def test_of_writers_that_race_exactly_one_wins(bucket, proxy):
    proxy.delay = 0.005
    writers, won = [ShardedDatasetWriter(bucket, SPEC, shardlen=1) for _ in range(3)], []

    def run(rank):
        try:
            fill(writers[rank], [rank] * 3)
            won.append(rank)
        except (FileExistsError, granular.BagLockedError):
            pass

    threads = [threading.Thread(target=run, args=[rank]) for rank in range(3)]
    for action in threading.Thread.start, threading.Thread.join:
        for thread in threads:
            action(thread)
    assert len(won) == 1
    assert numbers(bucket) == won * 3


@pytest.mark.parametrize(
    ("method", "size"), [("PUT", 1), ("POST", 17 << 20)], ids=["small", "in parts"]
)
def test_a_slow_writer_that_is_taken_over_fails(bucket, proxy, s3, monkeypatch, method, size):
    monkeypatch.setenv("GRANULAR_ATTEMPTS", "100")
    monkeypatch.setattr("bagfile.cloud.client.scheduler.LONGEST_PAUSE", 0.3)
    spec, held, errors = {"x": "bytes"}, threading.Event(), []

    def hold(request):
        # Only the slow writer's record has a size other than 2.
        if request.method == method and request.path.endswith("x.bag") and request.sent != 2:
            held.set()
            return "throttle"

    def run_slow():
        try:
            with DatasetWriter(bucket, spec) as slow:
                slow.append({"x": b"s" * size})
        except OSError as error:
            errors.append(error)

    proxy.fault = hold
    thread = threading.Thread(target=run_slow)
    thread.start()
    assert held.wait(60)
    with DatasetWriter(bucket, spec) as fast:
        fast.append({"x": b"ff"})
    proxy.reset()
    thread.join()
    assert "Another writer" in str(errors[0])
    assert granular.open(bucket)[:] == {"x": [b"ff"]}


def test_a_writer_that_is_never_closed_loses_nothing(bucket, s3, caplog):
    subprocess.run([sys.executable, "-c", UNCLOSED, f"{bucket}/exit"], check=True)
    assert numbers(f"{bucket}/exit", strict=False) == [0, 1]
    DatasetWriter(f"{bucket}/freed", SPEC).append({"n": 2}, flush=False)
    gc.collect()
    assert "without close()" in caplog.text and not s3.find(f"{bucket}/freed")
    DatasetWriter(f"{bucket}/freed", SPEC, append=True).close()
    assert numbers(f"{bucket}/freed") == [2]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_leaves_its_parents_writer_alone_and_writes_its_own(bucket):
    def child():
        with pytest.raises(ValueError, match="fork"):
            writer.append({"n": 9})
        writer.close()
        with BagWriter(f"{bucket}/large.bag") as own:
            own.append(bytes(17 << 20))

    with DatasetWriter(f"{bucket}/parent", SPEC) as writer:
        writer.append({"n": 0})
        process = multiprocessing.get_context("fork").Process(target=child)
        process.start()
        process.join()
        writer.append({"n": 1})
    assert (process.exitcode, numbers(f"{bucket}/parent")) == (0, [0, 1])
    assert granular.BagReader(f"{bucket}/large.bag").size == (17 << 20) + 8
