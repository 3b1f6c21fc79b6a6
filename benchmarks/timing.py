"""Time contenders against each other, and print and keep each figure with its verdict."""

import json
import os
import statistics
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path

RESULTS = Path(__file__).resolve().parents[1] / ".nox" / "benchmarks"
FLAT = 1.25  # How much a cost that should not grow may grow: the noise between runs.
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


def report(
    title: str,
    seconds: Mapping[str, float],
    ours: str,
    items: float | None = None,
    targets: Mapping[str, float] | None = None,
) -> None:
    """Record times (or rates, given `items` a call), and our speed over each peer's.

    A target is the least such ratio, over the fastest peer whose name starts with its key.
    """

    def shown(spent: float) -> str:
        return f"{items / spent:,.0f} /s" if items else f"{spent * 1e3:,.1f} ms"

    ratios = {name: spent / seconds[ours] for name, spent in seconds.items() if name != ours}
    goals = {
        min((name for name in ratios if name.startswith(key)), key=ratios.get): goal
        for key, goal in (targets or {}).items()
    }
    print(f"\n{title}")
    for name, spent in seconds.items():
        line = f"  {name:<{max(map(len, seconds))}} {shown(spent):>15}"
        if name != ours:
            line += f"   {ours} is {ratios[name]:.2f}x as fast"
        if name in goals:
            line += f"; {goals[name]:.2f}x is {'met' if ratios[name] >= goals[name] else 'missed'}"
        print(line, flush=True)
    _keep({"title": title, "ours": shown(seconds[ours]), "ratios": ratios, "targets": goals})


def figure(
    title: str,
    value: float,
    unit: str = "",
    at_most: float | None = None,
    at_least: float | None = None,
) -> None:
    """Record a figure that is no race, such as an amount of memory."""
    verdict = ""
    if at_most is not None:
        verdict = f"; at most {at_most:g} is {'met' if value <= at_most else 'missed'}"
    if at_least is not None:
        verdict = f"; at least {at_least:g} is {'met' if value >= at_least else 'missed'}"
    print(f"{title}: {value:,.2f} {unit}".rstrip() + verdict, flush=True)
    _keep({"title": title, "value": value, "unit": unit, "at_most": at_most, "at_least": at_least})


_results: list[dict] = []


def _keep(result: dict) -> None:
    """Store this script's results so far, for page.py."""
    _results.append(result)
    RESULTS.mkdir(parents=True, exist_ok=True)
    (RESULTS / f"{Path(sys.argv[0]).stem}.json").write_text(json.dumps(_results))
