"""The definition of every op on a batch: run it on each example."""

import itertools
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from matchbox import private
from matchbox.diagnostics import report
from matchbox.dispatch import by_shape
from matchbox.errors import RUN_ALONE, refusal, user_line
from matchbox.masked import MaskedBatch, pack
from matchbox.merge import merge
from matchbox.mutation import copies
from matchbox.mutation.writes import resize, targets, write
from matchbox.rules.table import op_name
from matchbox.state.lanes import Lanes, running
from matchbox.state.raising import abandon_one, go_on, in_parts
from matchbox.state.speculation import forbid
from matchbox.tracking import aliases, strides, twins
from matchbox.values.base import PerExample, leaves, pick, rebuild, substitute, unpack
from matchbox.values.grouped import Grouped
from matchbox.values.lists import UnevenList

# These are about a tensor's identity or memory, and the examples here are temporary copies.
_NO_MEANING = {"register_post_accumulate_grad_hook", "data_ptr", "__set__"}
_NO_MEANING |= {"untyped_storage", "storage", "share_memory_", "set_", "detach_", "__dlpack__"}
_NO_MEANING |= {"as_strided", "as_strided_", "stride", "storage_offset", "__delete__", "resize_"}


def refuse_collective(func: Any) -> None:
    """Raise if a function or an `autograd.Function` talks to other ranks."""
    home = getattr(func, "__module__", None) or ""  # That of an operator has its namespace.
    if home.startswith("torch.") and ("c10d" in home or home.startswith("torch.distributed.nn.")):
        raise refusal(
            f"{func.__name__} would run once for each example, and the ranks' examples do not "
            "pair up. Give it a plain tensor, such as x.batch_sum()."
        )


def fall_back(func: Any, args: tuple[Any, ...], kwargs: Any, lanes: Lanes, reason: str) -> Any:
    """Run an op that writes to no argument: on all examples of one shape at once, if it can."""
    refuse_collective(func)
    start = time.perf_counter()
    if not lanes or (result := by_shape.run(func, args, kwargs, lanes)) is None:
        return per_example(func, args, kwargs, lanes, reason)
    report.record(op_name(func), reason, time.perf_counter() - start, each="shape")
    return result


def per_example(func: Any, args: tuple[Any, ...], kwargs: Any, lanes: Lanes, reason: str) -> Any:
    name = op_name(func)
    if getattr(func, "__name__", None) in _NO_MEANING:
        raise refusal(
            f"{name} depends on a tensor's identity or memory, which examples in a batch do not "
            f"have. Use it on the plain tensors that the batch was built from. {RUN_ALONE}"
        )
    if not lanes:
        raise refusal(f"{name} needs an example, but the batch is empty. Skip empty batches.")
    forbid(f"runs {name} once for each example")
    start = time.perf_counter()
    inputs = {id(x): x for x in leaves((args, kwargs)) if isinstance(x, PerExample)}
    batches = {key: x for key, x in inputs.items() if isinstance(x, MaskedBatch)}
    with private.unobserved():
        columns = {key: unpack(x, lanes) for key, x in inputs.items()}
        for key in batches:
            columns[key] = [x.clone(memory_format=torch.contiguous_format) for x in columns[key]]
        before = {key: private.version(columns[key][0]) for key in batches}
        results = []
        for index, lane in enumerate(lanes.ids.tolist()):
            own_args, own_kwargs = pick((args, kwargs), columns, index)
            try:
                with running(None):
                    results.append(func(*own_args, **own_kwargs))
            except Exception as error:
                shapes = [tuple(x.shape) for x in leaves(own_args) if isinstance(x, Tensor)]
                error.add_note(f"In {name} on example {lane}, shapes {shapes}, at {user_line()}.")
                if not abandon_one(error, lanes, index):
                    raise
    if len(results) < lanes.count:  # Some examples wait for a handler. Start afresh without them.
        left = go_on(lanes)
        return per_example(func, args, kwargs, left, reason)
    report.record(name, reason, time.perf_counter() - start)
    declared = {id(x) for x in targets(func, args, kwargs)}
    for key, x in batches.items():
        if key in declared and "out" in kwargs and _is_resized(x, columns[key], lanes):
            resize(x, columns[key], lanes)
        elif key in declared or any(private.version(e) != before[key] for e in columns[key]):
            write(x, pack(columns[key], lanes, x._axes if columns[key][0].dim() == x.dim() else ()))
    for key, x in batches.items():
        if all(result is own for result, own in zip(results, columns[key], strict=True)):
            return x
    with private.unobserved():
        merged = _combine(results, lanes)
        _link(merged, lanes, results, columns, func, args, kwargs)
        if func is Tensor.numpy and id(args[0]) in batches:
            for array, lane in zip(results, lanes.singles(), strict=True):
                twins.link_array(array, args[0], lane.bits)
    return merged


