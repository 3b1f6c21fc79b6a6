"""Ops that slide a window over one to three dimensions, or resize them."""
