"""Outputs for a store, which cannot append: each shard is built in a spool, and sent whole."""

import collections
import pathlib
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from bagfile.lowlevel import FOLDER_LOCK
from bagfile.storage import AnyPath, Uploader, make_folder, read_file, storage_of
from granular.datasets.format.manifest import Manifest, read_manifest
from granular.datasets.format.root import DatasetRoot
from granular.datasets.format.shard import Shard, bag_files, is_shard_name, shard_folder
from granular.datasets.format.spec import SPEC_FILE, Mark, read_marked_spec
from granular.datasets.write.in_place import ShardSeries
from granular.datasets.write.manifest_writer import as_json, with_digests
from granular.datasets.write.shard_writer import ShardOptions, ShardWriter, open_shard


def _uploader(owner: object, directory: AnyPath, role: str, all_or_nothing: bool) -> Uploader:
    uploader = storage_of(directory).uploader(owner, directory, role, all_or_nothing)
    assert uploader
    return uploader


def _open_in_spool(
    uploader: Uploader,
    name: str,
    target: AnyPath,
    stale_lock: bytes | None,
    options: ShardOptions,
    on_sealed: Callable[[Shard], object],
) -> ShardWriter:
    """Open a local shard that will go to `target`. `on_sealed` is called on another thread."""
    options = replace(options, checksums=options.mark is not Mark.NONE, repair=False)
    return uploader.open(
        name,
        target / FOLDER_LOCK,
        SPEC_FILE,
        stale_lock,
        lambda local: open_shard(local, options),
        lambda local: on_sealed(with_digests(Shard.measure(local, options.spec, strict=True))),
    )


def _require_continuable(parts: list[pathlib.Path], options: ShardOptions) -> None:
    """Raise unless a writer can continue these folders of an earlier writer's spool."""
    for part in parts:
        spec, mark = read_marked_spec(part)
        options.refs_in(part, spec or {})
        if mark is not options.mark:
            raise ValueError("it had another value for `checksums`.")
        Shard.measure(part, options.spec, strict=True)


class UploadedDataset:
    """A plain dataset. It has its manifest among its files, and goes up when it is closed."""

    def __init__(self, directory: AnyPath, options: ShardOptions, append: bool) -> None:
        self.closed = False
        options = replace(options, mark=Mark.PLAIN if options.checksums else Mark.NONE)
        # The manifest's fields. The uploader keeps `seal`, which must not keep this object alive.
        self._fields = fields = dict[str, Any](unfinished={0: True})

        def seal(shard: Shard) -> None:
            if options.checksums:
                replace(Manifest.of(DatasetRoot(shard.folder, False), {0: shard}), **fields).write()

        self._uploader = uploader = _uploader(self, directory, "dataset", all_or_nothing=True)
        with uploader.taking_up(append, lambda parts: _require_continuable(parts, options)):
            stale_lock = _require_vacant(directory, options)
            self._shard = _open_in_spool(uploader, "dataset", directory, stale_lock, options, seal)
            earlier = read_manifest(DatasetRoot(self._shard.folder, False))  # If its upload failed.
        fields["attrs"] = self.attrs = earlier.attrs if earlier else {}
        self.append, self.append_columns = self._shard.append, self._shard.append_columns

    @property
    def size(self) -> int:
        return self._shard.size

    def __len__(self) -> int:
        return len(self._shard)

    def flush(self, sync: bool) -> None:
        if sync:
            self._uploader.sync()
        self._shard.flush(sync)

    def close(self, attrs: Mapping[str, Any], error: BaseException | None) -> None:
        was_closed, self.closed = self.closed, True
        if error:
            self._uploader.interrupt(error)
        elif not was_closed:
            self._fields.update(attrs=as_json(attrs), unfinished={})
        self._uploader.close()


def _require_vacant(folder: AnyPath, options: ShardOptions) -> bytes | None:
    """Raise unless a dataset can be written here. Return the lock of an unfinished upload."""
    make_folder(folder)  # This refuses a web server.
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
    for files in bag_files(folder, options.spec, options.refs).values():
        if files.data.name in names:
            raise FileExistsError(
                f"{files.data} exists, but {folder} has no {SPEC_FILE}. Restore that, or write "
                "to another folder."
            )
    return None


def _trace(spool: pathlib.Path, shard: Shard) -> tuple[pathlib.Path, bytes]:
    """Return the name and bytes of a file that says which shard a spool's later shards follow."""
    bags = [(bag.records, bag.nbytes, bag.fingerprint) for bag in shard.bags.values()]
    return spool / f"trace-{shard.folder.name}", repr(bags).encode()


