"""Buffers that a module fills with fresh noise before it uses them, as a noisy layer does."""

from typing import Any

from torch import Tensor

from matchbox import private
from matchbox.masked.packing import shared
from matchbox.outside import assignments, journal
from matchbox.state.lanes import ACTIVE, diverged
from matchbox.tracking import ownership
from matchbox.tracking.provenance import comes_from, is_drawn

_FILLS = {Tensor.normal_, Tensor.uniform_, Tensor.bernoulli_, Tensor.exponential_, Tensor.random_}


def lend(tensor: Tensor, func: Any, args: tuple[Any, ...]) -> None:
    """Make a batch of such a buffer until the call ends. It then has the last example's noise."""
    scope, record, lanes = ownership.current(), journal.current(), ACTIVE.get()
    if not (scope and record and lanes) or scope.receiver or scope.made(tensor) or diverged():
        return
    with private.unobserved():
        copies = func is Tensor.copy_ and args[1:] and is_drawn(args[1])
        fills = func in _FILLS or (copies and not comes_from(args[1], tensor))
        if not fills or type(tensor) is not Tensor or tensor.requires_grad:
            return
        # Noise that was used first is the one that the example before has left.
        place = assignments.place_of(tensor)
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
