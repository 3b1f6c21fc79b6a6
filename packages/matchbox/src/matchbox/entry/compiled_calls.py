"""Calls under `torch.compile` that are given a batch.

Such a call is first tried as a graph, which has no effects. If that fails, it runs as it would
without the compiler, and each module that it calls is tried in turn.
"""

import weakref
from collections.abc import Callable
from functools import partial
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from matchbox import private
from matchbox.diagnostics import report
from matchbox.entry.compiled_results import adopted, joined
from matchbox.entry.decorated_calls import enter
from matchbox.errors import is_library, user_line
from matchbox.flow.calls.modules import call_module
from matchbox.flow.containers.local import LOCAL
from matchbox.lowering.capture import Attempt, capturer
from matchbox.lowering.graphs import Lasting, Uncompiled
from matchbox.lowering.step import AS_IT_IS, STAND_IN
from matchbox.masked import MaskedBatch
from matchbox.outside import journal
from matchbox.rules.operands.broadcasting import sizes_of
from matchbox.rules.table import op_name
from matchbox.state.call import CALL, entered
from matchbox.state.lanes import ACTIVE, Lanes, running
from matchbox.tracking import strides
from matchbox.values.base import PerExample, lanes_for, leaves
from matchbox.values.lists import LocalList

_MOST_GRAPHS = 4  # For one batch.
_CONTAINERS = {tuple: tuple, list: list, LocalList: list, dict: dict, LOCAL[dict]: dict}
_BACKENDS: list["_Backend"] = []


class _History:
    """What is known of the calls of one function or module."""

    def __init__(self, capture: Any) -> None:
        self.capture = capture
        self.failures: dict[Any, str] = {}  # By the form of the arguments.
        self.shapes: dict[Any, list[list[int | None]]] = {}  # None where sizes have differed.

    def varying(self, tensors: list[Tensor]) -> tuple[list[Tensor], list[list[int]]]:
        """The tensors that need stand-ins, and the axes whose sizes differ or ever have."""
        now = [[s if type(s) is int else None for s in sizes_of(x)] for x in tensors]
        known = self.shapes.setdefault(tuple((x.dim(), x.dtype) for x in tensors), now)
        found, axes = [], []
        for x, old, new in zip(tensors, known, now, strict=True):
            old[:] = [a if a == b else None for a, b in zip(old, new, strict=True)]
            if type(x) is MaskedBatch or (None in old and x.is_contiguous()):
                found.append(x)
                axes.append([dim for dim, size in enumerate(old) if size is None])
        return found, axes


class _Backend:
    """The histories for one of the caller's backends. Modules of one build share their graphs."""

    def __init__(self, backend: Any) -> None:
        self.backend = backend
        self._capturers: dict[Any, Any] = {}
        self._histories: dict[Any, _History] = {}

    def history(self, code: Any, module: nn.Module | None) -> _History:
        key = id(code), id(module)
        if key not in self._histories:
            parts = [] if module is None else [*module.modules(), *module.parameters()]
            with private.unobserved():
                build = code, *(x.shape if type(x) is nn.Parameter else type(x) for x in parts)
            if build not in self._capturers:
                self._capturers[build] = capturer(self.backend, _BACKENDS.clear)
            self._histories[key] = _History(self._capturers[build])
            for owner in [code] if module is None else [code, module]:
                weakref.finalize(owner, self._histories.pop, key, None)
        return self._histories[key]


class _Failure(NamedTuple):
    reason: str
    remember: Callable[[], Any] = lambda: None


class Compiler(NamedTuple):
    """A `CallState`'s `compiler`. `root` was given to `torch.compile`, and `passed` has been tried.

    With no `backend`, nothing is tried.
    """

    backend: Any
    root: Any = None
    passed: Any = None

    def __call__(self, target: Any, args: Any, kwargs: Any, run: Callable[..., Any]) -> Any:
        """`target(*args, **kwargs)`, which `run` computes without the compiler."""
        result: Any = _Failure("")
        if self.backend is not None and self._is_worthwhile(target, args, kwargs):
            with entered(compiler=Compiler(None, passed=target)):
                if ACTIVE.get() is not None:
                    result = _serve(self.backend, target, run, args, kwargs)
                else:
                    serve = partial(_serve, self.backend, target, partial(call_module, target))
                    result = enter(serve, lanes_for((args, kwargs)), args, kwargs)
        if type(result) is not _Failure:
            return result
        if result.reason:
            report.record_uncompiled(_name(target, args), result.reason, user_line())
        with entered(compiler=Compiler(self.backend, passed=target)):
            out = run(*args, **kwargs)
        result.remember()  # Only now, since the fault may have been in this batch alone.
        return out

    def _is_worthwhile(self, target: Any, args: Any, kwargs: Any) -> bool:
        if target is call_module or private.compiled_with(target) is not None:
            return False  # Each leads here again.
        if target is self.root:
            return ACTIVE.get() is not None or _has_batch(args, kwargs)
        if isinstance(target, nn.Module) and next(target.children(), None) is None:
            code = getattr(target.forward, "__code__", None)
            if code is None or is_library(code.co_filename):
                return False  # One layer's rule is quicker than the way into a graph.
        return _has_batch(args, kwargs)


def _has_batch(args: Any, kwargs: Any) -> bool:
    return any(type(x) is MaskedBatch and bool(x._lanes) for x in leaves((args, kwargs)))


def _module_of(target: Any, args: Any) -> nn.Module | None:
    owners = (target, getattr(target, "__self__", None), *args[:1])
    return next((x for x in owners if issubclass(type(x), nn.Module)), None)


def _name(target: Any, args: Any) -> str:
    module = _module_of(target, args)
    is_forward = module is target or (
        module is not None and op_name(target) in ("method", "forward")
    )
    return (
        type(module).__name__ if is_forward else getattr(target, "__name__", type(target).__name__)
    )


