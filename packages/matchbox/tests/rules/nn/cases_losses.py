"""Cases of losses."""

import torch
import torch.nn.functional as F

INPUTS = {
    "sign": lambda make, t, s: make(t, 4, high=2) * 2.0 - 1,
    "pointer": lambda make, t, s: make(t, high=60) % make(s).size(1),
    "labels": lambda make, t, s: make(s, high=3) + 1,
    "scale": lambda make, t, s: make(s, high=3)[0].double() + 1,
}


def each_reduction(loss, *args, **options):
    return [loss(*args, reduction=reduction, **options) for reduction in ("none", "sum", "mean")]


# fmt: off
ANY_LENGTH = [
    lambda x, ids: F.cross_entropy(x[0], ids[0], reduction="sum"),
    lambda x, ids: F.cross_entropy(x.mT, ids, reduction="none"),
    lambda x, y: F.mse_loss(x, y, reduction="sum"),
    lambda x, y: F.kl_div(x, y, reduction="none", log_target=True),
]

NOT_EMPTY = [
    lambda v, t: F.cross_entropy(
        torch.cat([v, v * 2]).repeat(1, t), torch.tensor([1, 4 * t]), ignore_index=4 * t
    ),
    lambda x, y: each_reduction(F.mse_loss, x, y), lambda x, y: each_reduction(F.l1_loss, x, y),
    lambda x, y: each_reduction(F.smooth_l1_loss, x, y, beta=0.5),
    lambda x, y: each_reduction(F.huber_loss, x, y, delta=0.5),
    lambda x, y, w: each_reduction(
        F.binary_cross_entropy, x.sigmoid(), y.sigmoid(), w[0].detach().abs()
    ),
    lambda x, y, v, w: each_reduction(
        F.binary_cross_entropy_with_logits,
        x,
        y.sigmoid(),
        v.detach().abs(),
        pos_weight=w[0].detach(),
    ),
    lambda x, y: each_reduction(F.poisson_nll_loss, x, y.abs(), full=True),
    lambda x, sign: each_reduction(F.hinge_embedding_loss, x, sign),
    lambda x, sign: each_reduction(F.soft_margin_loss, x, sign.detach().double()),
    lambda x, y, sign: each_reduction(F.margin_ranking_loss, x, y, sign, 0.5),
    lambda x, y, sign: each_reduction(F.cosine_embedding_loss, x[0], y[0], sign[0, :, 0]),
    lambda x, y: each_reduction(F.triplet_margin_loss, x, y, x * y, swap=True),
    lambda x, y, w: each_reduction(F.multilabel_soft_margin_loss, x, y.sigmoid(), w[0]),
    lambda x, y: each_reduction(F.mse_loss, x, y, weight=y.abs()),
    lambda m: each_reduction(F.multilabel_soft_margin_loss, m, m.sigmoid()),
    lambda x, ids: each_reduction(F.cross_entropy, x.mT, ids),
    lambda m, pointer: each_reduction(
        F.cross_entropy, m[0], pointer[0], ignore_index=1, label_smoothing=0.1
    ),
    lambda m, pointer, scale: each_reduction(F.cross_entropy, m.mT, pointer, scale.detach()),
    lambda m, pointer: each_reduction(F.nll_loss, m[0], pointer[0]),
    lambda m, scale: each_reduction(
        F.cross_entropy, m[0], m[0].cos().softmax(1), scale.detach(), label_smoothing=0.2
    ),
    lambda x, ids: F.cross_entropy(x.view(-1, 4), ids.view(-1)),
    lambda x, ids, t: F.cross_entropy(x[0, :, 0], ids[0, 0] % t),
    lambda x, ids, w: F.cross_entropy(
        x[0], ids[0], weight=w[0].detach().abs(), label_smoothing=0.1
    ),
    lambda x, ids: F.cross_entropy(x[0], ids[0], ignore_index=2),
    lambda v, ids: F.cross_entropy(v, ids[:, 0]),
    lambda x, y: F.cross_entropy(x[0], y[0].softmax(-1)),
    lambda x, ids: F.nll_loss(x.log_softmax(-1).flatten(0, 1), ids.flatten()),
    lambda x, y: F.kl_div(x[0], y[0].softmax(-1), reduction="batchmean"),
]

READS_VALUES = [
    lambda x, y: each_reduction(F.gaussian_nll_loss, x, y, x[..., 0].exp()),
    lambda x, ids: each_reduction(F.multi_margin_loss, x[0], ids[0], p=2),
    lambda x, sign, ids: each_reduction(
        F.multilabel_margin_loss, x[0], (sign[0] + ids.T.clamp(max=2)).long()
    ),
    lambda x, labels, t, s: each_reduction(
        F.ctc_loss, x.transpose(0, 1).log_softmax(2), labels, (t,), (s,), zero_infinity=True
    ),
    lambda x, labels, t: F.ctc_loss(
        x[0].log_softmax(1), labels[0, :1], torch.tensor(t), torch.tensor(1), reduction="none"
    ),
]
