"""Products with a weight that a loop uses again and again, on the CPU.

A step has few rows, so its product mostly reads the weight, and its gradient mostly writes one of
that size. A `Projection` watches how one call uses a weight, and saves such work in three ways:

- The steps' parts of the weight's gradient are computed together, in one product.
- If the steps read consecutive rows, as those of `unbind` are, it computes some values ahead. Only
  values: each step gets a node of its own, so one that is never reached leaves no trace.
- If the same batch comes again, it is projected once, and each step reads its examples' rows.
"""

import weakref
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Parameter

from matchbox import private
from matchbox.masked import MaskedBatch, unused, wrap
from matchbox.masked.packing import like, narrowed_rows
from matchbox.state.call import CALL
from matchbox.state.lanes import Lanes
from matchbox.values.layout import index_tensor

PROJECTED = "_projected_by"  # On a batch: the ids of the weights that it has met.
_REUSED = 2**14  # The least elements of a weight, for which it pays to reuse a product.
_WIDE = 2**18  # The same, to join the products of several steps.
_MANY = 256  # With so many rows, a product runs at full speed.
_DTYPES = (torch.float32, torch.float64)


def may_gain(x: MaskedBatch, weight: Tensor) -> bool:
    """A quick test that spares most products the cost of a `projection`."""
    if weight.numel() < _REUSED or not weight.is_cpu:
        return False
    seen = x.__dict__.setdefault(PROJECTED, set())
    is_known = id(weight) in seen
    seen.add(id(weight))
    # Without gradients, only rows that are a part of a larger tensor can be projected ahead.
    return is_known or (is_wide(weight) and (torch.is_grad_enabled() or _is_part(x._rows)))


def _is_part(rows: Tensor) -> bool:
    return private.base_of(rows).numel() > rows.numel()


def is_wide(weight: Tensor) -> bool:
    return weight.numel() >= _WIDE


def can_project(weight: Tensor, bias: Tensor | None) -> bool:
    """Whether a `Projection` gives what `F.linear` would."""
    if not weight.is_cpu or weight.dtype not in _DTYPES or torch.is_autocast_enabled("cpu"):
        return False
    if bias is not None and bias.dtype is not weight.dtype:
        return False
    # A checkpoint must save the same tensors when it runs again.
    return not (private.has_tangents() or private.packs_saved_tensors())


def projection(weight: Any, bias: Any) -> "Projection | None":
    """The running call's record of these parameters, unless PyTorch's own op should run."""
    state = CALL.get()  # Only a decorated call sees every write to a plain tensor.
    if not state.decorated or state.scope is None or type(weight) is not Parameter:
        return None
    if not (bias is None or type(bias) is Parameter) or not can_project(weight, bias):
        return None
    stamp = _stamp(weight), bias is None or _stamp(bias), torch.is_grad_enabled()
    found: Projection | None = state.scope.projections.get(key := (id(weight), id(bias)))
    if found is None or found.stamp != stamp:
        if weight.dim() != 2 or (bias is not None and bias.shape != weight.shape[:1]):
            return None
        found = state.scope.projections[key] = Projection(weight, bias, stamp)
    return found


def _stamp(x: Tensor) -> tuple[int, bool]:
    return private.version(x), x.requires_grad


