"""What runs in place of a function that is written in Python, when rewritten code calls it.

One table has the answer for each code object, so a call pays for none of the special cases.
"""

import contextlib
import contextvars
import functools
import heapq
import inspect
import json
import logging
import queue
import weakref
from collections.abc import Callable, MutableMapping, MutableSequence
from functools import partial
from types import CellType, FunctionType
from typing import Any

import torch
import torch.utils.checkpoint
from torch import nn

from matchbox import private, upcalls
from matchbox.diagnostics import tracebacks
from matchbox.dispatch.autograd import clearing
from matchbox.dispatch.fallback import per_example
from matchbox.errors import from_user, is_library, refusal
from matchbox.flow import modes, text
from matchbox.flow.arrays import call_numpy, is_numpy
from matchbox.flow.containers import TRACKED
from matchbox.flow.effects import MUTATORS
from matchbox.flow.generators import call_generator
from matchbox.flow.native import call_native
from matchbox.flow.paths import active
from matchbox.flow.per_group import by_group, owners, shared_change
from matchbox.flow.streams import Stream, listed
from matchbox.masked import MaskedBatch
from matchbox.outside import seeds
from matchbox.state.lanes import deferred, diverged, leave_call, running
from matchbox.values.base import find, narrow, unpack
from matchbox.values.number import Number

Form = Callable[[Any], Callable[..., Any]]  # From a function to what runs in its place.

# By the id of the code, which is slow to hash. With None, the function runs as it is.
_FORMS: dict[int, Form | None] = {}
# `Sequential` is the one part of PyTorch whose job is to call the user's modules.
_SEQUENTIAL = nn.Sequential.forward
_CHECKPOINT = torch.utils.checkpoint.checkpoint
# `vmap`, `grad`, `jacrev` and the like wrap tensors in a way that no subclass sees.
_TRANSFORMS = {inspect.getfile(inspect.unwrap(f)) for f in (torch.vmap, torch.func.jacrev)}
# With these, asyncio copies the context for code that runs after the call has ended.
_SCHEDULERS = {"create_task", "ensure_future", "gather", "call_soon", "call_later", "call_at"}
# These are written in Python, but in a library, so their methods are not rewritten.
_LIBRARY_CONTAINERS = (
    MutableMapping,
    MutableSequence,
    queue.Queue,
    nn.ModuleList,
    nn.ModuleDict,
    nn.Sequential,
    contextlib.ExitStack,
)
_EDITS = MUTATORS | {"put", "put_nowait", "get_nowait", "enter_context", "callback", "push"}


def convert(function: FunctionType) -> Callable[..., Any]:
    """What a call of `function` runs under `batch`."""
    form = _FORMS.get(id(function.__code__), _learn)
    return function if form is None else form(function)


def register(form: Form | None, *functions: Any) -> None:
    """Give a form to these functions, and to all others that have their code."""
    for function in functions:
        code = function.__code__
        _FORMS[id(code)] = form
        weakref.finalize(code, _FORMS.pop, id(code), None)


def through(handler: Callable[..., Any]) -> Form:
    """The form that calls `handler` with the function, and then its arguments."""
    return partial(partial, handler)


def batched(target: Any) -> Callable[..., Any]:
    """`convert` for any callable."""
    return convert(target) if type(target) is FunctionType else partial(upcalls.call, target)


def is_rewritable(function: FunctionType) -> bool:
    if function is _SEQUENTIAL or not is_library(function.__code__.co_filename):
        return True
    # These branch on sizes and build shapes from them, in Python.
    return _home(function).startswith("torch.distributions.")


def _home(function: FunctionType) -> str:
    """The module that holds a function's code. A wrapper's `__module__` is another's."""
    return f"{function.__globals__.get('__name__')}."


def _learn(function: FunctionType) -> Callable[..., Any]:
    register(_family(function), function)
    return convert(function)


def _family(function: FunctionType) -> Form | None:
    """The form of a function that is not registered by name."""
    code, home = function.__code__, _home(function)
    if code.co_flags & inspect.CO_GENERATOR and not is_library(code.co_filename):
        return through(call_generator)
    if is_rewritable(function):
        return upcalls.rewritten
    if home.startswith(f"{private.DYNAMO}."):
        return _uncompiled
    if home.startswith("numpy."):
        return lambda own: partial(call_numpy, own) if is_numpy(own) else own
    if home == "statistics.":
        return through(_on_real_numbers)
    if home.startswith("torch.") and code.co_qualname in modes.SETTERS:
        return through(modes.seed)
    if code.co_filename in _TRANSFORMS:
        return through(_transform)
    if code.co_name in _SCHEDULERS and home.startswith("asyncio."):
        return _outside_the_call
    if code.co_qualname == "set_trace":
        return lambda _: tracebacks.set_trace
    return through(_edit) if code.co_name in _EDITS else None


def _uncompiled(function: FunctionType) -> Callable[..., Any]:
    """What `torch.compile` or `torch.compiler.disable` was given, so that it is rewritten."""
    if function.__qualname__ == "OptimizedModule.__call__":
        return partial(upcalls.call, nn.Module.__call__)
    return batched(function.__wrapped__) if hasattr(function, "__wrapped__") else function


def _outside_the_call(function: FunctionType) -> Callable[..., Any]:
    context = contextvars.copy_context()
    context.run(leave_call)
    return partial(context.run, function)


def _on_real_numbers(function: FunctionType, /, *args: Any, **kwargs: Any) -> Any:
    given = (listed(x) if isinstance(x, Stream) else x for x in args)
    return text.render(function, *given, **kwargs)


