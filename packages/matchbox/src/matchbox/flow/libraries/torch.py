"""The parts of PyTorch that are not ops, so that the dispatcher never sees them."""

import inspect
import time
from functools import partial
from types import FunctionType
from typing import Any

import numpy as np
import torch.utils.checkpoint
from torch import nn
from torch.autograd import functional

from matchbox import private, upcalls
from matchbox.diagnostics import report
from matchbox.dispatch.autograd import clearing
from matchbox.errors import refusal
from matchbox.flow.calls.alone import call_alone
from matchbox.flow.calls.foreign import reaches_batch
from matchbox.flow.calls.functions import batched
from matchbox.flow.calls.native import call_torch
from matchbox.flow.calls.tables import IN_C, IN_PYTHON, home
from matchbox.flow.containers.iterators import as_tuple, to_list
from matchbox.flow.containers.local import LocalDict, localize
from matchbox.flow.effects import unrewritten
from matchbox.flow.effects.sharing import bystanders, shared_change
from matchbox.flow.per_group import active, by_group
from matchbox.masked import MaskedBatch
from matchbox.outside import seeds
from matchbox.state.lanes import deferred, diverged, running
from matchbox.tracking import ownership
from matchbox.values.base import PerExample, find, leaves, narrow, unpack
from matchbox.values.columns import DECLINED
from matchbox.values.lists import UnevenList
from matchbox.values.number import Number, Shape

_CHECKPOINT = torch.utils.checkpoint.checkpoint
# `vmap`, `grad`, `jacrev` and the like wrap tensors in a way that no subclass sees.
_TRANSFORMS = [home(inspect.unwrap(function)) for function in (torch.vmap, torch.func.jacrev)]
# These only make the function that does the work.
_FACTORIES = {"vmap", "grad", "grad_and_value", "jacrev", "jacfwd", "hessian", "functionalize"}


_STACKS = (torch.nn.Transformer, torch.nn.TransformerEncoder, torch.nn.TransformerDecoder)
_HOOKS = ("forward", "forward_pre", "full_backward", "full_backward_pre")


@IN_C.function(torch.Tensor)
@IN_C.instance(type(torch.LongTensor))
def _legacy_constructor(func: Any, /, *args: Any, **kwargs: Any) -> Any:
    for value in leaves([arg for arg in args if not isinstance(arg, UnevenList)]):
        if isinstance(value, Number):  # These read the numbers in a list directly.
            return by_group(value, partial(upcalls.call, func, **kwargs), args)
    if any(isinstance(x, (torch.Tensor, np.ndarray)) for x in args):
        return DECLINED
    return ownership.note_tensor(call_torch(func, *args, **kwargs))  # No mode sees these.


@IN_C.instead_of(torch.Size)
def _size(sizes: Any = ()) -> Any:
    sizes = as_tuple(to_list(sizes))
    return Shape(sizes) if find(sizes) is not None else torch.Size(sizes)


@IN_PYTHON.function(torch.is_tensor)
def _is_tensor(func: Any, /, *args: Any, **kwargs: Any) -> Any:
    if args and isinstance(args[0], PerExample):
        return isinstance(args[0], MaskedBatch)
    return call_torch(func, *args, **kwargs)


@IN_PYTHON.module(f"{private.DYNAMO}.")
def _compiled(function: FunctionType, /, *args: Any, **kwargs: Any) -> Any:
    """Call what `torch.compile` or `torch.compiler.disable` was given, as a graph or rewritten."""
    if function.__qualname__ == "OptimizedModule.__call__":
        return upcalls.call(nn.Module.__call__, *args, **kwargs)
    if not hasattr(function, "__wrapped__"):
        return function(*args, **kwargs)
    inner = private.compiled_target(function.__wrapped__)
    compiler = upcalls.compiler(private.compiled_with(function), inner)
    return compiler(inner, args, kwargs, batched(inner))


@IN_PYTHON.module(*_TRANSFORMS)
def _transform(function: FunctionType, /, *args: Any, **kwargs: Any) -> Any:
    if function.__code__.co_qualname in _FACTORIES:
        return function(*args, **kwargs)
    return _for_each_example(function, args, kwargs)


def _for_each_example(transform: FunctionType, args: Any, kwargs: Any) -> Any:
    """The function that is transformed may hold batches too, as a closure does."""
    start = time.perf_counter()
    result = call_alone(transform, args, kwargs)
    report.record(transform.__name__, "it transforms a function", time.perf_counter() - start)
    return result


