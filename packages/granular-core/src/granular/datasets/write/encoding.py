"""Turn datapoints into the records of each key."""

import collections
import contextlib
import itertools
import sys
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NoReturn

import numpy as np

from bagfile import Ints, LimitError, Records
from bagfile.lowlevel import as_bytes, as_records, check_size
from granular import codecs
from granular.codecs import Codec, TypeName, find_encoder
from granular.codecs.suffixes import sequence_items
from granular.datasets.format.spec import Spec, check_keys, check_spec
from granular.ragged import Ragged
from granular.workers import cores

Encoders = Mapping[str, Any] | None
Options = Mapping[str, Mapping[str, Any]] | None
# For each key in the spec's order, a record or, for a sequence, a list of them.
Row = Sequence[Any]
# Each key, its encoder, and whether it is a sequence.
_Plan = list[tuple[str, Callable[[Any], Any], bool]]

_RAW = Codec("bytes", encode=as_bytes, decode=bytes, encode_many=as_records)
# `check_size` passes any record up to this size, so those are spared the call.
_SMALL_RECORD = 65536


def _find_codec(
    type_name: str, encoders: Encoders, options: Mapping[str, Any] | None, encoded: bool = False
) -> Codec:
    """Return the codec of one record. If the value is `encoded`, only its suffixes add to it."""
    if encoders is None:
        if options:
            raise ValueError("With encoders=None there is no codec to take options.")
        return _RAW
    if encoded:
        # No codec can have this name.
        type_name, encoders = TypeName(type_name).with_base("(encoded)"), {"(encoded)": as_bytes}
    return find_encoder(TypeName(type_name).item, encoders, options)


class EncodedColumn:
    """The records of one key for a run of datapoints, for `Writer.extend_encoded`.

    It pickles, so that other processes can do the encoding. Its `len` counts the datapoints.

    Args:
        type_name: The key's type in the spec.
        values: The key's value in each datapoint, such as a column of `reader.take`. Unless the
            type is a sequence, a `bagfile.Records` is taken as the stored records themselves.
        encoders: As for `DatasetWriter`. None takes values that are records already.
        options: The encoder's options.
    """

    def __init__(
        self,
        type_name: str,
        values: Iterable[Any] | Records,
        encoders: Encoders = codecs.encoders,
        options: Mapping[str, Any] | None = None,
    ) -> None:
        self._type_name = type_name
        self._column = _encode_column(type_name, _find_codec(type_name, encoders, options), values)

    def __len__(self) -> int:
        return len(self._column)


class ColumnRecords:
    """One key's records for a run of datapoints, and where those of each start."""

    def __init__(self, records: Records, counts: Ints | None = None) -> None:
        self.records = records
        # Only a sequence needs them. The last is the number of records.
        self._edges = None if counts is None else np.concatenate([[0], np.cumsum(counts)])

    def __len__(self) -> int:
        return len(self.records) if self._edges is None else len(self._edges) - 1

    @property
    def edges(self) -> Ints:
        return np.arange(len(self) + 1) if self._edges is None else self._edges

    def part(self, start: int, stop: int) -> "ColumnRecords":
        if self._edges is None:
            return ColumnRecords(self.records[start:stop])
        edges = self._edges[start : stop + 1]
        return ColumnRecords(self.records[edges[0] : edges[-1]], np.diff(edges))

    def offsets(self) -> Ints:
        """Return the bytes of records and table entries before each datapoint, and in all."""
        offsets: Ints = np.concatenate([[0], np.cumsum(self.records.sizes + 8)])[self.edges]
        return offsets


def _encode_column(type_name: str, codec: Codec, values: Any) -> ColumnRecords:
    if not TypeName(type_name).is_sequence:
        column = ColumnRecords(_encode_values(codec, values))
    elif type(values) is np.ndarray and values.ndim == 2:
        counts = np.full(len(values), values.shape[1], np.int64)
        column = ColumnRecords(_encode_values(codec, values.reshape(-1)), counts)
    elif isinstance(values, Ragged) and values.shapes.shape[1] == 1:
        column = ColumnRecords(_encode_values(codec, values.values), values.shapes[:, 0])
    elif type(values) is list and set(map(type, values)) <= {list, tuple}:
        counts = np.fromiter(map(len, values), np.int64, len(values))
        items = [*itertools.chain.from_iterable(values)]
        column = ColumnRecords(_encode_values(codec, items), counts)
    else:
        rows = [_checked(map(codec.encode, sequence_items(v))) for v in sequence_items(values)]
        return _encode_column(type_name, _RAW, rows)
    check_size(int(column.records.sizes.max(initial=0)), "this value")
    return column