def _transform(function: FunctionType, /, *args: Any, **kwargs: Any) -> Any:
    if find((args, kwargs)) is None:
        return function(*args, **kwargs)
    return per_example(function, args, kwargs, active(), "it is a transform of torch.func")


def _edit(method: FunctionType, /, *args: Any, **kwargs: Any) -> Any:
    target = args[0] if args else None
    untracked = isinstance(target, _LIBRARY_CONTAINERS) and not isinstance(target, TRACKED)
    if untracked and owners(target):
        raise shared_change(f"call {method.__name__}() on", target)
    return method(*args, **kwargs)


def _build(builder: FunctionType, first: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A new batch of the running one's size would be taken for it, and lose examples with it."""
    result = builder(first, *args, **kwargs)
    if diverged() and (first if result is None else result).batch_size == active().total:
        raise refusal(
            "Only some examples get here, so a new batch cannot be made. Make it outside the "
            "decorated call."
        )
    return result


def _checkpoint(checkpoint: FunctionType, /, *args: Any, **kwargs: Any) -> Any:
    if checkpoint is not _CHECKPOINT:  # Its code is a wrapper's, which only keeps Dynamo away.
        return upcalls.call(checkpoint.__wrapped__, *args, **kwargs)  # type: ignore[attr-defined]
    seeds.forget()  # When it runs again, it must draw in the same way.
    args = (deferred(partial(upcalls.call, args[0]), active()), *args[1:]) if args else args
    return checkpoint(*args, **kwargs)


def _zero_grad(method: FunctionType, owner: Any, /, set_to_none: bool = True) -> None:
    """It looks at gradients only to clear them."""
    groups = (
        [{"params": owner.parameters()}] if isinstance(owner, nn.Module) else owner.param_groups
    )
    for group in groups:
        for tensor in group["params"]:
            clearing.clear(tensor, set_to_none)


def _train(method: FunctionType, module: nn.Module, mode: Any = True) -> Any:
    if isinstance(mode, Number):
        return by_group(lambda own: method(module, own), (mode,), mode)
    return method(module, mode)


def _set_grad_mode(method: FunctionType, manager: Any, mode: Any) -> None:
    if find(mode := narrow(mode, active())) is not None:
        raise refusal(
            "The grad mode would differ between examples, but all of them share it. Put a with "
            "statement in each branch of an if statement instead."
        )
    method(manager, mode)


def _initialise_lazy(method: FunctionType, /, *args: Any) -> None:
    """As in a loop, the first example that gets to a lazy module makes its weights for all."""
    first = unpack(args, active())[0]
    with running(None), private.unobserved():
        method(*first)


def _register_hook(method: FunctionType, module: Any, /, *args: Any, **kwargs: Any) -> Any:
    if owners(module):
        raise shared_change(f"call {method.__name__}() on", module)
    return method(module, *args, **kwargs)


def _single_dispatch(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not args:
        return function(**kwargs)  # Python's own complaint.
    call = upcalls.call
    return call(call(function.dispatch, call(type, args[0])), *args, **kwargs)


def _managed(wrapper: Any) -> Any:
    """A context manager that is used as a decorator only calls what it wraps."""
    return wrapper if is_lazy(wrapper) else around(wrapper, batched(wrapper.__wrapped__))


def is_lazy(function: Any) -> bool:
    """Whether a function's body runs after its call has returned."""
    inner = inspect.unwrap(function)
    lazy = inspect.isgeneratorfunction(inner) or inspect.iscoroutinefunction(inner)
    return lazy or inspect.isasyncgenfunction(inner)


def around(wrapper: FunctionType, inner: Any) -> FunctionType:
    """A copy of a library's wrapper, such as `torch.no_grad()`'s, around another function."""
    old, cells = wrapper.__dict__["__wrapped__"], list(wrapper.__closure__ or ())
    for index, cell in enumerate(cells):
        with contextlib.suppress(ValueError):  # The cell is empty.
            cells[index] = CellType(inner) if cell.cell_contents is old else cell
    code, defaults = wrapper.__code__, wrapper.__defaults__
    copy = FunctionType(code, wrapper.__globals__, None, defaults, tuple(cells))
    copy.__kwdefaults__ = wrapper.__kwdefaults__
    return copy


register(through(call_native), torch.is_tensor, heapq.nlargest, heapq.nsmallest)
register(through(_on_real_numbers), json.dumps)
register(through(_edit), queue.Queue.get)
register(through(_build), MaskedBatch.fromlist, MaskedBatch.__init__)
register(through(_checkpoint), _CHECKPOINT)
register(through(_train), nn.Module.train)
register(through(_set_grad_mode), torch.set_grad_enabled.__init__)
register(through(_initialise_lazy), private.INITIALISE_LAZY)
register(through(_single_dispatch), functools.singledispatch(len))
register(_managed, torch.enable_grad()(lambda: None), contextlib.ContextDecorator()(len))
register(_managed, torch.amp.autocast_mode.autocast_decorator(None, len))  # type: ignore[no-untyped-call]
register(through(_zero_grad), nn.Module.zero_grad, inspect.unwrap(torch.optim.Optimizer.zero_grad))
for _name in ("forward", "forward_pre", "full_backward", "full_backward_pre"):
    register(through(_register_hook), getattr(nn.Module, f"register_{_name}_hook"))
for _owner in (logging, logging.Logger, logging.LoggerAdapter):
    for _level in ("debug", "info", "warning", "error", "exception", "critical", "log"):
        register(through(from_user), getattr(_owner, _level))
