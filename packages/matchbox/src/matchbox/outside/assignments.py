"""What the user's code says about an assignment, where running it does not show that."""

import ast
import dis
import functools
import linecache
import sys
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

from torch import nn

from matchbox.errors import is_library

_SUMS = (ast.Add, ast.Sub)


def have_read(name: str, module: Any = None) -> bool:
    """For code that is not rewritten: whether a read of this name precedes the running statement.

    It looks in the innermost function of the user's, and in the module's methods that called it.
    """
    frame: FrameType | None = sys._getframe()
    innermost = True
    while frame is not None:
        code = frame.f_code
        if not is_library(code.co_filename):
            if not innermost and not _is_method_of(module, frame):
                return False
            if _first_read(code, name) < frame.f_lasti:
                return True
            innermost = False
        frame = frame.f_back
    return False


def place_of(value: Any) -> tuple[int, str] | None:
    """The id of the running module that holds a value, and the name of the attribute."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and is_library(frame.f_code.co_filename):
        frame = frame.f_back
    module = (
        frame.f_locals.get(frame.f_code.co_varnames[0])
        if frame and frame.f_code.co_argcount
        else None
    )
    if not isinstance(module, nn.Module):
        return None
    members = [*module.named_buffers(recurse=False), *vars(module).items()]
    return next(((id(module), name) for name, own in members if own is value), None)


def _is_method_of(module: Any, frame: FrameType) -> bool:
    code = frame.f_code
    given = module is not None and code.co_argcount > 0
    return given and frame.f_locals.get(code.co_varnames[0]) is module


@functools.lru_cache(maxsize=256)
def _first_read(code: CodeType, name: str) -> float:
    ops = list(dis.get_instructions(code))
    for index, op in enumerate(ops):
        if op.argval == name and (
            op.opname in ("LOAD_ATTR", "LOAD_GLOBAL", "LOAD_DEREF")
            or any(before.argval in ("hasattr", "getattr") for before in ops[index - 2 : index])
        ):
            return op.offset
    return float("inf")


@functools.lru_cache(maxsize=256)
def adds_to_itself(place: str, name: str) -> bool | None:
    """Whether `file:line` adds to the old value of a target so named. None without source."""
    filename, _, line = place.rpartition(":")
    try:
        tree = ast.parse("".join(linecache.getlines(filename)))
    except SyntaxError:
        return None
    around = [
        node
        for node in ast.walk(tree)
        if isinstance(node, ast.stmt) and node.lineno <= int(line) <= (node.end_lineno or 0)
    ]
    scopes = [node for node in around if isinstance(node, ast.FunctionDef)]
    if not scopes:
        return False if around else None
    assigned = list(_assignments(scopes[-1]))
    here = [pair for node in around if not hasattr(node, "body") for pair in _assignments(node)]
    for target, value in (pair for pair in here if pair[0].endswith(name)):
        sums = (x for x in _parts(value, assigned) if isinstance(getattr(x, "op", None), _SUMS))
        if any(ast.unparse(x) == target for own in sums for x in _parts(own, assigned, True)):
            return True
    return False


def _assignments(tree: ast.AST) -> Iterator[tuple[str, ast.AST]]:
    for node in ast.walk(tree):
        if isinstance(node, ast.AugAssign):
            yield ast.unparse(node.target), ast.BinOp(node.target, node.op, node.value)
        elif isinstance(node, (ast.Assign, ast.AnnAssign, ast.NamedExpr)) and node.value:
            for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                items = getattr(target, "elts", [target])
                values = getattr(node.value, "elts", ())
                values = values if len(values) == len(items) else [node.value] * len(items)
                yield from zip(map(ast.unparse, items), values, strict=True)
        elif isinstance(node, ast.Call) and ast.unparse(node.func) == "setattr" and node.args[2:]:
            owner, name, value = node.args[:3]
            yield f"{ast.unparse(owner)}.{getattr(name, 'value', '')}", value


def _parts(
    value: ast.AST, assigned: list[tuple[str, ast.AST]], terms: bool = False
) -> Iterator[ast.AST]:
    """The nodes of an expression and of its variables' values, or only the terms of a sum."""
    waiting, seen = [value], set()
    while waiting:
        yield (node := waiting.pop())
        if isinstance(node, ast.Name) and node.id not in seen:
            seen.add(node.id)
            waiting += [own for name, own in assigned if name == node.id]
        elif not terms or isinstance(getattr(node, "op", None), _SUMS):
            waiting += (x for x in ast.iter_child_nodes(node) if isinstance(x, ast.expr))
