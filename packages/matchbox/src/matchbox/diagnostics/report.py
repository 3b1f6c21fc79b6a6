"""Tell the user which ops ran once for each example."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from matchbox.errors import refusal, user_line


@dataclass
class Fallback:
    """An op at one line of the user's code that ran once for each example."""

    op: str
    where: str
    reason: str
    calls: int = 0
    seconds: float = 0.0


class Report:
    """What `explain` collects. Print it, or read `fallbacks`."""

    def __init__(self, strict: bool) -> None:
        self._strict = strict
        self._found: dict[tuple[str, str, str], Fallback] = {}

    @property
    def fallbacks(self) -> list[Fallback]:
        """The ops that fell back, slowest first."""
        return sorted(self._found.values(), key=lambda entry: -entry.seconds)

    def __str__(self) -> str:
        lines = [
            f"{f.where}: {f.op} ran per example ({f.reason}): "
            f"{f.calls} call{'s' * (f.calls != 1)}, {f.seconds * 1e3:.1f} ms"
            for f in self.fallbacks
        ]
        return "\n".join(lines) or "Every op ran batched."


_REPORTS: ContextVar[tuple[Report, ...]] = ContextVar("matchbox.reports", default=())


@contextmanager
def explain(*, strict: bool = False) -> Iterator[Report]:
    """List the ops that run once for each example, with their lines and forward time.

    Such ops are exact, only slow. With `strict=True` the first one raises `BatchError`.
    """
    report = Report(strict)
    token = _REPORTS.set((*_REPORTS.get(), report))
    try:
        yield report
    finally:
        _REPORTS.reset(token)


def record(op: str, reason: str, seconds: float) -> None:
    for report in _REPORTS.get():
        if report._strict:
            raise refusal(
                f"{op} ran once for each example ({reason}), which strict=True forbids. "
                "Use an op that has a rule, or leave strict off."
            )
        key = (op, user_line(), reason)
        entry = report._found.setdefault(key, Fallback(*key))
        entry.calls += 1
        entry.seconds += seconds
