"""Cases of reductions, scans and sorting."""

import torch
import torch.nn.functional as F

INPUTS = {
    "wide": lambda make, t, s: make(t, 40).round(),
    "tied": lambda make, t, s: make(t, s, 2).round(),
    # Values that a rule might pad with.
    "low": lambda make, t, s: (x := make(t, 4)).masked_fill(x < 0.5, -torch.inf),
    "holes": lambda make, t, s: (x := make(t, 4)).masked_fill(x < -0.5, torch.nan),
}


# fmt: off
ANY_LENGTH = [
    lambda x: torch.histc(x.detach(), 4, -1, 1), lambda ids: ids.float().histc(4, min=0, max=3),
    lambda x, z: torch.searchsorted(x[0, :, 0].sort().values, z),
    lambda ids, s: torch.searchsorted(ids[0].cumsum(0), torch.arange(s), right=True),
    lambda x, y: torch.searchsorted(x.sort().values, y[..., :3], side="right", out_int32=True),
    lambda x, z: torch.searchsorted(x.mT, z.mT), lambda ids: torch.searchsorted(ids[0], 2),
    lambda ids, x, t: (torch.bucketize(x, ids[0].cumsum(0)), torch.bucketize(t, ids[0])),
    lambda w, x: torch.searchsorted(w, x[0].T),
    lambda x: torch._is_all_true(x > -1), lambda v: (v > 0)._is_any_true(),
    lambda v: torch._is_all_true(v.sum() > 0),
    lambda x: x.sum(), lambda x: x.sum(1), lambda x: x.sum(-1),
    lambda x: x.sum((1, 2), keepdim=True), lambda m: m.sum(1), lambda m: m.sum(2),
    lambda ids: ids.sum(), lambda x: torch.sum(input=x, axis=1, keepdims=True),
    lambda x: (x.sum().sum(0), x.sum().mean(), x.sum().softmax(0)), lambda x: (x > 0).sum(1),
    lambda x: x.mean(-1), lambda x: (x > 0).any(1), lambda x: (x > -1).all(),
    lambda x: (x.prod(1), x.prod()), lambda x: x.amax(-1), lambda x: x.max(2),
    lambda x: x.argmax(-1), lambda x: x.var(-1), lambda holes: (holes.nansum(1), holes.nansum()),
    lambda tied: tied.count_nonzero((1, 3)), lambda m: m[0].trace(),
    lambda m, ids: (m.logsumexp(-1), torch.special.logsumexp(ids, 1)), lambda x: x.softmax(-1),
    lambda x: x.softmax(1), lambda m: m.softmax(-1), lambda m: F.log_softmax(m, dim=1),
    lambda m: F.softmin(m, 2),
    lambda x, ids: (
        torch.special.softmax(x, 1),
        torch.special.log_softmax(ids, 1, dtype=torch.float64),
    ),
    lambda x: x.cumsum(1), lambda ids: ids.cumsum(1), lambda m: m.cumprod(1),
    lambda tied: (tied.cummax(2), tied.cummin(1)), lambda x: x.logcumsumexp(1), lambda x: x.sort(1),
    lambda holes: holes.sort(dim=1, stable=True),
    lambda low: low.sort(dim=1, descending=True, stable=True),
    lambda tied: tied.argsort(dim=1, stable=True), lambda x: x[0].msort(), lambda x: x.topk(2),
    lambda x, t: x.topk(t // 2, 1), lambda ids: (ids + (2**63 - 4)).sort(stable=True),
]

NOT_EMPTY = [
    lambda x: x.mean(), lambda x: x.mean(1), lambda m: m.mean(2, keepdim=True),
    lambda holes: holes.nanmean((1, 2)), lambda x: x.max(), lambda x: x.max(1),
    lambda x: x.min(1, keepdim=True), lambda wide: (wide.max(1), wide.min(1)),
    lambda wide: wide.amax(1), lambda tied: tied.amin((1, 3)), lambda tied: tied.max(),
    lambda low: low.amax(1), lambda low: low.max(1), lambda holes: holes.max(1),
    lambda holes: holes.min(), lambda m: m.amin((1, 2)), lambda x: x.argmax(keepdim=True),
    lambda tied: tied.argmin(1), lambda x: x.detach().aminmax(dim=1),
    lambda x: x.var(1, correction=0), lambda x: x.std(), lambda m: torch.var_mean(m, (1, 2), False),
    lambda x: torch.std_mean(x, 1, correction=0, keepdim=True), lambda tied: tied.median(1),
    lambda tied: tied.median(), lambda holes: holes.nanmedian(1), lambda tied: tied.kthvalue(1, 2),
    lambda x, t: x.kthvalue((t + 1) // 2, 1), lambda tied: tied.topk(1, 1),
    lambda x, s: x.topk(s % 4 + 1), lambda tied: tied.mode(1),
]

READS_VALUES = [
    lambda ids: (ids.__contains__(2), ids[:, 1:].__contains__(ids[0, 0])),
    lambda x: x.detach().histc(5), lambda ids: ids.double().histc(3), lambda ids: ids.unique() + 1,
    lambda tied: torch.unique(tied.detach(), return_inverse=True, return_counts=True),
    lambda tied: tied.detach()[:, :, 0].unique(dim=1, return_inverse=True, return_counts=True),
    lambda ids: ids.unique_consecutive(return_inverse=True, return_counts=True),
    lambda tied: torch.unique_consecutive(tied.detach()[0, :, 0] > 0, dim=0),
    lambda x: x.quantile(0.3, 1), lambda x, w: x.quantile(w[0].sigmoid(), keepdim=True),
    lambda holes: holes.nanquantile(0.5), lambda ids: ids[0].bincount(),
    lambda ids, x: ids[0].bincount(x[0, :, 0].detach(), minlength=2),
    lambda x, y, z, ids: (torch.equal(x, x), x.equal(y), x.equal(z), ids.equal(ids.clamp(max=2))),
    lambda x, v: (torch.allclose(x, x + 0.1, atol=0.2), x.allclose(v)),
    lambda ids: ids[0, 0].is_nonzero(),
]

NO_RULE = [
    lambda ids: ids.unique(),
]
