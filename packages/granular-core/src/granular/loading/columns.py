"""Cutting the columns of a fetch into batches, and weighing them."""

from typing import Any

import numpy as np

from granular.ragged import Ragged


def split(columns: dict[Any, Any], size: int, count: int) -> list[dict[Any, Any]]:
    """Cut columns into `count` batches of `size` rows, which share no memory with each other."""
    batches: list[dict[Any, Any]] = [{} for _ in range(count)]
    starts = range(0, count * size, size)
    for key, column in columns.items():
        parts: Any
        if type(column) is dict:
            parts = split(column, size, count)
        elif isinstance(column, Ragged):
            parts = column._split(size, count)
        else:
            parts = [column[start : start + size] for start in starts]
        for batch, part in zip(batches, parts, strict=True):
            batch[key] = part
    return batches


def rows_of(columns: dict[Any, Any], rows: slice) -> dict[Any, Any]:
    """Return a run of rows as a batch."""
    return {
        key: rows_of(column, rows) if type(column) is dict else column[rows]
        for key, column in columns.items()
    }


def weigh(column: Any) -> int:
    """Estimate the bytes that a column holds, from a sample if it is a list."""
    if isinstance(column, np.ndarray):
        return column.nbytes
    if isinstance(column, Ragged):
        return column.values.nbytes + column.shapes.nbytes
    if isinstance(column, dict):
        return sum(map(weigh, column.values()))
    if isinstance(column, list | tuple) and column:
        sample = column[:: -(-len(column) // 8)]
        return sum(map(weigh, sample)) * len(column) // len(sample)
    return 32 + (len(column) if isinstance(column, str | bytes) else 0)
