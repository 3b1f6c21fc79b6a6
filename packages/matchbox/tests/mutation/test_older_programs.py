"""`Variable`, and an `out=` that resizes."""

import pytest
import torch
from torch.autograd import Variable

import matchbox
from matchbox.testing import assert_matches_loop


def shares_memory(x):
    Variable(x).mul_(2)
    return x.detach()


def state_of_its_own(x):
    h = Variable(torch.zeros(1, 4, dtype=x.dtype))
    h += x.sum(1)
    return h


def own_gradient(x):
    leaf = Variable(x.data, requires_grad=True)
    leaf.square().sum().backward()
    return leaf.grad


def in_a_comprehension(x):
    return torch.stack([Variable(step) * step for step in x[0]])


def into_a_new_tensor(x):
    out = torch.Tensor()
    same = torch.cat([x.detach().float()] * 2, 1, out=out) is out
    out[:, 0] = 1
    return out, same


def into_two(x):
    values, indices = x.new(), torch.LongTensor()
    torch.max(x.detach(), 2, out=(values, indices))
    return values, indices


def in_a_branch(x):
    out = Variable(x.data.new())
    if x.size(1) > 2:
        torch.arange(x.size(1), out=out)
    return out


def made_in_a_branch(x):
    if x.size(1) > 2:
        return torch.zeros(2, x.size(1), out=x.new())
    return torch.mul(x.detach()[0], 2, out=x.new())


@pytest.mark.parametrize(
    "function",
    [
        lambda x: Variable(x) * x,
        lambda x: Variable(data=x, requires_grad=False).requires_grad,
        lambda x: isinstance(x, Variable),
        lambda x: Variable(x.new(2, 3).zero_()) + x.sum(),
        lambda x: x.new(),
        lambda x: shares_memory(x.detach().clone()),
        state_of_its_own,
        own_gradient,
        in_a_comprehension,
        into_a_new_tensor,
        into_two,
        in_a_branch,
        made_in_a_branch,
    ],
)
def test_as_in_the_loop(x, function):
    assert_matches_loop(matchbox.batch(function), x)


def test_a_variable_outside_a_call(x):
    assert_matches_loop(lambda x: Variable(x) * x, x)
    assert Variable(x, requires_grad=True).requires_grad
    assert type(Variable(torch.ones(2))) is type(Variable()) is torch.Tensor
    with pytest.warns(UserWarning, match="volatile"):
        Variable(x, volatile=True)
    with pytest.raises(RuntimeError, match="floating point"):
        Variable(x.long(), requires_grad=True)


def with_a_view(x):
    out = x.new()
    view = out[:]
    return torch.neg(x, out=out), view


def of_two_ranks(x):
    out = x.new()
    if x.size(1) > 2:
        torch.neg(x, out=out)
    return out


@pytest.mark.parametrize("function", [with_a_view, of_two_ranks])
def test_what_cannot_be_resized_is_refused(x, function):
    with pytest.raises(matchbox.BatchError, match="out= would"):
        matchbox.batch(function)(x)
