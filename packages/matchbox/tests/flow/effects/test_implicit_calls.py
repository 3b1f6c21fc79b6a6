"""Code that Python runs without a call, and variables and iterators that examples may not share."""

import array
import contextlib
import enum
import functools
import json
import operator
import queue
import statistics
import sys
from collections import UserDict
from dataclasses import InitVar, dataclass, field

import pytest
import torch
from torch import nn

import matchbox
from matchbox import BatchError
from matchbox.testing import assert_matches_loop

PROGRAMS = []


def program(function):
    PROGRAMS.append(function)
    return function


def long(x):
    return x.size(1) > 2


class Meter:
    def __init__(self, count=0):
        self.count = count

    def __enter__(self):
        self.count += 1

    def __exit__(self, *error):
        self.count += 10

    def __iadd__(self, amount):
        self.count += amount
        return self

    @property
    def ticket(self):
        self.count += 1
        return self.count

    @property
    def clipped(self):
        return 4 if self.count > 4 else self.count

    @clipped.setter
    def clipped(self, count):
        self.count = count if count < 5 else 5


@program
def a_manager_in_a_branch_and_around_a_jump(x):
    meter = Meter()
    if long(x):
        with meter:
            pass
    for i in range(4):
        with meter:
            if i >= x.size(1):
                break
    return meter.count


@contextlib.contextmanager
def logged(log, meter):
    meter.count += 1
    yield
    log.append("out")


@program
def a_generator_as_a_manager(x):
    log, meter = [], Meter()

    def inner():
        with logged(log, meter):
            if x.size(1) > 4:
                return
            log.append("in")

    if long(x):
        inner()
    return log, meter.count


@program
def a_generator_that_assigns(x):
    meter, steps = Meter(), 0

    def ticks():
        nonlocal steps
        while True:
            meter.count += 2
            steps += 1
            yield

    for _ in zip(range(x.size(1)), ticks(), strict=False):
        pass
    return meter.count, steps


@program
def properties(x):
    meter = Meter(x.size(1))
    first = meter.ticket if long(x) else meter.clipped
    if x.size(1) != 4:
        meter.clipped += 2
    return first, getattr(meter, "ticket", 0) if long(x) else 0, meter.count


@program
def in_place_operators(x):
    meter, numbers = Meter(), json.loads("[1]")
    same = numbers
    numbers += [2]
    operator.iadd(numbers, [3])
    if long(x):
        meter += 2
    shape = x.shape[:1]
    shape += (x.size(1),)
    return meter.count, same, tuple(shape)


@program
def setattr_by_its_other_names(x):
    meter = Meter()
    if long(x):
        object.__setattr__(meter, "count", 1)
    if x.size(1) > 4:
        meter.__setattr__("count", 2)
    return meter.count


class Countdown:
    def __init__(self, left):
        self.left = left

    def __iter__(self):
        return self

    def __next__(self):
        if not self.left:
            raise StopIteration
        if self.left == 4:
            raise KeyError
        self.left -= 1
        return self.left


@program
def an_iterator_class(x):
    steps, seen = Countdown(x.size(1)), []
    try:
        for step in steps:
            seen.append(step)
            if step == 2:
                break
    except KeyError:
        return seen
    return seen, steps.left, next(steps, None), list(steps)


@program
def plain_iterators_read_in_a_branch(x):
    pairs, backwards, rows = enumerate("abc"), reversed((1, 2)), iter(torch.arange(3))
    zipped = zip("ab", "cd", strict=True)
    if long(x):
        list(pairs), sum(backwards), [row + 1 for row in rows], next(zipped)
    return list(pairs), list(backwards), list(rows), list(zipped)


@program
def unbound_variables(x):
    found = []
    if long(x):
        y, z = x, 1
    if x.size(1) > 4:
        del z
    try:
        found.append(y is None)
        found.append(z)
        del z
        del z
    except NameError:
        found.append("unbound")
    return found


@program
def the_name_of_an_error_is_a_variable(x):
    e = 6 if long(x) else 5
    if x.size(1) > 4:
        e = 7
    try:
        1 / (x.size(1) - 3)
    except ZeroDivisionError as e:
        return type(e).__name__
    return e


@program
def the_error_being_handled(x):
    try:
        raise KeyError("long" if long(x) else "short")
    except KeyError:
        return sys.exc_info()[1].args


@program
def default_arguments(x):
    y = x if long(x) else None

    def count(seen=[], *, missing=y is None):  # noqa: B006
        seen.append(0)
        return len(seen), missing

    if long(x):
        count()
    return count(), (lambda k=1 if long(x) else 2: k)()  # noqa: B008


