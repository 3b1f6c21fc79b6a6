"""Backward passes and hooks. They run the user's code later, so they are not rules."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from matchbox import private
from matchbox.dispatch.autograd import copies, flags, own_gradients, shared_gradients
from matchbox.errors import refusal
from matchbox.masked import MaskedBatch, unused, wrap
from matchbox.masked.packing import shared
from matchbox.mutation.plain import shared_gradient
from matchbox.state.lanes import ACTIVE, Lanes, deferred, running
from matchbox.state.raising import go_on, raise_in
from matchbox.tracking import ownership, strides
from matchbox.values.base import narrow
from matchbox.values.layout import Layout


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


def _seeds(outputs: Any, gradients: Any, lanes: Lanes) -> tuple[list[Tensor], list[Tensor]]:
    """The rows that a backward pass starts from, and their gradients."""
    outputs = _as_list(outputs)
    gradients = [None] * len(outputs) if gradients is None else _as_list(gradients)
    if not all(isinstance(x, MaskedBatch) for x in outputs):
        raise refusal("A backward pass that involves a batch must start from batches only.")
    roots, seeds = [x._narrow(lanes) for x in outputs], []
    for x, gradient in zip(roots, gradients, strict=True):
        if gradient is not None:
            seeds.append(flags.gradient_rows(gradient, x, lanes))
        elif x._rows.numel() == lanes.count and (x._layout.counts == 1).all():
            seeds.append(torch.ones_like(x._rows))
        else:
            raise RuntimeError("grad can be implicitly created only for scalar outputs")
    return [unused.leave(x._rows) for x in roots], seeds


def _as_list(value: Any) -> list[Any]:
    return [value] if isinstance(value, Tensor) else list(value)


def backward(lanes: Lanes, tensors: Any, grad_tensors: Any = None, **options: Any) -> None:
    """One pass for all examples, which adds up their gradients as the loop does."""
    scope = ownership.current()
    made = [own.ref() for own in list(scope.tensors.values())] if scope else []
    if any(type(leaf) is Tensor and leaf.requires_grad and leaf.is_leaf for leaf in made):
        raise refusal(
            "backward() would add all examples' gradients into a plain tensor that each made for "
            "itself. Make it from a batch, as in x.new_zeros(..., requires_grad=True)."
        )
    inside = scope is not None and ACTIVE.get() is not None and lanes.total > 1
    if scope and inside:
        if scope.gradients:
            raise shared_gradient()
        scope.has_run_backward = True
    if options.get("inputs") is not None:
        inputs = _as_list(options["inputs"])
        for x in inputs:
            unused.require_whole_gradient(x)
            if isinstance(x, MaskedBatch) and x._rows.requires_grad:
                unused.follow(x._rows)
        options["inputs"] = bare(inputs)
    roots, seeds = _seeds(tensors, grad_tensors, lanes)
    with shared_gradients.watching_leaves(roots if inside else ()):
        torch.autograd.backward(roots, seeds, **options)


def backward_method(lanes: Lanes, x: Tensor, gradient: Any = None, **options: Any) -> None:
    backward(lanes, x, gradient, **options)


def grad(lanes: Lanes, outputs: Any, inputs: Any, grad_outputs: Any = None, **options: Any) -> Any:
    """Each example's own gradient, of batches and of the tensors that all examples share."""
    if options.get("is_grads_batched") or not all(isinstance(x, Tensor) for x in inputs):
        raise refusal(
            "On a batch, torch.autograd.grad takes neither is_grads_batched nor edges as inputs. "
            "Use torch.func.jacrev or torch.autograd.functional.jacobian."
        )
    batches = [x for x in inputs if isinstance(x, MaskedBatch)]
    plain = [x for x in inputs if not isinstance(x, MaskedBatch)]
    found: dict[int, tuple[Any, int]] = {}
    if plain:
        with private.unobserved(), torch.enable_grad():
            outputs = [shared(x, lanes)._narrow(lanes) for x in _as_list(outputs)]
            _, seeds = _seeds(outputs, grad_outputs, lanes)
        own = own_gradients.gradients(lanes, outputs, seeds, plain, options)
        found.update(zip(map(id, plain), own, strict=True))
    if batches:
        own = _of_batches(lanes, outputs, batches, grad_outputs, options)
        found.update(zip(map(id, batches), own, strict=True))
    return _without_unused([found[id(x)] for x in inputs], lanes, options)


def _of_batches(
    lanes: Lanes, outputs: Any, inputs: list[MaskedBatch], grad_outputs: Any, options: Any
) -> list[tuple[Any, int]]:
    """Examples do not depend on each other, so one pass gives each its own gradient."""
    roots, seeds = _seeds(outputs, grad_outputs, lanes)
    for x in inputs:
        if unused.originals(x._rows.grad_fn) is None:
            unused.require_whole_gradient(x)
    books = [unused.follow(x._rows) if x.requires_grad else None for x in inputs]
    found: Any = copies.gradients(roots, bare(inputs), seeds, **options)
    found = narrow(dressed(found, [Form.of(x) for x in inputs]), lanes)
    return [(x, book.latest if book else 0) for x, book in zip(found, books, strict=True)]


def replaced(old: MaskedBatch | None, new: Any, lanes: Lanes) -> Any:
    return new if old is None or new is None else flags.gradient_rows(new, old, lanes)


def _run_on(users: Lanes, hook: Callable[..., Any], gradient: MaskedBatch) -> Any:
    """Call a hook for the examples that have a gradient."""
    if users == (ACTIVE.get() or users.everyone()):
        return hook(gradient)
    with running(users):
        return hook(gradient)


def _without_unused(found: list[tuple[Any, int]], lanes: Lanes, options: Any) -> tuple[Any, ...]:
    """The results of `torch.autograd.grad`, for which the loop may have None or an error."""
    results = []
    for gradient, users in found:
        kept = gradient is None or options.get("materialize_grads")
        lacking = lanes.some(0) if kept else flags.idle(gradient, users, lanes)
        if lacking and not options.get("allow_unused"):
            message = "appears to not have been used in the graph. Set allow_unused=True"
            raise_in(lacking, RuntimeError(f"For example {lacking.ids[0]}, an input {message}."))
        results.append(flags.except_for(lacking, None, gradient, lanes))
    go_on(lanes)
    return tuple(results)


def register_hook(lanes: Lanes, x: Any, hook: Callable[..., Any]) -> Any:
    """The hook runs once, on the batch of gradients."""
    if not isinstance(x, MaskedBatch):
        raise refusal("register_hook must be called on a tensor.")
    unused.require_whole_gradient(x)
    form, book = Form(x._layout, x._axes), unused.follow(x._rows)
    run = deferred(_run_on, lanes)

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


# These take the lanes and unnarrowed arguments, and never decline.
PASSES: dict[Any, Callable[..., Any]] = {
    Tensor.backward: backward_method,
    torch.autograd.backward: backward,
    torch.autograd.grad: grad,
    Tensor.register_hook: register_hook,
}
