"""A batch that grows by `cat` and is read by attention, as a decoder's keys and values are.

Packed rows would all move for each new position. So such a batch lies in a padded buffer with
room to spare, with all examples ending at one column, and has rows only once something asks for
them. A longer batch shares the buffer of the one that it extends, which stays valid as a prefix.
"""

import math
from typing import Any

import torch
from torch import Tensor

from matchbox import private
from matchbox.masked import MaskedBatch
from matchbox.state.lanes import Lanes
from matchbox.values.layout import Layout, index_tensor

ATTENDED = "_attended"  # On a batch that attention has read as its keys or values.
_LEAST_SPARE = 16
_MOST_WASTE = 3  # The buffer's filled part may be so many times the size of the rows.
_SMALL = 2**16  # Elements, below which the waste does not matter.


class Buffer:
    """Examples of shape `[n, heads, length, width]`, as `[examples, n, heads, room, width]`."""

    def __init__(self, data: Tensor, end: int, finite: int = 0) -> None:
        self.data, self.end = data, end
        self.finite = finite  # So many columns are known to hold neither inf nor NaN.
        self.flat = data.flatten(0, 1)  # As the kernel wants it.
        self.blank = data.new_empty(0, *data.shape[1:3], data.size(4))

    @classmethod
    def of(cls, x: MaskedBatch, spare: int = 0) -> "Buffer":
        rows, layout = x._rows, x._layout
        end, (_, n, heads, width) = layout.ranges[0][1], rows.shape
        data = rows.new_zeros(layout.lanes.count, n, heads, end + spare, width)
        data.movedim(3, 1)[_cells(layout, end, rows.device)] = rows
        return cls(data, end)

    def copy(self, end: int, held: Layout, layout: Layout, spare: int) -> "Buffer":
        """The columns before `end`, for the examples of `layout` among those of `held`."""
        longest, data = layout.ranges[0][1], self.data
        kept = data.narrow(3, end - longest, longest)
        if layout.lanes.count < held.lanes.count:
            kept = kept[index_tensor(held.lanes.positions(layout.lanes), data.device)]
        data = kept.new_empty(*kept.shape[:3], longest + spare, kept.size(4))
        data.narrow(3, 0, longest).copy_(kept)
        return Buffer(data, longest, max(min(self.finite, end) - end + longest, 0))


def _cells(layout: Layout, end: int, device: torch.device) -> tuple[Tensor, ...]:
    """The example and the column of each row."""

    def make() -> Any:
        return [layout.owners, layout.coords[0] + (end - layout.sizes[0])[layout.owners]]

    return layout.index(("cells", end), device, make).unbind(0)


def suits(x: MaskedBatch) -> bool:
    """Whether a buffer can hold a batch, without much padding."""
    if x._axes != (2,) or x._rank != 4 or not x._layout.lanes.count:
        return False
    layout = x._layout
    (shortest, longest), size = layout.ranges[0], math.prod(x._sample().shape[1:])
    cells = layout.lanes.count * longest
    return shortest * size > 0 and (cells <= _MOST_WASTE * layout.total or cells * size <= _SMALL)


def buffer_of(x: MaskedBatch) -> tuple[Buffer, int] | None:
    """The buffer and the column where `x` ends, unless it has rows, which a write may change."""
    notes = x.__dict__
    return None if "_rows" in notes else notes.get("_buffer")


def _in_buffer(buffer: Buffer, layout: Layout) -> MaskedBatch:
    x = private.placeholder(MaskedBatch, buffer.blank.dtype)
    x.__dict__ = {"_layout": layout, "_axes": (2,), "_rank": 4, "_fetch": _fetch}
    x.__dict__.update(_buffer=(buffer, buffer.end), _blank=buffer.blank)
    return x


def _fetch(x: MaskedBatch) -> Tensor:
    buffer, end = x.__dict__["_buffer"]
    with private.unobserved(), torch.inference_mode(buffer.data.is_inference()):
        rows: Tensor = buffer.data.movedim(3, 1)[_cells(x._layout, end, buffer.data.device)]
        x._rows = rows = rows.contiguous()
    for name in ("_buffer", "_blank", "_fetch"):
        x.__dict__.pop(name, None)
    return rows


def part_of(x: MaskedBatch, lanes: Lanes) -> MaskedBatch:
    """`x._narrow(lanes)`, which reads no other example's part of a buffer."""
    if (found := buffer_of(x)) is None:
        return x._narrow(lanes)
    layout = x._layout.narrow(lanes)
    with torch.inference_mode(found[0].data.is_inference()):
        part = _in_buffer(found[0].copy(found[1], x._layout, layout, 0), layout)
    part._recipe, part._permuted = x._recipe, x._permuted
    return part


def extended(x: MaskedBatch, new: MaskedBatch, lanes: Lanes) -> MaskedBatch | None:
    """`torch.cat([x, new], 2)` for a static `new`, or None if a buffer would be no help."""
    found, rows, sample = buffer_of(x), new._rows, x._sample()
    if (found is None and ATTENDED not in x.__dict__) or new._rank != 4 or x._axes != (2,):
        return None
    (_, n, heads, count, width), held = rows.shape, x._layout
    if sample.shape[1:] != (n, heads, width) or sample.dtype != rows.dtype or not count:
        return None
    if rows.requires_grad or sample.requires_grad or sample.device != rows.device:
        return None
    layout = held if held.lanes is lanes else held.memo(("part", lanes), lambda: held.narrow(lanes))
    spare = max(count, _LEAST_SPARE, layout.ranges[0][1] // 2)
    if found is None:
        if not suits(part := x._narrow(lanes)):
            return None
        buffer = Buffer.of(part, spare)
    else:
        buffer, end = found
        is_usable = buffer.data.is_inference() == torch.is_inference_mode_enabled()
        is_last = buffer.end == end and end + count <= buffer.data.size(3)
        if not (is_usable and is_last and held.lanes.count == lanes.count):
            buffer = buffer.copy(end, held, layout, spare)
    start, buffer.end = buffer.end, buffer.end + count
    buffer.data.narrow(3, start, count).copy_(new._narrow(lanes)._rows)
    longer = layout.memo(("longer", count), lambda: Layout.of(lanes, [layout.sizes[0] + count]))
    return _in_buffer(buffer, longer)
