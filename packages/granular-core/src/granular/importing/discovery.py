"""Find the files to import and their importer, and notice if those files change."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import xxhash

from bagfile.storage import AnyPath, local_path, storage_of
from granular.importing import leftovers
from granular.importing.formats import installed_importers
from granular.importing.formats._file_names import MEDIA, extension, is_clutter
from granular.importing.formats._masks import find_masks, pair_masks
from granular.importing.importer import File, Importer, Skipped


class Source(NamedTuple):
    """What to import: the importer, its files in order, and the files of other formats."""

    importer: Importer
    files: list[File]
    others: list[Skipped]
    media: list[File]  # Those of the others that rows may name, and that are otherwise unused.


class _Candidate(NamedTuple):
    """A file, and the importers that claim it."""

    file: File
    claims: list[Importer]


def _is_folder(path: AnyPath) -> bool:
    return storage_of(path).is_folder(path)


def _natural_order(path: AnyPath) -> tuple[list[Any], str]:
    """Sort part-2 before part-10."""
    parts = re.split(r"([0-9]+)", path.name)
    return [int(part) if at % 2 else part for at, part in enumerate(parts)], path.name


def _children(folder: AnyPath) -> list[AnyPath]:
    # A folder that may not be read must raise, as in `iterdir`, and not pass for an empty one.
    local = local_path(folder)
    children = local.iterdir() if local else storage_of(folder).list_folder(folder)
    return sorted(children, key=_natural_order)


def _walk(
    folder: AnyPath, importers: Sequence[Importer], avoid: set[str], prefix: str = ""
) -> Iterator[_Candidate]:
    """Yield what is below a folder, each with the importers that claim it."""
    avoid = avoid | {_real_path(folder)}  # A link may lead back up.
    for path in _children(folder):
        if is_clutter(path.name):
            continue
        file = File(path, prefix + path.name)
        claims = [importer for importer in importers if importer.claims(path)]
        local = local_path(path)
        if claims and not (local and local.is_dir() and _real_path(path) in avoid):
            yield _Candidate(file, claims)
        elif not _is_folder(path):
            yield _Candidate(file, [])
        elif _real_path(path) not in avoid:
            yield from _walk(path, importers, avoid, f"{prefix}{path.name}/")


def _real_path(path: AnyPath) -> str:
    return os.path.realpath(local) if (local := local_path(path)) else str(path)


def _format_error(problem: str) -> ValueError:
    found = installed_importers()
    advice = f"{problem} The formats are: {', '.join(sorted(found.usable))}."
    return ValueError(" ".join([advice, *found.clashes.values(), *found.failures]))


def find_source(
    sources: Sequence[AnyPath],
    format_name: str | None,
    dataset: AnyPath,
    skip_unused: bool,
    names_media: bool = False,
) -> Source:
    """Return what to import. The folder of the dataset itself is passed over.

    With `names_media`, the rows of a table name media files, which are then no datapoints.
    """
    installed = installed_importers().usable
    if format_name is not None and format_name not in installed:
        raise _format_error(f"No importer is installed for the format {format_name!r}.")
    importers = [installed[format_name]] if format_name else list(installed.values())
    candidates: list[_Candidate] = []
    named: list[_Candidate] = []  # By the user, so they cannot be skipped.
    for source in sources:
        folder = _is_folder(source)
        if not folder and not source.exists():
            raise FileNotFoundError(f"{source} does not exist.")
        claims = [importer for importer in importers if importer.claims(source)]
        if claims or not folder:
            file = File(source, source.name)
            named.append(_Candidate(file, importers if format_name else claims))
            candidates.append(named[-1])
            continue
        prefix = f"{source.name}/" if len(sources) > 1 else ""  # It may be a label or a split.
        inside = list(_walk(source, importers, {_real_path(dataset)}, prefix))
        if format_name and not any(claims for _, claims in inside):
            inside = [_Candidate(file, importers) for file, _ in inside]
        candidates += inside
    for importer in importers:
        _add_companions(importer, candidates)
    if names_media and any(claims and _sort(claims[0]) == "table" for _, claims in candidates):
        candidates = [each for each in candidates if extension(each.file.name) not in MEDIA]
    leftovers.refuse_known_traps([file for file, _ in candidates], format_name)
    try:
        importer = _choose_importer(candidates, ", ".join(map(str, sources[:3])))
    except ValueError:
        leftovers.refuse_pointers([file for file, _ in candidates[:100]], loose=False)
        raise
    for file, claims in named:
        if importer not in claims:
            raise _format_error(
                f"{file.path} does not look like {importer.name}, as the other files do. Leave "
                "it out, or pass --format."
            )
    files = [file for file, claims in candidates if importer in claims]
    for path in filter(None, (local_path(file.path) for file in files)):
        if path.exists() and not (path.is_file() or path.is_dir()):
            raise ValueError(f"{path} cannot be read twice. Save it to a file first.")
    leftovers.refuse_pointers(files, importer.loose)
    others = [file for file, claims in candidates if importer not in claims]
    masks = find_masks(files) if importer.name == "images" else []
    paired = {id(mask) for own in pair_masks(files, masks).values() for mask in own.values()}
    masks = [mask for mask in masks if id(mask) not in paired]
    media = []
    if not skip_unused:
        # A user who names a format has chosen against the others of its sort. Text may be labels.
        rivals = [each for each in installed.values() if _sort(each) == _sort(importer)]
        rivals = [each for each in rivals if format_name and each.name != "text"]
        unused = [file for file in others if not any(each.claims(file.path) for each in rivals)]
        if any(option.name == "media_root" for option in importer.options):
            media = [file for file in unused if extension(file.name) in MEDIA]
            unused = [file for file in unused if extension(file.name) not in MEDIA]
        leftovers.refuse_unused_data([*masks, *unused], importer.name)
    skipped = [Skipped(file.name, f"not {importer.name}") for file in others]
    skipped += [Skipped(file.name, "a mask of no single image") for file in masks]
    left_out = set(map(id, masks))
    if not skip_unused:
        importer = replace(importer, split=partial(leftovers.refusing_unused, importer.split))
    return Source(importer, [file for file in files if id(file) not in left_out], skipped, media)


def _sort(importer: Importer) -> str:
    return "loose" if importer.loose else "corpus" if importer.companions else "table"


def _add_companions(importer: Importer, candidates: Sequence[_Candidate]) -> None:
    """Give an importer the files that describe its own, so that they pass for no table."""
    if importer.companions and (own := [file for file, claims in candidates if importer in claims]):
        others = [file for file, claims in candidates if importer not in claims]
        wanted = {str(file.path) for file in importer.companions(own, others)}
        for file, claims in candidates:
            if str(file.path) in wanted:
                claims[:] = [importer, *(other for other in claims if other.loose)]
            elif not wanted and _sort(importer) == "corpus" and importer in claims and claims[1:]:
                claims.remove(importer)  # Annotations without their images are a mere table.


def _choose_importer(candidates: Sequence[_Candidate], source: str) -> Importer:
    files: dict[str, list[File]] = {}
    importers = {}
    for file, claims in candidates:
        for importer in claims:
            files.setdefault(importer.name, []).append(file)
            importers[importer.name] = importer
    if not files:
        problem = f"Cannot tell the format of {source}. Pass --format."
        raise _format_error(problem) if candidates else ValueError(f"{source} has no files.")
    corpora = [name for name in files if _sort(importers[name]) == "corpus"]
    # A table beside one README is a table. Images beside one table are images.
    best = max(files, key=lambda name: (len(files[name]) - 2 * importers[name].loose, name))
    tables = corpora or [name for name in files if not importers[name].loose]
    most = all(len(files[best]) > len(files[name]) for name in tables)
    if importers[best].loose and most and not corpora:
        return importers[best]
    if len(tables) > 1:
        seen = " and ".join(f"{name} ({files[name][0].name})" for name in tables)
        raise ValueError(f"{source} has files of {seen}. Choose one with --format.")
    return importers[tables[0]]


def _files_below(path: AnyPath) -> Iterator[AnyPath]:
    if _is_folder(path):
        for child in _children(path):
            if child.name != ".DS_Store":
                yield from _files_below(child)
    else:
        yield path


def fingerprint(files: Sequence[File]) -> tuple[str, list[str]]:
    """Hash the files' names and contents, and each one's content. Journals store these."""
    digest, each = xxhash.xxh3_128(), []
    for file in files:
        own = xxhash.xxh3_64()
        for path in _files_below(file.path):
            digest.update(f"{file.name}\0{path.name}\0".encode(errors="surrogatepass"))
            for piece in storage_of(path).identify(path):
                digest.update(piece)
                own.update(piece)
        each.append(own.hexdigest())
    return digest.hexdigest(), each


def modification_stamp(files: Sequence[File]) -> int:
    """Return a number that changes when a local file is written to."""
    digest = xxhash.xxh3_64()
    for local in filter(None, (local_path(file.path) for file in files)):
        for path in _files_below(local):
            status = path.stat()
            digest.update(b"%d %d " % (status.st_size, status.st_mtime_ns))
    return digest.intdigest()
