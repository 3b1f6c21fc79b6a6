"""What a call reads and changes of the objects that outlive it.

In a loop, an example sees what the one before it left behind. In a batch it cannot. So a call may
leave a value for each example only in a place that no example read before writing to it. A table
that follows from sizes is a cache, and is made plain again. Anything else is refused.
"""

import copy
import functools
import operator
import sys
from collections import defaultdict, deque
from collections.abc import Callable
from types import CellType
from typing import Any

import torch
from torch import Tensor, nn

from matchbox import private
from matchbox.errors import BatchError, user_line
from matchbox.merge import UNSET
from matchbox.outside import assignments
from matchbox.state.call import CALL, entered
from matchbox.state.lanes import ACTIVE, Lanes
from matchbox.tracking import ownership
from matchbox.tracking.provenance import comes_from, is_from_sizes
from matchbox.values.base import PerExample, contents, differs, find, own_fields
from matchbox.values.grouped import Grouped
from matchbox.values.number import Number

WHOLE = object()  # The key for all of a container's items.
_END = object()  # For those that are counted from its end.
CONTAINERS = (list, dict, deque)
_EVERYONE = -1
_NUMBERS = (int, float)
_ATOMS = (*_NUMBERS, str, torch.device, torch.Size)
Place = tuple[int, Any]  # The id of an object, and the name of an attribute or the key of an item.


class _Change:
    """The writes to one place."""

    def __init__(self, key: Any, old: Any, store: Callable[..., Any] | None) -> None:
        self.key, self.old, self.store = key, old, store  # An item has no `store`.
        self.line = user_line()
        self.lines = {self.line}
        self.writers = 0  # Sets of examples, as bits.
        self.early = 0  # Those that read it before they wrote to it.
        self.guarded = False  # Whether its writers looked at it first, as one does at a cache.
        self.constant = True  # Whether all writes were of one plain value.
        self.latest: Any = UNSET
        self.follows_sizes = True
        self.waves: set[int] = set()  # The writers of each write.
        self.uneven = False  # Whether one write gave its examples different values.
        self.restorers = 0  # Those that put back a table from before the call.
        self.before: Any = old  # Of a global: what it held ahead of the running statement.
        self.must_be_cache = False  # A global that only some examples assign can be nothing else.

    def is_sum(self) -> bool:
        """Whether it may have been added to."""
        name = self.key if self.store else ""
        return any(assignments.adds_to_itself(line, name) is not False for line in self.lines)

    def is_undone(self, owner: Any) -> bool:
        old, new = self.old, self.get(owner)
        return new is old or (type(new) is type(old) and type(new) in _ATOMS and new == old)

    def get(self, owner: Any) -> Any:
        return owner if self.key is WHOLE else held(owner, self.key, self.store)

    def put(self, owner: Any, value: Any) -> None:
        if self.key is WHOLE:
            owner.clear()
            (owner.update if isinstance(owner, dict) else owner.extend)(value)
        elif value is not UNSET:
            (self.store or type(owner).__setitem__)(owner, self.key, value)
        else:
            (delattr if self.store else type(owner).__delitem__)(owner, self.key)


def held(owner: Any, key: Any, store: Any) -> Any:
    """What is in a place, or UNSET."""
    if store is not None:
        return getattr(owner, key, UNSET)
    if isinstance(owner, dict):
        return dict.get(owner, key, UNSET)
    return owner[key] if -len(owner) <= key < len(owner) else UNSET


def is_table(value: Any) -> bool:
    """Whether a value follows from sizes, and holds a tensor that is no scalar."""
    found = list(contents(value))
    inner = [own for x in found if isinstance(x, PerExample) for _, own in _groups(x)]
    holds = any(_is_tensor(x) and x.dim() > 0 for x in found) or bool(inner and is_table(inner))
    return holds and is_from_sizes(found)


def _groups(value: PerExample) -> Any:
    return () if isinstance(value, Tensor) else getattr(value, "_groups", ())


def _is_tensor(value: Any) -> bool:
    return isinstance(value, Tensor) and type(value) is not Number


def _has_shape(x: Tensor, shape: tuple[int, ...]) -> bool:
    return not differs(x.shape) and x.shape == shape


def _running() -> int:
    lanes = ACTIVE.get()
    return _EVERYONE if lanes is None or lanes.count == lanes.total else lanes.bits


def _joined(bits: int) -> int:
    """`bits` with the running examples."""
    lanes = ACTIVE.get()
    if lanes is None or lanes.count == lanes.total:
        return _EVERYONE
    bits |= lanes.bits
    return _EVERYONE if bits == (1 << lanes.total) - 1 else bits


def _fillers(changes: list[_Change]) -> int:
    tables = [change.writers for change in changes if is_table(change.latest)]
    return functools.reduce(operator.or_, tables, 0)


