"""Read batches from a user's subclass, whose own `__getitem__` expects one index at a time."""

import contextvars
import types
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from bagfile.lowlevel import clip, many_indices
from granular.datasets.read.column import as_column
from granular.datasets.read.masks import Mask, cut, of_row, sound_key
from granular.ragged import Ragged

# The ids of the readers whose override is running. A `take` from there reads the stored values.
_inside: contextvars.ContextVar[tuple[int, ...]] = contextvars.ContextVar("inside", default=())


class Override:
    """Stands in for a subclass's `__getitem__`, and hands it many indices one at a time."""

    def __init__(self, method: Any) -> None:
        self.method = method

    def __get__(self, reader: Any, owner: type | None = None) -> Any:
        return self if reader is None else types.MethodType(self, reader)

    def __call__(self, reader: Any, index: Any) -> Any:
        read = self.method.__get__(reader, type(reader))
        token = _inside.set((*_inside.get(), id(reader)))
        try:
            where, mask = index if isinstance(index, tuple) and len(index) == 2 else (index, None)
            if not isinstance(where, slice | range | list) and not getattr(where, "ndim", 0):
                return read(index)
            numbers = many_indices(where, len(reader)).tolist()
            points = list(map(read, numbers))
        finally:
            _inside.reset(token)
        if mask is None and not all(isinstance(point, Mapping) for point in points):
            return points
        return columns(reader, points, mask, None)


def is_running(reader: Any) -> bool:
    """Tell whether the caller is within this reader's own `__getitem__`."""
    return id(reader) in _inside.get()


def columns(
    reader: Any, points: list[Any], mask: Mask, ragged: Collection[str] | None
) -> dict[str, Any]:
    """Mask datapoints, and make columns of them as `take` does, or lists if `ragged` is None."""
    keys = list(points[0] if points and isinstance(points[0], Mapping) else reader.spec)
    if not all(isinstance(point, Mapping) and point.keys() == {*keys} for point in points):
        raise TypeError(
            f"{type(reader).__name__}.__getitem__ must return dicts with the same keys to be read "
            "as columns. Read it one index at a time."
        )
    if not isinstance(mask, Mapping):
        wanted = keys if mask is None else [mask] if isinstance(mask, str) else mask
        mask = dict.fromkeys(wanted, True)
    mask = {sound_key(key, keys): window for key, window in mask.items()}
    for key in (*mask, *(ragged or ())):
        if points and key not in keys:
            raise KeyError(f"{type(reader).__name__} gives no key {key!r}. Its keys are {keys}.")
    table = {
        key: [_part(point[key], window, row) for row, point in enumerate(points)]
        for key, window in mask.items()
        if not isinstance(window, bool | np.bool_) or window
    }
    if ragged is None:
        return table
    return {key: _column(values, key in ragged) for key, values in table.items()}


def _part(value: Any, window: Any, row: int) -> Any:
    if window is None or isinstance(window, bool | np.bool_):
        return value
    if isinstance(window, range):
        return [value[index] for index in clip(window, len(value))]
    return cut(value, of_row(window, row))


def _column(values: list[Any], ragged: bool) -> Any:
    kinds = set(map(type, values))
    if len(kinds) == 1 and isinstance(values[0], int | float | np.number | np.bool_ | np.ndarray):
        forms = {(array.dtype, array.shape) for array in map(np.asarray, values)}
        if len(forms) == 1 and not np.asarray(values[0]).dtype.hasobject:
            return as_column(np.array(values), ragged)
    if ragged and kinds == {list}:
        try:
            arrays = [np.array(value) for value in values]
            like = next((array for array in arrays if len(array)), arrays[0])
            if like.dtype.kind in "biufc":
                return Ragged.fromlist([array if len(array) else like[:0] for array in arrays])
        except (TypeError, ValueError):
            return values
    return as_column(values, ragged)
