"""Backward passes and hooks. They run the user's code later, so they are not rules."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from matchbox import births, identity, private, strides, unused
from matchbox.errors import refusal
from matchbox.lanes import ACTIVE, Lanes, deferred, running
from matchbox.layout import Layout
from matchbox.masked import MaskedBatch, wrap
from matchbox.merge import merge_tensors
from matchbox.packing import like, shared, store_as
from matchbox.rules import flags, sums, writes
from matchbox.rules.broadcasting import same_shape, sizes_of
from matchbox.rules.plain import shared_gradient
from matchbox.rules.table import PASSES
from matchbox.values import PerExample, narrow


class Form(NamedTuple):
    """All of a batch but its rows, which a hook must not keep alive."""

    layout: Layout
    axes: tuple[int, ...]
    strides: tuple[Any, bool] = (None, False)

    @classmethod
    def of(cls, x: Any) -> "Form | None":
        if not isinstance(x, MaskedBatch):
            return None
        return cls(x._layout, x._axes, strides.state_of(x))

    def dress(self, rows: Tensor) -> MaskedBatch:
        x = wrap(rows, self.layout, self.axes)
        x._recipe, x._permuted = self.strides
        return x


def dressed(values: Sequence[Any], forms: Sequence[Form | None]) -> list[Any]:
    """The inverse of `bare`."""
    pairs = zip(values, forms, strict=True)
    return [x if form is None or x is None else form.dress(x) for x, form in pairs]


def bare(values: Sequence[Any]) -> list[Any]:
    """The values as autograd must see them, with rows for batches."""
    return [x._rows if isinstance(x, MaskedBatch) else x for x in values]


def _gradient_rows(gradient: Any, x: MaskedBatch, lanes: Lanes) -> Tensor:
    """Rows like those of `x`, in which `lanes` have `gradient` and the others keep theirs."""
    gradient = narrow(gradient, lanes)
    if isinstance(gradient, PerExample) and not isinstance(gradient, MaskedBatch):
        raise refusal("A gradient must be a tensor for every example, or None for every example.")
    given, needed = sizes_of(gradient), x._narrow(lanes)._sizes()
    if not same_shape(given, needed):
        raise RuntimeError("A gradient must have the shape of its tensor, in each example.")
    gradient = shared(gradient, lanes)
    if lanes != x._lanes:
        gradient = merge_tensors([(lanes, gradient), (x._lanes - lanes, x)], x._lanes)
    return store_as(gradient, x._axes)._rows


def _get_gradient(x: MaskedBatch) -> MaskedBatch | None:
    """The gradient, after `requires_grad_()` or `retain_grad()`. Writes to it reach autograd's.

    It is `None` for an example that took no part in a backward pass.
    """
    with private.unobserved():
        rows, known = x._rows.grad, vars(x).get("_gradient")
        if rows is None:
            known = None
        elif known is None or known._rows is not rows:
            known = wrap(rows, x._layout, x._axes)
            vars(known)["_is_gradient"] = True
            if x._permuted:
                strides.note(known, torch.empty_like, (x,), {})
            if x._rows.is_leaf and x._rows.requires_grad:
                writes.follow_passes(known, x._rows)
    vars(x)["_gradient"] = known
    return known


def _set_gradient(x: MaskedBatch, value: Tensor | None) -> None:
    for lanes, own in identity.originals(x, x._running()):
        old = _get_gradient(own)
        if value is old:
            continue
        with private.unobserved():
            if lanes == own._lanes:
                rows = None if value is None else _gradient_rows(value, own, lanes).clone()
                own._rows.grad = rows
            else:
                _set_part(own, old, value, lanes)
        _get_gradient(own)  # Lets go of the old one.


def _set_part(x: MaskedBatch, old: MaskedBatch | None, value: Any, lanes: Lanes) -> None:
    """Zeros stand for the gradient of an example that has none."""
    zeros = like(x, torch.zeros_like(x._rows))
    users = 0 if old is None else unused.contributors(x._rows, old._rows)
    users = users & ~lanes.bits if value is None else users | lanes.bits
    rows = _gradient_rows(zeros if value is None else value, zeros if old is None else old, lanes)
    x._rows.grad = rows.clone()
    unused.set_contributors(x._rows, users)


def clear(x: MaskedBatch, set_to_none: bool) -> None:
    """`zero_grad()` for one batch."""
    if set_to_none:
        _set_gradient(x, None)
        return
    for lanes, own in identity.originals(x, x._running()):
        if (old := _get_gradient(own)) is not None:
            with running(lanes), torch.no_grad():
                old.zero_()


MaskedBatch.grad = property(_get_gradient, _set_gradient)  # type: ignore[assignment]
flags.install()


def _seeds(outputs: Any, gradients: Any, lanes: Lanes) -> tuple[list[Tensor], list[Tensor]]:
    """The rows that a backward pass starts from, and their gradients."""
    outputs = _as_list(outputs)
    gradients = [None] * len(outputs) if gradients is None else _as_list(gradients)
    if not all(isinstance(x, MaskedBatch) for x in outputs):
        raise refusal("A backward pass that involves a batch must start from batches only.")
    roots, seeds = [x._narrow(lanes) for x in outputs], []
    for x, gradient in zip(roots, gradients, strict=True):
        if gradient is not None:
            seeds.append(_gradient_rows(gradient, x, lanes))
        elif x._rows.numel() == lanes.count and (x._layout.counts == 1).all():
            seeds.append(torch.ones_like(x._rows))
        else:
            raise RuntimeError("grad can be implicitly created only for scalar outputs")
    return [unused.leave(x._rows) for x in roots], seeds


def _as_list(value: Any) -> list[Any]:
    return [value] if isinstance(value, Tensor) else list(value)


def backward(lanes: Lanes, tensors: Any, grad_tensors: Any = None, **options: Any) -> None:
    """One pass for all examples, which adds up their gradients as the loop does."""
    state = births.PLAIN.get()
    made = [birth.ref() for birth in list(state.born.values())] if state else []
    if any(type(leaf) is Tensor and leaf.requires_grad and leaf.is_leaf for leaf in made):
        raise refusal(
            "backward() would add all examples' gradients into a plain tensor that each made for "
            "itself. Make it from a batch, as in x.new_zeros(..., requires_grad=True)."
        )
    inside = state is not None and ACTIVE.get() is not None and lanes.total > 1
    if state and inside:
        if state.gradients:
            raise shared_gradient()
        state.has_run_backward = True
    if options.get("inputs") is not None:
        inputs = _as_list(options["inputs"])
        for x in inputs:
            if isinstance(x, MaskedBatch) and x._rows.requires_grad:
                unused.follow(x._rows)
        options["inputs"] = bare(inputs)
    roots, seeds = _seeds(tensors, grad_tensors, lanes)
    with sums.watching_leaves(roots if inside else ()):
        torch.autograd.backward(roots, seeds, **options)


def backward_method(lanes: Lanes, x: Tensor, gradient: Any = None, **options: Any) -> None:
    backward(lanes, x, gradient, **options)


def grad(lanes: Lanes, outputs: Any, inputs: Any, grad_outputs: Any = None, **options: Any) -> Any:
    """Examples do not depend on each other, so one pass gives each its own gradient."""
    if not all(isinstance(x, MaskedBatch) for x in inputs) or options.get("is_grads_batched"):
        raise refusal(
            "torch.autograd.grad would add up the examples' gradients of a plain tensor. For that "
            "sum, pass loss.batch_sum(). For each example's own, take it with respect to a batch."
        )
    roots, seeds = _seeds(outputs, grad_outputs, lanes)
    books = [unused.follow(x._rows) if x.requires_grad else None for x in inputs]
    found = torch.autograd.grad(roots, bare(inputs), seeds, **options)
    found = narrow(dressed(found, [Form.of(x) for x in inputs]), lanes)
    return flags.without_unused(found, books, lanes, options)


def replaced(old: MaskedBatch | None, new: Any, lanes: Lanes) -> Any:
    return new if old is None or new is None else _gradient_rows(new, old, lanes)


def register_hook(lanes: Lanes, x: Any, hook: Callable[..., Any]) -> Any:
    """The hook runs once, on the batch of gradients."""
    if not isinstance(x, MaskedBatch):
        raise refusal("register_hook must be called on a tensor.")
    form, book = Form(x._layout, x._axes), unused.follow(x._rows)
    run = deferred(flags.run_on, lanes)

    def on_rows(rows: Tensor | None) -> Any:
        if rows is None:  # No example has used it.
            return None
        (gradient,) = dressed([rows], [form])
        if not (users := lanes - flags.idle(gradient, book.latest, lanes)):
            return None
        own = narrow(gradient, users)
        new = run(users, hook, own)
        return replaced(gradient, own if new is None else new, users)

    return x._rows.register_hook(on_rows)  # type: ignore[no-untyped-call]


PASSES |= {
    Tensor.backward: backward_method,
    torch.autograd.backward: backward,
    torch.autograd.grad: grad,
    Tensor.register_hook: register_hook,
}
