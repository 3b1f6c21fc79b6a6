"""In-place ops, and the views that they must reach."""
