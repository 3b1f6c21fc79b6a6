"""Keep for the running examples what a constructor, a manager or ordinary Python has changed.

Such code changes things that all examples share, and often changes them back. So it has its way
until it is done, and then what is left is settled. A *slot*, such as an attribute, a variable or
an item, gets a value for each example. A container whose length or keys changed is *marked*, and
the other examples may not read it. When the call ends, a slot from outside gets back one value,
the latest, so that a cache serves later batches too.
"""

import array
import contextlib
import itertools
import operator
import sys
from collections import UserDict, UserList, deque
from collections.abc import Iterable
from types import CellType, CodeType, MemberDescriptorType
from typing import Any

import numpy as np
from torch import nn

from matchbox.errors import BatchError, is_library, refusal
from matchbox.masked import MaskedBatch
from matchbox.merge import UNSET, merge
from matchbox.state.lanes import ACTIVE, Lanes
from matchbox.tracking import ownership
from matchbox.values.base import PerExample, differs, fields_of, unpack
from matchbox.values.grouped import Grouped
from matchbox.values.lists import UnevenList
from matchbox.values.number import DTYPES, Number

_KEYED = (dict, set)
_BUFFERS = (np.ndarray, bytearray, array.array)
_CONTAINERS = (list, deque, *_KEYED, *_BUFFERS)
WHOLE = object()  # In place of a key.
Author = tuple[str, str]


def container_of(value: Any) -> Any:
    """The container that `value` is or wraps, unless it follows each example by itself."""
    kind = type(value)
    if issubclass(kind, _CONTAINERS):
        return None if hasattr(kind, "_kind") else value
    return vars(value).get("data") if UserDict in kind.__mro__ or UserList in kind.__mro__ else None


def tables(holder: Any) -> list[Any]:
    """The dicts in which an object keeps its attributes."""
    own = getattr(holder, "__dict__", None) if type(holder).__dictoffset__ else None
    if own is None or not isinstance(holder, nn.Module):
        return [] if own is None else [own]
    inner = (own.get(name, {}) for name in ("_buffers", "_parameters", "_modules"))
    return [own, *(x if isinstance(x, dict) else {} for x in inner)]  # TorchScript has its own.


def get(holder: Any, key: Any) -> Any:
    """What a slot holds. `key` is the name of the object's own attribute, or `(index,)`."""
    if type(key) is tuple:
        if isinstance(holder, _KEYED):
            return (
                dict.get(holder, key[0], UNSET)
                if isinstance(holder, dict)
                else key[0] in holder or UNSET
            )
        if isinstance(holder, _BUFFERS):
            return _contents(holder)[0]
        return holder[key[0]] if key[0] < len(holder) else UNSET
    for table in tables(holder):
        if key in table:
            return table[key]
    if type(holder) is CellType:
        with contextlib.suppress(ValueError):
            return holder.cell_contents
    elif not isinstance(holder, type) and type(inherited(holder, key)) is MemberDescriptorType:
        with contextlib.suppress(AttributeError):
            return object.__getattribute__(holder, key)
    return UNSET


def inherited(holder: Any, name: str) -> Any:
    for base in (holder if isinstance(holder, type) else type(holder)).__mro__:
        if name in vars(base):
            return vars(base)[name]
    return UNSET


def put(holder: Any, key: Any, value: Any) -> None:
    found = tables(holder)
    if type(key) is tuple:
        kind: Any = next(base for base in _CONTAINERS if isinstance(holder, base))
        if value is UNSET:
            holder.pop(*key, None)
        else:
            kind.__setitem__(holder, *key, value)
    elif isinstance(holder, type) or not found:
        kind = type if isinstance(holder, type) else object
        if value is not UNSET or (type(holder) is CellType and not _is_ordinary(holder)):
            kind.__setattr__(holder, key, value)
        elif get(holder, key) is not UNSET:
            kind.__delattr__(holder, key)
    elif value is not UNSET:
        next((table for table in found[1:] if key in table), found[0])[key] = value
    else:
        for table in found:
            table.pop(key, None)


def _is_ordinary(cell: CellType) -> bool:
    scope = ownership.current()
    return scope is None or id(cell) not in scope.cells


