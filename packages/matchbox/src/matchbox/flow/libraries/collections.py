"""The constructors and methods of Python's containers, and `heapq` and `bisect`.

Containers that were made under `@batch` keep the examples apart by themselves. Most of this file is
for those from outside the call, which all examples share.
"""

import array
import bisect
import contextlib
import heapq
import inspect
import queue
from collections import OrderedDict, deque
from collections.abc import MutableMapping, MutableSequence
from types import FunctionType, MethodDescriptorType, MethodType, SimpleNamespace
from typing import Any

import numpy as np
from torch import nn

from matchbox import upcalls
from matchbox.flow.bytecode import MUTATORS
from matchbox.flow.calls.native import (
    KEY_METHODS,
    call_on_contents,
    call_unknown,
    check_unshared,
    only_stores,
)
from matchbox.flow.calls.tables import FIRST, IN_C, IN_PYTHON
from matchbox.flow.containers import list_methods
from matchbox.flow.containers.iterators import Mapped, as_tuple, needs_stream, stream, to_list
from matchbox.flow.containers.local import (
    LOCAL,
    TRACKED,
    VIEWS,
    LocalContainer,
    UnevenContainer,
    localize,
    make_container,
)
from matchbox.flow.containers.tensor_keys import HASHED, as_key
from matchbox.flow.effects.sharing import bystanders, shared_change
from matchbox.flow.expressions.comparisons import contains
from matchbox.flow.expressions.conditions import choose
from matchbox.flow.expressions.subscripts import get_item, set_item
from matchbox.outside import journal
from matchbox.tracking import ownership
from matchbox.values.base import find
from matchbox.values.columns import DECLINED
from matchbox.values.grouped import Grouped
from matchbox.values.lists import LocalList, UnevenList

_MUTABLE = (list, dict, set, bytearray, deque, array.array)
_LIST_EDITORS = (heapq.heappush, heapq.heappop, heapq.heapify, heapq.heapreplace, heapq.heappushpop)
_LIST_EDITORS += (bisect.insort_left, bisect.insort_right)  # type: ignore[assignment]
# These are written in Python, but in a library, so their methods are not rewritten.
_LIBRARY_CONTAINERS = (
    MutableMapping,
    MutableSequence,
    queue.Queue,
    nn.ModuleList,
    nn.ModuleDict,
    nn.Sequential,
    contextlib.ExitStack,
)
_EDITS = MUTATORS | {"put", "put_nowait", "get_nowait", "enter_context", "callback", "push"}


IN_C.instead_of(list)(lambda iterable=(), /: to_list(iterable))
IN_C.function(*LOCAL)(make_container)
IN_C.function(frozenset)(call_on_contents)
IN_C.module("_bisect.")(call_on_contents)


@IN_C.instead_of(tuple)
def _tuple(iterable: Any = (), /) -> Any:
    return as_tuple(to_list(iterable)) if needs_stream(iterable) else DECLINED


@IN_C.function(dict.fromkeys, OrderedDict.fromkeys)
def _from_keys(func: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not args or not needs_stream(args[0]):
        return localize(call_unknown(func, args, kwargs))
    value = args[1] if args[1:] else None
    return make_container(func.__self__, Mapped(stream(args[0]), lambda key: (key, value)))


@IN_C.function(array.array, bytearray, SimpleNamespace)
def _make_mutable(kind: type, /, *args: Any, **kwargs: Any) -> Any:
    if type(result := call_unknown(kind, args, kwargs)) is kind:
        ownership.note_object(result)
    return result


@FIRST.instance(MethodDescriptorType)
def _unbound_method(method: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`list.append(items, x)`."""
    if args and (type(args[0]) in (str, np.ndarray, *_MUTABLE) or isinstance(args[0], TRACKED)):
        return upcalls.call(getattr(args[0], method.__name__), *args[1:], **kwargs)
    return DECLINED


@FIRST.method(UnevenList, UnevenContainer)
def _stale_method(method: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A method in C was looked up before the container changed class, as its arguments ran."""
    if type(method) is MethodType:
        return DECLINED
    return getattr(method.__self__, method.__name__)(*args, **kwargs)


@FIRST.method(LocalContainer, names=VIEWS)
def _view(method: Any, /, *args: Any, **kwargs: Any) -> Any:
    return VIEWS[method.__name__](method.__self__)


@FIRST.method(dict, names={"__setitem__"})
def _set_shared_item(method: Any, /, *args: Any, **kwargs: Any) -> Any:
    return set_item(method.__self__, *args) if type(method.__self__) is dict else DECLINED


@FIRST.method(dict, names={"get", "setdefault"})
def _look_up_shared(method: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Some examples may lack the key, if others have added it."""
    mapping = method.__self__
    if isinstance(mapping, TRACKED) or not inspect.isbuiltin(method) or len(args) not in (1, 2):
        return DECLINED
    key, default = (*args, None)[:2]

    def missing() -> Any:
        if method.__name__ == "setdefault":
            set_item(mapping, key, default)
        return default

    return choose(contains(mapping, key), lambda: get_item(mapping, key), missing)


@FIRST.method(*_MUTABLE)
def _use_shared(method: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Tell the journal of a read or a change, and refuse a change that only some examples make."""
    owner, name = method.__self__, method.__name__
    if isinstance(owner, TRACKED):
        return DECLINED
    if name not in MUTATORS:
        if isinstance(owner, journal.CONTAINERS):
            journal.read(owner)
        return DECLINED
    absorbs = name.endswith("update") and any(isinstance(x, UnevenContainer) for x in args)
    if absorbs or bystanders(owner):
        raise shared_change(f"call {name}() on", owner)
    if isinstance(owner, journal.CONTAINERS):
        journal.edit(owner, name, (args, kwargs))
    if type(owner) is not list or name not in ("sort", "extend"):
        return DECLINED
    changed = LocalList(owner)  # It can take a change that leaves all examples the same length.
    getattr(changed, name)(*args, **kwargs)
    owner[:] = list(iter(changed))


@IN_C.method(list, tuple, dict, set, frozenset, range, deque)
def _native_method(method: Any, /, *args: Any, **kwargs: Any) -> Any:
    owner, name = method.__self__, method.__name__
    if only_stores(method):
        return method(*args, **kwargs)
    if args and name in KEY_METHODS and isinstance(owner, HASHED):
        if type(key := as_key(owner, args[0])) is Grouped:
            return upcalls.call(method, key, *args[1:])
        args = key, *args[1:]
    if name in MUTATORS:
        return call_unknown(method, args, kwargs)
    return call_on_contents(method, *args, **kwargs)


@IN_C.function(*_LIST_EDITORS)
def _edit_list(func: Any, items: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A function such as `heappush`, whose C code changes a list without calling its methods."""
    is_local = isinstance(items, (LocalList, UnevenList))
    if is_local and (find((items, args)) is not None or bystanders(items)):
        return list_methods.edit(items, lambda mine: func(mine, *args, **kwargs))
    return check_unshared(func, items)


@IN_PYTHON.function(queue.Queue.get)
@IN_PYTHON.module("", when=lambda function: function.__code__.co_name in _EDITS)
def _edit_library_container(method: FunctionType, /, *args: Any, **kwargs: Any) -> Any:
    target = args[0] if args else None
    untracked = isinstance(target, _LIBRARY_CONTAINERS) and not isinstance(target, TRACKED)
    if untracked and bystanders(target):
        raise shared_change(f"call {method.__name__}() on", target)
    return method(*args, **kwargs)
