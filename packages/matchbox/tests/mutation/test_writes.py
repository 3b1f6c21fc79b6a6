"""A write reaches every alias that it would in the loop, or is refused."""

import pytest
import torch
import torch.nn.functional as F

import matchbox
from matchbox import BatchError
from matchbox.testing import assert_matches_loop

ALIASING = []


def aliasing(function):
    ALIASING.append(function)
    return function


@aliasing
def write_to_a_view(x):
    x[:, 1:].mul_(2)
    x[:, -1] += 1
    x.transpose(1, 2)[:, 0].zero_()
    return x


@aliasing
def write_to_the_base(x):
    views = x[:, :-1], x[:, -1], x.view(-1)[2:], x.diagonal(0, 1, 2)
    x *= 3
    return views


@aliasing
def write_to_a_sibling(x):
    head, tail = x[:, :2], x[:, 1:]
    tail.mul_(-2)
    F.relu(head[..., 0], inplace=True)
    return x, head, tail


@aliasing
def reshape_copies_for_some_examples(x):
    flat, dense = x.transpose(1, 2).reshape(-1), x.transpose(1, 2).contiguous()
    flat += 1
    dense *= 2
    x -= 5
    return x, flat, dense


@aliasing
def no_op_conversions_return_the_same_tensor(x):
    x.double().add_(1)
    x.contiguous().mul_(2)
    x.clone().zero_()
    return x


@aliasing
def writes_with_no_rule(x):
    x[x > 1] = 0.5
    x.index_fill_(2, torch.tensor([1]), 3.0)
    x.diagonal(0, 1, 2).add_(1)
    return x


@aliasing
def write_in_a_branch(x):
    first = x[:, 0]
    if x.sum() > 0:
        x.neg_()
    for i in range(1, x.size(1)):
        x[:, i] = x[:, i] + x[:, i - 1]
    return x, first


@aliasing
def write_to_a_later_step(x):
    x = x.detach().clone()  # Autograd forbids this, in a loop too.
    total, halves = 0, x.chunk(2, -1)
    for step in x.unbind(1):
        total = total + step
        x[:, -1] += 1
    return total, halves


@aliasing
def write_after_a_merge(x):
    h = x.sum(1)
    for step in x.unbind(1):
        if step.sum() > 0:
            h = h + step
    h += 1
    return h


@aliasing
def write_into_a_new_plain_tensor(x):
    out = torch.zeros(1, 3, dtype=x.dtype)
    alias = out
    out[:, 0] = x.sum()
    return alias


@aliasing
def write_through_views_of_a_new_plain_tensor(x):
    out = torch.zeros(2, 4, dtype=x.dtype)
    (first, second), corner = out.unbind(0), out[1:][:, :2].T
    second = out[1]
    out[0] += x[0, 0].detach()
    if x.size(1) > 2:
        corner.add_(1)
    return out, first, second, corner


@aliasing
def accumulate_into_a_new_plain_tensor(x):
    out = torch.zeros(6, 4, dtype=x.dtype)
    for t in range(x.size(1)):
        out[t // 2] += x[0, t]
    return out


@aliasing
def change_the_shape_in_place(x):
    y = x[:, 1:]
    last = y[..., -1]
    y.squeeze_(0).t_().unsqueeze_(1)
    y[0] += 1
    x *= 2
    return x, y, last


@pytest.mark.parametrize("function", ALIASING)
def test_writes_reach_every_alias(x, function):
    assert_matches_loop(matchbox.batch(function), x)


BUFFER = torch.zeros(9, dtype=torch.float64)


def into_an_outer_tensor(x):
    BUFFER[0] = x.sum()


def into_an_outer_tensor_in_a_branch(x):
    if x.size(1) > 2:
        BUFFER.add_(1)


def into_a_view_of_a_plain_tensor(x):
    BUFFER[: x.size(1)].add_(1)


def into_a_plain_tensor_that_has_an_unknown_view(x):
    out = torch.zeros(3)
    array = out.numpy()
    out[0] = x.sum()
    return array


def under_a_per_example_view(x):
    table = torch.zeros(9)
    view = table[: x.size(1)]
    table += 1
    return view


def write_under_an_array(x):
    part = x.numpy()[0]
    x += 1
    return part


def write_to_a_twin_made_while_others_wait(x):
    a = x.sum(1)
    b = a[:] if x.size(1) > 2 else a * 2
    if x.size(1) == 6:
        b = b * 3
    else:
        b += 1
    return a


def assign_data(x):
    x.data = x * 2


def into_a_tensor_that_is_a_view_for_some(x):
    y = x[:, 1:] if x.size(1) > 2 else x * 2
    y += 1


@pytest.mark.parametrize(
    "function",
    [
        into_an_outer_tensor,
        into_an_outer_tensor_in_a_branch,
        into_a_view_of_a_plain_tensor,
        into_a_plain_tensor_that_has_an_unknown_view,
        under_a_per_example_view,
        into_a_tensor_that_is_a_view_for_some,
        write_under_an_array,
        write_to_a_twin_made_while_others_wait,
        assign_data,
    ],
)
def test_writes_that_cannot_be_exact_are_refused(x, function):
    with pytest.raises(BatchError, match=r"test_writes.py:\d+"):
        matchbox.batch(function)(x)
    assert not BUFFER.any()


def test_a_write_into_a_plain_tensor_is_refused_without_the_decorator(x):
    with pytest.raises(BatchError, match="new_zeros"):
        torch.zeros(1, 4)[:] = x[:, 0]


def test_an_array_that_is_gone_stops_no_write(x):
    def function(x):
        x = x.detach().clone()
        total = float(x.numpy().sum())
        return x.add_(total)

    assert_matches_loop(matchbox.batch(function), x)


def test_an_array_from_a_batch_cannot_take_a_write_that_the_batch_would_miss(make):
    with pytest.raises(ValueError, match="read-only"):
        make((2,), 4).numpy()[:] = 3


def test_out_of_the_right_shape_is_one_op(make):
    @matchbox.batch
    def offsets(counts):
        out = counts.new_zeros(1, counts.size(1) + 1)
        if counts.size(1) != 2:
            assert torch.cumsum(counts, 1, out=(tail := out[:, 1:])) is tail
        return out, torch.add(counts, 1, out=torch.empty_like(counts))

    assert_matches_loop(offsets, make((3, 1, 2, 5), high=9), strict=True)


def test_a_new_tensor_may_get_the_address_of_one_that_was_merged(x):
    @matchbox.batch
    def fill(x):
        kept = [torch.ones(4) if x.size(1) % 2 else torch.zeros(4) for _ in range(2)]
        for _ in range(20):
            kept.append(torch.ones(4) if x.size(1) % 2 else torch.zeros(4))
            kept.append(torch.zeros(4))
            kept[-1][0] = x.size(1)
        return torch.stack(kept)

    assert_matches_loop(fill, x)
