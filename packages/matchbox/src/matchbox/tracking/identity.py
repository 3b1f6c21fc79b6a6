"""Which objects would be one and the same in a loop, though a join has given us a new one.

Tensors know from their twins. Tuples take no weak reference, so a call holds those that it has
joined, and lets go of each when it finds that nothing else refers to it.
"""

import sys
import weakref
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from matchbox.errors import refusal
from matchbox.masked import MaskedBatch
from matchbox.state.lanes import ACTIVE, Lanes
from matchbox.state.speculation import forbid
from matchbox.tracking import aliases, ownership, twins
from matchbox.values.grouped import Parts
from matchbox.values.number import Number

_ALL = -1


def link_tuples(merged: tuple[Any, ...], parts: Parts) -> None:
    """Record what a tuple stands for. A *family* has the bits of each member, by its id."""
    scope = ownership.current()
    if scope is None:
        return
    known = scope.tuples
    if len(known) < 32 or len(known) > 2 * scope.tuples_alive:  # So the cost stays linear.
        forget_tuples()
    families = []
    for lanes, value in parts:
        for family in known.setdefault(id(value), (value, [{id(value): _ALL}]))[1]:
            if bits := family[id(value)] & lanes.bits:
                families += [] if id(merged) in family else [family]
                family[id(merged)] = family.get(id(merged), 0) | bits
    known[id(merged)] = merged, families


def forget_tuples() -> None:
    """Let go of dead tuples. The tensors in them would stand in the way of a write."""
    scope = ownership.current()
    if scope is not None and (known := scope.tuples):
        for key in reversed(list(known)):  # An outer tuple comes before those that it holds.
            if sys.getrefcount(known[key][0]) <= 2:
                for family in known.pop(key)[1]:
                    del family[key]
        scope.tuples_alive = len(known)


def copies(x: Any) -> Iterator[tuple[Any, int]]:
    """Each live object that is `x` for some examples, with their bits. The oldest comes first."""
    scope = ownership.current()
    _require_known(x)
    if isinstance(x, tuple) and scope is not None and id(x) in scope.tuples:
        forget_tuples()
        for joined in scope.tuples[id(x)][1]:
            yield from (
                (scope.tuples[key][0], bits & joined[id(x)]) for key, bits in joined.items()
            )
    elif isinstance(x, Tensor) and not isinstance(x, Number):
        root = aliases.root_of(x)
        for family, bits, role in twins.families_of(root):
            role = role if x is root else weakref.ref(x)
            if isinstance(role, weakref.ref) and (view := role()) is not None:
                yield view, bits
            for ref, theirs, other in family.members:
                if other is role and theirs & bits and (twin := ref()) is not None:
                    yield twin, theirs & bits


def _require_known(x: Any) -> None:
    """A fork does not keep track of which object each of its values stands for."""
    lanes, root = ACTIVE.get(), aliases.root_of(x)
    is_tensor = isinstance(x, Tensor) and not isinstance(x, Number)
    if lanes and (isinstance(x, tuple) or (is_tensor and twins.is_from_around(root, lanes))):
        forbid("asks which object a value is", forks_only=True)
    loans = twins.loans_of(root) if is_tensor else []
    if loans:
        forbid("asks which object a value is", forks_only=True)
    if any(loan.hides_identity for loan in loans):
        raise refusal(
            "This tensor comes from a recursion that ran for many nodes at once, and may also be "
            "another of its results. Return a clone() from the recursive function."
        )


def originals(x: Any, lanes: Lanes) -> list[tuple[Lanes, Any]]:
    """For each example, the oldest live object that is `x`."""
    found, left = [], lanes.bits
    if isinstance(x, (MaskedBatch, tuple)):
        for copy, bits in copies(x):
            if bits & left:
                found.append((lanes.some(bits & left) & lanes, copy))
                left &= ~bits
    return [*found, (lanes.some(left) & lanes, x)] if left else found


def same(left: Any, right: Any) -> int:
    """The bits of the examples for which `left is right`."""
    found = _ALL if left is right else 0
    if not found:
        _require_known(right)
    for copy, bits in () if found else copies(left):
        found |= bits if copy is right else 0
    return found
