"""`Pack`: rows of one length, filled with whole examples or with pieces of them.

Saved states point into these rows, so no result here may ever change.
"""

import bisect
import functools
import itertools
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from granular.arguments import flag, key_names, whole
from granular.datasets import Reader
from granular.loading.collate import Mismatch, Nested, Uneven
from granular.loading.plans import Fault, Groups, Plan
from granular.loading.schedule import NOTHING, PlannedBatch, PlannedBatches
from granular.ragged import Ragged
from granular.sources.base import Route
from granular.sources.order import Steps, edges_of
from granular.sources.partial_reads import Selection

ADDED = ("segment_ids", "positions", "segment_counts")
# A row waits for no more empty examples than this, so that a source of nothing else cannot hang.
MOST_EMPTY = 1 << 14


class _Runs(NamedTuple):
    """A batch's segment ids and positions, as a run for each example and each row's padding.

    Written out they take 16 bytes an item, several times what tokens do. In this form a fetch can
    hold more batches, and a worker sends less.
    """

    ids: Steps
    starts: NDArray[Any]  # Within the row. For padding it is the row's length.
    sizes: Steps
    padded: bool


class Pack(Plan):
    """Pack examples into rows of one length, as in `plan=Pack("tokens", 1024, split=True)`.

    An example within a row, or a piece of an example, is a segment. Batches gain three keys:
    `segment_ids` numbers each row's segments from 1 and is 0 for padding, `positions` counts from 0
    in each segment, and `segment_counts` is each row's number of segments. Keys that are not packed
    have one entry for each segment, row after row.

    Args:
        keys: The key to pack, or several keys that have the same length within each example.
        length: The length of a row.
        split: Whether to cut an example where its row ends, and continue it in another row.
            Examples may then have any length, and only the last row of a pass has padding.
        segments: Whether to add `segment_ids`, `positions` and `segment_counts`. A model that
            attends across examples does not need them.
        fill: The value that pads the packed keys, or a dict with a value for some keys. Keys that
            the dict leaves out are padded with 0.
        window: How many consecutive datapoints of the source are packed together.
        seed: Decides the order in which the rows of those datapoints are delivered.
    """

    def __init__(
        self,
        keys: str | Iterable[str],
        length: int,
        *,
        split: bool = False,
        segments: bool = True,
        fill: Any = 0,
        window: int = 8192,
        seed: int = 0,
    ) -> None:
        super().__init__(window, seed)
        self._packed = key_names("Pack", keys)
        self._key, self._length = self._packed[0], whole("length", length, 1)
        self._split, self._segments = flag("split", split), flag("segments", segments)
        self._limit, self._carries = None if split else self._length, self._split
        fills = fill if isinstance(fill, Mapping) else dict.fromkeys(self._packed, fill)
        if unknown := [key for key in fills if key not in self._packed]:
            raise ValueError(f"fill names {unknown}, but Pack has the keys {list(self._packed)}.")
        self._fills = {key: fills.get(key, 0) for key in self._packed}

    def _group(self, lengths: Steps, skip: int, batch: int, last: bool) -> Groups:
        if self._split:
            return _cut(lengths, skip, self._length, last)
        return _first_fit(lengths, self._length)

    def _order(self, batch: int) -> str:
        return (
            f"Pack({self._key!r}, length={self._length}, window={self._window}, seed={self._seed})"
        ) + (" with split" if self._split else "")

    def _remedy(self) -> str:
        return "Pass split=True to cut long examples, or make the rows longer."

    def _spec(self, root: Nested) -> dict[Any, Any]:
        spec = super()._spec(root)
        shapes = (self._length,), (self._length,), ()
        added = dict(zip(ADDED, shapes, strict=True)) if self._segments else {}
        if clashes := [key for key in added if key in spec]:
            raise ValueError(
                f"Pack adds the keys {clashes}, but the datapoints have them. Leave them out with "
                "sources.Select, or rename them in a Transform."
            )
        for key, fill in self._fills.items():
            field = root.fields.get(key)
            if not isinstance(field, Uneven) or not field.shape:
                raise ValueError(f"Pack needs an array or a list of numbers under the key {key!r}.")
            try:
                Ragged(np.empty(0, field.dtype), [[0]]).padded(fill)
            except ValueError as error:
                raise ValueError(f"For the key {key!r}: {error}") from None
            spec[key] = field.dtype, (self._length, *field.shape[1:])
        return spec | {key: (np.dtype(np.int64), shape) for key, shape in added.items()}

    def _narrow(self, routes: list[Route], planned: PlannedBatches) -> list[Route]:
        if not self._split or (joined := planned.whole).spans is None:
            return routes
        pieces = _Pieces(
            self._packed, self._length, plan=self, lengths=joined.lengths, spans=joined.spans
        )
        return [route.then(pieces, route.rows) for route in routes]

    def _fault(self, table: dict[Any, Any], planned: PlannedBatch, root: Nested) -> Fault | None:
        found = table[self._key].shapes[:, 0]
        faults = [self._growth(found, planned)]
        for key in self._packed:
            column, inner = table[key], _inner_shape(root, key)
            unlike = (column.shapes[:, 1:] != np.array(inner, np.int64)).any(1) & (found > 0)
            for place in np.flatnonzero(unlike | (column.shapes[:, 0] != found))[:1].tolist():
                problem = self._unlike(column[place].shape, (int(found[place]), *inner))
                error = ValueError(f"At step {planned.steps[place]}, key {key!r} {problem}")
                faults.append((place, error))
        return min(filter(None, faults), key=lambda fault: fault[0], default=None)

    def _unlike(self, found: object, needed: object) -> str:
        return (
            f"has shape {found}, but Pack needs {needed}. Pack only keys that are as long as "
            f"{self._key!r}, and that vary in their first dimension alone."
        )

    def _arrange(
        self, table: dict[Any, Any], planned: PlannedBatches, root: Nested
    ) -> dict[Any, list[Any]]:
        counts, rows, sizes = planned.whole.counts, planned.groups, table[self._key].shapes[:, 0]
        used = np.diff(edges_of(sizes)[edges_of(counts)])
        columns = {key: self._rows(key, table[key].values, used, root) for key in self._packed}
        by_row = _slices(rows)
        arranged = {key: [column[part] for part in by_row] for key, column in columns.items()}
        if not self._segments:
            return arranged
        return arranged | {
            "segment_ids": self._runs(sizes, counts, used, rows),
            "positions": [None] * len(by_row),
            "segment_counts": [counts[part] for part in by_row],
        }

    def _rows(self, key: str, values: NDArray[Any], used: Steps, root: Nested) -> NDArray[Any]:
        """Make rows of a key's flat values, given how many items each row has."""
        inner, length, fill = _inner_shape(root, key), self._length, self._fills[key]
        width, full = math.prod(inner), int(np.cumprod(used == length).sum())
        if full < len(used):
            start = full * length * width
            rest = Ragged(values[start:], used[full:, None] * width)
            rows = rest.padded(fill, length=length * width).ravel()
            values = np.concatenate([values[:start], rows], dtype=values.dtype) if full else rows
        return values.reshape(len(used), length, *inner)

    def _runs(self, sizes: Steps, counts: Steps, used: Steps, rows: Steps) -> list[_Runs]:
        """Return each batch's runs, given the row at which each batch starts."""
        edges, offsets, length = edges_of(counts), edges_of(sizes), self._length
        row = np.arange(len(counts)).repeat(counts)
        firsts, places = edges[row], np.arange(len(sizes)) + row  # Padding follows each row.
        runs = (length - used).repeat(counts + 1)
        ids, starts = np.zeros_like(runs), np.full(len(runs), length, self._ramp.dtype)
        ids[places], runs[places] = np.arange(1, len(sizes) + 1) - firsts, sizes
        starts[places] = offsets[:-1] - offsets[firsts]
        padded = np.diff(edges_of(length - used)[rows]) > 0
        parts = zip(_slices(rows + edges[rows]), padded.tolist(), strict=True)
        return [_Runs(ids[part], starts[part], runs[part], pads) for part, pads in parts]

    @functools.cached_property
    def _ramp(self) -> NDArray[Any]:
        """The places in a row, as narrow integers, which NumPy handles several times as fast."""
        narrow: np.dtype[Any] = np.min_scalar_type(-self._length - 1)
        return np.arange(self._length).astype(narrow)

    def _complete(self, batch: dict[Any, Any]) -> dict[Any, Any]:
        ids, starts, sizes, padded = batch["segment_ids"]
        positions = starts.repeat(sizes).reshape(-1, self._length)
        np.subtract(self._ramp, positions, out=positions)
        if padded:
            np.maximum(positions, 0, out=positions)
        batch["segment_ids"] = ids.repeat(sizes).reshape(-1, self._length)
        batch["positions"] = positions.astype(np.int64)
        return batch


