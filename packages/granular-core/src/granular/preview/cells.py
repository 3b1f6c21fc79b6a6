"""Describe stored values as cells: plain text, which a page or a notebook lays out.

A cell has a `kind`, and may have a `title`, a `text` and a `note`. `more` says that the text is
cut, `brief` that parts inside it are cut, and `read` how many bytes it cost. `blank` is the word to
show for a text that would look like nothing. Numbers are given as text, as JavaScript would round
them.
"""

import codecs
import json
import math
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bagfile import CorruptBagError
from granular.codecs import ByteRange, StoredItems, StoredValue
from granular.preview.media import media_kind
from granular.utils import size_text

Cell = dict[str, Any]


@dataclass(frozen=True)
class Detail:
    """How much of a value to read and to show.

    Attributes:
        whole: The most bytes that are decoded whole.
        head: The bytes that are read of a larger value.
        characters: The most text in a cell.
        numbers: The most elements of an array in a cell.
    """

    whole: int
    head: int
    characters: int
    numbers: int


MAX_DECODED = 1 << 28
"""The bytes of the largest value that is ever decoded or converted for a preview."""

BRIEF = Detail(whole=1 << 20, head=1 << 16, characters=400, numbers=8)
FULL = Detail(whole=MAX_DECODED, head=1 << 24, characters=1_000_000, numbers=10_000)

_INVISIBLE = re.compile(r"[\s\xad\u200b-\u200f\u2060]*")
_SHARED_BLOCK = (
    "A checksum covers a whole block of the file. All values in this block fail together, "
    "although some may be intact."
)


def error_text(error: Exception) -> str:
    """Return an error's message, or else its name."""
    return str(error)[:2000] or type(error).__name__


def describe(find: Callable[[], StoredValue | StoredItems], items: slice = slice(0)) -> Cell:
    """Describe in brief what `find` locates, with some `items` if that is a sequence.

    A failure, even a plugin's, becomes a cell of the kind "error". A sequence's cell has fewer
    items than were asked for if they are large.
    """
    try:
        found = find()
        if isinstance(found, StoredValue):
            return describe_value(found)
    except Exception as error:
        cell = {"kind": "error", "text": error_text(error)}
        in_block = isinstance(error, CorruptBagError) and "the block at byte" in cell["text"]
        return cell | {"note": _SHARED_BLOCK} if in_block else cell
    cells, budget = [], BRIEF.whole
    for item in range(found.length)[items]:
        cells.append(describe(partial(found.at, item)))
        budget -= cells[-1].get("read", 0)
        if budget <= 0:
            break
    return {"kind": "sequence", "length": found.length, "items": cells}


def describe_value(value: StoredValue, fully: bool = False) -> Cell:
    """Describe one value or item: in brief, or with up to a million characters."""
    detail = FULL if fully else BRIEF
    if (content := value.content) is None:
        return {"kind": "missing"}
    if kind := media_kind(value):
        if kind == "image" and content.size > 32 * detail.whole:  # A browser fetches it whole.
            return {"kind": "large", "title": kind, "note": size_text(content.size), "more": True}
        cell: Cell = {"kind": kind, "note": size_text(content.size)}
        return cell | {"convert": True} if value.base == "mask" else cell
    size = content.size
    if value.base == "zarr" and (header := value.array_header()):  # It is compressed.
        size = max(size, math.prod(header.shape) * header.dtype.itemsize)
    if size > (detail.head if value.base in ("utf8", "bytes") else detail.whole):
        return _of_head(value, content, detail) | {"more": True, "read": detail.head}
    return _of_value(value.decode(), detail) | {"read": content.size}


def _of_head(value: StoredValue, content: ByteRange, detail: Detail) -> Cell:
    """Describe a large value from its first bytes, if its type allows."""
    note = {"note": size_text(content.size)}
    if value.base == "utf8":  # The head may end inside a character.
        text = codecs.getincrementaldecoder("utf-8")().decode(content.read(0, detail.head))
        return _clipped("text", iter([text]), detail) | note
    if value.base == "bytes":
        return _of_value(content.read(0, detail.head), detail) | note
    if not (header := value.array_header()):
        return {"kind": "large", **note}
    dtype, shape, start = header
    if start is None:  # Its elements lie in chunks.
        decoded = size_text(math.prod(shape) * dtype.itemsize)
        return {"kind": "large", "title": _title(dtype, shape), "note": decoded}
    head = content.read(start, start + detail.head - detail.head % dtype.itemsize)
    return _of_array(np.frombuffer(head, dtype), shape, detail)


