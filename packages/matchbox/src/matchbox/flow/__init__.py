"""What Python's statements mean when examples disagree. Rewritten code calls these names."""

import operator

from matchbox.flow import handling, patterns
from matchbox.flow.apart import rebind_outer
from matchbox.flow.calls import call
from matchbox.flow.cells import Cell, own
from matchbox.flow.comprehensions import apply, collect, each, generate, joined, keep, spread, tag
from matchbox.flow.expressions import both, choose, compare, either, negate, short_circuit
from matchbox.flow.forking import LocalDict, make_dict, make_set, operand
from matchbox.flow.handling import Finally, Handlers, Managed
from matchbox.flow.implicit import attribute, augment
from matchbox.flow.objects import attributes, bound, extendable, items, present, whole
from matchbox.flow.statements import Frame
from matchbox.flow.streams import listed
from matchbox.flow.text import concatenate, field, modulo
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
    "apply",
    "attribute",
    "attributes",
    "augment",
    "both",
    "bound",
    "call",
    "choose",
    "collect",
    "compare",
    "concatenate",
    "each",
    "either",
    "extendable",
    "field",
    "generate",
    "handling",
    "items",
    "joined",
    "keep",
    "listed",
    "make_dict",
    "make_set",
    "modulo",
    "negate",
    "operand",
    "operator",
    "own",
    "patterns",
    "present",
    "rebind_outer",
    "short_circuit",
    "spread",
    "tag",
    "whole",
]
