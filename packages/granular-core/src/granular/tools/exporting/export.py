"""Write a dataset as JSON Lines or Parquet."""

import contextlib
import functools
import gzip
import json
import tempfile
from collections.abc import Iterable, Iterator
from typing import IO, Any, Literal

from bagfile import as_path, require
from bagfile.storage import AnyPath, file_size, local_path, storage_of
from granular.datasets import UnfinishedError, unfinished
from granular.importing.formats._exported import SIDECAR
from granular.tools.exporting.description import Description
from granular.tools.exporting.source import Source
from granular.tools.plain_values import Progress, jsonable
from granular.tools.saving import save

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
    overwrite: bool = False,
    progress: Progress = None,
) -> int:
    """Write a dataset as one JSON Lines or Parquet file, and return its number of rows.

    An unfinished dataset is refused, as the file would pass for all of it. Where JSON cannot
    show the types, they are written to a second file, whose name adds `.granular.json`.

    Args:
        dataset: A path, or a reader or other view, which is first saved to a temporary folder.
        target: A path, which gets the file once it is whole, or an open binary file.
        format: `"jsonl"` or `"parquet"`. By default the path's suffix tells. JSON Lines under a
            name that ends in `.gz` are gzipped.
        keys: The keys to write, in order. By default all.
        raw: Keys to write as their stored bytes, undecoded.
        overwrite: Replace a file that exists.
        progress: Called with the rows done, and their total.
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
    write = _write_lines
    if format == "parquet":
        require("pyarrow.parquet", "export Parquet")
        from granular.tools.exporting.parquet import write_table as write
    with contextlib.ExitStack() as stack:
        if not (
            isinstance(dataset, str)
            or hasattr(dataset, "__truediv__")
            or hasattr(dataset, "__fspath__")
        ):
            if not is_open:
                _require_free(path, overwrite)
            view, dataset = dataset, stack.enter_context(tempfile.TemporaryDirectory())
            save(view, dataset)  # Parquet needs two passes, which a transform may not repeat.
        if reason := unfinished(dataset, at_work=True):
            raise UnfinishedError(reason)
        source = stack.enter_context(contextlib.closing(Source(dataset, keys, raw, progress)))
        description = Description(source)
        file: Any = target if is_open else stack.enter_context(_whole_file(path, overwrite))
        if format == "jsonl" and name.endswith(".gz"):
            file = stack.enter_context(gzip.GzipFile("", "wb", 6, file, mtime=0))
        write(source, description, file)
    if format == "jsonl" and not is_open:
        _write_sidecar(path, description)
    return source.length


def _write_sidecar(path: AnyPath, description: Description) -> None:
    """Put the description beside a JSON Lines file, with the size by which an import knows it."""
    if not hasattr(path, "parent"):
        return
    sidecar = path.parent / (path.name + SIDECAR)
    if description.is_needed or sidecar.exists():
        with storage_of(sidecar).new_file(sidecar) as file:
            file.write(json.dumps({"size": file_size(path), **description.as_json()}).encode())


def _write_lines(source: Source, description: Description, file: IO[bytes]) -> None:
    def plain(key: str, value: Any) -> Any:
        description.add(key, value)
        return jsonable(value)

    # Non-ASCII text is escaped only for a terminal, where some of it would be obeyed.
    ascii = getattr(file, "isatty", bool)()
    encode = json.JSONEncoder(ensure_ascii=ascii, check_circular=False).encode
    for line in map(encode, source.apply({k: functools.partial(plain, k) for k in source.spec})):
        if not line.isascii():  # Some readers take these for the end of a line.
            for mark in "\x85\u2028\u2029":
                line = line.replace(mark, f"\\u{ord(mark):04x}")
        file.write(f"{line}\n".encode(errors="backslashreplace"))


def _require_free(path: AnyPath, overwrite: bool) -> None:
    if not path.exists():
        return
    if (local := local_path(path)) and not local.is_file():
        raise FileExistsError(f"{path} exists and is not a file. Name a file to write.")
    if not overwrite:
        raise FileExistsError(f"{path} exists. Pass --overwrite to replace it.")


@contextlib.contextmanager
def _whole_file(path: AnyPath, overwrite: bool) -> Iterator[IO[bytes]]:
    _require_free(path, overwrite)
    with storage_of(path).new_file(path) as file:
        yield file
        _require_free(path, overwrite)
