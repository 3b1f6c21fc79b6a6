"""Add to a finished import: find which files are new, and fit their columns to the stored ones."""

import collections
import itertools
import json
import re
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
from granular.importing.coercion import converter
from granular.importing.discovery import Source
from granular.importing.formats._masks import find_masks, pair_masks
from granular.importing.formats._splits import find_splits, split_words
from granular.importing.importer import Chunk, ColumnName, File, Importer, Skipped, Table
from granular.importing.inference import from_values
from granular.importing.inference.decide import ColumnFacts
from granular.importing.inference.kinds import Cell, ListOf, Value
from granular.importing.inference.layout import Layout
from granular.importing.plan import ColumnPlan, ImportOptions, Plan, merge_attrs
from granular.importing.splits import split_name

_ANEW = "import all the files into a new folder"
_SCALARS = "utf8", "int", "i64", "u64", "float", "bool"
_EXACT_AS_FLOATS = {Cell.INT, Cell.BLANK, Value.INT}


class Entry(NamedTuple):
    """What a dataset remembers of a file that it holds."""

    name: str  # As much of its path as tells its split.
    place: str  # A hash of its whole path, which may be private.
    content: str

    @classmethod
    def of(cls, file: File, content: str) -> "Entry":
        """Describe a file, given a hash of its content."""
        return cls(split_name(file), _place(file.path), content)


def _place(path: AnyPath) -> str:
    return xxhash.xxh3_64_hexdigest(str(path).encode(errors="surrogatepass"))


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
    asked: ImportOptions,
) -> Addition:
    """Leave out of a source what the dataset holds, by the entries of its journal's history."""
    if None in finished:
        raise FileExistsError(
            f"{dataset} has no list of the files that it holds, so new ones cannot be told from "
            f"those. To get one, {_ANEW}."
        )
    held = [Entry(*each) for run in finished for each in run]
    is_new = [not old for old in find_held(entries, held)]
    importer = source.importer
    is_own = [not importer.companions or importer.claims(file.path) for file in source.files]
    own_files = itertools.compress(zip(source.files, entries, is_new, strict=True), is_own)
    _refuse_repeats(list(own_files), held, dataset)
    begun = find_held(entries, [Entry(*each) for each in stopped]) if stopped else is_new
    taken = [new and now for new, now in zip(is_new, begun, strict=True)]
    if importer.name == "images":
        _refuse_late_masks(source.files, is_new, dataset)
    kept = zip(source.files, taken, is_new, is_own, strict=True)
    if importer.name in ("images", "audio", "video", "text"):
        _refuse_other_splits(held, list(itertools.compress(entries, taken)), source, dataset)
        # A file's label depends on the other files, so the importer must see them all.
        names = {file.name for file, take in zip(source.files, taken, strict=True) if take}
        is_told = any(take and not own for take, own in zip(taken, is_own, strict=True))
        stored = _StoredRows(dataset, asked) if is_told and not stopped else None
        importer = _only_rows_of(names, importer, stored)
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


def _refuse_repeats(
    files: Sequence[tuple[File, Entry, bool]], held: Sequence[Entry], dataset: AnyPath
) -> None:
    """Refuse a file that seems new, but is one that was imported and then changed or renamed."""
    places, copies = {entry.place for entry in held}, collections.defaultdict(list)
    for entry in held:
        copies[entry.content].append(entry)
    moved: set[str] = set()  # In a folder that was moved, only its name tells a changed file.
    if any(not new and entry.place not in places for _, entry, new in files):
        moved = {name for each in held for name in (each.name, each.name.partition("/")[2])}
        moved -= {file.name for file, _, new in files if not new}
    for file, entry, _ in filter(lambda each: each[2], files):
        folder, plain = file.path.parent, re.sub(r"\.(gz|bz2|xz|zst)$", "", file.path.name)
        if entry.place in places or _place(folder / plain) in places or file.name in moved:
            raise ValueError(
                f"{file.path} has changed since it was imported into {dataset}. If it has only new "
                f"rows now, give it a new name. Otherwise, {_ANEW}."
            )
        for copy in copies.get(entry.content, ()):
            old = folder / copy.name.rpartition("/")[2]
            if _place(old) == copy.place and not old.exists():
                raise ValueError(
                    f"{file.path} has the content of {old.name}, which {dataset} holds. If it was "
                    "renamed, name it back. To add it all the same, move it to another folder."
                )


def _refuse_other_splits(
    held: Sequence[Entry], added: Sequence[Entry], source: Source, dataset: AnyPath
) -> None:
    """Refuse `val/` after `train/`. Imported on its own, such a folder gives no key `split`."""
    old, new = ({each.name.partition("/")[0] for each in run} for run in (held, added))
    has_none = not any(split_words(file.name.rpartition("/")[0]) for file in source.files)
    if has_none and len(old) == len(new) == 1 and all(find_splits([*old, *new])):
        raise ValueError(
            f"{dataset} has the split {old.pop()!r}, and no key that would tell {new.pop()!r} "
            f"from it. To get one, {_ANEW}."
        )


