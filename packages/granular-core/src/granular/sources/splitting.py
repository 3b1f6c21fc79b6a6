"""Split a source into parts that keep their items as the dataset grows.

The items that a dataset had when it was first finished are dealt by one shuffle. Later ones are
dealt in small blocks, each shuffled by itself, so that no append moves an item. With a key, a hash
of an item's group decides instead.
"""

import bisect
import itertools
import json
import math
import unicodedata
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from granular.arguments import key_names, whole
from granular.datasets import Reader, Run
from granular.sources.base import Leaf, Override, Source, as_source
from granular.sources.combining import Concat
from granular.sources.order import (
    Shuffle,
    Steps,
    derive,
    edges_of,
    hashed,
    proportions,
    sorted_permutation,
)
from granular.sources.sampling import Sampler, Subset, Truncate
from granular.sources.scanning import datapoints
from granular.sources.transforming import Wrapper

# The most items in a block. Like the shuffles, this may never change.
BLOCK = 1000


def _growth(source: Source) -> list[Run]:
    """Return the source's items in order, as runs that grow only at their end."""
    if isinstance(source, _Part):
        return source.runs
    if isinstance(source, Leaf) and isinstance(reader := source.data, Reader):
        if (runs := reader.growth()) is None:
            raise ValueError(
                "split got a dataset whose first writer has not finished it, so its parts would "
                "change. Wait for that writer, or open one with append=True and close it."
            )
        if sum(run.length for run in runs) == source._length:
            return runs
    elif isinstance(source, Override):
        return _growth(source.data)
    elif isinstance(source, Wrapper):
        return _growth(source._inner[0])
    elif isinstance(source, Concat):
        each = enumerate(map(_growth, source._inner))
        return [run._replace(key=derive(at, run.key)) for at, runs in each for run in runs]
    elif isinstance(source, Subset | Truncate):
        chosen = source._chosen if isinstance(source, Subset) else range(len(source))
        if _has_grown(inner := source._inner[0]):
            return _chosen_runs(_growth(inner), chosen)
    elif any(map(_has_grown, source._inner)):
        raise _unordered(type(source).__name__)
    return [Run(0, len(source), len(source))]


def _has_grown(source: Source) -> bool:
    if source._length is None:
        return any(map(_has_grown, source._inner))
    return any(run.first < run.length for run in _growth(source))


def _unordered(what: str) -> ValueError:
    return ValueError(
        f"split got a dataset that has been appended to through {what}, which hides where the new "
        "items are, so old ones would change parts. Split the dataset, then wrap the parts."
    )


def _chosen_runs(runs: list[Run], chosen: range | Steps) -> list[Run]:
    """Return the runs that are left when only some indices are chosen."""
    starts = [*itertools.accumulate((run.length for run in runs), initial=0)]
    if isinstance(chosen, range) and chosen.step > 0:
        ordered: Any = chosen
    else:
        ordered = np.sort(chosen)
    found = []
    for run, start in zip(runs, starts, strict=False):
        low, middle, high = (
            bisect.bisect_left(ordered, start + n) for n in (0, run.first, run.length)
        )
        found.append(Run(run.key, high - low, middle - low))
    if all(run.first == run.length for run in found):
        return [Run(0, len(chosen), len(chosen))]
    if ordered is not chosen and not np.array_equal(ordered, chosen):
        raise _unordered("a Subset whose indices do not rise")
    return found


