"""Attempts to run code out of order, which is right only if that code changes nothing.

Whatever would change something, or depends on the order, first calls `forbid`. That gives up the
attempt while it has had no effect, and the code runs again in order. So does any exception.
"""

from typing import Any

from matchbox.errors import mark_partial, user_line
from matchbox.state.call import CALL


class Abort(BaseException):
    """The running attempt cannot go on. It never reaches the user's code."""

    def __init__(self) -> None:
        mark_partial(self)  # So that no handler takes it.


class Speculation:
    """One attempt. In a `fork`, an item may change what it has made. Otherwise nothing may."""

    def __init__(self, site: Any, fork: Any, outer: "Speculation | None") -> None:
        self.site, self.fork, self.outer = site, fork, outer
        self.reason = ""  # Why it was given up. It stays, even if something swallows the `Abort`.
        self.uniform = False  # Whether all examples have the same items, as with `range(8)`.
        self.reached: set[Any] = set() if outer is None else outer.reached  # Loops within it.

    def first_of_its_site(self) -> "Speculation | None":
        """In a recursion, the outermost attempt around this one that is for the same loop."""
        first, outer = None, self.outer
        while outer is not None:
            first, outer = outer if outer.site == self.site else first, outer.outer
        return first


def forbid(reason: str, forks_only: bool = False) -> None:
    """Give up the running attempt, if there is one. `reason` is what the user's line does."""
    speculation = CALL.get().speculation
    if speculation is not None and (speculation.fork is not None or not forks_only):
        speculation.reason = speculation.reason or f"{user_line()} {reason}"
        raise Abort


def require_own(makers: Any, what: Any) -> None:
    """Before a change to something that the lanes `makers` made, or that predates the call."""
    speculation = CALL.get().speculation
    if speculation is not None and (
        makers is None or speculation.fork is None or makers.cohort.fork is not speculation.fork
    ):
        forbid(f"changes a {getattr(what, '_kind', type(what)).__name__} that outlives one step")
