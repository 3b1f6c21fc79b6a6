"""Read bags in a store, with caches in memory and on the local disk."""
