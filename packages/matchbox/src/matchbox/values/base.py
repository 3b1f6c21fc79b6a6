"""What all per-example values have in common, and how to find them in arguments."""

import copy
import sys
import types
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import torch

from matchbox import upcalls
from matchbox.errors import RUN_ALONE, is_library, refusal
from matchbox.state.lanes import ACTIVE, Lanes

_CONSTANTS = frozenset({int, type(None), type(...), torch.Size})
_FLAT = frozenset(
    {int, float, bool, str, type(None), torch.Tensor, torch.nn.Parameter, torch.dtype}
)
_NOT_DATA = sys.stdlib_module_names | {"matchbox", "torch", "numpy"}


class PerExample:
    """A value that each example has its own version of."""

    __slots__ = ()

    @property
    def _lanes(self) -> Lanes:
        """The examples that have a value."""
        raise NotImplementedError

    def _narrow(self, lanes: Lanes) -> Any:
        """The value for fewer examples. Raises if it lacks one of them."""
        raise NotImplementedError

    def _unpack(self) -> list[Any]:
        """The value of each example held."""
        raise NotImplementedError

    def _here(self) -> Any:
        """The value for the examples that are running."""
        lanes = ACTIVE.get()
        return self if lanes is None else self._narrow(lanes)

    def examples(self) -> list[Any]:
        """Return each example's own value, as a loop over the examples would have it."""
        lanes = ACTIVE.get()
        if lanes is None:
            lanes = self._lanes.everyone()
        values = unpack(self, lanes)
        if isinstance(self, torch.Tensor):
            return values
        return list(map(own_fields, values, lanes.singles()))

    def _examples(self, lanes: Lanes) -> list[Any]:
        """The value of each of `lanes`, once it is narrowed to them."""
        return self._unpack()


def _shown_class(value: Any) -> Any:
    """What `isinstance` falls back on: for the user's code, the class that each example has."""
    frame = sys._getframe(1)
    if frame.f_code.co_name == "__instancecheck__":  # Of an abstract base class.
        frame = frame.f_back or frame
    if is_library(frame.f_code.co_filename):
        return type(value)
    # Outside a call, a pretty-printer that took it for a list or a string would try to read it.
    readable = issubclass(type(value), (tuple, torch.Tensor)) or ACTIVE.get() is not None
    return value._kind if readable else type(value)


SHOWN_CLASS: Any = property(_shown_class)


