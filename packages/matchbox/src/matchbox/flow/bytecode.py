"""What a function may do, read from its bytecode.

This is for code that the rewriter never sees: generators, hooks, and functions without source.
"""

import dis
import functools
import itertools
from types import CodeType
from typing import Any, NamedTuple

MUTATORS = frozenset(
    """append appendleft extend extendleft insert pop popleft popitem remove discard clear add
    update setdefault sort reverse rotate fill subtract move_to_end difference_update
    intersection_update symmetric_difference_update __setitem__ __delitem__""".split()  # noqa: SIM905
)
_EDITORS = MUTATORS | {"heappush", "heappop", "insort", "shuffle", "setitem"}
_ITEM_STORES = {"STORE_SUBSCR", "DELETE_SUBSCR", "STORE_SLICE"}
_STORES = _ITEM_STORES | {"STORE_ATTR", "DELETE_ATTR"}
_TYPE_TESTS = {"isinstance", "type", "is_tensor", "__class__"}
# What follows a `yield` whose value is dropped, and the one inside a `yield from`.
_UNREAD = ("POP_TOP", "JUMP_BACKWARD_NO_INTERRUPT")


class Facts(NamedTuple):
    """What a piece of code may do. The first four include the functions defined inside it."""

    loads: frozenset[str]  # The attributes and globals that it reads.
    stores: frozenset[str]  # Those that it assigns or deletes.
    edits: bool  # Whether it may change a container.
    tests_types: bool
    looks_up: bool  # Whether it asks if a key is there, as for a cache.
    changes_others: bool  # Whether it may change an object that it did not make itself.
    receives: bool  # Whether it uses the value of a `yield`, which comes from `send`.
    yields_in: frozenset[str]  # The blocks around its yields: "with", and "try" for any other.


@functools.lru_cache(maxsize=1024)
def facts(code: CodeType) -> Facts:
    ops = [op for op in dis.get_instructions(code) if op.opname not in ("RESUME", "EXTENDED_ARG")]
    pairs, kinds = list(itertools.pairwise(ops)), {op.opname for op in ops}
    inner = [facts(own) for own in code.co_consts if type(own) is CodeType]
    named = [op for op in ops if op.opcode in dis.hasname]
    loads = {op.argval for op in named if op.opname.startswith("LOAD")}
    if not loads.isdisjoint(("getattr", "hasattr")):
        loads |= {own for own in code.co_consts if type(own) is str}
    stores = {op.argval for op in named if op.opname.startswith(("STORE", "DELETE"))}
    in_place = any(op.opname == "BINARY_OP" and op.argrepr.endswith("=") for op in ops)
    edits = in_place or kinds & _ITEM_STORES or loads & _EDITORS
    tests_types = "MATCH_CLASS" in kinds or loads & _TYPE_TESTS
    return Facts(
        loads=frozenset(loads.union(*(own.loads for own in inner))),
        stores=frozenset(stores.union(*(own.stores for own in inner))),
        edits=bool(edits) or any(own.edits for own in inner),
        tests_types=bool(tests_types) or any(own.tests_types for own in inner),
        looks_up=bool("CONTAINS_OP" in kinds or loads & {"get", "setdefault", "KeyError"}),
        changes_others=bool(kinds & _STORES) or _calls_mutator_of_other(pairs),
        receives=any(op.opname == "YIELD_VALUE" and to.opname not in _UNREAD for op, to in pairs),
        yields_in=_blocks_around_yields(code, pairs),
    )


def _calls_mutator_of_other(pairs: list[tuple[Any, Any]]) -> bool:
    """Whether `append` or its like is called on anything but a variable set to a display."""
    built = {
        after.argval
        for op, after in pairs
        if op.opname.startswith("BUILD_") and after.opname == "STORE_FAST"
    }
    return any(
        not (op.opname.startswith("LOAD_FAST") and op.argval in built)
        for op, after in pairs
        if after.opname in ("LOAD_ATTR", "LOAD_METHOD") and after.argval in MUTATORS
    )


def _blocks_around_yields(code: CodeType, pairs: list[tuple[Any, Any]]) -> frozenset[str]:
    """Follows the exception table outward from each `yield`, and looks at each handler's start."""
    starts = {op.offset: (op.opname, after.opname) for op, after in pairs}
    waiting = [op.offset for op, _ in pairs if op.opname == "YIELD_VALUE"]
    entries, handlers = dis.Bytecode(code).exception_entries, set[int]()  # type: ignore[attr-defined]
    while waiting:
        at = waiting.pop()
        outer = {entry.target for entry in entries if entry.start <= at < entry.end} - handlers
        waiting += outer
        handlers |= outer
    return frozenset(
        "with" if second == "WITH_EXCEPT_START" else "try"
        for first, second in (starts.get(handler, ("", "")) for handler in handlers)
        if first == "PUSH_EXC_INFO"
    )


def instructions(code: CodeType) -> list[tuple[str, Any]]:
    """Each operation with its operand, so that two compilations can be compared."""
    return [
        (op.opname, code.co_consts[op.arg or 0] if op.opcode in dis.hasconst else op.argval)
        for op in dis.get_instructions(code)
    ]
