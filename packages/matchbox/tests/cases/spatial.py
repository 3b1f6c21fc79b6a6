"""Cases for `test_rules.py`: spatial."""

NO_RULE = """
F.conv1d(x.mT, w[..., None].expand(4, 4, 3), padding=1); F.pad(x, (0, 0, 1, 2))
"""
