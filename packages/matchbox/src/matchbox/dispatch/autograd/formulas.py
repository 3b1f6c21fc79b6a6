"""Each example's gradient of the weights of one op, in less time than a replay takes.

A formula is given the op, the place of one result, that result's gradient, the lanes and the op's
arguments. It returns pairs of an operand and its stacked gradients, or None if it does not apply.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from matchbox import private
from matchbox.dispatch.autograd import flags, splits
from matchbox.dispatch.rule_call import try_rule
from matchbox.masked.axes import store_as
from matchbox.masked.gathering import take
from matchbox.rules.nn.recurrent import Tape
from matchbox.rules.spatial.checks import per_dim
from matchbox.state.lanes import Ints, Lanes
from matchbox.values.base import leaves, narrow

RECURRENT = {torch.rnn_tanh, torch.rnn_relu, torch.gru, torch.lstm}
Pairs = list[tuple[Any, Tensor]]
_MOST_PATCHES = 2**25  # In elements. Patches overlap, so a replay needs far less memory.


def total(pairs: Pairs, weight: Tensor) -> Tensor | None:
    own = [gradient for x, gradient in pairs if x is weight]
    return sum(own[1:], own[0]) if own else None


def _convolution(
    op: Any,
    at: int,
    gradient: Any,
    lanes: Lanes,
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Pairs | None:
    """A convolution is a linear layer on patches."""
    rank = 1 if op is F.conv1d else 2
    is_shared = all(
        type(x) in (Tensor, torch.nn.Parameter) for x in (weight, bias) if x is not None
    )
    if not is_shared or groups != 1 or isinstance(padding, str) or weight.is_complex():
        return None
    if gradient._rows.numel() // len(weight) * weight.shape[1:].numel() > _MOST_PATCHES:
        return None
    options = (weight.shape[2:], 1), (dilation, 1), (padding, 0), (stride, 1)
    window = [(neutral,) * (2 - rank) + per_dim(value, rank) for value, neutral in options]
    with private.observed():
        x, gradient = narrow(input, lanes), gradient.flatten(-rank)
        patches: Any = F.unfold(x.unsqueeze(-2) if rank == 1 else x, *window)
    positions = [dim for dim in range(gradient.dim()) if dim != gradient.dim() - 2]
    a, b = store_as(gradient, positions), store_as(patches, positions)
    return _linear(a._layout.owners, lanes, weight, bias, a._rows, b._rows)


def _linear(owners: Ints, lanes: Lanes, weight: Any, bias: Any, rows: Tensor, x: Tensor) -> Pairs:
    """For a linear layer, whose input was `x` and whose result has the gradient `rows`."""
    pairs = Pairs()
    if weight.requires_grad:
        pairs.append((weight, splits.products(owners, lanes, weight.shape, rows, x)))
    if bias is not None and bias.requires_grad:
        pairs.append((bias, splits.sums(owners, lanes, bias.shape, rows)))
    return pairs


def _recurrent(op: Any, at: int, gradient: Any, lanes: Lanes, *args: Any) -> Pairs | None:
    """Run the steps again, and split the product that each weight is in."""
    _, state, weights, has_biases, depth, _, _, bidirectional, _ = args
    if any(type(x) is not type(gradient) and x.requires_grad for x in leaves((args[0], state))):
        return None  # A learned first state.
    tape, ways = Tape(), 1 + bidirectional
    with torch.enable_grad():
        results, reason = try_rule(op, args, {"tape": tape}, lanes)
    if reason:
        return None
    out, each = results[at], len(weights) // (depth * ways)
    steps = [y for own in tape.products.values() for _, y in own if y.requires_grad]
    seed = flags.gradient_rows(gradient, out, lanes)
    found = torch.autograd.grad(out._rows, steps, seed, materialize_grads=True)
    by_step, order = dict(zip(steps, found, strict=True)), tape.owners.argsort(kind="stable")
    owners, pairs = tape.owners[order], Pairs()
    for (layer, place), own in tape.products.items():
        operands = torch.cat([x for x, _ in own], 1)
        # A step that requires no gradient has no weight that does.
        parts = torch.cat([by_step.get(y, y) for _, y in own], 1)
        for way in range(ways):
            first = (layer * ways + way) * each
            rows = take(parts[way], order), take(operands[way], order)
            bias = weights[first + place + 2] if has_biases and place >= 0 else None
            pairs += _linear(owners, lanes, weights[first + place % each], bias, *rows)
    return pairs


FORMULAS: dict[Any, Callable[..., Pairs | None]] = {
    **dict.fromkeys((F.conv1d, F.conv2d), _convolution),
    **dict.fromkeys(RECURRENT, _recurrent),
}
