"""Route an op on per-example values to its rule, or to the fallback."""

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from matchbox import private
from matchbox.dispatch import arithmetic, user_rules
from matchbox.dispatch.autograd.passes import PASSES
from matchbox.dispatch.fallback import per_example, per_group
from matchbox.errors import BatchError, refusal
from matchbox.masked import MaskedBatch
from matchbox.masked.packing import like, narrowed
from matchbox.mutation import copies, plain, twins, writes
from matchbox.rules.create.draws import is_random
from matchbox.rules.index import windows
from matchbox.rules.index.keys import is_basic
from matchbox.rules.operands.padded import IN_PLACE
from matchbox.rules.table import COMPOSITES, DECLINING, RULES, VIEWS, WIDE
from matchbox.state.call import CALL
from matchbox.state.lanes import ACTIVE, Lanes, forget_narrowed, running
from matchbox.tracking import aliases, identity, ownership, provenance
from matchbox.tracking.provenance import MARK, SOURCES
from matchbox.values.base import PerExample, is_constant, lanes_for, leaves, narrow
from matchbox.values.grouped import Grouped
from matchbox.values.lists import UnevenList
from matchbox.values.number import Number

_SIMPLE = {Tensor, torch.nn.Parameter, int, float, bool, str, type(None), torch.dtype}
_NOT_NESTED = {*_SIMPLE, MaskedBatch, Number}
_RESHAPERS = {
    getattr(Tensor, f"{name}_"): getattr(Tensor, name)
    for name in ("squeeze", "unsqueeze", "t", "transpose", "swapaxes", "swapdims")
}
_BACKWARDS = {Tensor.backward, torch.autograd.backward, torch.autograd.grad}
_OWN_FORMAT = {Tensor.contiguous, Tensor.is_contiguous}
_PLAIN = {Tensor, torch.nn.Parameter}
_GETITEM, _SETITEM = Tensor.__getitem__, Tensor.__setitem__


