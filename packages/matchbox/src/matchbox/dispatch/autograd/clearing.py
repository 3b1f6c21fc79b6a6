"""Clear gradients for the running examples, as `zero_grad()` and `w.grad = None` do."""

from typing import Any

import torch
from torch import Tensor

from matchbox import private
from matchbox.dispatch.autograd import flags
from matchbox.errors import refusal
from matchbox.masked import MaskedBatch
from matchbox.mutation import plain
from matchbox.rules.table import op_name
from matchbox.state.lanes import ACTIVE
from matchbox.tracking import ownership

# What clearing a gradient and moving a module need.
_HARMLESS = {"__get__", "__set__", "detach", "detach_", "requires_grad_", "zero_", "_foreach_zero_"}
_HARMLESS |= {"to", "cpu", "cuda", "float", "double", "half", "bfloat16", "is_floating_point"}
_HARMLESS |= {"is_complex", "untyped_storage", "_has_compatible_shallow_copy_type"}


class Spoilt(Tensor):
    """A shared gradient that only some examples cleared. The loop's would depend on their order."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.__name__ not in _HARMLESS:
            raise refusal(
                f"Only some examples cleared this gradient, but all of them share it, so "
                f"{op_name(func)} has no right value to read. Call zero_grad() before the next "
                "backward(), outside any branch or loop that only some examples run."
            )
        if func.__name__.endswith("zero_"):
            for x in [args[0]] if isinstance(args[0], Tensor) else args[0]:
                x.__class__ = Tensor
            return func(*args)
        return super().__torch_function__(func, (cls,), args, kwargs)  # type: ignore[no-untyped-call]


def clear(tensor: Tensor, set_to_none: bool = True) -> None:
    if isinstance(tensor, MaskedBatch):
        flags.clear(tensor, set_to_none)
        return
    scope, lanes = ownership.current(), ACTIVE.get()
    with private.unobserved():
        if (old := tensor.grad) is None:
            return
        if scope and lanes and not plain.is_own(tensor, scope, lanes):
            scope.has_run_backward = True  # Not even whether it is None is known.
            if type(old) is not Spoilt:
                tensor.grad = new = torch.zeros_like(old)
                new.__class__ = Spoilt
        elif set_to_none:
            tensor.grad = None
        else:
            (old.requires_grad_(False) if old.grad_fn is None else old.detach_()).zero_()
            old.__class__ = Tensor if type(old) is Spoilt else type(old)
        if scope and set_to_none:  # A name from before holds the old one, which no pass adds to.
            scope.gradients.pop(id(tensor), None)