def makers(holder: Any) -> Lanes | None:
    """`births.makers`, for variables too."""
    if type(holder) is CellType and not _is_ordinary(holder):
        return ownership.current().cells[id(holder)][1]  # type: ignore[union-attr]
    return ownership.makers(holder)


def _contents(container: Any) -> Any:
    if isinstance(container, _BUFFERS):
        small = not isinstance(container, np.ndarray) or container.nbytes <= 2**20
        return {0: getattr(container, "tobytes", lambda: bytes(container))() if small else b""}
    if isinstance(container, set):
        return dict.fromkeys(container, True)
    return dict(dict.items(container)) if isinstance(container, dict) else list(container)


def _same(a: Any, b: Any) -> bool:
    return a is b or (type(a) is type(b) is bytes and a == b)


def is_current(value: Any, lanes: Lanes) -> bool:
    """Whether a value differs between the examples at hand, and not those of an earlier batch."""
    return type(value) in (MaskedBatch, Number, Grouped) and value._lanes.cohort is lanes.cohort


def _blend(lanes: Lanes, new: Any, others: Lanes, old: Any) -> Any:
    if type(old) in (MaskedBatch, Number, Grouped) and not is_current(old, lanes):
        old = UNSET
    if type(new) in (MaskedBatch, Number, *DTYPES):
        return merge([(lanes, new), (others, old)])
    groups: list[
        tuple[Lanes, Any]
    ] = []  # Not merged, since a table or a weight would be copied for each example.
    for part, value in ((lanes, new), (others, old)):
        part = part & value._lanes if is_current(value, lanes) else part
        if part and value is not UNSET:
            groups += value._within(part) if type(value) is Grouped else [(part, value)]
    if sum(part.count for part, _ in groups) == lanes.count + others.count:
        return Grouped.of(groups)
    return Grouped(groups) if groups else UNSET


class Ledger:
    """What has been settled in one decorated call."""

    def __init__(self) -> None:
        # By holder and key: the holder, what the slot was given, and the latest plain value.
        self.slots: dict[tuple[int, Any], tuple[Any, Any, Any]] = {}
        # By container: itself, who changes it, and for each key the old and new item and the bits
        # of the examples that may see the new one.
        self.marks: dict[int, tuple[Any, set[Author], dict[Any, tuple[Any, Any, int]]]] = {}
        self.loose: dict[int, Books] = {}  # For changes in a branch within a constructor.
        self.error: BatchError | None = None  # From a finaliser, which cannot raise.


def ledger(make: bool = False) -> Any:
    scope = ownership.current()
    if make and scope is not None and scope.ledger is None:
        scope.ledger = Ledger()
    return None if scope is None else scope.ledger


def settle(holder: Any, key: Any, old: Any, lanes: Lanes) -> None:
    """`lanes` have changed a slot. The others get back what it held."""
    new, made, known = get(holder, key), makers(holder), ledger()
    if new is old:
        return
    value, slot = new, (id(holder), key)
    if others := (made or lanes.everyone()) - lanes:
        if old is UNSET and type(key) is str and tables(holder):
            put(holder, key, UNSET)
            old = inherited(holder, key)
            old = UNSET if hasattr(type(old), "__get__") else old
        put(holder, key, value := _blend(lanes, new, others, old))
    earlier = known and known.slots.pop(slot, None)
    if made is None and isinstance(value, PerExample):
        if earlier and type(new) is Number:  # A counter.
            new = unpack(new, lanes)[-1]
        if not differs(new):
            ledger(True).slots[slot] = holder, value, new


