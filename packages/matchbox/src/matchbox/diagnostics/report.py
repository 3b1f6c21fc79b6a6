"""Tell the user why a program is slow, line by line."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from matchbox import private
from matchbox.errors import PACKAGE, is_library, refusal, user_line


@dataclass
class Fallback:
    """An op at one line of the user's code that ran once for each example, or for each shape."""

    op: str
    where: str
    reason: str
    each: str = "example"  # Or "shape", if the examples of one shape ran together, under `vmap`.
    calls: int = 0
    seconds: float = 0.0


@dataclass
class Split:
    """A line of the user's code that ran once for each group of examples with the same value."""

    where: str
    calls: int = 0
    groups: int = 0  # Of all the calls together.


@dataclass
class Loop:
    """A loop, comprehension or recursion at one line of the user's code."""

    where: str
    reason: str = ""  # Why its steps ran one after another, if some did.
    steps: int = 0  # Those that ran so.
    examples: int = 0  # The running examples of all those steps together.
    forks: int = 0  # How often the items of many steps ran at once.
    items: int = 0  # Of all the forks together.

    def __str__(self) -> str:
        parts = []
        if self.forks:
            parts.append(f"ran {self.items} items in {_count(self.forks, 'fork')}")
        if self.steps:
            running = f"{self.examples / self.steps:.1f} examples running on average"
            parts.append(f"ran {_count(self.steps, 'step')} in lockstep, with {running}")
        because = f": {self.reason}" if self.reason else ""
        return f"{self.where}: the loop {' and '.join(parts) or 'ran in lockstep'}{because}"


@dataclass
class Uncompiled:
    """A function, a module or an op that ran by the eager rules, though under `torch.compile`."""

    name: str
    where: str
    reason: str
    calls: int = 0


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


class Report:
    """What `explain` collects. Print it, or read its parts."""

    def __init__(self, strict: bool) -> None:
        self._strict = strict
        self._found: dict[tuple[str, str, str, str], Fallback] = {}
        self._splits: dict[str, Split] = {}
        self._loops: dict[str, Loop] = {}
        self._uncompiled: dict[tuple[str, str, str], Uncompiled] = {}
        self._python_share: float | None = None

    @property
    def fallbacks(self) -> list[Fallback]:
        """The ops that fell back, slowest first."""
        return sorted(self._found.values(), key=lambda entry: -entry.seconds)

    @property
    def splits(self) -> list[Split]:
        """The lines that ran once for each group, those with the most groups first."""
        return sorted(self._splits.values(), key=lambda entry: -entry.groups)

    @property
    def loops(self) -> list[Loop]:
        """The loops, those with the most steps in lockstep first."""
        found = [loop for loop in self._loops.values() if loop.steps or loop.forks or loop.reason]
        return sorted(found, key=lambda entry: -entry.steps)

    @property
    def uncompiled(self) -> list[Uncompiled]:
        """What `torch.compile` was asked to compile and did not, in the order of first calls."""
        return list(self._uncompiled.values())

    @property
    def python_share(self) -> float | None:
        """The share of the block's time that was spent outside PyTorch's kernels.

        It is None with `strict`, within another profiler, and until the block has ended.
        """
        return self._python_share

    def __str__(self) -> str:
        lines = [
            f"{f.where}: {f.op} ran per {f.each} ({f.reason}): "
            f"{_count(f.calls, 'call')}, {f.seconds * 1e3:.1f} ms"
            for f in self.fallbacks
        ] or ["Every op ran batched."]
        lines += [
            f"{s.where}: this line ran {s.groups / s.calls:.1f} times a call, once for each group "
            f"of examples with the same Python value, such as an array, a function or a module: "
            f"{_count(s.calls, 'call')}"
            for s in self.splits
        ]
        lines += map(str, self.loops)
        lines += [
            f"{u.where}: {u.name} ran uncompiled ({u.reason}): {_count(u.calls, 'call')}"
            for u in self.uncompiled
        ]
        if self.python_share is not None:
            lines.append(f"Python took {self.python_share:.0%} of the time.")
        return "\n".join(lines)


_REPORTS: ContextVar[tuple[Report, ...]] = ContextVar("matchbox.reports", default=())


@contextmanager
def explain(*, strict: bool = False) -> Iterator[Report]:
    """Find out what makes the batched code in a `with` block slow, and at which lines.

    The `with` statement gives a report. Print the report, or read its attributes. `fallbacks` lists
    the ops that ran once for each example or shape. `splits` lists the lines that ran once for each
    group of examples with the same value. `loops` says whether each loop's steps ran together or
    one after another. `uncompiled` lists what `torch.compile` did not compile. `python_share` is
    the share of the time that was spent outside PyTorch's kernels.

    Everything in the report still gives the right answer. With `strict=True`, the first op that
    falls back raises `BatchError` instead.
    """
    report = Report(strict)
    token = _REPORTS.set((*_REPORTS.get(), report))
    try:
        with private.timing_kernels(not strict) as kernels:
            start = time.perf_counter()
            yield report
            seconds = time.perf_counter() - start
        if kernels:
            report._python_share = max(0.0, 1 - sum(kernels) / seconds)
    finally:
        _REPORTS.reset(token)


def record(op: str, reason: str, seconds: float, each: str = "example") -> None:
    for report in _REPORTS.get():
        if report._strict:
            raise refusal(
                f"{op} ran once for each {each} ({reason}), which strict=True forbids. "
                "Use an op that has a rule, or leave strict off."
            )
        key = (op, user_line(), reason, each)
        entry = report._found.setdefault(key, Fallback(*key))
        entry.calls += 1
        entry.seconds += seconds


def record_split(groups: int) -> None:
    for report in _REPORTS.get() if groups > 1 else ():
        entry = report._splits.setdefault(where := user_line(), Split(where))
        entry.calls += 1
        entry.groups += groups


def record_uncompiled(name: str, reason: str, where: str) -> None:
    for report in _REPORTS.get():
        key = name, where, reason
        report._uncompiled.setdefault(key, Uncompiled(*key)).calls += 1


def loops() -> list[Loop]:
    """Each report's entry for the loop at the user's line. One within PyTorch has none."""
    if not (reports := _REPORTS.get()):
        return []
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(PACKAGE):
        frame = frame.f_back
    if is_library(frame.f_code.co_filename):
        return []
    where = user_line()
    return [report._loops.setdefault(where, Loop(where)) for report in reports]
