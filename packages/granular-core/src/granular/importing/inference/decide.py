"""Decide a column's type from all that was seen of it, and tell the user what may surprise."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from granular.importing import naming
from granular.importing.importer import ColumnName
from granular.importing.inference import from_text, from_values
from granular.importing.inference.kinds import Cell, Kind, ListOf, Value
from granular.importing.plan import ColumnPlan, split_dtype

# These match an example's value, which is in quotes.
_DECIMAL_COMMA = re.compile(r"'-?[0-9]+,[0-9]+'")
_GROUPED = re.compile(r"'-?[1-9][0-9]{0,2}(?:[.,][0-9]{3})+(?:[.,][0-9]+)?'")
_THOUSANDS = re.compile(r"'-?[1-9][0-9]{0,2}\.[0-9]{3}'")

# Where files declare different types for a column: each type that holds several others.
_WIDER = {
    "int": {"int", "i64", "u64"},
    "float": {"int", "i64", "u64", "float"},
    "image": {"image", "jpg", "png", "webp"},
    "audio": {"audio", "wav", "flac"},
    "video": {"video", "mp4", "webm"},
    "tree": {"tree", "msgpack", "array"},
}


class Example(NamedTuple):
    """The first value of a kind, for messages: its place in the source, and its repr."""

    where: str
    value: str


@dataclass
class ColumnFacts:
    """What the first pass saw of one column, in all chunks."""

    rows: int = 0  # Of the chunks that have the column.
    has_missing: bool = False
    kinds: dict[Kind, Example] = field(default_factory=dict)
    declared_types: dict[str, str] = field(default_factory=dict)  # Each with its first file.

    @property
    def is_blank(self) -> bool:
        """Whether it has neither a type nor a value."""
        return not self.declared_types and self.kinds.keys() <= {Cell.BLANK}


def plan_column(
    name: ColumnName, key: str, facts: ColumnFacts, chosen: str | None, notes: list[str]
) -> ColumnPlan:
    """Take the type that the user chose, or that the files declare, or else infer one."""
    kinds, declared, dtype = facts.kinds, facts.declared_types, None
    if chosen:
        type_name, dtype = split_dtype(chosen)
    elif declared:
        type_name = _widen(name, key, declared)
    elif all(isinstance(kind, Cell) for kind in kinds):
        type_name = _infer_from_text(key, kinds, notes)
    else:
        type_name = _infer_from_values(name, key, kinds, notes)
    column = ColumnPlan(name, key, type_name, bool(chosen), dtype)
    if type_name.startswith("array") and not declared and (form := from_values.array_form(kinds)):
        column = column._replace(dtype=dtype or form.dtype, rank=form.rank)
    optional = (
        facts.has_missing
        or any(each.endswith("?") for each in declared)
        or (Cell.BLANK in kinds and not column.holds_text)
    )
    return column._replace(type=type_name.removesuffix("?") + "?") if optional else column


def _widen(name: ColumnName, key: str, declared: Mapping[str, str]) -> str:
    """Return the type that holds all those which the files declare."""
    types = {type_name.removesuffix("?"): where for type_name, where in declared.items()}
    if len(types) == 1:
        return next(iter(types))
    bases = {re.sub(r"\??(\[\])?$", "", type_name) for type_name in types}
    fitting = bases if len(bases) == 1 else [wide for wide in _WIDER if bases <= _WIDER[wide]]
    brackets = {"[]" if type_name.endswith("[]") else "" for type_name in types}
    if fitting and len(brackets) == 1:
        optional_items = any("?" in type_name for type_name in types)
        return next(iter(fitting)) + ("?" if optional_items else "") + brackets.pop()
    seen = ", but ".join(f"{type_name} in {where}" for type_name, where in types.items())
    raise ValueError(
        f"The column {naming.spelling(name)!r} is {seen}. Choose with --type {key}=TYPE, or leave "
        "it out with --keys."
    )


def _infer_from_text(key: str, kinds: Mapping[Kind, Example], notes: list[str]) -> str:
    type_name, culprit = from_text.choose_type(kinds)
    if culprit:
        where, value = kinds[culprit]
        if _DECIMAL_COMMA.fullmatch(value):
            remedy = "If that is a decimal comma, pass --decimal-comma."
        elif _GROUPED.fullmatch(value):  # `--type` would refuse it too.
            remedy = "For numbers, save the file without separators of thousands."
        elif culprit is Cell.WORD:
            remedy = f"If that marks a missing value, pass --missing {value}."
        else:
            remedy = f"For numbers, pass --type {key}=float or =int."
        notes.append(f"{key!r} stays text, since {where} has {value}. {remedy}")
    return type_name


def _infer_from_values(
    name: ColumnName, key: str, kinds: Mapping[Kind, Example], notes: list[str]
) -> str:
    type_name = from_values.choose_type(kinds)
    if type_name is None:
        where, value = next(kinds[kind] for kind in from_values.BEYOND_MSGPACK if kind in kinds)
        why = (
            "has half of a surrogate pair, which UTF-8 cannot hold. Repair it, or leave it out "
            "with --keys"
            if re.search(r"\\ud[89a-f]", value)
            else "does not fit one type with the rest of the column without a change. Pass "
            f"--type {key}=utf8 to keep the column as JSON text, or another type to round it"
        )
        raise ValueError(f"{where}, column {naming.spelling(name)!r}: {value} {why}.")
    all_nested = all(isinstance(k, ListOf) or k in (Value.EMPTY_LIST, Value.NESTED) for k in kinds)
    if type_name == "msgpack" and not all_nested:
        first, *rest = kinds
        misfits = (kind for kind in rest if from_values.choose_type([first, kind]) == "msgpack")
        where, value = kinds[next(misfits, rest[-1])]
        notes.append(
            f"{key!r} is msgpack, which keeps each value as it is, since {where} has {value} "
            f"after values such as {kinds[first].value}."
        )
    return type_name


def float_notes(
    columns: Iterable[ColumnPlan], facts: Mapping[ColumnName, ColumnFacts], other_delimiter: bool
) -> Iterator[str]:
    """Name the cells that became floats, but may have meant something else."""
    inferred = (column for column in columns if not column.forced)
    floats = {c.key: facts[c.name].kinds for c in inferred if c.type.startswith("float")}
    if padded := [key for key, kinds in floats.items() if Cell.PADDED in kinds]:
        where, value = floats[padded[0]][Cell.PADDED]
        yield (
            f"Floats drop trailing zeros, as of {value} at {where}. If one of "
            f"{padded!r:.200} holds codes or versions, pass --type KEY=utf8."
        )
    # Where a comma marks the decimals, a point marks the thousands.
    examples = filter(None, (column.kinds.get(Cell.NUMBER_LIKE) for column in facts.values()))
    if other_delimiter or any(_DECIMAL_COMMA.fullmatch(example.value) for example in examples):
        for key, kinds in floats.items():
            where, value = kinds.get(Cell.FLOAT, ("", ""))
            if _THOUSANDS.fullmatch(value):
                yield (
                    f"{key!r} is read with decimal points, as in {value} at {where}. If those mark "
                    "thousands, pass --decimal-comma, which keeps such cells as text."
                )
