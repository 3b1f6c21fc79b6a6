"""Find the definition that a function was compiled from, and compile one in its place."""

import __future__

import ast
import copy
import functools
import linecache
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import CodeType, FunctionType
from typing import Any

from matchbox.flow import bytecode
from matchbox.rewrite.syntax import FLOW, Unsupported

_NAME = "_mb_function"
_ATTRIBUTE = "_matchbox_source"
_FILE = "<matchbox>"
_QUIET: Any = ("ignore", None, Warning, re.compile(f"{_FILE}|astor"), 0)
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.expr)
# Each file as it was when one of its functions was decorated, since it may be edited later.
_KEPT: dict[str, list[list[str]]] = {}


@contextmanager
def quiet() -> Iterator[None]:
    """Hide the warnings that Python gave when it first read the source, and astor's own.

    `catch_warnings` would hide those of other threads too, and could undo their filters.
    """
    filters: Any = warnings.filters
    filters.insert(0, _QUIET)
    try:
        yield
    finally:
        with suppress(ValueError):
            filters.remove(_QUIET)


def keep_source(function: FunctionType) -> None:
    """Hold on to a function's file until it is needed. Raises if there is none."""
    kept = _KEPT.setdefault(function.__code__.co_filename, [])
    versions = list(filter(None, _versions(function)))
    if not versions and not kept:
        raise _missing(function.__code__)
    kept += [lines for lines in versions if lines not in kept]
    function.__dict__[_ATTRIBUTE] = kept  # cloudpickle sends a function without its file.


def _versions(function: FunctionType) -> Iterator[list[str]]:
    """The texts that may hold a function's definition."""
    code = function.__code__
    lines = linecache.getlines(code.co_filename, function.__globals__)
    yield lines
    linecache.checkcache(code.co_filename)  # The module may have been reloaded.
    if (fresh := linecache.getlines(code.co_filename, function.__globals__)) is not lines:
        yield fresh
    if hasattr(linecache, "_getlines_from_code"):  # Where newer Pythons keep the prompt's input.
        yield linecache._getlines_from_code(code)
    if code.co_filename.startswith("<timed ") and "IPython" in sys.modules:
        yield from _timed_cells(sys.modules["IPython"].get_ipython())


def _timed_cells(shell: Any) -> Iterator[list[str]]:
    """IPython keeps the body of a `%%time` cell only in its history."""
    for cell in reversed(shell.history_manager.input_hist_raw if shell else ()):
        magic, _, body = cell.lstrip().partition("\n")
        if magic.startswith("%%time"):
            yield shell.transform_cell(body).splitlines(keepends=True)


def _missing(code: CodeType) -> Unsupported:
    return Unsupported(
        f"Python has no source for {code.co_name}, as happens with exec, standard input, a .pyc "
        "file alone, and before Python 3.13 with python -c and the plain prompt. Define the "
        "function in a .py file, in IPython or in a notebook.",
        code.co_firstlineno,
    )


def definition(function: FunctionType) -> tuple[ast.FunctionDef, str | None]:
    """A function's tree without its header's expressions, and the name of the class around it."""
    code = function.__code__
    kept = _KEPT.get(code.co_filename) or function.__dict__.get(_ATTRIBUTE, [])
    versions = [lines for lines in (*_versions(function), *reversed(kept)) if lines]
    for lines in versions:
        index, imported = _parse("".join(lines))
        for node, owner in index.get((code.co_name, code.co_firstlineno), ()):
            tree = _bare(node)
            # A call compiles differently on an imported name, unless IPython ran the import apart.
            for names in (imported, ()):
                with suppress(SyntaxError):
                    if _same(code, compiled(tree, owner, code, names)):
                        return _as_def(tree), owner
    if not versions:
        raise _missing(code)
    raise Unsupported(
        f"Python has no source for {code.co_name}, or the file has changed since it was "
        "imported. Define the function in a file or a notebook cell, and import it afresh.",
        code.co_firstlineno,
    )


