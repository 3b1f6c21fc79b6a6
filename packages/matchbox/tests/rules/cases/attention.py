"""Cases for `test_rules.py`: attention."""

import torch.nn.functional as F
from torch import nn

sdpa = F.scaled_dot_product_attention


def heads(x):
    return x.view(1, x.size(1), 2, 2).transpose(1, 2)


def module(kind, *args, **options):
    return lambda make, t, s: kind(*args, **options)


def encoder(make, t, s):
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 1).eval()


INPUTS = {
    "grid": lambda make, t, s: make(t, s, 4),
    "per_head": lambda make, t, s: make(2, t, s)[0],
    "hidden": lambda make, t, s: make(s) > 0.5,
    "mha": module(nn.MultiheadAttention, 4, 2, batch_first=True),
    "time_first": module(nn.MultiheadAttention, 4, 2, bias=False),
    "narrow": module(nn.MultiheadAttention, 4, 2, kdim=3, vdim=1, batch_first=True),
    "extended": module(nn.MultiheadAttention, 4, 2, 0.0, True, True, True, batch_first=True),
    "dropping": module(nn.MultiheadAttention, 4, 2, 0.5, batch_first=True),
    "encoder": encoder,
}

ANY_LENGTH = """
sdpa(x, y, y); sdpa(x, y, x, is_causal=True); sdpa(heads(x), heads(y), heads(y), is_causal=True)
sdpa(x[0], y[0], y[0], scale=0.3); sdpa(x, table, table); sdpa(grid, grid, grid)
"""

NOT_EMPTY = """
sdpa(x, z, z); sdpa(x, z, z, is_causal=True); sdpa(heads(x), heads(z), heads(z), m[:, None])
sdpa(x, y, y, torch.ones(t, t, dtype=torch.bool).tril()); sdpa(w[None], x, y)
sdpa(heads(x), heads(z)[:, :1], heads(z)[:, :1], enable_gqa=True)
sdpa(heads(x), z[..., :2], z[0]); sdpa(x, z, m.mT); sdpa(x, z, z, m > 0.5); sdpa(x, z, z, m[:, :1])
sdpa(x, z, z, m[..., :1]); sdpa(heads(x), heads(z), heads(z), per_head); sdpa(w, w, w, v)
sdpa(x, z, z, m.masked_fill(m < 0.5, -torch.inf)); sdpa(grid, x[:, :, None], y[:, :, None])
sdpa(w, x, y, is_causal=True); sdpa(x, w, w, w[:1]); sdpa(query=x, key=z, value=z, attn_mask=m)
mha(x, x, x); mha(x, z, z, need_weights=False); mha(x, y, x, average_attn_weights=False)
mha(x[0], z[0], z[0], attn_mask=per_head); mha(w[None], x, y); mha(x, z, z, attn_mask=m[0])
mha(x, z, z, m[:, 0], False, per_head); mha(grid[0], grid[0], grid[0], m[0])
mha(x, z, z, attn_mask=m[0], is_causal=True, need_weights=False)
mha(x, z, z, attn_mask=m[0], is_causal=True); time_first(grid[0], grid[0], grid[0])
time_first(x[0, :, None], z[0, :, None], z[0, :, None]); narrow(x, z[..., :3], z[..., :1])
extended(x, z, z, hidden, attn_mask=m[0] > 0); extended(x, z, z, hidden, need_weights=False)
extended(x[0], z[0], z[0], hidden[0], average_attn_weights=False)
"""

READS_VALUES = """
encoder(x, src_key_padding_mask=ids > 9)
"""

RANDOM = """
sdpa(x, z, z, dropout_p=0.5); dropping(x, z, z); dropping(x, x, x, need_weights=False)
"""
