"""Ops with no batch among their arguments: each example still draws for itself."""

import random

import pytest
import torch
import torch.nn.functional as F

import matchbox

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
