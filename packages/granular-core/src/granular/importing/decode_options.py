"""Choose the options with which a column of unlike media files reads alike, and so batches."""

import contextlib
from collections.abc import Iterable
from typing import Any

from granular.codecs import TypeName, installed_codecs
from granular.datasets import Reader

Form = frozenset[tuple[str, Any]]
"""A codec's `file_options` for some file."""


def find_forms(type_name: str, values: Iterable[Any]) -> set[Form]:
    """Return the forms of those values that are files, or lists of files."""
    codec = installed_codecs().usable.get(TypeName(type_name).base)
    forms: set[Form] = set()
    if codec and codec.file_options:
        for value in values:
            for file in value if type(value) is list else [value]:
                with contextlib.suppress(ValueError):  # Storing it says what is wrong, and where.
                    if type(file) is bytes:
                        forms.add(frozenset(codec.file_options(file).items()))
    return forms


def common_options(type_name: str, forms: set[Form]) -> dict[str, Any]:
    """Return the options for files of these forms. If they are all alike, none are needed."""
    codec = installed_codecs().usable.get(TypeName(type_name).base)
    if len(forms) < 2 or not (codec and codec.common_options):
        return {}
    return codec.common_options(sorted((dict(sorted(form)) for form in forms), key=repr))


def widened(type_name: str, before: dict[str, Any], forms: set[Form]) -> dict[str, Any]:
    """Return options that hold all that the earlier ones did, and files of these forms."""
    if not forms or not all(before.keys() <= dict(form).keys() for form in forms):
        return before  # The user chose these, and no import.
    forms = forms | {frozenset(before.items())}
    return common_options(type_name, forms) if len(forms) > 1 else before


def options_after_append(reader: Reader, key: str, forms: set[Form]) -> dict[str, Any]:
    """Return a key's options once files of these forms have joined those that it has."""
    type_name = reader.spec[key]
    if before := reader.decode_options(key):
        return widened(type_name, before, forms)
    old: set[Form] = set()
    plain = TypeName(type_name).without("?", "[]", "+zstd")
    with reader.stored(key) as stored:
        for (value,) in stored.scan([key], {plain: bytes}):
            old |= find_forms(type_name, [value])
            if len(old | forms) == 1 and old:
                return {}  # The new files are like the first, so they change nothing.
    return common_options(type_name, old | forms)


def note(key: str, options: dict[str, Any]) -> str:
    """Tell the user how a key will read."""
    return (
        f"The files of {key!r} are not all alike, so they are read with the options {options}, "
        "which lose nothing. For others, pass options= to granular.open."
    )
