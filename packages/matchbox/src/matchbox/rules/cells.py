"""Recurrent cells.

A loop over `x.unbind(1)` multiplies each step by the same input weights. On the CPU one product
over all steps is much cheaper, above all in the backward pass, so it is made once and kept.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from matchbox import aliases, private
from matchbox.masked import MaskedBatch
from matchbox.packing import like, shared
from matchbox.rules.table import per_example, rule
from matchbox.values import lanes_for


class Timeline:
    """The rows of all steps of one `unbind`, in time order, and their cached projections."""

    def __init__(self, rows: Tensor, counts: list[int]) -> None:
        self._rows, self._counts = rows, counts
        self.steps = rows.split(counts) if counts else ()  # type: ignore[no-untyped-call]
        self._seen: dict[Any, Any] = {}
        self._scope = aliases.PLAIN.get()
        self._spent: list[None] = []  # Filled by a backward pass, which frees the graph.

    def projected(self, step: int, weight: Tensor, bias: Tensor | None, cut: int) -> Any:
        """The step times the weights, in two parts divided at `cut`, or None if not worth it."""
        if self._scope is None or self._scope is not aliases.PLAIN.get() or self._spent:
            return None
        tensors = (weight,) if bias is None else (weight, bias)
        versions = ((id(t), private.version(t)) for t in (self._rows, *tensors))
        key = (cut, torch.is_grad_enabled(), *versions)
        if key not in self._seen:
            # Weights that are used once, or are new at every step, must not pay for all steps.
            if len(self._seen) >= 8:
                self._seen.clear()
            self._seen[key] = [tensors, None]  # Holding them keeps their ids from being reused.
            return None
        entry = self._seen[key]
        if entry[1] is None:
            entry[1] = self._project(weight, bias, cut)
        return [part[step] for part in entry[1]] or None

    def _project(self, weight: Tensor, bias: Tensor | None, cut: int) -> Any:
        # A step that the loop never reaches must not put a NaN into the weights' gradient.
        if not self._rows.detach().sum().isfinite():
            return []
        parts, spent = [], self._spent
        for rows in (slice(cut), slice(cut, None))[: 1 + (cut < len(weight))]:
            product = F.linear(self._rows, weight[rows], None if bias is None else bias[rows])
            if product.requires_grad:
                product.register_hook(lambda _: spent.append(None))  # type: ignore[no-untyped-call]
            parts.append(product.split(self._counts))  # type: ignore[no-untyped-call]
        return parts


@rule("rnn_tanh_cell rnn_relu_cell gru_cell lstm_cell", generic=True)
def cell(op: Any, x: Tensor, state: Any, *weights: Any) -> Any:
    lanes = lanes_for((x, state))
    single = isinstance(state, Tensor)
    inputs = [shared(tensor, lanes) for tensor in ((x, state) if single else (x, *state))]
    lead = inputs[0]
    rows, *states = (tensor._rows for tensor in inputs)
    if per_example(*weights) or rows.dim() != 3 or any(tensor._axes for tensor in inputs):
        return NotImplemented
    w_in, w_state, b_in, b_state = (*weights, None, None)[:4]
    shape = (*rows.shape[:2], w_state.size(1))
    if any(own.shape != shape or own.dtype != rows.dtype for own in states):
        return NotImplemented
    gates = _input_gates(op, lead, w_in, b_in)
    if gates is not None:
        outs = _finish(op, gates, F.linear(states[0], w_state, b_state), states)
    else:
        flat = [own.flatten(0, 1) for own in states]
        result = op(rows.flatten(0, 1), flat[0] if single else flat, *weights)
        outs = [out.view(shape) for out in ([result] if single else result)]
    return like(lead, outs[0]) if single else tuple(like(lead, out) for out in outs)


def _input_gates(op: Any, x: MaskedBatch, weight: Tensor, bias: Tensor | None) -> Any:
    if x._step is None or not x._rows.is_cpu or torch.is_autocast_enabled("cpu"):
        return None  # Other devices have one fused kernel for a whole cell.
    timeline, step = x._step
    if x._rows is not timeline.steps[step] or x._rows.dtype.itemsize < 4:
        return None  # The step has been written to, or would be rounded differently.
    cut = len(weight) // 3 * 2 if op is torch.gru_cell else len(weight)
    return timeline.projected(step, weight, bias, cut)


def _finish(op: Any, gates: list[Tensor], hidden: Tensor, states: list[Tensor]) -> list[Tensor]:
    if op is torch.gru_cell:
        head, tail = hidden.split_with_sizes([part.size(-1) for part in gates], -1)
        reset, update = (gates[0] + head).sigmoid_().chunk(2, -1)
        return [torch.lerp(torch.addcmul(gates[1], reset, tail).tanh_(), states[0], update)]
    total = gates[0] + hidden
    if op is not torch.lstm_cell:
        return [total.tanh_() if op is torch.rnn_tanh_cell else total.relu_()]
    write, forget, new, read = total.chunk(4, -1)
    memory = torch.addcmul(forget.sigmoid() * states[1], write.sigmoid(), new.contiguous().tanh())
    return [read.sigmoid() * memory.tanh(), memory]
