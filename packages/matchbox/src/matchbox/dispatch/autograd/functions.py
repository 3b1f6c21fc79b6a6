"""`autograd.Function`s, which bypass the dispatcher: the user's, and some of PyTorch's own."""

import operator
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor

from matchbox import private
from matchbox.dispatch import user_rules
from matchbox.dispatch.autograd import shared_gradients
from matchbox.dispatch.autograd.passes import Form, bare, dressed, replaced
from matchbox.dispatch.fallback import per_example, refuse_collective
from matchbox.errors import refusal
from matchbox.masked import MaskedBatch, unused
from matchbox.masked.axes import make_static
from matchbox.masked.packing import like, shared
from matchbox.rules.nn.feedforward import channels_second
from matchbox.rules.table import op_name
from matchbox.state.lanes import Lanes, deferred
from matchbox.state.speculation import forbid
from matchbox.tracking import ownership
from matchbox.values.base import PerExample, contents, fields_of, find, lanes_for, leaves, narrow
from matchbox.values.grouped import Grouped
from matchbox.values.number import Number


class _HookNode:
    """Stands for the autograd node on which a module's backward hooks are registered."""

    def __init__(self, node: Any, forms: list[Form | None], lanes: Lanes) -> None:
        self._node, self._forms, self._lanes = node, forms, lanes

    def __getattr__(self, name: str) -> Any:
        return getattr(self._node, name)

    def register_hook(self, hook: Callable[..., Any]) -> Any:
        forms, lanes, run = self._forms, self._lanes, deferred(hook, self._lanes)

        def on_rows(*sides: Any) -> Any:
            inputs, outputs = (tuple(dressed(side, forms)) for side in sides)
            new = run(inputs, outputs)
            pairs = zip(inputs, new or (), strict=False)
            return new and tuple(replaced(old, own, lanes) for old, own in pairs)

        return self._node.register_hook(on_rows)


def _module_hook_point(apply: Any, lanes: Lanes, *tensors: Any) -> Any:
    """The identity that PyTorch puts around a module that has backward hooks."""
    batches = [_own(x, lanes) for x in tensors]
    forms = [Form.of(x) for x in batches]
    results = dressed(apply(*bare(batches)), forms)
    for x in results:
        if isinstance(x, MaskedBatch) and x._rows.grad_fn is not None:
            x._node = _HookNode(x._rows.grad_fn, forms, lanes)
    return tuple(results)


def _own(x: Any, lanes: Lanes) -> Any:
    """A plain tensor's gradient would be the sum over examples, so each gets its own copy."""
    return narrow(x, lanes) if isinstance(x, PerExample) else shared(x, lanes)


def _reentrant_checkpoint(apply: Any, lanes: Lanes, function: Any, keep: bool, *args: Any) -> Any:
    """PyTorch keeps and detaches the rows, and the function sees batches."""
    hidden = [x if find(x) is not None and not isinstance(x, MaskedBatch) else None for x in args]
    forms, found = [Form.of(x) for x in args], list[Any]()

    def on_rows(*rows: Any) -> Any:
        pairs = zip(dressed(rows, forms), hidden, strict=True)
        result = function(*(x if other is None else other for x, other in pairs))
        outputs: list[Any] = []
        found[:] = [_take_tensors(result, outputs)]
        if private.running_node() is not None:  # They are the roots of a pass within the pass.
            return tuple(unused.leave(x, unused.users_of_output(i)) for i, x in enumerate(outputs))
        return tuple(outputs)

    shown = [x if other is None else None for x, other in zip(args, hidden, strict=True)]
    outputs = iter(apply(on_rows, keep, *bare(shown)))
    return found.pop()(outputs)


def _take_tensors(value: Any, tensors: list[Any], top: bool = True) -> Callable[[Any], Any]:
    """List what autograd must see of a result. Gives a function that puts others in their place."""
    if isinstance(value, Grouped):
        groups = [(lanes, _take_tensors(own, tensors, top)) for lanes, own in value._groups]
        return lambda new: Grouped([(lanes, put(new)) for lanes, put in groups])
    if top and isinstance(value, tuple):  # PyTorch looks no deeper.
        items = [_take_tensors(item, tensors, False) for item in value]
        return lambda new: tuple([put(new) for put in items])
    if isinstance(value, Number) or not isinstance(value, Tensor):
        return lambda new: value
    form = Form.of(value)
    tensors += bare([value])
    return lambda new: dressed([next(new)], [form])[0]


