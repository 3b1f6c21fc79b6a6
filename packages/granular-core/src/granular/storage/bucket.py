"""Write datasets to a store, which cannot append: each folder is built locally and sent whole."""

import collections
import pathlib
from typing import Any

from bagfile import BagLockedError
from bagfile.columns import (
    FOLDER_LOCK,
    GroupWriter,
    StorePath,
    Upload,
    Uploader,
    concurrently,
    read_file,
)
from granular.storage.binding import digested
from granular.storage.folder import FolderWriter, Layout, wants_refs
from granular.storage.manifest import Home, Manifest
from granular.storage.shard import Shard, bag_files, is_shard_name, shard_folder
from granular.storage.spec import SPEC_FILE, Mark, Spec


class SpooledFolder:
    """Like a `FolderWriter`, for a folder that `uploader` will send."""

    def __init__(
        self,
        uploader: Uploader,
        target: StorePath,
        stale: bytes | None,
        spec: Spec,
        layout: Layout | None,
        mark: Mark,
    ) -> None:
        self.shard: Shard  # What the local files held, once they were final.
        self.attrs: dict[str, Any] | None = None  # Given by the `close` that finishes a dataset.

        def make(local: pathlib.Path) -> GroupWriter:
            folder = FolderWriter(local, spec, layout, mark is not Mark.NONE, False, mark)
            self.row_bytes = folder.row_bytes
            return folder.group

        def measure(local: pathlib.Path) -> None:
            self.shard = digested(Shard.measure(local, spec, strict=True))
            if mark is Mark.PLAIN:
                manifest = Manifest.of(Home(local, False), [self.shard], self.attrs or {})
                manifest.unfinished = {0: True} if self.attrs is None else {}
                manifest.write(0)

        name = target.name if is_shard_name(target.name) else "dataset"
        upload = Upload(target / FOLDER_LOCK, SPEC_FILE, stale)
        self.group = uploader.open(name, upload, make, measure)


def check_new_folder(folder: StorePath, spec: Spec, layout: Layout | None) -> bytes | None:
    """Raise unless a dataset can be written here. Return the lock of an unfinished upload."""
    folder.mkdir()  # This refuses a web server.
    bags = bag_files(folder, spec, wants_refs(spec, layout))
    names = {path.name for path in folder.glob("*")}
    if SPEC_FILE in names:
        raise FileExistsError(
            f"{folder} holds a dataset, and a store cannot append to it. Choose another path. A "
            "ShardedDatasetWriter can add shards to its dataset later."
        )
    if shard_folder(folder, 0).name in names:
        raise FileExistsError(f"{folder} holds a sharded dataset. Use ShardedDatasetWriter.")
    if FOLDER_LOCK in names:
        return read_file(folder / FOLDER_LOCK)
    for files in bags.values():
        if files.data.name in names:
            raise FileExistsError(
                f"{files.data} exists, but {folder} has no {SPEC_FILE}. Restore that, or write "
                "to another folder."
            )
    return None


class BucketShards:
    """The shards that one writer finds in a store, and those that it adds.

    `present` has the numbers of all writers' shards that were whole on opening.
    """

    def __init__(self, owner: object, directory: StorePath, start: int, step: int) -> None:
        directory.mkdir()  # This refuses a web server.
        self._directory, names = directory, directory.listing()
        if SPEC_FILE in names:
            raise ValueError(
                f"{directory} holds a dataset that is not sharded. Choose another path."
            )
        folders = collections.defaultdict(set)
        for folder, _, name in (name.partition("/") for name in names):
            if name and is_shard_name(folder):
                folders[int(folder)].add(name)
        self.present = sorted(number for number in folders if SPEC_FILE in folders[number])
        ours = range(start, max(folders, default=0) + 1, step)
        unfinished = [n for n in folders if n in ours and SPEC_FILE not in folders[n]]
        for number in unfinished:
            held = folders[number]
            if FOLDER_LOCK not in held and any(name.endswith(".bag") for name in held):
                raise FileNotFoundError(
                    f"{self._folder(number) / SPEC_FILE} is missing. Copy it from another shard."
                )
        locks = concurrently(lambda n: read_file(self._folder(n) / FOLDER_LOCK), unfinished)
        self._stale = {n: lock for n, lock in zip(unfinished, locks, strict=True) if lock}
        self._added: dict[int, SpooledFolder] = {}
        self.uploader = Uploader(owner, directory)

    def _folder(self, number: int) -> StorePath:
        folder: StorePath = shard_folder(self._directory, number)
        return folder

    def open(self, number: int, spec: Spec, layout: Layout, mark: Mark) -> SpooledFolder:
        """Start a shard."""
        stale = self._stale.pop(number, None)
        folder = SpooledFolder(self.uploader, self._folder(number), stale, spec, layout, mark)
        self._added[number] = folder
        return folder

    def close(self) -> dict[int, Shard]:
        """Wait for the uploads, tidy up after a killed writer, and return the new shards."""
        self.uploader.close()
        self._tidy()
        return {number: folder.shard for number, folder in self._added.items()}

    def _tidy(self) -> None:
        for number, stale in self._stale.items():
            upload = Upload(self._folder(number) / FOLDER_LOCK, SPEC_FILE, stale)
            try:
                upload.claim([])
            except (BagLockedError, FileExistsError):
                continue  # That writer is alive.
            upload.release()
