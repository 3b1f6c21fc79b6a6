"""The arithmetic behind every random order: a keyed hash, a shuffle and the turns of a `Mix`.

Saved states point into these orders, so no result here may ever change. That is also why
nothing here uses NumPy's generators, whose streams differ between releases.
"""

import hashlib
import math
import numbers
from collections.abc import Iterable, Iterator, Mapping, Sequence
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import NDArray

Steps = NDArray[np.int64]

# These five define the orders.
MASK = 2**64 - 1
SORTED = 1024  # Lengths up to this are shuffled by sorting hashes.
ROUNDS = 8
BLOCK = 1000  # Mix meets its proportions every so many steps; round, to suit round weights.
PARTS = 720_720 * 10**6  # Mix counts shares in these; small fractions and decimals are exact.

# Only a matter of speed: the longest side whose round functions are worth tabulating.
TABULATED = 8192


def derive(*parts: object) -> int:
    """Return a 64-bit key, unrelated to that of any other parts."""
    text = " ".join(map(str, parts))
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little")


def digest(numbers: NDArray[Any]) -> str:
    """Return a name for an array of 64-bit numbers, which is the same on every machine."""
    data = numbers.astype(numbers.dtype.newbyteorder("<")).tobytes()
    return hashlib.blake2b(data, digest_size=8).hexdigest()


def hashed(key: Any, position: Any) -> Any:
    """Hash positions under keys, with SplitMix64. Each is an int or a uint64 array.

    Under one key, different positions never have the same hash.
    """
    x = ((position * 0x9E3779B97F4A7C15 & MASK) + key) & MASK
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 & MASK
    x = (x ^ x >> 27) * 0x94D049BB133111EB & MASK
    return x ^ x >> 31


def edges_of(sizes: Steps | list[int]) -> Steps:
    """Return where each of some consecutive runs starts, and where the last one stops."""
    edges = np.zeros(len(sizes) + 1, np.int64)
    np.add.accumulate(sizes, 0, np.int64, edges[1:])
    return edges


def _stable_order(labels: Steps) -> Steps:
    low = labels.min()
    narrow = labels.max() - low < 2**16  # NumPy sorts 16-bit integers in linear time.
    return np.argsort((labels - low).astype(np.uint16) if narrow else labels, kind="stable")


def groups(labels: Steps) -> Iterator[tuple[int, Steps]]:
    """Yield each label with the places, in rising order, where it occurs."""
    if len(labels):
        order = _stable_order(labels)
        for places in np.split(order, np.flatnonzero(np.diff(labels[order])) + 1):
            yield int(labels[places[0]]), places


def sorted_permutation(key: Any, length: int) -> Steps:
    """Return a permutation for a key, or one in each row for a column of keys."""
    return np.argsort(hashed(key, np.arange(length, dtype=np.uint64)))