@functools.lru_cache(maxsize=16)
def _parse(text: str) -> tuple[dict[tuple[str, int], list[Any]], tuple[str, ...]]:
    """A file's functions and their classes, by name and first line, and the names it imports."""
    index: dict[tuple[str, int], list[Any]] = {}
    imported = set()
    try:
        with quiet():
            pending: list[tuple[Any, str | None, bool]] = [(ast.parse(text, _FILE), None, True)]
    except SyntaxError:
        return {}, ()
    while pending:
        node, owner, top = pending.pop()
        if isinstance(node, (ast.Lambda, ast.FunctionDef)):
            line = min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))
            index.setdefault((getattr(node, "name", "<lambda>"), line), []).append((node, owner))
        elif isinstance(node, ast.alias) and top and node.name != "*":
            imported.add(node.asname or node.name.partition(".")[0])
        owner = node.name if isinstance(node, ast.ClassDef) else owner
        top = top and not isinstance(node, _SCOPES)
        pending += [(child, owner, top) for child in ast.iter_child_nodes(node)]
    return index, tuple(imported)


def _bare(node: Any) -> Any:
    """A definition without decorators, defaults and annotations, which have been evaluated."""
    tree = copy.copy(node)
    tree.decorator_list, tree.returns, tree.type_params = [], None, []
    tree.args = copy.deepcopy(node.args)
    tree.args.defaults, tree.args.kw_defaults = [], [None] * len(tree.args.kwonlyargs)
    for part in ast.walk(tree.args):
        if isinstance(part, ast.arg):
            part.annotation = None
    return tree


def _as_def(tree: Any) -> ast.FunctionDef:
    if isinstance(tree, ast.FunctionDef):
        return tree
    blank: Any = ast.parse("def function(): return").body[0]
    for part in (blank, blank.body[0]):
        ast.copy_location(part, tree)
    blank.args, blank.body[0].value = tree.args, tree.body
    return blank  # type: ignore[no-any-return]


def _same(original: CodeType, again: CodeType) -> bool:
    """Whether two pieces of code do the same, so that an edited file is never run unasked."""
    if any(name.startswith("@py") for name in (*original.co_names, *original.co_varnames)):
        return True  # pytest compiles its own version of each assert.
    steps = [bytecode.instructions(code) for code in (original, again)]
    if original.co_varnames != again.co_varnames or len(steps[0]) != len(steps[1]):
        return False
    for (op, a), (other, b) in zip(*steps, strict=True):
        if isinstance(a, CodeType) and isinstance(b, CodeType):
            same = _same(a, b)
        else:  # The qualified name of an inner class starts with ours.
            same = type(a) is type(b) and (a == b or repr(a) == repr(b) or _NAME in repr(b))
        if op != other or not same:
            return False
    return True


def compiled(
    tree: Any, owner: str | None, original: CodeType, imported: tuple[str, ...] = ()
) -> CodeType:
    """Compile a definition inside scopes like its own: same free variables, same class."""
    free = [name for name in original.co_freevars if name != "__class__" or not owner]
    # Leading underscores are ignored when names are mangled, and keep the class's name free.
    inner = f"class ___{owner}: pass" if owner else "pass"
    imports = f"import {', '.join(imported)}" if imported else ""
    module: Any = ast.parse(f"def outer({', '.join([FLOW, *free])}):\n    {inner}\n{imports}")
    scope = module.body[0].body[0] if owner else module.body[0]
    if isinstance(tree, ast.Lambda):
        scope.body = [ast.copy_location(ast.Expr(tree), tree)]
    else:
        scope.body = [copy.copy(tree)]
        scope.body[0].name = _NAME
    lazy = original.co_flags & __future__.annotations.compiler_flag
    with quiet():
        code: CodeType = compile(module, _FILE, "exec", lazy, dont_inherit=True)
    while code.co_name not in (_NAME, "<lambda>"):
        code = next(c for c in code.co_consts if isinstance(c, CodeType))
    return code


def relabelled(code: CodeType, original: CodeType) -> CodeType:
    """Give compiled code, and the functions within it, the original's file and names."""

    def relabel(part: Any) -> Any:
        if not isinstance(part, CodeType):
            return part
        return part.replace(
            co_filename=original.co_filename,
            co_qualname=original.co_qualname + part.co_qualname.removeprefix(code.co_qualname),
            co_consts=tuple(map(relabel, part.co_consts)),
        )

    return relabel(code).replace(co_name=original.co_name)  # type: ignore[no-any-return]
