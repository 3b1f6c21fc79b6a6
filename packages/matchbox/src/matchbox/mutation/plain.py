"""Writes to plain tensors. All examples share one, where in a loop each might have its own."""

from typing import Any

import torch
from torch import Tensor

from matchbox import private
from matchbox.errors import RUN_ALONE, refusal
from matchbox.masked import MaskedBatch
from matchbox.masked.packing import like, shared
from matchbox.outside import assignments, journal
from matchbox.rules.table import named, op_name
from matchbox.state.call import CALL
from matchbox.state.lanes import ACTIVE, Lanes, diverged
from matchbox.state.speculation import require_own
from matchbox.tracking import aliases, identity, ownership, strides, twins
from matchbox.tracking.aliases import root_of
from matchbox.tracking.provenance import comes_from, is_drawn, is_from_sizes
from matchbox.values.base import lanes_for

SETTINGS = {"__set__", "requires_grad_", "register_hook", "zero_"}
_RANDOM_FILLS = set(named("normal_ uniform_ bernoulli_ exponential_ random_"))


def require_own_tensor(tensor: Any) -> None:
    """Before a write to a tensor, or a change of its flags. See `matchbox.state.speculation`."""
    lanes = ACTIVE.get()
    if lanes is not None and CALL.get().speculation is not None:
        require_own(None if twins.is_from_around(root_of(tensor), lanes) else lanes, tensor)


def make_batch(tensor: Tensor, name: str = "An in-place op") -> MaskedBatch:
    """Turn a plain tensor that this call made into a batch, so that examples can write to it."""
    if isinstance(tensor, MaskedBatch):
        return tensor
    scope = ownership.current()
    with private.unobserved(), twins.released(tensor):
        if scope and scope.made(tensor) and not _has_copies(tensor) and _swap(tensor, scope):
            return tensor  # type: ignore[return-value]
        raise refusal(
            f"{name} would write each example's own values into a plain tensor, which all "
            "examples share. Make the tensor from a batch, as in x.new_zeros(...), or use the "
            "out-of-place op."
        )


def prepare_write(tensor: Tensor, func: Any, args: tuple[Any, ...]) -> None:
    """`make_batch` for the target of an op.

    A buffer from outside the call cannot become a batch for good. If the op fills it with a table
    or with fresh noise, it is lent: it is a batch until the call ends.
    """
    scope, record = ownership.current(), journal.current()
    with private.unobserved():
        outside = scope and type(tensor) is Tensor and not scope.made(tensor)
        if scope and record and outside and not tensor.requires_grad:
            is_table = _fills_with_table(tensor, func, args)
            lends = is_table or _fills_with_noise(tensor, func, args, scope, record)
            if lends and private.are_sole_owners([tensor]):
                kept = shared(tensor.clone(), lanes_for(args).everyone())
                private.swap(tensor, kept)
                record.undo.append(lambda: _give_back(tensor, kept, keep_last=not is_table))
    make_batch(tensor, op_name(func))


def _fills_with_table(tensor: Tensor, func: Any, args: tuple[Any, ...]) -> bool:
    return func is Tensor.copy_ and is_from_sizes(args[1:]) and not comes_from(args[1:], tensor)


def _fills_with_noise(
    tensor: Tensor, func: Any, args: Any, scope: ownership.Scope, record: journal.Journal
) -> bool:
    """Whether all examples draw into a module's buffer before they use it, as in a noisy layer."""
    if not ACTIVE.get() or scope.receiver or diverged():
        return False
    copies = func is Tensor.copy_ and args[1:] and is_drawn(args[1])
    if func not in _RANDOM_FILLS and not (copies and not comes_from(args[1], tensor)):
        return False
    # Noise that was used first is the one that the example before has left.
    place = assignments.place_of(tensor)
    return place in record.reads and place not in record.reread


def _give_back(tensor: Any, kept: Tensor, keep_last: bool) -> None:
    """End a loan. After a loop, a noise buffer would hold the last example's numbers."""
    with private.unobserved():
        last = tensor._unpack()[-1].detach() if keep_last else None
        private.swap(tensor, kept)
        if last is not None:
            tensor.copy_(last)


def gradient(tensor: Tensor) -> Tensor | None:
    """`tensor.grad`, which a backward pass of all examples adds to."""
    found, scope, lanes = tensor.grad, ownership.current(), ACTIVE.get()
    if found is not None and scope and lanes and lanes.total > 1:
        if scope.has_run_backward:
            raise shared_gradient()
        scope.gradients[id(tensor)] = found
    return found


