"""Sharded datasets, under the module name that Granular's users import."""

from granular.datasets import ShardedDatasetReader
from granular.datasets.write.writers import ShardedDatasetWriter

__all__ = ["ShardedDatasetReader", "ShardedDatasetWriter"]
