"""Unbind a batch that a loop reads position by position, as in `for t in range(len(x)): x[t]`.

One gather then serves all the steps, forward and backward. It waits until the reads so far have
cost about as much, so a batch that is written between the reads stays linear too.
"""

import functools
import weakref
from typing import Any

import torch
from torch import Tensor

from matchbox import private
from matchbox.masked import MaskedBatch, wrap
from matchbox.rules.index.selections import WHOLE
from matchbox.rules.rearrange.splits import rows_by_label
from matchbox.state.lanes import Lanes
from matchbox.tracking import ownership
from matchbox.values.layout import Layout

_FEWEST_READS = 4
_READS_PER_GATHER = 16  # The whole gather may cost so many times as much as the reads before it.


class _Reads:
    """What a call has read of some rows, while they are in one state."""

    __slots__ = ("count", "pieces", "rows", "state")

    def __init__(self, rows: "weakref.ref[Tensor]", state: Any) -> None:
        self.rows, self.state, self.count = rows, state, 0
        self.pieces: dict[int, tuple[int, Tensor]] | None = None  # By position: bits and rows.


def read(x: MaskedBatch, key: tuple[Any, ...], lanes: Lanes) -> MaskedBatch | None:
    """`x[key]` for a constant key, if it names a position that just the running examples have."""
    axis = x._axes[0]
    if len(x._axes) > 1 or axis >= len(key) or type(position := key[axis]) is not int:
        return None
    rows, layout, scope = x._rows, x._layout, ownership.current()
    if scope is None or layout.lanes.cohort.fork is not lanes.cohort.fork or not _may_keep(rows):
        return None
    if None in key[:axis] or ... in key[:axis]:
        return None
    state = layout, private.version(rows), torch.is_grad_enabled() and rows.requires_grad
    if (reads := scope.reads.get(id(rows))) is None or reads.state != state:
        forget = functools.partial(_forget, weakref.ref(scope), id(rows))
        reads = scope.reads[id(rows)] = _Reads(weakref.ref(rows, forget), state)
    if reads.pieces is None:
        reads.count += 1
        if reads.count < _FEWEST_READS or _READS_PER_GATHER * reads.count < layout.ranges[0][1]:
            return None
        reads.pieces = _unbound(x)
    bits, piece = reads.pieces.get(position, (None, rows))
    if bits != lanes.bits:
        return None
    layout.lanes.require(lanes)
    del reads.pieces[position]  # Another read is another tensor, with a gradient of its own.
    if rest := (*key[:axis], *key[axis + 1 :]):
        piece = piece[WHOLE, *rest]
    return wrap(piece, Layout.of(lanes))


def _forget(scope: "weakref.ref[ownership.Scope]", key: int, _: Any) -> None:
    if (alive := scope()) is not None:
        alive.reads.pop(key, None)


def _may_keep(rows: Tensor) -> bool:
    """Not if a write would go unseen, or a checkpoint must run the same ops again."""
    unseen = rows.is_inference() or torch.is_inference_mode_enabled()
    return not (unseen or private.packs_saved_tensors() or private.has_tangents())


def _unbound(x: MaskedBatch) -> dict[int, tuple[int, Tensor]]:
    layout = x._layout
    lanes, bits, pieces = layout.lanes, layout.lanes.bits, {}
    ending: dict[int, int] = {}
    for lane, length in zip(lanes.ids.tolist(), layout.lists[0], strict=True):
        ending[length] = ending.get(length, 0) | 1 << lane
    for position, piece in enumerate(rows_by_label(x, layout.coords[0], layout.ranges[0][1])):
        bits &= ~ending.get(position, 0)
        pieces[position] = bits, piece
    return pieces
