"""Run an in-place op as its out-of-place rule, and then a write."""

from typing import Any

import torch
from torch import Tensor

from matchbox import private
from matchbox.dispatch.fallback import per_example
from matchbox.dispatch.rule_call import try_rule
from matchbox.masked import MaskedBatch
from matchbox.masked.packing import like, narrowed
from matchbox.mutation import plain, writes
from matchbox.rules.create.draws import is_random
from matchbox.rules.operands.broadcasting import same_shape
from matchbox.rules.operands.padded import IN_PLACE
from matchbox.rules.operands.promotion import autocasting
from matchbox.rules.table import RULES, VIEWS
from matchbox.state.lanes import Lanes
from matchbox.tracking import aliases, identity
from matchbox.values.base import PerExample, leaves


def run(func: Any, args: Any, kwargs: Any, lanes: Lanes, written: list[Any]) -> Any:
    prepare(func, args, written)
    x = written[0]
    if isinstance(x, MaskedBatch) and args and x is args[0] and "out" not in kwargs:
        writes.loosen(x)
        if func is Tensor.__setitem__ and writes.overwrite(x, args[1], args[2], lanes):
            return None
        if (new := _new_value(func, args, kwargs, lanes)) is not None:
            if new is not x:
                writes.write_with_twins(x, like(new, new._rows.to(x.dtype)))
            return None if func is Tensor.__setitem__ else x
    elif x is kwargs.get("out") and (new := _output(func, args, kwargs, lanes)) is not None:
        writes.loosen(x)
        writes.write_with_twins(x, new)
        return x
    return per_example(func, args, kwargs, lanes, "it has no rule for writing in place")


def prepare(func: Any, args: Any, written: list[Any]) -> None:
    """Make batches of the plain tensors that an op writes to."""
    identity.forget_tuples()
    for tensor in written:
        plain.require_own_tensor(tensor)
        if isinstance(tensor, Tensor) and not isinstance(tensor, PerExample):
            plain.prepare_write(tensor, func, args)


def _new_value(func: Any, args: Any, kwargs: Any, lanes: Lanes) -> MaskedBatch | None:
    """What the op would leave in its first argument, if a rule can tell."""
    # Random fills take other arguments than their out-of-place namesakes.
    op = func if func in RULES or is_random(func, args, kwargs) else writes.out_of_place(func)
    options = {**kwargs, "inplace": False} if "inplace" in kwargs else kwargs
    token = IN_PLACE.set(True)
    try:
        new, reason = try_rule(op, args, options, lanes)
    finally:
        IN_PLACE.reset(token)
    if reason or op in VIEWS or not isinstance(new, MaskedBatch):
        return None
    return new if new.dtype is args[0].dtype or _can_store(new.dtype, args[0].dtype) else None


def _output(func: Any, args: Any, kwargs: Any, lanes: Lanes) -> MaskedBatch | None:
    """What the op would leave in `out`, if that needs no new shape, dtype or gradient."""
    rest = dict(kwargs)
    out = rest.pop("out")
    if not isinstance(out, MaskedBatch) or func in VIEWS or is_random(func, args, kwargs):
        return None
    inputs = [x for x in leaves((args, rest)) if isinstance(x, MaskedBatch)]
    if not inputs or any(aliases.root_of(x) is aliases.root_of(out) for x in inputs):
        return None
    with private.unobserved():
        tensors = [x for x in leaves((args, kwargs)) if isinstance(x, Tensor)]
        rows = [x._rows if isinstance(x, MaskedBatch) else x for x in tensors]
        # With other dtypes, an op may compute in that of `out`. Autocast leaves it alone.
        if any(x.requires_grad or x.dtype != out.dtype for x in rows) or autocasting(
            out.device.type
        ):
            return None
        new, sizes = try_rule(func, args, rest, lanes)[0], narrowed(out, lanes)._sizes()
        if type(new) is not MaskedBatch or (new.dtype, new.device) != (out.dtype, out.device):
            return None
        return like(new, new._rows.clone()) if same_shape(new._sizes(), sizes) else None


def _can_store(result: torch.dtype, target: torch.dtype) -> bool:
    """A narrower float comes from autocast, which leaves in-place ops alone."""
    shorter = result.is_floating_point and result.itemsize < target.itemsize
    return torch.can_cast(result, target) and not shorter
