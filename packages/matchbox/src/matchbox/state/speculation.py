"""Attempts to run code out of order, which is right only if that code changes nothing.

Whatever would change something, or depends on the order, first calls `forbid`. That gives up the
attempt while it has had no effect, and the code runs again in order. So does any exception.
"""

from collections.abc import Iterator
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
        self.scope = CALL.get().scope  # That of the code around it.
        self.hoists = False  # Whether it puts off some work of a loop's steps.
        self.effects: Any = None  # `forks.effects.Effects`, once there is one.
        # The attributes that it has read, with their owners and lanes. Inner attempts add theirs.
        self.reads: list[tuple[Any, Any, Any]] = [] if outer is None else outer.reads
        self.first_read = len(self.reads)
        self.reached: set[Any] = set() if outer is None else outer.reached  # Loops within it.

    def chain(self) -> Iterator["Speculation"]:
        """This attempt and those around it, from the inside."""
        own: Speculation | None = self
        while own is not None:
            yield own
            own = own.outer

    def first_of_its_site(self) -> "Speculation | None":
        """In a recursion, the outermost attempt around this one that is for the same loop."""
        *_, first = (own for own in self.chain() if own.site == self.site)
        return None if first is self else first


def forbid(reason: str, forks_only: bool = False) -> None:
    """Give up the running attempt, if there is one. `reason` is what the user's line does."""
    speculation = CALL.get().speculation
    if speculation is not None and (speculation.fork is not None or not forks_only):
        speculation.reason = speculation.reason or f"{user_line()} {reason}"
        raise Abort


def note_read(owners: Any, name: str, lanes: Any) -> None:
    """The running lanes read an attribute: each of its own object, or all of the one given."""
    if (speculation := CALL.get().speculation) is not None:
        speculation.reads.append((owners, name, lanes))


def require_own(makers: Any, what: Any) -> None:
    """Before a change to something that the lanes `makers` made, or that predates the call."""
    speculation = CALL.get().speculation
    if speculation is not None and (
        makers is None or speculation.fork is None or makers.cohort.fork is not speculation.fork
    ):
        forbid(f"changes a {getattr(what, '_kind', type(what)).__name__} that outlives one step")
