import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from matchbox import MaskedBatch


@pytest.mark.parametrize(
    ("op", "spatial", "batched"),
    [
        (F.dropout1d, 1, True),
        (F.dropout1d, 1, False),
        (F.dropout2d, 2, True),
        (F.dropout3d, 3, False),
        (F.feature_alpha_dropout, 2, True),
    ],
)
def test_channel_dropout_draws_for_each_example_and_channel(op, spatial, batched):
    x = MaskedBatch.fromlist([torch.ones(1, 400, *[n] * spatial) for n in (2, 3)])
    x = x if batched else x[0]
    first, second = (e.reshape(400, -1) for e in op(x, 0.25, True).examples())
    assert (first == first[:, :1]).all()
    assert (second == second[:, :1]).all()
    assert not torch.equal(first[:, 0], second[:, 0])
    assert_close(first.unique(), op(x.examples()[0], 0.25, True).unique())
    assert 60 < (first[:, 0] == first.min()).sum() < 140