@private.never_compiled
def _serve(backend: Any, target: Any, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """The call's result or a `_Failure`. Examples that no graph holds for are left to `run`."""
    lanes, given = lanes_for(None), list(leaves((args, kwargs)))
    tensors = list({id(x): x for x in given if type(x) in (MaskedBatch, Tensor)}.values())
    if reason := _obstacle(given, [x for x in tensors if type(x) is MaskedBatch], lanes):
        return _Failure(reason)
    known = next((own for own in _BACKENDS if own.backend == backend), None)
    if known is None:
        _BACKENDS.append(known := _Backend(backend))
    function = getattr(target, "__func__", target)
    module = _module_of(target, args)
    history = known.history(
        function.__code__ if type(function) is FunctionType else type(target), module
    )
    flags = [
        x if type(x) is bool else x._rank if type(x) is MaskedBatch else type(x) for x in given
    ]
    form = torch.is_grad_enabled(), getattr(module, "training", None) is True, *kwargs, *flags
    with private.unobserved():
        batches, axes = history.varying(tensors)
        columns = [
            _sizes(x, dim, lanes) for x, own in zip(batches, axes, strict=True) for dim in own
        ]
    sizes = np.array(columns, np.int64).reshape(len(columns), lanes.count).T
    # Dynamo takes a length for 2 or more.
    waiting: Any = (sizes > 1).all(1)
    failure = _Failure("some examples have a length of 0 or 1")
    parts: list[tuple[Lanes, Any]] = []
    while waiting.any():
        key = form, bool(parts)
        if key in history.failures or len(parts) == _MOST_GRAPHS:
            failure = _Failure(history.failures.get(key, "its lengths need too many graphs"))
            break
        own = lanes if waiting.all() else lanes.where(waiting)
        attempt = Attempt(batches, axes, sizes[waiting], own)
        try:
            result = _call(attempt, history.capture, target, args, kwargs)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            reason, lasts = _diagnosis(error)
            remember = partial(history.failures.update, {key: reason} if lasts else {})
            failure = _Failure(reason, remember)
            break
        parts.append((attempt.served, result))
        waiting[lanes.positions(attempt.served)] = False
    if not parts:
        return failure
    rest, state = lanes - Lanes.union(own for own, _ in parts), CALL.get()
    if (rest or parts[1:]) and (state.scope.seeded or (rest and state.catcher)):
        return _Failure("its examples need different graphs, in a try or after seeding")
    if rest or parts[1:]:
        journal.split(lanes, None)
    if rest:
        report.record_uncompiled(f"part of {_name(target, args)}", failure.reason, user_line())
        with running(rest):
            parts.append((rest, run(*args, **kwargs)))
        failure.remember()
    return joined(parts)


def _obstacle(given: list[Any], batches: list[MaskedBatch], lanes: Lanes) -> str | None:
    """Why no graph can be tried for these arguments, or at this point of the program."""
    if any(issubclass(type(x), PerExample) and type(x) is not MaskedBatch for x in given):
        return "it is given a per-example value that is not a tensor"
    if not batches:
        return "no batch is among its arguments, or in a tuple, list or dict among them"
    if any(x._lanes.cohort is lanes.cohort and lanes - x._lanes for x in batches):
        return "some examples lack one of its arguments"
    if any(map(strides.is_permuted, batches)):
        return "it is given a transposed batch. Pass x.contiguous()"
    families = [key for x in batches for key in {id(own[0]) for own in x._twins or ()}]
    if len(set(families)) < len(families):
        return "two of its arguments are one tensor for some examples"
    if any(name[0] != "_" for x in batches for name in vars(x)):
        return "it is given a batch with attributes"
    # A checkpoint must run the same ops, and draw the same numbers, when it runs again.
    if CALL.get().lockstep is None or not private.is_ordinary_autograd():
        return "it is called in a checkpoint, an autograd.Function or a transform"
    return None


def _sizes(x: Any, dim: int, lanes: Lanes) -> Any:
    size: Any = sizes_of(x)[dim]
    return np.full(lanes.count, size) if type(size) is int else size[x._lanes.positions(lanes)]


def _call(attempt: Attempt, capture: Any, target: Any, args: Any, kwargs: Any) -> Any:
    numbers = {id(x): at for at, x in enumerate(attempt.batches)}
    containers = []

    def described(value: Any) -> tuple[Any, Any]:
        """Any other container keeps its batches, and Dynamo gives up if it reads one."""
        kind = _CONTAINERS.get(type(value), hasattr(type(value), "_make") and type(value))
        if id(value) in numbers:
            return STAND_IN, numbers[id(value)]
        is_local = kind in (list, dict) and kind is not type(value)
        if not kind or (not is_local and numbers.keys().isdisjoint(map(id, leaves(value)))):
            return AS_IT_IS, value
        contents = tuple(named(value) if kind is dict else map(described, value))
        containers.extend([value] if kind in (list, dict) else [])
        return kind, contents

    def named(values: Any) -> tuple[Any, ...]:
        return tuple((key, described(item)) for key, item in values.items())

    holder = list(attempt.run(capture, target, tuple(map(described, args)), named(kwargs)))
    with running(attempt.served):
        return adopted(holder, containers)


def _diagnosis(error: BaseException) -> tuple[str, bool]:
    """Why an attempt failed, and whether the next would only take as long to fail again."""
    cause = getattr(error, "inner_exception", error)
    if isinstance(cause, Uncompiled):
        return str(cause), cause is not error or isinstance(cause, Lasting)
    headline = str(cause).strip().partition("\n")[0]
    return f"compiling or running it raised {type(cause).__name__}: {headline}", True
