"""What a call reads and changes of the objects that outlive it.

In a loop, an example sees what the one before it left behind. In a batch it cannot. So a call may
leave a value for each example only in a place that no example read before writing to it. A table
that follows from sizes is a cache, and is made plain again. Anything else is refused.
"""

import copy
import sys
from collections import defaultdict, deque
from collections.abc import Callable
from types import CellType
from typing import Any

from torch import Tensor, nn

from matchbox import private
from matchbox.errors import BatchError, user_line
from matchbox.merge import UNSET
from matchbox.outside import caches
from matchbox.outside.caches import is_tensor
from matchbox.outside.places import EVERYONE, NUMBERS, WHOLE, Change, Place, follows, held, place_of
from matchbox.state.call import CALL, entered
from matchbox.state.lanes import ACTIVE, Lanes
from matchbox.state.speculation import require_own
from matchbox.tracking import ownership
from matchbox.tracking.provenance import comes_from, is_from_sizes
from matchbox.values.base import PerExample, contents, differs, own_fields

_END = object()  # The key for the items that are counted from the end.
CONTAINERS = (list, dict, deque)


def _has_shape(x: Tensor, shape: tuple[int, ...]) -> bool:
    return not differs(x.shape) and x.shape == shape


def _examples() -> Lanes | None:
    lanes = ACTIVE.get()
    return lanes if lanes is None or lanes.cohort.fork is None else lanes.owning()


def _running() -> int:
    lanes = _examples()
    return EVERYONE if lanes is None or lanes.count == lanes.total else lanes.bits


def _joined(bits: int) -> int:
    """`bits` with the running examples."""
    lanes = _examples()
    if lanes is None or lanes.count == lanes.total:
        return EVERYONE
    bits |= lanes.bits
    return EVERYONE if bits == (1 << lanes.total) - 1 else bits


class Journal:
    """The record of an outermost call."""

    def __init__(self, passed: list[Any], cohort: Any = None) -> None:
        self.passed = passed  # The caller gave these, and takes care of whose they are.
        self.reads: dict[Place, int] = {}  # Who has read a place since the latest write to it.
        self.columns: list[tuple[list[Any], list[Any], Lanes]] = []  # Reads not yet entered there.
        self.unseen: dict[Any, tuple[Callable[[Any, Any], bool], int]] = {}  # See `read_unseen`.
        self.reread: set[Place] = set()
        self.recent: set[Place] = set()  # Those read since the examples' contents last split them.
        # Ordinary attributes whose reading would add nothing to those three, with the owner's type.
        self.known: dict[Place, type] = {}
        self.stored: set[tuple[type, str]] = set()  # The attributes that are no properties.
        self.changes: dict[Place, Change] = {}
        self.owners: dict[int, Any] = {}
        self.undo: list[Callable[[], None]] = []  # For tables that were filled in place.
        self.cohort = cohort  # The batch that the tables are for.
        self.resets: set[int] = set()  # The owners of the places that have restorers.
        self.closed = False

    def change(self, owner: Any, key: Any, store: Any) -> Change | None:
        require_own(ownership.makers(owner), owner)
        if ownership.makers(owner) is not None or not (key is WHOLE or follows(owner, key, store)):
            return None
        _, key = place = place_of(owner, key)
        if place not in self.changes:
            old = copy.copy(owner) if key is WHOLE else held(owner, key, store)
            self.changes[place], self.owners[id(owner)] = Change(key, old, store), owner
        return self._updated(place)

    def _updated(self, place: Place) -> Change:
        self.enter_columns()
        self.known.pop(place, None)
        change, reads = self.changes[place], self.reads
        readers = reads.get((place[0], _END), 0) if place[1] is WHOLE else reads.pop(place, 0)
        for has_read, bits in self.unseen.values():
            if bits & ~change.writers and has_read(self.owners[place[0]], place[1]):
                readers |= bits
        change.early |= (readers | reads.get((place[0], WHOLE), 0)) & ~change.writers
        return change

    def enter_columns(self) -> None:
        """Most calls change nothing outside, and so never need this."""
        columns, self.columns = self.columns, []
        for owners, keys, lanes in columns:
            examples = lanes.owning()
            for owner, key, lane in zip(owners, keys, lanes.owners(examples).tolist(), strict=True):
                whole = type(key) is slice or (type(key) is int and key < 0)
                place = id(owner), WHOLE if whole and not isinstance(owner, dict) else key
                bits = self.reads.get(place, 0) | 1 << lane
                self.reads[place] = EVERYONE if bits == (1 << examples.total) - 1 else bits
                self.recent.add(place)

    def bookmark(self) -> Callable[[], None]:
        """A function that takes the record back to what it is now."""
        changes = {place: copy.copy(change) for place, change in self.changes.items()}
        reads, reread, lent = dict(self.reads), set(self.reread), len(self.undo)

        def go_back() -> None:
            self.changes = {place: copy.copy(change) for place, change in changes.items()}
            self.reads, self.reread, self.known = dict(reads), set(reread), {}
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
        cache = caches.among(owner, changes)
        alone = all(change in cache or change.is_undone(owner) for change in changes)
        return bool(alone and caches.resetters_of(owner, cache) and self._forget(owner, changes))

    def _forget(self, owner: Any, changes: list[Change]) -> BatchError | None:
        """Put a cache back, or else leave it as one example would. Gives a reset's refusal."""
        cache = caches.among(owner, changes)
        fillers = caches.fillers_of(cache)
        kept = resetters = caches.resetters_of(owner, cache)
        if not kept and fillers == EVERYONE and any(caches.may_describe(owner, x) for x in changes):
            kept = EVERYONE
        lane = caches.shortest([x.get(owner) for x in cache], kept) if kept else None
        for change in cache:
            mine = lane and lane.bits & change.writers
            change.put(owner, own_fields(change.get(owner), lane) if lane and mine else change.old)
            del self.changes[id(owner), change.key]
        if not resetters or fillers == EVERYONE:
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
            self.passed, self.columns, self.unseen = [], [], {}
            return None
        self.enter_columns()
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
        self.changes, self.owners, self.passed, self.unseen = {}, {}, [], {}
        return errors[0] if errors else None

    def _drop_the_dead(self) -> None:
        """The call may have made an object in a way that nothing saw, as by `copy.copy`."""
        for key in [*self.owners, *reversed(self.owners)]:
            if key in self.owners and sys.getrefcount(self.owners[key]) <= 2:
                self.changes = {at: own for at, own in self.changes.items() if at[0] != key}
                del self.owners[key]

    def _fault(self, owner: Any, change: Change, result: Any) -> str | None:
        if isinstance(owner, nn.Module) and (fault := module_fault(owner, change.key)):
            return fault
        if isinstance(owner, nn.Module) and differs(private.extra_state(owner)):
            return module_fault(owner, change.key, persistent=True)
        if change.must_be_cache:
            return outer_fault(change.key)
        if not change.early or (change.key is not WHOLE and differs(change.old)):
            return None
        # A total is no cache, whoever gave it.
        scalar = type(change.old) in NUMBERS or (is_tensor(change.old) and not change.old.dim())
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
            "them. Update it outside the function that has @matchbox.batch."
        )
    if private.is_saved(module, name) if persistent is None else persistent:
        return (
            f"{_title(module, name)} would put a value for each example into the state_dict. "
            "Keep it in an ordinary attribute, or pool it first, as with .batch_mean()."
        )
    return None


