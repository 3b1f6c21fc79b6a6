"""Let independent tasks write shards, and commit those as one dataset.

Each try of a task writes to a folder of its own, so one that outlives its retry harms nothing.
The driver then moves the shards of the tries that it accepts into place.
"""

import contextlib
import itertools
import secrets
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self

from bagfile import as_path
from bagfile.lowlevel import FOLDER_LOCK
from bagfile.storage import AnyPath, is_file, make_folder, read_file, storage_of, sync_folder
from granular import codecs
from granular.datasets.format.manifest import Manifest
from granular.datasets.format.opening import find_sharded
from granular.datasets.format.root import DatasetRoot
from granular.datasets.format.shard import Shard, is_shard_name
from granular.datasets.format.spec import SPEC_FILE
from granular.datasets.write.encoding import Encoders, Options, RowEncoder
from granular.datasets.write.shard_writer import Layout, ShardOptions
from granular.datasets.write.writers import Writer, open_series

_STAGING = "_staging"
_Move = tuple[AnyPath, AnyPath, int]  # A file's source, target and size.


@dataclass(frozen=True)
class StagedShard:
    """A shard that waits for `StagedDataset.commit`. It pickles, and has a `len`."""

    _place: str  # Its folder, below `_staging`.
    _sizes: dict[str, int]  # Of each file, by its name.
    _shard: Shard

    def __len__(self) -> int:
        return self._shard.length


class StagedDataset:
    """A new sharded dataset that many tasks write, and that appears whole or not at all.

    The driver enters it with `with`, which refuses a dataset that exists. It hands the object to
    its tasks, which may be on other machines and call `write`, and passes their results to
    `commit`. Leaving the block removes whatever was not committed.

    Args:
        directory: A URL, or a folder that every task has at this path.
        encoded: Keys whose values are their codec's bytes already, such as a JPEG file.
        shardlen, shardsize: What fills a shard. Each call of `write` also ends one.

    The other arguments are those of `DatasetWriter`.
    """

    def __init__(
        self,
        directory: AnyPath,
        spec: Mapping[str, str],
        encoders: Encoders = codecs.encoders,
        *,
        options: Options = None,
        encoded: Iterable[str] = (),
        shardlen: int | None = None,
        shardsize: int | None = None,
        layout: Layout | None = None,
    ) -> None:
        encoder = RowEncoder(spec, encoders, options, encoded)
        # Each task looks its codecs up again, since those need not pickle.
        self._encoding = encoder.spec, encoders, options, encoder.encoded
        self._options = ShardOptions(
            encoder.spec, layout, shardlen=shardlen, shardsize=shardsize, rerunnable=True
        )
        self._root, self._job = DatasetRoot(as_path(directory), sharded=True), secrets.token_hex(8)
        if not self._root.storage.can_remove:
            raise ValueError(
                f"Shards cannot be moved through a {type(directory).__name__}. Pass a folder that "
                "all nodes share, or an s3:// or gs:// URL."
            )
        self._staging = self._root.directory / _STAGING
        self._folder = self._staging / self._job
        # It names the job that is committing, and so tells that job's shards from a dataset's.
        self._marker = self._staging / "commit"
        self._committed = False

    def __enter__(self) -> Self:
        make_folder(self._root.directory)
        self._undo_unfinished_commit()
        self._require_vacant()
        make_folder(self._folder)
        return self

    def _undo_unfinished_commit(self) -> None:
        root, storage = self._root, storage_of(self._folder)
        last_moved = root.folder(0) / SPEC_FILE
        if (job := read_file(self._marker)) is not None and not is_file(last_moved):
            if job.isalnum():
                # If that job is still alive, it now has nothing to finish its commit with.
                storage.remove_folder(self._staging / job.decode())
            if not is_file(last_moved):
                for number in root.shard_numbers():
                    storage.remove_folder(root.folder(number))
                storage.remove(self._marker)

    def _require_vacant(self) -> None:
        names = [path.name for path in self._root.directory.glob("*")]
        if SPEC_FILE in names or any(map(is_shard_name, names)):
            raise FileExistsError(
                f"{self._root.directory} holds a dataset, or a part of one. Choose another path, "
                "or delete it first."
            )

    def write(self, datapoints: Iterable[Mapping[str, Any]]) -> list[StagedShard]:
        """Write datapoints to new shards, which no reader sees yet. There may be none."""
        rest = iter(datapoints)
        first = list(itertools.islice(rest, 1))
        return self._stage(itertools.chain(first, rest)) if first else []

    def _stage(self, datapoints: Iterable[Mapping[str, Any]]) -> list[StagedShard]:
        place, encoder = f"{self._job}/{secrets.token_hex(8)}", RowEncoder(*self._encoding)
        root, storage = DatasetRoot(self._staging / place, sharded=True), storage_of(self._folder)
        output = open_series(root.directory, self._options, append=False)
        with Writer(encoder, output, {}) as writer:
            for datapoint in datapoints:
                writer.append(datapoint, flush=False)

        def describe(shard: Shard) -> StagedShard:
            sizes = storage.sizes_below(shard.folder)
            for name in FOLDER_LOCK, root.manifest_file().name:
                sizes.pop(name, None)
            return StagedShard(f"{place}/{shard.folder.name}", sizes, shard)

        return storage.map(describe, find_sharded(root.directory, strict=True)[0])

    def commit(self, shards: Iterable[StagedShard]) -> None:
        """Make the dataset of these shards, in this order. Of two jobs, only the first can."""
        staged, root = list(shards) or self._stage([]), self._root
        places = {each._place for each in staged if isinstance(each, StagedShard)}
        if len(places) < len(staged) or not all(place.startswith(self._job) for place in places):
            raise ValueError("commit takes shards from this dataset's `write`, each at most once.")
        self._claim()
        folders = [root.folder(number) for number in range(len(staged))]
        specs, bags, others = (list[_Move]() for _ in range(3))
        for each, folder in zip(staged, folders, strict=True):
            for name, size in each._sizes.items():
                has_records = size and name.endswith(".bag")
                group = specs if name == SPEC_FILE else bags if has_records else others
                group.append((self._staging / each._place / name, folder / name, size))
        # Readers refuse records without a spec, but would take side files alone for no shard.
        rest = bags + others
        for step in rest[:1], rest[1:], specs[1:]:
            self._move(step)
        Manifest.of(root, dict(enumerate(each._shard for each in staged))).write()
        for folder in *folders, root.directory:
            sync_folder(folder)
        self._move(specs[:1])  # Until now, readers have refused the dataset.
        self._committed = True
        sync_folder(folders[0])

    def _claim(self) -> None:
        try:
            with self._marker.open("xb") as marker:
                marker.write(self._job.encode())
        except FileExistsError:
            raise FileExistsError(f"Another job is writing {self._root.directory}.") from None
        try:
            self._require_vacant()
        except FileExistsError:
            self._marker.unlink()
            raise

    def _move(self, moves: list[_Move]) -> None:
        try:
            storage_of(self._folder).move(moves)
        except FileNotFoundError as error:
            raise FileNotFoundError(
                f"A task wrote {error.filename}, but the driver cannot find it. Either the nodes "
                f"do not share that folder, or another job is writing {self._root.directory}."
            ) from None

    def __exit__(self, *_: object) -> None:
        """Remove this job's files or, once there is a dataset, every job's."""
        storage = storage_of(self._folder)
        # After a failure the empty folder stays, or a reader would find a dataset of no shards.
        with contextlib.suppress(OSError):
            if self._committed:
                storage.remove(self._marker)
            storage.remove_folder(self._staging if self._committed else self._folder)
