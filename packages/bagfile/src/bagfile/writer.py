"""Write one bag."""

import contextlib
import functools
from collections.abc import Iterable
from dataclasses import replace
from typing import Self

from bagfile import zstd
from bagfile.errors import CorruptBagError
from bagfile.format.layout import OpenBag
from bagfile.format.names import BagFiles, Layout, is_bagz
from bagfile.format.view import check_size
from bagfile.paths import as_path, is_path_object
from bagfile.records import Records
from bagfile.storage import AnyPath, is_file, make_folder, read_file, storage_of
from bagfile.write.group import GroupWriter

_VERSIONS: dict[int | None, Layout | None] = {None: None, 1: "tail-zero", 2: "tail"}


def confirm_append(path: AnyPath, length: int, append: bool | None) -> None:
    """Refuse to add to records that exist, unless the caller asked for that."""
    if length and not append:
        raise FileExistsError(
            f"{path} already has {length} records. Pass append=True to add to them, which "
            "Granular 0.24 did by default, or choose another path."
        )


def as_bytes(value: object) -> bytes:
    """Copy a bytes-like value, which its owner might change before it is written."""
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value)
    raise TypeError(f"A record must be bytes, not {type(value).__name__}. Encode it first.")


def as_records(values: Iterable[object]) -> Records:
    """Gather bytes-like values into one buffer."""
    if isinstance(values, Records):
        return values
    if type(values) is list and set(map(type, values)) <= {bytes}:
        return Records.of(values)
    return Records.of([*map(as_bytes, values)])


class BagWriter:
    """Appends byte records to a bag, which is a file from which any record can be read by index.

    For the path `x.bag`, it also writes the index `x.idx` and the checksums `x.bag.sum`. A path
    that ends in `.bagz` gives bagz's compressed format. Only one writer can have a bag open at a
    time. Flushed records are kept even if the process is killed.

    For a bucket's URL, the bag is built on the local disk and uploaded by `close`. After an
    interruption, `append=True` continues from that local copy. A bag that is already in the bucket
    is refused.

    Args:
        filepath: A path, a bucket's URL, or a path object. Missing folders are created.
        idx_path: Where to write the index, if not beside the bag.
        bag_path: Another name for `filepath`.
        version: If given, `close` moves the index to the end of the bag. Pass 2 for the format that
            bagz and Granular 0.21 read, or 1 for that of earlier Granular releases.
        append: Whether to continue a bag that already has records. Otherwise it is refused.
        checksums: Whether to write the checksum file.
        repair: Whether to drop data that another program or a loss of power left half written.
    """

    def __init__(
        self,
        filepath: AnyPath = None,
        idx_path: AnyPath = None,
        *,
        bag_path: AnyPath = None,
        version: int | None = None,
        append: bool = False,
        checksums: bool = True,
        repair: bool = False,
    ) -> None:
        if (filepath is None) == (bag_path is None):
            raise TypeError("BagWriter needs one path.")
        if version not in _VERSIONS or (version and idx_path is not None):
            raise ValueError(f"version must be 1 or 2, with no idx_path, but got {version!r}.")
        given = bag_path if filepath is None else filepath
        # An upload cannot put the index wherever `idx_path` may say.
        path = as_path(given) if idx_path is None else _as_given(given)
        # Values of this type are stored as they are.
        self._ready: type | None = bytes
        if is_bagz(path):
            zstd.library()
            self._ready, version = None, version or 2
        self._path = path
        self._uploader = storage_of(path).uploader(self, path, "bag", not is_path_object(given))
        open_group = functools.partial(_open_group, version, checksums, repair)
        if self._uploader:
            with self._uploader.taking_up(append):
                lock, stale, index = _plan_upload(path, idx_path)
                self._group = self._uploader.open(
                    "bag",
                    lock,
                    path.name,
                    stale,
                    lambda local: open_group(
                        _name_files(local / path.name, index and local / index, version)
                    ),
                )
            return
        files = _name_files(path, idx_path, version)
        if not append:
            # Opening to write may unseal the bag or drop leftovers. It also explains these errors.
            with (
                contextlib.suppress(FileNotFoundError, CorruptBagError),
                OpenBag(files, strict=False, scan=False) as bag,
            ):
                confirm_append(files.data, bag.records, append)
        self._group = group = open_group(files)
        group.close_with(self)
        try:
            confirm_append(files.data, len(group), append)
        except BaseException:
            self.close()
            raise

    @property
    def size(self) -> int:
        """The size in bytes of the records and their index, including those not yet flushed."""
        return self._group.size

    @property
    def closed(self) -> bool:
        """Whether `close` has been called."""
        return self._group.closed

    def __len__(self) -> int:
        return len(self._group)

    def append(self, value: bytes | bytearray | memoryview, flush: bool = True) -> int:
        """Add a record and return its index. If this raises an error, the record was not added.

        With `flush=False`, records wait in memory until they add up to about 256 KiB.
        """
        if type(value) is not self._ready:
            value = as_bytes(value)
            if value and not self._ready:
                value = zstd.compress(value)
        group, nbytes = self._group, len(value) + 8
        room = group.room - nbytes
        if flush or room < 0 or nbytes > 65536:
            check_size(len(value), self._path)
            return group.append(value, nbytes, flush)
        # GroupWriter.append, inlined: the call would double the time.
        group.room, rows = room, group.rows
        index = group.committed + len(rows)
        rows.append(value)
        return index

    def append_batch(self, values: Iterable[bytes | bytearray | memoryview] | Records) -> int:
        """Add a list of records or a `Records`, flush, and return the index of the first record.

        If this raises an error, none of the records was added. Passing a `Records` is fastest.
        """
        records = as_records(values)
        if not self._ready:
            records = Records.of([each and zstd.compress(each) for each in records.tolist()])
        check_size(int(records.sizes.max(initial=0)), self._path)
        return self._group.append_batch([records])

    def flush(self, sync: bool = False) -> None:
        """Write the waiting records, so that they are kept even if this process is killed.

        With `sync=True`, also wait for the disk, so that they are kept after a loss of power.
        """
        if self._uploader and sync:
            self._uploader.sync()
        self._group.flush(sync)

    def close(self) -> None:
        """Flush, sync to the disk, and release the lock. Closing again does nothing."""
        (self._uploader or self._group).close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object = None, error: object = None, trace: object = None) -> None:
        if self._uploader and isinstance(error, BaseException):
            self._uploader.interrupt(error)
        self.close()


