import pytest
import torch

from matchbox import MaskedBatch
from matchbox.testing import assert_matches_loop


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_long_sums_keep_their_precision(dtype):
    batch = MaskedBatch.fromlist([torch.full((1, n), 0.1, dtype=dtype) for n in (200_000, 3)])
    assert_matches_loop(lambda x: (x.sum(), x.mean(1)), batch, strict=True)
