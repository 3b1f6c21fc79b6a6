"""Write a dataset as JSON Lines or Parquet."""

import contextlib
import functools
import gzip
import json
from collections.abc import Iterable, Iterator, Mapping
from typing import IO, Any, Literal

from bagfile import as_path
from bagfile.storage import AnyPath, file_size, local_path, storage_of
from granular.importing.formats._exported import SIDECAR
from granular.tools.exporting.json_lines import write_lines
from granular.tools.exporting.source import Source
from granular.tools.plain_values import Progress

Format = Literal["jsonl", "parquet"]

_SUFFIXES: dict[str, Format] = {
    **dict.fromkeys([".jsonl", ".ndjson", ".jsonl.gz", ".ndjson.gz"], "jsonl"),
    **dict.fromkeys([".parquet", ".pq"], "parquet"),
}


def export(
    dataset: Any,
    target: AnyPath | IO[bytes],
    *,
    format: Format | None = None,
    keys: Iterable[str] | None = None,
    raw: Iterable[str] = (),
    spec: Mapping[str, str] | None = None,
    overwrite: bool = False,
    progress: Progress = None,
) -> int:
    """Write a dataset as one JSON Lines or Parquet file, and return the number of rows.

    An unfinished dataset is refused, because the file could be mistaken for all of the data. Types
    that JSON cannot express are written to a second file, whose name ends in `.granular.json`, so
    that an import can restore them.

    Args:
        dataset: A path, a reader, or any other source that `save` accepts.
        target: A path, where the file appears once it is complete, or an open binary file.
        format: `"jsonl"` or `"parquet"`. By default the path's suffix decides. JSON Lines are
            gzipped if the name ends in `.gz`.
        keys: The keys to write, in order. By default all keys are written.
        raw: Keys to write as their stored bytes, without decoding them.
        spec: The types of some keys, in place of those that `save` would infer for the source.
        overwrite: Whether to replace an existing file.
        progress: Called with the number of rows done and the total.
    """
    is_open = hasattr(target, "write") and not hasattr(target, "exists")
    path: AnyPath = None if is_open else as_path(target)
    name = "" if is_open else path.name.lower()
    format = format or next((f for end, f in _SUFFIXES.items() if name.endswith(end)), None)
    if format not in ("jsonl", "parquet"):
        raise ValueError(
            f"Cannot tell the format of {path or target}. End its name in .jsonl, .jsonl.gz or "
            ".parquet, or set --format to jsonl or parquet."
        )
    if not is_open:
        _require_free(path, overwrite)
    new_file: Any = functools.partial(_whole_file, path, overwrite)
    if is_open:
        new_file = functools.partial(contextlib.nullcontext, target)
    with contextlib.ExitStack() as stack:
        source = stack.enter_context(contextlib.closing(Source(dataset, keys, raw, spec, progress)))
        if format == "parquet":
            from granular.tools.exporting.parquet import write_table

            write_table(source, new_file, may_restart=not is_open)
            return source.length
        file = stack.enter_context(new_file())
        if name.endswith(".gz"):
            file = stack.enter_context(gzip.GzipFile("", "wb", 6, file, mtime=0))
        description, is_needed = write_lines(source, file)
    if hasattr(path, "parent"):
        sidecar = path.parent / (path.name + SIDECAR)
        if is_needed or sidecar.exists():
            # An import knows by the size that the description is of this file.
            with storage_of(sidecar).new_file(sidecar) as file:
                file.write(json.dumps({"size": file_size(path), **description}).encode())
    return source.length


def _require_free(path: AnyPath, overwrite: bool) -> None:
    if not path.exists():
        return
    if (local := local_path(path)) and not local.is_file():
        raise FileExistsError(f"{path} exists and is not a file. Name a file to write.")
    if not overwrite:
        raise FileExistsError(f"{path} exists. Pass --overwrite to replace it.")


@contextlib.contextmanager
def _whole_file(path: AnyPath, overwrite: bool) -> Iterator[IO[bytes]]:
    with storage_of(path).new_file(path) as file:
        yield file
        _require_free(path, overwrite)
