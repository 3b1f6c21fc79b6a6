"""What the cases cannot show: warnings, errors, and dtypes under autocast."""

import pytest
import torch
import torch.nn.functional as F

import matchbox
from matchbox import BatchError
from matchbox.testing import assert_matches_loop


@pytest.mark.parametrize("size_average", [None, False, True])
@pytest.mark.parametrize("reduce", [False, True])
def test_legacy_reductions(x, size_average, reduce):
    def loss(x):
        return F.mse_loss(x, x.cos(), size_average=size_average, reduce=reduce)

    with pytest.warns(UserWarning, match="deprecated"):
        assert_matches_loop(loss, x, strict=True)


def test_a_class_that_only_a_longer_example_has_raises(make):
    with pytest.raises(IndexError, match="out of bounds") as caught:
        F.cross_entropy(make((4, 2, 5)), torch.tensor([3]))
    assert "example 1" in caught.value.__notes__[0]


def test_the_weight_of_l1_loss_is_never_lost(x):
    def loss(x):
        return F.l1_loss(x, x.cos(), weight=x.abs())

    try:
        assert_matches_loop(loss, x)
    except BatchError as error:
        assert "reduction='none'" in str(error)


def test_ctc_of_an_impossible_alignment_leaves_the_others_alone(make):
    def loss(x, labels):
        logs = x.transpose(0, 1).log_softmax(2)
        return F.ctc_loss(logs, labels, (x.size(1),), (labels.size(1),))

    x, labels = make((6, 1, 4), 4), make((2, 3, 1), high=3) + 1
    assert loss(x, labels).data.isinf().tolist() == [False, True, False]
    assert_matches_loop(loss, x, labels, strict=True)


def test_autocast_gives_the_loops_dtypes(make, device):
    @matchbox.batch
    def losses(x):
        first = torch.zeros(1, dtype=torch.int64, device=device)
        return F.cross_entropy(x[..., 0], first), F.cross_entropy(x[:, 0], first), F.mse_loss(x, -x)

    x = make((3, 1, 2), 2).to(device, torch.bfloat16)
    with torch.autocast(device, torch.bfloat16), torch.no_grad():
        assert_matches_loop(losses, x, strict=True, rtol=0.02, atol=0.02)
