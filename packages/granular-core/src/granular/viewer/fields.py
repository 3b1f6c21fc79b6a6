"""Read one key's values, their lengths, or only which are missing, as Arrow arrays.

Each batch gets an Arrow type of its own. `reader.arrow` would first read a whole key to find one
type for all, which nobody could watch or cancel, and it would end at the first damage.
"""

import enum
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bagfile import Ints, Records, StoreError
from bagfile.storage import concurrently
from granular import codecs
from granular.codecs import ByteRange, StoredItems, StoredValue, TypeName
from granular.datasets import Reader, missing_codec
from granular.interchange.arrow_columns import ArrowColumn
from granular.interchange.table import Table
from granular.preview import error_text
from granular.ragged import Ragged

_KINDS = {
    **dict.fromkeys(["int", "i64", "u64", "float"], "number"),
    **dict.fromkeys(["msgpack", "tree"], "nested"),
    "bool": "bool",
    "utf8": "text",
}
_SCALAR_KINDS = {"b": "bool", "i": "number", "u": "number", "f": "number", "M": "text", "U": "text"}
_UNITS = {"utf8": "characters", "array": "rows", "zarr": "rows", "bytes": "bytes"}
_MEDIA_UNITS = {"image": "pixels", "audio": "samples", "video": "frames"}
_STORED = "stored bytes"
# Values of more bytes than this, on average, are quicker to measure by their headers.
_BULKY = 32 << 10
_FIRST_ROWS, _MOST_ROWS, _PROBED_ROWS = 1 << 12, 1 << 16, 32
_NIL = b"\xc0"  # None, in msgpack.


class Aspect(enum.Enum):
    """What to read of a key. In each, a missing value is null."""

    VALUE = enum.auto()
    LENGTH = enum.auto()
    PRESENCE = enum.auto()


class Unreadable(NamedTuple):
    """Stands for one datapoint whose value is damaged."""

    reason: str


class Field:
    """One key, as a query sees it. Values have the types of the spec, whatever decodes the cells.

    Attributes:
        listed: Whether a datapoint has a list of values.
        classes: The names of the labels, if the key holds any.
    """

    def __init__(self, reader: Reader, key: str, attrs: Mapping[str, Any]) -> None:
        self.reader, self.key, self.type = reader, key, TypeName(reader.spec[key])
        self.listed = "[]" in self.type
        self.optional = not self.type.is_sequence and (
            "?" in self.type or _KINDS.get(self.type.base) == "nested"
        )
        named = attrs.get("class_names")
        names = named.get(key) if isinstance(named, dict) else None
        is_label = isinstance(names, list) and self.type.base in ("int", "i64", "u64")
        self.classes = [str(name) for name in names or ()] if is_label else []

    @functools.cached_property
    def size(self) -> int:
        """The stored bytes."""
        with self.reader.stored(self.key) as stored:
            return stored.size(self.key)

    @functools.cached_property
    def kind(self) -> str | None:
        """One of "number", "bool", "text" and "nested", or None if values cannot be compared."""
        if self.type.base != "array" or self.listed:
            return _KINDS.get(self.type.base)
        # An array may hold single values, such as times. The first that can be read decides.
        with self.reader.stored(self.key) as stored:
            for row in range(min(len(self.reader), 100)):
                try:
                    value = stored.find(row, self.key)
                    header = isinstance(value, StoredValue) and value.array_header()
                except ValueError:
                    continue
                if header:
                    return None if header.shape else _SCALAR_KINDS.get(header.dtype.kind)
        return None

    @functools.cached_property
    def unit(self) -> str | None:
        """What a length counts, or None if the values have none."""
        if self.listed:
            return "items"
        if self.kind and self.kind != "nested":
            return _UNITS["utf8"] if self.type.base == "utf8" else None
        if self.measure:
            return _MEDIA_UNITS.get(self.type.media or "", "rows")
        return _UNITS.get(self.type.base, _STORED)

    @functools.cached_property
    def measure(self) -> Callable[..., Any] | None:
        """The function with which the codec reads a value's header, if it has one."""
        if missing_codec(self.key, self.type.base):
            return None
        try:
            return codecs.find_decoder(self.type.base, codecs.decoders).measure
        except KeyError:  # Only early releases had this name.
            return None

    def probes(self, aspect: Aspect) -> bool:
        """Tell whether each datapoint is visited by itself, so as to read only a header."""
        if aspect is Aspect.VALUE or self.type.is_sequence:
            return False
        bulky = self.size > _BULKY * len(self.reader) or "+zstd" in self.type
        if aspect is Aspect.PRESENCE or self.listed:
            return bulky
        return self.type.base != "utf8" and (bulky or self.type.base == "zarr")

    def read(
        self, aspect: Aspect, rows: range, test: Callable[[Any], Any] | None = None
    ) -> Iterator[Any]:
        """Yield arrays for some datapoints in order, and an `Unreadable` for each damaged one.

        With a `test`, yield its result for each array. It may meet damage too, as it decodes.
        """
        size = _FIRST_ROWS
        while rows:
            try:
                window = rows[:size]
                for array in self._arrays(aspect, window):
                    result = test(array) if test else array
                    rows = rows[len(array) :]
                    yield result
                if rows and rows.start < window.stop:  # A subclass may have a `len` of its own.
                    raise IndexError(f"Datapoint {rows.start} is not stored.")
                size = min(2 * size, _MOST_ROWS)
            except (OSError, MemoryError):
                raise
            except Exception as error:
                if size == 1:
                    rows = rows[1:]
                    yield Unreadable(error_text(error))
                size = 1  # Close in on the damage.

    def _arrays(self, aspect: Aspect, rows: range) -> Iterator[Any]:
        if self.type.is_sequence and aspect is not Aspect.VALUE:
            yield pa.array(self.reader.checked_lengths(np.arange(rows.start, rows.stop), self.key))
        elif self.probes(aspect):
            for start in range(0, len(rows), _PROBED_ROWS):
                yield pa.array(self._probe(aspect, rows[start : start + _PROBED_ROWS]), pa.int64())
        else:
            for array in self._stream(rows):
                if self.kind == "nested" and not self.listed:
                    array = pc.if_else(pc.equal(array, _NIL), None, array)
                if aspect is Aspect.PRESENCE:
                    yield array
                elif self.measure and not self.listed:
                    for start in range(0, len(array), _PROBED_ROWS):
                        files = array[start : start + _PROBED_ROWS].to_pylist()
                        found = [
                            None if f is None else self._measured(ByteRange.held(f)) for f in files
                        ]
                        yield pa.array(found, pa.int64())
                elif self.type.base == "array" and not self.listed:
                    yield _of_arrays(array, _first_axes if aspect is Aspect.LENGTH else _scalars)
                else:
                    yield _lengths(array) if aspect is Aspect.LENGTH else array

    def _stream(self, rows: range) -> Iterator[Any]:
        """Yield numbers and texts as such, and other values as their records."""
        is_plain = _KINDS.get(self.type.base, "nested") != "nested"
        name = self.type if is_plain else self.type.with_base("bytes")
        table = Table({self.key: name}, lambda keys: self.reader.record_batches(keys, rows))
        for batch in table.batches([self.key]):
            column = ArrowColumn(self.key, table.types[self.key])
            decoded = column.read(batch[self.key])
            if column.layout == ["json"]:
                raise ValueError("An integer of more than 76 digits cannot be compared.")
            yield decoded.array(column.layout)

    def _probe(self, aspect: Aspect, rows: range) -> list[int | None]:
        def visit(run: range) -> list[int | None]:
            with self.reader.stored(self.key) as stored:
                return [self._length(stored.find(row, self.key), aspect) for row in run]

        if not self.reader.remote:
            return visit(rows)
        # Neighbours share the requests for their table, and the runs wait side by side.
        runs = [rows[start : start + 4] for start in range(0, len(rows), 4)]
        return [length for found in concurrently(visit, runs) for length in found]

    def _length(self, value: StoredValue | StoredItems, aspect: Aspect) -> int | None:
        if isinstance(value, StoredItems):
            return value.length
        if (content := value.content) is None:
            return None
        if self.kind == "nested" and content.size == 1 and content.read() == _NIL:
            return None
        if aspect is Aspect.LENGTH and self.measure:
            return self._measured(content)
        if aspect is Aspect.LENGTH and self.unit == "rows":
            shape = found.shape if (found := value.array_header()) else value.decode().shape
            return next(iter(shape), None)
        return content.size

    def _measured(self, content: ByteRange) -> int:
        assert self.measure
        try:
            header = self.measure(content)
        except StoreError:
            raise
        except OSError as error:  # Media libraries raise these for a malformed file.
            raise ValueError(error_text(error)) from error
        return int(header.area or header.length)


