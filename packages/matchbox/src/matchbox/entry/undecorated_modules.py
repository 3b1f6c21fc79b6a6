"""Modules that are given a batch by code which is not rewritten.

Such a module may look across the examples, as with `batch_mean()`, so it is not simply run as if
it had the decorator. It is watched, so that it draws random numbers for each example and leaves
nothing behind for the next batch. Its first call is a *rehearsal*. If that shows a need for
rewritten code, such as a draw from Python's `random` or a condition on a draw, the call is undone,
and from then on the module runs as if it were decorated.
"""

import functools
import sys
import threading
import traceback
import weakref
from collections.abc import Callable
from types import FunctionType
from typing import Any

from torch import Tensor, nn

from matchbox import private
from matchbox.diagnostics import tracebacks
from matchbox.dispatch.mode import PerExampleMode
from matchbox.dispatch.undecorated_mode import Receiver, UndecoratedMode
from matchbox.entry.arguments import BatchlessTypes, first_batch
from matchbox.entry.decorated_calls import enter, run_journaled, target_of
from matchbox.entry.snapshot import Snapshot
from matchbox.errors import BatchError, is_library, refusal
from matchbox.flow.calls.modules import call_module
from matchbox.flow.effects import unrewritten
from matchbox.flow.effects.sharing import bystanders, merge_assigned
from matchbox.flow.expressions.attributes import keep_first_draw
from matchbox.masked import MaskedBatch
from matchbox.outside import assignments, journal, places, seeds
from matchbox.state.call import CALL, entered
from matchbox.state.lanes import Lanes
from matchbox.state.speculation import forbid
from matchbox.tracking import ownership
from matchbox.values.base import PerExample, differs, fields_of, find

_BATCHLESS = BatchlessTypes()
# By a module's id and a kind of call: the generators to watch, or None to run it as if decorated.
_PLANS: dict[int, dict[Any, list[Any] | None]] = {}


def route(call: Callable[..., Any], module: nn.Module, args: Any, kwargs: Any) -> Any:
    """Make a module's call outside decorated code. `call` is PyTorch's own way to make it."""
    compiler = CALL.get().compiler
    if compiler is not None and compiler.passed is not module and not _is_decorated(module):
        return compiler(module, args, kwargs, lambda *a, **k: route(call, module, a, k))
    found = _batch_for(module, args, kwargs)
    if found is None or not found._lanes:
        return call(module, *args, **kwargs)
    return _run(call, found._lanes.everyone(), module, args, kwargs)


def call_back(call: Callable[..., Any], module: Any, args: Any, kwargs: Any) -> Any:
    """As `route`, within a decorated call, from code that is not rewritten."""
    scope = ownership.current()
    ours = isinstance(module, nn.Module) and scope and not scope.receiver
    ours = ours and not private.has_hooks(module) and not unrewritten.needs_watching()
    if ours and _is_users(module) and private.modes_are_on() and private.mode_is_on(PerExampleMode):
        return call_module(module, *args, **kwargs)
    if CALL.get().speculation is not None and (_is_users(module) or private.has_hooks(module)):
        forbid("has PyTorch call a module of yours")
    return call(module, *args, **kwargs)


def _batch_for(module: nn.Module, args: Any, kwargs: Any) -> PerExample | None:
    if not _is_users(module) or _is_for_whole_batches(module):
        return None
    if args and type(args[0]) is MaskedBatch:
        return args[0]
    given = [*args, *kwargs.values()]
    found = first_batch(given, _BATCHLESS)
    if found is None and not any(isinstance(x, Tensor) for x in given):
        return first_batch([fields_of(x) for x in given], _BATCHLESS)
    return found


def _is_for_whole_batches(module: nn.Module) -> bool:
    """Whether this is a metric of torchmetrics, or a step that Lightning passes through DDP."""
    metrics: Any = sys.modules.get("torchmetrics")  # It may be in the middle of its import.
    if hasattr(metrics, "MetricCollection") and isinstance(
        module, (metrics.Metric, metrics.MetricCollection)
    ):
        return True
    forward = vars(module).get("forward")
    return getattr(forward, "__qualname__", "").startswith("_ForwardRedirection.")


def _is_decorated(module: nn.Module) -> bool:
    return target_of(getattr(module.forward, "__func__", module.forward)) is not None


def _is_users(module: nn.Module) -> bool:
    """Whether a call runs code that is neither decorated nor PyTorch's."""
    forward = getattr(module.forward, "__func__", module.forward)
    if forward is nn.Sequential.forward and ownership.current() is None:  # One watch for all.
        return private.has_hooks(module) or any(map(_is_users, module.children()))
    if target_of(forward) is not None:
        return False
    own = type(forward) is FunctionType and not hasattr(forward, "__wrapped__")
    if not own or not is_library(forward.__code__.co_filename):
        return True
    return private.has_hooks(module) or private.is_parametrized(module)


