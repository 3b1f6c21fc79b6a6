"""Cases of attention."""

import torch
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


# fmt: off
ANY_LENGTH = [
    lambda x, y: sdpa(x, y, y), lambda x, y: sdpa(x, y, x, is_causal=True),
    lambda x, y: sdpa(heads(x), heads(y), heads(y), is_causal=True),
    lambda x, y: sdpa(x[0], y[0], y[0], scale=0.3), lambda x, table: sdpa(x, table, table),
    lambda grid: sdpa(grid, grid, grid),
]

NOT_EMPTY = [
    lambda x, z: sdpa(x, z, z), lambda x, z: sdpa(x, z, z, is_causal=True),
    lambda x, z, m: sdpa(heads(x), heads(z), heads(z), m[:, None]),
    lambda x, y, t: sdpa(x, y, y, torch.ones(t, t, dtype=torch.bool).tril()),
    lambda w, x, y: sdpa(w[None], x, y),
    lambda x, z: sdpa(heads(x), heads(z)[:, :1], heads(z)[:, :1], enable_gqa=True),
    lambda x, z: sdpa(heads(x), z[..., :2], z[0]), lambda x, z, m: sdpa(x, z, m.mT),
    lambda x, z, m: sdpa(x, z, z, m > 0.5), lambda x, z, m: sdpa(x, z, z, m[:, :1]),
    lambda x, z, m: sdpa(x, z, z, m[..., :1]),
    lambda x, z, per_head: sdpa(heads(x), heads(z), heads(z), per_head),
    lambda w, v: sdpa(w, w, w, v),
    lambda x, z, m: sdpa(x, z, z, m.masked_fill(m < 0.5, -torch.inf)),
    lambda grid, x, y: sdpa(grid, x[:, :, None], y[:, :, None]),
    lambda w, x, y: sdpa(w, x, y, is_causal=True), lambda x, w: sdpa(x, w, w, w[:1]),
    lambda x, z, m: sdpa(query=x, key=z, value=z, attn_mask=m), lambda mha, x: mha(x, x, x),
    lambda mha, x, z: mha(x, z, z, need_weights=False),
    lambda mha, x, y: mha(x, y, x, average_attn_weights=False),
    lambda mha, x, z, per_head: mha(x[0], z[0], z[0], attn_mask=per_head),
    lambda mha, w, x, y: mha(w[None], x, y), lambda mha, x, z, m: mha(x, z, z, attn_mask=m[0]),
    lambda mha, x, z, m, per_head: mha(x, z, z, m[:, 0], False, per_head),
    lambda mha, grid, m: mha(grid[0], grid[0], grid[0], m[0]),
    lambda mha, x, z, m: mha(x, z, z, attn_mask=m[0], is_causal=True, need_weights=False),
    lambda mha, x, z, m: mha(x, z, z, attn_mask=m[0], is_causal=True),
    lambda time_first, grid: time_first(grid[0], grid[0], grid[0]),
    lambda time_first, x, z: time_first(x[0, :, None], z[0, :, None], z[0, :, None]),
    lambda narrow, x, z: narrow(x, z[..., :3], z[..., :1]),
    lambda extended, x, z, hidden, m: extended(x, z, z, hidden, attn_mask=m[0] > 0),
    lambda extended, x, z, hidden: extended(x, z, z, hidden, need_weights=False),
    lambda extended, x, z, hidden: extended(
        x[0], z[0], z[0], hidden[0], average_attn_weights=False
    ),
]

READS_VALUES = [
    lambda encoder, x, ids: encoder(x, src_key_padding_mask=ids > 9),
]

RANDOM = [
    lambda x, z: sdpa(x, z, z, dropout_p=0.5), lambda dropping, x, z: dropping(x, z, z),
    lambda dropping, x: dropping(x, x, x, need_weights=False),
]