class Books:
    """The changes that `lanes` have made and may yet undo, as in a `with` block."""

    def __init__(self, lanes: Lanes) -> None:
        self.lanes = lanes
        self.slots: dict[tuple[int, Any], tuple[Any, Any]] = {}
        self.containers: dict[int, tuple[Any, Any, set[Author]]] = {}

    def remember(self, holder: Any, key: Any, old: Any) -> None:
        self.slots.setdefault((id(holder), key), (holder, old))

    def note(self, container: Any, authors: Iterable[Author], for_all: bool = False) -> None:
        """The running examples may be about to change a container, perhaps for all of ours."""
        _flush(container, lanes := ACTIVE.get() or self.lanes)
        books = self
        if lanes != self.lanes and not for_all:
            books = ledger(True).loose.setdefault(id(container), Books(lanes))
        if id(container) not in books.containers:
            books.containers[id(container)] = container, _contents(container), set()
        books.containers[id(container)][2].update(authors)

    def has_changes(self) -> bool:
        slots = (get(holder, key) is not old for (_, key), (holder, old) in self.slots.items())
        return any(slots)

    def close(self) -> None:
        slots, containers, self.slots, self.containers = self.slots, self.containers, {}, {}
        known = ledger()
        while known and known.loose:
            known.loose.popitem()[1].close()
        for (_, key), (holder, old) in slots.items():
            settle(holder, key, old, self.lanes)
        for container, before, authors in containers.values():
            _settle_items(container, before, self.lanes, authors)


def _flush(container: Any, lanes: Lanes) -> None:
    known = ledger()
    if known and id(container) in known.loose and known.loose[id(container)].lanes != lanes:
        known.loose.pop(id(container)).close()


def _settle_items(container: Any, before: Any, lanes: Lanes, who: set[Author]) -> None:
    after, keyed = _contents(container), isinstance(container, _KEYED)
    in_place = keyed or (len(before) == len(after) and not isinstance(container, _BUFFERS))
    if type(before) is list:  # A log is long, and only grows.
        start = min(len(before), len(after)) if all(map(operator.is_, before, after)) else 0
        before, after = (dict(enumerate(own[start:], start)) for own in (before, after))
    pairs = itertools.chain(before, before.values()), itertools.chain(after, after.values())
    if len(before) == len(after) and all(map(operator.is_, *pairs)):
        return
    shared, known = lanes != (makers(container) or lanes.everyone()), ledger()
    marks = known.marks[id(container)][2] if known and id(container) in known.marks else {}
    for key in before | after:
        old, new = before.get(key, UNSET), after.get(key, UNSET)
        if _same(old, new):
            continue
        first, _, bits = marks.get(key, (old, old, -1))
        if in_place and old is not UNSET and new is not UNSET:
            settle(container, (key,), old, lanes)
            if key in marks:
                marks[key] = first, get(container, (key,)), bits | lanes.bits if keyed else bits
        elif _same(first, new):
            del marks[key]
        elif shared or key in marks:
            marks[key] = first, new, bits & lanes.bits
    if marks:
        ledger(True).marks.setdefault(id(container), (container, set(), marks))[1].update(who)


def author(code: CodeType) -> Author:
    """Names a function, in any of its forms and with the lambdas that those add."""
    name = code.co_qualname
    while name.endswith(">") and "." in name:
        name = name.rpartition(".")[0]
    return code.co_filename, name


def running_author() -> Author:
    frame: Any = sys._getframe(1)
    while frame.f_back and is_library(frame.f_code.co_filename):
        frame = frame.f_back
    return author(frame.f_code)


def read(value: Any, key: Any = WHOLE, readers: set[Author] | None = None) -> Any:
    """Check that the running examples may look at a container, or at one key of it."""
    scope = ownership.current()
    known = scope and scope.ledger
    if not known or (container := container_of(value)) is None or not (lanes := ACTIVE.get()):
        return value
    _flush(container, lanes)
    if id(container) not in known.marks:
        return value
    (_, authors, marks), keyed = known.marks[id(container)], isinstance(container, _KEYED)
    asked = list(marks)
    if keyed and key is not WHOLE and not differs(key):
        asked = [key] if key in marks else []
    for at in asked:
        old, new, bits = marks[at]
        now = get(container, (at,))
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


def check() -> None:
    known = ledger()
    if known is not None and (error := known.error) is not None:
        known.error = None
        raise error


def keep(result: Any) -> None:
    """The objects in the result of a call go on holding each example's own values."""
    check()
    known, seen, waiting = ledger(), set(), [result]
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


def finish() -> None:
    """The call ends."""
    for (_, key), (holder, value, latest) in known.slots.items() if (known := ledger()) else ():
        if get(holder, key) is value:
            put(holder, key, latest)
