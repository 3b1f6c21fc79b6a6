"""Parquet, Arrow and Feather files, and the folders that Hugging Face's `save_to_disk` writes."""

import json
import pathlib
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

from bagfile import limits, require
from bagfile.storage import AnyPath, local_path
from granular.importing.formats._binary_files import SourceError, reading
from granular.importing.formats._file_names import SPLITS, has_child, has_extension
from granular.importing.importer import (
    Chunk,
    ColumnName,
    File,
    Importer,
    Option,
    Skipped,
    Table,
    distinct,
)

if TYPE_CHECKING:
    from granular.importing.formats.arrow.conversion import Fetch, LazyColumn

_FORMAT = "Parquet or Arrow"
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"
_HUB_SHARD = re.compile(r"([^/]+)-\d{5}-of-\d{5}[^/]*$")


def _is_hugging_face_folder(path: AnyPath) -> bool:
    """Tell whether `save_to_disk` of Hugging Face's datasets wrote this folder."""
    single = has_child(path, "state.json") and has_child(path, "dataset_info.json")
    return single or has_child(path, "dataset_dict.json")


def _listed_files(folder: File, index: str, key: str) -> list[File]:
    with reading(f"{folder.name}/{index}", "JSON"), (folder.path / index).open("rb") as handle:
        entries = json.load(handle)[key]
        names = [entry if isinstance(entry, str) else entry["filename"] for entry in entries]
    if outside := [name for name in names if re.search(r"[/\\:]|^\.*$", name)]:
        raise SourceError(
            f"{folder.name}/{index} lists {outside[0]!r}, which is not in its folder. Import the "
            "Arrow files themselves."
        )
    return [File(folder.path / name, f"{folder.name}/{name}") for name in names]


def _refuse_delta(file: File) -> None:
    folders = file.path.parents[: file.name.count("/") + 1]
    if table := next((f for f in folders if (f / "_delta_log").is_dir()), None):
        raise SourceError(
            f"{table} is a Delta table, whose files also hold rows that were deleted or replaced. "
            "Save it as plain Parquet first."
        )


def _tables(file: File) -> Iterator[tuple[File, dict[str, Any]]]:
    """Yield each file of rows, with the constant columns that its path gives, as `year=2020`."""
    if not _is_hugging_face_folder(file.path):
        if local_path(file.path):
            _refuse_delta(file)
        pairs = (part.partition("=") for part in file.name.split("/")[:-1])
        texts = {unquote(key): unquote(text) for key, equals, text in pairs if equals}
        yield file, {key: None if text == _HIVE_NULL else text for key, text in texts.items()}
    elif (file.path / "dataset_dict.json").exists():
        for split in _listed_files(file, "dataset_dict.json", "splits"):
            for table in _listed_files(split, "state.json", "_data_files"):
                yield table, {"split": split.path.name}
    else:  # It may also hold caches, which are no part of it.
        yield from ((table, {}) for table in _listed_files(file, "state.json", "_data_files"))


def _root(file: File) -> pathlib.Path | None:
    """Return the folder that the user gave, or that of the file that they gave."""
    if not (path := local_path(file.path)):
        return None
    depth = file.name.count("/")
    return path if not depth and path.is_dir() else path.parents[depth]


def _fetch(origin: str, bases: list[pathlib.Path], roots: list[pathlib.Path], name: str) -> bytes:
    """Read a file that a row only names. The name is data, so it must stay within `roots`."""
    places = [(base / name).resolve() for base in bases]
    allowed = [p for p in places if any(p.is_relative_to(root.resolve()) for root in roots)]
    for path in allowed:
        if path.is_file():
            limits.check("record_bytes", path.stat().st_size, f"The size of {path}")
            return path.read_bytes()
    fault = "is not there" if allowed else "is outside the source's folder"
    raise SourceError(
        f"{origin} has only the path {name!r} for a file, which {fault}. Give the folder that "
        "holds such files with --media-root."
    )


def _columns(
    batch: Any, constants: dict[str, Any], fetch: "Fetch"
) -> "dict[ColumnName, LazyColumn]":
    """Return a batch's columns, and then those that its features and its path add."""
    import pyarrow as pa

    from granular.importing.formats.arrow.conversion import (
        convert,
        decoded,
        feature_class,
        is_media,
    )

    described = json.loads((batch.schema.metadata or {}).get(b"huggingface", "{}"))
    features = described.get("info", {}).get("features") or {}
    columns, added = [], []
    for name, array in zip(batch.schema.names, map(decoded, batch.columns), strict=True):
        feature: Any = features.get(name)
        columns.append((name, convert(array, feature, fetch)))
        if feature_class(feature) == "ClassLabel":
            numbers = pa.array(range(len(feature["names"])), array.type)
            places = pa.compute.index_in(array, numbers)  # None for -1, which is no label.
            added.append((f"{name}_name", pa.array(feature["names"], pa.string()).take(places)))
        elif is_media(array, feature):
            paths = pa.compute.struct_field(array, "path")
            if paths.null_count < len(paths):
                added.append((f"{name}_path", paths))
    for name, value in constants.items():
        if name == "split" or name not in batch.schema.names:  # Polars also stores partitions.
            added.append((name, pa.repeat(value, len(batch))))
    columns += [(name, convert(array, None, fetch)) for name, array in added]
    names = distinct(name for name, _ in columns)
    return dict(zip(names, (column for _, column in columns), strict=True))


