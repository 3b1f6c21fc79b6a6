"""Turn a datapoint into the records of each key."""

from collections.abc import Callable, Mapping
from typing import Any

from bagfile.columns import as_bytes
from granular.codecs import find_encoder
from granular.storage.spec import Spec, is_sequence, item_type

Encoders = Mapping[str, Any] | None
# For each key in the spec's order, a record or, for a sequence, a list of them.
Row = list[Any]


def _find(key: str, type_name: str, encoders: Encoders) -> Callable[[Any], Any]:
    try:
        return as_bytes if encoders is None else find_encoder(item_type(type_name), encoders).encode
    except KeyError as error:
        error.args = (f"Cannot write the key {key!r}. {error.args[0]}",)
        raise


class RowEncoder:
    """Encodes whole datapoints, so that nothing is written for one that has a bad value."""

    def __init__(self, spec: Spec, encoders: Encoders) -> None:
        self._spec = spec
        self._keys = [(key, _find(key, t, encoders), is_sequence(t)) for key, t in spec.items()]

    def __call__(self, datapoint: Mapping[str, Any]) -> tuple[Row, int]:
        """Return a datapoint's records, and the bytes that they and their table entries fill."""
        if type(datapoint) is not dict and not isinstance(datapoint, Mapping):
            raise TypeError(f"A datapoint must be a dict, not {type(datapoint).__name__}.")
        if datapoint.keys() != self._spec.keys():
            missing = [key for key in self._spec if key not in datapoint]
            extra = [key for key in datapoint if key not in self._spec]
            raise ValueError(
                f"A datapoint must have the keys of the spec. Missing: {missing}. Extra: {extra}."
            )
        row: Row = []
        record: Any
        nbytes = 0
        for key, encode, sequence in self._keys:
            try:
                if sequence:
                    record = [as_bytes(encode(item)) for item in _items(datapoint[key])]
                    nbytes += sum(map(len, record)) + 8 * len(record)
                else:
                    record = encode(datapoint[key])
                    if type(record) is not bytes:
                        record = as_bytes(record)
                    nbytes += len(record) + 8
            except Exception as error:
                where = f"Cannot encode the key {key!r} as {self._spec[key]!r}"
                if type(error) in (TypeError, ValueError, OverflowError):
                    raise type(error)(f"{where}: {error}") from error
                error.add_note(f"{where}.")
                raise
            row.append(record)
        return row, nbytes


def _items(value: Any) -> Any:
    if isinstance(value, str | bytes | bytearray | memoryview):
        raise TypeError(f"expected a sequence, but got one {type(value).__name__}. Use [value].")
    return value
