"""Reading from a store gives what the local disk gives, in few requests and through faults."""

import functools
import itertools
import json
import multiprocessing
import os
import pickle
import shutil
import signal
import subprocess
import sys
import threading
import time

import loopback
import numpy as np
import pytest
from upath import UPath

import granular
from bagfile.cloud.client import scheduler
from granular.sources import Epochs, Mix, Select, Transform, Window
from granular_cli import main

SPEC = {"id": "int", "blob": "bytes", "tokens": "array", "words": "utf8[]"}
COLUMNS = {"id": "int", "blob": "bytes"}


def write(folder, spec=SPEC, count=60, shardlen=20, size=9000, seed=0, **options):
    rng = np.random.default_rng(seed)
    kind = granular.ShardedDatasetWriter if shardlen else granular.DatasetWriter
    with kind(folder, spec, **options, **({"shardlen": shardlen} if shardlen else {})) as writer:
        for index in range(count):
            point = {
                "id": index,
                "blob": rng.bytes(size - index),
                "tokens": rng.integers(0, 99, 1 + index * 7 % 40),
                "words": [f"{index} {word} " * 60 for word in range(index % 5)],
            }
            writer.append({key: point[key] for key in spec}, flush=False)
    return folder


def upload(s3, folder, url):
    files = [path for path in folder.rglob("*") if path.is_file()]
    objects = {f"{url}/{path.relative_to(folder)}": path.read_bytes() for path in files}
    s3.pipe(objects, ACL="public-read")
    return url


def plain(value):
    if isinstance(value, dict):
        return {key: plain(each) for key, each in value.items()}
    if isinstance(value, list | granular.Ragged):
        return type(value), [plain(each) for each in value]
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.tolist()
    return type(value), value


def batches(source, batch=8, **options):
    with granular.Loader(source, batch, **options) as loader:
        return [plain(each) for each in loader]


def web(proxy, url):
    return url.replace("s3:/", proxy.url)


def flip(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)


@pytest.fixture(autouse=True)
def no_late_requests():
    """Wait for what a closed loader had in flight, or the next test would count it."""
    yield
    wait_for(lambda: not scheduler._threads._unfinished)


