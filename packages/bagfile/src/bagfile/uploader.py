"""Build files on the local disk, and upload them while the writer goes on."""

import collections
import contextlib
import logging
import os
import pathlib
import shutil
import threading
import warnings
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field

from bagfile.errors import StoreError
from bagfile.group import GroupWriter
from bagfile.remote.calls import stops
from bagfile.remote.path import StorePath
from bagfile.spool import Spool
from bagfile.upload import Upload

# The writer waits while more than this is on its way. One shard may be of any size.
PENDING_SHARDS, PENDING_BYTES = 8, 256 << 20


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


class Uploader:
    """Sends folders of bags to a store, where they become visible in order.

    After a failure no later folder does. `close` reports it, and keeps what was not stored.

    Args:
        owner: The writer. If it is freed, or Python exits, this closes.
        target: What the writer writes, for errors.
        all_or_nothing: Whether `interrupt` keeps the open folder out of the store.
    """

    def __init__(self, owner: object, target: StorePath, all_or_nothing: bool = False) -> None:
        self.error: BaseException | None = None
        # The records that are known to be in the store, with those from before this writer.
        self.stored = 0
        self._target, self._all_or_nothing, self._pid = target, all_or_nothing, os.getpid()
        self._spool: Spool | None = None
        self._open: _Job | None = None
        self._pending: collections.deque[_Job] = collections.deque()
        self._stop, self._large = threading.Event(), threading.Semaphore(2)
        self._finalizer = weakref.finalize(owner, self._close_later)

    def open(
        self,
        name: str,
        upload: Upload,
        make: Callable[[pathlib.Path], GroupWriter],
        on_sealed: Callable[[pathlib.Path], object] | None = None,
    ) -> GroupWriter:
        """Return the writer that `make` opens in a new local folder.

        `on_sealed` is called with that folder once its files are final, on another thread.
        """
        if self._pid != os.getpid():
            raise ValueError("A writer cannot be used after a fork. Open one in this process.")
        self._spool = self._spool or Spool()
        folder = self._spool.folder / name
        folder.mkdir(exist_ok=True)
        self._open = _Job(upload, folder, make(folder), on_sealed)
        return self._open.group

    def send(self) -> None:
        """Start to upload the open folder, if there is one."""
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
            job.upload.claim(path.name for path in job.folder.iterdir())
            job.claimed.set()
            job.upload.send(job.folder, self._large)
            if before:
                before.visible.wait()
                if not before.stored:
                    return
            job.upload.publish(job.folder, self._large)
            job.stored = True
            self.stored += len(job.group)
            job.visible.set()
            shutil.rmtree(job.folder, ignore_errors=True)
            job.upload.release()
        except BaseException as error:
            self.error = self.error or error
        finally:
            stops.reset(token)
            for event in job.claimed, job.visible, job.done:
                event.set()

    def wait(self, for_all: bool) -> None:
        """Wait until all is stored, or else until there is room for more, or until a failure."""
        pending = self._pending
        while pending and self._pid == os.getpid():
            nbytes = sum(job.nbytes for job in pending) if len(pending) > 1 else 0
            if for_all or len(pending) > PENDING_SHARDS or nbytes > PENDING_BYTES:
                pending[0].done.wait()
            if not (pending[0].done.is_set() and pending[0].stored):
                return
            pending.popleft()

    def close(self) -> None:
        """Upload what is left, and wait for it. Closing again does nothing."""
        if self._pid == os.getpid() and self._finalizer.detach():
            self._finish()

    def warn_of_sync(self) -> None:
        """Tell the caller of a writer's `flush(sync=True)` that its one folder is still local."""
        warnings.warn(
            f"Only close() stores {self._target}, so flush(sync=True) does not keep it from being "
            "lost in a kill. With a ShardedDatasetWriter it does.",
            stacklevel=3,
        )

    def interrupt(self, cause: BaseException) -> None:
        """Keep the open folder local, as half would look whole and could not be continued."""
        if not (self._all_or_nothing and self._pid == os.getpid() and (job := self._open)):
            return
        self._open, note = None, f"Nothing was written to {self._target}."
        with contextlib.suppress(OSError):
            job.group.close()
        if len(job.group) and self._spool:
            self._spool.keep()
            self._spool = None
            note += f" Its {len(job.group)} records are kept in {job.folder}."
            if not isinstance(cause, Exception):  # Nobody reads the notes of `sys.exit`.
                logging.getLogger("granular").warning(note)
        cause.add_note(note)

    def _close_later(self) -> None:
        if self._pid != os.getpid():
            return
        if threading.main_thread().is_alive():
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
        if self._spool:
            self._spool.remove()

    def _give_up(self) -> str:
        """Keep what was not stored, and return the sentences that say so."""
        unsent = [job for job in self._pending if not job.stored]
        stored = f"This writer has {self.stored} records in {self._target}."
        if not (unsent and self._spool):
            return stored
        self._spool.keep()
        return (
            f"{stored} The {sum(len(job.group) for job in unsent)} after them are not known to be "
            f"stored, and are kept in {self._spool.folder if unsent[1:] else unsent[0].folder}."
        )
