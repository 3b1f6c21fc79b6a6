"""Watch the ops of a call that have no batch among their arguments."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from matchbox import private
from matchbox.dispatch.autograd import shared_gradients
from matchbox.dispatch.router import dispatch
from matchbox.masked import MaskedBatch
from matchbox.masked.packing import shared
from matchbox.mutation import plain, writes
from matchbox.outside import seeds
from matchbox.rules.create.draws import is_random
from matchbox.rules.table import VIEWS, op_name
from matchbox.state.call import CALL
from matchbox.state.lanes import ACTIVE, Lanes, running
from matchbox.tracking import aliases, ownership, provenance, strides
from matchbox.values.base import PerExample, find, leaves
from matchbox.values.number import Number

_NONE = frozenset[int]()
_GRAD: Any = Tensor.grad
_DEEP_COPY = Tensor.__deepcopy__


class PerExampleMode(TorchFunctionMode):
    """Under `@batch`, sees the ops that have no batch as an argument of their own.

    They may hold a per-example size, draw random numbers, or write to a plain tensor.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        for arg in args:
            if type(arg) is MaskedBatch or type(arg) is Number:
                return dispatch(func, args, kwargs)
        if func.__name__ == "__get__" and func not in VIEWS and not isinstance(args[0], PerExample):
            return plain.gradient(args[0]) if func.__self__ is _GRAD else func(*args)
        # The memo of a deep copy is no operand, though it may hold batches.
        if func is not _DEEP_COPY and find((args, kwargs)) is not None:
            return dispatch(func, args, kwargs)
        lanes, scope = ACTIVE.get(), CALL.get().scope
        if lanes is None or scope is None:
            return func(*args, **kwargs)
        if not is_random(func, args, kwargs):
            return run_plain(func, args, kwargs, scope, lanes)
        generator = kwargs.get("generator") or torch.default_generator
        if seeds.is_seeded(generator):
            return seeds.draw(generator, lambda: run_plain(func, args, kwargs, scope, lanes))
        return draw(func, args, kwargs, lanes)


def draw(func: Any, args: Any, kwargs: Any, lanes: Lanes) -> Any:
    if args and isinstance(args[0], Tensor) and not writes.targets(func, args, kwargs):
        first = strides.inherit(shared(args[0], lanes), [(lanes, args[0])])
        provenance.mark(first, provenance.sources_of(args[0]))
        args = (first, *args[1:])
    return dispatch(func, args, kwargs)


def run_plain(func: Any, args: Any, kwargs: Any, scope: ownership.Scope, lanes: Lanes) -> Any:
    written = writes.targets(func, args, kwargs)
    if written and not plain.can_write(written, op_name(func), scope, lanes):
        with running(lanes) if ACTIVE.get() is None else private.NO_CHANGE:
            return dispatch(func, args, kwargs)
    if func.__name__ in plain.SETTINGS:
        plain.check_setting(func, args, kwargs, scope, lanes)
        if func is Tensor.register_hook and shared_gradients.sharers():
            args = args[0], shared_gradients.hook_for(args[0], args[1])
    result = func(*args, **kwargs)
    if not written:
        _record(scope, result, func, args[:1] if func is _DEEP_COPY else args, kwargs, lanes)
    return result


def _record(
    scope: ownership.Scope, result: Any, func: Any, args: Any, kwargs: Any, lanes: Lanes
) -> None:
    """Note the plain tensors that an op made, and those that are views of such tensors."""
    if type(result) is not Tensor and not isinstance(result, (tuple, list)):
        return
    inputs = [private.storage_id(x) for x in leaves((args, kwargs)) if isinstance(x, Tensor)]
    for item, tensor in [(None, result)] if type(result) is Tensor else enumerate(result):
        if type(tensor) is not Tensor or scope.made(tensor):
            continue
        storage = private.storage_id(tensor)
        if storage not in inputs:
            scope.record(tensor, lanes)
            scope.storages[storage] = lanes
            scope.sources[storage] = _NONE.union(*(scope.sources.get(x, (x,)) for x in inputs))
        elif args and scope.made(args[0]) and storage == inputs[0]:
            (rest, named), grad = aliases.frozen((args[1:], kwargs)), torch.is_grad_enabled()
            scope.record(tensor, lanes, ownership.Origin(args[0], func, rest, named, item, grad))
        elif lanes.count < lanes.total and args and tensor is not args[0]:
            ownership.note_object(tensor)  # Its memory is shared, but not its flags and hooks.
