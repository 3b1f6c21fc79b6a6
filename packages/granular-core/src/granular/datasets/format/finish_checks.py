"""Tell a finished dataset from one whose writer is at work, and from one whose writer is gone."""

import contextlib
import math
import os
import weakref
from typing import Any

from bagfile.lowlevel import FOLDER_LOCK
from bagfile.storage import AnyPath, file_size, storage_of
from granular.datasets.format.manifest import Manifest, UnfinishedError, remove_json
from granular.datasets.format.root import DatasetRoot
from granular.datasets.format.spec import read_json

IMPORT_FILE = "import.json"
_WAYS_ON = "with append=True to finish it, or pass strict=False to read what is there."
# This process's writers, by the path of their lock. Stores and some file systems have no locks.
AT_WORK: "weakref.WeakValueDictionary[str, Any]" = weakref.WeakValueDictionary()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=AT_WORK.clear)


def why_unfinished(
    root: DatasetRoot, manifest: Manifest | None, start: int = 0, step: int = 1, alive: bool = True
) -> str | None:
    """Say why every `step`-th shard from `start` is unfinished, or return None if they are not.

    Args:
        alive: Whether a writer that is still at work counts as a reason.
    """
    closed = manifest and manifest.finishes and not manifest.unfinished
    # In a store, a look at the import's journal would cost every reader a round trip.
    if not (closed and root.storage.remote) and (why := _unfinished_import(root)):
        return why
    if not manifest:
        return _left_locked(root)
    at_work, pairs = False, manifest.writers
    for writer in manifest.unfinished:
        steps = [own for first, own in pairs if first == (writer % own if own > 1 else writer)]
        shares_shards = any((writer - start) % math.gcd(own, step) == 0 for own in steps or [1])
        if shares_shards and not (at_work := _is_alive(root.lock_file(writer))):
            own_step = max(steps, default=1)
            sole = (writer, own_step) == (0, 1)
            which = "" if sole else f" with shardstart={writer} and shardstep={own_step}"
            return _stopped(root, root.manifest_file(writer), which)
    if at_work:
        waiting = f"{root.directory} is unfinished: a writer is at work there. Wait for it."
        return waiting if alive else None
    if absent := manifest.absent_writer(start, step):
        return (
            f"{root.directory} is unfinished: it lacks the writer with shardstart={absent[0]} and "
            f"shardstep={absent[1]}, or its file {root.manifest_file(absent[0])}. Run that "
            "writer, or pass strict=False to read what is there. To do without it, run "
            "`granular index`."
        )
    return None


def _is_alive(lock: AnyPath) -> bool:
    return str(lock) in AT_WORK or storage_of(lock).is_locked(lock)


def _stopped(root: DatasetRoot, witness: AnyPath, which: str = "") -> str:
    return (
        f"{root.directory} is unfinished: as {witness} shows, its writer{which} has not closed it. "
        f"If that has stopped, open such a writer {_WAYS_ON}"
    )


def _left_locked(root: DatasetRoot) -> str | None:
    """Without a manifest, a killed writer shows by its lock."""
    storage = root.storage
    if not storage.writes_in_place:  # A shard whose upload was cut off counts as absent.
        return None
    for folder in root.directory.glob("*") if root.sharded else [root.directory]:
        lock = folder / FOLDER_LOCK
        with contextlib.suppress(NotADirectoryError, PermissionError):
            # Its writer may close between the looks.
            if file_size(lock) and not storage.is_locked(lock) and file_size(lock):
                return _stopped(root, lock)
    return None


def _unfinished_import(root: DatasetRoot) -> str | None:
    try:
        found = read_json(root.folder(0) / IMPORT_FILE) if root.sharded else None
    except (PermissionError, NotADirectoryError):  # As a bucket that may not be listed answers.
        return None
    if isinstance(found, dict) and found.get("finished") is False:
        return (
            f"{root.directory} is an unfinished import, which should reach "
            f"{int(found.get('length', 0)):,} datapoints. Wait for it or, if it was stopped, run "
            f"it again. You can also open a writer {_WAYS_ON}"
        )
    return None


def give_up_import(root: DatasetRoot) -> None:
    """Let a dataset that another writer has finished no longer count as an unfinished import."""
    if _unfinished_import(root):
        remove_json(root.folder(0) / IMPORT_FILE)


def require_finished(
    root: DatasetRoot, manifest: Manifest | None, start: int = 0, step: int = 1
) -> None:
    """Refuse a dataset that is unfinished, unless its writers are at work."""
    if message := why_unfinished(root, manifest, start, step, alive=False):
        raise UnfinishedError(message)
