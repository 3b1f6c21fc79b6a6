"""The grouped product of a mixture of experts. It has no kernel for float64."""

import pytest
import torch
import torch.nn.functional as F

import matchbox
from matchbox.testing import assert_matches_loop

CLOSE = {"rtol": 1e-4, "atol": 1e-5}


def through_experts(x, ids, weight):
    """Rows with an id that no expert has stay behind the last end."""
    ends = (ids[0, :, None] <= torch.arange(len(weight))).sum(0, dtype=torch.int32)
    rows = x[0].where(torch.arange(x.size(1))[:, None] < ends[-1], 0)  # Their gradient is unset.
    return F.grouped_mm(rows, weight, offs=ends)[: ends[-1]]


@pytest.mark.parametrize("seed", range(4))
def test_values_and_gradients(make, seed):
    torch.manual_seed(seed)
    lengths = torch.randint(1, 9, (5,)).tolist()
    x, ids = make(tuple(lengths), 4, dtype=torch.float32), make(tuple(lengths), high=4)
    weight = torch.randn(3 + seed % 2, 8, 4, requires_grad=True)

    @matchbox.batch
    def run(x, ids):
        return through_experts(x, ids, weight.mT)

    assert_matches_loop(run, x, ids, parameters=[weight], strict=True, **CLOSE)


def test_an_unused_result_stays_out_of_the_gradient(make):
    x, ids = make((3, 5, 2), 4, dtype=torch.float32), make((3, 5, 2), high=3)
    weight = torch.randn(3, 4, 4, requires_grad=True)

    @matchbox.batch
    def run(x, ids):
        unused = x.size(1) == 5
        out = through_experts(x / (0 if unused else 1), ids, weight)
        return x[0] if unused else out

    assert_matches_loop(run, x, ids, parameters=[weight], strict=True, **CLOSE)
