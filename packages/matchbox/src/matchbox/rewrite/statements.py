"""Rewrite a function's statements. They stay inline, so frames and line numbers are the user's.

    if test:                _mb_1 = _mb_frame.branch(test, (y,))
        y = f(y)            if _mb_1.then:
    else:            ->         y = f(y)
        y = g(y)            (y,) = _mb_1.switch((y,))
                            if _mb_1.otherwise:
                                y = g(y)
                            (y,) = _mb_1.join((y,))

A jump parks the running examples, and what follows it is guarded by `if _mb_frame.live`.
"""

import itertools
from typing import Any, NamedTuple

import gast

from matchbox.rewrite.expressions import Expressions
from matchbox.rewrite.liveness import Liveness
from matchbox.rewrite.syntax import (
    FLOW,
    FRAME,
    SCOPES,
    TRIES,
    Node,
    Unsupported,
    contains,
    expression,
    statements,
    stored,
    walk,
)

_JUMPS = (gast.Break, gast.Continue, gast.Return)
_COMPOUND = (gast.If, gast.For, gast.While, gast.With, gast.Match, gast.Assert, gast.Delete, *TRIES)
_COMPOUND += (gast.Raise, gast.ListComp)
_FUNCTION = f"""
{FRAME} = {FLOW}.Frame()
try:
    BODY
except BaseException as _mb_error:
    {FRAME}.fail(_mb_error)
    raise
finally:
    {FRAME}.close()
"""
_WATCHED = f"""
try:
    BODY
except BaseException as _mb_error:
    {FRAME}.fail(_mb_error, {{lanes}})
    raise
"""


class _Loop(NamedTuple):
    name: str
    at_join: str
    at_head: str


def rewrite_function(function: Node) -> None:
    """Replace the body of a function's tree."""
    for node in walk(function.body):
        if isinstance(node, (gast.Yield, gast.YieldFrom)):
            raise Unsupported("A generator cannot be batched. Return a list.", node.lineno)
    function.body = _Rewriter(function).function()


