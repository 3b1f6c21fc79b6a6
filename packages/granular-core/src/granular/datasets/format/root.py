"""A dataset's top folder: whether it is sharded, and where its shards and its manifest lie.

Upstream's readers take anything at the top of a sharded dataset for a shard, so its manifest lives
in the first one.
"""

import contextlib
from collections.abc import Collection
from typing import NamedTuple, Self

from bagfile import StoreError, as_path
from bagfile.storage import AnyPath, Storage, is_file, local_path, storage_of
from granular.datasets.format.shard import is_shard_name, shard_folder
from granular.datasets.format.spec import SPEC_FILE, Mark


class DatasetRoot(NamedTuple):
    """A dataset's top folder. A plain dataset is its own shard 0."""

    directory: AnyPath
    sharded: bool

    @classmethod
    def of(cls, dataset: AnyPath) -> Self:
        require_folder(directory := as_path(dataset))
        return cls(directory, not is_plain(directory))

    @property
    def storage(self) -> Storage:
        return storage_of(self.directory)

    @property
    def mark(self) -> Mark:
        """The mark on the spec of a folder that this dataset's manifest lists."""
        return Mark.SHARD if self.sharded else Mark.PLAIN

    def folder(self, number: int) -> AnyPath:
        return shard_folder(self.directory, number) if self.sharded else self.directory

    def manifest_file(self, start: int = 0, suffix: str = ".json") -> AnyPath:
        """Return the manifest, or the part of the writer that starts at this shard."""
        stem = f"shards.{start}" if start else "shards"
        return self.folder(0) / f"{stem if self.sharded else 'manifest'}{suffix}"

    def lock_file(self, start: int) -> AnyPath:
        """Return the lock that this writer holds while it is alive."""
        return self.manifest_file(start, ".lock")

    def shard_numbers(self, listed: Collection[int] = ()) -> list[int]:
        """List the shards in order. For a web server, trust those that are `listed`."""
        if self.storage.can_list:
            names = (path.name for path in self.storage.list_folder(self.directory))
            return sorted(map(int, filter(is_shard_name, names)))
        if not listed:
            raise self.cannot_list("no")
        return sorted(listed)

    def cannot_list(self, which: str) -> OSError:
        """Return the error for a web server's folder that has no list of shards to go by."""
        if not is_file(self.folder(0) / SPEC_FILE):
            return FileNotFoundError(
                f"{self.directory} is not a dataset: it has neither {SPEC_FILE} nor "
                f"000000/{SPEC_FILE}. Check the URL."
            )
        return StoreError(
            f"{self.directory} has {which} list of its shards, and plain HTTP cannot list them. "
            "Run `granular index` on the dataset's folder or bucket, and publish "
            "000000/shards.json."
        )


def is_plain(directory: AnyPath) -> bool:
    """Tell whether a folder holds a dataset that is not sharded."""
    try:
        return is_file(directory / SPEC_FILE)
    except PermissionError:
        # A bucket that may not be listed refuses what is missing.
        with contextlib.suppress(PermissionError):
            if is_file(shard_folder(directory, 0) / SPEC_FILE):
                return False
        raise


def refuse_plain(directory: AnyPath, remedy: str) -> None:
    if is_plain(directory):
        raise ValueError(f"{directory} holds a dataset that is not sharded. Use {remedy}.")


def not_a_folder(file: AnyPath) -> NotADirectoryError:
    return NotADirectoryError(
        f"{file} is a file, but a dataset is a folder. Make one with 'granular import' or, for a "
        "bag, use BagReader."
    )


def require_folder(directory: AnyPath) -> None:
    """Refuse a local file. In a store, asking would cost a round trip."""
    if (path := local_path(directory)) and path.is_file():
        raise not_a_folder(directory)
