"""The datapoints to export, as the writer of each format reads them."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from granular import codecs
from granular.codecs import TypeName
from granular.datasets import Reader, StoredDataset, UnfinishedError, attrs_of_keys, unfinished
from granular.datasets import open as open_dataset
from granular.interchange.batches import Batch, RecordColumn, length_of
from granular.interchange.table import Table, in_column_order
from granular.sources import Scan, Select
from granular.tools.plain_values import Progress, choose_keys
from granular.tools.saving import EncodedSource


class Source:
    """Some keys of a dataset or view, which can be read more than once.

    Attributes:
        table: The keys, in the order in which they are written, and their types.
    """

    def __init__(
        self,
        data: Any,
        keys: Iterable[str] | None,
        raw: Iterable[str],
        types: Mapping[str, str] | None,
        progress: Progress,
    ) -> None:
        self._progress, self._done = progress, 0
        self._opened = contextlib.ExitStack()
        if isinstance(data, str) or hasattr(data, "__truediv__") or hasattr(data, "__fspath__"):
            data = self._opened.enter_context(_open(data, codecs.decoders if types else None))
        if types or not _reads_as_stored(data):
            if keys is not None and len(Scan(data)):  # So that no other key is read.
                keys = [keys] if isinstance(keys, str) else list(keys)
                data = Select(data, keys)
            data = EncodedSource(data, types)
        self._data, self.length, spec = data, len(data), data.spec
        chosen = choose_keys({key: spec[key] for key in in_column_order(spec, data.attrs)}, keys)
        raw = choose_keys(spec, raw) if raw else []
        read = data.record_batches if isinstance(data, Reader) else self._read_view
        self.table = Table({key: spec[key] for key in chosen}, read, raw)
        self._kept = {key: key for key in chosen if key not in raw}

    @property
    def attrs(self) -> dict[str, Any]:
        """The attributes. A view loses those of a key once a transform is seen to change it."""
        attrs: dict[str, Any] = self._data.attrs
        return (
            attrs if len(self._kept) == len(self._data.spec) else attrs_of_keys(attrs, self._kept)
        )

    def close(self) -> None:
        """Let go of a dataset that was given as a path."""
        self._opened.close()

    def _read_view(self, keys: Iterable[str]) -> Iterator[Batch]:
        first, spec = 0, self._data.spec
        for columns in self._data.batches(keys):
            batch = {
                key: RecordColumn.of(key, first, rows, TypeName(spec[key]).is_sequence)
                for key, rows in columns.items()
            }
            first += length_of(batch)
            yield batch

    def batches(self) -> Iterator[Batch]:
        """Yield all datapoints. In a second pass, progress goes on once that passes the first."""
        done = 0
        for batch in self.table.batches(list(self.table.spec)):
            done += length_of(batch)
            yield batch
            if self._progress and done > self._done:
                self._done = done
                self._progress(done, self.length)

    def look_ahead(self, keys: list[str]) -> Iterator[Batch]:
        """Yield all datapoints with these keys, after which the attributes are final."""
        is_open = isinstance(self._data, EncodedSource) and self.attrs
        return self.table.batches(keys or (list(self.table.spec)[:1] if is_open else []))

    def description(self) -> dict[str, Any]:
        """Return what an import needs of either format, to give the same dataset back."""
        return {"spec": self.table.spec, "attrs": self.attrs}


def _reads_as_stored(data: Any) -> bool:
    return isinstance(data, Reader) and not (
        data.overridden or data.custom_decoders or data.options
    )


def _open(path: Any, decoders: Any) -> Reader:
    if reason := unfinished(path, at_work=True):
        raise UnfinishedError(reason)
    reader = open_dataset(path, decoders, cache_index=False)
    if not reader.spec:
        StoredDataset.open(path).close()  # It says why this is no dataset.
    return reader
