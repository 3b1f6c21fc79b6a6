"""What Python's constructs mean when examples disagree. Rewritten code calls the names below.

Each folder may import those above it in this list:

    effects/      Changes that only some examples make to something that all of them share.
    forks/        Running the items of a loop at once, with a lane for each.
    containers/   Iterators, lists, dicts and sets whose items differ between examples.
    expressions/  Operators, attributes, subscripts, conditions and comprehensions.
    statements/   `if`, loops, `try`, `with`, `match`, and assignments to outer variables.
    calls/        Calls, and the tables that say which callables need a handler.
    libraries/    The handlers: for builtins, the standard library, NumPy and PyTorch.
"""

# ruff: noqa: F401

import builtins  # Generated code names these through us, where the user's names cannot hide them.
import operator
from sys import exception

from matchbox.flow import libraries
from matchbox.flow.calls.routing import call
from matchbox.flow.containers.local import local_dict, make_dict, make_set, set_operand
from matchbox.flow.effects.changes import check_read
from matchbox.flow.expressions import attributes, comprehensions, strings, unpacking
from matchbox.flow.expressions.attributes import attribute
from matchbox.flow.expressions.comparisons import compare, is_none
from matchbox.flow.expressions.conditions import (
    both,
    choose,
    either,
    negate,
    short_circuit,
    test_generator,
)
from matchbox.flow.expressions.operators import add, augment, operate, unary
from matchbox.flow.expressions.subscripts import item, subscript
from matchbox.flow.libraries.builtins import class_of
from matchbox.flow.statements import patterns, variables
from matchbox.flow.statements.branches import branch
from matchbox.flow.statements.deferral import ForkedLoop, Hoisting, Siblings, emit
from matchbox.flow.statements.exceptions import TryExcept, TryFinally, to_raise
from matchbox.flow.statements.frame import IDLE
from matchbox.flow.statements.loops import Loop
from matchbox.flow.statements.managers import Managers, WithBlock
from matchbox.flow.statements.variables import Cell, require_bound
from matchbox.merge import UNSET
from matchbox.values.lists import LocalList
