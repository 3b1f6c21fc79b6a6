"""Time contenders against each other in one run, and print the ratios."""

import statistics
import time
from collections.abc import Callable, Mapping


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
