"""Which share of the stream a loader takes: the one it was given, or that of its process's rank."""

import os
import sys
from typing import Literal

from granular.arguments import whole


class Share:
    """A loader's `shard_id` and `num_shards`.

    Trainers make their process group after the loader, so the loader asks again as it is used.
    """

    def __init__(self, shard_id: int | Literal["auto"] | None, num_shards: int | None) -> None:
        self._automatic = isinstance(shard_id, str) and shard_id == "auto"
        if self._automatic:
            if num_shards is not None:
                raise ValueError(
                    'With shard_id="auto", the process group gives the number of shards. Leave '
                    f"out num_shards={num_shards!r}, or pass a number as shard_id."
                )
            shard_id = None
        elif isinstance(shard_id, str):
            raise TypeError(f'shard_id must be an integer or "auto", but it is {shard_id!r}.')
        count = 1 if num_shards is None else whole("num_shards", num_shards, 1)
        number = 0 if shard_id is None else whole("shard_id", shard_id, 0)
        if number >= count:
            raise ValueError(f"shard_id must be below num_shards={count}, not {number}.")
        self._given = shard_id is not None or num_shards == 1
        self._latest = number, count

    def default_to_automatic(self) -> None:
        if not self._given and self._latest == (0, 1):
            self._automatic = True

    def current(self) -> tuple[int, int]:
        """Return the shard's number and the number of shards."""
        if self._automatic:
            # The share stays as it was in a worker process, and after the group's end.
            self._latest = _process_group() or _launcher() or self._latest
        return self._latest

    def refuse_guess(self) -> None:
        """This waits for the loader's first use, since a trainer may yet tell it its share."""
        if not (self._automatic or self._given) and (group := _process_group()) and group[1] > 1:
            raise ValueError(
                f"This process is one of {group[1]} ranks, and the loader would give them all the "
                'same rows. Pass shard_id="auto" to give each rank its own share, or '
                "num_shards=1 if this rank should read everything."
            )


def _process_group() -> tuple[int, int] | None:
    """Return the rank in PyTorch's default group, and its size. This does not import torch."""
    distributed = sys.modules.get("torch.distributed")
    if distributed and getattr(distributed, "is_initialized", bool)():
        return distributed.get_rank(), distributed.get_world_size()
    return None


def _launcher() -> tuple[int, int] | None:
    """Return the rank and size that torchrun has announced for the group to come."""
    rank, size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    valid = rank.isdecimal() and size.isdecimal() and int(rank) < int(size)
    return (int(rank), int(size)) if valid else None
