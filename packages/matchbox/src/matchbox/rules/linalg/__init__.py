"""Products and distances."""
