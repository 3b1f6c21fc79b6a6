"""A dataset as its shards. Only this module of the tools and the viewer looks inside a reader."""

import bisect
import itertools
from collections.abc import Iterator
from typing import Any, Self

from bagfile.columns import AnyPath, as_path, is_local
from granular import codecs
from granular.datasets.format.finishing import why_unfinished
from granular.datasets.format.manifest import Home, UnfinishedError, read_manifest
from granular.datasets.format.shard import Shard
from granular.datasets.read import readers
from granular.datasets.read.column import Decoders
from granular.datasets.read.opening import is_plain


class Shards(list[Shard]):
    """The shards that a reader joins, in order, and its decoders or else the installed ones."""

    def __init__(self, shards: list[Shard], decoders: Decoders) -> None:
        super().__init__(shards)
        self.decoders = codecs.decoders if decoders is None else decoders
        self._firsts = list(itertools.accumulate((shard.length for shard in shards), initial=0))
        self.length = self._firsts[-1]

    @classmethod
    def of(cls, reader: Any, key: str) -> Self:
        """Return the shards in which a reader, which may be a joined one, finds a key."""
        while hasattr(reader, "_owners"):
            reader = reader._owners[key]
        if reader.closed:
            raise ValueError("The reader is closed.")
        return cls(reader._shards, reader._options.decoders)

    @classmethod
    def open(cls, dataset: AnyPath, strict: bool = True) -> Self:
        """Return a dataset's shards, of which there is at least one."""
        with readers.open(dataset, None, cache_index=False, strict=strict) as reader:
            if not reader.spec:
                require_finished(dataset)
                raise FileNotFoundError(f"{as_path(dataset)} is not a dataset yet: it has no spec.")
            return cls.of(reader, "")

    def runs(self, start: int, stop: int) -> Iterator[tuple[Shard, int, int]]:
        """Split a range of datapoints into shards, and ranges of their rows."""
        while start < stop:
            number = bisect.bisect_right(self._firsts, start) - 1
            first, end = self._firsts[number], min(stop, self._firsts[number + 1])
            yield self[number], start - first, end - first
            start = end


def require_folder(directory: AnyPath) -> None:
    if is_local(directory) and directory.is_file():
        raise NotADirectoryError(
            f"{directory} is not a folder, as a dataset is. 'granular import' makes one of files."
        )


def unfinished(dataset: AnyPath) -> str | None:
    """Say so if an import has yet to fill this dataset, or if its writer has stopped early."""
    require_folder(directory := as_path(dataset))
    home = Home(directory, not is_plain(directory))
    return why_unfinished(home, read_manifest(home), alive=False)


def require_finished(dataset: AnyPath) -> None:
    """Refuse a dataset that is not finished, even if its writer is at work."""
    home = Home(directory := as_path(dataset), not is_plain(directory))
    if message := unfinished(directory) or why_unfinished(home, read_manifest(home)):
        raise UnfinishedError(message)
