"""Let `for`, `while` and `if` take the iterators and containers that follow each example."""

from collections.abc import Iterator
from typing import Any

from matchbox.flow import statements
from matchbox.flow.expressions import truth
from matchbox.flow.statements import Branch, State, active
from matchbox.flow.streams import Pulled, Stream, is_followed, stream
from matchbox.masked import MaskedBatch
from matchbox.raising import go_on


class Frame(statements.Frame):
    __slots__ = ()

    def branch(self, condition: Any, state: State) -> Branch:
        return statements.Frame.branch(self, truth(condition), state)

    def loop(self, iterable: Any = (), named: bool = False) -> "Loop":
        if isinstance(iterable, (list, MaskedBatch)) or not is_followed(iterable):
            return Loop(self, iterable, named and isinstance(iterable, Iterator))
        loop = Loop(self, (), False)
        loop._items = _pulls(stream(iterable))
        return loop


class Loop(statements.Loop):
    def test(self, condition: Any, state: State) -> bool:
        return statements.Loop.test(self, truth(condition), state)


def _pulls(items: Stream) -> Iterator[Pulled]:
    while True:
        lanes = active()
        pulled = items.pull(lanes)
        go_on(lanes)
        if not pulled[0]:
            return
        yield pulled