def _cache(owner: Any, changes: list[_Change]) -> list[_Change]:
    """The tables that differ by example and were looked up first, with what describes them."""
    uneven = [x for x in changes if x.follows_sizes and x.key != "training"]
    uneven = [x for x in uneven if differs(x.get(owner)) and is_from_sizes([*contents(x.latest)])]
    tables = [x for x in uneven if is_table(x.latest)]
    fillers = _fillers(tables)

    def describes(change: _Change) -> bool:
        if change.key is not WHOLE and change.is_sum():
            # A capacity grows in steps with its table. An offset or a count is state.
            in_step = not change.uneven and any(change.waves == x.waves for x in tables)
            return in_step or not change.early
        value = change.get(owner)
        if type(value) is not Number or not change.early:
            return True
        numbers = zip(value._lanes.ids.tolist(), value._numbers, strict=True)
        return all(fillers >> lane & 1 or own == change.old for lane, own in numbers)

    cache = [x for x in uneven if x in tables or (tables and describes(x))]
    # Examples that fill a table by turns may all arrive at one length.
    turns = [x.waves for x in tables if x.waves != {_EVERYONE}]
    cache += [x for x in changes if x.waves in turns and type(x.get(owner)) is int]
    return cache if any(x.early and x.guarded for x in cache) else []


def _may_describe(owner: Any, change: _Change) -> bool:
    """Whether all examples changed a plain value that may go with the new table, as a dtype."""
    if change.key == "training" or change.is_undone(owner):
        return False
    return not differs(change.get(owner)) and not change.is_sum()


def _resetters(owner: Any, cache: list[_Change]) -> int:
    """Those that went back to an earlier table and a smaller length, as dynamic RoPE does."""
    lengths = [(x.old, x.get(owner)) for x in cache if type(x.get(owner)) in (Number, Grouped)]
    lengths = [(old, own) for old, new in lengths for own in new._unpack() if type(own) is int]
    shrunk = any(isinstance(old, (int, Tensor)) and own < old for old, own in lengths)
    return functools.reduce(operator.or_, (x.restorers for x in cache), 0) if shrunk else 0


def _shortest(values: list[Any], bits: int) -> Lanes | None:
    """Of some examples, the one with the smallest tables."""
    found = next(x for x in contents(values) if isinstance(x, PerExample))

    def size(lane: Lanes) -> float:
        own = contents(own_fields(values, lane))
        return sum(x.numel() if type(x) is Tensor else x if type(x) is int else 0 for x in own)

    singles = found._lanes.everyone().singles()
    return min((lane for lane in singles if lane.bits & bits), key=size, default=None)


