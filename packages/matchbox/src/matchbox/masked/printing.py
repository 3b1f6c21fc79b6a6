"""How a batch prints."""

import numpy as np
import torch
from torch import Tensor

from matchbox.masked.storage import PackedRows
from matchbox.values.layout import Size

_SHOWN = 4


def describe(x: PackedRows) -> str:
    """A summary, then the first few examples. They are numbered if the batch lacks some."""
    lanes = x._lanes
    partial = lanes.count != lanes.total
    count = f"{lanes.count} of {lanes.total}" if partial else lanes.total
    noun = "example" if count == 1 else "examples"
    facts = [f"{count} {noun} of shape ({', '.join(map(_span, x._sizes()))})", str(x.dtype)]
    if not x.is_cpu:
        facts.append(str(x.device))
    if x.requires_grad:
        facts.append("requires_grad=True")
    lines = [f"MaskedBatch({', '.join(facts)}"]
    if not x.is_meta:
        for lane, example in zip(lanes.ids[:_SHOWN], x._unpack(), strict=False):
            prefix = f"  {lane}: " if partial else "  "
            lines.append(prefix + _text(example.detach().cpu(), prefix))
        if lanes.count > _SHOWN:
            lines.append("  ...")
    return "\n".join(lines) + ")"


def _span(size: Size) -> str:
    if isinstance(size, int):
        return str(size)
    return f"{size.min()}..{size.max()}" if len(size) else "*"


def _text(example: Tensor, prefix: str) -> str:
    try:
        if example.is_complex():
            example = example.to(torch.complex128)
        elif example.is_floating_point():  # NumPy lacks bfloat16 and the 8-bit floats.
            example = example.double()
        array = example.numpy(force=True)
    except (TypeError, NotImplementedError):  # Raw bits, which PyTorch cannot convert either.
        return f"<shape {tuple(example.shape)}>"
    return np.array2string(array, threshold=12, edgeitems=2, precision=4, prefix=prefix)
