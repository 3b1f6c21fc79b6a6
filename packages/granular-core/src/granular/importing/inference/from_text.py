"""Infer a type from text that may spell numbers or booleans, as the cells of a CSV file do."""

import re
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bagfile import Ints
from granular.importing.formats._columns import (
    bytes_and_edges,
    from_bytes,
    from_integers,
    numbers,
    presence,
)
from granular.importing.inference.kinds import Cell, Kind, Value
from granular.importing.lossless import MAX_EXACT_INT, parse_number

_BOOLEANS = {"true", "True", "TRUE", "false", "False", "FALSE"}
_INT = re.compile(r"0|-?[1-9][0-9]{0,3999}")  # Python converts at most 4,300 digits.
_FLOAT = re.compile(r"-?(?:0|[1-9][0-9]*|(?=\.))(?:\.([0-9]+))?([eE][+-]?[0-9]{1,4})?")
_DOUBTFUL = re.compile(r"-0|nan|NaN|-?(?:inf|Inf|Infinity)|-?[1-9][0-9]{0,14}[eE][0-9]{1,2}")
_NUMBER_LIKE = re.compile(r"\s*[+-]?[0-9.,]*[0-9][0-9.,]*(?:[eE][+-]?[0-9]+)?\s*")
_GROUPED = re.compile(r"-?[1-9][0-9]{0,2}\.[0-9]{3}")
# The shapes whose digits decide their kind: near 2**53 or 2**63, or perhaps more than a double has.
_BORDERLINE = re.compile(
    r"-?(?:9[0-9]{15}|9[0-9]{18})$|-?(?=.*[.eE])(?:[0-9]{16}|[0.]*+(?:\.?[0-9]){18}|.*[eE].?[0-9]{3})"
)
_LEADING_ZEROS = 8  # How many of them a shape keeps.
_FEW_WORDS = 3
_LONGEST = 60  # A longer cell of digits and marks is a word.
# These say more about a cell that also has another kind.
_REMARKS = {Cell.PADDED, Cell.VERSION, Cell.GROUPED, Cell.FRACTION, Cell.PAST_INT64}
_REMARKS |= {Cell.ONE_DECIMAL, Cell.POINT_TEN}


def with_decimal_point(cell: str) -> str:
    """Respell text that has decimal commas. A point in it must then make it no number."""
    return cell.replace(".", "'").replace(",", ".")


def with_decimal_points(cells: Any) -> Any:
    """Do the same for an Arrow array."""
    return pc.replace_substring(pc.replace_substring(cells, ".", "'"), ",", ".")


def find_kinds(cells: Any, decimal_comma: bool) -> dict[Kind, int]:
    """Return the first row of each kind of cell in an Arrow array of strings."""
    found: dict[Kind, int] = {}
    rows = np.flatnonzero(present := presence(cells))
    if cells.null_count:
        found[Value.MISSING], cells = int(present.argmin()), cells.drop_null()
    if decimal_comma:
        cells = with_decimal_points(cells)
    content, edges = bytes_and_edges(cells)
    if len(blanks := np.flatnonzero(edges[1:] == edges[:-1])):
        found[Cell.BLANK] = int(rows[blanks[0]])
    elif len(rows) and _are_counts(content, edges):
        return found | {Cell.INT: int(rows[0])}
    words = set()
    for at, cell in _examples(cells):
        for kind in (kinds := _kinds(cell) if cell else []):
            found.setdefault(kind, int(rows[at]))
        if kinds == [Cell.WORD]:
            words.add(cell)
            if len(words) > _FEW_WORDS:
                return found | {Cell.MANY_WORDS: int(rows[at])}
    if Cell.PADDED in found and (version := _first_version(cells)) is not None:
        found[Cell.VERSION] = int(rows[version])
    if Cell.PADDED in found and (tens := numbers(pc.ends_with(cells, ".10"))).any():
        found[Cell.POINT_TEN] = int(rows[tens.argmax()])
    return found


def _are_counts(content: Any, edges: Ints) -> bool:
    """Recognize the commonest column in few steps: short integers with no sign or leading zero."""
    sizes = edges[1:] - edges[:-1]
    if sizes.max() > 15 or content.min() < ord("0") or content.max() > ord("9"):
        return False
    return not ((content[edges[:-1]] == ord("0")) & (sizes > 1)).any()


def _examples(cells: Any) -> Iterator[tuple[int, str]]:
    """Yield some cells with their places, in order, and among them the first of each kind."""
    yield from enumerate(cells[: _FEW_WORDS + 1].to_pylist())  # For prose, these are enough.
    if not len(cells):
        return
    shapes = _shapes(cells).dictionary_encode()
    which = numbers(shapes.indices)
    chosen = np.zeros(len(cells), bool)
    chosen[_firsts(which)] = True
    starts = pc.utf8_slice_codeunits(shapes.dictionary, 0, _LONGEST)  # A cell may be a book.
    singly = np.array([not _is_telling(shape) for shape in starts.to_pylist()])
    places = np.flatnonzero(chosen | singly[which])
    distinct = cells.take(from_integers(places)).dictionary_encode()
    places = places[_firsts(numbers(distinct.indices))]
    for start in range(0, len(places), 256):
        part = slice(start, start + 256)
        yield from zip(places[part].tolist(), distinct.dictionary[part].to_pylist(), strict=True)