def _only_rows_of(names: set[str], importer: Importer, stored: "_StoredRows | None") -> Importer:
    def split(files: Sequence[File], **options: Any) -> Iterator[Chunk | Skipped]:
        nonlocal stored
        for item in importer.split(files, **options):
            if isinstance(item, Skipped):
                yield item
                continue
            length, table = read_table(item)
            rows = {*table.broken, *(at for at, path in enumerate(table["path"]) if path in names)}
            if stored:
                stored.require(item, table, [at for at in range(length) if at not in rows])
            if rows:
                yield chunk_of_rows(item, table, sorted(rows))
        stored = None  # The second pass need not compare again.

    return replace(importer, split=split)


class _StoredRows:
    """Notices where a new caption or metadata table contradicts the datapoints of old files."""

    def __init__(self, dataset: AnyPath, asked: ImportOptions) -> None:
        self._dataset, self._asked = dataset, asked
        self._rows: dict[str, list[dict[str, Any]]] = {}
        with open_dataset(dataset) as reader:
            self._plans = {k: ColumnPlan(k, k, name, True) for k, name in reader.spec.items()}
            keys = [key for key, each in self._plans.items() if each.plain_type in _SCALARS]
            for index in range(len(reader) if "path" in keys else 0):
                row = reader[index, keys]
                self._rows.setdefault(row["path"], []).append(row)

    def require(self, chunk: Chunk, table: Table, rows: Sequence[int]) -> None:
        """Refuse any of these rows for which no stored datapoint is left that equals it."""
        keys = naming.to_keys(table)
        for at in rows:
            if (stored := self._rows.get(path := table["path"][at])) is None:
                continue  # It was left out as broken.
            values = {key: table[name][at] for name, key in keys.items()}
            equal = (each for each in stored if self._equal(each, values, chunk.text))
            if (found := next(equal, None)) is None:
                raise ValueError(
                    f"{chunk.where(at)}: the caption or metadata of {path} is not what "
                    f"{self._dataset} holds, and stored datapoints do not change. To take it in, "
                    f"{_ANEW}."
                )
            stored.remove(found)

    def _equal(self, stored: Mapping[str, Any], values: Mapping[str, Any], text: bool) -> bool:
        asked = self._asked
        for key, value in values.items():
            if value is None or (isinstance(value, str) and value in ("", *asked.missing)):
                if stored.get(key) not in (None, ""):
                    return False
            elif key in stored and key != "label":  # Labels are compared by their names.
                try:
                    value = (converter(self._plans[key], text, asked.decimal_comma) or str)(value)
                except (TypeError, ValueError):
                    return False
                if value != stored[key] and str(value) != str(stored[key]):  # NaN equals itself.
                    return False
            elif key not in self._plans and asked.keys is None:
                return False
        return True


def fit_plan(plan: Plan, facts: Mapping[ColumnName, ColumnFacts], dataset: AnyPath) -> None:
    """Give a plan the dataset's types and attributes, unless some value would not fit them."""
    with open_dataset(dataset) as reader:
        spec, attrs, plan.start = reader.spec, dict(reader.attrs), len(reader)
        if not plan.length:  # As when a day's file is empty.
            plan.columns = [ColumnPlan(key, key, name) for key, name in spec.items()]
            return
        columns = {column.key: column for column in plan.columns}
        if extra := [key for key in columns if key not in spec]:
            raise ValueError(
                f"The new files have the column {extra[0]!r}, which {dataset} lacks. Leave it out "
                f"with --keys, or {_ANEW}. If you renamed its key, rename it back while you append."
            )
        plan.columns, options = [], {}
        for key in dict.fromkeys([*columns, *spec]):
            stored = TypeName(spec[key])
            if key not in columns and not stored.endswith("?"):
                raise ValueError(
                    f"The new files lack the column {key!r}, in which {dataset} allows no missing "
                    f"values. Add it to them, or {_ANEW}. If add_columns made it, drop it while "
                    "you append."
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
    if {"episode_index", "fps"} <= spec.keys() and attrs.get("fps") != plan.attrs.get("fps"):
        for each in attrs, plan.attrs:  # Only the key can tell each episode's rate now.
            each.pop("fps", None)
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
            exact &= (found.dtype == "bool") == (sample.dtype == bool)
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
    remedy = f"--type {column.key}={stored}"
    found = f"{column.type} of {column.dtype}" if column.dtype else column.type
    if isinstance(sample, np.ndarray):
        remedy = remedy.replace("=array", f"=array:{sample.dtype}")
        stored = f"{stored} of {sample.dtype} with {sample.ndim} axes"
    elif found == stored:
        found = f"{found} of another form"
    last = [*facts.kinds.values()][-1:]
    example = "".join(f" (see {value} at {where})" for where, value in last)
    return (
        f"The column {naming.spelling(column.name)!r} is {stored} in {dataset}, but {found} in "
        f"the new files{example}. If its values fit, pass {remedy}. Otherwise, {_ANEW}."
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
    joined = merge_attrs(old, {name: new[name] for name in new if name != "column_order"})
    own = {"class_names": classes, "source_types": dict(sorted(narrow.items()))}
    return joined | {name: value for name, value in own.items() if name in joined}
