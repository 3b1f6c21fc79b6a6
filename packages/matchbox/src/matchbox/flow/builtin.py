"""Python's built-in functions on per-example values. Each may decline with `NotImplemented`."""

import functools
import itertools
import operator
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from matchbox.flow.expressions import choose, negate
from matchbox.flow.statements import Zipped, active, positions, zipped
from matchbox.lanes import diverged, running
from matchbox.masked import MaskedBatch
from matchbox.merge import merge
from matchbox.number import Number, Shape, as_size, compute
from matchbox.sequence import LocalList, Steps, sequence
from matchbox.values import PerExample, find


def _len(value: Any) -> Any:
    if isinstance(value, MaskedBatch) and value.dim():
        return value.size(0)
    return value._length() if isinstance(value, Steps) else NotImplemented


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
    return Steps(entries, lanes)


def _zip(*iterables: Any, strict: bool = False) -> Any:
    result = Zipped(list(zipped(iterables, active(), strict)), active())
    result.sources = [
        iterable
        if isinstance(iterable, (Steps, LocalList, range))
        else Steps([(part, row[column]) for part, row in result._entries], active())
        for column, iterable in enumerate(iterables)
    ]
    return result


def _enumerate(iterable: Any, start: Any = 0) -> Any:
    if type(start) is int:
        return _zip(range(start, sys.maxsize), iterable)
    return _zip(map(operator.add, itertools.repeat(start), itertools.count()), iterable)


def _steps(iterable: Any) -> Steps:
    return Steps(list(positions(iterable, active())), active())


def _reversed(iterable: Any) -> Any:
    if isinstance(iterable, MaskedBatch):
        return iterable.flip(0)
    return Steps(iterable._aligned(active(), reverse=True), active())


def _list(iterable: Any) -> Any:
    return sequence(list(positions(iterable, active())), active())


def _tuple(iterable: Any) -> Any:
    items = _list(iterable)
    return items._as(tuple) if isinstance(items, Steps) else tuple(items)


def _fold(combine: Callable[[Any, Any], Any], items: Steps, start: Any) -> Any:
    lanes, done = active(), []
    for part, item in items._aligned(lanes):
        if part.count != lanes.count:
            done.append((lanes - part, start))
        lanes = part
        with running(part):
            start = combine(start, item)
    return merge([*done, (lanes, start)])


def _sum(iterable: Any, start: Any = 0) -> Any:
    return _fold(operator.add, _steps(iterable), start)


def _extreme(better: Callable[[Any, Any], Any], *args: Any, **options: Any) -> Any:
    if options:
        return NotImplemented

    def pick(best: Any, item: Any) -> Any:
        return choose(better(item, best), lambda: item, lambda: best)

    items = _steps(args[0] if len(args) == 1 else args)
    return _fold(pick, items[1:], items[0])


def _decide(stop_at: bool, iterable: Any) -> Any:
    def step(known: Any, item: Any) -> Any:
        done = known if stop_at else negate(known)
        return choose(done, lambda: stop_at, lambda: negate(negate(item)))

    return _fold(step, _steps(iterable), not stop_at)


def _scalar(kind: type, value: Any, *rest: Any) -> Any:
    if isinstance(value, Steps):
        return negate(negate(value)) if kind is bool else NotImplemented
    return compute(kind, value.item() if isinstance(value, MaskedBatch) else value, *rest)


def _isinstance(value: Any, kinds: Any) -> Any:
    return issubclass(_type(value), kinds) if isinstance(value, (Number, Steps)) else NotImplemented


def _type(value: Any) -> Any:
    if isinstance(value, Number):
        return type(value._numbers[0])
    return torch.Tensor if isinstance(value, MaskedBatch) else value._kind


def _is_tensor(value: Any) -> bool:
    return isinstance(value, MaskedBatch)


def _size(sizes: Any) -> Any:
    return Shape(sizes)


# Tried when an argument is a per-example value.
DIRECT: dict[Any, Callable[..., Any]] = {
    len: _len,
    range: _range,
    zip: _zip,
    enumerate: _enumerate,
    reversed: _reversed,
    tuple: _tuple,
    isinstance: _isinstance,
    type: _type,
    torch.is_tensor: _is_tensor,
    **{kind: functools.partial(_scalar, kind) for kind in (bool, int, float)},
}
# Tried when an argument is a per-example value, or holds one.
NESTED: dict[Any, Callable[..., Any]] = {
    list: _list,
    sum: _sum,
    max: functools.partial(_extreme, operator.gt),
    min: functools.partial(_extreme, operator.lt),
    any: functools.partial(_decide, True),
    all: functools.partial(_decide, False),
    torch.Size: _size,
}


def run(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The result of a built-in that needs our help, or `NotImplemented`."""
    if func in DIRECT and any(isinstance(arg, PerExample) for arg in args):
        return DIRECT[func](*args, **kwargs)
    if func in (zip, enumerate) and diverged() and any(type(arg) is LocalList for arg in args):
        return DIRECT[func](*args, **kwargs)  # A write in the loop would make the list uneven.
    if func is isinstance and args and type(args[0]) is Shape:
        return isinstance(torch.Size(), *args[1:])
    if func in NESTED and any(isinstance(a, (PerExample, list, tuple)) for a in args):  # noqa: SIM102
        if find(args) is not None:
            return NESTED[func](*args, **kwargs)
    if func is list or func is sorted:
        return LocalList(func(*args, **kwargs))
    return NotImplemented
