"""Decide a column's type from all that was seen of it, and tell the user what may surprise."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from granular.importing import naming
from granular.importing.decode_options import Form
from granular.importing.importer import ColumnName
from granular.importing.inference import from_text, from_values
from granular.importing.inference.kinds import Cell, Kind, ListOf, Value
from granular.importing.inference.layout import Layout
from granular.importing.plan import ColumnPlan, split_dtype

# These match an example's value, which is in quotes.
_DECIMAL_COMMA = re.compile(r"'-?[0-9]+,[0-9]+'")
_GROUPED = re.compile(r"'-?[1-9][0-9]{0,2}(?:[.,][0-9]{3})+(?:[.,][0-9]+)?'")
_PAST_INT64 = {Cell.PAST_INT64, Value.UNSIGNED, Value.HUGE_INT, ListOf(Value.HUGE_INT)}

# Where files declare different types for a column: each type that holds several others.
_WIDER = {
    "int": {"int", "i64", "u64"},
    "float": {"int", "i64", "u64", "float"},
    "image": {"image", "jpg", "png", "webp"},
    "mask": {"mask", "image", "png"},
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
    exact_rows: int = 0  # Of those whose type is to be kept just as it is.
    has_missing: bool = False
    kinds: dict[Kind, Example] = field(default_factory=dict)
    declared_types: dict[str, str] = field(default_factory=dict)  # Each with its first file.
    layout: Layout = field(default_factory=Layout)
    source_types: set[str | None] = field(default_factory=set)
    class_names: list[str] = field(default_factory=list)
    forms: set[Form] = field(default_factory=set)  # Of its media files.

    def add_class_names(self, name: ColumnName, names: Sequence[str], origin: str) -> None:
        """Keep a file's names of classes, unless a number would then stand for two classes."""
        for label, (ours, theirs) in enumerate(zip(self.class_names, names, strict=False)):
            if ours != theirs:
                raise ValueError(
                    f"In the column {naming.spelling(name)!r}, the label {label} is {theirs!r} in "
                    f"{origin}, but {ours!r} in an earlier file. Import the files apart, or leave "
                    "that column out with --keys."
                )
        self.class_names += names[len(self.class_names) :]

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
    elif len(declared) == 1 and facts.exact_rows == facts.rows > 0:
        [type_name] = declared
        plain = type_name.replace("+zstd", "")
        needs_flag = facts.has_missing and not (plain.endswith("?") or plain in ("msgpack", "tree"))
        return ColumnPlan(name, key, type_name + "?" * needs_flag)
    elif declared:
        # A file whose lists hold only nulls declares no type.
        nulls = {"tree": ""} if Value.NESTED in kinds and "array" in declared else {}
        type_name = _widen(name, key, declared | nulls)
    elif all(isinstance(kind, Cell) for kind in kinds):
        type_name = _infer_from_text(key, kinds, notes)
    else:
        type_name = _infer_from_values(name, key, kinds, notes)
    column = ColumnPlan(name, key, type_name, bool(chosen), dtype)
    if type_name.startswith("array") and not declared and (form := from_values.array_form(kinds)):
        column = column._replace(dtype=dtype or form.dtype, rank=form.rank)
    elif type_name.rstrip("?") == "array" and not facts.layout.uneven:
        shared = facts.layout.shared_array()
        if shared and (kinds or facts.layout.varies):  # Files differ in dtype, or some have none.
            column = column._replace(dtype=dtype or shared.dtype, rank=shared.rank)
    if column.rank > 1 and Value.EMPTY_LIST in kinds:
        column = column._replace(inner=facts.layout.inner or ())
    optional = (
        facts.has_missing
        or (not chosen and _needs_list(column, facts))
        or any(each.endswith("?") for each in declared)
        or (Cell.BLANK in kinds and not column.holds_text)
    )
    return column._replace(type=type_name.removesuffix("?") + "?") if optional else column


def _needs_list(column: ColumnPlan, facts: ColumnFacts) -> bool:
    """Tell whether no batch could stack the values. Those of an optional type come as a list."""
    unsigned = any(name.startswith("u64") for name in facts.declared_types)  # In only some files.
    if column.type.startswith("int") and (unsigned or facts.kinds.keys() & _PAST_INT64):
        return True
    if column.type.startswith(("msgpack", "tree")):
        nested = {Value.NESTED, Value.TREE, Value.EMPTY_LIST}
        unseen = facts.kinds.keys() - nested  # The layout may not have looked at these.
        if unseen or (
            Value.EMPTY_LIST in facts.kinds
            and not column.type.endswith("[]")
            and facts.layout.has_dicts
        ):
            return True
    return facts.layout.uneven if column.dtype else facts.layout.varies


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
            "with --keys, or pass --skip-broken to leave such rows out"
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


def _version_across_chunks(kinds: Mapping[Kind, Example]) -> Example | None:
    """Notice `3.10` in another chunk or file than `3.8`, by the first cell of each form."""
    ten, short = kinds.get(Cell.POINT_TEN), kinds.get(Cell.ONE_DECIMAL)
    return ten if ten and short and ten.value[:-3] == short.value[:-2] else None


def refuse_doubtful_floats(
    columns: Iterable[ColumnPlan], facts: Mapping[ColumnName, ColumnFacts], point_may_group: bool
) -> None:
    """Refuse a column in which each point may as well lie between thousands or in a version."""
    inferred = (c for c in columns if not c.forced and c.type.startswith("float"))
    floats = {column.key: facts[column.name].kinds for column in inferred}
    for key, kinds in floats.items():
        if version := kinds.get(Cell.VERSION) or _version_across_chunks(kinds):
            where, value = version
            raise ValueError(
                f"{where}, column {key!r}: {value} may be a version or a code, which would change "
                f"as a number. Pass --type {key}=utf8 to keep it, or --type {key}=float."
            )
    # Where a comma marks the decimals, a point marks the thousands.
    examples = filter(None, (column.kinds.get(Cell.NUMBER_LIKE) for column in facts.values()))
    if point_may_group or any(_DECIMAL_COMMA.fullmatch(example.value) for example in examples):
        for key, kinds in floats.items():
            # With --decimal-comma, the example has a comma, and the user has said what that is.
            where, value = kinds.get(Cell.GROUPED, ("", ""))
            if "." in value and Cell.FRACTION not in kinds:
                raise ValueError(
                    f"{where}, column {key!r}: the point in {value} may mark decimals or "
                    f"thousands. For decimals, pass --type {key}=float. For thousands, save the "
                    f"file without them, or keep the text with --type {key}=utf8."
                )
