"""Read the columns of a Parquet file that `granular export` wrote."""

import contextlib
import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import pyarrow as pa

from granular.codecs import TypeName
from granular.importing.formats._binary_files import reading
from granular.importing.formats._exported import METADATA_KEY, as_exported, parse_description
from granular.importing.formats.arrow.conversion import convert
from granular.importing.importer import Chunk
from granular.interchange.arrow_values import restore
from granular.interchange.layouts import Layout

# Any import reads these as they were, and more quickly.
_PLAIN = [["bool"], ["float"], ["text"], ["bytes"], ["int", "int64"], ["int", "uint64"]]
_PLAIN_VECTORS = [["array", f"<{kind}{size}", [-1]] for kind in "iuf" for size in (2, 4, 8)]


def parse_type(text: str) -> Any:
    """Return the Arrow type of numbers or times that is printed so, or None."""
    if zoned := re.fullmatch(r"timestamp\[(\w+), tz=(.+)\]", text):
        return pa.timestamp(*zoned.groups())
    with contextlib.suppress(ValueError):
        if decimal := re.fullmatch(r"(decimal(?:32|64|128|256))\((\d+), (-?\d+)\)", text):
            return getattr(pa, decimal[1])(int(decimal[2]), int(decimal[3]))
        return pa.type_for_alias(text)
    return None


def as_imported(array: Any) -> list[Any]:
    """Return the values that an import gives for numbers or times."""
    return list(convert(array, None, bytes).values())  # type: ignore[arg-type]


def with_description(chunk: Chunk, batch: Any, unpack: Callable[[], Any]) -> Chunk:
    """Apply a batch's description, if it has one, to the columns that no program has retyped.

    `unpack` gives the batch again, maybe in another process.
    """
    text = (batch.schema.metadata or {}).get(METADATA_KEY.encode(), b"")
    if b'"layouts"' not in text:
        return chunk
    where = f"The metadata {METADATA_KEY!r} of {chunk.origin}"
    found = parse_description(text, where, "Export again, or remove it.", "layouts", "stored")
    stored = found["stored"]
    same = [f.name for f in batch.schema if _spelled(f.type) == _spelled(stored.get(f.name))]
    spec = {key: found["spec"][key] for key in same}

    def is_plain(key: str) -> bool:
        layout = found["layouts"][key]
        if TypeName(spec[key]).media:  # Hugging Face's features describe those.
            return True
        if layout[0] == "source":
            return bool(layout[1] == stored[key])
        return layout in (_PLAIN_VECTORS if spec[key] in ("array", "array?") else _PLAIN)

    layouts = {key: found["layouts"][key] for key in same if not is_plain(key)}
    read = partial(_read, chunk.read, chunk.origin, unpack, layouts) if layouts else chunk.read
    return as_exported(replace(chunk, read=read), found | {"spec": spec})


def _spelled(kind: Any) -> str:
    return str(kind).replace("<element: ", "<item: ")  # Parquet renames the items of lists.


def _read(
    read: Callable[[], Any], origin: str, unpack: Callable[[], Any], layouts: dict[str, Layout]
) -> Any:
    table, batch = read(), unpack()
    with reading(origin, "the export that its description is of"):
        for key, layout in layouts.items():
            if layout[0] == "source":
                table[key] = as_imported(batch[key].cast(parse_type(layout[1])))
            else:
                table[key] = restore(layout, batch[key])
    return table
