"""What is put around parts of PyTorch when the first batch is built.

Dynamo traces the methods of `nn.Module` for plain tensors too, so it reads this file.
"""

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from matchbox import private
from matchbox.dispatch.autograd import functions
from matchbox.entry import compilers, undecorated_modules
from matchbox.masked import MaskedBatch
from matchbox.state.lanes import ACTIVE
from matchbox.state.speculation import forbid
from matchbox.values.base import PerExample

_LOCK = threading.Lock()
_started = False
_PLAIN = frozenset({torch.Tensor, int, float, bool, str, type(None)})


def _around_call(original: Callable[..., Any]) -> Callable[..., Any]:
    def call(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            if not any(isinstance(x, PerExample) for x in (*args, *kwargs.values())):
                return original(self, *args, **kwargs)
        elif ACTIVE.get() is not None:
            return undecorated_modules.call_back(original, self, args, kwargs)
        elif not kwargs and _PLAIN.issuperset(map(type, args)):
            return original(self, *args, **kwargs)
        return undecorated_modules.route(original, self, args, kwargs)

    return call


def _around_setattr(original: Callable[..., None]) -> Callable[..., None]:
    def assign(self: nn.Module, name: str, value: Any) -> None:
        if torch.compiler.is_dynamo_compiling():
            return original(self, name, value)
        return undecorated_modules.assign(
            functools.partial(original, self, name), self, name, value, None
        )

    return assign


def _around_register_buffer(original: Callable[..., None]) -> Callable[..., None]:
    def register(self: nn.Module, name: str, tensor: Any, persistent: bool = True) -> None:
        if torch.compiler.is_dynamo_compiling():
            return original(self, name, tensor, persistent)
        store = functools.partial(original, self, name, persistent=persistent)
        return undecorated_modules.assign(store, self, name, tensor, persistent)

    return register


def _around_register_parameter(original: Callable[..., None]) -> Callable[..., None]:
    def register(self: nn.Module, name: str, param: Any) -> None:
        if torch.compiler.is_dynamo_compiling():
            return original(self, name, param)
        return undecorated_modules.assign(
            functools.partial(original, self, name), self, name, param, True
        )

    return register


def _around_variable(original: Callable[..., Any]) -> Callable[..., Any]:
    """The `Variable` of older programs detaches its argument where no subclass or mode sees it."""

    def new(cls: type, *args: Any, **kwargs: Any) -> Any:
        data: Any = args[0] if args else kwargs.get("data")
        made = ACTIVE.get() is not None and type(data) in (torch.Tensor, nn.Parameter)
        if type(data) is not MaskedBatch and not made:
            return original(cls, *args, **kwargs)
        with private.unobserved():  # A blank stands in, for the checks and warnings.
            blank = torch.empty(0, dtype=data.dtype, device="cpu")
            options = kwargs if args else {**kwargs, "data": blank}
            flag = original(cls, *([blank, *args[1:]] if args else []), **options).requires_grad
        if not flag:
            return data.detach()
        forbid("makes a leaf")
        return data.detach().requires_grad_()

    return new


_METHODS = {
    private.MODULE_CALL: _around_call,
    "__setattr__": _around_setattr,
    "register_buffer": _around_register_buffer,
    "register_parameter": _around_register_parameter,
}


@private.never_compiled
def install() -> None:
    global _started
    with _LOCK:
        if _started:
            return
        functions.intercept()
        compilers.intercept()
        for name, around in _METHODS.items():
            original = getattr(nn.Module, name)
            method = private.never_compiled(around(original), callees=False)
            setattr(nn.Module, name, functools.update_wrapper(method, original))
        private.rebind_compiled_calls()
        variable: Any = torch.autograd.Variable
        variable.__new__ = staticmethod(private.never_compiled(_around_variable(variable.__new__)))
        _started = True
