"""`@matchbox.batch`, for each kind of thing that it takes."""

import functools
import inspect
import sys
import weakref
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any, TypeVar

from torch import nn
from torch.compiler import is_dynamo_compiling

from matchbox import private, upcalls
from matchbox.entry.decorated_calls import refusing_unsupported, target_of, wrap
from matchbox.errors import is_library
from matchbox.flow.calls.functions import is_lazy, is_rewritable, rewrap
from matchbox.flow.libraries.functools import CACHED
from matchbox.flow.user_code import is_installed
from matchbox.rewrite import prepare, source_of

T = TypeVar("T")

_SUBCLASSES: "weakref.WeakValueDictionary[type, Any]" = weakref.WeakValueDictionary()


def batch(target: T) -> T:
    """Let each example take its own path through the `if`, `for` and `while` of `target`.

    `target` is a function, method, property or other callable; a class, whose own methods and
    `forward` are then decorated; or a module, whose `forward` is decorated in place. The
    functions and modules that it calls need no decorator. A module's `generate` is decorated
    too, if it comes from an installed library such as transformers.

    The result is used as `target` was. If an argument is or holds a batch, it gives what a loop
    over the examples would give, or raises `BatchError`. Otherwise `target` runs unchanged.

    Raises `BatchError` for a generator function, an `async def` or a function without source,
    and `TypeError` for a module without `forward` or a target that cannot be called.

    >>> @batch
    ... def last_positive(x):
    ...     found = x.new_zeros(1)
    ...     for step in x.unbind(1):
    ...         if step > 0:
    ...             found = step
    ...     return found
    """
    return _batch(target)  # type: ignore[no-any-return]


def _batch(target: Any) -> Any:
    if isinstance(target, type):
        return _batch_class(target)
    if isinstance(target, nn.Module):
        return _batch_module(target)
    if isinstance(target, (staticmethod, classmethod)):
        return type(target)(batch(target.__func__))
    if isinstance(target, property):
        getter = target.getter(batch(target.fget)) if target.fget else target
        return getter.setter(batch(target.fset)) if target.fset else getter
    if isinstance(target, functools.cached_property):
        return type(target)(batch(target.func))
    if not callable(target):
        raise TypeError(
            "@matchbox.batch takes a function, a method, a property, a class or a module, not a "
            f"{type(target).__name__}."
        )
    if isinstance(target, _Batched) or target_of(target) is not None:
        return target
    if isinstance(target, FunctionType) and not _has_its_name(target):
        return _batch_function(target)
    return _Batched.of(target)


def _batch_function(function: FunctionType) -> Any:
    inner = function
    if not is_library(function.__code__.co_filename):
        refusing_unsupported(prepare, function)
    elif hasattr(function, "__wrapped__"):
        inner = rewrap(function, batch(function.__wrapped__))
        functools.update_wrapper(inner, function)
    return private.not_compiled(functools.update_wrapper(wrap(inner), function))


def _has_its_name(function: Any) -> bool:
    """Whether pickle would find this very object under its name."""
    module = sys.modules.get(getattr(function, "__module__", ""))
    return getattr(module, "__dict__", {}).get(getattr(function, "__qualname__", "")) is function


class _Batched(functools.partial[Any]):
    """For what a plain function would pickle or copy wrongly: `batch(model.encode)`, `batch(f)`."""

    __wrapped__: Any

    @classmethod
    def of(cls, target: Any) -> "_Batched":
        if isinstance(target, FunctionType):
            self = cls(_batch_function(target))
        elif isinstance(target, functools.partial):  # Its arguments may hold the batch.
            self = cls(wrap(target.func), *target.args, **target.keywords)
        else:
            self = cls(wrap(target))
        own = target.__dict__ if isinstance(target, FunctionType) else {}
        functools.update_wrapper(self, target, updated=()).__dict__.update(own, __wrapped__=target)
        return private.not_compiled(self)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        binds = instance is not None and isinstance(self.__wrapped__, (FunctionType, CACHED))
        return MethodType(self, instance) if binds else self

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") and name not in ("__self__", "__code__", "__globals__"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __reduce__(self) -> Any:
        return self.__qualname__ if _has_its_name(self) else (batch, (self.__wrapped__,))

    def __prepare_scriptable__(self) -> Any:
        return self.__wrapped__

    def __repr__(self) -> str:
        return f"matchbox.batch({self.__wrapped__!r})"


def _batch_class(cls: Any) -> Any:
    for name, member in list(vars(cls).items()):
        function = getattr(member, "__func__", member)
        if name.startswith("__") and name != "__call__":
            continue
        if isinstance(function, FunctionType) and not is_lazy(function):
            setattr(cls, name, batch(member))
        elif type(member) is property and isinstance(member.fget, FunctionType):
            setattr(cls, name, member.getter(_when_inside(member.fget)))
    name = "forward" if issubclass(cls, nn.Module) else "__call__"
    inherited = next((vars(base)[name] for base in cls.__mro__ if name in vars(base)), None)
    plain = isinstance(inherited, FunctionType) and target_of(inherited) is None
    if plain and inherited is not nn.Module.forward and not is_lazy(inherited):
        setattr(cls, name, _inherit(cls, name, inherited))
    _batch_generate(cls)
    return cls


