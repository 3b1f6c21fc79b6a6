"""Between datapoints and Ray's blocks, which are Arrow tables.

Ray would infer a column's type from its values, and change those that do not fit: it fills
dicts up with None and casts arrays. So we choose, and keep as Python objects what Arrow cannot
hold exactly.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from granular.codecs import TypeName

# The Python type and the Arrow type of our scalars.
_SCALARS = {
    "bool": (bool, "bool"),
    "bytes": (bytes, "binary"),
    "float": (float, "double"),
    "i64": (int, "int64"),
    "int": (int, "int64"),
    "u64": (int, "uint64"),
    "utf8": (str, "string"),
}


def _tensor_kind(value: Any) -> tuple[str, int] | None:
    """Return the dtype and rank of an array that Ray's tensor columns hold exactly."""
    if type(value) is np.ndarray and value.dtype.kind in "biuf" and value.dtype.isnative:
        return (value.dtype.name, value.ndim) if value.ndim and value.itemsize <= 8 else None
    return None


def as_objects(values: Sequence[Any]) -> Any:
    """Return a column that holds any Python values."""
    from ray.data.extensions import ArrowPythonObjectArray

    return ArrowPythonObjectArray.from_objects(values)


@dataclass(frozen=True)
class ColumnType:
    """How one key goes into blocks. With neither `scalar` nor `tensor`, it goes as objects."""

    key: str
    scalar: str | None = None
    sequence: bool = False
    tensor: tuple[str, int] | None = None

    @classmethod
    def choose(cls, key: str, type_name: str, samples: Sequence[Any]) -> "ColumnType":
        """Choose once for the whole dataset, since Ray cannot join tensors with anything else."""
        if (base := TypeName(type_name).base) in _SCALARS:
            return cls(key, base, "[]" in type_name)
        kinds = set(map(_tensor_kind, samples))
        return cls(key, tensor=kinds.pop() if len(kinds) == 1 and "?" not in type_name else None)

    def column(self, values: list[Any], first: int) -> Any:
        """Return the column for the datapoints from index `first` on."""
        import pyarrow as pa
        from ray.data.extensions import ArrowTensorArray

        if self.tensor:
            for index, value in enumerate(values, first):
                if _tensor_kind(value) != self.tensor:
                    raise ValueError(
                        f"The key {self.key!r} went to Ray as {self.tensor[0]} tensors of rank "
                        f"{self.tensor[1]}, but datapoint {index} has {value!r:.80}. Pass "
                        f"objects=[{self.key!r}] to granular.ray.read."
                    )
            return ArrowTensorArray.from_numpy(values)
        if self.scalar and not (self.sequence and any(type(v) is not list for v in values)):
            kind, alias = _SCALARS[self.scalar]
            items = (item for value in values for item in value) if self.sequence else values
            # Among numbers, Ray's NumPy batches would turn None into NaN.
            if set(map(type, items)) <= ({kind, type(None)} if kind in (str, bytes) else {kind}):
                arrow = pa.type_for_alias(alias)
                with contextlib.suppress(OverflowError):
                    return pa.array(values, pa.list_(arrow) if self.sequence else arrow)
        return as_objects(values)


def rows(block: Any, spec: Mapping[str, str]) -> Iterator[dict[str, Any]]:
    """Yield a block's rows. Lists of numbers become arrays for the keys that `spec` says are."""
    from ray.data.block import BlockAccessor

    table = BlockAccessor.for_block(block).to_arrow()
    dtypes = {
        key: dtype
        for key in table.column_names
        if TypeName(spec.get(key, "")).base in ("array", "zarr")
        and (dtype := _list_dtype(table[key]))
    }
    row: Any
    for row in BlockAccessor.for_block(table).iter_rows(public_row_format=True):
        for key, dtype in dtypes.items():
            row[key] = _as_arrays(row[key], dtype, "[]" in spec[key])
        yield row


def _list_dtype(column: Any) -> np.dtype[Any] | None:
    """Return the dtype of a column of nested lists of numbers, unless a number is missing."""
    import pyarrow as pa
    import pyarrow.compute as pc

    lists = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)
    if not isinstance(column.type, lists):
        return None
    while isinstance(column.type, lists):
        column = pc.list_flatten(column)
    numeric = pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean
    if column.null_count or not any(test(column.type) for test in numeric):
        return None
    dtype: np.dtype[Any] = np.dtype(column.type.to_pandas_dtype())
    return dtype


def _as_arrays(value: Any, dtype: np.dtype[Any], sequence: bool) -> Any:
    if value is None:
        return None
    if sequence:
        return [_as_arrays(item, dtype, False) for item in value]
    return np.asarray(value, dtype)


def map_rows(function: Callable[[dict[str, Any]], Mapping[str, Any]], block: Any) -> Any:
    """Return a block of objects, with the function's result for each row."""
    import pyarrow as pa

    columns: dict[str, list[Any]] = {}
    for number, result in enumerate(map(function, rows(block, {}))):
        if not isinstance(result, Mapping) or (number and result.keys() != columns.keys()):
            raise ValueError(
                f"The function must return dicts with the same keys, but gave {result!r:.200}."
            )
        for key, value in result.items():
            columns.setdefault(key, []).append(value)
    return pa.table({key: as_objects(values) for key, values in columns.items()})
