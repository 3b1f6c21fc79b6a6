"""Change a mix's weights in the middle of a run, and go on in each source from where it stood.

Nested `Mix`es and `Interleave`s are taken apart into *branches*, and a *tree* that deals the steps
to those. A saved state describes the tree, so a loader with other weights can work out how far
each branch had come. It keeps the old tree for the earlier steps, as a plan's window needs them.
"""

import functools
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from granular.datasets import Reader
from granular.sources.base import Route, Source, Trail, read_step
from granular.sources.combining import Alternation, Mix
from granular.sources.order import MixOrder, Rotation, Steps, derive, groups
from granular.sources.transforming import Wrapper

# A branch's number, or a dict with the subtrees in "of" and, for a Mix, its "weights" and "seed".
Tree = Any


class Branch(NamedTuple):
    """A source that is mixed with others, and is no mix itself."""

    bare: Source
    wrapped: Source  # Within copies of the transforms and selections that lie above it.
    path: tuple[int, ...]  # Its number in each mix above it.

    @property
    def name(self) -> str:
        return f"{derive('branch', self.bare._order()):016x}"

    def reads(self, ids: Sequence[str]) -> bool:
        """Say whether it has these datasets, or later versions of them."""
        readers = self.bare._readers()
        return len(readers) == len(ids) and all(map(_has_version, readers, ids))


def _has_version(reader: Reader, id: str) -> bool:
    return any(id == ours for _, ours in reader.versions())


def _take_apart(
    source: Source, branches: list[Branch], above: Sequence[Source] = (), path: Sequence[int] = ()
) -> Tree:
    """Add a source's branches to a list, and return its tree."""
    if isinstance(source, Wrapper):
        return _take_apart(source._inner[0], branches, [source, *above], path)
    if isinstance(source, Alternation):
        inner = enumerate(source._inner)
        tree = {"of": [_take_apart(each, branches, above, [*path, at]) for at, each in inner]}
        is_mix = isinstance(source, Mix)
        return tree | ({"weights": source._turns.weights, "seed": source._seed} if is_mix else {})
    wrapped = source
    for wrapper in above:
        wrapped = wrapper._but(_inner=(wrapped,), _length=source._length, _end=source._end)
    branches.append(Branch(source, wrapped, tuple(path)))
    return len(branches) - 1


def _renumbered(tree: Tree, numbers: Sequence[int]) -> Tree:
    if isinstance(tree, int):
        return numbers[tree]
    return tree | {"of": [_renumbered(each, numbers) for each in tree["of"]]}


class _Dealer:
    """Deals steps to branches, as the sources that a tree describes would."""

    def __init__(self, tree: Tree) -> None:
        self.tree, self.below = tree, []
        if not isinstance(tree, int):
            self.below = [_Dealer(each) for each in tree["of"]]
            self.turns: MixOrder | Rotation = (
                MixOrder(tree["weights"], tree["seed"])
                if "weights" in tree
                else Rotation(len(self.below))
            )

    def deal(self, steps: Steps, places: Steps) -> Iterator[tuple[int, Steps, Steps]]:
        """Yield each branch that takes any of the steps, with its own steps and their places."""
        if not self.below:
            yield self.tree, steps, places
            return
        takers, own = self.turns.many(steps)
        for taker, some in groups(takers):
            yield from self.below[taker].deal(own[some], places[some])

    def taken(self, steps: int, count: int) -> Steps:
        """Return how many of the first so many steps each of `count` branches takes."""
        if not self.below:
            return np.where(np.arange(count) == self.tree, steps, 0)
        shares = zip(self.below, self.turns.taken(steps), strict=True)
        return np.asarray(np.sum([each.taken(share, count) for each, share in shares], 0))

    def end(self, ends: Sequence[int | None]) -> int | None:
        """Return the first step that finds its branch at its end."""
        return (
            self.turns.end([each.end(ends) for each in self.below])
            if self.below
            else ends[self.tree]
        )


class _Phase(NamedTuple):
    """A stretch of a pass in which one tree deals the steps."""

    first: int
    dealer: _Dealer
    lead: Steps  # How much further each branch is than if this tree had dealt all earlier steps.

    def positions(self, step: int) -> Steps:
        """Return each branch's own step at one of this phase's steps."""
        return self.lead + self.dealer.taken(step, len(self.lead))


