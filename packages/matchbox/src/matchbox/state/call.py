"""All that is known of the running call, in one context variable.

A `CallState` never changes. Code that needs another one enters it for a block, so a thread or
task that has a copy of the context cannot disturb this one. The running examples are kept beside
it, in `lanes.ACTIVE`, since they change with each branch and jump, and not block by block.
"""

from contextvars import ContextVar
from typing import Any


class CallState:
    """The defaults are those outside any call. The records belong to the layers above."""

    scope: Any = None  # `tracking.ownership.Scope`: what the per-example code has made.
    decorated = False  # Whether that code is under `@batch`, and not only in a watched module.
    journal: Any = None  # `outside.journal.Journal`: what the outermost call reads and leaves.
    guests: Any = None  # `lanes.Guests`: the batches that the outermost call may use.
    pending: Any = None  # `changes.PendingChanges` of a running constructor, property or manager.
    catcher: Any = None  # `raising.Catcher`: the `try` that takes the errors of some examples.
    speculation: Any = None  # `speculation.Speculation`: the attempt that the code is part of.
    lockstep: Any = None  # The loops whose attempt has failed in this call. None forbids attempts.
    narrowed: Any = None  # `lanes.Narrowed`: the rows that were gathered for the running examples.
    compiler: Any = None  # `compiled_calls.Compiler`: set under `torch.compile`.

    def but(self, **changes: Any) -> "CallState":
        state = CallState()
        state.__dict__ = self.__dict__ | changes
        return state


OUTSIDE = CallState()
CALL: ContextVar[CallState] = ContextVar("matchbox.call", default=OUTSIDE)


class entered:
    """Run a block with some fields of the state changed: `with entered(catcher=None): ...`."""

    __slots__ = ("_changes", "_token")

    def __init__(self, **changes: Any) -> None:
        self._changes = changes

    def __enter__(self) -> None:
        self._token = CALL.set(CALL.get().but(**self._changes))

    def __exit__(self, *error: object) -> None:
        CALL.reset(self._token)
