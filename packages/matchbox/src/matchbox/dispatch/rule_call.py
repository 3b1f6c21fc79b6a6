"""Call an op's rule, with its arguments narrowed to the running examples."""

from typing import Any

import torch
from torch import Tensor

from matchbox import private
from matchbox.errors import BatchError
from matchbox.masked import MaskedBatch
from matchbox.masked.packing import narrowed
from matchbox.rules.index import windows
from matchbox.rules.table import DECLINING, RULES, VIEWS, WIDE
from matchbox.state.call import CALL
from matchbox.state.lanes import ACTIVE, Lanes
from matchbox.values.base import is_constant, narrow

SIMPLE = {Tensor, torch.nn.Parameter, int, float, bool, str, type(None), torch.dtype}


def try_rule(func: Any, args: tuple[Any, ...], kwargs: Any, lanes: Lanes) -> tuple[Any, str]:
    """The rule's result, or the reason why there is none."""
    rule = RULES.get(func)
    if rule is None:
        return None, "it has no rule"
    view = func in VIEWS
    if view and not args:
        return None, "its rule needs a positional input"
    token = ACTIVE.get() is not lanes and ACTIVE.set(lanes)
    state = CALL.get()
    catcher = state.catcher and CALL.set(state.but(catcher=None))
    try:
        with private.unobserved():
            own: list[Any] = []
            for arg in args:
                if type(arg) is MaskedBatch:
                    if arg._layout.lanes is lanes:
                        pass
                    elif not own and _takes_all_examples(func, args, kwargs):
                        arg._lanes.require(lanes)
                    else:
                        arg = arg._narrow(lanes) if view else narrowed(arg, lanes)
                elif type(arg) not in SIMPLE and not is_constant(arg):
                    arg = narrow(arg, lanes)
                own.append(arg)
            if kwargs and not SIMPLE.issuperset(map(type, kwargs.values())):
                kwargs = narrow(kwargs, lanes)
            result = rule(*own, **kwargs)
    except (BatchError, torch.OutOfMemoryError):
        raise
    except DECLINING as error:
        return None, f"its rule declined: {error}"
    finally:
        if token:
            ACTIVE.reset(token)
        if catcher:
            CALL.reset(catcher)
    if result is NotImplemented:
        return None, "its rule does not cover these arguments"
    # An op that returns its input, as `x.float()` may, must not return a narrowed copy.
    return args[0] if own and result is own[0] else result, ""


def _takes_all_examples(func: Any, args: tuple[Any, ...], kwargs: Any) -> bool:
    """Whether a rule does without the gather that would narrow its first argument."""
    if func in WIDE:
        return True
    return func in VIEWS and not kwargs and windows.needs_no_narrowing(func, args[0], args)
