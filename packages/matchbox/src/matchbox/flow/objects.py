"""Attributes, dicts and lists, when only some examples change them or an index differs."""

import operator
from collections import Counter, deque
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from matchbox import private, upcalls
from matchbox.dispatch.autograd import clearing
from matchbox.errors import refusal
from matchbox.flow import ledger
from matchbox.flow.containers import TRACKED
from matchbox.flow.forking import LocalDict
from matchbox.flow.implicit import accessor, attribute, augment, storer
from matchbox.flow.keys import as_key
from matchbox.flow.paths import active
from matchbox.flow.per_group import (
    assign_in_books,
    blend,
    bookkeeping,
    by_group,
    for_each,
    own,
    owners,
    shared_change,
    users_method,
)
from matchbox.masked import MaskedBatch
from matchbox.merge import UNSET, merge
from matchbox.outside import journal
from matchbox.state.call import CALL
from matchbox.state.lanes import ACTIVE, Lanes, diverged
from matchbox.state.raising import catch, go_on, raise_in
from matchbox.tracking import ownership
from matchbox.tracking.provenance import is_drawn, is_from_sizes, keep_first
from matchbox.values.base import PerExample, differs, fields_of, find, lanes_for, leaves, unpack
from matchbox.values.grouped import Grouped
from matchbox.values.lists import LocalList, UnevenList
from matchbox.values.number import Number, Shape, number

_PARTIAL = frozenset({MaskedBatch, Number, Grouped})  # These may lack some examples.
_PLAIN = frozenset({tuple, list, dict, torch.Size, Shape, LocalList, UnevenList, LocalDict})
_BY_POSITION = (
    list,
    tuple,
    str,
    bytes,
    range,
    deque,
    nn.ModuleList,
    nn.Sequential,
    nn.ParameterList,
)


class Attributes:
    """Stands for an object as the target of `obj.name = ...` or `obj.name += ...`."""

    def __init__(self, target: Any) -> None:
        object.__setattr__(self, "target", target)

    def __getattribute__(self, name: str) -> Any:
        return augment(attribute(object.__getattribute__(self, "target"), name))

    def __setattr__(self, name: str, value: Any) -> None:
        set_attribute(object.__getattribute__(self, "target"), name, value)

    def __delattr__(self, name: str) -> None:
        delete_attribute(object.__getattribute__(self, "target"), name)


def _narrowed(value: Any) -> Any:
    """A number as the running examples have it: an object of one example then gets a plain one."""
    return value._here() if type(value) is Number else value


def _others_with_attribute(target: Any, name: str) -> Lanes | None:
    others = owners(target)
    setter = isinstance(getattr(type(target), name, None), property)
    if others is not None and isinstance(target, Tensor):
        raise refusal(
            f"Only some examples set the attribute {name} of a tensor, which cannot keep one for "
            "each. Keep the value in a variable, or set it outside the branch or loop."
        )
    if others is not None and setter:
        raise shared_change(f"set the property {name} of", target)
    return others


def initialise(module: nn.Module, name: str, value: Any, persistent: bool | None = None) -> None:
    """A weight that is drawn when it is found missing is the first example's, as in a loop."""
    if is_drawn(value) and not value._axes and getattr(module, name, None) is None:
        saved = private.is_saved(module, name) if persistent is None else persistent
        if getattr(value, "_is_param", False) or (saved and journal.have_read(module, name)):
            keep_first(value)


