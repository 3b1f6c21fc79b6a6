"""Datasets on disk: specs, references, shards, and the reader and writer built on them."""
