"""Statistics that outlive a call, and batch norm in training, which differs from the loop."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import matchbox
from matchbox import MaskedBatch


def positions(examples):
    """The real positions of all examples, as `[positions, channels]`."""
    return torch.cat([x.movedim(1, -1).flatten(0, -2) for x in examples])


@pytest.mark.parametrize("options", [{}, {"momentum": None}, {"track_running_stats": False}])
@pytest.mark.parametrize(
    ("kind", "sizes"),
    [
        (nn.BatchNorm1d, (3,)),
        (nn.BatchNorm1d, (3, (4, 0, 1))),
        (nn.BatchNorm2d, (3, (2, 5, 1), (3, 1, 4))),
        (nn.BatchNorm3d, (3, 2, (2, 5, 1), 2)),
    ],
)
def test_batch_norm_in_training_pools_real_positions(kind, sizes, options, device):
    ours = kind(3, **options).to(device, torch.float64)
    plain = nn.BatchNorm1d(3, **options).to(device, torch.float64)
    for _ in range(2):
        shapes = [[s[i] if isinstance(s, tuple) else s for s in (1, *sizes)] for i in range(3)]
        examples = [torch.randn(s).to(device, torch.float64).requires_grad_() for s in shapes]
        with matchbox.explain(strict=True):
            out = ours(MaskedBatch.fromlist(examples)).examples()
        assert [list(x.shape) for x in out] == shapes
        actual, expected = positions(out), plain(positions(examples))
        assert_close(actual, expected)
        weights = torch.randn_like(expected)
        assert_close(
            torch.autograd.grad(actual, [*examples, *ours.parameters()], weights),
            torch.autograd.grad(expected, [*examples, *plain.parameters()], weights),
        )
        assert_close(ours.state_dict(), plain.state_dict())


def test_batch_norm_without_running_statistics_pools_in_eval_too(make):
    x, norm = make(3, (4, 2)), nn.BatchNorm1d(3, track_running_stats=False).double().eval()
    assert_close(positions(norm(x).examples()), norm(positions(x.examples())))


def test_batch_norm_pools_only_the_running_examples(make):
    @matchbox.batch
    def long_ones(x):
        if x.size(2) > 2:
            x = F.batch_norm(x, None, None, training=True)
        return x

    x = make(3, (4, 2, 3))
    before, after = x.examples(), long_ones(x).examples()
    assert_close(after[1], before[1])
    expected = F.batch_norm(positions(before[::2]), None, None, training=True)
    assert_close(positions(after[::2]), expected)


def test_batch_norm_in_training_never_falls_back(make):
    x = make(3, (4, 2))
    with pytest.raises(matchbox.BatchError, match="must be the same for all examples"):
        F.batch_norm(x, None, None, training=True, eps=1 / x.size(2))
    with pytest.raises(matchbox.BatchError, match="dimension 1 differs"):
        F.batch_norm(x.mT, None, None, training=True)


def test_an_unseen_write_to_an_examples_statistics_is_refused(make):
    x = make(3, (4, 2))
    with pytest.raises(matchbox.BatchError, match="per-example statistics"):
        torch.batch_norm(x, None, None, x.new_zeros(3), x.new_ones(3), True, 0.1, 1e-5, False)


def test_instance_norm_tracks_statistics_as_the_loop_does(make, device):
    x = make(3, (4, 2, 7), (2, 3, 1)).to(device)
    ours = nn.InstanceNorm2d(3, momentum=0.3, affine=True, track_running_stats=True)
    looped = copy.deepcopy(ours.to(device, torch.float64))
    with matchbox.explain(strict=True):
        out = ours(x)
    assert_close(out.examples(), [looped(example) for example in x.examples()])
    assert_close(ours.state_dict(), looped.state_dict())


def test_group_norm_refuses_what_the_loop_refuses(make):
    with pytest.raises(ValueError, match="more than 1 value"):
        F.group_norm(make(2, (3, 1)), 2)


def test_a_batch_norm_module_trains_in_a_branch(make):
    x, norm = make(4, (5, 1, 3)), nn.BatchNorm1d(4, momentum=None, dtype=torch.float64)
    matchbox.batch(lambda x: norm(x) if x.size(2) > 1 else x)(x)
    taken = torch.cat(x.examples()[::2], 2)
    torch.testing.assert_close(norm.running_mean, taken.mean((0, 2)))
    assert norm.num_batches_tracked == 1


def test_a_check_against_the_loop_names_training_mode():
    norm = nn.BatchNorm1d(2)
    x = MaskedBatch.fromlist([torch.randn(1, 2, length) + length for length in (3, 5)])
    with pytest.raises(AssertionError, match=r"call its eval\(\) first"):
        matchbox.testing.assert_matches_loop(norm, x)
    matchbox.testing.assert_matches_loop(norm.eval(), x)
