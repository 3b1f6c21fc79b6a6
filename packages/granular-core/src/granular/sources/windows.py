"""The source of every window of every episode."""

from collections.abc import Hashable, Iterable, Mapping
from typing import Any, Self

import numpy as np

from granular.arguments import LARGEST, key_names, whole
from granular.datasets.read.masks import length_of
from granular.sources.base import Route, Source, Trail, as_source, read_step, staged
from granular.sources.order import Steps, derive, digest, edges_of
from granular.sources.partial_reads import Offsets

MEASURED_AT_ONCE = 4096


class Windows(Source):
    """Give every window of every episode once, in order. Each datapoint is an episode.

    With `Epochs` around it, every time step counts equally, however the episodes differ in length.
    It measures the episodes when you make it. Only each window's items are read from a dataset.

    Args:
        keys: The keys to cut, which have the same length within an episode. Others stay whole.
        size: How many consecutive items a window has.
        stride: How far apart the starts of the windows are.
        offsets: Which items some keys get instead, counted from the window's start, as in
            `{"image": [-1, 0], "action": range(16)}`. A single number shifts that key's window.
        pad: Whether windows may reach beyond an episode, whose first or last item then repeats.
            Each key gains a mask such as `action_mask`, which is false for the repeated items.

    >>> [window["t"] for window in Windows([{"t": [0, 1, 2]}, {"t": [7, 8]}], "t", 2)]
    [[0, 1], [1, 2], [7, 8]]
    """

    def __init__(
        self,
        source: Any,
        keys: str | Iterable[str],
        size: int,
        *,
        stride: int = 1,
        offsets: Mapping[str, int | Iterable[int]] | None = None,
        pad: bool = False,
    ) -> None:
        inner, keys, size = as_source(source), key_names("Windows", keys), whole("size", size, 1)
        if inner._length is None:
            raise TypeError("Windows needs a source with a length. Put Epochs around Windows.")
        if not isinstance(pad, bool):
            raise TypeError(f"pad must be True or False, not {pad!r}.")
        self._inner, self._stride = (inner,), whole("stride", stride, 1)
        self._added_keys = tuple(f"{key.removesuffix('/samples')}_mask" for key in keys if pad)
        each = _offsets(keys, size, {} if offsets is None else offsets)
        self._selection = Offsets(keys, size, each, self._added_keys)
        # Without padding, the first and the last step leave room for the offsets.
        self._before = 0 if pad else max(0, *(-int(own.min()) for own in each))
        span = 1 if pad else self._before + 1 + max(0, *(int(own.max()) for own in each))
        self._lengths = _measure(inner, self._selection)
        counts = np.maximum((self._lengths - span) // self._stride + 1, 0)
        self._firsts = edges_of(counts)  # Each episode's first window.
        self._length = self._end = int(self._firsts[-1])
        if len(counts) and not self._length:
            raise ValueError(
                f"A window spans {span} items, but the longest episode has {self._lengths.max()}. "
                "Choose a smaller size, or pass pad=True."
            )
        digests = [digest(own) for own in (self._lengths, *each)]
        named = sorted(zip(keys, digests[1:], strict=True))
        self._name = f"{named}, stride={self._stride}, pad={pad}, lengths={digests[0]}"

    def _at(self, step: int, trail: Trail | None = None) -> Any:
        return read_step(self, step, trail)

    def _routes(self, steps: Steps, rows: Steps, trail: Trail | None = None) -> list[Route]:
        episodes = self._firsts.searchsorted(steps, "right") - 1
        within = self._before + (steps - self._firsts[episodes]) * self._stride
        # An episode is the same for all its windows, and in every epoch.
        below = trail and trail.chosen(episodes)._replace(epoch=0)
        routes = self._inner[0]._routes(episodes, rows, below)
        return staged(routes, rows, self._selection, np.stack([within, self._lengths[episodes]], 1))

    def _in_epoch(self, epoch: int) -> Self:
        return self

    def _order(self, bounded: bool = False) -> str:
        return f"Windows({self._inner[0]._order(True)}, {self._name})"

    def _stream_ids(self) -> frozenset[Hashable]:
        return frozenset([(derive("windows", self._name), self._inner[0]._stream_ids())])


def _offsets(keys: tuple[str, ...], size: int, given: Mapping[str, Any]) -> tuple[Steps, ...]:
    """Return the offsets of each key."""
    if not isinstance(given, Mapping):
        raise TypeError(f"offsets must be a dict, as in {{'action': range(16)}}, not {given!r}.")
    if unknown := [key for key in given if key not in keys]:
        raise ValueError(f"offsets has the key {unknown[0]!r}. Add it to the keys {list(keys)}.")
    found = []
    for key in keys:
        own, name = given.get(key, 0), f"An offset of {key!r}"
        if not isinstance(own, Iterable):
            found.append(whole(name, own, -LARGEST) + np.arange(size, dtype=np.int64))
        elif numbers := [whole(name, offset, -LARGEST) for offset in own]:
            found.append(np.array(numbers, np.int64))
        else:
            raise ValueError(f"The key {key!r} has no offsets. To leave it out, use Select.")
    return tuple(found)


def _measure(source: Source, selection: Offsets) -> Steps:
    """Return the length of each episode, which all keys must have."""
    keys = selection.keys
    lengths = np.zeros(len(source), np.int64)
    for start in range(0, len(source), MEASURED_AT_ONCE):
        steps = np.arange(start, min(start + MEASURED_AT_ONCE, len(source)))
        for route in source._routes(steps, steps):
            found = _lengths(source, route, selection)
            if len(odd := np.argwhere(found != found[0])):
                key, place = odd[0]
                raise ValueError(
                    f"Windows cannot align {keys[0]!r}, of length {found[0, place]}, with "
                    f"{keys[key]!r}, of length {found[key, place]}, in episode "
                    f"{route.rows[place]}. Name only keys of one length. To skip a video's "
                    "frames, use offsets= in place of the reader's option stride."
                )
            lengths[route.rows] = found[0]
    return lengths


def _lengths(source: Source, route: Route, selection: Offsets) -> Steps:
    """Return a row for each key, with its length in each of a route's episodes."""
    stacked = any(isinstance(earlier, Offsets) for earlier, _ in route.selections)
    if route.leaf.fresh and not route.transforms and not stacked:
        present = list(route.leaf.data.spec)
        for earlier, _ in route.selections:
            if earlier.size is None:
                present = list(earlier.keys)
        return np.array([route.lengths(k, slice(None), False) for k in selection.check(present)])

    def measure(step: int) -> list[int]:  # A transform may make a key, or change its length.
        point = source._at(step)
        if not isinstance(point, Mapping):
            raise TypeError(f"Windows needs dicts, but got {type(point).__name__}.")
        return [length_of(point[key]) for key in selection.check(point)]

    return np.array([measure(step) for step in route.rows.tolist()]).T
