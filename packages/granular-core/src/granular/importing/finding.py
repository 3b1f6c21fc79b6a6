"""Find the files that a source names, and the importer that reads them."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import xxhash

from bagfile.columns import AnyPath, StorePath, is_local
from granular.importing.formats import installed_importers
from granular.importing.importer import File, Importer, Skipped

_CLUTTER = {"__macosx", "thumbs.db", "desktop.ini"}


@dataclass
class Found:
    """The importer, its files in order, and the files of other formats."""

    importer: Importer
    files: list[File]
    others: list[Skipped]


def _is_folder(path: AnyPath) -> bool:
    if is_local(path):
        return path.is_dir()
    if isinstance(path, StorePath) and (path.is_web or path.is_file()):
        return False
    return any(True for _ in path.glob("*"))


def _natural(path: AnyPath) -> tuple[list[Any], str]:
    """Sort part-2 before part-10."""
    parts = re.split(r"([0-9]+)", path.name)
    return [int(part) if at % 2 else part for at, part in enumerate(parts)], path.name


def _children(folder: AnyPath) -> list[AnyPath]:
    # Unlike `glob`, `iterdir` raises for a folder that may not be read.
    return sorted(folder.iterdir() if is_local(folder) else folder.glob("*"), key=_natural)


def _walk(
    folder: AnyPath, importers: Sequence[Importer], avoid: set[str], prefix: str = ""
) -> Iterator[tuple[File, list[Importer]]]:
    """Yield what is below a folder, each with the importers that claim it."""
    avoid = avoid | {_real(folder)}  # A link may lead back up.
    for path in _children(folder):
        if path.name.startswith((".", "~$")) or path.name.lower() in _CLUTTER:
            continue
        claims = [importer for importer in importers if importer.claims(path)]
        if claims and not (is_local(path) and path.is_dir() and _real(path) in avoid):
            yield File(path, prefix + path.name), claims
        elif not _is_folder(path):
            yield File(path, prefix + path.name), []
        elif _real(path) not in avoid:
            yield from _walk(path, importers, avoid, f"{prefix}{path.name}/")


def _real(path: AnyPath) -> str:
    return os.path.realpath(path) if is_local(path) else str(path)


def _unknown(problem: str) -> ValueError:
    found = installed_importers()
    advice = f"{problem} The formats are: {', '.join(sorted(found.usable))}."
    return ValueError(" ".join([advice, *found.clashes.values(), *found.failures]))


def find(sources: Sequence[AnyPath], format_name: str | None, dataset: AnyPath) -> Found:
    """Return what to import. The folder of the dataset itself is passed over."""
    installed = installed_importers().usable
    if format_name is not None and format_name not in installed:
        raise _unknown(f"No importer is installed for the format {format_name!r}.")
    importers = [installed[format_name]] if format_name else list(installed.values())
    entries: list[tuple[File, list[Importer]]] = []
    named: list[tuple[File, list[Importer]]] = []
    for source in sources:
        folder = _is_folder(source)
        if not folder and not source.exists():
            raise FileNotFoundError(f"{source} does not exist.")
        claims = [importer for importer in importers if importer.claims(source)]
        if claims or not folder:
            named.append((File(source, source.name), importers if format_name else claims))
            entries.append(named[-1])
            continue
        prefix = f"{source.name}/" if len(sources) > 1 else ""  # It may be a label or a split.
        inside = list(_walk(source, importers, {_real(dataset)}, prefix))
        if format_name and not any(claims for _, claims in inside):
            inside = [(file, importers) for file, _ in inside]
        entries += inside
    for importer in importers:
        _add_companions(importer, entries)
    importer = _choose(entries, ", ".join(map(str, sources[:3])))
    for file, claims in named:
        if importer not in claims:
            raise _unknown(
                f"{file.path} does not look like {importer.name}, as the other files do. Leave "
                "it out, or pass --format."
            )
    files = [file for file, claims in entries if importer in claims]
    for file in files:
        if is_local(path := file.path) and path.exists() and not (path.is_file() or path.is_dir()):
            raise ValueError(f"{path} cannot be read twice. Save it to a file first.")
    reason = f"not {importer.name}"
    others = [Skipped(file.name, reason) for file, claims in entries if importer not in claims]
    return Found(importer, files, others)


def _add_companions(importer: Importer, entries: Sequence[tuple[File, list[Importer]]]) -> None:
    if importer.companions and (own := [file for file, claims in entries if importer in claims]):
        others = [file for file, claims in entries if importer not in claims]
        wanted = {str(file.path) for file in importer.companions(own, others)}
        for file, claims in entries:
            if str(file.path) in wanted:
                claims[:] = [importer, *(other for other in claims if other.loose)]


def _choose(entries: Sequence[tuple[File, list[Importer]]], source: str) -> Importer:
    files: dict[str, list[File]] = {}
    importers = {}
    for file, claims in entries:
        for importer in claims:
            files.setdefault(importer.name, []).append(file)
            importers[importer.name] = importer
    if not files:
        problem = f"Cannot tell the format of {source}. Pass --format."
        raise _unknown(problem) if entries else ValueError(f"{source} has no files.")
    # A table beside one README is a table. Images beside one table are images.
    best = max(files, key=lambda name: (len(files[name]) - 2 * importers[name].loose, name))
    tables = [name for name in files if not importers[name].loose]
    if importers[best].loose and all(len(files[best]) > len(files[name]) for name in tables):
        return importers[best]
    if len(tables) > 1:
        seen = " and ".join(f"{name} ({files[name][0].name})" for name in tables)
        raise ValueError(f"{source} has files of {seen}. Choose one with --format.")
    return importers[tables[0]]


def _leaves(path: AnyPath) -> Iterator[AnyPath]:
    if _is_folder(path):
        for child in _children(path):
            if child.name != ".DS_Store":
                yield from _leaves(child)
    else:
        yield path


def fingerprint(files: Sequence[File]) -> str:
    """Hash the files' names and contents. A store has hashed its objects already."""
    digest = xxhash.xxh3_128()
    for file in files:
        for path in _leaves(file.path):
            digest.update(f"{file.name}\0{path.name}\0".encode(errors="surrogatepass"))
            if isinstance(path, StorePath):
                digest.update(repr(tuple(path.version())).encode())
                continue
            with path.open("rb") as handle:
                while block := handle.read(1 << 20):
                    digest.update(block)
                digest.update(b"\0%d\0" % handle.tell())
    return digest.hexdigest()


def stamp(files: Sequence[File]) -> int:
    """Return a number that changes when a local file is written to."""
    digest = xxhash.xxh3_64()
    for file in files:
        for path in _leaves(file.path) if is_local(file.path) else ():
            status = path.stat()
            digest.update(b"%d %d " % (status.st_size, status.st_mtime_ns))
    return digest.intdigest()
