"""Masks, which say what keys of a datapoint to read and what window of each value."""

import math
from collections.abc import Container, Iterable, Mapping
from typing import Any

import numpy as np

from bagfile import Ints
from bagfile.lowlevel import clip, is_single
from granular.codecs import TypeName
from granular.datasets.format.spec import Spec, check_keys

Mask = Mapping[str, Any] | Iterable[str] | None
# What to read of a value: None for all, a slice or range of a sequence, or an array's index.
# An array of integers holds `[start, stop)` for each row.
Window = Any


def sound_key(key: str, keys: Container[str]) -> str:
    """Return `audio` for `audio/samples`, as `ragged=` names a sound. Other keys stay."""
    sound = key.removesuffix("/samples") if isinstance(key, str) else key
    return sound if sound != key and key not in keys and sound in keys else key


def length_of(value: Any) -> int:
    """Return a value's `len`, or the number of a sound's samples. Other dicts have no length."""
    if isinstance(value, Mapping):
        if "samples" not in value:
            raise TypeError("It holds a dict. Name a key of sequences, arrays, sounds or text.")
        return len(value["samples"])
    return len(value)


def holds_images(type_name: str | None) -> bool:
    """Tell whether each value of a type is one image."""
    name = TypeName(type_name or "bytes")
    return name.media == "image" and not name.is_sequence


def is_image(value: Any) -> bool:
    """Tell an image in memory: Pillow's, a lazy one, or bytes of shape (H, W) or (H, W, 1 to 4)."""
    if not isinstance(value, np.ndarray):
        return hasattr(value, "crop") and hasattr(value, "height")
    return value.dtype == np.uint8 and value.ndim in (2, 3) and math.prod(value.shape[2:]) <= 4


def area_of(image: Any) -> int:
    """Return how many pixels an image has, or the length of what a user's decoder made of it."""
    if isinstance(image, np.ndarray):
        return math.prod(image.shape[:2])
    return int(image.height * image.width) if is_image(image) else length_of(image)


def cut(value: Any, index: Any) -> Any:
    """Return `value[index]`, or a sound with those of its samples."""
    if isinstance(value, Mapping) and "samples" in value:
        return {**value, "samples": value["samples"][index]}
    return value[index]


def select(
    mask: Mask, spec: Spec, sliceable: set[str], rows: int | None = None
) -> dict[str, Window]:
    """Return the window of each key that a mask picks. A batch of `rows` may have one for each."""
    if mask is None:
        return dict.fromkeys(spec)
    if not isinstance(mask, Iterable):
        raise TypeError(
            f"Select with a tuple of keys, or a dict from key to True or a range; got {mask!r}."
        )
    if isinstance(mask, Mapping) and not mask.keys() <= spec.keys():
        mask = {sound_key(key, spec): choice for key, choice in mask.items()}
    keys = check_keys(mask, spec)
    if not isinstance(mask, Mapping):
        return dict.fromkeys(keys)
    windows: dict[str, Window] = {}
    for key, choice in mask.items():
        if isinstance(choice, bool | np.bool_):
            if choice:
                windows[key] = None
            continue
        sequence = TypeName(spec[key]).is_sequence
        if isinstance(choice, slice | range) and sequence:
            windows[key] = choice
        elif rows is not None and isinstance(choice, np.ndarray) and (sequence or key in sliceable):
            windows[key] = _row_windows(key, choice, rows)
        elif key in sliceable and isinstance(choice, slice | tuple):
            windows[key] = _array_index(key, choice)
        else:
            allowed = "True, False, a range or a slice" if sequence else "a bool"
            if key in sliceable:
                allowed = "True, False or an index such as np.s_[2:4, 0]"
            raise TypeError(
                f"The mask for the key {key!r} of type {spec[key]!r} must be {allowed}, "
                f"not {choice!r}."
            )
    return windows


def _row_windows(key: str, spans: Any, rows: int) -> Ints:
    is_table = spans.shape == (rows, 2) and spans.dtype.kind in "iu"
    if not is_table or (spans.astype(np.int64) < 0).any():
        raise ValueError(
            f"The windows for the key {key!r} must be a ({rows}, 2) array of starts and stops, "
            f"none negative, but got {spans!r:.80}."
        )
    return np.asarray(spans, np.int64)


def of_row(window: Window, row: int) -> Window:
    """Return the part of a window that applies to one row."""
    return slice(*window[row].tolist()) if isinstance(window, np.ndarray) else window


def _array_index(key: str, index: slice | tuple[Any, ...]) -> Window:
    """Refuse a bad index here, where it cannot be taken for damage to a record."""
    parts = index if isinstance(index, tuple) else (index,)
    for part in parts:
        if isinstance(part, slice):
            part.indices(0)
        elif part is not ... and (isinstance(part, bool | np.bool_) or not is_single(part)):
            raise TypeError(f"Index the key {key!r} with integers, slices and ..., not {part!r}.")
    return tuple(int(part) if is_single(part) else part for part in parts)


def items(first: Ints, counts: Ints, window: Window) -> tuple[Ints, Ints]:
    """Return the record numbers that a window picks from some sequences, and how many from each."""
    step = 1
    if isinstance(window, np.ndarray):
        start, stop = np.minimum(window, counts[:, None]).T
        first, counts = first + start, np.maximum(stop - start, 0)
    elif window is not None and len(counts):
        spans = [clip(window, count) for count in counts.tolist()]
        first = first + np.array([span.start if span else 0 for span in spans], np.int64)
        counts = np.array([len(span) for span in spans])
        step = spans[0].step if counts.max() > 1 else 1
    offsets = np.cumsum(counts) - counts
    return np.repeat(first - step * offsets, counts) + step * np.arange(counts.sum()), counts