def set_attribute(target: Any, name: str, value: Any, store: Any = setattr) -> None:
    """An attribute that only some examples have is a value that lacks the others."""
    if isinstance(target, Grouped):
        by_group(lambda mine: set_attribute(mine, name, value, store), (target,), target)
        return
    if isinstance(target, nn.Module):
        initialise(target, name, value)
    if isinstance(target, Tensor) and name in ("grad", "requires_grad") and diverged():
        if name == "grad" and value is None:
            clearing.clear(target)
        else:
            store(target, name, value)  # Tensors know which examples these may reach.
        return
    direct = store is setattr and users_method(target, "__setattr__") is None
    if direct and not isinstance(target, nn.Module) and (setter := accessor(target, name, "fset")):
        bookkeeping(setter, target, value)
        return
    if differs(value) or CALL.get().books is None:  # The ledger answers for plain values.
        journal.write(target, name, value, store)
    store = storer(target, name, store)
    if assign_in_books(target, name, lambda: store(target, name, _narrowed(value))):
        return
    others = _others_with_attribute(target, name)
    value = blend(others, getattr(target, name, UNSET), value) if others else _narrowed(value)
    noted = isinstance(target, nn.Module) and journal.follows(target, name, store)
    with journal.paused() if noted else private.NO_CHANGE:
        store(target, name, value)


def delete_attribute(target: Any, name: str) -> None:
    if isinstance(target, Grouped):
        by_group(delete_attribute, (target, name), target)
        return
    if assign_in_books(target, name, lambda: delattr(target, name)):
        return
    others = _others_with_attribute(target, name)
    held = (fields_of(target) or {}).get(name) if others is None else getattr(target, name, UNSET)
    if is_present(held) is not True or (others and hasattr(type(target), name)):
        raise refusal(f"Only some examples have or delete {name}. Set it to None instead.")
    if others and (rest := blend(others, getattr(target, name), UNSET)) is not UNSET:
        setattr(target, name, rest)
    else:
        delattr(target, name)


def has_attribute(target: Any, name: str) -> Any:
    if isinstance(target, (Number, UnevenList)):
        kind = target._kind if isinstance(target, UnevenList) else type(target._numbers[0])
        return hasattr(kind, name)
    return is_present(lookup(target, name))


def lookup(target: Any, name: str) -> Any:
    """An attribute, as a value that lacks the examples which have none."""
    if accessor(target, name, "fget") is None:
        journal.read(target, name)
        return getattr(target, name, UNSET)
    lanes = active()
    found = catch(AttributeError, lanes, attribute, target, name)
    return merge([part for part in (found, (go_on(lanes) - found[0], UNSET)) if part[0]])


def is_present(value: Any) -> Any:
    """For each example, whether it has this value."""
    lanes = ACTIVE.get()
    if lanes and type(value) in _PARTIAL:
        held = value._lanes
        if held.total == lanes.total and lanes.bits & ~held.bits:
            return number(np.isin(lanes.ids, held.ids).tolist(), lanes, is_from_sizes(value))
    return value is not UNSET


def present(value: Any, error: Exception | None = None) -> Any:
    """The value of an attribute or item. The examples that lack it raise, as they would alone."""
    if type(value) in _PARTIAL and is_present(value) is not True:
        lanes = active()
        raise_in(
            lanes - value._lanes, error or AttributeError("This example has no such attribute.")
        )
        go_on(lanes)
    return value


def whole(target: Any) -> Any:
    """Check an object whose attributes are about to be listed."""
    for name, value in (fields_of(target) or {}).items():
        if isinstance(value, PerExample) and has_attribute(target, name) is not True:
            raise refusal(
                f"Only some examples have the attribute {name}. Test it with hasattr, or give it "
                "a value for all of them, such as None, before the branch or loop."
            )
    return target


class _Items:
    """Stands for a container that is being indexed."""

    __slots__ = ("_augmenting", "_target")

    def __init__(self, target: Any, augmenting: bool) -> None:
        self._target, self._augmenting = target, augmenting

    def __getitem__(self, key: Any) -> Any:
        value = get_item(self._target, key)
        return augment(value) if self._augmenting else value

    def __setitem__(self, key: Any, value: Any) -> None:
        set_item(self._target, key, value)

    def __delitem__(self, key: Any) -> None:
        delete_item(self._target, key)


