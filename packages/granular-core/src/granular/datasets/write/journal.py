"""The file in which a dataset records its import, so that a second run can go on from the first."""

import contextlib
import json
import sys
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from bagfile import CorruptBagError, as_path
from bagfile.lowlevel import FOLDER_LOCK
from bagfile.storage import AnyPath, local_path, make_folder, remove_drafts, storage_of, write_file
from granular.datasets.format.finish_checks import IMPORT_FILE
from granular.datasets.format.shard import shard_folder
from granular.datasets.format.spec import SPEC_FILE, read_json
from granular.datasets.write.encoding import RowEncoder
from granular.datasets.write.shard_writer import ShardOptions
from granular.datasets.write.writers import Writer, open_series

_LOCK_FILE = "import.lock"
_VERSION = 1
_FIELDS = {"version": int, "finished": bool, "length": int, "request": dict, "plan": dict}


class EarlierRun(NamedTuple):
    """What an earlier run of the same import decided, and whether it got to the end."""

    plan: dict[str, Any]
    length: int
    finished: bool


class ImportJournal:
    """Lets a job that always makes the same datapoints go on after a kill, and keeps others out.

    Args:
        directory: A folder that is new, empty, or from this same import.
        request: JSON values that tell this import from any other: a fingerprint of its input
            under `"source"`, and its options under their names.
    """

    def __init__(self, directory: AnyPath, request: Mapping[str, Any]) -> None:
        self._directory, self._request = as_path(directory), json.loads(json.dumps(dict(request)))
        # Like the manifest, it lies in the first shard, where upstream's readers ignore it.
        self._folder = shard_folder(self._directory, 0)
        self._storage, self._is_ours = storage_of(self._directory), False

    def read(self) -> EarlierRun | None:
        """Return an earlier run's `plan`, `length` and `finished`, or None for an empty folder.

        Anything else in the folder, such as another import, gives `FileExistsError`.
        """
        directory, path = self._directory, self._folder / IMPORT_FILE
        if (local := local_path(directory)) and local.exists() and not local.is_dir():
            raise FileExistsError(f"{directory} is a file. Name a new folder for the dataset.")
        found = read_json(path)
        if found is None:
            self._require_empty()
            self._is_ours = True
            return None
        if not (
            isinstance(found, dict)
            and all(type(found.get(name)) is kind for name, kind in _FIELDS.items())
            and found["version"] == _VERSION
        ):
            raise CorruptBagError(
                f"{path} is damaged, or from a later release. If the import had finished, "
                "deleting this file loses no data."
            )
        for name, value in self._request.items():
            if (before := found["request"].get(name)) != value:
                how = f"with {name} {before}, not {value}"
                if name == "source":
                    how = "of other files, or of these before they changed"
                raise FileExistsError(
                    f"{directory} holds {'an' if found['finished'] else 'an unfinished'} import "
                    f"{how}. Name a new folder, or delete this one."
                )
        self._is_ours = True
        return EarlierRun(found["plan"], found["length"], found["finished"])

    def _require_empty(self) -> None:
        directory, first = self._directory, self._folder
        held = [path.name for path in directory.glob("*") if path.name != first.name]
        held += [f"{first.name}/{path.name}" for path in first.glob("*")]
        ours = (".", *(f"{first.name}/{name}" for name in (IMPORT_FILE, _LOCK_FILE, FOLDER_LOCK)))
        if held := [name for name in held if not name.startswith(ours)]:
            raise FileExistsError(
                f"{directory} already holds {min(held)}, and is no import. Name a new folder."
            )

    @contextlib.contextmanager
    def writing(
        self,
        spec: Mapping[str, str],
        length: int,
        plan: Mapping[str, Any] | None = None,
        *,
        summary: Mapping[str, Any] | None = None,
        shardlen: int | None = None,
        shardsize: int | None = None,
    ) -> Iterator[Writer]:
        """Give a writer to call `extend_encoded` on. Its `len` is where to go on.

        Readers refuse the dataset until such a block has ended well.

        Args:
            length: The number of datapoints that the writer must have when the block ends.
            plan: JSON values that a later run needs, and gets from `read`.
            summary: What to keep in place of `plan` once the import has finished.
            shardlen, shardsize: What fills a shard.
        """
        encoder, folder, plan = RowEncoder(spec, None, None), self._folder, plan or {}
        options = ShardOptions(
            encoder.spec, shardlen=shardlen, shardsize=shardsize, rerunnable=True
        )
        _allow_open_files(len(spec))
        if not self._is_ours:
            self.read()  # Refuse other data before anything is put among it.
        make_folder(folder)
        # In a store, a shard with only the journal would look lost. The writer takes this over.
        self._storage.reserve(folder / FOLDER_LOCK, SPEC_FILE)
        # A writer's own locks would let a second import start between two of our steps.
        lock = self._storage.lock(folder / _LOCK_FILE)
        try:
            if not self.read():  # Another run may have begun since the caller looked.
                self._write(EarlierRun(dict(plan), length, finished=False))
            with Writer(encoder, open_series(self._directory, options, True), {}) as writer:
                yield writer
                if len(writer) != length:
                    raise ValueError(
                        f"{self._directory} has {len(writer):,} datapoints, but its import has "
                        f"{length:,}: one of them was changed. Name a new folder, or delete this "
                        "one."
                    )
            self._write(EarlierRun(dict(plan if summary is None else summary), length, True))
        finally:
            lock.release(True)

    def _write(self, run: EarlierRun) -> None:
        head = {"version": _VERSION, "finished": run.finished, "length": run.length}
        text = json.dumps({**head, "request": self._request, "plan": run.plan})
        remove_drafts(self._folder, [IMPORT_FILE])
        write_file(self._folder / IMPORT_FILE, [text.encode()])


def _allow_open_files(keys: int) -> None:
    """A writer opens three files for each key, or six to continue. Most systems allow 1,024."""
    if sys.platform == "win32":
        return
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < (needed := 6 * keys + 128):
        try:
            resource.setrlimit(resource.RLIMIT_NOFILE, (needed, hard))
        except (ValueError, OSError):
            raise ValueError(
                f"Writing {keys:,} keys needs {needed:,} open files, more than the system allows. "
                "Pick fewer with --keys, or raise `ulimit -n`."
            ) from None
