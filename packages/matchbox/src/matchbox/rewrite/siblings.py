"""Find the statements in which a function calls itself several times, as in `f(a) + f(b)`."""

import copy
from collections.abc import Iterator
from typing import NamedTuple

import gast

from matchbox.rewrite.syntax import (
    COMPREHENSIONS,
    FLOW,
    SCOPES,
    Node,
    contains,
    expression,
    loaded,
    stored,
    walk,
)

_SIMPLE = (gast.Assign, gast.AugAssign, gast.Expr, gast.Return)


class Call(NamedTuple):
    node: Node
    tests: list[tuple[Node, bool]]  # It is made if each of these conditions has that value.


class Group(NamedTuple):
    """The statements `start` to `stop` of a block."""

    start: int
    stop: int
    calls: list[Call]


def _is_recursive(node: Node, function: Node) -> bool:
    if contains([node.args], gast.Starred) or any(word.arg is None for word in node.keywords):
        return False
    callee, first = node.func, [*function.args.posonlyargs, *function.args.args][:1]
    is_self = getattr(getattr(callee, "value", callee), "id", None) in [x.id for x in first]
    if function.name in ("forward", "__call__"):  # Other modules have methods of these names.
        return is_self and getattr(callee, "attr", function.name) == function.name
    is_super = isinstance(getattr(callee, "value", None), gast.Call)
    return not is_super and getattr(callee, "attr", getattr(callee, "id", None)) == function.name


def recurses(node: Node, function: Node) -> bool:
    return any(isinstance(x, gast.Call) and _is_recursive(x, function) for x in walk(node))


def has_a_cache(function: Node) -> bool:
    """Whether a function calls itself, and stores into a container from outside it."""
    nodes, own = list(walk(function.body)), stored(function.body)
    targets = [x for x in nodes if isinstance(x, gast.Subscript)]
    stores = any(
        type(x.ctx) is gast.Store and getattr(x.value, "id", None) not in own for x in targets
    )
    return stores and recurses(function.body, function)


def _calls(node: Node, function: Node, tests: list[tuple[Node, bool]]) -> Iterator[Call]:
    """The recursive calls in an expression, in order, but for those that are hard to foresee."""
    if isinstance(node, gast.Call) and _is_recursive(node, function):
        yield Call(node, tests)
    elif isinstance(node, gast.IfExp):
        for arm, value in (node.body, True), (node.orelse, False):
            yield from _calls(arm, function, [*tests, (node.test, value)])
    elif not isinstance(node, (*SCOPES, *COMPREHENSIONS, gast.BoolOp, gast.Compare)):
        for child in gast.iter_child_nodes(node):
            yield from _calls(child, function, tests)


def groups(body: list[Node], function: Node) -> Iterator[Group]:
    start, calls = 0, list[Call]()
    stop = 0
    for at, node in enumerate([*body, gast.Pass()]):
        is_simple = isinstance(node, _SIMPLE) and node.value and not contains(node, gast.NamedExpr)
        own = list(_calls(node.value, function, [])) if is_simple else []
        needed = loaded([[call.node, *(test for test, _ in call.tests)] for call in own])
        if (
            not is_simple
            or needed & stored(body[start:at])
            or isinstance(body[at - 1], gast.Return)
        ):
            if len(calls) > 1 and len({_signature(call.node) for call in calls}) == 1:
                yield Group(start, stop, calls)
            calls = []
        if own:
            start, stop, calls = start if calls else at, at + 1, calls + own


def _signature(call: Node) -> tuple[int, tuple[str, ...]]:
    return len(call.args), keywords(call)


def keywords(call: Node) -> tuple[str, ...]:
    return tuple(word.arg for word in call.keywords)


def announced(call: Call, index: int, name: str) -> Node:
    """An expression that gives the `Siblings` in the variable `name` the parts of a call."""
    node = copy.deepcopy(call.node)
    parts = expression(f"({index},)", node)
    parts.elts += [node.func, *node.args, *(word.value for word in node.keywords)]
    result = expression(f"{FLOW}.emit({name}_calls, A)", node, A=parts)
    for test, value in reversed(call.tests):
        template = "A if TEST else None" if value else "None if TEST else A"
        result = expression(template, node, A=result, TEST=copy.deepcopy(test))
    return result
