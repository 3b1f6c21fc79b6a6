"""Ops that give a view or a copy, depending on the strides that the loop would have."""

import functools
import sys
from typing import Any

import numpy as np
import torch
from torch import Tensor

from matchbox import private
from matchbox.errors import refusal
from matchbox.masked import MaskedBatch
from matchbox.masked.packing import like
from matchbox.rules.elementwise.pointwise import NARY, UNARY
from matchbox.rules.index.windows import MAY_COPY, OVERLAPPING
from matchbox.rules.table import RESTRIDING, RULES, VIEWS, WIDE, named, op_name, rule
from matchbox.state.lanes import Lanes
from matchbox.state.raising import go_on, is_handled, raise_in
from matchbox.tracking import aliases, strides
from matchbox.values.base import is_constant, lanes_for
from matchbox.values.layout import same_size
from matchbox.values.lists import UnevenList
from matchbox.values.number import number

_MAY_RETURN = {Tensor.contiguous, Tensor.to, *named("flatten")}
_NO_TENSORS = frozenset({int, float, bool, type(None)})
_NEVER_COPY = {Tensor.view, Tensor.view_as}
# The results of these are contiguous whatever the arguments. Those of the next may never be.
CONTIGUOUS = set(
    named(
        """linear matmul __matmul__ bmm embedding softmax log_softmax layer_norm sum mean
        cross_entropy new_zeros new_ones new_empty new_full new_tensor"""
    )
)
_PERMUTING = RESTRIDING | set(
    named(
        """einsum scaled_dot_product_attention multi_head_attention_forward lstm gru rnn_tanh
        rnn_relu nonzero argwhere rot90"""
    )
)
# Recipes run on the CPU. These ops choose the same strides on every device.
_PORTABLE = set(named(f"{UNARY} {NARY} to type_as where masked_fill clamp dropout")) - {Tensor.cuda}


