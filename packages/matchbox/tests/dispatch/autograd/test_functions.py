"""Custom `autograd.Function`s, which bypass the dispatcher."""

import pytest
import torch

import matchbox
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


class _Logging(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, log):
        log.append(x.sum())
        return x * len(log)


def test_a_function_may_not_change_the_examples_own_list(x):
    with pytest.raises(matchbox.BatchError, match="changes a list or an object"):
        matchbox.batch(lambda x: _Logging.apply(x, []))(x)
