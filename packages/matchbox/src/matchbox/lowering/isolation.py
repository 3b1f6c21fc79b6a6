"""Step out of the running call, so that a compiler sees plain PyTorch, and back in."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from matchbox import private
from matchbox.state.call import CALL, OUTSIDE, CallState
from matchbox.state.lanes import ACTIVE, Lanes


class Context(NamedTuple):
    state: CallState
    lanes: Lanes | None
    modes: list[Any]

    @classmethod
    def current(cls) -> "Context":
        return cls(CALL.get(), ACTIVE.get(), private.function_modes())

    @classmethod
    def plain(cls) -> "Context":
        modes = private.function_modes()
        return cls(OUTSIDE, None, [x for x in modes if not x.__module__.startswith("matchbox.")])

    @contextmanager
    def entered(self) -> Iterator[None]:
        state, lanes, modes = CALL.set(self.state), ACTIVE.set(self.lanes), private.function_modes()
        try:
            private.set_function_modes(self.modes)
            yield
        finally:
            private.set_function_modes(modes)
            ACTIVE.reset(lanes)
            CALL.reset(state)
