"""Write a dataset in numbered folders, each a dataset of its own."""

import itertools
import math
import os
import threading
from collections.abc import Mapping
from typing import Any

from bagfile.columns import (
    FOLDER_LOCK,
    AnyPath,
    StorePath,
    as_path,
    confirm_append,
    make_folder,
)
from granular import codecs
from granular.arguments import whole
from granular.datasets.format import manifest_checks, shard_folders
from granular.datasets.format.finishing import give_up_import
from granular.datasets.format.manifest import Home, Manifest
from granular.datasets.format.shard import shard_folder
from granular.datasets.format.shard_folders import refuse_plain
from granular.datasets.format.spec import read_spec, require_same_spec
from granular.datasets.write.binding import Binder
from granular.datasets.write.bucket import BucketShards, SpooledFolder
from granular.datasets.write.encoding import Encoders, Options, Row
from granular.datasets.write.folder import FolderWriter, Layout, existing_refs, wants_refs
from granular.datasets.write.writer import Writer


class ShardedDatasetWriter(Writer):
    """Appends datapoints to shard `shardstart`, and moves on by `shardstep` as each fills.

    Several writers can share a folder, each with its own `shardstart` below a common
    `shardstep`. A writer that finds shards of its own continues in the last of them.

    At a URL, a shard is uploaded once it is full, or on `flush(sync=True)` or `close`, and
    a writer that continues starts a new one.

    Args:
        shardlen: The number of datapoints that fills a shard.
        shardsize: The number of bytes that fills a shard. With neither, there is one shard.

    The other arguments are those of `DatasetWriter`.
    """

    _imports = False
    _scratch = False  # See `BucketShards`.

    def __init__(
        self,
        directory: AnyPath,
        spec: Mapping[str, str],
        encoders: Encoders = codecs.encoders,
        shardlen: int | None = None,
        shardstart: int = 0,
        shardstep: int = 1,
        *,
        shardsize: int | None = None,
        options: Options = None,
        attrs: Mapping[str, Any] | None = None,
        append: bool = False,
        layout: Layout | None = None,
        checksums: bool = True,
        repair: bool = False,
    ) -> None:
        super().__init__(spec, encoders, options, attrs)
        self._directory = as_path(directory)
        self._shardlen = math.inf if shardlen is None else whole("shardlen", shardlen, 1, None)
        self._shardsize = math.inf if shardsize is None else whole("shardsize", shardsize, 1, None)
        self._start = whole("shardstart", shardstart, 0)
        self._step = whole("shardstep", shardstep, 1)
        self._checksums, self._repair = checksums, repair
        self._mutex, self._pid = threading.RLock(), os.getpid()
        self._folder: FolderWriter | SpooledFolder | None = None
        # The totals of our shards, but for the open one.
        self._length = self._size = self._shards = 0
        self._bucket = None
        wants_refs(self._spec, layout)
        if isinstance(self._directory, StorePath):
            self._bucket = BucketShards(
                self, self._directory, self._start, self._step, append, self._scratch
            )
        else:
            refuse_plain(self._directory, "DatasetWriter")
        home = Home(self._directory, True)
        self._binder = Binder(self, home, self._start, self._step, checksums)
        with self._binder.guard():
            self._continue(append, layout)
        self.attrs, self._found = self._binder.attrs | self.attrs, len(self)

    def _choose_layout(self, layout: Layout | None, present: list[int]) -> Layout:
        manifest = self._binder.manifest
        refs = wants_refs(self._spec, layout)
        for number in present:
            folder = shard_folder(self._directory, number)
            if found := read_spec(folder):
                refs = existing_refs(folder, found, self._spec, layout)
                break
        else:
            if manifest and manifest.unfinished.keys() - {self._start}:
                require_same_spec(self._spec, manifest.spec, "your spec", str(self._directory))
        return "refs" if refs else "columns"

    def _continue(self, append: bool, layout: Layout | None) -> None:
        """Count the shards that are ours already, and open the last unless it is full."""
        if self._bucket:
            present = self._bucket.present
        else:
            present = (
                shard_folders.shard_numbers(self._directory) if self._directory.exists() else []
            )
        self._layout = self._choose_layout(layout, present)
        ours = itertools.takewhile(
            set(present).__contains__, itertools.count(self._start, self._step)
        )
        self._kept = self._binder.survey(ours, self._spec, self._repair)
        shards = list(self._kept.values())
        self._mind_the_gap(self._start + self._step * len(shards), present)
        confirm_append(self._directory, sum(shard.length for shard in shards), append)
        found = self._binder.manifest
        if found and self._step > 1 and (found.finishes or found.version == 1):
            confirm_append(self._directory, found.length, append)
        self._binder.begin(self._spec, self._layout == "refs")
        if self._bucket:
            self._bucket.resume(shards)
        last = shards[-1] if shards and not self._bucket else None
        # A killed writer's last shard is opened even if full, so that closing it seals it.
        reopen = last and (
            self._repair
            or not self._is_full(last.length, last.size)
            or (last.folder / FOLDER_LOCK).exists()
        )
        done = shards[:-1] if reopen else shards
        self._shards = len(done)
        self._length, self._size = sum(s.length for s in done), sum(s.size for s in done)
        make_folder(self._directory)
        if reopen:
            del self._kept[self._number]
            self._open_shard()
            self._close_if_full()
        if self._bucket:
            form = self._spec, self._layout, self._binder.mark
            self._bucket.take_up(*form, self._open_shard, self._close_shard)

    def _mind_the_gap(self, missing: int, present: list[int]) -> None:
        """Keep a new shard from hiding a lost one."""
        manifest = self._binder.manifest or Manifest(self._binder.home, self._spec, False)
        # A writer with a step of 1 ends where another has started.
        ends = [start for start, step in manifest.writers if start > missing and step == 1]
        ours = range(missing, min(ends, default=1 << 62), self._step)
        self._lost = [number for number in manifest.entries if number in ours]
        later = [number for number in present if number in ours[1:]]
        if later:
            raise FileExistsError(
                f"{self._directory} has the shard {later[0]:06}, but lacks {missing:06}, which "
                "this writer would fill. Restore it if it is lost. If several writers share the "
                "folder, set shardstep to their number."
            )
        if self._lost and not self._repair:
            raise FileNotFoundError(
                f"{self._directory} lacks the shard {missing:06}. Restore it or, to write in its "
                "place, pass repair=True."
            )

    @property
    def _number(self) -> int:
        """The number of the shard that is open, or else of the next."""
        return self._start + self._step * self._shards

    def _is_full(self, length: int, size: int) -> bool:
        return length >= self._shardlen or size >= self._shardsize

    def _open_shard(self) -> FolderWriter | SpooledFolder:
        mark = self._binder.mark
        if self._bucket:
            self._await_uploads(for_all=False)
            self._folder = self._bucket.open(self._number, self._spec, self._layout, mark)
            return self._folder
        path = shard_folder(self._directory, self._number)
        self._folder = FolderWriter(
            path, self._spec, self._layout, self._checksums, self._repair, mark
        )
        self._folder.group.close_with(self)
        return self._folder

    def _close_shard(self) -> None:
        if self._folder:
            group = self._folder.group
            try:
                if not self._bucket:
                    group.close()
            finally:
                self._length, self._size = self._length + len(group), self._size + group.size
                self._folder = None
                self._shards += 1
            if self._bucket:
                self._bucket.uploader.send()

    def _await_uploads(self, for_all: bool) -> None:
        if self._bucket:
            self._bucket.uploader.wait(for_all)
            if self._bucket.uploader.error:
                self._close(
                    self._bucket.uploader.error
                )  # This raises it, with what is stored and what is not.

    def _close_if_full(self) -> None:
        group = self._folder.group if self._folder else None
        by_size = self._shardsize < math.inf  # Adding the size up takes time.
        if group is not None and self._is_full(len(group), group.size if by_size else 0):
            group.flush()  # If the disk is full, the rows stay here for another try.
            self._close_shard()

    @property
    def size(self) -> int:
        """The bytes of the records and tables in this writer's shards, flushed or not."""
        return self._size + (self._folder.group.size if self._folder else 0)

    @property
    def shards(self) -> int:
        """The number of this writer's shards."""
        return self._shards + (self._folder is not None)

    @property
    def shardnum(self) -> int:
        """The number of the shard that the next datapoint goes to."""
        full = self._folder and self._is_full(len(self._folder.group), self._folder.group.size)
        return self._number + (self._step if full else 0)

    def __len__(self) -> int:
        return self._length + (len(self._folder.group) if self._folder else 0)

    def _add(self, row: Row, nbytes: int, flush: bool) -> int:
        with self._mutex:
            self._require_open()
            # A full shard is closed now and not earlier, so that a failure adds no datapoint.
            self._close_if_full()
            folder = self._folder or self._open_new_shard()
            return self._length + folder.group.append(row, nbytes + folder.row_bytes, flush)

    def _open_new_shard(self) -> FolderWriter | SpooledFolder:
        path = shard_folder(self._directory, self._number)
        # In a store, the upload finds this out.
        shard = (
            not self._bucket
            and path.exists()
            and manifest_checks.measure_shard(
                self._binder.home, self._number, None, True, bound=False
            )
        )
        if shard and shard.length:
            raise FileExistsError(
                f"The next shard, {path}, already has another writer's datapoints. Give each "
                "writer its own shardstart, and all the same shardstep."
            )
        return self._open_shard()

    def _require_open(self) -> None:
        if self.closed:
            raise ValueError("This writer is closed.")

    def flush(self, sync: bool = False) -> None:
        with self._mutex:
            self._require_open()
            if self._folder:
                self._folder.group.flush(sync and not self._bucket)
            if self._bucket:
                (self._close_shard if sync else self._close_if_full)()
                self._await_uploads(for_all=sync)

    def _close(self, error: BaseException | None) -> None:
        with self._mutex:
            was_closed, self.closed = self.closed, True
            if was_closed or self._pid != os.getpid():
                return
            with self._binder.closing(lambda: len(self) == self._found):
                if self._start == 0 and not self.shards and not error:
                    self._open_shard()  # An empty dataset still has a spec.
                self._close_shard()
                shards = self._kept | (self._bucket.close() if self._bucket else {})
                if not error:
                    ours = range(self._start, self._number, self._step)
                    shards = {n: shards.get(n) or self._binder.measure(n) for n in ours}
                    self._binder.finish(shards, self.attrs, set(self._lost).difference(ours))
                    if not self._imports:
                        give_up_import(self._binder.home)
