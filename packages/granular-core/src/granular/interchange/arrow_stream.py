"""A dataset as a stream of Arrow record batches."""

import functools
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from granular.interchange.arrow_columns import ArrowColumn
from granular.interchange.arrow_values import build
from granular.interchange.layouts import Layout
from granular.interchange.table import Table


class ArrowStream:
    """Some keys of a dataset, for pyarrow, DuckDB or Polars. Each query reads them from the start.

    Iterating gives pyarrow's `RecordBatch`es.

    Args:
        layouts: Those that earlier streams of this dataset have found. This one adds its own.
    """

    def __init__(self, table: Table, layouts: dict[str, Layout]) -> None:
        self._table, self._layouts = table, layouts

    def _columns(self) -> dict[str, ArrowColumn]:
        return {k: ArrowColumn(k, name, any_shapes=True) for k, name in self._table.types.items()}

    @functools.cached_property
    def schema(self) -> Any:
        """The `pyarrow.Schema`. Keys whose type does not settle it are read to find it."""
        columns = self._columns()
        new = {key: column for key, column in columns.items() if key not in self._layouts}
        # Arrays may be most of a dataset, so the first batch that has one decides.
        arrays = [key for key in new if self._table.types[key].base == "array"]
        for batch in self._table.batches([k for k in new if not (new[k].is_known or k in arrays)]):
            for key, records in batch.items():
                new[key].read(records)
        for key in arrays:
            for batch in self._table.batches([key]):
                new[key].read(batch[key])
                if new[key].layout != ["null"]:
                    break
        self._layouts |= {key: column.layout for key, column in new.items()}
        layouts = {key: column.nested(self._layouts[key]) for key, column in columns.items()}
        return pa.schema({key: build(_portable(each), []).type for key, each in layouts.items()})

    def __iter__(self) -> Iterator[Any]:
        schema, columns = self.schema, self._columns()
        for batch in self._table.batches(schema.names):
            arrays = []
            for key, column in columns.items():
                layout = self._layouts[key]
                is_guess = layout[0] == "array" and self._table.types[key].base == "array"
                decoded = column.read(batch[key], survey=is_guess)
                if is_guess and column.layout not in (layout, ["null"]):
                    raise ValueError(
                        f"The arrays of the key {key!r} differ in dtype or rank from the first "
                        "ones, so no one Arrow type holds them. Leave the key out with "
                        "reader.arrow(keys), or export the dataset to Parquet."
                    )
                arrays.append(decoded.array(_portable(layout)))
            yield pa.record_batch(arrays, schema=schema)

    def __arrow_c_schema__(self) -> object:
        return self.schema.__arrow_c_schema__()

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        batches = pa.RecordBatchReader.from_batches(self.schema, self)
        return batches.__arrow_c_stream__(requested_schema)


def _portable(layout: Layout) -> Layout:
    """Replace the types that DuckDB or Polars lack, with ones that hold the same values."""
    if layout[0] == "list":
        return ["list", _portable(layout[1])]
    if layout[0] == "dict":
        return ["dict", [[name, _portable(field)] for name, field in layout[1]]]
    if layout[0] == "array" and layout[1][1:] == "f2":
        return ["array", "<f4", layout[2]]
    return ["json"] if layout == ["int", "decimal256"] else layout
