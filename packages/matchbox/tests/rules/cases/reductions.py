"""Cases for `test_rules.py`: reductions, scans and ordering."""

import torch

INPUTS = {
    "wide": lambda make, t, s: make(t, 40).round(),
    "tied": lambda make, t, s: make(t, s, 2).round(),
    # Values that a rule might pad with.
    "low": lambda make, t, s: (x := make(t, 4)).masked_fill(x < 0.5, -torch.inf),
    "holes": lambda make, t, s: (x := make(t, 4)).masked_fill(x < -0.5, torch.nan),
}

ANY_LENGTH = """
x.sum(); x.sum(1); x.sum(-1); x.sum((1, 2), keepdim=True); m.sum(1); m.sum(2); ids.sum()
torch.sum(input=x, axis=1, keepdims=True); x.sum().sum(0), x.sum().mean(), x.sum().softmax(0)
(x > 0).sum(1); x.mean(-1); (x > 0).any(1); (x > -1).all(); x.prod(1), x.prod(); x.amax(-1)
x.max(2); x.argmax(-1); x.var(-1); holes.nansum(1), holes.nansum(); tied.count_nonzero((1, 3))
x.norm(dim=-1); x.norm(dim=1); x.norm(), m.norm(1); torch.linalg.vector_norm(m, 3, 1); x.dist(v)
torch.linalg.norm(m), torch.linalg.norm(x, 1, 1), torch.linalg.matrix_norm(m); m[0].trace()
F.normalize(x, dim=-1); F.normalize(x); m.logsumexp(-1), torch.special.logsumexp(ids, 1)
x.softmax(-1); x.softmax(1); m.softmax(-1); F.log_softmax(m, dim=1); F.softmin(m, 2); F.glu(x)
torch.special.softmax(x, 1), torch.special.log_softmax(ids, 1, dtype=torch.float64)
x.cumsum(1); ids.cumsum(1); m.cumprod(1); tied.cummax(2), tied.cummin(1); x.logcumsumexp(1)
x.sort(1); holes.sort(dim=1, stable=True); low.sort(dim=1, descending=True, stable=True)
tied.argsort(dim=1, stable=True); x[0].msort(); x.topk(2); x.topk(t // 2, 1)
(ids + (2**63 - 4)).sort(stable=True)
"""

NOT_EMPTY = """
x.mean(); x.mean(1); m.mean(2, keepdim=True); holes.nanmean((1, 2)); x.max(); x.max(1)
x.min(1, keepdim=True); wide.max(1), wide.min(1); wide.amax(1); tied.amin((1, 3)); tied.max()
low.amax(1); low.max(1); holes.max(1); holes.min(); m.amin((1, 2)); x.argmax(keepdim=True)
tied.argmin(1); x.detach().aminmax(dim=1); x.var(1, correction=0); x.std()
torch.var_mean(m, (1, 2), False); torch.std_mean(x, 1, correction=0, keepdim=True)
x.norm(torch.inf, 1), x.norm(-1, 1); tied.median(1); tied.median(); holes.nanmedian(1)
tied.kthvalue(1, 2); x.kthvalue((t + 1) // 2, 1); tied.topk(1, 1); x.topk(s % 4 + 1); tied.mode(1)
"""

READS_VALUES = """
x.quantile(0.3, 1); x.quantile(w[0].sigmoid(), keepdim=True); holes.nanquantile(0.5)
ids[0].bincount(); ids[0].bincount(x[0, :, 0].detach(), minlength=2)
"""

NO_RULE = """
ids.unique()
"""
