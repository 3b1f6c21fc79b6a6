"""Store uneven data one example at a time, and load it in deterministic batches."""

import importlib as _importlib
import typing as _typing

from bagfile import (
    BagLockedError,
    BagReader,
    BagWriter,
    CorruptBagError,
    LimitError,
    StoreError,
    limits,
    network,
)
from granular import bag as bag
from granular import formats as formats
from granular import sources
from granular.codecs import Codec, decoders, encoders
from granular.dataset import DatasetReader, DatasetWriter
from granular.datasets import UnfinishedError
from granular.datasets import open as open
from granular.datasets.read.joined import join
from granular.importing import Importer
from granular.loader import Bucket, Loader, Pack
from granular.plugins import hookimpl
from granular.ragged import Ragged
from granular.sharded import ShardedDatasetReader, ShardedDatasetWriter

if _typing.TYPE_CHECKING:
    from granular import tools as tools
else:

    def __getattr__(name):
        if name not in ("ray", "tools"):
            raise AttributeError(f"module 'granular' has no attribute {name!r}")
        return _importlib.import_module(f"granular.{name}")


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
    "Importer",
    "LimitError",
    "Loader",
    "Pack",
    "Ragged",
    "ShardedDatasetReader",
    "ShardedDatasetWriter",
    "StoreError",
    "UnfinishedError",
    "decoders",
    "encoders",
    "hookimpl",
    "join",
    "limits",
    "network",
    "sources",
]
