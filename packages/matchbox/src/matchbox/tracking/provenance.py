"""Whether a value follows from the examples' sizes alone, as a table of positions does.

Such a value may be cached on a module. One that follows from their contents is a module's state.
A batch keeps the mark on its rows, so it is lost when they are replaced. A batch that follows from
sizes and random numbers alone has the mark too, with `DRAWN` among its sources.
"""

from typing import Any

import torch
from torch import Tensor

from matchbox import private
from matchbox.masked import MaskedBatch
from matchbox.tracking import ownership
from matchbox.values.base import PerExample, leaves
from matchbox.values.grouped import Grouped
from matchbox.values.lists import UnevenList
from matchbox.values.number import Number

MARK = "_from_sizes"
DRAWN, POOLED = -1, -2  # Sources: a draw, and a plain tensor that may hold all examples.
_UNMARKED = frozenset({Tensor, torch.nn.Parameter, int, float, bool, type(None)})
_NEW = "new_zeros new_ones new_empty new_full new_tensor new"
_LIKE = "zeros_like ones_like empty_like full_like"
# These read no values of their first argument, and the next read only those.
_TEMPLATES = {getattr(Tensor, name) for name in _NEW.split()}
_TEMPLATES |= {getattr(torch, name) for name in _LIKE.split()}
_OVERWRITING = {*_TEMPLATES, Tensor.copy_}
_CONVERSIONS = {Tensor.to, Tensor.type_as, Tensor.expand_as, Tensor.view_as, Tensor.reshape_as}
# The greatest of some integers is how a model learns a length from positions that it was given.
_EXTENTS = {torch.max, Tensor.max, torch.amax, Tensor.amax}
SOURCES = _TEMPLATES | _EXTENTS  # The ops that can give the mark though their input lacks it.


def is_from_sizes(value: Any, or_draws: bool = False) -> bool:
    """Whether every per-example value in a nest follows from sizes."""
    kind = type(value)
    if kind is tuple or kind is list:
        for item in value:
            if type(item) not in _UNMARKED and not is_from_sizes(item, or_draws):
                return False
        return True
    if kind is MaskedBatch or kind is Number:
        return _is_marked(value, or_draws)
    return all(_is_marked(x, or_draws) for x in leaves(value) if isinstance(x, PerExample))


def _is_marked(value: PerExample, or_draws: bool) -> bool:
    if type(value) is MaskedBatch:
        sources = vars(value._sample()).get(MARK)
        return sources is not None and (or_draws or DRAWN not in sources)
    if isinstance(value, Number):
        return value._from_sizes
    if isinstance(value, UnevenList) and value._packed is not None:
        return is_from_sizes(value._packed.value, or_draws)
    if isinstance(value, UnevenList) and value._is_by_example():
        return is_from_sizes(value._own, or_draws)
    if isinstance(value, Grouped) and value._is_column:
        return False
    parts = value._entries if isinstance(value, UnevenList) else value._groups  # type: ignore[attr-defined]
    return is_from_sizes([own for _, own in parts], or_draws)


def is_drawn(value: Any) -> bool:
    """Whether this is a batch of random numbers that none of the examples' contents went into."""
    return type(value) is MaskedBatch and DRAWN in vars(value._rows).get(MARK, ())


def keep_first(value: MaskedBatch) -> None:
    """Turn a batch into the plain tensor of its first example."""
    with private.unobserved():
        first = value._unpack()[0].clone()
        if getattr(value, "_is_param", False):
            first = torch.nn.Parameter(first.detach(), first.requires_grad)
        private.swap(value, first)


def mark(value: Any, sources: frozenset[int] | None = frozenset()) -> None:
    """Give the mark, with the plain memory that the value was computed from. None takes it away."""
    for leaf in leaves(value):
        if type(leaf) is Number:
            leaf._from_sizes = sources is not None
        elif type(leaf) is MaskedBatch and sources is not None:
            vars(leaf._rows)[MARK] = sources
        elif type(leaf) is MaskedBatch:
            vars(leaf._rows).pop(MARK, None)


def sources_of(value: Any) -> frozenset[int]:
    """The plain memory that a nest of plain and marked tensors was computed from."""
    scope, found = ownership.current(), set[int]()
    with private.unobserved():
        for x in leaves(value):
            if type(x) is MaskedBatch:
                found.update(vars(x._rows).get(MARK, ()))
            elif type(x) is Tensor and scope:
                storage = private.storage_id(x)
                found.update(scope.sources.get(storage, (storage,)))
    return frozenset(found)


def comes_from(value: Any, tensor: Tensor) -> bool:
    with private.unobserved():
        return private.storage_id(tensor) in sources_of(value)


def sources_of_result(func: Any, args: Any, kwargs: dict[str, Any]) -> frozenset[int] | None:
    """What `mark` takes for the result of an op."""
    whole = func in _EXTENTS and len(args) == 1 and type(args[0]) is MaskedBatch
    if whole and args[0].dtype in (torch.int64, torch.int32):
        return frozenset()
    read = args[1:] if func in _OVERWRITING else args[:1] if func in _CONVERSIONS else args
    read = (read, kwargs) if kwargs else read
    return sources_of(read) if is_from_sizes(read, True) else None
