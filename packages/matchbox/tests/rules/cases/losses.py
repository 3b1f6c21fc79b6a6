"""Cases for `test_rules.py`: losses."""

INPUTS = {
    "sign": lambda make, t, s: make(t, 4, high=2) * 2.0 - 1,
    "pointer": lambda make, t, s: make(t, high=60) % make(s).size(1),
    "labels": lambda make, t, s: make(s, high=3) + 1,
    "scale": lambda make, t, s: make(s, high=3)[0].double() + 1,
}

EVERY_REDUCTION = """
F.mse_loss(x, y); F.l1_loss(x, y); F.smooth_l1_loss(x, y, beta=0.5); F.huber_loss(x, y, delta=0.5)
F.binary_cross_entropy(x.sigmoid(), y.sigmoid(), w[0].detach().abs())
F.binary_cross_entropy_with_logits(x, y.sigmoid(), v.detach().abs(), pos_weight=w[0].detach())
F.poisson_nll_loss(x, y.abs(), full=True); F.hinge_embedding_loss(x, sign)
F.soft_margin_loss(x, sign.detach().double()); F.margin_ranking_loss(x, y, sign, 0.5)
F.cosine_embedding_loss(x[0], y[0], sign[0, :, 0]); F.triplet_margin_loss(x, y, x * y, swap=True)
F.multilabel_soft_margin_loss(x, y.sigmoid(), w[0]); F.mse_loss(x, y, weight=y.abs())
F.multilabel_soft_margin_loss(m, m.sigmoid())
F.cross_entropy(x.mT, ids); F.cross_entropy(m[0], pointer[0], ignore_index=1, label_smoothing=0.1)
F.cross_entropy(m.mT, pointer, scale.detach()); F.nll_loss(m[0], pointer[0])
F.cross_entropy(m[0], m[0].cos().softmax(1), scale.detach(), label_smoothing=0.2)
"""
ON_VALUES = """
F.gaussian_nll_loss(x, y, x[..., 0].exp()); F.multi_margin_loss(x[0], ids[0], p=2)
F.multilabel_margin_loss(x[0], (sign[0] + ids.T.clamp(max=2)).long())
F.ctc_loss(x.transpose(0, 1).log_softmax(2), labels, (t,), (s,), zero_infinity=True)
"""


def reduced(cases):
    """Each case with each reduction."""
    calls = [code.strip()[:-1] for code in cases.replace("\n", ";").split(";") if code.strip()]
    return "\n".join(f"[{call}, reduction=r) for r in ('none', 'sum', 'mean')]" for call in calls)


ANY_LENGTH = """
F.cross_entropy(x[0], ids[0], reduction="sum"); F.cross_entropy(x.mT, ids, reduction="none")
F.mse_loss(x, y, reduction="sum"); F.kl_div(x, y, reduction="none", log_target=True)
"""

NOT_EMPTY = f"""
F.cross_entropy(torch.cat([v, v * 2]).repeat(1, t), torch.tensor([1, 4 * t]), ignore_index=4 * t)
{reduced(EVERY_REDUCTION)}
F.cross_entropy(x.view(-1, 4), ids.view(-1)); F.cross_entropy(x[0, :, 0], ids[0, 0] % t)
F.cross_entropy(x[0], ids[0], weight=w[0].detach().abs(), label_smoothing=0.1)
F.cross_entropy(x[0], ids[0], ignore_index=2); F.cross_entropy(v, ids[:, 0])
F.cross_entropy(x[0], y[0].softmax(-1)); F.nll_loss(x.log_softmax(-1).flatten(0, 1), ids.flatten())
F.kl_div(x[0], y[0].softmax(-1), reduction="batchmean")
"""

READS_VALUES = f"""
{reduced(ON_VALUES)}
F.ctc_loss(x[0].log_softmax(1), labels[0, :1], torch.tensor(t), torch.tensor(1), reduction="none")
"""
