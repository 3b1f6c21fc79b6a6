"""Give the changes that a constructor, property, manager or hook has made to the running examples.

Such code changes objects that all examples share, and often changes them back, as `__exit__` undoes
`__enter__`. So its changes are applied as they come, and noted in a `PendingChanges`. Those that
are left when it is done are *settled*:

- A slot (see `slots`) gets the new value for the examples that ran, and the old one for the rest.
- A container whose length or keys changed is *marked*. The other examples may not read it.

When the decorated call ends, a slot from outside it gets one plain value again, the latest, so
that a cache serves later batches too.
"""

import itertools
import operator
import sys
from collections.abc import Iterable
from types import CodeType
from typing import Any

from matchbox import upcalls
from matchbox.errors import BatchError, is_library, refusal
from matchbox.flow.effects import slots
from matchbox.masked import MaskedBatch
from matchbox.merge import UNSET, merge
from matchbox.state.call import CALL, entered
from matchbox.state.lanes import ACTIVE, Lanes
from matchbox.values.base import PerExample, differs, fields_of, unpack
from matchbox.values.grouped import Grouped
from matchbox.values.lists import Entries, UnevenList
from matchbox.values.number import DTYPES, Number

_WHOLE = object()  # In place of a key.
Author = tuple[str, str]  # A function that changes a container. See `author`.


def _same(a: Any, b: Any) -> bool:
    return a is b or (type(a) is type(b) is bytes and a == b)


def is_of_batch(value: Any, lanes: Lanes) -> bool:
    """Whether a value is per-example for the batch of `lanes`, and not left from an earlier one."""
    return type(value) in (MaskedBatch, Number, Grouped) and value._lanes.cohort is lanes.cohort


def _old_and_new(lanes: Lanes, new: Any, others: Lanes, old: Any) -> Any:
    """One value that is `new` for `lanes` and `old` for `others`."""
    if type(old) in (MaskedBatch, Number, Grouped) and not is_of_batch(old, lanes):
        old = UNSET
    if type(new) in (MaskedBatch, Number, *DTYPES):
        return merge([(lanes, new), (others, old)])
    groups = Entries()  # Not merged, since a table or a weight would be copied for each example.
    for part, value in ((lanes, new), (others, old)):
        part = part & value._lanes if is_of_batch(value, lanes) else part
        if part and value is not UNSET:
            groups += value._within(part) if type(value) is Grouped else [(part, value)]
    if sum(part.count for part, _ in groups) == lanes.count + others.count:
        return Grouped.of(groups)
    return Grouped(groups) if groups else UNSET


class SettledChanges:
    """The changes that have been settled in one decorated call."""

    def __init__(self) -> None:
        # By holder and key: the holder, what the slot was given, and the latest plain value.
        self.slots: dict[tuple[int, Any], tuple[Any, Any, Any]] = {}
        # By container: itself, who changes it, and for each key the old and new item and the bits
        # of the examples that may see the new one.
        self.marks: dict[int, tuple[Any, set[Author], dict[Any, tuple[Any, Any, int]]]] = {}
        self.nested: dict[int, PendingChanges] = {}  # By container: those of a branch within one.
        self.error: BatchError | None = None  # From a finaliser, which cannot raise.


def settled(make: bool = False) -> Any:
    """The running call's settled changes. None until there is one, unless `make` is set."""
    scope = CALL.get().scope
    if make and scope is not None and scope.settled is None:
        scope.settled = SettledChanges()
    return None if scope is None else scope.settled


def settle(holder: Any, key: Any, old: Any, lanes: Lanes) -> None:
    """Make the change that `lanes` have made to a slot theirs alone. The others keep `old`."""
    new, made, known = slots.get(holder, key), slots.makers(holder), settled()
    if new is old:
        return
    value, slot = new, (id(holder), key)
    if others := (made or lanes.everyone()) - lanes:
        if old is UNSET and type(key) is str and slots.attribute_dicts(holder):
            slots.put(holder, key, UNSET)
            old = slots.inherited(holder, key)
            old = UNSET if hasattr(type(old), "__get__") else old
        slots.put(holder, key, value := _old_and_new(lanes, new, others, old))
    earlier = known and known.slots.pop(slot, None)
    if made is None and isinstance(value, PerExample):
        if earlier and type(new) is Number:  # A counter.
            new = unpack(new, lanes)[-1]
        if not differs(new):
            settled(True).slots[slot] = holder, value, new


