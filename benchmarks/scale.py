"""Time a batch, private memory, the first batch and a resume, at 500,000 and 5,000,000 small rows.

Each figure comes from a new process, which has imported granular but has checked no block yet.
"""

import itertools
import multiprocessing
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import psutil
from timing import FLAT, figure

import granular
from granular.sources import Epochs

BATCH = 256


def private_megabytes():
    """Count the memory that is no file's cache. Only Linux tells the two apart."""
    memory = psutil.Process().memory_info()
    return (memory.rss - getattr(memory, "shared", 0)) / 2**20


def first_batch(path, state=None):
    start = time.perf_counter()
    loader = granular.Loader(Epochs(granular.open(path)), BATCH)
    if state:
        loader.load(state)
    labels = next(loader)["label"]
    return (time.perf_counter() - start) * 1e3, labels.tolist()


def epochs(path):
    """Return microseconds a batch in the first epoch and in a later one, and the peak memory."""
    before, peak = private_megabytes(), 0
    reader = granular.open(path)
    loader, count, times = granular.Loader(Epochs(reader), BATCH), len(reader) // BATCH, []
    for _ in range(2):
        start = time.perf_counter()
        for number, _ in enumerate(itertools.islice(loader, count)):
            if number % 500 == 0:
                peak = max(peak, private_megabytes() - before)
        times.append((time.perf_counter() - start) / count * 1e6)
    return *times, peak


def afresh(function, *args):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def measure(path):
    figures = dict(
        zip(
            [
                ("A batch in the first epoch", "µs"),
                ("A batch in the second epoch", "µs"),
                ("Private memory", "MB"),
            ],
            afresh(epochs, path),
            strict=True,
        )
    )
    with granular.open(path) as reader, granular.Loader(Epochs(reader), BATCH) as loader:
        for name, step in ("The first batch", 0), ("A resume at step 10¹²", 10**12):
            loader.consumed = step
            figures[name, "ms"], labels = afresh(first_batch, path, step and loader.save())
            if labels != next(loader)["label"].tolist():
                raise SystemExit(f"A new process has another batch at step {step}.")
    return figures


def scale(folder, counts=(500_000, 5_000_000)):
    import rows  # Not at the top, where the new processes would import the peers too.

    runs = {count: [] for count in counts}
    for count in counts:
        with granular.DatasetWriter(folder / str(count), rows.SPEC) as writer:
            for point in rows.points(rows.make_rows(count)):
                writer.append(point, flush=False)
    for _, count in itertools.product(range(3), counts):
        runs[count].append(measure(folder / str(count)))
    for name, unit in runs[counts[0]][0]:
        few, many = (statistics.median(run[name, unit] for run in runs[count]) for count in counts)
        for count, value in zip(counts, (few, many), strict=True):
            figure(f"{name}, {count:,} small rows", value, unit, 50 if unit == "ms" else None)
        if unit != "ms":
            figure(f"{name}, at ten times the rows", many / few, "times as much", FLAT)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        scale(Path(temporary))
