"""f-strings, `%`, `str` and `format`: each example gets its own text."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

from matchbox import upcalls
from matchbox.flow import ledger
from matchbox.flow.implicit import operate
from matchbox.flow.paths import active
from matchbox.flow.per_group import by_group, users_method
from matchbox.merge import UNSET, merge
from matchbox.state.raising import in_parts
from matchbox.values.base import differs, own_fields, unpack
from matchbox.values.grouped import Grouped

_CONVERSIONS = {ord("s"): str, ord("r"): repr, ord("a"): ascii}


def render(func: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a function that makes text, on the values that each example would have in a loop."""
    if any(ledger.read(arg) is UNSET for arg in args):
        UNSET.fail()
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


def convert(func: Any, *args: Any, **kwargs: Any) -> Any:
    """`str`, `repr`, `ascii` or `format`."""
    if len(args) == 1 and type(args[0]) is Grouped:
        return by_group(lambda own: convert(func, own), args, args[0])
    if len(args) == 1 and func in (str, repr):
        inherits = func is repr or _inherits(args[0], "__str__")
        if method := users_method(args[0], "__repr__" if inherits else "__str__"):
            return upcalls.call(method, args[0])
    return render(func, *args, **kwargs)


def field(value: Any, conversion: int, spec: Any) -> Any:
    """One `{}` of an f-string."""
    if conversion != -1:
        value = convert(_CONVERSIONS[conversion], value)
    elif type(spec) is str and not spec and _inherits(value, "__format__"):
        return convert(str, value)
    return render(format, value, spec)


def concatenate(*parts: Any) -> Any:
    return render(lambda *own: "".join(own), *parts)


def modulo(left: Any, right: Any) -> Any:
    if type(left) is Grouped:
        return by_group(lambda own: modulo(own, right), (left,), left)
    return (
        render(operator.mod, left, right)
        if isinstance(left, (str, bytes))
        else operate(operator.mod, left, right)
    )
