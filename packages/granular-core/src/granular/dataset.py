"""Plain datasets, under the module name that Granular's users import."""

from granular.datasets.read.dataset_readers import DatasetReader
from granular.datasets.write.writers import DatasetWriter

__all__ = ["DatasetReader", "DatasetWriter"]
