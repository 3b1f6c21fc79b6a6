"""Add, drop and rename the columns of a local dataset, in one step that is done or not done.

The new version is put together in a folder beside the dataset, of hard links to the bags that
stay. Then the two folders change places.
"""

import contextlib
import itertools
import os
import pathlib
import shutil
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from bagfile import BagLockedError, BagWriter, Ints, as_path
from bagfile.lowlevel import FOLDER_LOCK, BagFiles, copy_access, exchange, open_bags
from bagfile.storage import AnyPath, local_path, read_file, storage_of, sync_folder, write_file
from granular.datasets.format.manifest import (
    Manifest,
    UnfinishedError,
    read_parts,
    remove_json,
    root_of,
)
from granular.datasets.format.opening import Found, find_plain, find_sharded, unfinished
from granular.datasets.format.references import REFS, Refs
from granular.datasets.format.root import DatasetRoot
from granular.datasets.format.shard import Shard
from granular.datasets.format.spec import SPEC_FILE, Spec, check_spec, read_spec, write_spec
from granular.datasets.write.encoding import EncodedColumn, check_encoded
from granular.datasets.write.manifest_writer import replace_parts, with_digests
from granular.datasets.write.shard_writer import ShardOptions, ShardWriter, open_shard
from granular.utils import Closing

_REMEDY = "Write the new keys as a dataset of their own, and read both with granular.join."
# How many references are rewritten at a time.
_STEP = 1 << 16
# The hidden folders beside a dataset: the new columns, the next version and the last one.
_ROLES = "granular-columns", "granular-next", "granular-last"


