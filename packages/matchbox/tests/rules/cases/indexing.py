"""Cases for `test_rules.py`: indexing, assignment, gathers and scatters."""

import torch

INPUTS = {
    "edges": lambda make, t, s: make(2, s, high=60) % make(t).size(1),
    "at": lambda make, t, s: make(s, high=60)[0] % make(t).size(1),
    "last": lambda make, t, s: make(t).argmax(),
    "keep": lambda make, t, s: make(t) > 0,
    "pair": lambda make, t, s: torch.tensor([0, -1]),
    "flags": lambda make, t, s: torch.tensor([True, False, True, True]),
}


def put(x, key, value):
    x = x.clone()
    x[key] = value
    return x


class Keys:
    def __getitem__(self, key):
        return key


K = Keys()

ANY_LENGTH = """
x[:, :-1]; x[:, 1:]; x[:, ::2]; x[:, -2:]; x[:, 1:-1:2]; x[..., 1]; x[0]; x[:, None, :, 1:3]
x[:, : t // 2]; m[:, 1:, :-1]; table[:t]; table[None, s : s + t]; table[t]; table[ids]; v[:, :t]
x.narrow(1, 0, t // 2); x[:, :: s + 1]; x[..., pair]; x[pair, :, pair]; x[..., [3, 0]]
w[ids, ids]; w[:, ids]; w[pair[:, None], ids]; v[:, ids - 4]; x[True]; x[..., False]
x[0, torch.arange(t), ids[0]]; x[..., [0, t % 4]]
put(x, K[:, 1:], y[:, :-1]); put(x, K[..., 0], t); put(m, K[:, ::2, 1:], 1.5); put(v, K[:, :t], 2)
put(x, x > 0, 0); put(x, keep, w[0]); put(x, K[:, keep[0], 1], s); put(x, K[..., flags], v.sum())
put(x, K[..., pair], y[..., :2]); put(x[0], K[:, 1], y[..., 0])
x.gather(2, ids[..., None]); w.gather(0, ids.T, sparse_grad=False)
x.index_select(2, ids[0]); w.index_select(1, ids[0])
x.scatter(2, ids[..., None], y[..., 1:2]); x.scatter(2, ids[..., None], value=t); w.take(ids)
x.masked_scatter(x > 0, y); x.slice_scatter(y[:, 1:], 1, end=-1); w.index_add(0, ids[0], x[0])
"""

NOT_EMPTY = """
x[:, -1]; x[:, 0]; x[:, t - 1]; m[:, -1]; m[:, :, 0]; x.select(1, t // 2); x[:, last]; w[last % 4]
x[:, last[None]]; x[:, [0, -1]]; x[0, edges[0]]; x[:, at - t]; x[pair[:1], at, 1:]; m[:, at, -1]
x[0, last, pair]; x[pair[:, None], :, at % 4]; m[0, at, torch.arange(s)]; m[:, :, pair]
x[0, at, None, at % 4]; x.select(1, last)
put(x, K[:, -1], v); put(x, K[:, last], w[0]); put(x, K[:, at], -1); put(m, K[0, last], z[..., 0])
put(x, K[:, torch.arange(t).flip(0)], y); x.index_put((pair[:1], at), z[0], accumulate=True)
x.gather(1, at[None, :, None].expand(1, s, 4)); torch.gather(input=m, axis=1, index=at[None, None])
x.take_along_dim(at[None, :, None], 1); x.take_along_dim(at); x.take(at - 2); x.index_select(1, at)
x.scatter_add(1, at[None, :, None].expand_as(z), z); m.scatter(1, at[None, None], 2.0)
x.scatter_reduce(1, at[None, :, None].expand_as(z), z, "amax", include_self=False)
torch.zeros(t, 4).double().index_add(0, edges[0, 1], x[0][edges[0, 0]], alpha=2)
x.clone().index_add_(1, at, z); x.index_copy(1, last, v[None]); x.index_fill(1, at, t)
x.select_scatter(v, 1, -1)
"""

READS_VALUES = """
x[x > 0]; x[keep]; x[:, keep[0]]; m[m > 0]; x[..., flags]; w[v[0] > 0]; x[:, :last]; x[x.sum() > 0]
put(x, keep, y[keep]); x.masked_select(keep[..., None]); (m > 0).nonzero(); keep.argwhere()
torch.nonzero(x > 0, as_tuple=True)
"""
