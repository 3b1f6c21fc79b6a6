"""Granular's loaders and other streams, in the forms that the Trainer can share and resume."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist

from matchbox.data import Batches, batches
from matchbox.masked import MaskedBatch

_STATE = "granular.Loader"  # Among the states of the callbacks, in a checkpoint.


def shared_loader(dataset: Any) -> Any:
    """The Granular loader that `dataset` is or wraps, told to take its rank's share, or None."""
    loader = dataset.loader if isinstance(dataset, Batches) else dataset
    if hasattr(loader, "shard_by_default"):
        loader.shard_by_default()
        return loader
    if isinstance(dataset, Batches | torch.utils.data.DataLoader):
        raise TypeError(
            "The Trainer makes its own DataLoader. Pass the dataset, or a Granular Loader."
        )
    return None


class TrainingBatches:
    """A loader's batches as one stream, whose position is kept in the Trainer's state.

    Each epoch has the length of a pass. Under a plan, the passes differ a little.
    """

    def __init__(self, loader: Any, collate: Callable[[Any], Any], trainer: Any) -> None:
        self.loader, self.collate, self.trainer = loader, collate, trainer
        self.skipped = 0  # How many of the next epoch's batches came before the checkpoint.
        self.has_begun = False
        loader.set_epoch(0)
        try:
            self.length: int | None = len(loader)
        except TypeError:
            self.length = None

    def __len__(self) -> int:
        if self.length is None:
            raise TypeError("The loader never ends.")
        return self.length

    def begin(self, epoch: int) -> int:
        """Take the length of an epoch, and return how many optimizer steps it has."""
        self.loader.set_epoch(epoch)
        self.length = len(self.loader)
        return math.ceil(self.length / int(self.trainer.args.gradient_accumulation_steps))

    def total_steps(self, epochs: float) -> int:
        """Count the optimizer steps of a run, whose last epoch may be a fraction."""
        *whole, last = [self.begin(epoch) for epoch in range(max(1, math.ceil(epochs)))]
        return sum(whole) + math.ceil(epochs * last) - len(whole) * last

    def locate(self, step: int) -> tuple[int, int]:
        """Return the epoch of an optimizer step, and its number within that epoch."""
        epoch = 0
        while step >= (steps := self.begin(epoch)):
            epoch, step = epoch + 1, step - steps
        return epoch, step

    def __iter__(self) -> Iterator[Any]:
        state, skipped, self.skipped = self.trainer.state, self.skipped, 0
        states = state.stateful_callbacks
        if state.global_step and not self.has_begun:
            if self.trainer.args.ignore_data_skip:
                states.pop(_STATE, None)
            elif _STATE not in states:
                raise ValueError(
                    "The checkpoint is from a run without a Granular Loader, so it has no position "
                    "for one. Pass ignore_data_skip=True to begin the epoch again."
                )
        stream, self.has_begun = batches(self.loader), True
        for _ in itertools.count() if self.length is None else range(skipped, self.length):
            # They differ after resuming, and if the loader has served an evaluation too.
            if _STATE in states and states[_STATE] != self.loader.state_dict():
                stream.load_state_dict(states[_STATE])
            if (batch := next(stream, None)) is None:
                self.loader.next_pass()
                batch = next(stream)
            states[_STATE] = self.loader.state_dict()
            yield self.collate(_rows(batch))


def all_rows(loader: Any) -> list[dict[str, Any]]:
    """The rows of a loader's first pass, from all the ranks that share it, in order."""
    try:
        len(loader)
    except TypeError:
        raise ValueError(
            "A Loader for evaluation must end. Give it a reader, or Epochs(reader, epochs=1)."
        ) from None
    loader.set_epoch(0)
    ranks: list[Any] = [[_rows(batch) for batch in batches(loader, keep_empty=True)]]
    if loader.num_shards > 1 and dist.is_initialized():
        own, ranks = ranks[0], [None] * dist.get_world_size()
        dist.all_gather_object(ranks, own)
    return [row for step in zip(*ranks, strict=True) for rows in step for row in rows]


def _rows(value: Any) -> list[Any]:
    if isinstance(value, Mapping):
        if "segment_counts" in value:
            raise ValueError(
                "The model would take a packed row for one example. Use no plan, or Bucket for a "
                "budget of tokens: the Trainer computes on no padding either way."
            )
        columns = zip(*map(_rows, value.values()), strict=True)
        return [dict(zip(value, row, strict=True)) for row in columns]
    if isinstance(value, MaskedBatch):
        return [x[0].numpy() for x in value.examples()]
    return list(value)


class Stream(torch.utils.data.IterableDataset[Any]):
    """An iterable dataset that each rank reads whole, to take its own rows from.

    Accelerate would give each rank some of the dataset's files, and they would end apart.
    """

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def __iter__(self) -> Iterator[Any]:
        yield from self.dataset

    def set_epoch(self, epoch: int) -> None:
        if hasattr(self.dataset, "set_epoch"):
            self.dataset.set_epoch(epoch)


class ReseededEachEpoch(torch.utils.data.Sampler[int]):
    """A sampler that draws from the global generator gives a resumed epoch another order."""

    def __init__(self, sampler: Any, trainer: Any) -> None:
        self.sampler, self.trainer = sampler, trainer

    def __len__(self) -> int:
        return len(self.sampler)

    def __iter__(self) -> Iterator[int]:
        if epoch := int(self.trainer.state.epoch or 0):  # The first follows from the seed.
            self.sampler.generator = torch.Generator().manual_seed(self.trainer.args.seed + epoch)
        yield from self.sampler
