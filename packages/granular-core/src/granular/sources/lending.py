"""Lending datapoints, so that a transform that works in place leaves the user's data alone."""

import contextlib
import copy
import enum
import functools
import io
import operator
import sys
import types
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np

from granular.datasets import Reader
from granular.introspection.reachable import ATOMS, is_own

SMALL_BYTES = 1 << 20  # A larger array is copied only for a function that may write to it.
COPIED_BYTES = 16 << 20  # A larger one, such as a mapped file to take a crop from, never is.
PROBES = 4  # So many calls show whether a function writes to large values.
WATCHED = 1024  # If it does not, about so many values within the user's objects are watched.


class Lender:
    """Calls a function with values that belong to the user, and leaves those as they were.

    The first calls get copies even of large arrays. If none of them writes, later calls get
    read-only views instead, and a call that then fails to write is repeated with a copy.
    """

    def __init__(self, objects: bool) -> None:
        self.objects = objects  # Whether to protect more than containers, arrays and tensors.
        self.probes, self.writes = PROBES, False

    def call(self, fn: Callable[[Any], Any], value: Any, pick: Any = None) -> Any:
        """Return `fn(value)`. With `pick(value, lend)`, only some parts need protection."""
        if pick is None and type(value) is dict and ATOMS.issuperset(map(type, value.values())):
            return fn(value.copy())
        loan = _Loan(self.objects, careful=self.writes or self.probes > 0 or bool(pick))
        given = pick(value, loan.lend) if pick else loan.lend(value)
        if not (loan.checks or loan.locked or loan.unlock):
            return fn(given)
        try:
            out = fn(given)
            if undo := [undo for same, undo in loan.checks if not same()]:
                self.writes = True
                if any(undo):  # The result may hold objects that are about to be put back.
                    out = _Loan(True, True, keeps=False).lend(out)
            self.probes -= 1
        except Exception as error:
            if not loan.locked or "read" not in str(error):
                raise
            self.writes = True
        else:
            return out
        finally:
            for array in sorted(loan.unlock, key=lambda array: array.base is not None):
                array.flags.writeable = True  # A view only after its base.
            for same, restore in loan.checks:
                if restore and not same():
                    restore()
        return self.call(fn, value)


class _Loan:
    """Copies containers, arrays and tensors. The user's objects stay, and are watched."""

    def __init__(self, objects: bool, careful: bool, keeps: bool = True) -> None:
        self.objects, self.careful, self.keeps = objects, careful, keeps
        self.locked = False  # Whether an array that could be copied is read-only instead.
        self.unlock: list[Any] = []  # Arrays of the user's that are read-only for the call.
        # For each value at risk: whether it is as it was, and what puts it back.
        self.checks: list[tuple[Callable[[], Any], Callable[[], Any] | None]] = []

    def lend(self, value: Any) -> Any:
        kind, lend = type(value), self.lend
        if kind in ATOMS:
            return value
        if kind is dict:
            return {k: v if type(v) in ATOMS else lend(v) for k, v in value.items()}
        if kind is list or kind is tuple:
            return kind(value if ATOMS.issuperset(map(type, value)) else map(lend, value))
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            return self._array(value)
        if _is_tensor(value):
            return self._tensor(value)
        if isinstance(value, tuple) and hasattr(kind, "_make"):
            return kind._make(map(lend, value))
        if isinstance(value, dict):
            other = copy.copy(value)
            other.update(lend(dict(value)))
            return other
        if not self.objects or isinstance(value, Reader | enum.Enum | type):
            return value
        if self.keeps and _is_users(kind):
            self._watch(value)
        elif not callable(value) and (not self.keeps or _is_plain_data(kind)):
            # Nothing shows what changes within a library's object, such as an image.
            with contextlib.suppress(TypeError, RuntimeError, ValueError, copy.Error):
                return copy.deepcopy(value)
        return value

    def _array(self, value: Any) -> Any:
        if value.nbytes <= SMALL_BYTES:
            return value.copy("K")
        if self.careful and value.nbytes <= COPIED_BYTES:
            other = value.copy("K")
            self.checks.append((lambda: np.array_equal(other, value), None))
            return other
        self.locked = self.locked or value.nbytes <= COPIED_BYTES
        locked = value.view()
        locked.flags.writeable = False
        return locked

    def _tensor(self, value: Any) -> Any:
        if value.numel() * value.element_size() <= COPIED_BYTES or value.is_inference():
            return value.clone()
        if self.careful:
            other = value.clone()
            self.checks.append((lambda: other.equal(value), None))
            return other
        version = value._version
        self.checks.append((lambda: value._version == version, _refuse))
        return value

    def _watch(self, root: Any) -> None:
        todo, seen, room = deque([root]), set(), sys.maxsize if self.careful else WATCHED
        while todo:
            if id(value := todo.popleft()) in seen:
                continue
            seen.add(id(value))
            if isinstance(value, np.ndarray) or _is_tensor(value):
                self._watch_numbers(value)
            elif isinstance(value, dict | list | set | deque | tuple) and len(value) > room:
                size = len(value)
                self.checks.append((lambda x=value, n=size: len(x) == n, _refuse))  # type: ignore[misc]
            elif room > 0 and (before := _contents(value)) is not None:
                same = functools.partial(_holds, value, before)
                self.checks.append((same, functools.partial(_put_back, value, before)))
                todo.extend(item for item in before if type(item) not in ATOMS)
                room -= len(before) + 1

    def _watch_numbers(self, value: Any) -> None:
        with contextlib.suppress(TypeError, RuntimeError):
            array = value.detach().numpy() if _is_tensor(value) else value
            if not array.flags.writeable:
                return
            if array.nbytes > (COPIED_BYTES if self.careful else SMALL_BYTES):
                self.locked = self.locked or array.nbytes <= COPIED_BYTES
                array.flags.writeable = False
                self.unlock.append(array)
            else:
                before = array.copy()
                restore = functools.partial(np.copyto, array, before)
                self.checks.append((lambda: array.tobytes() == before.tobytes(), restore))


