import pytest
import torch

import matchbox


@pytest.mark.parametrize(
    ("op", "kind"),
    [
        (lambda x: x[:, 2], IndexError),
        (lambda x: x + torch.ones(3, 4), RuntimeError),
        (lambda x: x.view(1, 3, 4), RuntimeError),
        (lambda x: x[:, 1:].amax(1), IndexError),
        (lambda x: torch.stack(x[:, 1:].unbind(1)), RuntimeError),
    ],
)
def test_the_loops_error_names_the_example_and_the_line(make, op, kind):
    with pytest.raises(kind) as caught:
        op(make((3, 1, 2), 4)[:, :2])
    assert "on example" in caught.value.__notes__[0]
    assert "test_fallback.py" in caught.value.__notes__[0]


def test_printing_a_loss_points_to_the_mean():
    loss = matchbox.MaskedBatch.fromlist([torch.ones(1, 2), torch.ones(1, 3)]).sum()
    with pytest.raises(matchbox.BatchError, match=r"\.batch_mean\(\)"):
        f"{loss.item():.3f}"
