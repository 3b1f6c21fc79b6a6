"""Which packed row belongs to which example and position. All of it lives on the host."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import torch

from matchbox.state.lanes import Ints, Lanes, lazy

Size = int | Ints  # One size for all examples, or one for each.
T = TypeVar("T")
_CPU = torch.device("cpu")
_LANES_LIMIT = 96  # Layouts and plans, together.
_LAYOUT_LIMIT = 32
_BLOCK_ROWS = 1024  # An index for so many rows costs more than a copy's call.


def recall(cache: dict[Any, Any], key: Any, make: Callable[[], T], limit: int) -> T:
    """Look up or make a value. A loop that makes one a step pushes out only the idle ones."""
    found: T | None = cache.pop(key, None)
    if found is None:
        found = make()
        if len(cache) >= limit:
            cache.pop(next(iter(cache)), None)
    cache[key] = found
    return found


def index_tensor(array: Any, device: torch.device, dtype: Any = None) -> torch.Tensor:
    """Put a host array on a device, fit to be cached and used by autograd later."""
    if torch.is_inference_mode_enabled():
        with torch.inference_mode(False):
            return index_tensor(array, device, dtype)
    tensor = torch.from_numpy(np.ascontiguousarray(array))
    if dtype is not None:
        tensor = tensor.to(dtype)  # On the host, since a device may lack float64.
    # Only CUDA has read the source when the call returns. MPS would read it after it is freed.
    return tensor if device == _CPU else tensor.to(device, non_blocking=device.type == "cuda")


def same_size(a: Size, b: Size) -> bool:
    if isinstance(a, int) and isinstance(b, int):
        return a == b
    return a is b or not np.count_nonzero(a != b)


def size_key(size: Size | None) -> Any:
    """A size as part of a cache's key."""
    return size.tobytes() if isinstance(size, np.ndarray) else size


def spans(starts: Ints, counts: Ints) -> Ints:
    """Join `arange(start, start + count)` for each pair."""
    shifts = (starts - (counts.cumsum() - counts)).repeat(counts)
    return shifts + np.arange(len(shifts))  # type: ignore[no-any-return]


def stored_order(axes: Sequence[int], rank: int) -> list[int]:
    """An example's dimensions in the order they are stored: the dynamic ones first."""
    return [*axes, *(dim for dim in range(rank) if dim not in axes)]


def logical_order(axes: Sequence[int], rank: int) -> list[int]:
    """The inverse of `stored_order`."""
    order = stored_order(axes, rank)
    return [order.index(dim) for dim in range(rank)]


def has_large_blocks(layout: "Layout", device: torch.device) -> bool:
    """Whether a copy for each example moves the rows sooner than one gather for all."""
    return device.type == "cpu" and layout.total > _BLOCK_ROWS * layout.lanes.count


