"""What matchbox raises, and where in the user's code it happened."""

import functools
import os
import sys
import sysconfig
from collections.abc import Callable
from types import FrameType
from typing import Any

import numpy
import torch

PACKAGE = os.path.dirname(__file__) + os.sep
_LIBRARIES = tuple(
    os.path.dirname(path) + os.sep for path in (__file__, torch.__file__, numpy.__file__)
)
_STDLIB = sysconfig.get_path("stdlib") + os.sep
RUN_ALONE = (
    "To run a function once for each example, call matchbox.per_example(function) in its place."
)


class BatchError(RuntimeError):
    """Raised where Matchbox cannot give the answer that a loop over the examples would give.

    The message names the line of your code and a remedy.
    """


@functools.cache
def is_library(filename: str) -> bool:
    """Whether a file belongs to matchbox, PyTorch, NumPy or Python itself."""
    if filename.startswith((*_LIBRARIES, "<frozen")):
        return True
    return filename.startswith(_STDLIB) and "-packages" not in filename


def user_line() -> str:
    """The file and line of the innermost user code on the stack."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and is_library(frame.f_code.co_filename):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else "<unknown>"


def from_user(report: Callable[..., Any], /, *args: Any, stacklevel: int = 1, **kwargs: Any) -> Any:
    """Call a function that takes a `stacklevel`, counting only the frames that a loop has."""
    frame: FrameType | None = sys._getframe()
    level, stacklevel = 0, max(stacklevel, 1)
    while frame is not None and stacklevel > 0:
        stacklevel -= not frame.f_code.co_filename.startswith(PACKAGE)
        frame, level = frame.f_back, level + 1
    return report(*args, stacklevel=level, **kwargs)


def refusal(message: str) -> BatchError:
    """An error that starts with the user's line."""
    return BatchError(f"{user_line()}: {message}")


def disagreement(what: str) -> BatchError:
    """The error for Python code that needs one value where the examples have several."""
    return refusal(
        f"{what} differs between examples, but Python needs one value here. It may differ "
        "in an if, for or while statement, an index or a call, in a function that has the "
        f"decorator @matchbox.batch. {RUN_ALONE} To look at each example, use .examples(). For one "
        "number, such as a loss to print, call .batch_mean() on the tensor."
    )


def mark_partial(error: BaseException) -> None:
    """Record that some examples might not have raised this, so no handler may take them all."""
    error.__dict__["_matchbox_partial"] = True


def is_partial(error: BaseException) -> bool:
    return isinstance(error, BatchError) or "_matchbox_partial" in error.__dict__
