"""The next version of a dataset, while it is being made."""

import abc
import contextlib
import pathlib
import shutil
from collections.abc import Callable, Container
from dataclasses import dataclass

import numpy as np

from bagfile import BagWriter, Ints
from bagfile.lowlevel import FOLDER_LOCK, BagFiles, open_bags
from bagfile.storage import AnyPath, read_file, write_file
from granular.datasets.format.manifest import Manifest
from granular.datasets.format.references import REFS, Refs
from granular.datasets.format.root import DatasetRoot
from granular.datasets.format.shard import Shard
from granular.datasets.format.spec import SPEC_FILE, Spec, read_spec
from granular.datasets.write.shard_writer import ShardOptions

REMEDY = "Write the new keys as a dataset of their own, and read both with granular.join."
# How many references are rewritten at a time.
_STEP = 1 << 16

MakeManifest = Callable[[DatasetRoot, dict[int, Shard]], Manifest]


def files_of(folder: AnyPath, name: str) -> list[AnyPath]:
    """Return each file that a bag may have."""
    files = BagFiles.inside(folder, name, None)
    return [files.data, files.index, files.sums]


def spans(shard: Shard, rows: Ints) -> dict[str, tuple[Ints, Ints]]:
    """Return each key's first record, and its number of records, for some rows."""
    keys = shard.spec
    if not shard.refs:
        return dict.fromkeys(keys, (rows, np.ones_like(rows)))
    records = open_bags([shard.bags[REFS]], cache_index=False, cache_data=False).take(0, rows)
    return dict(zip(keys, Refs(shard.spec).parse_many(records, keys), strict=True))


def remove(folder: pathlib.Path) -> None:
    with contextlib.suppress(FileNotFoundError):
        shutil.rmtree(folder)


@dataclass(frozen=True)
class NextShard:
    """What a shard is to become.

    Attributes:
        origins: For each key, the shard or part that has its bag, and the bag's name there.
    """

    old: Shard
    options: ShardOptions
    origins: dict[str, tuple[Shard, str]]

    def require_room(self, present: Container[str]) -> None:
        """Refuse to replace a file of the user's, given the names in the shard's folder."""
        for name in [*self.origins, REFS] if self.options.refs else self.origins:
            for path in () if name in self.old.bags else files_of(self.old.folder, name):
                if path.name in present:
                    raise FileExistsError(
                        f"The key {name!r} needs the place of {path}, which {SPEC_FILE} does "
                        "not list. Move that file away."
                    )

    def write_references(self, folder: pathlib.Path) -> None:
        references, length = Refs(self.options.spec), self.old.length
        shards = {id(shard): shard for shard, _ in self.origins.values()}
        with BagWriter(files_of(folder, REFS)[0], version=2) as writer:
            for start in range(0, length, _STEP):
                rows = np.arange(start, min(start + _STEP, length))
                each = {which: spans(shard, rows) for which, shard in shards.items()}
                found = (each[id(shard)][name] for shard, name in self.origins.values())
                writer.append_batch(references.pack_many(found))


class Draft(abc.ABC):
    """Keeps the new columns, as a *part* for each shard, and puts the next version in place.

    Attributes:
        root: The dataset.
        recovered: If a stopped commit had to be finished first, its request and the added keys.
    """

    root: DatasetRoot
    recovered: tuple[str, Spec] | None = None
    _work: pathlib.Path  # The local folder of the parts.

    @abc.abstractmethod
    def lock(self) -> None:
        """Keep others from changing the dataset, as far as its storage can."""

    @abc.abstractmethod
    def release(self) -> None: ...

    def begin(self, job: bytes, fresh: bool) -> None:
        """Delete the parts so far if they are another job's, or if the start is to be `fresh`."""
        if fresh or read_file(self._work / "job") != job:
            (self._work / "job").unlink(missing_ok=True)  # Half of the parts must not count.
            remove(self._work)
            self._work.mkdir(mode=0o700)
            write_file(self._work / "job", [job])

    def folder(self, at: int) -> pathlib.Path:
        """Return where the part of the shard at this position is written."""
        return self._work / str(at)

    def has_part(self, at: int, spec: Spec, length: int) -> bool:
        """Tell whether an earlier run has closed this part with all its rows."""
        folder = self.folder(at)
        is_closed = bool(read_spec(folder)) and not (folder / FOLDER_LOCK).exists()
        return is_closed and Shard.measure(folder, spec, strict=True).length == length

    def part(self, at: int, spec: Spec) -> Shard:
        """Return a part that is closed, once it is where it can wait for the commit."""
        return Shard.measure(self.folder(at), spec, strict=True)

    @abc.abstractmethod
    def commit(
        self,
        shards: dict[int, NextShard],
        make_manifest: MakeManifest,
        require_unchanged: Callable[[], None],
        record: tuple[str, Spec],
    ) -> None:
        """Replace the dataset, and delete the parts. A later `recovered` gives the `record`."""
