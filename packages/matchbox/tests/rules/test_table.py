"""The keywords that a rule takes, whichever of PyTorch's spellings the user chose."""

import pytest
import torch

from matchbox.testing import assert_matches_loop


@pytest.mark.parametrize(
    "op",
    [
        lambda x: torch.max(input=x, axis=1, keepdims=True),
        lambda x: torch.prod(input=x, axis=1),
        lambda x: torch.cat(tensors=[x, x], axis=1),
        lambda x: torch.narrow(input=x, axis=1, start=0, length=1),
        lambda x: torch.reshape(input=x, shape=(-1,)),
        lambda x: torch.broadcast_to(input=x, size=(2, -1, -1)),
        lambda x: torch.cosine_similarity(x, x.cos(), axis=1),
        lambda x: torch.where(condition=x > 0, input=x, other=0.0),
        lambda x: x.tensor_split(sections=2, axis=1),
    ],
)
def test_other_spellings_reach_the_rule(x, op):
    assert_matches_loop(op, x, strict=True)


def test_two_spellings_of_one_keyword_raise(x):
    with pytest.raises(TypeError):
        x.sum(dim=1, axis=2)
