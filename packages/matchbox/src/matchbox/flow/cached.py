"""Calls of `functools.cache` functions, whose results outlive the examples that asked for them."""

import functools
import weakref
from collections.abc import Callable
from types import FunctionType
from typing import Any

from matchbox.flow.paths import active
from matchbox.flow.per_group import by_group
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


def call_cached(call: Callable[..., Any], func: Any, args: tuple[Any, ...], kwargs: Any) -> Any:
    """Only what is the same for all examples goes into the cache, as a key or as a result."""
    own = [leaf for leaf in leaves((args, kwargs)) if isinstance(leaf, PerExample)]
    if not all(isinstance(value, (Number, Grouped)) for value in own):
        return call(func.__wrapped__, *args, **kwargs)
    if own:
        return by_group(lambda a, k: call_cached(call, func, a, k), (args, kwargs), own[0])
    wrapped = func.__wrapped__
    if type(wrapped) is FunctionType and differs(list(closed_over(wrapped))):
        return _remembered(lambda: call(wrapped, *args, **kwargs), (func, args, *kwargs.items()))
    with entered(scope=None), running(None):
        return func(*args, **kwargs)


def _remembered(compute: Callable[[], Any], key: Any) -> Any:
    """For a closure over per-example values: each example has a cache, for this call only."""
    known, lanes = _RESULTS.setdefault(ownership.current(), {}).setdefault(key, []), active()
    if lacking := lanes - Lanes.union(part for part, _ in known):
        known.append(attempt(lacking, compute))
        lanes = go_on(lanes)
    return merge([(part & lanes, value) for part, value in known if part & lanes])
