"""Things that would be silently wrong if nothing guarded them."""

import contextlib
import random

import pytest
import torch
import torch.nn.functional as F

import matchbox
from matchbox import BatchError
from matchbox.testing import assert_matches_loop


class ReverseGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -gradient * gradient.size(1)


@pytest.mark.parametrize("decorate", [matchbox.batch, lambda function: function])
def test_custom_function_keeps_its_gradient(x, decorate):
    assert_matches_loop(decorate(lambda x: ReverseGradient.apply(x * 2).tanh()), x)


DRAWS = [
    lambda x: torch.randn(1, 8),
    lambda x: torch.rand(8) + x.sum() * 0,
    lambda x: torch.randint(10**6, (3,)),
    lambda x: torch.randperm(40),
    lambda x: torch.empty(8).normal_(),
    lambda x: torch.nn.init.uniform_(torch.empty(8)),
    lambda x: torch.randn_like(torch.ones(8)),
    lambda x: F.dropout(torch.ones(64)),
    lambda x: F.dropout(x.new_ones(64)),
    lambda x: torch.multinomial(torch.ones(1000), 4),
    lambda x: torch.distributions.Normal(torch.zeros(3), 1.0).sample(),
    lambda x: torch.distributions.Normal(x.new_zeros(3), 1.0).rsample(),
    lambda x: torch.tensor(random.random()),
]


@pytest.mark.parametrize("draw", DRAWS)
def test_each_example_draws_for_itself(x, draw):
    drawn = matchbox.batch(draw)(x).examples()
    assert len({tuple(example.flatten().tolist()) for example in drawn}) == x.batch_size
    assert drawn[0].shape == draw(x.examples()[0]).shape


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
    ],
)
def test_writes_that_cannot_be_exact_are_refused(x, function):
    with pytest.raises(BatchError, match=r"test_traps.py:\d+"):
        matchbox.batch(function)(x)
    assert not BUFFER.any()


def test_a_write_into_a_plain_tensor_is_refused_without_the_decorator(x):
    with pytest.raises(BatchError, match="new_zeros"):
        torch.zeros(1, 4)[:] = x[:, 0]


@pytest.mark.parametrize(
    "use",
    [
        lambda x: torch.arange(9.0)[: x.size(1)],
        lambda x: torch.ones(x.size(1), x.size(1)),
        lambda x: torch.ones(2, x.size(1)),
        lambda x: torch.tensor(x.size(1)),
        lambda x: torch.tensor([x.sum(), x.mean()]),
        lambda x: torch.ones(1).expand(x.size(1)),
        lambda x: torch.Size([1, x.size(1)]),
        lambda x: list(range(x.size(1))),
        lambda x: [1, 2, 3, 4, 5, 6, 7][x.size(1)],
        lambda x: f"{x.size(1)}",
        lambda x: 1 if x.size(1) > 2 else 0,
        lambda x: float(x.sum()),
        lambda x: x.size(1) / 2 * x.long(),
        lambda x: sum(1 for _ in x.unbind(1)),
        lambda x: torch.nn.Parameter(x.detach()).sum(),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_without_the_decorator_a_placeholder_is_never_read(x, use):
    """Raising is fine, and so is the loop's answer. Any other answer is an AssertionError."""
    with contextlib.suppress(RuntimeError, TypeError):
        assert_matches_loop(use, x)


def test_an_undecorated_loop_does_not_drop_examples(x):
    with pytest.raises(BatchError, match=r"@matchbox\.batch"):
        for _ in x.unbind(1):
            pass


def test_lanes_are_never_intersected(x):
    escaped = []
    layer = torch.nn.Identity()
    layer.register_forward_hook(lambda _, args, out: escaped.append(out))
    matchbox.batch(lambda x: layer(x + 1) if x.size(1) > 2 else x)(x)
    for use in (lambda y: y + x, lambda y: y.examples(), lambda y: y.batch_sum(), lambda y: y.data):
        with pytest.raises(BatchError, match="missing for example 1"):
            use(escaped[0])


def test_batches_of_different_sizes_do_not_mix(make):
    with pytest.raises(BatchError, match="2 examples meets a batch of 3"):
        make((1, 1, 1), 2) + make((1, 1), 2)
