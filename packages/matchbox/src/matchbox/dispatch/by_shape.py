"""The fallback's first try: `vmap` over each group of examples that have the same shapes.

It is kept to calls for which that is the loop's answer. Such a call has no effect, so an attempt
may make it, and after any error the caller starts afresh with one call for each example.
"""

import inspect
import re
from typing import Any

import numpy as np
import torch
from torch import Tensor

from matchbox import private
from matchbox.errors import BatchError
from matchbox.masked import MaskedBatch, wrap
from matchbox.masked.packing import narrowed
from matchbox.merge import merge_tensors
from matchbox.mutation import copies
from matchbox.rules.create.draws import is_random
from matchbox.rules.operands.promotion import autocasting
from matchbox.rules.rearrange.splits import rows_by_label
from matchbox.rules.table import DECLINING, VIEWS, UncoveredError, decline_if, op_name
from matchbox.state.call import CALL
from matchbox.state.lanes import Lanes, running
from matchbox.tracking import strides
from matchbox.values.base import PerExample, leaves, rebuild, substitute, unpack
from matchbox.values.layout import Layout, logical_order
from matchbox.values.number import Number

# The examples that a group costs as much as. Several cost twice that, for the gathers.
GROUP_COST = 4
_IN_C = {"torch", *(f"torch._C._{name}" for name in ("nn", "linalg", "special", "fft"))}
_IN_PYTHON = {"torch.functional", "torch.nn.functional"}
_CONSTANTS = (int, float, complex, str, type(None), torch.dtype, torch.device)
# These write without saying so, or check values in a kernel that `vmap` replaces.
_UNFIT = re.compile("batch_norm|instance_norm|embedding|fake_quant|binary_cross_entropy|^_")
# Elsewhere than on the CPU, a batch of matrices has other algorithms, which choose other signs.
_AMBIGUOUS = re.compile("svd|eig|qr")


def run(func: Any, args: tuple[Any, ...], kwargs: Any, lanes: Lanes) -> Any:
    """The op's result, or None if it must run on each example."""
    if func in VIEWS or not _is_own_op(func) or is_random(func, args, kwargs):
        return None
    try:
        with private.unobserved(), running(lanes):
            return _run(func, args, kwargs, lanes)
    except BatchError:
        raise
    except (*DECLINING, AssertionError, OverflowError):  # If memory ran out, one example may fit.
        return None


def _is_own_op(func: Any) -> bool:
    """Whether this is an op of PyTorch's whose result follows from its arguments."""
    name, home = op_name(func), getattr(func, "__module__", None)
    if _UNFIT.search(name):
        return False
    if inspect.isfunction(func):
        return home in _IN_PYTHON
    is_method = inspect.ismethoddescriptor(func) and getattr(Tensor, name, None) is func
    return (is_method or home in _IN_C) and private.is_functional(name)


def _run(func: Any, args: tuple[Any, ...], kwargs: Any, lanes: Lanes) -> Any:
    given = {id(x): x for x in leaves((args, kwargs)) if not isinstance(x, _CONSTANTS)}
    tensors = [x for x in given.values() if type(x) is not Number]
    _check_operands(func, tensors)
    batches = {key: narrowed(x, lanes) for key, x in given.items() if type(x) is MaskedBatch}
    numbers = {key: unpack(x, lanes) for key, x in given.items() if type(x) is Number}
    decline_if(not batches or any(type(own[0]) is float for own in numbers.values()))
    sizes = [size for x in batches.values() for size in x._layout.sizes]
    table = np.array([*sizes, *numbers.values(), np.zeros(lanes.count)], np.int64)
    _, firsts, labels = np.unique(table, axis=1, return_index=True, return_inverse=True)
    labels, count = labels.ravel(), len(firsts)
    decline_if(lanes.count < GROUP_COST * (2 * count - 1) and CALL.get().speculation is None)
    pieces = {
        key: [x._rows] if count == 1 else rows_by_label(x, labels[x._layout.owners], count)
        for key, x in batches.items()
    }
    groups = []
    for label, first in enumerate(firsts.tolist()):
        part = lanes.where(labels == label)
        stacks = {key: _stacked(x, pieces[key][label], part) for key, x in batches.items()}
        fixed = {key: own[first] for key, own in numbers.items()}
        groups.append((part, *_run_group(func, (args, kwargs), stacks, fixed)))
    model, results = groups[0][1], []
    for item in range(len(groups[0][2])):
        parts = [(part, _unstacked(stacks[item], part)) for part, _, stacks in groups]
        decline_if(len({(x._rank, x.dtype, x.device) for _, x in parts}) > 1)
        results.append(parts[0][1] if count == 1 else merge_tensors(parts, lanes))
        if copies.has_permuted(args, kwargs):
            copies.note_output(results[-1], func, args, kwargs, None if _is_one(model) else item)
        else:
            strides.inherit(results[-1], [(part, _items(one)[item]) for part, one, _ in groups])
    return results[0] if _is_one(model) else rebuild(model, results)


