"""Cases of joins, splits, flips, repeats and diagonals."""

import torch

# fmt: off
ANY_LENGTH = [
    lambda x: x.flip(1), lambda m: m.flip(1, 2), lambda x: x.flip([2]), lambda m: m.tril(),
    lambda m: m.triu(1), lambda x: x.tril(-1), lambda t: torch.ones(t, t).tril(),
    lambda x: x.chunk(2, -1), lambda x: x.split([1, 3], 2), lambda x: x.unbind(2),
    lambda x: x.unbind(1), lambda m: m.unbind(2), lambda x, y: torch.cat([x, y], -1),
    lambda x, z: torch.cat([x, z], 1), lambda w, x, v: torch.cat([w[None], x, v[:, None]], 1),
    lambda m, x: torch.cat([m, x], 2), lambda x, y: torch.stack([x, y], 2),
    lambda x, y: torch.stack(tensors=[x, y], axis=-1), lambda m: torch.concat([m.mT, m.mT], 2),
    lambda x, ids: torch.concatenate([x, ids[..., None]], axis=2),
    lambda x, z: torch.cat([torch.tensor([]), x, z], -2), lambda x, z: torch.hstack([x, z]),
    lambda x, z, w: torch.vstack([x[0], z[0], w[0]]), lambda x, ids: torch.dstack([x, ids]),
    lambda x, y: torch.row_stack([x, y]), lambda x, ids: torch.column_stack([x[0], ids[0]]),
    lambda x: x.split(2, 1), lambda x, t: x.split([t // 2, t - t // 2], 1), lambda m: m.chunk(3, 2),
    lambda table, t: table.split(t + 1), lambda x, t: x.split_with_sizes([t, 0], 1),
    lambda x: x.tensor_split(3, 1), lambda m: m.tensor_split([1, -1], dim=1), lambda x: x.fliplr(),
    lambda x: x[0].flipud(), lambda m: m.rot90(1, (1, 2)), lambda x: x.roll(1, 1),
    lambda m, s: m.roll((s, -1), (1, 2)), lambda x, t: x.roll(t, 2),
    lambda x: torch.roll(input=x, shifts=3), lambda x: x.repeat(2, 2, 1),
    lambda v, t: v.repeat(1, t, 1), lambda m: m.tile(2), lambda w, t: w.tril(t - 3),
    lambda x, t: x.repeat_interleave(2, 1, output_size=2 * t),
    lambda x: x.repeat_interleave(2, dim=2), lambda v, t: v.repeat_interleave(t),
    lambda m: m.diagonal(1, 1, 2), lambda x: x.diagonal(0, 0, 2), lambda x: x.mT.diag_embed(-1),
    lambda m: m[0].diag(), lambda x: x[0, :, 0].diag(), lambda x: x.unfold(2, 2, 1),
    lambda x: x.diff(dim=1), lambda x: x.diff(2),
    lambda ids: torch.diff(ids, prepend=ids[:, :1] - 1), lambda m: (m > 0).diff(),
]

NOT_EMPTY = [
    lambda x: torch.stack(x.unbind(1), 1), lambda m: torch.stack(m.unbind(1), 0),
    lambda x: torch.cat(x.unbind(1), 1), lambda x: x.repeat(1, 3, 1).unfold(1, 3, 2),
]

READS_VALUES = [
    lambda x, ids: x.repeat_interleave(ids[0], 1), lambda ids: torch.repeat_interleave(ids[0]),
]
