"""`container[key]`, when the key differs between examples or only some of them assign."""

import operator
from collections import Counter, UserDict, deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from matchbox import upcalls
from matchbox.dispatch.subscripts import read_batch
from matchbox.errors import refusal
from matchbox.flow.containers.local import TRACKED, LocalDict, UnevenContainer
from matchbox.flow.containers.tensor_keys import as_key
from matchbox.flow.effects import changes
from matchbox.flow.effects.sharing import bystanders, merge_assigned, shared_change
from matchbox.flow.expressions.attributes import MAY_LACK_EXAMPLES, narrow_number, require_present
from matchbox.flow.expressions.operators import augment
from matchbox.flow.per_group import active, by_group, for_each, own
from matchbox.flow.user_code import users_method
from matchbox.masked import MaskedBatch
from matchbox.merge import merge_column
from matchbox.outside import caches, journal, places
from matchbox.state.lanes import ACTIVE
from matchbox.tracking import ownership
from matchbox.tracking.provenance import is_from_sizes
from matchbox.values import columns
from matchbox.values.base import find, is_constant, lanes_for, leaves, unpack
from matchbox.values.columns import DECLINED
from matchbox.values.grouped import Grouped
from matchbox.values.lists import LocalList, UnevenList
from matchbox.values.number import TUPLES, Number, Shape

_PLAIN = frozenset({tuple, list, dict, torch.Size, Shape, LocalList, UnevenList, LocalDict})
_INDEXED = columns.SEQUENCES | {dict, LocalDict}
_KEYS = columns.ATOMS | {tuple, slice}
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


class _Subscript:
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


def _deciding_value(target: Any, key: Any) -> Any:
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
            return UnevenList([(lanes, x) for x in target], lanes)[key]
        splitter = _deciding_value(target, key := as_key(target, key))
        differs = splitter is not None or isinstance(target, UnevenContainer)
        if differs and (value := _of_column(target, key)) is not DECLINED:
            return value
        if splitter is not None:
            return _split(get_item, target, key, splitter)
    if type(target) not in _PLAIN:
        if method := users_method(target, "__getitem__"):
            return upcalls.call(method, target, key)
        adds = hasattr(type(target), "__missing__") and not isinstance(target, Counter)
        if adds and not isinstance(target, TRACKED) and key not in target and bystanders(target):
            raise shared_change("add a key to", target)
    if isinstance(target, journal.CONTAINERS) and not isinstance(target, TRACKED):
        journal.read(target, places.WHOLE if type(key) is slice else key)
        if isinstance(target, dict) and type(dict.get(target, key)) in MAY_LACK_EXAMPLES:
            return require_present(target[key], KeyError(key))
    value = operator.getitem(changes.check_read(target, key), key)
    if type(target) is np.ndarray and target.dtype != object:
        ownership.note_arrays(value, target)
    return LocalList(value) if type(key) is slice and type(target) in (list, LocalList) else value


def _of_column(target: Any, key: Any) -> Any:
    if (lanes := ACTIVE.get()) is None:
        return DECLINED
    keys = columns.column(key, lanes)
    differs = isinstance(target, UnevenContainer) or type(target) is Grouped
    owners = target._column(lanes) if differs else [target] * lanes.count
    if keys is None or owners is None or not _INDEXED.issuperset(map(type, owners)):
        return DECLINED
    if not _KEYS.issuperset(map(type, keys)) or any(
        isinstance(x, Tensor) and type(x) is not Number for x in leaves(key)
    ):
        return DECLINED
    from_sizes = not differs and is_from_sizes(key)
    return look_up(operator.getitem, (owners, keys), not isinstance(target, TRACKED), from_sizes)


def look_up(
    func: Callable[..., Any],
    given: Sequence[list[Any]],
    is_shared: bool = True,
    from_sizes: bool = False,
) -> Any:
    """`func` of each lane's container, key and so on. Containers from outside are `is_shared`."""
    lanes, (owners, keys, *_) = active(), given
    try:
        values = list(map(func, *given))
    except Exception:
        return DECLINED
    if changes.settled() or (
        is_shared
        and not MAY_LACK_EXAMPLES.isdisjoint(map(type, values))
        and dict in map(type, owners)
    ):
        return DECLINED
    if is_shared and not {list, dict}.isdisjoint(map(type, owners)):
        journal.read_columns(owners, keys, lanes)
    if type(keys[0]) is slice:
        values = columns.own_lists(values)
    return merge_column(values, lanes, from_sizes)


def _split(func: Any, target: Any, key: Any, splitter: Any) -> Any:
    """`func(target, key)` for each group of examples that agree on `splitter`."""
    if splitter is target:
        return by_group(target, lambda mine: func(mine, key))
    if isinstance(splitter, UnevenList):
        return for_each(lambda: func(target, own(key)))
    return by_group(splitter, lambda mine: func(target, mine), (key,))  # Not a copy of the target.


def delete_item(target: Any, key: Any) -> None:
    if isinstance(target, TRACKED):
        del target[key]
    elif (splitter := _deciding_value(target, key := as_key(target, key))) is not None:
        _split(delete_item, target, key, splitter)
    elif method := users_method(target, "__delitem__"):
        upcalls.call(method, target, key)
    elif bystanders(target):
        raise shared_change("delete from", target)
    else:
        del target[key]


def set_item(target: Any, key: Any, value: Any) -> None:
    if isinstance(target, TRACKED):
        target[key] = value
        return
    splitter = _deciding_value(target, key := as_key(target, key))
    if splitter is not None:
        _split(lambda t, k: set_item(t, k, value), target, key, splitter)
        return
    if not isinstance(target, (dict, list)) and (method := users_method(target, "__setitem__")):
        upcalls.call(method, target, key, value)
        return
    if isinstance(target, UserDict) and isinstance(target.data, TRACKED):
        set_item(target.data, key, value)
        return
    if isinstance(target, np.ndarray) and find(value) is not None:
        value, *rest = unpack(value, lanes_for(value))
        if rest:
            raise shared_change("assign into", target)
    others = None if isinstance(target, Tensor) else bystanders(target)
    if others is not None:
        # A table that these examples looked for, and did not find, is put into a cache.
        cached = journal.have_read(target, key) and caches.is_table(value)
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
        merge_assigned(others, places.held(target, key, None), value)
        if others
        else narrow_number(value)
    )


def item(target: Any, key: Any) -> Any:
    """`target[key]`."""
    kind = type(target)
    if kind is MaskedBatch:
        return read_batch(target, key)
    if kind in TUPLES and (type(key) is int or is_constant(key)):
        return target[key]
    return target[key] if isinstance(target, Tensor) else get_item(target, key)


def subscript(target: Any, augmenting: bool = False) -> Any:
    """Stands for `target` in an assignment to an item. `augmenting` is for `a[i] += b`."""
    return target if isinstance(target, Tensor) else _Subscript(target, augmenting)
