"""Tell a finished dataset from one whose writer is at work, and from one whose writer is gone."""

import contextlib
import math
import os
import weakref
from typing import Any

from bagfile.columns import FOLDER_LOCK, AnyPath, StorePath, file_size, is_held
from granular.datasets.format.manifest import Home, Manifest, UnfinishedError, remove_file
from granular.datasets.format.spec import read_json

IMPORT_FILE = "import.json"
_WAYS_ON = "with append=True to finish it, or pass strict=False to read what is there."
# This process's writers, by the path of their lock. Stores and some file systems have no locks.
AT_WORK: "weakref.WeakValueDictionary[str, Any]" = weakref.WeakValueDictionary()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=AT_WORK.clear)


def _is_alive(lock: AnyPath) -> bool:
    return str(lock) in AT_WORK or (not isinstance(lock, StorePath) and is_held(lock))


def why_unfinished(
    home: Home, manifest: Manifest | None, start: int = 0, step: int = 1, alive: bool = True
) -> str | None:
    """Say what keeps some shards from being finished. With `alive`, a writer at work does too."""
    whole = manifest and manifest.finishes and not manifest.unfinished
    if not (whole and isinstance(home.directory, StorePath)) and (why := _unfinished_import(home)):
        return why
    at_work = False
    for writer in manifest.unfinished if manifest else ():
        pairs = sorted(manifest.writers) if manifest else []
        steps = [own for first, own in pairs if first == (writer % own if own > 1 else writer)]
        matters = any((writer - start) % math.gcd(own, step) == 0 for own in steps or [1])
        if matters and not (at_work := _is_alive(home.path(writer, "lock"))):
            count = max(steps, default=1)
            which = f" with shardstart={writer} and shardstep={count}" * (writer + count > 1)
            return _stopped(home, home.path(writer), which)
    if at_work:
        waiting = f"{home.directory} is unfinished: a writer is at work there. Wait for it."
        return waiting if alive else None
    if absent := manifest and manifest.absent_writer(start, step):
        return (
            f"{home.directory} is unfinished: it lacks the writer with shardstart={absent[0]} and "
            f"shardstep={absent[1]}, or its file {home.path(absent[0])}. Run that writer, or pass "
            "strict=False to read what is there. To do without it, run `granular index`."
        )
    return None if manifest else _left_locked(home)


def _stopped(home: Home, witness: AnyPath, which: str = "") -> str:
    return (
        f"{home.directory} is unfinished: as {witness} shows, its writer{which} has not closed it. "
        f"If that has stopped, open such a writer {_WAYS_ON}"
    )


def _left_locked(home: Home) -> str | None:
    """Without a manifest, a killed writer shows by its lock."""
    if isinstance(home.directory, StorePath):
        return None
    folders = home.directory.glob("*") if home.sharded else [home.directory]
    for lock in (folder / FOLDER_LOCK for folder in folders):
        with contextlib.suppress(NotADirectoryError, PermissionError):
            # Its writer may close between the looks.
            if file_size(lock) and not is_held(lock) and file_size(lock):
                return _stopped(home, lock)
    return None


def _unfinished_import(home: Home) -> str | None:
    try:
        found = read_json(home.folder(0) / IMPORT_FILE) if home.sharded else None
    except (PermissionError, NotADirectoryError):  # As a bucket that may not be listed answers.
        return None
    if isinstance(found, dict) and found.get("finished") is False:
        return (
            f"{home.directory} is an unfinished import, which should reach "
            f"{int(found.get('length', 0)):,} datapoints. Wait for it or, if it was stopped, run "
            f"it again. You can also open a writer {_WAYS_ON}"
        )
    return None


def give_up_import(home: Home) -> None:
    """Let a dataset that another writer has finished no longer count as an unfinished import."""
    if _unfinished_import(home):
        remove_file(home.folder(0) / IMPORT_FILE)


def require_finished(home: Home, manifest: Manifest | None, start: int = 0, step: int = 1) -> None:
    """Refuse a dataset that is unfinished, unless its writers are at work."""
    if message := why_unfinished(home, manifest, start, step, alive=False):
        raise UnfinishedError(message)
