"""Add up the surveys of all chunks, and decide each key and type."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from granular.importing import cells, names, values
from granular.importing.columns import Column, Survey, Wishes, holds_text, require_few, split_dtype
from granular.importing.importer import Chunk, Name, Skipped

MAX_LISTED = 100
# Cells as they are quoted in notes.
_DECIMAL_COMMA = re.compile(r"'-?[0-9]+,[0-9]+'")
_THOUSANDS = re.compile(r"'-?[1-9][0-9]{0,2}\.[0-9]{3}'")

# For each kind of value in a column: where it first is, and that value.
Kinds = dict[str, tuple[str, str]]

# Types that one file may declare and another not, with the type that holds them all.
_WIDER = [
    ("int", {"int", "i64", "u64"}),
    ("float", {"int", "i64", "u64", "float"}),
    ("image", {"image", "jpg", "png", "webp"}),
    ("audio", {"audio", "wav", "flac"}),
    ("video", {"video", "mp4", "webm"}),
    ("tree", {"tree", "msgpack", "array"}),
]


@dataclass
class Plan:
    """All that the writing needs, and all that the user is told. It is stored as JSON."""

    columns: list[Column] = field(default_factory=list)
    counts: list[int] = field(default_factory=list)
    length: int = 0
    notes: list[str] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)
    skipped_count: int = 0
    # The rows to leave out, under their chunk's number.
    broken: dict[str, list[int]] = field(default_factory=dict)

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        """Restore the tuples that JSON turned into lists."""
        plan = cls(**stored)
        columns: list[Any] = plan.columns
        plan.columns = [Column(n if type(n) is str else tuple(n), *rest) for n, *rest in columns]
        plan.skipped = [Skipped(*skipped) for skipped in plan.skipped]
        return plan

    def skip(self, skipped: Skipped) -> None:
        """Count something that is left out, and list it if the list is still short."""
        self.skipped_count += 1
        if len(self.skipped) < MAX_LISTED:
            self.skipped.append(skipped)


def decide(plan: Plan, surveys: Iterable[tuple[Chunk, Survey]], wishes: Wishes) -> None:
    """Fill in a plan from every chunk's survey."""
    found: dict[Name, Kinds] = {}
    rows: dict[Name, int] = {}
    notes: dict[str, str] = {}
    ignored: dict[Name, None] = {}
    for chunk, survey in surveys:
        for row, reason in sorted(survey.broken.items()):
            plan.broken.setdefault(str(len(plan.counts)), []).append(row)
            plan.skip(Skipped(chunk.where(row), reason))
        plan.counts.append(survey.length)
        notes = {**notes, **survey.notes, **notes}
        if len(ignored) < MAX_LISTED:
            ignored |= dict.fromkeys(survey.ignored)
        for name, kinds in survey.kinds.items():
            rows[name] = rows.get(name, 0) + survey.length
            known = found.setdefault(name, {})
            for kind, (row, value) in kinds.items():
                if kind not in known:
                    known[kind] = chunk.origin if kind[:5] == "type " else chunk.where(row), value
        require_few(len(found), chunk.origin)
    plan.length, plan.notes = sum(plan.counts), list(notes.values())
    # Spreadsheets save columns that were once touched, with no name and no value.
    unused = [n for n in found if not names.text(n) and found[n].keys() <= {"none", "cell blank"}]
    keys = names.to_keys(name for name in found if name not in unused)
    picked = keys if wishes.keys is None else _find(wishes.keys, keys, ignored, "--keys")
    forced = _find(wishes.types, {name: keys[name] for name in picked}, {}, "--type")
    for name in filter(picked.__contains__, keys):
        missing = found[name].pop("none", None) is not None or rows[name] < plan.length
        chosen = wishes.types[forced[name]] if name in forced else None
        plan.columns.append(_column(name, keys[name], found[name], missing, chosen, plan.notes))
    plan.notes += _float_notes(plan.columns, found, other_delimiter="delimiter" in notes)


def _float_notes(
    columns: Iterable[Column], found: Mapping[Name, Kinds], other_delimiter: bool
) -> Iterator[str]:
    """Name the cells that became floats, but may have meant something else."""
    floats = {c.key: found[c.name] for c in columns if c.type.startswith("float") and not c.forced}
    if padded := [key for key, kinds in floats.items() if "cell padded" in kinds]:
        where, value = floats[padded[0]]["cell padded"]
        yield (
            f"Floats drop trailing zeros, as of {value} at {where}. If one of "
            f"{padded!r:.200} holds codes or versions, pass --type KEY=utf8."
        )
    # Where a comma marks the decimals, a point marks the thousands.
    samples = (kinds["cell loose"][1] for kinds in found.values() if "cell loose" in kinds)
    if other_delimiter or any(map(_DECIMAL_COMMA.fullmatch, samples)):
        for key, kinds in floats.items():
            where, value = kinds.get("cell float", ("", ""))
            if _THOUSANDS.fullmatch(value):
                yield (
                    f"{key!r} is read with decimal points, as in {value} at {where}. If those mark "
                    "thousands, pass --decimal-comma, which keeps such cells as text."
                )