@pytest.fixture(scope="module")
def stored(tmp_path_factory, s3):
    folder = write(tmp_path_factory.mktemp("stored") / "data")
    s3.mkdir("stored")  # No hyphen, which a client of GCS escapes and moto does not unescape.
    return granular.open(folder), upload(s3, folder, "s3://stored/d")


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("GRANULAR_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


LOADS = {
    "threads": lambda source: batches(source, ragged=["tokens"]),
    "inline": lambda source: batches(source, ragged=["tokens"], workers=0),
    "transform": lambda source: batches(
        Transform(source, lambda point, seed: {**point, "tokens": point["tokens"].sum()}), workers=2
    ),
    "budget": lambda source: batches(
        source, ragged=["tokens"], plan=granular.Bucket("tokens", budget=100, window=25)
    ),
    "windows": lambda source: batches(Window(Window(source, "words", 2), "tokens", 1)),
}


@pytest.mark.parametrize("load", LOADS)
def test_batches_equal_local_ones_through_faults(stored, proxy, load):
    local, url = stored
    proxy.fault = loopback.at_random(0.1, seed=load)
    remote = granular.open(url)
    assert LOADS[load](Epochs(remote, epochs=1)) == LOADS[load](Epochs(local, epochs=1))
    assert any(request.fault for request in proxy.requests)


def test_mixed_and_joined_readers(stored, proxy):
    local, url = stored

    def first(reader):
        source = Mix([Epochs(granular.join(local, reader)), Epochs(reader, seed=1)], [1, 2])
        with granular.Loader(source, 8, ragged=["tokens"]) as loader:
            return [plain(each) for each in itertools.islice(loader, 4)]

    assert first(granular.open(url)) == first(local)


@pytest.mark.parametrize("form", ["web", "gs", "upath", "pickled", "uncached", "whole"])
def test_every_kind_of_path(stored, proxy, monkeypatch, form):
    local, url = stored
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", proxy.url)  # GCS's XML API is that of S3.
    monkeypatch.setenv("GOOGLE_SKIP_SIGNATURE", "true")
    path = {"web": web(proxy, url), "gs": url.replace("s3:", "gs:")}.get(form, url)
    if form == "upath":
        path = UPath(url, key="id", secret="secret", client_kwargs={"endpoint_url": proxy.url})
    options = {"uncached": {"cache_index": False}, "whole": {"cache_keys": ["id"]}}.get(form, {})
    remote = granular.open(path, **options)
    remote = pickle.loads(pickle.dumps(remote)) if form == "pickled" else remote
    assert len(proxy.requests) <= 6 or form == "whole"
    assert plain(remote[[41, 3, 3]]) == plain(local[[41, 3, 3]])
    assert plain(remote[4]) == plain(local[4])
    assert remote.lengths([7, 4], "blob").tolist() == [8993, 8996]


@pytest.mark.parametrize("shards", [2, 34])
def test_opening_takes_six_requests_however_many_shards(tmp_path, bucket, s3, proxy, shards):
    upload(s3, write(tmp_path, {"id": "int"}, count=shards, shardlen=1), bucket)
    reader = granular.open(bucket)
    assert (len(reader), len(proxy.requests)) == (shards, 6)
    part = granular.ShardedDatasetReader(bucket, shardstart=1, shardstep=shards)
    assert list(part) == [{"id": 1}]


def test_a_missing_or_outdated_list(tmp_path, bucket, s3, proxy):
    ours = write(tmp_path / "ours", COLUMNS, count=30)
    theirs = write(tmp_path / "theirs", COLUMNS, count=30, checksums=False)
    upload(s3, ours, f"{bucket}/ours")
    for name, text in ("ours", "an outdated"), ("ours", "an outdated"), ("theirs", "no"):
        write(theirs, COLUMNS, count=7, append=True, checksums=False)  # As upstream would.
        url = upload(s3, theirs, f"{bucket}/{name}")
        assert granular.open(url)[:] == granular.open(theirs)[:]
        with pytest.raises(granular.StoreError, match=f"{text} list.*granular index"):
            granular.open(web(proxy, url))
    for url in f"{bucket}/none", web(proxy, f"{bucket}/none"):
        with pytest.raises(FileNotFoundError, match="none"):
            granular.open(url)


def test_a_file_is_not_an_empty_dataset(tmp_path, bucket, s3):
    (tmp_path / "x.bag").write_bytes(bytes(8))
    for folder in tmp_path, upload(s3, tmp_path, bucket):
        with pytest.raises(NotADirectoryError, match=r"x\.bag"):
            granular.open(f"{folder}/x.bag")


@pytest.mark.parametrize("name", ["0.6.0/sharded", "0.21.0/video", "0.24.2/torn"])
@pytest.mark.filterwarnings("ignore:The keys of")
def test_what_upstream_wrote(root, bucket, s3, name):
    folder = root.parent / "shared/data/upstream" / name
    if not folder.is_dir():
        pytest.skip("Upstream's datasets are not here.")
    assert plain(granular.open(upload(s3, folder, bucket))[:]) == plain(granular.open(folder)[:])


def test_a_web_server_can_be_verified(stored, proxy, capsys):
    assert not main(["verify", web(proxy, stored[1])])
    assert "60 datapoints" in capsys.readouterr().out


def test_a_server_that_refuses_what_is_missing(stored, proxy, s3):
    local, url = stored
    present = {f"/{name}" for name in s3.find(url)}
    proxy.fault = lambda request: None if request.path in present else "forbid"
    assert plain(granular.open(web(proxy, url))[[3, 59]]) == plain(local[[3, 59]])


@pytest.mark.parametrize("checksums", [True, False])
@pytest.mark.parametrize("spec", [SPEC, COLUMNS], ids=["refs", "columns"])
def test_a_value_or_a_range_is_one_request(tmp_path, bucket, s3, proxy, spec, checksums):
    local = granular.open(write(tmp_path, spec, shardlen=None, checksums=checksums))
    remote = granular.open(upload(s3, tmp_path, bucket))
    assert not checksums or len(proxy.requests) <= 3 + 4 * (len(spec) + 1)
    remote[1]
    for mask in [{"blob": True}, {"words": range(1, 4)}][: 1 + (spec is SPEC)]:
        proxy.reset()
        assert remote[59, mask] == local[59, mask]
        assert len(proxy.requests) == 1
    assert plain(list(remote)) == plain(list(local))


def test_a_batch_is_merged_and_concurrent(stored, proxy):
    local, url = stored
    remote = granular.open(url)
    remote[[1, 21, 41]]
    proxy.reset()
    proxy.delay = 0.2
    indices = [44, 2, 19, 0, 3, 2, 24]  # Of the blobs, 0 to 3 are near each other.
    assert remote[indices, ("blob", "words")] == local[indices, ("blob", "words")]
    names = sorted(request.path.rpartition("/")[2] for request in proxy.requests)
    assert names == ["blob.bag"] * 4 + ["words.bag"] * 3
    assert proxy.peak == 7


@pytest.mark.parametrize("plan", [None, granular.Bucket("words", window=20)])
def test_the_loader_fetches_ahead(stored, proxy, plan):
    source = Epochs(granular.open(stored[1]), shuffle=False, epochs=1)
    with granular.Loader(source, 20 if plan else 8, ragged=["tokens"], plan=plan) as loader:
        next(loader)
        wait_for(lambda: any("000002/blob.bag" in request.path for request in proxy.requests))


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.parametrize("cached", [False, True])
def test_damage_is_named_and_skipped_as_on_disk(tmp_path, bucket, s3, proxy, request, cached):
    folder = write(tmp_path / "data", COLUMNS, size=3000)
    flip(folder / "000001/blob.bag", 30_000)
    if cached:
        request.getfixturevalue("cache")
    remote = granular.open(upload(s3, folder, bucket))
    with pytest.raises(granular.CorruptBagError, match=r"Datapoint 29, key 'blob'.*000001/blob"):
        remote[:]
    proxy.reset()
    with pytest.raises(granular.CorruptBagError):
        remote[29]
    assert {request.method for request in proxy.requests} == {"GET"}  # No third look.
    expected = batches(granular.open(folder), 16, skip_damaged=True)
    assert batches(remote, 16, skip_damaged=True) == expected


def test_damage_deep_in_a_value_gives_the_plan_of_a_local_copy(tmp_path, bucket, s3):
    flip(write(tmp_path, COLUMNS, 6, None, size=40_000) / "blob.bag", 70_000)
    options = {"plan": granular.Bucket("blob"), "skip_damaged": True}
    expected = batches(granular.open(tmp_path), 2, **options)
    assert batches(granular.open(upload(s3, tmp_path, bucket)), 2, **options) == expected


@pytest.mark.parametrize("load", [{}, {"workers": 0}, {"plan": granular.Bucket("blob")}])
def test_a_failing_server_is_not_damage(stored, proxy, monkeypatch, load):
    monkeypatch.setenv("GRANULAR_ATTEMPTS", "2")
    options = {"ragged": ["tokens"], "skip_damaged": True, **load}
    with granular.Loader(granular.open(stored[1]), 60, **options) as loader:
        proxy.fault = lambda request: "short" if request.path.endswith("2/blob.bag") else None
        with pytest.raises(RuntimeError, match=r"StoreError: .*000002/blob.bag.* 2 attempts"):
            next(loader)
        assert sum(bool(request.fault) for request in proxy.requests) == 2
        proxy.fault = None
        assert (len(next(loader)["id"]), loader.stats()["skipped"]) == (60, 0)


@pytest.mark.parametrize("shardlen", [None, 20])
@pytest.mark.parametrize("touched", [False, True])
def test_changed_and_missing_objects(tmp_path, bucket, s3, proxy, shardlen, touched):
    reader = granular.open(upload(s3, write(tmp_path / "a", COLUMNS, 20, shardlen), bucket))
    if touched:
        reader[0]
    upload(s3, write(tmp_path / "b", COLUMNS, 20, shardlen, seed=1), bucket)
    with pytest.raises(granular.StoreError, match=r"blob\..*replaced on purpose"):
        reader[5]
    reader = granular.open(bucket)
    s3.rm_file(f"{bucket}/{'000000/' if shardlen else ''}blob.bag")
    with pytest.raises(FileNotFoundError, match=r"blob\.bag"):
        reader[5]


def test_closing_ends_the_retries(stored, proxy, monkeypatch):
    monkeypatch.setenv("GRANULAR_ATTEMPTS", "1000")
    before = set(threading.enumerate())
    loader = granular.Loader(Epochs(granular.open(stored[1])), 8, ragged=["tokens"])
    proxy.fault = lambda _: "error"
    iter(loader)
    wait_for(lambda: any(request.fault for request in proxy.requests))
    loader.close()
    assert "granular-loader" not in {each.name for each in set(threading.enumerate()) - before}


def test_ctrl_c_ends_a_stalled_read(stored, proxy):
    proxy.fault = lambda request: "stall" if request.path.endswith("blob.bag") else None
    code = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n"
    code += f"import granular; granular.open({stored[1]!r})[:]"
    env = os.environ | {"GRANULAR_TIMEOUT_SECONDS": "1000"}
    with subprocess.Popen([sys.executable, "-c", code], env=env, stderr=subprocess.PIPE) as child:
        try:
            wait_for(lambda: any(request.fault for request in proxy.requests))
            child.send_signal(signal.SIGINT)
            assert child.communicate(timeout=60)[1].endswith(b"KeyboardInterrupt\n")
        finally:
            child.kill()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_forked_workers(stored, proxy):
    local, url = stored
    options = {"executor": "process", "mp": multiprocessing.get_context("fork"), "workers": 1}
    remote = granular.open(url)
    assert batches(remote, ragged=["tokens"], **options) == batches(local, ragged=["tokens"])
    assert plain(remote[:]) == plain(local[:])


def test_states_and_reprs_hold_no_credentials(stored, proxy, caplog):
    caplog.set_level(1)
    proxy.fault = loopback.at_random(0.1)
    url = f"{web(proxy, stored[1])}?Signature=dummy".replace("//", "//me:dummy@")
    reader = granular.open(url)
    with granular.Loader(Epochs(reader), 4, ragged=["tokens"]) as loader:
        next(loader)
        assert (
            "dummy" not in f"{json.dumps(loader.save())} {reader!r} {reader._shards} {caplog.text}"
        )
    assert {request.query for request in proxy.requests} == {"Signature=dummy"}


def data_requests(proxy):
    found = [each for each in proxy.requests if each.method == "GET" and each.path.endswith(".bag")]
    proxy.reset()
    return len(found)


def test_a_second_epoch_comes_from_the_cache(stored, proxy, cache):
    local, url = stored
    remote = granular.open(url)
    remote[10:30]
    assert LOADS["threads"](Epochs(remote, epochs=1)) == LOADS["threads"](Epochs(local, epochs=1))
    assert data_requests(proxy)
    for load in "budget", "transform":  # The second in other processes.
        again = Epochs(granular.open(url), epochs=1, seed=1)
        assert LOADS[load](again) == LOADS[load](Epochs(local, epochs=1, seed=1))
    assert not data_requests(proxy)


def test_threads_work_only_while_the_cache_lacks_records(stored, proxy, cache):
    local, url = stored
    remote = granular.open(url)
    remote[:20]
    loaders = [
        granular.Loader(Epochs(Select(reader, "blob"), shuffle=False), 10)
        for reader in (local, remote)
    ]
    workers = []
    with loaders[0], loaders[1]:
        while len(workers) < 3 or workers[-1]:
            assert next(loaders[0]) == next(loaders[1])
            workers.append(loaders[1].stats()["workers"])
        assert [next(loaders[0]) for _ in range(9)] == [next(loaders[1]) for _ in range(9)]
    assert not workers[0] and workers[2]


def test_the_cache_can_be_deleted_while_in_use(stored, proxy, cache):
    local, remote = stored[0], granular.open(stored[1])
    for rows in slice(0, 30), slice(20, 50), slice(None):
        assert plain(remote[rows]) == plain(local[rows])
        shutil.rmtree(cache)


@pytest.mark.parametrize("mode", [0o755, 0o1777], ids=["own", "shared"])
def test_the_cache_is_its_users_alone(stored, proxy, cache, request, mode):
    request.addfinalizer(functools.partial(os.umask, os.umask(0)))
    cache.mkdir()
    cache.chmod(mode)
    (cache / "000000000001-65536.records1").write_bytes(b"readable by all")
    reader = granular.open(stored[1])
    reader[:]
    proxy.reset()
    reader[:]
    inside = list(cache.rglob("*"))
    assert not proxy.requests and not any(path.stat().st_mode & 0o077 for path in inside)
    assert any(path.is_dir() for path in inside) == (mode == 0o1777)
    assert cache.stat().st_mode & 0o7777 == mode


@pytest.mark.parametrize("trap", ["link", "open", "owner"])
def test_a_cache_that_someone_else_prepared_is_refused(stored, cache, tmp_path, monkeypatch, trap):
    cache.mkdir()
    cache.chmod(0o777)
    if trap == "owner":
        monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    own = cache / f"user{os.geteuid()}"
    (tmp_path / "elsewhere").mkdir(0o700)
    own.symlink_to(tmp_path / "elsewhere") if trap == "link" else own.mkdir(0o700)
    if trap == "open":
        own.chmod(0o777)
    with pytest.raises(PermissionError, match="cache_dir to a folder of your own"):
        granular.open(stored[1])[0]
    assert not list(own.iterdir())


def test_the_cache_serves_nothing_stale(tmp_path, bucket, s3, proxy, cache):
    folder = write(tmp_path / "data", COLUMNS, 5, None, checksums=False)
    for _ in range(2):
        assert granular.open(upload(s3, folder, bucket))[:] == granular.open(folder)[:]
        flip(folder / "blob.bag", 0)


@pytest.mark.parametrize("harm", ["flip", "table", "cut", "empty", "delete"])
def test_the_cache_gets_over_damage(stored, proxy, cache, monkeypatch, harm):
    monkeypatch.setenv("GRANULAR_CACHE_BYTES", str(8 << 20))
    local, url = stored
    assert granular.open(url)[:, ("blob",)] == local[:, ("blob",)]
    (segment,) = cache.glob("*-*")
    data = np.fromfile(segment, np.uint8)
    segment.unlink()
    data[slice(40_000, None, 5000) if harm == "flip" else slice(0, 32_768, 50)] ^= 8
    if harm != "delete":
        cut = {"cut": 100_000, "empty": 0}.get(harm)
        segment.with_name("9" + segment.name[1:]).write_bytes(data[:cut].tobytes())
    proxy.reset()
    for fetches in True, False:
        assert granular.open(url)[:, ("blob",)] == local[:, ("blob",)]
        assert bool(data_requests(proxy)) == fetches


def test_the_cache_keeps_its_limit_among_processes_and_kills(
    tmp_path, bucket, s3, proxy, cache, monkeypatch
):
    monkeypatch.setenv("GRANULAR_CACHE_BYTES", str(1 << 20))
    folder = write(tmp_path / "data", COLUMNS, 100, None, size=20_000)
    code = f"""
import granular, random
local, remote = granular.open({str(folder)!r}), granular.open({upload(s3, folder, bucket)!r})
while True:
    indices = random.sample(range(100), 20)
    assert remote[indices] == local[indices]
    print(flush=True)
"""
    children = [
        subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) for _ in "ab"
    ]
    try:
        assert all(child.stdout.readline() for _ in range(6) for child in children)
    finally:
        for child in children:
            child.kill()
            child.communicate()
    assert granular.open(bucket)[:] == granular.open(folder)[:]
    assert 1 << 19 < sum(path.stat().st_size for path in cache.iterdir()) <= 1 << 20


