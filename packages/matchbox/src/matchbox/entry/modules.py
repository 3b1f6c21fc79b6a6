"""Modules that meet a batch in code which is not rewritten.

Such a module may look across the examples, so it is not simply run as if it had the decorator.
It is watched, so that it draws for each example and leaves nothing behind for the next batch.
Its first call is a rehearsal. If that shows what only rewritten code can give each example, such as
a draw of Python's or a condition on a draw, it is undone, and the module runs as if decorated.
"""

import functools
import threading
import weakref
from collections.abc import Callable
from types import FunctionType
from typing import Any

from torch import Tensor, nn

from matchbox import private
from matchbox.diagnostics import tracebacks
from matchbox.dispatch.mode import PerExampleMode, Receiver, UndecoratedMode
from matchbox.entry import calls
from matchbox.entry.arguments import Opaque, first_batch
from matchbox.entry.rehearsal import Scene
from matchbox.errors import BatchError, is_library, refusal
from matchbox.flow import ordinary
from matchbox.flow.calls import call_module
from matchbox.flow.objects import initialise
from matchbox.flow.per_group import blend, owners
from matchbox.masked import MaskedBatch
from matchbox.outside import assignments, journal, seeds
from matchbox.state.call import entered
from matchbox.state.lanes import Lanes
from matchbox.tracking import ownership
from matchbox.values.base import PerExample, differs, fields_of, find

_OPAQUE = Opaque()
# By a module's id and a kind of call: the generators to watch, or None to run it as if decorated.
_PLANS: dict[int, dict[Any, list[Any] | None]] = {}


def route(call: Callable[..., Any], module: nn.Module, args: Any, kwargs: Any) -> Any:
    """`call(module, *args, **kwargs)`, outside a decorated call."""
    found = _batch_for(module, args, kwargs)
    if found is None or not found._lanes:
        return call(module, *args, **kwargs)
    return _run(call, found._lanes.everyone(), module, args, kwargs)


def call_back(call: Callable[..., Any], module: Any, args: Any, kwargs: Any) -> Any:
    """The same inside one, from code that is not rewritten, such as a parametrization's."""
    scope = ownership.current()
    ours = isinstance(module, nn.Module) and scope and not scope.receiver
    ours = ours and not private.has_hooks(module) and not ordinary.is_needed()
    if ours and _is_users(module) and private.modes_are_on() and private.mode_is_on(PerExampleMode):
        return call_module(module, *args, **kwargs)
    return call(module, *args, **kwargs)


def _batch_for(module: nn.Module, args: Any, kwargs: Any) -> PerExample | None:
    if not _is_users(module):
        return None
    if args and type(args[0]) is MaskedBatch:
        return args[0]
    given = [*args, *kwargs.values()]
    found = first_batch(given, _OPAQUE)
    if found is None and not any(isinstance(x, Tensor) for x in given):
        return first_batch([fields_of(x) for x in given], _OPAQUE)
    return found


def _is_users(module: nn.Module) -> bool:
    """Whether a call runs code that is neither decorated nor PyTorch's."""
    forward = getattr(module.forward, "__func__", module.forward)
    if forward is nn.Sequential.forward and ownership.current() is None:  # One watch for all.
        return private.has_hooks(module) or any(map(_is_users, module.children()))
    if calls.target_of(forward) is not None:
        return False
    own = type(forward) is FunctionType and not hasattr(forward, "__wrapped__")
    if not own or not is_library(forward.__code__.co_filename):
        return True
    return private.has_hooks(module) or private.is_parametrized(module)


@private.never_compiled
def _run(call: Any, lanes: Lanes, module: nn.Module, args: Any, kwargs: Any) -> Any:
    if (plans := _PLANS.get(id(module))) is None:
        plans = _PLANS[id(module)] = {}
        weakref.finalize(module, _PLANS.pop, id(module), None)
    kind = vars(module).get("training"), lanes.total > 1, len(args), *kwargs
    generators = plans.get(kind, seeds.shared())
    if generators is None:
        return _as_decorated(lanes, module, args, kwargs)
    # A checkpoint would count what both runs save.
    run = (
        _watch
        if kind in plans or private.is_in_checkpoint()
        else functools.partial(_rehearse, kind)
    )
    scope, given = ownership.current(), (*args, *kwargs.values())
    if scope is not None and scope.receiver and private.mode_is_on(UndecoratedMode):
        outer = scope.receiver
        scope.receiver = Receiver(module, lanes, given, outer.witness)
        try:
            return run(call, scope.receiver, args, kwargs)
        finally:
            scope.receiver = outer
    scope = ownership.Scope()
    receiver = scope.receiver = Receiver(
        module, lanes, given, seeds.Witness(generators, run is not _watch)
    )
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
    result = calls.hosted(call, receiver.lanes, (receiver.module, *args), kwargs)
    if receiver.has_drawn() and receiver.has_looked_across():
        receiver.finish(result)
    return result


def _rehearse(kind: Any, call: Any, receiver: Receiver, args: Any, kwargs: Any) -> Any:
    module, witness = receiver.module, receiver.witness
    scene = Scene(module, [*args, *kwargs.values()])
    unseen, plans = witness.look(scene.generators), _PLANS[id(module)]

    def undo() -> bool:
        if restored := scene.restore():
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
    else:
        whole, seeding = receiver.has_looked_across(), scene.may_seed()
        needed = (witness.look() != unseen and not whole) or (seeding and receiver.has_split)
        wanted = needed or seeding or receiver.has_flipped or scene.has_filled_a_dict()
        if not wanted or whole or not undo():
            if needed:
                raise _unseen_draw(module)
            plans[kind] = scene.generators
            return result
    try:
        result, plans[kind] = _as_decorated(receiver.lanes, module, args, kwargs), None
        return result
    except BatchError:
        if fault is None and (needed or not undo()):
            raise
    if fault is not None:
        raise fault
    plans[kind] = scene.generators
    return _watch(call, receiver, args, kwargs)


def _as_decorated(lanes: Lanes, module: nn.Module, args: Any, kwargs: Any) -> Any:
    try:
        return calls.enter(call_module, lanes, module, *args, **kwargs)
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
    initialise(module, name, value, persistent)
    journal.write(module, name, value, setattr)
    if others := owners(module):
        value = blend(others, journal.held(module, name, setattr), value)
    with journal.paused():
        return store(value)


def _check_outside(module: nn.Module, name: str, persistent: bool | None) -> None:
    """With no call to end, what cannot be kept is refused at once."""
    if fault := journal.module_fault(module, name, persistent):
        raise refusal(fault)
    if not differs(getattr(module, name, None)) and assignments.have_read(name, module):
        raise refusal(journal.carry_fault(module, name))
