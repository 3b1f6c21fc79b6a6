"""Run an op by a cached plan, if it needs nothing but its operands' rows as they lie.

A plan depends only on the op and on its operands' *forms*: their kinds, ranks, dynamic dimensions
and dtypes. So it serves every step of a loop, whichever examples are running. Whatever has no plan,
or fails in one, is left to the op's rule.
"""

import operator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from matchbox import private
from matchbox.dispatch.planners import BY_VALUE, PLANNERS, SEQUENCES
from matchbox.dispatch.user_rules import USER_RULES
from matchbox.masked import MaskedBatch, wrap
from matchbox.masked.gathering import reread
from matchbox.masked.packing import narrowed_rows
from matchbox.mutation import copies, writes
from matchbox.rules.nn.projections import PROJECTED, may_gain
from matchbox.rules.table import DECLINING
from matchbox.state.lanes import ACTIVE
from matchbox.tracking import provenance
from matchbox.tracking.provenance import MARK
from matchbox.values.base import rebuild
from matchbox.values.layout import Layout
from matchbox.values.number import ARITHMETIC, Number, arithmetic, number

_CONSTANTS = frozenset({int, float, bool, str, type(None), torch.dtype, torch.device})
_NUMBERS = {(Number, Number), (Number, int), (Number, float), (int, Number), (float, Number)}
_FAILURES = (*DECLINING, OverflowError)
_ONE_FOR_EACH = {(Number, ()), (MaskedBatch, ())}
_METHODS = {operator.add: Tensor.add, operator.sub: Tensor.sub, operator.mul: Tensor.mul}
_MOST_PLANS = 4096
_NONE: dict[str, Any] = {}
_Parameter, _LINEAR, _CAT = torch.nn.Parameter, torch.nn.functional.linear, torch.cat
_mode_count = private.mode_count
_unobserved, _tracks_tangents = private.unobserved, private.tracks_tangents

# By op and forms: the kernel, the result's dynamic dimensions, the operands that are repeated for
# each row, and the op under whose name to note the result's strides, if they need it.
_PLANS: dict[tuple[Any, ...], tuple[Any, ...]] = {}


def operate(op: Any, left: Any, right: Any) -> Any:
    """`op(left, right)` in rewritten code, which need not go through PyTorch to reach our mode."""
    if type(left) is MaskedBatch or type(right) is MaskedBatch:
        direct = op in PLANNERS and not USER_RULES and _mode_count() == 1
        if direct and (result := run(op, (left, right), _NONE)) is not None:
            return result
    elif op in ARITHMETIC and (type(left), type(right)) in _NUMBERS:
        return arithmetic(op, left, right)
    return op(left, right)


