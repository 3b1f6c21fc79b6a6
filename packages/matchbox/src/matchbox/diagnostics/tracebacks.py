"""Keep matchbox's own frames out of the user's tracebacks and debugger."""

import contextlib
import os
import sys
from collections.abc import Iterator
from types import FrameType, TracebackType
from typing import Any

import torch

from matchbox.errors import PACKAGE, is_library

# These lie between an op and matchbox, or between two of matchbox's frames.
_RELAYS = (contextlib.__file__, torch.overrides.__file__)


def _chain(error: BaseException) -> Iterator[BaseException]:
    pending, seen = [error], set()
    while pending:
        error = pending.pop()
        if id(error) not in seen:
            seen.add(id(error))
            yield error
            pending += [e for e in (error.__cause__, error.__context__) if e is not None]


def _entries(error: BaseException) -> Iterator[TracebackType]:
    entry = error.__traceback__
    while entry is not None:
        yield entry
        entry = entry.tb_next


def _is_ours(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith((PACKAGE, *_RELAYS))


def hide_frames(error: BaseException) -> None:
    """Leave the frames that a loop over the examples would show."""
    if os.environ.get("MATCHBOX_FULL_TRACEBACK"):
        return
    for link in list(_chain(error)):
        kept = None
        for entry in reversed(list(_entries(link))):
            if not _is_ours(entry.tb_frame):
                line = entry.tb_lineno or entry.tb_frame.f_code.co_firstlineno
                kept = TracebackType(kept, entry.tb_frame, entry.tb_lasti, line)
        BaseException.with_traceback(link, kept)  # A frozen dataclass would refuse an assignment.


def was_interrupted(error: BaseException) -> bool:
    return any(isinstance(link, (KeyboardInterrupt, RecursionError)) for link in _chain(error))


def release_frames(error: BaseException) -> None:
    """End the `with` blocks that an interrupt left open, which would otherwise end at any time."""
    for link in _chain(error):
        for entry in reversed(list(_entries(link))):
            if _is_ours(entry.tb_frame):
                with contextlib.suppress(RuntimeError):  # It is still running.
                    entry.tb_frame.clear()


def add_note(error: BaseException, note: str) -> None:
    if note not in getattr(error, "__notes__", ()):
        error.add_note(note)


def set_trace(*, header: str | None = None, **options: Any) -> None:
    """`pdb.set_trace` for rewritten code, whose calls pass through matchbox."""
    debugger = sys.modules["pdb"].Pdb(skip=["matchbox.*"])
    if header is not None:
        debugger.message(header)
    frame = sys._getframe()
    while frame.f_back is not None and is_library(frame.f_code.co_filename):
        frame = frame.f_back
    debugger.set_trace(frame, **options)