def _batch_generate(cls: Any) -> None:
    """A library's `generate` is a second way into its model, and users cannot decorate it."""
    method = inspect.getattr_static(cls, "generate", None)
    if issubclass(cls, nn.Module) and type(method) is FunctionType and "generate" not in vars(cls):
        is_plain = target_of(method) is None and not is_lazy(method)
        if is_plain and is_installed(inspect.unwrap(method).__code__.co_filename):
            cls.generate = _inherit(cls, "generate", method)


def _call(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if is_dynamo_compiling():
        return function(*args, **kwargs)
    return upcalls.call(function, *args, **kwargs)


def _when_inside(getter: FunctionType) -> Any:
    """A class's property is batched only within a call, as it may look across examples outside."""
    return functools.wraps(getter)(lambda self: _call(getter, self))


def _inherit(cls: Any, name: str, inherited: Any) -> Any:
    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        # A subclass may put another base next. With slots, a dataclass is a copy of `cls`.
        if isinstance(self, cls):
            return _call(getattr(super(cls, self), name), *args, **kwargs)
        return _call(MethodType(inherited, self), *args, **kwargs)

    method.__code__ = method.__code__.replace()  # Dynamo keeps only a few graphs for one code.
    wrapper = functools.update_wrapper(wrap(method), inherited)
    wrapper.__module__ = cls.__module__
    wrapper.__qualname__ = method.__qualname__ = f"{cls.__qualname__}.{name}"
    return wrapper


class _Decorated:
    """Mixed into the class that a decorated module is given.

    A `forward` on the instance would go on using the first module in a shallow copy or replica.
    """

    __slots__ = ()

    def __init_subclass__(cls) -> None:
        """The module's own class must not notice, since it may keep a registry."""

    def __reduce_ex__(self, protocol: Any) -> Any:
        recipe: Any = super().__reduce_ex__(max(protocol, 2))
        make, args, *rest = recipe
        own = type(self)
        make, *args = [own.__base__ if part is own else part for part in (make, *args)]
        return (_restore, (make, *args), *rest)


def _mixed_in(cls: type) -> list[type]:
    """As a first base, `_Decorated` would make Python refuse to change an instance's class."""
    order = type.mro(cls)
    return order if _Decorated in order else [cls, _Decorated, *order[1:]]


def _restore(make: Callable[..., Any], *args: Any) -> Any:
    return _batch_module(make(*args))  # Saved modules name this function.


def _batch_module(module: Any) -> Any:
    cls = type(module)
    if "forward" in vars(module):
        module.forward = batch(module.forward)
    elif cls.forward is nn.Module.forward:
        raise TypeError(
            f"This {cls.__name__} has no forward for matchbox.batch to decorate. Decorate its "
            "class, one of its methods, or the modules that it holds."
        )
    elif target_of(cls.forward) is None:
        # A parametrized module has a class to itself already, which PyTorch goes on to change.
        own = cls.__module__ == nn.utils.parametrize.__name__
        module.__class__ = _batch_class(cls) if own else _subclass(cls)
    return module


def _subclass(cls: Any) -> Any:
    known = _SUBCLASSES.get(cls)
    if known is None:
        names = {name: getattr(cls, name) for name in ("__module__", "__qualname__", "__doc__")}
        meta = type(type(cls).__name__, (type(cls),), {"mro": _mixed_in})
        known = meta(cls.__name__, (cls,), names)
        known.forward = _inherit(known, "forward", cls.forward)
        _batch_generate(known)
        if getattr(cls, "cls_to_become", None):  # A lazy module changes its class when it runs.
            known.cls_to_become = _subclass(cls.cls_to_become)
        _SUBCLASSES[cls] = known
    return known


def source(function: Any) -> str:
    """Return the code that `batch` runs in place of `function`, for reading.

    `function` is anything that `batch` takes, decorated or not. A class gives all its methods.
    The functions that it calls are left out, and the text may change between releases.
    Raises `TypeError` if there is no Python code to rewrite, as for PyTorch's own modules.
    """
    found = _functions(function)
    if not found:
        raise TypeError(
            f"matchbox rewrites no Python code for {function!r}. source takes a function, a "
            "method, a property, a class or a module that is written in Python, outside PyTorch."
        )
    return "\n\n".join(refusing_unsupported(source_of, own) for own in dict.fromkeys(found))


def _functions(target: Any) -> list[FunctionType]:
    if isinstance(target, type):
        names = [name for name in vars(target) if not name.startswith("__")]
        members = [inspect.getattr_static(target, n, None) for n in (*names, "forward", "__call__")]
        kinds = (FunctionType, staticmethod, classmethod, property, _Batched)
        methods = [member for member in members if isinstance(member, kinds)]
        return [f for method in methods for f in _functions(method) if not is_lazy(f)]
    if isinstance(target, nn.Module):
        return _functions(target.forward)
    if isinstance(target, property):
        return _functions(target.fget) + _functions(target.fset)
    for name in ("__func__", "__wrapped__"):
        if hasattr(target, name):
            return _functions(getattr(target, name))
    if isinstance(target, (functools.partial, functools.cached_property)):
        return _functions(target.func)
    if not isinstance(target, FunctionType):
        target = inspect.getattr_static(type(target), "__call__", None)
        return _functions(target) if isinstance(target, FunctionType) else []
    return [target] if is_rewritable(target) else []
