"""Spell `assert`, `match`, `super()` and assignments to outer variables in simpler Python."""

import itertools

import gast

from matchbox.rewrite.syntax import (
    BUILTINS,
    COMPREHENSIONS,
    FLOW,
    SCOPES,
    Node,
    expression,
    parameters,
    statements,
    stored,
    walk,
)

_TESTS = f"{FLOW}.patterns"


def lower(function: Node) -> set[str]:
    """Change a function's tree. Returns its variables that an inner scope may assign."""
    lowering = _Lowering(function)
    function.body = lowering.block(function.body)
    inner = [n for n in walk(function.body, ()) if isinstance(n, gast.Nonlocal)]
    named = {name for node in inner for name in node.names}
    return (named & lowering.locals) | lowering.deferred


class _Lowering(gast.NodeTransformer):  # type: ignore[misc]
    def __init__(self, function: Node) -> None:
        nodes, arguments = list(walk(function.body)), function.args
        self._nonlocal = {x for n in nodes if isinstance(n, gast.Nonlocal) for x in n.names}
        outer = self._nonlocal | {x for n in nodes if isinstance(n, gast.Global) for x in n.names}
        self.locals = (stored(function.body) | parameters(function)) - outer
        self.deferred: set[str] = set()
        self._first = next(iter([*arguments.posonlyargs, *arguments.args]), None)
        self._numbers = itertools.count(1)
        self._skippable = {id(x) for n in nodes for x in walk(_skippable_parts(n))}

    def block(self, body: list[Node]) -> list[Node]:
        return self.generic_visit(gast.Module(body, [])).body  # type: ignore[no-any-return]

    def visit(self, node: Node) -> Node:
        return node if isinstance(node, SCOPES) else super().visit(node)

    def _fresh(self) -> str:
        return f"_mb_part{next(self._numbers)}"

    def visit_comprehension(self, node: Node) -> Node:
        node.iter, node.ifs = self.visit(node.iter), [self.visit(test) for test in node.ifs]
        return node  # Its target is a variable of its own.

    def visit_ExceptHandler(self, node: Node) -> Node:
        if node.name:  # An ordinary variable, since other examples keep their value of it.
            template = f"{node.name.id} = {FLOW}.exception()\nBODY\n{node.name.id} = {FLOW}.UNSET"
            node.name, node.body = None, statements(template, node, BODY=node.body)
        node.body = self.block(node.body)
        return node

    def visit_Name(self, node: Node) -> Node:
        if node.id not in self._nonlocal or isinstance(node.ctx, gast.Load):
            return node
        target = expression(f"{FLOW}.Cell(lambda: {node.id}).value", node)
        target.ctx = node.ctx
        return target

    def visit_NamedExpr(self, node: Node) -> Node:
        name, node.value = node.target.id, self.visit(node.value)
        if name in self.locals and id(node) in self._skippable:
            self.deferred.add(name)
        elif name not in self._nonlocal:
            return node
        return expression(f"{FLOW}.Cell(lambda: {name}).assign(A)", node, A=node.value)

    def visit_Call(self, node: Node) -> Node:
        # With its arguments, `super` means the same inside the lambdas that we add.
        if getattr(node.func, "id", None) == "super" and not node.args and self._first:
            return expression(f"super(__class__, {self._first.id})", node)
        return self.generic_visit(node)

    def visit_Assert(self, node: Node) -> list[Node]:
        self.generic_visit(node)
        error = f"{BUILTINS}.AssertionError({'MESSAGE' * bool(node.msg)})"
        template = f"if __debug__:\n    if not TEST:\n        raise {error}"
        return statements(template, node, TEST=node.test, MESSAGE=node.msg)

    def visit_Match(self, node: Node) -> list[Node]:
        subject, unmatched = self._fresh(), self._fresh()
        result = statements(f"{subject} = A\n{unmatched} = True", node, A=self.visit(node.subject))
        for case in node.cases:
            at, captures = case.pattern, dict[str, str]()
            body = statements(f"{unmatched} = False\nBODY", at, BODY=self.block(case.body))
            if case.guard:
                body = statements("if A:\n    BODY", at, A=self.visit(case.guard), BODY=body)
            # Names are bound only once the whole pattern has matched.
            for name in stored(at):
                captures[name] = self._fresh()
                body = self.block(statements(f"{name} = {captures[name]}", at)) + body
            body = self._pattern(at, subject, captures, body)
            result += statements(f"if {unmatched}:\n    BODY", at, BODY=body)
        return result

    def _pattern(self, at: Node, x: str, captures: dict[str, str], body: list[Node]) -> list[Node]:
        """Statements that run `body` if the variable `x` matches the pattern `at`."""

        def when(test: str, body: list[Node], **holes: Node) -> list[Node]:
            return statements(f"if {test}:\n    BODY", at, BODY=body, **holes)

        def part(pattern: Node, value: str, body: list[Node], **holes: Node) -> list[Node]:
            name = self._fresh()
            inner = self._pattern(pattern, name, captures, body)
            return statements(f"{name} = {value}", at, **holes) + inner

        if isinstance(at, gast.MatchValue):
            return when(f"{x} == A", body, A=at.value)
        if isinstance(at, gast.MatchSingleton):
            return when(f"{x} is {at.value}", body)
        if isinstance(at, (gast.MatchAs, gast.MatchStar)):
            body = (statements(f"{captures[at.name]} = {x}", at) if at.name else []) + body
            inner = getattr(at, "pattern", None)
            return self._pattern(inner, x, captures, body) if inner else body
        if isinstance(at, gast.MatchOr):
            hit = self._fresh()
            result = statements(f"{hit} = False", at)
            for option in at.patterns:
                found = statements(f"{hit} = True", at)
                result += when(f"not {hit}", self._pattern(option, x, captures, found))
            return result + when(hit, body)
        if isinstance(at, gast.MatchSequence):
            count = len(at.patterns)
            stars = [i for i, item in enumerate(at.patterns) if isinstance(item, gast.MatchStar)]
            for index, item in reversed(list(enumerate(at.patterns))):
                value = f"{x}[{index - count if stars and index > stars[0] else index}]"
                if index in stars:
                    value = f"{BUILTINS}.list({x})[{index} : {index + 1 - count or None}]"
                body = part(item, value, body)
            size = f"{BUILTINS}.len({x}) {'>=' if stars else '=='} {count - len(stars)}"
            return when(f"{_TESTS}.is_sequence({x}) and {size}", body)
        if isinstance(at, gast.MatchMapping):
            keys = self._fresh()
            if at.rest:
                rest = f"{{k: v for k, v in {x}.items() if k not in {keys}}}"
                body = statements(f"{captures[at.rest]} = {rest}", at) + body
            for index, item in reversed(list(enumerate(at.patterns))):
                body = when(f"{keys}[{index}] in {x}", part(item, f"{x}[{keys}[{index}]]", body))
            listed = statements(f"{keys} = A", at, A=gast.Tuple(at.keys, gast.Load()))
            return when(f"{_TESTS}.is_mapping({x})", listed + body)
        cls = self._fresh()
        for name, item in reversed(list(zip(at.kwd_attrs, at.kwd_patterns, strict=True))):
            where = f"({x}, {name!r})"
            body = when(
                f"{BUILTINS}.hasattr{where}", part(item, f"{BUILTINS}.getattr{where}", body)
            )
        for index, item in reversed(list(enumerate(at.patterns))):
            where = f"({x}, {cls}, {index})"
            inner = part(item, f"{_TESTS}.positional{where}", body)
            body = when(f"{_TESTS}.has_positional{where}", inner)
        tested = when(f"{BUILTINS}.isinstance({x}, {cls})", body)
        return statements(f"{cls} = A", at, A=at.cls) + tested


def _skippable_parts(node: Node) -> list[Node]:
    """The parts of an expression that only some examples may evaluate."""
    if isinstance(node, gast.BoolOp):
        return node.values[1:]  # type: ignore[no-any-return]
    if isinstance(node, gast.IfExp):
        return [node.body, node.orelse]
    if isinstance(node, gast.Compare):
        return node.comparators[1:]  # type: ignore[no-any-return]
    return [node] if isinstance(node, COMPREHENSIONS) else []
