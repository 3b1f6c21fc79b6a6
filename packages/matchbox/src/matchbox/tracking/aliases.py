"""Remember which batches would share memory in a loop, since repacking copies it.

A *view* knows the op that made it from its parent, so a write to one can reach the other.
*Twins* are the same tensor for some examples only, as after `if c: y = x`. A write to one reaches
the other. If one stands for a view of the other, the write is refused while both are alive.
"""

import copy
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from matchbox import private, upcalls
from matchbox.masked import MaskedBatch, wrap
from matchbox.tracking import ownership, strides
from matchbox.tracking.ownership import Origin, Scope
from matchbox.values.base import PerExample, rebuild
from matchbox.values.grouped import Parts


def _remember(refs: list[Any], batch: MaskedBatch) -> None:
    if len(refs).bit_count() == 1:  # At powers of two, so the cost stays linear.
        refs[:] = [ref for ref in refs if ref() is not None]
    refs.append(weakref.ref(batch))


def _borrow(batch: MaskedBatch, storage: int) -> None:
    scope = ownership.current()
    if scope is not None:
        _remember(scope.copied.setdefault(storage, []), batch)


def link_view(
    view: MaskedBatch, func: Any, args: tuple[Any, ...], kwargs: Any, item: int | None = None
) -> None:
    adopt(view, Origin(args[0], func, args[1:], kwargs, item, torch.is_grad_enabled()))


def adopt(view: Any, origin: Any) -> None:
    view._origin, parent = origin, origin.parent
    strides.note_view(view)
    if not isinstance(parent, MaskedBatch):
        _borrow(view, private.storage_id(parent))
        follow(view, parent)
        return
    if parent._views is None:
        parent._views = []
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


def deep_copy(x: MaskedBatch, memo: dict[Any, Any]) -> MaskedBatch:
    """Copies that are made together share memory as the originals do."""
    with private.unobserved():
        if not x._rows.is_leaf:
            copy.deepcopy(x._rows)  # PyTorch's error.
        chain = [x]
        while isinstance(chain[-1], MaskedBatch) and chain[-1]._origin is not None:
            chain.append(chain[-1]._origin.parent)
        made: Any = None
        for old in reversed(chain):
            key = "batch", id(old)
            if key not in memo:
                memo[key] = old, _copied(old, made, memo)
            made = memo[key][1]
    return made  # type: ignore[no-any-return]


def _copied(x: Tensor, parent: Tensor | None, memo: dict[Any, Any]) -> Tensor:
    """A base that is no leaf cannot be copied itself, but its views still share its memory."""
    rows = x._rows if isinstance(x, MaskedBatch) else x
    rows = copy.deepcopy(rows if rows.is_leaf else rows.detach(), memo)
    if not isinstance(x, MaskedBatch):
        return rows
    made = wrap(rows, x._layout, x._axes)
    made._recipe, made._permuted, made._twins = x._recipe, x._permuted, []
    for family, bits, role in x._twins or ():
        memo.setdefault(("family", id(family)), Family()).admit(made, bits, role)
    if parent is not None:
        adopt(made, x._origin._replace(parent=parent, grad_enabled=False))
    return made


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


class Family:
    """Tensors that share memory for some examples.

    A member is a weak reference, the bits of those examples, and a *role*. Members with the same
    role are one and the same tensor there. Each batch lists its `(family, bits, role)` in `_twins`.
    """

    __slots__ = ("__weakref__", "members", "memory")

    def __init__(self, founder: Any = None, bits: int = 0) -> None:
        self.members: list[tuple[Any, int, Any]] = (
            [] if founder is None else [(weakref.ref(founder), bits, None)]
        )
        self.memory: Any = None  # For plain tensors: a weak reference to their storage, and its id.

    def admit(self, batch: MaskedBatch, bits: int, role: Any) -> None:
        if len(self.members) > 3 and len(self.members).bit_count() == 1:
            self.members = [member for member in self.members if member[0]() is not None]
        self.members.append((weakref.ref(batch), bits, role))
        batch._twins.append((self, bits, role))
        if self.memory is not None and self.memory[0]() is not None:
            _borrow(batch, self.memory[1])


