"""Views: batches that would share memory in a loop, though repacking copies it.

A view knows the op that made it from its parent, so a write to either can reach the other.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from matchbox import private, upcalls
from matchbox.masked import MaskedBatch, wrap
from matchbox.tracking import ownership, strides
from matchbox.tracking.ownership import Origin
from matchbox.values.base import PerExample, rebuild

_origin = functools.partial(tuple.__new__, Origin)  # Without the Python of `Origin(...)`.


def _remember(refs: list[Any], batch: MaskedBatch) -> None:
    if len(refs) > 4 and len(refs).bit_count() == 1:  # At powers of two, so the cost stays linear.
        refs[:] = [ref for ref in refs if ref() is not None]
    refs.append(weakref.ref(batch))


def note_copy(batch: MaskedBatch, storage: int) -> None:
    """Record that a batch stands for plain memory, and would miss a write to it."""
    scope = ownership.current()
    if scope is not None:
        _remember(scope.copied.setdefault(storage, []), batch)


def link_view(
    view: MaskedBatch, func: Any, args: tuple[Any, ...], kwargs: Any, item: int | None = None
) -> None:
    adopt(view, _origin((args[0], func, args[1:], kwargs, item, torch.is_grad_enabled())))


def adopt(view: Any, origin: Any) -> None:
    view._origin, parent = origin, origin.parent
    strides.note_view(view)
    if type(parent) is not MaskedBatch:
        note_copy(view, private.storage_id(parent))
        follow(view, parent)
        return
    if parent._layout.lanes.cohort.fork is not view._layout.lanes.cohort.fork:
        return  # Nothing can write to the parent until the fork, and this view with it, has ended.
    if parent._views is None:
        parent._views = [weakref.ref(view)]
    else:
        _remember(parent._views, view)
    if parent._plain is not None:
        follow(view, parent._plain)


def follow(view: MaskedBatch, plain: Tensor) -> None:
    """Have a view of a plain tensor check for writes to it, which nothing sees outside a call."""
    with private.unobserved():
        rows, version, shape = view._rows, private.version(plain), plain.shape

    def fetch(view: MaskedBatch) -> Tensor:
        with private.unobserved():
            if private.version(plain) == version or plain.shape != shape:
                return rows
        view._rows = rows
        try:
            upcalls.refresh_view(view)
        except BaseException:
            del view._rows
            raise
        follow(view, plain)
        return view._rows

    vars(view).pop("_rows", None)
    view._plain, vars(view)["_fetch"] = plain, fetch


def cut(view: MaskedBatch) -> None:
    """Make a view a tensor in its own right."""
    view._recipe, view._permuted = strides.state_of(view)
    parent, view._origin = view._origin.parent, None
    parent._views = [ref for ref in parent._views if ref() is not view]


def views_of(x: MaskedBatch) -> list[MaskedBatch]:
    """The live views of `x`, but for those that have expired."""
    return [view for ref in x._views or () if (view := ref()) is not None]


def expire(view: MaskedBatch, read: Callable[[MaskedBatch], Tensor]) -> None:
    """Have a view get its rows from `read(parent)` when it is next used.

    Until then further writes need not visit it, so a loop may keep a view of every step.
    """
    parent = view._origin.parent
    if views_of(view):  # A later write can find those only through this one.
        view._rows = read(parent)
        return
    expired = vars(parent).setdefault("_expired", weakref.WeakValueDictionary())

    def fetch(view: MaskedBatch) -> Tensor:
        view._rows = read(parent)
        del vars(view)["_fetch"], expired[id(view)]
        _remember(parent._views, view)
        return view._rows

    expired[id(view)], vars(view)["_fetch"] = view, fetch
    del view._rows


def drop_expired(x: MaskedBatch) -> None:
    if expired := vars(x).get("_expired"):
        x._views = [weakref.ref(view) for view in views_of(x) if id(view) not in expired]


def step_aside(x: MaskedBatch) -> MaskedBatch:
    """A new batch that takes over the place of `x` among its views and its parent."""
    for view in list(vars(x).get("_expired", {}).values()):
        view._fetch(view)
    heir = wrap(x._rows, x._layout, x._axes)
    heir._twins, x._twins = x._twins, None
    heir._recipe, heir._permuted = x._recipe, x._permuted
    if x._origin is not None:
        if siblings := getattr(x._origin.parent, "_views", None):
            siblings[:] = [ref for ref in siblings if ref() is not x]
        adopt(heir, x._origin)
    for view in views_of(x):
        adopt(view, view._origin._replace(parent=heir))
    x._origin = x._views = vars(x)["_positions"] = None
    return heir


def frozen(value: Any) -> Any:
    """A view's arguments as they are now, so that a later `i += 1` does not move `x[i]`."""
    if value is None or type(value) is int:
        return value
    if type(value) is MaskedBatch:
        return wrap(value._rows, value._layout, value._axes)
    if type(value) is Tensor and not value.dim():
        with private.unobserved():
            return value.clone()
    if isinstance(value, (tuple, list)) and not isinstance(value, PerExample):
        return rebuild(value, [frozen(item) for item in value])
    if type(value) is dict:
        return {key: frozen(item) for key, item in value.items()}
    if type(value) is slice:
        return slice(frozen(value.start), frozen(value.stop), frozen(value.step))
    return value


def root_of(x: Tensor) -> Tensor:
    while isinstance(x, MaskedBatch) and x._origin is not None:
        x = x._origin.parent
    return x
