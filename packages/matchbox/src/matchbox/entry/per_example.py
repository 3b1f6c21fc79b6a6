"""`matchbox.per_example`: the user's way to have a function run as a loop would run it."""

import functools
import pkgutil
from collections.abc import Callable
from types import MethodType
from typing import Any, TypeVar

from matchbox.diagnostics import report
from matchbox.entry.decorated_calls import wrap
from matchbox.flow.calls.alone import call_alone
from matchbox.flow.per_group import active
from matchbox.state.lanes import ACTIVE

T = TypeVar("T")


def per_example(function: Callable[..., T]) -> Callable[..., T]:
    """Return a version of `function` that runs once for each example, as ordinary Python.

    Use it for code that cannot take a batch. The runs happen in the order of the examples, and each
    run gets one example's ordinary tensors, numbers and lists. The results are joined, and
    gradients flow through them. Outside `@batch`, a call with no batch among its arguments simply
    calls `function`.

    If `function` changes an object from outside the call, the change happens once for each example,
    and the object stays as the last example left it.

    >>> import torch
    >>> from matchbox import MaskedBatch
    >>> spell = per_example(lambda codes: bytes(codes[0].numpy()).decode())
    >>> words = [torch.tensor([[104, 105]]), torch.tensor([[121, 111, 117]])]
    >>> spell(MaskedBatch.fromlist(words).byte()).examples()
    ['hi', 'you']
    """
    if not callable(function):
        raise TypeError(f"matchbox.per_example takes a function, not a {type(function).__name__}.")
    return PerExampleFunction(function)


class PerExampleFunction:
    """Pickles name this class."""

    _takes_groups = True  # So that the examples keep their order.

    def __init__(self, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function, updated=())
        self.__wrapped__ = function

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return wrap(_run)(self.__wrapped__, *args, **kwargs)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        binds = instance is not None and hasattr(type(self.__wrapped__), "__get__")
        return MethodType(self, instance) if binds else self

    def __reduce__(self) -> Any:
        """By name if it has taken its function's place, as a decorator does."""
        name = vars(self).get("__qualname__")
        try:
            if pkgutil.resolve_name(f"{self.__module__}:{name}") is self:
                return name
        except (ImportError, AttributeError, ValueError):
            pass
        return type(self), (self.__wrapped__,)


def _run(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if ACTIVE.get() is None:
        return function(*args, **kwargs)
    report.record_split(active().count)
    return call_alone(function, args, kwargs)
