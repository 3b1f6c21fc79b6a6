"""Peak memory and speed of `granular import`, against Hugging Face datasets.

    python benchmarks/importing.py [--sizes 200,2000] [--rounds 1] [--formats jsonl,csv]

Each run is a whole process. Memory is the largest sum, over it and its workers, of what they hold
apart from files' pages, sampled 20 times a second. The peer runs only on the smallest size.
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

import psutil
from offline import OFFLINE
from timing import FLAT, figure, report

PEER = """
import sys, datasets
source, cache, kind = sys.argv[1:]
datasets.load_dataset(kind, data_files=source, cache_dir=cache)
"""


def write_source(path: Path, megabytes: float) -> int:
    """Write reviews of about 400 bytes, and return how many."""
    rng = random.Random(0)
    words = ["".join(rng.choices("abcdefghijé", k=rng.randint(2, 9))) for _ in range(5000)]
    words += ["well,", '"fine"']
    texts = [" ".join(rng.choices(words, k=rng.randint(5, 100))) for _ in range(10_000)]
    keys, count = ["id", "label", "score", "user", "text"], 0
    with path.open("w", encoding="utf-8", newline="") as file:
        table = csv.writer(file)
        if path.suffix == ".csv":
            table.writerow(keys)
        while file.tell() < megabytes * 1e6:
            for n in range(count, count + 1000):
                row = [n, n % 5, rng.random(), f"user{rng.getrandbits(20)}", rng.choice(texts)]
                if path.suffix == ".csv":
                    table.writerow(row)
                else:
                    print(
                        json.dumps(dict(zip(keys, row, strict=True)), ensure_ascii=False), file=file
                    )
            count += 1000
    return count


def measure(arguments: list[str | Path], output: Path) -> tuple[float, int]:
    """Run Python, and return its seconds and peak bytes."""
    start, peak = time.perf_counter(), 0
    env = os.environ | OFFLINE | {"HF_HOME": str(output), "HF_DATASETS_DISABLE_PROGRESS_BARS": "1"}
    child = psutil.Popen([sys.executable, *arguments], env=env, stdout=subprocess.DEVNULL)
    while child.poll() is None:
        with contextlib.suppress(psutil.Error):
            usage = [each.memory_info() for each in [child, *child.children(recursive=True)]]
            peak = max(peak, sum(each.rss - getattr(each, "shared", 0) for each in usage))
        time.sleep(0.05)
    seconds = time.perf_counter() - start
    if child.returncode:
        sys.exit(f"{arguments} failed.")
    shutil.rmtree(output)
    return seconds, peak


def compare(folder: Path, kind: str, megabytes: float, rounds: int, with_peer: bool) -> int:
    """Print one file's figures, and return our peak memory."""
    source, output = folder / f"reviews.{kind}", folder / "out"
    rows = write_source(source, megabytes)
    commands = {"granular": ["-m", "granular", "import", source, output]}
    if with_peer:
        commands["datasets"] = ["-c", PEER, source, output, kind.removesuffix("l")]
    runs = [{name: measure(c, output) for name, c in commands.items()} for _ in range(rounds)]
    source.unlink()
    seconds = {name: statistics.median(run[name][0] for run in runs) for name in commands}
    peaks = {name: max(run[name][1] for run in runs) for name in commands}
    title = f"Import {megabytes:,g} MB of {kind}"
    report(f"{title}, in rows", seconds, "granular", rows)
    for name, peak in peaks.items():
        figure(f"{title}: the peak memory of {name}", peak / 1e6, "MB")
    return peaks["granular"]


def seconds_of(command: list[str]) -> float:
    start = time.perf_counter()
    subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", default="200,2000", help="of the source, in MB")
    parser.add_argument("--formats", default="jsonl,csv")
    parser.add_argument("--rounds", type=int, default=1)
    args = parser.parse_args()
    sizes = sorted(map(float, args.sizes.split(",")))
    with tempfile.TemporaryDirectory() as folder:
        for kind in args.formats.split(","):
            peaks = [compare(Path(folder), kind, s, args.rounds, s == sizes[0]) for s in sizes]
            if len(sizes) > 1:
                title = f"Peak memory for {sizes[-1] / sizes[0]:g} times the {kind}"
                figure(title, peaks[-1] / peaks[0], "times as much", at_most=FLAT)
        helps = [[str(Path(sys.executable).with_name("granular")), "--help"]] * 11
        figure("`granular --help`", statistics.median(map(seconds_of, helps)), "s", at_most=0.3)


if __name__ == "__main__":
    main()