def _is_tensor(value: Any) -> bool:
    return getattr(sys.modules.get("torch"), "Tensor", None) in type(value).__mro__


def _is_plain_data(kind: type) -> bool:
    return kind is io.BytesIO or any("__eq__" in vars(base) for base in kind.__mro__[:-1])


def _is_users(kind: type) -> bool:
    space = getattr(sys.modules.get(kind.__module__), "__dict__", {})
    return kind is types.SimpleNamespace or is_own(space)


def _slots(value: Any) -> list[Any]:
    found = (x for kind in type(value).__mro__ if _is_users(kind) for x in vars(kind).values())
    return [x for x in found if type(x) is types.MemberDescriptorType and x.__name__ != "__dict__"]


def _contents(value: Any) -> list[Any] | None:
    """Return what a container or an object of the user's holds, as one list."""
    if isinstance(value, dict):
        return [*value, *value.values()]
    if isinstance(value, list | set | deque | tuple):
        return list(value)
    if not _is_users(type(value)) or isinstance(value, Reader | enum.Enum | type):
        return None
    slots = [getattr(value, slot.__name__, None) for slot in _slots(value)]
    return [*slots, getattr(value, "__dict__", None)]


def _holds(value: Any, before: list[Any]) -> bool:
    now = _contents(value) or []
    return len(now) == len(before) and all(map(operator.is_, now, before))


def _put_back(value: Any, before: list[Any]) -> None:
    if isinstance(value, dict):
        value.clear()
        for key, item in zip(before, before[len(before) // 2 :], strict=False):
            value[key] = item
    elif isinstance(value, list | set | deque):
        value.clear()
        (value.update if isinstance(value, set) else value.extend)(before)
    else:
        for slot, item in zip(_slots(value), before, strict=False):
            slot.__set__(value, item)


def _refuse() -> None:
    raise ValueError(
        "The transform has changed a large tensor or container of your data in place. Copy the "
        "part that you change."
    )


def copy_new_arrays(out: Any, given: Any) -> Any:
    """Copy the arrays that a batch transform made, since its next call may write to them again."""
    if out is given:
        return out
    if type(out) is dict and type(given) is dict:
        return {key: copy_new_arrays(value, given.get(key)) for key, value in out.items()}
    return out.copy("K") if isinstance(out, np.ndarray) else _Loan(False, True).lend(out)