class Shuffle:
    """Maps steps to indices below `length`, by a new permutation in each epoch.

    Long ranges go through a Feistel network on a near-square rectangle, again and again while
    the result lies outside the range. Such a network is uneven on a few cells, so short ranges
    are sorted by hash instead.
    """

    def __init__(self, length: int, seed: int) -> None:
        self.length = length
        self.key = derive("shuffle", length, seed)
        # With two odd sides, every round would be an even permutation.
        self.width = (math.isqrt(length) + 1) // 2 * 2
        self.height = -(-length // self.width)
        # One tuple, replaced whole, so that threads may share it.
        self._cache: tuple[int, Steps] | None = None

    def at(self, step: int) -> int:
        epoch, index = divmod(step, self.length)
        if self.length <= SORTED:
            return int(self._table(epoch)[index])
        key = hashed(self.key, epoch)
        while (index := self._network(key, index)) >= self.length:
            pass
        return index

    def many(self, steps: Steps) -> Steps:
        """Return the index for each of one or more steps."""
        first, last = int(steps.min()) // self.length, int(steps.max()) // self.length
        tabulated = self.width <= TABULATED
        if tabulated and first == last:
            return self._within(first, steps - first * self.length)
        epochs = steps // self.length
        offsets = steps - epochs * self.length
        if tabulated and (last - first + 1) * 256 <= len(steps):
            for epoch, places in groups(epochs):
                offsets[places] = self._within(epoch, offsets[places])
            return offsets
        keys = hashed(self.key, epochs.astype(np.uint64))
        if self.length <= SORTED:
            for start in range(0, len(steps), 1024):  # Bounds the table at 8 MB.
                part = slice(start, start + 1024)
                distinct, which = np.unique(keys[part], return_inverse=True)
                table = sorted_permutation(distinct[:, None], self.length)
                offsets[part] = table[which, offsets[part]]
            return offsets
        indices = self._network(keys, offsets.astype(np.uint64))
        while len(outside := np.flatnonzero(indices >= np.uint64(self.length))):
            indices[outside] = self._network(keys[outside], indices[outside])
        return np.asarray(indices, np.int64)

    def _network(self, key: Any, cell: Any) -> Any:
        row, column = divmod(cell, self.width)
        for turn in range(0, ROUNDS, 2):
            row = (row + hashed(hashed(key, turn), column) % self.height) % self.height
            column = (column + hashed(hashed(key, turn + 1), row) % self.width) % self.width
        return row * self.width + column

    def _within(self, epoch: int, offsets: Steps) -> Steps:
        table = self._table(epoch)
        if self.length <= SORTED:
            return table[offsets]
        indices = self._network_by_table(table, offsets)
        while len(outside := np.flatnonzero(indices >= self.length)):
            indices[outside] = self._network_by_table(table, indices[outside])
        return indices

    def _network_by_table(self, table: Steps, cells: Steps) -> Steps:
        row = cells // self.width
        column = cells - row * self.width
        for turn in range(0, ROUNDS, 2):
            row += table[turn].take(column)
            column += table[turn + 1].take(row)
        # NumPy divides by a constant several times as fast as it takes a remainder.
        row -= row // self.height * self.height
        column -= column // self.width * self.width
        return row * self.width + column

    def _table(self, epoch: int) -> Steps:
        cache = self._cache
        if cache is None or cache[0] != epoch:
            key = hashed(self.key, epoch)
            short = self.length <= SORTED
            table = sorted_permutation(key, self.length) if short else self._round_tables(key)
            cache = self._cache = (epoch, table)
        return cache[1]

    def _round_tables(self, key: int) -> Steps:
        # Each table repeats, so that the sums need no reduction between rounds.
        repeats = ROUNDS // 2 + 1
        table = np.zeros((ROUNDS, repeats * max(self.width, self.height)), np.int64)
        keys = hashed(key, np.arange(ROUNDS, dtype=np.uint64))[:, None]
        for turn, side, other in (0, self.width, self.height), (1, self.height, self.width):
            shifts = hashed(keys[turn::2], np.arange(side, dtype=np.uint64)) % other
            table[turn::2, : repeats * side] = np.tile(shifts, repeats)
        return table


def proportions(owner: str, weights: Iterable[Any]) -> list[int]:
    """Return the smallest integers in the weights' proportions, to one part in `PARTS`.

    The rounding absorbs floating-point error, so that 0.1 and 0.9 mean what 1 and 9 do.
    """
    # A dict would give its keys, and a set has no order.
    if not isinstance(weights, Iterable) or isinstance(weights, Mapping | set | frozenset):
        raise TypeError(f"{owner} needs a weight for each part, as in [0.9, 0.1], not {weights!r}.")
    exact = []
    for weight in weights:
        if not isinstance(weight, numbers.Real):
            raise TypeError(f"{owner} needs numbers as weights, but got {weight!r}.")
        if not math.isfinite(weight) or weight < 0:
            raise ValueError(f"{owner} needs finite weights of zero or more, but got {weight}.")
        exact.append(Fraction(float(weight)))
    total = sum(exact)
    parts = [max(1, round(weight * PARTS / total)) if weight else 0 for weight in exact]
    divisor = math.gcd(*parts) or 1
    return [part // divisor for part in parts]


class Rotation:
    """Deals steps to `count` sources in turn. Its methods are those of `MixOrder`."""

    def __init__(self, count: int) -> None:
        self.weights = [1] * count

    def at(self, step: Any) -> tuple[Any, Any]:
        position, source = divmod(step, len(self.weights))
        return source, position

    many = at

    def end(self, ends: Sequence[int | None]) -> int | None:
        steps = (end * len(ends) + turn for turn, end in enumerate(ends) if end is not None)
        return min(steps, default=None)

    def taken(self, steps: int) -> list[int]:
        count = len(self.weights)
        return [-((turn - steps) // count) for turn in range(count)]


class MixOrder:
    """Deals steps to sources by weight, numbering each source's steps 0, 1, 2, ...

    How many steps each source has had at the start of a block is a closed formula, so any
    block can be reached at once. The seed decides who goes when within it.
    """

    def __init__(self, weights: Sequence[int], seed: int) -> None:
        self.weights = list(weights)
        self.key = derive("mix", *weights, seed)
        self._cache: tuple[int, Steps, Steps] | None = None

    def at(self, step: int) -> tuple[int, int]:
        """Return the source that takes this step, and its own step."""
        block, offset = divmod(step, BLOCK)
        sources, positions = self._block(block)
        return int(sources[offset]), int(positions[offset])

    def many(self, steps: Steps) -> tuple[Steps, Steps]:
        """Return what `at` does, for each step."""
        sources, positions = np.empty_like(steps), np.empty_like(steps)
        for block, places in groups(steps // BLOCK):
            offsets = steps[places] - block * BLOCK
            dealt, numbered = self._block(block)
            sources[places], positions[places] = dealt[offsets], numbered[offsets]
        return sources, positions

    def end(self, ends: Sequence[int | None]) -> int | None:
        """Return the first step that finds its source at its end, given the end of each."""
        used = [(at, end) for at, end in enumerate(ends) if end is not None and self.weights[at]]
        return min((self.step_of(at, end) for at, end in used), default=None)

    def step_of(self, source: int, position: int) -> int:
        """Return the step at which a source of positive weight takes its own `position`."""
        low, high = 0, 1
        while self._counts(high)[source] <= position:
            low, high = high, high * 2
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (
                (middle, high) if self._counts(middle)[source] <= position else (low, middle)
            )
        turns = np.flatnonzero(self._deal(low) == source)
        return low * BLOCK + int(turns[position - self._counts(low)[source]])

    def taken(self, steps: int) -> list[int]:
        """Return how many of the first so many steps each source takes."""
        block, offset = divmod(steps, BLOCK)
        rest = np.bincount(self._deal(block)[:offset], minlength=len(self.weights))
        return [a + int(b) for a, b in zip(self._counts(block), rest, strict=True)]

    def _counts(self, block: int) -> list[int]:
        steps, rest, counts = block * BLOCK, sum(self.weights), []
        for weight in self.weights:
            # To the nearest: rounding down would favour the sources that are listed last.
            counts.append((2 * steps * weight + rest) // (2 * rest) if weight else 0)
            steps, rest = steps - counts[-1], rest - weight
        return counts

    def _deal(self, block: int) -> Steps:
        shares = [b - a for a, b in zip(self._counts(block), self._counts(block + 1), strict=True)]
        cards = np.repeat(np.arange(len(shares)), shares)
        return cards[sorted_permutation(hashed(self.key, block), BLOCK)]

    def _block(self, block: int) -> tuple[Steps, Steps]:
        cache = self._cache
        if cache is None or cache[0] != block:
            sources, positions = self._deal(block), np.empty(BLOCK, np.int64)
            shares = np.bincount(sources, minlength=len(self.weights))
            shifts = np.array(self._counts(block)) - (shares.cumsum() - shares)
            positions[_stable_order(sources)] = np.arange(BLOCK) + np.repeat(shifts, shares)
            cache = self._cache = (block, sources, positions)
        return cache[1], cache[2]
