"""The builtins that make or advance an iterator, and `itertools`."""

import inspect
import itertools
from collections.abc import Iterable, Sized
from functools import partial
from typing import Any

import numpy as np

from matchbox import upcalls
from matchbox.flow.calls.generators import iterate_separately
from matchbox.flow.calls.native import check_unshared
from matchbox.flow.calls.tables import IN_C
from matchbox.flow.containers.iterators import (
    Chained,
    Counting,
    Mapped,
    Reversed,
    SharedIterator,
    UserIterator,
    Zipped,
    needs_stream,
    stream,
    to_list,
)
from matchbox.flow.containers.local import DictView, LocalContainer
from matchbox.flow.expressions.conditions import passing
from matchbox.flow.per_group import active
from matchbox.flow.user_code import users_method
from matchbox.masked import MaskedBatch
from matchbox.merge import merge
from matchbox.state.raising import go_on, raise_in
from matchbox.values import columns
from matchbox.values.base import PerExample, differs, find
from matchbox.values.columns import DECLINED
from matchbox.values.lists import LocalList, UnevenList, from_lists
from matchbox.values.number import Number, as_size, compute

_CALL_BACK = {itertools.accumulate, itertools.dropwhile, itertools.filterfalse, itertools.groupby}
_CALL_BACK |= {itertools.starmap, itertools.takewhile}


@IN_C.instead_of(range)
def _range(*bounds: Any) -> Any:
    if not any(isinstance(bound, PerExample) for bound in bounds):
        return range(*bounds)
    lanes = active()
    numbers: list[Any] = [x.item() if isinstance(x, MaskedBatch) else x for x in bounds]
    numbers = [x._here() if isinstance(x, Number) else x for x in numbers]
    if find(numbers) is None:
        return range(*numbers)
    if (
        lanes.cohort.fork is not None
        and len(numbers) > 1
        and find([numbers[0], *numbers[2:]]) is not None
    ):
        ranges = columns.results(range, numbers, lanes)  # No place has one item for all examples.
        if ranges is not DECLINED and sum(map(len, ranges)) < 2**20:
            return from_lists(
                dict(zip(lanes.ids.tolist(), map(list, ranges), strict=True)), lanes
            )._as(range)
    lengths = np.broadcast_to(as_size(compute(lambda *b: len(range(*b)), *numbers)), lanes.count)
    start, _, step = [0, *numbers, 1] if len(numbers) == 1 else [*numbers, 1][:3]
    ends, entries = {0, *lengths.tolist()}, []
    for index in range(lengths.max()):
        if index in ends:
            part = lanes.where(lengths > index)
        entries.append((part, start + index * step))
    return UnevenList(entries, lanes)._as(range)


@IN_C.instead_of(zip)
def _zip(*iterables: Any, strict: bool = False) -> Any:
    if any(map(needs_stream, iterables)):
        return Zipped(*iterables, strict=strict).shown_as(zip)
    return SharedIterator(zip(*iterables, strict=strict))


@IN_C.instead_of(enumerate)
def _enumerate(iterable: Any, start: Any = 0) -> Any:
    if not needs_stream(iterable) and type(start) is int:
        return SharedIterator(enumerate(iterable, start))
    return Zipped(Counting(start), iterable).shown_as(enumerate)


@IN_C.instead_of(reversed)
def _reversed(iterable: Any) -> Any:
    if isinstance(iterable, MaskedBatch):
        return iterable.flip(0)
    may_differ = isinstance(iterable, (PerExample, DictView, LocalList, LocalContainer))
    if not may_differ or isinstance(iterable, set):
        return SharedIterator(reversed(iterable))
    return Reversed(iterable if isinstance(iterable, list) else to_list(iterable))


@IN_C.instead_of(iter)
def _iter(iterable: Any, *sentinel: Any) -> Any:
    known = isinstance(iterable, Sized) or needs_stream(iterable)
    own_iterator = hasattr(iterable, "__next__")
    return stream(iterable) if known and not sentinel and not own_iterator else DECLINED


@IN_C.instead_of(next)
def _next(items: Any, *default: Any) -> Any:
    if not hasattr(items, "__next__"):
        return DECLINED
    if method := users_method(items, "__next__"):
        if not default:
            return upcalls.call(method, items)
        items = UserIterator(items)
    if not needs_stream(items):
        return DECLINED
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


@IN_C.instead_of(map)
def _map(func: Any, *iterables: Any, **options: Any) -> Any:
    if len(iterables) == 1 and not options:
        return Mapped(stream(iterables[0]), partial(upcalls.call, func), code=func).shown_as(map)
    rows = Zipped(*iterables, **options)
    return Mapped(rows, lambda row: upcalls.call(func, *row), code=func).shown_as(map)


@IN_C.instead_of(filter)
def _filter(func: Any, iterable: Any) -> Any:
    def sift(item: Any) -> Any:
        kept = passing(item if func is None else upcalls.call(func, item))
        return [(kept, item)] if kept else []

    return Mapped(stream(iterable), sift, sifts=True).shown_as(filter)


@IN_C.module("itertools.", when=inspect.isclass)
def _itertools(func: Any, /, *args: Any, **kwargs: Any) -> Any:
    values = (*args, *kwargs.values())
    calls_back = func in _CALL_BACK and any(map(_is_function, values))
    if not calls_back and not differs(values) and not any(map(needs_stream, values)):
        return SharedIterator(func(*args, **kwargs))

    def rewritten(value: Any) -> Any:
        return partial(upcalls.call, value) if calls_back and _is_function(value) else value

    named = {name: rewritten(value) for name, value in kwargs.items()}
    return iterate_separately(func, tuple(map(rewritten, args)), named)


def _is_function(value: Any) -> bool:
    return callable(value) and not isinstance(value, (PerExample, Iterable))


IN_C.function(next)(check_unshared)
IN_C.instead_of(itertools.chain)(lambda *iterables: Chained(stream(iterables)))
IN_C.instead_of(itertools.chain.from_iterable)(lambda iterables: Chained(stream(iterables)))
