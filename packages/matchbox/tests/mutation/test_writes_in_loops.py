"""Writes, backward passes and caches, in loops whose examples take different paths."""

import gc

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import matchbox
from matchbox import BatchError, MaskedBatch
from matchbox.testing import assert_matches_loop
from matchbox.tracking import twins
from matchbox.values.layout import Layout

pytestmark = pytest.mark.usefixtures("as_if_large")


def accumulate_what_a_list_holds(x):
    h, states = x.new_zeros(1, 4), []
    for step in x.unbind(1):
        if step.sum() > 0:
            h = h * 2 + step
        if step[0, 0] > 0:
            h += step
        states.append(h)
    return torch.stack(states, 1)


def accumulate_after_a_loop(x):
    start = h = x.mean(1)
    for step in x.unbind(1):
        if step.sum() > 1:
            h = h + step
    h += 1
    return h, start


def accumulate_from_a_plain_tensor_while_others_wait(x):
    h = torch.zeros(1, 4, dtype=x.dtype)
    for step in x.unbind(1):
        if step[0, 0] > -1:
            if step.sum() > 0:
                h = h + step
            h += step
    return h


def write_through_a_view_of_a_twin(x):
    y = x.sum(1)
    z = y if x.size(1) > 2 else y * 3
    z[0, 1] += 2
    y[:, 0] = 5
    return y, z


def write_to_the_plain_twin(x):
    start = torch.ones(1, 4, dtype=x.dtype)
    h = start if x.size(1) > 2 else x.sum(1)
    start *= 3
    return h, start


def twins_through_a_plain_tensor_that_is_gone(x):
    start = torch.ones(1, 4, dtype=x.dtype)
    a = start if x.size(1) > 2 else x.sum(1)
    b = start if x.size(1) < 6 else x.mean(1)
    del start
    a += x[:, 0]
    return a, b


def change_between_two_uses_in_a_branch(x):
    y = x.sum(1)
    if x.size(1) > 2:
        first = y + 1
        y[:, 0] = 7
        with torch.no_grad():
            second = y + 2
        return first, second, y + 3
    return y, y, y


def checkpoint_in_a_branch(x):
    y = x.sum(1)
    if x.size(1) > 2:
        z = y.sin()
        return checkpoint(lambda z: z * y.cos() * y, z, use_reentrant=False)
    return y


def over_pieces(x):
    h, outputs = 0, []
    for index, piece in enumerate(x.split(2, 1)):
        h += piece.sum(1) * index
        outputs.append(piece + h)
    for piece, other in zip(x.chunk(3, 1), reversed(x[0].chunk(3)), strict=True):
        for step in piece.unbind(1):
            h = h.tanh() + step * len(other)
    return h, torch.cat(outputs, 1)


@pytest.mark.parametrize(
    "function",
    [
        accumulate_what_a_list_holds,
        accumulate_after_a_loop,
        accumulate_from_a_plain_tensor_while_others_wait,
        write_through_a_view_of_a_twin,
        write_to_the_plain_twin,
        twins_through_a_plain_tensor_that_is_gone,
        change_between_two_uses_in_a_branch,
        checkpoint_in_a_branch,
        over_pieces,
    ],
)
def test_matches_the_loop(x, function):
    assert_matches_loop(matchbox.batch(function), x, strict=True)


def test_a_write_that_a_plain_base_would_miss_is_refused(x):
    @matchbox.batch
    def function(x):
        base = torch.zeros(2, 4, dtype=x.dtype)
        h = base[:1] if x.size(1) > 2 else x.sum(1)
        h += x[:, 0]
        return base

    with pytest.raises(BatchError, match="cannot be changed in place"):
        function(x)


def backward_at_each_step(x, cell):
    h = None
    for step in x.unbind(1):
        h = cell(step, h)
        h.sum().backward()
        h = h.detach()


def backward_for_each_piece(x, cell):
    h = None
    for piece in x.split(2, 1):
        for step in piece.unbind(1):
            h = cell(step, h)
        h.sum().backward()
        h = h.detach()


def backward_when_each_example_likes(x, cell):
    h, loss = None, 0
    for t, step in enumerate(x.unbind(1)):
        h = cell(step, h)
        loss += h.sum()
        if step.sum() > 0 or t == x.size(1) - 1:
            loss.backward()
            h, loss = h.detach(), 0


@pytest.mark.parametrize(
    "function", [backward_at_each_step, backward_for_each_piece, backward_when_each_example_likes]
)
def test_truncated_backpropagation(x, function):
    cell, gradients = torch.nn.GRUCell(4, 3).double(), []
    for batched in (True, False):
        examples = [example.clone().requires_grad_() for example in x.examples()]
        for argument in [MaskedBatch.fromlist(examples)] if batched else examples:
            matchbox.batch(function)(argument, cell)
        gradients.append([leaf.grad for leaf in (*examples, *cell.parameters())])
        cell.zero_grad()
    torch.testing.assert_close(*gradients)


def test_a_long_loop_keeps_no_more_than_a_short_one(x):
    def census(result):
        gc.collect()
        kinds = (MaskedBatch, Layout, twins.Family)
        live = [item for item in gc.get_objects() if type(item) in kinds]
        return len(live) + sum(len(item.members) for item in live if type(item) is twins.Family)

    @matchbox.batch
    def function(x, steps):
        h = y = x.sum(1)
        for step in range(steps):
            if (h.sum() * 1000 + step).sin() > 0:
                h = h.sin() + y[:, :1]
            h += 0.1
        return h, y

    assert census(function(x, 400)) < census(function(x, 20)) + 200
