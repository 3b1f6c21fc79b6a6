"""A dataset as its shards. Only this module of the tools and the viewer looks inside a reader."""

import bisect
import itertools
from collections.abc import Iterator
from typing import Any, Self

from bagfile.columns import AnyPath, as_path
from granular import codecs, sharded
from granular.importing import journal
from granular.storage.column import Decoders
from granular.storage.shard import Shard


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
    def open(cls, dataset: AnyPath) -> Self:
        """Return a dataset's shards, of which there is at least one."""
        with sharded.open(dataset, None, cache_index=False) as reader:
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


def unfinished(dataset: AnyPath) -> str | None:
    """Say so if an import has yet to fill this dataset."""
    try:
        length = journal.unfinished(dataset)
    except PermissionError:  # A bucket that may not be listed refuses what is missing.
        return None
    except NotADirectoryError:
        raise NotADirectoryError(
            f"{as_path(dataset)} is not a folder, as a dataset is. 'granular import' makes one "
            "of files."
        ) from None
    if length is None:
        return None
    return (
        f"{as_path(dataset)} is an unfinished import, which should reach {length:,} datapoints. "
        "Wait for it or, if it was stopped, run it again."
    )


def require_finished(dataset: AnyPath) -> None:
    """Refuse a dataset that an import has yet to fill."""
    if message := unfinished(dataset):
        raise ValueError(message)
