"""What the user asks for, and what the first pass decides. The journal stores both, by field."""

import itertools
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np

from bagfile import CorruptBagError
from bagfile.storage import AnyPath
from granular.codecs import TypeName
from granular.datasets import DECODE_OPTIONS
from granular.importing.importer import ColumnName, Skipped

MAX_LISTED = 100
_OF_KEYS = "class_names", "source_types", "column_order", DECODE_OPTIONS  # Joined key by key.
CUTS = 1  # Raise it when an importer of ours cuts its files into other chunks than before.


class ImportOptions(NamedTuple):
    """The arguments of `import_data` that decide which columns and values are stored."""

    keys: Sequence[str] | None
    types: Mapping[str, str]
    missing: Sequence[str]
    decimal_comma: bool
    skip_broken: bool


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


def merge_attrs(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, Any]:
    """Join attributes. Another value for a name that is taken gets `_2`, `_3` and so on."""
    joined = dict(old)
    for name, value in new.items():
        if name in _OF_KEYS:
            joined.setdefault(name, value)
            continue
        for each in itertools.chain([name], (f"{name}_{n}" for n in itertools.count(2))):
            # By their text, so that NaN equals itself.
            if (kept := joined.setdefault(each, value)) is value or _text(kept) == _text(value):
                break
    return joined


def _text(value: Any) -> str:
    return json.dumps(value, sort_keys=True, default=repr)


class ColumnPlan(NamedTuple):
    """How one column of the source becomes a key of the dataset."""

    name: ColumnName
    key: str
    type: str
    forced: bool = False  # The user chose the type, so values may need converting, or not fit.
    dtype: str | None = None  # With `rank`: the array that a list becomes.
    rank: int = 1
    inner: Sequence[int] = ()  # The sizes after the first axis, for a list that is empty.

    @property
    def plain_type(self) -> TypeName:
        """The type without `?` and `+zstd`, which do not change what a value may be."""
        return TypeName(self.type).without("?", "+zstd")

    @property
    def holds_text(self) -> bool:
        """Whether a cell of `""` is a value, and not a missing one."""
        return self.plain_type in ("utf8", "bytes")


@dataclass
class Plan:
    """All that the second pass needs, and all that the user is told."""

    columns: list[ColumnPlan] = field(default_factory=list)
    counts: list[int] = field(default_factory=list)  # The datapoints of each chunk.
    length: int = 0
    notes: list[str] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)
    skipped_count: int = 0
    # The broken rows, under their chunk's number, which JSON needs as text.
    broken: dict[str, list[int]] = field(default_factory=dict)
    attrs: dict[str, Any] = field(default_factory=dict)  # The dataset's.
    start: int = 0  # The datapoints that the dataset had before, if these are appended.
    cuts: int = 0  # The `CUTS` of the release that made `counts`.

    def to_journal(self) -> dict[str, Any]:
        """Return the fields as JSON values, without those that few imports use."""
        stored = vars(self) | {"columns": [c if c.inner else c[:-1] for c in self.columns]}
        return {
            name: value
            for name, value in stored.items()
            if value or name not in ("attrs", "start", "cuts")
        }

    @classmethod
    def from_journal(cls, stored: Mapping[str, Any], dataset: AnyPath) -> Self:
        """Restore a plan, with the tuples that JSON turned into lists."""
        try:
            plan = cls(**stored)
            columns: list[Any] = plan.columns
            plan.columns = [
                ColumnPlan(n if type(n) is str else tuple(n), *rest) for n, *rest in columns
            ]
            plan.skipped = [Skipped(*skipped) for skipped in plan.skipped]
        except (TypeError, ValueError) as error:
            raise CorruptBagError(f"The import.json in {dataset} is damaged: {error}.") from None
        return plan

    def skip(self, skipped: Skipped) -> None:
        """Count something that is left out, and list it if the list is still short."""
        self.skipped_count += 1
        if len(self.skipped) < MAX_LISTED:
            self.skipped.append(skipped)
