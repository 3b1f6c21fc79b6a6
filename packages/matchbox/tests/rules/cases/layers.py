"""Cases for `test_rules.py`: layers and dropout."""

import torch

INPUTS = {
    "cube": lambda make, t, s: torch.randn(3, 4, 4).double(),
    "shares": lambda make, t, s: make(t),
    "volume": lambda make, t, s: make(3, t, 2, s),
}

ANY_LENGTH = """
F.one_hot(ids, 4); F.linear(x, w, w[0]); F.linear(v, w); F.linear(x, z[0]); F.linear(x, w, v[0])
F.linear(m, z[0].mT, v[0]); F.linear(w, x[0], y[0, :, 0]); F.bilinear(x, y, cube, w[0, :3])
F.bilinear(w[:1], v, cube); F.prelu(x, w[0, :1]); F.prelu(x.mT, w[0]); x[0].prelu(w[0])
F.embedding(ids, w); F.embedding(ids, w, padding_idx=1); F.embedding(ids, w, max_norm=99.0)
F.embedding(ids, w, scale_grad_by_freq=True)
F.dropout(x, 0.5, False); F.dropout1d(x, 0.5, False); F.dropout1d(x, 1.0); F.alpha_dropout(x, 0.5)
"""

NOT_EMPTY = """
F.embedding_bag(ids, w); F.embedding_bag(ids.mT, w, mode="max", padding_idx=0)
F.embedding_bag(ids, w, mode="sum", per_sample_weights=shares, include_last_offset=True)
"""

RANDOM = """
F.dropout(x); torch.dropout(x, 0.5, True); F.alpha_dropout(x, 0.5, True); F.dropout1d(m)
F.dropout1d(x[0]); F.dropout2d(volume[0]); F.dropout3d(volume, inplace=True)
F.feature_alpha_dropout(x, 0.5, True); torch.feature_dropout(x, 0.5, train=True)
"""

NO_RULE = """
F.embedding(ids, x[0].new_ones(4, 2)); F.embedding_bag(ids[0], w, ids.new_zeros(1))
F.one_hot(ids)
"""
