"""The batch type: examples of different sizes, stored without padding."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from matchbox import private, upcalls
from matchbox.errors import RUN_ALONE, disagreement, refusal
from matchbox.masked import batch_methods, building, conveniences, formats, printing, unused
from matchbox.masked.padded_sizes import batch_size
from matchbox.masked.storage import PackedRows
from matchbox.state.lanes import ACTIVE, Lanes
from matchbox.values.layout import Layout, logical_order, stored_order


def _flag(name: str, doc: str | None, setter: Any = None) -> property:
    """What autograd says about a batch. The answer depends on who asks."""

    def read(x: Any) -> Any:
        return upcalls.read_flag(x, name, sys._getframe(1))

    read.__doc__ = doc
    return property(read, setter)


class MaskedBatch(PackedRows):
    """A batch of tensors that differ in size, which model code sees as one example.

    `x.size(0)` is 1, `x.size(1)` is each example's own length, and `x.sum()` is a scalar for each
    example. A dimension whose size may differ between examples is *dynamic*, and the other
    dimensions are *static*.

    The usual way to build a batch is `fromlist`. The constructor takes padded `data` of shape
    `(batch, *sizes)`. `mask` is nonzero at the real positions, and has size 1 in static dimensions.
    `dims` has one bool for each dimension after the first, true if that dimension is dynamic.

    >>> x = MaskedBatch.fromlist([torch.ones(1, 3), torch.ones(1, 1)])
    >>> x.sum(1).examples()
    [tensor([3.]), tensor([1.])]
    """

    batch_sum = batch_methods.batch_sum
    batch_mean = batch_methods.batch_mean
    batch_numel = batch_methods.batch_numel
    batch_cat = batch_methods.batch_cat
    batch_select = batch_methods.batch_select
    values: Any = property(formats.values)
    offsets: Any = property(formats.offsets)
    lengths: Any = property(formats.lengths)
    to_padded = formats.to_padded
    to_packed_sequence = formats.to_packed_sequence
    to_nested = formats.to_nested
    batch_zeros = conveniences.batch_zeros
    batch_ones = conveniences.batch_ones
    batch_empty = conveniences.batch_empty
    split_dim = conveniences.split_dim
    join_dims = conveniences.join_dims
    causal_mask = conveniences.causal_mask
    size_as_tensor = conveniences.size_as_tensor
    new = conveniences.new

    requires_grad: Any = _flag("requires_grad", None, lambda x, value: x.requires_grad_(value))
    is_leaf: Any = _flag("is_leaf", "Whether each example is a leaf of autograd's graph.")
    grad_fn: Any = _flag(
        "grad_fn",
        "The autograd node that computed the batch. The examples that are not leaves share it.",
    )
    grad: Any = _flag(
        "grad",
        """Each example's gradient, after `requires_grad_()` or `retain_grad()`.

        It is `None` for an example that took no part in a backward pass. Writing to it changes the
        gradient that autograd keeps, as on a tensor.
        """,
        lambda x, value: upcalls.set_gradient(x, value),
    )

    def __new__(cls, data: Tensor, mask: Tensor, dims: Sequence[bool]) -> "MaskedBatch":
        upcalls.install_patches()
        return wrap(*building.unpad(data, mask, tuple(map(bool, dims))))

    def __init__(self, data: Tensor, mask: Tensor, dims: Sequence[bool]) -> None:
        pass

    @classmethod
    def fromlist(
        cls, examples: Iterable[Tensor], dims: Sequence[bool] | None = None
    ) -> "MaskedBatch":
        """Copy tensors of shape `(1, *sizes)` into a batch. Rank, dtype and device must agree.

        `dims` has one bool for each of `sizes`, true if that size may differ between examples. By
        default it is true for the sizes that differ among `examples`.
        """
        upcalls.install_patches()
        examples = list(examples)
        axes = building.check_examples(examples, dims)
        with private.unobserved():
            return pack(examples, Lanes.all(len(examples)), axes)

    @property
    def dims(self) -> tuple[bool, ...]:
        """For each dimension of `data` after the first, whether its size may vary."""
        return tuple(dim in self._axes for dim in range(self._skip(), self.dim()))

    @property
    def data(self) -> Tensor:
        """A copy of the examples in one ordinary tensor, padded with zeros.

        The batch dimension replaces the examples' leading 1, or comes first if they have no leading
        1. Under `@batch`, `x.data` is `x.detach()`, as on any tensor.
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
        """Bools that are true at the real positions of `data`. Static dimensions have size 1."""
        lanes, sizes = self._layout.lanes, self._padded_sizes()
        lanes.cohort.looks += 1
        mask = np.zeros((lanes.total, *(sizes[axis] for axis in self._axes)), np.bool_)
        mask[(lanes.ids[self._layout.owners], *self._layout.coords)] = True
        shape = [size if dim in self._axes else 1 for dim, size in enumerate(sizes)]
        return torch.from_numpy(mask).view(lanes.total, *shape[self._skip() :]).to(self.device)

    def maxsize(self, dim: int | None = None) -> Any:
        """Return the shape of the padded `data`, or its size in dimension `dim`, as ints.

        Under `@batch`, and after `join_dims(0, ...)`, `dim` numbers the dimensions as one example
        does. A static dimension 0 of any size then counts as part of the batch dimension.
        """
        sizes, cohort = self._padded_sizes(), self._lanes.cohort
        shape = [batch_size(self._lanes.total, cohort), *sizes[self._skip() :]]
        if dim in (None, 0, -len(shape)):
            cohort.looks += 1
        if dim is None:
            cohort.asked |= set(sizes)
            return torch.Size(shape)
        folded = 0 not in self._axes and (ACTIVE.get() is not None or self._lanes.folded)
        size = sizes[dim] if folded and 0 < dim < len(sizes) else shape[dim]
        cohort.asked |= {size} if type(size) is int else {-1}  # -1 is no dimension's size.
        return size

    def examples(self) -> list[Any]:
        """Return each example's own tensor, as a loop over the examples would have it."""
        self._lanes.cohort.looks += 1
        return super().examples()

    def _padded_sizes(self) -> list[int]:
        return [s if isinstance(s, int) else int(s.max(initial=0)) for s in self._sizes()]

    def requires_grad_(self, requires_grad: bool = True) -> "MaskedBatch":
        """Set whether autograd records ops on the examples, and return this batch."""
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
            if "_from_sizes" in vars(self._rows):  # See `matchbox.tracking.provenance`.
                vars(rows)["_from_sizes"] = vars(self._rows)["_from_sizes"]
            self._rows = rows.requires_grad_(requires_grad)
            if others and requires_grad:
                vars(rows)[unused.CONSTANT] = others.bits
        if requires_grad:
            unused.require(self._rows, lanes.bits)
        return self

    def retain_grad(self) -> None:
        """Keep each example's gradient in `grad`, even though the batch is not a leaf."""
        unused.require_whole_gradient(self)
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
        raise refusal(
            f"A batch is not one array. Convert its .data, or each of its .examples(). {RUN_ALONE}"
        )

    def __format__(self, spec: str) -> str:
        return str(self._single(lambda x: format(x, spec))) if spec else repr(self)

    def __repr__(self) -> str:  # type: ignore[override]
        with private.unobserved():
            return printing.describe(self)

    def pin_memory(self, *args: Any, **kwargs: Any) -> "MaskedBatch":
        """Return the batch in page-locked memory, which allows asynchronous copies to a GPU."""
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

    def __deepcopy__(self, memo: dict[Any, Any]) -> Any:
        return upcalls.deep_copy(self, memo)

    def __copy__(self) -> Tensor:
        """As for a tensor: a new leaf with the same memory and a gradient of its own."""
        return self.detach().requires_grad_(self.requires_grad)


def _from_rows(name: str) -> property:
    def read(x: MaskedBatch) -> Any:
        with private.unobserved():
            return getattr(x._sample(), name)

    return property(read, doc=f"Any example's `{name}`.")


_AS_THE_ROWS = """dtype device layout element_size get_device is_floating_point is_complex
    is_cpu is_cuda is_meta is_pinned is_nested is_sparse"""
for _name in _AS_THE_ROWS.split():
    setattr(MaskedBatch, _name, _from_rows(_name))


wrap = MaskedBatch._wrap


def pack(examples: Sequence[Tensor], lanes: Lanes, axes: tuple[int, ...] = ()) -> MaskedBatch:
    """Pack tensors of one rank. `axes` and every dimension whose size differs become dynamic."""
    rank = examples[0].dim()
    shapes = np.array([size for x in examples for size in x.shape], np.int64)
    shapes = shapes.reshape(len(examples), rank)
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
