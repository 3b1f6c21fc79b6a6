"""The dataset that an import writes to."""

import contextlib
import sys
from collections.abc import Iterable, Iterator
from typing import Any

from bagfile.columns import FOLDER_LOCK, AnyPath, StorePath, Upload, is_local, make_folder
from bagfile.storage.outputs import Lock
from granular.datasets.format.shard import shard_folder
from granular.datasets.format.spec import SPEC_FILE
from granular.datasets.write.encoding import RowEncoder
from granular.datasets.write.in_place import SeriesOptions
from granular.datasets.write.shard_writer import ShardOptions
from granular.datasets.write.writers import Writer, open_series
from granular.importing import journal


class RecordWriter(Writer):
    """A sharded writer for rows that workers have encoded. It is the serial part of an import."""

    def __init__(self, dataset: AnyPath, spec: Any, _: None, append: bool, **limits: Any) -> None:
        encoder, series = RowEncoder(spec, None, None), SeriesOptions(**limits, rerunnable=True)
        output = open_series(dataset, ShardOptions(encoder.spec), series, append)
        super().__init__(encoder, output, {})

    def add_all(self, rows: Iterable[Any], sizes: Iterable[int]) -> None:
        """Add rows of records."""
        self._output.extend(zip(rows, sizes, strict=True))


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
