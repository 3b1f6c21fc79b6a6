"""Turn what a user gives into a path. This is where a storage back end is chosen.

To add one, write a path class, and add a line to `_BACK_ENDS` that returns such a path. To do
better than the path's own methods allow, give it a `Storage` subclass as its attribute `storage`.
"""

import importlib
import importlib.util
import os
import pathlib
import re
from collections.abc import Callable

from bagfile.storage import PATH_OBJECTS, AnyPath, storage_of


def _cloud(url: AnyPath) -> AnyPath:
    from bagfile.cloud import urls  # Programs that use no URL never load it.

    return urls.from_url(url) if isinstance(url, str) else urls.from_upath(url)


# For each scheme, what makes a path of a URL.
_BACK_ENDS: dict[str, Callable[[str], AnyPath]] = {
    **dict.fromkeys(["s3", "s3a", "gs", "gcs", "http", "https"], _cloud),
}


def is_path_object(path: AnyPath) -> bool:
    """Tell another library's path, or the user's, from a name, a URL or one of our paths."""
    return hasattr(path, "open") and storage_of(path) is PATH_OBJECTS


def as_path(path: AnyPath) -> AnyPath:
    """Convert a string, a URL or a path object to the path object that readers and writers use.

    A local path is made absolute, so that it stays valid after `chdir`. A URL becomes a path in its
    object store. So does a `UPath`, if all its options are supported. Any other object is returned
    unchanged, because it may have its own credentials or features, as an `elements.Path` does.
    """
    if hasattr(path, "open") and not storage_of(path).local_path(path):
        is_upath = type(path).__module__.startswith("upath.")
        return _cloud(path) if is_upath and _BACK_ENDS.get(path.protocol) is _cloud else path
    text = os.fspath(path)
    if "://" not in text:
        return pathlib.Path(text).absolute()
    scheme = text.partition("://")[0].lower()
    return _BACK_ENDS[scheme](text) if scheme in _BACK_ENDS else _fsspec(scheme, text)


def _fsspec(scheme: str, url: str) -> AnyPath:
    """Return a `UPath`. The error does not quote the URL, which may hold a password."""
    installed = importlib.util.find_spec("upath")
    if installed and scheme in importlib.import_module("fsspec").available_protocols():
        return importlib.import_module("upath").UPath(url)
    shown = scheme if re.fullmatch(r"[a-z0-9+.-]{1,20}", scheme) else "..."
    raise ValueError(
        f"{shown}:// is not a local path, nor an s3://, gs:// or https:// URL. Pass a path object "
        "that can open it. For fsspec's protocols, run: pip install universal-pathlib"
    )
