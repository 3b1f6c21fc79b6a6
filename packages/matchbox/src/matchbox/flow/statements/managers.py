"""`with`. A context manager is entered once and exited once, for all examples that have it."""

import contextlib
from typing import Any

import torch

from matchbox.diagnostics import report
from matchbox.errors import refusal
from matchbox.flow.effects import modes, unrewritten
from matchbox.flow.effects.changes import PendingChanges
from matchbox.flow.expressions.attributes import is_per_example
from matchbox.flow.per_group import active
from matchbox.flow.statements.frame import Frame, Parked, State, fetch, stow
from matchbox.flow.user_code import users_method
from matchbox.outside import journal
from matchbox.state.call import CALL
from matchbox.state.lanes import running
from matchbox.state.raising import survivors
from matchbox.state.speculation import forbid
from matchbox.values.grouped import Grouped


class Managers:
    """Runs a `with` statement once for each group of examples with the same first manager."""

    def __init__(self, frame: Frame, manager: Any, state: State) -> None:
        self._frame, self._lanes = frame, active()
        self.waiting = [(self._lanes, manager)]
        self._is_split = type(manager) is Grouped
        if self._is_split:
            forbid("enters a context manager that differs")
            self.waiting = manager._within(self._lanes)[::-1]
            self._before, self._modes = stow(state), modes.current()
            self._parked: Parked = []
            self._has_started = False
            report.record_split(len(self.waiting))
            journal.split(self._lanes, manager)

    def switch(self, state: State) -> State:
        """Go on to the next group."""
        if not self._is_split:
            return state
        if self._has_started:
            modes.require(self._modes)
            self._frame.park(self._parked, state)
        self._has_started, lanes = True, self.waiting[-1][0]
        self._frame.resume(lanes)
        return fetch(self._before, lanes)

    def manager(self) -> Any:
        return self.waiting.pop()[1]

    def join(self, state: State) -> State:
        if not self._is_split:
            return state
        modes.require(self._modes)
        self._before = ()
        return self._frame.join(self._parked, state, self._lanes)


class WithBlock:
    """The body of a `with`. Its manager exits once, so no example can wait for an outer handler."""

    def __init__(self, frame: Frame) -> None:
        self._frame, self._lanes, self._depth = frame, active(), len(frame.loops)
        self._token: Any = None
        self._sees_errors = False

    def watch(self, manager: Any) -> Any:
        """What the `with` statement enters in place of `manager`."""
        kind = type(manager)
        if kind not in (torch.no_grad, torch.enable_grad):
            forbid(f"enters a {kind.__name__}")
        # PyTorch's grad modes and autocast neither read an error nor suppress it.
        if kind is contextlib.nullcontext or kind.__module__.startswith("torch."):
            return manager
        self._sees_errors = True
        return _WatchedManager(manager)

    def __enter__(self) -> None:
        if self._sees_errors:
            self._token = CALL.set(CALL.get().but(catcher=None))

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        if self._sees_errors:
            CALL.reset(self._token)
            if error is not None:
                self._frame.fail(error, self._lanes)
        self._frame.release(self._depth)


class _WatchedManager:
    """Stands for a context manager. It exits for all that entered, even those that jumped."""

    def __init__(self, manager: Any) -> None:
        if type(manager) is Grouped and type(manager := manager._here()) is Grouped:
            raise refusal(
                "The context manager differs between examples, which only the first one of a with "
                "statement may. Give it a with statement of its own."
            )
        if not hasattr(type(manager), "__enter__") or not hasattr(type(manager), "__exit__"):
            raise TypeError(f"{type(manager).__name__!r} object is not a context manager")
        self._manager, self._pending = manager, PendingChanges(active())

    def _run(self, name: str, *args: Any) -> Any:
        manager = self._manager
        method = getattr(manager, name)
        if users_method(manager, name) and is_per_example(manager):
            return self._pending.call(method, *args)
        if not unrewritten.needs_watching():
            return method(*args)
        roots = [getattr(manager, "__dict__", {}).get("gen")]  # Of a `contextmanager`.
        return unrewritten.run(method, args, {}, roots=roots, pending=self._pending, once=True)

    def __enter__(self) -> Any:
        try:
            return self._run("__enter__")
        except BaseException:
            self._pending.close()
            raise

    def __exit__(self, *error: Any) -> Any:
        lanes = survivors(self._pending.lanes) or active()
        with running(lanes):  # Those that have jumped cannot be sent to a handler any more.
            try:
                return self._run("__exit__", *error)
            finally:
                self._pending.close()
