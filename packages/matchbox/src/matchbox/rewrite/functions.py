"""From a function to its source tree, and from the rewritten tree back to a function."""

import __future__

import ast
import copy
import dis
import functools
import inspect
import linecache
import warnings
import weakref
from types import CellType, CodeType, FunctionType
from typing import Any, NamedTuple

import astor
import gast

from matchbox import flow
from matchbox.rewrite.statements import rewrite_function
from matchbox.rewrite.syntax import FLOW, Unsupported

__all__ = ["Unsupported", "rewritten", "source_of"]

_FLOW_CELL = CellType(flow)
_NAME = "_mb_function"
# By the id of the original code, which is slow to hash and may equal code in another file.
_CACHE: dict[tuple[int, bool], "_Compiled | Unsupported"] = {}


class _Compiled(NamedTuple):
    code: CodeType
    cells: tuple[int, ...]  # Where each free variable lies in the original's closure; -1 is ours.


def rewritten(function: FunctionType, guarded: bool = False) -> FunctionType:
    """The function with its control flow batched. It shares the original's closure.

    The `guarded` form is for a caller that may catch what only some examples raise.
    """
    known = _CACHE.get((id(function.__code__), guarded)) or _rewrite(function, guarded)
    if isinstance(known, Unsupported):
        raise Unsupported(str(known), known.line)
    cells = (*(function.__closure__ or ()), _FLOW_CELL)
    closure = tuple([cells[index] for index in known.cells])
    result = FunctionType(known.code, function.__globals__, None, function.__defaults__, closure)
    result.__kwdefaults__ = function.__kwdefaults__
    return result


def _rewrite(function: FunctionType, guarded: bool) -> _Compiled | Unsupported:
    original = function.__code__
    known: _Compiled | Unsupported
    try:
        code = _compile(*_rewritten_tree(function, guarded), original)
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
    tree, _ = _rewritten_tree(function, False)
    try:
        with warnings.catch_warnings(action="ignore"):
            text: str = astor.to_source(copy.deepcopy(tree))
        if ast.dump(ast.parse(text)) == ast.dump(ast.parse(ast.unparse(tree))):
            return text
    except (AttributeError, AssertionError, SyntaxError, TypeError):
        pass  # astor does not know newer syntax.
    return ast.unparse(tree) + "\n"


@functools.lru_cache(maxsize=16)
def _parse(text: str) -> ast.Module:
    with warnings.catch_warnings(action="ignore"):  # Python gave them when it read the file.
        return ast.parse(text)


def _candidates(node: ast.AST, code: CodeType, owner: str | None = None) -> Any:
    """The definitions that start where the code does, each with its enclosing class."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.Lambda) and code.co_name == "<lambda>":
            if child.lineno == code.co_firstlineno:
                blank: Any = ast.parse("def function(): return").body[0]
                for part in (blank, blank.body[0]):
                    ast.copy_location(part, child)
                blank.args, blank.body[0].value = child.args, child.body
                yield blank, owner
        elif isinstance(child, ast.FunctionDef) and child.name == code.co_name:  # noqa: SIM102
            if (
                min([child.lineno, *(d.lineno for d in child.decorator_list)])
                == code.co_firstlineno
            ):
                yield child, owner
        yield from _candidates(
            child, code, child.name if isinstance(child, ast.ClassDef) else owner
        )


def _rewritten_tree(function: FunctionType, guarded: bool) -> tuple[ast.FunctionDef, str | None]:
    code = function.__code__
    if code.co_flags & (inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR):
        raise Unsupported("An async function cannot be batched. Use def.", code.co_firstlineno)
    found = _find(function)
    if found is None:
        linecache.checkcache(code.co_filename)  # The module may have been reloaded.
        found = _find(function)
    if found is None:
        raise Unsupported(
            f"Python has no source for {code.co_name}, or the file has changed since it was "
            "imported. Define the function in a file or a notebook cell, and import it afresh.",
            code.co_firstlineno,
        )
    tree = gast.ast_to_gast(found[0])
    rewrite_function(tree, guarded)
    return ast.fix_missing_locations(gast.gast_to_ast(tree)), found[1]


def _find(function: FunctionType) -> tuple[ast.FunctionDef, str | None] | None:
    code = function.__code__
    try:
        module = _parse("".join(linecache.getlines(code.co_filename, function.__globals__)))
    except SyntaxError:
        return None
    matches = []
    for definition, owner in _candidates(module, code):
        # The function object already has what its header computed.
        tree = copy.deepcopy(definition)
        tree.decorator_list, tree.returns, tree.type_params = [], None, []
        tree.args.defaults, tree.args.kw_defaults = [], [None] * len(tree.args.kwonlyargs)
        for node in ast.walk(tree.args):
            if isinstance(node, ast.arg):
                node.annotation = None
        # pytest compiles its own version of each assert, so there is nothing to compare with.
        altered = any(name.startswith("@py") for name in (*code.co_names, *code.co_varnames))
        if altered or _fingerprint(_compile(tree, owner, code)) == _fingerprint(code):
            matches.append((tree, owner))
    return matches[0] if len({ast.dump(tree) for tree, _ in matches}) == 1 else None


def _fingerprint(code: CodeType) -> Any:
    """Enough of the code to notice that its source is no longer what was compiled."""
    kinds = ("BINARY_OP", "COMPARE_OP", "LOAD_CONST", "LOAD_SMALL_INT", "RETURN_CONST")
    values = [op.argval for op in dis.get_instructions(code) if op.opname in kinds]
    numbers = [repr(value) for value in values if isinstance(value, (int, float))]
    return set(code.co_names), numbers, code.co_varnames


def _compile(tree: ast.FunctionDef, owner: str | None, original: CodeType) -> CodeType:
    """Compile a definition inside scopes like its own: same free variables, same class."""
    free = [name for name in original.co_freevars if name != "__class__"]
    # Leading underscores are ignored when names are mangled, and keep the class's name free.
    inner = f"class ___{owner}: pass" if owner else "pass"
    module: Any = ast.parse(f"def outer({', '.join([FLOW, *free])}):\n    {inner}")
    scope = module.body[0].body[0] if owner else module.body[0]
    scope.body = [copy.copy(tree)]
    scope.body[0].name = _NAME
    lazy = original.co_flags & __future__.annotations.compiler_flag
    with warnings.catch_warnings(action="ignore"):
        code: CodeType = compile(module, original.co_filename, "exec", lazy, dont_inherit=True)
    while code.co_name != _NAME:
        code = next(c for c in code.co_consts if isinstance(c, CodeType))
    return code.replace(co_name=original.co_name, co_qualname=original.co_qualname)