def shared_gradient() -> Exception:
    return refusal(
        "The .grad of a plain tensor holds the sum over all examples, and not this example's own. "
        "For that, use torch.autograd.grad(loss, parameters). Or read it, clip it or step the "
        "optimizer outside the decorated call."
    )


def check_setting(func: Any, args: Any, kwargs: Any, scope: ownership.Scope, lanes: Lanes) -> None:
    """Check an op that changes a plain tensor other than by a write to its elements."""
    require_own_tensor(args[0])
    scope.projections.clear()
    tensor, name, value = args[0], op_name(func), (*args[1:], *kwargs.values(), True)[0]
    if name == "grad":
        ownership.note_stored(value)
    if name in ("grad", "zero_"):  # An earlier look at the gradient was in order to clear it.
        found = scope.gradients.items()
        scope.gradients = {key: x for key, x in found if key != id(tensor) and x is not tensor}
    same = name.startswith("requires_grad") and tensor.requires_grad == value
    if name != "zero_" and not same and not is_own(tensor, scope, lanes):
        raise refusal(
            f"Only some examples reach this {name} of a plain tensor, but all of them share it. "
            "Do it outside the branch, or on a copy that is made there, such as w.detach(). "
            f"{RUN_ALONE}"
        )


def is_own(tensor: Tensor, scope: ownership.Scope, lanes: Lanes) -> bool:
    """Whether no examples but these can see a plain tensor."""
    if lanes.count == lanes.total:
        return True
    makers = scope.tensors[id(tensor)].lanes if scope.made(tensor) else ownership.makers(tensor)
    return makers == lanes or scope.storages.get(private.storage_id(tensor)) == lanes


def _swap(tensor: Tensor, scope: ownership.Scope) -> bool:
    """Make batches of a tensor and all that shares its memory, unless some of that is unknown."""
    storage, family = private.storage_id(tensor), []
    for key in list(scope.tensors):
        member = scope.tensors[key].ref() if key in scope.tensors else None
        if member is not None and private.storage_id(member) == storage:
            family.append((member, *scope.tensors[key][1:]))
    root, lanes, origin = family[0]
    members = [member for member, *_ in family]
    if origin is not None or not (private.are_sole_owners(members) or _only_saved(members)):
        return False
    with torch.enable_grad():
        own = shared(root.clone(), lanes)
        if root.is_leaf and root.requires_grad:  # Each example's is a leaf too.
            own = like(own, own._rows.detach().clone().requires_grad_())
        batches = {id(root): strides.inherit(own, [(lanes, root)])}
        batches |= {id(view): shared(view.clone(), held) for view, held, _ in family[1:]}
    for member, *_ in reversed(family):  # Views first, since they hold on to their base.
        del scope.tensors[id(member)]
        private.swap(member, batches.pop(id(member)))
    for view, _, origin in family[1:]:
        aliases.adopt(view, origin)
    return True


def _only_saved(family: list[Tensor]) -> bool:
    """Whether only autograd's saved values may refer to these. They can keep the old memory.

    After the write, the loop has no backward pass through such a value.
    """
    constant = not any(x.requires_grad or ownership.STORED in vars(x) for x in family)
    return constant and private.are_all_views(family)


def _has_copies(tensor: Tensor) -> bool:
    """Whether a batch stands for a view of this plain tensor, and would miss a write to it."""
    scope = ownership.current()
    refs = scope.copied.get(private.storage_id(tensor), ()) if scope else ()
    return any(ref() is not None for ref in refs)


def can_write(tensors: list[Tensor], name: str, scope: ownership.Scope, lanes: Lanes) -> bool:
    """Whether shared values can go into plain tensors as they are, with none becoming a batch."""
    for x in tensors:
        require_own_tensor(x)
    identity.forget_tuples()
    scope.projections.clear()  # No version shows a write through `.data`.
    if any(twins.has_only_twins(x) and _has_copies(x) for x in tensors):
        return False
    for x in tensors:
        if _has_copies(x):
            raise refusal(
                f"{name} changes a plain tensor that a per-example value is a view of. "
                "clone() that value, or use the out-of-place op."
            )
        unseen = lanes.count == lanes.total or scope.storages.get(private.storage_id(x)) == lanes
        # BatchNorm pools the running examples on purpose, and counts them as one batch.
        if not unseen and not private.is_counting_batches(x):
            return False
    return True
