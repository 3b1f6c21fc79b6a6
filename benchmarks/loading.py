"""Shuffled loading of small rows and of uneven tokens, against bagz with hand-written collates.

Each timed call is one whole epoch, shuffle included. Our loader runs with its defaults, checksums
on, and is built anew in each call. bagz keeps all of a row in one record and its index in memory,
and gets the thread count and the read size that a trial finds fastest.
"""

import functools
import itertools
import tempfile
from collections import deque
from pathlib import Path

import bagz
import numpy as np
from timing import race, report

import granular
from granular.sources import Epochs

ROW = np.dtype([("label", "<i8"), ("vector", "<f4", 32)])


def write_ours(path, spec, points, shardlen):
    with granular.ShardedDatasetWriter(path, spec, shardlen=shardlen) as writer:
        for point in points:
            writer.append(point, flush=False)
    return granular.open(path)


def write_bagz(stem, records, shards):
    size = len(records) // shards
    for shard in range(shards):
        with bagz.Writer(f"{stem}-{shard:05d}-of-{shards:05d}.bag") as writer:
            for record in records[shard * size : (shard + 1) * size]:
                writer.write(record)
    return f"{stem}@{shards}.bag"


def collate_rows(records, batch):
    rows = np.frombuffer(b"".join(records), ROW)
    labels, vectors = rows["label"], rows["vector"]  # Read-only, strided views: the least work.
    for start in range(0, len(rows), batch):
        yield {"label": labels[start : start + batch], "vector": vectors[start : start + batch]}


def collate_padded(records, batch):
    for start in range(0, len(records), batch):
        part = records[start : start + batch]
        width = max(map(len, part))
        joined = b"".join([record.ljust(width, b"\0") for record in part])
        yield np.frombuffer(joined, np.int32).reshape(len(part), -1)


def collate_flat(records, batch):
    values = np.frombuffer(b"".join(records), np.int32)
    lengths = np.fromiter(map(len, records), np.int64, len(records)) >> 2
    edges = [0, *lengths.cumsum()[batch - 1 :: batch].tolist(), len(values)]
    for number, start in enumerate(range(0, len(records), batch)):
        yield values[edges[number] : edges[number + 1]], lengths[start : start + batch]


def bagz_epoch(reader, collate, batch, rows_a_read, order=None):
    if order is None:
        order = np.random.default_rng(0).permutation(len(reader))
    for start in range(0, len(order), rows_a_read):
        yield from collate(reader.read_indices(order[start : start + rows_a_read]), batch)


def tuned_bagz(files, collate, batch):
    """Return the fastest way for bagz to run an epoch, as a function of an optional order."""
    epochs = {}
    for threads, batches in itertools.product((1, 2), (1, 4, 16, 64)):
        options = bagz.Reader.Options(
            limits_storage=bagz.LimitsStorage.IN_MEMORY, max_parallelism=threads
        )
        reader = bagz.Reader(files, options)
        epoch = functools.partial(bagz_epoch, reader, collate, batch, batch * batches)
        epochs[f"{threads} threads, {batches} batches a read"] = epoch
    trial = np.random.default_rng(1).permutation(len(reader))[:32768]
    seconds = race({name: drain(epoch, trial) for name, epoch in epochs.items()}, rounds=3)
    return epochs[min(seconds, key=seconds.get)]


def drain(epoch, *args):
    return lambda: deque(epoch(*args), maxlen=1)


def our_epoch(reader, batch, **options):
    return granular.Loader(Epochs(reader, epochs=1), batch, **options)


def our_order(count):
    loader = our_epoch([{"index": index} for index in range(count)], count)
    return next(loader)["index"]


def check(ours, theirs):
    for one, other in zip(ours, theirs, strict=True):
        if not all(np.array_equal(a, b) for a, b in zip(one, other, strict=True)):
            raise SystemExit("Our batches differ from those of bagz.")


def small_rows(folder, count=500_000, batch=256):
    rng = np.random.default_rng(0)
    rows = np.empty(count, ROW)
    rows["label"], rows["vector"] = np.arange(count), rng.random((count, 32), np.float32)
    records, order = rows.view(f"V{ROW.itemsize}").tolist(), our_order(count)
    for shards in (1, 50):
        points = (
            {"label": label, "vector": vector}
            for label, vector in zip(rows["label"].tolist(), rows["vector"], strict=True)
        )
        spec = {"label": "int", "vector": "array"}
        peer = tuned_bagz(
            write_bagz(folder / f"rows{shards}", records, shards), collate_rows, batch
        )
        with write_ours(folder / f"rows{shards}", spec, points, count // shards) as reader:
            check(map(dict.values, our_epoch(reader, batch)), map(dict.values, peer(order)))
            seconds = race({"granular": drain(our_epoch, reader, batch), "bagz": drain(peer)}, 5)
        title = f"Small rows: {count:,} of int + float32[32], batch {batch}, shards: {shards}"
        report(title, seconds, "granular", count)


def tokens(folder, count=200_000, batch=64):
    rng = np.random.default_rng(0)
    lengths = np.clip(rng.lognormal(np.log(100), 0.7, count), 1, 1024).astype(int)
    rows = np.split(rng.integers(1, 50_000, lengths.sum(), np.int32), lengths.cumsum()[:-1])
    files, order = (
        write_bagz(folder / "tokens", [row.tobytes() for row in rows], 1),
        our_order(count),
    )
    flat, padded = (tuned_bagz(files, collate, batch) for collate in (collate_flat, collate_padded))
    points = ({"tokens": row} for row in rows)
    with write_ours(folder / "tokens", {"tokens": "array"}, points, None) as reader:

        def our_ragged():
            return (part["tokens"] for part in our_epoch(reader, batch, ragged=["tokens"]))

        def our_padded():
            return (part.padded(0) for part in our_ragged())

        check(((part.values, part.shapes[:, 0]) for part in our_ragged()), flat(order))
        check(zip(our_padded()), zip(padded(order)))
        epochs = {
            "granular Ragged": our_ragged,
            "granular padded": our_padded,
            "bagz unpadded": flat,
            "bagz padded": padded,
        }
        seconds = race({name: drain(epoch) for name, epoch in epochs.items()}, 5)
    title = f"Tokens: {count:,} int32 rows of median length 100, batch {batch}"
    for ours, peers in [("Ragged", ["padded", "unpadded"]), ("padded", ["padded"])]:
        names = [f"granular {ours}", *(f"bagz {peer}" for peer in peers)]
        report(f"{title}, {ours}", {name: seconds[name] for name in names}, names[0], count)


if __name__ == "__main__":
    for workload in (small_rows, tokens):
        with tempfile.TemporaryDirectory() as temporary:
            workload(Path(temporary))