class PendingChanges:
    """The changes that `lanes` have made and may yet undo, as in a `with` block."""

    def __init__(self, lanes: Lanes) -> None:
        self.lanes = lanes
        # By the holder's id and the key: the holder, and the slot's old value.
        self.slots: dict[tuple[int, Any], tuple[Any, Any]] = {}
        # By id: the container, its old contents, and the functions that may change it.
        self.containers: dict[int, tuple[Any, Any, set[Author]]] = {}

    def __enter__(self) -> "PendingChanges":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def call(self, func: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Call `func` as rewritten code does, and note here what it changes outside the call."""
        with entered(pending=self):
            return upcalls.call(func, *args, **kwargs)

    def remember(self, holder: Any, key: Any, old: Any) -> None:
        """Note what a slot held before its first change."""
        self.slots.setdefault((id(holder), key), (holder, old))

    def note(self, container: Any, authors: Iterable[Author], for_all: bool = False) -> None:
        """Copy a container that the running examples may be about to change.

        The change counts as theirs or, with `for_all`, as that of all of `self.lanes`.
        """
        _settle_nested(container, lanes := ACTIVE.get() or self.lanes)
        pending = self
        if lanes != self.lanes and not for_all:
            pending = settled(True).nested.setdefault(id(container), PendingChanges(lanes))
        if id(container) not in pending.containers:
            pending.containers[id(container)] = container, slots.snapshot(container), set()
        pending.containers[id(container)][2].update(authors)

    def has_changes(self) -> bool:
        return any(slots.get(x, key) is not old for (_, key), (x, old) in self.slots.items())

    def close(self) -> None:
        """Settle whatever has not been undone."""
        assigned, containers, self.slots, self.containers = self.slots, self.containers, {}, {}
        known = settled()
        while known and known.nested:
            known.nested.popitem()[1].close()
        for (_, key), (holder, old) in assigned.items():
            settle(holder, key, old, self.lanes)
        for container, before, authors in containers.values():
            _settle_items(container, before, self.lanes, authors)


def _settle_nested(container: Any, lanes: Lanes) -> None:
    """Settle what other examples have changed in a container, before `lanes` use it."""
    known = settled()
    if known and id(container) in known.nested and known.nested[id(container)].lanes != lanes:
        known.nested.pop(id(container)).close()


def _settle_items(container: Any, before: Any, lanes: Lanes, who: set[Author]) -> None:
    """Settle the items that `lanes` have replaced, and mark those they have added or removed."""
    after, keyed = slots.snapshot(container), isinstance(container, slots.KEYED)
    in_place = keyed or (len(before) == len(after) and not isinstance(container, slots.BUFFERS))
    if type(before) is list:  # A log is long, and only grows.
        start = min(len(before), len(after)) if all(map(operator.is_, before, after)) else 0
        before, after = (dict(enumerate(own[start:], start)) for own in (before, after))
    pairs = itertools.chain(before, before.values()), itertools.chain(after, after.values())
    if len(before) == len(after) and all(map(operator.is_, *pairs)):
        return
    shared, known = lanes != (slots.makers(container) or lanes.everyone()), settled()
    marks = known.marks[id(container)][2] if known and id(container) in known.marks else {}
    for key in before | after:
        old, new = before.get(key, UNSET), after.get(key, UNSET)
        if _same(old, new):
            continue
        first, _, bits = marks.get(key, (old, old, -1))
        if in_place and old is not UNSET and new is not UNSET:
            settle(container, (key,), old, lanes)
            if key in marks:
                marks[key] = (
                    first,
                    slots.get(container, (key,)),
                    bits | lanes.bits if keyed else bits,
                )
        elif _same(first, new):
            del marks[key]
        elif shared or key in marks:
            marks[key] = first, new, bits & lanes.bits
    if marks:
        settled(True).marks.setdefault(id(container), (container, set(), marks))[1].update(who)


def author(code: CodeType) -> Author:
    """The file and name of a function. Its rewritten code and its lambdas have the same."""
    name = code.co_qualname
    while name.endswith(">") and "." in name:
        name = name.rpartition(".")[0]
    return code.co_filename, name


def running_author() -> Author:
    """The innermost function of the user's on the stack."""
    frame: Any = sys._getframe(1)
    while frame.f_back and is_library(frame.f_code.co_filename):
        frame = frame.f_back
    return author(frame.f_code)


def check_read(value: Any, key: Any = _WHOLE, readers: set[Author] | None = None) -> Any:
    """Return `value`, if the running examples may read that container, or one key of it.

    A marked container may still be read by the functions that changed it, as a cache is. `readers`
    are the functions that read, by default the running one.
    """
    scope = CALL.get().scope
    known = scope and scope.settled
    if not known or (container := slots.container_of(value)) is None or not (lanes := ACTIVE.get()):
        return value
    _settle_nested(container, lanes)
    if id(container) not in known.marks:
        return value
    (_, authors, marks), keyed = known.marks[id(container)], isinstance(container, slots.KEYED)
    asked = list(marks)
    if keyed and key is not _WHOLE and not differs(key):
        asked = [key] if key in marks else []
    for at in asked:
        old, new, bits = marks[at]
        now = slots.get(container, (at,))
        if _same(now, old) or (keyed and now is not new):  # Undone, or assigned again since.
            del marks[at]
        elif lanes.bits & ~bits and authors.isdisjoint(readers or [running_author()]):
            raise refusal(
                f"Only some examples changed this {type(container).__name__}, in a constructor, a "
                "property, a context manager or ordinary Python, but all of them share it. Make "
                "it, or a copy such as list(items) or dict(items), under @matchbox.batch."
            )
        elif keyed:  # The code that fills a cache finds the item, and would otherwise add it.
            marks[at] = old, new, bits | lanes.bits
    return value


def raise_deferred() -> None:
    """Raise the refusal that a generator's finaliser could not."""
    known = settled()
    if known is not None and (error := known.error) is not None:
        known.error = None
        raise error


def keep_in_result(result: Any) -> None:
    """Let the objects in a call's result keep each example's own values after `end_call`."""
    raise_deferred()
    known, seen, waiting = settled(), set(), [result]
    while known and known.slots and waiting:
        if id(value := waiting.pop()) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, (Grouped, UnevenList)):
            waiting += [x for _, x in (value._groups if type(value) is Grouped else value._entries)]
        elif isinstance(value, (tuple, list, dict)) and not isinstance(value, PerExample):
            waiting += value.values() if isinstance(value, dict) else value
        else:
            waiting += (fields_of(value) or {}).values()
    for slot in [slot for slot in known.slots if slot[0] in seen] if known else ():
        del known.slots[slot]


def end_call() -> None:
    """Give each settled slot from outside the call its latest plain value."""
    for (_, key), (holder, value, latest) in known.slots.items() if (known := settled()) else ():
        if slots.get(holder, key) is value:
            slots.put(holder, key, latest)
