"""The lengths of one batch, and the index maps that follow from them. All of it is on the host."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from matchbox import private
from matchbox.state.lanes import Ints, Lanes, lazy
from matchbox.values.layout import Layout
from matchbox.values.number import number

# A compiler treats sizes of 0 and 1 as special, so a rectangle has none.
_LEAST = 2
_MOST_GROUPS, _MOST_CUTS = 3, 24
_GROUP_COST = {"cpu": 20_000}  # In pairs of positions.
_ACCELERATOR_GROUP_COST = 2_000_000


@functools.lru_cache(4096)
def _function(formula: str, names: tuple[str, ...]) -> Callable[..., Any]:
    return eval(f"lambda {', '.join(names)}: {formula}", private.formula_names())  # type: ignore[no-any-return]


class Sizes:
    """`symbols` has each example's value of the names in formulas.

    Ops on pairs of positions run on `group_count` padded rectangles, of examples of similar length.
    """

    def __init__(self, lanes: Lanes, symbols: dict[str, Ints], group_count: int = 1) -> None:
        self.lanes, self.symbols, self.group_count = lanes, symbols, group_count
        self._arrays: dict[str, Any] = dict(symbols)

    def array(self, formula: str) -> Any:
        """Each example's value of a formula."""
        if formula not in self._arrays:
            function = _function(formula, tuple(self.symbols))
            columns = [own.tolist() for own in self.symbols.values()]
            found = list(map(function, *columns)) if columns else [function()] * self.lanes.count
            self._arrays[formula] = np.array(found)
        return self._arrays[formula]

    def number(self, formula: str) -> Any:
        return number(self.array(formula).tolist(), self.lanes, from_sizes=True)

    def layout(self, lengths: Sequence[str]) -> Layout:
        return Layout.of(self.lanes, [self.array(length) for length in lengths])

    def examples(self) -> Ints:
        return np.arange(self.lanes.count)

    def owners(self, length: str) -> Ints:
        return self.layout([length]).owners

    def positions(self, length: str) -> Ints:
        return self.layout([length]).coords[0]

    def starts(self, length: str) -> Ints:
        return self.layout([length]).starts

    def _split(self, count: int) -> tuple[int, list[Ints]]:
        """The least number of pairs in so many groups, and groups that have it."""
        spans = sum(self.symbols.values(), np.zeros(self.lanes.count, np.int64))
        order = np.argsort(-spans, kind="stable")
        squares, total = (spans[order] ** 2).tolist(), len(order)

        def pairs(cuts: tuple[int, ...]) -> int:
            ends = zip((0, *cuts), (*cuts, total), strict=True)
            return sum(squares[start] * max(end - start, _LEAST) for start, end in ends)

        places = range(1, total) if total <= _MOST_CUTS else np.geomspace(2, total - 1, _MOST_CUTS)
        places = sorted(set(map(int, places)))  # type: ignore[assignment]
        best = min(itertools.combinations(places, min(count, total) - 1), key=pairs)
        return pairs(best), np.split(order, best)

    def best_group_count(self, device: str) -> int:
        cost = _GROUP_COST.get(device, _ACCELERATOR_GROUP_COST)
        return min(range(1, _MOST_GROUPS + 1), key=lambda n: self._split(n)[0] + n * cost)

    @lazy
    def _groups(self) -> list[Ints]:
        groups = self._split(self.group_count)[1] if self.group_count > 1 else [self.examples()]
        groups += groups[-1:] * (self.group_count - len(groups))
        return [own if len(own) >= _LEAST else own.repeat(_LEAST) for own in groups]

    def members(self, group: int) -> Ints:
        """The examples of a rectangle. One may be there twice, only to fill it."""
        return self._groups[group]

    def _width(self, length: str, group: int) -> int:
        return max(_LEAST, int(self.array(length)[self.members(group)].max()))

    def real(self, length: str, group: int) -> Any:
        """`[examples, width]`, false at padding."""
        return np.arange(self._width(length, group)) < self.array(length)[self.members(group), None]

    def cells(self, lengths: tuple[str, ...], group: int) -> Ints:
        """The row for each cell of a rectangle. Padding repeats the example's last position.

        So an op finds no value in the padding that it does not find in the example.
        """
        owners = self.members(group).reshape(-1, *[1] * len(lengths))
        grid = np.ix_(*(np.arange(self._width(length, group)) for length in lengths))
        coords = [
            np.minimum(own, self.array(length)[owners] - 1)
            for own, length in zip(grid, lengths, strict=True)
        ]
        return self.layout(lengths).locate(owners, coords)

    def places(self, lengths: tuple[str, ...]) -> Ints:
        """Where each row lies among the cells of all rectangles."""
        layout, start = self.layout(lengths), 0
        corners = np.empty(self.lanes.count, np.int64)
        widths = np.empty((len(lengths), self.lanes.count), np.int64)
        for group, members in enumerate(self._groups):
            box = [self._width(length, group) for length in lengths]
            corners[members] = start + np.arange(len(members)) * math.prod(box)
            widths[:, members] = np.array(box, np.int64)[:, None]
            start += len(members) * math.prod(box)
        offset: Any = 0
        for width, coord in zip(widths, layout.coords, strict=True):
            offset = offset * width[layout.owners] + coord
        return corners[layout.owners] + offset  # type: ignore[no-any-return]
