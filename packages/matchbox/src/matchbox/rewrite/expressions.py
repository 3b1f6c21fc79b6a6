"""Rewrite the expressions that Python gives a type no way to override."""

import re

import gast

from matchbox.rewrite.syntax import FLOW, Node, contains, expression, walk

_NEED_THEIR_FRAME = {"locals", "globals", "vars", "dir", "eval", "exec", "breakpoint"}
_EAGER = {"sum", "list", "tuple", "min", "max", "sorted"}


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


class Expressions(gast.NodeTransformer):  # type: ignore[misc]
    """Nested functions and classes are left alone; they are rewritten if they are called."""

    def _leave(self, node: Node) -> Node:
        return node

    visit_FunctionDef = visit_AsyncFunctionDef = visit_ClassDef = visit_Lambda = _leave

    def visit_AnnAssign(self, node: Node) -> Node:
        if node.value is None:
            return node
        return self.visit(gast.copy_location(gast.Assign([node.target], node.value, None), node))

    def visit_Call(self, node: Node) -> Node:
        name = node.func.id if isinstance(node.func, gast.Name) else None
        if name in _EAGER and node.args and isinstance(node.args[0], gast.GeneratorExp):
            inner = node.args[0]
            node.args[0] = gast.copy_location(gast.ListComp(inner.elt, inner.generators), inner)
        self.generic_visit(node)
        if name not in _NEED_THEIR_FRAME and name != "super" and not _is_cell(node):
            node.args.insert(0, node.func)
            node.func = expression(f"{FLOW}.call", node)
        return node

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
        names = [getattr(x, "attr", None) or getattr(x, "id", "") for x in walk(node.left)]
        self.generic_visit(node)
        # Only where a shape is likely, to keep other sums readable. Elsewhere one raises.
        if isinstance(node.op, gast.Add) and re.search("shape|size", " ".join(names), re.I):
            node.left = expression(f"{FLOW}.extendable(A)", node, A=node.left)
        return node

    def visit_UnaryOp(self, node: Node) -> Node:
        self.generic_visit(node)
        if isinstance(node.op, gast.Not):
            return expression(f"{FLOW}.negate(A)", node, A=node.operand)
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
        if not contains(node.elts, gast.Starred, (gast.expr,)):
            return expression(f"{FLOW}.LocalList(A)", node, A=node)
        result = expression(f"{FLOW}.LocalList()", node)
        for item in node.elts:
            starred = isinstance(item, gast.Starred)
            template = f"A + {FLOW}.call(list, B)" if starred else "A + [B]"
            result = expression(template, node, A=result, B=item.value if starred else item)
        return result

    def visit_Dict(self, node: Node) -> Node:
        return expression(f"{FLOW}.LocalDict(A)", node, A=self.generic_visit(node))

    visit_DictComp = visit_Dict

    def visit_ListComp(self, node: Node) -> Node:
        self.generic_visit(node)
        if not _deferrable([node]):
            return expression(f"{FLOW}.LocalList(A)", node, A=node)
        node.elt = expression(f"{FLOW}.tag(A)", node.elt, A=node.elt)
        for clause in node.generators:
            clause.iter = expression(f"{FLOW}.each(A)", clause.iter, A=clause.iter)
            clause.ifs = [expression(f"{FLOW}.keep(A)", test, A=test) for test in clause.ifs]
        return expression(f"{FLOW}.collect(lambda: A)", node, A=node)

    def visit_Attribute(self, node: Node) -> Node:
        self.generic_visit(node)
        if not isinstance(node.ctx, gast.Load) and not _is_cell(node):
            node.value = expression(f"{FLOW}.attributes(A)", node, A=node.value)
        return node

    def visit_Subscript(self, node: Node) -> Node:
        self.generic_visit(node)
        node.value = expression(f"{FLOW}.items(A)", node, A=node.value)
        return node

    def visit_AugAssign(self, node: Node) -> Node:
        self.generic_visit(node)
        if isinstance(node.target, gast.Subscript):
            node.target.value.args.append(expression("True", node))
        return node
