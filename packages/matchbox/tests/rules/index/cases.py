"""Cases of indexing, assignment, gathers and scatters."""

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


# fmt: off
ANY_LENGTH = [
    lambda x: x[:, :-1], lambda x: x[:, 1:], lambda x: x[:, ::2], lambda x: x[:, -2:],
    lambda x: x[:, 1:-1:2], lambda x: x[..., 1], lambda x: x[0], lambda x: x[:, None, :, 1:3],
    lambda x, t: x[:, : t // 2], lambda m: m[:, 1:, :-1], lambda table, t: table[:t],
    lambda table, s, t: table[None, s : s + t], lambda table, t: table[t],
    lambda table, ids: table[ids], lambda v, t: v[:, :t], lambda x, t: x.narrow(1, 0, t // 2),
    lambda x, s: x[:, :: s + 1], lambda x, pair: x[..., pair], lambda x, pair: x[pair, :, pair],
    lambda x: x[..., [3, 0]], lambda w, ids: w[ids, ids], lambda w, ids: w[:, ids],
    lambda w, pair, ids: w[pair[:, None], ids], lambda v, ids: v[:, ids - 4], lambda x: x[True],
    lambda x: x[..., False], lambda x, t, ids: x[0, torch.arange(t), ids[0]],
    lambda x, t: x[..., [0, t % 4]], lambda x, y: put(x, K[:, 1:], y[:, :-1]),
    lambda x, t: put(x, K[..., 0], t), lambda m: put(m, K[:, ::2, 1:], 1.5),
    lambda v, t: put(v, K[:, :t], 2), lambda x: put(x, x > 0, 0),
    lambda x, keep, w: put(x, keep, w[0]), lambda x, keep, s: put(x, K[:, keep[0], 1], s),
    lambda x, flags, v: put(x, K[..., flags], v.sum()),
    lambda x, pair, y: put(x, K[..., pair], y[..., :2]), lambda x, y: put(x[0], K[:, 1], y[..., 0]),
    lambda x, ids: x.gather(2, ids[..., None]),
    lambda w, ids: w.gather(0, ids.T, sparse_grad=False), lambda x, ids: x.index_select(2, ids[0]),
    lambda w, ids: w.index_select(1, ids[0]),
    lambda x, ids, y: x.scatter(2, ids[..., None], y[..., 1:2]),
    lambda x, ids, t: x.scatter(2, ids[..., None], value=t), lambda w, ids: w.take(ids),
    lambda x, y: x.masked_scatter(x > 0, y), lambda x, y: x.slice_scatter(y[:, 1:], 1, end=-1),
    lambda w, ids, x: w.index_add(0, ids[0], x[0]),
]

NOT_EMPTY = [
    lambda x: x.stride(2),
    lambda x, t: x[0].contiguous().as_strided((2 * t - 1, 4), (2, 1)),
    lambda x: torch.as_strided(x, x.mT.shape, x.mT.stride()),
    lambda x: x[:, -1], lambda x: x[:, 0], lambda x, t: x[:, t - 1], lambda m: m[:, -1],
    lambda m: m[:, :, 0], lambda x, t: x.select(1, t // 2), lambda x, last: x[:, last],
    lambda w, last: w[last % 4], lambda x, last: x[:, last[None]], lambda x: x[:, [0, -1]],
    lambda x, edges: x[0, edges[0]], lambda x, at, t: x[:, at - t],
    lambda x, pair, at: x[pair[:1], at, 1:], lambda m, at: m[:, at, -1],
    lambda x, last, pair: x[0, last, pair], lambda x, pair, at: x[pair[:, None], :, at % 4],
    lambda m, at, s: m[0, at, torch.arange(s)], lambda m, pair: m[:, :, pair],
    lambda x, at: x[0, at, None, at % 4], lambda x, last: x.select(1, last),
    lambda x, v: put(x, K[:, -1], v), lambda x, last, w: put(x, K[:, last], w[0]),
    lambda x, at: put(x, K[:, at], -1), lambda m, last, z: put(m, K[0, last], z[..., 0]),
    lambda x, t, y: put(x, K[:, torch.arange(t).flip(0)], y),
    lambda x, pair, at, z: x.index_put((pair[:1], at), z[0], accumulate=True),
    lambda x, at, s: x.gather(1, at[None, :, None].expand(1, s, 4)),
    lambda m, at: torch.gather(input=m, axis=1, index=at[None, None]),
    lambda x, at: x.take_along_dim(at[None, :, None], 1), lambda x, at: x.take_along_dim(at),
    lambda x, at: x.take(at - 2), lambda x, at: x.index_select(1, at),
    lambda x, at, z: x.scatter_add(1, at[None, :, None].expand_as(z), z),
    lambda m, at: m.scatter(1, at[None, None], 2.0),
    lambda x, at, z: x.scatter_reduce(
        1, at[None, :, None].expand_as(z), z, "amax", include_self=False
    ),
    lambda t, edges, x: (
        torch.zeros(t, 4).double().index_add(0, edges[0, 1], x[0][edges[0, 0]], alpha=2)
    ),
    lambda x, at, z: x.clone().index_add_(1, at, z),
    lambda x, last, v: x.index_copy(1, last, v[None]), lambda x, at, t: x.index_fill(1, at, t),
    lambda x, v: x.select_scatter(v, 1, -1),
]

READS_VALUES = [
    lambda x: x[x > 0], lambda x, keep: x[keep], lambda x, keep: x[:, keep[0]], lambda m: m[m > 0],
    lambda x, flags: x[..., flags], lambda w, v: w[v[0] > 0], lambda x, last: x[:, :last],
    lambda x: x[x.sum() > 0], lambda x, keep, y: put(x, keep, y[keep]),
    lambda x, keep: x.masked_select(keep[..., None]), lambda m: (m > 0).nonzero(),
    lambda keep: keep.argwhere(), lambda x: torch.nonzero(x > 0, as_tuple=True),
]
