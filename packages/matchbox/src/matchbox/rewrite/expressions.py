"""Rewrite the expressions that Python gives a type no way to override."""

from collections.abc import Container
from typing import Any

import gast

from matchbox.rewrite.captures import LATEST, captured, detach, enclosed
from matchbox.rewrite.deferral import is_emit, weight
from matchbox.rewrite.syntax import (
    BUILTINS,
    FLOW,
    Node,
    expression,
    loaded,
    statements,
    stored,
    walk,
)

_NEED_THEIR_FRAME = {"locals", "globals", "vars", "dir", "eval", "exec", "breakpoint"}
_LISTINGS = {"locals", "vars", "dir"}
_OPERATORS = {"Mult": "mul", "MatMult": "matmul", "Div": "truediv", "USub": "neg", "UAdd": "pos"}


def _deferrable(nodes: list[Node]) -> bool:
    """Whether these mean the same inside a lambda. If not, they run as plain Python."""
    return not any(
        isinstance(node, gast.NamedExpr)
        or (isinstance(node, gast.Name) and node.id in _NEED_THEIR_FRAME)
        for node in walk(nodes)
    )


def _is_cell(node: Node) -> bool:
    """Whether this is `Cell(...)`, its `.value` or its `.assign(...)`, which take any value."""
    while isinstance(node, (gast.Call, gast.Attribute)):
        if isinstance(node, gast.Attribute) and getattr(node.value, "id", None) == FLOW:
            return bool(node.attr == "Cell")
        if isinstance(node, gast.Attribute) and node.attr not in ("value", "assign"):
            return False
        node = node.func if isinstance(node, gast.Call) else node.value
    return False


def _is_ours(node: Node) -> bool:
    while isinstance(node, gast.Attribute) and not _is_cell(node):
        node = node.value
    return getattr(node, "id", None) == FLOW or _is_cell(node)


def _has_star(items: list[Node]) -> bool:
    return any(isinstance(item, gast.Starred) for item in items)


def _joined(kind: str, items: list[Node], at: Node) -> Node:
    """A display with stars in it. Each iterable is read before the next item is computed."""
    if kind == "tuple" and len(items) == 1:
        return expression(f"{FLOW}.unpacking.starred(A)", at, A=items[0].value)
    call = expression(f"{FLOW}.unpacking.join_starred({kind!r})", at)
    for item in items:
        starred = isinstance(item, gast.Starred)
        template = f"{FLOW}.unpacking.items_of(A)" if starred else "(A,)"
        item = _key(item, at)
        call.args.append(expression(template, at, A=item.value if starred else item))
    return call


def _key(key: Node, at: Node) -> Node:
    """What stands between brackets, as an ordinary expression."""
    if isinstance(key, gast.Tuple):
        key.elts = [_key(item, at) for item in key.elts]
    if not isinstance(key, gast.Slice):
        return key
    a, b, c = (part or expression("None", at) for part in (key.lower, key.upper, key.step))
    return expression(f"{BUILTINS}.slice(A, B, C)", at, A=a, B=b, C=c)


def pattern(target: Node, unread: Container[str] = ()) -> Any:
    """The nesting of a target, for `unpack_for`. Each star is removed from the target."""
    if not isinstance(target, (gast.Tuple, gast.List)):
        return 0 if getattr(target, "id", "") in unread else None
    shape = tuple("*" if isinstance(x, gast.Starred) else pattern(x, unread) for x in target.elts)
    target.elts = [x.value if isinstance(x, gast.Starred) else x for x in target.elts]
    return shape


def _is_starred(target: Node) -> bool:
    nested = isinstance(target, (gast.Tuple, gast.List)) and any(map(_is_starred, target.elts))
    return nested or isinstance(target, gast.Starred)


def _weight(comprehension: Node) -> int:
    """That of the work for an item. It is 0 if closures share the variable, which bars a fork."""
    first, *rest = comprehension.generators
    shared = LATEST in loaded([clause.target for clause in comprehension.generators])
    return 0 if shared else weight([comprehension.elt, first.ifs, rest])


def _operator(node: Node) -> str:
    """Its name in the module `operator`."""
    name = type(node.op).__name__
    return _OPERATORS.get(name, name.lower().removeprefix("bit"))


def _operand(node: Node, right: Node, in_place: bool) -> Node:
    """The right side of an operator, watched if it may be a set."""
    sets = isinstance(node.op, (gast.BitAnd, gast.BitOr, gast.BitXor, gast.Sub))
    if not sets or isinstance(right, gast.Constant):
        return right
    return expression(f"{FLOW}.set_operand(A{', True' * in_place})", node, A=right)


