"""From a function to its rewritten tree, and from that back to a function."""

import ast
import copy
import inspect
import os
import threading
import weakref
from types import CellType, CodeType, FunctionType
from typing import Any, NamedTuple

import astor
import gast

from matchbox import flow
from matchbox.rewrite.sources import compiled, definition, keep_source, quiet, relabelled
from matchbox.rewrite.statements import rewrite_function
from matchbox.rewrite.syntax import FLOW, FRAME, Unsupported

_ONLY_FLOW = (CellType(flow),)
# By the id of the original code, which is slow to hash and may equal code in another file.
_CACHE: dict[tuple[int, bool], "_Compiled | Unsupported"] = {}
_LOCK = threading.RLock()  # In some releases of Python, two threads cannot parse at once.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_LOCK.acquire, after_in_parent=_LOCK.release, after_in_child=_LOCK.release
    )


class _Compiled(NamedTuple):
    code: CodeType
    cells: tuple[int, ...]  # Where each free variable lies in the original's closure; -1 is ours.


def prepare(function: FunctionType) -> None:
    """Make the checks that need no parsing, and keep the source for the first call."""
    _check_kind(function.__code__)
    keep_source(function)


def rewritten(function: FunctionType, guarded: bool = False) -> FunctionType:
    """The function with its control flow batched. It shares the original's closure.

    The `guarded` form is for a caller that may catch what only some examples raise.
    """
    key = id(function.__code__), guarded
    known = _CACHE.get(key)
    if known is None:
        with _LOCK:
            known = _CACHE.get(key) or _rewrite(function, guarded)
    if isinstance(known, Unsupported):
        raise Unsupported(str(known), known.line)
    (code, order), cells = known, function.__closure__
    closure = (
        _ONLY_FLOW[: len(order)]
        if cells is None
        else tuple(map((cells + _ONLY_FLOW).__getitem__, order))
    )
    result = FunctionType(code, function.__globals__, None, function.__defaults__, closure)
    result.__kwdefaults__ = function.__kwdefaults__
    return result


def _rewrite(function: FunctionType, guarded: bool) -> _Compiled | Unsupported:
    original = function.__code__
    known: _Compiled | Unsupported
    try:
        tree, owner = _rewritten_tree(function, guarded)
        _hide_guards(tree)
        code = relabelled(compiled(tree, owner, original), original)
        cells = [-1 if n == FLOW else original.co_freevars.index(n) for n in code.co_freevars]
        known = _Compiled(code, tuple(cells))
    except Unsupported as error:
        known = Unsupported(str(error), error.line)  # Without the traceback, which holds frames.
    except SyntaxError as error:  # Python limits how deep blocks nest, and we add some.
        message = f"{original.co_name} cannot be batched: {error.msg}. Split it into functions."
        known = Unsupported(message, error.lineno or original.co_firstlineno)
    weakref.finalize(original, _CACHE.pop, (id(original), guarded), None)
    _CACHE[id(original), guarded] = known
    return known


def source_of(function: FunctionType) -> str:
    with _LOCK, quiet():
        tree, _ = _rewritten_tree(function, False)
        try:
            text: str = astor.to_source(copy.deepcopy(tree))
            if ast.dump(ast.parse(text)) == ast.dump(ast.parse(ast.unparse(tree))):
                return text
        except (AttributeError, AssertionError, SyntaxError, TypeError):
            pass  # astor does not know newer syntax.
        return ast.unparse(tree) + "\n"


def _check_kind(code: CodeType) -> None:
    if code.co_flags & (inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR):
        raise Unsupported("An async function cannot be batched. Use def.", code.co_firstlineno)
    if code.co_flags & inspect.CO_GENERATOR:
        raise Unsupported("A generator cannot be batched. Return a list.", code.co_firstlineno)


def _rewritten_tree(function: FunctionType, guarded: bool) -> tuple[ast.FunctionDef, str | None]:
    _check_kind(function.__code__)
    original, owner = definition(function)
    tree = gast.ast_to_gast(original)
    rewrite_function(tree, guarded, set(function.__code__.co_freevars) - {"__class__", FLOW})
    return ast.fix_missing_locations(gast.gast_to_ast(tree)), owner


def _hide_guards(tree: ast.AST) -> None:
    """Take `if _mb_frame.live` off its line, or tracers would report lines that nobody reached."""
    for node in ast.walk(tree):
        test: Any = node.test if isinstance(node, ast.If) else None
        if getattr(test, "attr", None) == "live" and getattr(test.value, "id", None) == FRAME:
            parts: list[Any] = [node, test, test.value]
            for part in parts:
                part.lineno = part.end_lineno = part.col_offset = part.end_col_offset = -1
