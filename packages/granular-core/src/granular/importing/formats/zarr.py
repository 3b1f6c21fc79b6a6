"""Zarr groups, whose arrays share a first axis: a datapoint for each row, or for each episode.

A codec can run code, as pickle does. So we read the metadata ourselves, check it, and let zarr open
only what was checked.
"""

import contextlib
import itertools
import json
import math
import operator
import os
import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from bagfile import limits, require
from bagfile.storage import AnyPath, local_path
from granular.importing.formats._binary_files import CHUNK_BYTES, CHUNK_ROWS, SourceError, reading
from granular.importing.formats._file_names import extension, has_child, is_about_data, is_clutter
from granular.importing.importer import Chunk, File, Importer, Option, Skipped, Unused

_ENDS = "meta/episode_ends"
_TYPES = {"b": "bool", "i": "int", "u": "int", "f": "float", "U": "utf8", "S": "bytes"}
_MAX_ATTRIBUTE = 100_000  # In values. Every reader of the dataset loads its attributes.
_MARKERS = ("zarr.json", ".zarray", ".zgroup")
_SAFE_CODECS = {
    *("bytes", "transpose", "sharding_indexed", "vlen-bytes", "vlen-utf8"),
    *("blosc", "bz2", "gzip", "lz4", "lzma", "zlib", "zstd"),
    *("astype", "bitround", "delta", "fixedscaleoffset", "packbits", "quantize", "shuffle"),
    *("adler32", "crc32", "crc32c", "fletcher32", "jenkins_lookup3"),
}


def _is_store(path: AnyPath) -> bool:
    """Tell whether this is a Zarr folder, or an archive of one."""
    if extension(path.name) != "zip":
        return any(has_child(path, marker) for marker in _MARKERS)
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


def _nodes(
    folder: Any, name: str, strays: list[str], above: tuple[Any, ...] = ()
) -> Iterator[tuple[str, Any]]:
    """Yield each node's path and metadata, and list the files of no array in `strays`.

    zarr's own walk passes over what it cannot open.
    """
    marker = next((m for m in _MARKERS if (folder / m).exists()), None)
    metadata = json.loads((folder / marker).read_bytes()) if marker else {}
    if (folder / ".zattrs").exists():
        metadata["attributes"] = json.loads((folder / ".zattrs").read_bytes())
    if "shape" in metadata:
        metadata["shape"] = list(map(operator.index, metadata["shape"]))
    yield name, metadata
    real = os.path.realpath(str(folder))  # A link may lead back up.
    if "shape" not in metadata and real not in above:
        for child in sorted(folder.iterdir(), key=lambda child: child.name):
            path = f"{name}/{child.name}".lstrip("/")
            if is_clutter(child.name) or child.name in _MARKERS:
                continue
            if child.is_dir():
                yield from _nodes(child, path, strays, (*above, real))
            elif not is_about_data(child.name):
                strays.append(path)


