"""Turn datapoints into the records of each key."""

import collections
import sys
from collections.abc import Callable, Generator, Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NoReturn

import numpy as np

from bagfile import LimitError
from bagfile.columns import as_bytes, check_size
from granular.codecs import Codec, find_encoder
from granular.datasets.format.spec import Spec, check_keys, is_sequence, item_type
from granular.workers import cores

Encoders = Mapping[str, Any] | None
Options = Mapping[str, Mapping[str, Any]] | None
# For each key in the spec's order, a record or, for a sequence, a list of them.
Row = list[Any]
# Each key, its encoder, and whether it is a sequence.
_Plan = list[tuple[str, Callable[[Any], Any], bool]]

_RAW = Codec("bytes", encode=as_bytes, decode=bytes)


def _find(key: str, type_name: str, encoders: Encoders, options: Mapping[str, Any] | None) -> Codec:
    try:
        if encoders is not None:
            return find_encoder(item_type(type_name), encoders, options)
        if options:
            raise ValueError("With encoders=None there is no codec to take options.")
        return _RAW
    except (KeyError, TypeError, ValueError) as error:
        error.args = (f"Cannot write the key {key!r}. {error}",)
        raise


class RowEncoder:
    """Encodes whole datapoints, so that nothing is written for one that has a bad value."""

    def __init__(self, spec: Spec, encoders: Encoders, options: Options) -> None:
        self._spec = spec
        options = options or {}
        check_keys(options, spec)
        self._codecs = {key: _find(key, t, encoders, options.get(key)) for key, t in spec.items()}
        self._plan = self._make_plan(lambda codec: codec.encode)

    def _make_plan(self, choose: Callable[[Codec], Callable[[Any], Any]]) -> _Plan:
        return [(key, choose(self._codecs[key]), is_sequence(t)) for key, t in self._spec.items()]

    def encode(self, datapoint: Mapping[str, Any], plan: _Plan | None = None) -> tuple[Row, int]:
        """Return a datapoint's records, and the bytes that they and their table entries fill."""
        if type(datapoint) is not dict or len(datapoint) != len(self._plan):
            self._check_keys(datapoint)
        row: Row = []
        record: Any
        nbytes = 0
        for key, encode, sequence in plan or self._plan:
            try:
                if sequence:
                    record = [_checked(encode(item)) for item in _items(datapoint[key])]
                    nbytes += sum(map(len, record)) + 8 * len(record)
                else:
                    record = encode(datapoint[key])
                    if type(record) is not bytes or len(record) > 65536:
                        record = _checked(record)
                    nbytes += len(record) + 8
            except Exception as error:
                self._check_keys(datapoint)
                self._blame(error, key)
            row.append(record)
        return row, nbytes

    def _check_keys(self, datapoint: Any) -> None:
        if not isinstance(datapoint, Mapping):
            raise TypeError(f"A datapoint must be a dict, not {type(datapoint).__name__}.")
        missing = [key for key in self._spec if key not in datapoint]
        extra = [key for key in datapoint if key not in self._spec]
        if missing or extra:
            raise ValueError(
                f"A datapoint must have the keys of the spec. Missing: {missing}. Extra: {extra}."
            ) from None

    def _blame(self, error: Exception, key: str) -> NoReturn:
        where = f"Cannot encode the key {key!r} as {self._spec[key]!r}"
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
        self._check_keys(datapoint)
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


def _checked(record: Any) -> bytes:
    checked = as_bytes(record)
    check_size(len(checked), "this datapoint")
    return checked


def _items(value: Any) -> Any:
    if isinstance(value, str | bytes | bytearray | memoryview):
        raise TypeError(f"expected a sequence, but got one {type(value).__name__}. Use [value].")
    return value
