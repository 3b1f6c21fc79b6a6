"""`if`. When the examples disagree, each arm runs for its own, and the variables are merged."""

from typing import Any

from matchbox.flow.effects import modes
from matchbox.flow.expressions.conditions import verdict
from matchbox.flow.per_group import active
from matchbox.flow.statements.frame import Frame, Parked, State, fetch, stow
from matchbox.state.lanes import Lanes


class _SplitBranch:
    """An `if` whose arms both run, each on its own examples."""

    def __init__(self, frame: Frame, lanes: Lanes, taken: Lanes, state: State) -> None:
        self._frame, self._lanes, self._rest = frame, lanes, lanes - taken
        self._before = stow(state)
        self._parked: Parked = []
        self._modes, self._by_sizes = modes.current(), lanes.cohort.split_by_sizes
        frame.resume(taken)

    def _end_arm(self) -> None:
        modes.require(self._modes)
        self._lanes.cohort.split_by_sizes = self._by_sizes

    def switch(self, state: State) -> State:
        self._end_arm()
        self._frame.park(self._parked, state)
        self._frame.resume(self._rest)
        before, self._before = self._before, ()
        return fetch(before, self._rest)

    def join(self, state: State) -> State:
        self._end_arm()
        return self._frame.join(self._parked, state, self._lanes)


def branch(frame: Any, condition: Any, state: State) -> tuple[Frame, bool | _SplitBranch]:
    """Start an `if`. If the examples disagree, those of its first arm are left running."""
    taken = verdict(condition)
    if isinstance(taken, bool):
        return frame, taken
    frame = frame.started()
    return frame, _SplitBranch(frame, active(), taken, state)