def _graph_ends(output: Any) -> Any:
    """Plain values whose graphs reach the same parameters as a per-example value's."""
    if isinstance(output, MaskedBatch):
        return output._rows
    return output.examples() if isinstance(output, PerExample) else output


def _parallel_hook_point(apply: Any, lanes: Lanes, model: Any, *outputs: Any) -> Any:
    """The identity that DDP puts after a model, and FSDP before one, to reduce its gradients."""
    others = [isinstance(x, PerExample) and not isinstance(x, MaskedBatch) for x in outputs]
    shown = [None if other else x for x, other in zip(outputs, others, strict=True)]
    results = dressed(apply(model, *bare(shown)), [Form.of(x) for x in shown])
    return tuple(x if other else y for x, y, other in zip(outputs, results, others, strict=True))


def _sync_batch_norm(apply: Any, lanes: Lanes, input: Any, *options: Any) -> Any:
    """One call on the real positions. A call for each example would leave other ranks waiting."""
    forbid("shares statistics with other ranks")
    with private.unobserved():
        x = narrow(input, lanes)
        if find(options) is not None or not isinstance(x, MaskedBatch) or np.ptp(x._sizes()[1]):
            raise refusal("SyncBatchNorm needs the same channels and weights in all examples.")
        x = make_static(x, 1)
        return like(x, apply(channels_second(x), *options).reshape(x._rows.shape))


_WHOLE_BATCH: dict[Any, Any] = {
    private.MODULE_HOOK_POINT: _module_hook_point,
    private.CHECKPOINT: _reentrant_checkpoint,
    private.DDP_SINK: _parallel_hook_point,
    private.SYNC_BATCH_NORM: _sync_batch_norm,
}


def _apply_custom_function(apply: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    found = [x for x in leaves((args, kwargs)) if isinstance(x, (MaskedBatch, Number, Grouped))]
    function = apply.__self__
    lanes = (
        lanes_for(found)
        if found
        else shared_gradients.sharers()
        if private.modes_are_on()
        else None
    )
    if lanes is None:
        return apply(*args, **kwargs)
    if not found and function is not private.MODULE_HOOK_POINT:
        shared_gradients.watch_function(function, result := apply(*args, **kwargs))
        return result
    if function is private.SAVE_INPUTS:  # It only keeps them, for a checkpoint.
        return apply(*args, **kwargs)
    if function in _WHOLE_BATCH:
        return _WHOLE_BATCH[function](apply, lanes, *args)
    if private.is_fsdp_hook_point(function):
        return _parallel_hook_point(apply, lanes, *args)
    if function in user_rules.USER_RULES:
        result = user_rules.run(function, args, kwargs, lanes)
        if result is not NotImplemented:
            return result
    refuse_collective(function)
    with private.unobserved():
        run = _guarded(apply, (args, kwargs))
        return per_example(run, args, kwargs, lanes, "it is an autograd.Function")


def _guarded(apply: Any, given: Any) -> Any:
    """`apply`, which may not change an object that each example has its own of in the loop."""
    others = [x for x in contents(given) if not isinstance(x, Tensor)]
    if not any(hasattr(x, "_held") or ownership.makers(x) for x in others):
        return apply

    def run(*args: Any, **kwargs: Any) -> Any:
        before = _state((args, kwargs))
        result = apply(*args, **kwargs)
        after = _state((args, kwargs))
        if len(before) != len(after) or not all(map(operator.is_, before, after)):
            raise refusal(
                f"{run.__name__} runs once for each example, but changes a list or an object "
                "that it is given, which all of them share. Have it return the new values."
            )
        return result

    run.__name__ = op_name(apply)
    return run


def _state(given: Any) -> list[Any]:
    """What the containers and objects in a nest hold."""
    found = []
    for x in contents(given):
        if not isinstance(x, PerExample) and x is not given:
            items = x if isinstance(x, (list, dict, set, deque)) else fields_of(x) or ()
            found += [x, *items, *(items.values() if isinstance(items, dict) else ())]
    return found


def intercept() -> None:
    private.intercept_custom_functions(_apply_custom_function)
    private.intercept_ddp_outputs(_graph_ends)
