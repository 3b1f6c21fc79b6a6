"""Ops and rules of the user's own."""

import pytest
import torch

import matchbox
from matchbox import BatchError, MaskedBatch, private
from matchbox.dispatch import user_rules
from matchbox.testing import assert_matches_loop


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, gradient):
        return 3 * gradient * ctx.saved_tensors[0] ** 2


@torch.library.custom_op("matchbox_tests::cube", mutates_args=())
def cube(x: torch.Tensor) -> torch.Tensor:
    return x**3


cube.register_autograd(
    Cube.backward, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs)
)


@pytest.fixture
def _own_rules(monkeypatch):
    monkeypatch.setattr(user_rules, "USER_RULES", {})


@pytest.mark.usefixtures("_own_rules")
@pytest.mark.parametrize(
    ("op", "call"),
    [
        (Cube, lambda x: Cube.apply(x)),
        (cube, cube),
        (cube, torch.ops.matchbox_tests.cube),
        (torch.erf,) * 2,
    ],
)
def test_a_users_rule_sees_a_whole_batch_even_in_a_branch(x, op, call):
    sizes = []

    @matchbox.rule(op)
    def padded(x):
        sizes.append(x.batch_size)
        return MaskedBatch(call(x.data), x.mask, x.dims)

    assert_matches_loop(matchbox.batch(lambda x: call(x) if x.size(1) > 2 else x), x, strict=True)
    assert sizes == [4]


@pytest.mark.usefixtures("_own_rules")
def test_a_users_rule_may_decline_but_not_return_padded_data(x):
    matchbox.rule(Cube)(lambda x: NotImplemented)
    assert_matches_loop(Cube.apply, x)
    matchbox.rule(Cube)(lambda x: x.data**3)
    with pytest.raises(BatchError, match="a batch of 6 examples, but returned a plain tensor"):
        Cube.apply(x)


def test_a_rule_that_would_never_run_is_refused():
    with pytest.raises(TypeError, match="would never run"):
        matchbox.rule(lambda x: x)


EARLY_NAME = Cube.apply


def test_a_name_for_apply_keeps_the_gradient_or_raises(x):
    if torch.__version__ < "2.14":
        assert_matches_loop(EARLY_NAME, x)
    # From torch 2.14, this is what such a name holds.
    direct = private.direct_apply(Cube)
    with pytest.raises(BatchError, match="called by another name"):
        direct(x)