class Projection:
    """`F.linear` with one weight and bias, for as long as they and the grad mode stay the same."""

    def __init__(self, weight: Tensor, bias: Tensor | None, stamp: Any = None) -> None:
        self.weight, self.bias, self.stamp = weight, bias, stamp
        self._is_used = False
        self._token: tuple[Tensor, Tensor] | None = None
        self._repeated: _Repeated | None = None
        self._run: _Run | None = None

    def again(self, x: MaskedBatch, lanes: Lanes) -> MaskedBatch | None:
        """The result for `lanes`, if `x` has come often enough to pay for projecting all of it.

        Other steps may get the same batch.
        """
        rows, own, seen = x._rows, x._layout, self._repeated
        if own.lanes.cohort.fork is not lanes.cohort.fork or rows.is_inference():
            return None
        if seen is None or seen.rows() is not rows or seen.stamp != (own, *_stamp(rows)):
            seen = self._repeated = _Repeated(x)
        if not seen.results:
            seen.spent += lanes.count
            if seen.spent <= own.lanes.count:
                return None
            unused.watch(rows)
            result = self._apply(rows.flatten(0, -2), None, lasting=True)
            seen.results += [like(x, result.view(*rows.shape[:-1], result.size(1)))] * 2
        whole, latest = seen.results
        if latest._layout.lanes is not lanes:
            source = whole if lanes.bits & ~latest._layout.lanes.bits else latest
            if not (held := source._layout).lanes.are(lanes):
                index = index_tensor(held.rows_of(lanes), rows.device)
                source = wrap(
                    unused.moving(_take(source._rows, index)), held.narrow(lanes), x._axes
                )
            latest = seen.results[1] = source
        return latest

    def __call__(self, rows: Tensor) -> Tensor:
        """The result for the rows of one step, which are a matrix."""
        was_used, self._is_used = self._is_used, True
        if not (was_used and is_wide(self.weight) and 0 < rows.size(0) < _MANY // 2):
            return F.linear(rows, self.weight, self.bias)
        return self._apply(rows, self._read_ahead(rows), lasting=False)

    def _apply(self, rows: Tensor, values: Tensor | None, lasting: bool) -> Tensor:
        weight, bias = self.weight, self.bias
        if not torch.is_grad_enabled():
            return F.linear(rows, weight, bias) if values is None else values
        if self._token is None:
            # Steps save a view, which keeps its values if `weight.data` is assigned.
            self._token = unused.moving(_open(weight, bias)), weight.view_as(weight)
        token, view = self._token
        return unused.moving(_step(token, rows, (view, bias, values, lasting)))

    def _read_ahead(self, rows: Tensor) -> Tensor | None:
        """The values, if the rows follow those of the last step in a larger tensor."""
        base, run = private.base(rows), self._run
        if base is None or base.dtype != rows.dtype or rows.is_inference():
            return None
        if not (rows.is_contiguous() and base.is_contiguous()):
            return None
        (count, width), start = rows.shape, rows.storage_offset()
        place = private.version(base), width, start
        if run is None or run.base() is not base or run.place != place:
            run = self._run = _Run(base)
        # No more than the run has used so far, which bounds what a `break` wastes.
        ahead = min(run.count, _MANY)
        run.place, run.count = (*place[:2], start + count * width), run.count + count
        if run.values is None or run.values.size(0) < count:
            ahead = min(ahead, (base.storage_offset() + base.numel() - start) // width)
            if ahead <= count:
                run.values = None
                return None
            with torch.no_grad():
                window = rows.detach().as_strided((ahead, width), (width, 1))
                run.values = F.linear(window, self.weight, self.bias)
        values, run.values = run.values[:count].clone(), run.values[count:]
        return values


class _Repeated:
    """The latest input. Its results go when it does."""

    def __init__(self, x: MaskedBatch) -> None:
        results: list[MaskedBatch] = []  # For all its examples, and then for the latest lanes.
        self.results, self._batch = results, weakref.ref(x, lambda _: results.clear())
        self.rows, self.stamp = weakref.ref(x._rows), (x._layout, *_stamp(x._rows))
        self.spent = 0  # The examples that it has been projected for.


class _Run:
    """Consecutive rows of one tensor, which steps have read."""

    def __init__(self, base: Tensor) -> None:
        self.base, self.count = weakref.ref(base), 0
        self.place: tuple[Any, ...] = ()  # The version, width and offset of the next rows.
        self.values: Tensor | None = None  # The results for those.


def project(x: MaskedBatch, lanes: Lanes, record: Projection) -> MaskedBatch:
    """`F.linear` for some of the examples of `x`, whose last dimension is static."""
    if (result := record.again(x, lanes)) is not None:
        return like(result, result._rows.clone())
    rows, layout = narrowed_rows(x, lanes)
    if rows.dim() == 2:
        return wrap(record(rows), layout, x._axes)
    out = record(rows.flatten(0, -2))
    return wrap(out.view(*rows.shape[:-1], out.size(1)), layout, x._axes)


class _Sum:
    """The gradients of a weight and its bias in one backward pass."""

    def __init__(self, needed: tuple[bool, ...]) -> None:
        self._needed, self._count = needed, 0
        self._steps: list[tuple[Tensor, Tensor]] = []
        self._weight: Tensor | None = None
        self._bias: Tensor | None = None

    def add(self, gradient: Tensor, rows: Tensor) -> None:
        self._steps.append((gradient, rows))
        self._count += rows.size(0)
        if self._count >= _MANY:
            self.total()

    def total(self) -> tuple[Tensor | None, Tensor | None]:
        if self._steps:
            gradient, rows = (torch.cat(parts) for parts in zip(*self._steps, strict=True))
            self._steps, self._count = [], 0
            if self._needed[0]:
                self._add_product(gradient, rows)
            if self._needed[1:] == (True,):
                own = gradient.sum(0)
                self._bias = own if self._bias is None else self._bias + own
        return self._weight, self._bias

    def _add_product(self, gradient: Tensor, rows: Tensor) -> None:
        if not rows.detach().sum().isfinite():  # The loop never visits an unused result.
            rows = rows.masked_fill(~gradient.any(1, keepdim=True) & ~rows.isfinite(), 0)
        if self._weight is None:
            self._weight = gradient.mT @ rows
        else:
            self._weight.addmm_(gradient.mT, rows)


class _Token(torch.autograd.Function):
    """An empty tensor that stands for the parameters. Its node runs once all steps have."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.sums = {}  # By backward pass.
        return weight.new_empty(0)

    @staticmethod
    def backward(ctx: Any, _: Tensor | None) -> Any:
        found = ctx.sums.pop(private.running_pass(), None)
        return (None, None) if found is None else found.total()


class _Step(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, token: Tensor, rows: Tensor, rest: Any) -> Tensor:
        weight, bias, values, lasting = rest
        ctx.set_materialize_grads(False)
        ctx.token = token.grad_fn
        saved = rows if token.requires_grad else None, weight if rows.requires_grad else None
        # A backward pass frees what is saved, but each step that shares this node may have its own.
        ctx.kept = lasting and [(x, x is None or private.version(x)) for x in saved]
        if not lasting:
            ctx.save_for_backward(*saved)
        return F.linear(rows, weight, bias) if values is None else values

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> Any:
        if gradient is None:
            return None, None, None
        rows, weight = saved_by(ctx)
        gradient, token = gradient.to_dense(), ctx.token
        if token is not None and private.will_run(token):
            if (key := private.running_pass()) not in token.sums:
                token.sums[key] = _Sum(token.needs_input_grad)
            token.sums[key].add(gradient, rows)
        return None, None if weight is None else gradient @ weight, None


class _Take(torch.autograd.Function):
    """`index_select`, whose node a backward pass does not free."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, index: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.shape, ctx.index = rows.shape, index
        return rows.index_select(0, index)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> Any:
        if gradient is None:
            return None, None
        return gradient.new_zeros(ctx.shape).index_copy_(0, ctx.index, gradient.to_dense()), None


def is_step(node: Any) -> bool:
    return private.function_of(node) is _Step


def saved_by(step: Any) -> Any:
    """The rows and the weight that the node of a step has kept."""
    return [_unchanged(*x) for x in step.kept] if step.kept else step.saved_tensors


def _unchanged(x: Tensor | None, version: int) -> Tensor | None:
    if x is not None and private.version(x) != version:
        raise RuntimeError(
            "one of the variables needed for gradient computation has been modified by an inplace "
            f"operation: a tensor of shape {list(x.shape)}, which went into linear."
        )
    return x


_open, _step, _take = map(private.direct_apply, (_Token, _Step, _Take))
