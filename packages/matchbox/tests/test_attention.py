import pytest
import torch
import torch.nn.functional as F

from matchbox import MaskedBatch
from matchbox.testing import assert_matches_loop


@pytest.mark.parametrize("causal", [False, True])
def test_lengths_far_apart_are_padded_in_several_groups(make, causal):
    def attend(x):
        fused = F.scaled_dot_product_attention(x, x, x, is_causal=causal)
        return fused, (x @ x.mT).softmax(-1) @ x, (x @ x.mT).amax(1)

    assert_matches_loop(attend, make((300, 2, 1, 150, 3, 290, 20), 4), strict=True)


@pytest.mark.parametrize(
    "op",
    [
        lambda x: F.scaled_dot_product_attention(x, x, x),
        lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True),
        lambda x: (x @ x.mT).softmax(-1) @ x,
        lambda x: x.logsumexp(1),
        lambda x: x.sum(1),
    ],
)
def test_nan_stays_in_its_own_example(op):
    clean = torch.randn(1, 2, 4, requires_grad=True)
    batch = MaskedBatch.fromlist([torch.full((1, 5, 4), torch.nan), clean])
    out = op(batch).examples()[1]
    torch.testing.assert_close(out, op(clean))
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), clean) for y in (out, op(clean))))
