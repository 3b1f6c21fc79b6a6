"""What autograd says about each example."""

import pickle
import warnings

import pytest
import torch

import matchbox
from matchbox import BatchError, MaskedBatch
from matchbox.testing import assert_matches_loop

WEIGHT = torch.ones(4, dtype=torch.float64, requires_grad=True)


def long(x):
    return x.size(1) > 2


def flags(y):
    return y.requires_grad, y.is_leaf, y.grad_fn is None


def after_a_branch(x):
    y = x * 2 if long(x) else x.detach()
    z = y.tanh() + 1
    return flags(y), flags(z), flags(z * WEIGHT), (z * 2 if z.requires_grad else z)


def after_a_loop_and_a_write(x):
    h, out = x.new_zeros(1, 4), x.new_zeros(1, 4)
    for step in x.unbind(1)[2:]:
        h = h + step
    if x.size(1) == 1:
        out[:, :2] = x[:, 0, :2]
    return flags(h), flags(out), getattr(h + out, "requires_grad", None)


def of_a_leaf_that_some_kept(x):
    leaf = x.detach().requires_grad_()
    y = leaf if long(x) else leaf * 2
    (y * 3).sum().backward()
    weight = WEIGHT if long(x) else WEIGHT * 2
    return flags(y), flags(weight), y.grad if y.is_leaf else None


def of_a_constant_that_becomes_a_leaf(x):
    y = x.detach() * WEIGHT if long(x) else x.detach()
    z = y.requires_grad_() * 2
    return flags(y), flags(z), torch.autograd.grad(z.sum(), y)


def gradients_of_those_that_took_part(x):
    leaf = x.detach().requires_grad_()
    hidden = leaf * 2
    hidden.retain_grad()
    found = []
    if long(x):
        (hidden * (x.size(1) - 3)).sum().backward()  # One example's is zero, which is not None.
    found += leaf.grad is None, hidden.grad
    torch.autograd.grad((leaf * 2).sum(), leaf)
    found.append(leaf.grad is None)
    if x.size(1) == 1:
        leaf.sum().backward()
    found.append(None if leaf.grad is None else leaf.grad.clone())
    leaf.grad = None
    if x.size(1) == 2:
        leaf.sum().backward()
    return found, leaf.grad


def an_input_that_only_some_use(x):
    a, b = x.detach().requires_grad_(), x.detach().requires_grad_()
    loss = (a * b if long(x) else a * a).sum()
    found = torch.autograd.grad(loss, [a, b], allow_unused=True, retain_graph=True)
    zeros = torch.autograd.grad(loss, b, materialize_grads=True, retain_graph=True)
    try:
        return found, zeros, torch.autograd.grad(loss, b)
    except RuntimeError:
        return found, zeros


def a_hook_runs_for_those_that_have_a_gradient(x):
    leaf = x.detach().requires_grad_()
    hidden = leaf * 2
    hidden.register_hook(lambda gradient: gradient + 1)
    (hidden if long(x) else leaf).sum().backward()
    return leaf.grad


@pytest.mark.parametrize(
    "function",
    [
        after_a_branch,
        after_a_loop_and_a_write,
        of_a_leaf_that_some_kept,
        of_a_constant_that_becomes_a_leaf,
        gradients_of_those_that_took_part,
        an_input_that_only_some_use,
        a_hook_runs_for_those_that_have_a_gradient,
    ],
)
def test_matches_the_loop(x, function):
    assert_matches_loop(matchbox.batch(function), x)


def test_outside_the_decorator():
    x = MaskedBatch.fromlist([torch.ones(1, 2, requires_grad=True), torch.ones(1, 3)])
    assert (x * 2).requires_grad.examples() == [True, False]
    with pytest.raises(BatchError, match="A condition differs"):
        bool(x.requires_grad)

    leaf = x.detach().requires_grad_()
    leaf.examples()[1].sum().backward()
    first, second = leaf.grad.examples()
    assert first is None and second.tolist() == [[1, 1, 1]]
    with warnings.catch_warnings(action="error"):
        pickle.dumps(leaf)


@pytest.mark.parametrize("options", [{}, {"weight_decay": 0.1}, {"momentum": 0.9}])
def test_an_optimiser_moves_no_example_without_a_gradient(x, options):
    before = x.examples()[1].clone()
    optimizer = torch.optim.SGD([x.requires_grad_()], lr=0.1, **options)
    matchbox.batch(lambda x: x.sum() if long(x) else x.new_zeros(()))(x).batch_sum().backward()
    if options:
        with pytest.raises(BatchError, match=r"test_flags.py:\d+: Only some examples have a grad"):
            optimizer.step()
    else:
        optimizer.step()
    assert torch.equal(x.examples()[1], before)
