"""The schedule of a loader that has a plan."""

import contextlib
import copy
import hashlib
import json
import time
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from bagfile import CorruptBagError, StoreError
from granular.arguments import whole
from granular.datasets import Reader
from granular.datasets.read.masks import sound_key
from granular.loading.plans import Plan
from granular.loading.schedule import NOTHING, PlannedBatch, PlannedBatches, Schedule
from granular.loading.seeding import Seeder, restoring
from granular.sources.base import Route, Source, blame
from granular.sources.order import Steps, derive, edges_of, sorted_permutation
from granular.workers import Future, Pool

# Starts the digest of a run that measures images by area. Early releases counted their rows, and
# a run goes on as it began.
_AREA = "area:"
_IN_PIXELS = (
    "A budget for images counts pixels, so multiply one that is in rows by the images' width, or "
    "pass area=False to Bucket."
)


class _Carry(NamedTuple):
    """The last examples before a window, which were too few to fill a group and so join it."""

    lengths: Steps = NOTHING
    skip: int = 0  # How many items of the first are in earlier groups.


class _Window(NamedTuple):
    """The groups that a plan has made of a carry and the steps from `start` to `stop`."""

    start: int
    stop: int
    first: int  # The position of its first group.
    last: int  # The position after its last group.
    carry: _Carry = _Carry()
    rest: _Carry = _Carry()  # The next window's carry.
    groups: PlannedBatch = PlannedBatch()
    edges: Steps = NOTHING  # Where among the examples each group starts, and the last one stops.

    def digest(self, done: int) -> str:
        """Hash what must stay as it is once so many groups are done. Saved states hold this."""
        parts = [self.carry.lengths.astype("<f8")]
        if done:
            steps, _, _, spans = self.groups
            parts += [a.astype("<i8") for a in (self.edges, steps, spans) if a is not None]
        data = b"".join(part.tobytes() for part in parts)
        return hashlib.blake2b(data, digest_size=8).hexdigest() if data else ""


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
        drop_last: bool,
        skip_damaged: bool,
        seeder: Seeder | None,
    ) -> None:
        super().__init__(source, batch if plan._packed else 1, shard_id, num_shards, drop_last)
        plan = plan._with_full_batches() if drop_last else plan
        self.plan, self.batch, self.skip_damaged = plan, batch, skip_damaged
        self.seeder = seeder
        self.order += f" in {plan._order(batch)}"
        self.windows: tuple[_Window, ...] = (_Window(0, 0, 0, 0),)
        # For each pass that `total` has counted, by its number, the history of its mix, and `area`.
        self.groups_in_pass: dict[tuple[int, str | None, bool], int] = {}
        self.area = plan._area and any(plan._key in leaf.image_keys for leaf in source._leaves())
        self.ahead: tuple[Pool[Any, Steps], Future[Any, Steps]] | None = None  # Reads lengths.
        name = type(plan).__name__
        for data in (leaf.data for leaf in source._leaves()):
            if not isinstance(data, Reader | Source | list | tuple):
                raise TypeError(
                    f"{name} needs stored lengths, so the source must draw on readers or lists, "
                    f"not on a {type(data).__name__}. Put your code in a Transform over one."
                )
            if not isinstance(data, Reader):
                continue
            key = sound_key(plan._key, data.spec)
            if not data.overridden and key not in data.spec:
                raise KeyError(
                    f"{name} needs the stored lengths of {plan._key!r}, but the dataset has the "
                    f"keys {list(data.spec)}."
                )
            if options := data.options.get(key):
                # They may change the lengths, and so the groups.
                self.order += f" decoded with {json.dumps(options, sort_keys=True, default=str)}"

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"ahead": None}  # A copy reads those lengths again.

    def step_at(self, position: int) -> int:
        return self._window_at(position).start

    def seek(self, step: int) -> int:
        step = self._checked(step)
        self.windows, self.error = (_Window(step, step, 0, 0),), None
        self.origin = 0
        return 0

    def _state(self, position: int) -> dict[str, Any]:
        window = self._window_at(position)
        done, (lengths, skip) = position - window.first, window.carry
        # A window may grow as it is planned, and some shards have planned further than others.
        stop = window.stop if done else self._end_of(window.start)
        digest = _AREA * self.area + window.digest(done)
        cursor: dict[str, Any] = {"stop": stop, "done": done, "digest": digest}
        if self.plan._carries:  # Even if empty: a checkpointer loads only a new loader's keys.
            cursor["carry"] = [len(lengths), skip]
        return {**super()._state(position), "cursor": cursor}

    def measuring_as(self, state: Mapping[str, Any]) -> Self:
        cursor = state.get("cursor")
        if not isinstance(cursor, Mapping):
            return self
        other = copy.copy(self)
        other.area = str(cursor.get("digest")).startswith(_AREA)
        return self if other.area == self.area else other

    def _resume(self, state: Mapping[str, Any]) -> int:
        if "cursor" not in state and "fingerprint" not in state:
            return self.seek(state["step"])
        cursor = state.get("cursor")
        if not isinstance(cursor, Mapping) or {*cursor} - {"carry"} != {"stop", "done", "digest"}:
            raise ValueError(f"The state's cursor is {cursor!r}. Load the whole dict from save().")
        start = self._checked(state["step"])
        stop, done = whole("stop", cursor["stop"], start), whole("done", cursor["done"], 0)
        count, skip = (whole("carry", number, 0) for number in cursor.get("carry", (0, 0)))
        carry = _Carry(self._measure((self._checked(start - count), start)), skip)
        window = _Window(start, start, 0, 0, carry, carry)
        digest = str(cursor["digest"]).removeprefix(_AREA)
        if done:
            before, window = window, self._plan(window, self._checked(stop))
            if self.history.reweighted and window.digest(done) != digest:
                # New weights move the end of a pass, and the last window is grouped differently.
                window = self._plan(before, stop, was_last=stop != self.source._end)
        if window.digest(done) != digest:
            raise ValueError(
                f"Steps {start - count} to {stop} make other groups than when the state was saved, "
                "so their lengths have changed or can no longer be read. To repeat that window, "
                f"set loader.consumed = {start - count}; to give up its rest, set "
                f"loader.consumed = {stop}."
            )
        if done and done >= window.last:
            raise ValueError(
                f"The state is at group {done} of steps {start} to {stop}, but they make "
                f"{window.last} groups. Use the data of the saved run."
            )
        self.windows, self.error, self.origin = (window,), None, done
        return done

    def remaining(self, position: int, most: int) -> int:
        last = self.windows[-1]
        while last.last < position + most * self.stride and not self._ends_pass(last):
            if self.error is None:
                try:
                    last = self._after(last)
                    self.windows += (last,)
                except Exception as error:  # It waits for the batches before it.
                    self.error = error
            if self.error is not None:
                return max(0, (last.last - position) // self.stride)
        return min(most, self._turns(last.last - position))

    def _batch_at(self, start: int) -> PlannedBatch:
        return self._batches_at(range(start, start + 1)).whole

    def _batches_at(self, starts: range) -> PlannedBatches:
        firsts = np.arange(starts.start, starts.stop, starts.step)
        positions, parts = (firsts[:, None] + np.arange(self.width)).ravel(), []
        for window in self.windows:
            low, high = positions.searchsorted([window.first, window.last])
            if len(groups := positions[low:high] - window.first):
                begins, counts = window.edges[groups], window.groups.counts[groups]
                examples: Any = slice(begins[0], begins[-1] + counts[-1])
                if self.num_shards > 1:  # The groups of other shards lie between ours.
                    edges = edges_of(counts)
                    examples = np.arange(edges[-1]) + (begins - edges[:-1]).repeat(counts)
                parts.append(window.groups.regrouped(examples, counts))
        sizes = np.clip(self.windows[-1].last - firsts, 0, self.width)
        return PlannedBatches(PlannedBatch.joined(parts), edges_of(sizes))

    def stop(self) -> None:
        self.error = None
        ahead, self.ahead = self.ahead, None
        if ahead:
            ahead[0].close()

    def forget(self, position: int) -> None:
        while len(self.windows) > 1 and self.windows[0].last <= position:
            self.windows = self.windows[1:]

    def total(self, end: int) -> int:
        if (which := (self.pass_number, self.history.text, self.area)) not in self.groups_in_pass:
            window = _Window(0, 0, 0, 0)
            while not self._ends_pass(window):
                window = self._after(window)
            self.groups_in_pass[which] = window.last
        return self._turns(self.groups_in_pass[which])

    def _window_at(self, position: int) -> _Window:
        """Return a position's window, without groups if it has not been planned yet."""
        for window in self.windows:
            if position < window.last or window.first == window.last == position:
                return window
        last = self.windows[-1]
        return _Window(last.stop, last.stop, position, position, last.rest)

    def _ends_pass(self, window: _Window) -> bool:
        """Say whether no group follows a window's. A plan that packs gives its rest a last row."""
        has_more = self.plan._packed and len(window.rest.lengths)
        return window.stop == self.source._end and not has_more

    def _after(self, window: _Window) -> _Window:
        return self._plan(window, self._end_of(window.stop))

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

    def _plan(self, before: _Window, stop: int, was_last: bool | None = None) -> _Window:
        """Plan the window that follows another. If it is too short for a group, it grows."""
        started, plan, start, carry = time.perf_counter(), self.plan, before.stop, before.rest
        lengths, measured = carry.lengths, start
        while True:
            lengths = np.concatenate([lengths, self._lengths(measured, stop)])
            self._refuse_long(lengths, stop)
            is_last = stop == self.source._end if was_last is None else was_last
            groups = plan._group(lengths, carry.skip, self.batch, is_last)
            if len(groups.sizes) or stop == self.source._end:
                break
            measured, stop = stop, self._end_of(stop)
        examples, sizes, spans, left, skip = groups
        if self.area and plan._limit and not start + self.shift:
            self._doubt_budget(sizes)
        turns = sorted_permutation(derive("plan", plan._seed, start + self.shift), len(sizes))
        edges = edges_of(sizes[turns])
        shifts = (sizes.cumsum() - sizes)[turns] - edges[:-1]
        order = np.arange(len(examples)) + shifts.repeat(sizes[turns])
        examples, spans = examples[order], None if spans is None else spans.take(order, 0)
        steps = examples + (stop - len(lengths))
        planned = PlannedBatch(steps, lengths[examples], sizes[turns], spans)
        rest, first = _Carry(lengths[len(lengths) - left :], skip), before.last
        self.seconds += time.perf_counter() - started
        return _Window(start, stop, first, first + len(sizes), carry, rest, planned, edges)

    def _refuse_long(self, lengths: Steps, stop: int) -> None:
        plan = self.plan
        if plan._limit and len(odd := np.flatnonzero(lengths > plan._limit)):
            raise ValueError(
                f"At step {stop - len(lengths) + int(odd[0])}, key {plan._key!r} has length "
                f"{lengths[odd[0]]}, but {type(plan).__name__} has room for {plan._limit}. "
                f"{plan._remedy()}" + f" {_IN_PIXELS}" * self.area
            )

    def _doubt_budget(self, sizes: Steps) -> None:
        """Speak up if a run's first batches of images look as if its budget were in rows."""
        alone, count = int((sizes == 1).sum()), int(sizes.sum())
        if self.batch == 1 or alone < 2 or 2 * alone <= count:
            return
        problem = (
            f"With the budget {self.plan._limit}, {alone} of the first {count} images would each "
            f"be a batch of one. {_IN_PIXELS}"
        )
        if alone == count:
            raise ValueError(f"{problem} For batches of one, pass batch=1.")
        warnings.warn(problem, stacklevel=1)

    def _measure(self, window: tuple[int, int]) -> Steps:
        """Read the stored length of each step of a window."""
        steps = np.arange(*window, dtype=np.int64)
        lengths = np.zeros_like(steps)
        for route in self.source._routes(steps, np.arange(len(steps))) if len(steps) else ():
            with restoring(self.seeder if route.leaf._runs_user_code else None):
                found = self._part(window, route, 0, len(route.rows))
            lengths = lengths.astype(np.result_type(lengths, found), copy=False)  # As for seconds.
            lengths[route.rows] = found
        return lengths

    def _part(self, window: tuple[int, int], route: Route, low: int, high: int) -> Steps:
        """Measure some of a route's items at once or, to seed them or find a fault, by halves."""

        def measure(again: bool) -> Steps:
            return self.plan._measure(route, slice(low, high), self.skip_damaged, self.area)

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
