"""`flex_attention`, which is no op: it compiles itself, and calls functions of the user's."""

import copy
import inspect
import math
import operator
from functools import partial
from types import CellType, FunctionType, MethodType, SimpleNamespace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from matchbox import private
from matchbox.dispatch.fallback import per_example
from matchbox.flow.calls.tables import IN_PYTHON
from matchbox.flow.effects import slots
from matchbox.flow.per_group import active, by_group, for_each
from matchbox.masked.packing import flat_values, from_flat, shared
from matchbox.rules.operands.promotion import autocasting
from matchbox.state.lanes import running
from matchbox.state.speculation import forbid
from matchbox.values.base import PerExample, fields_of, leaves, narrow, rebuild, unpack
from matchbox.values.layout import Layout
from matchbox.values.number import Number

_HOME = "torch.nn.attention.flex_attention."  # By name, since it is slow to import.


@IN_PYTHON.module(_HOME, when=lambda f: f.__name__ in ("create_block_mask", "create_mask"))
def _create_mask(create: FunctionType, /, *args: Any, **kwargs: Any) -> Any:
    """Run once for each set of sizes, or for each example if the function reads its values."""
    forbid("makes a mask for flex_attention")
    call = args, kwargs
    if _captures(call):
        return for_each(lambda: _create_mask(create, *_own(args), **_own(kwargs)))
    for size in leaves(call):
        if isinstance(size, Number):
            return by_group(size, lambda args, named: _create_mask(create, *args, **named), call)
    with private.unobserved(), running(None):
        return create(*args, **kwargs)


@IN_PYTHON.module(_HOME, when=lambda f: f.__name__ == "flex_attention")
def _flex_attention(function: FunctionType, /, *args: Any, **kwargs: Any) -> Any:
    bound = inspect.signature(function).bind(*args, **kwargs)
    bound.apply_defaults()
    given = SimpleNamespace(**bound.arguments)
    forbid("calls flex_attention")
    if _captures(given.score_mod):
        named = bound.arguments
        return for_each(
            lambda: _flex_attention(function, **named | {"score_mod": _own(given.score_mod)})
        )
    if not _is_valid(given):  # PyTorch says what is wrong.
        return per_example(function, args, kwargs, active(), "its rule does not cover the call")
    out, scores = _attend(given, given.return_lse or given.return_aux is not None)
    if (wanted := given.return_aux) is not None:
        lse = scores.logsumexp(-1) if wanted.lse else None
        greatest = scores.amax(-1) if wanted.max_scores else None
        return out, function.__globals__["AuxOutput"](lse, greatest)
    return (out, scores.logsumexp(-1)) if given.return_lse else out


def _is_valid(given: Any) -> bool:
    q, k, v, mask = given.query, given.key, given.value, given.block_mask
    if any(not isinstance(x, Tensor) or x.dim() != 4 or x.dtype != q.dtype for x in (q, k, v)):
        return False
    heads = q.size(1) % k.size(1) == 0 if given.enable_gqa else q.size(1) == k.size(1)
    fits = heads & (q.size(3) == k.size(3)) & (k.size(2) == v.size(2))
    fits &= (q.size(0) == k.size(0)) | (k.size(0) == 1)
    if mask is not None:
        fits &= (mask.shape[-2] == q.size(2)) & (mask.shape[-1] == k.size(2))
    return all(unpack(fits, active())) and not (given.return_lse and given.return_aux)


def _attend(given: Any, needs_scores: bool) -> tuple[Tensor, Any]:
    """The result and the modified scores, by the steps of PyTorch's uncompiled form."""
    q, k, v, device = given.query, given.key, given.value, given.query.device.type
    if autocasting(device):
        dtype = q.dtype if q.dtype is torch.float64 else torch.get_autocast_dtype(device)
        own = vars(given) | {"query": q.to(dtype), "key": k.to(dtype), "value": v.to(dtype)}
        with torch.autocast(device, enabled=False):
            return _attend(SimpleNamespace(**own), needs_scores)
    scale = q.size(3) ** -0.5 if given.scale is None else given.scale
    if given.enable_gqa:
        k, v = (x.repeat_interleave(q.size(1) // x.size(1), 1) for x in (k, v))
    if given.score_mod is None and given.block_mask is None and not needs_scores:
        return F.scaled_dot_product_attention(q, k, v, scale=scale), None
    wide = torch.promote_types(q.dtype, torch.float32)
    scores = _modified(q.to(wide) @ k.to(wide).mT * scale, given.score_mod, given.block_mask)
    hidden = (scores == -math.inf).all(-1, keepdim=True)  # These queries give zeros.
    weights = scores.masked_fill(hidden, 0).softmax(-1).masked_fill(hidden, 0)
    return weights.to(v.dtype) @ v, scores


def _modified(scores: Tensor, score_mod: Any, block_mask: Any) -> Tensor:
    """Map the user's functions over the scores of all examples, each with its four positions."""

    def one(score: Tensor, *place: Tensor) -> Any:
        score = score_mod(score, *place) if score_mod else score
        if block_mask is None:
            return score
        return torch.where(block_mask.mask_mod(*place), score, -math.inf)

    lanes = active()
    with private.unobserved():
        x = narrow(shared(scores, lanes), lanes)
        values, sizes = flat_values(x), x._sizes()
        grid = Layout.of(lanes, [np.full(lanes.count, size) for size in sizes])
        places = grid.index("places", values.device, lambda: grid.coords)
        with running(None):
            values = torch.vmap(one)(values, *places)
        return from_flat(values.contiguous(), sizes, lanes)


def _captures(value: Any) -> bool:
    """Whether a function, or one in a nest, holds a value that differs between examples."""
    return any(_own(x, lambda _: None) is not x for x in leaves(value) if callable(x))


def _own(value: Any, change: Any = None, seen: tuple[Any, ...] = ()) -> Any:
    """The one running example's version of a nest, down into its objects and closures."""
    if isinstance(value, PerExample):
        if change:
            return change(value)
        with private.unobserved():
            return unpack(value, active())[0]

    def each(items: Any) -> Any:
        new = [_own(item, change, (*seen, value)) for item in items]
        return None if all(map(operator.is_, new, items)) else new

    if any(value is other for other in seen):
        return value
    if isinstance(value, (tuple, list)):
        return rebuild(value, new) if (new := each(value)) else value
    if isinstance(value, dict):
        return dict(zip(value, new, strict=True)) if (new := each(value.values())) else value
    if type(value) is partial and (new := each((value.func, value.args, value.keywords))):
        return partial(new[0], *new[1], **new[2])
    if type(value) is MethodType and (new := each((value.__func__, value.__self__))):
        return MethodType(*new)
    is_function = isinstance(value, (FunctionType, MethodType, partial))
    if not is_function and (fields := fields_of(value)) and (new := each(fields.values())):
        value = copy.copy(value)
        vars(value).update(zip(fields, new, strict=True))
    if type(value) is FunctionType:
        held = [slots.get(cell, "cell_contents") for cell in value.__closure__ or ()]
        if new := each((value.__defaults__, value.__kwdefaults__, *held)):
            cells = tuple(map(CellType, new[2:]))
            value = FunctionType(value.__code__, value.__globals__, None, new[0], cells)
            value.__kwdefaults__ = new[1]
    return value
