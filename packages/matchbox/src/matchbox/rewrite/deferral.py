"""Find the work of a loop that no later step depends on, and the calls of a recursion.

Such work feeds only *sinks*: variables that the loop adds to, appends to or stores into, and does
not otherwise look at. Whether the work has an effect is found out as it runs.
"""

import copy
from typing import NamedTuple

import gast

from matchbox.rewrite.liveness import Liveness
from matchbox.rewrite.siblings import recurses
from matchbox.rewrite.syntax import (
    FLOW,
    FUNCTIONS,
    SCOPES,
    TRIES,
    Node,
    contains,
    loaded,
    parameters,
    statements,
    stored,
    walk,
)

_SIGNS = {gast.Add: "+", gast.Sub: "-"}
_LOOPS = (gast.For, gast.While)
_STAY = (
    *TRIES,
    gast.Return,
    gast.Delete,
    gast.Import,
    gast.ImportFrom,
    gast.FunctionDef,
    gast.ClassDef,
)
_CLOSURES = (*SCOPES, gast.GeneratorExp)


class _Feed(NamedTuple):
    """A statement that gives values to a sink."""

    name: str
    kind: str
    values: list[Node]


class Work(NamedTuple):
    """The statements `start` to `stop` of a loop's body."""

    start: int
    stop: int
    sinks: list[str]
    inputs: list[str]  # The variables that it reads and that change from step to step.


class Plan(NamedTuple):
    sinks: dict[str, str]  # Each with its kind.
    works: list[Work]
    is_whole: bool  # Whether there is one work, which is the whole body of a `for`.


def is_emit(node: Node) -> bool:
    owner = getattr(getattr(node, "func", None), "value", None)
    return getattr(owner, "id", None) == FLOW and node.func.attr == "emit"


def _feed(node: Node) -> _Feed | None:
    value = getattr(node, "value", None)
    if isinstance(node, gast.Expr) and isinstance(value, gast.Call):
        if is_emit(value):
            return _Feed(value.args[0].id, "emit", value.args[1:])
        owner, args = getattr(value.func, "value", None), value.args
        is_append = getattr(value.func, "attr", None) == "append" and isinstance(owner, gast.Name)
        if (
            is_append
            and len(args) == 1
            and not value.keywords
            and type(args[0]) is not gast.Starred
        ):
            return _Feed(owner.id, "append", args)  # type: ignore[union-attr]
    if isinstance(node, gast.AugAssign) and isinstance(node.target, gast.Name):
        sign = _SIGNS.get(type(node.op))
        return _Feed(node.target.id, f"{sign}=", [value]) if sign else None
    if not isinstance(node, gast.Assign) or len(node.targets) != 1:
        return None
    (target,), terms = node.targets, list[Node]()
    if isinstance(target, gast.Subscript) and isinstance(target.value, gast.Name):
        pair = gast.copy_location(gast.Tuple([target.slice, value], gast.Load()), node)
        return (
            None if contains(target.slice, gast.Slice) else _Feed(target.value.id, "store", [pair])
        )
    op = type(getattr(value, "op", None))
    while isinstance(value, gast.BinOp) and type(value.op) is op:
        value, terms = value.left, [value.right, *terms]
    is_sum = (
        op in _SIGNS and isinstance(target, gast.Name) and getattr(value, "id", None) == target.id
    )
    return _Feed(target.id, _SIGNS[op], terms) if is_sum and terms else None


def _feeds(body: list[Node]) -> list[_Feed]:
    return [feed for node in walk(body) if isinstance(node, gast.stmt) and (feed := _feed(node))]


def _sinks(loop: Node, local: set[str]) -> dict[str, str]:
    """The variables that the loop uses in no other way. It may also read the items of a dict."""
    feeds, found = _feeds(loop.body), {}
    nodes = list(
        walk([getattr(loop, field, None) for field in ("target", "iter", "test", "body")], ())
    )
    for name in dict.fromkeys(feed.name for feed in feeds):
        kind, *others = {feed.kind for feed in feeds if feed.name == name}
        uses = sum(isinstance(x, gast.Name) and x.id == name for x in nodes)
        own = sum(1 + (kind in "+-") for feed in feeds if feed.name == name)
        if kind == "store":
            read = [x for x in nodes if type(x) is gast.Subscript and type(x.ctx) is gast.Load]
            reads = sum(getattr(x.value, "id", None) == name for x in read)
            inner = [x.body for x in walk(loop.body) if isinstance(x, _LOOPS)]
            if reads and any(feed.name == name for feed in _feeds(inner)):
                continue  # In a chart, only the steps of the innermost loop are independent.
            own += reads
        if not others and uses == own and name in local:
            found[name] = kind
    return found


def weight(node: Node) -> int:
    """About how many ops code has. A call, which may lead to many, counts for several."""
    nodes = list(walk(node))
    ops = sum(
        isinstance(x, (gast.BinOp, gast.Subscript, gast.Compare, gast.UnaryOp)) for x in nodes
    )
    return ops + 4 * sum(isinstance(x, (gast.Call, *_CLOSURES)) and not is_emit(x) for x in nodes)


def is_heavy(node: Node) -> bool:
    """Whether code does enough to be worth a fork."""
    return weight(node) > 1


def has_closures(node: Node) -> bool:
    return contains(node, _CLOSURES)


