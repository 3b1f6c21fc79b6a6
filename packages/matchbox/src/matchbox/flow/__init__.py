"""What Python's statements mean when examples disagree. Rewritten code calls these names."""

import operator

from matchbox.flow import handling, patterns
from matchbox.flow.builtin import class_of
from matchbox.flow.calls import call
from matchbox.flow.cells import Cell, Latest, after_global, before_global, bound, declare, variables
from matchbox.flow.comprehensions import apply, clause, collect, generate, joined, keep, spread, tag
from matchbox.flow.expressions import both, choose, compare, either, negate, short_circuit
from matchbox.flow.forking import LocalDict, make_dict, make_set, operand
from matchbox.flow.handling import Finally, Handlers, Managed
from matchbox.flow.implicit import add, attribute, augment, operate, unary
from matchbox.flow.ledger import read
from matchbox.flow.objects import Attributes, items, present, whole
from matchbox.flow.statements import Frame
from matchbox.flow.streams import listed
from matchbox.flow.text import concatenate, field, modulo
from matchbox.merge import UNSET
from matchbox.values.lists import LocalList

__all__ = [
    "UNSET",
    "Attributes",
    "Cell",
    "Finally",
    "Frame",
    "Handlers",
    "Latest",
    "LocalDict",
    "LocalList",
    "Managed",
    "add",
    "after_global",
    "apply",
    "attribute",
    "augment",
    "before_global",
    "both",
    "bound",
    "call",
    "choose",
    "class_of",
    "clause",
    "collect",
    "compare",
    "concatenate",
    "declare",
    "either",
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
    "operate",
    "operator",
    "patterns",
    "present",
    "read",
    "short_circuit",
    "spread",
    "tag",
    "unary",
    "variables",
    "whole",
]
