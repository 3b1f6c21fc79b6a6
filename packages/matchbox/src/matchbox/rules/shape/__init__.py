"""Ops that ask for a tensor's shape, or view its elements in another shape."""
