"""Which results share memory with their input, and which move no values."""

import pytest
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

import matchbox
from matchbox import BatchError, MaskedBatch
from matchbox.testing import assert_matches_loop


@pytest.mark.parametrize(
    "take",
    [
        lambda x: x[:, 1::2],
        lambda x: x[:, x.sum(2).argmax()],
        lambda x: x.split(2, 1)[0],
        lambda x: x.chunk(2, 1)[0],
        lambda x: x.tensor_split(2, 1)[1],
        lambda x: x.diagonal(0, 1, 2),
        lambda x: x.movedim((0, 1), (2, 0)),
        lambda x: x.view(torch.float64),
        lambda x: torch.atleast_3d(x[0]),
        lambda x: torch.broadcast_tensors(x[..., :1], x)[1],
        # These are copies, even where they move nothing.
        lambda x: x[True],
        lambda x: x[:, [0]],
        lambda x: x.repeat(1, 1, 1),
        lambda x: x.roll(0, 1),
        lambda x: x.flip([]),
        lambda x: x[0].diag(),
        lambda x: torch.cat([x], 1),
    ],
)
def test_writes_reach_exactly_the_views(x, take):
    @matchbox.batch
    def write(x):
        if x.size(1) == 2:
            return None
        part = take(x)
        part.mul_(2)
        seen = x.clone()
        x.add_(1)
        return x, seen, part

    with torch.no_grad():
        assert_matches_loop(write, x, strict=True)


@pytest.mark.parametrize(
    "take",
    [
        lambda x: x.expand(2, -1, -1),
        lambda x: x.unfold(1, 1, 1),
        lambda x: x.view(torch.int64),
        lambda x: torch.view_as_complex(x.unflatten(2, (2, 2))),
        lambda x: torch.meshgrid(x[0, 0], x[0, :, 0])[1],
    ],
)
def test_a_write_with_no_way_back_is_refused(x, take):
    before, view = x.clone(), take(x)
    with pytest.raises(BatchError, match="clone"):
        view.zero_()
    assert torch.equal(x.data, before.data)
    x.zero_()
    assert not view.data.any()


class Kernels(TorchDispatchMode):
    """Lists the ops that compute floating-point values, rather than view them."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        name = func.overloadpacket.__name__
        if isinstance(result, Tensor) and result.is_floating_point():
            self.names += [] if func.is_view or name == "_unsafe_view" else [name]
        return result


@pytest.mark.parametrize("lengths", [(3, 1, 6), (3, 3, 3)])
@pytest.mark.parametrize(
    ("take", "expected"),
    [
        (lambda x, i: x.view(1, x.size(1), 2, -1).transpose(1, 2).reshape(2, x.size(1), 2), []),
        (
            lambda x, i: (
                x.view(1, -1, 2, 2).transpose(1, 2)[:, :, None].expand(1, 2, 3, x.size(1), 2)
            ),
            [],
        ),
        (lambda x, i: x.mT[:, :, None].expand(1, 4, 3, -1).reshape(1, 12, x.size(1)), ["clone"]),
        (lambda x, i: x.chunk(2, -1)[1][..., 1:].squeeze(0), []),
        (lambda x, i: x[0][i], ["index_select"]),
        (lambda x, i: x[0].index_add(0, i, x[0][i]), ["index_select", "index_add"]),
    ],
)
def test_common_idioms_move_no_more_than_they_must(make, lengths, take, expected):
    x = make(lengths, 4)
    i = MaskedBatch.fromlist([torch.tensor([own]) for own in ([0, 2], [0], [1, 1, 2])])[0]
    with Kernels() as kernels:
        take(x, i)
    assert kernels.names == expected


@pytest.mark.parametrize(
    "take", [lambda x: x.conj(), lambda x: x.mH, lambda x: x[0].H, lambda x: x.adjoint()]
)
def test_a_write_through_a_conjugate_is_refused(x, take):
    base = x * 1j
    with pytest.raises(BatchError, match="clone"):
        take(base).mul_(1j)
