"""Add to a finished import: find which files are new, and fit their columns to the stored ones."""

import collections
import itertools
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import xxhash

from bagfile.storage import AnyPath
from granular.codecs import TypeName
from granular.datasets import DECODE_OPTIONS
from granular.datasets import open as open_dataset
from granular.importing import decode_options, naming
from granular.importing.chunks import chunk_of_rows, read_table
from granular.importing.discovery import Source
from granular.importing.formats._masks import find_masks, pair_masks
from granular.importing.importer import Chunk, ColumnName, File, Importer, Skipped
from granular.importing.inference import from_values
from granular.importing.inference.decide import ColumnFacts
from granular.importing.inference.kinds import Cell, ListOf, Value
from granular.importing.inference.layout import Layout
from granular.importing.plan import ColumnPlan, Plan
from granular.importing.splits import split_name

_ANEW = "import all the files into a new folder"
_EXACT_AS_FLOATS = {Cell.INT, Cell.BLANK, Value.INT}


class Entry(NamedTuple):
    """What a dataset remembers of a file that it holds."""

    name: str  # As much of its path as tells its split.
    place: str  # A hash of its whole path, which may be private.
    content: str

    @classmethod
    def of(cls, file: File, content: str) -> "Entry":
        """Describe a file, given a hash of its content."""
        place = xxhash.xxh3_64_hexdigest(str(file.path).encode(errors="surrogatepass"))
        return cls(split_name(file), place, content)


def find_held(entries: Sequence[Entry], held: Sequence[Entry]) -> list[bool]:
    """Tell which files are among `held`, though they may have been moved."""

    def identity(entry: Entry) -> tuple[str, str]:
        return entry.name.rpartition("/")[2], entry.content

    exact = {(entry.place, entry.content) for entry in held}
    found = [(entry.place, entry.content) in exact for entry in entries]
    spare = collections.Counter(map(identity, held))
    spare.subtract(identity(entry) for entry, old in zip(entries, found, strict=True) if old)
    for at, entry in enumerate(entries):
        if not found[at] and spare[identity(entry)] > 0:
            found[at] = True
            spare[identity(entry)] -= 1
    return found


class Addition(NamedTuple):
    """What one run adds to a dataset.

    Attributes:
        source: The files to read.
        entries: Those of them that are new.
        fingerprint: What tells this run's files from any others.
        earlier: The names in the entries of the dataset's files.
        more: Whether other new files must wait, since this run finishes one that was stopped.
    """

    source: Source
    entries: list[Entry]
    fingerprint: str
    earlier: Sequence[str] = ()
    more: bool = False


def find_addition(
    source: Source,
    entries: Sequence[Entry],
    finished: Sequence[Any],
    stopped: Any,
    dataset: AnyPath,
) -> Addition:
    """Leave out of a source what the dataset holds, by the entries of its journal's history."""
    if None in finished:
        raise FileExistsError(
            f"{dataset} has no list of the files that it holds, so new ones cannot be told from "
            f"those. To get one, {_ANEW}."
        )
    held = [Entry(*each) for run in finished for each in run]
    is_new = [not old for old in find_held(entries, held)]
    importer, places = source.importer, {entry.place for entry in held}
    is_own = [not importer.companions or importer.claims(file.path) for file in source.files]
    for file, entry, new, own in zip(source.files, entries, is_new, is_own, strict=True):
        if new and own and entry.place in places:
            raise ValueError(
                f"{file.path} has changed since it was imported into {dataset}. If it has only new "
                f"rows now, give it a new name. Otherwise, {_ANEW}."
            )
    begun = find_held(entries, [Entry(*each) for each in stopped]) if stopped else is_new
    taken = [new and now for new, now in zip(is_new, begun, strict=True)]
    if importer.name == "images":
        _refuse_late_masks(source.files, is_new, dataset)
    kept = zip(source.files, taken, is_new, is_own, strict=True)
    if importer.name in ("images", "audio", "video", "text"):
        # A file's label depends on the other files, so the importer must see them all.
        names = {file.name for file, take in zip(source.files, taken, strict=True) if take}
        importer = _only_rows_of(names, importer)
        files = [file for file, take, new, own in kept if take or not (new and own)]
    else:
        # A corpus's recordings or images would be left over without the files that describe them.
        old = set() if importer.loose else {(entry.place, entry.content) for entry in held}
        files = [
            file
            for (file, take, _, own), entry in zip(kept, entries, strict=True)
            if take or not (own or (entry.place, entry.content) in old)
        ]
    source = source._replace(importer=importer, files=files)
    added = [entry for entry, take in zip(entries, taken, strict=True) if take]
    identity = [len(finished), *sorted((entry.name, entry.content) for entry in added)]
    digest = xxhash.xxh3_128_hexdigest(json.dumps(identity).encode())
    return Addition(source, added, digest, [entry.name for entry in held], taken != is_new)


