"""The way into a decorated call and out of it, and which functions are rewritten within."""

import contextlib
import functools
import inspect
import logging
import os
import sys
import threading
from collections.abc import Callable
from contextvars import ContextVar, copy_context
from types import CellType, FunctionType
from typing import Any

import torch

from matchbox import aliases, flow, private, tracebacks
from matchbox.arguments import Opaque, first_batch
from matchbox.errors import BatchError, from_user, is_library, refusal
from matchbox.lanes import ACTIVE, CATCHER, RESUME, Lanes, diverged
from matchbox.masked import MaskedBatch
from matchbox.rewrite import Unsupported, rewritten
from matchbox.rules.fallback import per_example
from matchbox.rules.mode import PerExampleMode
from matchbox.values import find, lanes_for

# `Sequential` is the one part of PyTorch whose job is to call the user's modules.
_SEQUENTIAL = torch.nn.Sequential.forward
# These branch on sizes and build shapes from them, in Python.
_DISTRIBUTIONS = os.path.dirname(torch.distributions.__file__) + os.sep
# The wrappers that context managers make as decorators. They only call what they wrap.
_MANAGED = {
    id(manager(lambda: None).__code__)
    for manager in (
        torch.enable_grad(),
        functools.partial(torch.amp.autocast_mode.autocast_decorator, None),
        contextlib.ContextDecorator(),
    )
}
# `vmap`, `grad`, `jacrev` and the like wrap tensors in a way that no subclass sees.
_TRANSFORMS = {inspect.getfile(inspect.unwrap(f)) for f in (torch.vmap, torch.func.jacrev)}
# With these, asyncio copies the context for code that runs after the call has ended.
_SCHEDULERS = {"create_task", "ensure_future", "gather", "call_soon", "call_later", "call_at"}
_LOGGERS = {
    id(getattr(owner, name).__code__)
    for owner in (logging, logging.Logger, logging.LoggerAdapter)
    for name in ("debug", "info", "warning", "error", "exception", "critical", "log")
}
_BUILDERS = (vars(MaskedBatch)["fromlist"].__func__, MaskedBatch.__init__)


class _Call:
    """An outermost call. A copy of the context may reach another thread, or outlive the call."""

    def __init__(self) -> None:
        self.thread: int | None = threading.get_ident()
        self.state: aliases.Plain | None = None


_CALL: ContextVar[_Call | None] = ContextVar("matchbox.call", default=None)
_STATE: tuple[ContextVar[Any], ...] = (aliases.PLAIN, ACTIVE, CATCHER, RESUME, _CALL)


def wrap(target: Callable[..., Any]) -> Any:
    """A function that runs `target` for each example if it is given a batch, else unchanged."""
    opaque = Opaque()

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        try:
            for value in (*args, *kwargs.values()) if kwargs else args:
                if type(value) not in opaque and not (
                    type(value) in (tuple, list) and opaque.issuperset(map(type, value))
                ):
                    break
            else:
                if aliases.PLAIN.get() is None:
                    return target(*args, **kwargs)
            run = _route(target, [*args, *kwargs.values()], opaque)
            return run(*args, **kwargs)
        except BaseException as error:
            if aliases.PLAIN.get() is None:
                _annotate(error, target, [*args, *kwargs.values()])
            raise

    return wrapper


_WRAPPER = wrap(len).__code__
_TARGET = _WRAPPER.co_freevars.index("target")


def target_of(function: Any) -> Any:
    """What `wrap` was given, or None if it did not make this function."""
    if type(function) is FunctionType and function.__code__ is _WRAPPER:
        return (function.__closure__ or ())[_TARGET].cell_contents
    return None


def _route(target: Any, values: list[Any], opaque: Opaque) -> Any:
    state, lanes, call = aliases.PLAIN.get(), ACTIVE.get(), _CALL.get()
    if state is not None and call is not None and call.state is state:
        if call.thread is None:
            _forget()
            state = lanes = None
        elif call.thread != threading.get_ident() and lanes is not None:
            return functools.partial(_enter, target, lanes)  # Each thread has its own modes.
    if state is not None and lanes is not None:
        return _inside(target)
    found = first_batch(values, opaque)
    if found is None:
        return target
    lanes = lanes_for(found)
    if not lanes:
        raise refusal(
            f"{_name(target)} was given an empty batch, so there is no path to follow. "
            "Skip batches whose batch_size is 0."
        )
    return functools.partial(_enter, target, lanes)


