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
torch.stack([x, y], 2)
"""

NOT_EMPTY = """
x.view(1, t, 2, -1); torch.stack(x.unbind(1), 1); torch.stack(m.unbind(1), 0)
torch.cat(x.unbind(1), 1)
"""

NO_RULE = """
x.roll(1, 1); x.split(2, 1); x.squeeze(); x.repeat(1, 2, 1)
"""
