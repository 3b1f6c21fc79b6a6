"""Infer a type from text that may spell numbers or booleans, as the cells of a CSV file do."""

import re
from collections.abc import Collection, Sequence
from typing import Any

from granular.importing.inference.kinds import Cell, Kind, Value
from granular.importing.lossless import MAX_EXACT_INT, parse_number

_BOOLEANS = {"true", "True", "TRUE", "false", "False", "FALSE"}
_INT = re.compile(r"0|-?[1-9][0-9]{0,3999}")  # Python converts at most 4,300 digits.
_FLOAT = re.compile(r"-?(?:0|[1-9][0-9]*|(?=\.))(?:\.([0-9]+))?([eE][+-]?[0-9]{1,4})?")
_DOUBTFUL = re.compile(r"-0|nan|NaN|-?(?:inf|Inf|Infinity)|-?[1-9][0-9]{0,14}[eE][0-9]{1,2}")
_NUMBER_LIKE = re.compile(r"\s*[+-]?[0-9.,]*[0-9][0-9.,]*(?:[eE][+-]?[0-9]+)?\s*")
# Whole columns of the commonest cells, joined by line breaks.
_SMALL_INTS = re.compile(r"(?:(?:0|-?[1-9][0-9]{0,14})\n)*+")
_DECIMALS = re.compile(r"(?:-?(?:0|[1-9][0-9]{0,14})\.[0-9]++\n)*+")
_GROUPED = re.compile(r"-?[1-9][0-9]{0,2}\.[0-9]{3}")
_NOT_GROUPED = re.compile(rf"^(?!{_GROUPED.pattern}$).", re.MULTILINE)
_PADDED = re.compile(r"0\n(?<!\.0\n)")


def with_decimal_point(cell: str) -> str:
    """Respell text that has decimal commas. A point in it must then make it no number."""
    return cell.replace(".", "'").replace(",", ".")


def find_kinds(cells: Sequence[str | None], decimal_comma: bool) -> dict[Kind, int]:
    """Return the first row of each kind of cell."""
    unique: dict[Any, None] = dict.fromkeys(cells)
    examples: dict[Kind, str | None] = {}
    for kind, empty in (Value.MISSING, None), (Cell.BLANK, ""):
        if empty in unique:
            examples[kind] = empty
            del unique[empty]
    words = 0
    for cell in _representatives(list(unique), decimal_comma):
        kinds = _kinds(with_decimal_point(cell) if decimal_comma else cell)
        for kind in kinds:
            examples.setdefault(kind, cell)
        words += kinds[0] is Cell.WORD
        if words > 3:
            examples[Cell.MANY_WORDS] = cell
            break
    for cell in unique if Cell.PADDED in examples else ():
        if cell.endswith(".10") and (cell[:-1] in unique or f"{cell[:-2]}9" in unique):
            examples.setdefault(Cell.VERSION, cell)
    return {kind: cells.index(cell) for kind, cell in examples.items()}


def _representatives(cells: list[str], decimal_comma: bool) -> list[str]:
    """Return cells that include the first of each kind. For plain numbers, those are few."""
    joined = "\n".join(cells) + "\n"
    if decimal_comma:
        joined = with_decimal_point(joined)
    if joined.count("\n") != len(cells):
        return cells
    if _SMALL_INTS.fullmatch(joined):
        return cells[:1]
    if not _DECIMALS.fullmatch(joined):
        return cells
    # Take the first cell, the first that ends in a zero, the first fraction, and any long ones.
    matches = filter(None, (_PADDED.search(joined), _NOT_GROUPED.search(joined)))
    firsts = {0, *(joined.count("\n", 0, match.start()) for match in matches)}
    longs = [at for at, cell in enumerate(cells) if len(cell) > 18 and _has_many_digits(cell)]
    return [cells[at] for at in sorted(firsts.union(longs))]


def _has_many_digits(cell: str) -> bool:
    return len(cell) > 200 or len(cell.replace(".", "").replace(",", "").strip("-0")) > 17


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
            return [*kinds, Cell.PADDED] if padded else kinds
    return [Cell.NUMBER_LIKE if len(cell) < 60 and _NUMBER_LIKE.fullmatch(cell) else Cell.WORD]


def choose_type(kinds: Collection[Kind]) -> tuple[str, Cell | None]:
    """Return the type for these kinds of cell, and the kind that keeps numbers as text, if any."""
    found = set(kinds) - {
        Cell.BLANK,
        Cell.PADDED,
        Cell.VERSION,
        Cell.GROUPED,
        Cell.FRACTION,
        Cell.PAST_INT64,
    }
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
