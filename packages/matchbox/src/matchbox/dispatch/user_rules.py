"""Rules that users register. They see whole batches, through the public names alone."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from matchbox import private
from matchbox.errors import refusal
from matchbox.masked import MaskedBatch, unused, wrap
from matchbox.rules.table import op_name
from matchbox.state.call import entered
from matchbox.state.lanes import Lanes, running
from matchbox.state.speculation import forbid
from matchbox.values.base import find, leaves, narrow, substitute
from matchbox.values.layout import Layout
from matchbox.values.number import Number, number

R = TypeVar("R", bound=Callable[..., Any])

USER_RULES: dict[Any, Callable[..., Any]] = {}


def rule(*ops: Any) -> Callable[[R], R]:
    """Register the decorated function as the way to run `ops` on a whole batch.

    Each of `ops` is a PyTorch function or method, a custom op or a subclass of `autograd.Function`.
    The rule gets the op's arguments, and may read its batches through `data`, `mask`, `values` and
    `offsets`. In a branch, these batches hold only the examples that took the branch.

    The rule returns new batches with the same number of examples, or `NotImplemented` to leave the
    call to Matchbox. It must not write to its arguments.
    """
    for op in ops:
        if not _is_dispatched(op):
            raise TypeError(
                f"PyTorch does not hand {op!r} over to Matchbox, so a rule would never run. Give "
                "a torch function or method, an op of torch.ops or a subclass of autograd.Function."
            )

    def register(function: R) -> R:
        for op in ops:
            USER_RULES.update(dict.fromkeys(_spellings(op), function))
        return function

    return register


def _is_dispatched(op: Any) -> bool:
    if isinstance(op, type):
        return issubclass(op, torch.autograd.Function)
    module = getattr(getattr(op, "__objclass__", op), "__module__", None) or ""
    return callable(op) and module.partition(".")[0] == "torch"


def _spellings(op: Any) -> list[Any]:
    op = private.registered_op(op)
    overloads = op.overloads() if hasattr(op, "overloads") else ()
    return [op, *(getattr(op, name) for name in overloads)]


def _relabelled(value: Any, lanes: Lanes) -> Any:
    if isinstance(value, Number):
        return number(value._numbers, lanes)
    return wrap(value._rows, Layout.of(lanes, value._layout.sizes), value._axes)


def run(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], lanes: Lanes) -> Any:
    """The result of the user's rule for `op`, or `NotImplemented`."""
    forbid("runs a rule of yours")
    whole = lanes if lanes.count == lanes.total else Lanes.all(lanes.count)
    args, kwargs = substitute(narrow((args, kwargs), lanes), lambda x: _relabelled(x, whole))
    with entered(scope=None), running(None), unused.unlabelled():
        result = USER_RULES[op](*args, **kwargs)
    for x in leaves(result):
        if isinstance(x, Tensor) and (find(x) is None or x._lanes != whole):  # type: ignore[attr-defined]
            found = f"one of {x.batch_size}" if isinstance(x, MaskedBatch) else "a plain tensor"
            raise refusal(
                f"The rule for {op_name(op)} must return a batch of {whole.count} examples, but "
                f"returned {found}. Build it with MaskedBatch or PackedBatch."
            )
    with private.unobserved():
        return substitute(result, lambda x: _relabelled(x, lanes))
