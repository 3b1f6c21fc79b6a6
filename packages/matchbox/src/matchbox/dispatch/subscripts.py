"""A short route for `x[key]`, if the key has only integers, constant slices, None and `...`.

Loops index at every step. The usual route would look through the key five times.
"""

from typing import Any

import torch
from torch import Tensor

from matchbox import private
from matchbox.dispatch import positions, user_rules
from matchbox.masked import MaskedBatch, wrap
from matchbox.masked.packing import narrowed_rows
from matchbox.mutation import copies
from matchbox.rules.index import indexing
from matchbox.rules.index.keys import INTEGERS
from matchbox.rules.index.scalars import at_scalars
from matchbox.rules.table import DECLINING
from matchbox.state.lanes import ACTIVE
from matchbox.tracking import provenance
from matchbox.tracking.provenance import MARK
from matchbox.values.number import Number

_GETITEM = Tensor.__getitem__
_TENSORS = frozenset({MaskedBatch, Tensor, torch.nn.Parameter})
_BOUNDS = frozenset({int, type(None)})


def read_batch(x: MaskedBatch, key: Any) -> Any:
    """`x[key]` in rewritten code, which need not go through PyTorch to reach our mode."""
    direct = not user_rules.USER_RULES and private.mode_count() == 1
    return view if direct and (view := run(x, key)) is not None else x[key]


def run(x: Any, key: Any) -> MaskedBatch | None:
    """The view, or None to leave it to the usual route."""
    lanes, is_batch = ACTIVE.get(), type(x) is MaskedBatch
    if lanes is None or type(x) not in _TENSORS:
        return None
    if not private.tracks_tangents() and private.missed_custom_function():
        return None
    items, constant, has_int = [], True, False
    try:
        with private.unobserved():
            marked = not is_batch or hasattr(x._rows, MARK)
            for item in key if type(key) is tuple else (key,):
                kind = type(item)
                if kind is slice:
                    if not _BOUNDS.issuperset(map(type, (item.start, item.stop, item.step))):
                        return None
                elif kind is Number and type(item._numbers[0]) is int:
                    marked, constant = marked and item._from_sizes, False
                    item = item._narrow(lanes)
                elif kind is MaskedBatch and not item._rank and item._rows.dtype in INTEGERS:
                    marked, constant = marked and hasattr(item._rows, MARK), False
                    item = wrap(*narrowed_rows(item, lanes))  # No later write moves the view.
                elif kind is int:
                    has_int = True
                elif item is not None and item is not ...:
                    return None
                items.append(item)
            own = tuple(items)
            view = None
            if constant and is_batch:
                view = positions.read(x, own, lanes) if x._axes and has_int else None
                view = indexing.window(x, own, lanes) if view is None else view
            if view is None:
                if (selection := at_scalars(x, own, lanes)) is None:
                    return None
                view = indexing.read(x, selection, lanes) if is_batch else selection.read(x)
    except (*DECLINING, OverflowError):
        return None
    copies.link_one(view, _GETITEM, (x, own if type(key) is tuple else own[0]), {}, lanes)
    if marked:
        provenance.mark(view, provenance.sources_of((x, key)))
    return view
