"""Cases for `test_rules.py`: layers."""

ANY_LENGTH = """
F.one_hot(ids, 4); F.linear(x, w, w[0]); F.linear(v, w); F.embedding(ids, w)
F.embedding(ids, w, padding_idx=1); F.layer_norm(x, (4,), w[0], w[1]); F.rms_norm(x, (4,))
F.dropout(x, 0.5, False)
"""

NO_RULE = """
F.embedding(ids, w, scale_grad_by_freq=True); F.one_hot(ids)
"""