class UploadedSeries(ShardSeries):
    """One writer's shards. Each goes up while the next fills, and none is ever opened again."""

    def _inspect(self, append: bool) -> None:
        """Tell whole shards from unfinished uploads, with one listing."""
        directory, options = self._root.directory, self._options
        make_folder(directory)  # This refuses a web server.
        role = Uploader.SCRATCH if options.rerunnable else f"step{options.step}.{options.start}"
        self._uploader = _uploader(self, directory, role, all_or_nothing=False)
        if not append:  # Say now what earlier writers have left, since the dataset may be refused.
            with self._uploader.taking_up(append):
                pass
        names = storage_of(directory).sizes_below(directory)
        if SPEC_FILE in names:
            raise ValueError(
                f"{directory} holds a dataset that is not sharded. Choose another path."
            )
        files = collections.defaultdict(set)
        for folder, _, name in (name.partition("/") for name in names):
            if name and is_shard_name(folder):
                files[int(folder)].add(name)
        self._whole = sorted(number for number in files if SPEC_FILE in files[number])
        unfinished = [n for n in files if n in options.numbers() and SPEC_FILE not in files[n]]
        for number in unfinished:
            held = files[number]
            if FOLDER_LOCK not in held and any(name.endswith(".bag") for name in held):
                raise FileNotFoundError(
                    f"{self._root.folder(number) / SPEC_FILE} is missing. Copy it from another "
                    "shard."
                )
        locks = storage_of(directory).map(read_file, map(self._lock_of, unfinished))
        self._stale_locks = {n: lock for n, lock in zip(unfinished, locks, strict=True) if lock}

    def _lock_of(self, number: int) -> AnyPath:
        return self._root.folder(number) / FOLDER_LOCK

    def _list_shards(self) -> list[int]:
        return self._whole

    def _continue_after(self, shards: list[Shard], append: bool) -> None:
        """Open each shard that the writer before this one on this machine did not get stored."""
        for shard in shards:
            self._count_closed(shard.length, shard.size)
        self._uploader.stored = len(self)
        self._untraced = shards[-1:]  # The shard that ours follow, until the spool says so.

        def check(parts: list[pathlib.Path]) -> None:
            numbers = list(self._options.numbers()[len(shards) : len(shards) + len(parts)])
            traces = (_trace(parts[0].parent, shard) for shard in shards[-1:])
            follows = [int(part.name) for part in parts] == numbers and all(
                read_file(path) == text for path, text in traces
            )
            if not follows:
                raise ValueError("the dataset has changed since.")
            _require_continuable(parts, self._options)

        if append:
            with self._uploader.taking_up(append, check) as parts:
                for part in parts:
                    # A shard that was on its way is sent again as it is.
                    ended = part != parts[-1] or int(part.name) in self._stale_locks
                    self._open_shard()
                    if ended:
                        self._close_shard()

    def _open_shard(self) -> ShardWriter:
        self._await_uploads(for_all=False)
        number, measured = self._number, self._measured

        def seal(shard: Shard) -> None:  # It must not keep this object alive.
            pathlib.Path.write_bytes(*_trace(shard.folder.parent, shard))
            measured[number] = shard

        target, stale = self._root.folder(number), self._stale_locks.pop(number, None)
        shard = _open_in_spool(self._uploader, target.name, target, stale, self._options, seal)
        self._open = shard
        if self._untraced:
            pathlib.Path.write_bytes(*_trace(shard.folder.parent, self._untraced.pop()))
        return shard

    def _open_new_shard(self) -> ShardWriter:
        return self._open_shard()  # The upload finds out whether another writer has the number.

    def _close_shard(self) -> None:
        if self._open is not None:
            self._count_closed(len(self._open), self._open.size)
            self._uploader.send()

    def _flush(self, sync: bool) -> None:
        super()._flush(sync=False)
        if sync:
            self._close_shard()
        else:
            self._close_if_full()
        self._await_uploads(for_all=sync)

    def _await_uploads(self, for_all: bool) -> None:
        self._uploader.wait(for_all)
        if error := self._uploader.error:
            self.close({}, error)  # This raises it, with what is stored and what is not.

    def _close_last_shard(self) -> None:
        """Wait for all uploads, and remove those of a killed writer that we have not replaced."""
        self._close_shard()
        self._uploader.close()
        for number, stale in self._stale_locks.items():
            self._uploader.clear(self._lock_of(number), SPEC_FILE, stale)
