"""Spellings that ordinary model code uses, each against the loop."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import matchbox
from matchbox import BatchError
from matchbox.testing import assert_matches_loop

PROGRAMS = []


def program(function):
    PROGRAMS.append(function)
    return function


@program
def accumulate_from_zero_in_a_branch(x):
    total = 0
    for step in x.unbind(1):
        if step.sum() > 0:
            total += step.sum()
    total /= x.size(1)
    return total


@program
def rebind_then_write(x):
    h = x.new_zeros(1, 4)
    for step in x.unbind(1):
        if step[0, 0] > -0.5:
            if step[0, 1] > 0:
                h = h * 2
            h += step
        elif step[0, 2] > 1:
            break
        h -= 1
    return h


@program
def two_names_for_one_tensor_in_the_other_arm(x):
    a = b = x.sum(1)
    if x.sum() > 0:
        a, b = a * 2, b * 3
    else:
        a += 1
        b = b + 0
    return a, b


@program
def stacked_cells(x):
    states = [x.new_zeros(1, 4)] * 2
    for step in x.unbind(1):
        for layer, h in enumerate(states):
            states[layer] = step = (step + h).tanh()
    return torch.stack(states)


@program
def enumerate_sees_a_write_ahead(x):
    steps = list(x.unbind(1))
    for i, step in enumerate(steps):
        if i + 1 < len(steps):
            steps[i + 1] = steps[i + 1] + step
    return torch.stack(steps, 1)


@program
def backward_direction(x):
    h, inserted, appended = x.new_zeros(1, 4), [], []
    for step in reversed(x.unbind(1)):
        h = (h + step).tanh()
        inserted.insert(0, h)
        appended.append(h)
    appended.reverse()
    if x.sum() > 0:
        appended.reverse()
        inserted.insert(-1, h * 2)
    return torch.stack(inserted, 1), torch.stack(appended, 1)


@program
def unbind_gives_a_tuple(x):
    steps = before = x.unbind(1)[1:]
    steps += (x[:, 0],)
    return len(before), len(steps), isinstance(steps, tuple), isinstance(steps, list)


@program
def shapes_act_as_sizes(x):
    halves = x.reshape(x.shape[:2] + torch.Size([2, 2]))
    return halves, x.shape[1:].numel(), x.shape[2:].numel(), isinstance(x.shape, torch.Size)


@program
def log_probability(x):
    return torch.distributions.Normal(x, 1.0, validate_args=False).log_prob(x * 2)


@program
def sizes_in_lists(x):
    return torch.LongTensor([x.size(1)]), torch.Tensor([[x.size(1), 2]]), np.array([x.size(1), 2])


@program
def stack_of_mixed_dtypes(x):
    return torch.stack([s if s.sum() > 0 else s.long() for s in x.unbind(1)] + [x[:, 0]])


@program
def views_of_a_later_argument(x):
    torch.einsum("btc->bct", x).add_(1)
    torch.broadcast_tensors(x * 2, x)[1].mul_(2)
    view = torch.transpose(input=x, dim0=1, dim1=2)
    x -= 3
    return x, view


@program
def a_view_outlives_its_index(x):
    own, shared = x[0, :, 0].argmax(), torch.tensor(1)
    row, column = x[:, own], x[..., shared]
    own.zero_()
    shared += 1
    row += 1
    column *= 2
    return x, row, column


@program
def own_running_statistics(x):
    mean, variance = x.new_zeros(4), torch.ones(4, dtype=x.dtype)
    F.batch_norm(torch.cat([x, x * 2], 1).mT.detach(), mean, variance, training=True)
    return mean, variance


@program
def own_leaf(x):
    delta = x.new_zeros(4, requires_grad=True)
    (x.detach() * delta).sum().backward()
    return delta.grad


@pytest.mark.parametrize("lengths", [(3, 1, 6, 2, 6, 4, 5, 7), (3, 3, 3), (4,)])
@pytest.mark.parametrize("function", PROGRAMS)
def test_matches_the_loop(make, function, lengths):
    assert_matches_loop(matchbox.batch(function), make(lengths, 4))


def gradient_of_a_plain_leaf(x):
    delta = torch.zeros(4, requires_grad=True)
    (x * delta).sum().backward()
    return delta.grad


def test_a_plain_leaf_cannot_take_each_examples_gradient(x):
    with pytest.raises(BatchError, match=r"test_model_idioms.py:\d+"):
        matchbox.batch(gradient_of_a_plain_leaf)(x)
