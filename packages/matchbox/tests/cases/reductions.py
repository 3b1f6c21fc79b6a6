"""Cases for `test_rules.py`: reductions."""

ANY_LENGTH = """
x.sum(); x.sum(1); x.sum(-1); x.sum((1, 2), keepdim=True); m.sum(1); m.sum(2); ids.sum()
(x > 0).sum(1); x.mean(-1); (x > 0).any(1); (x > -1).all(); x.prod(1); x.amax(-1); x.max(2)
x.argmax(-1); x.var(-1); x.norm(dim=-1); x.norm(dim=1); x.norm(); F.normalize(x, dim=-1)
x.softmax(-1); x.softmax(1); m.softmax(-1); F.log_softmax(m, dim=1); x.cumsum(1); x.topk(2)
"""

NOT_EMPTY = """
x.mean(); x.mean(1); m.mean(2, keepdim=True); x.max(); x.max(1); x.min(1, keepdim=True)
m.amin((1, 2)); x.argmax(); x.argmin(1); m.logsumexp(-1); x.var(1, correction=0); x.std()
"""

NO_RULE = """
x.sort(1); x.median(1); ids.unique()
"""
