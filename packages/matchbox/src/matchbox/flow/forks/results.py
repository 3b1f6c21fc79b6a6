"""Hand what the items of a fork have made back to their examples, as the items of lists."""

from collections import deque
from collections.abc import Callable
from functools import partial
from itertools import chain
from types import MethodType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from matchbox import private
from matchbox.flow.forks.attempts import Attempt
from matchbox.flow.forks.items import LARGE, Items
from matchbox.flow.per_group import active
from matchbox.masked import MaskedBatch, unused, wrap
from matchbox.masked.gathering import take
from matchbox.masked.packing import shared
from matchbox.merge import UNSET, merge, merge_column
from matchbox.state.lanes import ACTIVE, Ints, Lanes
from matchbox.state.speculation import forbid
from matchbox.tracking import aliases, ownership, provenance, strides, twins
from matchbox.values.base import PerExample, fields_of, leaves, rebuild, unpack
from matchbox.values.columns import ATOMS
from matchbox.values.grouped import Grouped
from matchbox.values.layout import Layout, index_tensor, spans
from matchbox.values.lists import (
    Entries,
    Lists,
    LocalList,
    UnevenList,
    from_lists,
    from_packed,
    sequence,
)
from matchbox.values.number import DTYPES, Number, Shape, number, shape_of

_IMMUTABLE = ATOMS | {complex, range, type, torch.dtype, torch.device, nn.Parameter}


class _Step(NamedTuple):
    """The items that have one place in their examples' lists."""

    place: int
    owners: Lanes
    positions: Ints  # Among the lanes of the value that is being split.


