"""Tensors that are one and the same for some examples only, as after `if c: y = x`.

A write to one of such *twins* reaches the other. If one stands for a view of the other, the write
is refused while both are alive.
"""

import copy
import functools
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from matchbox import private
from matchbox.masked import MaskedBatch, wrap
from matchbox.state.lanes import Lanes
from matchbox.tracking import ownership
from matchbox.tracking.aliases import adopt, note_copy, root_of
from matchbox.tracking.ownership import Scope
from matchbox.values.grouped import Parts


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
            note_copy(batch, self.memory[1])


class Loan(Family):
    """The batches of a fork that stand for `lenders`, or for views of them. None takes a write.

    If they are the very objects, `picks` gives the one that each lane has.
    """

    __slots__ = ("hides_identity", "lenders", "picks")
    _twins = None

    def __init__(
        self, lenders: list[Tensor], picks: Callable[[], dict[int, Tensor]] | None = None
    ) -> None:
        super().__init__()
        self.members.append((weakref.ref(self), -1, object()))
        self.lenders, self.picks = lenders, picks
        self.hides_identity = False  # Whether two of the batches may be one object in the loop.

    def cover(self, batch: MaskedBatch, bits: int = -1) -> MaskedBatch:
        batch._twins = batch._twins or []
        self.admit(batch, bits, None)
        return batch

    def freeze(self, lender: Tensor) -> None:
        """Refuse writes to a lender for as long as a batch of this loan is alive."""
        if isinstance(lender, MaskedBatch):
            family = Family(lender, -1)
            family.members.append((weakref.ref(self), -1, object()))
            lender._twins = [*(lender._twins or ()), (family, -1, None)]
        else:
            note_copy(self, private.storage_id(lender))  # type: ignore[arg-type]


def is_from_around(root: Tensor, lanes: Lanes) -> bool:
    """Whether `lanes` are items of a fork, and a tensor that is no view predates that."""
    if isinstance(root, MaskedBatch):
        return root._layout.lanes.cohort.fork is not lanes.cohort.fork
    scope = ownership.current()
    return lanes.cohort.fork is not None and not (scope and scope.made(root))


def loans_of(root: Tensor) -> list[Loan]:
    return [family for family, _, _ in getattr(root, "_twins", None) or () if type(family) is Loan]


def _family_of(plain: Tensor, scope: Scope) -> tuple[Family, Any]:
    """The one family of all plain tensors with this memory, and the role of this one."""
    key = private.storage_id(plain)
    family = scope.families.get(key)
    if family is None or family.memory[0]() is None:
        family = scope.families[key] = Family()
        copied = scope.copied  # New memory may get this id, and has no copies.
        family.memory = weakref.ref(plain.untyped_storage(), lambda _: copied.pop(key, None)), key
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
    (family, role), key = _family_of(plain, scope), private.storage_id(plain)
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
    merged._twins, scope = [], ownership.current()
    older, viewed = list[tuple[Lanes, Tensor]](), list[tuple[Lanes, Tensor]]()
    for lanes, value in parts:
        root, left = root_of(value), lanes.bits
        if is_from_around(root, lanes):
            is_new = type(value) is MaskedBatch and value._lanes.cohort.fork is lanes.cohort.fork
            (viewed if is_new else older).append((lanes, value))
            continue
        view = None if root is value else weakref.ref(value)  # A view's own role.
        if not isinstance(root, MaskedBatch):
            family, role = _family_of(root, scope := scope or Scope())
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
    for own, picks in (older, functools.partial(_by_lane, older)), (viewed, None):
        if own:
            bits = Lanes.union(lanes for lanes, _ in own).bits
            Loan([root_of(x) for _, x in own], picks).cover(merged, bits)


def _by_lane(parts: Parts) -> dict[int, Tensor]:
    return {lane: value for lanes, value in parts for lane in lanes.ids.tolist()}


def picks_of(x: MaskedBatch) -> dict[int, Tensor]:
    """The lanes of a fork for which `x` is an object from around it, each with that object."""
    found: dict[int, Tensor] = {}
    for family, bits, role in x._twins or ():
        if type(family) is Loan and family.picks is not None and role is None:
            own, lanes = family.picks(), x._lanes.some(bits & x._lanes.bits) & x._lanes
            found.update((lane, own[lane]) for lane in lanes.ids.tolist())
    return found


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
