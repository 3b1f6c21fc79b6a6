"""Speed and peak memory of an import, against pyarrow with Lance and Hugging Face datasets.

    python benchmarks/importing.py [--sizes 200,1000] [--rounds 3] [--formats jsonl,csv,text,tokens]

Each run is a whole process, and is also timed from when its libraries are loaded. Memory is the
largest sum, over it and its workers, of what they hold apart from files' pages, sampled 20 times a
second. The peers run only on the smallest size, where our rows are also compared with Lance's.
"""

import argparse
import contextlib
import csv
import json
import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
from offline import OFFLINE
from pyarrow import parquet
from timing import FLAT, figure, report

import granular

# For each format: its title, its extension, and the least speed over each peer's.
FORMATS = {
    "jsonl": ("JSON Lines", "jsonl", {"pyarrow": 0.7, "datasets": 1}),
    "csv": ("CSV", "csv", {"pyarrow": 0.7, "datasets": 1}),
    "text": ("Parquet of text", "parquet", {"pyarrow": 1}),
    "tokens": ("Parquet of tokens", "parquet", {"pyarrow": 1}),
}
# What each contender loads, and what it then does.
PROGRAMS = {
    "granular": ("from granular.tools import import_data", "import_data(source, output)"),
    "pyarrow with Lance": (
        "import lance, pyarrow.csv, pyarrow.dataset, pyarrow.json, pyarrow.parquet",
        "read = dict(json=pyarrow.json.read_json, csv=pyarrow.csv.read_csv)\n"
        "lance.write_dataset(read.get(kind, pyarrow.parquet.read_table)(source), output)",
    ),
    "datasets": (
        "import datasets",
        "datasets.load_dataset(kind, data_files=source, cache_dir=output)",
    ),
}
TIMED = """
import sys, time
source, output, kind = sys.argv[1:]
{}
start = time.perf_counter()
{}
print(time.perf_counter() - start)
"""
PART = 50e6  # A larger source repeats this many bytes.


def reviews() -> pa.Table:
    """Return a part's worth of reviews of about 400 bytes."""
    rng = random.Random(0)
    words = ["".join(rng.choices("abcdefghijé", k=rng.randint(2, 9))) for _ in range(5000)]
    words += ["well,", '"fine"']
    rows = range(int(PART / 420))
    return pa.table(
        {
            "id": rows,
            "label": [n % 5 for n in rows],
            "score": [rng.random() for _ in rows],
            "user": [f"user{rng.getrandbits(20)}" for _ in rows],
            "text": [" ".join(rng.choices(words, k=rng.randint(5, 100))) for _ in rows],
        }
    )


def tokens() -> pa.Table:
    """Return a part's worth of documents of 20 to 500 tokens."""
    rng = np.random.default_rng(0)
    edges = np.append(0, rng.integers(20, 500, int(PART / 1040)).cumsum())
    values = rng.integers(0, 50_000, edges[-1], np.int32)
    lists = pa.ListArray.from_arrays(edges.astype(np.int32), values)
    return pa.table({"id": np.arange(len(lists)), "tokens": lists})


def write_source(path: Path, part: pa.Table, repeats: int) -> None:
    if path.suffix == ".parquet":
        parquet.write_table(pa.concat_tables([part] * repeats), path)
        return
    with path.open("w", encoding="utf-8", newline="") as file:
        rows, table = part.to_pylist(), csv.DictWriter(file, part.column_names)
        if path.suffix == ".csv":
            table.writeheader()
        start = file.tell()
        if path.suffix == ".csv":
            table.writerows(rows)
        else:
            file.writelines(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
    body = path.read_bytes()[start:]
    with path.open("ab") as file:
        file.writelines([body] * (repeats - 1))


def measure(name: str, source: Path, output: Path) -> tuple[float, float, int]:
    """Run a contender. Return its seconds in all, those after loading, and its peak bytes."""
    shutil.rmtree(output, ignore_errors=True)
    env = os.environ | OFFLINE | {"HF_HOME": str(output), "HF_DATASETS_DISABLE_PROGRESS_BARS": "1"}
    env.pop("OMP_NUM_THREADS", None)  # It would limit pyarrow's threads.
    kind, peak = source.suffix[1:].removesuffix("l"), 0
    command = [sys.executable, "-c", TIMED.format(*PROGRAMS[name]), source, output, kind]
    start = time.perf_counter()
    child = psutil.Popen(command, env=env, stdout=subprocess.PIPE)
    while child.poll() is None:
        with contextlib.suppress(psutil.Error):
            usage = [each.memory_info() for each in [child, *child.children(recursive=True)]]
            peak = max(peak, sum(each.rss - getattr(each, "shared", 0) for each in usage))
        time.sleep(0.05)
    if child.returncode:
        sys.exit(f"{name} failed on {source.name}.")
    return time.perf_counter() - start, float(child.communicate()[0]), peak


def require_agreement(ours: Path, theirs: Path) -> None:
    import lance

    expected = lance.dataset(theirs).to_table()
    found = pa.table(granular.open(ours)).select(expected.column_names)
    if not found.cast(expected.schema).equals(expected):
        sys.exit("The import's rows differ from Lance's.")


def compare(folder: Path, kind: str, part: pa.Table, megabytes: float, rounds: int | None) -> int:
    """Print one file's figures, and return our peak memory. Without `rounds`, no peer runs."""
    label, extension, targets = FORMATS[kind]
    source, repeats = folder / f"source.{extension}", max(round(megabytes * 1e6 / PART), 1)
    write_source(source, part, repeats)
    names = [name for name in PROGRAMS if name.startswith(("granular", *targets))]
    names = names if rounds else names[:1]
    runs = [{n: measure(n, source, folder / n) for n in names} for _ in range(rounds or 1)]
    if rounds:
        require_agreement(folder / names[0], folder / names[1])
    source.unlink()
    title = f"Import {megabytes:,g} MB of {label}"
    for at, how in enumerate(["in rows", "with the libraries loaded"][: 2 if rounds else 1]):
        seconds = {name: statistics.median(run[name][at] for run in runs) for name in names}
        report(f"{title}, {how}", seconds, "granular", len(part) * repeats, rounds and targets)
    peaks = {name: max(run[name][2] for run in runs) for name in names}
    for name, peak in peaks.items():
        figure(f"{title}: the peak memory of {name}", peak / 1e6, "MB")
    return peaks["granular"]


def seconds_of(command: list[str]) -> float:
    start = time.perf_counter()
    subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", default="200,1000", help="of the rows, in MB")
    parser.add_argument("--formats", default=",".join(FORMATS))
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    sizes = sorted(map(float, args.sizes.split(",")))
    texts = reviews()
    with tempfile.TemporaryDirectory() as folder:
        for kind in args.formats.split(","):
            part = tokens() if kind == "tokens" else texts
            peaks = [
                compare(Path(folder), kind, part, size, args.rounds if size == sizes[0] else None)
                for size in sizes
            ]
            if len(sizes) > 1:
                title = f"Peak memory for {sizes[-1] / sizes[0]:g} times the {FORMATS[kind][0]}"
                figure(title, peaks[-1] / peaks[0], "times as much", at_most=FLAT)
        helps = [[str(Path(sys.executable).with_name("granular")), "--help"]] * 11
        figure("`granular --help`", statistics.median(map(seconds_of, helps)), "s", at_most=0.3)


if __name__ == "__main__":
    main()
