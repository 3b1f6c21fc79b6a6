"""The dataset that an import writes to."""

import contextlib
import sys
from collections.abc import Iterable, Iterator
from typing import Any

from bagfile.columns import FOLDER_LOCK, AnyPath, StorePath, Upload, is_local, make_folder
from bagfile.storage.outputs import Lock
from granular.datasets.format.shard import shard_folder
from granular.datasets.format.spec import SPEC_FILE
from granular.importing import journal
from granular.sharded import ShardedDatasetWriter


class RecordWriter(ShardedDatasetWriter):
    """A sharded writer for rows that workers have encoded. It is the serial part of an import."""

    _imports = True
    _scratch = True  # Rows that a killed import left on this machine may be of another source.

    def add_all(self, rows: Iterable[Any], sizes: Iterable[int]) -> None:
        """Add rows of records, and ask whether the shard is full only where it may be."""
        pairs = zip(rows, sizes, strict=True)
        for row, size in pairs:
            self._add(row, size, False)
            if (folder := self._folder) is None:
                continue
            group, extra = folder.group, folder.row_bytes
            if len(group) == 1:
                # A first record can add to the size as it is flushed. Shards must end at the
                # same rows, wherever a run was interrupted.
                group.flush()
            room, places = self._shardsize - group.size, self._shardlen - len(group)
            while room > 0 and places > 0 and (pair := next(pairs, None)):
                group.append(pair[0], pair[1] + extra, False)
                room, places = room - pair[1] - extra, places - 1


@contextlib.contextmanager
def locked(dataset: AnyPath) -> Iterator[None]:
    """Keep a second import out. A writer's own lock covers only the shard that it has open."""
    folder = shard_folder(dataset, 0)
    make_folder(folder)
    if isinstance(folder, StorePath) and not any(
        (folder / name).is_file() for name in (SPEC_FILE, FOLDER_LOCK)
    ):
        # With the journal alone, the shard would look lost. The writer takes this claim over.
        Upload(folder / FOLDER_LOCK, SPEC_FILE, None).claim([])
    lock = Lock(folder / journal.LOCK) if is_local(folder) else None
    try:
        yield
    finally:
        if lock:
            lock.release(True)


def allow_open_files(keys: int) -> None:
    """A writer opens three files for each key, or six to continue. Most systems allow 1,024."""
    if sys.platform == "win32":
        return
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < (needed := 6 * keys + 128):
        try:
            resource.setrlimit(resource.RLIMIT_NOFILE, (needed, hard))
        except (ValueError, OSError):
            raise ValueError(
                f"Writing {keys:,} keys needs {needed:,} open files, more than the system allows. "
                "Pick fewer with --keys, or raise `ulimit -n`."
            ) from None
