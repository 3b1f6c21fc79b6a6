"""Cases for `test_rules.py`: indexing."""

ANY_LENGTH = """
x[:, :-1]; x[:, 1:]; x[:, ::2]; x[:, -2:]; x[:, 1:-1:2]; x[..., 1]; x[0]; x[:, None, :, 1:3]
x[:, : t // 2]; m[:, 1:, :-1]; table[:t]; table[None, s : s + t]; table[t]; table[ids]; v[:, :t]
x.narrow(1, 0, t // 2); x.gather(2, ids[..., None])
"""

NOT_EMPTY = """
x[:, -1]; x[:, 0]; x[:, t - 1]; m[:, -1]; m[:, :, 0]; x.select(1, t // 2)
"""

READS_VALUES = """
x[:, x.sum(2).argmax()]
"""

NO_RULE = """
x[x > 0]; x[:, [0, 0]]
"""
