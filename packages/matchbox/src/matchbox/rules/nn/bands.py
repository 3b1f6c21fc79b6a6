"""Recognise a sliding window in a mask, which is the only way to give `sdpa` one."""

from typing import Any

import torch

from matchbox import private
from matchbox.masked import MaskedBatch
from matchbox.state.lanes import Ints
from matchbox.tracking import provenance
from matchbox.values.layout import Layout, same_size

# How many keys a query sees before its own and after it, if the last query's is the last key.
Window = tuple[int | None, int | None]
_FOUND = "_window"


def window_of(mask: Any, queries: Ints, keys: Ints) -> Window | None:
    """The one window that a mask describes in all examples and heads, if there is one.

    This waits for the device, once for each mask. So it reads only those that follow from sizes.
    """
    if type(mask) is not MaskedBatch or mask.dtype != torch.bool:
        return None
    rows, layout, rank = mask._rows, mask._layout, mask._rank
    if mask._axes != (rank - 2, rank - 1) or rows.numel() != layout.total:
        return None
    if not all(map(same_size, layout.sizes, (queries, keys))) or (queries > keys).any():
        return None
    if not provenance.is_from_sizes(mask):
        return None
    # Each write gives the rows a new mark, even where they count no versions.
    state = (
        layout,
        vars(rows)[provenance.MARK],
        None if rows.is_inference() else private.version(rows),
    )
    known, window = vars(rows).get(_FOUND, (None, None))
    if known is None or known[1] is not state[1] or known != state:
        window = _read(rows.flatten(), layout)
        vars(rows)[_FOUND] = state, window
    return window  # type: ignore[no-any-return]


def _read(allowed: torch.Tensor, layout: Layout) -> Window | None:
    (queries, keys), device = layout.sizes, allowed.device
    lines = Layout.of(layout.lanes, [queries])
    widths = keys[lines.owners]

    def own_keys() -> Ints:
        """For each query, the row of the mask at which it meets its own key."""
        return widths.cumsum() - queries[lines.owners] + lines.coords[0]  # type: ignore[no-any-return]

    centres, counts = (
        layout.index("own keys", device, own_keys),
        layout.index("widths", device, lambda: widths),
    )
    gaps = torch.arange(layout.total, device=device)
    gaps -= centres.repeat_interleave(counts, output_size=layout.total)
    least, most = (gaps * allowed).aminmax()  # Both include 0, so that no query is without keys.
    is_band = (allowed == ((gaps >= least) & (gaps <= most))).all()
    fits, left, right = torch.stack([is_band, -least, most]).tolist()
    if not fits:
        return None
    if left == keys.max() - 1 and right in (0, queries.max() - 1):  # These have quicker kernels.
        return None, None if right else 0
    return left, right