def _pack(batch: Any) -> Any:
    """Copy a batch for another process. Pickling a slice would take all of its parent along."""
    import pyarrow as pa

    from granular.importing.formats.arrow.conversion import decoded

    arrays = list(map(decoded, batch.columns))
    batch = pa.record_batch(arrays, batch.schema.names, metadata=batch.schema.metadata)
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, batch.schema) as writer:
        writer.write_batch(batch)
    return sink.getvalue()


@dataclass
class _Values(Sequence[Any]):
    """A column that is converted on first use, so that one left out by `--keys` never is."""

    origin: str
    length: int
    column: "LazyColumn"

    @cached_property
    def _values(self) -> list[Any]:
        with reading(self.origin, _FORMAT):
            return self.column.values()

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: Any) -> Any:
        return self._values[index]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._values)


def _notes(schema: Any) -> dict[str, str]:
    """Name the columns whose values take another form, which an export then has too."""
    from pyarrow import types

    notes = {}
    for field in schema:
        name, kind = field.name, field.type
        if types.is_decimal(kind) or (types.is_temporal(kind) and not types.is_interval(kind)):
            notes[name] = f"{name!r} is {kind}. It is kept, and exported, as exact text."
        elif "pandas.period" in f"{kind} {field.metadata}":  # pandas may not be imported.
            notes[name] = f"{name!r} has pandas periods. Each is kept as its number since 1970."
    return notes


def _read(origin: str, packed: Any, constants: dict[str, Any], fetch: "Fetch") -> Table:
    import pyarrow as pa

    batch = pa.ipc.open_stream(packed).read_next_batch()
    table = Table(notes=_notes(batch.schema))
    for name, column in _columns(batch, constants, fetch).items():
        table[name] = _Values(origin, len(batch), column)
    return table


def _split_of(name: str) -> str | None:
    if match := _HUB_SHARD.search(name):
        return match[1]
    parts = name.rpartition(".")[0].split("/")
    return next((part for part in parts if part.lower() in SPLITS), None)


def _finish_constants(tables: list[tuple[File, dict[str, Any]]]) -> None:
    """Make a partition an integer if it is one in every file, and add `split` if splits differ."""
    for key in {key for _, constants in tables for key in constants} - {"split"}:
        places = [constants for _, constants in tables if constants.get(key) is not None]
        if all(re.fullmatch(r"0|-?[1-9][0-9]{0,17}", place[key]) for place in places):
            for place in places:
                place[key] = int(place[key])
    splits = [_split_of(file.name) for file, _ in tables]
    if all(splits) and len(set(splits)) > 1:
        for (_, constants), split in zip(tables, splits, strict=True):
            constants.setdefault("split", split)


def _split(files: Sequence[File], media_root: Any = None) -> Iterator[Chunk | Skipped]:
    require("pyarrow", f"import {_FORMAT}")
    from granular.importing.formats.arrow.batches import read_batches
    from granular.importing.formats.arrow.conversion import has_paths

    asked = [] if media_root is None else [pathlib.Path(media_root).absolute()]
    tables: list[tuple[File, dict[str, Any]]] = []
    for file in files:
        if "_temporary" in file.name.split("/"):
            yield Skipped(file.name, "left by a Spark job that did not finish")
        else:
            tables += _tables(file)
    roots = [*asked, *dict.fromkeys(filter(None, map(_root, files)))]
    _finish_constants(tables)
    for file, constants in tables:
        beside = [file.path.parent] if local_path(file.path) else []
        fetch = partial(_fetch, file.name, [*asked, *beside, *roots], roots)
        start = 1
        with reading(file.name, _FORMAT):
            for batch in read_batches(file.path):
                types = {name: c.type for name, c in _columns(batch, constants, fetch).items()}
                known = {name: kind for name, kind in types.items() if kind.removesuffix("?")}
                read = partial(_read, file.name, _pack(batch), constants, fetch)
                # Without a length, the survey reads it: for the notes, and to find a bad path.
                sure = start > 1 and known == types and not any(map(has_paths, batch.columns))
                length = len(batch) if sure else None
                yield Chunk(read, file.name, start=start, types=known, length=length)
                start += len(batch)


def _claims_parquet(path: AnyPath) -> bool:
    return has_extension(path, ("parquet", "parq", "pq"))


def _claims_arrow(path: AnyPath) -> bool:
    return has_extension(path, ("arrow", "arrows", "feather", "ipc")) or _is_hugging_face_folder(
        path
    )


_OPTIONS = [Option("media_root", "a folder of the media files for which rows have only a path")]
PARQUET = Importer("parquet", claims=_claims_parquet, split=_split, options=_OPTIONS)
ARROW = Importer("arrow", claims=_claims_arrow, split=_split, options=_OPTIONS)