def _of_value(value: Any, detail: Detail) -> Cell:
    if value is None:
        return {"kind": "missing"}
    if isinstance(value, np.ndarray):
        return _of_array(value, value.shape, detail)
    if isinstance(value, str):
        cell = _clipped("text", iter([value]), detail)
        if _INVISIBLE.fullmatch(value):
            cell["blank"] = "blank" if value else "empty"
        if cell["more"] or cell.get("blank") == "blank":
            cell["note"] = f"{len(value):,} character{'s' if value[1:] else ''}"
        return cell
    if isinstance(value, bytes):
        shown = value[: 4 * detail.numbers]
        more, note = len(shown) < len(value), size_text(len(value))
        return {"kind": "code", "text": shown.hex(" "), "more": more, "note": note}
    kind = "number" if isinstance(value, int | float | np.number | np.bool_) else "code"
    cell = _clipped(kind, _pieces(value, "", detail), detail)
    return cell | {"brief": "…" in cell["text"]}


def _clipped(kind: str, pieces: Iterator[str], detail: Detail) -> Cell:
    kept, room = [], detail.characters
    for piece in pieces:
        kept.append(piece[:room])
        if (room := room - len(piece)) < 0:
            break
    return {"kind": kind, "text": "".join(kept), "more": room < 0}


def _title(dtype: np.dtype[Any], shape: tuple[int, ...]) -> str:
    return f"{dtype} {list(shape)}"


def _of_array(values: NDArray[Any], shape: tuple[int, ...], detail: Detail) -> Cell:
    """Summarise an array, of which `values` may be only the start."""
    flat, notes = values.reshape(-1), []
    if flat.size and flat.dtype.kind in "biufmM":
        if not np.isnan(low := np.fmin.reduce(flat)):
            notes.append(f"{_element(low, detail)} to {_element(np.fmax.reduce(flat), detail)}")
        if flat.dtype.kind in "fmM" and (lacking := np.count_nonzero(np.isnan(flat))):
            notes.append(f"{lacking:,} {'NaN' if flat.dtype.kind == 'f' else 'NaT'}")
    only_start = flat.size < math.prod(shape)
    note = ", ".join(notes) + (f" in the first {flat.size:,}" if only_start and notes else "")
    shown = flat[: detail.numbers]
    # In full, the last axis makes the lines.
    line = values.shape[-1] if detail is FULL and values.ndim > 1 else len(shown)
    pieces = (
        ("" if not at else ", " if at % line else "\n") + _element(item, detail)
        for at, item in enumerate(shown)
    )
    cell = _clipped("array", pieces, detail)
    more = cell["more"] or only_start or len(shown) < flat.size
    cell["brief"] = "…" in cell["text"] + note
    return cell | {"title": _title(flat.dtype, shape), "note": note, "more": more}


def _element(item: Any, detail: Detail) -> str:
    """Write one value of an array. In brief, a float's digits are cut, and marked so."""
    if isinstance(item, np.str_ | np.bytes_):
        return repr(item.item())
    return str(item) if detail is FULL else re.sub(r"(\.0*[1-9]\d{3})\d{2,}", r"\1…", str(item))


def _is_block(value: Any) -> bool:
    """Tell whether a nested value takes lines of its own."""
    if isinstance(value, list):
        return any(isinstance(item, Mapping | list | np.ndarray) for item in value)
    return isinstance(value, Mapping) and bool(value)


def _pieces(value: Any, indent: str, detail: Detail) -> Iterator[str]:
    """Write a nested value as indented text, a piece at a time so that the reader can stop."""
    if _is_block(value):
        named = isinstance(value, Mapping)
        for at, item in enumerate(value):
            yield f"\n{indent}" if at else ""
            if named:
                bare = isinstance(item, str) and item.isidentifier()
                yield from [item] if bare else _pieces(item, indent, detail)
                item = value[item]
            yield "- " if not named else f":\n{indent}  " if _is_block(item) else ": "
            yield from _pieces(item, indent + "  ", detail)
    elif isinstance(value, list):
        yield "["
        for at, item in enumerate(value):
            yield ", " if at else ""
            yield from _pieces(item, indent, detail)
        yield "]"
    elif isinstance(value, np.ndarray):
        cell = _of_array(value.reshape(-1), value.shape, detail)
        yield f"{cell['title']} ({cell['note']}): " if cell["note"] else f"{cell['title']}: "
        yield cell["text"] + (", …" if cell["more"] else "")
    elif isinstance(value, str):
        yield json.dumps(value[: detail.characters], ensure_ascii=False)
    elif isinstance(value, bytes):
        yield repr(value[: detail.characters])
    elif isinstance(value, int) and value.bit_length() > 14_000:  # Past what `str` will convert.
        yield hex(value)
    else:
        yield str(value)