class ColumnChange(Closing):
    """Changes the columns of a finished dataset on a local disk, and keeps writers out meanwhile.

    To add columns, call `begin` and then `extend_encoded`. Readers see nothing until `commit`.

    Attributes:
        directory: The dataset's folder.
        spec: The spec that the dataset has now.
    """

    def __init__(self, dataset: AnyPath) -> None:
        super().__init__()
        if (local := local_path(as_path(dataset))) is None:
            raise ValueError(f"Cannot change {dataset}, which is not on a local disk. {_REMEDY}")
        self.directory = directory = local.resolve()
        if os.path.ismount(directory):
            raise ValueError(f"Cannot replace {directory}, which is a mount point. {_REMEDY}")
        self._work, self._new, self._old = (
            directory.with_name(f".{directory.name}.{role}") for role in _ROLES
        )
        if not directory.exists() and self._old.exists():  # A kill came between two renames.
            self._old.rename(directory)
        if (around := root_of(directory)[0]).sharded:
            raise ValueError(f"{directory} is only a shard. Change all of {around.directory}.")
        self._root = DatasetRoot.of(directory)
        self._find()  # So that no lock is put in a folder that holds no dataset.
        self._lock = storage_of(directory).lock(self._root.lock_file(0))
        self._writer: ShardWriter | None = None
        try:
            self._shards, self._manifest = self._find()
        except BaseException:
            self.close()
            raise
        self.spec: Spec = dict(self._shards[0].spec)
        self._added: Spec = {}
        self._ends = list(itertools.accumulate(shard.length for shard in self._shards))
        self._number = self._done = 0  # The shard that is being added to, and the rows so far.

    def _find(self) -> Found:
        found = (find_sharded if self._root.sharded else find_plain)(self.directory, True)
        if reason := unfinished(self.directory, at_work=True):
            raise UnfinishedError(reason)
        for shard in found[0]:
            if shard.folder.is_symlink():
                raise ValueError(f"Cannot change {shard.folder}, which is a link. {_REMEDY}")
        return found

    def _options(self, spec: Spec) -> ShardOptions:
        return ShardOptions(check_spec(spec), "refs" if self._shards[0].refs else None)

    def begin(self, spec: Mapping[str, str], job: str) -> int:
        """Start on columns of this spec, and return how many of their rows are there already.

        Rows are kept from an earlier run only if it had the same dataset, spec and `job` text.
        """
        self._added = check_spec(spec)
        whole = self._options(self.spec | self._added)
        self._part_options = ShardOptions(self._added, "refs" if whole.refs else None, repair=True)
        name = repr([job, self._added, [shard.describe() for shard in self._shards]]).encode()
        if read_file(self._work / "job") != name:
            _remove(self._work)
            self._work.mkdir(mode=0o700)
            write_file(self._work / "job", [name])
        self._advance()
        return self._done

    def _part(self, number: int) -> pathlib.Path:
        return self._work / str(number)

    def _advance(self) -> None:
        """Close the parts that are complete, and open the first that is not."""
        while self._number < len(self._shards):
            folder, length = self._part(self._number), self._shards[self._number].length
            closed = read_spec(folder) and not (folder / FOLDER_LOCK).exists()
            if not (closed and Shard.measure(folder, self._added, strict=True).length == length):
                if self._writer is None:
                    self._writer = open_shard(folder, self._part_options)
                self._done = self._ends[self._number] - length + len(self._writer)
                if len(self._writer) < length:
                    return
                self._writer.close()
            self._writer, self._done = None, self._ends[self._number]
            self._number += 1

    def extend_encoded(self, columns: Mapping[str, EncodedColumn], start: int) -> None:
        """Store the new columns of the datapoints from `start`, but for those that are there."""
        records = check_encoded(columns, self._added)
        stop = start + len(records[0])
        if start > self._done or stop > self._ends[-1]:
            raise ValueError(f"Rows {start} to {stop} do not follow the {self._done} so far.")
        while self._writer is not None and self._done < stop:
            rows = self._done - start, min(stop, self._ends[self._number]) - start
            self._writer.append_columns([column.part(*rows) for column in records])
            self._advance()

    def commit(self, kept: Mapping[str, str]) -> None:
        """Replace the dataset by one with the added columns, and those that are `kept`.

        Args:
            kept: From the name that a key is to have, to the name that it has now.
        """
        if self._added and self._number < len(self._shards):
            raise ValueError(f"The new columns have {self._done} of {self._ends[-1]} rows.")
        options = self._options({new: self.spec[old] for new, old in kept.items()} | self._added)
        for leftover in self._new, self._old:
            _remove(leftover)
        try:
            self._assemble(options, kept)
            shards, manifest = self._find()
            attrs = [each and each.attrs for each in (manifest, self._manifest)]
            described = [[shard.describe() for shard in each] for each in (shards, self._shards)]
            if described[0] != described[1] or attrs[0] != attrs[1]:
                raise BagLockedError(f"A writer has changed {self.directory} meanwhile. Try again.")
            self._swap()
        finally:
            _remove(self._new)
        _remove(self._old)
        _remove(self._work)

    def _assemble(self, options: ShardOptions, kept: Mapping[str, str]) -> None:
        shutil.copytree(self.directory, self._new, symlinks=True, copy_function=_link)
        root, shards = DatasetRoot(self._new, self._root.sharded), {}
        for at, old in enumerate(self._shards):
            number = int(old.folder.name) if root.sharded else 0
            folder = root.folder(number)
            for path in (path for name in old.bags for path in _files(folder, name)):
                path.unlink(missing_ok=True)
            origins = {new: (old, name) for new, name in kept.items()}
            if self._added:
                part = Shard.measure(self._part(at), self._added, strict=True)
                origins |= {key: (part, key) for key in self._added}
            _fill(folder, {key: origins[key] for key in options.spec}, options, old)
            write_spec(folder, options.spec, root.mark)
            if root.sharded:  # It may have been a dataset of its own.
                remove_json(DatasetRoot(folder, False).manifest_file())
            # With `first`, `split` deals the datapoints as it did before.
            new = replace(Shard.measure(folder, options.spec, strict=True), first=old.first)
            shards[number] = with_digests(new)
        before = self._manifest
        manifest = Manifest.of(root, shards, before.serial + 1 if before else 1)
        if before:
            manifest.attrs, manifest.serial = before.attrs, before.serial
            manifest.writers |= before.writers
        replace_parts(manifest, read_parts(root))
        for name, _, _ in os.walk(self._new):
            copy_access(self.directory / os.path.relpath(name, self._new), pathlib.Path(name))
            sync_folder(pathlib.Path(name))

    def _swap(self) -> None:
        inside = None
        with contextlib.suppress(FileNotFoundError):
            inside = (
                pathlib.Path.cwd() if pathlib.Path.cwd().is_relative_to(self.directory) else None
            )
        if not exchange(self._new, self.directory):
            try:
                self.directory.rename(self._old)
                self._new.rename(self.directory)
            finally:
                if not self.directory.exists():
                    self._old.rename(self.directory)
        sync_folder(self.directory.parent)
        if inside:  # Or this process would be left in the folder that is removed.
            os.chdir(inside)

    def close(self) -> None:
        """Let writers in again. Rows that were not committed stay for the next `begin`."""
        if not self.closed:
            super().close()
            try:
                if self._writer is not None:
                    self._writer.close()
            finally:
                self._lock.release(True)