def _is_telling(shape: str) -> bool:
    """Tell whether all cells of a shape are numbers of the same kinds."""
    return (
        bool(_NUMBER_LIKE.fullmatch(shape))
        and len(shape) < _LONGEST
        and not _BORDERLINE.match(shape)
    )


def _firsts(codes: Any) -> Ints:
    """Return where each code first occurs, of codes that are numbered in that order."""
    return np.flatnonzero(np.diff(np.maximum.accumulate(codes), prepend=-1))


def _shapes(cells: Any) -> Any:
    """Write 1 for each digit that tells nothing of a cell's kind, so that few shapes are left."""
    content, edges = bytes_and_edges(cells)
    shapes = content - (content - ord("0") < 10) * (content - ord("1"))
    filled = edges[1:] > edges[:-1]
    at, last = edges[:-1][filled], edges[1:][filled] - 1
    shapes[last[content[last] == ord("0")]] = ord("0")
    for _ in range(_LEADING_ZEROS):
        letters = content[at]
        shapes[at[letters == ord("9")]] = ord("9")
        shapes[at[zeros := letters == ord("0")]] = ord("0")
        more = (zeros | (letters == ord("-")) | (letters == ord("."))) & (at < last)
        if not more.any():
            break
        at, last = at[more] + 1, last[more]
    return from_bytes(shapes, edges, pa.large_string())


def _first_version(cells: Any) -> int | None:
    """Find `2.10` beside a cell such as `2.9`, or `2.50` beside `2.5`. No fixed format has both."""
    points = numbers(pc.find_substring(cells, "."))
    decimals = (numbers(pc.binary_length(cells)) - points)[points >= 0]
    if decimals.min() == decimals.max():
        return None
    places = np.flatnonzero(numbers(pc.ends_with(cells, "0")) & (points >= 0))
    short = cells.filter(pc.match_substring_regex(cells, r"\.[0-9]$"))
    padded = cells.take(from_integers(places))
    shorter = pc.utf8_slice_codeunits(padded, 0, -1)
    tenth = pc.replace_substring_regex(short, r"[0-9]$", "10")
    doubtful = numbers(pc.is_in(shorter, cells)) | numbers(pc.is_in(padded, tenth))
    return int(places[doubtful.argmax()]) if doubtful.any() else None


def _kinds(cell: str) -> list[Cell]:
    if _INT.fullmatch(cell):
        if len(cell) < 16 or abs(int(cell)) <= MAX_EXACT_INT:
            return [Cell.INT]
        return [Cell.BIG_INT] if -(2**63) <= int(cell) < 2**63 else [Cell.BIG_INT, Cell.PAST_INT64]
    if cell in _BOOLEANS:
        return [Cell.BOOL]
    if _DOUBTFUL.fullmatch(cell):
        return [Cell.DOUBTFUL]
    if match := _FLOAT.fullmatch(cell):
        fraction, exponent = match.groups()
        if fraction or (exponent and match.start(2) > cell.startswith("-")):  # `e5` is a word.
            if type(parse_number(cell)) is not float:
                return [Cell.LONG_FLOAT]
            padded = not exponent and len(fraction) > 1 and fraction[-1] == "0"
            kinds = [Cell.FLOAT, Cell.GROUPED if _GROUPED.fullmatch(cell) else Cell.FRACTION]
            if not exponent and len(fraction) == 1:
                kinds.append(Cell.ONE_DECIMAL)
            return [*kinds, Cell.PADDED] if padded else kinds
    return [
        Cell.NUMBER_LIKE if len(cell) < _LONGEST and _NUMBER_LIKE.fullmatch(cell) else Cell.WORD
    ]


def choose_type(kinds: Collection[Kind]) -> tuple[str, Cell | None]:
    """Return the type for these kinds of cell, and the kind that keeps numbers as text, if any."""
    found = set(kinds) - _REMARKS - {Cell.BLANK}
    if found == {Cell.BOOL}:
        return "bool", None
    if found and found <= {Cell.INT, Cell.BIG_INT}:
        return "int", None
    if Cell.FLOAT in found and found <= {Cell.INT, Cell.FLOAT, Cell.DOUBTFUL}:
        return "float", None
    if Cell.MANY_WORDS in found or found <= {Cell.WORD, Cell.BOOL, Cell.DOUBTFUL}:
        return "utf8", None
    suspects = Cell.WORD, Cell.NUMBER_LIKE, Cell.BOOL, Cell.LONG_FLOAT, Cell.BIG_INT, Cell.DOUBTFUL
    return "utf8", next(kind for kind in suspects if kind in found)


def fits(kinds: Collection[Kind], type_name: str) -> bool:
    """Tell whether cells of these kinds are all plainly of a type of numbers or booleans."""
    held = {"bool": {Cell.BOOL}, "float": {Cell.INT, Cell.FLOAT}}
    return set(kinds) - _REMARKS <= held.get(type_name, {Cell.INT, Cell.BIG_INT})
