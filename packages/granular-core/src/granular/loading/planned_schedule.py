"""The schedule of a loader that has a plan."""

import contextlib
import copy
import hashlib
import json
import time
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from bagfile import CorruptBagError, StoreError
from granular.arguments import whole
from granular.datasets import Reader
from granular.loading.plans import Plan
from granular.loading.schedule import NOTHING, PlannedBatch, Schedule
from granular.loading.seeding import Seeder, restoring
from granular.sources.base import Route, Source, blame
from granular.sources.order import Steps, derive, sorted_permutation
from granular.workers import Future, Pool


class _Window(NamedTuple):
    """The groups that a plan has made of the steps from `start` to `stop`."""

    start: int
    stop: int
    first: int  # The position of its first group.
    last: int  # The position after its last group.
    steps: Steps = NOTHING  # Group after group.
    lengths: Steps = NOTHING
    edges: Steps = NOTHING  # Where in `steps` each group starts, and where the last one stops.

    def digest(self) -> str:
        """Hash the groups. Saved states hold this."""
        data = np.concatenate([self.edges, self.steps]).astype("<i8").tobytes()
        return hashlib.blake2b(data, digest_size=8).hexdigest()


class PlannedSchedule(Schedule):
    """The groups that a plan makes of one window of the source after another.

    Every shard works out all groups, from stored lengths alone, and takes its turn at them.
    """

    _has_plan = True

    def __init__(
        self,
        source: Source,
        plan: Plan,
        batch: int,
        shard_id: int,
        num_shards: int,
        skip_damaged: bool,
        seeder: Seeder | None,
    ) -> None:
        super().__init__(source, batch if plan._packed else 1, shard_id, num_shards)
        self.plan, self.batch, self.skip_damaged = plan, batch, skip_damaged
        self.seeder = seeder
        self.order += f" in {plan._order(batch)}"
        self.windows: tuple[_Window, ...] = (_Window(0, 0, 0, 0),)
        self.groups_in_pass: dict[int, int] = {}  # For the passes that `total` has counted.
        self.ahead: tuple[Pool[Any, Steps], Future[Any, Steps]] | None = None  # Reads lengths.
        name = type(plan).__name__
        for data in (leaf.data for leaf in source._leaves()):
            if not isinstance(data, Reader | Source | list | tuple):
                raise TypeError(
                    f"{name} needs stored lengths, so the source must draw on readers or lists, "
                    f"not on a {type(data).__name__}. Put your code in a Transform over one."
                )
            if isinstance(data, Reader) and not data.overridden and plan._key not in data.spec:
                raise KeyError(
                    f"{name} needs the stored lengths of {plan._key!r}, but the dataset has the "
                    f"keys {list(data.spec)}."
                )
            if isinstance(data, Reader) and (options := data.options.get(plan._key)):
                # They may change the lengths, and so the groups.
                self.order += f" decoded with {json.dumps(options, sort_keys=True, default=str)}"

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"ahead": None}  # A copy reads those lengths again.

    def step_at(self, position: int) -> int:
        return self._window_at(position).start

    def seek(self, step: int) -> int:
        step = super().seek(step)
        self.windows, self.error = (_Window(step, step, 0, 0),), None
        self.origin = 0
        return 0

    def _state(self, position: int) -> dict[str, Any]:
        window = self._window_at(position)
        done = position - window.first
        # Only once a window has begun must its groups stay as they are.
        cursor = {"stop": window.stop, "done": done, "digest": window.digest() if done else ""}
        return {**super()._state(position), "cursor": cursor}

    def _resume(self, state: Mapping[str, Any]) -> int:
        if "cursor" not in state and "fingerprint" not in state:
            return self.seek(state["step"])
        cursor = state.get("cursor")
        if not isinstance(cursor, Mapping) or {*cursor} != {"stop", "done", "digest"}:
            raise ValueError(f"The state's cursor is {cursor!r}. Load the whole dict from save().")
        start = whole("step", state["step"], 0)
        stop, done = whole("stop", cursor["stop"], start), whole("done", cursor["done"], 0)
        if not done:
            return self.seek(start)
        window = self._plan(start, super().seek(stop), 0)
        if window.digest() != cursor["digest"]:
            raise ValueError(
                f"Steps {start} to {stop} make other groups than when the state was saved, so "
                "their lengths have changed or can no longer be read. To repeat that window, set "
                f"loader.consumed = {start}; to give up its rest, set loader.consumed = {stop}."
            )
        if done >= window.last:
            raise ValueError(
                f"The state is at group {done} of steps {start} to {stop}, but they make "
                f"{window.last} groups. Use the data of the saved run."
            )
        self.windows, self.error, self.origin = (window,), None, done
        return done

    def remaining(self, position: int, most: int) -> int:
        last = self.windows[-1]
        while last.last < position + most * self.stride and last.stop != self.source._end:
            if self.error is None:
                try:
                    last = self._after(last)
                    self.windows += (last,)
                except Exception as error:  # It waits for the batches before it.
                    self.error = error
            if self.error is not None:
                return max(0, (last.last - position) // self.stride)
        return max(0, min(most, -((position - last.last) // self.stride)))

    def _batch_at(self, start: int) -> PlannedBatch:
        parts = []
        for window in self.windows:
            if window.first < start + self.width and start < window.last:
                offset = start - window.first
                edges = window.edges[max(offset, 0) : offset + self.width + 1]
                rows = slice(edges[0], edges[-1])
                counts = edges[1:] - edges[:-1]
                parts.append(PlannedBatch(window.steps[rows], window.lengths[rows], counts))
        joined = map(np.concatenate, zip(*parts, strict=True))
        return parts[0] if len(parts) == 1 else PlannedBatch(*joined)

    def stop(self) -> None:
        self.error = None
        ahead, self.ahead = self.ahead, None
        if ahead:
            ahead[0].close()

    def forget(self, position: int) -> None:
        while len(self.windows) > 1 and self.windows[0].last <= position:
            self.windows = self.windows[1:]

    def total(self, end: int) -> int:
        if self.pass_number not in self.groups_in_pass:
            window = _Window(0, 0, 0, 0)
            while window.stop < end:
                window = self._after(window)
            self.groups_in_pass[self.pass_number] = window.last
        return -(-self.groups_in_pass[self.pass_number] // self.stride)

    def _window_at(self, position: int) -> _Window:
        """Return a position's window, without groups if it has not been planned yet."""
        for window in self.windows:
            if position < window.last:
                return window
        start = self.windows[-1].stop
        return _Window(start, self._end_of(start), position, position)

    def _after(self, window: _Window) -> _Window:
        return self._plan(window.stop, self._end_of(window.stop), window.last)

    def _end_of(self, start: int) -> int:
        """Return where the window that starts at a step stops."""
        span, end = self.plan._span(self.batch), self.source._end
        # Across epochs, sorting would bring an item's repeats together in one batch.
        if epoch := self.source._epoch:
            stop = start + min(span - start % epoch % span, epoch - start % epoch)
        else:
            stop = start + span - start % span
        return stop if end is None else min(stop, end)

    def _lengths(self, start: int, stop: int) -> Steps:
        """Return a window's stored lengths. From a store, have a thread read the next window's."""
        pool, future = self.ahead or (None, None)
        try:
            if pool and future and pool.running and future.job == (start, stop):
                lengths = future.result()
            else:
                lengths = self._measure((start, stop))
        finally:
            self.ahead = None
            if pool:
                pool.close()
        computed = any(leaf._runs_user_code for leaf in self.source._leaves())
        if self.reads_ahead and not computed and stop != self.source._end:
            with contextlib.suppress(RuntimeError):  # An exiting Python starts no threads.
                # Of a copy: a pool that led back to its owner would not be freed with it.
                pool = Pool(copy.copy(self)._measure, "loader")
                pool.grow(1)
                self.ahead = pool, pool.submit((stop, self._end_of(stop)))
        return lengths

    def _plan(self, start: int, stop: int, first: int) -> _Window:
        started, plan = time.perf_counter(), self.plan
        steps = np.arange(start, stop, dtype=np.int64)
        lengths = self._lengths(start, stop)
        if plan._limit and len(odd := np.flatnonzero(lengths > plan._limit)):
            raise ValueError(
                f"At step {start + int(odd[0])}, key {plan._key!r} has length {lengths[odd[0]]}, "
                f"but {type(plan).__name__} has room for {plan._limit}. Give it more, crop with "
                f"sources.Window(source, {plan._key!r}, {plan._limit}), or leave long examples "
                "out with sources.Subset."
            )
        order, sizes = plan._group(lengths, self.batch)
        turns = sorted_permutation(derive("plan", plan._seed, start + self.shift), len(sizes))
        edges = np.concatenate([[0], sizes[turns].cumsum()])
        shifts = (sizes.cumsum() - sizes)[turns] - edges[:-1]
        order = order[np.arange(len(order)) + shifts.repeat(sizes[turns])]
        self.seconds += time.perf_counter() - started
        return _Window(start, stop, first, first + len(sizes), steps[order], lengths[order], edges)

    def _measure(self, window: tuple[int, int]) -> Steps:
        """Read the stored length of each step of a window."""
        steps = np.arange(*window, dtype=np.int64)
        lengths = np.zeros_like(steps)
        for route in self.source._routes(steps, np.arange(len(steps))):
            with restoring(self.seeder if route.leaf._runs_user_code else None):
                lengths[route.rows] = self._part(window, route, 0, len(route.rows))
        return lengths

    def _part(self, window: tuple[int, int], route: Route, low: int, high: int) -> Steps:
        """Measure some of a route's items at once or, to seed them or find a fault, by halves."""

        def measure(again: bool) -> Steps:
            return route.lengths(self.plan._key, slice(low, high), checked=self.skip_damaged)

        step, single = window[0] + int(route.rows[low]), high - low == 1
        try:
            if not route.leaf._runs_user_code or not self.seeder:
                return measure(False)
            if single:  # Seeded as the fetch will be, so that both get one length.
                return np.asarray(self.seeder.run(step + self.shift, measure, route.leaf))
        except Exception as cause:
            if single and self.skip_damaged and isinstance(cause, CorruptBagError):
                if self.num_shards == 1:
                    return np.zeros(1, np.int64)  # The fetch meets the damage too, and counts it.
                raise RuntimeError(
                    f"Damage hides the length of step {step}: {cause} A rank with a sound copy "
                    "would group this window differently, and the ranks would repeat and miss "
                    "examples. Restore the file, leave the example out with sources.Subset, or "
                    f"set loader.consumed = {window[1]} on every rank to give up the window."
                ) from cause
            if single or isinstance(cause, StoreError):
                raise blame(cause, step) from cause
        middle = (low + high) // 2
        halves = self._part(window, route, low, middle), self._part(window, route, middle, high)
        return np.concatenate(halves)
