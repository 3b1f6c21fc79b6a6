"""The batch type: examples of different sizes, stored without padding."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from matchbox import private
from matchbox.errors import disagreement, refusal
from matchbox.lanes import ACTIVE, Lanes
from matchbox.layout import Layout, Size, index_tensor
from matchbox.number import from_size, shape_of
from matchbox.values import Engine, PerExampleTensor


class MaskedBatch(PerExampleTensor):
    """A batch of tensors that differ in size, which model code sees as one example.

    `x.size(0)` is 1, `x.size(1)` is each example's own length, and `x.sum()` is a scalar for
    each example. Build one with `fromlist`, or from padded `data` of shape `(batch, *sizes)`,
    a `mask` that is nonzero at real positions and has size 1 in static dimensions, and `dims`,
    which has one bool for each dimension after the first, true where sizes vary.

    >>> x = MaskedBatch.fromlist([torch.ones(1, 3), torch.ones(1, 1)])
    >>> x.sum(1).examples()
    [tensor([3.]), tensor([1.])]
    """

    _rows: Tensor  # [rows of all examples, *static sizes]
    _layout: Layout
    _axes: tuple[int, ...]  # Which of an example's dimensions are dynamic, ascending.
    _rank: int
    _origin: Any = None  # These three are kept by `matchbox.aliases`.
    _views: Any = None
    _twins: Any = None

    def __new__(cls, data: Tensor, mask: Tensor, dims: Sequence[bool]) -> "MaskedBatch":
        Engine.start()
        return _from_padded(data, mask, tuple(map(bool, dims)))

    def __init__(self, data: Tensor, mask: Tensor, dims: Sequence[bool]) -> None:
        pass

    @classmethod
    def fromlist(
        cls, examples: Iterable[Tensor], dims: Sequence[bool] | None = None
    ) -> "MaskedBatch":
        """Pack tensors of shape `(1, *sizes)`. By default, `dims` marks the sizes that differ."""
        Engine.start()
        examples = list(examples)
        axes = _check_examples(examples, dims)
        with private.unobserved():
            return pack(examples, Lanes.all(len(examples)), axes)

    @property
    def batch_size(self) -> int:
        """The number of examples."""
        return self._layout.lanes.total

    @property
    def dims(self) -> tuple[bool, ...]:
        """For each dimension of `data` after the first, whether its size may vary."""
        return tuple(dim in self._axes for dim in range(self._skip(), self.dim()))

    @property
    def data(self) -> Tensor:
        """The examples padded with zeros. Under `@batch` it is `detach()`, as for any tensor.

        The batch dimension replaces the examples' leading 1, or comes first if they have none.
        """
        if ACTIVE.get() is not None:
            return self.detach()
        sizes, rows = self._padded_sizes(), self._across("data")
        if self._axes:
            out = rows.new_zeros(self.batch_size, *(sizes[a] for a in self._axes), *rows.shape[1:])
            rows = out.index_put(self._coordinates(), rows)
        else:
            rows = rows.clone()
        rows = rows.permute(0, *(1 + dim for dim in logical_order(self._axes, self.dim())))
        return rows.squeeze(1) if self._skip() else rows

    @data.setter
    def data(self, value: Tensor) -> None:
        raise refusal("A batch's .data cannot be assigned. Use copy_() under torch.no_grad().")

    @property
    def mask(self) -> Tensor:
        """True at the real positions of `data`, with size 1 in static dimensions."""
        lanes, sizes = self._layout.lanes, self._padded_sizes()
        mask = np.zeros((lanes.total, *(sizes[axis] for axis in self._axes)), np.bool_)
        mask[(lanes.ids[self._layout.owners], *self._layout.coords)] = True
        shape = [size if dim in self._axes else 1 for dim, size in enumerate(sizes)]
        return torch.from_numpy(mask).view(lanes.total, *shape[self._skip() :]).to(self.device)

    def maxsize(self, dim: int | None = None) -> Any:
        """The shape of `data`, or its size in one dimension."""
        shape = torch.Size([self.batch_size, *self._padded_sizes()[self._skip() :]])
        return shape if dim is None else shape[dim]

    def batch_sum(self) -> Tensor:
        """The sum of all elements of all examples, as a plain scalar."""
        return self._across("batch_sum").sum()

    def batch_mean(self, per: str = "example") -> Tensor:
        """A mean across the batch, as a plain scalar.

        With `per="example"` it is the mean of the examples' own means, so each example counts
        the same. With `per="element"` each element does, so long examples count more.
        """
        rows = self._across("batch_mean")
        if per == "element":
            return rows.mean()
        if per == "example":
            return self.mean()._rows.mean()  # type: ignore[attr-defined,no-any-return]
        raise ValueError(f"batch_mean takes per='example' or per='element', not {per!r}.")

    def _across(self, name: str) -> Tensor:
        if ACTIVE.get() is not None:
            raise refusal(
                f"{name}() looks across examples, but code under @matchbox.batch sees only one. "
                "Return the batch and call it outside."
            )
        self._lanes.require(Lanes.all(self.batch_size))
        return self._rows

    def _skip(self) -> int:
        return int(self.dim() > 0 and 0 not in self._axes and self._rows.size(1) == 1)

    def _padded_sizes(self) -> list[int]:
        return [s if isinstance(s, int) else int(s.max(initial=0)) for s in self._sizes()]

    def _coordinates(self) -> tuple[Tensor, ...]:
        layout = self._layout
        return tuple(index_tensor(i, self.device) for i in (layout.owners, *layout.coords))

    def _sizes(self) -> list[Size]:
        sizes: list[Size] = list(self._rows.shape[1:])
        for axis, size in zip(self._axes, self._layout.sizes, strict=True):
            sizes.insert(axis, size)
        return sizes

    @property
    def _lanes(self) -> Lanes:
        return self._layout.lanes

    def _narrow(self, lanes: Lanes) -> "MaskedBatch":
        layout = self._layout
        if lanes is layout.lanes or lanes == layout.lanes:
            return self
        index = layout.index(lanes, self._rows.device, lambda: layout.rows_of(lanes))
        return wrap(self._rows.index_select(0, index), layout.narrow(lanes), self._axes)

    def _unpack(self) -> list[Tensor]:
        if not self._axes:
            return list(self._rows.unbind(0))
        order, static = logical_order(self._axes, self.dim()), self._rows.shape[1:]
        pieces = self._rows.split_with_sizes(self._layout.counts.tolist())
        sizes = zip(*(size.tolist() for size in self._layout.sizes), strict=True)
        return [p.view(*s, *static).permute(order) for p, s in zip(pieces, sizes, strict=False)]

    # Model code asks for these all the time, so they skip dispatch.

    def dim(self) -> int:
        return self._rank

    def size(self, dim: int | None = None) -> Any:
        with private.unobserved():
            sizes = self._sizes()
        if dim is not None:
            if not -len(sizes) <= dim < len(sizes):
                raise IndexError(f"Dimension {dim} is out of range for rank {len(sizes)}.")
            return self._own(sizes[dim])
        return shape_of([self._own(size) for size in sizes])

    def _own(self, size: Size) -> Any:
        lanes = ACTIVE.get()
        if lanes is None or isinstance(size, int):
            return from_size(size, self._lanes)
        return from_size(size[self._lanes.positions(lanes)], lanes)

    def numel(self) -> Any:
        return math.prod(self.size())

    ndim = property(dim)
    shape = property(size)

    @property
    def grad(self) -> "MaskedBatch | None":  # type: ignore[override]
        """The gradient, after `requires_grad_()` or `retain_grad()` on this batch."""
        grad = self._rows.grad
        return None if grad is None else wrap(grad, self._layout, self._axes)

    def requires_grad_(self, requires_grad: bool = True) -> "MaskedBatch":
        if self._rows.requires_grad != requires_grad:
            # Other batches may share these rows, and must not be affected.
            rows = self._rows.detach() if self._rows.is_leaf else self._rows
            self._rows = rows.requires_grad_(requires_grad)
        return self

    def retain_grad(self) -> None:
        self._rows.retain_grad()

    def _single(self, convert: Any) -> Any:
        values = {convert(example.detach()) for example in self.examples()}
        if len(values) != 1:
            raise disagreement("A condition" if convert is bool else "A tensor's value")
        return values.pop()

    def __bool__(self) -> bool:
        return bool(self._single(bool))

    def __int__(self) -> int:
        return int(self._single(int))

    def __float__(self) -> float:
        return float(self._single(float))

    def __index__(self) -> int:
        return int(self._single(Tensor.__index__))

    def __len__(self) -> int:
        return int(self.size(0))

    def __iter__(self) -> Iterator[Tensor]:
        return iter(self.unbind(0))

    def __hash__(self) -> int:
        return id(self)

    def __array__(self, *args: Any, **kwargs: Any) -> Any:
        raise refusal("A batch is not one array. Convert its .data, or each of its .examples().")

    def __format__(self, spec: str) -> str:
        return str(self._single(lambda x: format(x, spec))) if spec else repr(self)

    def __repr__(self) -> str:  # type: ignore[override]
        sizes = [
            str(s) if isinstance(s, int) else f"{s.min()}..{s.max()}" if len(s) else "*"
            for s in self._sizes()
        ]
        device = "" if self.device.type == "cpu" else f", {self.device}"
        count = self._lanes.count
        head = f"MaskedBatch({count} examples of shape ({', '.join(sizes)}), {self.dtype}{device}"
        lines = []
        for example in wrap(self._rows.detach(), self._layout, self._axes)._unpack()[:4]:
            example = example.cpu()
            array = (example.float() if example.dtype == torch.bfloat16 else example).numpy()
            text = np.array2string(array, threshold=12, edgeitems=2, precision=4, prefix="  ")
            lines.append(f"\n  {text}")
        return head + "".join(lines) + ("\n  ...)" if count > 4 else ")")

    def __reduce_ex__(self, protocol: Any) -> Any:
        lanes = self._lanes
        return _restore, (self._rows, lanes.bits, lanes.total, self._layout.sizes, self._axes)

    def __deepcopy__(self, memo: Any) -> "MaskedBatch":
        return wrap(self._rows.__deepcopy__(memo), self._layout, self._axes)  # type: ignore[no-untyped-call]


def _from_rows(name: str) -> property:
    return property(lambda self: getattr(self._rows, name))


for _name in ("dtype", "device", "layout", "is_cuda", "is_cpu", "is_leaf", "grad_fn"):
    setattr(MaskedBatch, _name, _from_rows(_name))
for _name in ("is_floating_point", "is_complex", "element_size", "is_nested", "is_sparse"):
    setattr(MaskedBatch, _name, _from_rows(_name))
MaskedBatch.requires_grad = _from_rows("requires_grad").setter(MaskedBatch.requires_grad_)  # type: ignore[assignment,arg-type]


def wrap(rows: Tensor, layout: Layout, axes: tuple[int, ...] = ()) -> MaskedBatch:
    batch = private.placeholder(MaskedBatch, rows.dtype)
    batch._rows, batch._layout, batch._axes = rows, layout, axes
    batch._rank = rows.dim() - 1 + len(axes)
    return batch


def _restore(rows: Tensor, bits: int, total: int, sizes: Any, axes: Any) -> MaskedBatch:
    Engine.start()
    return wrap(rows, Layout.of(Lanes(bits, total), sizes), axes)


def stored_order(axes: Sequence[int], rank: int) -> list[int]:
    """An example's dimensions in the order they are stored: the dynamic ones first."""
    return [*axes, *(dim for dim in range(rank) if dim not in axes)]


