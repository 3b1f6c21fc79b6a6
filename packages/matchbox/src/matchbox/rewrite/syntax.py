"""Small tools for reading and building trees."""

from collections.abc import Iterator
from typing import Any

import gast

from matchbox.raising import FLOW as FLOW

Node = Any
FRAME = "_mb_frame"
FUNCTIONS = (gast.FunctionDef, gast.AsyncFunctionDef, gast.Lambda)
SCOPES = (*FUNCTIONS, gast.ClassDef)
COMPREHENSIONS = (gast.ListComp, gast.SetComp, gast.DictComp, gast.GeneratorExp)
TRIES = (gast.Try, gast.TryStar)


class Unsupported(Exception):
    """A function cannot be rewritten. The message says why, and what to do."""

    def __init__(self, message: str, line: int) -> None:
        super().__init__(message)
        self.line = line


class _Fill(gast.NodeTransformer):  # type: ignore[misc]
    def __init__(self, holes: dict[str, Any]) -> None:
        self.holes = holes

    def visit_Name(self, node: Node) -> Node:
        return self.holes.get(node.id, node)

    def visit_Expr(self, node: Node) -> Node:
        if isinstance(node.value, gast.Name) and isinstance(self.holes.get(node.value.id), list):
            return self.holes[node.value.id] or gast.copy_location(gast.Pass(), node)
        return self.generic_visit(node)


def statements(template: str, at: Node, **holes: Any) -> list[Node]:
    """Parse a template, put it on the line of `at`, and replace the names in `holes`."""
    tree = gast.parse(template)
    for node in gast.walk(tree):
        if "lineno" in node._attributes:
            node.lineno = node.end_lineno = at.lineno
            node.col_offset = at.col_offset
            node.end_col_offset = at.end_col_offset if at.end_lineno == at.lineno else at.col_offset
    return _Fill(holes).visit(tree).body  # type: ignore[no-any-return]


def expression(template: str, at: Node, **holes: Any) -> Node:
    return statements(template, at, **holes)[0].value


def walk(node: Node, stop: tuple[type, ...] = SCOPES) -> Iterator[Node]:
    """A node, or a list of them, and all below, without entering those of the kinds `stop`."""
    for child in node if isinstance(node, list) else [node]:
        yield child
        if not isinstance(child, stop):
            yield from walk(list(gast.iter_child_nodes(child)), stop)


def contains(node: Node, kinds: Any, stop: tuple[type, ...] = SCOPES) -> bool:
    return any(isinstance(child, kinds) for child in walk(node, stop))


def loaded(node: Node) -> set[str]:
    """The names that may be read, here or in nested scopes."""
    names = set()
    for child in walk(node, ()):
        if isinstance(child, gast.Name) and isinstance(child.ctx, (gast.Load, gast.Del)):
            names.add(child.id)
        elif isinstance(child, gast.AugAssign) and isinstance(child.target, gast.Name):
            names.add(child.target.id)
    return names


def stored(node: Node) -> set[str]:
    """The names that may be bound in this scope."""
    names = set()
    for child in walk(node, (*SCOPES, *COMPREHENSIONS)):
        if isinstance(child, gast.Name) and isinstance(child.ctx, (gast.Store, gast.Del)):
            names.add(child.id)
        elif isinstance(child, COMPREHENSIONS):
            names |= {n.target.id for n in walk(child) if isinstance(n, gast.NamedExpr)}
        elif isinstance(child, gast.alias):
            names.add(child.asname or child.name.partition(".")[0])
        elif isinstance(child, gast.MatchMapping):
            names.add(child.rest)
        elif isinstance(child, (gast.FunctionDef, gast.ClassDef, gast.MatchAs, gast.MatchStar)):
            names.add(child.name)
    return names - {None}
