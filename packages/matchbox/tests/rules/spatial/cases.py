"""Cases of convolution, pooling, resampling and `F.pad`."""

import torch
import torch.nn.functional as F
from torch import nn


def grown(sizes, by=3):
    return tuple(size + by for size in sizes)


INPUTS = {
    "signal": lambda make, t, s: make(4, grown(t)),
    "image": lambda make, t, s: make(4, grown(t), grown(s)),
    "volume": lambda make, t, s: make(2, grown(t, 1), 3, grown(s, 1)),
    "spectrum": lambda make, t, s: make(4, 5, grown(t)),
    "frames": lambda make, t, s: make(t, 4, 3, 3)[0],
    "clips": lambda make, t, s: make(t, 4, grown(s))[0],
    "b": lambda make, t, s: torch.randn(4).double(),
    "k1": lambda make, t, s: torch.randn(4, 4, 3).double(),
    "k2": lambda make, t, s: torch.randn(4, 4, 3, 2).double(),
    "k3": lambda make, t, s: torch.randn(2, 2, 2, 3, 1).double(),
    "reflecting": lambda make, t, s: nn.Conv1d(4, 2, 3, padding=2, padding_mode="reflect"),
    "wrapping": lambda make, t, s: nn.Conv2d(4, 2, 3, padding="same", padding_mode="circular"),
    "upward": lambda make, t, s: nn.ConvTranspose1d(4, 2, 3, stride=2),
    "normed": lambda make, t, s: nn.utils.parametrizations.weight_norm(
        nn.Conv1d(4, 4, 8, padding=4, groups=2), dim=2
    ),
}


# fmt: off
ANY_LENGTH = [
    lambda x: F.pad(x, (0, 0, 1, 2)), lambda x: F.pad(x, (2, -1), value=3.0),
    lambda m, t, s: F.pad(m, (1, t, s, 0), value=-1.0), lambda ids, t: F.pad(ids, (0, 7 - t)),
    lambda v, t: F.pad(v, (t, 1)), lambda x: F.pad(x, (0, 0)),
]

