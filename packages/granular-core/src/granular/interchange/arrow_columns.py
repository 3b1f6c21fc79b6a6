"""Turn a key's records into Arrow arrays, with no Python object for each where the type allows."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import msgpack
import numpy as np
import pyarrow as pa

from bagfile import Records
from granular import codecs
from granular.codecs import TypeName
from granular.interchange.arrow_values import build, lists_of, offsets_of, with_nulls
from granular.interchange.batches import RecordColumn
from granular.interchange.layouts import Layout, Survey
from granular.interchange.table import suffixes_of, undecoded
from granular.ragged import Ragged

# The layouts that follow from a type alone.
_KNOWN: dict[str, Layout] = {
    "i64": ["int", "int64"],
    "u64": ["int", "uint64"],
    "float": ["float"],
    "bool": ["bool"],
    "utf8": ["text"],
    "bytes": ["bytes"],
}


class ArrowColumn:
    """One key, whose records have no `+zstd`. Its layout widens to hold each batch that it reads.

    Args:
        any_shapes: As for a `Survey`.

    Attributes:
        is_known: Whether the type alone gives the layout.
    """

    def __init__(self, key: str, name: TypeName, any_shapes: bool = False) -> None:
        self.key, self._name = key, undecoded(name)
        self._suffixes = suffixes_of(name)
        base = self._name.base
        self._codec = codecs.find_decoder(base, codecs.decoders)
        is_builtin = base in codecs.BUILTIN and self._codec.decode is codecs.BUILTIN[base].decode
        self._base = base if is_builtin else ""
        self.is_known = self._base in _KNOWN
        self._survey = Survey(any_shapes)
        if self._base == "int":
            self._survey.add([0])

    @property
    def layout(self) -> Layout:
        """The layout of all that has been read, without the lists that the suffixes add."""
        return _KNOWN.get(self._base) or self._survey.layout()

    def nested(self, layout: Layout) -> Layout:
        """Return a layout with the lists that the suffixes add."""
        for _ in range(self._suffixes.count("[]") + self._name.is_sequence):
            layout = ["list", layout]
        return layout

    def read(self, column: RecordColumn, survey: bool = True) -> "Decoded":
        """Decode some records and, with `survey`, widen the layout to hold them."""
        try:
            with _naming(self.key):
                wrappers, records = self._unwrap(column)
                values = self._decode(records)
        except Exception:
            # Decoding singly names the datapoint.
            for _ in column.each(codecs.find_decoder(self._name.item, codecs.decoders).decode):
                pass
            raise
        if survey and not self.is_known:
            fits_int64 = self._base == "int" and isinstance(values, np.ndarray)
            with _naming(self.key):
                self._survey.add([int(values.min()), int(values.max())] if fits_int64 else values)
        return Decoded(self.key, values, wrappers)

    def _unwrap(self, column: RecordColumn) -> tuple[list[Any], Records]:
        """Take the suffixes off. Return what puts each back on an array, and the inner records."""
        records = column.records
        wrappers = [] if column.counts is None else [functools.partial(lists_of, column.counts)]
        for suffix in self._suffixes:
            if suffix == "[]":
                rows = [msgpack.unpackb(record) for record in records]
                if not set(map(type, rows)) <= {list}:
                    raise ValueError("A record is not a list.")
                inner = RecordColumn.of(self.key, 0, rows, is_sequence=True)
                records = inner.records
                wrappers.append(functools.partial(lists_of, inner.counts))
                continue
            flags = records.buffer[records.starts]
            present = flags == 1
            if not (records.sizes > 0).all() or ((records.sizes + flags != 1) & ~present).any():
                raise ValueError("A record does not say whether it has a value.")
            records = records[present].skip(1)
            wrappers.append(functools.partial(with_nulls, present=present))
        return wrappers, records

    def _decode(self, records: Records) -> Any:
        if self._base in ("utf8", "bytes"):
            data = records.end_to_end() if len(records) else np.zeros(0, np.uint8)
            buffers = [None, offsets_of(records.sizes).buffers()[1], pa.py_buffer(data)]
            kind = pa.string() if self._base == "utf8" else pa.binary()
            array = pa.Array.from_buffers(kind, len(records), buffers)
            if self._base == "utf8" and data.max(initial=0) > 127:
                array.validate(full=True)
            return array
        many = self._codec.decode_many if self._base and len(records) else None
        if (values := many(records) if many else None) is None:
            return [*map(self._codec.decode, records.tolist())]
        if self._base == "array" and isinstance(values, np.ndarray):
            shapes = np.tile(np.array(values.shape[1:], np.int64), (len(values), 1))
            return Ragged(values.reshape(-1), shapes)
        return values


class Decoded:
    """The values of one batch, which wait for their key's layout to be chosen."""

    def __init__(self, key: str, values: Any, wrappers: list[Any]) -> None:
        self._key, self._values, self._wrappers = key, values, wrappers

    def array(self, layout: Layout) -> Any:
        """Return the values as an Arrow array."""
        values = self._values
        with _naming(self._key):
            if isinstance(values, np.ndarray) and layout not in _KNOWN.values():
                values = values.tolist()  # Other batches have integers past 64 bits.
            array = values if isinstance(values, pa.Array) else build(layout, values)
            for wrap in reversed(self._wrappers):
                array = wrap(array)
        return array


@contextlib.contextmanager
def _naming(key: str) -> Iterator[None]:
    try:
        yield
    except (TypeError, OverflowError) as error:
        raise ValueError(
            f"Arrow cannot hold the key {key!r}: {error}. Leave it out with --keys, or export its "
            "stored bytes with --raw."
        ) from None
