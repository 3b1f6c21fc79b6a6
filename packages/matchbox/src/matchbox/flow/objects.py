"""Attributes, dicts and lists, when only some examples change them or an index differs."""

import operator
from collections.abc import Mapping, MutableSequence, MutableSet
from typing import Any

import numpy as np
import torch
from torch import Tensor

from matchbox import aliases
from matchbox.errors import refusal
from matchbox.lanes import ACTIVE, Lanes, diverged
from matchbox.masked import MaskedBatch
from matchbox.merge import merge
from matchbox.number import Number, Shape
from matchbox.rules.fallback import per_group
from matchbox.sequence import LocalList, Steps
from matchbox.values import PerExample, find, lanes_for, leaves, substitute, unpack
from matchbox.varied import Varied


class LocalDict(dict[Any, Any]):
    """A dict made under `@batch`. It knows the examples that it belongs to."""

    def __init__(self, items: Any = ()) -> None:
        super().__init__(items)
        self._held = ACTIVE.get()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return dict, (dict(self),)


def owners(container: Any) -> Lanes | None:
    """The examples that can see a container but are not running, if there are any."""
    lanes = ACTIVE.get()
    if lanes is None or lanes.count == lanes.total:
        return None
    local = isinstance(container, (LocalDict, LocalList))
    held = container._held if local else aliases.makers(container)
    if held is None or held.total != lanes.total:  # Or it was made in a call on another batch.
        held = Lanes.all(lanes.total)
    return (held - lanes) or None


def shared_change(action: str, container: Any) -> Exception:
    return refusal(
        f"Only some examples {action} this {type(container).__name__}, but all of them share it. "
        "Collect values in a list made with [] under @matchbox.batch, or change it outside the "
        "branch or loop."
    )


def by_group(func: Any, args: tuple[Any, ...], value: Any) -> Any:
    """`func(*args)` once for each distinct value of `value`, which is among the arguments."""
    lanes = lanes_for(value)
    varied = value
    if not isinstance(value, Varied):
        own = value.item() if isinstance(value, MaskedBatch) else value
        values = own.examples() if isinstance(own, PerExample) else [own] * lanes.count
        varied = Varied.of(list(zip(lanes.singles(), values, strict=True)))
        if not isinstance(varied, Varied):
            varied = Varied([(lanes, varied)])
    args = substitute(args, lambda leaf: varied if leaf is value else leaf)
    return per_group(lambda own: func(*own), args, varied, lanes)


def _blend(others: Lanes, old: Any, new: Any) -> Any:
    return merge([(lanes_for(new), new), (others, old)])


class _Attributes:
    """Stands for an object as the target of `obj.name = ...` or `obj.name += ...`."""

    def __init__(self, target: Any) -> None:
        object.__setattr__(self, "target", target)

    def __getattribute__(self, name: str) -> Any:
        return augment(getattr(object.__getattribute__(self, "target"), name))

    def __setattr__(self, name: str, value: Any) -> None:
        _set_attribute(object.__getattribute__(self, "target"), name, value)

    def __delattr__(self, name: str) -> None:
        raise shared_change("delete an attribute of", object.__getattribute__(self, "target"))


def _set_attribute(target: Any, name: str, value: Any) -> None:
    if isinstance(target, Varied):
        by_group(_set_attribute, (target, name, value), target)
        return
    others = owners(target)
    setter = isinstance(getattr(type(target), name, None), property)
    if others is not None and (setter or isinstance(target, Tensor)):
        raise shared_change(f"set the property {name} of", target)
    if others is not None:
        if not hasattr(target, name):
            raise refusal(
                f"Only some examples add the attribute {name}. Give it a value for all of them, "
                "such as None, before the branch or loop."
            )
        value = _blend(others, getattr(target, name), value)
    setattr(target, name, value)


def attributes(target: Any) -> Any:
    return _Attributes(target) if isinstance(target, Varied) or diverged() else target


class _Items:
    """Stands for a container that is being indexed."""

    __slots__ = ("_augmenting", "_target")

    def __init__(self, target: Any, augmenting: bool) -> None:
        self._target, self._augmenting = target, augmenting

    def __getitem__(self, key: Any) -> Any:
        value = _get_item(self._target, key)
        return augment(value) if self._augmenting else value

    def __setitem__(self, key: Any, value: Any) -> None:
        _set_item(self._target, key, value)

    def __delitem__(self, key: Any) -> None:
        if not isinstance(self._target, (LocalList, Steps)) and owners(self._target):
            raise shared_change("delete from", self._target)
        del self._target[key]


def _splitter(target: Any, key: Any) -> Any:
    """The per-example value, if any, that decides which item of which container is meant."""
    if isinstance(target, Varied):
        return target
    if isinstance(target, (Tensor, Steps)):
        return None
    # A dict looks a tensor up by identity, and other objects may index by a whole tensor.
    indexed = isinstance(
        target, (list, tuple, str, range, torch.nn.ModuleList, torch.nn.Sequential)
    )
    for leaf in leaves(key):
        if isinstance(leaf, (Number, Varied)) or (indexed and isinstance(leaf, MaskedBatch)):
            return leaf
    return None


def _get_item(target: Any, key: Any) -> Any:
    if type(key) is not int or isinstance(target, Varied):
        splitter = _splitter(target, key)
        if splitter is not None:
            return by_group(_get_item, (target, key), splitter)
    if hasattr(type(target), "__missing__") and key not in target and owners(target):
        raise shared_change("add a key to", target)
    value = operator.getitem(target, key)
    if type(target) is np.ndarray and target.dtype != object:
        aliases.note_arrays(value, target)
    return LocalList(value) if type(key) is slice and isinstance(target, LocalList) else value


def _set_item(target: Any, key: Any, value: Any) -> None:
    splitter = _splitter(target, key)
    if splitter is not None:
        by_group(lambda t, k: _set_item(t, k, value), (target, key), splitter)
        return
    if isinstance(target, np.ndarray) and find(value) is not None:
        value, *rest = unpack(value, lanes_for(value))
        if rest:
            raise shared_change("assign into", target)
    others = None if isinstance(target, (Tensor, Steps)) else owners(target)
    if others is not None:
        if isinstance(target, Mapping) and key not in target:
            raise refusal(
                f"Only some examples add the key {key!r} to this dict. Give the key a value for "
                "all of them, such as None, before the branch or loop."
            )
        if type(key) is slice or not isinstance(target, (dict, list)):
            raise shared_change("assign into", target)
        if not isinstance(target, LocalList):
            value = _blend(others, target[key], value)
    target[key] = value


def items(target: Any, augmenting: bool = False) -> Any:
    return target if isinstance(target, Tensor) else _Items(target, augmenting)


def extendable(value: Any) -> Any:
    """The left side of `+`. A `torch.Size` would refuse sizes that differ between examples."""
    return Shape(value) if type(value) is torch.Size else value


def augment(value: Any) -> Any:
    """Check the left side of `+=` and its like, which change a container in place."""
    mutable = isinstance(value, (MutableSequence, MutableSet, dict, np.ndarray))
    if mutable and not isinstance(value, (LocalList, Steps)) and owners(value):
        raise shared_change("change", value)
    return value
