"""Route an op on per-example values to its rule, or to the fallback."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from matchbox import private
from matchbox.dispatch import direct, in_place, plans, pooled_losses, subscripts, user_rules
from matchbox.dispatch.autograd import replays
from matchbox.dispatch.autograd.passes import PASSES
from matchbox.dispatch.fallback import fall_back, per_example, per_group
from matchbox.dispatch.planners import PLANNERS
from matchbox.dispatch.rule_call import SIMPLE, try_rule
from matchbox.errors import refusal
from matchbox.masked import MaskedBatch
from matchbox.mutation import copies, plain, writes
from matchbox.rules.create.draws import is_random
from matchbox.rules.index.keys import is_basic
from matchbox.rules.table import COMPOSITES, VIEWS
from matchbox.state.lanes import ACTIVE, Lanes, forget_narrowed, running
from matchbox.state.speculation import forbid
from matchbox.tracking import ownership, provenance
from matchbox.tracking.provenance import MARK, SOURCES
from matchbox.values import columns
from matchbox.values.base import is_constant, lanes_for, leaves
from matchbox.values.columns import DECLINED
from matchbox.values.grouped import Grouped
from matchbox.values.number import Number

_NOT_NESTED = {*SIMPLE, MaskedBatch, Number}
_RESHAPERS = {
    getattr(Tensor, f"{name}_"): getattr(Tensor, name)
    for name in ("squeeze", "unsqueeze", "t", "transpose", "swapaxes", "swapdims")
}
_OWN_FORMAT = {Tensor.contiguous, Tensor.is_contiguous}
_PLAIN = {Tensor, torch.nn.Parameter}
_GETITEM = Tensor.__getitem__
_SHORT = frozenset({*PLANNERS, _GETITEM})


@private.never_compiled
def dispatch(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if func in pooled_losses.OPS and (result := pooled_losses.run(func, args, kwargs)) is not None:
        return result
    if func in _SHORT and func not in user_rules.USER_RULES:
        result = subscripts.run(*args) if func is _GETITEM else plans.run(func, args, kwargs)
        if result is not None:
            return result
    is_direct = func in direct.OPS and not user_rules.USER_RULES
    if is_direct and (result := direct.run(func, args, kwargs)) is not None:
        return result
    first = args[0] if args else None
    if type(first) is MaskedBatch and func not in SOURCES and not hasattr(first._rows, MARK):
        return _route(func, args, kwargs)
    if Grouped in map(type, args) and (result := columns.operate(func, args)) is not DECLINED:
        return result
    sources = provenance.sources_of_result(func, args, kwargs)
    if sources is not None and is_random(func, args, kwargs):
        sources |= {provenance.DRAWN}
    result = _route(func, args, kwargs)
    if written := writes.targets(func, args, kwargs):
        provenance.mark(written, sources)
    elif sources is not None:
        provenance.mark(result, sources)
    return result


def _route(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if not private.tracks_tangents() and private.missed_custom_function():  # The quick test first.
        raise refusal(
            "This autograd.Function was called by another name, as after f = MyFunction.apply. "
            "Matchbox cannot step in there to keep the gradient. Write MyFunction.apply(...)."
        )
    lanes = ACTIVE.get()
    if lanes is None:
        lanes = lanes_for((args, kwargs))
    given = (*args, *kwargs.values()) if kwargs else args
    if not _NOT_NESTED.issuperset(map(type, given)):
        for arg in given:
            if type(arg) not in _NOT_NESTED and not is_constant(arg):
                for leaf in leaves(arg):
                    if isinstance(leaf, Grouped):
                        return _run_for_each_group(func, args, kwargs, lanes, leaf)
    route: Callable[..., Any] = _ROUTES.get(func, _run)
    return route(func, args, kwargs, lanes)


def _run(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], lanes: Lanes) -> Any:
    """The usual route: the user's rule, our rule or the fallback, and a note of what was made."""
    if written := writes.targets(func, args, kwargs):
        return in_place.run(func, args, kwargs, lanes, written)
    if kwargs:
        if kwargs.get("generator") is not None:
            forbid("draws from a generator of its own")
        if not args and func in VIEWS and "input" in kwargs:  # A view's parent comes first.
            kwargs = dict(kwargs)
            args = (kwargs.pop("input"),)
        first = args[0] if args else None
        if "memory_format" in kwargs and func not in _OWN_FORMAT and type(first) not in _PLAIN:
            kwargs = dict(kwargs)
            memory_format = kwargs.pop("memory_format")
            return copies.in_format(_run(func, args, kwargs, lanes), first, lanes, memory_format)
    if func in user_rules.USER_RULES:
        result = user_rules.run(func, args, kwargs, lanes)
        if result is not NotImplemented:
            copies.note(result, func, args, kwargs)
            return result
    result, reason = try_rule(func, args, kwargs, lanes)
    if reason:
        return fall_back(func, args, kwargs, lanes, reason)
    if func in replays.OPS:
        replays.note(result, func, args, kwargs, lanes)
    if func not in VIEWS or (func is _GETITEM and not is_basic(args[1])):
        copies.note(result, func, args, kwargs)
    elif result is not args[0]:
        copies.link_views(result, func, args, kwargs, lanes)
    return result


def _run_for_each_group(func: Any, args: Any, kwargs: Any, lanes: Lanes, groups: Grouped) -> Any:
    def call(own: tuple[Any, Any]) -> Any:
        result = func(*own[0], **own[1])
        if func is not getattr and any(isinstance(x, np.ndarray) for x in own[0][:2]):
            ownership.note_arrays(result, own)
        return result

    for target in writes.targets(func, args, kwargs):  # Each group writes its own.
        if type(target) is Tensor:
            plain.prepare_write(target, func, args)
    return per_group(call, (args, kwargs), groups, lanes)


def _run_constructor(func: Any, args: Any, kwargs: Any, lanes: Lanes) -> Any:
    # Rules run with all modes off, and so without the one that supplies the default device.
    if kwargs.get("device") is None and (device := torch.get_default_device()).type != "cpu":
        kwargs = {**kwargs, "device": device}
    return _run(func, args, kwargs, lanes)


def _run_composite(func: Any, args: Any, kwargs: Any, lanes: Lanes) -> Any:
    try:
        with running(lanes):
            return COMPOSITES[func](lanes, *args, **kwargs)
    except (TypeError, ValueError) as error:
        reason = f"its rule declined: {error}"
    return per_example(func, args, kwargs, lanes, reason)


def _run_reshaper(func: Any, args: Any, kwargs: Any, lanes: Lanes) -> Any:
    in_place.prepare(func, args, [args[0]])
    op, rest = _RESHAPERS[func], args[1:]
    return writes.reshape_in_place(args[0], lanes, lambda x: dispatch(op, (x, *rest), kwargs))


def _run_pass(func: Any, args: Any, kwargs: Any, lanes: Lanes) -> Any:
    forbid("starts or watches a backward pass")
    forget_narrowed()  # A backward pass frees their part of the graph.
    if func is not Tensor.register_hook and lanes.count != lanes.total:
        kwargs = {**kwargs, "retain_graph": True}  # The other examples share its nodes.
    return PASSES[func](lanes, *args, **kwargs)


# The ops that leave the usual route.
_ROUTES: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys(private.CONSTRUCTORS, _run_constructor),
    **dict.fromkeys(COMPOSITES, _run_composite),
    **dict.fromkeys(_RESHAPERS, _run_reshaper),
    **dict.fromkeys(PASSES, _run_pass),
}
