"""Ops that make a tensor from sizes or random numbers."""
