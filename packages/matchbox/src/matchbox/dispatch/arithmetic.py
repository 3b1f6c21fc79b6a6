"""A short path for arithmetic on batches of one layout, which is most of a small step's ops."""

import operator
from typing import Any

from matchbox import private
from matchbox.dispatch.user_rules import USER_RULES
from matchbox.masked import MaskedBatch, wrap
from matchbox.masked.packing import narrowed_rows
from matchbox.rules.table import DECLINING, named
from matchbox.state.lanes import ACTIVE
from matchbox.tracking.provenance import MARK

_NAMES = "add sub mul truediv lt le gt ge eq ne"
_OPERATORS = {getattr(operator, name) for name in _NAMES.split()}
OPS = frozenset(
    named(
        f"""{_NAMES} div neg abs exp log sqrt sin cos sigmoid tanh relu gelu silu
        __truediv__ __rsub__ __eq__ __ne__"""
    )
)


def operate(op: Any, left: Any, right: Any) -> Any:
    """`op(left, right)` in rewritten code, which need not go through PyTorch to reach our mode."""
    direct = type(left) is MaskedBatch and op in _OPERATORS and private.mode_count() == 1
    if direct and (result := run(op, (left, right))) is not None:
        return result
    return op(left, right)


def run(func: Any, args: tuple[Any, ...]) -> MaskedBatch | None:
    """The result of one of `OPS` with a batch first, or None to leave it to its rule."""
    first, lanes = args[0], ACTIVE.get()
    if not private.tracks_tangents():
        return None
    if USER_RULES and not OPS.isdisjoint(USER_RULES):
        return None
    lanes = first._layout.lanes.everyone() if lanes is None else lanes
    operands, layout = list[Any](), None
    try:
        with private.unobserved():
            for x in args:
                if type(x) is MaskedBatch:
                    if x._permuted or x._axes != first._axes or x._rank != first._rank:
                        return None
                    rows, own = x._rows, x._layout
                    if x is first and MARK in vars(rows):
                        return None
                    if not x._rank and x is not first:  # Scalars promote in their own way.
                        return None
                    x, own = (rows, own) if own.lanes is lanes else narrowed_rows(x, lanes)
                    if (layout := layout or own) is not own and not layout.matches(own):
                        return None
                elif type(x) not in (int, float):
                    return None
                operands.append(x)
            return wrap(func(*operands), layout, first._axes)  # type: ignore[arg-type]
    except DECLINING:
        return None
