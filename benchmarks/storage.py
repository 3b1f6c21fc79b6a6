"""Writing and reading record files against bagz, and writing datasets against upstream Granular.

Ours runs with its defaults: checksums on, and a sync to disk on closing, which neither peer does.
"""

import functools
import importlib.util
import itertools
import os
import random
import shutil
import sys
import tempfile
from pathlib import Path

import bagz
import numpy as np
from timing import race, report

import granular
from bagfile import Records


def upstream(version):
    """Import a release that the nox session has installed, under another name."""
    folder = Path(__file__).resolve().parents[1] / ".nox" / "upstream" / version / "granular"
    name = f"upstream_{version.replace('.', '_')}"
    spec = importlib.util.spec_from_file_location(name, folder / "__init__.py")
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def write_ours(path, records):
    with granular.BagWriter(path) as writer:
        for record in records:
            writer.append(record, flush=False)
    return path


def write_batches(path, batches):
    with granular.BagWriter(path) as writer:
        for batch in batches:
            writer.append_batch(batch)
    return path


def write_bagz(path, records):
    with bagz.Writer(path) as writer:
        for record in records:
            writer.write(record)
    return path


def write_plainly(path, chunks):
    """Put the bytes on the disk with no table and no checksums: the most that a sync allows."""
    with open(path, "wb", buffering=0) as file:
        for chunk in chunks:
            file.write(chunk)
        os.fsync(file.fileno())


def write_bagz_and_sync(path, records):
    with open(write_bagz(path, records), "rb+") as file:
        os.fsync(file.fileno())


def race_writers(folder, writers, rounds):
    """Time writers on new paths. Deleting the last files is not timed."""
    numbers = itertools.count()

    def clear():
        shutil.rmtree(folder / "written", ignore_errors=True)
        (folder / "written").mkdir()

    def on_a_new_path(write):
        return lambda: write(folder / "written" / f"{next(numbers)}.bag")

    return race({name: on_a_new_path(write) for name, write in writers.items()}, rounds, clear)


def singly(reader, indices):
    def run():
        for index in indices:
            reader[index]

    return run


def in_batches(read, batches):
    def run():
        for batch in batches:
            read(batch)

    return run


def record_files(folder, count, size, reads):
    rng = random.Random(0)
    records = [rng.randbytes(size) for _ in range(count)]
    title = f"{count:,} records of {size:,} bytes"
    if size < 1000:
        writers = {"ours": lambda path: write_ours(path, records)}
        writers["bagz"] = lambda path: write_bagz(path, records)
        report(f"Write {title}", race_writers(folder, writers, 5), "ours", count, {"bagz": 1})
        # bagz takes one record at a time, so it does the same work in each of these races.
        lists = [records[start : start + 10_000] for start in range(0, count, 10_000)]
        writers["bagz, then fsync"] = lambda path: write_bagz_and_sync(path, records)
        chunks = [*map(b"".join, lists)]
        writers["a plain file, then fsync"] = lambda path: write_plainly(path, chunks)
        for form, batches in ("lists", lists), ("buffers", [*map(Records.of, lists)]):
            if granular.BagReader(write_batches(folder / f"{form}.bag", batches))[:] != records:
                raise SystemExit("The batches were not stored as they are.")
            writers["ours"] = functools.partial(write_batches, batches=batches)
            seconds = race_writers(folder, writers, 5)
            report(f"Write {title} in batches, from {form}", seconds, "ours", count, {"bagz": 3})
    ours = granular.BagReader(write_ours(folder / f"ours{size}.bag", records))
    options = bagz.Reader.Options(limits_storage=bagz.LimitsStorage.IN_MEMORY, max_parallelism=1)
    theirs = bagz.Reader(write_bagz(folder / f"theirs{size}.bag", records), options)
    indices = rng.choices(range(count), k=reads)
    if not all(ours[index] == theirs[index] == records[index] for index in indices[:2000]):
        raise SystemExit("The readers disagree.")
    seconds = race({"ours": singly(ours, indices), "bagz": singly(theirs, indices)})
    target = {"bagz": 0.8 if size < 1000 else 0.9}
    report(f"Read {title} singly, at random", seconds, "ours", reads, target)
    if size < 1000:
        batches = np.array(indices).reshape(-1, 256)
        if ours[batches[0]] != theirs.read_indices(batches[0]):
            raise SystemExit("The readers disagree.")
        readers = {"ours": ours.__getitem__, "bagz": theirs.read_indices}
        seconds = race({name: in_batches(read, batches) for name, read in readers.items()})
        report(f"Read {title} 256 at a time", seconds, "ours", reads, {"bagz": 1.2})


def datasets(folder, count=50_000):
    rng = np.random.default_rng(0)
    lengths = np.clip(rng.lognormal(np.log(100), 0.7, count), 1, 1024).astype(int)
    # Upstream's `int` refuses many numbers above 127.
    rows = [{"label": n % 128, "vector": rng.random(32, np.float32)} for n in range(count)]
    tokens = [{"tokens": rng.integers(1, 50_000, length, np.int32)} for length in lengths]
    workloads = {
        "small rows": ({"label": "int", "vector": "array"}, rows),
        "tokens": ({"tokens": "array"}, tokens),
    }
    libraries = {"ours": granular, **{f"Granular {v}": upstream(v) for v in ("0.21.0", "0.24.2")}}
    for (title, (spec, data)), flush in itertools.product(workloads.items(), (True, False)):

        def writer(library, spec=spec, data=data, flush=flush):
            def write(path):
                with library.DatasetWriter(path, spec, library.encoders) as writer:
                    for datapoint in data:
                        writer.append(datapoint, flush=flush)
                return path

            return write

        writers = {name: writer(library) for name, library in libraries.items()}
        for name in writers:
            written = granular.open(writers[name](folder / f"{title} {flush} {name}"))
            np.testing.assert_equal(written[-1], data[-1])
        seconds = race_writers(folder, writers, 7)
        targets = dict.fromkeys(list(libraries)[1:], 1 if flush else 3)
        name = f"Write {count:,} {title} as a dataset, flush={flush}"
        report(name, seconds, "ours", count, targets)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        record_files(Path(temporary), 1_000_000, 100, 256_000)
        record_files(Path(temporary), 2000, 100_000, 10_000)
        datasets(Path(temporary))
