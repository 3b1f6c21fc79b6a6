"""Cases for `test_rules.py`: convolution, pooling, resampling and `F.pad`."""

import torch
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

ANY_LENGTH = """
F.pad(x, (0, 0, 1, 2)); F.pad(x, (2, -1), value=3.0); F.pad(m, (1, t, s, 0), value=-1.0)
F.pad(ids, (0, 7 - t)); F.pad(v, (t, 1)); F.pad(x, (0, 0))
"""

NOT_EMPTY = """
F.conv1d(signal, k1, b); F.conv1d(signal, k1, b, 2, 4); F.conv1d(signal[0], k1, None, 5)
F.conv1d(signal, k1[:, :2], padding="same", dilation=3, groups=2); F.conv1d(clips, k1, b, 2, 1)
F.conv1d(signal, k1[..., :1], b); F.conv1d(x.mT, k1, padding=1); F.conv2d(frames, k2, b)
F.conv2d(image, k2, b, (2, 1), (1, 2)); F.conv2d(image[0], k2, padding="valid")
F.conv2d(image, k2[..., :1, :1], b, (2, 3)); F.conv2d(image, k2[:, :2, :1, :1], b, 2, groups=2)
F.conv2d(spectrum, k2, b, 2, 1); F.conv3d(volume, k3, None, (2, 1, 2), 1)
F.conv_transpose1d(signal, k1, b, 2, 1, 1); F.conv_transpose1d(signal, k1, None, 4)
F.conv_transpose2d(image, k2, None, (2, 3), (2, 0), (1, 2), 2, (1, 2))
F.conv_transpose2d(frames, k2, b); F.conv_transpose3d(volume, k3, stride=2)
reflecting(signal); wrapping(image); upward(signal); normed(signal)
upward(signal, output_size=[2 * (t + 3) + 1 + t % 2])

F.pad(signal, (-2, 1)); F.pad(signal, (3, -1), "reflect"); F.pad(signal, (t, 0), "replicate")
F.pad(spectrum, (1, 4, 2, 0), "circular"); F.pad(volume, (1, 0, 2, 2, 0, 1), "reflect")

F.max_pool1d(signal, 3, 2, 1); F.max_pool1d(signal, 2, 3, 0, 2, True, True); F.max_pool1d(x, 2)
F.max_pool1d(m, 1, 2); F.max_pool2d(image, 3, 2, 1); F.max_pool2d(frames, 2, return_indices=True)
F.max_pool2d(image, (2, 3), ceil_mode=True, return_indices=True); F.max_pool3d(volume, 2, 1, 1)
F.max_pool3d(volume[0], 2, return_indices=True); torch.max_pool1d_with_indices(signal, 2)
F.avg_pool1d(signal, 3, 2, 1); F.avg_pool1d(clips, 3, 2, 1, True, False); F.avg_pool2d(frames, 2)
F.avg_pool2d(image, 3, 2, 1, True); F.avg_pool2d(spectrum, 2, ceil_mode=True, divisor_override=3)
F.avg_pool3d(volume, 2, 1, 1, count_include_pad=False); F.lp_pool1d(signal, 2, 3, 2, True)
F.max_pool1d(signal, signal.size(2)); F.max_pool2d(image, image.shape[2:], 1, return_indices=True)
F.avg_pool2d(image, image.shape[2:]); F.avg_pool1d(x.mT, t, t)
F.max_pool3d(volume, volume.shape[2:])
F.lp_pool2d(image, 4, 2); F.lp_pool3d(volume, 2, 2)

F.adaptive_avg_pool1d(signal, 3); F.adaptive_avg_pool2d(image, 1); F.adaptive_avg_pool2d(frames, 2)
F.adaptive_avg_pool2d(image, (None, 5)); F.adaptive_avg_pool3d(volume, (2, t, 1))
F.adaptive_max_pool1d(signal, 3); F.adaptive_max_pool1d(signal, t, True)
F.adaptive_max_pool2d(image, 1); F.adaptive_max_pool2d(image, (3, None), True)
F.adaptive_max_pool3d(volume, 2); F.adaptive_max_pool3d(volume, 2, True)

F.interpolate(signal, scale_factor=2); F.interpolate(image, (t, 7), mode="nearest-exact")
F.interpolate(signal, s, mode="linear"); F.interpolate(frames, (t, s), mode="bilinear")
F.interpolate(image, scale_factor=1.7, mode="bilinear", align_corners=True)
F.interpolate(image, scale_factor=(0.6, 1.5), mode="bicubic"); F.interpolate(frames, 5)
F.interpolate(image, None, 0.7, "bilinear", recompute_scale_factor=True)
F.interpolate(volume, 4, mode="trilinear"); F.interpolate(image, 3, mode="area")
F.interpolate(image, (2, 9), mode="bilinear", antialias=True)
F.interpolate(image, 3, mode="bicubic", antialias=True); F.adaptive_avg_pool1d(k1, t)
F.interpolate(k2, (t, s), mode="bicubic"); F.adaptive_max_pool1d(k1, s); F.pad(w, (0, t))
F.interpolate(image.contiguous(), (9, 1), mode="bilinear", antialias=True)

F.unfold(image, (2, 3), 1, (0, 2), 2); F.unfold(frames, 2); F.unfold(spectrum[0], 2, dilation=2)
F.pixel_shuffle(image, 2); F.pixel_shuffle(frames, 2); F.pixel_unshuffle(frames, 3)
F.pixel_unshuffle(F.interpolate(image, scale_factor=2).cumsum(2), 2)
"""

READS_VALUES = """
F.pad(signal, (1, ids.sum()))
"""

NO_RULE = """
F.conv1d(x.mT, v[..., None], padding=1) if t else x; F.pad(signal, (-1, 2), "circular")
"""
