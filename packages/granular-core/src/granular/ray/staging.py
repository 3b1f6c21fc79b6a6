"""Where a job's tasks put their shards, and the commit that makes a dataset of them.

Each try of a task writes to a folder of its own, so one that outlives its retry harms nothing.
The driver moves the shards of the tries that Ray accepted into place.
"""

import contextlib
import secrets
import shutil
from collections.abc import Sequence
from typing import NamedTuple

from bagfile.columns import (
    AnyPath,
    StorePath,
    concurrently,
    is_file,
    is_local,
    make_folder,
    put_in_parts,
    read_file,
    sync_folder,
)
from granular.datasets.format import shard_folders
from granular.datasets.format.manifest import Home, Manifest
from granular.datasets.format.shard import Shard, is_shard_name, shard_folder
from granular.datasets.format.spec import SPEC_FILE

STAGING = "_staging"
# S3 copies no larger object.
MAX_COPY_BYTES = 5 << 30


class Staged(NamedTuple):
    """A finished shard. `place` is its folder, below that of the job."""

    place: str
    sizes: dict[str, int]  # Of each file, by its name.
    shard: Shard


class _Move(NamedTuple):
    source: AnyPath
    target: AnyPath
    size: int


class Staging:
    """One job's folder, inside that of the dataset."""

    def __init__(self, directory: AnyPath) -> None:
        if not (is_local(directory) or isinstance(directory, StorePath)):
            raise ValueError(
                f"Ray cannot write through a {type(directory).__name__}. Pass a folder that all "
                "nodes share, or an s3:// or gs:// URL."
            )
        self._directory, self._job = directory, secrets.token_hex(8)
        self._top = directory / STAGING
        self.folder = self._top / self._job
        # It names the job that is committing, and so tells that job's shards from a dataset's.
        self._marker = self._top / "commit"
        self._last = shard_folder(directory, 0) / SPEC_FILE
        self._committed = False

    def begin(self) -> None:
        """Refuse a dataset that exists, and remove the shards of a commit that did not finish."""
        self._directory.mkdir(parents=True, exist_ok=True)
        if (other := read_file(self._marker)) is not None and not is_file(self._last):
            if other.isalnum():
                # If that job is still alive, it now has nothing to finish its commit with.
                _remove(self._top / other.decode())
            if not is_file(self._last):
                for number in shard_folders.shard_numbers(self._directory):
                    _remove(shard_folder(self._directory, number))
                self._marker.unlink(missing_ok=True)
        self._require_vacant()
        make_folder(self.folder)

    def _require_vacant(self) -> None:
        names = [path.name for path in self._directory.glob("*")]
        if SPEC_FILE in names or any(map(is_shard_name, names)):
            raise FileExistsError(
                f"{self._directory} holds a dataset, or a part of one. Choose another path, or "
                "delete it first."
            )

    def commit(self, staged: Sequence[Staged]) -> None:
        """Number these shards in order. Readers refuse them until the first gets its spec."""
        try:
            with self._marker.open("xb") as marker:
                marker.write(self._job.encode())
        except FileExistsError:
            raise FileExistsError(f"Another job is writing {self._directory}.") from None
        try:
            self._require_vacant()
        except FileExistsError:
            self._marker.unlink()
            raise
        folders = [shard_folder(self._directory, n) for n in range(len(staged))]
        moves = [
            _Move(self.folder / each.place / name, folder / name, size)
            for each, folder in zip(staged, folders, strict=True)
            for name, size in each.sizes.items()
        ]
        specs = [move for move in moves if move.target.name == SPEC_FILE]
        rest = [move for move in moves if move.target.name != SPEC_FILE]
        # Readers refuse records without a spec, but would take side files alone for no shard.
        rest.sort(key=lambda move: not (move.size and move.target.name.endswith(".bag")))
        self._move(rest.pop(0))
        concurrently(self._move, (move for move in rest if move.size <= MAX_COPY_BYTES))
        concurrently(self._move, (move for move in rest if move.size > MAX_COPY_BYTES), threads=2)
        concurrently(self._move, specs[1:])
        Manifest.of(Home(self._directory, True), [each.shard for each in staged], {}).write(0)
        for folder in *folders, self._directory:
            sync_folder(folder)
        self._move(specs[0])
        self._committed = True
        sync_folder(folders[0])

    def _move(self, move: _Move) -> None:
        source, target, size = move
        try:
            if is_local(source):
                source.stat()
                target.parent.mkdir(exist_ok=True)
                source.rename(target)
            elif size > MAX_COPY_BYTES:
                put_in_parts(target, source)
            else:
                source.copy_to(target, size)
        except FileNotFoundError:
            raise FileNotFoundError(
                f"A task wrote {source}, but the driver cannot find it. Either the nodes do not "
                f"share that folder, or another job is writing {self._directory}."
            ) from None

    def clean(self) -> None:
        """Remove this job's files or, once there is a dataset, every job's."""
        # After a failure the empty folder stays, or a reader would find a dataset of no shards.
        with contextlib.suppress(OSError):
            if self._committed:
                self._marker.unlink(missing_ok=True)
            _remove(self._top if self._committed else self.folder)


def _remove(folder: AnyPath) -> None:
    if isinstance(folder, StorePath):
        concurrently(lambda name: (folder / name).unlink(), folder.listing())
    else:
        with contextlib.suppress(FileNotFoundError):
            shutil.rmtree(folder)
