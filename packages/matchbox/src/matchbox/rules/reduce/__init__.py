"""Ops that combine or compare the elements along some dimensions."""
