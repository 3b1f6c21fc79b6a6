"""What the loader benchmarks share: the stopwatch, the search for settings, and four peers.

Our loader runs with its defaults, checksums on, and is built anew for each epoch, on a reader that
stays open and so checks each block once. A peer gets the settings that a trial finds fastest.
Contenders take turns, and a figure is a median.
"""

import collections
import functools
import itertools
import json
import math
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import bagz
import numpy as np
from offline import OFFLINE
from storage import upstream
from timing import CORES, report

import granular
from granular.sources import Epochs

os.environ.update(OFFLINE)

UPSTREAM = "0.24.2"
LITDATA_WORKERS = {
    "no workers": (0, "process"),
    "threads": (CORES, "thread"),
    "processes": (CORES, "process"),
}


class Contender(NamedTuple):
    """A way to load a shuffled epoch. A slow one is timed on `seconds` after its first batch."""

    epoch: Callable[[], Iterator]
    seconds: float | None = None


class Pace(NamedTuple):
    """Seconds a batch: with the wait for the first one, and without."""

    whole: float
    running: float


def pace(contender):
    start = time.perf_counter()
    batches = contender.epoch()
    next(batches)
    first, count = time.perf_counter(), 0
    for _ in batches:
        count += 1
        if contender.seconds and time.perf_counter() - first > contender.seconds:
            break
    stop = time.perf_counter()
    batches.close()
    running = (stop - first) / count
    return Pace(running if contender.seconds else (stop - start) / (count + 1), running)


def compare(contenders, rounds):
    """Return each contender's median `Pace`."""
    paces = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, contender in contenders.items():
            paces[name].append(pace(contender))
    return {
        name: Pace(*map(statistics.median, zip(*each, strict=True))) for name, each in paces.items()
    }


def fastest(package, settings, rounds=2):
    """Try a peer's settings, and return the contender with the fastest single run."""
    trials = [compare(settings, 1) for _ in range(rounds)]
    best = min(settings, key=lambda name: min(trial[name].whole for trial in trials))
    release = UPSTREAM if package == "upstream" else version(package)
    print(f"{package} {release} is fastest with {best}", flush=True)
    return settings[best]


def sample(contender, slow=8):
    """Yield the batches to check: a whole epoch, or a few of a slow contender's."""
    batches = contender.epoch()
    yield from itertools.islice(batches, slow if contender.seconds else None)
    batches.close()


def require(condition, name):
    if not condition:
        raise SystemExit(f"The batches of {name} are wrong.")


def publish(title, seconds, batch, target):
    """Record the rates, given seconds a batch. The target is against the fastest other."""
    report(title, seconds, "granular", batch, {"": target})


def main(workload):
    with tempfile.TemporaryDirectory() as temporary:
        workload(Path(temporary))


def write_ours(path, spec, points, shardlen=None):
    with granular.ShardedDatasetWriter(path, spec, shardlen=shardlen) as writer:
        for point in points:
            writer.append(point, flush=False)
    return granular.open(path)


def our_epoch(reader, batch, **options):
    return granular.Loader(Epochs(reader, epochs=1), batch, **options)


def write_bagz(stem, records, shards=1):
    size = len(records) // shards
    for shard in range(shards):
        with bagz.Writer(f"{stem}-{shard:05d}-of-{shards:05d}.bag") as writer:
            for record in records[shard * size : (shard + 1) * size]:
                writer.write(record)
    return f"{stem}@{shards}.bag"


def open_bagz(files, threads=1):
    in_memory = bagz.LimitsStorage.IN_MEMORY
    return bagz.Reader(
        files, bagz.Reader.Options(limits_storage=in_memory, max_parallelism=threads)
    )


def shuffled(count, size, order=None):
    """Cut a random order, or the given one, into runs of `size` indices."""
    if order is None:
        order = np.random.default_rng(0).permutation(count)
    return (order[start : start + size] for start in range(0, count, size))


