import torch
import torch.nn.functional as F
from torch.testing import assert_close

from matchbox import MaskedBatch


def test_max_norm_shrinks_only_the_rows_that_are_looked_up():
    ours, ids = torch.randn(5, 3) * 9, [torch.tensor([[0, 2]]), torch.tensor([[2, 3, 3]])]
    looped = ours.clone()
    out = F.embedding(MaskedBatch.fromlist(ids), ours, max_norm=1.0)
    assert_close(out.examples(), [F.embedding(own, looped, max_norm=1.0) for own in ids])
    assert_close(ours, looped)