def run(func: Any, args: Any, kwargs: dict[str, Any], parsed: bool = True) -> Any:
    """The result of an op of `PLANNERS`, or None to leave it to its rule.

    Unless PyTorch has `parsed` the arguments, only a plan that exists is used. Most ops of a small
    step come through here, so it is one function, with few calls.
    """
    if not _tracks_tangents() and private.missed_custom_function():
        return None
    lanes, layout, marked, first = ACTIVE.get(), None, True, type(args[0]) if args else None
    key, operands = [func, len(args), first], []
    try:
        with _unobserved():
            if func is _LINEAR and first is MaskedBatch and may_gain(args[0], args[1]):
                return None
            for x in (*args[0], *args[1:]) if first in SEQUENCES else args:
                kind = type(x)
                if kind is MaskedBatch:
                    own, axes = x._layout, x._axes
                    if axes and func is _CAT and _is_along(x, args, kwargs):
                        return None  # Before the rows are read, since a cache has none ready.
                    rows = x._rows
                    marked = marked and hasattr(rows, MARK)
                    if own.lanes is not lanes:
                        lanes = own.lanes.everyone() if lanes is None else lanes
                        rows, own = narrowed_rows(x, lanes)
                        if not axes and own.lanes is not lanes and not own.lanes.folded:
                            own = Layout.of(lanes)  # So the next op knows it at a glance.
                    if layout is None or (axes and not layout.sizes):
                        layout = own
                    elif axes and own is not layout and not own.matches(layout):
                        return None
                    key += axes, x._rank, rows.dtype, x._permuted
                    x = rows
                elif kind in _CONSTANTS:
                    key += (kind, x) if func in BY_VALUE else (kind,)
                elif kind is Tensor or kind is _Parameter:
                    key += Tensor, x.ndim, x.dtype, x.is_contiguous()
                elif kind is Number:
                    lanes = x._held.everyone() if lanes is None else lanes
                    marked, x = marked and x._from_sizes, x._own(lanes)
                    key += Number, type(x[0])
                elif kind is tuple and {int}.issuperset(map(type, x)):
                    key += tuple, x
                else:
                    return None
                operands.append(x)
            if kwargs:
                kinds = tuple(map(type, kwargs.values()))
                if not _CONSTANTS.issuperset(kinds):
                    return None
                key += *kwargs, *kwargs.values(), kinds
            if layout is None:
                return None
            if (plan := _PLANS.get(name := tuple(key))) is None:
                if not parsed:
                    if func is _LINEAR:  # PyTorch brings the call back, and that is no second use.
                        vars(args[0]).pop(PROJECTED, None)
                    return None
                plan = _plan(name, args, kwargs)
            kernel, axes, spread, noted_as = plan
            if kernel is None:
                return None
            for at in spread:
                operands[at] = _for_each_row(operands[at], layout)
            out = kernel(*operands)
            if type(out) is Tensor:
                if out is operands[0]:  # As from `x.float()`.
                    return args[0] if first is MaskedBatch else None
                result = wrap(out, layout, axes)
                if noted_as:
                    copies.note_output(result, noted_as, args, kwargs, None)
                    noted_as = None
            elif type(out) is list:
                result = number(out, layout.lanes)
            else:
                result = rebuild(out, [wrap(rows, layout, axes) for rows in out])
    except _FAILURES:
        return None
    if noted_as:
        copies.note(result, func, args, kwargs)
    if marked:
        provenance.mark(result, provenance.sources_of(args))
    return result


def _plan(key: tuple[Any, ...], args: Any, kwargs: dict[str, Any]) -> tuple[Any, ...]:
    func = key[0]
    notes = func not in copies.CONTIGUOUS and copies.has_permuted(args, kwargs)
    # Recipes for strides know PyTorch's own names for operators best.
    noted_as = func
    if _is_operator(func):
        noted_as = _METHODS.get(func) if type(args[0]) is MaskedBatch else None
    skip = writes.targets(func, args, kwargs) or (notes and noted_as is None)
    try:
        found = None if skip else PLANNERS[func](func, *args, **kwargs)
    except DECLINING:
        found = None
    if len(_PLANS) >= _MOST_PLANS:
        _PLANS.clear()
    kernel, axes = found or (None, ())
    forms = [(type(x), x._axes if type(x) is MaskedBatch else ()) for x in args]
    is_ragged = any(own for _, own in forms)
    spread = [at for at, form in enumerate(forms) if is_ragged and form in _ONE_FOR_EACH]
    plan = _PLANS[key] = kernel, axes, spread, noted_as if notes else None
    return plan


def _is_along(x: MaskedBatch, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether a `cat` runs along a dynamic dimension of `x`."""
    dim = args[1] if len(args) > 1 else kwargs.get("dim", 0)
    return type(dim) is int and dim % x._rank in x._axes


def _for_each_row(values: Any, layout: Layout) -> Any:
    """From a number or a row for each example, one for each row of a ragged operand."""
    if type(values) is list:
        return np.array(values, np.float64 if type(values[0]) is float else np.int64)[layout.owners]
    return reread(values, layout.owner_index(values.device))


def _is_operator(func: Any) -> bool:
    return getattr(func, "__module__", None) == "_operator"
