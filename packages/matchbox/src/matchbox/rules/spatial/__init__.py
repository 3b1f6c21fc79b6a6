"""Ops that slide a window over one to three dimensions, or pad or resize them."""
