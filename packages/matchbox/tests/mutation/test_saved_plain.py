"""Writes to a plain tensor that PyTorch itself still refers to."""

import pytest
import torch

import matchbox


def test_a_state_that_autograd_has_saved(x):
    @matchbox.batch
    def step(x):
        state = torch.ones(1, 4, 2, dtype=x.dtype)
        before = state[:, :, 0]
        state[:, :, 0] = x[:, 0] * before
        return state, before

    x = x.requires_grad_()
    own = zip(*(item.examples() for item in step(x)), strict=True)
    torch.testing.assert_close(list(own), list(map(step, x.examples())))


def test_a_tensor_that_is_a_gradient_is_refused(x):
    weight = torch.zeros(4, dtype=torch.float64, requires_grad=True)

    @matchbox.batch
    def step(x):
        weight.grad = gradient = torch.zeros(4, dtype=x.dtype)
        gradient[:] = x[0, 0]

    with pytest.raises(matchbox.BatchError, match="plain tensor"):
        step(x)
