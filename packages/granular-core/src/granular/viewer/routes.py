"""What the page asks for. A key is named by its position in the spec, so no address holds text."""

import importlib.resources
import re
from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from http import HTTPStatus
from typing import Any

from granular import preview
from granular.codecs import ByteRange, StoredValue, media_type
from granular.datasets import Reader
from granular.utils import size_text
from granular.viewer.server import RefusedError, Reply

_MAX_CELLS, _FIRST_ITEMS = 100, 12
_SAMPLE_ROWS, _SAMPLE_BYTES, _BINS = 1000, 8 << 20, 12
_OPEN_RANGE = 2 << 20
_STATIC = {
    "": ("index.html", "text/html; charset=utf-8"),
    "style.css": ("style.css", "text/css; charset=utf-8"),
    **{f"{name}.js": (f"{name}.js", "text/javascript") for name in ("page", "cells", "shared")},
    "icon.svg": ("icon.svg", "image/svg+xml"),
}


def answer(
    reader: Reader, facts: Mapping[str, Any], route: str, query: Mapping[str, str], stack: ExitStack
) -> Reply:
    """Answer a request about a dataset. `facts` are what its reader cannot tell."""
    if route in _STATIC:
        name, content_type = _STATIC[route]
        file = importlib.resources.files("granular.viewer") / "static" / name
        return Reply(ByteRange.held(file.read_bytes()), content_type)
    if route == "dataset":
        size, shards = size_text(reader.size), getattr(reader, "shards", None)
        spec = list(reader.spec.items())
        return Reply.json(dict(facts, length=len(reader), size=size, shards=shards, spec=spec))
    if route not in ("cells", "lengths", "value", "file", "converted"):
        raise RefusedError(HTTPStatus.NOT_FOUND, "There is no such page.")

    def number(name: str, limit: int, default: int | None = None) -> int:
        text = query.get(name, str(default))
        if not re.fullmatch(r"[0-9]{1,19}", text) or int(text) >= limit:
            message = f"{name} must be a whole number below {limit}."
            raise RefusedError(HTTPStatus.BAD_REQUEST, message)
        return int(text)

    key = list(reader.spec)[number("key", len(reader.spec))]
    stored = stack.enter_context(reader.stored(key))
    if route == "lengths":
        return Reply.json(stored.lengths(key, _SAMPLE_ROWS, _SAMPLE_BYTES).histogram(_BINS))
    row = number("row", len(reader))
    if route == "cells":  # `rows` datapoints from `row`, with `items` of each sequence from `item`.
        rows = range(len(reader))[row : row + number("rows", _MAX_CELLS + 1, 1)]
        item = number("item", 2**63, 0)
        items = slice(item, item + number("items", _MAX_CELLS + 1, _FIRST_ITEMS))
        return Reply.json([preview.describe(partial(stored.find, r, key), items) for r in rows])
    value = stored.find(row, key)
    if not isinstance(value, StoredValue):
        value = value.at(number("item", value.length))
    if value.content is None:
        raise RefusedError(HTTPStatus.NOT_FOUND, "The value is missing.")
    if route == "value":
        return Reply.json(preview.describe_value(value, fully=True))
    return (_file if route == "file" else _converted)(value, value.content)


def _file(value: StoredValue, content: ByteRange) -> Reply:
    """Send a value's bytes. Unless they are surely media, a browser may only download them."""
    if preview.media_kind(value) and (content_type := media_type(content.read(0, 16))):
        return Reply(content, content_type, open_range=_OPEN_RANGE)
    download = {"Content-Disposition": "attachment"}
    return Reply(content, "application/octet-stream", headers=download, open_range=_OPEN_RANGE)


def _converted(value: StoredValue, content: ByteRange) -> Reply:
    """Send media that the browser has refused, in a format that all browsers read."""
    if not (kind := preview.media_kind(value)):
        raise RefusedError(HTTPStatus.BAD_REQUEST, "The value is no image, sound or video.")
    if content.size > preview.MAX_DECODED:
        message = f"At {size_text(content.size)}, it is too large to convert."
        raise RefusedError(HTTPStatus.UNPROCESSABLE_ENTITY, message)
    file = ByteRange.held(preview.convert_media(value))
    # An open range gets all of it, since each further request would convert again.
    return Reply(file, "audio/wav" if kind == "audio" else "image/png", open_range=file.size)
