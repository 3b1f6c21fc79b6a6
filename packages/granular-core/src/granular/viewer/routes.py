"""What the page asks for. Outside a query, a key is named by its position in the spec."""

import importlib.resources
import re
from collections.abc import Mapping
from contextlib import ExitStack
from functools import cache, lru_cache, partial
from http import HTTPStatus
from typing import Any

from granular import preview
from granular.codecs import ByteRange, StoredValue, media_type
from granular.datasets import Reader
from granular.interchange.table import in_column_order
from granular.utils import size_text
from granular.viewer.fields import Field
from granular.viewer.query import QueryError, parse
from granular.viewer.scan import Scan
from granular.viewer.server import RefusedError, Reply
from granular.viewer.summary import summary

_MAX_CELLS, _FIRST_ITEMS = 100, 12
_KEPT_SCANS = 4
_SCRIPTS = "page", "query", "headings", "cells", "strip", "zoom", "shared"
_OPEN_RANGE = 2 << 20
_STATIC = {
    "": ("index.html", "text/html; charset=utf-8"),
    "style.css": ("style.css", "text/css; charset=utf-8"),
    **{f"{name}.js": (f"{name}.js", "text/javascript") for name in _SCRIPTS},
    "icon.svg": ("icon.svg", "image/svg+xml"),
}


class Routes:
    """Answers the requests about one dataset. `facts` are what its reader cannot tell."""

    def __init__(self, reader: Reader, facts: Mapping[str, Any]) -> None:
        self._reader, self._facts, self._attrs = reader, facts, reader.attrs
        self._fields = {key: Field(reader, key, self._attrs) for key in reader.spec}
        self._summary = cache(summary)
        # A scan works only while it is asked for, so one that a page has left costs no time.
        self._scan = lru_cache(_KEPT_SCANS)(
            lambda text: Scan(parse(text, self._fields), len(reader))
        )

    def close(self) -> None:
        self._scan.cache_clear()

    def answer(self, route: str, query: Mapping[str, str], stack: ExitStack) -> Reply:
        if route in _STATIC:
            name, content_type = _STATIC[route]
            file = importlib.resources.files("granular.viewer") / "static" / name
            return Reply(ByteRange.held(file.read_bytes()), content_type)
        if route == "dataset":
            return Reply.json(self._dataset())
        if route == "matches":
            return Reply.json(self._matches(query))
        if route not in ("cells", "summary", "value", "file", "converted"):
            raise RefusedError(HTTPStatus.NOT_FOUND, "There is no such page.")
        reader, number = self._reader, partial(_number, query)
        key = list(self._fields)[number("key", len(self._fields))]
        if route == "summary":
            return Reply.json(self._summary(self._fields[key]))
        stored = stack.enter_context(reader.stored(key))
        if route == "cells":  # Each of the `rows`, with `items` of each sequence from `item`.
            rows = query.get("rows", "").split(",", _MAX_CELLS - 1)
            item = number("item", 2**63, 0)
            items = slice(item, item + number("items", _MAX_CELLS + 1, _FIRST_ITEMS))
            finds = [
                partial(stored.find, _number({"row": r}, "row", len(reader)), key) for r in rows
            ]
            return Reply.json([preview.describe(find, items) for find in finds])
        value = stored.find(number("row", len(reader)), key)
        if not isinstance(value, StoredValue):
            value = value.at(number("item", value.length))
        if value.content is None:
            raise RefusedError(HTTPStatus.NOT_FOUND, "The value is missing.")
        if route == "value":
            return Reply.json(preview.describe_value(value, fully=True))
        return (_file if route == "file" else _converted)(value, value.content)

    def _dataset(self) -> dict[str, Any]:
        reader, spec = self._reader, self._reader.spec
        places = {name: key for key, name in enumerate(spec)}
        keys = [
            {"key": places[f.key], "name": f.key, "type": f.type, "classes": f.classes}
            for f in map(self._fields.__getitem__, in_column_order(spec, self._attrs))
        ]
        size, shards = size_text(reader.size), getattr(reader, "shards", None)
        return dict(self._facts, length=len(reader), size=size, shards=shards, keys=keys)

    def _matches(self, query: Mapping[str, str]) -> dict[str, Any]:
        """Scan for a moment more, and give `count` of the results so far, from the `first`."""
        first = _number(query, "first", 2**62, 0)
        page = range(first, first + _number(query, "count", _MAX_CELLS + 1, _MAX_CELLS))
        try:
            return self._scan(query.get("query", "")).advance(page)
        except QueryError as error:
            raise RefusedError(HTTPStatus.BAD_REQUEST, str(error)) from None
        except Exception:
            self._scan.cache_clear()  # A failed scan cannot go on, so the next starts over.
            raise


def _number(query: Mapping[str, str], name: str, limit: int, default: int | None = None) -> int:
    text = query.get(name, str(default))
    if not re.fullmatch(r"[0-9]{1,19}", text) or int(text) >= limit:
        raise RefusedError(HTTPStatus.BAD_REQUEST, f"{name} must be a whole number below {limit}.")
    return int(text)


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
