"""Calls into NumPy. It needs real values, so a call that has per-example ones runs for each."""

import functools
from typing import Any

import numpy as np

from matchbox.flow.paths import active
from matchbox.flow.per_group import owners, shared_change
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


def is_numpy(func: Any) -> bool:
    if isinstance(getattr(func, "__self__", None), (np.ndarray, np.ufunc, *_GENERATORS)):
        return True
    module = getattr(func, "__module__", None)
    return isinstance(func, np.ufunc) or (type(module) is str and module.split(".")[0] == "numpy")


def call_numpy(func: Any, /, *args: Any, **kwargs: Any) -> Any:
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
        written += [owner] * (name in _WRITING_METHODS)
    elif name in _WRITERS:
        written += args[:1]
    elif isinstance(func, np.ufunc):
        written += args[func.nin :]
    for target in written:
        if target is not None and owners(target):
            raise shared_change(f"call {name}() on", target)
    result = func(*args, **kwargs)
    ownership.note_arrays(result, (owner, args, kwargs))
    return result