@contextlib.contextmanager
def _opened(file: File, nodes: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Open arrays, once their metadata is seen to name only harmless codecs."""
    zarr = require("zarr", "import Zarr")
    for name, node in nodes.items():
        for codec in _codecs([node.get(key) for key in ("compressor", "filters", "codecs")]):
            if codec.removeprefix("numcodecs.") not in _SAFE_CODECS:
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


def _find_nodes(file: File, strays: list[str]) -> dict[str, Any]:
    """Return the metadata of each group and array, by its path below the top one."""
    root: Any = local_path(file.path)
    if root is None:
        raise SourceError(f"{file.name}: Zarr is imported only from a local disk. Copy it there.")
    with reading(file.name, "Zarr"), contextlib.ExitStack() as stack:
        if not root.is_dir():
            root = zipfile.Path(stack.enter_context(zipfile.ZipFile(root)))
        nodes = {path: node | {"path": path} for path, node in _nodes(root, "", strays) if node}
    # A zipped folder has its own name in front of every path.
    top = next((f"{path}/" for path, node in nodes.items() if "shape" not in node), "/")
    return {path.removeprefix(top): node for path, node in nodes.items()}


def _type(array: Any) -> str:
    dtype = array.dtype
    if dtype.kind in "OT":  # Variable-length text or bytes, which an `array` cannot hold.
        name = "utf8" if dtype.kind == "T" else "bytes"
        return name if array.ndim == 1 else "msgpack"
    if dtype.names:
        return "tree"
    if array.ndim > 1 or (dtype.kind == "f" and dtype.itemsize > 8):
        return "array"
    return "u64" if dtype.str[1:] == "u8" else _TYPES.get(dtype.kind, "array")


def _values(array: Any, start: int, stop: int) -> list[Any]:
    block = array[start:stop]
    if fields := array.dtype.names:
        return [{field: row[field] for field in fields} for row in block]
    return list(block) if _type(array) == "array" else list(block.tolist())


def _read(
    file: File, nodes: dict[str, Any], cuts: dict[str, list[int]], first: int, last: int
) -> dict[str, list[Any]]:
    """Read datapoints: a row of each array, or the rows between its `cuts` if it has some."""
    columns = {}
    with _opened(file, nodes) as arrays:
        for name, array in arrays.items():
            if ends := cuts.get(name):
                values = iter(_values(array, ends[0], ends[-1]))
                spans = itertools.pairwise(ends)
                columns[name] = [list(itertools.islice(values, b - a)) for a, b in spans]
            else:
                columns[name] = _values(array, first, last)
    return columns


def _ends(file: File, name: str, node: Any) -> Any:
    """Return the first row of each episode, and then the number of rows."""
    with _opened(file, {name: node}) as arrays:
        array = arrays[name]
        limits.check("decoded_bytes", array.nbytes, f"{file.name}: the size of {name}")
        if array.dtype.kind in "iu" and array.ndim == 1:
            ends = np.append(0, array[:].astype(np.int64))
            if (np.diff(ends) >= 0).all():
                return ends
    raise SourceError(
        f"{file.name}: {name} must hold the row after each episode's last, as integers that "
        "never fall. Name another array with --episode-ends."
    )


def _attribute(file: File, name: str, node: Any) -> Any:
    """Return an array as lists of numbers or text, or None if it is too large or of others."""
    if math.prod(node["shape"]) > _MAX_ATTRIBUTE:
        return None
    with _opened(file, {name: node}) as arrays:
        array = arrays[name]
        size = max(array.size, math.prod(array.chunks)) * array.dtype.itemsize
        limits.check("decoded_bytes", size, f"{file.name}: the size of {name}")
        is_plain = array.dtype.kind in "biuUT" or array.dtype.char in "efd"
        return np.asarray(array[...]).tolist() if is_plain else None


def _keys(names: list[str]) -> dict[str, str]:
    """Name each array by its path, without the groups that all of them are in."""
    paths = [name.split("/") for name in names]
    while all(len(path) > 1 for path in paths) and len({path[0] for path in paths}) == 1:
        paths = [path[1:] for path in paths]
    return {name: "/".join(path) or "array" for name, path in zip(names, paths, strict=True)}


def _rows_per_read(file: File, arrays: dict[str, Any]) -> int:
    """Return how many rows to read at once: whole chunks of the array with the largest rows."""
    sizes = {n: math.prod(a.shape[1:]) * max(a.dtype.itemsize, 1) for n, a in arrays.items()}
    for name, array in arrays.items():
        size = max(sizes[name], math.prod(array.chunks) * array.dtype.itemsize)
        limits.check("decoded_bytes", size, f"{file.name}: a row or chunk of {name}")
    rows = min(CHUNK_ROWS, CHUNK_BYTES // max(sum(sizes.values()), 1)) or 1
    chunk: int = arrays[max(sizes, key=sizes.__getitem__)].chunks[0]
    return max(rows // chunk, 1) * chunk if chunk <= 8 * rows else 8 * rows


def _chunks(file: File, nodes: dict[str, Any], steps: list[str], ends: Any) -> Iterator[Chunk]:
    """Yield runs of rows, or of episodes if there are `ends`. `steps` have a value for each row."""
    keys = {name: name for name in nodes} | _keys(steps)
    if len(set(keys.values())) == len(keys):
        nodes, steps = {keys[n]: node for n, node in nodes.items()}, [keys[n] for n in steps]
    cut = [] if ends is None else steps
    with _opened(file, nodes) as arrays:
        step = _rows_per_read(file, {name: arrays[name] for name in steps})
        types = {name: _type(array) + "[]" * (name in cut) for name, array in arrays.items()}
    total = len(ends) - 1 if cut else nodes[steps[0]]["shape"][0]
    first = 0
    while True:
        reach = int(np.searchsorted(ends, ends[first] + step)) if cut else first + step
        last = min(reach, first + 8 * CHUNK_ROWS, total)
        cuts = dict.fromkeys(cut, ends[first : last + 1].tolist()) if cut else {}
        read = partial(_read, file, nodes, cuts, first, last)
        yield Chunk(read, file.name, start=first, types=types, length=last - first)
        if (first := last) == total:
            return


def _split_store(
    file: File, episode_ends: str | None, rows: bool, wanted: Sequence[str]
) -> Iterator[Chunk | Skipped]:
    """Pick the arrays that have a value for each row or episode, and yield their chunks."""
    strays: list[str] = []
    found = _find_nodes(file, strays)
    for stray in () if wanted else strays:
        yield Unused(f"{file.name}/{stray}", "it is part of no array")
    attrs = {
        f"{file.name}/{name}".rstrip("/"): node["attributes"]
        for name, node in found.items()
        if node.get("attributes")
    }
    found = {name: node for name, node in found.items() if "shape" in node}
    listing = ", ".join(f"{name} {tuple(node['shape'])}" for name, node in found.items()) or "none"
    episode_ends = episode_ends or (_ENDS if _ENDS in found else None)
    for name in filter(None, [*wanted, episode_ends]):
        if name not in found:
            raise SourceError(f"{file.name} has no array {name!r}. Its arrays are: {listing}.")
    ends = _ends(file, episode_ends, found[episode_ends]) if episode_ends else None
    nodes, steps = {}, []
    others = [episode_ends] if episode_ends and rows and not wanted else []
    for name in dict.fromkeys(wanted) or [name for name in found if name != episode_ends]:
        shape = found[name]["shape"][:1]
        aside = not shape or (ends is not None and name.startswith("meta/"))
        if ends is not None and shape == [len(ends) - 1] and (aside or shape != [ends[-1]]):
            if not rows:
                nodes[name] = found[name]  # A value for each episode.
        elif not aside or (ends is not None and shape == [ends[-1]]):
            nodes[name] = found[name]
            steps.append(name)
        if name not in nodes:
            others.append(name)
    lengths = {nodes[name]["shape"][0] for name in steps}
    if len(lengths) != 1 or (ends is not None and lengths != {ends[-1]}):
        expected = "one length" if ends is None else f"the {ends[-1]} rows that its episodes have"
        raise SourceError(
            f"{file.name} needs arrays of {expected}, but has: {listing}. Name those to import "
            "with --array, or the ends of episodes with --episode-ends."
        )
    for name in others:
        path = f"{file.name}/{name}"
        if (value := _attribute(file, name, found[name])) is None:
            reason = "it has no value for each datapoint, and attrs hold only small, plain arrays"
            yield Unused(path, reason)
        else:
            attrs |= {f"{path}/attrs": attrs[path]} if path in attrs else {}
            attrs[path] = value
    for chunk in _chunks(file, nodes, steps, None if rows else ends):
        yield replace(chunk, attrs=attrs)
        attrs = {}  # They may be too large to send to a worker with each chunk.


def _split(
    files: Sequence[File],
    episode_ends: str | None = None,
    rows: bool = False,
    array: Sequence[str] = (),
) -> Iterator[Chunk | Skipped]:
    require("zarr", "import Zarr")
    wanted = [array] if isinstance(array, str) else array
    for file in files:
        yield from _split_store(file, episode_ends, rows, wanted)


ZARR = Importer(
    "zarr",
    claims=_is_store,
    split=_split,
    options=[
        Option("episode_ends", f"the array of episodes' ends (default: {_ENDS}, if present)"),
        Option("rows", "make a datapoint of each row, even if there are episodes", bool),
        Option("array", "an array to import, by its path (default: all)", list),
    ],
)
