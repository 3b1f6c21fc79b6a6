"""Small tools for reading and building trees."""

import functools
from collections.abc import Iterator
from typing import Any

import gast

from matchbox.state.raising import FLOW as FLOW

Node = Any
FRAME = "_mb_frame"
BUILTINS = f"{FLOW}.builtins"  # The user's variables may hide their own names.
FUNCTIONS = (gast.FunctionDef, gast.AsyncFunctionDef, gast.Lambda)
SCOPES = (*FUNCTIONS, gast.ClassDef)
COMPREHENSIONS = (gast.ListComp, gast.SetComp, gast.DictComp, gast.GeneratorExp)
TRIES = (gast.Try, gast.TryStar)


class Unsupported(Exception):
    """A function cannot be rewritten. The message says why, and what to do."""

    def __init__(self, message: str, line: int) -> None:
        super().__init__(message)
        self.line = line


_parsed = functools.lru_cache(maxsize=1024)(gast.parse)


def _filled(node: Any, place: dict[str, int], holes: dict[str, Any]) -> Any:
    """A copy of part of a template."""
    if type(node) is list:
        items: list[Any] = []
        for item in node:
            name = getattr(item.value, "id", "") if isinstance(item, gast.Expr) else ""
            block = holes.get(name)
            if isinstance(block, list):
                items += block or _filled([gast.Pass()], place, holes)
            else:
                items.append(_filled(item, place, holes))
        return items
    if not isinstance(node, gast.AST):
        return node
    if type(node) is gast.Name and node.id in holes:
        return holes[node.id]
    copy = type(node)(*(_filled(getattr(node, field), place, holes) for field in node._fields))
    if "lineno" in node._attributes:
        vars(copy).update(place)
    return copy


def statements(template: str, at: Node, **holes: Any) -> list[Node]:
    """Parse a template, put it on the line of `at`, and replace the names in `holes`."""
    end = at.end_col_offset if at.end_lineno == at.lineno else at.col_offset
    place = {"lineno": at.lineno, "end_lineno": at.lineno}
    place |= {"col_offset": at.col_offset, "end_col_offset": end}
    return _filled(_parsed(template).body, place, holes)  # type: ignore[no-any-return]


def expression(template: str, at: Node, **holes: Any) -> Node:
    return statements(template, at, **holes)[0].value


def walk(node: Node, stop: tuple[type, ...] = SCOPES) -> Iterator[Node]:
    """A node, or a list of them, and all below, without entering those of the kinds `stop`."""
    stack = [node]
    while stack:
        child = stack.pop()
        if type(child) is list:
            stack += child[::-1]
        elif isinstance(child, gast.AST):
            yield child
            if not isinstance(child, stop):
                stack += [getattr(child, field, None) for field in child._fields[::-1]]


def contains(node: Node, kinds: Any, stop: tuple[type, ...] = SCOPES) -> bool:
    return any(isinstance(child, kinds) for child in walk(node, stop))


def loaded(node: Node) -> set[str]:
    """The variables of this scope or an outer one that may be read, here or in nested scopes."""
    names = set()
    for child in walk(node, (gast.Lambda, *COMPREHENSIONS)):
        if isinstance(child, gast.Lambda):
            names |= loaded(child.args) | (loaded(child.body) - parameters(child))
        elif isinstance(child, COMPREHENSIONS):
            inside = loaded(list(gast.iter_child_nodes(child)))
            own = stored([clause.target for clause in child.generators])
            names |= loaded(child.generators[0].iter) | (inside - own)
        elif isinstance(child, gast.Name) and isinstance(child.ctx, (gast.Load, gast.Del)):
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


def parameters(function: Node) -> set[str]:
    own = function.args
    every = [*own.posonlyargs, *own.args, own.vararg, *own.kwonlyargs, own.kwarg]
    return {node.id for node in every if node}
