"""`partial`, `singledispatch`, and `cache`, whose results outlive the examples that asked."""

import functools
import weakref
from collections.abc import Callable
from functools import partial
from types import FunctionType, MethodType
from typing import Any

from matchbox import upcalls
from matchbox.flow.calls.tables import FIRST, IN_PYTHON
from matchbox.flow.per_group import active, by_group
from matchbox.merge import merge
from matchbox.state.call import entered
from matchbox.state.lanes import Lanes, running
from matchbox.state.raising import attempt, go_on
from matchbox.tracking import ownership
from matchbox.values.base import PerExample, differs, leaves
from matchbox.values.grouped import Grouped
from matchbox.values.number import Number
from matchbox.values.uneven_iteration import closed_over

CACHED = type(functools.cache(len))
_RESULTS: "weakref.WeakKeyDictionary[Any, Any]" = weakref.WeakKeyDictionary()


@FIRST.instance(partial)
def _call_partial(func: Any, /, *args: Any, **kwargs: Any) -> Any:
    return upcalls.call(func.func, *func.args, *args, **{**func.keywords, **kwargs})


@IN_PYTHON.function(functools.singledispatch(len))
def _single_dispatch(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not args:
        return function(**kwargs)  # Python's own complaint.
    call = upcalls.call
    return call(call(function.dispatch, call(type, args[0])), *args, **kwargs)


@FIRST.instance(MethodType, when=lambda method: isinstance(method.__func__, CACHED))
def _call_cached_method(method: Any, /, *args: Any, **kwargs: Any) -> Any:
    return _call_cached(method.__func__, method.__self__, *args, **kwargs)


@FIRST.instance(CACHED)
def _call_cached(func: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Only what is the same for all examples goes into the cache, as a key or as a result."""
    wrapped = func.__wrapped__
    varying = [leaf for leaf in leaves((args, kwargs)) if isinstance(leaf, PerExample)]
    if not all(isinstance(value, (Number, Grouped)) for value in varying):
        return upcalls.call(wrapped, *args, **kwargs)
    if varying:
        return by_group(varying[0], lambda a, k: _call_cached(func, *a, **k), (args, kwargs))
    if type(wrapped) is FunctionType and differs(list(closed_over(wrapped))):
        key = func, args, *kwargs.items()
        return _cached_per_example(partial(upcalls.call, wrapped, *args, **kwargs), key)
    with entered(scope=None), running(None):
        return func(*args, **kwargs)


def _cached_per_example(compute: Callable[[], Any], key: Any) -> Any:
    """For a closure over per-example values: each example has a cache, for this call only."""
    known, lanes = _RESULTS.setdefault(ownership.current(), {}).setdefault(key, []), active()
    if lacking := lanes - Lanes.union(part for part, _ in known):
        known.append(attempt(lacking, compute))
        lanes = go_on(lanes)
    return merge([(part & lanes, value) for part, value in known if part & lanes])
