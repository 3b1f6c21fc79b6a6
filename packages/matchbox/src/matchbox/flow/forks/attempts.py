"""Begin, finish or give up an attempt to run a loop out of order."""

import contextlib
from typing import Any, NoReturn

from matchbox import private
from matchbox.diagnostics import report
from matchbox.errors import BatchError
from matchbox.flow.effects import modes
from matchbox.flow.forks import effects
from matchbox.flow.per_group import active
from matchbox.state.call import CALL
from matchbox.state.lanes import ACTIVE, Lanes, Narrowed
from matchbox.state.raising import Gone
from matchbox.state.speculation import Abort, Speculation
from matchbox.tracking.ownership import Scope


def is_allowed(site: Any) -> bool:
    """Whether to attempt the loop that `site` stands for.

    A failure is remembered only until the call ends, so results never depend on earlier calls.
    """
    state = CALL.get()
    if state.lockstep is None or site in state.lockstep or (scope := state.scope) is None:
        return False
    # A seeded generator gives its numbers in the loop's order.
    return not scope.seeded and scope.settled is None


class Attempt:
    """It runs from its making until `commit` or `fail`, on `items` if those are a fork's lanes."""

    def __init__(self, site: Any, items: Lanes | None = None) -> None:
        self._site, self._lanes, self._modes = site, active(), modes.current()
        self._outer = outer = CALL.get()
        self._own = items or self._lanes
        self.speculation = Speculation(site, items and items.cohort.fork, outer.speculation)
        state = outer.but(speculation=self.speculation, catcher=None, pending=None)
        if items is not None:  # All that exists so far is from outside this scope.
            state.scope, state.narrowed = Scope(), Narrowed()
            state.scope.thread, state.scope.sources = outer.scope.thread, outer.scope.sources
            ACTIVE.set(items)
        CALL.set(state)

    def commit(self) -> None:
        """Go back to the code around. If this raises, call `fail`."""
        if self.speculation.reason:
            self.give_up("")
        if self.speculation.effects and effects.is_disputed(self.speculation, self._own):
            self.give_up("a step reads or sets an attribute that another step sets")
        modes.require(self._modes)
        self._leave()

    def _leave(self) -> None:
        CALL.set(self._outer)
        ACTIVE.set(self._lanes)

    def give_up(self, reason: str) -> NoReturn:
        self.speculation.reason = self.speculation.reason or reason
        raise Abort

    def fail(self, error: BaseException) -> bool:
        """Go back as if nothing had run. False if the error must go on all the same."""
        self._leave()
        if (made := self.speculation.effects) is not None:
            made.undo()
        with contextlib.suppress(BatchError):
            modes.require(self._modes)  # It puts them back.
        if (
            not isinstance(error, (Exception, Abort, Gone))
            or type(error) is private.STOP_RECOMPUTING
        ):
            return False
        if made is not None and made.wanted is not None:
            return True
        reason, outer = self.speculation.reason, self._outer.speculation
        # The fault may lie with an attempt around this one, and in order it would only recur.
        if not reason and not isinstance(error, BatchError) and outer is not None:
            return False
        reason = reason or (
            str(error) if isinstance(error, BatchError) else f"it raised {type(error).__name__}"
        )
        # A recursion is given up as a whole, or each level would run it again.
        if (first := self.speculation.first_of_its_site()) is not None:
            first.reason = first.reason or reason
            raise Abort
        if self._site not in self._outer.lockstep:
            self._outer.lockstep.add(self._site)
            for entry in report.loops():
                entry.reason = reason
        return True