@dataclass(frozen=True, kw_only=True)
class _Pieces(Selection):
    """Cuts the packed keys to the pieces of a job. An item's draw is its place in the job."""

    plan: Pack
    lengths: Steps
    spans: Steps

    def measure(self, reader: Reader, indices: Steps, key: str, draws: Any) -> Steps:
        if key != self.keys[0]:
            return reader.lengths(indices, key)
        lengths: Steps = self.lengths[draws]
        if len(empty := np.flatnonzero(lengths == 0)):  # Damage may hide one, and must be counted.
            lengths[empty] = reader.checked_lengths(indices[empty], key)
        return lengths

    def place(self, lengths: list[Steps], draws: Any) -> tuple[Steps, Steps]:
        found, stored = lengths[0], self.lengths[draws]
        # No piece would show these faults, and the items past the last one would be lost.
        for odd in np.flatnonzero(found > stored):
            raise Mismatch(self.keys[0], self.plan._lengthened(found[odd], stored[odd]))
        for key, other in zip(self.keys[1:], lengths[1:], strict=True):
            for odd in np.flatnonzero(other != found):
                raise Mismatch(key, self.plan._unlike(f"({other[odd]},)", f"({found[odd]},)"))
        starts, stops = np.minimum(self.spans.take(draws, 0).T, found)
        return starts, stops - starts