class Results:
    """Made in a fork, and used after its attempt has been committed."""

    def __init__(self, attempt: Attempt, lanes: Lanes, places: Ints) -> None:
        self.fork: Any = lanes.cohort.fork
        self._attempt, self._places = attempt, places
        self._scope: Any = ownership.current()
        self._steps: dict[int, list[_Step]] = {}
        self._split: dict[tuple[int, int], tuple[Any, list[Any]]] = {}  # Two names stay one object.
        self._seen: dict[
            int, tuple[Any, set[int]]
        ] = {}  # Each with the lanes that it was seen for.
        self._columns: dict[tuple[int, int], tuple[Any, list[Any] | None]] = {}
        self._has_other_ways = False  # Whether gradients may reach a result past its pieces.
        self._loans: dict[int, twins.Loan] = {}
        self.is_lent = False  # Whether another fork has taken the results as its items, unsplit.

    def admit(self, entries: Entries, may_borrow: bool, sums: int) -> None:
        """Give up unless copies can stand for these values.

        If `may_borrow`, they may stand for a tensor that has another name too. Then neither can
        be written to. `sums` is the number of further results, which are only added up.
        """
        self._scope.tuples.clear()  # They would keep dead tensors alive.
        for lanes, value in entries:
            self._scan(value, lanes)
        tensors = [(x, len(uses)) for x, uses in self._seen.values() if isinstance(x, Tensor)]
        roots = [id(aliases.root_of(x)) for x, _ in tensors]
        with private.unobserved():
            for (x, uses), key in zip(tensors, roots, strict=True):
                lenders = self._lenders(x)
                is_shared = uses > 1 or roots.count(key) > 1 or _has_twins(x)
                if lenders or is_shared:
                    if not may_borrow:
                        self._attempt.give_up("its result is a tensor that has another name too")
                    self._loans[id(x)] = self._borrow(lenders, is_shared or _hides_identity(x))
            self._has_other_ways = sums + sum(_requires_grad(x) for x, _ in tensors) > 1

    def _lenders(self, x: Tensor) -> list[Tensor]:
        """The tensors from around the fork that `x` may be a view of."""
        root = aliases.root_of(x)
        if not isinstance(root, MaskedBatch):
            return [] if self._scope.made(root) else [root]
        if root._lanes.cohort.fork is not self.fork:
            return [root]
        loans = [
            family
            for family, _, role in root._twins or ()
            if type(family) is twins.Loan
            and (not family.picks or role is not None or x is not root)
        ]
        return list({id(x): x for loan in loans for x in loan.lenders}.values())

    def _borrow(self, lenders: list[Tensor], hides_identity: bool) -> twins.Loan:
        loan = twins.Loan([x for x in lenders if twins.is_from_around(x, self.fork.parent)])
        loan.hides_identity = hides_identity
        for lender in lenders:
            loan.freeze(lender)
        return loan

    def _is_new(self, value: Any) -> bool:
        """Whether the fork has made a container or an object, so that each item needs its own."""
        if isinstance(value, (list, dict, set, deque)) and hasattr(value, "_held"):
            return value._held is not None and value._held.cohort.fork is self.fork
        is_plain = type(value) in (list, dict) and self._holds_own([value])
        return is_plain or id(value) in self._scope.objects

    def _holds_own(self, containers: list[Any]) -> bool:
        # Only the top level, since a list of the user's may lead to a whole tree of them.
        items = chain.from_iterable(x.values() if isinstance(x, dict) else x for x in containers)
        found = [x for x in items if type(x) not in _IMMUTABLE and issubclass(type(x), PerExample)]
        return any(x._lanes.cohort.fork is self.fork for x in found)

    def _is_kept(self, value: Any) -> bool:
        """Whether a value that several lanes have can leave the fork as it is."""
        kind = type(value)
        if issubclass(kind, PerExample):
            return bool(value._lanes.cohort.fork is not self.fork)
        return kind in _IMMUTABLE or self._are_kept([value, value])

    def _are_kept(self, values: list[Any]) -> bool:
        """The same for one value of each lane. It goes level by level, as lists may be long."""
        while kinds := set(map(type, values)) - _IMMUTABLE:
            inner: list[Any] = []
            for kind in kinds:
                own: list[Any] = [x for x in values if type(x) is kind]
                if kind is LocalList:
                    inner += chain.from_iterable(x for x in own if x._held is None)
                if issubclass(kind, tuple):
                    inner += chain.from_iterable(own)
                elif not self._are_older(kind, own):
                    return False
            values = inner
        return True

    def _are_older(self, kind: type, values: list[Any]) -> bool:
        """Whether values of one type predate the fork, or else were made for one lane each."""
        if issubclass(kind, PerExample):
            return all(x._lanes.cohort.fork is not self.fork for x in values)
        if issubclass(kind, Tensor):
            return not any(map(self._scope.made, values))
        if issubclass(kind, (list, dict, set, deque)):
            if hasattr(kind, "_kind"):
                return not any(x._held and x._held.cohort.fork is self.fork for x in values)
            # Nothing tells who made one of Python's own. If lanes share it, they all may have.
            return len(set(map(id, values))) == len(values) and not self._holds_own(values)
        if issubclass(kind, np.ndarray):
            return len(set(map(id, values))) == len(values)
        is_data = fields_of(values[0]) is not None or hasattr(kind, "__slots__")
        is_data = is_data and kind is not MethodType and not kind.__module__.startswith("matchbox.")
        is_known = is_data or issubclass(kind, (frozenset, nn.Module))
        return is_known and self._scope.objects.keys().isdisjoint(map(id, values))

    def _kept_column(self, value: Any, lanes: Lanes) -> list[Any] | None:
        """Each lane's value, if all of them can leave the fork as they are."""
        key, kind = (id(value), lanes.bits), type(value)
        if kind is Number:
            return unpack(value, lanes)
        if key not in self._columns:
            own = value._column(lanes) if kind is Grouped else None
            if kind is MaskedBatch and value._twins and (picks := twins.picks_of(value)):
                own = list(map(picks.get, lanes.ids.tolist()))
                own = None if any(x is None for x in own) else own
            elif own is not None and not self._are_kept(own):
                own = None
            self._columns[key] = value, own
        return self._columns[key][1]

    def _parts(self, value: Any, lanes: Lanes) -> Entries:
        """What a value holds, each with the lanes that have it."""
        kind = type(value)
        if kind is Grouped or (kind is UnevenList and self._is_new(value)):
            return value._within(lanes)  # type: ignore[no-any-return]
        if issubclass(kind, tuple) and (kind in (tuple, Shape) or _is_record(value)):
            return [(lanes, item) for item in value]
        if self._is_new(value):
            if kind in (list, LocalList):
                return [(lanes, item) for item in value]
            if (
                getattr(kind, "_kind", kind) is dict
                and not isinstance(value, PerExample)
                and ATOMS.issuperset(map(type, value))
            ):
                return [(lanes, item) for item in dict.values(value)]
            if _is_plain_object(value):
                return [(lanes, item) for item in vars(value).values()]
        self._attempt.give_up(f"its result holds a {kind.__name__}")

    def _scan(self, value: Any, lanes: Lanes) -> None:
        if type(value) is Number:
            value._lanes.require(lanes)
        elif not self._is_kept(value) and self._kept_column(value, lanes) is None:
            uses = self._seen.setdefault(id(value), (value, set()))[1]
            if lanes.bits in uses:
                return
            uses.add(lanes.bits)
            if isinstance(value, Tensor):
                self._check_tensor(value, lanes)
                return
            if len(uses) > 1 and not isinstance(value, (tuple, Grouped)):
                self._attempt.give_up("its results share an object")
            for part, inner in self._parts(value, lanes):
                self._scan(inner, part)

    def _check_tensor(self, x: Tensor, lanes: Lanes) -> None:
        if isinstance(x, MaskedBatch):
            x._lanes.require(lanes)
        with private.unobserved():
            rows = x._rows if isinstance(x, MaskedBatch) else x
            is_own = not self._lenders(x)
            if rows.layout is not torch.strided or (is_own and rows.requires_grad and rows.is_leaf):
                self._attempt.give_up("its result is sparse, or a leaf that requires a gradient")

    def as_list(self, entries: Entries, by_place: bool) -> list[Any]:
        """For each example, the entries of its first item, then those of its second, and so on.

        With `by_place`, each entry of the list is that of one place.
        """
        parent = self.fork.parent
        if len(entries) == 1 and not self._loans and self._is_flat(entries[0][1]):
            return from_packed(_Packed(self, *entries[0]), parent)
        if by_place or not any(type(x) is Grouped for _, value in entries for x in leaves(value)):
            return sequence(self.in_places(entries), parent)
        by_item: list[list[Any]] = [[] for _ in self.fork.owners]
        for lanes, value in entries:
            for lane, own in zip(lanes.ids.tolist(), self._by_lane(value, lanes), strict=True):
                by_item[lane].append(own)
        lists: Lists = {lane: [] for lane in parent.ids.tolist()}
        for owner, own in zip(self.fork.owners.tolist(), by_item, strict=True):
            lists[owner] += own
        return from_lists(lists, parent)

    def _by_lane(self, value: Any, lanes: Lanes) -> list[Any]:
        if (own := self._kept_column(value, lanes)) is not None:
            return own
        if self._is_kept(value):
            return [value] * lanes.count
        if type(value) is tuple:
            return list(zip(*[self._by_lane(item, lanes) for item in value], strict=True))
        own = [None] * lanes.count
        for step, piece in zip(self._steps_of(lanes), self._pieces(value, lanes), strict=True):
            for at in step.positions.tolist():
                own[at] = piece
        return own

    def _is_flat(self, value: Any) -> bool:
        """Whether a value can be split later, under whatever code is running then."""
        if type(value) is tuple:
            return all(map(self._is_flat, value))
        if type(value) is MaskedBatch:  # Another's tensor may be written to before that.
            return not self._is_kept(value) and not twins.loans_of(value)
        return type(value) is Number or type(value) in ATOMS

    def in_places(self, entries: Entries) -> Entries:
        by_place = self._by_place(entries)
        return [entry for place in sorted(by_place) for entry in by_place[place]]

    def _by_place(self, entries: Entries) -> dict[int, Entries]:
        found: dict[int, Entries] = {}
        for lanes, value in entries:
            for step, piece in zip(self._steps_of(lanes), self._pieces(value, lanes), strict=True):
                found.setdefault(step.place, []).append((step.owners, piece))
        return found

    def _steps_of(self, lanes: Lanes) -> list[_Step]:
        if lanes.bits not in self._steps:
            places, owners = self._places[lanes.ids], self.fork.owners[lanes.ids]
            order, steps, last = places.argsort(kind="stable"), [], self.fork.parent
            cuts = [0, *(np.diff(places[order]).nonzero()[0] + 1).tolist(), lanes.count]
            for start, stop in zip(cuts, cuts[1:], strict=False):  # noqa: RUF007
                own = last.having(ids := owners[positions := order[start:stop]])
                vars(own)["ids"] = ids
                last = last if own == last else own  # One object has the caches for all.
                steps.append(_Step(int(places[positions[0]]), last, positions))
            self._steps[lanes.bits] = steps
        return self._steps[lanes.bits]

    def _pieces(self, value: Any, lanes: Lanes) -> list[Any]:
        """The value for each step."""
        key = id(value), lanes.bits
        if key not in self._split:
            self._split[key] = value, self._make_pieces(value, lanes, self._steps_of(lanes))
        return self._split[key][1]

    def _make_pieces(self, value: Any, lanes: Lanes, steps: list[_Step]) -> list[Any]:
        if (own := self._kept_column(value, lanes)) is not None:
            sizes = type(value) is Number and value._from_sizes
            join: Any = number if type(value) is Number else merge_column
            return [join([own[at] for at in s.positions.tolist()], s.owners, sizes) for s in steps]
        if self._is_kept(value):
            return [value] * len(steps)
        if isinstance(value, Tensor):
            with private.unobserved(), torch.inference_mode(False), torch.enable_grad():
                pieces = self._split_tensor(value, lanes, steps)
            picks = twins.picks_of(value) if type(value) is MaskedBatch and value._twins else {}
            return [_with_picks(*pair, picks, lanes) for pair in zip(pieces, steps, strict=True)]
        by_place, outer = self._by_place(self._parts(value, lanes)), ACTIVE.get()
        pieces = []
        try:
            for step in steps:
                ACTIVE.set(step.owners)  # What is made now belongs to them.
                pieces.append(_remade(value, by_place.get(step.place, []), step.owners))
        finally:
            ACTIVE.set(outer)
        return pieces

    def _split_tensor(self, value: Tensor, lanes: Lanes, steps: list[_Step]) -> list[MaskedBatch]:
        x = (whole := shared(value, lanes))._narrow(lanes)
        others: Any = twins.live_twins(value, -1)
        lent = (own for own in others if type(own) is twins.Loan)
        layout, loan = (
            x._layout,
            self._loans.get(id(value)) or (next(lent, None) if self.is_lent else None),
        )
        recipe, permuted = _strides_of(value)
        sources = vars(x._rows).get(provenance.MARK) if type(value) is MaskedBatch else frozenset()
        unused.watch(x._rows)
        rows = _reordered(x, np.concatenate([step.positions for step in steps]))
        layouts = [Layout.of(s.owners, [size[s.positions] for size in layout.sizes]) for s in steps]
        pieces = []
        for step, own, part in zip(
            steps, layouts, rows.split_with_sizes([own.total for own in layouts]), strict=True
        ):
            # A copy, so that it can be written to, and a node that knows which items it holds.
            route = _route(lanes, step.positions, step.owners)
            piece = wrap(unused.routed(part.clone(), route), own, x._axes)
            unused.copied(piece._rows, whole._rows, partial(_rows_of, whole._layout, lanes, step))
            if recipe is not None:
                items = lanes.having(lanes.ids[step.positions])
                piece._recipe = strides.of_items(recipe, items, step.owners)
                piece._permuted = permuted
            if sources is not None:
                provenance.mark(piece, sources)
            if self._has_other_ways:
                vars(piece)[unused.BYPASSED] = True
            pieces.append(piece if loan is None else loan.cover(piece))
        return pieces

    def total(self, x: MaskedBatch, lanes: Lanes) -> tuple[Lanes, MaskedBatch]:
        """The examples that have some of these items, and the sum over them."""
        owners = lanes.owning(self.fork.parent)
        with private.unobserved():
            x, layout = x._narrow(lanes), Layout.of(owners)
            index = index_tensor(owners.positions(lanes), x._rows.device)
            rows = x._rows.new_zeros(owners.count, *x._rows.shape[1:]).index_add_(0, index, x._rows)
            route = _route(lanes, slice(None), owners)
            total = wrap(unused.routed(rows, lambda bits: [0, *route(bits)]), layout)
            provenance.mark(total, vars(x._rows).get(provenance.MARK))
        return owners, total


