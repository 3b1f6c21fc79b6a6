"""`out[:, t] = h` in a loop, without a copy of `out` at every step."""

import sys
from typing import Any

import torch
from torch import Tensor

from matchbox import aliases, private
from matchbox.lanes import Lanes, running
from matchbox.masked import MaskedBatch, wrap
from matchbox.rules.indexing import as_source
from matchbox.rules.keys import is_basic, selected
from matchbox.rules.selections import Selection
from matchbox.rules.table import DECLINING
from matchbox.rules.writes import keeps_rows
from matchbox.values import narrow


def overwrite(x: MaskedBatch, key: Any, value: Any, lanes: Lanes) -> bool:
    """Do `x[key] = value` for `lanes`, unless `x` has aliases or the assignment is unusual."""
    if x._origin is not None or any(ref() is not None for ref in x._views or ()):
        return False
    if not is_basic(key) or next(aliases.live_twins(x, lanes.bits), None) is not None:
        return False
    with private.unobserved(), running(lanes):
        if keeps_rows(x) or x._rows.retains_grad:
            return False
        try:
            selection = _among_all(x, narrow(key, lanes), lanes)
            value = as_source(narrow(value, lanes), x)
            rows = (
                x._rows if _is_private(x) else x._rows.clone(memory_format=torch.contiguous_format)
            )
            x._rows = selection.write(rows, value)
        except DECLINING:
            return False  # The ordinary way gives the loop's error.
    return True


def _among_all(x: MaskedBatch, key: Any, lanes: Lanes) -> Selection:
    """The selection of some examples, as rows of the whole batch."""
    layout = x._layout
    if lanes == layout.lanes:
        return selected(x, key, lanes)
    selection = selected(wrap(x._rows, layout.narrow(lanes), x._axes), key, lanes)
    own = layout.index(lanes, x._rows.device, lambda: layout.rows_of(lanes))
    if not selection.indices:
        return selection._replace(picked=(0,), indices=(own,))
    return selection._replace(indices=(own[selection.indices[0]], *selection.indices[1:]))


def _is_private(x: MaskedBatch) -> bool:
    """Whether nothing but `x` can see its rows: no other batch, view, graph or NumPy array."""
    alone = sys.getrefcount(x._rows) == 2  # The attribute, and this call's argument.
    rows: Tensor = x._rows
    return (
        alone
        and rows.is_contiguous()
        and rows.is_inference() == torch.is_inference_mode_enabled()
        and rows.untyped_storage().resizable()
        and private.are_sole_owners([rows])
    )