def _edges(shares: list[int], count: int) -> list[int]:
    """Return where each share of so many items starts, and where the last one stops."""
    sums = list(itertools.accumulate(shares, initial=0))
    return [(2 * count * part + sums[-1]) // (2 * sums[-1]) for part in sums]


def _pieces(numbers: Steps) -> list[Steps]:
    """Cut an array into pieces for which `_members` needs no more than 8 MB."""
    return [numbers[at : at + 1024] for at in range(0, len(numbers), 1024)]


class _Part(Sampler):
    """A stretch of one fixed shuffle of the first items, and then a share of each later block."""

    def __init__(self, source: Source, runs: list[Run], seed: int, shares: list[int], at: int):
        super().__init__(source, None)
        lengths, firsts = np.array([run[1:] for run in runs], np.int64).T
        self._seed, self._offsets, self._firsts = seed, edges_of(lengths), edges_of(firsts)
        self._original = int(self._firsts[-1])  # How many items there were before any append.
        self._start, stop = _edges(shares, self._original)[at : at + 2]
        self._early = stop - self._start  # How many of those are ours.
        # Not the shuffle of an Epochs with this seed.
        self._shuffle = Shuffle(max(self._original, 1), derive("split", seed))
        self._key = derive(self._shuffle.key, self._start)
        self._block = min(sum(shares), BLOCK)
        self._share = slice(*_edges(shares, self._block)[at : at + 2])
        self._keys = np.array([derive("later", seed, run.key) for run in runs], np.uint64)
        blocks, rests = np.divmod(lengths - firsts, self._block)
        counts = blocks * (self._share.stop - self._share.start)
        for some in _pieces(np.flatnonzero(rests)):
            counts[some] += (self._members(some, blocks[some]) < rests[some, None]).sum(1)
        self._later, self._later_at = edges_of(counts), self._offsets[:-1] + firsts
        self._length = self._end = self._early + int(self._later[-1])
        later = zip(runs, counts.tolist(), strict=True)
        self.runs = [Run(0, self._early, self._early)]
        self.runs += [Run(derive(self._key, run.key), count, 0) for run, count in later if count]

    def _members(self, runs: Steps, blocks: Steps) -> Steps:
        """Return a row for each block, with the places in it that are ours, in rising order."""
        keys = hashed(self._keys[runs], blocks.astype(np.uint64))
        return np.sort(sorted_permutation(keys[:, None], self._block)[:, self._share])

    def _index(self, step: int) -> int:
        if self._original == self._items:
            return self._shuffle.at(self._start + step)
        return int(self._indices(np.array([step]))[0])

    def _indices(self, steps: Steps) -> Steps:
        if self._original == self._items:
            return self._shuffle.many(self._start + steps)
        indices, early = np.empty(len(steps), np.int64), steps < self._early
        if early.any():
            chosen = self._shuffle.many(self._start + steps[early])
            runs = np.searchsorted(self._firsts, chosen, "right") - 1
            indices[early] = self._offsets[runs] + chosen - self._firsts[runs]
        for some in _pieces(np.flatnonzero(~early)):
            numbers = steps[some] - self._early
            runs = np.searchsorted(self._later, numbers, "right") - 1
            size = self._share.stop - self._share.start
            blocks, which = np.divmod(numbers - self._later[runs], size)
            places = self._members(runs, blocks)[np.arange(len(some)), which]
            indices[some] = self._later_at[runs] + blocks * self._block + places
        return indices

    def _order(self, bounded: bool = False) -> str:
        grown = f", first={self._original}" if self._original < self._items else ""
        return (
            f"split({self._inner[0]._order(True)}, length={self._items}, seed={self._seed}, "
            f"start={self._start}, size={self._end}{grown})"
        )


class _Groups(Subset):
    """The items of some groups, in their order."""


def _group_name(value: Any, index: int) -> str:
    """Return a group's name as text, so that it does not matter how the name was stored."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, tuple | list):
        return json.dumps([_group_name(part, index) for part in value])
    if isinstance(value, bytes):
        value = value.decode(errors="backslashreplace")
    if isinstance(value, str):
        return unicodedata.normalize("NFC", value)
    if isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)):
        return repr(int(value) if value == int(value) else value)
    raise ValueError(
        f"split needs text or a number to name a group, but datapoint {index} has {value!r:.60}. "
        "Leave out such datapoints with Filter, or pass a function as the key."
    )


def _by_group(source: Source, shares: list[int], seed: int, key: Any) -> list[Source]:
    """Give each group to the part in whose share of all hashes its own lies."""
    keys = None if callable(key) else key_names("split", key)
    # With the same hashes, a split of a part would find them all in one share.
    depth = sum(isinstance(part, _Groups) for part in source._walk(deep=True))
    salt, edges = derive("groups", seed, depth, *shares), _edges(shares, 2**64)[1:]
    owners = np.empty(len(source), np.int32)
    for index, point in datapoints(source, keys):
        group = key(point) if keys is None else [point[name] for name in sorted(keys)]
        name = _group_name(group[0] if keys and len(keys) == 1 else group, index)
        owners[index] = bisect.bisect_right(edges, derive(salt, ascii(name)))
    return [_Groups(source, np.flatnonzero(owners == at)) for at in range(len(shares))]


def split(
    source: Any,
    weights: Iterable[float],
    seed: int = 0,
    *,
    key: str | Iterable[str] | Callable[[Any], Any] | None = None,
) -> list[Source]:
    """Divide a source's datapoints at random into parts, in proportion to `weights`.

    Each datapoint is in exactly one part, and stays there when its dataset is appended to. Without
    a `key`, the parts follow from the seed and the source's length, and take no memory.

    Args:
        key: One or more keys, or a function of the datapoint, that name a datapoint's group, such
            as its speaker. Each group then goes whole to a part that its name decides, so the sizes
            of the parts vary by chance. The source is read once, and the parts hold indices.

    >>> [len(part) for part in split(range(50), [0.9, 0.1])]
    [45, 5]
    """
    inner, seed = as_source(source), whole("seed", seed, 0, None)
    if inner._length is None:
        raise TypeError("split needs a source with a length. Split the data, then wrap the parts.")
    shares = proportions("split", weights)
    if len(shares) < 2 or not all(shares):
        raise ValueError("split needs two or more weights above zero, as in [0.9, 0.1].")
    parts: list[Source]
    if key is None:
        runs, numbers = _growth(inner), range(len(shares))
        parts = [_Part(inner, runs, seed, shares, at) for at in numbers] if inner._length else []
    else:
        parts = _by_group(inner, shares, seed, key)
    if not all(sizes := [len(part) for part in parts] or [0] * len(shares)):
        remedy = "more weight" if key is None else "more weight, or choose another seed"
        raise ValueError(f"split would make parts of {sizes} items. Give the empty one {remedy}.")
    return parts
