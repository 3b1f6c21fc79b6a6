"""Give each field of the annotations a key, whose value has an item for each annotation."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from granular.codecs import BUILTIN
from granular.importing.formats.coco.annotations import INSTANCES, AnnotationFile, Form

_MEASURES = {"bbox", "area", "keypoints"}  # Floats, even if one corpus has only whole numbers.


class Column(NamedTuple):
    """One field of a task's annotations. All types are optional, so that a batch is a list."""

    task: str
    field: str
    type: str
    dtype: str | None = None
    shape: tuple[int, ...] = ()  # Of one annotation's value.

    @property
    def key(self) -> str:
        """The name in the dataset."""
        return key_of(self.task, self.field)


_BOXES = [
    Column(INSTANCES, "bbox", "array?", "float64", (4,)),
    Column(INSTANCES, "category_id", "array?", "int64"),
]


def key_of(task: str, field: str) -> str:
    """Name a field: `bbox` for instances, `stuff_bbox` for another task, or just `captions`."""
    if task == INSTANCES:
        taken = "id", "image", "path", "split", "width", "height"
        return f"annotation_{field}" if field in taken else field
    return task if task in (field, f"{field}s") else f"{task}_{field}"


def find_columns(sources: Sequence[AnnotationFile]) -> list[Column]:
    """Return a column for each field of each task, in the type that holds it in all the files."""
    counts, forms = Counter[str](), dict[tuple[str, str], Counter[Form]]()
    for source in sources:
        counts[source.task] += source.count
        for field, found in source.forms.items():
            forms.setdefault((source.task, field), Counter()).update(found)
    if not counts[INSTANCES] and any(s.task == INSTANCES for s in sources):  # All are background.
        return [*_BOXES, *find_columns([s for s in sources if s.task != INSTANCES])]
    return [
        _column(task, field, list(found) if found.total() == counts[task] else [])
        for (task, field), found in forms.items()
    ]


def _column(task: str, field: str, forms: list[Form]) -> Column:
    classes = set[type]().union(*(form.classes for form in forms))
    lengths = {form.length for form in forms}
    if classes == {str} and lengths == {None}:
        return Column(task, field, "utf8[]?")
    if len(lengths) != 1 or classes not in ({bool}, {int}, {float}, {int, float}):
        return Column(task, field, "msgpack?")
    is_float = float in classes or field in _MEASURES
    dtype = "bool" if bool in classes else "float64" if is_float else "int64"
    shape: tuple[int, ...] = () if (length := lengths.pop()) is None else (length,)
    if field == "keypoints" and length and not length % 3:
        shape = length // 3, 3
    return Column(task, field, "array?", dtype, shape)


def unpack(packed: Sequence[bytes | None], columns: Sequence[Column]) -> dict[str, list[Any]]:
    """Return the values of one task's columns, given each image's packed annotations."""
    rows = [None if each is None else BUILTIN["msgpack"].decode(each) for each in packed]

    def value(column: Column, annotations: list[dict[str, Any]]) -> Any:
        items = [annotation.get(column.field) for annotation in annotations]
        if not column.dtype:
            return items
        return np.array(items, column.dtype).reshape(len(items), *column.shape)

    return {c.key: [None if row is None else value(c, row) for row in rows] for c in columns}
