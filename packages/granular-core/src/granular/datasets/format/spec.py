"""A dataset's spec: the type of each key."""

import enum
import json
import os
import re
from collections.abc import Iterable, Mapping

from bagfile import CorruptBagError
from bagfile.storage import AnyPath, read_file, write_file
from granular.codecs import TypeName

Spec = dict[str, str]

SPEC_FILE = "spec.json"
MAX_KEY_BYTES = 200

# Keys become file names. Reading refuses what could leave the folder; writing also refuses
# what some system cannot store, so that a dataset can be copied anywhere.
_ESCAPES = re.compile(r"[/\\:\0]" if os.name == "nt" else r"[/\0]")
_UNPORTABLE = re.compile(r'[/\\<>:"|?*\x00-\x1f\ud800-\udfff]|^\.|^$')


def check_keys(keys: Iterable[str], spec: Spec) -> list[str]:
    """Return keys as a list, or raise `KeyError` if the spec lacks one. A string is one key."""
    names = [keys] if isinstance(keys, str) else list(keys)
    for key in names:
        if key not in spec:
            raise KeyError(f"The dataset has no key {key!r}. Its keys are {list(spec)}.")
    return names


def check_spec(spec: Mapping[str, str]) -> Spec:
    """Return a spec to write, sorted by key."""
    if not isinstance(spec, Mapping) or not spec:
        raise TypeError(f"A spec maps one or more keys to types, as {{'x': 'int'}}; got {spec!r}.")
    folded: dict[str, str] = {}
    for key, type_name in spec.items():
        if not (isinstance(key, str) and isinstance(type_name, str) and TypeName(type_name).item):
            raise TypeError(f"A spec maps strings to type names, not {key!r} to {type_name!r}.")
        if _UNPORTABLE.search(key) or len(key.encode()) > MAX_KEY_BYTES:
            raise ValueError(
                f"The key {key!r} cannot name a file. Use 1 to {MAX_KEY_BYTES} bytes, with no "
                'leading dot, no control character and none of / \\ < > : " | ? *'
            )
        if (twin := folded.setdefault(key.casefold(), key)) != key:
            raise ValueError(
                f"The keys {twin!r} and {key!r} would share a file on macOS and Windows. "
                "Rename one of them."
            )
    return dict(sorted(spec.items()))


def parse_spec(found: object, source: AnyPath) -> Spec:
    """Check a spec that came from a file."""
    if not (isinstance(found, dict) and found and all(isinstance(t, str) for t in found.values())):
        raise CorruptBagError(f"{source} should map keys to type names, but has {found!r:.200}.")
    for key in found:
        if _ESCAPES.search(key):
            raise CorruptBagError(
                f"{source} has the key {key!r}, which names a file outside the dataset's folder."
            )
    return found


class Mark(enum.Enum):
    """White space after the JSON of a spec, which says what kind of manifest binds its folder."""

    SHARD = b" \t"
    PLAIN = b"\t"
    NONE = b""


def _parse_json(path: AnyPath, text: bytes | None) -> object:
    try:
        return None if text is None else json.loads(text)
    except (ValueError, RecursionError) as error:
        raise CorruptBagError(f"{path} is not valid JSON: {error}. Restore it.") from None


def read_json(path: AnyPath) -> object:
    """Return a file's JSON value, or None if there is no such file."""
    return _parse_json(path, read_file(path))


def read_marked_spec(folder: AnyPath) -> tuple[Spec | None, Mark]:
    """Return a folder's spec, or None if it has none, and its mark."""
    path = folder / SPEC_FILE
    if (text := read_file(path)) is None:
        return None, Mark.NONE
    mark = next((mark for mark in Mark if text.endswith(b"}" + mark.value)), Mark.NONE)
    return parse_spec(_parse_json(path, text), path), mark


def read_spec(folder: AnyPath) -> Spec | None:
    return read_marked_spec(folder)[0]


def write_spec(folder: AnyPath, spec: Spec, mark: Mark, like: AnyPath = None) -> None:
    write_file(folder / SPEC_FILE, [json.dumps(spec).encode(), mark.value], like=like)


def require_same_spec(spec: Spec, other: Spec, whose: str, others: str) -> None:
    """Raise, naming the first key on which two specs differ."""
    for key in {**spec, **other}:
        if spec.get(key) != other.get(key):
            first, second = (repr(each[key]) if key in each else "absent" for each in (spec, other))
            raise ValueError(
                f"The key {key!r} is {first} in {whose}, but {second} in {others}. A dataset has "
                "one spec: keep data with another in a folder of its own. To add a key, write it "
                "there and read both with granular.join."
            )
