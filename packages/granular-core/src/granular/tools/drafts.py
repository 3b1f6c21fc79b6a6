"""Make a file or folder under another name, so that the final one never holds half of it."""

import contextlib
import os
import pathlib
import secrets
import shutil
from collections.abc import Iterator

from bagfile.columns import make_folder, sync_folder


@contextlib.contextmanager
def draft_of(path: pathlib.Path) -> Iterator[pathlib.Path]:
    """Give a free name beside a local path, and rename it to that path if all goes well."""
    path = path.resolve()
    make_folder(path.parent)
    draft = path.with_name(f".{path.name[:40]}.{secrets.token_hex(4)}.tmp")
    try:
        yield draft
        if draft.is_dir() and path.is_dir():
            path.rmdir()  # Refuses one that is not empty.
        os.replace(draft, path)
        sync_folder(path.parent)
    except OSError as error:
        if error.strerror and str(error.filename or draft).startswith(str(draft)):
            error.filename = str(path)
        raise
    finally:
        shutil.rmtree(draft, ignore_errors=True)
        with contextlib.suppress(OSError):
            draft.unlink()
