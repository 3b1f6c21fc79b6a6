"""Turn a dataset's rows into the padded tensors that the code around a model expects.

Each row's sizes travel with them, so that the model itself runs on the real positions alone.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

IGNORED = -100  # A label that counts for nothing, and what the Trainer pads predictions with.
SIZES = "matchbox_sizes"  # Among the inputs: for each other key, a line of sizes for each row.


@dataclasses.dataclass
class Collator:
    """As `transformers.default_data_collator`, for rows of any sizes."""

    label_names: Sequence[str]
    arguments: Sequence[str]  # Those of the model.
    pad_token_id: int

    def __call__(self, rows: Sequence[Any]) -> dict[str, Any]:
        rows = [row if isinstance(row, Mapping) else vars(row) for row in rows]
        columns = {}
        for key in rows[0]:
            if values := _column(key, rows):
                columns["labels" if key in ("label", "label_ids") else key] = values
        for prefix in ("", "decoder_"):
            tokens, mask = columns.get(f"{prefix}input_ids"), f"{prefix}attention_mask"
            if tokens and mask in self.arguments and mask not in columns:
                columns[mask] = [torch.ones_like(x) for x in tokens]
        inputs = {key: _padded(values, self._filler(key)) for key, values in columns.items()}
        sizes = {
            key: torch.tensor([x.shape for x in values], dtype=torch.int64)
            for key, values in columns.items()
        }
        return inputs | {SIZES: sizes}

    def _filler(self, key: str) -> int:
        if key.endswith("labels") or key in self.label_names:
            return IGNORED
        return self.pad_token_id if key.endswith("input_ids") else 0


def _column(key: str, rows: Sequence[Mapping[str, Any]]) -> list[Tensor]:
    """The rows' values in the dtype that models take, or nothing if they are text or None."""
    if any(key not in row for row in rows):
        raise ValueError(f"Only some rows have the column {key!r}. Give it to all, or remove it.")
    found = [_tensor(key, row[key]) for row in rows]
    values = [x for x in found if x is not None]
    if not any(x.numel() for x in values) and len(values) < len(rows):
        return []
    if len(values) < len(rows) or len({x.dim() for x in values}) > 1:
        raise ValueError(f"The column {key!r} must hold numbers of one rank in all its rows.")
    dtype = next((x.dtype for x in values if x.is_floating_point() and x.numel()), values[0].dtype)
    is_image = dtype == torch.uint8 and values[0].dim() > 1
    is_mask = dtype == torch.bool and not key.startswith("label")
    if dtype.is_floating_point:
        dtype = torch.get_default_dtype() if dtype == torch.float64 else dtype
    elif not (is_image or is_mask or dtype.is_complex):
        dtype = torch.int64
    return [x.to(dtype) for x in values]


def _tensor(key: str, value: Any) -> Tensor | None:
    if isinstance(value, Tensor):
        return value
    if isinstance(value, list) and not value:
        return torch.zeros(0, dtype=torch.int64)
    try:
        array = np.array(value)
    except ValueError:  # Lists of different lengths.
        array = np.array(None)
    if array.dtype.kind in "biufc":
        return torch.from_numpy(array)
    if array.dtype.kind in "SU" or value is None:
        return None
    raise ValueError(
        f"A row's {key!r} is a {type(value).__name__} that does not form an array. Remove the "
        "column, or pass a data_collator that knows it."
    )


def _padded(values: Sequence[Tensor], filler: int) -> Tensor:
    shape = [max(sizes) for sizes in zip(*(x.shape for x in values), strict=True)]
    if all(x.shape == values[0].shape for x in values):
        return torch.stack(list(values))
    out = values[0].new_full((len(values), *shape), filler)
    for row, x in enumerate(values):
        out[row][tuple(map(slice, x.shape))] = x
    return out