class _Rewriter:
    def __init__(self, function: Node) -> None:
        self._function = function
        function.body += statements("return None", function.body[-1])
        self._liveness = Liveness(function)
        self._numbers = itertools.count(1)
        self._loops: list[_Loop] = []
        self._expressions = Expressions()
        nodes = list(walk(function.body))
        self._declared = [n for n in nodes if isinstance(n, (gast.Global, gast.Nonlocal))]
        # With no paths to join, a function needs no frame, and a call of it costs little.
        self._straight = not any(isinstance(n, _COMPOUND) for n in nodes)
        self._outer = {name for node in self._declared for name in node.names}
        # Python unbinds these at the end of their handler.
        self._errors = {n.name.id for n in nodes if isinstance(n, gast.ExceptHandler) and n.name}

    def function(self) -> list[Node]:
        node = self._function
        if self._straight:
            return [*self._declared, *(s for own in node.body for s in self._statement(own))]
        parameters = {n.id for n in walk(node.args) if isinstance(n, gast.Name)}
        unset = sorted(stored(node.body) - parameters - self._outer)
        start = statements(" = ".join([*unset, f"{FLOW}.UNSET"]), node) if unset else []
        return [*self._declared, *start, *statements(_FUNCTION, node, BODY=self._block(node.body))]

    def _state(self, node: Node, live: frozenset[str]) -> str:
        names = sorted(stored(node) & live - self._outer - self._errors)
        return "(" + "".join(f"{name}, " for name in names) + ")"

    def _fresh(self) -> str:
        return f"_mb_{next(self._numbers)}"

    def _block(self, body: list[Node]) -> list[Node]:
        """Each run of statements after a possible jump is guarded, side by side, not nested."""
        runs: list[list[Node]] = [[]]
        for node in body:
            jumps = contains(node, _JUMPS)
            runs[-1] += self._statement(node)
            if jumps:
                runs.append([])
        for run in filter(None, runs[1:]):
            runs[0] += statements(f"if {FRAME}.live:\n    BODY", run[0], BODY=run)
        return runs[0]

    def _statement(self, node: Node) -> list[Node]:
        checks = []
        if not isinstance(node, (gast.If, gast.While, *TRIES)):
            header = node.target if isinstance(node, gast.For) else getattr(node, "items", node)
            checks = [f"{FLOW}.rebind_outer({name!r})" for name in stored(header) & self._outer]
        if isinstance(node, gast.AugAssign) and isinstance(node.target, gast.Name):
            checks.append(f"{FLOW}.augment({node.target.id})")
        method = getattr(self, f"_{type(node).__name__.lower()}", None)
        return statements("\n".join(checks), node) + (
            method(node) if method else [self._visit(node)]
        )

    def _visit(self, node: Node) -> Node:
        return self._expressions.visit(node)

    def _global(self, node: Node) -> list[Node]:
        return statements("pass", node)  # Moved to the top, ahead of the names' first use.

    _nonlocal = _global

    def _delete(self, node: Node) -> list[Node]:
        result = []
        for target in node.targets:
            if isinstance(target, (gast.Tuple, gast.List)):
                result += self._delete(gast.copy_location(gast.Delete(target.elts), node))
            elif isinstance(target, gast.Name) and target.id not in self._outer:
                result += statements(f"{target.id} = {FLOW}.UNSET", node)
            else:
                result.append(gast.copy_location(gast.Delete([self._visit(target)]), node))
        return result

    def _assert(self, node: Node) -> list[Node]:
        name = self._fresh()
        template = f"if __debug__:\n    {name} = {FRAME}.branch({FLOW}.negate(TEST), ())\n"
        template += f"    assert not {name}.then" + (", MESSAGE" if node.msg else "")
        return statements(
            template, node, TEST=self._visit(node.test), MESSAGE=node.msg and self._visit(node.msg)
        )

    def _return(self, node: Node) -> list[Node]:
        if self._straight:
            return [self._visit(node)]
        template = f"if {FRAME}.leave({'VALUE' if node.value else None}):\n"
        template += f"    return {FRAME}.result()"
        return statements(template, node, VALUE=node.value and self._visit(node.value))

    def _break(self, node: Node) -> list[Node]:
        loop = self._loops[-1]
        return statements(f"{loop.name}.leave({loop.at_join})", node)

    def _continue(self, node: Node) -> list[Node]:
        loop = self._loops[-1]
        return statements(f"{loop.name}.skip({loop.at_head})", node)

    def _if(self, node: Node) -> list[Node]:
        name, state = self._fresh(), self._state(node, self._liveness.at_join[node])
        template = f"""
{name} = {FRAME}.branch(TEST, {state})
if {name}.then:
    THEN
{state} = {name}.switch({state})
if {name}.otherwise:
    OTHERWISE
{state} = {name}.join({state})
"""
        test, then = self._visit(node.test), self._block(node.body)
        return statements(template, node, TEST=test, THEN=then, OTHERWISE=self._block(node.orelse))

    def _for(self, node: Node) -> list[Node]:
        named = isinstance(node.iter, (gast.Name, gast.Attribute, gast.Subscript))
        start = f"{{name}} = {{frame}}.loop(ITERABLE, {named})\nwhile {{name}}.step({{state}}):\n"
        holes = {"ITERABLE": self._visit(node.iter), "TARGET": self._visit(node.target)}
        return self._loop(node, start + "    TARGET = {name}.item()\n", holes)

    def _while(self, node: Node) -> list[Node]:
        start = "{name} = {frame}.loop()\nwhile {frame}.live and {name}.test(TEST, {state}):\n"
        return self._loop(node, start, {"TEST": self._visit(node.test)})

    def _loop(self, node: Node, start: str, holes: dict[str, Any]) -> list[Node]:
        name, state = self._fresh(), self._state(node, self._liveness.at_join[node])
        head = self._state(node, self._liveness.at_head[node])
        template = start.format(name=name, frame=FRAME, state=state) + "    BODY\n"
        if contains(node.body, gast.Continue):
            template += f"    {head} = {name}.rejoin({head})\n"
        if node.orelse:
            template += f"{state} = {name}.finish({state})\nif {FRAME}.live:\n    OTHERWISE\n"
        template += f"{state} = {name}.join({state})"
        self._loops.append(_Loop(name, state, head))
        body = self._block(node.body)
        self._loops.pop()
        return statements(template, node, BODY=body, OTHERWISE=self._block(node.orelse), **holes)

    def _watched(self, node: Node, body: list[Node], lanes: str) -> list[Node]:
        return statements(_WATCHED.format(lanes=lanes), node, BODY=body)

    def _with(self, node: Node) -> list[Node]:
        lanes = self._fresh()
        node.items = [self._visit(item) for item in node.items]
        node.body = self._watched(node, self._block(node.body), lanes)
        template = f"{lanes} = {FRAME}.lanes\nWITH\n{FRAME}.handled()"
        return statements(template, node, WITH=[node])

    def _try(self, node: Node) -> list[Node]:
        if contains(node.finalbody, _JUMPS, (*SCOPES, gast.For, gast.While)):
            message = "A jump out of a finally block cannot be batched. Move it after the try."
            raise Unsupported(message, node.finalbody[0].lineno)
        lanes, final = self._fresh(), node.finalbody
        result = self._watched(node, self._block(node.body), lanes)
        if node.handlers:
            for handler in node.handlers:
                handler.body = statements(f"{FRAME}.handled()", handler) + self._block(handler.body)
            if node.orelse:
                template = f"if {FRAME}.live:\n    BODY"
                node.orelse = statements(template, node.orelse[0], BODY=self._block(node.orelse))
            node.body, node.finalbody = result, []
            result = [node]
        if final:
            template = f"try:\n    BODY\nfinally:\n    {FRAME}.finalize({lanes})\n    FINAL"
            body = self._watched(node, result, lanes)
            result = statements(template, final[0], BODY=body, FINAL=self._block(final))
        return statements(f"{lanes} = {FRAME}.lanes", node) + result

    _trystar = _try

    def _match(self, node: Node) -> list[Node]:
        node.subject = expression(f"{FRAME}.subject(A)", node, A=self._visit(node.subject))
        for case in node.cases:
            case.guard = case.guard and self._visit(case.guard)
            case.body = self._block(case.body)
        return [node]
