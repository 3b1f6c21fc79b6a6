"""Plain datasets, under the module name that Granular's users import."""

from granular.datasets import DatasetReader
from granular.datasets.write.plain import DatasetWriter

__all__ = ["DatasetReader", "DatasetWriter"]
