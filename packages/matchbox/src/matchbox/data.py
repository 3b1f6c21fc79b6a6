"""Turn what a loader yields into batches."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from matchbox.lanes import Lanes
from matchbox.layout import Layout, Size
from matchbox.masked import wrap
from matchbox.packing import from_flat
from matchbox.values import Engine, PerExample

__all__ = ["batches"]


def batches(
    loader: Iterable[Mapping[str, Any]],
    device: torch.device | str | None = None,
    *,
    keep_empty: bool = False,
) -> Iterator[dict[str, Any]]:
    """Yield a loader's dicts with each array as a `MaskedBatch`, on `device` if one is given.

    A value may be a NumPy array or tensor with a leading batch axis, a ragged array (flat
    `values`, and `shapes` with a line for each row), or a dict of such. A row of shape `s` becomes
    an example of shape `(1, *s)`. Lists and arrays of strings pass through as they are.

    A dict with no examples is skipped, unless `keep_empty`: ranks that communicate at every step
    need it to stay in step.

    On the CPU the batch shares the loader's memory, unless that is read-only.
    """
    Engine.start()
    for item in loader:
        if not isinstance(item, Mapping):
            raise TypeError(f"The loader must yield dicts, but yielded a {type(item).__name__}.")
        known: dict[int, Lanes] = {}  # By number of rows.
        batch = _convert(item, "batch", known, device)
        if keep_empty or set(known) != {0}:
            yield batch


def _convert(value: Any, name: str, known: dict[int, Lanes], device: Any) -> Any:
    if isinstance(value, Mapping):
        return {k: _convert(v, f"{name}[{k!r}]", known, device) for k, v in value.items()}
    if isinstance(value, torch.Tensor) and not isinstance(value, PerExample) and value.dim():
        lanes = known.setdefault(len(value), Lanes.all(len(value)))
        return wrap(value.to(device=device).unsqueeze(1), Layout.of(lanes))
    sizes: list[Size]
    if isinstance(value, np.ndarray) and value.ndim and value.dtype.kind in "biufc":
        values, count, sizes = value.reshape(-1), len(value), list(value.shape[1:])
    elif hasattr(value, "values") and hasattr(value, "shapes"):
        values, count = np.asarray(value.values), len(value.shapes)
        sizes = _ragged_sizes(values, np.asarray(value.shapes), name)
    else:
        return value
    # PyTorch takes neither read-only memory, negative strides nor a foreign byte order.
    values = np.require(values, values.dtype.newbyteorder("="), ["C", "W", "A"])
    try:
        tensor = torch.from_numpy(values)
    except TypeError:
        raise TypeError(
            f"{name} has dtype {values.dtype}, which PyTorch lacks. Convert it in the loader."
        ) from None
    lanes = known.setdefault(count, Lanes.all(count))
    return from_flat(tensor if device is None else tensor.to(device), [1, *sizes], lanes)


def _ragged_sizes(values: Any, shapes: Any, name: str) -> list[Size]:
    valid = values.ndim == 1 and shapes.ndim == 2 and shapes.dtype.kind in "iu"
    if not valid or (shapes < 0).any() or shapes.prod(1).sum() != len(values):
        raise ValueError(
            f"{name} has values of shape {values.shape} and shapes of shape {shapes.shape}. A "
            "ragged array needs flat values, and one line of sizes a row that accounts for them."
        )
    # Every dimension up to the last uneven one is dynamic, so the values are already in order.
    uneven = (shapes != shapes[:1]).any(0).nonzero()[0]
    dynamic = max(uneven, default=0) + 1 if len(shapes) else shapes.shape[1]
    return [
        column.astype(np.int64) if dim < dynamic else int(column[0])
        for dim, column in enumerate(shapes.T)
    ]