def _enter(target: Any, lanes: Lanes, /, *args: Any, **kwargs: Any) -> Any:
    if type(target) is FunctionType and not is_library(target.__code__.co_filename):
        required(rewritten, target)
    saved, call = [variable.get() for variable in _STATE], _Call()
    grad, watched = torch.is_grad_enabled(), private.mode_is_on(PerExampleMode)
    try:
        token = _CALL.set(call)
        with flow.scope(lanes, convert):
            call.state = aliases.PLAIN.get()
            call.state.given = args, kwargs  # type: ignore[union-attr]
            result = flow.export(_inside(target)(*args, **kwargs))
        _CALL.reset(token)
        return result
    except BaseException as error:
        if tracebacks.was_interrupted(error):  # It may have struck within the code that tidies up.
            tracebacks.release_frames(error)
            while not watched and private.mode_is_on(PerExampleMode):
                PerExampleMode().__exit__(None, None, None)  # type: ignore[no-untyped-call]
            torch.set_grad_enabled(grad)
        for variable, value in zip(_STATE, saved, strict=True):
            variable.set(value)
        if isinstance(error, RecursionError):
            tracebacks.add_note(
                error,
                "Under @matchbox.batch, each call takes 3 to 8 of the "
                f"{sys.getrecursionlimit()} frames that Python allows. Use a loop, or raise the "
                "limit with sys.setrecursionlimit.",
            )
        raise
    finally:
        call.thread = None


def _forget() -> None:
    for variable in _STATE:
        variable.set(None)


def _name(target: Any) -> str:
    return getattr(target, "__qualname__", type(target).__name__)


def _annotate(error: BaseException, target: Any, values: list[Any]) -> None:
    if isinstance(error, BatchError) and first_batch(values, Opaque()) is None:
        tracebacks.add_note(
            error,
            f"{_name(target)} has @matchbox.batch, but was given no batch, so it ran as plain "
            "Python. If it reads one from self, a closure or another object, pass that batch as "
            "an argument too.",
        )
    if not isinstance(error, RecursionError) or _has_room():
        tracebacks.hide_frames(error)


def _has_room(frames: int = 20) -> bool:
    try:
        return not frames or _has_room(frames - 1)
    except RecursionError:
        return False


def required(make: Callable[[FunctionType], Any], function: FunctionType) -> Any:
    """`make(function)`, with the rewriter's refusal as the user should see it."""
    try:
        return make(function)
    except Unsupported as error:
        raise BatchError(f"{function.__code__.co_filename}:{error.line}: {error}") from None


def _inside(target: Any) -> Callable[..., Any]:
    if type(target) is FunctionType:
        return convert(target)
    return functools.partial(flow.call, target)


def is_rewritable(function: FunctionType) -> bool:
    filename = function.__code__.co_filename
    return (
        not is_library(filename) or function is _SEQUENTIAL or filename.startswith(_DISTRIBUTIONS)
    )


def convert(function: FunctionType) -> Callable[..., Any]:
    """The batched form of a function that is called under `batch`."""
    code = function.__code__
    if code is _WRAPPER and ACTIVE.get() is not None:
        return _inside(target_of(function))
    if is_rewritable(function):
        try:
            return rewritten(function, CATCHER.get() is not None)
        except Unsupported:
            return function  # As plain Python, it raises if it needs one value and meets several.
    if id(code) in _MANAGED and not is_lazy(function):
        return around(function, _inside(function.__dict__["__wrapped__"]))
    if code.co_filename in _TRANSFORMS:
        return functools.partial(_transformed, function)
    if id(code) in _LOGGERS:
        return functools.partial(from_user, function)
    if function in _BUILDERS and diverged():
        return functools.partial(_build, function)
    if code.co_name in _SCHEDULERS and function.__module__.startswith("asyncio."):
        context = copy_context()
        context.run(_forget)
        return functools.partial(context.run, function)
    if code.co_name == "set_trace" and function.__qualname__ == "set_trace":
        return tracebacks.set_trace
    return function


def _transformed(function: FunctionType, /, *args: Any, **kwargs: Any) -> Any:
    if find((args, kwargs)) is None:
        return function(*args, **kwargs)
    return per_example(function, args, kwargs, flow.active(), "it is a transform of torch.func")


def _build(builder: FunctionType, first: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A new batch of the running one's size would be taken for it, and lose examples with it."""
    result = builder(first, *args, **kwargs)
    if (first if result is None else result).batch_size == flow.active().total:
        raise refusal(
            "Only some examples get here, so a new batch cannot be made. Make it outside the "
            "decorated call."
        )
    return result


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