class PerExampleTensor(PerExample, torch.Tensor):
    """A per-example value that PyTorch's argument parser accepts and hands back to us."""

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        return upcalls.dispatch(func, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        raise refusal(
            f"PyTorch read a per-example value directly, in {func}, where matchbox cannot step "
            f"in. Decorate this function with @matchbox.batch. {RUN_ALONE}"
        )


def rebuild(like: Any, items: list[Any]) -> Any:
    """A tuple or list of the same kind as `like`."""
    if isinstance(like, list):
        return items
    if hasattr(like, "numel") and all(type(item) is int for item in items):
        return torch.Size(items)
    if hasattr(like, "_make"):
        return like._make(items)
    return type(like)(items) if hasattr(like, "n_fields") else tuple(items)


def leaves(value: Any) -> Iterator[Any]:
    """Everything inside nested tuples, lists, dicts and slices."""
    if isinstance(value, PerExample):
        yield value
    elif isinstance(value, (tuple, list)):
        for item in value:
            if type(item) in _FLAT:
                yield item
            else:
                yield from leaves(item)
    elif isinstance(value, dict):
        for item in value.values():
            yield from leaves(item)
    elif type(value) is slice:
        yield from (value.start, value.stop, value.step)
    else:
        yield value


def is_constant(value: Any) -> bool:
    """A quick test for the usual sizes and keys, which hold no tensor and cannot change."""
    kind = type(value)
    if kind is tuple:
        return _CONSTANTS.issuperset(map(type, value)) or all(map(is_constant, value))
    if kind is slice:
        return _CONSTANTS.issuperset((type(value.start), type(value.stop), type(value.step)))
    return kind in _CONSTANTS


def find(value: Any) -> PerExample | None:
    """The first per-example value in a nest of arguments."""
    if isinstance(value, PerExample):
        return value
    if isinstance(value, dict):
        value = value.values()
    elif type(value) is slice:
        value = value.start, value.stop, value.step
    elif not isinstance(value, (tuple, list)):
        return None
    for item in value:
        if type(item) not in _FLAT and (found := find(item)) is not None:
            return found
    return None


def substitute(value: Any, change: Callable[[Any], Any]) -> Any:
    """Apply `change` to each per-example value in a nest. Other nests are kept, not copied."""
    if isinstance(value, PerExample):
        return change(value)
    if isinstance(value, (tuple, list)):
        items = [substitute(item, change) for item in value]
        same = all(new is old for new, old in zip(items, value, strict=True))
        return value if same else rebuild(value, items)
    if isinstance(value, dict) and find(value) is not None:
        return {key: substitute(item, change) for key, item in value.items()}
    if type(value) is slice:
        return slice(*substitute((value.start, value.stop, value.step), change))
    return value


def narrow(value: Any, lanes: Lanes) -> Any:
    if isinstance(value, PerExample):
        return value._narrow(lanes)
    return substitute(value, lambda leaf: leaf._narrow(lanes))


def unpack(value: Any, lanes: Lanes) -> list[Any]:
    """The nest as each of `lanes` sees it."""
    if isinstance(value, PerExample):
        value = value._narrow(lanes)
        if isinstance(value, PerExample):
            return value._examples(lanes)
    columns = {id(x): unpack(x, lanes) for x in leaves(value) if isinstance(x, PerExample)}
    if not columns:
        return [value] * lanes.count
    is_flat = isinstance(value, list) or type(value) is tuple
    if is_flat and all(id(x) in columns or type(x) in (int, float) for x in value):
        rows = zip(*[columns.get(id(x)) or [x] * lanes.count for x in value], strict=True)
        return list(map(list, rows) if isinstance(value, list) else rows)
    return [pick(value, columns, index) for index in range(lanes.count)]


def fields_of(value: Any) -> dict[str, Any] | None:
    """The attributes of an object that holds data, such as a dataclass."""
    kind = type(value)
    if kind is not types.SimpleNamespace and (
        kind.__module__.partition(".")[0] in _NOT_DATA
        or isinstance(value, (type, torch.nn.Module, torch.Tensor))
    ):
        return None
    return getattr(value, "__dict__", None)


def contents(value: Any) -> Iterator[Any]:
    """A value and all that it holds, even inside objects and deques, but not inside modules."""
    seen, waiting = set(), [value]
    while waiting:
        if id(value := waiting.pop()) in seen:
            continue
        seen.add(id(value))
        yield value
        if isinstance(value, PerExample):
            continue
        if isinstance(value, (tuple, list, deque, dict)):
            waiting += value.values() if isinstance(value, dict) else value
        elif type(value) is slice:
            waiting += leaves(value)
        else:
            waiting += (fields_of(value) or {}).values()


def differs(value: Any) -> bool:
    """Whether a per-example value is among the `contents`."""
    return type(value) not in _FLAT and any(isinstance(x, PerExample) for x in contents(value))


def own_fields(value: Any, lane: Lanes, copies: dict[int, Any] | None = None) -> Any:
    """One example's nest, with a copy of each object in it that holds all examples' values."""
    copies = {} if copies is None else copies
    if id(value) in copies or not differs(value):
        return copies.get(id(value), value)
    if isinstance(value, PerExample):
        return own_fields(unpack(value, lane)[0], lane, copies) if lane & value._lanes else value
    if isinstance(value, (tuple, list)):
        return rebuild(value, [own_fields(item, lane, copies) for item in value])
    if isinstance(value, dict):
        return {key: own_fields(item, lane, copies) for key, item in value.items()}
    if isinstance(value, deque):
        return deque((own_fields(item, lane, copies) for item in value), value.maxlen)
    result = copies[id(value)] = copy.copy(value)
    for name, item in vars(value).items():
        if isinstance(item, PerExample) and not lane & item._lanes:
            del vars(result)[name]  # Only other examples set it.
        else:
            vars(result)[name] = own_fields(item, lane, copies)
    return result


def pick(value: Any, columns: dict[int, list[Any]], index: int) -> Any:
    return substitute(value, lambda leaf: columns[id(leaf)][index])


def lanes_for(value: Any) -> Lanes:
    """The examples that an op on these arguments applies to."""
    lanes = ACTIVE.get()
    if lanes is not None:
        return lanes
    # Never the intersection: an operand that lacks an example must raise, not drop it.
    held = [leaf._lanes for leaf in leaves(value) if isinstance(leaf, PerExample)]
    return held[0].everyone()
