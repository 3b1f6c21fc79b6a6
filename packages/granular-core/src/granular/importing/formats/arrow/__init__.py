"""Parquet, Arrow and Feather files, and the folders that Hugging Face's `save_to_disk` writes."""

import contextlib
import itertools
import json
import re
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any
from urllib.parse import unquote

from bagfile import as_path
from bagfile.storage import AnyPath, local_path, storage_of
from granular.importing.formats._binary_files import SourceError, reading
from granular.importing.formats._file_names import has_child, has_extension
from granular.importing.formats._row_paths import Folders, source_folder
from granular.importing.importer import Chunk, File, Importer, Option, Skipped

_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"
_LOGS = {"_delta_log": "Delta", ".hoodie": "Hudi"}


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


def _refuse_logged_tables(files: Sequence[File]) -> None:
    """Refuse the files of a table whose log says which of them count."""
    folders = {}
    for file in files:
        path = local.absolute() if (local := local_path(file.path)) else file.path
        depth = file.name.count("/") + 1
        while hasattr(path, "parent") and (depth > 0 or "=" in path.name):  # Past partitions too.
            path, depth = path.parent, depth - 1
            folders[str(path)] = path
    for folder, (log, kind) in itertools.product(folders.values(), _LOGS.items()):
        with contextlib.suppress(PermissionError):  # A bucket may not let us list.
            if storage_of(folder).is_folder(folder / log):
                raise SourceError(
                    f"{folder} is a {kind} table, whose files also hold rows that were deleted or "
                    "replaced. Save it as plain Parquet first."
                )


def _tables(file: File) -> Iterator[tuple[File, dict[str, Any]]]:
    """Yield each file of rows, with the constant columns that its path gives, as `year=2020`."""
    if not _is_hugging_face_folder(file.path):
        pairs = (part.partition("=") for part in file.name.split("/")[:-1])
        texts = {unquote(key): unquote(text) for key, equals, text in pairs if equals}
        yield file, {key: None if text == _HIVE_NULL else text for key, text in texts.items()}
    elif (file.path / "dataset_dict.json").exists():
        for split in _listed_files(file, "dataset_dict.json", "splits"):
            for table in _listed_files(split, "state.json", "_data_files"):
                yield table, {"split": split.path.name}
    else:  # It may also hold caches, which are no part of it.
        yield from ((table, {}) for table in _listed_files(file, "state.json", "_data_files"))


def _finish_constants(tables: list[tuple[File, dict[str, Any]]]) -> None:
    """Make a partition an integer if it is one in every file."""
    for key in {key for _, constants in tables for key in constants} - {"split"}:
        places = [constants for _, constants in tables if constants.get(key) is not None]
        if all(re.fullmatch(r"0|-?[1-9][0-9]{0,17}", place[key]) for place in places):
            for place in places:
                place[key] = int(place[key])


def _split(files: Sequence[File], media_root: Any = None) -> Iterator[Chunk | Skipped]:
    from granular.importing.formats.arrow.columns import read_chunks

    _refuse_logged_tables(files)
    asked = [] if media_root is None else [as_path(media_root)]
    tables: list[tuple[File, dict[str, Any]]] = []
    for file in files:
        if "_temporary" in file.name.split("/"):
            yield Skipped(file.name, "left by a Spark job that did not finish")
        else:
            tables += _tables(file)
    roots = [*asked, *{str(root): root for root in map(source_folder, files)}.values()]
    _finish_constants(tables)
    for file, constants in tables:
        folders = Folders([*asked, file.path.parent, *roots], roots)
        yield from read_chunks(file, constants, partial(folders.read, origin=file.name))


def _claims_arrow(path: AnyPath) -> bool:
    extensions = "arrow", "arrows", "feather", "ipc"
    return has_extension(path, extensions) or _is_hugging_face_folder(path)


_claims_parquet = partial(has_extension, extensions=("parquet", "parq", "pq"))
_OPTIONS = [Option("media_root", "a folder of the media files for which rows have only a path")]
PARQUET = Importer("parquet", claims=_claims_parquet, split=_split, options=_OPTIONS)
ARROW = Importer("arrow", claims=_claims_arrow, split=_split, options=_OPTIONS)
