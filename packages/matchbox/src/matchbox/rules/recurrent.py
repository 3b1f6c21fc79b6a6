"""Recurrent cells."""

from typing import Any

from torch import Tensor

from matchbox.packing import like, shared
from matchbox.rules.table import per_example, rule
from matchbox.values import lanes_for


@rule("rnn_tanh_cell rnn_relu_cell gru_cell lstm_cell", generic=True)
def cell(op: Any, x: Tensor, state: Any, *weights: Tensor | None) -> Any:
    lanes = lanes_for((x, state))
    single = isinstance(state, Tensor)
    inputs = [shared(tensor, lanes) for tensor in ((x, state) if single else (x, *state))]
    lead, shape = inputs[0], inputs[1]._rows.shape  # [examples, 1, width]
    if per_example(*weights) or any(t._axes or t._rows.shape[:-1] != shape[:2] for t in inputs):
        return NotImplemented
    rows, *states = [tensor._rows.flatten(0, 1) for tensor in inputs]
    if single:
        return like(lead, op(rows, states[0], *weights).view(shape))
    return tuple(like(lead, out.view(shape)) for out in op(rows, states, *weights))
