"""How a batch is stored: the rows of all its examples, one after another."""

import math
import operator
from bisect import bisect_left
from typing import Any, Self, TypeVar

import torch
from torch import Tensor

from matchbox import private
from matchbox.errors import refusal
from matchbox.masked import unused
from matchbox.masked.gathering import reread
from matchbox.state.lanes import ACTIVE, Lanes
from matchbox.state.speculation import forbid
from matchbox.values.base import PerExampleTensor
from matchbox.values.layout import Layout, Size, index_tensor, logical_order
from matchbox.values.number import Shape, from_size

_LARGE = 2**16  # Elements. To copy as many for each step takes longer than Python does.
_MOST_LENT = 2**24
# `private.placeholder`, for the one place where its call would count.
_make, _STRIDED, _CPU = private.make_wrapper, torch.strided, torch.device("cpu")


class _Fetched:
    """Stands in for the rows of a view that reads them from its parent when it is next used."""

    def __get__(self, x: Any, owner: Any = None) -> Any:
        return self if x is None else x._fetch(x)


class PackedRows(PerExampleTensor):
    """The base of `MaskedBatch`, on which the functions that are its methods are written."""

    _rows: Tensor = _Fetched()  # type: ignore[assignment]  # [rows of all examples, *static sizes]
    _layout: Layout
    _axes: tuple[int, ...]  # Which of an example's dimensions are dynamic, ascending.
    _rank: int
    _origin: Any = None  # These four are kept by `matchbox.tracking.aliases`.
    _plain: Any = None
    _views: Any = None
    _twins: Any = None
    _recipe: Any = None  # These two are kept by `matchbox.tracking.strides`.
    _permuted = False
    _blank: Any = None  # Rows for no example, in a batch of `growing`.
    _node: Any = None  # Shown as `grad_fn` while PyTorch sets up a module's backward hooks.

    @classmethod
    def _wrap(cls, rows: Tensor, layout: Layout, axes: tuple[int, ...] = ()) -> Self:
        batch: Self = _make(cls, (), None, None, None, rows.dtype, _STRIDED, _CPU)
        rank = rows.ndim - 1 + len(axes)
        batch.__dict__ = {"_rows": rows, "_layout": layout, "_axes": axes, "_rank": rank}
        if rows.requires_grad:
            unused.label(rows, layout)
        return batch

    @property
    def batch_size(self) -> int:
        """The number of examples."""
        self._lanes.cohort.looks += 1
        return self._layout.lanes.total

    def _across(self, name: str) -> Tensor:
        """The rows, for code that sees all examples. Autograd then takes them all for used."""
        self._check_across(name)
        return unused.leave(self._rows)

    def _check_across(self, name: str) -> None:
        if ACTIVE.get() is not None:
            raise refusal(
                f"{name} looks across examples, but code under @matchbox.batch sees only one. "
                "Return the batch and call it outside."
            )
        self._lanes.require(self._lanes.everyone())
        self._lanes.cohort.looks += 1

    def _sample(self) -> Tensor:
        """A tensor with the dtype, device and static sizes of the rows, which it does not fetch."""
        return self._rows if self._blank is None or "_rows" in self.__dict__ else self._blank

    def _skip(self) -> int:
        return int(self.dim() > 0 and 0 not in self._axes and self._rows.size(1) == 1)

    def _sizes(self) -> list[Size]:
        sizes: list[Size] = list(self._rows.shape)
        del sizes[0]  # Slicing a `torch.Size` is slow.
        for at, axis in enumerate(self._axes):
            sizes.insert(axis, self._layout.sizes[at])
        return sizes

    @property
    def _lanes(self) -> Lanes:
        return self._layout.lanes

    def _running(self) -> Lanes:
        """The examples that a setting applies to."""
        lanes, own = ACTIVE.get(), self._layout.lanes
        return own if lanes is None or lanes.total != own.total else lanes & own

    def _narrow(self, lanes: Lanes) -> Self:
        return self if self._layout.lanes.are(lanes) else self._with_rows(*self._gather(lanes))

    def _gather(self, lanes: Lanes) -> tuple[Tensor, Layout]:
        if lanes.cohort.fork is not self._layout.lanes.cohort.fork:
            return self._lend(lanes)
        if tracked := self._rows.requires_grad:
            unused.watch(self._rows)
        layout, key = self._layout, (lanes.bits, lanes.total)
        index = layout.index(key, self._rows.device, lambda: layout.rows_of(lanes))
        rows = self._rows.index_select(0, index)
        if "_from_sizes" in vars(self._rows):  # See `matchbox.tracking.provenance`.
            vars(rows)["_from_sizes"] = vars(self._rows)["_from_sizes"]
        layout = layout.narrow(lanes)
        if tracked:
            unused.label(rows, layout)
        return rows, layout

    def _lend(self, items: Lanes) -> tuple[Tensor, Layout]:
        """`_gather` for the lanes of a fork: each item gets a copy of its owner's rows."""
        own, layout = self._layout, self._layout.narrow(items)
        with private.unobserved():
            size = layout.total * self._rows.shape[1:].numel()
            if size > 2 * (whole := self._rows.numel()) and (whole > _LARGE or size > _MOST_LENT):
                forbid("would copy a large tensor for each item")
            index = index_tensor(own.rows_of(items), self._rows.device)
            rows = reread(unused.lent(self._rows, own.lanes, items), index)
            if "_from_sizes" in vars(self._rows):
                vars(rows)["_from_sizes"] = vars(self._rows)["_from_sizes"]
            unused.label(rows, layout)
        return rows, layout

    def _with_rows(self, rows: Tensor, layout: Layout) -> Self:
        part = self._wrap(rows, layout, self._axes)
        if self._permuted or self._recipe:
            part._recipe, part._permuted = self._recipe, self._permuted
        return part

    def _unpack(self) -> list[Tensor]:
        # Dense, since some kernels misread a leading 1 whose stride is small.
        if not self._axes:
            return list(unused.leave_apart(self._rows.contiguous().unbind(0), self._lanes))
        order, static = logical_order(self._axes, self.dim()), self._rows.shape[1:]
        counts = self._layout.counts.tolist()
        pieces = unused.leave_apart(self._rows.split_with_sizes(counts), self._lanes)
        sizes = zip(*(size.tolist() for size in self._layout.sizes), strict=True)
        pairs = zip(pieces, sizes, strict=False)
        return [piece.view(*own, *static).permute(order).contiguous() for piece, own in pairs]

    # Model code asks for these all the time, so they skip dispatch.

    def dim(self) -> int:
        """The number of dimensions of an example, including its leading 1."""
        return self._rank

    def size(self, dim: int | None = None) -> Any:
        """An example's shape. `size(dim)` gives the size of one dimension.

        A size on which all examples agree is an `int`. A size that differs acts as each example's
        own number, and its `examples()` lists those numbers.
        """
        with private.unobserved():
            _, *sizes = (self._rows if self._blank is None else self._sample()).shape
        if dim is not None:
            if not -self._rank <= dim < self._rank:
                raise IndexError(f"Dimension {dim} is out of range for rank {self._rank}.")
            dim = operator.index(dim) % self._rank
            at = bisect_left(self._axes, dim)
            return self._own(at) if dim in self._axes else sizes[dim - at]
        kind: Any = torch.Size
        for at, axis in enumerate(self._axes):
            sizes.insert(axis, own := self._own(at))
            kind = kind if type(own) is int else Shape
        return kind(sizes)

    def _own(self, which: int) -> Any:
        """Each running example's size in one of the dynamic dimensions."""
        lanes, layout = ACTIVE.get(), self._layout
        if lanes is not None and lanes is not layout.lanes:
            return from_size(layout.sizes[which][layout.lanes.positions(lanes)], lanes)
        notes = layout.__dict__
        if "numbers" not in notes:
            notes["numbers"] = [from_size(size, layout.lanes) for size in layout.sizes]
        return notes["numbers"][which]

    def numel(self) -> Any:
        """Each example's own number of elements. `batch_numel()` counts those of all."""
        return math.prod(self.size())

    ndim = property(dim)

    shape = property(size)


Batch = TypeVar("Batch", bound=PackedRows)
