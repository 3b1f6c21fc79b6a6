"""Store uneven data one example at a time, and load it in deterministic batches."""

from bagfile import BagLockedError, BagReader, BagWriter, CorruptBagError, LimitError, limits
from granular import bag as bag
from granular import formats as formats
from granular import sources
from granular.codecs import Codec, decoders, encoders, hookimpl
from granular.dataset import DatasetReader, DatasetWriter
from granular.joined import join
from granular.loader import Bucket, Loader, Pack
from granular.ragged import Ragged
from granular.sharded import ShardedDatasetReader, ShardedDatasetWriter
from granular.sharded import open as open

__version__ = "0.1.0"

# `open` is left out, so that `from granular import *` does not hide the built-in one.
__all__ = [
    "BagLockedError",
    "BagReader",
    "BagWriter",
    "Bucket",
    "Codec",
    "CorruptBagError",
    "DatasetReader",
    "DatasetWriter",
    "LimitError",
    "Loader",
    "Pack",
    "Ragged",
    "ShardedDatasetReader",
    "ShardedDatasetWriter",
    "decoders",
    "encoders",
    "hookimpl",
    "join",
    "limits",
    "sources",
]