def _encode_values(codec: Codec, values: Any) -> Records:
    if isinstance(values, Records):
        return values
    if codec.encode_many and type(values) in (list, np.ndarray, Ragged):
        # If it fails, encoding singly raises the error of the value to blame.
        with contextlib.suppress(Exception):
            found = codec.encode_many(values) if len(values) else None
            if isinstance(found, Records) and len(found) == len(values):
                return found
    return Records.of(_checked(map(codec.encode, sequence_items(values))))


def _of_one_length(columns: Mapping[str, ColumnRecords]) -> list[ColumnRecords]:
    lengths = {key: len(column) for key, column in columns.items()}
    if len(set(lengths.values())) > 1:
        raise ValueError(f"The columns must have one length, but have {lengths}.")
    return list(columns.values())


def check_encoded(columns: Mapping[str, EncodedColumn], spec: Spec) -> list[ColumnRecords]:
    """Check columns against a spec, and return their records in its order."""
    _require_keys(columns, spec, "The columns")
    for key, column in columns.items():
        if not isinstance(column, EncodedColumn):
            raise TypeError(f"The key {key!r} needs an EncodedColumn, not {column!r:.60}.")
        if column._type_name != spec[key]:
            raise ValueError(
                f"The key {key!r} has the type {spec[key]!r}, but its column was encoded as "
                f"{column._type_name!r}."
            )
    return _of_one_length({key: columns[key]._column for key in spec})


def _require_keys(values: Any, spec: Spec, what: str = "A datapoint") -> None:
    if not isinstance(values, Mapping):
        raise TypeError(f"{what} must be a dict, not {type(values).__name__}.")
    missing = [key for key in spec if key not in values]
    extra = [key for key in values if key not in spec]
    if missing or extra:
        raise ValueError(
            f"{what} must have the keys of the spec. Missing: {missing}. Extra: {extra}."
        ) from None


