"""Change the columns of a local dataset.

The next version is put together in a folder beside the dataset, of hard links to the bags that
stay. Then the two folders change places.
"""

import contextlib
import os
import pathlib
from collections.abc import Callable
from dataclasses import replace
from shutil import copytree
from typing import Any

from bagfile.lowlevel import copy_access, exchange
from bagfile.storage import Lock, sync_folder, write_file
from granular.datasets.format.manifest import read_parts, remove_json
from granular.datasets.format.references import REFS
from granular.datasets.format.root import DatasetRoot
from granular.datasets.format.shard import Shard
from granular.datasets.format.spec import Spec, write_spec
from granular.datasets.write.columns.draft import (
    REMEDY,
    Draft,
    MakeManifest,
    NextShard,
    files_of,
    remove,
)
from granular.datasets.write.manifest_writer import replace_parts, with_digests

# The hidden folders beside a dataset: the new columns, the next version and the last one.
_ROLES = "granular-columns", "granular-next", "granular-last"


class DiskDraft(Draft):
    def __init__(self, directory: pathlib.Path) -> None:
        self._directory = directory = directory.resolve()
        if os.path.ismount(directory):
            raise ValueError(f"Cannot replace {directory}, which is a mount point. {REMEDY}")
        self._work, self._new, self._old = (
            directory.with_name(f".{directory.name}.{role}") for role in _ROLES
        )
        if not directory.exists() and self._old.exists():  # A kill came between two renames.
            self._old.rename(directory)
        self.root, self._lock = DatasetRoot.of(directory), Lock()

    def lock(self) -> None:
        for number in self.root.shard_numbers() if self.root.sharded else ():
            if (folder := self.root.folder(number)).is_symlink():
                raise ValueError(f"Cannot change {folder}, which is a link. {REMEDY}")
        self._lock = self.root.storage.lock(self.root.lock_file(0))

    def release(self) -> None:
        self._lock.release(True)

    def commit(
        self,
        shards: dict[int, NextShard],
        make_manifest: MakeManifest,
        require_unchanged: Callable[[], None],
        record: tuple[str, Spec],
    ) -> None:
        for leftover in self._new, self._old:
            remove(leftover)
        try:
            copytree(self._directory, self._new, symlinks=True, copy_function=_link)
            root = DatasetRoot(self._new, self.root.sharded)
            built = {number: _build(root, number, shard) for number, shard in shards.items()}
            replace_parts(make_manifest(root, built), read_parts(root))
            for name, _, _ in os.walk(self._new):
                copy_access(self._directory / os.path.relpath(name, self._new), pathlib.Path(name))
                sync_folder(pathlib.Path(name))
            require_unchanged()
            self._swap()
        finally:
            remove(self._new)
        remove(self._old)
        remove(self._work)

    def _swap(self) -> None:
        directory, inside = self._directory, None
        with contextlib.suppress(FileNotFoundError):
            inside = pathlib.Path.cwd() if pathlib.Path.cwd().is_relative_to(directory) else None
        if not exchange(self._new, directory):
            try:
                directory.rename(self._old)
                self._new.rename(directory)
            finally:
                if not directory.exists():
                    self._old.rename(directory)
        sync_folder(directory.parent)
        if inside:  # Or this process would be left in the folder that is removed.
            os.chdir(inside)


def _link(source: Any, target: Any) -> None:
    """Give a file a second name or, where the file system has no hard links, a copy."""
    try:
        os.link(source, target, follow_symlinks=False)
    except (OSError, NotImplementedError):
        with open(source, "rb") as file:
            write_file(pathlib.Path(target), iter(lambda: file.read(1 << 22), b""))
        copy_access(pathlib.Path(source), pathlib.Path(target))


def _build(root: DatasetRoot, number: int, shard: NextShard) -> Shard:
    """Turn the copy of a shard into its next version."""
    folder, old, spec = root.folder(number), shard.old, shard.options.spec
    model = next(iter(old.bags.values())).files.data
    shard.require_room(os.listdir(folder))
    for path in (path for name in old.bags for path in files_of(folder, name)):
        path.unlink(missing_ok=True)
    for key, (origin, name) in shard.origins.items():
        for source, target in zip(
            files_of(origin.folder, name), files_of(folder, key), strict=True
        ):
            if source.exists():
                _link(source, target)
                if origin is not old:
                    copy_access(model, target)
    if shard.options.refs:
        shard.write_references(folder)
        for path in filter(pathlib.Path.exists, files_of(folder, REFS)):
            copy_access(model, path)
    write_spec(folder, spec, root.mark)
    if root.sharded:  # It may have been a dataset of its own.
        remove_json(DatasetRoot(folder, False).manifest_file())
    # With `first`, `split` deals the datapoints as it did before.
    return with_digests(replace(Shard.measure(folder, spec, strict=True), first=old.first))
