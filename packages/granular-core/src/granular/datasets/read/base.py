"""The base class of all dataset readers, which turns each way of indexing into two calls.

A subclass reads one datapoint in `_one`, and a batch in `_many`.
"""

import abc
import contextlib
import copy
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from bagfile import Ints
from bagfile.lowlevel import is_single, many_indices, one_index
from granular.datasets.format.spec import Spec, check_keys
from granular.datasets.read import overrides
from granular.datasets.read.masks import (
    Mask,
    Window,
    area_of,
    holds_images,
    length_of,
    select,
    sound_key,
)
from granular.datasets.records.stored_dataset import StoredDataset
from granular.interchange.batches import Batch
from granular.interchange.table import Table, in_column_order
from granular.utils import Closing

if TYPE_CHECKING:
    from granular.interchange.arrow_stream import ArrowStream

Datapoint = dict[str, Any]


class Run(NamedTuple):
    """Consecutive datapoints to which appends add only at the end, such as a shard's.

    Attributes:
        key: A number for the run, which copies of the dataset share.
        length: How many datapoints it has now.
        first: How many it had when the dataset was first finished.
    """

    key: int
    length: int
    first: int


class Reader(Closing, abc.ABC):
    """A dataset, as a read-only sequence of dicts.

    It sees the datapoints that were committed when it was opened. Threads and forks can share
    it, and it pickles.

    Attributes:
        remote: Whether a read may wait for an object store, so that few large reads beat many
            small ones.
        quick_once_cached: Whether it is remote, but threads would only slow it down once the disk
            cache holds its records.
        sliceable: The keys whose codec can decode a part of a value.
    """

    _spec: Spec
    _options: dict[str, dict[str, Any]]
    sliceable: set[str]
    remote = False
    quick_once_cached = False
    # The number of stored datapoints. A subclass with its own `__getitem__` may have another `len`.
    _count: Callable[..., int]

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        own = inspect.getattr_static(cls, "__getitem__")
        if own is Reader.__getitem__:
            cls._count = cls.__len__
        elif not isinstance(own, overrides.Override):
            cls.__getitem__ = overrides.Override(own)  # type: ignore[method-assign]

    @property
    def overridden(self) -> bool:
        """Whether a subclass overrides `__getitem__`, so that datapoints must be read singly."""
        return type(self).__getitem__ is not Reader.__getitem__ and not overrides.is_running(self)

    @property
    def spec(self) -> Spec:
        """The type of each key."""
        return dict(self._spec)

    @property
    @abc.abstractmethod
    def id(self) -> str:
        """A hash of the spec and the stored values. A copy of the dataset has the same id."""

    @property
    @abc.abstractmethod
    def attrs(self) -> dict[str, Any]:
        """The dataset's attributes, such as class names, as a dict."""

    @property
    def options(self) -> dict[str, dict[str, Any]]:
        """The decoding options that this reader was opened with, by key."""
        return copy.deepcopy(self._options)

    @abc.abstractmethod
    def decode_options(self, key: str) -> dict[str, Any]:
        """Return the options for decoding a key: the dataset's defaults, with yours applied."""

    @abc.abstractmethod
    def store_stats(self, stats: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
        """Store statistics from `tools.stats` in the dataset, and return them as they were stored.

        A key's statistics appear in `attrs["key_stats"]` until the key's values change.
        """

    @abc.abstractmethod
    def versions(self) -> set[tuple[int, str]]:
        """Return `(length, id)` for the dataset now, and for its versions before each append.

        An earlier version counts only while the dataset still starts with its datapoints.
        """

    @abc.abstractmethod
    def growth(self) -> list[Run] | None:
        """Describe how appends have grown the dataset, so that a loader can resume after them.

        The result covers all datapoints in order, with a `Run` for each stretch that appends extend
        only at its end, such as a shard. It is None if the dataset was never finished.
        """

    @property
    @abc.abstractmethod
    def size(self) -> int:
        """The size in bytes of the stored values and their indexes."""

    @property
    @abc.abstractmethod
    def releases_gil(self) -> bool:
        """Whether threads would speed up the reading or the decoding of some key."""

    @property
    @abc.abstractmethod
    def custom_decoders(self) -> bool:
        """Whether some key is decoded by a function of the caller's, not by an installed codec."""

    @abc.abstractmethod
    def __len__(self) -> int: ...

    def __getitem__(self, index: Any) -> Datapoint:
        """Return `reader[i]` as a dict, and a slice, range or list of indices as a dict of lists.

        `reader[i, mask]` reads only some keys. The mask is a tuple of keys, or a dict from key
        to True, False or a part: a range or slice of a sequence, or an index into an array, a
        video's frames or a sound's samples.
        """
        mask = None
        if isinstance(index, tuple):
            if len(index) != 2:
                raise TypeError("Use reader[index] or reader[index, mask]; list many indices.")
            index, mask = index
        windows = select(mask, self._spec, self.sliceable)
        if type(index) is int or is_single(index):
            return self._one(one_index(index, self._count()), windows)
        return self._many(many_indices(index, self._count()), windows, None)

    def __iter__(self) -> Iterator[Datapoint]:
        if self.remote and not self.overridden and not self.custom_decoders:
            return self._in_runs()
        return (self[index] for index in range(len(self)))

    def _in_runs(self) -> Iterator[Datapoint]:
        """Iterate in batches that double in size, up to about 8 MiB, to save round trips."""
        first, most = 0, min(max((8 << 20) * len(self) // (self.size + 1), 1), 1024)
        while run := range(first, min(first + min(first + 1, most), len(self))):
            points: Iterable[Datapoint] = (self[index] for index in run)
            # If the batch is damaged, read singly, which yields the datapoints before the fault.
            with contextlib.suppress(ValueError):
                points = self.__getitems__(run)
            yield from points
            first = run.stop

    def take(
        self,
        indices: Sequence[int] | Ints | slice,
        mask: Mask = None,
        *,
        ragged: Iterable[str] = (),
    ) -> Datapoint:
        """Read many datapoints at once, as a dict of columns. This is the fastest way to read.

        Item `j` of a column is that key's value in `reader[indices[j]]`. A column of numbers, or of
        arrays with the same shape and dtype, is one array. Any other column is a list, unless you
        name it in `ragged`.

        Args:
            indices: The indices of the datapoints, in any order.
            mask: The keys or parts of values to read, as in `reader[index, mask]`. To read a
                different range from each datapoint, map a key to an integer array with a row
                `[start, stop)` for each index. The range applies to a sequence's items, or to a
                value's first dimension.
            ragged: Keys of arrays or sequences to return as a `Ragged`, if their values have the
                same dtype and rank.
        """
        overridden = self.overridden
        numbers = many_indices(indices, len(self) if overridden else self._count())
        if overridden:
            names = [ragged] if isinstance(ragged, str) else list(ragged)
            return overrides.columns(self, self.__getitems__(numbers.tolist()), mask, names)
        windows = select(mask, self._spec, self.sliceable, len(numbers))
        return self._many(numbers, windows, check_keys(ragged, self._spec))

    def __getitems__(self, indices: Sequence[int]) -> list[Datapoint]:
        """Return `[reader[i] for i in indices]` from one fetch. torch's `DataLoader` calls this."""
        if self.overridden:
            return [self[index] for index in many_indices(list(indices), len(self)).tolist()]
        columns = Reader.__getitem__(self, list(indices))
        rows = zip(*columns.values(), strict=True)
        return [dict(zip(columns, row, strict=True)) for row in rows]

    def lengths(
        self, indices: Sequence[int] | Ints | slice, key: str, *, area: bool = False
    ) -> Ints:
        """Return `len(reader[i][key])` for each index, or the number of a sound's samples.

        Sequences, arrays, bytes and media are measured without being decoded.

        Args:
            area: Count an image's pixels and not its rows, as `Bucket` does.
        """
        key = sound_key(key, self._spec)
        area = area and holds_images(self._spec.get(key))
        if self.overridden:
            values = (self[index][key] for index in many_indices(indices, len(self)).tolist())
            return np.array(list(map(area_of if area else length_of, values)), np.int64)
        check_keys([key], self._spec)
        return self._lengths(many_indices(indices, self._count()), key, False, area)

    def records(
        self, indices: Sequence[int] | Ints | slice, key: str, windows: Ints | None = None
    ) -> list[Any] | None:
        """Return a key's stored bytes for each index. For a sequence, each item is a list of bytes.

        The result is None if copying those bytes to a new dataset would not give the values that
        this reader returns. That is so if they have the encoding of an early release, if the key
        was opened with options, or if a subclass overrides `__getitem__`.

        Args:
            windows: For a sequence, an array with a row `[start, stop)` for each index, which
                selects the items to read.
        """
        if self.overridden or key in self._options:
            return None
        numbers = many_indices(indices, self._count())
        mask = {key: True if windows is None else windows}
        return self._records(numbers, key, select(mask, self._spec, set(), len(numbers))[key])

    def _records(self, indices: Ints, key: str, window: Window) -> list[Any] | None:
        return None

    @abc.abstractmethod
    def record_batches(self, keys: Iterable[str], rows: range | None = None) -> Iterator[Batch]:
        """Yield the stored records of some keys for all datapoints in order, in bounded memory.

        A batch maps each key to a column with its `records` and, for a sequence, their `counts`.

        Args:
            rows: Only these datapoints, which must be consecutive.
        """

    def arrow(self, keys: Iterable[str] | None = None) -> "ArrowStream":
        """Return a table that pyarrow, DuckDB or Polars can query, with the given keys or all keys.

        The other keys are never read. You can query the result any number of times. It has a
        `schema`, and iterating over it gives pyarrow record batches.
        """
        from granular.interchange.arrow_stream import ArrowStream

        if self.overridden or self.custom_decoders:
            raise TypeError(
                "An Arrow stream has the types of the spec, which your own decoders or __getitem__ "
                "may not keep. Open the dataset with granular.open(path)."
            )
        spec = self._spec
        keys = in_column_order(spec, self.attrs) if keys is None else check_keys(keys, spec)
        if spec and not keys:
            raise ValueError(f"Name at least one of the keys {list(spec)}.")
        if changed := [key for key in keys if key in self._options]:
            raise TypeError(
                f"An Arrow stream holds the key {changed[0]!r} as it is stored, so its options "
                "would not apply. Open the dataset without them, or leave the key out."
            )
        table = Table({key: spec[key] for key in keys}, self.record_batches)
        return ArrowStream(table, vars(self).setdefault("_arrow_layouts", {}))

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        """Give all datapoints to pyarrow, DuckDB or Polars, a batch at a time."""
        return self.arrow().__arrow_c_stream__(requested_schema)

    def checked_lengths(self, indices: Ints, key: str, *, area: bool = False) -> Ints:
        """Like `lengths`, but always verify the checksums of the whole value.

        In an object store, `lengths` may fetch only the start of a value, and so miss damage.
        """
        return self._lengths(indices, sound_key(key, self._spec), True, area)

    @abc.abstractmethod
    def stored(self, key: str) -> StoredDataset:
        """Return the `StoredDataset` that holds a key, to inspect its bytes without decoding."""

    @abc.abstractmethod
    def _lengths(self, indices: Ints, key: str, whole: bool, area: bool) -> Ints:
        """Measure one key. With `whole`, fetch and check all of each value, even from a store."""

    @abc.abstractmethod
    def available(self, index: int) -> dict[str, bool | range]:
        """Return the mask that selects all of a datapoint, for use in `reader[index, mask]`.

        It maps each sequence's key to the range of its items, and every other key to True.
        """

    @abc.abstractmethod
    def _one(self, index: int, windows: dict[str, Window]) -> Datapoint:
        """Read some keys of one datapoint."""

    @abc.abstractmethod
    def _many(
        self, indices: Ints, windows: dict[str, Window], ragged: list[str] | None
    ) -> Datapoint:
        """Read columns for `take`, or lists of single values if `ragged` is None."""

    def copy(self) -> Self:
        """Return an independent reader of the same datapoints."""
        return copy.copy(self)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {len(self)} datapoints: {self._spec}>"

    def _repr_html_(self) -> str:
        from granular.preview.notebook import notebook_table

        return notebook_table(self, in_column_order(self._spec, self.attrs))