class RowEncoder:
    """Encodes whole datapoints, so that nothing is written for one that has a bad value.

    Attributes:
        spec: The spec, checked and sorted.
        encoded: The keys whose values are their codec's bytes already.
    """

    def __init__(
        self,
        spec: Mapping[str, str],
        encoders: Encoders,
        options: Options,
        encoded: Iterable[str] = (),
    ) -> None:
        self.spec, options = check_spec(spec), options or {}
        self.encoded = check_keys(encoded, self.spec)
        check_keys(options, self.spec)
        self._codecs: dict[str, Codec] = {}
        for key, type_name in self.spec.items():
            try:
                codec = _find_codec(type_name, encoders, options.get(key), key in self.encoded)
            except (KeyError, TypeError, ValueError) as error:
                error.args = (f"Cannot write the key {key!r}. {error}",)
                raise
            self._codecs[key] = codec
        self._plan = self._make_plan(lambda codec: codec.encode)

    def _make_plan(self, choose: Callable[[Codec], Callable[[Any], Any]]) -> _Plan:
        keys = self.spec.items()
        return [(key, choose(self._codecs[key]), TypeName(t).is_sequence) for key, t in keys]

    def encode(self, datapoint: Mapping[str, Any], plan: _Plan | None = None) -> tuple[Row, int]:
        """Return a datapoint's records, and the bytes that they and their table entries fill."""
        if type(datapoint) is not dict or len(datapoint) != len(self._plan):
            _require_keys(datapoint, self.spec)
        row: list[Any] = []
        record: Any
        nbytes = 0
        for key, encode, sequence in plan or self._plan:
            try:
                if sequence:
                    record = _checked(map(encode, _items(datapoint[key])), "this datapoint")
                    nbytes += sum(map(len, record)) + 8 * len(record)
                else:
                    record = encode(datapoint[key])
                    if type(record) is not bytes or len(record) > _SMALL_RECORD:
                        (record,) = _checked([record], "this datapoint")
                    nbytes += len(record) + 8
            except Exception as error:
                _require_keys(datapoint, self.spec)
                self._blame(error, key)
            row.append(record)
        return row, nbytes

    def encode_batch(self, columns: Mapping[str, Any]) -> list[ColumnRecords]:
        """Return the records of each key, in the spec's order."""
        _require_keys(columns, self.spec, "A batch")
        encoded = {}
        for key, type_name in self.spec.items():
            try:
                encoded[key] = _encode_column(type_name, self._codecs[key], columns[key])
            except Exception as error:
                self._blame(error, key)
        return _of_one_length(encoded)

    def _blame(self, error: Exception, key: str) -> NoReturn:
        where = f"Cannot encode the key {key!r} as {self.spec[key]!r}"
        if type(error) in (TypeError, ValueError, OverflowError, LimitError):
            raise type(error)(f"{where}: {error}") from error
        error.add_note(f"{where}.")
        raise error

    def encode_all(
        self, datapoints: Iterable[Mapping[str, Any]], workers: int | None
    ) -> Generator[tuple[Row, int], None, None]:
        """Encode in order, running slow codecs ahead on threads. An error comes in its turn."""
        if workers is not None and workers < 0:
            raise ValueError(f"workers must be 0 or more, not {workers}.")

        def is_slow(codec: Codec) -> bool:
            # Only the caller knows whether their own functions are safe on threads.
            return codec.releases_gil or (workers is not None and not codec.installed)

        threads = cores() if workers is None else workers
        if not threads or not any(map(is_slow, self._codecs.values())):
            yield from map(self.encode, datapoints)
            return
        pool = ThreadPoolExecutor(threads, "granular-encoder")
        starts = self._make_plan(lambda codec: _starter(codec, pool if is_slow(codec) else None))
        finishes = self._make_plan(lambda c: Future.result if is_slow(c) else bytes)
        ahead: collections.deque[tuple[dict[str, Any], int]] = collections.deque()
        source, failure, items = iter(datapoints), None, 0
        try:
            while True:
                try:
                    ahead.append(self._start(next(source), starts))
                except StopIteration:
                    break
                except Exception as error:
                    failure = error
                    break
                items += ahead[-1][1]
                # Keep the threads fed, but hold few datapoints if each has long sequences.
                while items - ahead[0][1] >= 4 * threads * len(starts):
                    started, count = ahead.popleft()
                    items -= count
                    yield self.encode(started, finishes)
            yield from (self.encode(started, finishes) for started, _ in ahead)
            if failure:
                raise failure
        finally:
            pool.shutdown(cancel_futures=True)

    def _start(self, datapoint: Mapping[str, Any], plan: _Plan) -> tuple[dict[str, Any], int]:
        """Return each key's records or their futures, and how many there are."""
        _require_keys(datapoint, self.spec)
        started, count = {}, len(plan)
        for key, start, sequence in plan:
            try:
                value = datapoint[key]
                started[key] = [*map(start, _items(value))] if sequence else start(value)
            except Exception as error:
                self._blame(error, key)
            count += len(started[key]) if sequence else 0
        return started, count


def _starter(codec: Codec, pool: ThreadPoolExecutor | None) -> Callable[[Any], Any]:
    def encode(value: Any) -> bytes:
        return as_bytes(codec.encode(value))

    if pool is None:
        return encode

    def start(value: Any) -> Future[bytes]:
        try:
            return pool.submit(encode, _snapshot(value))
        except _UnknownKindError:
            future = pool.submit(encode, value)
            future.exception()  # What cannot be copied is waited for.
            return future

    return start


class _UnknownKindError(Exception):
    """A value may not survive copying: `deepcopy` drops a Pillow palette's alpha, for one."""


def _snapshot(value: Any) -> Any:
    """Copy a value that the caller may reuse for the next datapoint."""
    kind, torch = type(value), sys.modules.get("torch")
    if kind in (bytes, str, int, float, bool, type(None)) or isinstance(value, np.number):
        return value
    if kind in (np.ndarray, bytearray):
        return value.copy()
    if torch and kind is torch.Tensor:
        return value.clone()
    if kind in (list, tuple):
        return kind(map(_snapshot, value))
    if kind is dict:
        return {key: _snapshot(item) for key, item in value.items()}
    raise _UnknownKindError


def _checked(records: Iterable[Any], what: str = "this value") -> list[bytes]:
    """Return records as bytes within the size limit. An encoder may reuse its buffer."""
    checked = [record if type(record) is bytes else as_bytes(record) for record in records]
    if checked and (size := max(map(len, checked))) > _SMALL_RECORD:
        check_size(size, what)
    return checked


def _items(value: Any) -> Any:
    if isinstance(value, str | bytes | bytearray | memoryview):
        raise TypeError(f"expected a sequence, but got one {type(value).__name__}. Use [value].")
    return value
