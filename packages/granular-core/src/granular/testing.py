"""A check for the authors of codecs to run in their own tests."""

import contextlib
import operator
import pickle
import random
import reprlib
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from bagfile import Records
from granular.codecs import ByteRange, Codec, decoders, encoders, find_decoder, find_encoder
from granular.codecs.lookup import with_options
from granular.datasets.read.masks import cut, length_of
from granular.ragged import Ragged

__all__ = ["check_codec"]


def check_codec(
    codec: Codec | str,
    values: Iterable[Any],
    *,
    options: Mapping[str, Any] | None = None,
    equal: Callable[[Any, Any], Any] | None = None,
    timeout: float = 10,
) -> None:
    """Raise `AssertionError` if a codec breaks a rule that datasets and loaders rely on.

    Each value must encode to `bytes` and read back, also through a pickled copy of the codec.
    `decode_many` and `decode_part` must agree with `decode`, and return memory of their own.
    So must `measure` and `decode_slice`. `encode_many` must agree with `encode`.
    A damaged record may raise an `Exception` or give a value, but must not hang.

    >>> check_codec("utf8", ["", "hello"])

    Args:
        codec: A `Codec`, or the name of an installed type.
        values: Some small values of the type. Vary their sizes and shapes.
        options: Options for the encoder, as a writer takes them for one key.
        equal: Takes a value and what was read back, for a codec that loses or converts.
            By default their types, dtypes, shapes and contents must be the same.
        timeout: The seconds that one damaged record may take.
    """
    values = list(values)
    if not values:
        raise ValueError("Give at least one value to check the codec with.")
    if isinstance(codec, str):
        writer, reader = find_encoder(codec, encoders, options), find_decoder(codec, decoders)
    else:
        if codec.prepare:
            codec.prepare("encode")
            codec.prepare("decode")
        writer, reader = with_options(codec, options or {}), codec
    with _step(reader, "pickling, which needs functions from the top of a module"):
        copies: tuple[Codec, Codec] = pickle.loads(pickle.dumps((writer, reader)))
    records = []
    for number, value in enumerate(values):
        for encoder, decoder in (writer, reader), copies:
            with _step(reader, f"the round trip of value {number}"):
                record = encoder.encode(value)
                if type(record) is not bytes:
                    raise AssertionError(f"encode returned {type(record).__name__}, not bytes")
                _expect(decoder.decode(record), value, equal or _same)
        records.append(record)
    _check_encode_many(writer, list(values))
    _check_many(reader, records)
    for number, record in enumerate(records):
        _check_part(reader, record, number)
        _check_damage(reader, record, number, timeout)


