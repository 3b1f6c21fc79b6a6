"""Loading from an object store that answers after 30 ms, and what a shard and a request cost.

All contenders ask the same server. Ours is timed on a whole epoch, from opening the dataset on.
Upstream is timed once its 32 workers run, with its tables and labels in memory, through a path
that does the least that an HTTP client can.
"""

import contextlib
import functools
import http.client
import multiprocessing
import os
import subprocess
import sys
import time
import tracemalloc
from pathlib import Path, PurePosixPath

import numpy as np
from loading import UPSTREAM, Contender, compare, main, our_epoch, publish, require, sample
from storage import upstream
from timing import figure

import granular
from granular.datasets.format.manifest import read_manifest
from granular.datasets.format.root import DatasetRoot

DELAY, RECORDS, SIZE, BATCH = 0.03, 3200, 100_000, 32


@contextlib.contextmanager
def server(folder, delay):
    """Serve a folder's subfolders as buckets, and point S3 clients at it. Give its address."""
    command = [sys.executable, Path(__file__).with_name("server.py"), folder, str(delay)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        host = f"127.0.0.1:{int(child.stdout.readline())}"
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            del os.environ[name]
        os.environ.update(
            AWS_ENDPOINT_URL=f"http://{host}",
            AWS_REGION="us-east-1",
            AWS_ACCESS_KEY_ID="dummy",
            AWS_SECRET_ACCESS_KEY="dummy",
            AWS_EC2_METADATA_DISABLED="true",
            NO_PROXY="127.0.0.1",
        )
        try:
            yield host
        finally:
            child.kill()


@functools.cache
def connection(host, pid):
    return http.client.HTTPConnection(host)


def ask(host, method, path, **headers):
    link = connection(host, os.getpid())
    link.request(method, path, headers=headers)
    return link.getresponse()


def requests(host):
    return int(ask(host, "GET", "/count").read())


class WebPath:
    """A path and its open file in one: each read is one request, on a connection that stays."""

    def __init__(self, host, path):
        self.host, self.path, self.at = host, PurePosixPath(path), 0
        self.name, self.parent = self.path.name, None

    def __truediv__(self, name):
        return WebPath(self.host, self.path / name)

    def with_suffix(self, suffix):
        return WebPath(self.host, self.path.with_suffix(suffix))

    def open(self, mode="rb", buffering=-1):
        return WebPath(self.host, self.path)

    def seek(self, at, whence=os.SEEK_SET):
        self.at = at

    def read(self, size=None):
        span = {"Range": f"bytes={self.at}-{self.at + size - 1}"} if size else {}
        return ask(self.host, "GET", str(self.path), **span).read()

    read_bytes = read

    def __enter__(self):
        return self

    def close(self, *_):
        pass

    __exit__ = close


def upstream_epoch(host):
    library = upstream(UPSTREAM)
    reader = library.DatasetReader(WebPath(host, "/b/data"), library.decoders, cache_keys=("id",))
    source, fork = library.sources.Epochs(reader), multiprocessing.get_context("fork")
    loader = library.Loader(source, BATCH, workers=32, recycle_after=2, mp=fork)
    try:
        yield from loader
    finally:
        loader.close()


def one_at_a_time(reader):
    for index in np.random.default_rng(0).permutation(RECORDS).tolist():
        yield reader[index, ("x",)]


def loading(folder):
    rng = np.random.default_rng(0)
    with granular.DatasetWriter(folder / "b/data", {"id": "int", "x": "array"}) as writer:
        for index in range(RECORDS):
            writer.append({"id": index, "x": rng.integers(0, 256, SIZE, np.uint8)}, flush=False)
    local, url = granular.open(folder / "b/data"), "s3://b/data"
    with server(folder, DELAY) as host:
        contenders = {
            "upstream, 32 workers": Contender(functools.partial(upstream_epoch, host), 1.5),
            "granular": Contender(lambda: our_epoch(granular.open(url), BATCH)),
        }
        for name, contender in contenders.items():
            for batch in sample(contender):
                require(np.array_equal(batch["x"], local.take(batch["id"])["x"]), name)
        warm = granular.open(url)
        warm.take(range(0, RECORDS, 100))  # Its tables and checksums.
        contenders["one request at a time"] = Contender(lambda: one_at_a_time(warm), 0.5)
        seconds = {name: pace.whole for name, pace in compare(contenders, 3).items()}
        seconds["one request at a time"] *= BATCH
        title = "Shuffled records of 100 KB from S3, with 30 ms a request"
        for name, target in ("one request at a time", 20), ("upstream, 32 workers", 1):
            publish(title, {key: seconds[key] for key in ("granular", name)}, BATCH, target)

        before, cpu = requests(host), time.process_time()
        sum(1 for _ in our_epoch(warm, BATCH))
        cpu, count = time.process_time() - cpu, requests(host) - before
        figure("Requests for a datapoint, with tables in memory", count / RECORDS)
        figure("CPU for a request of 100 KB, with checks and the loader", cpu / count * 1e6, "µs")

        granular.network.cache_dir = folder / "cache"
        cached = granular.open(url)
        del granular.network.cache_dir
        readers = {"local disk": local, "granular": cached}
        epochs = {k: Contender(functools.partial(our_epoch, r, BATCH)) for k, r in readers.items()}
        compare(epochs, 1)
        second = {name: pace.whole for name, pace in compare(epochs, 1).items()}
        later = {name: pace.whole for name, pace in compare(epochs, 7).items()}
        publish("The second epoch, from the disk cache", second, BATCH, 1 / 1.5)
        publish("Later epochs, from the disk cache", later, BATCH, 1 / 1.5)


def many_shards(folder, count):
    """Make a dataset whose shards are all links to one."""
    spec = {"id": "int", "x": "bytes", "words": "utf8[]"}
    with granular.ShardedDatasetWriter(folder, spec) as writer:
        for index in range(1000):
            writer.append({"id": index, "x": bytes(5001), "words": ["word"] * 3}, flush=False)
    manifest = read_manifest(DatasetRoot(folder, True))
    manifest.entries = dict.fromkeys(range(count), manifest.entries[0])
    manifest.write(0)
    for number in range(1, count):
        (folder / f"{number:06}").symlink_to("000000")


def traced(work):
    """Return what a function gives, and the bytes that it leaves allocated."""
    tracemalloc.start()
    try:
        return work(), tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()


def costs(folder):
    counts = (10, 1000, 10_000)
    for count in counts:
        many_shards(folder / f"b/{count}", count)
    with granular.BagWriter(folder / "b/rows.bag") as writer:
        for _ in range(200_000):
            writer.append(bytes(200), flush=False)
    with server(folder, DELAY) as host:
        granular.open("s3://b/10")
        for count in counts:
            before, start = requests(host), time.perf_counter()
            granular.open(f"s3://b/{count}")
            seconds, asked = time.perf_counter() - start, requests(host) - before
            figure(f"Opening {count:,} shards of four bags", seconds, f"s, in {asked} requests")
        _, size = traced(lambda: granular.open("s3://b/10000"))
        figure("Memory for a bag that has not been read", size / 40_000, "B")
    with server(folder, 0) as host:
        granular.network.table_bytes = 1  # As when the dataset is far larger than that memory.
        reader, firsts = granular.open("s3://b/1000"), np.arange(100) * 1000
        reader.take(firsts + 100_500, ("x",))
        _, size = traced(lambda: len(reader.take(firsts + 500, ("x",))))
        figure("More memory for one that has", size / 200, "B")
        for name, shift in ("A shard's first", 200_100), ("A later", 200_300):
            before, cpu = requests(host), time.process_time()
            reader.take(firsts + shift, ("x",))
            cpu, count = time.process_time() - cpu, requests(host) - before
            title = f"{name} value, through references, with no table in memory"
            figure(title, count / 100, f"requests, of {cpu / count * 1e6:.0f} µs of CPU each")
        del granular.network.table_bytes
        rows = granular.BagReader("s3://b/rows.bag")
        _, size = traced(lambda: len(rows.take(range(0, 200_000, 2000))))
        figure("Memory for the table and checksums of a record of 200 B", size / 200_000, "B")


def workload(folder):
    loading(folder)
    costs(folder)


if __name__ == "__main__":
    main(workload)