@private.never_compiled
def _run(call: Any, lanes: Lanes, module: nn.Module, args: Any, kwargs: Any) -> Any:
    """Watch the call, rehearse it, or run it as if decorated, as the module's plan says."""
    if (plans := _PLANS.get(id(module))) is None:
        plans = _PLANS[id(module)] = {}
        weakref.finalize(module, _PLANS.pop, id(module), None)
    kind = vars(module).get("training"), lanes.total > 1, len(args), *kwargs
    generators = plans.get(kind, seeds.shared())
    if generators is None:
        return _as_decorated(lanes, module, args, kwargs)
    # A checkpoint would count what both runs save.
    rehearses = kind not in plans and not private.is_in_checkpoint()
    run = functools.partial(_rehearse, kind) if rehearses else _watch
    scope, given = ownership.current(), (*args, *kwargs.values())
    if scope is not None and scope.receiver and private.mode_is_on(UndecoratedMode):
        outer = scope.receiver
        scope.receiver = Receiver(module, lanes, given, outer.witness)
        try:
            return run(call, scope.receiver, args, kwargs)
        finally:
            scope.receiver = outer
    scope = ownership.Scope()
    receiver = scope.receiver = Receiver(module, lanes, given, seeds.Witness(generators, rehearses))
    try:
        with entered(scope=scope), UndecoratedMode():
            result = run(call, receiver, args, kwargs)
        if receiver.witness.look() and not receiver.has_looked_across():
            for own in module.modules():
                _PLANS.get(id(own), {}).clear()
            if threading.active_count() == 1:  # Another thread may have drawn.
                raise _unseen_draw(module)
        return result
    except BaseException as error:
        if not isinstance(error, RecursionError):
            tracebacks.hide_frames(error)
        raise
    finally:
        scope.receiver = None


def _watch(call: Any, receiver: Receiver, args: Any, kwargs: Any) -> Any:
    """Make the call as it is, with the journal and per-example draws."""
    result = run_journaled(call, receiver.lanes, (receiver.module, *args), kwargs)
    if receiver.has_drawn() and receiver.has_looked_across():
        receiver.finish(result)
    return result


def _rehearse(kind: Any, call: Any, receiver: Receiver, args: Any, kwargs: Any) -> Any:
    """Watch the first call of this `kind`, undo it if it needs rewriting, and record the plan."""
    module, witness = receiver.module, receiver.witness
    snapshot = Snapshot(module, [*args, *kwargs.values()])
    unseen, plans = witness.look(snapshot.generators), _PLANS[id(module)]

    def undo() -> bool:
        if restored := snapshot.restore():
            witness.look()
            witness.unseen = unseen
            for cohort, looks in receiver.looks.items():
                cohort.looks = looks
        return restored

    try:
        result, fault = _watch(call, receiver, args, kwargs), None
    except BatchError as error:
        if not (receiver.has_drawn() or witness.look() != unseen) or not undo():
            raise
        fault = error
        traceback.clear_frames(error.__traceback__)  # In torch 2.11, they hold a checkpoint open.
    else:
        whole, seeding = receiver.has_looked_across(), snapshot.may_seed()
        needed = (witness.look() != unseen and not whole) or (seeding and receiver.has_split)
        wanted = needed or seeding or receiver.has_flipped or snapshot.has_filled_a_dict()
        if not wanted or whole or not undo():
            if needed:
                raise _unseen_draw(module)
            plans[kind] = snapshot.generators
            return result
    try:
        result, plans[kind] = _as_decorated(receiver.lanes, module, args, kwargs), None
        return result
    except BatchError:
        if fault is None and (needed or not undo()):
            raise
    if fault is not None:
        raise fault
    plans[kind] = snapshot.generators
    return _watch(call, receiver, args, kwargs)


def _as_decorated(lanes: Lanes, module: nn.Module, args: Any, kwargs: Any) -> Any:
    try:
        return enter(call_module, lanes, module, *args, **kwargs)
    except BaseException as error:
        if isinstance(error, BatchError):
            tracebacks.add_note(
                error,
                f"{type(module).__name__} runs as if it had @matchbox.batch, so that each example "
                "has its own draws and tables. Look across the examples in another module.",
            )
        if not isinstance(error, RecursionError):
            tracebacks.hide_frames(error)
        raise


def _unseen_draw(module: nn.Module) -> BatchError:
    return refusal(
        f"{type(module).__name__} or a module in it seeded a generator, or drew with Python or "
        "NumPy, where that cannot be done for each example. Decorate the code that does so with "
        "@matchbox.batch."
    )


@private.never_compiled
def assign(
    store: Callable[[Any], None], module: nn.Module, name: str, value: Any, persistent: bool | None
) -> None:
    """`store(value)`, which sets an attribute or a buffer of a module."""
    if journal.is_paused():
        return store(value)
    if journal.current() is None:
        if find(value) is not None:
            _check_outside(module, name, persistent)
        return store(value)
    if assignments.have_read(name, module):
        journal.read(module, name)
    keep_first_draw(module, name, value, persistent)
    journal.write(module, name, value, setattr)
    if others := bystanders(module):
        value = merge_assigned(others, places.held(module, name, setattr), value)
    with journal.paused():
        return store(value)


def _check_outside(module: nn.Module, name: str, persistent: bool | None) -> None:
    """With no call to end, what cannot be kept is refused at once."""
    if fault := journal.module_fault(module, name, persistent):
        raise refusal(fault)
    if not differs(getattr(module, name, None)) and assignments.have_read(name, module):
        raise refusal(journal.carry_fault(module, name))
