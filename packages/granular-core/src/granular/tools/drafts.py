"""Make a folder under another name, so that the final one never holds half of it."""

import contextlib
import os
import pathlib
import secrets
import shutil
from collections.abc import Iterator

from bagfile.columns import copy_access, make_folder, sync_folder


@contextlib.contextmanager
def draft_of(path: pathlib.Path) -> Iterator[pathlib.Path]:
    """Give a new folder beside a local path, and rename it to that path if all goes well."""
    path = path.resolve()
    make_folder(path.parent)
    draft = path.with_name(f".{path.name[:40]}.{secrets.token_hex(4)}.tmp")
    try:
        draft.mkdir()
        if path.is_dir():
            copy_access(path, draft)
        yield draft
        if path.is_dir():
            path.rmdir()  # Refuses one that is not empty.
        os.replace(draft, path)
        sync_folder(path.parent)
    except OSError as error:
        if error.strerror and str(error.filename or draft).startswith(str(draft)):
            error.filename = str(path)
        raise
    finally:
        shutil.rmtree(draft, ignore_errors=True)