def _closed_over(function: Node, skipped: list[Node]) -> set[str]:
    """The variables that an inner function or a generator reads, other than those in `skipped`."""
    names, inside = set[str](), {id(x) for x in walk(skipped, ())}
    for node in walk(function.body, _CLOSURES):
        if isinstance(node, _CLOSURES) and id(node) not in inside:
            names |= loaded(node) - (parameters(node) if isinstance(node, FUNCTIONS) else set())
    return names


def _jumps(body: list[Node], kind: type) -> bool:
    """Whether statements have a `break` or `continue` of the loop around them."""
    inner = [x.orelse for x in walk(body) if isinstance(x, _LOOPS)]
    return contains([body, inner], kind, (*SCOPES, *_LOOPS))


def plan(loop: Node, function: Node, liveness: Liveness, local: set[str]) -> Plan | None:
    """What of a loop can wait, if anything. `local` has the function's ordinary variables."""
    if loop.orelse or contains(loop.body, _STAY):
        return None
    sinks, body, changed = _sinks(loop, local), loop.body, stored(loop)

    def is_closed(start: int, stop: int) -> bool:
        """Whether nothing after these statements depends on them, but through sinks."""
        own = body[start:stop]
        if _jumps(own, gast.Break) or (stop < len(body) and _jumps(own, gast.Continue)):
            return False
        return not (stored(own) - sinks.keys()) & liveness.after[body[stop - 1]]

    def work(start: int, stop: int) -> Work:
        own = body[start:stop]
        fed = [name for name in sinks if any(feed.name == name for feed in _feeds(own))]
        inputs = loaded(own) & (changed - sinks.keys()) & liveness.before[body[start]]
        return Work(start, stop, fed, sorted(inputs))

    def is_private(works: list[Work]) -> bool:
        moved = [body[own.start : own.stop] for own in works]
        is_heavy_enough = any(is_heavy(body_of(own, sinks, [*sinks])) for own in moved)
        return is_heavy_enough and not _closed_over(function, moved) & (changed | sinks.keys())

    if not (sinks or recurses(body, function)) or not changed <= local:
        return None
    if isinstance(loop, gast.For) and is_closed(0, len(body)):
        targets = stored(loop.target)
        is_simple = not contains(loop.target, (gast.Attribute, gast.Subscript))
        if is_simple and not targets & liveness.after[loop] and is_private([work(0, len(body))]):
            return Plan(sinks, [work(0, len(body))], True)
    while True:
        works, start = [], 0
        while start < len(body):
            stop = next((n for n in range(start + 1, len(body) + 1) if is_closed(start, n)), None)
            if stop is not None and work(start, stop).sinks:
                works.append(work(start, stop))
            start = stop if stop is not None and work(start, stop).sinks else start + 1
        moved = [feed.name for own in works for feed in _feeds(body[own.start : own.stop])]
        every = [feed.name for feed in _feeds(body)]
        left = {
            name
            for name in sinks
            if moved.count(name) != every.count(name) or sum(name in own.sinks for own in works) > 1
        }
        if not left:
            break
        sinks = {name: kind for name, kind in sinks.items() if name not in left}
    # The attempt would fail at the first change to something else.
    changes = any(
        feed.kind in ("append", "store", "emit") and feed.name not in sinks for feed in _feeds(body)
    )
    return Plan(sinks, works, False) if works and not changes and is_private(works) else None


def why_in_order(loop: Node, found: Plan | None, liveness: Liveness) -> str:
    """What `explain` says of a loop whose steps run one after another."""
    if found and found.is_whole:
        return "it has few steps, or its items are large, shared or unlike each other"
    sinks = _sinks(loop, loaded(loop))
    targets = stored(loop.target) if isinstance(loop, gast.For) else set()
    carried = sorted((stored(loop.body) & liveness.before[loop.body[0]]) - targets - sinks.keys())
    if names := ", ".join(name for name in carried if not name.startswith("_mb_")):
        return f"each step needs {names} from the one before"
    if (
        isinstance(loop, gast.While)
        or _jumps(loop.body, gast.Break)
        or contains(loop.body, gast.Return)
    ):
        return "a step decides whether there is another"
    return "it does more than add to a sum, a list or a dict, or has too little to do"


def body_of(own: list[Node], sinks: dict[str, str], order: list[str]) -> list[Node]:
    """A copy of statements in which each sink is an output, and `continue` is `return`."""
    return _Outputs({name: f"_mb_out{order.index(name)}" for name in sinks if name in order}).block(
        copy.deepcopy(own)
    )


class _Outputs(gast.NodeTransformer):  # type: ignore[misc]
    def __init__(self, outputs: dict[str, str]) -> None:
        self._outputs, self._depth = outputs, 0

    def block(self, body: list[Node]) -> list[Node]:
        return self.generic_visit(gast.Module(body, [])).body  # type: ignore[no-any-return]

    def visit(self, node: Node) -> Node:
        if not isinstance(node, gast.stmt):
            return node
        if (feed := _feed(node)) and feed.name in self._outputs:
            template = f"{FLOW}.emit({self._outputs[feed.name]}, A)"
            return [statements(template, node, A=value)[0] for value in feed.values]
        if isinstance(node, gast.Continue) and not self._depth:
            return statements("return", node)
        if not isinstance(node, _LOOPS):
            return self.generic_visit(node)
        self._depth += 1
        node.body = self.block(node.body)
        self._depth -= 1
        node.orelse = self.block(node.orelse)
        return node