def logical_order(axes: Sequence[int], rank: int) -> list[int]:
    order = stored_order(axes, rank)
    return [order.index(dim) for dim in range(rank)]


def pack(examples: Sequence[Tensor], lanes: Lanes, axes: tuple[int, ...] = ()) -> MaskedBatch:
    """Pack tensors of one rank. `axes` and every dimension whose size differs become dynamic."""
    rank = examples[0].dim()
    shapes = np.array([x.shape for x in examples], np.int64).reshape(len(examples), rank)
    axes = tuple(sorted({*axes, *(shapes != shapes[0]).any(0).nonzero()[0].tolist()}))
    if not axes:
        return wrap(torch.stack(list(examples)), Layout.of(lanes))
    if len(axes) == 1:
        rows = torch.cat(list(examples), axes[0]).movedim(axes[0], 0).contiguous()
    else:
        order = stored_order(axes, rank)
        rows = torch.cat([x.permute(order).flatten(0, len(axes) - 1) for x in examples])
    return wrap(rows, Layout.of(lanes, [shapes[:, axis].copy() for axis in axes]), axes)


def _check_examples(examples: list[Tensor], dims: Sequence[bool] | None) -> tuple[int, ...]:
    if not examples:
        raise ValueError("fromlist needs at least one example, to know the dtype and rank.")
    first = examples[0]
    for index, x in enumerate(examples):
        if not isinstance(x, Tensor) or isinstance(x, PerExampleTensor):
            raise TypeError(f"Example {index} is a {type(x).__name__}; pass plain tensors.")
        if not x.dim() or x.size(0) != 1:
            raise ValueError(
                f"Example {index} has shape {tuple(x.shape)}, but an example has a leading "
                "dimension of 1. Add it with unsqueeze(0)."
            )
        if x.dim() != first.dim() or x.dtype != first.dtype or x.device != first.device:
            raise ValueError(
                f"Example {index} is {x.dtype} of rank {x.dim()} on {x.device}, but example 0 is "
                f"{first.dtype} of rank {first.dim()} on {first.device}. Make them agree."
            )
    if dims is None:
        return ()
    if len(dims) != first.dim() - 1:
        raise ValueError(
            f"dims has {len(dims)} entries, but needs one for each of the {first.dim() - 1} "
            "dimensions after the leading 1."
        )
    for dim, dynamic in enumerate(dims, 1):
        if not dynamic and len(sizes := {x.size(dim) for x in examples}) > 1:
            raise ValueError(
                f"Dimension {dim} has sizes {sorted(sizes)}, but dims calls it static. "
                f"Set dims[{dim - 1}] to True."
            )
    return tuple(dim for dim, dynamic in enumerate(dims, 1) if dynamic)