@pytest.fixture(scope="module")
def books(tmp_path_factory, s3):
    folder = tmp_path_factory.mktemp("books") / "data"
    with granular.DatasetWriter(folder, {"tokens": "array"}) as writer:
        for size in 5, 500_000, 0, 300_000:
            writer.append({"tokens": np.arange(2 * size, dtype=np.int32).reshape(-1, 2)})
    s3.mkdir("books")
    return granular.open(folder), upload(s3, folder, "s3://books/d")


def test_a_packed_row_fetches_only_its_part_of_a_long_document(books, proxy):
    plan = granular.Pack("tokens", 64, split=True)
    local, remote = (
        granular.Loader(reader, 4, plan=plan, workers=0)
        for reader in (books[0], granular.open(books[1]))
    )
    proxy.reset()
    assert plain(next(remote)) == plain(next(local))
    assert 0 < sum(request.received for request in proxy.requests) < 400_000


def test_parts_of_large_arrays_equal_local_ones(books, proxy):
    local, remote = books[0], granular.open(books[1])
    for index in (
        np.s_[3:9],
        np.s_[-7::2, 1],
        np.s_[9:3],
        np.s_[8:2:-1],
        np.s_[4, :],
        np.s_[:3, ...],
    ):
        mask = {"tokens": index}
        assert plain(remote[[0, 1, 3], mask]) == plain(local[[0, 1, 3], mask])
