"""Split a weight's gradient by example, by running its op again with a copy for each example.

This serves the ops whose rules lay the rows out in ways that `splits` cannot follow. Their operands
are kept until the decorated call ends, or their result's graph goes. That takes memory, so it is
done only where such gradients are expected.
"""

import functools
import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from matchbox import private
from matchbox.dispatch.autograd import flags, formulas, splits
from matchbox.dispatch.autograd.splits import Link, Terms, sums
from matchbox.masked import MaskedBatch, wrap
from matchbox.masked.packing import shared
from matchbox.rules.linalg.products import is_rows_times_shared
from matchbox.rules.table import named
from matchbox.state.call import CALL
from matchbox.state.lanes import Lanes, running
from matchbox.values.base import PerExample, leaves, rebuild
from matchbox.values.layout import Layout

_LAYERS = """conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d group_norm
    instance_norm batch_norm prelu bilinear embedding_bag einsum tensordot"""
_PRODUCTS = set(named("matmul __matmul__ mm bmm mv addmm baddbmm"))
OPS = frozenset({*named(_LAYERS), *formulas.RECURRENT, *_PRODUCTS})
_NORMS = set(named("group_norm instance_norm"))
_REPLAY = "replay"
_was_asked = False


class _Result:
    """In the notes of a result's node. The call's record of the op lives no longer than this."""

    def __init__(self, position: int, x: MaskedBatch) -> None:
        self.position, self.layout, self.axes = position, x._layout, x._axes


def _mapped(value: Any, change: Callable[[Tensor], Any]) -> Any:
    if isinstance(value, Tensor):
        return change(value)
    if isinstance(value, (tuple, list)) and not isinstance(value, PerExample):
        return rebuild(value, [_mapped(x, change) for x in value])
    return {key: _mapped(x, change) for key, x in value.items()} if type(value) is dict else value


def _rows(x: Tensor) -> Tensor:
    return x._rows if isinstance(x, MaskedBatch) else x


def expect() -> None:
    """From now on, keep operands in every call."""
    global _was_asked
    _was_asked = True


def _is_expected() -> bool:
    """Whether own gradients have been taken before, or a running function names `autograd.grad`."""
    frame: Any = sys._getframe(1)
    while frame is not None and not _was_asked:
        if "grad" in (names := frame.f_code.co_names):
            names += frame.f_code.co_consts  # Rewritten code has attributes among those.
            is_qualified = any(type(x) is str and x == "autograd" for x in names)
            if is_qualified or frame.f_globals.get("grad") is torch.autograd.grad:
                return True
        frame = frame.f_back
    return _was_asked


def note(result: Any, func: Any, args: Any, kwargs: Any, lanes: Lanes) -> None:
    """Keep the operands of one of `OPS`, if it has weights and would give the same again."""
    state = CALL.get()
    if not (state.decorated and torch.is_grad_enabled()) or lanes.cohort.fork is not None:
        return
    drops_out = func in formulas.RECURRENT and args[5] and args[6]
    if drops_out or kwargs.get("max_norm") is not None or kwargs.get("sparse"):
        return
    with private.unobserved():
        if func in _PRODUCTS and len(args) > 1 and is_rows_times_shared(*args[-2:]):
            return  # `splits` has a rule.
        if not _is_expected() or (func in _NORMS and splits.is_elementwise(result._rows.grad_fn)):
            return
        given = [x for x in leaves((args, kwargs)) if isinstance(x, (Tensor, PerExample))]
        plain = [x for x in given if not isinstance(x, PerExample)]
        if not any(x.requires_grad for x in plain) or private.packs_saved_tensors():
            return  # A checkpoint is there so that operands are not kept.
        if any(isinstance(x, PerExample) and type(x) is not MaskedBatch for x in given):
            return
        # A write gives a batch other rows.
        call = _mapped((args, kwargs), lambda x: x if _rows(x) is x else _as_it_is(x))
        device = plain[0].device.type
        cast = device != "meta" and torch.is_autocast_enabled(device)
        record = func, call, _versions(call), lanes, cast and torch.get_autocast_dtype(device)
        if state.scope.replays is None:
            state.scope.replays = weakref.WeakKeyDictionary()
        for position, x in enumerate(leaves(result)):
            if type(x) is MaskedBatch and (node := x._rows.grad_fn) is not None:
                node.metadata[_REPLAY] = key = _Result(position, x)  # type: ignore[index]
                state.scope.replays[key] = record


def _as_it_is(x: Any) -> Any:
    return x._with_rows(x._rows, x._layout)


def _versions(call: Any) -> list[int]:
    return [private.version(_rows(x)) for x in leaves(call) if isinstance(x, Tensor)]


def links(node: Any) -> list[Link] | None:
    """The edges to the operands, in place of its own, if the node is that of a noted result."""
    key, scope = node.metadata.get(_REPLAY), CALL.get().scope
    if key is None or scope is None or key not in (scope.replays or ()):
        return None
    func, call, versions, lanes, dtype = scope.replays[key]
    if versions != _versions(call):
        return None
    given: dict[int, Any] = {
        id(x): x for x in leaves(call) if isinstance(x, Tensor) and _rows(x).requires_grad
    }
    weights, found = [x for x in given.values() if _rows(x) is x], list[Any]()

    def split(at: int, gradients: Any) -> Terms | None:
        gradient = wrap(gradients[0], key.layout, key.axes)
        found[:] = found or _replay(func, call, weights, lanes, dtype, key.position, gradient)
        return None if found[at] is None else Terms(sums, (found[at].reshape(lanes.count, -1),))

    return [
        *(Link(get_gradient_edge(x._rows)[:2]) for x in given.values() if _rows(x) is not x),
        *(
            Link(get_gradient_edge(x)[:2], None, functools.partial(split, at), Layout.of(lanes))
            for at, x in enumerate(weights)
        ),
    ]


def _replay(
    func: Any, call: Any, weights: list[Tensor], lanes: Lanes, dtype: Any, at: int, gradient: Any
) -> Any:
    create_graph = torch.is_grad_enabled()
    if not (create_graph or dtype) and (formula := formulas.FORMULAS.get(func)):
        with running(lanes):
            found = formula(func, at, gradient, lanes, *call[0], **call[1])
        if found is not None:
            return [formulas.total(found, x) for x in weights]
    cast = torch.autocast(weights[0].device.type, dtype) if dtype else private.NO_CHANGE
    with torch.enable_grad():
        own = {id(x): shared(x, lanes) for x in weights}
        inputs = [x._rows for x in own.values()]
        # Running statistics have had their update.
        args, kwargs = _mapped(call, lambda x: own.get(id(x), x.clone() if _is_buffer(x) else x))
        with private.observed(), running(lanes), cast:
            out = list(leaves(func(*args, **kwargs)))[at]
        seed = flags.gradient_rows(gradient, out, lanes)
    return torch.autograd.grad(out._rows, inputs, seed, True, create_graph, allow_unused=True)


def _is_buffer(x: Tensor) -> bool:
    return _rows(x) is x and not x.requires_grad