def note(result: Any, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Record how a rule's result was made, if it may not be contiguous in the loop."""
    if func in CONTIGUOUS or not (func in _PERMUTING or has_permuted(args, kwargs)):
        return
    with private.unobserved():
        for item, x in enumerate(result) if isinstance(result, tuple) else [(None, result)]:
            if type(x) is MaskedBatch and not any(x is arg for arg in args):
                note_output(x, func, args, kwargs, item)


def has_permuted(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    for arg in (*args, *kwargs.values()) if kwargs else args:
        kind = type(arg)
        if (
            arg._permuted
            if kind is MaskedBatch
            else kind not in _NO_TENSORS and strides.is_permuted(arg)
        ):
            return True
    return False


def note_output(x: MaskedBatch, func: Any, args: Any, kwargs: Any, item: int | None) -> None:
    if x._sample().is_cpu:  # The user's own code must not run again.
        known = func in RULES or torch.overrides.resolve_name(func)
    else:
        known = func in _PORTABLE or (func in RULES and op_name(func).startswith("__"))
    strides.note(x, func if known else None, args, kwargs, item)


def in_format(result: Any, source: Any, lanes: Lanes, memory_format: Any) -> Any:
    """An op's result, given the one without its `memory_format`, which means nothing to rows."""
    if type(result) is not MaskedBatch or memory_format in (None, torch.preserve_format):
        return result
    options = {"memory_format": memory_format}
    with private.unobserved():
        torch.empty([0] * result._rank, device="cpu", **options)  # Raises for the wrong rank.
        if result is source:
            result = result._narrow(lanes)
            result = like(result, result._rows)
            _link(result, Tensor.to, (source,), options)
            return result
        result._recipe, result._permuted = None, False
        if memory_format is not torch.contiguous_format:
            strides.note(result, Tensor.clone, (like(result, result._rows),), options)
    return result


def link_views(result: Any, func: Any, args: tuple[Any, ...], kwargs: Any, lanes: Lanes) -> None:
    """Record that a rule's results are views of its first argument."""
    if kwargs or not is_constant(args[1:]):
        args, kwargs = (args[0], *aliases.frozen(args[1:])), aliases.frozen(kwargs)
    if isinstance(result, MaskedBatch):
        link_one(result, func, args, kwargs, lanes)
        return
    items = [value for _, value in result._entries] if isinstance(result, UnevenList) else result
    if func.__name__ == "unbind":  # Replaying one step must not make them all.
        dim = args[1] if len(args) > 1 else kwargs.get("dim", 0)
        for index, item in enumerate(items):
            aliases.link_view(item, private.SELECT, (args[0], dim, index), {})
    else:
        for index, item in enumerate(items):
            aliases.link_view(item, func, args, kwargs, index)


def link_one(view: MaskedBatch, func: Any, args: Any, kwargs: Any, lanes: Lanes) -> None:
    """`link_views` for one result, and arguments that nothing will change."""
    _link(view, func, args, kwargs)
    if view._layout.lanes.count > lanes.count:
        vars(view)["_made_for"] = lanes  # It holds the others too, to save a gather.
    if func in _NEVER_COPY:
        _check_view(view, lanes)


def _link(view: MaskedBatch, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """`aliases.link_view` for a rule's result, which may have its input's rows."""
    rows = view._rows
    # A backward pass adds to a gradient's rows in place, which a copy must not see.
    if func in MAY_COPY and "_is_gradient" in aliases.root_of(args[0]).__dict__:
        with private.unobserved():
            view._rows = rows.clone()
    elif type(args[0]) is MaskedBatch and rows is args[0]._rows:
        with private.unobserved():
            if rows.requires_grad:  # A node of its own, for hooks and `retain_grad`.
                view._rows = rows.view_as(rows)
    aliases.link_view(view, func, args, kwargs)


def _check_view(view: MaskedBatch, lanes: Lanes) -> None:
    """Raise for the examples whose strides do not allow `view`.

    Asking is slow, so it is done only where a handler could take the error. Elsewhere the loop has
    no result, and this is `reshape`.
    """
    parent = view._origin.parent
    if strides.is_contiguous(parent) or not is_handled() or view.dtype != parent.dtype:
        return
    old, new = ([n for n in x._sizes() if np.any(n != 1)] for x in (parent, view))
    if len(old) == len(new) and all(map(same_size, old, new)):  # Any strides allow that.
        return
    if part := view._layout.memo(
        ("unviewable", strides.signature(view)), lambda: _unviewable(view)
    ):
        message = (
            "view size is not compatible with input tensor's size and stride (at least one "
            "dimension spans across two contiguous subspaces). Use .reshape(...) instead."
        )
        raise_in(part, RuntimeError(message))
        go_on(lanes)


def _unviewable(view: MaskedBatch) -> Lanes:
    with private.unobserved():
        lanes, sizes, failing = view._lanes, view._sizes(), []
    for at, lane in enumerate(lanes.singles()):
        shape = [size if isinstance(size, int) else int(size[at]) for size in sizes]
        failing += known(strides.ask(functools.partial(_fails, shape), [view._origin.parent], lane))
    return lanes.where(np.array(failing, np.bool_))


def _fails(shape: list[int], x: Tensor) -> bool:
    try:
        x.view(shape)
    except RuntimeError:
        return True
    return False


def aliasing_lanes(view: MaskedBatch, lanes: Lanes) -> Lanes | None:
    """The examples for which a view really shares its parent's memory."""
    lanes = lanes & view._lanes
    if view._origin is None or not lanes:
        return None
    if view._origin.func not in MAY_COPY:
        return lanes
    sharing, unknown = _sharing(view)
    if unknown & lanes:
        raise refusal(
            f"This write depends on whether {op_name(view._origin.func)} gave a view or a copy, "
            "and so on strides that Matchbox cannot work out here. Before that op, call "
            ".clone(memory_format=torch.contiguous_format), or use no in-place op."
        )
    return lanes & sharing


def _sharing(view: MaskedBatch) -> tuple[Lanes, Lanes]:
    """The examples for which an op of `MAY_COPY` gave a view, and those for which it may have."""
    origin, lanes = view._origin, view._lanes
    if "memory_format" not in origin.kwargs and strides.is_contiguous(origin.parent):
        return lanes, lanes - lanes
    if "_sharing" not in vars(view):

        def ask() -> tuple[Lanes, ...]:
            answers = strides.ask(_share, [view, origin.parent], lanes)
            flags = [[answer is wanted for answer in answers] for wanted in (True, None)]
            return tuple(lanes.where(np.array(own, np.bool_)) for own in flags)

        vars(view)["_sharing"] = view._layout.memo(("sharing", strides.signature(view)), ask)
    return vars(view)["_sharing"]  # type: ignore[no-any-return]


def _share(a: Tensor, b: Tensor) -> bool:
    return private.storage_id(a) == private.storage_id(b)


def first_unshared(x: MaskedBatch) -> MaskedBatch | None:
    """`x` or the nearest batch above it whose parent no write to `x` has to reach."""
    origins = [x._origin]
    while (origin := getattr(origins[-1].parent, "_origin", None)) is not None:
        origins.append(origin)
    # The attribute and the argument are two references. A third can see the write.
    seen = [at for at, origin in enumerate(origins) if sys.getrefcount(origin.parent) > 2]
    odd = [at for at, origin in enumerate(origins) if not _is_plain_view(origin.func)]
    for at, view in enumerate([x, *(origin.parent for origin in origins[:-1])]):
        func = view._origin.func
        if at > max(seen, default=-1) and (at > max(odd, default=-1) or func is Tensor.contiguous):
            return view
        if func in MAY_COPY and not any(_sharing(view)):
            return view
    return None


def _is_plain_view(func: Any) -> bool:
    return func is Tensor.to or (func in VIEWS and func not in OVERLAPPING)


def may_be_identical(a: Any, b: Any) -> bool:
    """Whether two batches may be one tensor in the loop, as `x.contiguous()` may be `x`."""
    return type(a) is MaskedBatch and _source(a) is _source(b)


def _source(x: Any) -> Any:
    while type(x) is MaskedBatch and x._origin is not None and x._origin.func in _MAY_RETURN:
        x = x._origin.parent
    return x


def identical(a: MaskedBatch, b: MaskedBatch, lanes: Lanes) -> list[bool]:
    """For each example, whether they are."""
    return known(strides.ask(lambda a, b, _: a is b, [a, b, _source(a)], lanes))


def known(answers: list[bool | None]) -> list[bool]:
    if None in answers:
        raise refusal(
            "The answer depends on strides that Matchbox cannot work out here. Do without it, or "
            "first call .clone(memory_format=torch.contiguous_format)."
        )
    return answers  # type: ignore[return-value]


@rule("is_contiguous")
def is_contiguous(x: MaskedBatch, **options: Any) -> Any:
    if not options and strides.is_contiguous(x):
        return True
    lanes = lanes_for(x)
    return number(known(strides.ask(lambda x: x.is_contiguous(**options), [x], lanes)), lanes)


WIDE.add(Tensor.is_contiguous)