def _from_padded(data: Tensor, mask: Tensor, dims: tuple[bool, ...]) -> MaskedBatch:
    if any(not isinstance(x, Tensor) or isinstance(x, PerExampleTensor) for x in (data, mask)):
        raise TypeError("MaskedBatch takes plain tensors. For a list of examples, use fromlist.")
    if len(dims) != data.dim() - 1:
        raise ValueError(
            f"dims has {len(dims)} entries, but data has shape {tuple(data.shape)}. "
            "Give one bool for each dimension after the batch dimension."
        )
    axes = tuple(dim for dim, dynamic in enumerate(dims, 1) if dynamic)
    expected = tuple(n if dim == 0 or dim in axes else 1 for dim, n in enumerate(data.shape))
    if mask.shape != expected:
        raise ValueError(
            f"For data of shape {tuple(data.shape)} and dims {dims}, the mask must have shape "
            f"{expected}, not {tuple(mask.shape)}."
        )
    real = (mask != 0).cpu().numpy().reshape([expected[dim] for dim in (0, *axes)])
    inner = range(1, real.ndim)
    sizes = [real.any(tuple(d for d in inner if d != dim)).sum(1, np.int64) for dim in inner]
    layout = Layout.of(Lanes.all(len(data)), sizes)
    where = (layout.owners, *layout.coords)
    if real.sum() != layout.total or not real[where].all():
        raise ValueError(
            "The mask must mark one block for each example, starting at position 0 of every "
            "dynamic dimension. Move the padding to the end, or use fromlist."
        )
    rows = data.unsqueeze(1).permute(0, *(1 + dim for dim in stored_order(axes, data.dim())))
    return wrap(rows[tuple(index_tensor(i, data.device) for i in where)], layout, axes)
