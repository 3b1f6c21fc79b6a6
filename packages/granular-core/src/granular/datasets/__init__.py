"""Datasets: specs, manifests, shards and references, and the readers and writers of them."""