class _Packed:
    """See `matchbox.values.lists.Packed`."""

    def __init__(self, results: Results, lanes: Lanes, value: Any) -> None:
        self.results, self.lanes, self.value = results, lanes, value
        self._parent = results.fork.parent
        self._owners = self._parent.positions(lanes)
        self._items: Lanes | None = None  # Those of the latest fork over this list.
        self.counts = np.bincount(self._owners, minlength=self._parent.count)

    def entries(self) -> Entries:
        if self._items and type(self.value) is tuple and active()._is_within(self._items):
            forbid("reads the list that it loops over")  # Its tuple would be another object.
        return self.results.in_places([(self.lanes, self.value)])

    def numbers(self) -> list[list[Any]] | None:
        if type(self.value) is not Number and type(self.value) not in DTYPES:
            return None
        lists: list[list[Any]] = [[] for _ in self.counts]
        for at, own in zip(self._owners.tolist(), unpack(self.value, self.lanes), strict=True):
            lists[at].append(own)
        return lists

    def as_items(self, lanes: Lanes, most: int) -> Items | None:
        """The plan of a fork over this list, in which each item keeps its row."""
        with private.unobserved():
            are_small = all(
                not x._axes and strides.is_contiguous(x) and x._rows.numel() <= LARGE * 8
                for x in leaves(self.value)
                if type(x) is MaskedBatch
            )
        is_whole = lanes == self._parent and self.lanes.count <= most
        if not (are_small and is_whole and self.counts.max() > 1):
            return None
        ids = self.lanes.ids
        return Items(self.results.fork.owners[ids], self.results._places[ids], self._lend)

    def _lend(self, items: Lanes, value: Any = UNSET) -> Any:
        value, lanes, self._items = self.value if value is UNSET else value, self.lanes, items
        if type(value) is tuple:
            return tuple(self._lend(items, own) for own in value)
        if type(value) is not MaskedBatch:
            sizes = type(value) is Number and value._from_sizes
            return number(unpack(value, lanes), items, sizes) if type(value) is Number else value
        self.results.is_lent = self.results._has_other_ways = True
        with private.unobserved(), torch.enable_grad():
            rows = value._narrow(lanes)._rows
            rows = unused.routed(
                rows.view_as(rows),
                lambda bits: [lanes.having(lanes.ids[items.some(bits & items.bits).ids]).bits],
            )
            item = wrap(rows, Layout.of(items))
            provenance.mark(item, vars(value._rows).get(provenance.MARK))
        loan = twins.Loan([aliases.root_of(value)])
        loan.hides_identity = True
        return loan.cover(item)

    def in_order(self) -> Tensor:
        order, self.results._has_other_ways = self._owners.argsort(kind="stable"), True
        rows = _reordered(self.value._narrow(self.lanes), order)
        return unused.routed(rows.clone(), _route(self.lanes, slice(None), self._parent))


