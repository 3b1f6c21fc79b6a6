"""A *place* is an attribute, an item or a variable of an object that outlives the call."""

from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from matchbox.errors import user_line
from matchbox.merge import UNSET
from matchbox.outside import assignments
from matchbox.values.base import PerExample, find

WHOLE = object()  # The key for all of a container's items.
EVERYONE = -1
NUMBERS = (int, float)
_ATOMS = (*NUMBERS, str, torch.device, torch.Size)
Place = tuple[int, Any]  # The id of an object, and the name of an attribute or the key of an item.


class Change:
    """The writes to one place."""

    def __init__(self, key: Any, old: Any, store: Callable[..., Any] | None) -> None:
        self.key, self.old, self.store = key, old, store  # An item has no `store`.
        self.line = user_line()
        self.lines = {self.line}
        self.writers = 0  # Sets of examples, as bits.
        self.early = 0  # Those that read it before they wrote to it.
        self.guarded = False  # Whether its writers looked at it first, as one does at a cache.
        self.constant = True  # Whether all writes were of one plain value.
        self.latest: Any = UNSET
        self.follows_sizes = True
        self.waves: set[int] = set()  # The writers of each write.
        self.uneven = False  # Whether one write gave its examples different values.
        self.restorers = 0  # Those that put back a table from before the call.
        self.before: Any = old  # Of a global: what it held ahead of the running statement.
        self.must_be_cache = False  # A global that only some examples assign can be nothing else.

    def is_sum(self) -> bool:
        """Whether it may have been added to."""
        name = self.key if self.store else ""
        return any(assignments.adds_to_itself(line, name) is not False for line in self.lines)

    def is_undone(self, owner: Any) -> bool:
        old, new = self.old, self.get(owner)
        return new is old or (type(new) is type(old) and type(new) in _ATOMS and new == old)

    def get(self, owner: Any) -> Any:
        return owner if self.key is WHOLE else held(owner, self.key, self.store)

    def put(self, owner: Any, value: Any) -> None:
        if self.key is WHOLE:
            owner.clear()
            (owner.update if isinstance(owner, dict) else owner.extend)(value)
        elif value is not UNSET:
            (self.store or type(owner).__setitem__)(owner, self.key, value)
        else:
            (delattr if self.store else type(owner).__delitem__)(owner, self.key)


def held(owner: Any, key: Any, store: Any) -> Any:
    """What is in a place, or UNSET."""
    if store is not None:
        return getattr(owner, key, UNSET)
    if isinstance(owner, dict):
        return dict.get(owner, key, UNSET)
    return owner[key] if -len(owner) <= key < len(owner) else UNSET


def follows(owner: Any, key: Any, store: Any) -> bool:
    """Whether this is a place that can be read again and put back, with no code being run."""
    if store is None:
        by_key = isinstance(owner, dict) and find(key) is None
        usual = by_key or (type(key) is int and isinstance(owner, (list, deque)))
        return usual and not hasattr(owner, "_held")  # Those that a call has made have it.
    computed = isinstance(getattr(type(owner), key, None), property)
    return not computed and not isinstance(owner, (Tensor, PerExample))


def place_of(owner: Any, key: Any) -> Place:
    behind = type(key) is int and key < 0 and isinstance(owner, (list, deque))
    return id(owner), key + len(owner) if behind else key
