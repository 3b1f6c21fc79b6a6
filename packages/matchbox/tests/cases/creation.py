"""Cases for `test_rules.py`: creation."""

ANY_LENGTH = """
torch.arange(t); torch.arange(s, s + t); torch.arange(t, 0, -2); torch.zeros(1, t, 2)
torch.ones(t, s); x.new_zeros(1, t); x.new_ones(x.shape); x.new_full((s,), 3.0); torch.tensor(t)
torch.full((t, 2), 7)
"""

NO_RULE = """
torch.eye(t); torch.tensor([t, s]); torch.linspace(0, 1, t)
"""