class Journal:
    """The record of an outermost call."""

    def __init__(self, passed: list[Any], cohort: Any = None) -> None:
        self.passed = passed  # The caller gave these, and takes care of whose they are.
        self.reads: dict[Place, int] = {}  # Who has read a place since the latest write to it.
        self.reread: set[Place] = set()
        self.recent: set[Place] = set()  # Those read since the examples' contents last split them.
        self.changes: dict[Place, _Change] = {}
        self.owners: dict[int, Any] = {}
        self.undo: list[Callable[[], None]] = []  # For tables that were filled in place.
        self.cohort = cohort  # The batch that the tables are for.
        self.resets: set[int] = set()  # The owners of the places that have restorers.
        self.closed = False

    def change(self, owner: Any, key: Any, store: Any) -> _Change | None:
        if ownership.makers(owner) is not None or not (key is WHOLE or follows(owner, key, store)):
            return None
        _, key = place = _place(owner, key)
        if place not in self.changes:
            old = copy.copy(owner) if key is WHOLE else held(owner, key, store)
            self.changes[place], self.owners[id(owner)] = _Change(key, old, store), owner
        return self._updated(place)

    def _updated(self, place: Place) -> _Change:
        change, reads = self.changes[place], self.reads
        readers = reads.get((place[0], _END), 0) if place[1] is WHOLE else reads.pop(place, 0)
        change.early |= (readers | reads.get((place[0], WHOLE), 0)) & ~change.writers
        return change

    def bookmark(self) -> Callable[[], None]:
        """A function that takes the record back to what it is now."""
        changes = {place: copy.copy(change) for place, change in self.changes.items()}
        reads, reread, lent = dict(self.reads), set(self.reread), len(self.undo)

        def go_back() -> None:
            self.changes = {place: copy.copy(change) for place, change in changes.items()}
            self.reads, self.reread = dict(reads), set(reread)
            while len(self.undo) > lent:
                self.undo.pop()()

        return go_back

    def forget_tables(self) -> BatchError | None:
        """Make plain again the caches that hold a table for each example."""
        while self.undo:
            self.undo.pop()()
        by_owner = defaultdict(list)
        for place in self.changes:
            by_owner[place[0]].append(self._updated(place))
        errors = [self._forget(self.owners[key], changes) for key, changes in by_owner.items()]
        return next(filter(None, errors), None)

    def reset_tables(self, owner: Any) -> bool:
        """Give all examples the cache that some have reset. True if the others must run again."""
        self.resets.discard(id(owner))
        changes = [self._updated(place) for place in self.changes if place[0] == id(owner)]
        cache = _cache(owner, changes)
        alone = all(change in cache or change.is_undone(owner) for change in changes)
        return bool(alone and _resetters(owner, cache) and self._forget(owner, changes))

    def _forget(self, owner: Any, changes: list[_Change]) -> BatchError | None:
        """Put a cache back, or else leave it as one example would. Gives a reset's refusal."""
        cache = _cache(owner, changes)
        fillers = _fillers(cache)
        kept = resetters = _resetters(owner, cache)
        if not kept and fillers == _EVERYONE and any(_may_describe(owner, x) for x in changes):
            kept = _EVERYONE
        lane = _shortest([x.get(owner) for x in cache], kept) if kept else None
        for change in cache:
            mine = lane and lane.bits & change.writers
            change.put(owner, own_fields(change.get(owner), lane) if lane and mine else change.old)
            del self.changes[id(owner), change.key]
        if not resetters or fillers == _EVERYONE:
            return None
        return BatchError(
            f"{cache[0].line}: Only some examples reset the table of this {type(owner).__name__}, "
            "so the others have used one that an earlier input left. It is now reset for all. "
            "Keep such a table in a buffer of a module that does nothing else."
        )

    def close(self, result: Any, finish: Callable[[Any], Any]) -> BatchError | None:
        """Tidy up, and give the refusal if there is one. `finish` makes a value fit to be kept."""
        self.closed = True
        if not self.changes and not self.undo:
            self.passed = []
            return None
        self._drop_the_dead()
        for place, change in self.changes.items():
            owner = self.owners[place[0]]
            unset = change.old is None or change.old is UNSET or type(change.old) is bool
            lazy = self._updated(place).early == change.writers and unset and change.constant
            if lazy and isinstance(change.get(owner), PerExample):
                change.put(owner, change.latest)  # All that looked at it gave it this value.
        errors = [error] if (error := self.forget_tables()) else []
        for (key, _), change in self.changes.items():
            owner = self.owners[key]
            value = change.get(owner)
            if differs(value) and (fault := self._fault(owner, change, result)):
                change.put(owner, change.old)
                errors.append(BatchError(f"{change.line}: {fault}"))
            elif (kept := finish(value)) is not value:
                change.put(owner, kept)
        self.changes, self.owners, self.passed = {}, {}, []
        return errors[0] if errors else None

    def _drop_the_dead(self) -> None:
        """The call may have made an object in a way that nothing saw, as by `copy.copy`."""
        for key in [*self.owners, *reversed(self.owners)]:
            if key in self.owners and sys.getrefcount(self.owners[key]) <= 2:
                self.changes = {at: own for at, own in self.changes.items() if at[0] != key}
                del self.owners[key]

    def _fault(self, owner: Any, change: _Change, result: Any) -> str | None:
        if isinstance(owner, nn.Module) and (fault := module_fault(owner, change.key)):
            return fault
        if isinstance(owner, nn.Module) and differs(private.extra_state(owner)):
            return module_fault(owner, change.key, persistent=True)
        if change.must_be_cache:
            return outer_fault(change.key)
        if not change.early or (change.key is not WHOLE and differs(change.old)):
            return None
        # A total is no cache, whoever gave it.
        scalar = type(change.old) in _NUMBERS or (_is_tensor(change.old) and not change.old.dim())
        given = [] if scalar and not change.follows_sizes else self.passed
        if not isinstance(owner, nn.Module) and any(x is owner for x in contents([given, result])):
            return None
        return carry_fault(owner, change.key)


def current() -> Journal | None:
    journal: Journal | None = CALL.get().journal
    return None if journal is None or journal.closed else journal


def _title(owner: Any, key: Any) -> str:
    kind = type(owner).__name__
    if isinstance(owner, CellType):
        return "This nonlocal variable"
    if type(owner) is dict and "__builtins__" in owner:
        return f"The global {key}"
    return f"This {kind}" if key is WHOLE else f"{key!r} of this {kind}"


def carry_fault(owner: Any, key: Any) -> str:
    return (
        f"{_title(owner, key)} is read, and then left with a value for each example. In a loop "
        "the next example would see that value, which it cannot in a batch. Return the value, "
        "and pass it in again or add it up with .batch_sum(). Or reset it before it is read, in "
        "the same call of a function that has @matchbox.batch."
    )