@dataclass(frozen=True, eq=False)
class History:
    """How a source's steps have been dealt, up to and within one pass of a loader.

    Attributes:
        base: The source as the user made it.
        before: How many steps each branch took in the earlier passes.
        trees: Each tree of this pass, with its first step. The last is that of `base`.
        number: How many passes came before this one.
        reweighted: Whether the order is another than that of `base`.
    """

    base: Source
    branches: list[Branch]
    before: list[int]
    trees: list[tuple[int, Tree]]
    number: int = 0
    reweighted: bool = False

    @classmethod
    def of(cls, source: Source) -> Self:
        """Return the history of a run that has just begun."""
        branches: list[Branch] = []
        tree = _take_apart(source, branches)
        return cls(source, branches, [0] * len(branches), [(0, tree)])

    @property
    def shift(self) -> int:
        """How many steps the earlier passes took."""
        return sum(self.before)

    @functools.cached_property
    def source(self) -> Source:
        """The source of this pass."""
        if self.reweighted:
            return _Reweighted(self)
        end = self.base._end or 0
        return self.base._in_pass(self.number, end, end) if self.number else self.base

    @functools.cached_property
    def phases(self) -> list[_Phase]:
        """The phase of each tree."""
        phases: list[_Phase] = []
        for first, tree in self.trees:
            phase = _Phase(first, _Dealer(tree), np.zeros(len(self.branches), np.int64))
            if phases:
                phase = phase._replace(lead=phases[-1].positions(first) - phase.positions(first))
            phases.append(phase)
        return phases

    def in_pass(self, number: int) -> "History":
        """Return the history of another pass, in which only the latest weights apply."""
        if number == self.number:
            return self
        fresh = History.of(self.base)
        if number < self.number:
            return fresh.in_pass(number)
        if (end := self.source._end) is None or self.base._end is None:
            raise ValueError(
                f"The state is in pass {number}, but this source never ends. Give it the length "
                "of the saved run."
            )
        between = (number - self.number - 1) * fresh.phases[0].positions(self.base._end)
        before = (self.before + self.phases[-1].positions(end) + between).tolist()
        return replace(fresh, before=before, number=number, reweighted=self.reweighted)

    @functools.cached_property
    def text(self) -> str | None:
        """What a saved state says of the mix, if there is one.

        It is one string, since checkpointers expect a state's lists to keep their lengths.
        """
        if isinstance(self.trees[-1][1], int) and not self.reweighted:
            return None
        branches = [
            [branch.name, [reader.id for reader in branch.bare._readers()], before]
            for branch, before in zip(self.branches, self.before, strict=True)
        ]
        facts = {"branches": branches, "trees": self.trees, "reweighted": self.reweighted}
        return json.dumps(facts, separators=(",", ":"))

    def after(self, saved: dict[str, Any], number: int, step: int) -> "History":
        """Return the history that has a saved one's order before a step, and ours from there on."""
        numbers: list[int] = []  # Our number for each of the saved branches.
        fresh, names = History.of(self.base), [branch.name for branch in self.branches]
        before = [0] * len(names)
        for name, ids, taken in saved["branches"]:
            alike = (at for at, ours in enumerate(names) if ours == name and at not in numbers)
            if (at := next((at for at in alike if self.branches[at].reads(ids)), None)) is None:
                raise ValueError(
                    f"This loader lacks source {len(numbers)} of the saved mix, counted through "
                    "any nested ones. Keep each source with its data, length and seed; to stop "
                    "reading one, give it the weight 0. Only a Transform, Select, Window, "
                    "Interleave or Mix may lie around a Mix whose weights change."
                )
            numbers.append(at)
            before[at] = taken
        trees = [(first, _renumbered(tree, numbers)) for first, tree in saved["trees"]]
        if trees[-1][1] != (tree := fresh.trees[0][1]):
            trees = [*(each for each in trees if each[0] < step), (step, tree)]
        return replace(fresh, before=before, trees=trees, number=number, reweighted=True)


class _Reweighted(Source):
    """One pass of a run whose weights have changed."""

    def __init__(self, history: History) -> None:
        self._phases, self._seed = history.phases, history.base._first_seed()
        self._paths = [branch.path for branch in history.branches]
        self._inner = [self._going_on(history, at) for at in range(len(history.branches))]
        last, ends = self._phases[-1], [branch._end for branch in self._inner]
        for number, reached in enumerate(last.positions(last.first).tolist()):
            if (end := ends[number]) is None:
                continue
            if end < reached:
                raise ValueError(
                    f"Source {number} of the mix ends after {end} steps, but the saved run has "
                    f"taken {reached}. Give it the epochs of the saved run."
                )
            ends[number] = end - int(last.lead[number])
        self._length = self._end = last.dealer.end(ends)

    @staticmethod
    def _going_on(history: History, at: int) -> Source:
        """Return a branch as it is after the earlier passes."""
        branch, passes = history.branches[at].wrapped, history.number
        if not passes:
            return branch
        if branch._end is None:
            return branch._in_pass(1, history.before[at], history.shift)
        return branch._in_pass(passes, branch._end, -(-history.shift // passes))

    def _at(self, step: int, trail: Trail | None = None) -> Any:
        return read_step(self, step, trail)

    def _routes(self, steps: Steps, rows: Steps, trail: Trail | None = None) -> list[Route]:
        routes = []
        firsts = [phase.first for phase in self._phases]
        for number, some in groups(np.searchsorted(firsts, steps, "right") - 1):
            _, dealer, lead = self._phases[number]
            for at, own, places in dealer.deal(steps[some], some):
                below = functools.reduce(Trail.into, self._paths[at], Trail(steps[places]))
                routes += self._inner[at]._routes(own + lead[at], rows[places], below)
        return routes
