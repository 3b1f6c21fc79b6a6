"""Backward passes, hooks and checkpoints. They run the user's code later, so they are not rules."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from matchbox import aliases, private
from matchbox.errors import refusal
from matchbox.lanes import Lanes, deferred
from matchbox.layout import Layout
from matchbox.masked import MaskedBatch, wrap
from matchbox.merge import merge_tensors
from matchbox.packing import shared, store_as
from matchbox.rules.broadcasting import same_shape
from matchbox.rules.elementwise import sizes_of
from matchbox.rules.table import PASSES
from matchbox.values import PerExample, find, narrow


class Form(NamedTuple):
    """All of a batch but its rows, which a hook must not keep alive."""

    layout: Layout
    axes: tuple[int, ...]

    @classmethod
    def of(cls, x: Any) -> "Form | None":
        return cls(x._layout, x._axes) if isinstance(x, MaskedBatch) else None


def _dressed(values: Sequence[Any], forms: Sequence[Form | None]) -> list[Any]:
    pairs = zip(values, forms, strict=True)
    return [x if form is None or x is None else wrap(x, *form) for x, form in pairs]


def _bare(values: Sequence[Any]) -> list[Any]:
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
    """The gradient, after `requires_grad_()` or `retain_grad()`. Writes to it reach autograd's."""
    with private.unobserved():
        rows, known = x._rows.grad, vars(x).get("_gradient")
        if rows is None:
            known = None
        elif known is None or known._rows is not rows:
            known = wrap(rows, x._layout, x._axes)
            vars(known)["_is_gradient"] = True
    vars(x)["_gradient"] = known
    return known


def _set_gradient(x: MaskedBatch, value: Tensor | None) -> None:
    if value is None or value is not _get_gradient(x):
        with private.unobserved():
            x._rows.grad = None if value is None else _gradient_rows(value, x, x._lanes).clone()
        _get_gradient(x)  # Lets go of the old one.


MaskedBatch.grad = property(_get_gradient, _set_gradient)  # type: ignore[assignment]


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
    return _bare(roots), seeds


def _as_list(value: Any) -> list[Any]:
    return [value] if isinstance(value, Tensor) else list(value)


def backward(lanes: Lanes, tensors: Any, grad_tensors: Any = None, **options: Any) -> None:
    """One pass for all examples, which adds up their gradients as the loop does."""
    state = aliases.PLAIN.get()
    made = [birth.ref() for birth in list(state.born.values())] if state else []
    if any(type(leaf) is Tensor and leaf.requires_grad and leaf.is_leaf for leaf in made):
        raise refusal(
            "backward() would add all examples' gradients into a plain tensor that each made for "
            "itself. Make it from a batch, as in x.new_zeros(..., requires_grad=True)."
        )
    if options.get("inputs") is not None:
        options["inputs"] = _bare(_as_list(options["inputs"]))
    torch.autograd.backward(*_seeds(tensors, grad_tensors, lanes), **options)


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
    found = torch.autograd.grad(roots, _bare(inputs), seeds, **options)
    return tuple(narrow(_dressed(found, [Form.of(x) for x in inputs]), lanes))


def _replaced(old: MaskedBatch | None, new: Any, lanes: Lanes) -> Any:
    return new if old is None or new is None else _gradient_rows(new, old, lanes)


def register_hook(lanes: Lanes, x: Any, hook: Callable[..., Any]) -> Any:
    """The hook runs once, on the batch of gradients."""
    if not isinstance(x, MaskedBatch):
        raise refusal("register_hook must be called on a tensor.")
    form, run = Form(x._layout, x._axes), deferred(hook, lanes)

    def on_rows(rows: Tensor | None) -> Any:
        (gradient,) = _dressed([rows], [form])
        own = narrow(gradient, lanes)
        new = run(own)
        return _replaced(gradient, own if new is None else new, lanes)

    return x._rows.register_hook(on_rows)  # type: ignore[no-untyped-call]


class _HookNode:
    """Stands for the autograd node on which a module's backward hooks are registered."""

    def __init__(self, node: Any, forms: list[Form | None], lanes: Lanes) -> None:
        self._node, self._forms, self._lanes = node, forms, lanes

    def __getattr__(self, name: str) -> Any:
        return getattr(self._node, name)

    def register_hook(self, hook: Callable[..., Any]) -> Any:
        forms, lanes, run = self._forms, self._lanes, deferred(hook, self._lanes)

        def on_rows(*sides: Any) -> Any:
            inputs, outputs = (tuple(_dressed(side, forms)) for side in sides)
            new = run(inputs, outputs)
            pairs = zip(inputs, new or (), strict=False)
            return new and tuple(_replaced(old, own, lanes) for old, own in pairs)

        return self._node.register_hook(on_rows)


def module_hook_point(apply: Any, lanes: Lanes, *tensors: Any) -> Any:
    """The identity that PyTorch puts around a module that has backward hooks."""
    batches = [_own(x, lanes) for x in tensors]
    forms = [Form.of(x) for x in batches]
    results = _dressed(apply(*_bare(batches)), forms)
    for x in results:
        if isinstance(x, MaskedBatch) and x._rows.grad_fn is not None:
            x._node = _HookNode(x._rows.grad_fn, forms, lanes)
    return tuple(results)


def _own(x: Any, lanes: Lanes) -> Any:
    """A plain tensor's gradient would be the sum over examples, so each gets its own copy."""
    return narrow(x, lanes) if isinstance(x, PerExample) else shared(x, lanes)


def reentrant_checkpoint(apply: Any, lanes: Lanes, function: Any, keep: bool, *args: Any) -> Any:
    """PyTorch keeps and detaches the rows, and the function sees batches."""
    hidden = [x if find(x) is not None and not isinstance(x, MaskedBatch) else None for x in args]
    forms, found = [Form.of(x) for x in args], list[Form | None]()

    def on_rows(*rows: Any) -> Any:
        pairs = zip(_dressed(rows, forms), hidden, strict=True)
        result = function(*(x if other is None else other for x, other in pairs))
        items = result if isinstance(result, tuple) else (result,)
        found[:] = [Form.of(x) for x in items]
        return tuple(_bare(items)) if items is result else _bare(items)[0]

    shown = [x if other is None else None for x, other in zip(args, hidden, strict=True)]
    result = apply(on_rows, keep, *_bare(shown))
    if isinstance(result, tuple):
        return tuple(_dressed(result, found))
    return _dressed([result], found)[0]


def graph_ends(output: Any) -> Any:
    """Plain values whose graphs reach the same parameters as a per-example value's."""
    if isinstance(output, MaskedBatch):
        return output._rows
    return output.examples() if isinstance(output, PerExample) else output


def ddp_sink(apply: Any, lanes: Lanes, model: Any, *outputs: Any) -> Any:
    """The identity that `DistributedDataParallel` puts after a model."""
    others = [isinstance(x, PerExample) and not isinstance(x, MaskedBatch) for x in outputs]
    shown = [None if other else x for x, other in zip(outputs, others, strict=True)]
    results = _dressed(apply(model, *_bare(shown)), [Form.of(x) for x in shown])
    return tuple(x if other else y for x, y, other in zip(outputs, results, others, strict=True))


PASSES |= {
    Tensor.backward: backward_method,
    torch.autograd.backward: backward,
    torch.autograd.grad: grad,
    Tensor.register_hook: register_hook,
}
WHOLE_BATCH: dict[Any, Any] = {
    private.MODULE_HOOK_POINT: module_hook_point,
    private.CHECKPOINT: reentrant_checkpoint,
    private.DDP_SINK: ddp_sink,
}