def _refuse_late_masks(files: Sequence[File], is_new: Sequence[bool], dataset: AnyPath) -> None:
    new = set(map(id, itertools.compress(files, is_new)))
    for image, masks in pair_masks(files, find_masks(files)).items():
        for mask in masks.values():
            if id(mask) in new and image not in new:
                raise ValueError(
                    f"{mask.name} is a new mask of an image that {dataset} holds already. To add "
                    f"it, {_ANEW}."
                )


def _only_rows_of(names: set[str], importer: Importer) -> Importer:
    def split(files: Sequence[File], **options: Any) -> Iterator[Chunk | Skipped]:
        for item in importer.split(files, **options):
            if isinstance(item, Skipped):
                yield item
                continue
            _, table = read_table(item)
            new = (row for row, path in enumerate(table["path"]) if path in names)
            if rows := sorted({*new, *table.broken}):
                yield chunk_of_rows(item, table, rows)

    return replace(importer, split=split)


def fit_plan(plan: Plan, facts: Mapping[ColumnName, ColumnFacts], dataset: AnyPath) -> None:
    """Give a plan the dataset's types and attributes, unless some value would not fit them."""
    with open_dataset(dataset) as reader:
        spec, attrs, plan.start = reader.spec, dict(reader.attrs), len(reader)
        columns = {column.key: column for column in plan.columns}
        if extra := [key for key in columns if key not in spec]:
            raise ValueError(
                f"The new files have the column {extra[0]!r}, which {dataset} lacks. Leave it out "
                f"with --keys, or {_ANEW}."
            )
        plan.columns, options = [], {}
        for key in dict.fromkeys([*columns, *spec]):
            stored = TypeName(spec[key])
            if key not in columns and not stored.endswith("?"):
                raise ValueError(
                    f"The new files lack the column {key!r}, in which {dataset} allows no missing "
                    f"values. Add it, or {_ANEW}."
                )
            column = columns.get(key, ColumnPlan((key, -1), key, stored))
            sample = (
                _first_value(reader, key) if stored.base in ("array", "msgpack", "tree") else None
            )
            seen = facts.get(column.name, ColumnFacts())
            if not (fitted := _fit(column, seen, stored, sample)):
                raise ValueError(_misfit(column, seen, stored, sample, dataset))
            plan.columns.append(fitted)
            if seen.forms and TypeName(column.type).base == stored.base:
                options[key] = decode_options.options_after_append(reader, key, seen.forms)
    for key, alone in plan.attrs.pop(DECODE_OPTIONS, {}).items():
        plan.notes = [note for note in plan.notes if note != decode_options.note(key, alone)]
    plan.attrs = _joined_attrs(attrs, plan.attrs, dataset)
    before = attrs.get(DECODE_OPTIONS, {})
    if changed := {key: own for key, own in options.items() if own != before.get(key, {})}:
        plan.attrs[DECODE_OPTIONS] = before | changed
        plan.notes += [decode_options.note(key, own) for key, own in changed.items() if own]
    plan.notes = [note for note in plan.notes if " stays text, " not in note]


def _first_value(reader: Any, key: str) -> Any:
    values = (reader[index, [key]][key] for index in range(len(reader)))
    return next((value for value in values if value is not None), None)


