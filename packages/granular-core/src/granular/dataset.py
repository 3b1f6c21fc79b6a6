"""A dataset in one folder: a spec, and a bag for each key."""

from collections.abc import Iterable, Mapping

from bagfile.columns import (
    AnyPath,
    StorePath,
    Uploader,
    as_path,
    confirm_append,
    is_path_object,
)
from granular import codecs
from granular.storage.bucket import SpooledFolder, check_new_folder
from granular.storage.column import Decoders
from granular.storage.encoding import Encoders, Options, Row
from granular.storage.folder import FolderWriter, Layout
from granular.storage.listing import shard_folder
from granular.storage.reader import Reader
from granular.storage.shard import Shard
from granular.storage.spec import SPEC_FILE, read_spec
from granular.storage.stored import ReadOptions, StoredReader
from granular.storage.writer import Writer

__all__ = ["DatasetReader", "DatasetWriter", "Reader"]


class DatasetWriter(Writer):
    """Appends datapoints to a dataset. What it has flushed survives a kill.

    At a URL, only `close` stores the dataset, an exception inside `with` keeps it on the local
    disk instead, and a dataset that exists is refused.

    Args:
        directory: A path, a bucket's URL, or a path object of your own. Missing folders are made.
        spec: The type of each key, such as `{"label": "int", "frames": "jpg[]"}`.
        encoders: From type name to a function that gives bytes. By default the installed
            codecs; None takes values that are bytes already.
        options: Each key's options for its encoder, such as `{"frames": {"quality": 90}}`.
        append: For a dataset that has datapoints: True continues it, False refuses, and the
            default continues it with a warning.
        layout: `"refs"`, which Granular 0.21 reads and sequences need, or `"columns"`, which
            Granular 0.24 reads. By default, columns unless the spec has a sequence.
        checksums: Write a checksum file beside each bag.
        repair: Drop what another program's interrupted write, or a loss of power, left half done.
    """

    def __init__(
        self,
        directory: AnyPath,
        spec: Mapping[str, str],
        encoders: Encoders = codecs.encoders,
        *,
        options: Options = None,
        append: bool | None = None,
        layout: Layout | None = None,
        checksums: bool = True,
        repair: bool = False,
    ) -> None:
        super().__init__(spec, encoders, options)
        given, directory = directory, as_path(directory)
        self._uploader = None
        folder: FolderWriter | SpooledFolder
        if isinstance(directory, StorePath):
            stale = check_new_folder(directory, self._spec, layout)
            self._uploader = Uploader(self, directory, all_or_nothing=not is_path_object(given))
            folder = SpooledFolder(self._uploader, directory, stale, self._spec, layout, checksums)
        else:
            if not append and (found := read_spec(directory)) == self._spec:
                confirm_append(directory, Shard.measure(directory, found, False).length, append)
            folder = FolderWriter(directory, self._spec, layout, checksums, repair)
            folder.group.close_with(self)
        self._group, self._row_bytes = folder.group, folder.row_bytes

    @property
    def size(self) -> int:
        return self._group.size

    def __len__(self) -> int:
        return len(self._group)

    def _add(self, row: Row, nbytes: int, flush: bool) -> int:
        return self._group.append(row, nbytes + self._row_bytes, flush)

    def flush(self, sync: bool = False) -> None:
        if self._uploader and sync:
            self._uploader.warn_of_sync()
        self._group.flush(sync)

    def close(self) -> None:
        """Flush, sync, and let another writer in. Closing again does nothing."""
        self.closed = True
        (self._uploader or self._group).close()

    def __exit__(self, *details: object) -> None:
        if self._uploader and details[1:] and isinstance(details[1], BaseException):
            self._uploader.interrupt(details[1])
        super().__exit__(*details)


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
        strict: Refuse a dataset whose files are cut short, instead of reading what is left.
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
        spec = read_spec(directory)
        if spec is None:
            first = shard_folder(directory, 0)
            sharded = first.exists() or (first / SPEC_FILE).exists()
            advice = "It is sharded: use granular.open." if sharded else "Check the path."
            raise FileNotFoundError(f"{directory} has no {SPEC_FILE}. {advice}")
        options = ReadOptions(decoders, cache_index, cache_keys, parallel, pool_name)
        super().__init__([Shard.measure(directory, spec, strict)], options)
