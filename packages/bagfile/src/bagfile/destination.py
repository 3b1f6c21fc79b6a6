"""Choose between uploading to a store and writing through the caller's own path object."""

import importlib

from bagfile.files import AnyPath, as_path, is_local
from bagfile.remote.path import StorePath


def is_path_object(path: AnyPath) -> bool:
    """Tell another library's path, or the user's, from a name, a URL or one of ours."""
    return hasattr(path, "open") and not (is_local(path) or isinstance(path, StorePath))


def as_destination(path: AnyPath) -> AnyPath:
    """Return `as_path(path)`, unless an object's own methods may do what an upload cannot.

    An `elements.Path` can append, for one. fsspec's own clients can neither append nor flush.
    """
    return path if is_path_object(path) and not _has_stock_client(path) else as_path(path)


def _has_stock_client(path: AnyPath) -> bool:
    """Tell whether this is a `UPath` whose options say all about where and how it writes."""
    if not type(path).__module__.startswith("upath."):
        return False
    fsspec = importlib.import_module("fsspec")
    known = importlib.import_module("fsspec.registry").known_implementations
    loaded = fsspec.registry.get(path.protocol)
    client = loaded.__module__ if loaded else known.get(path.protocol, {}).get("class", "")
    stock = client.startswith(("s3fs.", "gcsfs.", "fsspec."))
    return stock and not fsspec.config.conf.keys() & {"s3", "s3a", "gs", "gcs"}
