"""Calls of generator functions and of `itertools`."""

import dis
import functools
import inspect
import itertools
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType, MethodType
from typing import Any

from torch import Tensor, nn

from matchbox.errors import is_library
from matchbox.flow.streams import Chained, Separate, Shared, Stream, is_followed, stream
from matchbox.iteration import assigns_outside, closed_over
from matchbox.number import Number
from matchbox.values import Engine, PerExample, differs, fields_of, leaves
from matchbox.varied import Varied

MUTATORS = frozenset(
    """append appendleft extend extendleft insert pop popleft popitem remove discard clear add
    update setdefault sort reverse rotate fill subtract move_to_end difference_update
    intersection_update symmetric_difference_update __setitem__ __delitem__""".split()  # noqa: SIM905
)
_CALL_BACK = {itertools.accumulate, itertools.dropwhile, itertools.filterfalse, itertools.groupby}
_CALL_BACK |= {itertools.starmap, itertools.takewhile}


def call_generator(func: FunctionType, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Stream:
    """A generator is ordinary Python. With per-example values, each example gets its own.

    One with side effects is shared, since they would be repeated where all examples see them.
    It then raises if it needs one value and meets several.
    """
    pure = not _has_effects(func, [*args, *kwargs.values()], set())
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


def _has_effects(func: FunctionType, given: list[Any], seen: set[int]) -> bool:
    """Whether a function, or one that it can reach by name, may change what it did not make."""
    code = func.__code__
    if not _only_yields(code) or assigns_outside(code):
        return True
    names = (*code.co_names, "forward", "__call__")
    outer = [*map(func.__globals__.get, code.co_names), *closed_over(func)]
    if any(isinstance(x, Iterator) and not isinstance(x, Stream) for x in outer):
        return True
    waiting = [*given, *outer]
    while waiting:
        value = waiting.pop()
        if id(value) in seen or isinstance(value, (Tensor, PerExample)):
            continue
        seen.add(id(value))
        if isinstance(value, MethodType):
            waiting += value.__func__, value.__self__
        elif isinstance(value, FunctionType):
            waiting.append(getattr(value, "__wrapped__", None))
            if not is_library(value.__code__.co_filename) and _has_effects(value, [], seen):
                return True
        elif isinstance(value, (list, tuple, dict)):
            waiting += leaves(value)
        elif isinstance(value, nn.Module) or fields_of(value) is not None:
            waiting += value.children() if isinstance(value, nn.Module) else ()
            waiting += [inspect.getattr_static(value, name, None) for name in names]
    return False


@functools.lru_cache(maxsize=256)
def _only_yields(code: CodeType) -> bool:
    """Whether code receives nothing by `send`, and changes no object that it did not make."""
    ops = [op for op in dis.get_instructions(code) if op.opname not in ("RESUME", "EXTENDED_ARG")]
    made = {
        after.argval
        for op, after in itertools.pairwise(ops)
        if op.opname.startswith("BUILD_") and after.opname == "STORE_FAST"
    }
    for op, after in itertools.pairwise(ops):
        if after.opname in (
            "STORE_ATTR",
            "DELETE_ATTR",
            "STORE_SUBSCR",
            "DELETE_SUBSCR",
            "STORE_SLICE",
        ):
            return False
        method = after.opname in ("LOAD_ATTR", "LOAD_METHOD") and after.argval in MUTATORS
        if method and not (op.opname.startswith("LOAD_FAST") and op.argval in made):
            return False
        if op.opname == "YIELD_VALUE" and not after.opname.startswith(
            ("POP_TOP", "JUMP_BACKWARD_NO")
        ):
            return False
    return True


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
