"""Calls of classes that are written in Python."""

import dataclasses
from collections import UserDict, deque
from types import FunctionType, SimpleNamespace
from typing import Any

from matchbox import upcalls
from matchbox.flow.containers.local import localize
from matchbox.flow.effects.sharing import call_and_settle
from matchbox.flow.user_code import users_method
from matchbox.tracking import ownership

_ALLOCATORS = [kind.__new__ for kind in (object, list, dict, set, deque)]


def is_plain_class(cls: Any) -> bool:
    """Whether a call of this class runs an `__init__` in Python, or none, with no metaclass."""
    if type(cls).__call__ is not type.__call__:
        return False
    bare = cls.__init__ is object.__init__ and cls.__new__ is object.__new__
    return bare or type(cls.__init__) is FunctionType


def makes_new_objects(cls: Any) -> bool:
    """Whether each call gives a new instance. Another `__new__` may hand out a shared one."""
    return type(cls).__call__ is type.__call__ and cls.__new__ in _ALLOCATORS


def construct(cls: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """`cls(*args, **kwargs)`. The instance belongs to the running examples."""
    instance = cls.__new__(cls, *args, **kwargs)
    if not isinstance(instance, cls):
        return instance
    fresh = cls.__new__ is object.__new__
    if makes_new_objects(cls):
        ownership.note_object(instance)
    code = getattr(cls.__init__, "__code__", None)
    if code and code.co_filename == "<string>" and dataclasses.is_dataclass(cls):
        # This `__init__` has no source, so the calls that it would make are made here.
        given = {*code.co_varnames[1 : len(args) + 1], *kwargs}
        for field in dataclasses.fields(cls):
            if field.init and field.name not in given and callable(field.default_factory):
                kwargs = {**kwargs, field.name: upcalls.call(field.default_factory)}
        if fresh:
            if users_method(instance, "__post_init__"):
                _fill(instance, args, kwargs)
            else:
                instance.__init__(*args, **kwargs)
            return instance
    call_and_settle(instance.__init__, *args, **kwargs)
    if fresh and cls.__init__ is UserDict.__init__:  # Its dict keeps the examples apart.
        instance.data = localize(instance.data)
    return instance


def _fill(instance: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """A dataclass's `__init__`, run on a stand-in that holds back the call of `__post_init__`."""
    cls, calls = type(instance), list[Any]()
    fields = SimpleNamespace(__post_init__=lambda *given: calls.append(given))
    cls.__init__(fields, *args, **kwargs)
    del fields.__post_init__
    store = object.__setattr__ if cls.__dataclass_params__.frozen else setattr
    for name, value in vars(fields).items():
        store(instance, name, value)
    for given in calls:
        call_and_settle(instance.__post_init__, *given)
