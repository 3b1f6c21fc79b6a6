"""Which steps of the source go into which of a shard's batches.

A position counts what all shards have delivered: steps of the source or, under a plan, groups
since the last seek. A turn is one batch of every shard. Only the loader's own process has the
schedule. Workers get its jobs.
"""

import copy
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from granular.arguments import whole
from granular.sources.base import Source
from granular.sources.order import Steps, derive, edges_of
from granular.sources.reweighting import History

NOTHING = np.zeros(0, np.int64)


class PlannedBatch(NamedTuple):
    """The examples of one batch, their stored lengths, and how many each of its groups has."""

    steps: Steps = NOTHING
    lengths: Steps = NOTHING
    counts: Steps = NOTHING
    spans: Steps | None = None  # If the plan cuts examples: each piece's start and stop.

    @classmethod
    def joined(cls, parts: Sequence["PlannedBatch"]) -> "PlannedBatch":
        """Return the groups of several batches, one after another."""
        parts = [part for part in parts if len(part.counts)]
        if len(parts) < 2:
            return parts[0] if parts else cls()
        steps, lengths, counts, spans = zip(*parts, strict=True)
        cut = None if spans[0] is None else np.concatenate(spans)
        return cls(np.concatenate(steps), np.concatenate(lengths), np.concatenate(counts), cut)

    def regrouped(self, examples: Any, counts: Steps) -> "PlannedBatch":
        """Return the examples at an index, in groups of these sizes."""
        spans = None if self.spans is None else self.spans[examples]
        return PlannedBatch(self.steps[examples], self.lengths[examples], counts, spans)

    def keeping(self, kept: Any) -> "PlannedBatch":
        """Return what is left when only the examples in a mask are kept."""
        groups = np.arange(len(self.counts)).repeat(self.counts)
        counts = np.bincount(groups[kept], minlength=len(self.counts)).astype(np.int64)
        return self.regrouped(kept, counts)

    def halves(self) -> tuple["PlannedBatch", "PlannedBatch"]:
        """Split the batch between its groups or, if it has only one, between its examples."""
        counts, size = self.counts, len(self.steps)
        if len(counts) == 1:
            counts = np.array([size - size // 2, size // 2])
        first, second = np.array_split(counts, 2)
        cut = first.sum()
        return self.regrouped(slice(cut), first), self.regrouped(slice(cut, None), second)


class PlannedBatches(NamedTuple):
    """Several batches as one, so that no Python runs for each of them."""

    whole: PlannedBatch
    groups: Steps  # At which of its groups each batch starts, and where the last one stops.

    @classmethod
    def of(cls, batches: Sequence[PlannedBatch]) -> "PlannedBatches":
        """Join some batches."""
        return cls(PlannedBatch.joined(batches), edges_of([len(each.counts) for each in batches]))

    def edges(self) -> Steps:
        """Return at which example each batch starts, and where the last one stops."""
        return edges_of(self.whole.counts).take(self.groups)

    def part(self, start: int, stop: int) -> "PlannedBatches":
        """Return the batches from `start` up to `stop`."""
        if (start, stop + 1) == (0, len(self.groups)):
            return self
        edges, groups = self.edges(), self.groups[start : stop + 1]
        counts = self.whole.counts[groups[0] : groups[-1]]
        whole = self.whole.regrouped(slice(edges[start], edges[stop]), counts)
        return PlannedBatches(whole, groups - groups[0])


class Job(NamedTuple):
    """A run of one shard's batches, the first of which is due at `position`."""

    position: int
    size: int  # How many batches.
    stride: int  # How far one batch of every shard moves the position.
    first_step: int
    planned: PlannedBatches | None = None  # Without these, a batch's steps are consecutive.

    def steps(self, batch: int, end: int | None) -> tuple[Steps, Steps]:
        """Return the steps, and where among them each batch starts and the last one stops."""
        if self.planned is not None:
            return self.planned.whole.steps, self.planned.edges()
        starts = self.first_step + self.stride * np.arange(self.size, dtype=np.int64)
        steps = (starts[:, None] + np.arange(batch)).ravel()
        if end is not None and int(steps[-1]) >= end:
            steps = steps[steps < end]
        return steps, np.minimum(np.arange(self.size + 1) * batch, len(steps))

    def single(self, number: int) -> "Job":
        """Return a job that has the steps of only one of the batches."""
        planned, skip = self.planned and self.planned.part(number, number + 1), number * self.stride
        return Job(self.position + skip, 1, self.stride, self.first_step + skip, planned)


def fingerprint(order: str, pass_number: int, shift: int) -> str:
    """Hash the description of an order, for a pass that follows `shift` steps."""
    # A later pass starts where the earlier ones ended, so their length is part of its order.
    return f"{derive('order', f'{order} after {shift}' if pass_number else order):016x}"


class Schedule:
    """The source's steps as they come, and the saved states that point into them."""

    error: Exception | None = None  # What ends the schedule early.
    seconds = 0.0  # Spent on planning.
    reads_ahead = False  # Whether planning may use a thread to read ahead.
    pass_number = 0
    shift = 0  # How many steps the earlier passes took.
    _has_plan = False
    spreads = False  # Whether a shard whose last batch is empty takes half of another batch.
    origin = 0  # The position of the first turn that this schedule may deal anew.

    def __init__(
        self, source: Source, width: int, shard_id: int, num_shards: int, drop_last: bool
    ) -> None:
        self.source, self.history = source, History.of(source)
        self.order = source._order()
        self.width = width  # How many positions one batch takes.
        self.shard_id, self.num_shards, self.drop_last = shard_id, num_shards, drop_last

    @property
    def stride(self) -> int:
        """How far a turn moves the position."""
        return self.width * self.num_shards

    def in_pass(self, number: int) -> Self:
        """Return the schedule of a pass: this one, or else a new one that has yet to seek."""
        return self.following(self.history.in_pass(number))

    def following(self, history: History) -> Self:
        """Return the schedule of a history's pass, likewise."""
        if history is self.history:
            return self
        other = copy.copy(self)
        other.history, other.source = history, history.source
        other.pass_number, other.shift = history.number, history.shift
        return other

    def measuring_as(self, state: Mapping[str, Any]) -> Self:
        """Return the schedule that measures examples as a state's run did, likewise."""
        return self

    def remaining(self, position: int, most: int) -> int:
        """Count the batches from a position to the end, up to `most`."""
        end = self.source._end
        return most if end is None else min(most, self._turns(end - position))

    def _turns(self, positions: int) -> int:
        """Count the turns that deliver the last so many positions of a pass."""
        turns, rest = divmod(max(positions, 0), self.stride)
        return turns + 1 if rest and not self.drop_last else turns

    def job(self, position: int, count: int) -> Job:
        """Return the job for so many of the batches that `remaining` has counted."""
        first, spread = position + self.shard_id * self.width, self._spread(position, count)
        if not spread and not self._has_plan:
            return Job(position, count, self.stride, first)
        starts = range(first, first + count * self.stride, self.stride)
        if spread:
            planned = PlannedBatches.of([spread.get(at) or self._batch_at(at) for at in starts])
        else:
            planned = self._batches_at(starts)
        first_step = int(planned.whole.steps[0]) if planned.edges()[1] else position
        return Job(position, count, self.stride, first_step, planned)

    def _batch_at(self, start: int) -> PlannedBatch:
        """Return the batch that begins at a position."""
        steps = np.arange(start, self.step_at(start + self.width), dtype=np.int64)
        return PlannedBatch(steps, np.zeros_like(steps), np.array([len(steps)]))

    def _batches_at(self, starts: range) -> PlannedBatches:
        """Return the batches that begin at some positions."""
        return PlannedBatches.of(list(map(self._batch_at, starts)))

    def _spread(self, position: int, count: int) -> dict[int, PlannedBatch]:
        """If so many turns reach the last two, return the batches that spreading changes there."""
        if not self.spreads or self.num_shards == 1:
            return {}
        left = self.remaining(position, count + 2)
        if not 0 < left < count + 2 or self.error is not None:
            return {}
        last = position + (left - 1) * self.stride
        starts = range(max(self.origin, last - self.stride), last + self.stride, self.width)
        batches, changed = {start: self._batch_at(start) for start in starts}, set[int]()
        for empty in [start for start in starts if not len(batches[start].steps)]:
            sizes = {start: len(batch.steps) for start, batch in batches.items()}
            donors = [(start >= last, size, start) for start, size in sizes.items() if size > 1]
            if donors:
                *_, donor = max(donors)
                batches[donor], batches[empty] = batches[donor].halves()
                changed |= {donor, empty}
        return {start: batches[start] for start in changed}

    def forget(self, position: int) -> None:
        """Free what only earlier positions need."""

    def stop(self) -> None:
        """End any work in the background, and let what failed be tried again."""

    def total(self, end: int) -> int:
        """Count the batches in a whole pass over a source that has this end."""
        return self._turns(end)

    def step_at(self, position: int) -> int:
        """Return the step that a saved state gives for a position."""
        return position if self.source._end is None else min(position, self.source._end)

    def seek(self, step: int) -> int:
        """Start afresh at a step, and return its position."""
        self.origin = self._checked(step)
        return self.origin

    def _checked(self, step: int) -> int:
        step, end = whole("step", step, 0), self.source._end
        if end is not None and step > end:
            raise ValueError(f"Cannot go to step {step}: the source ends after {end} steps.")
        return step

    def save(self, position: int) -> dict[str, Any]:
        """Return the state for a position."""
        if any(start < position for start in self._spread(position, 0)):
            # The turn before has left examples to this one, and no step number can say which.
            return self._state(position - self.stride) | {"spread": [self.width, self.num_shards]}
        return self._state(position)

    def _state(self, position: int) -> dict[str, Any]:
        later = {"pass": self.pass_number} if self.pass_number else {}
        ids = [reader.id for reader in self.source._readers()]
        data = {"datasets": ids} if ids else {}
        mix = {"mix": self.history.text} if self.history.text else {}
        return {"step": self.step_at(position), **later, **self.identity(), **data, **mix}

    def load(self, state: Mapping[str, Any]) -> int:
        """Start afresh at a state, if it is of this order, and return its position."""
        for key, ours in self.identity().items():
            if state.get(key, ours) != ours:
                raise ValueError(
                    f"The state belongs to a different order: its {key} is {state[key]!r}, but "
                    f"this loader's is {ours!r}, for {self.order}. Use the seeds, "
                    f"weights, dataset lengths and plan of the saved run. {self._other_way()}"
                )
        if "datasets" in state:
            self._check_datasets(state["datasets"])
        shuffles = any(part._shuffles for part in self.source._walk(deep=True))
        if shuffles and "fingerprint" not in state:
            step, epoch = whole("step", state["step"], 0), self.source._epoch
            if step % epoch if epoch else step:
                raise ValueError(
                    "The state has no fingerprint, so upstream Granular may have saved it. Random "
                    "orders differ here, and the rest of this epoch would repeat some items and "
                    "miss others. To go on regardless, set loader.consumed = state['step']."
                )
        if "spread" not in state:
            return self._resume(state)
        if list(state["spread"]) != [self.width, self.num_shards]:
            raise ValueError(
                "The state is from just before the last batch of a pass, which was spread over "
                f"{state['spread'][1]} ranks. Resume with as many ranks and the same batch size, "
                "or delete the state's key 'spread' to repeat one step."
            )
        position = self._resume(state)
        self.spreads = True
        self.remaining(position, 2)  # Plans both turns.
        return position + self.stride

    def _other_way(self) -> str:
        """Say how to go on from a state of another order."""
        if self.history.text:
            return (
                "To go on in each source of the Mix from where it stood, with new weights or "
                "added sources, call loader.load(state, reweighted=True)."
            )
        return (
            "To start the new order at the saved step, which may repeat and miss items, set "
            "loader.consumed = state['step']."
        )

    def _check_datasets(self, saved: Any) -> None:
        """Refuse other datasets. One that has grown passes if the fingerprint did."""
        readers = self.source._readers()
        if not isinstance(saved, list | tuple) or len(saved) != len(readers):
            problem = f"it has the ids {saved!r}, but this loader has {len(readers)} readers"
        else:
            problem = "; ".join(
                f"reader {number} had the id {theirs!r}, but {reader!r} has {reader.id!r}"
                for number, (reader, theirs) in enumerate(zip(readers, saved, strict=True))
                if all(theirs != ours for _, ours in reader.versions())
            )
        if problem:
            raise ValueError(
                f"The state belongs to another dataset: {problem}. Open the data of the saved "
                "run. To go on with this data, set loader.consumed = state['step']."
            )

    def identity(self) -> dict[str, Any]:
        """Return the parts of a state that say which order it belongs to."""
        order = f"{self.order} reweighted" if self.history.reweighted else self.order
        found = fingerprint(order, self.pass_number, self.shift)
        return {"seed": self.source._first_seed(), "fingerprint": found}

    def _resume(self, state: Mapping[str, Any]) -> int:
        if "cursor" in state:
            raise ValueError("The state has a cursor. Give the loader the plan of the saved run.")
        return self.seek(state["step"])