def items_of(array: Any) -> tuple[Any, Ints | None]:
    """Return the items of lists, with the position of the list that has each, or else the array."""
    owners = None
    while pa.types.is_list(array.type):
        parents = pc.list_parent_indices(array).to_numpy()
        array, owners = array.flatten(), parents if owners is None else owners[parents]
    return array, owners


def concatenate(arrays: list[Any]) -> Any:
    """Join the batches of one key, whose numbers may have needed different types."""
    if len(types := {array.type for array in arrays if array.null_count < len(array)}) > 1:
        types = {pa.float64() if any(map(pa.types.is_floating, types)) else pa.decimal256(76)}
    common = types.pop() if types else arrays[0].type
    return pa.chunked_array([array.cast(common, safe=False) for array in arrays], common)


def _lengths(array: Any) -> Any:
    if pa.types.is_list(array.type):
        return pc.list_value_length(array).cast(pa.int64())
    measure = pc.utf8_length if pa.types.is_string(array.type) else pc.binary_length
    return measure(array).cast(pa.int64())


def _of_arrays(records: Any, convert: Callable[[Any], Any]) -> Any:
    """Decode the records of arrays, and return one value of each."""
    codec, present = codecs.BUILTIN["array"], records.drop_null().to_pylist()
    if not present:
        return pa.nulls(len(records))
    arrays = codec.decode_many(Records.of(present)) if codec.decode_many else None
    valid = records.is_valid().to_numpy(zero_copy_only=False)
    found = convert([*map(codec.decode, present)] if arrays is None else arrays)
    return found.take(pa.array(np.cumsum(valid) - 1, mask=~valid))


def _first_axes(arrays: Any) -> Any:
    if isinstance(arrays, Ragged) and arrays.shapes.shape[1]:
        return pa.array(arrays.shapes[:, 0], pa.int64())
    return pa.array([len(array) if array.ndim else None for array in arrays], pa.int64())


def _scalars(arrays: Any) -> Any:
    values = np.asarray(arrays if isinstance(arrays, np.ndarray) else list(arrays))
    if values.ndim != 1:
        raise ValueError("This array is not a single value, as the first of its key is.")
    if values.dtype.kind == "M":  # Times sort as their texts do.
        return pa.array(values.astype(str), mask=np.isnat(values))
    if values.dtype.kind == "f" and values.itemsize < 8:  # Compare the digits that a cell shows.
        return pa.array(values.astype(np.float32)).cast(pa.string()).cast(pa.float64())
    return pa.array(values.astype(values.dtype.newbyteorder("=")))