def _as_given(path: AnyPath) -> AnyPath:
    return path if is_path_object(path) else as_path(path)


def _for_writing(path: AnyPath) -> AnyPath:
    """Prefer the local file behind a path object, which can be locked and synced."""
    return storage_of(path).local_path_for_writing(path) or path


def _open_group(version: int | None, checksums: bool, repair: bool, files: BagFiles) -> GroupWriter:
    return GroupWriter([files], _VERSIONS[version], checksums=checksums, repair=repair)


def _plan_upload(path: AnyPath, idx_path: AnyPath) -> tuple[AnyPath, bytes | None, str | None]:
    """Refuse a bag that a store has. Return its lock, that one's content, and the index's name."""
    make_folder(path.parent)  # This refuses a web server.
    files, index = BagFiles.beside(path), None if idx_path is None else as_path(idx_path)
    if not path.name or (index is not None and index.parent != path.parent):
        raise ValueError(f"In a store, a bag needs a name, and its index the same folder: {path}")
    paths = [path, files.lock, index or files.index]
    exists, locked, indexed = storage_of(path).map(is_file, paths)
    if exists:
        raise FileExistsError(
            f"{path} exists, and a store cannot append to it. Choose another path."
        )
    if indexed and not locked:
        raise FileExistsError(
            f"{paths[-1]} belongs to another bag, or to one that is missing. "
            "Delete it, or choose another path."
        )
    stale = read_file(files.lock) if locked else None
    return files.lock, stale, index and index.name


def _name_files(path: AnyPath, idx_path: AnyPath, version: int | None) -> BagFiles:
    files = BagFiles.beside(path)
    if files.limits is not None and files.limits.exists():
        raise ValueError(f"Cannot append to {path}, whose table is in {files.limits}. Copy it.")
    if files.index is not None:
        make_folder(path.parent)
    files = BagFiles.beside(_for_writing(path))
    if idx_path is not None:
        idx_path = _as_given(idx_path)
        make_folder(idx_path.parent)
        return replace(files, index=_for_writing(idx_path), layout="idx")
    if files.index is None and not version:
        raise TypeError(f"{path} has no `parent` to put the index in. Pass idx_path or version=2.")
    return files
