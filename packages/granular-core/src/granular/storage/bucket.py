"""Write datasets to a store, which cannot append: each folder is built locally and sent whole."""

import collections
import pathlib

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
from granular.storage import listing
from granular.storage.folder import FolderWriter, Layout, wants_refs
from granular.storage.shard import Shard, bag_files
from granular.storage.spec import SPEC_FILE, Spec


class SpooledFolder:
    """Like a `FolderWriter`, for a folder that `uploader` will send."""

    def __init__(
        self,
        uploader: Uploader,
        target: StorePath,
        stale: bytes | None,
        spec: Spec,
        layout: Layout | None,
        checksums: bool,
    ) -> None:
        self.shard: Shard  # What the local files held, once they were final.

        def make(local: pathlib.Path) -> GroupWriter:
            folder = FolderWriter(local, spec, layout, checksums, repair=False)
            self.row_bytes = folder.row_bytes
            return folder.group

        def measure(local: pathlib.Path) -> None:
            self.shard = Shard.measure(local, spec, strict=True)

        name = target.name if listing.is_shard_name(target.name) else "dataset"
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
    if listing.shard_folder(folder, 0).name in names:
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
            if name and listing.is_shard_name(folder):
                folders[int(folder)].add(name)
        self.present = sorted(number for number in folders if SPEC_FILE in folders[number])
        self._listed = listing.LIST_FILE in folders.get(0, ())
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
        self._kept: list[Shard] = []
        self._added: list[SpooledFolder] = []
        self.uploader = Uploader(owner, directory)

    def _folder(self, number: int) -> StorePath:
        folder: StorePath = listing.shard_folder(self._directory, number)
        return folder

    def resume(self, shards: list[Shard]) -> None:
        """Go on after these shards."""
        self._kept, self.uploader.stored = shards, sum(shard.length for shard in shards)

    def open(self, number: int, spec: Spec, layout: Layout, checksums: bool) -> SpooledFolder:
        """Start a shard."""
        if self._listed:
            (self._folder(0) / listing.LIST_FILE).unlink()
            self._listed = False
        stale = self._stale.pop(number, None)
        folder = SpooledFolder(self.uploader, self._folder(number), stale, spec, layout, checksums)
        self._added.append(folder)
        return folder

    def close(self, with_list: bool) -> None:
        """Wait for the uploads, tidy up after a killed writer, and list a sole writer's shards."""
        self.uploader.close()
        try:
            self._tidy(with_list)
        except OSError as error:
            error.add_note("Every datapoint is stored. `granular index` writes the list of shards.")
            raise

    def _tidy(self, with_list: bool) -> None:
        for number, stale in self._stale.items():
            upload = Upload(self._folder(number) / FOLDER_LOCK, SPEC_FILE, stale)
            try:
                upload.claim([])
            except (BagLockedError, FileExistsError):
                continue  # That writer is alive.
            upload.release()
        shards = [*self._kept, *(folder.shard for folder in self._added)]
        if with_list and listing.shard_numbers(self._directory) == list(range(len(shards))):
            listing.write_list(self._directory, shards)
