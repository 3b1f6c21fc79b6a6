"""Cases of feed-forward layers, embeddings and dropout."""

import torch
import torch.nn.functional as F

INPUTS = {
    "cube": lambda make, t, s: torch.randn(3, 4, 4).double(),
    "shares": lambda make, t, s: make(t),
    "volume": lambda make, t, s: make(3, t, 2, s),
}


# fmt: off
ANY_LENGTH = [
    lambda ids: F.one_hot(ids, 4), lambda x, w: F.linear(x, w, w[0]), lambda v, w: F.linear(v, w),
    lambda x, z: F.linear(x, z[0]), lambda x, w, v: F.linear(x, w, v[0]),
    lambda m, z, v: F.linear(m, z[0].mT, v[0]), lambda w, x, y: F.linear(w, x[0], y[0, :, 0]),
    lambda x, y, cube, w: F.bilinear(x, y, cube, w[0, :3]),
    lambda w, v, cube: F.bilinear(w[:1], v, cube), lambda x, w: F.prelu(x, w[0, :1]),
    lambda x, w: F.prelu(x.mT, w[0]), lambda x, w: x[0].prelu(w[0]),
    lambda ids, w: F.embedding(ids, w), lambda ids, w: F.embedding(ids, w, padding_idx=1),
    lambda ids, w: F.embedding(ids, w, max_norm=99.0),
    lambda ids, w: F.embedding(ids, w, scale_grad_by_freq=True), lambda x: F.dropout(x, 0.5, False),
    lambda x: F.dropout1d(x, 0.5, False), lambda x: F.dropout1d(x, 1.0),
    lambda x: F.alpha_dropout(x, 0.5), lambda x: F.glu(x),
]

NOT_EMPTY = [
    lambda ids, w: F.embedding_bag(ids, w),
    lambda ids, w: F.embedding_bag(ids.mT, w, mode="max", padding_idx=0),
    lambda ids, w, shares: F.embedding_bag(
        ids, w, mode="sum", per_sample_weights=shares, include_last_offset=True
    ),
]

RANDOM = [
    lambda x: F.dropout(x), lambda x: torch.dropout(x, 0.5, True),
    lambda x: F.alpha_dropout(x, 0.5, True), lambda m: F.dropout1d(m), lambda x: F.dropout1d(x[0]),
    lambda volume: F.dropout2d(volume[0]), lambda volume: F.dropout3d(volume, inplace=True),
    lambda x: F.feature_alpha_dropout(x, 0.5, True),
    lambda x: torch.feature_dropout(x, 0.5, train=True),
]

NO_RULE = [
    lambda ids, x: F.embedding(ids, x[0].new_ones(4, 2)),
    lambda ids, w: F.embedding_bag(ids[0], w, ids.new_zeros(1)), lambda ids: F.one_hot(ids),
]
