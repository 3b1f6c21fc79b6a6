import pytest
import torch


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
    assert "test_errors.py" in caught.value.__notes__[0]
