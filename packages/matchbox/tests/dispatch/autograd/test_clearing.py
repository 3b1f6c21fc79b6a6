"""Clearing and setting gradients and their flags in a loop that some examples have left."""

import pytest
import torch
from torch import nn

import matchbox
from matchbox import BatchError
from matchbox.testing import assert_matches_loop


def to_none(d, optimizer):
    d.grad = None


def to_ones(d, optimizer):
    d.grad = torch.ones_like(d)


CLEAR = [to_none, to_ones, lambda _, o: o.zero_grad(), lambda _, o: o.zero_grad(set_to_none=False)]


@pytest.mark.parametrize("clear", CLEAR)
@pytest.mark.parametrize("options", [{}, {"momentum": 0.9}, {"weight_decay": 0.1}])
def test_an_optimiser_of_the_examples_own(x, clear, options):
    @matchbox.batch
    def descend(x):
        d = torch.zeros_like(x, requires_grad=True)
        optimizer = torch.optim.SGD([d], 0.1, **options)
        for step in range(5):
            clear(d, optimizer)
            if step == x.size(1):
                break
            (x.detach() + d).sin().sum().backward()
            optimizer.step()
        return d.detach(), d.grad

    assert_matches_loop(descend, x)


@pytest.mark.parametrize("clear", CLEAR)
def test_the_other_examples_keep_their_gradient(x, clear):
    @matchbox.batch
    def run(x):
        d = x.detach().requires_grad_()
        d.sin().sum().backward()
        if x.size(1) > 2:
            clear(d, torch.optim.SGD([d]))
        cleared = None if d.grad is None else d.grad.clone()
        if x.size(1) % 2:
            d.cos().sum().backward()
        return cleared, d.grad

    assert_matches_loop(run, x)


def by_hand(layer):
    for parameter in layer.parameters():
        parameter.grad = None


SHARED = [by_hand, nn.Module.zero_grad, lambda m: torch.optim.SGD(m.parameters()).zero_grad(False)]


@matchbox.batch
def attack(x, layer, clear):
    a = x.detach().clone()
    for _ in range(x.size(1)):
        a.requires_grad = True
        clear(layer)
        layer(a).square().sum().backward()
        a = (a - 0.2 * a.grad).detach()
    return a


@pytest.mark.parametrize("clear", SHARED)
@pytest.mark.parametrize("reset", [*SHARED, lambda m: [p.grad.zero_() for p in m.parameters()]])
@pytest.mark.parametrize("inside", [False, True])
def test_a_shared_gradient_that_some_cleared_may_not_be_read(x, clear, reset, inside):
    layer = nn.Linear(4, 4).double()
    assert_matches_loop(attack, x, layer, clear)
    attack(x, layer, clear)
    layer.float().double()(x).batch_sum().backward()
    for read in torch.optim.SGD(layer.parameters()).step, lambda: layer.bias.grad.data.sum():
        with pytest.raises(BatchError, match="Only some examples cleared this gradient"):
            read()
    matchbox.batch(lambda x: reset(layer))(x) if inside else reset(layer)
    layer(x).batch_sum().backward()
    assert layer.bias.grad.tolist() == [22] * 4


def assigned(y, flag):
    y.requires_grad = flag


@pytest.mark.parametrize("change", [assigned, lambda y, flag: y.requires_grad_(flag)])
def test_requires_grad_reaches_only_the_running_examples(x, change):
    @matchbox.batch
    def switch_off(x):
        if x.size(1) > 2:
            change(x, False)

    with pytest.raises(BatchError, match=r"y = y\.detach"):
        switch_off(x.detach().requires_grad_())

    @matchbox.batch
    def run(x):
        y = x.detach()
        if x.size(1) > 2 or x.size(1) == 2:
            change(y, True)
        else:
            change(y, False)
        if y.requires_grad:
            y.sin().sum().backward()
        return y.requires_grad, y.is_leaf, (y * 2).requires_grad, y.grad

    assert_matches_loop(run, x)


def test_another_attribute_of_a_tensor_is_refused(x):
    @matchbox.batch
    def run(x):
        if x.size(1) > 2:
            x.name = "long"

    with pytest.raises(BatchError, match="set the attribute name of a tensor"):
        run(x)
