"""NumPy needs real values, so a call that is given per-example ones runs once for each example."""

import functools
from types import FunctionType
from typing import Any

import numpy as np

from matchbox.flow.calls.alone import call_alone
from matchbox.flow.calls.native import check_reads
from matchbox.flow.calls.tables import FIRST, IN_PYTHON
from matchbox.flow.effects.sharing import bystanders, shared_change
from matchbox.flow.per_group import active
from matchbox.masked import MaskedBatch
from matchbox.merge import merge
from matchbox.outside import seeds
from matchbox.state.raising import in_parts
from matchbox.tracking import ownership
from matchbox.values.base import find, leaves, substitute, unpack

# These exist to be written to, so each example gets its own.
_BUFFERS = {"zeros", "ones", "empty", "full", "zeros_like", "ones_like", "empty_like", "full_like"}
_WRITERS = {"put", "put_along_axis", "putmask", "place", "copyto", "fill_diagonal", "at", "shuffle"}
_WRITING_METHODS = {"fill", "put", "sort", "partition", "resize", "__setitem__"}
_GENERATORS = (np.random.RandomState, np.random.Generator)


@FIRST.instance(np.ufunc)
@FIRST.method(np.ndarray, np.ufunc, *_GENERATORS)
@FIRST.module("numpy.")
def _call_native(func: Any, /, *args: Any, **kwargs: Any) -> Any:
    check_reads(func, args)
    is_ufunc = isinstance(func, np.ufunc) and len(args) == func.nin and "out" not in kwargs
    if is_ufunc and MaskedBatch in map(type, args):  # Of a tensor, it gives a tensor.
        return call_alone(func, args, kwargs)
    return _call_numpy(func, *args, **kwargs)


@IN_PYTHON.module("numpy.")
def _call_python(func: FunctionType, /, *args: Any, **kwargs: Any) -> Any:
    if f"{func.__module__}.".startswith("numpy."):
        return _call_numpy(func, *args, **kwargs)
    return func(*args, **kwargs)  # A decorator of NumPy's, around a function from elsewhere.


def _call_numpy(func: Any, /, *args: Any, **kwargs: Any) -> Any:
    name, lanes = getattr(func, "__name__", ""), active()
    draws = isinstance(getattr(func, "__self__", None), _GENERATORS) and "state" not in name
    if find((args, kwargs)) is None:
        if draws and seeds.is_seeded(func.__self__):
            return seeds.draw(func.__self__, lambda: _run(func, args, kwargs))
        if not draws and name not in _BUFFERS:
            return _run(func, args, kwargs)
    given = substitute((args, kwargs), lambda x: x.numpy() if isinstance(x, MaskedBatch) else x)
    calls = [functools.partial(_run, func, *own) for own in unpack(given, lanes)]
    return merge(in_parts(zip(lanes.singles(), calls, strict=True), lanes))


def _run(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    name, owner = getattr(func, "__name__", ""), getattr(func, "__self__", None)
    written = list(leaves(kwargs.get("out")))
    if isinstance(owner, np.ndarray):
        if name in _WRITING_METHODS:
            written.append(owner)
    elif name in _WRITERS:
        written += args[:1]
    elif isinstance(func, np.ufunc):
        written += args[func.nin :]
    for target in written:
        if target is not None and bystanders(target):
            raise shared_change(f"call {name}() on", target)
    result = func(*args, **kwargs)
    ownership.note_arrays(result, (owner, args, kwargs))
    return result