@program
def a_starred_loop_target(x):
    for first, *rest in [list(range(x.size(1)))]:
        return first, rest


@dataclass(frozen=True)
class Span:
    length: int
    limit: InitVar[int]
    notes: list = field(default_factory=list)

    def __post_init__(self, limit):
        if self.length > limit:
            self.notes.append("long")
            object.__setattr__(self, "length", limit)


class Parity(enum.Enum):
    EVEN, ODD = 0, 1


@program
def constructors(x):
    span = Span(x.size(1), 3)
    return span.length, span.notes, Parity(x.size(1) % 2).name


@functools.singledispatch
def describe(value):
    return "other"


@describe.register
def _(value: int):
    return "long" if value > 2 else "short"


@program
def library_functions_of_numbers(x):
    n = x.size(1)
    kind = type(n if long(x) else 0.5).__name__
    return describe(n), describe(x), statistics.median([2, 4, n]), json.dumps({"n": n}), kind


@program
def a_cached_closure(x):
    calls = []

    @functools.cache
    def prefix(i):
        calls.append(i)
        return x[:, i] if i == 0 else prefix(i - 1).tanh() + x[:, i]

    return prefix(x.size(1) - 1) + prefix(0), calls


@pytest.mark.parametrize("function", PROGRAMS)
def test_matches_the_loop(x, function):
    assert_matches_loop(matchbox.batch(function), x)


@pytest.mark.parametrize(
    ("create", "change"),
    [
        (queue.Queue, lambda items: items.put(1)),
        (lambda: array.array("i"), lambda items: items.append(1)),
        (nn.ModuleList, lambda items: items.append(nn.ReLU())),
        (UserDict, lambda items: items.update(a=1)),
        (contextlib.ExitStack, lambda stack: stack.callback(print)),
        (list, lambda _: torch.set_grad_enabled(False)),
    ],
)
def test_a_change_that_all_would_see_is_refused(x, create, change):
    @matchbox.batch
    def f(x):
        shared = create()
        if long(x):
            change(shared)

    with pytest.raises(BatchError, match=r"test_implicit_calls.py:\d+: .*all of them share it"):
        f(x)
    assert torch.is_grad_enabled()


def test_a_second_manager_that_differs_is_refused(x):
    @matchbox.batch
    def f(x):
        with torch.enable_grad(), torch.no_grad() if long(x) else contextlib.nullcontext():
            return x + 1

    with pytest.raises(BatchError, match="with statement of its own"):
        f(x)


def test_an_exit_that_raises_for_some_is_refused(x):
    class Strict(Meter):
        def __exit__(self, *error):
            assert self.count < 5

    @matchbox.batch
    def f(x):
        try:
            with Strict(x.size(1)):
                if long(x):
                    return 0
        except AssertionError:
            return 1

    with pytest.raises(BatchError, match="only some may have raised"):
        f(x)


def test_an_example_may_change_what_each_gave_it(x):
    @matchbox.batch
    def f(x, meter, notes):
        meter.count += x.size(1)
        if long(x):
            notes["seen"].append(1)
            notes["length"] = x.size(1)

    def arguments():
        return [Meter(i) for i in range(6)], [{"seen": []} for _ in range(6)]

    actual, expected = arguments(), arguments()
    f(x, *map(matchbox.each, actual))
    for own in zip(x.examples(), *expected, strict=True):
        f(*own)
    assert [vars(meter) for meter in actual[0]] == [vars(meter) for meter in expected[0]]
    assert actual[1] == expected[1]

    shared = matchbox.each([{"seen": []}] * 6)
    with pytest.raises(BatchError, match="all of them share it"):
        f(x, Meter(), shared)


def test_a_cache_in_a_property_serves_later_batches(x, make):
    class Table:
        values = None

        @property
        def ones(self):
            if self.values is None:
                self.values = torch.ones(4)
            return self.values

    table = Table()
    f = matchbox.batch(lambda x: x + table.ones if long(x) else x)
    f(x)
    assert_matches_loop(f, make((1, 5), 4))


SCOPES, SQUARES, DEPTH = [], {}, 0


class Scope:
    def __init__(self, x):
        self.x = x
        SQUARES.setdefault(3, 9)

    def __enter__(self):
        global DEPTH
        DEPTH += 1
        SCOPES.append("inner")

    def __exit__(self, *error):
        global DEPTH
        DEPTH -= 1
        SCOPES.pop()


def test_managers_and_constructors_may_keep_books_outside_the_call(x):
    @matchbox.batch
    def f(x):
        if x.size(1) > 2:
            with Scope(x):
                x = x * len(SCOPES) * DEPTH * SQUARES[3]
        return x, len(SCOPES), DEPTH

    assert_matches_loop(f, x, strict=True)