def _check_operands(func: Any, tensors: list[Any]) -> None:
    for x in tensors:
        rows = x._rows if type(x) is MaskedBatch else x
        decline_if(type(rows) not in (Tensor, torch.nn.Parameter) or rows.is_nested)
        decline_if(rows.layout is not torch.strided or autocasting(rows.device.type))
        # Integers may be positions, and one that is out of range could reach a neighbour's rows.
        decline_if(not (x.is_floating_point() or x.is_complex() or x.dtype is torch.bool))
        decline_if(not rows.is_cpu and _AMBIGUOUS.search(op_name(func)))
    has_scalars = any(type(x) is MaskedBatch and not x.dim() for x in tensors)
    if has_scalars and len({x.dtype for x in tensors}) > 1:  # Stacked, they have more of a say.
        raise UncoveredError
    decline_if(private.has_tangents())


def _stacked(x: MaskedBatch, rows: Tensor, part: Lanes) -> Tensor:
    """The rows of examples of one shape, as `[examples, *shape]`."""
    layout = x._layout.narrow(part)
    rows = wrap(rows, layout, x._axes)._rows  # Labelled, so that unused results can be masked.
    decline_if(not rows.numel())
    if x._axes:
        rows = torch.unflatten(rows, 0, (part.count, *(layout.box or ())))
        rows = rows.permute(0, *(1 + dim for dim in logical_order(x._axes, x._rank)))
    return rows.contiguous()


def _unstacked(stack: Tensor, part: Lanes) -> MaskedBatch:
    return wrap(stack.resolve_conj().contiguous(), Layout.of(part))


def _run_group(
    func: Any, call: Any, stacks: dict[int, Tensor], fixed: dict[int, Any]
) -> tuple[Any, list[Tensor]]:
    """The first example's own result, and a stack for each tensor in it.

    That example shows the errors, views, dtypes and strides of the loop, which `vmap` may not.
    """

    def on(examples: list[Tensor]) -> Any:
        values = fixed | dict(zip(stacks, examples, strict=True))
        args, kwargs = substitute(call, lambda x: values[id(x)])
        return func(*args, **kwargs)

    # First, since it refuses a random draw before that has an effect.
    found = private.vmap(lambda examples: _items(on(examples)), list(stacks.values()))
    with torch.no_grad():
        model = on(examples := [stack[0].detach() for stack in stacks.values()])
    plain = [x for x in leaves(call) if isinstance(x, Tensor) and not isinstance(x, PerExample)]
    inputs = set(map(private.storage_id, (*examples, *plain)))
    for one, stack in zip(_items(model), found, strict=True):
        decline_if(one.shape != stack.shape[1:] or one.dtype is not stack.dtype)
        decline_if(one.layout is not torch.strided or private.storage_id(one) in inputs)
        inputs.add(private.storage_id(one))
    # An example that uses one result would send zeros through the formula for the other.
    several = sum(stack.requires_grad for stack in found) > 1
    decline_if(several and "slogdet" not in op_name(func))
    return model, found


def _is_one(result: Any) -> bool:
    return isinstance(result, Tensor)


def _items(result: Any) -> list[Tensor]:
    items = list(result) if isinstance(result, tuple) else [result]
    decline_if(not items or any(type(x) is not Tensor or x.is_quantized for x in items))
    return items
