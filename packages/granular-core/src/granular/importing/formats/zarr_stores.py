"""Find and open the arrays of a Zarr folder or ZIP archive, without running any of its code."""

import contextlib
import json
import operator
import pathlib
import zipfile
from collections.abc import Iterator
from typing import Any

from bagfile.columns import AnyPath, is_local
from granular.importing.formats.common import (
    SourceError,
    extension,
    holds,
    library,
    reading,
)
from granular.importing.importer import File

_MARKERS = ("zarr.json", ".zarray", ".zgroup")
# Any other codec might run code, as pickle does.
_CODECS = {
    *("bytes", "transpose", "sharding_indexed", "vlen-bytes", "vlen-utf8"),
    *("blosc", "bz2", "gzip", "lz4", "lzma", "zlib", "zstd"),
    *("astype", "bitround", "delta", "fixedscaleoffset", "packbits", "quantize", "shuffle"),
    *("adler32", "crc32", "crc32c", "fletcher32", "jenkins_lookup3"),
}


def is_store(path: AnyPath) -> bool:
    """Tell whether this is a Zarr folder, or an archive of one."""
    if extension(path.name) != "zip":
        return any(holds(path, marker) for marker in _MARKERS)
    try:
        with path.open("rb") as handle, zipfile.ZipFile(handle) as archive:
            return any(name.rpartition("/")[2] in _MARKERS for name in archive.namelist())
    except (zipfile.BadZipFile, OSError):
        return bool(path.name.lower().endswith(".zarr.zip"))


def _codecs(listed: Any) -> Iterator[str]:
    """Yield every name that any format of metadata could take for a codec's, at any depth."""
    if isinstance(listed, dict):
        yield from (str(listed[key]) for key in ("id", "name") if key in listed)
        for key in "configuration", "compressor", "filters", "codecs", "index_codecs":
            # The filters within LZMA's settings are numbers, and no codecs.
            if (key, listed.get("id")) != ("filters", "lzma"):
                yield from _codecs(listed.get(key))
    elif isinstance(listed, list):
        for codec in listed:
            yield from _codecs(codec)
    elif listed is not None:
        yield str(listed)


def _nodes(folder: Any, name: str, above: tuple[Any, ...] = ()) -> Iterator[tuple[str, Any]]:
    """Yield each node's path and metadata. zarr's own walk passes over what it cannot open."""
    marker = next((m for m in _MARKERS if (folder / m).exists()), None)
    metadata = json.loads((folder / marker).read_bytes()) if marker else {}
    if (folder / ".zattrs").exists():
        metadata["attributes"] = json.loads((folder / ".zattrs").read_bytes())
    if "shape" in metadata:
        metadata["shape"] = list(map(operator.index, metadata["shape"]))
    yield name, metadata
    real = folder.resolve() if isinstance(folder, pathlib.Path) else name
    if "shape" not in metadata and real not in above:
        for child in sorted(folder.iterdir(), key=lambda child: child.name):
            if child.is_dir() and child.name != "__MACOSX" and not child.name.startswith("."):
                yield from _nodes(child, f"{name}/{child.name}".lstrip("/"), (*above, real))


@contextlib.contextmanager
def opened(file: File, nodes: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Open arrays, once their metadata is seen to name only harmless codecs."""
    zarr = library("zarr", "Zarr")
    for name, node in nodes.items():
        for codec in _codecs([node.get(key) for key in ("compressor", "filters", "codecs")]):
            if codec.removeprefix("numcodecs.") not in _CODECS:
                raise SourceError(
                    f"{file.name}: the array {name!r} uses the codec {codec!r}, which is refused "
                    "as it might run code. Save it with a standard codec, or name the other "
                    "arrays with --array."
                )
    kind = zarr.storage.LocalStore if file.path.is_dir() else zarr.storage.ZipStore
    with reading(file.name, "Zarr"):
        store = zarr.core.sync.sync(kind.open(file.path, read_only=True))
        with store:
            yield {name: _array(zarr, store, dict(node)) for name, node in nodes.items()}


def _array(zarr: Any, store: Any, node: dict[str, Any]) -> Any:
    # `open_array` would read metadata again, and might find another file than the one we checked.
    return zarr.Array.from_dict(zarr.storage.StorePath(store, node.pop("path")), node)


def survey(file: File) -> dict[str, Any]:
    """Return the metadata of each group and array, by its path below the top one."""
    if not is_local(file.path):
        raise SourceError(f"{file.name}: Zarr is imported only from a local disk. Copy it there.")
    with reading(file.name, "Zarr"), contextlib.ExitStack() as stack:
        root: Any = file.path
        if not root.is_dir():
            root = zipfile.Path(stack.enter_context(zipfile.ZipFile(root)))
        nodes = {path: node | {"path": path} for path, node in _nodes(root, "") if node}
    # A zipped folder has its own name in front of every path.
    top = next((f"{path}/" for path, node in nodes.items() if "shape" not in node), "/")
    return {path.removeprefix(top): node for path, node in nodes.items()}
