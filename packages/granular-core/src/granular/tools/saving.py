"""Store a view of datasets, or any other finite source, as a dataset."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from bagfile.storage import AnyPath
from granular import codecs
from granular.codecs import TypeName
from granular.datasets import DECODE_OPTIONS, DatasetWriter, ShardedDatasetWriter, attrs_of_keys
from granular.sources import Piece, Scan
from granular.tools.column_types import ColumnType
from granular.tools.plain_values import Progress

_Batch = list[tuple[Piece, dict[str, tuple[str, list[Any]] | None]]]


def save(
    source: Any,
    dataset: AnyPath,
    *,
    spec: Mapping[str, str] | None = None,
    attrs: Mapping[str, Any] | None = None,
    shardlen: int | None = None,
    shardsize: int | None = None,
    progress: Progress = None,
) -> int:
    """Store a source as a new dataset, and return the number of datapoints.

    A value that no transform has changed is copied byte for byte, so media lose no quality.

    Args:
        source: A reader, any source that has a length, or a list of dicts.
        dataset: The path or URL of the new dataset.
        spec: The types of some or all keys. Any other key keeps its stored type if its first values
            are unchanged, and otherwise gets a type that is inferred from them.
        attrs: Attributes to store in addition to those of the source's datasets.
        shardlen: Start a new shard after this many datapoints.
        shardsize: Start a new shard after this many bytes. Without this or `shardlen`, the dataset
            has no shards.
        progress: Called with the number of rows done and the total.
    """
    encoded = EncodedSource(source, spec)
    options: dict[str, Any] = {"attrs": attrs}
    sharded = shardlen is not None or shardsize is not None
    if sharded:
        options |= {"shardlen": shardlen, "shardsize": shardsize}
    try:
        writer = (ShardedDatasetWriter if sharded else DatasetWriter)(
            dataset, encoded.spec, None, **options
        )
    except FileExistsError as error:
        raise FileExistsError(
            f"{dataset} holds data. Delete it, or choose another path."
        ) from error
    with writer:
        for columns in encoded.batches(encoded.spec):
            writer.append_batch(columns)
            if progress:
                progress(len(writer), len(encoded))
        writer.attrs = encoded.attrs | dict(attrs or {})
    return len(encoded)


class EncodedSource:
    """A finite source as records, with the types that `spec` or else its first batch gives."""

    def __init__(self, source: Any, spec: Mapping[str, str] | None = None) -> None:
        self._scan, self._given = Scan(source), dict(spec or {})
        rest = self._read()
        if first := list(itertools.islice(rest, 1)):
            self._types = _choose_types(first[0], self._given)
        elif known := (self._scan.spec or {}) | self._given:
            self._types = {key: ColumnType(name) for key, name in known.items()}
        else:
            raise ValueError("The source is empty, so it does not show its types. Pass spec=.")
        self._begun: Iterator[_Batch] | None = itertools.chain(first, rest)
        self.spec = {key: kind.name for key, kind in self._types.items()}
        self._changed: set[str] = set()
        self._retyped: set[str] = set()

    @property
    def attrs(self) -> dict[str, Any]:
        """The source's attributes, without those of keys whose values have been changed so far."""
        kept = {key: key for key in self.spec if key not in self._changed}
        attrs = attrs_of_keys(self._scan.attrs, kept, [k for k in self.spec if k not in kept])
        if isinstance(narrow := attrs.get("source_types"), dict):
            for key in self._given:  # The type that was asked for now counts.
                narrow.pop(key, None)
        if isinstance(defaults := attrs.get(DECODE_OPTIONS), dict):  # They are of the old type.
            attrs[DECODE_OPTIONS] = {k: v for k, v in defaults.items() if k not in self._retyped}
        return attrs

    def __len__(self) -> int:
        return len(self._scan)

    def _read(self) -> Iterator[_Batch]:
        return ([(piece, piece.stored()) for piece in pieces] for pieces in self._scan)

    def batches(self, keys: Iterable[str]) -> Iterator[dict[str, list[Any]]]:
        """Yield the records of some keys. Each call after the first reads the source again."""
        batches, self._begun, types = self._begun or self._read(), None, self._types
        for batch in batches:
            for _, stored in batch:
                if stored.keys() != types.keys():
                    raise ValueError(
                        f"The first datapoints have the keys {list(types)}, but a later one has "
                        f"{list(stored)}. Give all the same keys, with Select or Transform."
                    )
                self._changed |= {k for k, each in stored.items() if not each or None in each[1]}
                self._retyped |= {k for k, v in stored.items() if v and v[0] != self.spec[k]}
            yield {key: _records(batch, key, types[key], key in self._given) for key in keys}


def _choose_types(batch: _Batch, given: dict[str, str]) -> dict[str, ColumnType]:
    keys, types = list(batch[0][1]), {}
    if unknown := [key for key in given if key not in keys]:
        raise ValueError(f"spec has the key {unknown[0]!r}, but the source has only {keys}.")
    for key in keys:
        stored = [found.get(key) for _, found in batch]
        names = {each[0] if each and None not in each[1] else None for each in stored}
        if len(names) == 1 and (name := names.pop()) and given.get(key, name) == name:
            types[key] = ColumnType(name)
        else:
            values = [p[key] for piece, found in batch if key in found for p in piece.datapoints]
            types[key] = ColumnType.of(values, given.get(key))
    return types


def _records(batch: _Batch, key: str, kind: ColumnType, given: bool) -> list[Any]:
    """Return a key's records: the stored ones where those will do, and otherwise new ones."""
    records: list[Any] = [None] * sum(len(piece.rows) for piece, _ in batch)
    name = TypeName(kind.name)
    for piece, found in batch:
        stored = found[key]
        own = stored[1] if stored and stored[0] == name else [None] * len(piece.rows)
        if changed := [place for place, record in enumerate(own) if record is None]:
            if name.media and not given:
                raise ValueError(
                    f"The first values of the key {key!r} were copied as {name!r}, but a later one "
                    f"would be encoded, which may lose detail. To allow that, pass "
                    f"spec={{{key!r}: {name!r}}}."
                )
            values = [piece.datapoints[place][key] for place in changed]
            try:
                for place, record in zip(changed, _encode(name, kind.convert(values)), strict=True):
                    own[place] = record
            except (TypeError, ValueError, OverflowError) as error:
                raise ValueError(
                    f"Cannot store the key {key!r} as {name!r}. Give its type in spec=. {error}"
                ) from error
        for row, record in zip(piece.rows, own, strict=True):
            records[row] = record
    return records


def _encode(name: TypeName, values: Any) -> list[Any]:
    encode = codecs.find_encoder(name.item, codecs.encoders).encode
    if not name.is_sequence:
        return [*map(encode, values)]
    if any(isinstance(value, str | bytes | Mapping) for value in values):
        raise TypeError("Expected a sequence, but got text, bytes or a dict.")
    return [[*map(encode, value)] for value in values]
