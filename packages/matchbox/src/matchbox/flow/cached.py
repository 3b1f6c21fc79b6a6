"""Calls of `functools.cache` functions, whose results outlive the examples that asked for them."""

import functools
from collections.abc import Callable
from typing import Any

from matchbox import aliases
from matchbox.flow.objects import by_group
from matchbox.lanes import running
from matchbox.number import Number
from matchbox.values import PerExample, leaves
from matchbox.varied import Varied

CACHED = type(functools.cache(len))


def call_cached(call: Callable[..., Any], func: Any, args: tuple[Any, ...], kwargs: Any) -> Any:
    """Only what is the same for all examples goes into the cache, as a key or as a result."""
    own = [leaf for leaf in leaves((args, kwargs)) if isinstance(leaf, PerExample)]
    if not all(isinstance(value, (Number, Varied)) for value in own):
        return call(func.__wrapped__, *args, **kwargs)
    if own:
        return by_group(lambda a, k: call_cached(call, func, a, k), (args, kwargs), own[0])
    token = aliases.PLAIN.set(None)
    try:
        with running(None):
            return func(*args, **kwargs)
    finally:
        aliases.PLAIN.reset(token)
