"""The way into a decorated call and out of it."""

import contextlib
import functools
import inspect
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from types import FunctionType
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from matchbox import private
from matchbox.diagnostics import tracebacks
from matchbox.dispatch.mode import PerExampleMode
from matchbox.entry.arguments import BatchlessTypes, first_batch
from matchbox.entry.results import export
from matchbox.errors import BatchError, is_library, refusal
from matchbox.flow.calls.functions import batched, set_stand_in
from matchbox.flow.containers.local import LocalContainer
from matchbox.flow.effects import changes, parts, unrewritten
from matchbox.outside import journal
from matchbox.rewrite import Unsupported, rewritten
from matchbox.state import call
from matchbox.state.call import CALL, entered
from matchbox.state.lanes import ACTIVE, Cohort, Guests, Lanes, leave_call, running
from matchbox.tracking import ownership
from matchbox.values.base import PerExample, contents, lanes_for, leaves
from matchbox.values.lists import LocalList
from matchbox.values.uneven_iteration import assigns_outside, closed_over

_BATCHLESS = BatchlessTypes()


def wrap(target: Callable[..., Any]) -> Any:
    """A function that runs `target` for each example if it is given a batch, else unchanged."""
    batchless = BatchlessTypes()

    # cloudpickle copies the globals that this names, so `CALL` is reached through its module.
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():  # If it meets a batch, it gives up, and this runs as written.
            return target(*args, **kwargs)
        try:
            for value in (*args, *kwargs.values()) if kwargs else args:
                if type(value) not in batchless and not (
                    type(value) in (tuple, list) and batchless.issuperset(map(type, value))
                ):
                    break
            else:
                if call.CALL.get().scope is None:
                    return target(*args, **kwargs)
            run = _route(target, [*args, *kwargs.values()], batchless)
            return run(*args, **kwargs)
        except BaseException as error:
            if call.CALL.get().scope is None:
                _annotate(error, target, [*args, *kwargs.values()])
            raise

    return wrapper


_WRAPPER = private.never_compiled(wrap(len), callees=False).__code__
_TARGET = _WRAPPER.co_freevars.index("target")


def target_of(function: Any) -> Any:
    """What `wrap` was given, or None if it did not make this function."""
    if type(function) is FunctionType and function.__code__ is _WRAPPER:
        return (function.__closure__ or ())[_TARGET].cell_contents
    return None


@private.never_compiled
def _route(target: Any, values: list[Any], batchless: BatchlessTypes) -> Any:
    """What a decorated function runs: `target` itself, its stand-in, or a new call by `enter`."""
    scope, lanes = ownership.current(), ACTIVE.get()
    if scope is not None and scope.thread is not None:
        if scope.has_ended:
            leave_call()
            scope = lanes = None
        elif scope.thread != threading.get_ident() and lanes is not None:
            return functools.partial(enter, target, lanes)  # Each thread has its own modes.
    if scope is not None and lanes is not None:
        return batched(target)
    found = first_batch(values, batchless)
    if found is None:
        return target
    lanes = lanes_for(found)
    if not lanes:
        raise refusal(
            f"{_name(target)} was given an empty batch, so there is no path to follow. "
            "Skip batches whose batch_size is 0."
        )
    return functools.partial(enter, target, lanes)


@private.never_compiled
def enter(target: Any, lanes: Lanes, /, *args: Any, **kwargs: Any) -> Any:
    """Make a decorated call."""
    if type(target) is FunctionType and not is_library(target.__code__.co_filename):
        refusing_unsupported(rewritten, target)
    outer, outer_lanes, scope = CALL.get(), ACTIVE.get(), ownership.Scope()
    scope.thread, scope.given = threading.get_ident(), (args, kwargs)
    grad, watched = torch.is_grad_enabled(), private.mode_is_on(PerExampleMode)
    receiver = outer.scope and outer.scope.receiver
    if receiver:
        receiver.witness.look()
    try:
        with _per_example(scope, lanes):
            return _with_room(target, lanes, args, kwargs)
    except BaseException as error:
        if tracebacks.was_interrupted(error):  # It may have struck within the code that tidies up.
            tracebacks.release_frames(error)
            while not watched and private.mode_is_on(PerExampleMode):
                PerExampleMode().__exit__(None, None, None)  # type: ignore[no-untyped-call]
            torch.set_grad_enabled(grad)
        CALL.set(outer)
        ACTIVE.set(outer_lanes)
        if isinstance(error, RecursionError):
            tracebacks.add_note(
                error,
                "Under @matchbox.batch, each call takes 2 to 8 of the "
                f"{sys.getrecursionlimit()} frames that Python allows. Use a loop, or raise the "
                "limit with sys.setrecursionlimit.",
            )
        raise
    finally:
        scope.has_ended = True
        if receiver:
            receiver.witness.look(excused=True)


