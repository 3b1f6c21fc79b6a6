"""Sharded datasets, under the module name that Granular's users import."""

from granular.datasets.read.dataset_readers import ShardedDatasetReader
from granular.datasets.write.writers import ShardedDatasetWriter

__all__ = ["ShardedDatasetReader", "ShardedDatasetWriter"]
