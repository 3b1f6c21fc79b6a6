"""The two changes to older things that the items of a fork may make, as a recursion often does.

An item may set an attribute of a node that no other item looks at, and append to a list that none
reads. Both get ordinary tensors, one for each item, which mean the same in any set of lanes.
"""

import itertools
from typing import Any, NoReturn

from torch import Tensor

from matchbox import private
from matchbox.masked import MaskedBatch, unused
from matchbox.masked.packing import shared
from matchbox.merge import UNSET
from matchbox.state.call import CALL, entered
from matchbox.state.lanes import ACTIVE, Fork, Lanes
from matchbox.state.speculation import Abort, Speculation, forbid
from matchbox.tracking import aliases, ownership, twins
from matchbox.values import columns
from matchbox.values.grouped import Grouped
from matchbox.values.lists import Lists, LocalList, UnevenList, from_lists
from matchbox.values.number import Number

_set_class = vars(object)["__class__"].__set__  # An uneven list's own `__class__` says `list`.


class Effects:
    """Those of one attempt, with those of the attempts within it that have ended well."""

    def __init__(self) -> None:
        self.stores: list[tuple[list[Any], str, Lanes, list[Any]]] = []  # With the old values.
        self.appends: dict[int, Lists] = {}  # By the list's id, and then by the fork's lane.
        self.withheld: dict[int, Withheld] = {}  # The lists that it is to give those items.
        self.wanted: Any = None  # A list that it must withhold when it starts again.
        self.loans: list[twins.Loan] = []

    def take(self, other: "Effects", fork: Fork | None = None) -> None:
        """Add what came after these effects. With a `fork`, that is in its lanes."""
        self.stores += other.stores
        self.withheld |= other.withheld
        for key, lists in other.appends.items():
            joined = self.appends.setdefault(key, {})
            for lane in sorted(lists):
                owner = lane if fork is None else int(fork.owners[lane])
                joined.setdefault(owner, []).extend(lists[lane])
        other.stores, other.withheld, other.appends = [], {}, {}

    def keep(self, lanes: Lanes) -> None:
        """The attempt has ended well. Its effects are now those of the code around it."""
        outer = CALL.get().speculation
        if outer is None or outer.fork is not None:
            withheld, self.withheld = self.withheld, {}
            for own in withheld.values():
                own.release()
            for key, own in withheld.items():
                lists = self.appends.pop(key, {})
                own.items.extend(
                    from_lists({i: lists.get(i, []) for i in lanes.ids.tolist()}, lanes)
                )
        if outer is not None:
            of(outer).take(self)
        self.stores = []

    def undo(self) -> None:
        self.appends = {}
        while self.withheld:
            self.withheld.popitem()[1].release()
        while self.stores:
            owners, name, _, olds = self.stores.pop()
            for owner, old in zip(owners, olds, strict=True):
                vars(owner)[name] = old
                if old is UNSET:
                    del vars(owner)[name]


def of(speculation: Speculation) -> Effects:
    speculation.effects = speculation.effects or Effects()
    return speculation.effects  # type: ignore[no-any-return]


def _fork_that_may_change(speculation: Speculation | None) -> bool:
    is_fork = speculation is not None and speculation.fork is not None
    return is_fork and not any(own.hoists for own in speculation.chain())  # type: ignore[union-attr]


def _own_values(value: Any, lanes: Lanes, effects: Effects) -> list[Any]:
    kind = type(value)
    if kind is tuple and value:
        return list(zip(*[_own_values(item, lanes, effects) for item in value], strict=True))
    if issubclass(kind, Tensor) and kind is not Number:
        root = aliases.root_of(value)
        if kind is not MaskedBatch and twins.is_from_around(value, lanes):
            return [value] * lanes.count
        with private.unobserved():
            x = shared(value, lanes)
            is_leaf = x._rows.requires_grad and x._rows.is_leaf
            if twins.is_from_around(root, lanes) or twins.loans_of(root) or x._permuted or is_leaf:
                forbid("keeps a tensor that has another name too")
            effects.loans.append(loan := twins.Loan([]))
            loan.freeze(root)
            own = x._narrow(lanes)._unpack()
        for tensor in own:
            vars(tensor)[unused.BYPASSED] = True
        return own
    found = columns.column(value, lanes) if kind in (Number, Grouped, *columns.ATOMS) else None
    if found is None or not columns.ATOMS.issuperset(map(type, found)):
        forbid(f"keeps a {getattr(kind, '_kind', kind).__name__} beyond its step")
    return found or []


