"""Calls of generator functions and of `itertools`."""

import functools
import itertools
from collections.abc import Iterable, Iterator
from types import FunctionType
from typing import Any

from matchbox.flow.effects import has_effects
from matchbox.flow.pipes import Chained
from matchbox.flow.streams import Separate, Shared, Stream, is_followed, stream
from matchbox.iteration import closed_over
from matchbox.number import Number
from matchbox.values import Engine, PerExample, differs, leaves
from matchbox.varied import Varied

_CALL_BACK = {itertools.accumulate, itertools.dropwhile, itertools.filterfalse, itertools.groupby}
_CALL_BACK |= {itertools.starmap, itertools.takewhile}


def call_generator(func: FunctionType, /, *args: Any, **kwargs: Any) -> Stream:
    """A generator is ordinary Python. With per-example values, each example gets its own."""
    pure = not has_effects(func, [*args, *kwargs.values()], set())
    given = (args, kwargs, list(closed_over(func)))
    if pure and (differs(given) or any(isinstance(x, Stream) for x in leaves(given))):
        return _separately(func, args, kwargs)
    return Shared(func(*args, **kwargs), repeatable=pure)


def _separately(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Stream:
    values = [stream(x) if isinstance(x, Iterator) else x for x in (*args, *kwargs.values())]

    def start() -> Any:
        mine = [x._here() if isinstance(x, (Number, Varied)) else x for x in values]
        return func(*mine[: len(args)], **dict(zip(kwargs, mine[len(args) :], strict=True)))

    return Separate(start)


def call_itertools(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if func is itertools.chain:
        return Chained(stream(args))
    values = (*args, *kwargs.values())
    calls_back = func in _CALL_BACK and any(map(_is_function, values))
    if not calls_back and not differs(values) and not any(map(is_followed, values)):
        return Shared(func(*args, **kwargs))

    def rewritten(value: Any) -> Any:
        return (
            functools.partial(Engine.call, value) if calls_back and _is_function(value) else value
        )

    return _separately(
        func, tuple(map(rewritten, args)), {k: rewritten(x) for k, x in kwargs.items()}
    )


def _is_function(value: Any) -> bool:
    return callable(value) and not isinstance(value, (PerExample, Iterable))