class Layout:
    """The sizes of the dynamic dimensions, with one array of per-example sizes for each.

    Rows are ordered by example, then by position in C order. With no dynamic dimension
    each example has one row.
    """

    def __init__(self, lanes: Lanes, sizes: Sequence[Ints]) -> None:
        self.lanes = lanes
        self.sizes = tuple(sizes)
        self._cache: dict[Any, Any] = {}

    @classmethod
    def of(cls, lanes: Lanes, sizes: Sequence[Ints] = ()) -> "Layout":
        """The layout with these sizes. Equal ones are shared, and so are their index maps."""
        if not sizes:
            if lanes.static is None:
                lanes.static = cls(lanes, ())
            return lanes.static  # type: ignore[no-any-return]
        key = tuple([size.tobytes() for size in sizes])
        return recall(lanes.cache, key, lambda: cls(lanes, sizes), _LANES_LIMIT)

    @lazy
    def lists(self) -> list[list[int]]:
        """The sizes as Python numbers."""
        return [size.tolist() for size in self.sizes]

    @lazy
    def ranges(self) -> list[tuple[int, int]]:
        """The least and the greatest size of each dynamic dimension."""
        return [(min(sizes, default=0), max(sizes, default=0)) for sizes in self.lists]

    @lazy
    def box(self) -> tuple[int, ...] | None:
        """The sizes, if there are examples and all agree on them."""
        if not self.lanes or any(least != greatest for least, greatest in self.ranges):
            return None
        return tuple(least for least, _ in self.ranges)

    @lazy
    def counts(self) -> Ints:
        """The number of rows of each example."""
        counts = self.sizes[0] if self.sizes else np.ones(self.lanes.count, np.int64)
        for size in self.sizes[1:]:
            counts = counts * size
        return counts.astype(np.int64, copy=False)

    @lazy
    def starts(self) -> Ints:
        return self.counts.cumsum() - self.counts  # type: ignore[no-any-return]

    @lazy
    def total(self) -> int:
        return int(self.counts.sum()) if self.sizes else self.lanes.count

    @lazy
    def owners(self) -> Ints:
        """The example of each row."""
        return np.arange(self.lanes.count).repeat(self.counts)

    @lazy
    def coords(self) -> list[Ints]:
        """The position of each row along each dynamic dimension."""
        rest = np.arange(self.total) - np.repeat(self.starts, self.counts)
        coords = []
        for size in self.sizes[:0:-1]:
            rest, coord = np.divmod(rest, np.repeat(size, self.counts))
            coords.append(coord)
        return [rest, *coords[::-1]] if self.sizes else []

    def locate(self, owners: Ints, coords: Sequence[Size]) -> Ints:
        """The rows at the given examples and positions."""
        offset: Size = coords[0] if self.sizes else 0
        for size, coord in zip(self.sizes[1:], coords[1:], strict=True):
            offset = offset * size[owners] + coord
        return self.starts[owners] + offset

    def matches(self, other: "Layout") -> bool:
        """Whether the sizes are equal. The caller knows that the lanes are."""
        return self is other or (
            len(self.sizes) == len(other.sizes) and all(map(same_size, self.sizes, other.sizes))
        )

    def memo(self, key: Any, make: Callable[[], T]) -> T:
        """A cached plan, which may refer to other layouts.

        The lanes keep it. If layouts did, a loop that grows a tensor would chain them all together.
        """
        return recall(self.lanes.cache, (self, key), make, _LANES_LIMIT)

    def keep(self, key: Any, make: Callable[[], T]) -> T:
        """A cached value that lives as long as this layout. `memo` says what may not."""
        return recall(self._cache, key, make, _LAYOUT_LIMIT)

    def index(self, key: Any, device: torch.device, make: Callable[[], Any]) -> torch.Tensor:
        """A cached index map."""
        return self.keep((key, device), lambda: index_tensor(make(), device))

    def owner_index(self, device: torch.device) -> torch.Tensor:
        return self.index("owners", device, lambda: self.owners)

    def padded_index(self, device: torch.device) -> tuple[torch.Tensor, ...]:
        """Where the rows lie in a tensor of shape `[examples, *greatest sizes]`."""
        return tuple(index_tensor(i, device) for i in (self.owners, *self.coords))

    def rows_of(self, lanes: Lanes) -> Ints:
        """The rows that belong to some of the examples."""
        positions = self.lanes.positions(lanes)
        return spans(self.starts[positions], self.counts[positions]) if self.sizes else positions

    def window(self, lanes: Lanes) -> "Layout":
        """Some examples, with their rows where they lie among all. It serves only to find rows."""

        def make() -> Layout:
            out = Layout(lanes, self.narrow(lanes).sizes)
            vars(out).update(starts=self.starts[self.lanes.positions(lanes)], total=self.total)
            return out

        return Layout.of(lanes).memo(("window", self), make)

    def narrow(self, lanes: Lanes) -> "Layout":
        if not self.sizes:
            return Layout.of(lanes)
        positions = self.lanes.positions(lanes)
        return Layout.of(lanes, [size[positions] for size in self.sizes])
