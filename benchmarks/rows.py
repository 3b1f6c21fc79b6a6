"""Shuffled small rows, against bagz, Lance, LitData, Grain, Hugging Face and upstream Granular.

bagz, LitData and ArrayRecord keep all of a row in one raw record, so that a collate is one join.
"""

import functools
import itertools

import loading
import numpy as np
import pyarrow as pa
from loading import CORES, Contender, compare, fastest, publish, require, shuffled

ROW = np.dtype([("label", "<i8"), ("vector", "<f4", 32)])
SPEC = {"label": "int", "vector": "array"}
BATCH = 256


def make_rows(count):
    rows = np.empty(count, ROW)
    rows["label"] = np.arange(count)
    rows["vector"] = np.random.default_rng(0).random((count, 32), np.float32)
    return rows


def points(rows):
    pairs = zip(rows["label"].tolist(), rows["vector"], strict=True)
    return ({"label": label, "vector": vector} for label, vector in pairs)


def split(labels, vectors, batch=BATCH):
    for start in range(0, len(labels), batch):
        yield {"label": labels[start : start + batch], "vector": vectors[start : start + batch]}


def collate(records, batch=BATCH):
    rows = np.frombuffer(b"".join(records), ROW)
    return split(rows["label"], rows["vector"], batch)  # Read-only, strided views: the least work.


def as_table(rows):
    vectors = pa.FixedSizeListArray.from_arrays(rows["vector"].ravel(), 32)
    return pa.table({"label": rows["label"], "vector": vectors})


def collate_table(table, batch=BATCH):
    vectors = table["vector"].chunk(0).flatten().to_numpy().reshape(-1, 32)
    return split(table["label"].to_numpy(), vectors, batch)


def tuned_grain(path, records):
    import grain
    from absl import flags
    from array_record.python.array_record_module import ArrayRecordWriter

    flags.FLAGS.mark_as_parsed()
    writer = ArrayRecordWriter(str(path), "group_size:1,uncompressed")
    for record in records:
        writer.write(record)
    writer.close()
    source = grain.sources.ArrayRecordDataSource(str(path))

    def join(records):
        return next(collate(records))

    def read(indices):
        return join(source.__getitems__(indices))

    indices = grain.MapDataset.range(len(source)).shuffle(0)
    plans = {
        "single reads": grain.MapDataset.source(source).shuffle(0).batch(BATCH, batch_fn=join),
        "batched reads": indices.batch(BATCH, batch_fn=list).map(read),
    }

    def epoch(plan, threads, processes):
        batches = plan.to_iter_dataset(grain.ReadOptions(threads, 2 * threads))
        if processes:
            batches = batches.mp_prefetch(grain.MultiprocessingOptions(processes))
        return iter(batches)

    # Processes take seconds to start, so they are tried only with the quicker plan.
    settings = {
        f"{name}, {threads} threads, {processes} processes": Contender(
            functools.partial(epoch, plan, threads, processes), 0.5
        )
        for name, plan in plans.items()
        for threads, processes in [(0, 0), (CORES, 0), (0, CORES)]
        if name == "batched reads" or not processes
    }
    return fastest("grain", settings, 1)


def tuned_datasets(path, rows):
    import datasets

    datasets.disable_progress_bars()
    datasets.Dataset(as_table(rows)).save_to_disk(path)
    data = datasets.load_from_disk(path)

    def iterate():
        yield from data.shuffle(0, keep_in_memory=True).with_format("numpy").iter(BATCH)

    def index(batches):
        tables = data.with_format("arrow")
        for indices in shuffled(len(data), BATCH * batches):
            yield from collate_table(tables[indices.tolist()].combine_chunks())

    settings = {"shuffle().iter(), NumPy format": Contender(iterate, 0.5)}
    for batches in (1, 4, 16):
        name = f"indexing, Arrow format, {batches} batches a read"
        settings[name] = Contender(functools.partial(index, batches), 0.5)
    return fastest("datasets", settings, 1)


def check(name, contender, rows):
    seen = []
    for batch in loading.sample(contender):
        require(np.array_equal(batch["vector"], rows["vector"][batch["label"]]), name)
        seen.append(batch["label"].tolist())
    labels = list(itertools.chain(*seen))
    uneven = sum(len(batch) != BATCH for batch in seen)  # Each worker may end on a short one.
    require(uneven <= CORES and labels != sorted(labels), name)
    require(
        len(set(labels)) == len(labels) and (contender.seconds or len(labels) == len(rows)), name
    )


def small_rows(folder, count=500_000):
    rows = make_rows(count)
    records = rows.view(f"V{ROW.itemsize}").tolist()
    contenders = {}
    for shards, suffix in (1, ""), (50, ", 50 shards"):
        path = folder / f"rows{shards}"
        reader = loading.write_ours(path, SPEC, points(rows), count // shards)
        files = loading.write_bagz(path, records, shards)
        epoch = functools.partial(loading.our_epoch, reader, BATCH)
        contenders[f"granular{suffix}"] = Contender(epoch)
        contenders[f"bagz{suffix}"] = loading.tuned_bagz(files, collate, BATCH)
    slow = {
        "upstream Granular": loading.tuned_upstream(folder / "rows1", BATCH),
        "Hugging Face datasets": tuned_datasets(folder / "arrow", rows),
        "Grain + ArrayRecord": tuned_grain(folder / "rows.array_record", records),
        "LitData": loading.tuned_litdata(folder / "litdata", records, collate, BATCH),
        "Lance": loading.tuned_lance(folder / "lance", as_table(rows), collate_table, BATCH),
    }
    for name, contender in (contenders | slow).items():
        check(name, contender, rows)
    paces = compare(contenders, 7) | compare(slow, 3)
    seconds = {name: pace.whole for name, pace in paces.items()}
    one = {name: spent for name, spent in seconds.items() if "shards" not in name}
    publish("Small rows", one, BATCH, 3)
    many = {"granular": seconds["granular, 50 shards"], "bagz": seconds["bagz, 50 shards"]}
    publish("Small rows, 50 shards", many, BATCH, 3)
    both = {"granular": many["granular"], "granular, 1 shard": one["granular"]}
    publish("Small rows, 50 shards against one", both, BATCH, 0.7)


if __name__ == "__main__":
    loading.main(small_rows)