def _family_of(plain: Tensor) -> tuple[Family, Any]:
    """The one family of all plain tensors with this memory, and the role of this one."""
    scope, key = ownership.current() or Scope(), private.storage_id(plain)
    family = scope.families.get(key)
    if family is None or family.memory[0]() is None:
        family = scope.families[key] = Family()
        family.memory = weakref.ref(plain.untyped_storage()), key
    for ref, _, role in family.members:
        if ref() is plain:
            return family, role
    if not scope.owns(plain):  # It may die before the tensor that it is a view of.
        family.members.append((family.memory[0], -1, object()))
    family.members.append((weakref.ref(plain), -1, role := object()))
    return family, role


def families_of(root: Tensor) -> list[tuple[Family, int, Any]]:
    """The `_twins` of a batch, or the like for a plain tensor."""
    if isinstance(root, MaskedBatch):
        return root._twins or []
    scope = ownership.current()
    with private.unobserved():
        family = scope.families.get(private.storage_id(root)) if scope else None
    if family is None:
        return []
    return [(family, bits, role) for ref, bits, role in family.members if ref() is root]


def link_array(array: Any, source: MaskedBatch, bits: int) -> None:
    """`source.numpy()` is a copy, so neither may be written to while it lives."""
    array.flags.writeable = False
    root = root_of(source)
    if isinstance(root, MaskedBatch):
        family = Family(root, bits)
        # The array's slices keep its base alive.
        family.members.append((weakref.ref(array.base), bits, object()))
        root._twins = [*(root._twins or ()), (family, bits, None)]


def _relatives(x: Any, bits: int) -> Iterator[tuple[Tensor, int, bool]]:
    """Each live twin, the examples that it is one for, and whether it has the role of `x`."""
    for family, own, role in getattr(x, "_twins", None) or ():
        for ref, theirs, other in family.members if own & bits else ():
            if theirs & own & bits and (twin := ref()) is not None and twin is not x:
                yield twin, theirs & own & bits, other is role


def live_twins(x: Any, bits: int) -> Iterator[Tensor]:
    """The other tensors that share memory with `x` for one of these examples."""
    return (twin for twin, _, _ in _relatives(x, bits))


def identical_twins(x: Any, bits: int) -> list[tuple[Tensor, int]]:
    """The live twins of `x` with their examples, or none unless each is the very same tensor."""
    found: dict[int, tuple[Tensor, int]] = {}
    for twin, common, same in _relatives(x, bits):
        if not same:
            return []
        found[id(twin)] = twin, common | found.get(id(twin), (None, 0))[1]
    # `numpy()` founds a family of its own, which only the batch that it was called on knows.
    for twin, common in found.values():
        if not all(same for _, _, same in _relatives(twin, common)):
            return []
    return list(found.values())


def has_only_twins(plain: Tensor) -> bool:
    """Whether batches have copied this plain tensor, but none stands for a view of it."""
    scope = ownership.current()
    if scope is None or not scope.families or not scope.owns(plain):
        return False
    key = private.storage_id(plain)
    family = scope.families.get(key)
    copies = [batch for ref in scope.copied.get(key, ()) if (batch := ref()) is not None]
    if family is None or not any(ref() is plain for ref, _, _ in family.members):
        return False
    return all(any(own is family for own, _, _ in x._twins or ()) for x in copies)


@contextmanager
def released(plain: Tensor) -> Iterator[None]:
    """Let go of a plain tensor so that it can become a batch, which keeps its twins."""
    scope = ownership.current()
    if scope is None or not has_only_twins(plain):
        yield
        return
    (family, role), key = _family_of(plain), private.storage_id(plain)
    copies = scope.copied.pop(key, [])
    family.members = [member for member in family.members if member[0]() is not plain]
    try:
        yield
    finally:
        family.members.append((weakref.ref(plain), -1, role))
        if isinstance(plain, MaskedBatch):
            plain._twins = [(family, plain._lanes.bits, role)]
        else:
            scope.copied[key] = copies


def link_twins(merged: MaskedBatch, parts: Parts) -> None:
    merged._twins = []
    for lanes, value in parts:
        root, left = root_of(value), lanes.bits
        view = None if root is value else weakref.ref(value)  # A view's own role.
        if not isinstance(root, MaskedBatch):
            family, role = _family_of(root)
            family.admit(merged, left, view or role)
            continue
        for family, bits, role in root._twins or ():
            if bits & left:
                family.admit(merged, bits & left, view or role)
                left &= ~bits
        if left:
            family = Family(root, left)
            family.admit(merged, left, view)
            root._twins = [*(root._twins or ()), (family, left, None)]
