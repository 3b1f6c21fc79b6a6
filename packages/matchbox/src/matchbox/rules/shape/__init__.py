"""Ops that rearrange, join and split tensors."""
