"""Time contenders against each other in one run, and print the ratios."""

import json
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

RESULTS = Path(__file__).resolve().parents[1] / ".nox" / "benchmarks"
CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()


def race(
    contenders: Mapping[str, Callable[[], object]],
    rounds: int = 7,
    before: Callable[[], object] | None = None,
) -> dict[str, float]:
    """Return each contender's median seconds a call, after one warm-up call.

    They take turns, so that a noisy moment on the machine does not favour one of them.
    `before` runs ahead of each call, untimed.
    """
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds + 1):
        for name, run in contenders.items():
            if before:
                before()
            start = time.perf_counter()
            run()
            seconds[name].append(time.perf_counter() - start)
    return {name: statistics.median(times[1:]) for name, times in seconds.items()}


def report(title: str, seconds: Mapping[str, float], ours: str, items: int | None = None) -> None:
    """Print a table of times (or of rates, given `items` a call) and our speed over each."""
    print(f"\n{title}")
    width = max(map(len, seconds))
    for name, spent in seconds.items():
        figure = f"{items / spent:>12,.0f} /s" if items else f"{spent * 1e3:>9.1f} ms"
        ratio = "" if name == ours else f"   {ours} is {spent / seconds[ours]:.2f}x as fast"
        print(f"  {name:<{width}} {figure}{ratio}", flush=True)


def keep(results: Iterable[dict]) -> None:
    """Store this script's results for plot.py."""
    RESULTS.mkdir(parents=True, exist_ok=True)
    (RESULTS / f"{Path(sys.argv[0]).stem}.json").write_text(json.dumps(list(results)))


def versus(title: str, seconds: Mapping[str, float], targets: Mapping[str, float]) -> dict:
    """Report a race of matchbox's, with a verdict on each target. Return it for `keep`."""
    report(title, seconds, "matchbox")
    ratios = {name: spent / seconds["matchbox"] for name, spent in seconds.items()}
    ratios = {name: ratio for name, ratio in ratios.items() if not name.startswith("matchbox")}
    # A target applies to every peer whose name starts with its key.
    goals = {name: goal for key, goal in targets.items() for name in ratios if name.startswith(key)}
    missed = [f"{goal:.2f}x {name}" for name, goal in goals.items() if ratios[name] < goal]
    if goals:
        print(f"  missed: {', '.join(missed)}" if missed else "  all targets are met", flush=True)
    return {"title": title, "ratios": ratios, "targets": goals, "cores": CORES}
