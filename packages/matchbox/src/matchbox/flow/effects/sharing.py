"""Which examples can see an object, and what happens when only some of them change it."""

from collections.abc import Callable
from types import CellType
from typing import Any

from torch import Tensor

from matchbox.errors import RUN_ALONE, refusal
from matchbox.flow.effects import changes, slots
from matchbox.flow.effects.changes import PendingChanges
from matchbox.flow.per_group import active
from matchbox.merge import UNSET, merge
from matchbox.outside import journal
from matchbox.state.call import CALL
from matchbox.state.lanes import ACTIVE, Lanes, diverged
from matchbox.tracking import ownership
from matchbox.values.base import PerExample, lanes_for
from matchbox.values.lists import LocalList


def visible_to(held: Lanes | None, lanes: Lanes) -> Lanes:
    """The examples that can see a container which `held` made: all, if it predates this batch."""
    same = held is not None and held.total == lanes.total and held.cohort.fork is lanes.cohort.fork
    return held if held is not None and same else lanes.everyone()


def bystanders(container: Any) -> Lanes | None:
    """The examples that can see an object but are not running, and so must not see it change.

    None if there are none, or if the change is noted as pending, to be settled later.
    """
    ownership.require_own_object(container)
    lanes, pending = ACTIVE.get(), CALL.get().pending
    if lanes is None or (lanes.count == lanes.total and (pending is None or not changes.settled())):
        return None
    local = isinstance(container, LocalList) or hasattr(type(container), "_make_uneven")
    held = container._held if local else ownership.makers(container)
    if held is None and pending is not None:
        if (items := slots.container_of(container)) is not None:
            pending.note(items, [changes.running_author()])
        return None
    return (visible_to(held, lanes) - lanes) or None


def shared_change(action: str, container: Any) -> Exception:
    """The refusal of a change that bystanders would see."""
    return refusal(
        f"Only some examples {action} this {type(container).__name__}, but all of them share it. "
        "Make it, or a copy such as list(items) or dict(items), under @matchbox.batch, or change "
        f"it outside the branch or loop. {RUN_ALONE}"
    )


def merge_assigned(others: Lanes, old: Any, new: Any) -> Any:
    """What a slot holds once the running examples have assigned `new`. `others` keep `old`."""
    guests = CALL.get().guests
    if guests and isinstance(old, PerExample) and not guests.knows(old._lanes.cohort):
        old = UNSET  # It is left from an earlier batch.
    return merge([(lanes_for(new), new), (others, old)])


def call_and_settle(func: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call a constructor or a property, and settle what it changes outside the call."""
    with PendingChanges(active()) as pending:
        return pending.call(func, *args, **kwargs)


def assign_pending(target: Any, name: str, assign: Callable[[], None]) -> bool:
    """Run `assign` as a pending change, if those are being noted. Returns whether it has."""
    pending = CALL.get().pending
    if pending is None or isinstance(target, Tensor) or ownership.makers(target) is not None:
        return False
    old = slots.get(target, name)
    assign()
    if active() == pending.lanes:
        pending.remember(target, name, old)
    else:
        changes.settle(target, name, old, active())
    return True


def check_rebinding(name: str, holder: CellType | dict[str, Any]) -> None:
    """Note as pending, or refuse, an assignment by some examples to a variable of all."""
    if (pending := CALL.get().pending) is not None and pending.lanes == active():
        key = (name,) if isinstance(holder, dict) else "cell_contents"
        pending.remember(holder, key, slots.get(holder, key))
    elif diverged():
        raise refusal(journal.outer_fault(name))
