"""Helpers that prepare operands, for rules of several families. No op is registered here."""
