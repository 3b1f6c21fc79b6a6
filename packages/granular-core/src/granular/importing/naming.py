"""From the names of a source's columns to the keys of a dataset."""

import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping

from granular.importing.importer import ColumnName

RULE = (
    "Keys name files. Spaces around a name go; a leading dot, a control character and each of "
    "/ \\ < > : \" | ? * become _; an empty name becomes 'column'; a long one is cut; and 'refs', "
    "or a name that is taken in any letter case, gets _2, _3 and so on."
)
# What the dataset format allows a key to be.
_MAX_KEY_BYTES, _RESERVED_KEY = 200, "refs"
_UNFIT = re.compile(r'[/\\<>:"|?*\x00-\x1f\ud800-\udfff]|^\.')


def spelling(name: ColumnName) -> str:
    """Return a name as the source spells it."""
    return name if isinstance(name, str) else name[0]


def _stem(name: ColumnName) -> str:
    stem = _UNFIT.sub("_", spelling(name).strip()) or "column"
    return _cut(stem, _MAX_KEY_BYTES)


def _cut(key: str, size: int) -> str:
    return key.encode()[:size].decode(errors="ignore")


def _folded(key: str) -> str:
    return unicodedata.normalize("NFC", key.casefold())  # macOS also ignores how accents compose.


def to_keys(names: Iterable[ColumnName]) -> dict[ColumnName, str]:
    """Give each name its key. Of two that want the same key, one that needs no change wins."""
    keys = {name: _stem(name) for name in names}
    taken, numbers = {_RESERVED_KEY}, dict[str, int]()
    waiting = []
    for name in sorted(keys, key=lambda name: keys[name] != name):
        if _folded(keys[name]) in taken:
            waiting.append(name)
        taken.add(_folded(keys[name]))
    for name in waiting:
        stem = keys[name]
        while _folded(keys[name]) in taken:
            number = numbers[stem] = numbers.get(stem, 1) + 1
            keys[name] = f"{_cut(stem, _MAX_KEY_BYTES - 1 - len(str(number)))}_{number}"
        taken.add(_folded(keys[name]))
    return keys


def are_keys(names: Collection[ColumnName], has_sequence: bool) -> bool:
    """Tell whether a dataset can have these names as they are, though `to_keys` would tidy some."""
    texts = [name for name in names if isinstance(name, str) and not _UNFIT.search(name)]
    fitting = {_folded(name) for name in texts if 0 < len(name.encode()) <= _MAX_KEY_BYTES}
    return len(fitting) == len(names) and not (has_sequence and _RESERVED_KEY in fitting)


def may_become(name: ColumnName, wanted: Iterable[str]) -> bool:
    """Tell whether a column could get one of the wanted keys, or take it from another column.

    A worker sees only its chunk's names, so it keeps every column that may turn out to matter.
    """
    stem = _folded(_stem(name))[: _MAX_KEY_BYTES // 5]
    return any(_folded(_stem(key)).startswith(stem) for key in wanted)


def look_up(
    words: Iterable[str],
    keys: Mapping[ColumnName, str],
    ignored: Iterable[ColumnName],
    option: str,
    optional: Collection[str] = (),
) -> dict[ColumnName, str]:
    """Return the column that the user means by each word: a name in the source, or a key."""
    meanings = {key: name for name, key in keys.items()} | {name: name for name in keys}
    for word in words:
        if word not in meanings and word not in optional:
            known = [*keys.values(), *map(spelling, ignored)]
            raise ValueError(f"{option} names {word!r}, but the columns are {known!r:.1000}.")
    return {meanings[word]: word for word in words if word in meanings}