@IN_PYTHON.function(*(getattr(functional, name) for name in functional.__all__))
def _derivative(
    function: FunctionType, /, func: Any, inputs: Any, *args: Any, **kwargs: Any
) -> Any:
    """A product with a vector needs only `autograd.grad`. A whole matrix needs plain sizes."""
    is_product = function not in (functional.jacobian, functional.hessian)
    is_batched = is_product and all(isinstance(x, MaskedBatch) for x in leaves(inputs))
    if is_batched or not reaches_batch([func, inputs, args, kwargs]):
        return function(batched(func), inputs, *args, **kwargs)
    return _for_each_example(function, (func, inputs, *args), kwargs)


@IN_PYTHON.function(torch.autograd.grad)
def _grad(grad: FunctionType, /, outputs: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
    if type(inputs) is not LocalDict:
        return grad(outputs, inputs, *args, **kwargs)
    found = grad(outputs, list(inputs.values()), *args, **kwargs)  # It takes only a real dict.
    return localize(dict(zip(inputs, found, strict=True)))


@IN_PYTHON.function(vars(MaskedBatch)["fromlist"].__func__, MaskedBatch.__init__)
def _build_batch(builder: FunctionType, first: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Refuse to build a batch in a branch, if its size would make it pass for the running one."""
    result = builder(first, *args, **kwargs)
    if diverged() and (first if result is None else result).batch_size == active().total:
        raise refusal(
            "Only some examples get here, so a new batch cannot be made. Make it outside the "
            "decorated call."
        )
    return result


@IN_PYTHON.function(_CHECKPOINT)
def _checkpoint(checkpoint: FunctionType, /, *args: Any, **kwargs: Any) -> Any:
    if checkpoint is not _CHECKPOINT:  # Its code is a wrapper's, which only keeps Dynamo away.
        return upcalls.call(checkpoint.__wrapped__, *args, **kwargs)  # type: ignore[attr-defined]
    seeds.forget()  # When it runs again, it must draw in the same way.
    args = (deferred(partial(upcalls.call, args[0]), active()), *args[1:]) if args else args
    return checkpoint(*args, **kwargs)


@IN_PYTHON.function(nn.Module.zero_grad, inspect.unwrap(torch.optim.Optimizer.zero_grad))
def _zero_grad(method: FunctionType, owner: Any, /, set_to_none: bool = True) -> None:
    """Clear each gradient without reading it, as a read may be refused."""
    groups = (
        [{"params": owner.parameters()}] if isinstance(owner, nn.Module) else owner.param_groups
    )
    for group in groups:
        for tensor in group["params"]:
            clearing.clear(tensor, set_to_none)


@IN_PYTHON.function(nn.Module.train)
def _train(method: FunctionType, module: nn.Module, mode: Any = True) -> Any:
    if isinstance(mode, Number):
        return by_group(mode, lambda own: method(module, own))
    return method(module, mode)


@IN_PYTHON.function(torch.set_grad_enabled.__init__)
def _set_grad_mode(method: FunctionType, manager: Any, mode: Any) -> None:
    if find(mode := narrow(mode, active())) is not None:
        raise refusal(
            "The grad mode would differ between examples, but all of them share it. Put a with "
            "statement in each branch of an if statement instead."
        )
    method(manager, mode)


@IN_PYTHON.function(private.INITIALISE_LAZY)
def _initialise_lazy(method: FunctionType, /, *args: Any) -> None:
    """As in a loop, the first example that gets to a lazy module makes its weights for all."""
    first = unpack(args, active())[0]
    with running(None), private.unobserved():
        method(*first)


@IN_PYTHON.function(*(getattr(nn.Module, f"register_{kind}_hook") for kind in _HOOKS))
def _register_hook(method: FunctionType, module: Any, /, *args: Any, **kwargs: Any) -> Any:
    if bystanders(module):
        raise shared_change(f"call {method.__name__}() on", module)
    return method(module, *args, **kwargs)


@IN_PYTHON.function(nn.Module.apply, *(stack.forward for stack in _STACKS))
def _call_back(function: FunctionType, /, *args: Any, **kwargs: Any) -> Any:
    """A method of PyTorch's that calls the user's modules or functions as ordinary Python."""
    if not unrewritten.needs_watching():
        return function(*args, **kwargs)
    return unrewritten.run(function, args, kwargs, roots=[*args[0].modules()])
