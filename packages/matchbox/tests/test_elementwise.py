import pytest
import torch
import torch.nn.functional as F

from matchbox.rules.elementwise import NARY, UNARY
from matchbox.testing import assert_matches_loop


@pytest.mark.parametrize("name", sorted(set(UNARY.split()) - {"cuda", "empty_like"}))
def test_every_unary_op(make, name):
    if name.startswith("rand"):
        drawn = getattr(torch, name)(make((2, 2), 3)).examples()
        assert not torch.equal(*drawn)
        return
    op = getattr(F, name, None) or getattr(torch.Tensor, name, None) or getattr(torch, name)
    extra = {"threshold": (0.1, 2.0), "full_like": (3,)}.get(name, ())
    batch = make((3, 0, 1), 2, high=5 if name in ("bitwise_not", "__invert__") else None)
    assert_matches_loop(lambda x: op(x, *extra), batch, strict=True)


@pytest.mark.parametrize("name", NARY.split())
def test_every_nary_op(make, name):
    high = 5 if name.startswith("bitwise") else None
    operands = [make((3, 0, 1), 2, high=high), make((3, 0, 1), 1, high=high)]
    if name in ("addcmul", "addcdiv", "lerp"):
        operands.append(make((1, 1, 1), 2))
    if name == "floor_divide":  # PyTorch has no gradient for it.
        operands = [(10 * x.abs()).long() + 1 for x in operands]
    assert_matches_loop(getattr(torch, name), *operands, strict=True)