def _splitter(target: Any, key: Any) -> Any:
    """The per-example value, if any, that decides which item of which container is meant."""
    if isinstance(target, Grouped):
        return target
    if isinstance(target, (Tensor, UnevenList)):
        return None
    # A dict looks a tensor up by identity, and other objects may index by a whole tensor.
    indexed = isinstance(target, _BY_POSITION)
    for leaf in leaves(key):
        if isinstance(leaf, (Number, Grouped)) or (indexed and isinstance(leaf, MaskedBatch)):
            return leaf
        if isinstance(leaf, UnevenList) and isinstance(target, Mapping):
            return leaf
    return None


def get_item(target: Any, key: Any) -> Any:
    if type(key) is int and type(target) in (tuple, LocalList, UnevenList):
        return target[key]
    if type(key) is not int or isinstance(target, Grouped):
        if type(target) is LocalList and isinstance(key, slice) and find(key) is not None:
            lanes = lanes_for(key)
            return UnevenList([(lanes, item) for item in target], lanes)[key]
        splitter = _splitter(target, key := as_key(target, key))
        if splitter is not None:
            return _split(get_item, target, key, splitter)
    if type(target) not in _PLAIN:
        if method := users_method(target, "__getitem__"):
            return upcalls.call(method, target, key)
        adds = hasattr(type(target), "__missing__") and not isinstance(target, Counter)
        if adds and not isinstance(target, TRACKED) and key not in target and owners(target):
            raise shared_change("add a key to", target)
    if isinstance(target, journal.CONTAINERS) and not isinstance(target, TRACKED):
        journal.read(target, journal.WHOLE if type(key) is slice else key)
        if isinstance(target, dict) and type(dict.get(target, key)) in _PARTIAL:
            return present(target[key], KeyError(key))
    value = operator.getitem(ledger.read(target, key), key)
    if type(target) is np.ndarray and target.dtype != object:
        ownership.note_arrays(value, target)
    return LocalList(value) if type(key) is slice and type(target) in (list, LocalList) else value


def _split(func: Any, target: Any, key: Any, splitter: Any) -> Any:
    if splitter is target:
        return by_group(lambda mine: func(mine, key), (target,), target)
    if isinstance(splitter, UnevenList):
        return for_each(lambda: func(target, own(key)))
    return by_group(lambda mine: func(target, mine), (key,), splitter)  # Not a copy of the target.


def delete_item(target: Any, key: Any) -> None:
    if isinstance(target, TRACKED):
        del target[key]
    elif (splitter := _splitter(target, key := as_key(target, key))) is not None:
        _split(delete_item, target, key, splitter)
    elif method := users_method(target, "__delitem__"):
        upcalls.call(method, target, key)
    elif owners(target):
        raise shared_change("delete from", target)
    else:
        del target[key]


def set_item(target: Any, key: Any, value: Any) -> None:
    if isinstance(target, TRACKED):
        target[key] = value
        return
    splitter = _splitter(target, key := as_key(target, key))
    if splitter is not None:
        _split(lambda t, k: set_item(t, k, value), target, key, splitter)
        return
    if not isinstance(target, (dict, list)) and (method := users_method(target, "__setitem__")):
        upcalls.call(method, target, key, value)
        return
    if isinstance(target, np.ndarray) and find(value) is not None:
        value, *rest = unpack(value, lanes_for(value))
        if rest:
            raise shared_change("assign into", target)
    others = None if isinstance(target, Tensor) else owners(target)
    if others is not None:
        # A table that these examples looked for, and did not find, is put into a cache.
        cached = journal.have_read(target, key) and journal.is_table(value)
        if isinstance(target, Mapping) and key not in target and not cached:
            raise refusal(
                f"Only some examples add the key {key!r} to this dict, but all of them share it. "
                "Make it, or a copy such as dict(items), under @matchbox.batch, or give the key "
                "a value for all of them, such as None, before the branch or loop."
            )
        if type(key) is slice or not isinstance(target, (dict, list)):
            raise shared_change("assign into", target)
    journal.write(target, key, value)
    target[key] = (
        blend(others, journal.held(target, key, None), value) if others else _narrowed(value)
    )


def items(target: Any, augmenting: bool = False) -> Any:
    return target if isinstance(target, Tensor) else _Items(target, augmenting)
