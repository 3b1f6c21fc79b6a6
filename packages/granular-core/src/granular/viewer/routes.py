"""What the page asks for. A key is named by its position in the spec, so no address holds text."""

import importlib.resources
import re
from dataclasses import dataclass
from functools import partial
from http import HTTPStatus

from granular import preview
from granular.codecs import ByteRange, StoredValue, media_type
from granular.datasets import Reader, StoredDataset
from granular.utils import size_text
from granular.viewer.server import RefusedError, Reply, Request

_MAX_CELLS, _FIRST_ITEMS = 100, 12
_SAMPLE_ROWS, _SAMPLE_BYTES, _BINS = 1000, 8 << 20, 12
_OPEN_RANGE_BYTES = 2 << 20
_STATIC = {
    "": ("index.html", "text/html; charset=utf-8"),
    "style.css": ("style.css", "text/css; charset=utf-8"),
    **{f"{name}.js": (f"{name}.js", "text/javascript") for name in ("page", "cells", "shared")},
    "icon.svg": ("icon.svg", "image/svg+xml"),
}


@dataclass(frozen=True)
class Routes:
    """The answers about one dataset, which has a `name` and may have an `unfinished` notice."""

    reader: Reader
    name: str
    unfinished: str | None

    def answer(self, request: Request) -> Reply:
        if request.route in _STATIC:
            name, content_type = _STATIC[request.route]
            file = importlib.resources.files("granular.viewer") / "static" / name
            return Reply(ByteRange.held(file.read_bytes()), content_type)
        route = {
            "dataset": self._dataset,
            "cells": self._cells,
            "lengths": self._lengths,
            "value": self._value,
            "file": self._file,
            "converted": self._converted,
        }.get(request.route)
        if route is None:
            raise RefusedError(HTTPStatus.NOT_FOUND, "There is no such page.")
        return route(request)

    def _dataset(self, _: Request) -> Reply:
        facts = {
            "name": self.name,
            "unfinished": self.unfinished,
            "length": len(self.reader),
            "size": size_text(self.reader.size),
            "shards": getattr(self.reader, "shards", None),
            "spec": list(self.reader.spec.items()),
        }
        return Reply.json(facts)

    def _cells(self, request: Request) -> Reply:
        """Describe `rows` datapoints from `row`, with `items` of each sequence from `item`."""
        stored, key = self._open_key(request)
        row = _number(request, "row", len(self.reader))
        rows = range(len(self.reader))[row : row + _number(request, "rows", _MAX_CELLS + 1, 1)]
        item = _number(request, "item", 2**63, 0)
        items = slice(item, item + _number(request, "items", _MAX_CELLS + 1, _FIRST_ITEMS))
        return Reply.json([preview.describe(partial(stored.find, r, key), items) for r in rows])

    def _lengths(self, request: Request) -> Reply:
        stored, key = self._open_key(request)
        return Reply.json(stored.lengths(key, _SAMPLE_ROWS, _SAMPLE_BYTES).histogram(_BINS))

    def _value(self, request: Request) -> Reply:
        return Reply.json(preview.describe_fully(self._find(request)[0]))

    def _file(self, request: Request) -> Reply:
        """Send a value's bytes. Unless they are surely media, a browser may only download them."""
        value, content = self._find(request)
        if preview.media_kind(value) and (content_type := media_type(content.read(0, 16))):
            reply = Reply(content, content_type)
        else:
            download = {"Content-Disposition": "attachment"}
            reply = Reply(content, "application/octet-stream", headers=download)
        return reply.ranged(request.range, _OPEN_RANGE_BYTES)

    def _converted(self, request: Request) -> Reply:
        """Send media that the browser has refused, in a format that all browsers read."""
        value, content = self._find(request)
        if not (kind := preview.media_kind(value)):
            raise RefusedError(HTTPStatus.BAD_REQUEST, "The value is no image, sound or video.")
        if content.size > preview.MAX_DECODED:
            message = f"At {size_text(content.size)}, it is too large to convert."
            raise RefusedError(HTTPStatus.UNPROCESSABLE_ENTITY, message)
        file = preview.convert_media(value)
        reply = Reply(ByteRange.held(file), "audio/wav" if kind == "audio" else "image/png")
        return reply.ranged(request.range, len(file))  # Each further request would convert again.

    def _open_key(self, request: Request) -> tuple[StoredDataset, str]:
        keys = list(self.reader.spec)
        key = keys[_number(request, "key", len(keys))]
        return request.resources.enter_context(self.reader.stored(key)), key

    def _find(self, request: Request) -> tuple[StoredValue, ByteRange]:
        """Locate the value of `key` in `row`, or its `item` if that is a sequence."""
        stored, key = self._open_key(request)
        found = stored.find(_number(request, "row", len(self.reader)), key)
        if not isinstance(found, StoredValue):
            found = found.at(_number(request, "item", found.length))
        if found.content is None:
            raise RefusedError(HTTPStatus.NOT_FOUND, "The value is missing.")
        return found, found.content


def _number(request: Request, name: str, limit: int, default: int | None = None) -> int:
    text = request.query.get(name, str(default))
    if not re.fullmatch(r"[0-9]{1,19}", text) or int(text) >= limit:
        raise RefusedError(HTTPStatus.BAD_REQUEST, f"{name} must be a whole number below {limit}.")
    return int(text)
