"""Cases for `test_rules.py`: shapes."""

ANY_LENGTH = """
x.transpose(0, 1); x.transpose(1, 2); m.transpose(1, 2); m.mT; x.permute(2, 0, 1); x[0].T
x.movedim(1, -1); x.unsqueeze(0); x.unsqueeze(-1); x.squeeze(0); x.transpose(1, 2).contiguous()
x.view(1, t, 2, 2); x.view(-1, 4); x.reshape(-1); x.flatten(1); x.view(1, -1, 2); m.flatten()
x.transpose(1, 2).reshape(-1); x.reshape(1, 4, t); x.reshape(2, t, 2); m.reshape(1, s, t)
x.unflatten(-1, (2, -1)); x.view_as(y); x.view(*x.shape[:-1], 2, 2); x.view(t * 2, 2)
v[:, None].expand(1, t, 4); v[:, None].expand_as(x); w[0].expand(t, 4); x.expand(3, -1, -1)
x.flip(1); m.flip(1, 2); x.flip([2]); m.tril(); m.triu(1); x.tril(-1); torch.ones(t, t).tril()
x.chunk(2, -1); x.split([1, 3], 2); x.unbind(2); x.unbind(1); m.unbind(2); torch.cat([x, y], -1)
torch.cat([x, z], 1); torch.cat([w[None], x, v[:, None]], 1); torch.cat([m, x], 2)
torch.stack([x, y], 2); torch.stack(tensors=[x, y], axis=-1); torch.concat([m.mT, m.mT], 2)
torch.concatenate([x, ids[..., None]], axis=2); torch.cat([torch.tensor([]), x, z], -2)
torch.hstack([x, z]); torch.vstack([x[0], z[0], w[0]]); torch.dstack([x, ids])
torch.row_stack([x, y]); torch.column_stack([x[0], ids[0]]); x[0].t(); x.ravel(); x.reshape_as(y)
x.swapaxes(axis0=0, axis1=1); x.swapdims(1, 2); m.moveaxis((0, 1), (2, 1)); x.unsqueeze(axis=1)
x.view(size=(t, 4)); v.broadcast_to((t, 4)); x.expand(size=(2, 1, t, 4)); x.view(torch.int64)
torch.atleast_1d(x.sum()); torch.atleast_2d(ids[0]); torch.atleast_3d(ids)
torch.broadcast_tensors(x, w[0], y[..., :1]); torch.meshgrid(x[0, :, 0], w[0], indexing="xy")
torch.view_as_real(torch.view_as_complex(x.view(1, t, 2, 2)).conj().clone())
torch.view_as_complex(x[..., :2]).imag; torch.view_as_complex(x[..., :2]).real
x.split(2, 1); x.split([t // 2, t - t // 2], 1); m.chunk(3, 2); table.split(t + 1)
x.split_with_sizes([t, 0], 1); x.tensor_split(3, 1); m.tensor_split([1, -1], dim=1)
x.ndimension(), x.nelement(), torch.numel(m), x.is_contiguous(), x.itemsize, x.retains_grad
x.is_mps, torch.is_floating_point(ids), torch.is_complex(x), x.is_signed()
x.mH; x.adjoint(); x.view(t, 4).view(1, -1, 2, 2)
x.fliplr(); x[0].flipud(); m.rot90(1, (1, 2)); x.roll(1, 1); m.roll((s, -1), (1, 2)); x.roll(t, 2)
torch.roll(input=x, shifts=3); x.repeat(2, 2, 1); v.repeat(1, t, 1); m.tile(2); w.tril(t - 3)
x.repeat_interleave(2, 1, output_size=2 * t); x.repeat_interleave(2, dim=2); v.repeat_interleave(t)
m.diagonal(1, 1, 2); x.diagonal(0, 0, 2); x.mT.diag_embed(-1); m[0].diag(); x[0, :, 0].diag()
x.unfold(2, 2, 1); x.diff(dim=1); x.diff(2); torch.diff(ids, prepend=ids[:, :1] - 1); (m > 0).diff()
"""

NOT_EMPTY = """
x.view(1, t, 2, -1); torch.stack(x.unbind(1), 1); torch.stack(m.unbind(1), 0)
torch.cat(x.unbind(1), 1); x.repeat(1, 3, 1).unfold(1, 3, 2)
"""

READS_VALUES = """
x.repeat_interleave(ids[0], 1); torch.repeat_interleave(ids[0])
"""

NO_RULE = """
x.squeeze()
"""
