"""One call of a rewritten function, in which some examples wait while the others run.

At a branch or jump, rewritten code hands over the variables at stake as a tuple, the *state*, and
assigns what it gets back. Examples that cannot go on yet are *parked* with their state. Where
control joins, the states are merged.
"""

import weakref
from typing import Any

from matchbox import private
from matchbox.errors import RUN_ALONE, is_partial, mark_partial, refusal
from matchbox.flow.effects import changes, modes
from matchbox.flow.per_group import active
from matchbox.masked import MaskedBatch, wrap
from matchbox.merge import UNSET, merge
from matchbox.state.lanes import ACTIVE, Lanes
from matchbox.state.raising import Gone, abandon, survivors
from matchbox.values.grouped import Grouped

State = tuple[Any, ...]
Parked = list[tuple[Lanes, State]]


class Frame:
    """One call of a rewritten function. `live` is false while every example is parked."""

    __slots__ = ("_captured", "_caught", "_entry", "_left", "_modes", "_returned", "live", "loops")

    def __init__(self) -> None:
        self.live = True
        lanes = ACTIVE.get()
        self._entry = lanes = active() if lanes is None else lanes
        self._left = lanes.count
        self._returned: list[tuple[Lanes, Any]] = []
        self._captured: Parked = []
        self._modes = [modes.current()]  # And those of the first return, which may be in a `with`.
        self._caught: BaseException | None = None
        self.loops: list[Any] = []  # The `Loop`s under way that read a stream.

    def started(self) -> "Frame":
        return self

    def release(self, depth: int) -> None:
        """Let go of the iterators of loops that have ended, so that a generator cleans up now."""
        while len(self.loops) > depth:
            self.loops.pop().drop()
            changes.raise_deferred()

    def resume(self, lanes: Lanes) -> None:
        self.live = lanes.bits != 0
        if self.live:
            ACTIVE.set(lanes)

    def park(self, parked: Parked, state: State) -> None:
        """Make the running examples wait in `parked`, with their state."""
        if self.live:
            parked.append((active(), stow(state)))
            self.live = False

    def join(self, parked: Parked, state: State, within: Lanes) -> State:
        """Go on with the running and the parked examples together."""
        if not parked:
            return state
        self.park(parked, state)
        self.resume(Lanes.union(lanes for lanes, _ in parked) & within)
        states = [(lanes, fetch(own, lanes)) for lanes, own in parked]
        parked.clear()
        return tuple(merge([(lanes, own[i]) for lanes, own in states]) for i in range(len(state)))

    def leave(self, value: Any, captured: State = ()) -> bool:
        """`return value`. True if no example is left anywhere in the function."""
        if value is UNSET:
            UNSET.fail()
        lanes = self._entry if ACTIVE.get() is self._entry else active()
        self._returned.append((lanes, value))
        self._left -= lanes.count
        if self._left and len(self._returned) == 1:
            self._modes.append(modes.current())
        if captured and (self._left or self._captured):
            self._captured.append((lanes, stow(captured)))
        self.live = not self._left
        return self.live

    def result(self) -> Any:
        if not self._returned:
            raise Gone
        return self._returned[0][1] if len(self._returned) == 1 else merge(self._returned)

    def close(self, captured: State = ()) -> State:
        """The function ends. Closures may outlive it, so the variables they read are merged."""
        if self._captured:
            self.live = False
            captured = self.join(self._captured, captured, self._entry)
        if self.loops:
            self.release(0)
        if ACTIVE.get() is not (lanes := survivors(self._entry)):
            ACTIVE.set(lanes)
        self._caught = None  # Its traceback holds the frame that holds this object.
        if len(self._returned) > 1:
            modes.require(*self._modes)
        return captured

    def drop(self, error: BaseException) -> bool:
        """Park the running examples for a handler of `error`, if they can wait for one."""
        dropped = isinstance(error, Gone) or (self.live and abandon(error, active()))
        self.live &= not dropped
        return dropped

    def fail(self, error: BaseException, lanes: Lanes | None = None) -> None:
        """An exception leaves the function, or a block that `lanes` entered."""
        if active() != survivors(lanes or self._entry):
            mark_partial(error)
        self.doubt(error)

    def doubt(self, error: BaseException) -> None:
        """Note an error that only some examples may have raised, for `handled` to refuse."""
        self._caught = error if is_partial(error) else None

    def handled(self) -> None:
        """Called as a handler starts or a `with` ends. Refuses if that took a partial error."""
        error, self._caught = self._caught, None
        if error is not None:
            raise refusal(
                f"This would handle {type(error).__name__} for all examples, though only some "
                "may have raised it, in a place that the others cannot go on from. Move the try "
                f"closer to what raises, or test for the case with an if statement. {RUN_ALONE}"
            ) from error


class _Idle:
    """Stands for the frame until the function comes to a statement at which examples may wait."""

    __slots__ = ()
    live = True

    def started(self) -> Frame:
        return Frame()

    def drop(self, error: BaseException) -> bool:
        return False


IDLE = _Idle()


class _Stowed:
    """A batch in a parked state, held weakly beside its rows.

    A write to a batch must also reach each live copy that a merge has made of it. If waiting
    examples kept the old values of `h` alive, each `h += ...` would pay for them. They cannot
    change the rows, so the batch is built again from those if it has died.
    """

    __slots__ = ("_contents", "_ref", "_strides", "_twins")

    def __init__(self, x: MaskedBatch) -> None:
        self._ref, self._twins = weakref.ref(x), x._twins
        self._contents = x._rows, x._layout, x._axes
        self._strides = x._recipe, x._permuted

    def fetch(self, lanes: Lanes, made: dict[int, MaskedBatch]) -> MaskedBatch:
        x = self._ref()
        if x is None:
            x = made.get(id(self._ref))  # Two variables that named one batch still do.
        if x is None:
            x = made[id(self._ref)] = wrap(*self._contents)
            x._twins, (x._recipe, x._permuted) = [], self._strides
            for family, bits, role in self._twins or ():
                if bits & lanes.bits:
                    family.admit(x, bits & lanes.bits, role)
        return x


class _StowedGroups(list[tuple[Lanes, Any]]):
    """The groups of a `Grouped`."""


def stow(state: tuple[Any, ...]) -> tuple[Any, ...]:
    """A state as parked examples keep it."""
    return state and tuple(map(_stow, state))


def _stow(value: Any) -> Any:
    if type(value) is MaskedBatch and value._origin is None:
        return _Stowed(value)
    if type(value) is Grouped:
        return _StowedGroups((lanes, _stow(own)) for lanes, own in value._groups)
    return value


def fetch(state: tuple[Any, ...], lanes: Lanes) -> tuple[Any, ...]:
    """The state that `lanes` stowed."""
    if not state:
        return state
    made: dict[int, MaskedBatch] = {}
    with private.unobserved():
        return tuple([_fetch(value, lanes, made) for value in state])


def _fetch(value: Any, lanes: Lanes, made: dict[int, MaskedBatch]) -> Any:
    if type(value) is _StowedGroups:
        return Grouped([(part, _fetch(own, lanes, made)) for part, own in value])
    return value.fetch(lanes, made) if type(value) is _Stowed else value
