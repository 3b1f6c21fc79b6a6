"""An index map goes to the device once for each layout, however many layers use it."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import matchbox


class Uploads(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        out = func(*args, **(kwargs or {}))
        if func in (torch.ops.aten._to_copy.default, torch.ops.aten.copy_.default):
            self.count += out.is_meta and any(x.is_cpu for x in args if torch.is_tensor(x))
        return out


def relative_attention(x):
    steps = torch.arange(x.size(1), device=x.device)
    return (x @ x.mT - (steps - steps[:, None]).abs()).tril().softmax(-1) @ x


def shifts(x):
    earlier = torch.cat([x[:, :1], x[:, :-1]], 1) + F.pad(x, (0, 0, 1, -1))
    return earlier + x.flip(1) + x.roll(1, 1) + x.cumsum(1) + x[:, -1:] + x.max(1, True).values


def on_an_image(x):
    image = x[:, None, :, None, 0] * x[:, None, None, :, 1]
    smaller = F.max_pool2d(F.conv2d(image, torch.ones(1, 1, 3, 3, device="meta"), padding=1), 2)
    return (
        x
        + F.interpolate(F.avg_pool2d(smaller, 1), scale_factor=2).sum()
        + F.adaptive_avg_pool2d(image, 2).sum()
    )


def convolution():
    layers = nn.Sequential(
        nn.Conv1d(8, 8, 3, padding=1, padding_mode="reflect"), nn.GroupNorm(2, 8)
    )
    layers.to("meta")
    return lambda x: layers(x.mT).mT


LAYERS = {
    "encoder": lambda: nn.TransformerEncoderLayer(8, 2, 8, batch_first=True, device="meta"),
    "relative attention": lambda: relative_attention,
    "shifts": lambda: shifts,
    "convolution": convolution,
    "image": lambda: on_an_image,
}


@pytest.mark.parametrize("name", LAYERS)
def test_more_layers_send_no_more(make, name):
    layer = LAYERS[name]()

    @matchbox.batch
    def model(x, depth):
        for _ in range(depth):
            x = layer(x)
        return x.sum()

    def uploads(depth):
        x = make((3, 9, 6, 2), 8).to("meta", torch.float32).requires_grad_()
        with matchbox.explain(strict=True), Uploads() as seen:
            model(x, depth)
        return seen.count

    assert 0 < uploads(1) == uploads(3)
