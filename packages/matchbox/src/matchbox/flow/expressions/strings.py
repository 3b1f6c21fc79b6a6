"""f-strings, `%`, `str` and `format`: each example gets its own text."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

from matchbox import upcalls
from matchbox.flow.effects import changes
from matchbox.flow.expressions.operators import operate
from matchbox.flow.per_group import active, by_group
from matchbox.flow.user_code import special_methods, users_method
from matchbox.merge import UNSET, merge
from matchbox.state.call import CALL
from matchbox.state.raising import in_parts
from matchbox.state.speculation import forbid
from matchbox.values.base import differs, leaves, own_fields, unpack
from matchbox.values.columns import ATOMS
from matchbox.values.grouped import Grouped

_CONVERSIONS = {ord("s"): str, ord("r"): repr, ord("a"): ascii}


def render(func: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a function that makes text, on the values that each example would have in a loop."""
    if not kwargs and ATOMS.issuperset(map(type, args)):
        return func(*args)
    if any(changes.check_read(arg) is UNSET for arg in args):
        UNSET.fail()
    if CALL.get().speculation is not None and any(map(special_methods, map(type, leaves(args)))):
        forbid("formats an object of yours")
    if not differs((args, kwargs)):
        return func(*args, **kwargs)
    lanes = active()
    calls = []
    for lane, given in zip(lanes.singles(), unpack((args, kwargs), lanes), strict=True):
        mine, named = own_fields(given, lane)
        calls.append((lane, partial(func, *mine, **named)))
    return merge(in_parts(calls, lanes))


def _inherits(value: Any, name: str) -> bool:
    return getattr(type(value), name) is getattr(object, name)


def to_text(func: Any, *args: Any, **kwargs: Any) -> Any:
    """`str`, `repr`, `ascii` or `format`."""
    if len(args) == 1 and type(args[0]) is Grouped:
        return by_group(args[0], lambda own: to_text(func, own), args)
    if len(args) == 1 and func in (str, repr):
        inherits = func is repr or _inherits(args[0], "__str__")
        if method := users_method(args[0], "__repr__" if inherits else "__str__"):
            return upcalls.call(method, args[0])
    return render(func, *args, **kwargs)


def format_field(value: Any, conversion: int, spec: Any) -> Any:
    """One `{}` of an f-string."""
    if type(value) in ATOMS and conversion == -1 and type(spec) is str:
        return format(value, spec)
    if conversion != -1:
        value = to_text(_CONVERSIONS[conversion], value)
    elif type(spec) is str and not spec and _inherits(value, "__format__"):
        return to_text(str, value)
    return render(format, value, spec)


def join_strings(*parts: Any) -> Any:
    return render(lambda *own: "".join(own), *parts)


def modulo(left: Any, right: Any) -> Any:
    if type(left) is Grouped:
        return by_group(left, lambda own: modulo(own, right))
    return (render if isinstance(left, (str, bytes)) else operate)(operator.mod, left, right)
