"""Calls of generator functions and of `itertools`."""

import dis
import functools
import itertools
from types import CodeType, FunctionType
from typing import Any

from matchbox.flow.containers import View
from matchbox.flow.streams import Chained, Separate, Shared, Stream, stream
from matchbox.iteration import closed_over, keeps_count
from matchbox.number import Number
from matchbox.values import Engine, PerExample, differs, leaves
from matchbox.varied import Varied

MUTATORS = frozenset(
    """append appendleft extend extendleft insert pop popleft popitem remove discard clear add
    update setdefault sort reverse rotate fill subtract move_to_end difference_update
    intersection_update symmetric_difference_update __setitem__ __delitem__""".split()  # noqa: SIM905
)


def call_generator(func: FunctionType, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Stream:
    """A generator is ordinary Python. With per-example values, each example gets its own.

    One with side effects is shared, since they would be repeated where all examples see them.
    It then raises if it needs one value and meets several.
    """
    pure = _only_yields(func.__code__) and not keeps_count([func], set())
    given = (args, kwargs, list(closed_over(func)))
    if pure and (differs(given) or any(isinstance(x, Stream) for x in leaves(given))):
        return Separate(lambda: func(*map(_argument, args), **kwargs))
    return Shared(func(*args, **kwargs), repeatable=pure)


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


def _argument(value: Any) -> Any:
    return value._here() if isinstance(value, (Number, Varied)) else value


def call_itertools(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if func is itertools.chain:
        return Chained(stream(args))
    values = (*args, *kwargs.values())
    if not differs(values) and not any(
        isinstance(x, (Stream, View)) or callable(x) for x in values
    ):
        return Shared(func(*args, **kwargs))

    def prepare(value: Any) -> Any:
        if callable(value) and not isinstance(value, PerExample):
            return functools.partial(Engine.call, value)
        return _argument(value)

    return Separate(lambda: func(*map(prepare, args), **{k: prepare(x) for k, x in kwargs.items()}))