def _is_resized(x: MaskedBatch, examples: list[Tensor], lanes: Lanes) -> bool:
    with private.unobserved():
        return any(a.shape != b.shape for a, b in zip(unpack(x, lanes), examples, strict=True))


def _combine(results: list[Any], lanes: Lanes) -> Any:
    first = results[0]
    if all(isinstance(x, Tensor) and x.layout is torch.strided for x in results):
        kinds = [(x.dim(), x.dtype, x.device) for x in results]
        parts = []
        for kind in dict.fromkeys(kinds):
            part = lanes.where(np.array([own == kind for own in kinds]))
            alike = [x for x, own in zip(results, kinds, strict=True) if own == kind]
            parts.append((part, pack(list(map(_with_dense_gradient, alike)), part)))
        return merge(parts)
    if isinstance(first, (tuple, list)) and all(type(x) is type(first) for x in results):
        lengths = np.array([len(x) for x in results])
        entries = []
        for index in range(lengths.max()):
            part = lanes.where(lengths > index)
            entries.append((part, _combine([x[index] for x in results if len(x) > index], part)))
        if lengths.min() == lengths.max():
            return rebuild(first, [value for _, value in entries])
        return UnevenList(entries, lanes)._as(tuple if isinstance(first, tuple) else list)
    return merge(list(zip(lanes.singles(), results, strict=True)))


def _with_dense_gradient(x: Tensor) -> Tensor:
    """Packed gradients have odd strides, which some kernels, such as BatchNorm's, misread."""
    return x.reshape(-1).view(x.shape) if x.requires_grad and x.dim() > 2 else x


def _link(
    merged: Any, lanes: Lanes, results: list[Any], columns: dict[int, list[Any]], *call: Any
) -> None:
    """Mark the outputs that were views of an argument."""
    func, args, kwargs = call
    if isinstance(merged, Grouped):  # The ranks differ, as after `squeeze()`.
        for part, value in merged._groups:
            own = lanes.positions(part).tolist()
            some = {key: [column[i] for i in own] for key, column in columns.items()}
            _link(value, part, [results[i] for i in own], some, *call)
        return
    outputs: list[tuple[Any, list[Any], int | None]] = [(merged, results, None)]
    if isinstance(merged, (tuple, list)):
        items = (
            [value for _, value in merged._entries] if isinstance(merged, UnevenList) else merged
        )
        outputs = [
            (item, [result[index] if index < len(result) else None for result in results], index)
            for index, item in enumerate(items)
            if isinstance(item, MaskedBatch)
        ]
    tensors = [x for x in leaves((args, kwargs)) if isinstance(x, Tensor)]
    for output, own, index in outputs:
        for source in tensors if isinstance(output, MaskedBatch) else ():
            if not any(map(_shares, own, columns.get(id(source)) or itertools.repeat(source))):
                continue
            if args and source is args[0]:
                rest = aliases.frozen(args[1:])
                aliases.link_view(output, func, (source, *rest), aliases.frozen(kwargs), index)
            else:
                aliases.link_view(output, _through(source, *call), (source,), {}, index)
            break
        else:
            if isinstance(output, MaskedBatch) and copies.has_permuted(args, kwargs):
                copies.note_output(output, func, args, kwargs, index)
            elif isinstance(output, MaskedBatch):
                strides.note_examples(output, [x for x in own if x is not None])


def _shares(result: Any, source: Any) -> bool:
    both = isinstance(result, Tensor) and isinstance(source, Tensor)
    return both and private.storage_id(result) == private.storage_id(source)


def _through(source: Tensor, func: Any, args: tuple[Any, ...], kwargs: Any) -> Any:
    """The call as a function of `source`, which is not its first argument."""

    def view(parent: Tensor) -> Any:
        own_args, own_kwargs = _replace((args, kwargs), source, parent)
        return func(*own_args, **own_kwargs)

    view.__name__ = op_name(func)
    return view


def per_group(call: Callable[..., Any], value: Any, grouped: Grouped, lanes: Lanes) -> Any:
    """Run `call(value)` once for each group of `varied`, which is somewhere inside `value`."""
    groups = grouped._within(lanes)
    report.record_split(len(groups))
    calls = [(part, partial(call, _replace(value, grouped, own))) for part, own in groups]
    return merge(in_parts(calls, lanes))


def _replace(value: Any, old: Any, new: Any) -> Any:
    return substitute(value, lambda leaf: new if leaf is old else leaf)
