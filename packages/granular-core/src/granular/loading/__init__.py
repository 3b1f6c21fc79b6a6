"""What sources and the loader are made of: orders, fetches, collation and workers."""
