"""Tensors as keys of dicts and members of sets, which find them by identity.

Where two branches join, a variable gets a new, merged tensor. In a loop it would still be the old
object for some examples, so a container that holds the old one must find it under the new one.
"""

from collections import Counter, deque
from collections.abc import Callable, Iterator, KeysView, Mapping, Sequence, Set
from typing import Any

from torch import Tensor

from matchbox.flow.per_group import active, for_each
from matchbox.state.lanes import ACTIVE, Lanes
from matchbox.tracking import identity
from matchbox.values.base import rebuild
from matchbox.values.grouped import Grouped
from matchbox.values.lists import entries_of

HASHED = (dict, set, frozenset)
_COLLECTIONS = (*HASHED, list, tuple, deque, KeysView, Grouped)


def _tensors(key: Any) -> Iterator[Tensor]:
    if isinstance(key, Tensor):
        yield key
    elif isinstance(key, tuple):
        for item in key:
            yield from _tensors(item)


def _changed(key: Any, change: Callable[[Tensor], Any]) -> Any:
    if isinstance(key, tuple):
        return rebuild(key, [_changed(item, change) for item in key])
    return change(key) if isinstance(key, Tensor) else key


def _held(items: Any, lanes: Lanes, pairs: bool = False) -> dict[int, tuple[Tensor, int]]:
    """The tensors among some keys, by id, each with the bits of the examples that have it."""
    found: dict[int, tuple[Tensor, int]] = {}
    for part, key in entries_of(items, lanes) if isinstance(items, _COLLECTIONS) else ():
        for x in _tensors(key[0] if pairs and isinstance(key, (tuple, list)) and key else key):
            found[id(x)] = x, part.bits | found.get(id(x), (x, 0))[1]
    return found


def as_key(container: Any, key: Any) -> Any:
    """`key`, with each tensor in it as the object by which each example's container knows it."""
    if not isinstance(key, (Tensor, tuple)) or not isinstance(container, HASHED):
        return key
    lanes = ACTIVE.get()
    if not lanes or all(copy is x for x in _tensors(key) for copy, _ in identity.copies(x)):
        return key
    held = _held(container, lanes)

    def known(x: Tensor) -> Any:
        groups, left = [], lanes.bits & ~held.get(id(x), (x, 0))[1]
        for copy, bits in identity.copies(x):
            if bits := bits & left & held.get(id(copy), (copy, 0))[1]:
                groups.append((lanes.some(bits), copy))
                left &= ~bits
        if groups and (rest := lanes - Lanes.union(part for part, _ in groups)):
            groups.append((rest, x))
        return Grouped.of(groups) if groups else x

    return _changed(key, known)


def with_unified_keys(func: Callable[..., Any], container: Any, operands: Sequence[Any]) -> Any:
    """`func(*operands)` for each example, with one object for each key that has several.

    Returns `NotImplemented` if no key of the operands is also there, or in `container`, as another
    object.
    """
    lanes = ACTIVE.get()
    if not lanes or not isinstance(container, HASHED):
        return NotImplemented
    paired = isinstance(container, dict) and not isinstance(container, Counter)
    pools = [_held(x, lanes, paired and isinstance(x, Sequence)) for x in operands]
    if not any(pools):
        return NotImplemented
    pools.append(_held(container, lanes))
    if not any(
        copy is not x and bits & own & pool.get(id(copy), (copy, 0))[1]
        for mine in pools[:-1]
        for x, own in mine.values()
        for copy, bits in identity.copies(x)
        for pool in pools
    ):
        return NotImplemented

    def run() -> Any:
        lane, names = active(), dict[int, Tensor]()

        def first(x: Tensor) -> Tensor:
            return names.setdefault(id(identity.originals(x, lane)[0][1]), x)

        def renamed(items: Any) -> Any:
            items = items._here() if isinstance(items, Grouped) else items
            if not isinstance(items, _COLLECTIONS):
                return items
            keys = [key for _, key in entries_of(items, lane)]
            if isinstance(items, Mapping):
                values = {_changed(key, first): items[key] for key in keys}
                return Counter(values) if isinstance(items, Counter) else values
            if paired and isinstance(items, Sequence):
                return [(_changed(key, first), value) for key, value in keys]
            return (set if isinstance(items, Set) else list)(_changed(key, first) for key in keys)

        renamed(container)
        return func(*map(renamed, operands))

    return for_each(run, lanes)
