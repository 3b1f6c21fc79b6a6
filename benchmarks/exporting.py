"""Export to Parquet against `to_parquet` of Hugging Face datasets, and queries through Arrow.

Both read from disk, and write Snappy pages with the same values and types. Ours also checks the
checksums of what it reads, makes those of the pages, and syncs. Memory is that of a whole process.
"""

import random
import subprocess
import sys
import tempfile
from pathlib import Path

import datasets
import numpy as np
import pyarrow.compute as pc
from pyarrow import parquet
from timing import FLAT, figure, race, report

import granular
from granular import tools

SPECS = {
    "text": {"id": "int", "label": "int", "score": "float", "text": "utf8", "user": "utf8"},
    "tokens": {"id": "int", "tokens": "array"},
}


def reviews(count):
    """Return reviews of about 400 bytes, no two alike."""
    rng = random.Random(0)
    words = ["".join(rng.choices("abcdefghijé", k=rng.randint(2, 9))) for _ in range(5000)]
    texts = [" ".join(rng.choices(words, k=rng.randint(5, 100))) for _ in range(10_000)]
    return {
        "id": list(range(count)),
        "label": [n % 5 for n in range(count)],
        "score": [rng.random() for _ in range(count)],
        "text": [f"{n} {rng.choice(texts)}" for n in range(count)],
        "user": [f"user{rng.getrandbits(20)}" for _ in range(count)],
    }


def documents(count):
    """Return documents of 16 to 512 tokens."""
    rng = np.random.default_rng(0)
    lengths = rng.integers(16, 513, count)
    tokens = (rng.zipf(1.2, lengths.sum()) % 50_000).astype(np.int32)
    return {"id": list(range(count)), "tokens": np.split(tokens, np.cumsum(lengths)[:-1])}


def store(path, kind, columns, times=1):
    with granular.DatasetWriter(path, SPECS[kind]) as writer:
        for _ in range(times):
            writer.append_batch(columns)


def compare(folder, kind, columns):
    store(folder / kind, kind, columns)
    datasets.Dataset.from_dict(columns).save_to_disk(folder / f"{kind}.peer")
    ours, theirs = folder / "ours.parquet", folder / "theirs.parquet"
    contenders = {
        "granular": lambda: tools.export(folder / kind, ours, overwrite=True),
        "datasets": lambda: datasets.load_from_disk(folder / f"{kind}.peer").to_parquet(theirs),
    }
    seconds, count = race(contenders, 5), len(columns["id"])
    if not parquet.read_table(ours).equals(parquet.read_table(theirs)):
        raise SystemExit("The results differ.")
    report(f"Export {count:,} rows of {kind} to Parquet", seconds, "granular", count, {"data": 0.7})
    ratio = ours.stat().st_size / theirs.stat().st_size
    figure(f"The Parquet file of {kind}, against the peer's", ratio, "times as big")


def peak_memory(dataset, file):
    """Return the most bytes that a process holds while it exports."""
    measure = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True, stdout=-3);"
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    export = [sys.executable, "-m", "granular", "export", dataset, file, "--overwrite"]
    # A child starts with the peak of its parent, so a small process goes between.
    found = int(subprocess.check_output([sys.executable, "-c", measure, *export]))
    return found * (1 if sys.platform == "darwin" else 1024)


def query(path):
    def count(keys, condition):
        return sum(pc.sum(condition(batch)).as_py() for batch in granular.open(path).arrow(keys))

    queries = {
        "filter by two numbers": lambda: count(
            ["label", "score"], lambda b: pc.and_(pc.equal(b["label"], 3), pc.less(b["score"], 0.1))
        ),
        "search in the text": lambda: count(["text"], lambda b: pc.match_substring(b[0], "jade")),
        "scan all keys": lambda: sum(map(len, granular.open(path).arrow())),
        "the first batch": lambda: next(iter(granular.open(path).arrow())),
    }
    for title, seconds in race(queries, 3).items():
        figure(f"A million reviews through Arrow: {title}", seconds, "s")


def main(folder, count=250_000):
    datasets.disable_progress_bars()
    columns = reviews(count)
    compare(folder, "text", columns)
    compare(folder, "tokens", documents(count // 4))
    store(folder / "million", "text", columns, times=4)
    query(folder / "million")
    small, large = (peak_memory(folder / n, folder / "ours.parquet") for n in ("text", "million"))
    figure("Peak memory of an export", large / 1e6, "MB")
    figure("Peak memory for 4 times the rows", large / small, "times as much", at_most=FLAT)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
