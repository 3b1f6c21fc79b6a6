"""What the cases cannot show: errors, exact promotion, and dtypes under autocast."""

import operator

import pytest
import torch

import matchbox
from matchbox import MaskedBatch
from matchbox.testing import assert_matches_loop

REFUSED = {
    "negative power": lambda x, t: x.long() ** (t - 2),
    "a number where a tensor is due": lambda x, t: torch.maximum(x, t),
    "a bool to subtract": lambda x, t: x - (t > 2),
    "a fill that overflows": lambda x, t: x.byte().masked_fill(x > 0, 100 * t),
    "another dtype": lambda x, t: torch.heaviside(x.float(), x.sum()),
}


@pytest.mark.parametrize("op", REFUSED.values(), ids=REFUSED)
def test_an_op_raises_where_the_loop_does(x, op):
    with pytest.raises((RuntimeError, TypeError)) as looped:
        [op(own, own.size(1)) for own in x.examples()]
    with pytest.raises(looped.type):
        op(x, x.size(1))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("op", [operator.add, operator.mul, operator.truediv, operator.lt])
def test_a_number_beside_half_precision_rounds_as_in_the_loop(make, op, dtype):
    x = (make((259, 2051)) * 4).to(dtype)
    assert_matches_loop(lambda x: op(x.detach(), x.size(1)), x, strict=True, rtol=0, atol=0)


def test_a_scalar_too_large_for_the_other_operand_is_not_cut(x):
    assert_matches_loop(lambda x: (x > 0).byte() / (300 * x.size(1)), x, strict=True)
    assert_matches_loop(lambda x: (x > 0).byte() / (x > 0).sum().mul(300), x, strict=True)
    assert_matches_loop(lambda x: (x > 0).byte() + 300 * x.size(1), x)


def test_a_square_root_by_a_per_example_exponent():
    x = MaskedBatch.fromlist([torch.full((1, n), -torch.inf) for n in (1, 2)])
    assert_matches_loop(lambda x: x.detach() ** (x.size(1) / 2), x)


def test_a_scalar_on_the_cpu_meets_a_batch_on_another_device(x, device):
    @matchbox.batch
    def scale(x):
        return x / torch.tensor(x.size(1))

    assert_matches_loop(scale, x.to(device), strict=True)
    with matchbox.explain(strict=True):
        assert scale(x.to("meta")).device.type == "meta"


def test_equal_sizes_broadcast_without_a_gather(make):
    x, table = make((3, 3), 4).requires_grad_(), torch.randn(3, 4).double().requires_grad_()
    assert_matches_loop(lambda x: x * table, x, parameters=[table], strict=True)
    with torch.profiler.profile() as profile:
        x * table
    names = {event.name for event in profile.events()}
    assert "aten::mul" in names
    assert not names & {"aten::index_select", "aten::copy_"}
