"""Cases of normalisation. `test_normalization.py` has `batch_norm` in training."""

import torch
import torch.nn.functional as F
from torch import nn

INPUTS = {
    "signal": lambda make, t, s: make(4, tuple(n + 1 for n in t)),
    "image": lambda make, t, s: make(4, tuple(n + 1 for n in t), s),
    "frames": lambda make, t, s: make(t, 4, 3)[0],
    "grouped": lambda make, t, s: nn.GroupNorm(2, 4),
    "mean": lambda make, t, s: torch.randn(4).double(),
    "variance": lambda make, t, s: torch.rand(4).double() + 1,
}


# fmt: off
ANY_LENGTH = [
    lambda x, w: F.layer_norm(x, (4,), w[0], w[1]), lambda x: F.rms_norm(x, (4,)),
    lambda x: torch.layer_norm(x, [4], eps=0.1),
    lambda x, mean, variance, w: F.batch_norm(x.mT, mean.detach(), variance.detach(), w[0], w[1]),
    lambda v, mean, variance: F.batch_norm(v, mean.detach(), variance.detach(), eps=0.5),
    lambda v, w, mean, variance: torch.batch_norm(
        v, w[0], None, mean.detach(), variance.detach(), False, 0.1, 1e-5, False
    ),
]

NOT_EMPTY = [
    lambda x, t: F.layer_norm(x, (t, 4)), lambda m, s: F.layer_norm(m, (s,)),
    lambda x, y: F.layer_norm(x, x.shape[1:], y[0], y[0].cos()),
    lambda x, v: F.layer_norm(x, (4,), v[0]), lambda m, t, s: F.rms_norm(m, (t, s)),
    lambda x, t, y: F.rms_norm(x.mT, [t], y[0, :, 0], 0.1),
    lambda w, v: F.layer_norm(w, (4,), v[0]), lambda grouped, signal: grouped(signal),
    lambda grouped, v: grouped(v), lambda image, w: F.group_norm(image, 4, w[0], w[1]),
    lambda frames: F.group_norm(frames, 1, eps=0.1), lambda signal: F.instance_norm(signal),
    lambda image, w: F.instance_norm(image, bias=w[0]),
    lambda frames, w: F.instance_norm(frames, weight=w[0], bias=w[1]),
    lambda signal: F.local_response_norm(signal, 3, 0.5),
    lambda signal, mean, variance: F.instance_norm(
        signal, mean.detach(), variance.detach(), use_input_stats=False
    ),
    lambda image: F.local_response_norm(image, 2, 0.5, k=2.0),
]

NO_RULE = [
    lambda signal, v: F.batch_norm(signal, None, None, v[0], training=True),
    lambda signal, v: F.group_norm(signal, 2, v[0]),
]
