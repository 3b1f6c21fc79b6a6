"""The records of `refs.bag`, which say where a datapoint's values are in the other bags."""

import struct
from collections.abc import Iterable
from typing import Any

import msgpack
import numpy as np

from bagfile import CorruptBagError, Ints, Records
from granular.codecs import TypeName
from granular.datasets.format.spec import Spec

REFS = "refs"

_PAIR, _UINT32 = b"\x92", b"\xce"


class Refs:
    """A msgpack array with a record number for each plain key, and `[first, count]` for others.

    We write every number in 32 bits. That is still msgpack, and NumPy can read a batch of it.
    """

    def __init__(self, spec: Spec) -> None:
        self.sequences = sequences = [TypeName(name).is_sequence for name in spec.values()]
        self._positions = {key: position for position, key in enumerate(spec)}
        # The fixed bytes of msgpack that come before each number.
        markers = [msgpack.Packer().pack_array_header(len(sequences))]
        # Where each key's first number is, among the numbers of a record.
        self._places = []
        for sequence in sequences:
            self._places.append(len(markers) - 1)
            markers[-1] += _PAIR * sequence + _UINT32
            markers += [_UINT32, b""] if sequence else [b""]
        self._markers = markers[:-1]
        self._struct = struct.Struct(">" + "".join(f"{len(marker)}sI" for marker in self._markers))
        self._fields: list[Any] = [field for marker in self._markers for field in (marker, 0)]
        self.width = self._struct.size
        self._offsets = np.cumsum([len(marker) + 4 for marker in self._markers]) - 4
        template = np.frombuffer(b"".join(marker + bytes(4) for marker in self._markers), np.uint8)
        self._number_at = (self._offsets[:, None] + np.arange(4)).ravel()
        self._marker_at = np.setdiff1d(np.arange(self.width), self._number_at)
        self._marker_bytes = template[self._marker_at]

    def pack(self, numbers: list[int]) -> bytes:
        """Return the reference with each key's first record and, after a sequence's, its count."""
        fields = self._fields.copy()
        fields[1::2] = numbers
        try:
            return self._struct.pack(*fields)
        except struct.error:  # A number needs more than 32 bits.
            keys = zip(self._places, self.sequences, strict=True)
            return bytes(msgpack.packb([numbers[i : i + 2] if s else numbers[i] for i, s in keys]))

    def pack_many(self, spans: Iterable[tuple[Ints, Ints]]) -> Records:
        """Return many references, given each key's first records and numbers of records."""
        pairs = zip(spans, self.sequences, strict=True)
        numbers = np.stack([part for span, many in pairs for part in span[: 1 + many]], 1)
        if numbers.max(initial=0) >> 32:
            return Records.of([*map(self.pack, numbers.tolist())])
        rows = np.empty((len(numbers), self.width), np.uint8)
        rows[:, self._marker_at] = self._marker_bytes
        rows[:, self._number_at] = numbers.astype(">u4").view(np.uint8)
        return Records.cut(rows, self.width)

    def parse(self, record: bytes | memoryview) -> list[tuple[int, int]]:
        """Return each key's first record and number of records."""
        try:
            items = zip(msgpack.unpackb(record), self.sequences, strict=True)
            spans = [(item or (0, 0)) if sequence else (item, 1) for item, sequence in items]
            if all(type(a) is type(b) is int and not (a | b) >> 60 for a, b in spans):
                return spans
        except (ValueError, TypeError, msgpack.UnpackException):
            pass
        raise CorruptBagError(f"it does not refer to the {len(self.sequences)} keys of the spec")

    def parse_many(self, records: Records, keys: Iterable[str]) -> list[tuple[Ints, Ints]]:
        """Return the first records and the numbers of records of some keys."""
        positions = [self._positions[key] for key in keys]
        if records.width() == self.width:
            rows = records.head(self.width)
            if (rows[:, self._marker_at] == self._marker_bytes).all():
                ones = np.ones(len(rows), np.int64)

                def number(place: int) -> Ints:
                    at = self._offsets[place]
                    return rows[:, at : at + 4].view(">u4")[:, 0].astype(np.int64)

                places = [(self._places[at], self.sequences[at]) for at in positions]
                return [(number(at), number(at + 1) if many else ones) for at, many in places]
        spans = np.array([self.parse(record) for record in records], np.int64)
        spans = spans.reshape(len(records), len(self.sequences), 2)
        return [(spans[:, at, 0], spans[:, at, 1]) for at in positions]