def _first_fit(lengths: Steps, length: int) -> Groups:
    """Have each row take the longest example that fits, until none does."""
    rising = np.argsort(-lengths, kind="stable")[::-1]
    examples, left = rising.tolist(), lengths[rising].tolist()
    order, edges = [], [0]
    while left:
        room = length
        while place := bisect.bisect_right(left, room):
            room -= left.pop(place - 1)
            order.append(examples.pop(place - 1))
        edges.append(len(order))
    return Groups(np.array(order, np.int64), np.diff(edges))


def _cut(lengths: Steps, skip: int, length: int, last: bool) -> Groups:
    """Lay the examples end to end, and cut full rows. A short row is its window's only one."""
    ends = lengths.cumsum() - skip
    begins, rows = ends - lengths, int(ends[-1]) // length
    if not rows and not last and len(lengths) < length + MOST_EMPTY:
        return Groups(NOTHING, NOTHING)
    rows = max(rows, 1)
    lasts = np.maximum(ends - 1, 0) // length  # An empty example joins the item before it.
    firsts = np.minimum(np.maximum(begins, 0) // length, lasts)
    pieces = np.maximum(np.minimum(lasts + 1, rows) - firsts, 0)
    examples = np.arange(len(lengths)).repeat(pieces)
    row = np.arange(len(examples)) + (firsts - edges_of(pieces)[:-1])[examples]
    starts = row * length - begins[examples]
    spans = np.stack([np.maximum(starts, 0), np.minimum(starts + length, lengths[examples])], 1)
    left = len(lengths) - int(lasts.searchsorted(rows))
    skip = rows * length - int(begins[-left]) if left else 0
    return Groups(examples, np.bincount(row).astype(np.int64), spans, left, skip)


def _inner_shape(root: Nested, key: str) -> tuple[int, ...]:
    return tuple(root.fields[key].shape[1:])  # type: ignore[attr-defined]


def _slices(edges: Steps) -> list[slice]:
    return list(itertools.starmap(slice, itertools.pairwise(edges.tolist())))
