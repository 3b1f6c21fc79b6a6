"""The batch type: examples of different sizes, stored without padding."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from matchbox import building, printing, private, tables, unused
from matchbox.errors import disagreement, refusal
from matchbox.lanes import ACTIVE, Lanes
from matchbox.layout import Layout, Size, logical_order, stored_order
from matchbox.number import from_size, shape_of
from matchbox.values import Engine, PerExampleTensor

if TYPE_CHECKING:
    from matchbox import across, helpers, packed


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
    _origin: Any = None  # These four are kept by `matchbox.aliases`.
    _plain: Any = None
    _views: Any = None
    _twins: Any = None
    _recipe: Any = None  # These two are kept by `matchbox.strides`.
    _permuted = False
    _node: Any = None  # Shown as `grad_fn` while PyTorch sets up a module's backward hooks.

    if TYPE_CHECKING:  # See `add_methods`.
        batch_sum = across.batch_sum
        batch_mean = across.batch_mean
        batch_numel = across.batch_numel
        batch_cat = across.batch_cat
        batch_select = across.batch_select
        values: Any
        offsets: Tensor
        lengths: Tensor
        to_padded = packed.to_padded
        to_packed_sequence = packed.to_packed_sequence
        to_nested = packed.to_nested
        batch_zeros = helpers.batch_zeros
        batch_ones = helpers.batch_ones
        batch_empty = helpers.batch_empty
        split_dim = helpers.split_dim
        join_dims = helpers.join_dims
        causal_mask = helpers.causal_mask
        size_as_tensor = helpers.size_as_tensor

    def __new__(cls, data: Tensor, mask: Tensor, dims: Sequence[bool]) -> "MaskedBatch":
        Engine.start()
        return wrap(*building.unpad(data, mask, tuple(map(bool, dims))))

    def __init__(self, data: Tensor, mask: Tensor, dims: Sequence[bool]) -> None:
        pass

    @classmethod
    def fromlist(
        cls, examples: Iterable[Tensor], dims: Sequence[bool] | None = None
    ) -> "MaskedBatch":
        """Copy tensors of shape `(1, *sizes)`, and of one rank, dtype and device, into a batch.

        `dims` has a bool for each of `sizes`: whether it may differ between examples. By default
        it is true for those that do.
        """
        Engine.start()
        examples = list(examples)
        axes = building.check_examples(examples, dims)
        with private.unobserved():
            return pack(examples, Lanes.all(len(examples)), axes)

    @property
    def batch_size(self) -> int:
        """The number of examples."""
        self._lanes.cohort.looks += 1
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
            rows = out.index_put(self._layout.padded_index(self.device), rows)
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
        lanes.cohort.looks += 1
        mask = np.zeros((lanes.total, *(sizes[axis] for axis in self._axes)), np.bool_)
        mask[(lanes.ids[self._layout.owners], *self._layout.coords)] = True
        shape = [size if dim in self._axes else 1 for dim, size in enumerate(sizes)]
        return torch.from_numpy(mask).view(lanes.total, *shape[self._skip() :]).to(self.device)

    def maxsize(self, dim: int | None = None) -> Any:
        """The shape of `data`, or its size in one dimension, in ints.

        Under `@batch`, and after `join_dims(0, ...)`, a static dimension 0 of any size counts as
        part of the batch dimension, so `dim` means what it means to one example.
        """
        sizes, cohort = self._padded_sizes(), self._lanes.cohort
        shape = [tables.batch_size(self._lanes.total, cohort), *sizes[self._skip() :]]
        if dim in (None, 0, -len(shape)):
            cohort.looks += 1
        if dim is None:
            cohort.asked |= set(sizes)
            return torch.Size(shape)
        folded = 0 not in self._axes and (ACTIVE.get() is not None or self._lanes.folded)
        size = sizes[dim] if folded and 0 < dim < len(sizes) else shape[dim]
        cohort.asked |= {size} if type(size) is int else {-1}  # -1 is no dimension's size.
        return size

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

    def examples(self) -> list[Any]:
        """Return each example's own tensor, as a loop over the examples would have it."""
        self._lanes.cohort.looks += 1
        return super().examples()

    def _skip(self) -> int:
        return int(self.dim() > 0 and 0 not in self._axes and self._rows.size(1) == 1)

    def _padded_sizes(self) -> list[int]:
        return [s if isinstance(s, int) else int(s.max(initial=0)) for s in self._sizes()]

    def _sizes(self) -> list[Size]:
        sizes: list[Size] = list(self._rows.shape[1:])
        for axis, size in zip(self._axes, self._layout.sizes, strict=True):
            sizes.insert(axis, size)
        return sizes

    @property
    def _lanes(self) -> Lanes:
        return self._layout.lanes

    def _running(self) -> Lanes:
        """The examples that a setting applies to."""
        lanes, own = ACTIVE.get(), self._layout.lanes
        return own if lanes is None or lanes.total != own.total else lanes & own

    def _narrow(self, lanes: Lanes) -> "MaskedBatch":
        return self if self._layout.lanes.are(lanes) else self._with_rows(*self._gather(lanes))

    def _gather(self, lanes: Lanes) -> tuple[Tensor, Layout]:
        if tracked := self._rows.requires_grad:
            unused.watch(self._rows)
        layout, key = self._layout, (lanes.bits, lanes.total)
        index = layout.index(key, self._rows.device, lambda: layout.rows_of(lanes))
        rows = self._rows.index_select(0, index)
        if "_from_sizes" in vars(self._rows):  # See `matchbox.provenance`.
            vars(rows)["_from_sizes"] = vars(self._rows)["_from_sizes"]
        layout = layout.narrow(lanes)
        if tracked:
            unused.label(rows, layout)
        return rows, layout

    def _with_rows(self, rows: Tensor, layout: Layout) -> "MaskedBatch":
        part = wrap(rows, layout, self._axes)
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
        """The rank of an example."""
        return self._rank

    def size(self, dim: int | None = None) -> Any:
        """An example's shape, or one size. A size that differs is each example's own number."""
        with private.unobserved():
            if not self._axes and type(dim) is int and -self._rank <= dim < self._rank:
                return self._rows.size(dim + (dim >= 0))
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
        """Each example's own number of elements. `batch_numel()` counts those of all."""
        return math.prod(self.size())

    ndim = property(dim)
    shape = property(size)

    @property
    def grad_fn(self) -> Any:  # type: ignore[override]
        """The autograd node that made the examples: one for all but those that are leaves."""
        return self._node or self._rows.grad_fn

    def requires_grad_(self, requires_grad: bool = True) -> "MaskedBatch":
        """Have autograd record ops on the examples, or stop it. Returns this batch."""
        lanes, was = self._running(), self._rows.requires_grad
        others = self._lanes - lanes
        if not requires_grad and others and unused.requiring(self._rows, others.bits):
            if unused.requiring(self._rows, lanes.bits):
                raise refusal(
                    "Only some examples switch off requires_grad of a tensor that was made before "
                    "the branch or loop. Write y = y.detach() instead."
                )
        elif was != requires_grad:
            # Other batches may share these rows, and must not be affected.
            rows = self._rows.detach() if self._rows.is_leaf else self._rows
            if "_from_sizes" in vars(self._rows):  # See `matchbox.provenance`.
                vars(rows)["_from_sizes"] = vars(self._rows)["_from_sizes"]
            self._rows = rows.requires_grad_(requires_grad)
            if others and requires_grad:
                vars(rows)[unused.CONSTANT] = others.bits
        if requires_grad:
            unused.require(self._rows, lanes.bits)
        return self

    def retain_grad(self) -> None:
        """Keep each example's gradient in `grad`, though it is no leaf."""
        self._rows.retain_grad()
        unused.follow(self._rows)

    def _single(self, convert: Any) -> Any:
        values = {convert(example.detach()) for example in super().examples()}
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
        with private.unobserved():
            return printing.describe(self)

    def pin_memory(self, *args: Any, **kwargs: Any) -> "MaskedBatch":
        """The batch in page-locked memory, from which copies to a GPU need not wait."""
        with private.unobserved():
            rows = self._rows.pin_memory(*args, **kwargs)
            return self if rows is self._rows else wrap(rows, self._layout, self._axes)

    def __reduce_ex__(self, protocol: Any) -> Any:
        # Only this class, tensors and lists, so allowing the class is enough for `weights_only`.
        lanes, none = self._lanes, torch.empty(0, dtype=self.dtype, device="cpu")
        missing = (lanes.everyone() - lanes).ids.tolist()
        sizes = [size.tolist() for size in self._layout.sizes]
        return MaskedBatch, (none, none, ()), (self._rows, lanes.total, missing, sizes, self._axes)

    def __setstate__(self, state: Any) -> None:
        self._rows, total, missing, sizes, self._axes = state
        lanes = Lanes.all(total) - Lanes(sum(1 << lane for lane in missing), total)
        self._layout = Layout.of(lanes, [np.array(size, np.int64) for size in sizes])
        self._rank = self._rows.dim() - 1 + len(self._axes)

    def __copy__(self) -> Tensor:
        """As for a tensor: a new leaf with the same memory and a gradient of its own."""
        return self.detach().requires_grad_(self.requires_grad)


