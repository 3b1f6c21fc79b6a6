"""From an op on per-example values to its rule, or to the fallback that loops over examples."""
