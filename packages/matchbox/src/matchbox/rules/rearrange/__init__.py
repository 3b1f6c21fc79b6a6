"""Ops that join, split, reorder or repeat the elements of tensors."""