def _with_picks(piece: MaskedBatch, step: _Step, picks: dict[int, Tensor], lanes: Lanes) -> Any:
    """A piece, in which those items that are objects from around the fork are these again."""
    own = [picks.get(lane, piece) for lane in lanes.ids[step.positions].tolist()] if picks else []
    return merge_column(own, step.owners) if any(x is not piece for x in own) else piece


def _has_twins(x: Tensor) -> bool:
    """Whether another live tensor of the fork shares its memory for some items."""
    for family, bits, _ in getattr(root := aliases.root_of(x), "_twins", None) or ():
        others = [] if getattr(family, "picks", None) else family.members
        for ref, theirs, _ in others:
            twin = ref() if theirs & bits else None
            if twin is not None and twin is not root and not (twin is family and family.lenders):
                return True
    return False


def _hides_identity(x: Tensor) -> bool:
    return any(loan.hides_identity for loan in twins.loans_of(aliases.root_of(x)))


def _requires_grad(x: Tensor) -> bool:
    return (x._rows if isinstance(x, MaskedBatch) else x).requires_grad


def _route(lanes: Lanes, positions: Any, owners: Lanes) -> Callable[[int], list[int]]:
    """From the examples that use a result to the items, at these positions, that went into it."""
    return lambda bits: [
        (lanes.having(lanes.ids[positions]) & owners.some(bits & owners.bits)).bits
    ]