def _remove(folder: pathlib.Path) -> None:
    with contextlib.suppress(FileNotFoundError):
        shutil.rmtree(folder)


def _link(source: Any, target: Any) -> None:
    """Give a file a second name or, where the file system has no hard links, a copy."""
    try:
        os.link(source, target, follow_symlinks=False)
    except (OSError, NotImplementedError):
        with open(source, "rb") as file:
            write_file(pathlib.Path(target), iter(lambda: file.read(1 << 22), b""))
        copy_access(pathlib.Path(source), pathlib.Path(target))


def _files(folder: pathlib.Path, name: str) -> list[pathlib.Path]:
    files = BagFiles.inside(folder, name, None)
    return [files.data, files.index, files.sums]


def _fill(
    folder: pathlib.Path, origins: dict[str, tuple[Shard, str]], options: ShardOptions, old: Shard
) -> None:
    """Give a folder each key's bag, from the shard and under the name that it has so far."""
    model = next(iter(old.bags.values())).files.data
    for name in [*origins, REFS] if options.refs else origins:
        for path in filter(pathlib.Path.exists, _files(folder, name)):
            raise FileExistsError(
                f"The key {name!r} needs the place of {old.folder / path.name}, which "
                f"{SPEC_FILE} does not list. Move that file away."
            )
    for key, (shard, name) in origins.items():
        for source, target in zip(_files(shard.folder, name), _files(folder, key), strict=True):
            if source.exists():
                _link(source, target)
                if shard is not old:
                    copy_access(model, target)
    if options.refs:
        references = Refs(options.spec)
        with BagWriter(_files(folder, REFS)[0], version=2) as writer:
            for start in range(0, old.length, _STEP):
                rows, spans = np.arange(start, min(start + _STEP, old.length)), {}
                for shard in {id(shard): shard for shard, _ in origins.values()}.values():
                    spans[id(shard)] = _spans(shard, rows)
                found = (spans[id(shard)][name] for shard, name in origins.values())
                writer.append_batch(references.pack_many(found))
        for path in filter(pathlib.Path.exists, _files(folder, REFS)):
            copy_access(model, path)


def _spans(shard: Shard, rows: Ints) -> dict[str, tuple[Ints, Ints]]:
    """Return each key's first record, and its number of records, for some rows."""
    keys = shard.spec
    if not shard.refs:
        return dict.fromkeys(keys, (rows, np.ones_like(rows)))
    records = open_bags([shard.bags[REFS]], cache_index=False, cache_data=False).take(0, rows)
    return dict(zip(keys, Refs(shard.spec).parse_many(records, keys), strict=True))
