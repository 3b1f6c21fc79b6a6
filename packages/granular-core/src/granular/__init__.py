"""Store uneven data one example at a time, and load it in deterministic batches."""

from typing import TYPE_CHECKING

from granular import lazy

if TYPE_CHECKING:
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
    from granular import tools as tools
    from granular.codecs import Codec, decoders, encoders, hookimpl
    from granular.dataset import DatasetReader, DatasetWriter
    from granular.importing import Importer
    from granular.joined import join
    from granular.loader import Bucket, Loader, Pack
    from granular.ragged import Ragged
    from granular.sharded import ShardedDatasetReader, ShardedDatasetWriter
    from granular.sharded import open as open
else:
    _NAMES = {
        "bagfile": (
            "BagLockedError BagReader BagWriter CorruptBagError LimitError StoreError limits "
            "network"
        ),
        "granular.codecs": "Codec decoders encoders hookimpl",
        "granular.dataset": "DatasetReader DatasetWriter",
        "granular.importing": "Importer",
        "granular.joined": "join",
        "granular.loader": "Bucket Loader Pack",
        "granular.ragged": "Ragged",
        "granular.sharded": "ShardedDatasetReader ShardedDatasetWriter open",
    }
    _MODULES = (
        "bag codecs cores dataset formats importing joined loader loading ragged ray sharded "
        "sources storage tools utils"
    )
    __getattr__, __dir__ = lazy.exports(
        __name__,
        {name: home for home, names in _NAMES.items() for name in names.split()}
        | {name: f"granular.{name}" for name in _MODULES.split()},
    )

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
    "decoders",
    "encoders",
    "hookimpl",
    "join",
    "limits",
    "network",
    "sources",
]