def _fit(
    column: ColumnPlan, facts: ColumnFacts, stored: TypeName, sample: Any
) -> ColumnPlan | None:
    """Return how to store a column as the type of `sample`, or None if that would change it."""
    fitted = column._replace(type=stored)
    kinds, inferred = facts.kinds.keys(), not (facts.declared_types or column.forced)
    own, wanted = column.plain_type, fitted.plain_type
    has_gaps = facts.has_missing or (Cell.BLANK in kinds and not fitted.holds_text)
    is_text = inferred and all(isinstance(kind, Cell) for kind in kinds)
    if is_text and (wanted == "utf8" or kinds <= {Cell.BLANK}):
        return fitted if stored.endswith("?") or not has_gaps else None
    if column.type.endswith("?") and not stored.endswith("?"):
        return None
    if wanted == "array" and sample is not None and (own == "array" or kinds == {Value.EMPTY_LIST}):
        if kinds != {Value.EMPTY_LIST}:
            found = column if column.dtype else facts.layout.shared_array()
            if not found or found.rank != sample.ndim:
                return fitted if stored.endswith("?") else None
            small = inferred and kinds <= {Value.EMPTY_LIST, ListOf(Value.INT, found.rank)}
            exact = found.dtype != "int64" or sample.dtype.kind != "f" or small
            if not (np.can_cast(found.dtype or "", sample.dtype) and exact):
                return None
        return fitted._replace(dtype=sample.dtype.name, rank=sample.ndim, inner=sample.shape[1:])
    if inferred and not is_text and wanted == "msgpack" and stored.endswith("?"):
        unfit = {*from_values.BEYOND_MSGPACK, Value.TREE, Value.NDARRAY}
        return fitted._replace(dtype=None) if unfit.isdisjoint(kinds) else None
    if inferred and kinds == {Value.EMPTY_LIST} and wanted.is_sequence:
        return fitted._replace(dtype=None)
    if own == wanted and sample is not None and not stored.endswith("?"):
        (layout := Layout.of([sample])).merge(facts.layout)  # A batch must still stack them.
        return None if layout.varies else fitted
    if not column.forced and own.base == "mask" and own.with_base("image") == wanted:
        return fitted  # The dataset is from before such columns were masks.
    as_floats = inferred and wanted == "float" and kinds <= _EXACT_AS_FLOATS and own == "int"
    return fitted if own == wanted or as_floats else None


def _misfit(
    column: ColumnPlan, facts: ColumnFacts, stored: str, sample: Any, dataset: AnyPath
) -> str:
    found = f"{column.type} of {column.dtype}" if column.dtype else column.type
    if isinstance(sample, np.ndarray):
        stored = f"{stored} of {sample.dtype} with {sample.ndim} axes"
    elif found == stored:
        found = f"{found} of another form"
    last = [*facts.kinds.values()][-1:]
    example = "".join(f" (see {value} at {where})" for where, value in last)
    return (
        f"The column {naming.spelling(column.name)!r} is {stored} in {dataset}, but {found} in "
        f"the new files{example}. If its values fit, pass --type {column.key}=TYPE. Otherwise, "
        f"{_ANEW}."
    )


def _joined_attrs(old: dict[str, Any], new: Mapping[str, Any], dataset: AnyPath) -> dict[str, Any]:
    classes = dict(old.get("class_names", {}))
    for key, names in new.get("class_names", {}).items():
        for label, (ours, theirs) in enumerate(zip(classes.get(key, ()), names, strict=False)):
            if ours != theirs:
                raise ValueError(
                    f"In the column {key!r}, the label {label} is {ours!r} in {dataset}, but "
                    f"{theirs!r} in the new files. To number the classes anew, {_ANEW}."
                )
        classes[key] = max(classes.get(key, []), names, key=len)
    # An export narrows a column again only if all of its files were narrow.
    narrow = dict(old.get("source_types", {}).items() & new.get("source_types", {}).items())
    joined = {name: value for name, value in new.items() if name != "column_order"} | old
    own = {"class_names": classes, "source_types": dict(sorted(narrow.items()))}
    return joined | {name: value for name, value in own.items() if name in joined}
