"""Writes to plain tensors. All examples share one, where in a loop each might have its own."""

from typing import Any

import torch
from torch import Tensor

from matchbox import aliases, births, private
from matchbox.errors import refusal
from matchbox.lanes import Lanes
from matchbox.masked import MaskedBatch
from matchbox.packing import shared
from matchbox.rules.table import op_name


def make_batch(tensor: Tensor, name: str = "An in-place op") -> MaskedBatch:
    """Turn a plain tensor that this call made into a batch, so that examples can write to it."""
    if isinstance(tensor, MaskedBatch):
        return tensor
    state = births.PLAIN.get()
    with private.unobserved(), aliases.released(tensor):
        if state and state.made(tensor) and not _has_copies(tensor) and _swap(tensor, state):
            return tensor  # type: ignore[return-value]
        raise refusal(
            f"{name} would write each example's own values into a plain tensor, which all "
            "examples share. Make the tensor from a batch, as in x.new_zeros(...), or use the "
            "out-of-place op."
        )


def prepare_write(tensor: Tensor, func: Any, args: tuple[Any, ...]) -> None:
    """`make_batch` for the target of an op."""
    make_batch(tensor, op_name(func))


def _swap(tensor: Tensor, state: births.Plain) -> bool:
    """Make batches of a tensor and all that shares its memory, unless some of that is unknown."""
    storage, family = private.storage_id(tensor), []
    for key in list(state.born):
        member = state.born[key].ref() if key in state.born else None
        if member is not None and private.storage_id(member) == storage:
            family.append((member, *state.born[key][1:]))
    root, lanes, origin = family[0]
    if origin is not None or not private.are_sole_owners([member for member, *_ in family]):
        return False
    with torch.enable_grad():
        batches = {id(root): shared(root.clone(), lanes)}
        batches |= {id(view): shared(view.clone(), own) for view, own, _ in family[1:]}
    for member, *_ in reversed(family):  # Views first, since they hold on to their base.
        del state.born[id(member)]  # Swapping refuses tensors with weak references.
        torch.utils.swap_tensors(member, batches.pop(id(member)))  # type: ignore[no-untyped-call]
    for view, _, origin in family[1:]:
        aliases.adopt(view, origin)
    return True


def _has_copies(tensor: Tensor) -> bool:
    """Whether a batch stands for a view of this plain tensor, and would miss a write to it."""
    state = births.PLAIN.get()
    refs = state.copied.get(private.storage_id(tensor), ()) if state else ()
    return any(ref() is not None for ref in refs)


def can_write(tensors: list[Tensor], name: str, state: births.Plain, lanes: Lanes) -> bool:
    """Whether shared values can go into plain tensors as they are, with none becoming a batch."""
    if any(aliases.has_only_twins(x) and _has_copies(x) for x in tensors):
        return False
    for x in tensors:
        if _has_copies(x):
            raise refusal(
                f"{name} changes a plain tensor that a per-example value is a view of. "
                "clone() that value, or use the out-of-place op."
            )
        unseen = lanes.count == lanes.total or state.storages.get(private.storage_id(x)) == lanes
        # BatchNorm pools the running examples on purpose, and counts them as one batch.
        if not unseen and not private.is_counting_batches(x):
            return False
    return True
