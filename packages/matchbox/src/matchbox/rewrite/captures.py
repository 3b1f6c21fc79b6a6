"""Comprehension variables that a lambda or an inner generator expression reads.

All such closures share the variable, and may outlive the step that made them. So it moves to a
scope around the comprehension, and `CapturedVariables` assigns it:

    [lambda: i for i in items]
    ->
    (lambda _mb_first, _mb_latest, i: [lambda: i for _mb_latest[lambda: i] in _mb_first])(
        items, _mb_flow.comprehensions.CapturedVariables(), _mb_flow.UNSET
    )
"""

import gast

from matchbox.rewrite.syntax import FLOW, Node, expression, loaded, parameters, stored, walk

LATEST = "_mb_latest"


def captured(node: Node) -> set[str]:
    names = set()
    for inner in walk([node.elt, node.generators], ()):
        if isinstance(inner, gast.Lambda):
            names |= loaded(inner.body) - parameters(inner)
        elif isinstance(inner, gast.GeneratorExp):
            first, *rest = inner.generators
            names |= loaded([inner.elt, first.ifs, rest]) - _variables(inner)
    return names & _variables(node)


def _variables(node: Node) -> set[str]:
    return stored([clause.target for clause in node.generators])


def detach(node: Node, names: set[str]) -> Node:
    """Make a comprehension assign `names` through `LATEST`. Returns its first iterable."""
    for clause in node.generators:
        clause.target = _retargeted(clause.target, names)
    first = node.generators[0]
    iterable, first.iter = first.iter, expression("_mb_first", first.iter)
    return iterable


def _retargeted(target: Node, names: set[str]) -> Node:
    if isinstance(target, (gast.Tuple, gast.List)):
        target.elts = [_retargeted(item, names) for item in target.elts]
    elif isinstance(target, gast.Starred):
        target.value = _retargeted(target.value, names)
    elif isinstance(target, gast.Name) and target.id in names:
        target = expression(f"{LATEST}[lambda: {target.id}]", target)
        target.ctx = gast.Store()
    return target


def enclosed(body: Node, iterable: Node, names: set[str]) -> Node:
    """The scope around a detached comprehension."""
    scope = f"lambda _mb_first, {LATEST}, {', '.join(sorted(names))}: BODY"
    given = f"ITERABLE, {FLOW}.comprehensions.CapturedVariables()" + f", {FLOW}.UNSET" * len(names)
    return expression(f"({scope})({given})", body, BODY=body, ITERABLE=iterable)
