"""Make many requests at once, and repeat those that meet a passing fault.

The threads here make single attempts. Whoever waits for a result does the repeating, so nothing
goes on once that caller has been interrupted or cancelled.

obstore's own retries ignore Ctrl-C. Its async calls can be cancelled, but in 0.12.1 they cost
nearly twice the CPU, and can abort the process if it exits with some in flight.
"""

import queue
import random
import threading
import time
from collections.abc import Callable, Generator, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

from bagfile.cloud.client.faults import PassingFault
from bagfile.errors import StoreError
from bagfile.settings import network
from bagfile.storage.concurrency import after_fork, check_stops, count_requests

T = TypeVar("T")
# Makes one request, or raises `PassingFault`.
Attempt = Callable[[], Any]
# Work that yields the requests it needs next and is sent their results, so that the requests of
# several can be in flight together.
Rounds: TypeAlias = Generator[list[Attempt], list[Any], T]

FIRST_PAUSE, LONGEST_PAUSE = 0.05, 20.0
# With so many failures, and more than successes, the rest of a batch waits for the pause too.
ENOUGH_FAULTS = 64
_POLL = 0.05
_jitter = random.SystemRandom()  # The global generator belongs to the user.


@dataclass(eq=False, slots=True)
class Shared:
    """An attempt that is made once for all threads that ask for its `key` at the same time."""

    key: Hashable
    attempt: Attempt

    def __call__(self) -> Any:
        return self.attempt()


class _Call:
    """One run of an attempt, with its outcome and those who wait for it."""

    __slots__ = ("attempt", "done", "error", "value", "waiters")

    def __init__(self, attempt: Attempt) -> None:
        self.attempt = attempt
        self.done = False
        self.value: Any = None
        self.error: BaseException | None = None
        self.waiters: list[_Waiter] = []


class _Waiter:
    """Counts calls down, so that the waiting thread wakes only once."""

    def __init__(self, left: int) -> None:
        self.left, self.gone = left, False
        self.passed = self.failed = 0
        self.woken: queue.SimpleQueue[BaseException | None] = queue.SimpleQueue()


class _Threads:
    """Daemons, since those of `concurrent.futures` would hold up an exit for a stalled request."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self._lock = threading.RLock()  # A finalizer may close a writer inside any allocation.
        self._todo: queue.SimpleQueue[_Call] = queue.SimpleQueue()
        self._shared: dict[Hashable, _Call] = {}
        self._count = self._unfinished = 0

    def run(self, attempts: Sequence[Attempt]) -> list[_Call]:
        """Make each attempt once, unless most fail. Raise as soon as one fails for good."""
        waiter, calls, limit = _Waiter(len(attempts)), [], network.connections
        count_requests()
        try:
            with self._lock:
                for attempt in attempts:
                    calls.append(self._submit(attempt, waiter))
            while self._count < min(self._unfinished, max(limit, 1)) and self._grow(limit):
                pass
            while True:
                check_stops()
                try:
                    error = waiter.woken.get(timeout=_POLL)
                except queue.Empty:
                    continue
                if error:
                    raise error
                return calls
        finally:
            waiter.gone = True

    def _submit(self, attempt: Attempt, waiter: _Waiter) -> _Call:
        key = attempt.key if isinstance(attempt, Shared) else None
        if not (call := self._shared.get(key)):
            call = _Call(attempt)
            self._unfinished += 1
            self._todo.put(call)
            if key is not None:
                self._shared[key] = call
        call.waiters.append(waiter)
        return call

    def _grow(self, limit: int) -> bool:
        with self._lock:
            if self._count >= max(limit, 1):
                return False
            try:
                threading.Thread(target=self._work, name="granular-request", daemon=True).start()
            except RuntimeError:  # Python is exiting, or the system has no more threads.
                while not self._count and not self._todo.empty():
                    self._make(self._todo.get())
                return False
            self._count += 1
            return True

    def _work(self) -> None:
        _inside.worker = True
        while True:
            self._make(self._todo.get())

    def _make(self, call: _Call) -> None:
        try:
            if all(waiter.gone for waiter in call.waiters[:]) and self._abandoned(call):
                raise PassingFault("The request was dropped")
            call.value = call.attempt()
        except BaseException as error:
            call.error = error.with_traceback(None) if isinstance(error, PassingFault) else error
        fatal = None if isinstance(call.error, PassingFault) else call.error
        with self._lock:
            self._unfinished -= 1
            call.done = True
            if isinstance(call.attempt, Shared):
                self._shared.pop(call.attempt.key, None)
            for waiter in call.waiters:
                waiter.left -= 1
                waiter.failed += bool(call.error)
                waiter.passed += not call.error
                if fatal or not waiter.left or waiter.failed > max(ENOUGH_FAULTS, waiter.passed):
                    waiter.woken.put(fatal)

    def _abandoned(self, call: _Call) -> bool:
        with self._lock:  # Its first waiter may not have been noted yet.
            return all(waiter.gone for waiter in call.waiters)


_threads, _inside = _Threads(), threading.local()
after_fork(_threads.forget)


def _here(attempt: Attempt) -> _Call:
    call = _Call(attempt)
    try:
        call.value = attempt()
    except PassingFault as fault:
        call.error = fault
    call.done = True
    return call


def gather(attempts: Sequence[Attempt]) -> list[Any]:
    """Make the attempts at once, repeat those that fail in passing, and return their results."""
    results: list[Any] = [None] * len(attempts)
    left, tries = list(range(len(attempts))), 0
    while left:
        batch = [attempts[at] for at in left]
        # A finalizer that runs on one of the threads must not wait for the others.
        calls = map(_here, batch) if hasattr(_inside, "worker") else _threads.run(batch)
        faults, unmade = {}, []
        for at, call in zip(left, calls, strict=True):
            if not call.done:
                unmade.append(at)
            elif call.error and not isinstance(call.error, PassingFault):
                raise call.error
            elif call.error:
                faults[at] = call.error
            else:
                results[at] = call.value
        # A round that was cut short counts only if it got nowhere.
        tries += not unmade or len(faults) + len(unmade) == len(left)
        left = [*faults, *unmade]
        if left and tries >= network.attempts:
            raise StoreError(
                f"{faults[left[0]]}, on the last of {tries} attempts. Check the server and the "
                "network, or raise granular.network.attempts."
            )
        if left:
            pause = min(FIRST_PAUSE * 2 ** min(max(tries - 1, 0), 20), LONGEST_PAUSE)
            end = time.monotonic() + pause * _jitter.uniform(0.5, 1)
            while (rest := end - time.monotonic()) > 0:
                check_stops()
                time.sleep(min(rest, _POLL))
    return results


def run_together(works: Sequence[Rounds[T]]) -> list[T]:
    """Carry these out in step, with all of a round's requests at once."""
    results: list[Any] = [None] * len(works)
    answers: dict[int, Any] = dict.fromkeys(range(len(works)))
    while answers:
        asked = {}
        for number, answer in answers.items():
            try:
                asked[number] = works[number].send(answer)
            except StopIteration as stop:
                results[number] = stop.value
        found = iter(gather([attempt for attempts in asked.values() for attempt in attempts]))
        answers = {number: [next(found) for _ in attempts] for number, attempts in asked.items()}
    return results
