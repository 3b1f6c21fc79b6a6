"""Calls of a `torch.nn.Module` that has hooks, keeps a table, or is training for some examples."""

import functools
from typing import Any

import torch

from matchbox import private, upcalls
from matchbox.flow.calls.functions import set_stand_in
from matchbox.flow.effects import unrewritten
from matchbox.flow.effects.changes import PendingChanges
from matchbox.flow.per_group import active, by_group
from matchbox.masked import MaskedBatch
from matchbox.outside import journal
from matchbox.state.call import CALL
from matchbox.state.lanes import running
from matchbox.values.base import leaves
from matchbox.values.grouped import Grouped
from matchbox.values.number import Number

_SCALARS = frozenset({Number, bool, int, float, str, type(None), torch.dtype, torch.device})
_MODULE_CALL = torch.nn.Module.__call__


def call_module(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    compiler = CALL.get().compiler
    if compiler is None or compiler.passed is not module:
        if compiled := private.compiled_call_of(module):
            return upcalls.call(compiled, *args, **kwargs)
        if compiler is not None:
            return compiler(module, args, kwargs, functools.partial(call_module, module))
    flag = getattr(module, "training", None)  # Frozen TorchScript has none.
    if type(flag) is Number and type(flag._here()) is Number:  # After `eval()` in a branch.
        return by_group(flag, lambda _: call_module(module, *args, **kwargs))
    if not private.has_hooks(module):
        return _forward(module, *args, **kwargs)
    forward = functools.partial(_forward, module)
    if not unrewritten.needs_watching():
        return private.call_with_hooks(module, forward, _call_hook, args, kwargs)
    if (hooks := private.shared_hooks()) is not None:
        return unrewritten.run(_MODULE_CALL, (module, *args), kwargs, roots=[module, *hooks])
    with PendingChanges(active()) as pending:  # What one hook changes, another may change back.
        return private.call_with_hooks(module, forward, pending.call, args, kwargs)


def _call_hook(hook: Any, /, *args: Any) -> Any:
    """Rewritten, since it may draw. But not for each group, since it may add to a log."""
    return hook(*args) if Grouped in map(type, args) else upcalls.call(hook, *args)


def _forward(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """`module.forward`. One that only serves a cached table runs again if some have reset it."""
    record = journal.current() if private.is_table_holder(module) else None
    if record is None:
        return upcalls.call(module.forward, *args, **kwargs)
    before = _stamps(args, kwargs)
    result = upcalls.call(module.forward, *args, **kwargs)
    if id(module) in record.resets and None not in before and before == _stamps(args, kwargs):
        with running(None), private.unobserved():
            again = record.reset_tables(module)
        return upcalls.call(module.forward, *args, **kwargs) if again else result
    return result


def _stamps(*given: Any) -> list[int | None]:
    """For each argument, what a write to it would change. None if there is no telling."""
    with private.unobserved():
        return [_stamp(x) for x in leaves(given) if type(x) not in _SCALARS]


def _stamp(x: Any) -> int | None:
    if type(x) is MaskedBatch:
        return id(x._rows)
    return private.version(x) if type(x) is torch.Tensor else None


set_stand_in(lambda _: call_module, _MODULE_CALL)  # For the `__call__` of a subclass.
