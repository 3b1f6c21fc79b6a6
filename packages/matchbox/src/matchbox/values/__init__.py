"""Values that differ between examples, other than tensors, and the sizes that describe them."""