def outer_fault(name: str) -> str:
    return (
        f"Only some examples assign to {name}, which belongs to a scope outside the decorated "
        "call. Return the new value instead, or keep it in an attribute."
    )


def module_fault(module: nn.Module, name: Any, persistent: bool | None = None) -> str | None:
    """Why a module cannot keep a value for each example under this name, if it cannot."""
    if name == "training":
        return (
            f"Only some examples leave this {type(module).__name__} in training mode. Call train() "
            "or eval() for all of them before the decorated call ends."
        )
    if hasattr(type(module), "add_state"):
        return (
            f"The metric {type(module).__name__} would keep each example apart, and not pool "
            "them. Give it plain tensors, such as x.values or torch.cat(x.examples())."
        )
    if private.is_saved(module, name) if persistent is None else persistent:
        return (
            f"{_title(module, name)} would put a value for each example into the state_dict. "
            "Keep it in an ordinary attribute, or pool it first, as with .batch_mean()."
        )
    return None


def follows(owner: Any, key: Any, store: Any) -> bool:
    """Whether this is a place that can be read again and put back, with no code being run."""
    if store is None:
        by_key = isinstance(owner, dict) and find(key) is None
        usual = by_key or (type(key) is int and isinstance(owner, (list, deque)))
        return usual and not hasattr(owner, "_held")  # Those that a call has made have it.
    computed = isinstance(getattr(type(owner), key, None), property)
    return not computed and not isinstance(owner, (Tensor, PerExample))


def _place(owner: Any, key: Any) -> Place:
    behind = type(key) is int and key < 0 and isinstance(owner, (list, deque))
    return id(owner), key + len(owner) if behind else key


def read(owner: Any, key: Any = WHOLE) -> None:
    """Note that the running examples look at an attribute, an item, or a whole container."""
    if (journal := CALL.get().journal) is None or journal.closed:
        return
    place = id(owner), key
    if type(key) is int and (place := _place(owner, key))[1] != key:
        grown = journal.changes.get((id(owner), WHOLE))
        if grown is None or place[1] < len(grown.old):  # Not one that they appended themselves.
            read(owner, _END)
    if before := journal.reads.get(place, 0):
        journal.reread.add(place)
    journal.reads[place] = _joined(before)
    journal.recent.add(place)


def split(lanes: Lanes, condition: Any) -> None:
    """Note that a value sends the examples different ways."""
    lanes.cohort.split_by_sizes = is_from_sizes(condition)
    if not lanes.cohort.split_by_sizes and (journal := CALL.get().journal):
        journal.recent.clear()


def have_read(owner: Any, key: Any) -> bool:
    journal = current()
    return journal is not None and _running() & ~journal.reads.get((id(owner), key), 0) == 0


def write(owner: Any, key: Any, value: Any, store: Any = None) -> None:
    """Note an assignment that is about to be made. An attribute has a `store`, like `setattr`."""
    journal = current()
    if journal is None or (change := journal.change(owner, key, store)) is None:
        return
    lanes = ACTIVE.get()
    if (id(owner), change.key) in journal.recent:
        change.guarded = True
        if lanes:  # Their contents brought them here, perhaps, but did not cause the write.
            lanes.cohort.split_by_sizes = True
    if type(change.old) is Tensor and _is_tensor(value) and comes_from(value, change.old):
        # A table may grow from the old one, but not be added to it.
        change.follows_sizes &= value is change.old or not _has_shape(value, change.old.shape)
    change.follows_sizes &= is_from_sizes(value)
    change.uneven |= differs(value)
    change.constant &= (not change.writers or value is change.latest) and not change.uneven
    change.latest, change.writers = value, _joined(change.writers)
    if change.waves and change.follows_sizes:
        change.lines.add(user_line())
    change.waves.add(_running())
    table = type(value) is type(change.old) is Tensor and value is not change.old
    if table and (scope := ownership.current()) and not scope.made(value):
        change.restorers |= _running()
        journal.resets.add(id(owner))


def edit(container: Any, name: str, given: Any) -> None:
    """Note a method that changes a container, such as `append`."""
    journal = current()
    if journal is None or not (name == "clear" or differs(given)):
        return
    if change := journal.change(container, WHOLE, None):
        change.writers |= _EVERYONE if name == "clear" else 0
        change.constant = change.follows_sizes = False


def paused() -> entered:
    """Around a write that has been noted in another way."""
    return entered(journal=CALL.get().journal and _PAUSED)


_PAUSED = Journal([])
_PAUSED.closed = True


def is_paused() -> bool:
    return CALL.get().journal is _PAUSED
