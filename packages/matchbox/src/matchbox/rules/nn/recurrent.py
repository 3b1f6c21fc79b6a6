"""Recurrent cells, and the fused layers, which stop at the end of each example."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from matchbox.masked import MaskedBatch, wrap
from matchbox.masked.axes import store_as
from matchbox.masked.packing import like, narrowed, narrowed_rows
from matchbox.rules.nn.projections import Projection, can_project, is_wide, may_gain, projection
from matchbox.rules.operands.broadcasting import as_batch
from matchbox.rules.operands.promotion import autocasting
from matchbox.rules.operands.reordering import Reordering
from matchbox.rules.table import UncoveredError, decline_if, rule, varies
from matchbox.state.lanes import Ints, Lanes
from matchbox.values.base import lanes_for
from matchbox.values.layout import Layout, same_size

# Here PyTorch's packed kernel slices its input at each step, and so has a quadratic backward pass.
STEPWISE_DEVICES = {"cpu"}
_PLAIN = {Tensor, torch.nn.Parameter, type(None)}
_GATES_AND_STATES = {torch.gru_cell: (3, 1), torch.lstm_cell: (4, 2)}


def usual_step(op: Any, x: MaskedBatch, state: Any, weights: Sequence[Any], lanes: Lanes) -> Any:
    """A cell on vectors, with or without a leading 1, for some of their examples. Or else None."""
    states = [state] if op is not torch.lstm_cell else state if type(state) is tuple else ()
    if not states or not 0 < x._rank < 3 or not _PLAIN.issuperset(map(type, weights)):
        return None
    for h in (x, *states):
        if type(h) is not MaskedBatch or h._axes or h._permuted or h._rank != x._rank:
            return None
        if h._rank == 2 and h._rows.size(1) != 1:
            return None
    old = [_matrix(narrowed_rows(h, lanes)[0]) for h in states]
    new: Any = _from_projections(op, x, old, lanes, *weights)
    if new is None:
        rows = _matrix(narrowed_rows(x, lanes)[0])
        new = op(rows, old, *weights) if op is torch.lstm_cell else [op(rows, *old, *weights)]
    layout = Layout.of(lanes)
    new = [wrap(h if x._rank == 1 else h.unsqueeze(1), layout) for h in new]
    return tuple(new) if op is torch.lstm_cell else new[0]


def _matrix(rows: Tensor) -> Tensor:
    return rows if rows.dim() == 2 else rows.squeeze(1)


def _from_projections(
    op: Any, x: MaskedBatch, old: list[Tensor], lanes: Lanes, *weights: Any
) -> list[Tensor] | None:
    """The next state, if it pays to take the cell apart."""
    w_input, w_state, b_input, b_state = weights
    if not (may_gain(x, w_input) or is_wide(w_state)):
        return None
    first, second = projection(w_input, b_input), projection(w_state, b_state)
    if first is None or second is None:
        return None
    # What the cell would check, and its parts would broadcast or promote.
    (count, states), (height, width) = _GATES_AND_STATES.get(op, (1, 1)), w_state.shape
    if len(old) != states or not w_input.size(0) == height == count * width:
        return None
    if any(h.size(1) != width or h.dtype is not w_input.dtype for h in old):
        return None
    if (again := first.again(x, lanes)) is not None:
        gates = _matrix(again._rows)
    elif is_wide(w_input) or is_wide(w_state):
        gates = first(_matrix(narrowed_rows(x, lanes)[0]))
    else:
        return None
    own = second(old[0])
    return [_gru(gates, own, *old)] if op is torch.gru_cell else _activate(op, gates + own, *old)


def _gru(gates: Tensor, own: Tensor, h: Tensor) -> Tensor:
    """The next state, from the projections of the input and of the state."""
    sizes = [2 * h.size(-1), h.size(-1)]
    gate, new = gates.split_with_sizes(sizes, -1)
    own_gate, own_new = own.split_with_sizes(sizes, -1)
    reset, keep = (gate + own_gate).sigmoid_().chunk(2, -1)
    new = new.addcmul(reset, own_new).tanh_()
    return new.addcmul(keep, h - new)


def _activate(op: Any, gates: Tensor, h: Tensor, c: Tensor | None = None) -> list[Tensor]:
    """The next state of any other kind of cell, from the sum of the two projections."""
    if c is None:
        return [gates.tanh() if op in (torch.rnn_tanh, torch.rnn_tanh_cell) else gates.relu()]
    admit, keep, new, show = gates.chunk(4, -1)
    c = (keep.sigmoid() * c).addcmul(admit.sigmoid(), new.tanh())
    return [show.sigmoid() * c.tanh(), c]


@rule("rnn_tanh_cell rnn_relu_cell gru_cell lstm_cell", with_op=True, wide=True)
def cell(op: Any, x: Tensor, /, state: Any, *weights: Tensor | None) -> Any:
    single = isinstance(state, Tensor)
    if type(x) is MaskedBatch:
        lanes, usual = lanes_for(x), x._rank == 2 and len(weights) == 4
        if usual and (result := usual_step(op, x, state, weights, lanes)) is not None:
            return result
        x = narrowed(x, lanes)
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
        self.slots, self.rows = slots, Reordering.into(slots, len(slots), x.device)
        self.states = Reordering.sorting(order, x.device)
        self.mirror = Reordering.sorting(mirror, x.device)  # Reverses each sequence.


class Tape:
    """Records the operand and the result of each product, for the examples' own gradients."""

    def __init__(self) -> None:
        # By layer, and by the weight's place among those of one direction. The steps are in order.
        self.products: dict[tuple[int, int], list[tuple[Tensor, Tensor]]] = defaultdict(list)
        self.owners: Any = None  # The example of each row, once the steps are joined.

    def record(self, layer: int, at: int, operand: Tensor, result: Tensor) -> None:
        self.products[layer, at].append((operand, result))


