"""Run an op whose operands hold just the running examples, with none of the router's special cases.

Rewritten code comes here without going through PyTorch, whose parser would take as long as the op.
It may do so once the parser has accepted a call with the same types.
"""

from types import MethodDescriptorType
from typing import Any

import torch
from torch import Tensor

from matchbox import private
from matchbox.dispatch import plans
from matchbox.dispatch.planners import PLANNERS, SEQUENCES
from matchbox.dispatch.user_rules import USER_RULES
from matchbox.errors import BatchError
from matchbox.masked import MaskedBatch, growing
from matchbox.masked.packing import narrowed
from matchbox.mutation import copies
from matchbox.rules.table import DECLINING, RULES, VIEWS, named
from matchbox.state.call import CALL
from matchbox.state.lanes import ACTIVE, Lanes
from matchbox.tracking.provenance import MARK, is_from_sizes, mark
from matchbox.values.lists import LocalList
from matchbox.values.number import TUPLES, Number

# Beside views, the ops that layers run and that no plan covers, or not always.
_LAYERS = "scaled_dot_product_attention cat layer_norm rms_norm dropout addmm"
OPS = frozenset({*VIEWS, *named(_LAYERS)} - {Tensor.__getitem__, *named("select narrow unbind")})

_CONSTANTS = frozenset({int, float, bool, str, type(None), torch.dtype})
_SPECIAL_KEYWORDS = frozenset({"out", "generator", "memory_format", "input"})
_Parameter, _CAT = torch.nn.Parameter, torch.cat
_METHODS = {op.__name__: op for op in (*PLANNERS, *OPS) if type(op) is MethodDescriptorType}
_ATTENTION = torch.nn.functional.scaled_dot_product_attention
_MOST_SIGNATURES = 4096
_PARSED: set[tuple[Any, ...]] = set()
_unobserved, _mode_count = private.unobserved, private.mode_count
_tracks_tangents = private.tracks_tangents


def is_open() -> bool:
    """Whether nobody else would see an op on its way here: no rule or mode of the user's."""
    return not USER_RULES and _mode_count() == 1


def call(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The result of a function or bound method of PyTorch's in C. None leaves it to PyTorch."""
    if USER_RULES or _mode_count() != 1:
        return None
    if type(owner := func.__self__) is MaskedBatch:
        func, args = _METHODS.get(func.__name__), (owner, *args)
    if func in PLANNERS and args and (result := plans.run(func, args, kwargs, False)) is not None:
        return result
    return run(func, args, kwargs, False) if func in OPS else None


def run(func: Any, args: Any, kwargs: dict[str, Any], parsed: bool = True) -> Any:
    """The result of an op of `OPS`, or None to leave it to the router."""
    lanes, state = ACTIVE.get(), CALL.get()
    if lanes is None or not args or (not _tracks_tangents() and private.missed_custom_function()):
        return None
    if func is _CAT and (result := _grown(lanes, args, kwargs)) is not None:
        return result
    if func is _ATTENTION and len(args) > 2 and type(args[1]) is type(args[2]) is MaskedBatch:
        args = _with_running_keys(args, lanes)
    tensors: list[Any] = []
    signature, values = [func], args
    if kwargs:
        if not _SPECIAL_KEYWORDS.isdisjoint(kwargs) or kwargs.get("inplace"):
            return None
        values = (*args, *kwargs.values())
        signature += kwargs
    if not _scan(values, lanes, signature, tensors):
        return None
    if (key := tuple(signature)) not in _PARSED:
        if not parsed:
            return None
        if len(_PARSED) >= _MOST_SIGNATURES:
            _PARSED.clear()
        _PARSED.add(key)
    x, is_view = args[0], func in VIEWS
    is_fixed = is_view and len(tensors) == 1  # No argument can change later.
    if is_view and type(x) is not MaskedBatch:
        return None
    with _unobserved():
        # A view of a table has the table's sources. The router works out those of other results.
        sources = getattr(x._rows, MARK, None) if is_view else None
        if (sources is not None and not is_fixed) or (not is_view and _may_be_table(tensors)):
            return None
        catcher = state.catcher and not is_view and CALL.set(state.but(catcher=None))
        try:
            result = RULES[func](*args, **kwargs)
        except (BatchError, torch.OutOfMemoryError):
            raise
        except DECLINING:
            return None
        finally:
            if catcher:
                CALL.reset(catcher)
        if result is x or result is NotImplemented:
            return x if result is x else None
        if not is_view:
            copies.note(result, func, args, kwargs)
        elif is_fixed and type(result) is MaskedBatch:
            copies.link_one(result, func, args, kwargs, lanes)
        else:
            copies.link_views(result, func, args, kwargs, lanes)
        if sources is not None and (Number not in signature or is_from_sizes(values, True)):
            mark(result, sources)
    return result


def _with_running_keys(args: Any, lanes: Lanes) -> Any:
    """An encoder's keys and values still hold the examples that have finished."""
    q, k, v, *rest = args
    held = k._layout.lanes
    if held is lanes or held is not v._layout.lanes or held.cohort is not lanes.cohort:
        return args
    with _unobserved():
        return q, narrowed(k, lanes), narrowed(v, lanes), *rest


def _grown(lanes: Lanes, args: Any, kwargs: dict[str, Any]) -> MaskedBatch | None:
    """The result of a `cat` that adds positions to a cache of keys or values. See `growing`."""
    pair, dims = args[0], [*args[1:], *kwargs.values()]
    is_pair = type(pair) in SEQUENCES and len(pair) == 2 and kwargs.keys() <= {"dim"}
    if not is_pair or len(dims) != 1 or type(dims[0]) is not int or dims[0] not in (2, -2):
        return None
    x, new = pair
    if not type(x) is type(new) is MaskedBatch or new._axes or private.has_tangents():
        return None
    for held in x._layout.lanes, new._layout.lanes:
        if held.cohort is not lanes.cohort or lanes.bits & ~held.bits:
            return None
    with _unobserved():
        result = None if hasattr(new._rows, MARK) else growing.extended(x, new, lanes)
        if result is not None and (x._permuted or new._permuted):
            copies.note_output(result, _CAT, args, kwargs, None)
    return result


def _scan(values: Any, lanes: Lanes, signature: list[Any], mutable: list[Any]) -> bool:
    """Whether all values are usual and for just `lanes`. It notes types, tensors and lists."""
    for value in values:
        kind = type(value)
        signature.append(kind)
        if kind in _CONSTANTS:
            continue
        if kind is MaskedBatch:
            if value._layout.lanes is not lanes and not _are(value._layout.lanes, lanes):
                return False
            mutable.append(value)
        elif kind is Number:
            if not _are(value._held, lanes) or type(value._numbers[0]) is not int:
                return False
        elif kind in TUPLES or kind is LocalList:
            if not _scan(value, lanes, signature, mutable):
                return False
            signature.append(None)
            if kind is LocalList:
                mutable.append(value)
        elif kind is Tensor or kind is _Parameter:
            mutable.append(value)
        else:
            return False
    return True


def _may_be_table(values: list[Any]) -> bool:
    """Whether no batch among them is known to depend on the examples' contents."""
    for x in values:  # noqa: SIM110 (A generator would cost a call for each.)
        if type(x) is MaskedBatch and not hasattr(x._rows, MARK):
            return False
    return True


def _are(held: Lanes, lanes: Lanes) -> bool:
    return held.cohort is lanes.cohort and held.bits == lanes.bits
