"""Python's built-in functions on per-example values. Each may decline with `NotImplemented`."""

import bisect
import functools
import heapq
import itertools
import math
import operator
from collections.abc import Callable, Sized
from typing import Any

import numpy as np
import torch

from matchbox import upcalls
from matchbox.flow import containers, folds, forking, implicit, lists, objects, text
from matchbox.flow.comprehensions import as_tuple
from matchbox.flow.containers import Forked, Local, View
from matchbox.flow.expressions import choose, contains, negate, passing, settle
from matchbox.flow.paths import active
from matchbox.flow.per_group import by_group, owners, users_method
from matchbox.flow.pipes import Chained, Mapped, Zipped
from matchbox.flow.streams import (
    Counting,
    Reversed,
    Shared,
    Stepped,
    Stream,
    is_followed,
    listed,
    stream,
)
from matchbox.masked import MaskedBatch
from matchbox.merge import merge
from matchbox.state.raising import go_on, raise_in
from matchbox.tracking import identity
from matchbox.values.base import PerExample, find
from matchbox.values.grouped import Grouped
from matchbox.values.lists import LocalList, UnevenList
from matchbox.values.number import Number, Shape, as_size, compute


def _len(value: Any) -> Any:
    if isinstance(value, MaskedBatch) and value.dim():
        return value.size(0)
    value = value._mapping if isinstance(value, View) else value
    if isinstance(value, (UnevenList, Forked)):
        return value._length()
    method = users_method(value, "__len__")
    return upcalls.call(method, value) if method else NotImplemented


def _range(*bounds: Any) -> Any:
    lanes = active()
    numbers: list[Any] = [x.item() if isinstance(x, MaskedBatch) else x for x in bounds]
    numbers = [x._here() if isinstance(x, Number) else x for x in numbers]
    if find(numbers) is None:
        return range(*numbers)
    lengths = np.broadcast_to(as_size(compute(lambda *b: len(range(*b)), *numbers)), lanes.count)
    start, _, step = [0, *numbers, 1] if len(numbers) == 1 else [*numbers, 1][:3]
    ends, entries = {0, *lengths.tolist()}, []
    for index in range(lengths.max()):
        if index in ends:
            part = lanes.where(lengths > index)
        entries.append((part, start + index * step))
    return UnevenList(entries, lanes)._as(range)


def _zip(*iterables: Any, strict: bool = False) -> Any:
    if any(map(is_followed, iterables)):
        return Zipped(*iterables, strict=strict)
    return Shared(zip(*iterables, strict=strict))


def _enumerate(iterable: Any, start: Any = 0) -> Any:
    if not is_followed(iterable) and type(start) is int:
        return Shared(enumerate(iterable, start))
    return Zipped(Counting(start), iterable)


def _reversed(iterable: Any) -> Any:
    if isinstance(iterable, MaskedBatch):
        return iterable.flip(0)
    if not isinstance(iterable, (PerExample, View, LocalList, Local)) or isinstance(
        iterable, (set, Stream)
    ):
        return Shared(reversed(iterable))  # type: ignore[arg-type]
    return Reversed(iterable if isinstance(iterable, list) else listed(iterable))


def _iter(iterable: Any, *sentinel: Any) -> Any:
    known = isinstance(iterable, Sized) or is_followed(iterable)
    own_iterator = hasattr(iterable, "__next__")
    return stream(iterable) if known and not sentinel and not own_iterator else NotImplemented


def _next(items: Any, *default: Any) -> Any:
    if not hasattr(items, "__next__"):
        return NotImplemented
    if method := users_method(items, "__next__"):
        if not default:
            return upcalls.call(method, items)
        items = Stepped(items)
    if not is_followed(items):
        return NotImplemented
    lanes = active()
    part, item = stream(items).pull(lanes)
    parts = [(part, item)] if part else []
    if ended := go_on(lanes) - part:
        if default:
            parts.append((ended, default[0]))
        else:
            raise_in(ended, StopIteration())
            go_on(lanes)
    return merge(parts)


def _map(func: Any, *iterables: Any, **options: Any) -> Any:
    return Mapped(Zipped(*iterables, **options), lambda row: upcalls.call(func, *row))


def _filter(func: Any, iterable: Any) -> Any:
    def sift(item: Any) -> Any:
        kept = passing(item if func is None else upcalls.call(func, item))
        return [(kept, item)] if kept else []

    return Mapped(stream(iterable), sift, sifts=True)


def _edit(func: Any, items: Any, *args: Any, **kwargs: Any) -> Any:
    """A function such as `heappush`, whose C code changes a list behind its back."""
    if not isinstance(items, (LocalList, UnevenList)):
        return NotImplemented
    if find((items, args)) is None and not owners(items):
        return NotImplemented
    return lists.edit(items, lambda mine: func(mine, *args, **kwargs))


