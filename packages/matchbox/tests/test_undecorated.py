"""A module that is given a batch draws for each example, without the decorator too."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import matchbox
from matchbox import BatchError, MaskedBatch


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@pytest.fixture
def zeros():
    return MaskedBatch.fromlist([torch.zeros(1, 64)] * 3)


def count(batch):
    return len(batch.data.unique(dim=0))


DRAWS = {
    "randn": lambda x: x + torch.randn(x.shape),
    "scalar": lambda x: x + torch.rand([]),
    "integers": lambda x: x + torch.randperm(64),
    "in place": lambda x: x + torch.empty(1, 64).normal_(),
    "data.new": lambda x: x + x.new(64).uniform_(),
    "plain input": lambda x: x + F.dropout(torch.ones(64)),
    "distribution": lambda x: x + torch.distributions.Normal(0.0, 1.0).sample((64,)),
    "no batch argument": lambda x: x + Calling(torch.randn)(64),
    "decorated": lambda x: x + matchbox.batch(Calling(torch.randn))(64),
}


@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
def test_draws(zeros, draw):
    model = Calling(draw)
    assert count(model(zeros)) == count(model(x=zeros)) == 3
    assert count(nn.Sequential(model)(zeros)) == 3
    assert count(Calling(lambda given: draw(given["x"]))({"x": zeros})) == 3
    assert type(model(torch.zeros(1, 64))) is torch.Tensor
    assert not torch.overrides.has_torch_function((torch.ones(1),))


def test_in_a_hook_of_one_of_pytorchs_modules(zeros):
    layer = nn.Tanh()
    layer.register_forward_hook(lambda module, inputs, output: output + torch.randn(64))
    assert count(layer(zeros)) == 3


def test_python_and_numpy(zeros):
    class Jitter(nn.Module):
        def forward(self, x):
            return x + self.shift()

        def shift(self):
            return random.random()

    class Noise(nn.Module):
        generator = np.random.default_rng(0)

        def forward(self, x):
            return x + self.generator.normal()

    assert count(Jitter()(zeros)) == count(Noise()(zeros)) == 3


def test_a_module_may_still_look_across_examples(x):
    def padded(x):
        return MaskedBatch(F.dropout(x.data) + torch.randn(x.data.shape), x.mask, x.dims)

    def by_hand(x):
        return MaskedBatch.fromlist([e + torch.randn(e.shape) for e in x.examples()])

    def shuffled(x):
        return x.batch_select(torch.randperm(x.batch_size))

    for function in padded, by_hand, shuffled, lambda x: x + torch.randn(x.maxsize()):
        torch.manual_seed(0)
        expected = function(x).data
        torch.manual_seed(0)
        assert Calling(function)(x).data.equal(expected)
    assert type(Calling(lambda x: (x + torch.rand(4)).batch_mean())(x)) is torch.Tensor


def test_but_then_cannot_share_a_draw(zeros):
    def peek(x):
        return x - x.batch_mean() + torch.randn(x.shape) * 2

    with pytest.raises(BatchError, match=r"test_undecorated.py:\d+: All examples would share"):
        Calling(peek)(zeros)


def test_weights_are_drawn_once(zeros):
    model = Calling(nn.LazyLinear(3))
    assert model(zeros).shape == (1, 3) and type(model.function.weight) is nn.Parameter


def test_noise_in_a_buffer_is_refused(zeros):
    noise = torch.zeros(64)
    with pytest.raises(BatchError, match="normal_ would write each example's own values"):
        Calling(lambda x: x + noise.normal_())(zeros)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_draws_the_same_again_or_is_refused(x, reentrant):
    def scale(x):
        return x * torch.rand(4)

    y = Calling(lambda x: checkpoint(Calling(scale), x, use_reentrant=reentrant))(
        x.requires_grad_()
    )
    y.batch_sum().backward()
    torch.testing.assert_close((x.grad * x).data, y.data)
    with pytest.raises(BatchError, match="This checkpoint could not draw"):
        Calling(lambda x: checkpoint(scale, x, use_reentrant=reentrant))(x)
