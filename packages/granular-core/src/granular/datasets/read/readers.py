"""The readers of plain and sharded datasets."""

import os
import pathlib
from collections.abc import Iterable

from bagfile.columns import (
    AnyPath,
    StorePath,
    as_path,
)
from granular import codecs
from granular.arguments import whole
from granular.datasets.format import listing
from granular.datasets.format.finishing import require_finished
from granular.datasets.format.manifest import Home, read_manifest
from granular.datasets.format.shard import Shard, shard_folder
from granular.datasets.format.spec import SPEC_FILE
from granular.datasets.read.column import Decoders
from granular.datasets.read.opening import find, home_of, is_plain, not_a_folder, refuse_plain
from granular.datasets.read.stored import ReadOptions, StoredReader


class DatasetReader(StoredReader):
    """Reads a dataset in one folder.

    Args:
        directory: A path, a URL, or a path object of your own.
        decoders: From type name to a function that takes bytes. By default the installed
            codecs; None gives the bytes.
        cache_index: Keep the tables of a dataset that is not on a local disk in memory.
        cache_keys: Keys to read into memory now.
        parallel: Read and decode a datapoint's keys in threads.
        pool_name: The name of those threads.
        strict: Refuse a dataset that is unfinished, or whose files are cut short or do not belong
            together. False reads what is there.
    """

    def __init__(
        self,
        directory: AnyPath,
        decoders: Decoders = codecs.decoders,
        cache_index: bool = True,
        cache_keys: Iterable[str] = (),
        parallel: bool = False,
        pool_name: str | None = None,
        *,
        strict: bool = True,
    ) -> None:
        directory = as_path(directory)
        found = find(*home_of(directory), None, strict)
        if not found.shards:
            first = shard_folder(directory, 0)
            sharded = first.exists() or (first / SPEC_FILE).exists()
            advice = "It is sharded: use granular.open." if sharded else "Check the path."
            raise FileNotFoundError(f"{directory} has no {SPEC_FILE}. {advice}")
        options = ReadOptions(decoders, cache_index, cache_keys, parallel, pool_name)
        super().__init__(found.shards, options, found.manifest)


class ShardedDatasetReader(StoredReader):
    """Reads every `shardstep`-th shard from `shardstart`, as one dataset.

    Args:
        strict: Refuse a dataset that is unfinished or lacks a shard, or whose files are cut short
            or do not belong together. False reads what is there.

    The other arguments are those of `DatasetReader`.
    """

    def __init__(
        self,
        directory: AnyPath,
        decoders: Decoders = codecs.decoders,
        cache_index: bool = True,
        cache_keys: Iterable[str] = (),
        parallel: bool = False,
        shardstart: int = 0,
        shardstep: int = 1,
        *,
        strict: bool = True,
    ) -> None:
        directory = as_path(directory)
        start, step = whole("shardstart", shardstart, 0), whole("shardstep", shardstep, 1)
        if isinstance(directory, pathlib.Path) and os.path.isfile(directory):
            raise not_a_folder(directory)
        shards: list[Shard] = []
        try:
            shards, manifest = find(Home(directory, True), start, step, strict)
        finally:
            if not shards:  # Only now, since in a store this is a round trip.
                refuse_plain(directory, "granular.open")
        if not shards and not manifest and not listing.shard_numbers(directory):
            if not directory.exists():
                raise FileNotFoundError(f"{directory} does not exist.")
            if isinstance(directory, StorePath) and directory.is_file():
                raise not_a_folder(directory)
            # A plain dataset's writer may have stopped before it wrote the spec.
            require_finished(plain := Home(directory, False), read_manifest(plain))
            raise FileNotFoundError(
                f"{directory} is not a dataset: it has no {SPEC_FILE}, and no shard folders "
                "such as 000000. Check the path and that its disk is mounted, or make a dataset "
                "with 'granular import'."
            )
        if not shards and not manifest and strict and (start, step) == (0, 1):
            raise FileNotFoundError(f"{directory} has no shard with a {SPEC_FILE}. Restore them.")
        options = ReadOptions(decoders, cache_index, cache_keys, parallel)
        super().__init__(shards, options, manifest)

    def _key(self, shard: Shard) -> int:
        return int(shard.folder.name)

    @property
    def shards(self) -> int:
        """The number of shards that this reader joins."""
        return len(self._shards)


def open(
    directory: AnyPath,
    decoders: Decoders = codecs.decoders,
    *,
    cache_index: bool = True,
    cache_keys: Iterable[str] = (),
    parallel: bool = False,
    strict: bool = True,
) -> DatasetReader | ShardedDatasetReader:
    """Open a dataset for reading, sharded or not. The arguments are those of `DatasetReader`."""
    directory = as_path(directory)
    kind = DatasetReader if is_plain(directory) else ShardedDatasetReader
    return kind(directory, decoders, cache_index, cache_keys, parallel, strict=strict)