def _scalar(kind: type, value: Any, *rest: Any) -> Any:
    if isinstance(value, (UnevenList, Forked)):
        return NotImplemented
    return compute(kind, value.item() if isinstance(value, MaskedBatch) else value, *rest)


def _bool(value: Any = False) -> Any:
    return _scalar(bool, value) if isinstance(value, MaskedBatch) else negate(negate(value))


def _isinstance(value: Any, kinds: Any) -> Any:
    if isinstance(value, MaskedBatch):
        return _of_originals(lambda x: isinstance(x, kinds), value)
    kind = _type(value)
    return NotImplemented if kind is NotImplemented else issubclass(kind, kinds)


def _type(value: Any, *rest: Any) -> Any:
    if isinstance(value, MaskedBatch):
        return _of_originals(lambda x: torch.Tensor if type(x) is MaskedBatch else type(x), value)
    if isinstance(value, (Number, Shape, UnevenList, Forked, Local, LocalList, Stream, View)):
        return value._kind
    return NotImplemented


def class_of(value: Any) -> Any:
    """`value.__class__`."""
    if type(value) is Grouped:
        return by_group(class_of, (value,), value)
    kind = _type(value)
    return value.__class__ if kind is NotImplemented else kind


def _of_originals(func: Callable[[Any], Any], value: Any) -> Any:
    """A joined value may be a parameter for some examples, or an object that has another name."""
    return merge([(part, func(x)) for part, x in identity.originals(value, active())])


def _getattr(target: Any, name: str, *default: Any) -> Any:
    if name == "__class__":
        return class_of(target)
    if not default:
        return objects.present(implicit.attribute(target, name))
    if isinstance(target, (Number, UnevenList)) and not objects.has_attribute(target, name):
        return default[0]
    value = objects.lookup(target, name)
    return choose(objects.is_present(value), lambda: value, lambda: default[0])


def _size(sizes: Any = ()) -> Any:
    sizes = as_tuple(listed(sizes))
    return Shape(sizes) if find(sizes) is not None else torch.Size(sizes)


# Tried when an argument is a per-example value.
DIRECT: dict[Any, Callable[..., Any]] = {
    range: _range,
    torch.is_tensor: lambda value: isinstance(value, MaskedBatch),
    **{kind: functools.partial(_scalar, kind) for kind in (int, float)},
}
_HEAPS = (heapq.heappush, heapq.heappop, heapq.heapify, heapq.heapreplace, heapq.heappushpop)
EDITORS = {*_HEAPS, bisect.insort_left, bisect.insort_right}
ALWAYS: dict[Any, Callable[..., Any]] = {
    len: _len,
    zip: _zip,
    enumerate: _enumerate,
    reversed: _reversed,
    iter: _iter,
    next: _next,
    map: _map,
    filter: _filter,
    bool: _bool,
    isinstance: _isinstance,
    type: _type,
    id: functools.partial(_of_originals, id),
    list: lambda iterable=(), /: listed(iterable),
    tuple: lambda iterable=(), /: (
        as_tuple(listed(iterable)) if is_followed(iterable) else NotImplemented
    ),
    sum: folds.total,
    sorted: lists.sort,
    max: functools.partial(folds.extreme, max),
    min: functools.partial(folds.extreme, min),
    any: functools.partial(settle, True),
    all: functools.partial(settle, False),
    getattr: _getattr,
    hasattr: objects.has_attribute,
    setattr: objects.set_attribute,
    delattr: objects.delete_attribute,
    operator.getitem: lambda target, key: objects.items(target)[key],
    operator.setitem: objects.set_item,
    operator.delitem: objects.delete_item,
    operator.contains: contains,
    operator.not_: negate,
    math.prod: folds.product,
    functools.reduce: folds.reduce,
    heapq.nlargest: functools.partial(folds.ranked, True),
    heapq.nsmallest: functools.partial(folds.ranked, False),
    itertools.chain.from_iterable: lambda iterables: Chained(stream(iterables)),
    torch.Size: _size,
    **{op: functools.partial(implicit.update, op) for op in implicit.UPDATES},
    **{func: functools.partial(text.convert, func) for func in (str, repr, ascii, format)},
    **{kind: functools.partial(forking.make, kind) for kind in containers.LOCAL},
    **{func: functools.partial(_edit, func) for func in EDITORS},
}


def run(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The result of a built-in that needs our help, or `NotImplemented`."""
    if func in DIRECT and any(isinstance(arg, PerExample) for arg in args):
        return DIRECT[func](*args, **kwargs)
    result = ALWAYS[func](*args, **kwargs) if func in ALWAYS else NotImplemented
    if isinstance(result, Stream) and func in (zip, enumerate, map, filter):
        result._kind = func
    return result