def _find(
    wanted: Iterable[str], keys: Mapping[Name, str], ignored: Iterable[Name], option: str
) -> dict[Name, str]:
    """Return the column that the user means by each word: a name in the source, or a key."""
    meanings = {key: name for name, key in keys.items()} | {name: name for name in keys}
    for word in wanted:
        if word not in meanings:
            known = [*keys.values(), *map(names.text, ignored)]
            raise ValueError(f"{option} names {word!r}, but the columns are {known!r:.1000}.")
    return {meanings[word]: word for word in wanted}


def _column(
    name: Name, key: str, kinds: Kinds, missing: bool, chosen: str | None, notes: list[str]
) -> Column:
    declared = {kind[5:]: where for kind, (where, _) in kinds.items() if kind[:5] == "type "}
    missing |= any(type_name.endswith("?") for type_name in declared)
    form, dtype = values.array_form(kinds), None
    if chosen:
        type_name, dtype = split_dtype(chosen)
    elif declared:
        type_name = _widen(name, key, declared)
    elif all(kind.startswith("cell ") for kind in kinds):
        type_name, culprit = cells.choose(list(kinds))
        if culprit:
            notes.append(_why_text(key, culprit, *kinds[culprit]))
    else:
        type_name = _infer(name, key, kinds, notes)
    missing |= "cell blank" in kinds and not holds_text(type_name)
    if missing and not type_name.endswith("?"):
        type_name += "?"
    if form and type_name.startswith("array"):
        return Column(name, key, type_name, bool(chosen), dtype or form[0], form[1])
    return Column(name, key, type_name, bool(chosen), dtype)


def _widen(name: Name, key: str, declared: Mapping[str, str]) -> str:
    """Return the type that holds those which the files declare."""
    types = {type_name.removesuffix("?"): where for type_name, where in declared.items()}
    bases = {re.sub(r"\??(\[\])?$", "", type_name) for type_name in types}
    lists = {type_name.endswith("[]") for type_name in types}
    if len(types) == 1:
        return next(iter(types))
    for wider, fit in [(next(iter(bases)), {next(iter(bases))}), *_WIDER]:
        if bases <= fit and len(lists) == 1:
            return wider + "?" * any("?" in type_name for type_name in types) + "[]" * lists.pop()
    seen = ", but ".join(f"{type_name} in {where}" for type_name, where in types.items())
    raise ValueError(
        f"The column {names.text(name)!r} is {seen}. Choose with --type {key}=TYPE, or leave it "
        "out with --keys."
    )


def _infer(name: Name, key: str, kinds: Kinds, notes: list[str]) -> str:
    type_name = values.choose(kinds)
    if type_name is None:
        where, value = next(kinds[kind] for kind in values.UNFIT if kind in kinds)
        why = (
            "has half of a surrogate pair, which UTF-8 cannot hold. Repair it, or leave it out "
            "with --keys"
            if re.search(r"\\ud[89a-f]", value)
            else "does not fit one type with the rest of the column without a change. Pass "
            f"--type {key}=utf8 to keep the column as JSON text, or another type to round it"
        )
        raise ValueError(f"{where}, column {names.text(name)!r}: {value} {why}.")
    (first, (_, before)), *rest = kinds.items()
    if type_name == "msgpack" and not all(k.startswith(("list", "empty", "nested")) for k in kinds):
        apart = (kinds[kind] for kind, _ in rest if values.choose([first, kind]) == "msgpack")
        where, value = next(apart, rest[-1][1])
        notes.append(
            f"{key!r} is msgpack, which keeps each value as it is, since {where} has {value} "
            f"after values such as {before}."
        )
    return type_name


def _why_text(key: str, kind: str, where: str, value: str) -> str:
    if kind == "cell word":
        remedy = f"If that marks a missing value, pass --missing {value}."
    elif _DECIMAL_COMMA.fullmatch(value):
        remedy = "If that is a decimal comma, pass --decimal-comma."
    else:
        remedy = f"For numbers, pass --type {key}=float or =int."
    return f"{key!r} stays text, since {where} has {value}. {remedy}"
