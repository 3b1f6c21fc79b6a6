"""What Python's statements mean when examples disagree. Rewritten code calls these names."""

from matchbox.flow import patterns
from matchbox.flow.calls import call, export, scope
from matchbox.flow.cells import Cell, own, rebind_outer
from matchbox.flow.expressions import (
    both,
    choose,
    collect,
    compare,
    each,
    either,
    keep,
    negate,
    tag,
)
from matchbox.flow.handling import Finally, Handlers, Managed
from matchbox.flow.objects import LocalDict, attributes, augment, extendable, items
from matchbox.flow.statements import Frame, active
from matchbox.merge import UNSET
from matchbox.sequence import LocalList

__all__ = [
    "UNSET",
    "Cell",
    "Finally",
    "Frame",
    "Handlers",
    "LocalDict",
    "LocalList",
    "Managed",
    "active",
    "attributes",
    "augment",
    "both",
    "call",
    "choose",
    "collect",
    "compare",
    "each",
    "either",
    "export",
    "extendable",
    "items",
    "keep",
    "negate",
    "own",
    "patterns",
    "rebind_outer",
    "scope",
    "tag",
]
