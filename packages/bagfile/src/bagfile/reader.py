"""Read one bag."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, Self, overload

import numpy as np

from bagfile import zstd
from bagfile.errors import CorruptBagError, LimitError
from bagfile.format.names import BagFiles, Layout, is_bagz
from bagfile.indices import is_single, many_indices, one_index
from bagfile.paths import as_path
from bagfile.read.arena import CannotMapError
from bagfile.read.bags import Bags
from bagfile.read.mapped import MappedBags
from bagfile.read.opening import open_bags, open_unmapped
from bagfile.read.snapshot import Bag
from bagfile.records import Ints, Records
from bagfile.storage import AnyPath


def _as_source(source: AnyPath | bytes) -> AnyPath | bytes:
    return bytes(source) if isinstance(source, bytes | bytearray | memoryview) else as_path(source)


class BagReader:
    """Reads a bag, which is a file of byte records, as a read-only sequence of `bytes`.

    Index it with an integer, a slice or a list of integers. The reader sees the records that had
    been flushed when it was opened. Threads and forked processes can share it, and it can be
    pickled.

    Args:
        source: The bag's path, URL or path object, or its contents as `bytes`.
        idx_source: The index file, if it is not the `.idx` file beside the bag.
        cache_index: Whether to keep the index in memory, for a bag that is not on a local disk.
        cache_data: Whether to read the whole bag into memory now.
        single_file: Whether to expect the index at the end of the bag, and ignore any index file.
        bag_source: Another name for `source`.
        layout: `"idx"`, `"tail"` or `"tail-zero"`. By default it is detected from the files. Pass
            `"tail"` for a bag from bagz whose first record is empty.
        strict: Whether to refuse a truncated bag. With False, the remaining records are read.
        compressed: Whether each record is a Zstandard frame to decompress. By default this is true
            if the name ends in `.bagz`.
    """

    def __init__(
        self,
        source: AnyPath | bytes = None,
        idx_source: AnyPath | bytes | None = None,
        cache_index: bool | None = None,
        cache_data: bool = False,
        single_file: bool = False,
        *,
        bag_source: AnyPath | bytes = None,
        layout: Layout | None = None,
        strict: bool = True,
        compressed: bool | None = None,
    ) -> None:
        if (source is None) == (bag_source is None):
            raise TypeError("BagReader needs one source: a path, or the bytes of a bag.")
        files = BagFiles.beside(_as_source(bag_source if source is None else source), layout)
        if idx_source is not None:
            files = replace(files, index=_as_source(idx_source), layout="idx")
        elif single_file:
            files = replace(files, index=None, limits=None)
        self._bag = Bag.measure(files, strict)
        self._cache_index = cache_index is not False
        self._cache_data = cache_data or isinstance(files.data, bytes)
        self._compressed = is_bagz(files.data) if compressed is None else compressed
        if self._compressed:
            zstd.library()
        self._attach(self._cache_data)

    def _attach(self, cache_data: bool) -> None:
        try:
            self._use(open_bags([self._bag], self._cache_index, cache_data))
        except CannotMapError:
            self._use(open_unmapped([self._bag]))

    def _use(self, bags: Bags) -> None:
        self._bags, self._mapped_length, self._sound = bags, 0, False
        if isinstance(bags, MappedBags):
            self._ends = bags.place(0).ends
            self._memory, self._groups, self._spans = bags.memory, bags.groups, bags.spans
            self._mapped_length = 0 if self._compressed else self._bag.records

    def _open_bags(self) -> Bags:
        try:
            return self._bags
        except AttributeError:
            raise ValueError("This BagReader is closed.") from None

    @property
    def size(self) -> int:
        """The size in bytes of the records and their index."""
        return self._bag.size

    @property
    def closed(self) -> bool:
        """Whether `close` has been called."""
        return not hasattr(self, "_bags")

    def __len__(self) -> int:
        return self._bag.records

    @overload
    def __getitem__(self, index: "int | np.integer[Any]") -> bytes: ...

    @overload
    def __getitem__(self, index: slice | Sequence[int] | Ints) -> list[bytes]: ...

    def __getitem__(self, index: Any) -> bytes | list[bytes]:
        """Return one record, or a list of them for a slice, a range or a list of indices."""
        # MappedBags.read, inlined: a call would cost a fifth of the time.
        if type(index) is int and index > 0 and index < self._mapped_length:
            ends, spans = self._ends, self._spans
            start, stop = ends[index - 1], ends[index]
            if self._sound or (
                self._groups[index >> 9]
                and (
                    spans[start >> 16] and spans[stop >> 16]
                    if stop - start < 65536
                    else spans.find(b"\0", start >> 16, (stop >> 16) + 1) < 0
                )
            ):
                return self._memory[start:stop]
        if not is_single(index):
            return self.take(index).tolist()
        index = one_index(index, self._bag.records)
        bags = self._open_bags()
        record = bags.read(0, index)
        self._sound = isinstance(bags, MappedBags) and bags.sound
        return self._decompress(index, record) if self._compressed else record

    def _decompress(self, index: int, frame: bytes | memoryview) -> bytes:
        try:
            return zstd.decompress(frame)
        except ValueError as error:
            kind = LimitError if isinstance(error, LimitError) else CorruptBagError
            raise kind(f"Cannot read record {index} of {self._bag.files.data}. {error}") from None

    def __iter__(self) -> Iterator[bytes]:
        step = max(min(1024, (len(self) << 20) // (self.size + 1)), 1)
        for first in range(0, len(self), step):
            yield from self[first : first + step]

    def take(self, indices: slice | Sequence[int] | Ints) -> Records:
        """Return many records as one `Records`, which is faster than a `bytes` object for each."""
        numbers = many_indices(indices, self._bag.records)
        records = self._open_bags().take(0, numbers)
        if self._compressed:
            return Records.of(list(map(self._decompress, numbers.tolist(), records)))
        return records

    def copy(self) -> Self:
        """Return an independent reader of the same records."""
        return copy.copy(self)

    def close(self) -> None:
        """Close the files. Any `Records` that `take` has returned stay valid."""
        self._mapped_length = 0
        for name in "_bags", "_ends", "_memory", "_groups", "_spans":
            if hasattr(self, name):
                delattr(self, name)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getstate__(self) -> tuple[Bag, bool, bool, bool]:
        return self._bag, self._cache_index, self._cache_data, self._compressed

    def __setstate__(self, state: tuple[Bag, bool, bool, bool]) -> None:
        self._bag, self._cache_index, self._cache_data, self._compressed = state
        # Copies of a local bag share the system's page cache, instead of each holding it all.
        self._attach(self._cache_data and not self._bag.local)