@rule(torch.rnn_tanh, torch.rnn_relu, torch.gru, torch.lstm, with_op=True)
def fused_layers(
    op: Any, input: Tensor, hx: Any, weights: Sequence[Tensor], *options: Any, tape: Any = None
) -> Any:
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

    if not axes and not np.ptp(lengths) and tape is None:
        data = x._rows.view(lanes.count, lengths[0], *x._rows.shape[1:]).transpose(1, 2)
        out, *finals = dense(data.flatten(0, 1), states)
        out = out.unflatten(0, (lanes.count, inner)).transpose(1, 2)
        finals = [h.transpose(0, 1) for h in finals]
    else:
        key = ("schedule", time, None if axes else inner, x.device)
        schedule = x._layout.keep(key, lambda: _Schedule(x, time, lengths))
        data, states = schedule.rows(rows), [schedule.states(h) for h in states]
        if tape is not None:
            tape.owners = np.repeat(np.arange(lanes.count), steps * inner)[schedule.slots.argsort()]
            results = _stepwise(op, data, states, weights, schedule, tape, *options[:-1])
        elif x.device.type in STEPWISE_DEVICES:
            with torch.no_grad():  # One step checks the arguments, and shows autocast's dtypes.
                first = _as_argument([h[:1] for h in states])
                probes = op(data[:1, None], first, weights, *options)
            results = _stepwise(op, data, states, weights, schedule, None, *options[:-1])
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
    tape: Tape | None,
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
        b_input: Any
        b_input, b_state = (rest.pop(0), rest.pop(0)) if has_biases else ([None] * ways, None)
        if b_state is not None and op is not torch.gru:  # Only a GRU gates its second bias.
            b_input, b_state = [a + b for a, b in zip(b_input, b_state, strict=True)], None
        rows = F.dropout(rows, dropout, train) if layer else rows
        if bidirectional:  # The inputs are narrower than the gates, and so quicker to stack.
            inputs, both = torch.stack([rows, schedule.mirror(rows)]), torch.stack(list(w_input)).mT
            offsets = torch.stack(list(b_input)).unsqueeze(1) if has_biases else None
            gates = inputs.bmm(both) if offsets is None else offsets.baddbmm(inputs, both)
        else:
            gates = F.linear(rows, w_input[0], b_input[0]).unsqueeze(0)
        record = None if tape is None else partial(tape.record, layer)
        if record:
            record(0, inputs if bidirectional else rows.unsqueeze(0), gates)
        recurrence = _Recurrence(op, w_state, b_state, rest[0] if rest else None, record)
        state = [h[:, layer * ways : (layer + 1) * ways].transpose(0, 1) for h in states]
        out, final = recurrence.run(gates.split_with_sizes(schedule.running.tolist(), 1), state)
        rows, *backward = out.unbind(0)
        if backward:
            rows = torch.cat([rows, schedule.mirror(backward[0])], 1)
        finals.append(final)
    return [rows, *map(torch.cat, zip(*finals, strict=True))]


class _Recurrence:
    """One layer's recurrent weights. All tensors here have the direction first."""

    def __init__(self, op: Any, weights: Any, biases: Any, narrowing: Any, record: Any) -> None:
        self._op, self._wide, self._record = op, list[Projection](), record
        pairs = list(zip(weights, biases or [None] * len(weights), strict=True))
        if all(is_wide(weight) and can_project(weight, bias) for weight, bias in pairs):
            self._wide = [Projection(weight, bias) for weight, bias in pairs]
        else:
            self._weight = torch.stack(list(weights)).mT
            self._bias = torch.stack(list(biases)).unsqueeze(1) if biases else None
        self._narrowing = torch.stack(list(narrowing)).mT if narrowing else None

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
        own = self._product(h, None if self._op is torch.gru else gates)
        if self._record:
            self._record(1, h, own)
        if self._op is torch.gru:
            return [_gru(gates, own, h)]
        h, *rest = _activate(self._op, own, h, c)
        if self._narrowing is None:
            return [h, *rest]
        narrow = h.bmm(self._narrowing)
        if self._record:
            self._record(-1, h, narrow)
        return [narrow, *rest]

    def _product(self, h: Tensor, offset: Tensor | None) -> Tensor:
        """The state's part of the gates. Only a GRU has a bias here, and only others an offset."""
        if self._wide:
            own = torch.stack([wide(x) for wide, x in zip(self._wide, h.unbind(0), strict=True)])
            return own if offset is None else own + offset
        offset = self._bias if offset is None else offset
        return h.bmm(self._weight) if offset is None else offset.baddbmm(h, self._weight)
