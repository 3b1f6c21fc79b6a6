"""The options that an import takes in any format."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class ImportOptions:
    """The arguments of `import_data` that decide which columns and values are stored."""

    keys: Sequence[str] | None
    types: Mapping[str, str]
    missing: Sequence[str]
    decimal_comma: bool
    skip_broken: bool

    def mark_missing(self, values: Sequence[Any]) -> Sequence[Any]:
        """Return the values, with None for each text that the user says means "missing"."""
        if not (missing := self.missing):
            return values
        return [None if type(value) is str and value in missing else value for value in values]


def split_dtype(type_name: str) -> tuple[str, str | None]:
    """Split a type that the user chose, such as `array:int32?`, into `array?` and `int32`."""
    match = re.fullmatch(r"array:(\w+)(.*)", type_name)
    if not match:
        return type_name, None
    try:
        if (dtype := np.dtype(match[1])).kind in "biuf":
            return f"array{match[2]}", dtype.name
    except TypeError:
        pass
    raise ValueError(f"In {type_name!r}, name a dtype of numbers, such as int32 or float32.")