def add_methods(*functions: Any) -> None:
    """Give batches methods that are written in a module above this one."""
    for function in functions:
        setattr(MaskedBatch, getattr(function, "fget", function).__name__, function)


def _from_rows(name: str) -> property:
    return property(lambda self: getattr(self._rows, name), doc=f"Any example's `{name}`.")


_AS_THE_ROWS = """dtype device layout element_size get_device is_floating_point is_complex is_leaf
    is_cpu is_cuda is_meta is_pinned is_nested is_sparse"""
for _name in _AS_THE_ROWS.split():
    setattr(MaskedBatch, _name, _from_rows(_name))
MaskedBatch.requires_grad = _from_rows("requires_grad").setter(MaskedBatch.requires_grad_)  # type: ignore[assignment,arg-type]


def wrap(rows: Tensor, layout: Layout, axes: tuple[int, ...] = ()) -> MaskedBatch:
    batch = private.placeholder(MaskedBatch, rows.dtype)
    batch._rows, batch._layout, batch._axes = rows, layout, axes
    batch._rank = rows.dim() - 1 + len(axes)
    if rows.requires_grad:
        unused.label(rows, layout)
    return batch


def pack(examples: Sequence[Tensor], lanes: Lanes, axes: tuple[int, ...] = ()) -> MaskedBatch:
    """Pack tensors of one rank. `axes` and every dimension whose size differs become dynamic."""
    rank = examples[0].dim()
    shapes = np.array([x.shape for x in examples], np.int64).reshape(len(examples), rank)
    axes = tuple(sorted({*axes, *(shapes != shapes[0]).any(0).nonzero()[0].tolist()}))
    if not axes:
        return wrap(unused.joined(torch.stack(list(examples)), lanes), Layout.of(lanes))
    if len(axes) == 1:
        rows = unused.joined(torch.cat(list(examples), axes[0]), lanes)
        rows = rows.movedim(axes[0], 0).contiguous()
    else:
        order = stored_order(axes, rank)
        rows = torch.cat([x.permute(order).flatten(0, len(axes) - 1) for x in examples])
        rows = unused.joined(rows, lanes)
    return wrap(rows, Layout.of(lanes, [shapes[:, axis].copy() for axis in axes]), axes)
