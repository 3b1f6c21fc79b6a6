"""Buffers that a module fills with fresh noise before it uses them, as a noisy layer does."""

from typing import Any

from torch import Tensor

from matchbox import births, callers, journal, private
from matchbox.lanes import ACTIVE, diverged
from matchbox.packing import shared
from matchbox.provenance import comes_from, is_drawn

_FILLS = {Tensor.normal_, Tensor.uniform_, Tensor.bernoulli_, Tensor.exponential_, Tensor.random_}


def lend(tensor: Tensor, func: Any, args: tuple[Any, ...]) -> None:
    """Make a batch of such a buffer until the call ends. It then has the last example's noise."""
    state, record, lanes = births.PLAIN.get(), journal.current(), ACTIVE.get()
    if not (state and record and lanes) or state.receiver or state.made(tensor) or diverged():
        return
    with private.unobserved():
        copies = func is Tensor.copy_ and args[1:] and is_drawn(args[1])
        fills = func in _FILLS or (copies and not comes_from(args[1], tensor))
        if not fills or type(tensor) is not Tensor or tensor.requires_grad:
            return
        # Noise that was used first is the one that the example before has left.
        place = callers.place_of(tensor)
        if (
            place in record.reads
            and place not in record.reread
            and private.are_sole_owners([tensor])
        ):
            kept = shared(tensor.clone(), lanes)
            private.swap(tensor, kept)
            record.undo.append(lambda: _give_back(tensor, kept))


def _give_back(tensor: Any, kept: Any) -> None:
    with private.unobserved():
        last = tensor._unpack()[-1].detach()
        private.swap(tensor, kept)
        tensor.copy_(last)