def read(owner: Any, key: Any = WHOLE) -> bool:
    """Note that the running examples look at an attribute, an item, or a whole container.

    True if all have done so before, so that one more look adds nothing to the record.
    """
    if (journal := CALL.get().journal) is None or journal.closed:
        return False
    place = id(owner), key
    if type(key) is int and (place := place_of(owner, key))[1] != key:
        grown = journal.changes.get((id(owner), WHOLE))
        if grown is None or place[1] < len(grown.old):  # Not one that they appended themselves.
            read(owner, _END)
    if before := journal.reads.get(place, 0):
        journal.reread.add(place)
    if before != EVERYONE:
        lanes = ACTIVE.get()
        is_all = lanes is None or (lanes.count == lanes.total and lanes.cohort.fork is None)
        journal.reads[place] = EVERYONE if is_all else _joined(before)
    journal.recent.add(place)
    return bool(before == EVERYONE)


def forget_known() -> None:
    if (journal := current()) is not None:
        journal.known.clear()
        journal.stored.clear()


def read_columns(owners: list[Any], keys: list[Any], lanes: Lanes) -> None:
    """`read`, where each lane has an owner and a key of its own."""
    if owners and (journal := current()) is not None:
        journal.columns.append((owners, keys, lanes))


def read_unseen(name: Any, has_read: Callable[[Any, Any], bool]) -> None:
    """`read`, for compiled code. `has_read(owner, key)` is asked only of places that change."""
    if (journal := current()) is not None:
        journal.unseen[name] = has_read, _joined(journal.unseen.get(name, (None, 0))[1])


def split(lanes: Lanes, condition: Any) -> None:
    """Note that a value sends the examples different ways."""
    lanes.cohort.split_by_sizes = is_from_sizes(condition)
    if not lanes.cohort.split_by_sizes and (journal := CALL.get().journal):
        journal.recent.clear()
        journal.known.clear()


def have_read(owner: Any, key: Any) -> bool:
    if (journal := current()) is not None:
        journal.enter_columns()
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
    if type(change.old) is Tensor and is_tensor(value) and comes_from(value, change.old):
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
        change.writers |= EVERYONE if name == "clear" else 0
        change.constant = change.follows_sizes = False


def paused() -> entered:
    """Around a write that has been noted in another way."""
    return entered(journal=CALL.get().journal and _PAUSED)


_PAUSED = Journal([])
_PAUSED.closed = True


def is_paused() -> bool:
    return CALL.get().journal is _PAUSED
