"""`raise` and `try`, when examples raise or jump at different points."""

import sys
from collections.abc import Callable
from typing import Any

from matchbox.errors import is_partial, mark_partial
from matchbox.flow.per_group import active
from matchbox.flow.statements.frame import Frame, Parked, State, stow
from matchbox.merge import UNSET
from matchbox.state.call import CALL
from matchbox.state.lanes import ACTIVE, Lanes
from matchbox.state.raising import Catcher, Gone, abandon, survivors
from matchbox.state.speculation import forbid
from matchbox.values.base import unpack
from matchbox.values.grouped import Grouped


def to_raise(error: Any, cause: Any = UNSET) -> Any:
    """What `raise` raises. If errors differ, as with `KeyError(n)`, each group raises its own."""
    lanes = active()
    groups = error._within(lanes) if isinstance(error, Grouped) else [(lanes, error)]
    for part, own in groups:
        own = own() if isinstance(own, type) and issubclass(own, BaseException) else own
        if not isinstance(own, BaseException):
            return own  # Python refuses it.
        if cause is not UNSET:
            origin = unpack(cause, part)[0]
            own.__cause__ = origin() if isinstance(origin, type) else origin
        if part.count != part.total and not hasattr(own, "__notes__"):
            own.add_note(f"Raised for example {part.ids[0]}{' and others' * (part.count > 1)}.")
        if part is groups[-1][0] or not abandon(own, part):
            break
    if survivors(lanes) != part:
        mark_partial(own)
    ACTIVE.set(part)
    return own


class _TryBody(Catcher):
    """The body of a `try`. Examples that leave it early wait in groups, each with its reason."""

    _reads_error = True  # Otherwise, errors of one type wait together.

    def __init__(self, frame: Frame, state: Callable[[], State], catching: bool) -> None:
        super().__init__(active(), sys._getframe(2), catching)
        self.reason: Any = None
        self._frame, self._state, self._depth = frame, state, len(frame.loops)
        self._groups: dict[Any, tuple[Any, Parked]] = {}
        self._done: Parked = []

    def _wait(self, key: Any, reason: Any, lanes: Lanes) -> None:
        self._groups.setdefault(key, (reason, []))[1].append((lanes, stow(self._state())))

    def take(self, lanes: Lanes, error: BaseException) -> None:
        self._wait(id(error) if self._reads_error else type(error), error, lanes)
        super().take(lanes, error)

    def close(self) -> None:
        super().close()
        self._frame.release(self._depth)

    def throw(self) -> None:
        """Raise the running group's error again, if it has one."""
        if isinstance(self.reason, BaseException):
            try:
                raise self.reason
            finally:
                self.reason = None  # Its traceback holds this frame.

    def join(self, state: State) -> State:
        return self._frame.join(self._done, state, self.lanes)


class TryExcept(_TryBody):
    """`try` with `except`. The handlers run after the body, once for each kind of error."""

    def __init__(self, frame: Frame, state: Callable[[], State], reads_error: bool) -> None:
        super().__init__(frame, state, True)
        self._reads_error = reads_error

    def caught(self, error: BaseException) -> None:
        """An error has ended the body for all examples that were still in it."""
        if isinstance(error, KeyboardInterrupt) and active() != self.lanes:
            mark_partial(error)
        if not isinstance(error, Gone):
            if is_partial(error):  # A handler for it will refuse, and without one it is fatal.
                self._groups.clear()
            self.take(active(), error)
        self._frame.live = False

    def pending(self, state: State) -> bool:
        """Whether another group waits for a handler."""
        if self._groups:
            self._frame.park(self._done, state)
        return bool(self._groups)

    def resume(self, state: State) -> State:
        forbid("handles an exception")  # The attempt itself may have caused it.
        self.reason, parked = self._groups.pop(next(iter(self._groups)))
        self._frame.doubt(self.reason)
        return self._frame.join(parked, state, self.lanes)


class TryFinally(_TryBody):
    """`try` with `finally`. The block runs once for all, then each group goes its own way."""

    def __init__(self, frame: Frame, state: Callable[[], State]) -> None:
        super().__init__(frame, state, CALL.get().catcher is not None)
        self.value: Any = None
        self._ways: list[tuple[Any, Lanes]] = []  # The groups that entered the block.
        self._onward: list[tuple[Any, Lanes]] = []  # What is left of them after it.
        self._failed = False

    def jump(self, kind: str, value: Any = None) -> None:
        """A `return`, `break` or `continue` waits for the `finally` block."""
        if value is UNSET:
            UNSET.fail()
        self._wait((kind, id(value)), (kind, value), active())
        self._frame.live = False

    def caught(self, error: BaseException) -> bool:
        """Whether the examples that raised can wait for the block, instead of ending the call."""
        if not isinstance(error, Gone):
            waits = CALL.get().catcher is self and not isinstance(error, KeyboardInterrupt)
            if not waits or is_partial(error) or active() == self.lanes:
                self._failed = True
                return False
            self.take(active(), error)
        self._frame.live = False
        return True

    def gather(self, state: State) -> State:
        """Bring back all the waiting examples, to run the `finally` block together."""
        self.close()
        if self._failed:
            return state
        groups, self._groups = self._groups.values(), {}
        self._ways = [(why, Lanes.union(lanes for lanes, _ in own)) for why, own in groups]
        return self._frame.join([entry for _, own in groups for entry in own], state, self.lanes)

    def finish(self) -> None:
        """The block has run. If all examples raised in it, drop the error that led to it."""
        if self._failed and not self._frame.live:
            raise Gone

    def pending(self) -> bool:
        """Move on to the next group that has to raise or jump after the block."""
        if self._ways and self._frame.live:
            left = active()
            self._onward = [(why, lanes & left) for why, lanes in self._ways if lanes & left]
            if staying := left - Lanes.union(lanes for _, lanes in self._onward):
                self._done.append((staying, ()))
            self._frame.live = False
        self._ways = []
        if not self._onward:
            return False
        self.reason, lanes = self._onward.pop(0)
        if isinstance(self.reason, tuple):
            self.reason, self.value = self.reason
        self._frame.resume(lanes)
        return True
