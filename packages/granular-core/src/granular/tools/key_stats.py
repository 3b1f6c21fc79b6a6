"""The statistics by which a key is normalised: for each feature or channel, over all its values."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from granular import datasets
from granular.codecs import TypeName
from granular.sources import Scan, Select, Windows
from granular.tools.plain_values import Progress
from granular.tools.summaries import Summary

Axis = int | Literal["auto"] | None

MOST_FEATURES = 8192
BLOCK = 2**20  # About how many numbers are summarised at a time.
FRAMES = 16  # How many frames of an episode are decoded at a time.
_RANK_WITH_CHANNELS = {"audio": 2, "image": 3, "video": 4}


class _NoVectors(Exception):
    """One-dimensional arrays have turned out to be series of numbers, and not sets of features."""


def stats(
    source: Any,
    keys: str | Iterable[str],
    *,
    axis: Axis = "auto",
    quantiles: Iterable[float] = (0.01, 0.5, 0.99),
    store: bool = True,
    overwrite: bool = False,
    progress: Progress = None,
) -> dict[str, dict[str, Any]]:
    """Return statistics of some keys' values, and store them in the dataset's attributes.

    For each key, the result has `count`, `mean`, `std`, `min`, `max` and `quantiles`, with one
    number for each feature. Missing values, NaNs and infinities are left out, and counted in
    `missing`. Only the quantiles are approximate: with a `rank_error` of 0.001, the median lies
    between the true quantiles 0.499 and 0.501.

    Args:
        source: A dataset's path, a reader, or a source with a length, such as a part of a split.
        axis: The dimension that has the features, or None to pool all numbers. The default is the
            last dimension. But if that dimension is the time of a series or a sound, or the width
            of a grey image, all numbers are pooled.
        quantiles: The quantiles to compute, as numbers from 0 to 1.
        store: Whether to store the result, where readers find it in `attrs["key_stats"]`. The
            source must then consist of unchanged datapoints of one dataset.
        overwrite: Whether to replace stored statistics that differ, such as those of another part.
        progress: Called with the number of datapoints done, summed over the keys, and the total.
    """
    levels = [float(level) for level in quantiles]
    if not all(0 <= level <= 1 for level in levels):
        raise ValueError(f"Quantiles lie from 0 to 1, but got {levels}.")
    if axis not in ("auto", None) and type(axis) is not int:
        raise TypeError(f"axis must be an integer, None or 'auto', not {axis!r}.")
    if isinstance(source, str | os.PathLike) or hasattr(source, "glob"):
        with datasets.open(source) as opened:
            return stats(
                opened,
                keys,
                axis=axis,
                quantiles=levels,
                store=store,
                overwrite=overwrite,
                progress=progress,
            )
    keys = [keys] if isinstance(keys, str) else list(keys)
    scan = Scan(Select(source, keys))
    if store and scan.reader is None:
        raise ValueError(
            "Only the statistics of one dataset's own values can be stored in it, and this source "
            "has others. Pass store=False, and use the result."
        )
    if store and scan.reader is not None:
        scan.reader.store_stats({})  # If that is refused, then before the work.
    kept = (
        scan.reader.attrs.get("key_stats", {})
        if store and scan.reader is not None and not overwrite
        else {}
    )
    found = {key: {"datapoints": len(scan)} for key in keys}
    _refuse_replacing(kept, found)
    for number, key in enumerate(keys):

        def report(done: int, before: int = number * len(scan)) -> None:
            if progress:
                progress(before + done, len(keys) * len(scan))

        kind = TypeName(scan.stored_type(key) or "")
        try:
            features = _Features(key, kind, axis, _values(source, key, kind, report))
        except _NoVectors:
            features = _Features(key, kind, None, _values(source, key, kind, report))
        found[key] |= features.result(levels)
    _refuse_replacing(kept, found)
    return scan.reader.store_stats(found) if store and scan.reader is not None else found


def _refuse_replacing(stored: Mapping[str, Any], found: Mapping[str, Any]) -> None:
    """Keep a look at held-out data from changing the numbers by which a model is normalised."""
    for key in stored.keys() & found.keys():
        names = found[key].keys() & {"datapoints", "count", "mean"}
        if any(stored[key][name] != found[key][name] for name in names):
            raise ValueError(
                f"The dataset has other statistics of {key!r}, from {stored[key]['datapoints']:,} "
                "datapoints. To only look at these, pass store=False (--no-store). To replace "
                "the stored ones, pass overwrite=True (--overwrite)."
            )


def _values(source: Any, key: str, kind: TypeName, report: Any) -> Iterator[Any]:
    """Yield a key's values. Videos come in parts, since a whole one may not fit in memory."""
    selected = Select(source, key)
    if (kind.media == "video" and "?" not in kind) or (kind.media and kind.is_sequence):
        windows = Windows(selected, key, FRAMES, stride=FRAMES, pad=True)
        for done in range(len(windows)):
            window = windows[done]
            yield window[key][: window[f"{key}_mask"].sum()]
            report((done + 1) * len(selected) // len(windows))
        return
    done = 0
    for pieces in Scan(selected):
        for piece in pieces:
            yield from (point[key] for point in piece.datapoints)
            report(done := done + len(piece.rows))


class _Features:
    """Sorts the numbers of some values by feature, and keeps a summary of each."""

    def __init__(self, key: str, kind: TypeName, axis: Axis, values: Iterable[Any]) -> None:
        self._key, self._media = key, kind.media
        self._shape: tuple[int, ...] | None = None  # That of the mean: one dimension or none.
        self._summaries: list[Summary] = []
        self._waiting: list[NDArray[Any]] = []
        self._size = self._missing = 0
        for value in values:
            self._add(value, axis)
        self._flush()

    def _add(self, value: Any, axis: Axis) -> None:
        if value is None:
            self._missing += 1
        elif isinstance(value, Mapping) and "samples" in value:
            samples = np.asarray(value["samples"])
            self._add(samples, None if axis == "auto" and samples.ndim == 1 else axis)
        elif (array := self._as_array(value)) is None:
            for item in value:
                self._add(item, axis - 1 if isinstance(axis, int) and axis > 0 else axis)
        elif array.size:
            is_vector = axis == "auto" and array.ndim == 1 and not isinstance(value, list | tuple)
            if axis == "auto":
                has_features = array.ndim >= _RANK_WITH_CHANNELS.get(self._media or "", 2)
                axis = -1 if has_features or is_vector else None
            self._add_array(array, axis, is_vector)

    def _as_array(self, value: Any) -> NDArray[Any] | None:
        """Return a value as an array of numbers, or None if its items must be taken one by one."""
        is_list = isinstance(value, list | tuple)
        if is_list and self._media:
            return None
        try:
            array = np.asarray(value)
        except ValueError:
            array = np.empty(0, object)
        if array.dtype.kind == "b":
            return array.view(np.uint8)
        if array.dtype.kind in "iuf":
            return array
        if np.can_cast(array.dtype, np.float32):  # Such as bfloat16.
            return array.astype(np.float32)
        if is_list:
            return None
        raise TypeError(f"Statistics need real numbers, but {self._key!r} holds {value!r:.60}.")

    def _add_array(self, array: NDArray[Any], axis: int | None, is_vector: bool) -> None:
        if axis is not None and not -array.ndim <= axis < array.ndim:
            raise ValueError(f"{self._key!r} has the shape {array.shape}, so no axis {axis}.")
        shape = () if axis is None else (array.shape[axis],)
        width = shape[0] if shape else 1
        if self._shape not in (None, shape) or width > MOST_FEATURES:
            if is_vector:
                raise _NoVectors
            fault = f"more than {MOST_FEATURES}" if self._shape is None else "another number of"
            raise ValueError(
                f"A value of {self._key!r} with the shape {array.shape} has {fault} features. Name "
                "their axis=, or pass axis=None to pool all numbers. Open media with options that "
                "give them one mode or number of channels."
            )
        if self._waiting and array.dtype != self._waiting[0].dtype:
            self._flush()
        self._shape, self._size = shape, self._size + array.size + 16  # An array has a header.
        moved = array if axis in (None, -1) else np.moveaxis(array, axis or 0, -1)
        self._waiting.append(moved.reshape(-1, width))
        if self._size >= BLOCK:
            self._flush()

    def _flush(self) -> None:
        if not self._waiting:
            return
        rows = self._waiting[0] if len(self._waiting) == 1 else np.concatenate(self._waiting)
        width, self._waiting, self._size = rows.shape[1], [], 0
        room = min(max(4 * BLOCK // width, 2048), 2**16)
        self._summaries = self._summaries or [Summary(room) for _ in range(width)]
        for start in range(0, len(rows), BLOCK):
            for summary, numbers in zip(
                self._summaries, rows[start : start + BLOCK].T, strict=True
            ):
                summary.add(numbers)

    def result(self, levels: Sequence[float]) -> dict[str, Any]:
        """Return the statistics, with JSON's types."""
        summaries = self._summaries
        if not any(summary.count for summary in summaries):
            raise ValueError(f"The key {self._key!r} has no finite number in this source.")
        each = ([summary.count, *summary.result(levels)] for summary in summaries)
        columns = [list(column) if self._shape else column[0] for column in zip(*each, strict=True)]
        return {
            **dict(zip(("count", "mean", "std", "min", "max"), columns, strict=False)),
            "quantiles": dict(zip(map(str, levels), columns[5:], strict=True)),
            "rank_error": max(own.rank_error / (own.count or 1) for own in summaries),
            "missing": self._missing + sum(summary.skipped for summary in summaries),
        }
