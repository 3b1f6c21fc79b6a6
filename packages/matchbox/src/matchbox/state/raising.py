"""Exceptions that only some examples raise.

Inside a `try` of rewritten code, those examples wait there for their handler and the others go
on. Anywhere else the exception ends the call, marked so that no handler takes every example.
"""

import dis
import functools
import sys
from collections.abc import Callable, Iterable
from types import CodeType, FrameType
from typing import Any

from matchbox.errors import is_library, is_partial, mark_partial
from matchbox.state.call import CALL
from matchbox.state.lanes import ACTIVE, Lanes

FLOW = "_mb_flow"  # The free variable by which rewritten code is known.


class Gone(BaseException):
    """Every running example waits for a handler, so the statement at hand has no one left."""


class Catcher:
    """Takes the errors of some of `lanes`, in all that `caller` runs, until it is closed."""

    def __init__(self, lanes: Lanes, caller: FrameType, catching: bool = True) -> None:
        self.lanes, self.gone = lanes, lanes.some(0)
        self.caller: FrameType | None = caller
        self._token = CALL.set(CALL.get().but(catcher=self if catching else None))

    def take(self, lanes: Lanes, error: BaseException) -> None:
        self.gone = Lanes.union([self.gone, lanes])

    def close(self) -> None:
        CALL.reset(self._token)
        self.caller = None  # That frame holds this object.


def abandon(error: BaseException, lanes: Lanes) -> bool:
    """Send `lanes` to the innermost `try`. False if the error must travel there by itself."""
    catcher: Catcher | None = CALL.get().catcher
    if catcher is None or lanes == catcher.lanes:
        return False
    if is_partial(error) or isinstance(error, KeyboardInterrupt):
        return False
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame is not catcher.caller:
        code = frame.f_code
        if code.co_exceptiontable and not (
            FLOW in code.co_freevars or is_library(code.co_filename)
        ):
            return False  # Plain Python lies between, and may have a handler of its own.
        frame = frame.f_back
    catcher.take(lanes, error)
    return True


def is_handled() -> bool:
    """Whether the user's running code is in a `try`. Of plain Python, only that frame counts."""
    if CALL.get().catcher is not None:
        return True
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and is_library(frame.f_code.co_filename):
        frame = frame.f_back
    return frame is not None and frame.f_lineno in _tried_lines(frame.f_code)


@functools.lru_cache(256)
def _tried_lines(code: CodeType) -> frozenset[int]:
    """The lines of plain Python that lie in the body of a `try`."""
    if FLOW in code.co_freevars or not code.co_exceptiontable:
        return frozenset()
    listing: Any = dis.Bytecode(code)
    steps, lines = list(listing), set()
    for entry in listing.exception_entries:
        handler = [step.opname for step in steps if step.offset >= entry.target][:2]
        if handler[0] == "PUSH_EXC_INFO" and handler[1] != "WITH_EXCEPT_START":
            lines |= {s.positions.lineno for s in steps if entry.start <= s.offset < entry.end}
    return frozenset(lines)


def abandon_one(error: BaseException, lanes: Lanes, index: int) -> bool:
    """`abandon` for one of the running `lanes`. If that fails, the error counts as partial."""
    if abandon(error, lanes.some(1 << int(lanes.ids[index]))):
        return True
    if lanes.count > 1:
        mark_partial(error)
    return False


def survivors(lanes: Lanes) -> Lanes:
    catcher: Catcher | None = CALL.get().catcher
    return lanes - catcher.gone if catcher and catcher.gone.bits & lanes.bits else lanes


def go_on(lanes: Lanes) -> Lanes:
    """Continue with those of `lanes` that have not been abandoned."""
    left = survivors(lanes)
    if left is not lanes:
        if not left:
            raise Gone
        ACTIVE.set(left)
    return left


def attempt(part: Lanes, func: Callable[..., Any], *args: Any) -> tuple[Lanes, Any]:
    """Call `func` on `part`. Gives the examples that wait for no handler, and the result."""
    outer, token = ACTIVE.get(), ACTIVE.set(part)
    try:
        result = func(*args)
        return survivors(part), result
    except Gone:
        pass
    except BaseException as error:
        if not abandon(error, survivors(part)):
            if part != (outer or part.everyone()):
                mark_partial(error)
            raise
    finally:
        ACTIVE.reset(token)
    return part.some(0), None


def in_parts(parts: Iterable[tuple[Lanes, Callable[[], Any]]], lanes: Lanes) -> list[Any]:
    """Run each function on its part of `lanes`. Gives `(lanes, result)` for those that finish."""
    results = []
    for part, run in parts:
        if (result := attempt(part, run))[0].bits:
            results.append(result)
    go_on(lanes)
    return results


def raise_in(part: Lanes, error: BaseException) -> None:
    """Raise for some of the running examples. It returns if they can wait for a handler."""
    attempt(part, _throw, error)


def _throw(error: BaseException) -> None:
    raise error


class _Collector(Catcher):
    def __init__(self, lanes: Lanes) -> None:
        super().__init__(lanes, sys._getframe(1))
        self.taken: list[tuple[Lanes, BaseException]] = []

    def take(self, lanes: Lanes, error: BaseException) -> None:
        super().take(lanes, error)
        self.taken.append((lanes, error))


def catch(
    kind: type[Exception], lanes: Lanes, func: Callable[..., Any], *args: Any
) -> tuple[Lanes, Any]:
    """`attempt` for the running `lanes`. Those that raise `kind` only drop out of the result."""
    errors = _Collector(lanes)
    try:
        result = attempt(lanes, func, *args)
    except Exception as error:
        if is_partial(error):
            raise
        errors.take(lanes - errors.gone, error)
        result = lanes - lanes, None
    finally:
        errors.close()
    for part, raised in errors.taken:
        if not isinstance(raised, kind):
            raise_in(part, raised)
    return result
