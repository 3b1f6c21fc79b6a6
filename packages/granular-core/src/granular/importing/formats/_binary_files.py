"""Cut binary sources into chunks, and name the file when a library finds it damaged."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from bagfile import LimitError

CHUNK_BYTES = 4 << 20
CHUNK_ROWS = 16384

Row = TypeVar("Row")


def in_chunks(
    rows: Iterable[Row], size: Callable[[Row], int], most: int = CHUNK_ROWS
) -> Iterator[list[Row]]:
    """Yield runs of rows, each ending once it has `CHUNK_BYTES` by `size`, or `most` rows."""
    run: list[Row] = []
    total = 0
    for row in rows:
        run.append(row)
        total += size(row)
        if total >= CHUNK_BYTES or len(run) == most:
            yield run
            run, total = [], 0
    if run:
        yield run


class SourceError(ValueError):
    """A fault of the source, whose message names the file and the remedy."""


@contextlib.contextmanager
def reading(origin: str, format: str) -> Iterator[None]:
    """Name the file in whatever a library raises for a damaged one, which can be anything."""
    try:
        yield
    except (SourceError, ImportError, LimitError, PermissionError):
        raise
    except Exception as error:
        fault = " ".join(str(error).split()).rstrip(".") or type(error).__name__
        raise SourceError(
            f"{origin}: cannot read it as {format} ({fault}). If it is damaged or was cut short, "
            "copy it again."
        ) from error
