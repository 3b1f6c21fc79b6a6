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
from granular.datasets.format.manifest import read_manifest
from granular.datasets.format.root import DatasetRoot
from granular.datasets.format.shard import shard_folder
from granular.datasets.format.spec import SPEC_FILE, read_json
from granular.datasets.write.encoding import RowEncoder
from granular.datasets.write.shard_writer import ShardOptions
from granular.datasets.write.writers import Writer, open_series

_LOCK_FILE = "import.lock"
_INPUTS = "import-{}.json"  # Apart from the journal, which every reader parses.
_VERSION = 1
_FIELDS = {"version": int, "finished": bool, "length": int, "request": dict, "plan": dict}


class EarlierRun(NamedTuple):
    """What an earlier run of the same import decided, and whether it got to the end."""

    plan: dict[str, Any]
    length: int
    finished: bool


class History(NamedTuple):
    """The last job's request and plan, and the `inputs` of each finished job and a stopped one."""

    request: dict[str, Any]
    plan: dict[str, Any]
    finished: list[Any]
    stopped: Any


class ImportJournal:
    """Lets a job that always makes the same datapoints go on after a kill, and keeps others out.

    Args:
        directory: A folder that is new, empty, or from this same import.
        request: JSON values that tell this import from any other: a fingerprint of its input
            under `"source"`, and its options under their names.
        append: Whether this job may add to a finished import with another request.
    """

    def __init__(
        self, directory: AnyPath, request: Mapping[str, Any], append: bool = False
    ) -> None:
        self._append, self._run = append, 0
        self._directory, self._request = as_path(directory), json.loads(json.dumps(dict(request)))
        # Like the manifest, it lies in the first shard, where upstream's readers ignore it.
        self._folder = shard_folder(self._directory, 0)
        self._storage, self._is_ours = storage_of(self._directory), False

    def read(self) -> EarlierRun | None:
        """Return an earlier run's `plan`, `length` and `finished`, or None for an empty folder.

        Anything else in the folder, such as another import, gives `FileExistsError`.
        """
        found = self._load()
        self._run = found.get("run", 0) if found else 0
        asked = self._request.items()
        if not found:
            self._require_empty()
        elif changed := [name for name, value in asked if found["request"].get(name) != value]:
            if not (self._append and found["finished"]):
                raise self._other_import(found, changed[0])
            found, self._run = None, self._run + 1
        self._is_ours = True
        return EarlierRun(found["plan"], found["length"], found["finished"]) if found else None

    def history(self) -> History:
        """Return what the jobs that wrote here were given, whatever their requests."""
        found = self._load() or {"request": {}, "plan": {}, "run": -1, "finished": True}
        paths = (self._folder / _INPUTS.format(run) for run in range(found.get("run", 0) + 1))
        inputs = list(map(read_json, paths))
        stopped = None if found["finished"] else inputs.pop()
        return History(found["request"], found["plan"], inputs, stopped)

    def _load(self) -> dict[str, Any] | None:
        directory, path = self._directory, self._folder / IMPORT_FILE
        if (local := local_path(directory)) and local.exists() and not local.is_dir():
            raise FileExistsError(f"{directory} is a file. Name a new folder for the dataset.")
        found = read_json(path)
        if found is None or (
            isinstance(found, dict)
            and all(type(found.get(name)) is kind for name, kind in _FIELDS.items())
            and type(found.get("run", 0)) is int
            and found["version"] == _VERSION
        ):
            return found
        raise CorruptBagError(
            f"{path} is damaged, or from a later release. If the import had finished, "
            "deleting this file loses no data."
        )

    def _other_import(self, found: Mapping[str, Any], name: str) -> FileExistsError:
        how = f"with {name} {found['request'].get(name)}, not {self._request[name]}"
        remedy = "Name a new folder, or delete this one."
        if name == "source":
            how = "of other files, or of these before they changed"
            remedy += " To add new files to it, pass --append." * found["finished"]
        if self._run and not found["finished"]:
            remedy = (
                "Run that --append again or, to keep the datapoints that are there, open and close "
                "a ShardedDatasetWriter with append=True."
            )
        state = "an" if found["finished"] else "an unfinished"
        return FileExistsError(f"{self._directory} holds {state} import {how}. {remedy}")

    def _require_empty(self) -> None:
        directory, first = self._directory, self._folder
        held = [path.name for path in directory.glob("*") if path.name != first.name]
        held += [f"{first.name}/{path.name}" for path in first.glob("*")]
        names = IMPORT_FILE, _INPUTS.format(0), _LOCK_FILE, FOLDER_LOCK
        ours = (".", *(f"{first.name}/{name}" for name in names))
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
        inputs: Any = None,
        start: int = 0,
        shardlen: int | None = None,
        shardsize: int | None = None,
    ) -> Iterator[Writer]:
        """Give a writer to call `extend_encoded` on. Its `len` is where to go on.

        Readers refuse the dataset until such a block has ended well.

        Args:
            length: The number of datapoints that the writer must have when the block ends.
            plan: JSON values that a later run needs, and gets from `read`.
            summary: What to keep in place of `plan` once the import has finished.
            inputs: JSON values that say what this job adds, which `history` gives to later ones.
            start: With `append`, the number of datapoints that the dataset had before this job.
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
                manifest = self._run and read_manifest(DatasetRoot(self._directory, sharded=True))
                if (manifest.length if manifest else 0) != start:
                    raise ValueError(f"{self._directory} has just changed. Run the import again.")
                if inputs is not None:
                    self._write_json(_INPUTS.format(self._run), inputs)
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
        head |= {"run": self._run} if self._run else {}
        self._write_json(IMPORT_FILE, {**head, "request": self._request, "plan": run.plan})

    def _write_json(self, name: str, value: Any) -> None:
        remove_drafts(self._folder, [name])
        write_file(self._folder / name, [json.dumps(value).encode()])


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