def _with_room(target: Any, lanes: Lanes, args: Any, kwargs: Any) -> Any:
    return run_journaled(target, lanes, args, kwargs, rewrite=True)


# CPython keeps frames in chunks of 16 KB, and maps and unmaps one whenever the depth crosses an
# edge. In a deep model that can take a fifth of the time. A frame of just over 128 KB gets a chunk
# of twice that size, and the calls below it use the rest.
_with_room.__code__ = _with_room.__code__.replace(co_stacksize=2**14)


def run_journaled(target: Any, lanes: Lanes, args: Any, kwargs: Any, rewrite: bool = False) -> Any:
    """Run `target`, or its stand-in if `rewrite`. The outermost call also keeps the journal.

    That records which batches and which outside state the call uses, and checks what it leaves
    behind.
    """
    record = journal.current()
    if record is not None:
        if record.cohort is not lanes.cohort:
            if error := record.forget_tables():
                raise error
            record.cohort = lanes.cohort
        return export(_run(target, args, kwargs)) if rewrite else target(*args, **kwargs)
    given = _given(target, args, kwargs)
    guests = Guests([lanes.cohort, *_cohorts(given)], lambda: _cohorts(contents(given)))
    record = journal.Journal(given, lanes.cohort)
    result = None
    try:
        with entered(guests=guests, journal=record):
            result = run_journaled(target, lanes, args, kwargs, rewrite)
            for cohort in _cohorts(leaves(result)):
                guests.admit(cohort)
    finally:
        if record.changes or record.undo:
            with entered(journal=None), running(None):
                fault = record.close(result, _left_behind)
        else:
            fault = record.close(result, _left_behind)
    if fault is not None:
        raise fault
    return result


def _run(target: Any, args: Any, kwargs: Any) -> Any:
    run, compiler = batched(target), CALL.get().compiler
    return run(*args, **kwargs) if compiler is None else compiler(target, args, kwargs, run)


def _given(target: Any, args: Any, kwargs: Any) -> list[Any]:
    """The values that a call may use: its arguments but `self`, and batches in its closure."""
    given = [*args, *kwargs.values()]
    function = inspect.unwrap(target) if hasattr(target, "__wrapped__") else target
    if type(function) is not FunctionType:
        return given
    code = function.__code__
    if code.co_varnames[:1] == ("self",) and first_batch(given[1:], _BATCHLESS) is not None:
        del given[0]
    held = [x for x in closed_over(function) if isinstance(x, PerExample)]
    return given + held if held and not assigns_outside(code) else given


def _cohorts(values: Iterable[Any]) -> list[Cohort]:
    return [value._lanes.cohort for value in values if isinstance(value, PerExample)]


def _left_behind(value: Any) -> Any:
    """A container that the call made and leaves behind is an ordinary one to the next call."""
    return export(value) if type(value) is LocalList or isinstance(value, LocalContainer) else value


@contextlib.contextmanager
def _per_example(scope: ownership.Scope, lanes: Lanes) -> Iterator[None]:
    """Run decorated code on `lanes`."""
    watched = private.mode_is_on(PerExampleMode)
    with entered(scope=scope, decorated=True, speculation=None, lockstep=set()):
        try:
            with running(lanes), private.NO_CHANGE if watched else PerExampleMode():
                yield
        finally:
            parts.end_call()
            changes.end_call()


@private.never_compiled
def resume(lanes: Lanes, func: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call a function on some lanes as decorated code would, even after their call has ended."""
    scope = ownership.current()
    inside = scope is not None and scope.receiver is None and private.mode_is_on(PerExampleMode)
    context = running(lanes) if inside else _per_example(ownership.Scope(), lanes)
    with context, entered(lockstep=None):  # A checkpoint must run the same ops when it runs again.
        return func(*args, **kwargs)


def _name(target: Any) -> str:
    return getattr(target, "__qualname__", type(target).__name__)


@private.never_compiled
def _annotate(error: BaseException, target: Any, values: list[Any]) -> None:
    if isinstance(error, BatchError) and first_batch(values, BatchlessTypes()) is None:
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


def refusing_unsupported(make: Callable[[FunctionType], Any], function: FunctionType) -> Any:
    """`make(function)`, with the rewriter's refusal as the user should see it."""
    try:
        return make(function)
    except Unsupported as error:
        raise BatchError(f"{function.__code__.co_filename}:{error.line}: {error}") from None


def rewritten_or_watched(function: FunctionType) -> Callable[..., Any]:
    """The stand-in for a function of the user's."""
    try:
        return rewritten(function, CALL.get().catcher is not None)
    except Unsupported:  # As plain Python, it raises if it needs one value and meets several.
        return functools.partial(unrewritten.call, function)


def _unwrapped(wrapper: FunctionType) -> Callable[..., Any]:
    """Within a call, a decorated function needs no way in."""
    return wrapper if ACTIVE.get() is None else batched(target_of(wrapper))


set_stand_in(_unwrapped, wrap(len))