def store(target: Any, name: str, value: Any) -> bool:
    """Set an attribute of each lane's own object from around the fork. False if this is none."""
    speculation, lanes = CALL.get().speculation, ACTIVE.get()
    if lanes is None or not _fork_that_may_change(speculation):
        return False
    owners = target._column(lanes) if type(target) is Grouped else [target] * lanes.count
    if owners is None or len(set(map(id, owners))) < len(owners):
        return False
    kinds: set[Any] = set(map(type, owners))
    for kind in kinds:
        is_plain = kind.__setattr__ is object.__setattr__ and kind.__dictoffset__
        if (
            not is_plain
            or issubclass(kind, Tensor)
            or hasattr(getattr(kind, name, None), "__get__")
        ):
            return False
    *_, first = speculation.chain()
    with entered(scope=first.scope):
        makers = list(map(ownership.makers, owners))
    examples = lanes.owners(lanes.owning()).tolist()
    if not all(
        own and own.bits == 1 << at and not own.cohort.fork
        for own, at in zip(makers, examples, strict=True)
    ):
        return False
    values = _own_values(value, lanes, effects := of(speculation))
    effects.stores.append((owners, name, lanes, [vars(x).get(name, UNSET) for x in owners]))
    for owner, own in zip(owners, values, strict=True):
        setattr(owner, name, own)
    return True


def is_disputed(speculation: Speculation, lanes: Lanes) -> bool:
    """Whether an attribute that one of the attempt's `lanes` has set was used by another."""
    stores, writers = of(speculation).stores, dict[tuple[int, str], int]()
    for owners, name, own, _ in stores:
        for owner, lane in zip(owners, own.owners(lanes).tolist(), strict=True):
            if writers.setdefault((id(owner), name), lane) != lane:
                return True
    names = {name for _, name, _, _ in stores}
    for owners, name, own in speculation.reads[speculation.first_read :] if names else ():
        if name in names:
            # Without a fork, the code of the attempt itself may have run before or after the store.
            is_early = speculation.fork is None and own.cohort.fork is lanes.cohort.fork
            each = owners if type(owners) is list else itertools.repeat(owners[0])
            for owner, lane in zip(each, own.owners(lanes).tolist(), strict=False):
                if (writer := writers.get((id(owner), name))) is not None and (
                    is_early or writer != lane
                ):
                    return True
    return False


class Withheld:
    """Stands for the contents of a list while a fork appends to it. Any look gives the fork up."""

    def __init__(self, items: Any) -> None:
        self.items, self._saved = items, (type(items), dict(vars(items)), list.copy(items))
        _set_class(items, UnevenList)
        items._become([], items._held)
        items._log, items._packed = None, self

    def __getattr__(self, name: str) -> NoReturn:
        forbid("reads a list that other steps append to")
        raise Abort

    def release(self) -> None:
        items, (kind, fields, contents) = self.items, self._saved
        list.__setitem__(items, slice(None), contents)
        _set_class(items, kind)
        items.__dict__ = fields


def append(items: LocalList | UnevenList, value: Any) -> bool:
    """Note an item for a list from around the fork. False if this is none."""
    speculation, lanes, held = CALL.get().speculation, ACTIVE.get(), items._held
    if lanes is None or held is None or not _fork_that_may_change(speculation):
        return False
    forks = [own for own in speculation.chain() if own.fork is not None]
    outermost = next((x for x in forks if x.fork.parent.cohort.fork is held.cohort.fork), None)
    if outermost is None or held.cohort.fork is lanes.cohort.fork or items._kind is not list:
        return False
    if type(getattr(items, "_packed", None)) is not Withheld:  # An item may have read it already.
        of(outermost).wanted = items
        outermost.reason = outermost.reason or "it appends to a list"
        raise Abort
    lists = of(speculation).appends.setdefault(id(items), {})
    for lane, own in zip(
        lanes.ids.tolist(), _own_values(value, lanes, of(speculation)), strict=True
    ):
        lists.setdefault(lane, []).append(own)
    return True
