"""Change the columns of a dataset in a bucket.

A store cannot replace several objects at once. So all new files are first staged in a hidden
folder, and one conditional write replaces the manifest by the plan for moving them. That commits
the change: readers refuse the dataset until the plan is carried out, which any later call can do.
"""

import contextlib
import json
import pathlib
import secrets
import tempfile
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from xxhash import xxh3_128_hexdigest

from bagfile import BagLockedError, CorruptBagError
from bagfile.lowlevel import Bag, BagFiles, is_private
from bagfile.storage import AnyPath, Lock, read_file, storage_of
from granular.datasets.format.manifest import PLAN_START, Manifest, read_manifest, read_parts
from granular.datasets.format.references import REFS
from granular.datasets.format.root import DatasetRoot
from granular.datasets.format.shard import Shard
from granular.datasets.format.spec import Spec, write_spec
from granular.datasets.write.columns.draft import Draft, MakeManifest, NextShard, files_of, remove
from granular.datasets.write.manifest_writer import with_digests

_HIDDEN = ".granular-columns"
_PLAIN_MANIFEST = "manifest.json"


class StoreDraft(Draft):
    """Writes each part on the local disk, and uploads it when it is whole."""

    def __init__(self, directory: AnyPath) -> None:
        self.root, self._lock = DatasetRoot.of(directory), Lock()
        self._storage, self._staging = self.root.storage, self.root.folder(0) / _HIDDEN
        self._local: pathlib.Path | None = None
        text = read_file(self.root.manifest_file())
        if text and text.startswith(PLAN_START):
            plan = _parse_plan(self.root, text)
            self._carry_out(plan, text)
            self.recovered = plan["request"], plan["added"]

    def lock(self) -> None:
        # Other machines are not kept out, but only one of them gets to replace the manifest.
        self._local = _private_folder(str(self.root.directory))
        self._work = self._local / "parts"
        self._lock = storage_of(self._local).lock(self._local / "lock")

    def release(self) -> None:
        self._lock.release(True)
        if self._local:
            with contextlib.suppress(OSError):  # It stays while it has rows.
                self._local.rmdir()

    def begin(self, job: bytes, fresh: bool) -> None:
        super().begin(job, fresh)
        self._job = self._staging / xxh3_128_hexdigest(job)
        self._uploaded: dict[int, AnyPath] = {}
        names = self._storage.sizes_below(self._job)
        for folder, _, name in (name.partition("/") for name in sorted(names)):
            if name == _PLAIN_MANIFEST and fresh:
                self._storage.remove(self._job / folder / name)
            elif name == _PLAIN_MANIFEST:
                self._uploaded[int(folder.partition("-")[0])] = self._job / folder

    def has_part(self, at: int, spec: Spec, length: int) -> bool:
        return at in self._uploaded or super().has_part(at, spec, length)

    def part(self, at: int, spec: Spec) -> Shard:
        if at in self._uploaded:
            if manifest := read_manifest(DatasetRoot(self._uploaded[at], False)):
                return manifest.shard(0)
            raise self._lost_race()
        # Each upload has a folder of its own, so that those of two runs never mix.
        part, target = super().part(at, spec), self._job / f"{at}-{secrets.token_hex(8)}"
        manifest = Manifest.of(DatasetRoot(target, False), {0: with_digests(part)})
        self._upload(part.folder, target)
        self._storage.write_file(target / _PLAIN_MANIFEST, [manifest.text()])
        remove(part.folder.rename(self._work / target.name))  # A kill leaves no half of a part.
        return manifest.shard(0)

    def _upload(self, folder: pathlib.Path, target: AnyPath) -> None:
        self._storage.map(lambda path: (target / path.name).put(path), list(folder.iterdir()))

    def _lost_race(self) -> BagLockedError:
        return BagLockedError(f"Another job has changed {self.root.directory}. Try again.")

    def _name(self, path: AnyPath) -> str:
        return str(path).removeprefix(f"{self.root.directory}/")

    def commit(
        self,
        shards: dict[int, NextShard],
        make_manifest: MakeManifest,
        require_unchanged: Callable[[], None],
        record: tuple[str, Spec],
    ) -> None:
        root, storage, stage = self.root, self._storage, self._staging / secrets.token_hex(8)
        sizes = storage.sizes_below(root.directory)
        present: dict[str, list[str]] = {}
        for folder, _, name in (f"{root.directory}/{name}".rpartition("/") for name in sizes):
            present.setdefault(folder, []).append(name)
        for shard in shards.values():
            shard.require_room(present.get(str(shard.old.folder), ()))
        try:
            staged = storage.map(lambda n: self._stage(shards[n], stage / str(n), sizes), shards)
            manifest = make_manifest(root, {n: s[0] for n, s in zip(shards, staged, strict=True)})
            parts = read_parts(root)
            require_unchanged()
        except Exception:
            with contextlib.suppress(OSError):
                storage.remove_folder(stage)
            raise
        moves = [move for _, each in staged for move in each]
        stale = [root.manifest_file(start) for start in parts if start]
        for shard in shards.values():
            old = shard.old
            if root.sharded:  # It may have been a dataset of its own.
                stale.append(old.folder / _PLAIN_MANIFEST)
            for name in old.bags:
                if not _stays(shard, name):
                    stale += files_of(old.folder, name)
        unused = (set(map(self._name, stale)) & sizes.keys()) - {move[1] for move in moves}
        plan = {
            "version": "changing",
            "request": record[0],
            "added": record[1],
            "moves": moves,
            "remove": sorted(unused),
            "manifest": replace(manifest, serial=manifest.serial + 1).text().decode(),
        }
        text = json.dumps(plan).encode()
        if not storage.swap(root.manifest_file(), parts.get(0), text):
            raise self._lost_race()
        remove(self._work)
        self._carry_out(plan, text)

    def _stage(
        self, shard: NextShard, stage: AnyPath, sizes: dict[str, int]
    ) -> tuple[Shard, list[tuple[str, str, int]]]:
        """Store a shard's new files. Return the shard to come, and the moves that make it."""
        old, spec, moves = shard.old, shard.options.spec, []
        bags = {key: origin.bags[name] for key, (origin, name) in shard.origins.items()}
        for key, (origin, name) in shard.origins.items():
            if _stays(shard, key):
                continue
            if self._name(origin.bags[name].files.data) not in sizes:
                raise self._lost_race()
            pairs = zip(files_of(origin.folder, name), files_of(old.folder, key), strict=True)
            for source, target in pairs:
                if (size := sizes.get(self._name(source))) is None:
                    continue
                if origin is old:  # A move that is repeated must find the same bytes.
                    self._storage.move([(source, stage / target.name, size)])
                    source = stage / target.name
                moves.append((self._name(source), self._name(target), size))
        with tempfile.TemporaryDirectory() as temporary:
            folder = pathlib.Path(temporary)
            if shard.options.refs:
                shard.write_references(folder)
                bags[REFS] = Bag.measure(BagFiles.inside(folder, REFS, None)).digested()
            write_spec(folder, spec, self.root.mark)
            self._upload(folder, stage)
            for path in folder.iterdir():
                source, target = stage / path.name, old.folder / path.name
                moves.append((self._name(source), self._name(target), path.stat().st_size))
        return with_digests(Shard(old.folder, spec, shard.options.refs, bags, old.first)), moves

    def _carry_out(self, plan: dict[str, Any], text: bytes) -> None:
        """Finish a change that is committed. Every step can be repeated."""
        directory, storage = self.root.directory, self._storage
        # Listed now, since the files of the next change may follow as soon as this one ends.
        staged = [self._staging / name for name in storage.sizes_below(self._staging)]
        storage.move([(directory / old, directory / new, size) for old, new, size in plan["moves"]])
        storage.map(storage.remove, [directory / name for name in plan["remove"]])
        storage.swap(self.root.manifest_file(), text, plan["manifest"].encode())
        storage.map(storage.remove, staged)


def _stays(shard: NextShard, name: str) -> bool:
    """Tell whether the bag of this name is the same in the next version."""
    origin, before = shard.origins.get(name, (None, None))
    return origin is shard.old and before == name


def _parse_plan(root: DatasetRoot, text: bytes) -> dict[str, Any]:
    with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError):
        plan: dict[str, Any] = json.loads(text)
        names = [*plan["remove"], *(name for move in plan["moves"] for name in move[:2])]
        if plan.keys() >= {"request", "added", "manifest"} and not any(
            ".." in name.split("/") for name in names
        ):
            return plan
    raise CorruptBagError(f"{root.manifest_file()} is damaged. Restore it from a copy.")


def _private_folder(url: str) -> pathlib.Path:
    """Return the same local folder for a dataset each time, unless another user has its name."""
    name = f"granular-columns-{xxh3_128_hexdigest(url.encode())}"
    folder = pathlib.Path(tempfile.gettempdir(), name)
    with contextlib.suppress(FileExistsError):
        folder.mkdir(mode=0o700)
    return folder if is_private(folder.lstat()) else pathlib.Path(tempfile.mkdtemp(prefix=name))
