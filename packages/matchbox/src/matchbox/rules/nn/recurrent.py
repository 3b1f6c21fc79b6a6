"""Recurrent cells, and the fused layers, which stop at the end of each example."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from matchbox.masked import MaskedBatch
from matchbox.masked.axes import store_as
from matchbox.masked.packing import like
from matchbox.rules.operands.broadcasting import as_batch
from matchbox.rules.operands.promotion import autocasting
from matchbox.rules.operands.reordering import Reordering
from matchbox.rules.table import UncoveredError, decline_if, rule, varies
from matchbox.state.lanes import Ints
from matchbox.values.layout import same_size

# Here PyTorch's packed kernel slices its input at each step, and so has a quadratic backward pass.
STEPWISE_DEVICES = {"cpu"}
_PLAIN = {Tensor, torch.nn.Parameter, type(None)}


@rule("rnn_tanh_cell rnn_relu_cell gru_cell lstm_cell", with_op=True)
def cell(op: Any, x: Tensor, /, state: Any, *weights: Tensor | None) -> Any:
    single = isinstance(state, Tensor)
    if type(x) is type(state) is MaskedBatch and x._rank == state._rank == 2:  # The usual step.
        rows, old = x._rows, state._rows
        static = not x._axes and not state._axes and rows.size(1) == old.size(1) == 1
        if static and _PLAIN.issuperset(map(type, weights)):
            return like(x, op(rows.squeeze(1), old.squeeze(1), *weights).unsqueeze(1))
    inputs = list(map(as_batch, (x, state) if single else (x, *state)))
    if any(tensor._axes for tensor in inputs):
        inputs = [store_as(tensor, [0]) for tensor in inputs]
    lead, shape = inputs[0], inputs[1]._rows.shape  # [examples, 1, width] or [rows, width]
    if varies(*weights) or any(
        t._rank != 2 or t._rows.shape[:-1] != shape[:-1] or not t._layout.matches(lead._layout)
        for t in inputs
    ):
        raise UncoveredError
    rows, *states = [tensor._rows.flatten(0, -2) for tensor in inputs]
    if single:
        return like(lead, op(rows, states[0], *weights).view(shape))
    return tuple(like(lead, out.view(shape)) for out in op(rows, states, *weights))


class _Schedule:
    """Rows in order of time, longest sequence first, so that those still running are a prefix."""

    def __init__(self, x: MaskedBatch, time: int, lengths: Ints) -> None:
        layout, inner = x._layout, x._sizes()[1 - time]
        if isinstance(inner, int):
            sequence = (layout.owners[:, None] * inner + np.arange(inner)).ravel()
            step = np.repeat(layout.coords[0], inner)
        else:
            sequence = (inner.cumsum() - inner)[layout.owners] + layout.coords[1 - time]
            step = layout.coords[time]
        order = np.argsort(-lengths, kind="stable")
        self.running = np.bincount(step)
        starts, place = self.running.cumsum() - self.running, order.argsort()[sequence]
        slots, mirror = starts[step] + place, np.empty_like(step)
        mirror[slots] = starts[lengths[sequence] - 1 - step] + place
        self.rows = Reordering.into(slots, len(slots), x.device)
        self.states = Reordering.sorting(order, x.device)
        self.mirror = Reordering.sorting(mirror, x.device)  # Reverses each sequence.


@rule(torch.rnn_tanh, torch.rnn_relu, torch.gru, torch.lstm, with_op=True)
def fused_layers(op: Any, input: Tensor, hx: Any, weights: Sequence[Tensor], *options: Any) -> Any:
    has_biases, depth, _, _, bidirectional, batch_first = options
    # The form for a `PackedSequence` has its weights in the place of `has_biases`.
    decline_if(type(has_biases) is not bool or varies(*weights, *options) or input.dim() != 3)
    x, time = as_batch(input), int(batch_first)
    lanes = x._lanes
    x = store_as(x, [0, 1] if 1 - time in x._axes else [time])
    steps, inner = x._sizes()[time], x._sizes()[1 - time]
    lengths, rows = np.repeat(steps, inner), x._rows.flatten(0, -2)
    decline_if(not np.all(steps) or not len(lengths))
    axes = () if isinstance(inner, int) else (1,)
    given = [store_as(as_batch(h), axes) for h in (hx if op is torch.lstm else [hx])]
    for h in given:
        if h.dim() != 3 or not all(map(same_size, h._sizes(), [depth << bidirectional, inner])):
            raise UncoveredError
    # [sequences, layers and directions, width]
    states = [h._rows if axes else h._rows.transpose(1, 2).flatten(0, 1) for h in given]

    def dense(data: Tensor, states: list[Tensor]) -> Any:
        return op(data, _as_argument(states), weights, *options[:-1], True)

    if not axes and not np.ptp(lengths):
        data = x._rows.view(lanes.count, lengths[0], *x._rows.shape[1:]).transpose(1, 2)
        out, *finals = dense(data.flatten(0, 1), states)
        out = out.unflatten(0, (lanes.count, inner)).transpose(1, 2)
        finals = [h.transpose(0, 1) for h in finals]
    else:
        key = ("schedule", time, None if axes else inner, x.device)
        schedule = x._layout.keep(key, lambda: _Schedule(x, time, lengths))
        data, states = schedule.rows(rows), [schedule.states(h) for h in states]
        if x.device.type in STEPWISE_DEVICES:
            with torch.no_grad():  # One step checks the arguments, and shows autocast's dtypes.
                first = _as_argument([h[:1] for h in states])
                probes = op(data[:1, None], first, weights, *options)
            results = _stepwise(op, data, states, weights, schedule, *options[:-1])
            if autocasting(x.device.type):
                results = [y.to(probe.dtype) for y, probe in zip(results, probes, strict=True)]
        else:
            sizes = torch.from_numpy(schedule.running)
            results = op(data, sizes, _as_argument(states), weights, *options[:-1])
        out = schedule.rows.inverse(results[0])
        finals = [schedule.states.inverse(h.transpose(0, 1)) for h in results[1:]]
    if not axes:
        finals = [h.unflatten(0, (lanes.count, inner)).transpose(1, 2) for h in finals]
    out = like(x, out.reshape(*x._rows.shape[:-1], out.size(-1)))
    return out, *map(like, given, finals)


def _as_argument(states: list[Tensor]) -> Any:
    states = [h.transpose(0, 1).contiguous() for h in states]
    return states if len(states) > 1 else states[0]


def _stepwise(
    op: Any,
    rows: Tensor,
    states: list[Tensor],
    weights: Sequence[Tensor],
    schedule: _Schedule,
    has_biases: bool,
    depth: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
) -> list[Tensor]:
    """What the packed kernel computes. Both directions advance together, in one product."""
    ways, finals = 1 + bidirectional, []
    each = len(weights) // (depth * ways)
    for layer in range(depth):
        own: Sequence[Any] = weights[layer * ways * each : (layer + 1) * ways * each]
        w_input, w_state, *rest = (own[index::each] for index in range(each))
        b_input, b_state = (rest.pop(0), rest.pop(0)) if has_biases else ([None] * ways, None)
        if b_state is not None and op is not torch.gru:  # Only a GRU gates its second bias.
            b_input, b_state = [a + b for a, b in zip(b_input, b_state, strict=True)], None
        rows = F.dropout(rows, dropout, train) if layer else rows
        inputs = [rows, schedule.mirror(rows)] if bidirectional else [rows]
        gates = torch.stack(list(map(F.linear, inputs, w_input, b_input)))
        recurrence = _Recurrence(
            op,
            torch.stack(list(w_state)).mT,
            None if b_state is None else torch.stack(list(b_state)).unsqueeze(1),
            torch.stack(list(rest[0])).mT if rest else None,
        )
        state = [h[:, layer * ways : (layer + 1) * ways].transpose(0, 1) for h in states]
        out, final = recurrence.run(gates.split_with_sizes(schedule.running.tolist(), 1), state)
        rows, *backward = out.unbind(0)
        if backward:
            rows = torch.cat([rows, schedule.mirror(backward[0])], 1)
        finals.append(final)
    return [rows, *map(torch.cat, zip(*finals, strict=True))]


class _Recurrence(NamedTuple):
    """One layer's recurrent weights. These and all tensors here have the direction first."""

    op: Any
    weight: Tensor
    bias: Tensor | None
    projection: Tensor | None

    def run(self, steps: Sequence[Tensor], state: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        outputs, finished = [], []
        for gates in steps:
            running, held = gates.size(1), state[0].size(1)
            if running < held:
                parts = [h.split_with_sizes([running, held - running], 1) for h in state]
                state = [part[0] for part in parts]
                finished.append([part[1] for part in parts])
            state = self.step(gates, *state)
            outputs.append(state[0])
        finals = [torch.cat(parts, 1) for parts in zip(state, *reversed(finished), strict=True)]
        return torch.cat(outputs, 1), finals

    def step(self, gates: Tensor, h: Tensor, c: Any = None) -> list[Tensor]:
        if self.op is torch.gru:
            own = h.bmm(self.weight) if self.bias is None else self.bias.baddbmm(h, self.weight)
            sizes = [2 * h.size(2), h.size(2)]
            (gate, new), (own_gate, own_new) = (x.split_with_sizes(sizes, 2) for x in (gates, own))
            reset, keep = (gate + own_gate).sigmoid().chunk(2, 2)
            new = new.addcmul(reset, own_new).tanh()
            return [new.addcmul(keep, h - new)]
        gates = gates.baddbmm(h, self.weight)
        if c is None:
            return [gates.tanh() if self.op is torch.rnn_tanh else gates.relu()]
        admit, keep, new, show = gates.chunk(4, 2)
        c = (keep.sigmoid() * c).addcmul(admit.sigmoid(), new.tanh())
        h = show.sigmoid() * c.tanh()
        return [h if self.projection is None else h.bmm(self.projection), c]
