"""Watch the ops of a decorated call that have no batch among their arguments."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from matchbox import aliases, births, private
from matchbox.lanes import ACTIVE, Lanes
from matchbox.masked import MaskedBatch
from matchbox.packing import shared
from matchbox.rules import plain, writes
from matchbox.rules.dispatch import dispatch
from matchbox.rules.draws import is_random
from matchbox.rules.table import VIEWS, op_name
from matchbox.values import PerExample, find, leaves


class PerExampleMode(TorchFunctionMode):
    """Under `@batch`, sees the ops that have no batch as an argument of their own.

    They may hold a per-example size, draw random numbers, or write to a plain tensor.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        for arg in args:
            if type(arg) is MaskedBatch:
                return dispatch(func, args, kwargs)
        if func.__name__ == "__get__" and func not in VIEWS and not isinstance(args[0], PerExample):
            return func(*args)
        lanes, state = ACTIVE.get(), births.PLAIN.get()
        if find((args, kwargs)) is not None:
            return dispatch(func, args, kwargs)
        if lanes is None or state is None:
            return func(*args, **kwargs)
        written = writes.targets(func, args, kwargs)
        if is_random(func, args, kwargs):
            if args and isinstance(args[0], Tensor) and not written:
                args = (shared(args[0], lanes), *args[1:])
            return dispatch(func, args, kwargs)
        if written and not plain.can_write(written, op_name(func), state, lanes):
            return dispatch(func, args, kwargs)
        result = func(*args, **kwargs)
        if not written:
            _record(state, result, func, args, kwargs, lanes)
        return result


def _record(
    state: births.Plain, result: Any, func: Any, args: Any, kwargs: Any, lanes: Lanes
) -> None:
    """Note the plain tensors that an op made, and those that are views of such tensors."""
    if type(result) is not Tensor and not isinstance(result, (tuple, list)):
        return
    inputs = [private.storage_id(x) for x in leaves((args, kwargs)) if isinstance(x, Tensor)]
    for item, tensor in [(None, result)] if type(result) is Tensor else enumerate(result):
        if type(tensor) is not Tensor or state.made(tensor):
            continue
        storage = private.storage_id(tensor)
        if storage not in inputs:
            state.record(tensor, lanes)
            state.storages[storage] = lanes
        elif args and state.made(args[0]) and storage == inputs[0]:
            (rest, named), grad = aliases.frozen((args[1:], kwargs)), torch.is_grad_enabled()
            state.record(tensor, lanes, births.Origin(args[0], func, rest, named, item, grad))
