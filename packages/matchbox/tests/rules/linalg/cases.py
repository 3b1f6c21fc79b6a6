"""Cases of products, norms and distances."""

import torch
import torch.nn.functional as F
from torch import einsum

INPUTS = {
    "cube": lambda make, t, s: torch.randn(3, 4, 4).double(),
    "a": lambda make, t, s: make(t)[0],
    "b": lambda make, t, s: make(s)[0],
    "grid": lambda make, t, s: make(t, s, 4),
}


def ends(ids):
    """Where the runs of three experts end."""
    return (ids[0, :, None] <= torch.tensor([0, 1, 3])).sum(0, dtype=torch.int32)


# fmt: off
ANY_LENGTH = [
    lambda z, x: torch.bmm(mat2=z.mT, input=x), lambda m, z, x: m.baddbmm(batch2=z.mT, batch1=x),
    lambda x, w: x[0].mv(vec=w[0]), lambda x, w: x @ w, lambda x, w: x @ w[0],
    lambda x, z: x @ z.mT, lambda m, z: m @ z, lambda x, y: x.mT @ y, lambda w, x: w @ x.mT,
    lambda m, z: torch.bmm(m, z), lambda v, x: v @ x[0].T, lambda x, v: x @ v[0],
    lambda x, y: x[0, :, 0] @ y[0, :, 1], lambda x, y: x[0, :, 0] @ y, lambda v: v @ v.T,
    lambda x, y: (x @ y.mT / 2).softmax(-1) @ y, lambda x, cube: x @ cube,
    lambda cube, x: cube @ x.mT, lambda w, x: w[0] @ x.mT, lambda grid, x: grid @ x[..., None],
    lambda x, v: x @ v[..., None], lambda x, v: v[:, None] @ x.mT, lambda x, v: x[0] @ v[0],
    lambda x, v: v[0] @ x[0].T, lambda x, y: x[0, :, 0] @ y[0], lambda x, y: x[0].T @ y[0, :, 0],
    lambda x, y: x[..., :1].mT @ y, lambda x, y: x.mT @ y[..., :1], lambda v: v[0] @ v[0],
    lambda v: v[0] @ v.T, lambda v: v @ v[0], lambda x, v: x[0] @ v.T.expand(4, 2),
    lambda grid: grid.mT @ grid, lambda grid, z: grid @ z.mT,
    lambda x, z: torch.linalg.matmul(x, z.mT), lambda x, m: x.__rmatmul__(m.mT),
    lambda x, w: torch.mm(x[0], w), lambda m, b: m[0].mv(b), lambda w, v: w.mv(v[0]),
    lambda a: a.dot(a), lambda a: torch.vdot(a, a), lambda x, z: torch.inner(x, z),
    lambda x, w: x.inner(w), lambda x, z: x.sum().inner(z), lambda a, b: a.outer(b),
    lambda a, w: torch.ger(a, w[0]), lambda w, b: torch.outer(w[0], b),
    lambda w, x: torch.addmm(w[0], x.view(-1, 4), w),
    lambda v, m, z: torch.addmm(v, m[0], z[0], beta=0.5, alpha=2),
    lambda m, x, z: m.baddbmm(x, z.mT), lambda v, w: torch.addmm(v, w, w),
    lambda m, x, z: torch.baddbmm(torch.full_like(m, torch.nan), x, z.mT, beta=0),
    lambda x, y: torch.tensordot(x, y, ([1], [1])), lambda x, w: torch.tensordot(x, w, 1),
    lambda a, b: torch.tensordot(a, b, 0),
    lambda grid, m: torch.tensordot(grid, m, ([2, 1], [-1, -2])),
    lambda x, y: torch.linalg.vecdot(x, y), lambda x, v: torch.linalg.vecdot(x, v, dim=-1),
    lambda x, y: torch.linalg.vecdot(x, y, dim=1), lambda x, z: einsum("btc,bsc->bts", x, z),
    lambda grid, w: einsum("...c,dc->...d", grid, w), lambda m, z: einsum("bts, bsc", m, z),
    lambda x, w, z: einsum("btc,cd,bsd->bst", x, w, z),
    lambda w, x: einsum("cd,de,bte->tc", w, w, x), lambda m: einsum("bts->s", m),
    lambda x, y: einsum("btt->b", x @ y.mT), lambda x, y: einsum("btt,btc->tc", x @ y.mT, x),
    lambda x, v: einsum("...c,...c", x, v), lambda x, y: einsum("btc,btc->bt", [x, y]),
    lambda x, z: einsum(x, [0, 1, 2], z, [0, 3, 2], [3, 1]),
    lambda x, w: einsum(x, [..., 1], w, [1, 30]), lambda x: einsum("btc,btc->bc", x, x[:, :1]),
    lambda x, w: einsum("tc,tc->t", x[0], w[:1]), lambda x, z: torch.cdist(x, z),
    lambda x: torch.cdist(x, x), lambda x, w: torch.cdist(x, w, 1),
    lambda x, y: torch.cdist(x.mT, y.mT, 3), lambda x: torch.cdist(x, x, 0.5),
    lambda x, z: torch.cdist(x, z, 0), lambda x: torch.cdist(x, x, torch.inf),
    lambda grid, z: torch.cdist(grid, z[0]),
    lambda x, z: torch.cdist(x, z, compute_mode="use_mm_for_euclid_dist"),
    lambda x, y: F.cosine_similarity(x, y), lambda x, w: F.cosine_similarity(x, w[0], -1),
    lambda x, z: F.cosine_similarity(x[:, :, None], z[:, None], dim=-1),
    lambda x, y: F.pairwise_distance(x, y),
    lambda x, v: F.pairwise_distance(x, v, p=1, keepdim=True), lambda x: x.norm(dim=-1),
    lambda x: x.norm(dim=1), lambda x, m: (x.norm(), m.norm(1)),
    lambda m: torch.linalg.vector_norm(m, 3, 1), lambda x, v: x.dist(v),
    lambda m, x: (torch.linalg.norm(m), torch.linalg.norm(x, 1, 1), torch.linalg.matrix_norm(m)),
    lambda x: F.normalize(x, dim=-1), lambda x: F.normalize(x),
]

NOT_EMPTY = [
    lambda a, m, b: torch.addmv(a, m[0], b), lambda x, y: F.pairwise_distance(x.mT, y.mT, eps=0.1),
    lambda m, b: F.pairwise_distance(m, b, torch.inf, keepdim=True),
    lambda x: (x.norm(torch.inf, 1), x.norm(-1, 1)),
]

READS_VALUES = [
    lambda x, cube, ids: F.grouped_mm(x[0].detach().float(), cube.detach().float(), offs=ends(ids)),
]

NO_RULE = [
    lambda m: einsum("bts->bst", m), lambda x, y: einsum("btt->bt", x @ y.mT),
]
