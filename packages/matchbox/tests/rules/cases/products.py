"""Cases for `test_rules.py`: products and distances."""

import torch
from torch import einsum  # noqa: F401

INPUTS = {
    "cube": lambda make, t, s: torch.randn(3, 4, 4).double(),
    "a": lambda make, t, s: make(t)[0],
    "b": lambda make, t, s: make(s)[0],
    "grid": lambda make, t, s: make(t, s, 4),
}

ANY_LENGTH = """
torch.bmm(mat2=z.mT, input=x); m.baddbmm(batch2=z.mT, batch1=x); x[0].mv(vec=w[0])
x @ w; x @ w[0]; x @ z.mT; m @ z; x.mT @ y; w @ x.mT; torch.bmm(m, z); v @ x[0].T; x @ v[0]
x[0, :, 0] @ y[0, :, 1]; x[0, :, 0] @ y; v @ v.T; (x @ y.mT / 2).softmax(-1) @ y
x @ cube; cube @ x.mT; w[0] @ x.mT; grid @ x[..., None]; grid.mT @ grid; grid @ z.mT
torch.linalg.matmul(x, z.mT); x.__rmatmul__(m.mT); torch.mm(x[0], w); m[0].mv(b); w.mv(v[0])
a.dot(a); torch.vdot(a, a); torch.inner(x, z); x.inner(w); x.sum().inner(z); a.outer(b)
torch.ger(a, w[0]); torch.outer(w[0], b)
torch.addmm(w[0], x.view(-1, 4), w); torch.addmm(v, m[0], z[0], beta=0.5, alpha=2)
m.baddbmm(x, z.mT); torch.addmm(v, w, w)
torch.baddbmm(torch.full_like(m, torch.nan), x, z.mT, beta=0)
torch.tensordot(x, y, ([1], [1])); torch.tensordot(x, w, 1); torch.tensordot(a, b, 0)
torch.tensordot(grid, m, ([2, 1], [-1, -2])); torch.linalg.vecdot(x, y)
torch.linalg.vecdot(x, v, dim=-1); torch.linalg.vecdot(x, y, dim=1)
einsum("btc,bsc->bts", x, z); einsum("...c,dc->...d", grid, w); einsum("bts, bsc", m, z)
einsum("btc,cd,bsd->bst", x, w, z); einsum("cd,de,bte->tc", w, w, x); einsum("bts->s", m)
einsum("btt->b", x @ y.mT); einsum("btt,btc->tc", x @ y.mT, x); einsum("...c,...c", x, v)
einsum("btc,btc->bt", [x, y]); einsum(x, [0, 1, 2], z, [0, 3, 2], [3, 1])
einsum(x, [..., 1], w, [1, 30]); einsum("btc,btc->bc", x, x[:, :1]); einsum("tc,tc->t", x[0], w[:1])
torch.cdist(x, z); torch.cdist(x, x); torch.cdist(x, w, 1); torch.cdist(x.mT, y.mT, 3)
torch.cdist(x, x, 0.5); torch.cdist(x, z, 0); torch.cdist(x, x, torch.inf); torch.cdist(grid, z[0])
torch.cdist(x, z, compute_mode="use_mm_for_euclid_dist")
F.cosine_similarity(x, y); F.cosine_similarity(x, w[0], -1)
F.cosine_similarity(x[:, :, None], z[:, None], dim=-1)
F.pairwise_distance(x, y); F.pairwise_distance(x, v, p=1, keepdim=True)
"""

NOT_EMPTY = """
torch.addmv(a, m[0], b)
F.pairwise_distance(x.mT, y.mT, eps=0.1); F.pairwise_distance(m, b, torch.inf, keepdim=True)
"""

NO_RULE = """
einsum("bts->bst", m); einsum("btt->bt", x @ y.mT)
"""
