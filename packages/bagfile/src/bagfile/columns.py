"""Old names, until granular-core has moved to `bagfile.lowlevel` and `bagfile.storage`."""

import pathlib
from collections.abc import Callable
from typing import Any, TypeGuard

from bagfile import Ints, as_path
from bagfile.cloud.path import StorePath
from bagfile.cloud.read.remote import RemoteBags
from bagfile.cloud.read.rounds import run_together
from bagfile.cloud.write.upload import Upload, put_in_parts
from bagfile.cloud.write.uploader import SpoolingUploader
from bagfile.lowlevel import (
    FOLDER_LOCK,
    SALVAGE,
    Bag,
    BagFiles,
    Bags,
    GroupWriter,
    Tip,
    as_bytes,
    by_column,
    check_size,
    clip,
    confirm_append,
    is_single,
    many_indices,
    one_index,
    open_bags,
)
from bagfile.paths import is_path_object
from bagfile.read.mapped import MappedBags
from bagfile.storage import (
    AnyPath,
    concurrently,
    file_size,
    is_file,
    local_path,
    make_folder,
    read_file,
    requests_made,
    stops,
    storage_of,
    sync_folder,
    write_file,
)
from bagfile.storage.filesystem import copy_access, replacing
from bagfile.storage.locks import FileLock as Lock

SCRATCH = "scratch"


def is_local(path: Any) -> TypeGuard[pathlib.Path]:
    return local_path(path) is not None


def on_disk(path: Any) -> pathlib.Path | None:
    return storage_of(path).local_path_for_writing(path)


def is_held(path: Any) -> bool:
    return storage_of(path).is_locked(path)


def remove_drafts(folder: Any, names: Any) -> None:
    storage_of(folder).remove_drafts(folder, names)


class Uploader(SpoolingUploader):
    @property
    def ended(self) -> set[str]:
        return self._ended

    def open(self, name: str, upload: Upload, make: Callable[..., Any], sealed: Any) -> GroupWriter:  # type: ignore[override]
        group: GroupWriter = super().open(
            name, upload._lock, upload._last, upload._stale, make, sealed
        )
        return group


__all__ = [
    "FOLDER_LOCK",
    "SALVAGE",
    "SCRATCH",
    "AnyPath",
    "Bag",
    "BagFiles",
    "Bags",
    "GroupWriter",
    "Ints",
    "Lock",
    "MappedBags",
    "RemoteBags",
    "StorePath",
    "Tip",
    "Upload",
    "Uploader",
    "as_bytes",
    "as_path",
    "by_column",
    "check_size",
    "clip",
    "concurrently",
    "confirm_append",
    "copy_access",
    "file_size",
    "is_file",
    "is_held",
    "is_local",
    "is_path_object",
    "is_single",
    "make_folder",
    "many_indices",
    "on_disk",
    "one_index",
    "open_bags",
    "put_in_parts",
    "read_file",
    "remove_drafts",
    "replacing",
    "requests_made",
    "run_together",
    "stops",
    "sync_folder",
    "write_file",
]
