"""Ordinary Python cannot take a per-example value for one that all examples share."""

import contextlib

import pytest
import torch

import matchbox
from matchbox import BatchError
from matchbox.testing import assert_matches_loop


@pytest.mark.parametrize(
    "use",
    [
        lambda x: torch.arange(9.0)[: x.size(1)],
        lambda x: torch.ones(x.size(1), x.size(1)),
        lambda x: torch.ones(2, x.size(1)),
        lambda x: torch.tensor(x.size(1)),
        lambda x: torch.tensor([x.sum(), x.mean()]),
        lambda x: torch.ones(1).expand(x.size(1)),
        lambda x: torch.Size([1, x.size(1)]),
        lambda x: list(range(x.size(1))),
        lambda x: [1, 2, 3, 4, 5, 6, 7][x.size(1)],
        lambda x: f"{x.size(1)}",
        lambda x: 1 if x.size(1) > 2 else 0,
        lambda x: float(x.sum()),
        lambda x: x.size(1) / 2 * x.long(),
        lambda x: sum(1 for _ in x.unbind(1)),
        lambda x: torch.nn.Parameter(x.detach()).sum(),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_without_the_decorator_a_placeholder_is_never_read(x, use):
    """Raising is fine, and so is the loop's answer. Any other answer is an AssertionError."""
    with contextlib.suppress(RuntimeError, TypeError):
        assert_matches_loop(use, x)


def test_an_undecorated_loop_does_not_drop_examples(x):
    with pytest.raises(BatchError, match=r"@matchbox\.batch"):
        for _ in x.unbind(1):
            pass


def test_lanes_are_never_intersected(x):
    escaped = []
    layer = torch.nn.Identity()
    layer.register_forward_hook(lambda _, args, out: escaped.append(out))
    matchbox.batch(lambda x: layer(x + 1) if x.size(1) > 2 else x)(x)
    for use in (lambda y: y + x, lambda y: y.examples(), lambda y: y.batch_sum(), lambda y: y.data):
        with pytest.raises(BatchError, match="missing for example 1"):
            use(escaped[0])


def test_batches_of_different_sizes_do_not_mix(make):
    with pytest.raises(BatchError, match="2 examples meets a batch of 3"):
        make((1, 1, 1), 2) + make((1, 1), 2)
