"""What a plan does, and `Bucket`: grouping the examples in a window of the stream by length.

Saved states point into these groups, so no result here may ever change.
"""

import copy
import math
from typing import Any, NamedTuple, Self

import numpy as np

from granular.arguments import LARGEST, flag, key_names, whole
from granular.datasets.read.masks import sound_key
from granular.loading.collate import Nested
from granular.loading.schedule import PlannedBatch, PlannedBatches
from granular.ragged import Ragged
from granular.sources.base import Route
from granular.sources.order import Steps

# The place of an example that does not suit the plan, and the error to raise for it.
Fault = tuple[int, ValueError]


class Groups(NamedTuple):
    """What a plan makes of a window. Its last examples may be left for the next window."""

    examples: Steps  # Their places in the window, group after group.
    sizes: Steps  # How many each group has.
    spans: Steps | None = None  # If examples are cut: each piece's start and stop.
    left: int = 0  # How many examples are left.
    skip: int = 0  # How many items of the first of those are in the groups.


class Plan:
    """Sorts a window's examples into groups, each of which is a batch or a row of one."""

    _key: str  # Whose lengths decide.
    _limit: float | None = None  # The longest that an example may be.
    _packed: tuple[str, ...] = ()  # If there are any, a group is a row.
    _area = False  # Whether images count their pixels, and not their rows.
    _carries = False  # Whether a window's last examples may wait for the next window.
    _segments = False  # Whether batches gain segment ids, which `_complete` writes out.

    def __init__(self, window: int, seed: int) -> None:
        self._window = whole("window", window, 1)
        self._seed = whole("seed", seed, 0, None)

    def _with_full_batches(self) -> Self:
        """Return the plan for a loader that has `drop_last`."""
        return self

    def _span(self, batch: int) -> int:
        """Return how many steps a window has."""
        return self._window

    def _measure(self, route: Route, part: slice, checked: bool, area: bool) -> Steps:
        """Return the lengths of some of a route's items. With `area`, images count pixels."""
        return route.lengths(self._key, part, checked)

    def _group(self, lengths: Steps, skip: int, batch: int, last: bool) -> Groups:
        """Group a window whose first `skip` items are done. With no groups, the window grows."""
        raise NotImplementedError

    def _order(self, batch: int) -> str:
        """Describe all that decides the groups. Saved states hold a hash of this text."""
        raise NotImplementedError

    def _remedy(self) -> str:
        """Say what to do about an example that is longer than the limit."""
        raise NotImplementedError

    def _spec(self, root: Nested) -> dict[Any, Any]:
        """Return the spec of the batches, or refuse datapoints that do not suit the plan."""
        return dict(root.spec())

    def _narrow(self, routes: list[Route], planned: PlannedBatches) -> list[Route]:
        """Return routes that give only what these batches hold of each example."""
        return routes

    def _fault(self, table: dict[Any, Any], planned: PlannedBatch, root: Nested) -> Fault | None:
        """Find the first example in some columns that is not as it was planned."""
        raise NotImplementedError

    def _arrange(
        self, table: dict[Any, Any], planned: PlannedBatches, root: Nested
    ) -> dict[Any, list[Any]]:
        """Return each batch's value for the keys that have no entry for each example."""
        return {}

    def _complete(self, batch: dict[Any, Any]) -> dict[Any, Any]:
        """Expand what `_arrange` has left in a compact form, just before the batch is used."""
        raise NotImplementedError

    def _growth(self, found: Steps, planned: PlannedBatch) -> Fault | None:
        for place in np.flatnonzero(found > planned.lengths)[:1].tolist():
            problem = self._lengthened(found[place], planned.lengths[place])
            return place, ValueError(f"At step {planned.steps[place]}, key {self._key!r} {problem}")
        return None

    def _lengthened(self, found: int, stored: int) -> str:
        return (
            f"has length {found}, but {type(self).__name__} planned for its stored length, "
            f"{stored}. A Transform must not lengthen it: store it at its full length."
        )


class Bucket(Plan):
    """Batch examples of similar length, as in `Loader(source, 64, plan=Bucket("tokens"))`.

    Args:
        key: The key to sort by. A sound's length is its number of samples, a video's is its number
            of frames, and an image's is its number of pixels. If the key holds a number, such as a
            duration, that number is the length.
        budget: The largest size of a padded batch, which is its number of rows times its longest
            length. The loader's `batch` is then only an upper bound on the rows.
        window: How many consecutive datapoints of the source are sorted together.
        seed: Decides the order in which the batches of those datapoints are delivered.
        area: Whether an image's length is its number of pixels, or else of rows. In a list, `uint8`
            arrays of shape (H, W) or (H, W, 1 to 4) count as images.
    """

    def __init__(
        self,
        key: str,
        *,
        budget: float | None = None,
        window: int = 8192,
        seed: int = 0,
        area: bool = True,
    ) -> None:
        super().__init__(window, seed)
        self._area = flag("area", area)
        if not isinstance(key, str):
            raise TypeError(f"Bucket needs the name of one key, but got {key!r}.")
        (self._key,) = key_names("Bucket", key)
        if isinstance(budget, float | np.floating) and 0 < budget < math.inf:
            self._limit = float(budget) if budget % 1 else int(budget)
        elif budget is not None:
            self._limit = whole("budget", budget, 1)

    def _with_full_batches(self) -> Self:
        plan = copy.copy(self)
        plan._carries = not self._limit
        return plan

    def _span(self, batch: int) -> int:
        return self._window if self._limit else -(-self._window // batch) * batch

    def _measure(self, route: Route, part: slice, checked: bool, area: bool) -> Steps:
        sizes = area or self._key not in route.leaf.image_keys
        found = route.lengths(self._key, part, checked, sizes)
        for odd in found[~((found >= 0) & (found <= LARGEST))]:
            raise ValueError(f"The key {self._key!r} holds {odd}, which cannot be a length.")
        return found if found.dtype.kind == "f" else found.astype(np.int64, copy=False)

    def _group(self, lengths: Steps, skip: int, batch: int, last: bool) -> Groups:
        left = len(lengths) % batch if self._carries else 0
        order = np.argsort(-lengths[: len(lengths) - left], kind="stable")
        falling, sizes, done = lengths[order], [], 0
        while done < len(order):
            room = self._limit // (falling[done].item() or 1) if self._limit else batch
            sizes.append(int(min(max(room, 1), batch, len(order) - done)))
            done += sizes[-1]
        return Groups(order, np.array(sizes, np.int64), left=left)

    def _order(self, batch: int) -> str:
        return (
            f"Bucket({self._key!r}, batch={batch}, budget={self._limit}, "
            f"window={self._span(batch)}, seed={self._seed})"
        ) + (" with drop_last" if self._carries else "")

    def _remedy(self) -> str:
        return (
            "The budget has the unit of the lengths, so for a sound it is seconds times the rate. "
            "Raise it, crop with sources.Window, or leave long examples out with sources.Subset."
        )

    def _fault(self, table: dict[Any, Any], planned: PlannedBatch, root: Nested) -> Fault | None:
        column = table.get(sound_key(self._key, table)) if self._limit else None
        if isinstance(column, dict):
            column = column.get("samples")
        if isinstance(column, Ragged) and column.shapes.shape[1]:
            return self._growth(column.shapes[:, 0], planned)
        if isinstance(column, list | np.ndarray):
            found = [len(value) if hasattr(value, "__len__") else 0 for value in column]
            return self._growth(np.array(found, np.int64), planned)
        return None
