"""Whether a transform's function wants a seed."""

import functools
import inspect
from typing import Any


def takes_seed(fn: Any) -> bool:
    """Say whether `fn` accepts the keyword `seed`, looking through what only passes it on."""
    seen = []
    while True:
        seen.append(fn)
        try:
            parameters = inspect.signature(fn, follow_wrapped=False).parameters.values()
        except (TypeError, ValueError):
            return False  # Compiled code. Given a seed, `dict` would make it a key.
        kinds = {parameter.kind for parameter in parameters}
        if any(parameter.name == "seed" for parameter in parameters):
            return True
        if inspect.Parameter.VAR_KEYWORD not in kinds:
            return False
        inner = _inner(fn, inspect.Parameter.VAR_POSITIONAL in kinds)
        if not callable(inner) or any(inner == earlier for earlier in seen):
            return True
        fn = inner


def _inner(fn: Any, passes_all: bool) -> Any:
    if isinstance(fn, functools.partial):
        return fn.func
    for wrapper in (fn, type(fn).__call__):
        if hasattr(wrapper, "__wrapped__"):
            return wrapper.__wrapped__
    # A torch module, or its bound `__call__`.
    return getattr(getattr(fn, "__self__", fn), "forward", None) if passes_all else None
