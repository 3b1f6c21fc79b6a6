"""Ways to group the examples in a window of the stream by their lengths.

Saved states point into these groups, so no result here may ever change.
"""

import bisect
from collections.abc import Iterable
from typing import Any

import numpy as np

from granular.arguments import key_names, whole
from granular.loading.collate import Nested, Uneven
from granular.loading.schedule import PlannedBatch
from granular.ragged import Ragged
from granular.sources.order import Steps

ADDED = ("segment_ids", "positions", "segment_counts")


class Plan:
    """Sorts a window's examples into groups, each of which is a batch or a row of one."""

    _key: str  # Whose lengths decide.
    _limit: int | None  # The longest that an example may be.
    _packed: tuple[str, ...] = ()  # If there are any, a group is a row.

    def __init__(self, window: int, seed: int) -> None:
        self._window = whole("window", window, 1)
        self._seed = whole("seed", seed, 0, None)

    def _span(self, batch: int) -> int:
        """Return how many steps a window has."""
        return self._window

    def _group(self, lengths: Steps, batch: int) -> tuple[Steps, Steps]:
        """Return the examples, group after group, and the size of each group."""
        raise NotImplementedError

    def _order(self, batch: int) -> str:
        """Describe all that decides the groups. Saved states hold a hash of this text."""
        raise NotImplementedError

    def _spec(self, root: Nested) -> dict[Any, Any]:
        """Return the spec of the batches, or refuse datapoints that do not suit the plan."""
        return dict(root.spec())

    def _finish(self, batch: dict[Any, Any], planned: PlannedBatch, root: Nested) -> dict[Any, Any]:
        """Return the batch to deliver, given the columns of its examples."""
        raise NotImplementedError

    def _check_growth(self, found: Steps, planned: PlannedBatch) -> None:
        steps, stored, _ = planned
        if len(odd := np.flatnonzero(found > stored)):
            raise ValueError(
                f"At step {steps[odd[0]]}, key {self._key!r} has length {found[odd[0]]}, but "
                f"{type(self).__name__} planned for its stored length, {stored[odd[0]]}. A "
                "Transform must not lengthen it: store it at its full length."
            )


