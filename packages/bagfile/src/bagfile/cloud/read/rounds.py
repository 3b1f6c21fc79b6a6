"""Make few requests and wait few times: merge nearby ranges, and send requests in rounds."""

from collections.abc import Generator, Iterable, Iterator, Sequence
from typing import Any, TypeAlias, TypeVar

from bagfile.cloud.client.scheduler import Attempt, gather

T = TypeVar("T")
# Work that yields the requests it needs next and is sent their results, so that the requests of
# several can be in flight together.
Rounds: TypeAlias = Generator[list[Attempt], list[Any], T]

# Fetching a gap of this size costs less than another request.
GAP = 32 << 10


def run_together(works: Sequence[Rounds[T]]) -> list[T]:
    """Carry these out in step, with all of a round's requests at once."""
    results: list[Any] = [None] * len(works)
    answers: dict[int, Any] = dict.fromkeys(range(len(works)))
    while answers:
        asked = {}
        for number, answer in answers.items():
            try:
                asked[number] = works[number].send(answer)
            except StopIteration as stop:
                results[number] = stop.value
        found = iter(gather([attempt for attempts in asked.values() for attempt in attempts]))
        answers = {number: [next(found) for _ in attempts] for number, attempts in asked.items()}
    return results


def merge(spans: Iterable[tuple[int, int]], gap: int, most: int) -> Iterator[tuple[int, int]]:
    """Join sorted spans that are at most `gap` apart, until they reach the size `most`."""
    first = last = None
    for start, stop in spans:
        if first is not None and last is not None:
            if start - last <= gap and (last - first < most or stop <= last):
                last = max(last, stop)
                continue
            yield first, last
        first, last = start, stop
    if first is not None and last is not None:
        yield first, last
