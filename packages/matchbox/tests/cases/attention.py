"""Cases for `test_rules.py`: attention."""

import torch.nn.functional as F

sdpa = F.scaled_dot_product_attention


def heads(x):
    return x.view(1, x.size(1), 2, 2).transpose(1, 2)


ANY_LENGTH = """
sdpa(x, y, y); sdpa(x, y, x, is_causal=True); sdpa(heads(x), heads(y), heads(y), is_causal=True)
sdpa(x[0], y[0], y[0], scale=0.3)
"""

NOT_EMPTY = """
sdpa(x, z, z); sdpa(x, z, z, is_causal=True); sdpa(heads(x), heads(z), heads(z), m[:, None])
sdpa(x, y, y, torch.ones(t, t, dtype=torch.bool).tril()); sdpa(w[None], x, y)
sdpa(heads(x), heads(z)[:, :1], heads(z)[:, :1], enable_gqa=True)
"""
