"""What the cases do not reach: every way to lay images out, and values that could leak."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from matchbox import MaskedBatch
from matchbox.masked.packing import like
from matchbox.rules.spatial import convolution, images
from matchbox.testing import assert_matches_loop

HEIGHTS, WIDTHS = (4, 9, 3, 5, 8, 3), (7, 3, 3, 12, 8, 4)


def kernel(x, *shape):
    return torch.arange(1.0, 1 + torch.Size(shape).numel(), device=x.device).cos().view(shape).to(x)


OPS = {
    "conv1d": lambda x: F.conv1d(x[:, :, 0], kernel(x, 2, 2, 3), None, 2, 3),
    "conv2d": lambda x: F.conv2d(x, kernel(x, 3, 2, 3, 2), None, (2, 1), 1),
    "valid": lambda x: F.conv2d(x, kernel(x, 3, 2, 3, 3)),
    "transposed": lambda x: F.conv_transpose2d(x, kernel(x, 2, 2, 3, 3), None, 2, 1, 1),
    "max_pool": lambda x: F.max_pool2d(x, 3, 2, 1, ceil_mode=True),
    "avg_pool": lambda x: F.avg_pool2d(x, 3, 2, 1, True, False),
    "adaptive_avg": lambda x: F.adaptive_avg_pool2d(x, (2, 5)),
    "global_avg": lambda x: F.adaptive_avg_pool2d(x, 1),
    "adaptive_max": lambda x: F.adaptive_max_pool2d(x, 2),
    "interpolate": lambda x: F.interpolate(x, scale_factor=1.5, mode="bicubic"),
    "group_norm": lambda x: F.group_norm(x, 2),
}


@pytest.fixture(params=["alone", "few", "one", "stacked"])
def _tiling(request, monkeypatch, device):
    scale = {"alone": 1e-3, "one": 1e6}.get(request.param, 1)
    monkeypatch.setitem(convolution._CALL_COST, device, 6000 * scale)
    monkeypatch.setitem(images._CALL_COST, device, 100 * scale)
    if request.param == "stacked":
        monkeypatch.setattr(convolution, "_STRIP_DEVICES", set())


@pytest.mark.usefixtures("_tiling", "unchecked")
@pytest.mark.parametrize("name", OPS)
def test_every_tiling_matches_the_loop_and_keeps_nan_in(name, make, device):
    x = make(2, HEIGHTS, WIDTHS).to(device)
    assert_matches_loop(OPS[name], x, strict=True)

    def run(examples):
        examples = [e.detach().requires_grad_() for e in examples]
        out = OPS[name](MaskedBatch.fromlist(examples))
        out.square().sum().backward()
        return out.examples()[::2], [e.grad for e in examples[::2]]

    spoilt = x.examples()
    for index, value in ((1, torch.nan), (3, torch.inf), (5, -torch.inf)):
        spoilt[index] = torch.full_like(spoilt[index], value)
    assert_close(run(spoilt), run(x.examples()))


@pytest.mark.usefixtures("_tiling")
@pytest.mark.parametrize(
    "pool",
    [
        lambda x: F.max_pool2d(x, 3, 2, 1, return_indices=True),
        lambda x: F.max_pool2d(x, 2, 1, 1, 2, True, True),
        lambda x: F.max_pool3d(x[:, None].contiguous(), 2, 1, return_indices=True),
        lambda x: F.adaptive_max_pool2d(x, (2, 3), True),
    ],
)
def test_maxima_break_ties_as_the_loop_does(pool, make, device):
    x = make(2, HEIGHTS, WIDTHS).to(device)
    rows = x._rows.round()
    rows = rows.masked_fill(rows < 1, -torch.inf).masked_fill(rows > 1, torch.nan)
    assert_matches_loop(pool, like(x, rows), strict=True)


@pytest.mark.parametrize(
    "op",
    [
        *OPS.values(),
        lambda x: F.pad(x, (1, 2, 0, 1), "reflect"),
        lambda x: F.max_pool3d(x[:, None], 2),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_autocast_gives_the_loops_dtype(op, dtype, make, device):
    x = make(2, HEIGHTS, WIDTHS, dtype=dtype).to(device)
    with torch.autocast(device, torch.bfloat16), torch.no_grad():
        assert_matches_loop(op, x, strict=True, rtol=0.05, atol=0.05)


def test_a_strided_kernel_of_size_one_survives_float32(make):
    """With the channels last, these end the process."""
    x = make(2, (9, 9, 10), (6, 8, 7), dtype=torch.float32)
    weight = torch.randn(2, 1, 1, 1, requires_grad=True)

    def both(x):
        up = F.conv_transpose2d(x.contiguous(), weight, None, (1, 2), 0, (0, 1))
        return up, F.conv2d(x.contiguous(), weight, None, 2, groups=2)

    assert_matches_loop(both, x, parameters=[weight], strict=True, rtol=1e-4, atol=1e-4)


def test_convolution_has_a_second_derivative(make):
    x = make(2, (3, 5), (4, 3))
    assert torch.autograd.gradgradcheck(
        lambda rows: OPS["conv2d"](like(x, rows))._rows.sin(),
        x._rows.requires_grad_(),
        fast_mode=True,
    )


@pytest.mark.parametrize(
    "op",
    [
        lambda x: F.conv1d(x, kernel(x, 2, 2, 3)),
        lambda x: F.max_pool1d(x, 3),
        lambda x: F.avg_pool1d(x, 3),
        lambda x: F.pad(x, (2, 0), "reflect"),
        lambda x: F.pad(x, (-3, 4)),
        lambda x: F.interpolate(x, scale_factor=0.4),
    ],
)
def test_a_short_example_raises_as_in_the_loop(op, make):
    with pytest.raises(RuntimeError) as caught:
        op(make(2, (6, 2, 5)))
    assert "on example 1" in caught.value.__notes__[0]
