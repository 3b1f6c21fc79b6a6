"""Undo what `granular export` had to change, by the description that it leaves with its file.

A description has the dataset's `spec` and `attrs`, and `forms`: for each key, the kinds of value
that were at each place within it. A place is spelled as in `.boxes[]`.
"""

import base64
import json
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from granular.importing.importer import Chunk, Skipped, Table

METADATA_KEY = "granular"  # Where a Parquet file has its description.
SIDECAR = ".granular.json"  # What the name of a JSON Lines file's description adds to its own.

Forms = Mapping[str, list[str]]


def as_exported(chunk: Chunk, description: Mapping[str, Any]) -> Chunk:
    """Return a chunk that gives the exported dataset's values, types and attributes."""
    spec, attrs = description["spec"], description["attrs"]
    forms = {key: description["forms"].get(key, {}) for key in spec}
    classes, sources = (
        value if isinstance(value := attrs.get(name), dict) else {}
        for name in ("class_names", "source_types")
    )
    retyped = {key: name for key, name in chunk.source_types.items() if key not in spec}
    return replace(
        chunk,
        read=partial(_read, chunk.read, forms),
        types={**chunk.types, **spec},
        length=None,
        class_names={key: names for key, names in classes.items() if isinstance(names, list)},
        source_types=sources | retyped,
        attrs=attrs,
        exact=True,
    )


def _read(read: Callable[[], Any], forms: Mapping[str, Forms]) -> Any:
    def restored(key: Any, value: Any) -> Any:
        return _restore(value, forms[key], "") if key in forms else value

    rows = read()
    if isinstance(rows, Mapping):
        table = Table()
        table.update({key: [restored(key, value) for value in rows[key]] for key in rows})
        return table
    return [
        row if isinstance(row, Skipped) else {key: restored(key, row[key]) for key in row}
        for row in rows
    ]


def _restore(value: Any, forms: Forms, place: str) -> Any:
    if value is None:
        return None
    kinds = forms.get(place, [])
    if "json" in kinds and (value := json.loads(value)) is None:
        return None
    arrays = [kind.split(" ")[1:] for kind in kinds if kind.startswith("array ")]
    if isinstance(value, np.ndarray):
        if arrays:
            return value
        value = value.tolist()
    if arrays and len(arrays) == len(set(kinds) - {"json"}):
        return _array(value, arrays)
    if isinstance(value, list):
        return [_restore(item, forms, f"{place}[]") for item in value]
    if isinstance(value, dict):
        if "bytes" in kinds and "base64" in value and value.keys() <= {"base64", "type"}:
            return base64.b64decode(value["base64"])
        if "pairs" in kinds and value.keys() == {"pairs"}:
            return {
                _restore(key, forms, f"{place}<>"): _restore(item, forms, f"{place}[]")
                for key, item in value["pairs"]
            }
        return {key: _restore(item, forms, f"{place}.{key}") for key, item in value.items()}
    if isinstance(value, str) and "str" not in kinds:
        if "not finite" in kinds and value in ("NaN", "Infinity", "-Infinity"):
            return float(value)
        if "int" in kinds and value.lstrip("-").isdigit():  # Parquet held it as a decimal.
            return int(value)
    return value


def _array(value: Any, forms: list[list[str]]) -> Any:
    """Make an array of lists. Each form is a dtype and, for an empty array, its shape."""
    dtypes = {form[0] for form in forms}
    dtype = np.dtype(dtypes.pop()) if len(dtypes) == 1 else None

    def plain(item: Any) -> Any:
        if isinstance(item, list):
            return list(map(plain, item))
        if isinstance(item, dict) and "base64" in item:
            return base64.b64decode(item["base64"])
        if isinstance(item, dict):
            return complex(float(item["real"]), float(item["imag"]))
        if isinstance(item, str) and dtype and dtype.kind == "m" and " " in item:
            return int(item.split()[0])
        return item

    array = np.array(plain(value), dtype)
    if not array.size:  # Lists do not show the sizes that follow a 0.
        shapes = (tuple(map(int, form[1:])) for form in forms)
        return array.reshape(
            next((s for s in shapes if s[: array.ndim] == array.shape), array.shape)
        )
    return array
