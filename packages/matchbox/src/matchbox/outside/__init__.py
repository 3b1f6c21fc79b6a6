"""State outside a call, which each example of a loop would see after the one before it."""
