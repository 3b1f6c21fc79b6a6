"""Which keys of a datapoint to read, and which items of its sequences."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from bagfile.columns import Ints, clip
from granular.storage.column import Window
from granular.storage.spec import Spec, is_sequence

Mask = Mapping[str, Any] | Iterable[str] | None


def check_keys(keys: Iterable[str], spec: Spec) -> list[str]:
    """Return some keys of a spec as a list. One string is one key."""
    names = [keys] if isinstance(keys, str) else list(keys)
    for key in names:
        if key not in spec:
            raise KeyError(f"The dataset has no key {key!r}. Its keys are {list(spec)}.")
    return names


def select(mask: Mask, spec: Spec) -> dict[str, Window]:
    """Turn a mask, or some keys, into the window of each key that is wanted."""
    if mask is None:
        return dict.fromkeys(spec)
    if not isinstance(mask, Iterable):
        raise TypeError(
            f"Select with a tuple of keys, or a dict from key to True or a range; got {mask!r}."
        )
    keys = check_keys(mask, spec)
    if not isinstance(mask, Mapping):
        return dict.fromkeys(keys)
    windows: dict[str, Window] = {}
    for key, choice in mask.items():
        if isinstance(choice, bool | np.bool_):
            if choice:
                windows[key] = None
        elif isinstance(choice, slice | range) and is_sequence(spec[key]):
            windows[key] = choice
        else:
            allowed = "True, False, a range or a slice" if is_sequence(spec[key]) else "a bool"
            raise TypeError(
                f"The mask for the key {key!r} of type {spec[key]!r} must be {allowed}, "
                f"not {choice!r}."
            )
    return windows


def items(first: Ints, counts: Ints, window: Window) -> tuple[Ints, Ints]:
    """Return the record numbers that a window picks from some sequences, and how many from each."""
    step = 1
    if window is not None and len(counts):
        spans = [clip(window, count) for count in counts.tolist()]
        first = first + np.array([span.start if span else 0 for span in spans], np.int64)
        counts = np.array([len(span) for span in spans])
        step = spans[0].step if counts.max() > 1 else 1
    offsets = np.cumsum(counts) - counts
    return np.repeat(first - step * offsets, counts) + step * np.arange(counts.sum()), counts
