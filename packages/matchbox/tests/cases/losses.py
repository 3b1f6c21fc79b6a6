"""Cases for `test_rules.py`: losses."""

ANY_LENGTH = """
F.cross_entropy(x[0], ids[0], reduction="sum"); F.cross_entropy(x.mT, ids, reduction="none")
F.mse_loss(x, y, reduction="sum")
"""

NOT_EMPTY = """
F.cross_entropy(x.transpose(1, 2), ids); F.cross_entropy(x.view(-1, 4), ids.view(-1))
F.cross_entropy(x[0], ids[0], weight=w[0].detach().abs(), label_smoothing=0.1)
F.cross_entropy(x[0], ids[0], ignore_index=2); F.cross_entropy(v, ids[:, 0])
F.cross_entropy(x[0], y[0].softmax(-1)); F.nll_loss(x.log_softmax(-1).flatten(0, 1), ids.flatten())
F.mse_loss(x, y); F.l1_loss(x, y); F.binary_cross_entropy_with_logits(x, y.sigmoid())
"""