NOT_EMPTY = [
    lambda image: F.fold(F.unfold(image, 2).sin(), image.shape[2:], 2),
    lambda image: F.fold(
        F.unfold(image[0], (3, 2), (1, 2), 1, 2), image.shape[2:], (3, 2), (1, 2), 1, 2
    ),
    lambda clips: F.fold(clips[..., :4], 3, 2),
    lambda signal: F.fold(signal, (2, signal.size(2) + 1), 2),
    lambda signal, k1, b: F.conv1d(signal, k1, b),
    lambda signal, k1, b: F.conv1d(signal, k1, b, 2, 4),
    lambda signal, k1: F.conv1d(signal[0], k1, None, 5),
    lambda signal, k1: F.conv1d(signal, k1[:, :2], padding="same", dilation=3, groups=2),
    lambda clips, k1, b: F.conv1d(clips, k1, b, 2, 1),
    lambda signal, k1, b: F.conv1d(signal, k1[..., :1], b),
    lambda x, k1: F.conv1d(x.mT, k1, padding=1), lambda frames, k2, b: F.conv2d(frames, k2, b),
    lambda image, k2, b: F.conv2d(image, k2, b, (2, 1), (1, 2)),
    lambda image, k2: F.conv2d(image[0], k2, padding="valid"),
    lambda image, k2, b: F.conv2d(image, k2[..., :1, :1], b, (2, 3)),
    lambda image, k2, b: F.conv2d(image, k2[:, :2, :1, :1], b, 2, groups=2),
    lambda spectrum, k2, b: F.conv2d(spectrum, k2, b, 2, 1),
    lambda volume, k3: F.conv3d(volume, k3, None, (2, 1, 2), 1),
    lambda signal, k1, b: F.conv_transpose1d(signal, k1, b, 2, 1, 1),
    lambda signal, k1: F.conv_transpose1d(signal, k1, None, 4),
    lambda image, k2: F.conv_transpose2d(image, k2, None, (2, 3), (2, 0), (1, 2), 2, (1, 2)),
    lambda frames, k2, b: F.conv_transpose2d(frames, k2, b),
    lambda volume, k3: F.conv_transpose3d(volume, k3, stride=2),
    lambda reflecting, signal: reflecting(signal), lambda wrapping, image: wrapping(image),
    lambda upward, signal: upward(signal), lambda normed, signal: normed(signal),
    lambda upward, signal, t: upward(signal, output_size=[2 * (t + 3) + 1 + t % 2]),

    lambda signal: F.pad(signal, (-2, 1)), lambda signal: F.pad(signal, (3, -1), "reflect"),
    lambda signal, t: F.pad(signal, (t, 0), "replicate"),
    lambda spectrum: F.pad(spectrum, (1, 4, 2, 0), "circular"),
    lambda volume: F.pad(volume, (1, 0, 2, 2, 0, 1), "reflect"),

    lambda signal: F.max_pool1d(signal, 3, 2, 1),
    lambda signal: F.max_pool1d(signal, 2, 3, 0, 2, True, True), lambda x: F.max_pool1d(x, 2),
    lambda m: F.max_pool1d(m, 1, 2), lambda image: F.max_pool2d(image, 3, 2, 1),
    lambda frames: F.max_pool2d(frames, 2, return_indices=True),
    lambda image: F.max_pool2d(image, (2, 3), ceil_mode=True, return_indices=True),
    lambda volume: F.max_pool3d(volume, 2, 1, 1),
    lambda volume: F.max_pool3d(volume[0], 2, return_indices=True),
    lambda signal: torch.max_pool1d_with_indices(signal, 2),
    lambda signal: F.avg_pool1d(signal, 3, 2, 1),
    lambda clips: F.avg_pool1d(clips, 3, 2, 1, True, False), lambda frames: F.avg_pool2d(frames, 2),
    lambda image: F.avg_pool2d(image, 3, 2, 1, True),
    lambda spectrum: F.avg_pool2d(spectrum, 2, ceil_mode=True, divisor_override=3),
    lambda volume: F.avg_pool3d(volume, 2, 1, 1, count_include_pad=False),
    lambda signal: F.lp_pool1d(signal, 2, 3, 2, True),
    lambda signal: F.max_pool1d(signal, signal.size(2)),
    lambda image: F.max_pool2d(image, image.shape[2:], 1, return_indices=True),
    lambda image: F.avg_pool2d(image, image.shape[2:]), lambda x, t: F.avg_pool1d(x.mT, t, t),
    lambda volume: F.max_pool3d(volume, volume.shape[2:]), lambda image: F.lp_pool2d(image, 4, 2),
    lambda volume: F.lp_pool3d(volume, 2, 2),

    lambda signal: F.adaptive_avg_pool1d(signal, 3), lambda image: F.adaptive_avg_pool2d(image, 1),
    lambda frames: F.adaptive_avg_pool2d(frames, 2),
    lambda image: F.adaptive_avg_pool2d(image, (None, 5)),
    lambda volume, t: F.adaptive_avg_pool3d(volume, (2, t, 1)),
    lambda signal: F.adaptive_max_pool1d(signal, 3),
    lambda signal, t: F.adaptive_max_pool1d(signal, t, True),
    lambda image: F.adaptive_max_pool2d(image, 1),
    lambda image: F.adaptive_max_pool2d(image, (3, None), True),
    lambda volume: F.adaptive_max_pool3d(volume, 2),
    lambda volume: F.adaptive_max_pool3d(volume, 2, True),

    lambda signal: F.interpolate(signal, scale_factor=2),
    lambda image, t: F.interpolate(image, (t, 7), mode="nearest-exact"),
    lambda signal, s: F.interpolate(signal, s, mode="linear"),
    lambda frames, t, s: F.interpolate(frames, (t, s), mode="bilinear"),
    lambda image: F.interpolate(image, scale_factor=1.7, mode="bilinear", align_corners=True),
    lambda image: F.interpolate(image, scale_factor=(0.6, 1.5), mode="bicubic"),
    lambda frames: F.interpolate(frames, 5),
    lambda image: F.interpolate(image, None, 0.7, "bilinear", recompute_scale_factor=True),
    lambda volume: F.interpolate(volume, 4, mode="trilinear"),
    lambda image: F.interpolate(image, 3, mode="area"),
    lambda image: F.interpolate(image, (2, 9), mode="bilinear", antialias=True),
    lambda image: F.interpolate(image, 3, mode="bicubic", antialias=True),
    lambda k1, t: F.adaptive_avg_pool1d(k1, t),
    lambda k2, t, s: F.interpolate(k2, (t, s), mode="bicubic"),
    lambda k1, s: F.adaptive_max_pool1d(k1, s), lambda w, t: F.pad(w, (0, t)),
    lambda image: F.interpolate(image.contiguous(), (9, 1), mode="bilinear", antialias=True),

    lambda image: F.unfold(image, (2, 3), 1, (0, 2), 2), lambda frames: F.unfold(frames, 2),
    lambda spectrum: F.unfold(spectrum[0], 2, dilation=2), lambda image: F.pixel_shuffle(image, 2),
    lambda frames: F.pixel_shuffle(frames, 2), lambda frames: F.pixel_unshuffle(frames, 3),
    lambda image: F.pixel_unshuffle(F.interpolate(image, scale_factor=2).cumsum(2), 2),
]

READS_VALUES = [
    lambda signal, ids: F.pad(signal, (1, ids.sum())),
]

NO_RULE = [
    lambda x, v, t: F.conv1d(x.mT, v[..., None], padding=1) if t else x,
    lambda signal: F.pad(signal, (-1, 2), "circular"),
]
