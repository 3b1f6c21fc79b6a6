"""Undo what `granular export` had to change, by the description that it leaves with its file.

A description has the dataset's `spec` and `attrs`. That of JSON Lines has each key's `places`, and
that of Parquet its `layouts` and `stored` Arrow types. `granular.interchange` defines those.
"""

import json
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from granular.codecs import TypeName
from granular.datasets import missing_codec
from granular.importing.formats._binary_files import SourceError, reading
from granular.importing.importer import Chunk, Skipped, Table
from granular.interchange.json_forms import Places

METADATA_KEY = "granular"  # Where a Parquet file has its description.
SIDECAR = ".granular.json"  # What the name of a JSON Lines file's description adds to its own.
_FIELDS = {"size": int} | dict.fromkeys(["spec", "attrs", "places", "layouts", "stored"], dict)


def parse_description(text: bytes, where: str, remedy: str, *fields: str) -> dict[str, Any]:
    """Return a description, once it is seen to have the right form, and these further fields."""
    try:
        found: dict[str, Any] = json.loads(text)
        for name in "spec", "attrs", *fields:
            if not isinstance(found, dict) or not isinstance(found.get(name), _FIELDS[name]):
                raise ValueError(f"its field {name!r} is missing or wrong")
        for key, name in found["spec"].items():
            if not isinstance(name, str):
                raise ValueError(f"the type of {key!r} is no text")
            _storable(key, TypeName(name))
            if "layouts" in fields and not (found["layouts"].get(key) and key in found["stored"]):
                raise ValueError(f"it has no layout of {key!r}")
        for places in found.get("places", {}).values():
            Places.from_json(places)
    except (ValueError, TypeError, AttributeError, LookupError, RecursionError) as error:
        raise SourceError(f"{where} is damaged ({str(error).rstrip('.')}). {remedy}") from None
    return found


def as_exported(chunk: Chunk, description: Mapping[str, Any]) -> Chunk:
    """Return a chunk that gives the exported dataset's types, attributes and JSON values."""
    attrs = description["attrs"]
    spec = {key: _storable(key, TypeName(name)) for key, name in description["spec"].items()}
    classes, sources = (
        value if isinstance(value := attrs.get(name), dict) else {}
        for name in ("class_names", "source_types")
    )
    retyped = {key: name for key, name in chunk.source_types.items() if key not in spec}
    # Only reading them shows whether a type without a `?` can hold the values that are missing.
    has_new_gaps = any(chunk.types.get(k, "?")[-1] == "?" != name[-1] for k, name in spec.items())
    read = chunk.read
    if "places" in description:
        read = partial(_read_json, read, chunk.origin, description["places"])
    return replace(
        chunk,
        read=read,
        types={**chunk.types, **spec},
        length=None if has_new_gaps else chunk.length,
        class_names={key: names for key, names in classes.items() if isinstance(names, list)},
        source_types={k: name for k, name in sources.items() if isinstance(name, str)} | retyped,
        attrs=attrs,
        exact=True,
    )


def _storable(key: str, name: TypeName) -> str:
    """Return a type or, if its plugin is not installed here, one that holds the same values."""
    if name.media or not missing_codec(key, name.base):
        return str(name)
    return str(name.with_base("tree"))


def _read_json(read: Callable[[], Any], origin: str, described: Mapping[str, Any]) -> Any:
    readers = {key: Places.from_json(places).read for key, places in described.items()}
    rows = read()
    with reading(origin, "the export that its description is of"):
        if not isinstance(rows, Mapping):
            return [
                row
                if isinstance(row, Skipped)
                else row | {key: readers[key](row[key]) for key in row.keys() & readers}
                for row in rows
            ]
        table = Table()
        table.update(rows)
        table.update({key: [*map(readers[key], rows[key])] for key in rows.keys() & readers})
        return table
