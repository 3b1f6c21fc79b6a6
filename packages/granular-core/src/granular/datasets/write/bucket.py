"""Write datasets to a store, which cannot append: each folder is built locally and sent whole."""

import collections
import pathlib
from collections.abc import Callable
from typing import Any

from bagfile import BagLockedError
from bagfile.columns import (
    FOLDER_LOCK,
    SCRATCH,
    GroupWriter,
    StorePath,
    Upload,
    Uploader,
    concurrently,
    read_file,
)
from granular.datasets.format.manifest import Home, Manifest, read_manifest
from granular.datasets.format.shard import Shard, bag_files, is_shard_name, shard_folder
from granular.datasets.format.spec import SPEC_FILE, Mark, Spec, read_marked_spec
from granular.datasets.write.binding import digested
from granular.datasets.write.folder import FolderWriter, Layout, existing_refs, wants_refs


class SpooledFolder:
    """Like a `FolderWriter`, for a folder that `uploader` will send."""

    def __init__(
        self,
        uploader: Uploader,
        name: str,
        target: StorePath,
        stale: bytes | None,
        spec: Spec,
        layout: Layout | None,
        mark: Mark,
    ) -> None:
        self.shard: Shard  # What the local files held, once they were final.
        self.attrs: dict[str, Any] | None = None  # Given by the `close` that finishes a dataset.

        def make(local: pathlib.Path) -> GroupWriter:
            earlier = read_manifest(Home(local, False))  # Of a writer whose upload failed.
            self.earlier_attrs = earlier.attrs if earlier else {}
            folder = FolderWriter(local, spec, layout, mark is not Mark.NONE, False, mark)
            self.row_bytes, self.local = folder.row_bytes, local
            return folder.group

        def measure(local: pathlib.Path) -> None:
            self.shard = digested(Shard.measure(local, spec, strict=True))
            _trace(local.parent, name).write_bytes(_identity(self.shard))
            if mark is Mark.PLAIN:
                manifest = Manifest.of(
                    Home(local, False),
                    [self.shard],
                    self.earlier_attrs if self.attrs is None else self.attrs,
                )
                manifest.unfinished = {0: True} if self.attrs is None else {}
                manifest.write(0)

        upload = Upload(target / FOLDER_LOCK, SPEC_FILE, stale)
        self.group = uploader.open(name, upload, make, measure)


def _trace(spool: pathlib.Path, name: str) -> pathlib.Path:
    """Return the file that tells which shard of this name a spool's later shards follow."""
    return spool / f"trace-{name}"


def _identity(shard: Shard) -> bytes:
    return repr(
        [(bag.records, bag.nbytes, bag.fingerprint) for bag in shard.bags.values()]
    ).encode()


def _require_fit(parts: list[pathlib.Path], spec: Spec, layout: Layout | None, mark: Mark) -> None:
    """Raise unless a writer can continue these local folders."""
    for part in parts:
        found, marked = read_marked_spec(part)
        existing_refs(part, found or {}, spec, layout)
        if marked is not mark:
            raise ValueError("it had another value for `checksums`.")
        Shard.measure(part, spec, strict=True)


def open_dataset(
    uploader: Uploader,
    target: StorePath,
    spec: Spec,
    layout: Layout | None,
    mark: Mark,
    append: bool | None,
) -> SpooledFolder:
    """Start a dataset that is not sharded, or go on with one that was not stored."""
    with uploader.taking_up(append, lambda parts: _require_fit(parts, spec, layout, mark)):
        stale = _check_new_folder(target, spec, layout)
        return SpooledFolder(uploader, "dataset", target, stale, spec, layout, mark)


def _check_new_folder(folder: StorePath, spec: Spec, layout: Layout | None) -> bytes | None:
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

    `present` has the numbers of all writers' shards that were whole on opening. A `scratch`
    writer can make its datapoints again, so it neither leaves nor takes up any.
    """

    def __init__(
        self,
        owner: object,
        directory: StorePath,
        start: int,
        step: int,
        append: bool | None,
        scratch: bool,
    ) -> None:
        directory.mkdir()  # This refuses a web server.
        self.uploader = Uploader(owner, directory, SCRATCH if scratch else f"step{step}.{start}")
        self._start, self._step, self._append = start, step, append
        if not append:  # Say now what is left, since the dataset may be refused.
            with self.uploader.taking_up(append):
                pass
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
        self._kept: list[Shard] = []
        self._added: dict[int, SpooledFolder] = {}

    def _folder(self, number: int) -> StorePath:
        folder: StorePath = shard_folder(self._directory, number)
        return folder

    def resume(self, shards: list[Shard]) -> None:
        """Go on after these shards."""
        self._kept, self.uploader.stored = shards, sum(shard.length for shard in shards)

    def take_up(
        self,
        spec: Spec,
        layout: Layout,
        mark: Mark,
        open_shard: Callable[[], object],
        close_shard: Callable[[], object],
    ) -> None:
        """Have the writer open each shard that the one before it on this machine did not store."""
        first = self._start + self._step * len(self._kept)

        def check(parts: list[pathlib.Path]) -> None:
            follows = all(
                int(part.name) == first + self._step * at for at, part in enumerate(parts)
            ) and all(
                read_file(_trace(parts[0].parent, shard.folder.name)) == _identity(shard)
                for shard in self._kept[-1:]
            )
            if not follows:
                raise ValueError("the dataset has changed since.")
            _require_fit(parts, spec, layout, mark)

        if self._append:
            with self.uploader.taking_up(self._append, check) as parts:
                for part in parts:
                    # A shard that was on its way is sent again as it is.
                    ended = part != parts[-1] or int(part.name) in self._stale
                    open_shard()
                    if ended:
                        close_shard()

    def open(self, number: int, spec: Spec, layout: Layout, mark: Mark) -> SpooledFolder:
        """Start a shard."""
        stale, target = self._stale.pop(number, None), self._folder(number)
        folder = SpooledFolder(self.uploader, target.name, target, stale, spec, layout, mark)
        if self._kept and not self._added:
            last = self._kept[-1]
            _trace(folder.local.parent, last.folder.name).write_bytes(_identity(last))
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
                upload.claim([], ended=self.uploader.ended)
            except (BagLockedError, FileExistsError):
                continue  # That writer is alive.
            upload.release()
