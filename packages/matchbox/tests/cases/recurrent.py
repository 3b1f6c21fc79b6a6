"""Cases for `test_rules.py`: recurrent."""

from torch import nn

INPUTS = {"gru_cell": lambda make, t, s: nn.GRUCell(4, 4)}

ANY_LENGTH = """
gru_cell(v, v)
"""
