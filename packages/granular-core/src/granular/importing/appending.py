"""Add to a finished import: find which of a source's files are new."""

import collections
import itertools
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import xxhash

from bagfile.storage import AnyPath, storage_of
from granular.datasets import open as open_dataset
from granular.importing import naming
from granular.importing.chunks import chunk_of_rows, read_table
from granular.importing.coercion import converter
from granular.importing.discovery import Source
from granular.importing.formats._masks import find_masks, pair_masks
from granular.importing.formats._splits import find_splits, split_words
from granular.importing.importer import Chunk, File, Importer, Skipped, Table
from granular.importing.plan import ColumnPlan, ImportOptions
from granular.importing.splits import split_name

ANEW = "import all the files into a new folder"
_IN_STORE = "@"  # Ends a hash of a store's own tag, which no file on a disk would match.
_SCALARS = "utf8", "int", "i64", "u64", "float", "bool"


class Entry(NamedTuple):
    """What a dataset remembers of a file that it holds."""

    name: str  # As much of its path as tells its split.
    place: str  # A hash of its whole path, which may be private.
    content: str

    @classmethod
    def of(cls, file: File, content: str) -> "Entry":
        """Describe a file, given a hash of its content."""
        mark = _IN_STORE if storage_of(file.path).remote else ""
        return cls(split_name(file), _place(file.path), content + mark)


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
            f"those. To get one, {ANEW}."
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
                    f"it, {ANEW}."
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
    stores = {(each.name.rpartition("/")[2], each.content.endswith(_IN_STORE)) for each in held}
    for file, entry, _ in filter(lambda each: each[2], files):
        if (file.path.name, not entry.content.endswith(_IN_STORE)) in stores:
            raise ValueError(
                f"{file.path} may be a copy of the file of that name which {dataset} holds, but a "
                "file on a disk cannot be compared with one in a bucket. Leave it out or, if it is "
                "new, give it a new name."
            )
        folder, plain = file.path.parent, re.sub(r"\.(gz|bz2|xz|zst)$", "", file.path.name)
        if entry.place in places or _place(folder / plain) in places or file.name in moved:
            raise ValueError(
                f"{file.path} has changed since it was imported into {dataset}. If it has only new "
                f"rows now, give it a new name. Otherwise, {ANEW}."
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
            f"from it. To get one, {ANEW}."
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
                    f"{ANEW}."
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
