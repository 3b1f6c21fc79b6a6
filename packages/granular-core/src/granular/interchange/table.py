"""Some keys of a dataset or view, as records that a codec of this installation can decode."""

import re
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import msgpack

from bagfile import zstd
from granular import codecs
from granular.codecs import TypeName
from granular.codecs.registry import why_no_codec
from granular.codecs.type_names import RENAMED
from granular.interchange import batches
from granular.interchange.batches import Batch, side_by_side

Recode = Callable[[bytes], bytes]


def suffixes_of(name: TypeName) -> list[str]:
    """Return the suffixes of one record's type, outermost first."""
    return re.findall(r"\[\]|\?|\+zstd", name.item.with_base(""))[::-1]


def in_column_order(spec: Mapping[str, str], attrs: Mapping[str, Any]) -> list[str]:
    """Return the keys. A spec is sorted, so an import keeps its source's order as an attribute."""
    order = attrs.get("column_order")
    known = (
        [key for key in order if type(key) is str and key in spec] if type(order) is list else []
    )
    return list(dict.fromkeys([*known, *spec]))


class Table:
    """Reads batches as often as asked. Compression is undone, and unknown types become `bytes`.

    Args:
        spec: The keys, in order, with their stored types.
        read: Yields the batches of some keys.
        raw: Keys whose records are to pass for `bytes`, just as they are stored.

    Attributes:
        spec: The types that the keys have for whoever gets their values.
        types: The types of the records in the batches: those, without `+zstd`.
    """

    def __init__(
        self,
        spec: Mapping[str, str],
        read: Callable[[Sequence[str]], Iterator[Batch]],
        raw: Collection[str] = (),
    ) -> None:
        self._read, self._raw = read, set(raw)
        self.spec = {key: self._readable(key, TypeName(name)) for key, name in spec.items()}
        self.types = {key: name.without("+zstd") for key, name in self.spec.items()}
        self._inflaters = {
            key: _inflater(suffixes_of(name)) for key, name in self.spec.items() if "+zstd" in name
        }

    def _readable(self, key: str, name: TypeName) -> TypeName:
        if key in self._raw:
            return TypeName("bytes" + "[]" * name.is_sequence)
        is_renamed = name.base in RENAMED and name.base not in codecs.decoders
        name = name.with_base(RENAMED[name.base] if is_renamed else name.base)
        # Leave the fewest suffixes undone: `x+zstd?` may lack only zstandard.
        reason = None
        for choice in (name, name.with_base("bytes"), "bytes" + name.rpartition("+zstd")[2]):
            try:
                codecs.find_decoder(undecoded(TypeName(choice)).item, codecs.decoders)
                break
            except KeyError:
                reason = reason or why_no_codec(name.base)
            except ImportError as error:
                reason = reason or str(error)
        if reason:
            warnings.warn(f"The key {key!r} is given as stored bytes. {reason}", stacklevel=5)
        return TypeName(choice)

    def batches(self, keys: Sequence[str]) -> Iterator[Batch]:
        """Yield all datapoints in order, with these keys."""
        budget = batches.BATCH_BYTES // max(len(keys), 1)
        for batch in self._read(keys) if keys else ():
            streams, unchanged = [], {}
            for key, column in batch.items():
                recode = self._inflaters.get(key, column.upgrade)
                if recode and key not in self._raw:
                    streams.append({part.key: part} for part in column.recoded(recode, budget))
                else:
                    unchanged[key] = column
            yield from side_by_side([*streams, iter([unchanged])] if unchanged else streams)


def undecoded(name: TypeName) -> TypeName:
    """Return the type as which media are read, which is as the bytes of their files."""
    return name.with_base("bytes") if name.media else name


def _inflater(suffixes: Sequence[str]) -> Recode:
    """Return what turns a record with these suffixes into the one that it would be without zstd."""
    if "+zstd" not in suffixes:
        return bytes
    return partial(_inflate, suffixes[0], _inflater(suffixes[1:]))


def _inflate(suffix: str, inner: Recode, record: bytes) -> bytes:
    if suffix == "+zstd":
        return inner(zstd.decompress(record))
    if suffix == "?":
        return b"\1" + inner(record[1:]) if record[:1] == b"\1" else record
    packed: bytes = msgpack.packb([*map(inner, msgpack.unpackb(record))])
    return packed
