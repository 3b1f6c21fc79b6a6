"""Build files on the local disk, and upload them while the writer goes on."""

import collections
import contextlib
import logging
import os
import pathlib
import threading
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from bagfile.cloud.path import StorePath
from bagfile.cloud.write.spool import Spool, discard, mention
from bagfile.cloud.write.upload import Upload, is_stored
from bagfile.errors import BagLockedError, CorruptBagError, StoreError
from bagfile.format.names import BagFiles
from bagfile.storage import Uploader, stops
from bagfile.write.group import GroupWriter

# The writer waits while more than this is on its way. One shard may be of any size.
PENDING_SHARDS, PENDING_BYTES = 8, 256 << 20
_GO_ON = "On this machine, a writer with append=True takes the records up."


@dataclass
class _Job:
    upload: Upload
    folder: pathlib.Path
    group: GroupWriter
    on_sealed: Callable[[pathlib.Path], object] | None
    nbytes: int = 0
    stored: bool = False
    claimed: threading.Event = field(default_factory=threading.Event)
    visible: threading.Event = field(default_factory=threading.Event)
    done: threading.Event = field(default_factory=threading.Event)


class SpoolingUploader(Uploader):
    """Keeps its folders in a `Spool`, and sends each on a thread of its own as an `Upload`."""

    def __init__(
        self, owner: object, target: StorePath, role: str, all_or_nothing: bool = False
    ) -> None:
        self.error: BaseException | None = None
        self.stored = 0
        self._target, self._all_or_nothing, self._pid = target, all_or_nothing, os.getpid()
        self._role = role
        # The names of the spools whose writers are known to have ended.
        self._ended: set[str] = set()
        self._spool: Spool | None = None
        self._open: _Job | None = None
        self._pending: collections.deque[_Job] = collections.deque()
        self._stop, self._large = threading.Event(), threading.Semaphore(2)
        self._finalizer = weakref.finalize(owner, self._close_later)

    @contextlib.contextmanager
    def taking_up(
        self, append: bool | None, check: Callable[[list[pathlib.Path]], object] = bool
    ) -> Iterator[list[pathlib.Path]]:
        try:
            for spool in Spool.left(self._target, self._role):
                with contextlib.ExitStack() as unless_taken:
                    unless_taken.callback(spool.close)
                    self._ended.add(spool.folder.name)
                    for part in filter(self._is_needless, spool.parts()):
                        discard(part)
                    if not (parts := spool.parts()):
                        continue
                    if why := self._objection(spool, append, check):
                        mention(spool.folder if parts[1:] else parts[0], self._target, why)
                    else:
                        self._spool = spool
                        unless_taken.pop_all()
            yield self._spool.parts() if self._spool else []
        except BaseException as error:
            self._keep_open_folder()
            if self._spool and self._spool.parts():
                error.add_note(f"An earlier writer's records are kept in {self._spool.folder}.")
            with contextlib.suppress(OSError):
                self.close()
            raise

    def _is_needless(self, part: pathlib.Path) -> bool:
        """Tell whether a folder has no records, or was stored just before its writer ended."""
        files = sorted(part.iterdir(), key=lambda file: file.stat().st_size)
        data = [f for f in files if f.suffix in (".bag", ".idx") or f.name == self._target.name]
        if not any(file.stat().st_size for file in data):
            return True
        places = {"bag": self._target.parent, "dataset": self._target}
        folder = places.get(part.name, self._target / part.name)
        return all(is_stored(file, folder / file.name) for file in files)

    def _objection(
        self, spool: Spool, append: bool | None, check: Callable[[list[pathlib.Path]], object]
    ) -> str | None:
        if spool.role != self._role:
            return "An earlier writer was of another kind, or had another shardstep."
        if not append:
            return "Only a writer with append=True goes on from an earlier one."
        if self._spool:
            return "Of several earlier writers, only the last can be continued."
        try:
            check(spool.parts())
        except (OSError, ValueError, CorruptBagError) as error:
            return f"Cannot go on from an earlier writer: {error}"
        return None

    def open(
        self,
        name: str,
        lock: StorePath,
        last: str,
        stale: bytes | None,
        make: Callable[[pathlib.Path], Any],
        on_sealed: Callable[[pathlib.Path], object] | None = None,
    ) -> Any:
        if self._pid != os.getpid():
            raise ValueError("A writer cannot be used after a fork. Open one in this process.")
        self._spool = self._spool or Spool.new(self._target, self._role)
        folder = self._spool.folder / name
        folder.mkdir(exist_ok=True)
        lone_bag = BagFiles.beside(self._target) if self._role == "bag" else None
        upload = Upload(lock, last, stale, lone_bag)
        self._open = _Job(upload, folder, make(folder), on_sealed)
        return self._open.group

    def send(self) -> None:
        if job := self._open:
            before = self._pending[-1] if self._pending else None
            job.nbytes, self._open = job.group.size, None
            self._pending.append(job)
            try:
                threading.Thread(target=self._run, args=(job, before), daemon=True).start()
            except RuntimeError:  # Python is exiting.
                self._run(job, before)

    def _run(self, job: _Job, before: _Job | None) -> None:
        token = stops.set((self._stop,))
        try:
            job.group.close()
            if job.on_sealed:
                job.on_sealed(job.folder)
            # Locks are taken in order, so that the loser of a race leaves later shards alone.
            if before:
                before.claimed.wait()
            if self.error:
                return
            job.upload.claim(job.folder.iterdir(), job.folder.parent.name, self._ended)
            job.claimed.set()
            job.upload.send(self._large)
            if before:
                before.visible.wait()
                if not before.stored:
                    return
            job.upload.publish(self._large)
            job.stored = True
            self.stored += len(job.group)
            job.visible.set()
            discard(job.folder)
            job.upload.release()
        except BaseException as error:
            self.error = self.error or error
        finally:
            stops.reset(token)
            for event in job.claimed, job.visible, job.done:
                event.set()

    def wait(self, for_all: bool) -> None:
        pending = self._pending
        while pending and self._pid == os.getpid():
            nbytes = sum(job.nbytes for job in pending) if len(pending) > 1 else 0
            if for_all or len(pending) > PENDING_SHARDS or nbytes > PENDING_BYTES:
                pending[0].done.wait()
            if not (pending[0].done.is_set() and pending[0].stored):
                return
            pending.popleft()

    def close(self) -> None:
        if self._pid == os.getpid() and self._finalizer.detach():
            self._finish()

    def clear(self, lock: StorePath, last: str, stale: bytes) -> None:
        upload = Upload(lock, last, stale)
        with contextlib.suppress(BagLockedError, FileExistsError):  # That writer is alive.
            upload.claim([], ended=self._ended)
            upload.release()

    def sync(self) -> None:
        if self._spool:
            self._spool.sync()

    def interrupt(self, cause: BaseException) -> None:
        if self._all_or_nothing and self._pid == os.getpid() and self._open:
            note = self._keep_open_folder()
            cause.add_note(note or f"Nothing was written to {self._target}.")
            if note and not isinstance(cause, Exception):  # Nobody reads the notes of `sys.exit`.
                logging.getLogger("granular").warning(note)

    def _keep_open_folder(self) -> str | None:
        """Close it without an upload. If it has records, return the sentences that say where."""
        job, self._open = self._open, None
        if not job:
            return None
        with contextlib.suppress(OSError):
            job.group.close()
        if not len(job.group):
            discard(job.folder)
            return None
        kept = f"Its {len(job.group)} records are kept in {job.folder}."
        return f"Nothing was written to {self._target}. {_GO_ON} {kept}"

    def _close_later(self) -> None:
        if self._pid != os.getpid():
            return
        # Only `close` finishes a dataset, and a store cannot continue one.
        if self._role == "dataset" and (note := self._keep_open_folder()):
            logging.getLogger("granular").warning(f"A writer ended without close(). {note}")
        if threading.main_thread().is_alive() and (self._open or self._pending):
            # A finalizer may run on any thread, also on one that the uploads need.
            threading.Thread(target=self._finish, daemon=False).start()
        else:
            self._finish()

    def _finish(self) -> None:
        try:
            self.send()
            for job in self._pending:
                job.done.wait()
        except BaseException as interruption:
            self._stop.set()
            interruption.add_note(self._give_up())
            raise
        if self.error:
            kind = type(self.error) if isinstance(self.error, OSError) else StoreError
            raise kind(f"{self.error} {self._give_up()}") from self.error
        self._let_go()

    def _let_go(self) -> None:
        spool, self._spool = self._spool, None
        if spool:
            spool.close(keep=self._role != self.SCRATCH)

    def _give_up(self) -> str:
        """Keep what was not stored, and return the sentences that say so."""
        unsent = [job for job in self._pending if not job.stored]
        stored = f"This writer has {self.stored} records in {self._target}."
        self._let_go()
        if not unsent or self._role == self.SCRATCH:
            return stored
        folder = unsent[0].folder.parent if unsent[1:] else unsent[0].folder
        return (
            f"{stored} The {sum(len(job.group) for job in unsent)} after them are not known to be "
            f"stored. {_GO_ON} They are kept in {folder}."
        )