@contextlib.contextmanager
def _step(codec: Codec, what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        fault = error if isinstance(error, AssertionError) else f"{type(error).__name__}: {error}"
        raise AssertionError(f"The codec {codec.name!r} fails at {what}: {fault}") from error


def _expect(found: Any, wanted: Any, equal: Callable[[Any, Any], Any]) -> None:
    if not equal(wanted, found):
        raise AssertionError(f"expected {_show(wanted)}, but got {_show(found)}")


def _show(value: Any) -> str:
    if isinstance(value, np.ndarray):
        return f"{value.dtype} of shape {value.shape} with {reprlib.repr(value.ravel().tolist())}"
    return f"{type(value).__name__} {reprlib.repr(value)}"


def _same(a: Any, b: Any) -> bool:
    if type(a) is not type(b):
        return False
    if isinstance(a, np.ndarray):
        nan = a.dtype.kind in "fcmM"
        return a.dtype == b.dtype and np.array_equal(a, b, equal_nan=nan)
    if isinstance(a, Mapping):
        return a.keys() == b.keys() and all(_same(a[key], b[key]) for key in a)
    if isinstance(a, list | tuple):
        return len(a) == len(b) and all(map(_same, a, b))
    return bool(a == b or (a != a and b != b))


def _same_row(value: Any, row: Any) -> bool:
    """A batch holds Python's numbers, and arrays of rank 0, as NumPy scalars."""
    if isinstance(row, np.generic):
        if isinstance(value, np.ndarray):
            return _same(value, np.asarray(row, value.dtype)) and row.dtype.kind == value.dtype.kind
        return _same(value, row) or _same(value, row.item())
    return _same(value, row)


def _check_own(value: Any, buffer: Any) -> None:
    if isinstance(value, np.ndarray | memoryview) and np.may_share_memory(value, buffer):
        raise AssertionError("the result shares memory with the record, so copy it")


def _check_encode_many(codec: Codec, values: list[Any]) -> None:
    """Try the values as a list, and in the form that `decode_many` gives."""
    if codec.encode_many is None:
        return
    columns: list[Any] = [values, *([value] for value in values)]
    if codec.decode_many:
        columns.append(codec.decode_many(Records.of([*map(codec.encode, values)])))
    for column in columns:
        found = None
        with contextlib.suppress(Exception):  # A writer then encodes them singly.
            found = None if column is None else codec.encode_many(column)
        if found is not None:
            with _step(codec, f"encode_many of {_show(column)}"):
                if found.tolist() != [*map(codec.encode, column)]:
                    raise AssertionError("its records differ from those of encode")


def _check_many(codec: Codec, records: list[bytes]) -> None:
    if codec.decode_many is None:
        return
    everything = list(range(len(records)))
    for numbers in [everything, everything[::-1], *([n] * k for n in everything for k in (1, 3))]:
        with _step(codec, f"decode_many of values {numbers}"):
            # As in a dataset, the records lie out of order among other bytes.
            batch = Records.of([*records, b"\xff" * 8])[np.array(numbers)]
            rows = codec.decode_many(batch)
            if rows is None:
                continue
            if not isinstance(rows, np.ndarray | Ragged | list) or len(rows) != len(numbers):
                raise AssertionError(f"expected {len(numbers)} rows, but got {_show(rows)}")
            if isinstance(rows, np.ndarray) and not rows.flags.carray:
                raise AssertionError("the result must be writable, aligned and C-contiguous")
            for row, number in zip(rows, numbers, strict=True):
                _expect(row, codec.decode(records[number]), _same_row)
                _check_own(row, batch.buffer)


def _indices(value: Any) -> list[Any]:
    rank = getattr(value, "ndim", None)
    slices = [np.s_[:], np.s_[1:3], np.s_[:0], np.s_[-2:], np.s_[::2], np.s_[::-1], np.s_[2:999]]
    if rank is None:
        return slices
    indices: list[Any] = [(), (...,)]
    if rank:
        indices += [*slices, (..., np.s_[1::2]), (np.s_[:0:-2],) * rank]
    if rank and all(value.shape):
        indices += [(0,), (..., -1), (-1,) * rank, (value.shape[0] // 2, ...)]
    return indices


def _check_part(codec: Codec, record: bytes, number: int) -> None:
    value, content, header = codec.decode(record), ByteRange.held(record), None
    if codec.measure and value is not None:
        with _step(codec, f"measure of value {number}"):
            header = codec.measure(content)
            _expect(header and header.length, length_of(value), operator.eq)
    for index in _indices(value) if codec.decode_part or codec.decode_slice else ():
        if codec.decode_part:
            with _step(codec, f"decode_part of value {number} at {index}"):
                part = codec.decode_part(memoryview(record), index)
                _expect(part, value[index], _same)
                _check_own(part, memoryview(record))
        if codec.decode_slice and header:
            with _step(codec, f"decode_slice of value {number} at {index}"):
                _expect(codec.decode_slice(content, header, index), cut(value, index), _same)


def _damage(record: bytes) -> Iterator[tuple[str, bytes]]:
    rng, size = random.Random(0), len(record)
    yield "with bytes added", record + rng.randbytes(9)
    yield "as zeros", bytes(size)
    yield "as noise", rng.randbytes(size)
    for at in sorted({*range(min(size, 4)), *rng.sample(range(size), min(size, 16))}):
        yield f"cut to {at} bytes", record[:at]
        flipped = record[at] ^ 1 << rng.randrange(8)
        yield f"with byte {at} set to {flipped}", record[:at] + bytes([flipped]) + record[at + 1 :]


def _check_damage(codec: Codec, record: bytes, number: int, timeout: float) -> None:
    def attempt(damaged: bytes, done: list[bool]) -> None:
        with contextlib.suppress(SystemExit):
            with contextlib.suppress(Exception):
                codec.decode(damaged)
            if codec.decode_many:
                with contextlib.suppress(Exception):
                    codec.decode_many(Records.of([damaged, record]))
            if codec.decode_part:
                with contextlib.suppress(Exception):
                    codec.decode_part(memoryview(damaged), np.s_[:1])
            with contextlib.suppress(Exception):
                header = codec.measure and codec.measure(ByteRange.held(damaged))
                if header and codec.decode_slice:
                    codec.decode_slice(ByteRange.held(damaged), header, np.s_[:1])
            done.append(True)

    for how, damaged in _damage(record):
        done: list[bool] = []
        # A thread cannot be stopped, so one that hangs must not keep the process alive.
        thread = threading.Thread(target=attempt, args=(damaged, done), daemon=True)
        thread.start()
        thread.join(timeout)
        if not done:
            fault = f"no answer in {timeout} s" if thread.is_alive() else "it tried to exit"
            raise AssertionError(
                f"The codec {codec.name!r} fails at the record of value {number} {how}: {fault}"
            )