@private.never_compiled
def dispatch(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    first = args[0] if args else None
    if type(first) is MaskedBatch and func not in SOURCES and not hasattr(first._rows, MARK):
        if (
            func in arithmetic.OPS
            and not kwargs
            and (result := arithmetic.run(func, args)) is not None
        ):
            return result
        return _route(func, args, kwargs)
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
    if not args and func in VIEWS and "input" in kwargs:  # A view's parent is its first argument.
        kwargs = dict(kwargs)
        args = (kwargs.pop("input"),)
    given = (*args, *kwargs.values()) if kwargs else args
    for arg in () if _NOT_NESTED.issuperset(map(type, given)) else given:
        for leaf in () if type(arg) in _NOT_NESTED or is_constant(arg) else leaves(arg):
            if isinstance(leaf, Grouped):
                for target in writes.targets(func, args, kwargs):  # Each group writes its own.
                    if type(target) is Tensor:
                        plain.prepare_write(target, func, args)
                return per_group(functools.partial(_for_group, func), (args, kwargs), leaf, lanes)
    if func in private.CONSTRUCTORS and kwargs.get("device") is None:
        # Rules run with all modes off, and so without the one that supplies the default device.
        device = torch.get_default_device()
        kwargs = kwargs if device.type == "cpu" else {**kwargs, "device": device}
    if func in PASSES:
        forget_narrowed()  # A backward pass frees their part of the graph.
        if func in _BACKWARDS and lanes.count != lanes.total:
            kwargs = {**kwargs, "retain_graph": True}  # The other examples share its nodes.
        return PASSES[func](lanes, *args, **kwargs)
    if func in COMPOSITES:
        try:
            with running(lanes):
                return COMPOSITES[func](lanes, *args, **kwargs)
        except (TypeError, ValueError) as error:
            reason = f"its rule declined: {error}"
        return per_example(func, args, kwargs, lanes, reason)
    if written := writes.targets(func, args, kwargs):
        return _in_place(func, args, kwargs, lanes, written)
    if "memory_format" in kwargs and func not in _OWN_FORMAT and type(_first(args)) not in _PLAIN:
        kwargs = dict(kwargs)
        memory_format = kwargs.pop("memory_format")
        return copies.in_format(_route(func, args, kwargs), _first(args), lanes, memory_format)
    if func in user_rules.USER_RULES:
        result = user_rules.run(func, args, kwargs, lanes)
        if result is not NotImplemented:
            copies.note(result, func, args, kwargs)
            return result
    result, reason = _try_rule(func, args, kwargs, lanes)
    if reason:
        return per_example(func, args, kwargs, lanes, reason)
    if func not in VIEWS or (func is _GETITEM and not is_basic(args[1])):
        copies.note(result, func, args, kwargs)
    elif result is not args[0]:
        _link_views(result, func, args, kwargs)
        if type(result) is MaskedBatch and result._layout.lanes.count > lanes.count:
            vars(result)["_made_for"] = lanes  # It holds the others too, to save a gather.
        if func in copies.NEVER_COPY:
            copies.check_view(result, lanes)
    return result


def _first(args: tuple[Any, ...]) -> Any:
    return args[0] if args else None


def _for_group(func: Any, call: tuple[Any, Any]) -> Any:
    result = func(*call[0], **call[1])
    if func is not getattr and any(isinstance(x, np.ndarray) for x in call[0][:2]):
        ownership.note_arrays(result, call)
    return result


def _try_rule(func: Any, args: tuple[Any, ...], kwargs: Any, lanes: Lanes) -> tuple[Any, str]:
    """The rule's result, or the reason why there is none."""
    rule = RULES.get(func)
    if rule is None:
        return None, "it has no rule"
    view = func in VIEWS
    if view and not args:
        return None, "its rule needs a positional input"
    token = ACTIVE.get() is not lanes and ACTIVE.set(lanes)
    state = CALL.get()
    catcher = state.catcher and CALL.set(state.but(catcher=None))
    try:
        with private.unobserved():
            own: list[Any] = []
            for arg in args:
                if type(arg) is MaskedBatch:
                    if arg._layout.lanes is lanes:
                        pass
                    elif not own and (
                        func in WIDE
                        or (view and not kwargs and windows.needs_no_narrowing(func, arg, args))
                    ):
                        arg._lanes.require(lanes)
                    else:
                        arg = arg._narrow(lanes) if view else narrowed(arg, lanes)
                elif type(arg) not in _SIMPLE and not is_constant(arg):
                    arg = narrow(arg, lanes)
                own.append(arg)
            if kwargs and not _SIMPLE.issuperset(map(type, kwargs.values())):
                kwargs = narrow(kwargs, lanes)
            result = rule(*own, **kwargs)
    except (BatchError, torch.OutOfMemoryError):
        raise
    except DECLINING as error:
        return None, f"its rule declined: {error}"
    finally:
        if token:
            ACTIVE.reset(token)
        if catcher:
            CALL.reset(catcher)
    if result is NotImplemented:
        return None, "its rule does not cover these arguments"
    # An op that returns its input, as `x.float()` may, must not return a narrowed copy.
    return args[0] if own and result is own[0] else result, ""


def _link_views(result: Any, func: Any, args: tuple[Any, ...], kwargs: Any) -> None:
    if kwargs or not is_constant(args[1:]):
        args, kwargs = (args[0], *aliases.frozen(args[1:])), aliases.frozen(kwargs)
    if isinstance(result, MaskedBatch):
        copies.link(result, func, args, kwargs)
        return
    items = [value for _, value in result._entries] if isinstance(result, UnevenList) else result
    for index, item in enumerate(items):
        if func.__name__ == "unbind":  # Replaying one step must not make them all.
            dim = args[1] if len(args) > 1 else kwargs.get("dim", 0)
            aliases.link_view(item, torch.select, (args[0], dim, index), {})
        else:
            aliases.link_view(item, func, args, kwargs, index)


def _in_place(func: Any, args: Any, kwargs: Any, lanes: Lanes, written: list[Any]) -> Any:
    identity.forget_tuples()
    for tensor in written:
        if isinstance(tensor, Tensor) and not isinstance(tensor, PerExample):
            plain.prepare_write(tensor, func, args)
    x = written[0]
    if func in _RESHAPERS:
        op, rest = _RESHAPERS[func], args[1:]
        return writes.reshape_in_place(x, lanes, lambda x: dispatch(op, (x, *rest), kwargs))
    if isinstance(x, MaskedBatch) and args and x is args[0] and "out" not in kwargs:
        writes.loosen(x)
        if func is _SETITEM and writes.overwrite(x, args[1], args[2], lanes):
            return None
        # Random fills take other arguments than their out-of-place namesakes.
        own_rule = func in RULES or is_random(func, args, kwargs)
        op = func if own_rule else writes.out_of_place(func)
        options = {**kwargs, "inplace": False} if "inplace" in kwargs else kwargs
        token = IN_PLACE.set(True)
        try:
            new, reason = _try_rule(op, args, options, lanes)
        finally:
            IN_PLACE.reset(token)
        usable = not reason and op not in VIEWS and isinstance(new, MaskedBatch)
        if usable and (new.dtype is x.dtype or _can_store(new.dtype, x.dtype)):
            if new is not x:
                twins.write(x, like(new, new._rows.to(x.dtype)))
            return None if func is _SETITEM else x
    return per_example(func, args, kwargs, lanes, "it has no rule for writing in place")


def _can_store(result: torch.dtype, target: torch.dtype) -> bool:
    """A narrower float comes from autocast, which leaves in-place ops alone."""
    shorter = result.is_floating_point and result.itemsize < target.itemsize
    return torch.can_cast(result, target) and not shorter
