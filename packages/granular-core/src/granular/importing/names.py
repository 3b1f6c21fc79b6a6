"""From the names of a source's columns to the keys of a dataset."""

import re
import unicodedata
from collections.abc import Iterable

from granular.datasets.format.references import REFS
from granular.datasets.format.spec import MAX_KEY_BYTES
from granular.importing.importer import Name

RULE = (
    "Keys name files. Spaces around a name go; a leading dot, a control character and each of "
    "/ \\ < > : \" | ? * become _; an empty name becomes 'column'; a long one is cut; and 'refs', "
    "or a name that is taken in any letter case, gets _2, _3 and so on."
)
_UNFIT = re.compile(r'[/\\<>:"|?*\x00-\x1f\ud800-\udfff]|^\.')


def text(name: Name) -> str:
    """Return a name as the source spells it."""
    return name if isinstance(name, str) else name[0]


def _stem(name: Name) -> str:
    stem = _UNFIT.sub("_", text(name).strip()) or "column"
    return _cut(stem, MAX_KEY_BYTES)


def _cut(key: str, size: int) -> str:
    return key.encode()[:size].decode(errors="ignore")


def _folded(key: str) -> str:
    return unicodedata.normalize("NFC", key.casefold())  # macOS also ignores how accents compose.


def to_keys(names: Iterable[Name]) -> dict[Name, str]:
    """Give each name its key. A name that is fit as it stands has the first claim."""
    keys = {name: _stem(name) for name in names}
    taken, numbers = {REFS}, dict[str, int]()
    waiting = []
    for name in sorted(keys, key=lambda name: keys[name] != name):
        if _folded(keys[name]) in taken:
            waiting.append(name)
        taken.add(_folded(keys[name]))
    for name in waiting:
        stem = keys[name]
        while _folded(keys[name]) in taken:
            number = numbers[stem] = numbers.get(stem, 1) + 1
            keys[name] = f"{_cut(stem, MAX_KEY_BYTES - 1 - len(str(number)))}_{number}"
        taken.add(_folded(keys[name]))
    return keys


def may_become(name: Name, wanted: Iterable[str]) -> bool:
    """Tell, without seeing the other names, whether this one bears on the keys that are wanted."""
    stem = _folded(_stem(name))[: MAX_KEY_BYTES // 5]
    return any(_folded(_stem(key)).startswith(stem) for key in wanted)