def _reordered(x: MaskedBatch, order: Ints) -> Tensor:
    if (order[1:] > order[:-1]).all():
        return x._rows
    layout = x._layout
    return take(x._rows, spans(layout.starts[order], layout.counts[order]) if x._axes else order)


def _rows_of(layout: Layout, lanes: Lanes, step: _Step) -> Ints:
    return layout.rows_of(lanes.having(lanes.ids[step.positions]))


def _strides_of(x: Tensor) -> tuple[strides.Recipe | None, bool]:
    if isinstance(x, MaskedBatch):
        return strides.state_of(x)
    return (None, False) if x.is_contiguous() else (strides.recipe_of(x), True)


def _is_record(value: Any) -> bool:
    return hasattr(value, "n_fields") or (
        hasattr(value, "_make") and not hasattr(value, "__dict__")
    )


def _is_plain_object(value: Any) -> bool:
    """Whether an object's attributes are all that there is to it."""
    kind: Any = type(value)
    slots = any(vars(base).get("__slots__") for base in kind.__mro__)
    ordinary = kind.__new__ is object.__new__ and not slots and not hasattr(kind, "__del__")
    return ordinary and hasattr(value, "__dict__") and not isinstance(value, nn.Module)


def _remade(like: Any, entries: Entries, owners: Lanes) -> Any:
    """A value like one of the fork's, from what `Results._parts` has found in that."""
    items = [item for _, item in entries]
    if type(like) is Grouped:
        return merge(entries)
    if type(like) is UnevenList:
        if like._kind is list:
            return sequence(entries, owners)
        return UnevenList(entries, owners)._as(like._kind)
    if isinstance(like, tuple):
        return rebuild(like, items) if type(like) is not Shape else shape_of(items)
    if isinstance(like, list):
        return LocalList(items)
    if isinstance(like, dict):
        return type(like)(zip(like, items, strict=True))
    result = object.__new__(type(like))
    vars(result).update(zip(vars(like), items, strict=True))
    ownership.note_object(result)
    return result
