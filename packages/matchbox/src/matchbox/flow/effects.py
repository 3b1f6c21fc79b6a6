"""Whether a generator function may be run once for each example.

Its body is not rewritten, so a side effect would be repeated where all examples see it. It may
have no source, so this reads its bytecode. Any doubt counts as an effect, which is the safe side:
the generator is then shared, and raises if it needs one value and meets several.
"""

import dis
import functools
import inspect
import itertools
from collections.abc import Iterator
from types import CodeType, FunctionType, MethodType
from typing import Any

from torch import Tensor, nn

from matchbox.errors import is_library
from matchbox.flow.reach import MUTATORS as MUTATORS
from matchbox.flow.streams import Stream
from matchbox.values.base import PerExample, fields_of, leaves
from matchbox.values.uneven_iteration import assigns_outside, closed_over

_STORES = {"STORE_ATTR", "DELETE_ATTR", "STORE_SUBSCR", "DELETE_SUBSCR", "STORE_SLICE"}
# What follows a `yield` whose value is dropped, and the one inside a `yield from`.
_UNREAD = ("POP_TOP", "JUMP_BACKWARD_NO_INTERRUPT")


@functools.lru_cache(maxsize=256)
def guards_of(code: CodeType) -> set[str]:
    """The kinds of block that a generator yields in: "with", and "try" for any other."""
    bytecode: Any = dis.Bytecode(code)
    ops = [op for op in bytecode if op.opname != "EXTENDED_ARG"]
    pairs = {op.offset: (op.opname, after.opname) for op, after in itertools.pairwise(ops)}
    found, seen = set(), set()
    waiting = [op.offset for op in ops if op.opname == "YIELD_VALUE"]
    while waiting:
        at = waiting.pop()
        for entry in bytecode.exception_entries:
            if entry.start <= at < entry.end and entry.target not in seen:
                seen.add(entry.target)
                waiting.append(entry.target)
                first, second = pairs.get(entry.target, ("", ""))
                if first == "PUSH_EXC_INFO":
                    found.add("with" if second == "WITH_EXCEPT_START" else "try")
    return found


def is_shareable_only(func: FunctionType) -> bool:
    """Whether a generator takes values by `send`, or reads an iterator from around it."""
    ops = [op for op in dis.get_instructions(func) if op.opname not in ("RESUME", "EXTENDED_ARG")]
    pairs = itertools.pairwise(ops)
    receives = any(op.opname == "YIELD_VALUE" and to.opname not in _UNREAD for op, to in pairs)
    return receives or _reads_iterator(func)


def _reads_iterator(func: FunctionType) -> bool:
    outer = [*map(func.__globals__.get, func.__code__.co_names), *closed_over(func)]
    return any(isinstance(x, Iterator) and not isinstance(x, Stream) for x in outer)


def has_effects(func: FunctionType, given: list[Any], seen: set[int]) -> bool:
    """Whether a function, or one that it can reach by name, may change what it did not make."""
    code = func.__code__
    if not _only_yields(code) or assigns_outside(code) or _reads_iterator(func):
        return True
    names = (*code.co_names, "forward", "__call__")
    outer = [*map(func.__globals__.get, code.co_names), *closed_over(func)]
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
            if not is_library(value.__code__.co_filename) and has_effects(value, [], seen):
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
        if after.opname in _STORES:
            return False
        method = after.opname in ("LOAD_ATTR", "LOAD_METHOD") and after.argval in MUTATORS
        if method and not (op.opname.startswith("LOAD_FAST") and op.argval in made):
            return False
        if op.opname == "YIELD_VALUE" and after.opname not in _UNREAD:
            return False
    return True