class Expressions(gast.NodeTransformer):  # type: ignore[misc]
    """Nested functions and classes are left alone; they are rewritten if they are called."""

    def __init__(self, doubtful: set[str], free: set[str]) -> None:
        self._doubtful = doubtful  # Variables that may be read before they are assigned.
        self._free = free  # Those of enclosing functions, which may be too.
        self._callees: set[Node] = set()
        self.may_fork = True
        self.made_early: dict[Node, str] = {}  # Calls, each with the template that has its result.

    def visit_ClassDef(self, node: Node) -> Node:
        return node

    def visit_Lambda(self, node: Node) -> Node:
        for defaults in (node.args.defaults, node.args.kw_defaults):
            defaults[:] = [default and self.visit(default) for default in defaults]
        return node

    visit_FunctionDef = visit_AsyncFunctionDef = visit_Lambda

    def visit_Name(self, node: Node) -> Node:
        if node.id in self._free and isinstance(node.ctx, gast.Load) and node not in self._callees:
            return expression(f"{FLOW}.require_bound(A, {node.id!r}, True)", node, A=node)
        if node.id in self._doubtful and isinstance(node.ctx, gast.Load):
            return expression(f"{FLOW}.require_bound(A, {node.id!r})", node, A=node)
        return node

    def visit_AnnAssign(self, node: Node) -> Node:
        if node.value is None:
            return node
        return self.visit(gast.copy_location(gast.Assign([node.target], node.value, None), node))

    def visit_Expr(self, node: Node) -> Node:
        """An attribute that is only read, perhaps to see whether it raises."""
        probes = isinstance(node.value, gast.Attribute)
        self.generic_visit(node)
        if probes:
            node.value = expression(f"{FLOW}.attributes.require_present(A)", node, A=node.value)
        return node

    visit_Return = visit_Expr

    def visit_Assign(self, node: Node) -> Node:
        self.visit_Expr(node)
        target = node.targets[0]
        unpacks = isinstance(target, (gast.Tuple, gast.List)) and type(node.value) is not gast.Tuple
        if len(node.targets) == 1 and (unpacks or _is_starred(target)):
            template = f"{FLOW}.unpacking.unpack_for(A, {pattern(node.targets[0])})"
            node.value = expression(template, node, A=node.value)
        return node

    def visit_JoinedStr(self, node: Node) -> Node:
        call = expression(f"{FLOW}.strings.join_strings()", node)
        for part in node.values:
            if isinstance(part, gast.FormattedValue):
                spec = self.visit(part.format_spec) if part.format_spec else expression("''", node)
                template = f"{FLOW}.strings.format_field(A, {part.conversion}, B)"
                part = expression(template, node, A=self.visit(part.value), B=spec)
            call.args.append(part)
        return call

    def visit_Call(self, node: Node) -> Node:
        if node in self.made_early:
            template = self.made_early.pop(node)
            return expression(template, node, CALL=self.visit(node))
        if is_emit(node):
            node.args[1] = self.visit(node.args[1])
            return node
        name = node.func.id if isinstance(node.func, gast.Name) else None
        is_test = name in ("any", "all") and [*map(type, node.args + node.keywords)] == [
            gast.GeneratorExp
        ]
        self._callees.add(node.func)
        self.generic_visit(node)
        if is_test:
            return expression(f"{FLOW}.test_generator(F, A)", node, F=node.func, A=node.args[0])
        has_one_argument = len(node.args) == 1 and not _has_star(node.args)
        if name in ("vars", "dir") and has_one_argument:
            node.args = [node.func, *node.args]
            node.func = expression(f"{FLOW}.attributes.list_attributes", node)
            return node
        if name in _LISTINGS and not node.args:
            if name == "dir":
                node.func = expression(f"{BUILTINS}.locals", node)
            variables = expression(f"{FLOW}.variables.user_locals(A)", node, A=node)
            template = f"{FLOW}.call({BUILTINS}.sorted, A)" if name == "dir" else "A"
            return expression(template, node, A=variables)
        if name == "eval" and has_one_argument and not node.keywords:
            scopes = f"{BUILTINS}.globals(), {FLOW}.variables.user_locals({BUILTINS}.locals())"
            node.args += expression(scopes, node).elts
        if name in ("eval", "exec", "breakpoint"):
            node.func = expression(f"{FLOW}.variables.unguarded(A)", node, A=node.func)
        if name not in _NEED_THEIR_FRAME and name != "super" and not _is_cell(node):
            starred = _has_star(node.args)
            node.args = [
                node.func,
                *([_joined("tuple", node.args, node)] if starred else node.args),
            ]
            node.func = expression(
                f"{FLOW}.{'unpacking.call_starred' if starred else 'call'}", node
            )
        return node

    def condition(self, node: Node) -> Node:
        """The test of an `if` or `while`, whose value nobody sees."""
        if not isinstance(node, gast.BoolOp) or not _deferrable(node.values[1:]):
            return self.visit(node)
        *values, result = map(self.condition, node.values)
        template = f"{FLOW}.short_circuit({isinstance(node.op, gast.Or)}, A, lambda: B)"
        for value in reversed(values):
            result = expression(template, node, A=value, B=result)
        return result

    def visit_BoolOp(self, node: Node) -> Node:
        self.generic_visit(node)
        if not _deferrable(node.values[1:]):
            return node
        name = "both" if isinstance(node.op, gast.And) else "either"
        result = node.values[-1]
        for value in reversed(node.values[:-1]):
            result = expression(f"{FLOW}.{name}(A, lambda: B)", node, A=value, B=result)
        return result

    def visit_BinOp(self, node: Node) -> Node:
        self.generic_visit(node)
        if isinstance(node.op, gast.Mod):
            return expression(f"{FLOW}.strings.modulo(A, B)", node, A=node.left, B=node.right)
        if isinstance(node.op, gast.Add):
            return expression(f"{FLOW}.add(A, B)", node, A=node.left, B=node.right)
        template = f"{FLOW}.operate({FLOW}.operator.__{_operator(node)}__, A, B)"
        return expression(template, node, A=node.left, B=_operand(node, node.right, False))

    def visit_UnaryOp(self, node: Node) -> Node:
        self.generic_visit(node)
        if isinstance(node.op, gast.Not):
            return expression(f"{FLOW}.negate(A)", node, A=node.operand)
        if isinstance(node.operand, gast.Constant):
            return node
        template = f"{FLOW}.unary({FLOW}.operator.{_operator(node)}, A)"
        return expression(template, node, A=node.operand)

    def visit_keyword(self, node: Node) -> Node:
        self.generic_visit(node)
        if node.arg is None:
            node.value = expression(f"{FLOW}.check_read(A)", node.value, A=node.value)
        return node

    def visit_IfExp(self, node: Node) -> Node:
        self.generic_visit(node)
        if not _deferrable([node.body, node.orelse]):
            return node
        template = f"{FLOW}.choose(TEST, lambda: A, lambda: B)"
        return expression(template, node, TEST=node.test, A=node.body, B=node.orelse)

    def visit_Compare(self, node: Node) -> Node:
        self.generic_visit(node)
        if not _deferrable(node.comparators[1:]):
            return node
        (op, *more), right = node.ops, node.comparators[0]
        is_none = isinstance(right, gast.Constant) and right.value is None
        if is_none and not more and isinstance(op, (gast.Is, gast.IsNot)):
            return expression(f"{FLOW}.is_none(A, {isinstance(op, gast.Is)})", node, A=node.left)
        result = None
        for index in reversed(range(len(node.ops))):
            rest = "" if result is None else ", lambda _mb_left: REST"
            left = "_mb_left" if index else "LEFT"
            template = f"{FLOW}.compare({left}, {type(node.ops[index]).__name__!r}, RIGHT{rest})"
            holes = {"LEFT": node.left, "RIGHT": node.comparators[index], "REST": result}
            result = expression(template, node, **holes)
        return result

    def visit_List(self, node: Node) -> Node:
        self.generic_visit(node)
        if not isinstance(node.ctx, gast.Load):
            return node
        if _has_star(node.elts):
            return _joined("list", node.elts, node)
        return expression(f"{FLOW}.LocalList(A)", node, A=node)

    def visit_Tuple(self, node: Node) -> Node:
        self.generic_visit(node)
        starred = isinstance(node.ctx, gast.Load) and _has_star(node.elts)
        return _joined("tuple", node.elts, node) if starred else node

    def visit_Set(self, node: Node) -> Node:
        items = _joined("list", self.generic_visit(node).elts, node)
        return expression(f"{FLOW}.make_set(A)", node, A=items)

    def visit_Dict(self, node: Node) -> Node:
        self.generic_visit(node)
        if all(isinstance(key, gast.Constant) for key in node.keys):
            return expression(f"{FLOW}.local_dict(A)", node, A=node)
        call = expression(f"{FLOW}.make_dict()", node)
        for key, value in zip(node.keys, node.values, strict=True):
            call.args.append(expression("((A, B),)", node, A=key, B=value) if key else value)
        return call

    def visit_SetComp(self, node: Node) -> Node:
        items = gast.copy_location(gast.ListComp(node.elt, node.generators), node)
        return expression(f"{FLOW}.make_set(A)", node, A=self.visit(items))

    def visit_DictComp(self, node: Node) -> Node:
        pair = expression("(A, B)", node, A=node.key, B=node.value)
        items = gast.copy_location(gast.ListComp(pair, node.generators), node)
        return expression(f"{FLOW}.make_dict(A)", node, A=self.visit(items))

    def visit_ListComp(self, node: Node) -> Node:
        if not _deferrable([node]):
            return expression(f"{FLOW}.LocalList(A)", node, A=self.generic_visit(node))
        if names := captured(node):
            return self._with_captures(node, names)
        first, work = node.generators[0], _weight(node) * self.may_fork
        source, first.iter = self.visit(first.iter), expression("_mb_source", node)
        template = f"{FLOW}.comprehensions.list_comprehension(A, lambda _mb_source: B, {work})"
        return expression(template, node, A=source, B=self._entries(self.generic_visit(node)))

    def _with_captures(self, node: Node, names: set[str]) -> Node:
        iterable = self.visit(detach(node, names))
        return enclosed(self.visit(node), iterable, names)

    def _entries(self, node: Node) -> Node:
        """A list comprehension that gives each item with the examples that have it."""
        unread = stored([clause.target for clause in node.generators])
        unread -= loaded(list(gast.iter_child_nodes(node)))
        node.elt = expression(f"{FLOW}.comprehensions.element(lambda: A)", node.elt, A=node.elt)
        for clause in node.generators:
            skips = isinstance(clause.target, gast.Tuple) and stored(clause.target) & unread
            shape = pattern(clause.target, unread) if skips or _is_starred(clause.target) else None
            template = f"{FLOW}.comprehensions.for_clause(lambda: A, {shape})"
            clause.iter = expression(template, clause.iter, A=clause.iter)
            clause.ifs = [
                expression(f"{FLOW}.comprehensions.if_clause(lambda: A)", x, A=x)
                for x in clause.ifs
            ]
        if LATEST in loaded([clause.target for clause in node.generators]):
            return expression(f"{LATEST}.after(A)", node, A=node)
        return node

    def visit_GeneratorExp(self, node: Node) -> Node:
        """A function of each item of the first iterable. Later clauses nest inside it."""
        if not _deferrable([node]):
            return self.generic_visit(node)
        if names := captured(node):
            return self._with_captures(node, names)
        (first, *rest), work = node.generators, _weight(node) * self.may_fork
        element = gast.copy_location(gast.GeneratorExp(node.elt, rest), node) if rest else node.elt
        source, first.iter = self.visit(first.iter), expression("(_mb_item,)", node)
        step = self.generic_visit(gast.copy_location(gast.ListComp(element, [first]), node))
        flags = f"{bool(rest)}, {work}"
        template = f"{FLOW}.comprehensions.generator_expression(A, lambda _mb_item: B, {flags})"
        return expression(template, node, A=source, B=self._entries(step))

    def visit_Attribute(self, node: Node) -> Node:
        self.generic_visit(node)
        if not isinstance(node.ctx, gast.Load) and not _is_cell(node):
            node.value = expression(f"{FLOW}.attributes.AttributeTarget(A)", node, A=node.value)
        elif node.attr == "__class__":
            return expression(f"{FLOW}.class_of(A)", node, A=node.value)
        elif node.attr == "__dict__":
            template = f"{FLOW}.attributes.list_attributes({FLOW}.attributes.DICT_OF, A)"
            return expression(template, node, A=node.value)
        elif node not in self._callees and node.attr[:2] != "__" and not _is_ours(node):
            return expression(f"{FLOW}.attribute(A, {node.attr!r})", node, A=node.value)
        return node

    def visit_Subscript(self, node: Node) -> Node:
        self.generic_visit(node)
        if getattr(node.value, "id", None) == LATEST:
            return node
        if isinstance(node.ctx, gast.Load):
            return expression(f"{FLOW}.item(A, B)", node, A=node.value, B=_key(node.slice, node))
        node.value = expression(f"{FLOW}.subscript(A)", node, A=node.value)
        return node

    def visit_AugAssign(self, node: Node) -> Node:
        self.generic_visit(node)
        node.value = _operand(node, node.value, True)
        if isinstance(node.target, gast.Subscript):
            node.target.value.args.append(expression("True", node))
        elif isinstance(node.target, gast.Name):
            name, op = node.target.id, _operator(node)
            template = f"{name} = {FLOW}.operator.i{op}({FLOW}.augment(A), B)"
            return statements(template, node, A=self.visit(expression(name, node)), B=node.value)[0]
        return node
