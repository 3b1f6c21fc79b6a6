"""Cases for `test_rules.py`: products."""

ANY_LENGTH = """
x @ w; x @ w[0]; x @ z.mT; m @ z; x.mT @ y; w @ x.mT; torch.bmm(m, z); v @ x[0].T; x @ v[0]
torch.addmm(w[0], x.view(-1, 4), w)
x[0, :, 0] @ y[0, :, 1]; x[0, :, 0] @ y; v @ v.T; (x @ y.mT / 2).softmax(-1) @ y
"""

NO_RULE = """
torch.einsum("btc,bsc->bts", x, z); torch.cdist(x, z)
"""