def tuned_bagz(files, collate, batch):
    """bagz with a hand-written collate. Its epoch takes an optional order."""

    def epoch(reader, batches, order=None):
        for indices in shuffled(len(reader), batch * batches, order):
            yield from collate(reader.read_indices(indices), batch)

    return fastest(
        "bagz",
        {
            f"max_parallelism={threads}, {batches} batches a read": Contender(
                functools.partial(epoch, open_bagz(files, threads), batches)
            )
            for threads, batches in itertools.product({1, CORES}, (1, 4, 16, 64))
        },
    )


def tuned_upstream(path, batch, **decoders):
    """Upstream's loader on our files, which it holds in memory, with forked workers."""
    library = upstream(UPSTREAM)
    folder = next(path.rglob("spec.json")).parent
    keys = tuple(json.loads((folder / "spec.json").read_text()))
    reader = library.DatasetReader(folder, library.decoders | decoders, cache_keys=keys)
    source, fork = library.sources.Epochs(reader), multiprocessing.get_context("fork")

    def epoch(workers):
        loader = library.Loader(source, batch, workers=workers, recycle_after=2, mp=fork)
        try:
            yield from loader
        finally:
            loader.close()

    counts = sorted({1, CORES, 2 * CORES})
    settings = {f"workers={n}": Contender(functools.partial(epoch, n), 0.7) for n in counts}
    return fastest("upstream", settings, 1)


def tuned_lance(path, table, collate, batch, reads=(16, 256)):
    """Lance's `take` of several batches at a time, on threads that work ahead.

    `collate` cuts an Arrow table into batches. The epoch takes an optional order.
    """
    import lance
    import pyarrow as pa

    warnings.filterwarnings("ignore", "lance is not fork-safe")  # No child process uses it.

    def write(encoding):
        hints = {
            "lance-encoding:structural-encoding": encoding,
            "lance-encoding:compression": "none",
        }
        schema = pa.schema([field.with_metadata(hints) for field in table.schema])
        data = pa.Table.from_arrays(table.columns, schema=schema) if encoding else table
        return lance.write_dataset(data, f"{path}-{encoding}")

    def epoch(dataset, batches, threads, order=None):
        def read(indices):
            return list(collate(dataset.take(pa.array(indices)).combine_chunks(), batch))

        ahead = collections.deque()
        with ThreadPoolExecutor(threads) as pool:
            for indices in shuffled(len(table), batch * batches, order):
                ahead.append(pool.submit(read, indices))
                if len(ahead) > threads:
                    yield from ahead.popleft().result()
            while ahead:
                yield from ahead.popleft().result()

    datasets = {"its default encoding": write(""), "fullzip": write("fullzip")}
    settings = {
        f"{name}, {batches} batches a read, {threads} threads": Contender(
            functools.partial(epoch, dataset, batches, threads)
        )
        for name, dataset in datasets.items()
        for batches, threads in itertools.product(reads, (CORES, 2 * CORES))
    }
    return fastest("pylance", settings, 1)


def import_litdata():
    sys.path.append(str(Path(__file__).resolve().parents[1] / ".nox" / "litdata"))
    import litdata

    return litdata


def tuned_litdata(path, records, collate, batch, reads=(1, 16)):
    """LitData's own loader on raw records, with workers that outlive an epoch.

    It shuffles only the order of its chunks and within each, and each worker ends on a short batch.
    """
    litdata = import_litdata()
    if not path.exists():
        path.mkdir()
        cache = litdata.streaming.Cache(str(path), chunk_size=math.ceil(len(records) / (4 * CORES)))
        for index, record in enumerate(records):
            cache[index] = record
        cache.done()
        cache.merge()

    def epoch(loader):
        for batches in loader:
            yield from batches

    settings = {}
    for (name, (workers, backend)), batches in itertools.product(LITDATA_WORKERS.items(), reads):
        loader = litdata.StreamingDataLoader(
            litdata.StreamingDataset(str(path), shuffle=True),
            batch_size=batch * batches,
            collate_fn=lambda records: list(collate(records, batch)),
            num_workers=workers,
            backend=backend,
            persistent_workers=workers > 0,
        )
        settings[f"{name}, {batches} batches a read"] = Contender(functools.partial(epoch, loader))
    return fastest("litdata", settings)
