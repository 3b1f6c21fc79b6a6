"""The loader: batches from a source, the same on any number of workers and ranks."""

from granular.loading.loader import Loader
from granular.loading.packing import Pack
from granular.loading.plans import Bucket

__all__ = ["Bucket", "Loader", "Pack"]
