"""Cases of dimensions, reshapes and expansions."""

import torch

# fmt: off
READS_VALUES = [
    lambda x, t: x.reshape(torch.tensor(t), 4),
]

ANY_LENGTH = [
    lambda x: x.transpose(0, 1), lambda x: x.transpose(1, 2), lambda m: m.transpose(1, 2),
    lambda m: m.mT, lambda x: x.permute(2, 0, 1), lambda x: x[0].T, lambda x: x.movedim(1, -1),
    lambda x: x.unsqueeze(0), lambda x: x.unsqueeze(-1), lambda x: x.squeeze(0),
    lambda x: x.transpose(1, 2).contiguous(), lambda x, t: x.view(1, t, 2, 2),
    lambda x: x.view(-1, 4), lambda x: x.reshape(-1), lambda x: x.flatten(1),
    lambda x: x.view(1, -1, 2), lambda m: m.flatten(), lambda x: x.transpose(1, 2).reshape(-1),
    lambda x, t: x.reshape(1, 4, t), lambda x, t: x.reshape(2, t, 2),
    lambda m, s, t: m.reshape(1, s, t), lambda x: x.unflatten(-1, (2, -1)),
    lambda x, y: x.view_as(y), lambda x: x.view(*x.shape[:-1], 2, 2), lambda x, t: x.view(t * 2, 2),
    lambda v, t: v[:, None].expand(1, t, 4), lambda v, x: v[:, None].expand_as(x),
    lambda w, t: w[0].expand(t, 4), lambda x: x.expand(3, -1, -1), lambda x: x[0].t(),
    lambda x: x.ravel(), lambda x, y: x.reshape_as(y), lambda x: x.swapaxes(axis0=0, axis1=1),
    lambda x: x.swapdims(1, 2), lambda m: m.moveaxis((0, 1), (2, 1)), lambda x: x.unsqueeze(axis=1),
    lambda x, t: x.view(size=(t, 4)), lambda v, t: v.broadcast_to((t, 4)),
    lambda x, t: x.expand(size=(2, 1, t, 4)), lambda x: x.view(torch.int64),
    lambda x: torch.atleast_1d(x.sum()), lambda ids: torch.atleast_2d(ids[0]),
    lambda ids: torch.atleast_3d(ids), lambda x, w, y: torch.broadcast_tensors(x, w[0], y[..., :1]),
    lambda x, w: torch.meshgrid(x[0, :, 0], w[0], indexing="xy"),
    lambda x, t: torch.view_as_real(torch.view_as_complex(x.view(1, t, 2, 2)).conj().clone()),
    lambda x: torch.view_as_complex(x[..., :2]).imag,
    lambda x: torch.view_as_complex(x[..., :2]).real,
    lambda x, m: (
        x.ndimension(),
        x.nelement(),
        torch.numel(m),
        x.is_contiguous(),
        x.itemsize,
        x.retains_grad,
    ),
    lambda x: x.mH, lambda x: x.adjoint(), lambda x, t: x.view(t, 4).view(1, -1, 2, 2),
]

NOT_EMPTY = [
    lambda x, t: x.view(1, t, 2, -1),
]

NO_RULE = [
    lambda x: x.squeeze(),
]
