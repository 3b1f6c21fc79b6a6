"""Outputs that write shards where readers will find them, as a disk allows."""

import bisect
import itertools
import math
import os
import threading
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from bagfile.lowlevel import FOLDER_LOCK, confirm_append
from bagfile.storage import make_folder
from granular.datasets.format.finish_checks import give_up_import
from granular.datasets.format.manifest import Manifest
from granular.datasets.format.manifest_checks import measure_shard
from granular.datasets.format.root import DatasetRoot, refuse_plain
from granular.datasets.format.shard import Shard
from granular.datasets.format.spec import read_spec, require_same_spec
from granular.datasets.write.encoding import ColumnRecords, Row
from granular.datasets.write.manifest_writer import ManifestWriter, as_json
from granular.datasets.write.shard_writer import Layout, ShardOptions, ShardWriter, open_shard


class ShardSeries:
    """One writer's shards: those that it found, those that it has filled, and the open one.

    Attributes:
        attrs: The dataset's attributes, as the writer found them.
    """

    _ends_imports = True  # Whether its clean close finishes a dataset whose import was stopped.

    def __init__(self, root: DatasetRoot, options: ShardOptions, append: bool) -> None:
        self.closed, self._root, self._options = False, root, options
        self._mutex, self._pid = threading.RLock(), os.getpid()
        self._open: ShardWriter | None = None
        self._closed_count = self._closed_length = self._closed_size = 0
        self._measured: dict[int, Shard] = {}  # Closed shards that need no second look.
        self._lost: list[int] = []  # Ours that the manifest lists, but that are gone.
        self._inspect(append)
        self._manifest = ManifestWriter(self, root, options.start, options.step, options.checksums)
        try:
            self._resume(append)
        except BaseException:
            self._manifest.release(unchanged=True)
            raise
        self.attrs, self._found_length = as_json(self._manifest.attrs), len(self)

    def _inspect(self, append: bool) -> None:
        """Look at the folder, before anything is locked or written."""
        refuse_plain(self._root.directory, "DatasetWriter")

    def _list_shards(self) -> list[int]:
        """Return the numbers of all writers' shards."""
        return self._root.shard_numbers() if self._root.directory.exists() else []

    def _resume(self, append: bool) -> None:
        """Check and count the shards that are ours already, and go on after them."""
        options, directory, present = self._options, self._root.directory, self._list_shards()
        refs = self._dataset_has_refs(present)
        ours = itertools.takewhile(set(present).__contains__, options.numbers())
        self._measured = self._manifest.survey(ours, options.spec, options.repair)
        shards = list(self._measured.values())
        self._refuse_gap(options.numbers()[len(shards)], present)
        confirm_append(directory, sum(shard.length for shard in shards), append)
        found = self._manifest.found
        if found and options.step > 1 and (found.finishes or found.version == 1):
            confirm_append(directory, found.length, append)
        self._begin(refs)
        self._continue_after(shards, append)

    def _dataset_has_refs(self, present: list[int]) -> bool:
        """Take the layout from a shard that exists, since all must have the same."""
        for folder in map(self._root.folder, present):
            if spec := read_spec(folder):
                return self._options.refs_in(folder, spec)
        found = self._manifest.found
        if found and found.unfinished.keys() - {self._options.start}:
            directory = str(self._root.directory)
            require_same_spec(self._options.spec, found.spec, "your spec", directory)
        return self._options.refs

    def _refuse_gap(self, missing: int, present: list[int]) -> None:
        """Keep a new shard from hiding a lost one."""
        directory = self._root.directory
        found = self._manifest.found or Manifest(self._root, self._options.spec, False)
        # A writer with a step of 1 ends where another has started.
        ends = [start for start, step in found.writers if start > missing and step == 1]
        ours = range(missing, min(ends, default=1 << 62), self._options.step)
        self._lost = [number for number in found.entries if number in ours]
        if later := [number for number in present if number in ours[1:]]:
            raise FileExistsError(
                f"{directory} has the shard {later[0]:06}, but lacks {missing:06}, which "
                "this writer would fill. Restore it if it is lost. If several writers share the "
                "folder, set shardstep to their number."
            )
        if self._lost and not self._options.repair:
            raise FileNotFoundError(
                f"{directory} lacks the shard {missing:06}. Restore it or, to write in its "
                "place, pass repair=True."
            )

    def _begin(self, refs: bool) -> None:
        """Mark the dataset as unfinished. Until now, nothing in it has changed."""
        self._manifest.begin(self._options.spec, refs)
        layout: Layout = "refs" if refs else "columns"
        self._options = replace(self._options, layout=layout, mark=self._manifest.mark)

    def _continue_after(self, shards: list[Shard], append: bool) -> None:
        """Open the last of the shards that were found, unless it is full."""
        make_folder(self._root.directory)
        # A killed writer's last shard is opened even if full, so that closing it seals it.
        reopen = shards and (
            self._options.repair
            or not self._options.is_full(shards[-1].length, shards[-1].size)
            or (shards[-1].folder / FOLDER_LOCK).exists()
        )
        for shard in shards[:-1] if reopen else shards:
            self._count_closed(shard.length, shard.size)
        if reopen:
            del self._measured[self._number]
            self._open_shard()
            self._close_if_full()

    @property
    def _number(self) -> int:
        """The number of the shard that is open, or else of the next."""
        return self._options.numbers()[self._closed_count]

    @property
    def next_number(self) -> int:
        """The number of the shard that the next row goes to."""
        shard = self._open
        full = shard is not None and self._options.is_full(len(shard), shard.size)
        return self._number + (self._options.step if full else 0)

    @property
    def count(self) -> int:
        return self._closed_count + (self._open is not None)

    @property
    def size(self) -> int:
        return self._closed_size + (0 if self._open is None else self._open.size)

    def __len__(self) -> int:
        return self._closed_length + (0 if self._open is None else len(self._open))

    def append(self, row: Row, nbytes: int, flush: bool) -> int:
        """Add a row, and return its index."""
        with self._mutex:
            if self.closed:
                raise ValueError("This writer is closed.")
            # A full shard is closed now and not earlier, so that a failure adds no datapoint.
            self._close_if_full()
            shard = self._open if self._open is not None else self._open_new_shard()
            return self._closed_length + shard.append(row, nbytes, flush)

    def append_columns(self, columns: Sequence[ColumnRecords]) -> int:
        """Commit datapoints, ending shards where `append` would. Return the index of the first."""
        with self._mutex:
            self.flush(False)
            index, start, count, options = len(self), 0, len(columns[0]), self._options
            by_size = options.max_size < math.inf
            offsets = np.sum([column.offsets() for column in columns], 0) if by_size else None
            while start < count:
                self._close_if_full()
                shard = self._open if self._open is not None else self._open_new_shard()
                stop = int(min(count, start + options.max_length - len(shard)))
                if offsets is not None:
                    # Each bag's table may yet gain a leading zero, so near the end go singly.
                    room = options.max_size - shard.size - 8 * len(columns)
                    extra = shard.reference_bytes
                    fitting = bisect.bisect_left(
                        range(start, stop),
                        room + offsets[start] + extra * start,
                        key=lambda row: offsets[row] + extra * row,
                    )
                    stop = start + max(fitting, 1)
                shard.append_columns([column.part(start, stop) for column in columns])
                start = stop
            return index

    def flush(self, sync: bool) -> None:
        with self._mutex:
            if self.closed:
                raise ValueError("This writer is closed.")
            self._flush(sync)

    def _flush(self, sync: bool) -> None:
        if self._open is not None:
            self._open.flush(sync)

    def _open_new_shard(self) -> ShardWriter:
        folder = self._root.folder(self._number)
        if folder.exists():
            shard = measure_shard(self._manifest.root, self._number, None, True, bound=False)
            if shard and shard.length:
                raise FileExistsError(
                    f"The next shard, {folder}, already has another writer's datapoints. Give "
                    "each writer its own shardstart, and all the same shardstep."
                )
        return self._open_shard()

    def _open_shard(self) -> ShardWriter:
        self._open = open_shard(self._root.folder(self._number), self._options)
        self._open.close_with(self)
        return self._open

    def _close_if_full(self) -> None:
        if (shard := self._open) is not None:
            by_size = self._options.max_size < math.inf  # Adding the size up takes time.
            if self._options.is_full(len(shard), shard.size if by_size else 0):
                shard.flush()  # If the disk is full, the rows stay here for another try.
                self._close_shard()

    def _close_shard(self) -> None:
        if (shard := self._open) is not None:
            try:
                shard.close()
            finally:
                self._count_closed(len(shard), shard.size)

    def _count_closed(self, length: int, size: int) -> None:
        self._open = None
        self._closed_count += 1
        self._closed_length += length
        self._closed_size += size

    def _close_last_shard(self) -> None:
        self._close_shard()

    def close(self, attrs: Mapping[str, Any], error: BaseException | None) -> None:
        """Store the rows. After an `error`, leave the dataset unfinished."""
        if self._pid != os.getpid():
            self.closed = True
            return
        with self._mutex:
            if self.closed:
                return
            self.closed = True
            try:
                if self._options.start == 0 and not self.count and not error:
                    self._open_shard()  # An empty dataset still has a spec.
                self._close_last_shard()
                if not error:
                    self._finish(attrs)
            finally:
                self._manifest.release(unchanged=len(self) == self._found_length)

    def _finish(self, attrs: Mapping[str, Any]) -> None:
        ours = self._options.numbers()[: self._closed_count]
        folder, spec = self._manifest.root.folder, self._options.spec
        shards = {n: self._measured.get(n) or Shard.measure(folder(n), spec, True) for n in ours}
        self._manifest.finish(shards, attrs, set(self._lost).difference(ours))
        if self._ends_imports and not self._options.rerunnable:
            give_up_import(self._manifest.root)


class SingleShard(ShardSeries):
    """A plain dataset, or one shard of a sharded one. It is open from the start, and never full."""

    _ends_imports = False

    def _inspect(self, append: bool) -> None:
        """`open_shard` refuses a folder that holds anything else."""

    def _resume(self, append: bool) -> None:
        options, number, folder = self._options, self._number, self._root.folder(self._number)
        found = self._manifest.survey([number], options.spec, options.repair).get(number)
        confirm_append(folder, found.length if found else 0, append)
        self._begin(options.refs_in(folder, found.spec) if found else options.refs)
        shard = self._open_shard()
        # With nothing to decide for a row, it can go straight to the bags.
        self.append, self.flush = shard.append, shard.flush  # type: ignore[method-assign]
