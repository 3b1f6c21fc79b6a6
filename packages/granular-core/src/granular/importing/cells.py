"""Text that may spell numbers or booleans, as the cells of a CSV file do."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from granular.importing.literals import EXACT, number, rounded

BOOLEANS = {
    spell(word): word == "true"
    for word in ("true", "false")
    for spell in (str.lower, str.upper, str.title)
}
_WHOLE = r"(?:0|-?[1-9][0-9]{0,3999})"  # Python converts at most 4,300 digits.
_INT = re.compile(_WHOLE)
_FLOAT = re.compile(r"-?(?:0|[1-9][0-9]*|(?=\.))(?:\.([0-9]+))?([eE][+-]?[0-9]{1,4})?")
# Floats beside other floats, but as likely a name or an id anywhere else.
_DOUBTFUL = re.compile(r"-0|nan|NaN|-?(?:inf|Inf|Infinity)|-?[1-9][0-9]{0,14}[eE][0-9]{1,2}")
_LOOSE = re.compile(r"\s*[+-]?[0-9.,]*[0-9][0-9.,]*(?:[eE][+-]?[0-9]+)?\s*")
# Whole columns of the commonest cells, joined by line breaks.
_SMALL_INTS = re.compile(r"(?:(?:0|-?[1-9][0-9]{0,14})\n)*+")
_DECIMALS = re.compile(r"(?:-?(?:0|[1-9][0-9]{0,14})\.[0-9]++\n)*+")
_PADDED = re.compile(r"0\n(?<!\.0\n)")


@dataclass(frozen=True)
class Spelling:
    """How the user says that the source spells missing values and decimals."""

    missing: tuple[str, ...] = ()
    decimal: str = "."

    def blanked(self, cells: Sequence[Any]) -> Sequence[Any]:
        """Return the cells, with None for those that spell a missing value."""
        if not self.missing:
            return cells
        missing = self.missing
        return [None if type(cell) is str and cell in missing else cell for cell in cells]

    def pointed(self, cell: str) -> str:
        """Return a cell with a decimal point. With decimal commas, a point makes it no number."""
        return cell if self.decimal == "." else cell.replace(".", "'").replace(",", ".")

    def kinds(self, cells: Sequence[str | None]) -> dict[str, int]:
        """Return the first row of each kind of cell."""
        unique = dict.fromkeys(cells)
        samples: dict[str, str | None] = {}
        for kind, cell in ("none", None), ("cell blank", ""):
            if cell in unique:
                samples[kind] = cell
                del unique[cell]
        texts: list[Any] = list(unique)
        joined = self.pointed("\n".join(texts) + "\n")
        plain = joined.count("\n") == len(texts)
        if plain and _SMALL_INTS.fullmatch(joined):
            texts = texts[:1]
        elif plain and _DECIMALS.fullmatch(joined):
            # Look at the first cell, the first that ends in a zero, and any with many digits.
            padded = _PADDED.search(joined)
            firsts = {0, joined.count("\n", 0, padded.start()) if padded else 0}
            longs = [at for at, t in enumerate(texts) if len(t) > 18 and _is_long(t, self.decimal)]
            texts = [texts[at] for at in sorted(firsts.union(longs))]
        words = 0
        for cell in texts:
            found = _kinds(self.pointed(cell))
            for kind in found:
                samples.setdefault(kind, cell)
            words += found[0] == "cell word"
            if words > 3:  # The column is text, and not numbers with a few marks among them.
                samples["cell words"] = cell
                break
        return {kind: cells.index(cell) for kind, cell in samples.items()}

    def parser(self, base: str, forced: bool) -> Callable[[str], Any] | None:
        """Return what reads a cell as a number or boolean type, or None for other types."""
        if base in ("int", "i64", "u64"):
            return _to_int if forced else int
        if base == "float":
            read = _to_float if forced else float
            return read if self.decimal == "." else lambda cell: read(self.pointed(cell))
        return _to_bool if base == "bool" else None


def _is_long(cell: str, mark: str) -> bool:
    return len(cell) > 200 or len(cell.replace(mark, "").strip("-0")) > 17


def _kinds(cell: str) -> list[str]:
    if _INT.fullmatch(cell):
        return ["cell int" if len(cell) < 16 or abs(int(cell)) <= EXACT else "cell big"]
    if cell in BOOLEANS:
        return ["cell bool"]
    if _DOUBTFUL.fullmatch(cell):
        return ["cell doubtful"]
    match = _FLOAT.fullmatch(cell)
    if match and (match[1] or (match[2] and match.start(2) > cell.startswith("-"))):
        if type(number(cell)) is not float:
            return ["cell long"]
        if match[2]:
            return ["cell float"]
        padded = len(match[1]) > 1 and cell[-1] == "0"
        return ["cell float", *["cell padded"] * padded]
    return ["cell loose" if len(cell) < 60 and _LOOSE.fullmatch(cell) else "cell word"]


def choose(kinds: Sequence[str]) -> tuple[str, str | None]:
    """Return the type for these kinds of cell, and the kind that keeps numbers as text, if any."""
    found = {kind.removeprefix("cell ") for kind in kinds} - {"blank", "padded"}
    if found == {"bool"}:
        return "bool", None
    if found and found <= {"int", "big"}:
        return "int", None
    if "float" in found and found <= {"int", "float", "doubtful"}:
        return "float", None
    if "words" in found or not found - {"word", "bool", "doubtful"}:
        return "utf8", None
    order = ["word", "loose", "bool", "long", "big", "doubtful"]
    return "utf8", next(f"cell {kind}" for kind in order if kind in found)


def _to_int(cell: str) -> int:
    if not (match := re.fullmatch(r"\s*([+-]?[0-9]+)(?:\.0{1,2})?\s*", cell)):
        raise ValueError("It is not an integer.")
    return int(match[1])


def _to_float(cell: str) -> float | int:
    if re.fullmatch(r"\s*[+-]?0*[1-9][0-9]*\s*", cell):
        return int(cell)  # The codec refuses one that a double does not hold.
    try:
        value = number(cell.replace("_", "'").strip())
    except ValueError:
        raise ValueError("It is not a number.") from None
    return rounded(value)


def _to_bool(cell: str) -> bool:
    word = cell.strip().lower()
    if word not in ("true", "false", "1", "0", "yes", "no", "t", "f"):
        raise ValueError("It is none of true, false, t, f, yes, no, 1 and 0.")
    return word in ("true", "1", "yes", "t")