class Bucket(Plan):
    """Batch examples of like length, as in `Loader(source, 64, plan=Bucket("tokens"))`.

    Args:
        key: The key whose stored length decides.
        budget: The most that a batch's rows times its longest length may be. The loader's
            `batch` is then an upper bound on the rows.
        window: How many consecutive steps of the source are sorted together.
        seed: Decides the order of a window's batches.
    """

    def __init__(
        self, key: str, *, budget: int | None = None, window: int = 8192, seed: int = 0
    ) -> None:
        super().__init__(window, seed)
        if not isinstance(key, str):
            raise TypeError(f"Bucket needs the name of one key, but got {key!r}.")
        (self._key,) = key_names("Bucket", key)
        self._limit = None if budget is None else whole("budget", budget, 1)

    def _span(self, batch: int) -> int:
        return self._window if self._limit else -(-self._window // batch) * batch

    def _group(self, lengths: Steps, batch: int) -> tuple[Steps, Steps]:
        order = np.argsort(-lengths, kind="stable")
        falling, sizes, done = lengths[order], [], 0
        while done < len(order):
            room = self._limit // max(int(falling[done]), 1) if self._limit else batch
            sizes.append(min(room, batch, len(order) - done))
            done += sizes[-1]
        return order, np.array(sizes, np.int64)

    def _order(self, batch: int) -> str:
        return (
            f"Bucket({self._key!r}, batch={batch}, budget={self._limit}, "
            f"window={self._span(batch)}, seed={self._seed})"
        )

    def _finish(self, batch: dict[Any, Any], planned: PlannedBatch, root: Nested) -> dict[Any, Any]:
        if self._limit and (column := batch.get(self._key)) is not None:
            if isinstance(column, Ragged) and column.shapes.shape[1]:
                self._check_growth(column.shapes[:, 0], planned)
            elif isinstance(column, list | np.ndarray):
                found = [len(value) if hasattr(value, "__len__") else 0 for value in column]
                self._check_growth(np.array(found, np.int64), planned)
        return batch


class Pack(Plan):
    """Pack whole examples into rows of one length, as in `plan=Pack("tokens", 1024)`.

    Batches gain `segment_ids` (from 1 in each row, and 0 for padding), `positions` (from 0 in each
    example) and `segment_counts` (the examples in each row). Keys that are not packed have one
    entry for each example, row after row.

    Args:
        keys: The key to pack, or several that have one length in each example.
        length: The length of a row.
        fill: What pads the packed keys.
        window: How many consecutive steps of the source are packed together.
        seed: Decides the order of a window's rows.
    """

    def __init__(
        self,
        keys: str | Iterable[str],
        length: int,
        *,
        fill: Any = 0,
        window: int = 8192,
        seed: int = 0,
    ) -> None:
        super().__init__(window, seed)
        self._packed = key_names("Pack", keys)
        self._key = self._packed[0]
        self._limit = self._length = whole("length", length, 1)
        self._fill = fill

    def _group(self, lengths: Steps, batch: int) -> tuple[Steps, Steps]:
        # First fit, decreasing: each row takes the longest example that fits, until none does.
        rising = np.argsort(-lengths, kind="stable")[::-1]
        examples, left = rising.tolist(), lengths[rising].tolist()
        order, edges = [], [0]
        while left:
            room = self._length
            while place := bisect.bisect_right(left, room):
                room -= left.pop(place - 1)
                order.append(examples.pop(place - 1))
            edges.append(len(order))
        return np.array(order, np.int64), np.diff(edges)

    def _order(self, batch: int) -> str:
        return (
            f"Pack({self._key!r}, length={self._length}, window={self._window}, seed={self._seed})"
        )

    def _spec(self, root: Nested) -> dict[Any, Any]:
        spec = super()._spec(root)
        if clashes := [key for key in ADDED if key in spec]:
            raise ValueError(
                f"Pack adds the keys {clashes}, but the datapoints have them. Leave them out with "
                "sources.Select, or rename them in a Transform."
            )
        for key in self._packed:
            field = root.fields.get(key)
            if not isinstance(field, Uneven) or not field.shape:
                raise ValueError(f"Pack needs an array or a list of numbers under the key {key!r}.")
            Ragged(np.empty(0, field.dtype), [[0]]).padded(self._fill)  # Refuses an unfit fill.
            spec[key] = field.dtype, (self._length, *field.shape[1:])
        shapes = (self._length,), (self._length,), ()
        return spec | {k: (np.dtype(np.int64), s) for k, s in zip(ADDED, shapes, strict=True)}

    def _finish(self, batch: dict[Any, Any], planned: PlannedBatch, root: Nested) -> dict[Any, Any]:
        found, (steps, _, counts) = batch[self._key].shapes[:, 0], planned
        self._check_growth(found, planned)
        ends, firsts = np.concatenate([[0], found.cumsum()]), counts.cumsum() - counts
        used = np.arange(self._length) < (ends[firsts + counts] - ends[firsts])[:, None]
        for key in self._packed:
            column, inner = batch[key], root.fields[key].shape[1:]  # type: ignore[attr-defined]
            unlike = (column.shapes[:, 1:] != np.array(inner, np.int64)).any(1) & (found > 0)
            if len(odd := np.flatnonzero(unlike | (column.shapes[:, 0] != found))):
                raise ValueError(
                    f"At step {steps[odd[0]]}, key {key!r} has shape {column[odd[0]].shape}, but "
                    f"Pack needs {(int(found[odd[0]]), *inner)}. Pack only keys that are as long "
                    f"as {self._key!r}, and that vary in their first dimension alone."
                )
            batch[key] = np.full((*used.shape, *inner), self._fill, column.dtype)
            batch[key][used] = column.values.reshape(ends[-1], *inner)
        segments, positions = np.zeros(used.shape, np.int64), np.zeros(used.shape, np.int64)
        segments[used] = np.repeat(np.arange(1, len(found) + 1) - firsts.repeat(counts), found)
        positions[used] = np.arange(ends[-1]) - ends[:-1].repeat(found)
        return batch | dict(zip(ADDED, (segments, positions, counts), strict=True))
