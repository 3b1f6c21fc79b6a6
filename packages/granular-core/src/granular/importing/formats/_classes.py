"""The split and the class that a file has by the folders that it lies in."""

import contextlib
import re
import unicodedata
from collections.abc import Callable, Collection, Mapping
from typing import Any

from bagfile.storage import AnyPath, local_path, storage_of
from granular.importing.formats._masks import holds_images
from granular.importing.formats._splits import is_split, split_words, without_split
from granular.importing.importer import File

_MAX_NAMES = 100_000  # Past this, labels are ids, too sparse for a list of names.

Wanted = Callable[[str], bool]  # Tells the name of a file that would be imported.


def find_labels(
    folders: Mapping[str, File], wanted: Wanted
) -> tuple[dict[str, dict[str, Any]], list[str]]:
    """Return the columns that each folder gives its files, and the classes' names by label.

    `folders` has one file of each folder.
    """
    parts = {folder: _composed(folder).split("/") if folder else [] for folder in folders}
    columns: dict[str, dict[str, Any]] = {folder: {} for folder in folders}
    depths = range(max(map(len, parts.values()), default=0))
    levels = [at for at in depths if _are_splits([p[at:] for p in parts.values() if p[at:]])]
    # Of `train/train/` and `train/val/`, the level that tells them apart counts.
    levels.sort(key=lambda at: len({p[at] for p in parts.values() if p[at:]}) == 1)
    for folder, rest in parts.items() if levels else ():
        columns[folder]["split"] = rest[levels[0]] if rest[levels[0] :] else None
        rest[:] = [name for at, name in enumerate(rest) if at not in levels]
    filled = [rest for rest in parts.values() if rest]
    while len({rest[0] for rest in filled}) == 1 and all(len(rest) > 1 for rest in filled):
        for rest in filled:  # This folder only wraps the others.
            del rest[0]
    names = {rest[0] for rest in filled}
    first = next((folder for folder, rest in parts.items() if rest), None)
    if first and not all(map(holds_images, names)):  # Its `masks` would pass for a class.
        names |= _classes_of_other_splits(folders[first], len(parts[first]), names, wanted)
    if len(names) < 2:
        return columns, []
    numbers = _numbers(names)
    for folder, rest in parts.items():
        name = rest[0] if rest else None
        columns[folder] |= {"label": numbers[name] if name else None, "label_name": name}
    return columns, names_by_label({number: name for name, number in numbers.items()})


def names_by_label(names: Mapping[int, str]) -> list[str]:
    """Return a list of the classes' names, in which a label with no class has its number."""
    count = max(names) + 1 if max(names) < max(_MAX_NAMES, len(names)) else 0
    return [names.get(label, str(label)) for label in range(count)]


def _composed(name: str) -> str:
    return unicodedata.normalize("NFC", name)  # macOS may spell an accent apart from its letter.


def _are_splits(paths: list[list[str]]) -> bool:
    """Tell whether these paths start with splits. `train` among `car` and `bus` is a class."""
    tops = {path[0] for path in paths}
    named = [words[0].lower() for words in map(split_words, tops) if words]
    if all(map(is_split, tops)) or (len(set(named)) > 1 and 2 * len(named) >= len(tops)):
        return True
    # A split of any name, such as `holdout`, has the same classes as `train`.
    inside = {path[1] for path in paths if path[1:] and is_split(path[0])}
    beside = {path[1] for path in paths if path[1:] and not is_split(path[0])}
    return len(tops) <= 3 and len(inside & beside) > 1 and not any(map(is_split, inside))


def _numbers(names: Collection[str]) -> dict[str, int]:
    """Number the classes. Folders that are all named by numbers keep those."""
    if all(re.fullmatch(r"-1|[0-9]{1,18}", name) for name in names):
        numbers = {name: int(name) for name in names}
        if len(set(numbers.values())) == len(numbers):
            return numbers
    return {name: number for number, name in enumerate(sorted(names))}


def _classes_of_other_splits(file: File, depth: int, own: set[str], wanted: Wanted) -> set[str]:
    """Return the classes of the splits beside this file's, which may be imported on their own.

    The file lies `depth` folders deep, counting that of its class.
    """
    folder = (local.absolute() if (local := local_path(file.path)) else file.path).parent
    for _ in range(depth):
        folder = folder.parent
    wrappers: list[str] = []
    while not split_words(folder.name):
        if len(wrappers) > file.name.count("/") - depth:
            return set()
        wrappers.insert(0, folder.name)
        folder = folder.parent
    others = [
        path
        for path in _children(folder.parent)
        if split_words(path.name) and without_split(path.name) == without_split(folder.name)
    ]
    found = [
        {_composed(path.name) for path in _children(parent) if _holds(path, wanted)}
        for parent in (other / "/".join(wrappers) for other in others)
    ]
    names = set(own)
    for _ in found:  # A split with none of the classes, as `test/unknown`, has no say.
        names = names.union(*(classes for classes in found if classes & names))
    return names


def _children(folder: AnyPath) -> list[AnyPath]:
    with contextlib.suppress(OSError):
        children = storage_of(folder).list_folder(folder)
        return [path for path in children if not path.name.startswith((".", "__MACOSX"))]
    return []


def _holds(folder: AnyPath, wanted: Wanted, depth: int = 3) -> bool:
    """Tell whether a folder has a file to import, at most so many levels down."""
    children = [] if wanted(folder.name) or not depth else _children(folder)
    return any(wanted(path.name) for path in children) or any(
        _holds(path, wanted, depth - 1) for path in children
    )
