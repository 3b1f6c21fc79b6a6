"""An attribute that the running examples assign at each step, while the others have finished.

A merge would copy the finished examples' tensors each time, and the next step would gather the
running ones' again. So an object of this call keeps the parts apart, as a `Grouped` of batches,
until examples from several parts read the attribute or the call ends.
"""

import weakref
from typing import Any

import torch

from matchbox import private
from matchbox.flow.user_code import IS_ORDINARY, Facts
from matchbox.masked import MaskedBatch, growing
from matchbox.merge import merge
from matchbox.state.call import CALL
from matchbox.state.lanes import ACTIVE, Lanes
from matchbox.tracking import ownership
from matchbox.tracking.provenance import MARK
from matchbox.values.grouped import Grouped


def _is_plain(attribute: tuple[Any, str]) -> bool:
    kind, name = attribute
    is_computed = hasattr(getattr(kind, name, None), "__set__")
    is_usual = kind.__setattr__ is object.__setattr__ and IS_ORDINARY[kind]
    return is_usual and bool(kind.__weakrefoffset__) and not is_computed


# By class and name: whether an assignment only changes the instance's dict.
IS_PLAIN = Facts(_is_plain)


class _Parts(list[tuple[Lanes, Any]]):
    """The groups of such a `Grouped`. The latest comes first."""


def assign(target: Any, name: str, new: Any, others: Lanes) -> bool:
    """Set an ordinary attribute that `others` can see. False if the values are better merged."""
    state, lanes, fields = CALL.get(), ACTIVE.get(), getattr(target, "__dict__", {})
    if type(new) is not MaskedBatch or lanes is None or new._layout.lanes != lanes:
        return False
    if torch.is_grad_enabled() or state.speculation or not IS_PLAIN[type(target), name]:
        return False
    if ownership.makers(target) is None:
        return False
    old: Any = fields.get(name)
    if _is_parted(old):
        parts = old._groups
    elif type(old) is MaskedBatch and old._lanes.cohort is lanes.cohort:
        parts = [(old._lanes, old)]
        state.scope.parted.append((weakref.ref(target), name))
    else:
        return False
    kept = _Parts(
        [(lanes, new), *((part & others, x) for part, x in parts if part.bits & others.bits)]
    )
    if len(kept) == 1 or hasattr(new._sample(), MARK):
        return False
    del old, parts
    fields[name] = Grouped(kept)
    _let_go(kept)
    return True


def _let_go(parts: _Parts) -> None:
    """Of a batch that nothing else refers to, keep only the examples that still have it."""
    lanes, x = parts[1]
    if lanes.count == x._lanes.count or x._origin is not None or x._twins:
        return
    with private.unobserved():
        if x._sample().requires_grad:
            return
        parts[1], ref = (lanes, growing.part_of(x, lanes)), weakref.ref(x)
    del x
    if (x := ref()) is not None:
        parts[1] = lanes, x


def _is_parted(value: Any) -> bool:
    return type(value) is Grouped and not value._is_column and type(value._groups) is _Parts


def read(target: Any, name: str, value: Grouped) -> Any:
    """The running examples' value of an attribute that holds `value`."""
    if not _is_parted(value):
        return value
    lanes = ACTIVE.get()
    for part, x in value._groups:
        if lanes is not None and part.cohort is lanes.cohort and not lanes.bits & ~part.bits:
            return x
    merged = merge(value._groups)
    if CALL.get().speculation is None and getattr(target, "__dict__", {}).get(name) is value:
        vars(target)[name] = merged
    return merged


def end_call() -> None:
    """Merge the parts on the objects that outlive the call."""
    for ref, name in CALL.get().scope.parted:
        if (target := ref()) is not None and _is_parted(value := vars(target).get(name)):
            vars(target)[name] = merge(value._groups)
