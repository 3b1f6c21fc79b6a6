"""The values that stand for each example's own have its type and its identity."""

import collections
import numbers
import types
import weakref

import pytest
import torch
from torch import nn

import matchbox
from matchbox.testing import assert_matches_loop

PROGRAMS = []
FIRST, SECOND = nn.Parameter(torch.ones(4)), torch.zeros(4)
SCALES = {FIRST: 2, SECOND: 3}
State = collections.namedtuple("State", "h steps")


def program(function):
    PROGRAMS.append(function)
    return function


def long(x):
    return x.size(1) > 2


@program
def classes(x):
    n = x.size(1)
    values = n, n / 2, n > 2, x, x.shape, x.unbind(1), [0], {n: 1}, {1: n}, "a" if long(x) else 0.5
    return [value.__class__.__name__ for value in values], n.__class__(2.5)


@program
def classes_of_iterators(x):
    def steps(n):
        yield from range(n)

    values = (i for i in range(3)), steps(2), steps(x.size(1)), zip(x, x, strict=True), map(id, x)
    names = [type(value).__name__ for value in (*values, enumerate(x), {x.size(1): 0}.keys())]
    return names, [isinstance(value, types.GeneratorType) for value in values]


@program
def a_parameter_for_some_examples(x):
    weight = FIRST if long(x) else SECOND
    return isinstance(weight, nn.Parameter), type(weight).__name__, isinstance(weight, torch.Tensor)


@program
def the_same_tensor_for_some_examples(x):
    first = x[:, 0]
    y = x if long(x) else -x
    z = y if x.size(1) < 5 else first
    other = first if x.size(1) != 4 else x[:, 0]
    weight = FIRST if long(x) else SECOND
    found = y is x, x is not z, z is y, z is first, other is first, other is z, weight is FIRST
    return found, id(y) == id(x), id(z) == id(other), y in [x] if long(x) else None


@program
def the_same_tuple_for_some_examples(x):
    start = state = State(x[:, 0], 0)
    equal = State(*start)
    for step in x.unbind(1)[2:]:
        previous, state = state, State(state.h + step, state.steps + 1)
    nested = (state, 1) if x.size(1) != 4 else (start, 2)
    found = state is start, start is not state, state is equal, id(state) == id(start)
    return found, nested[0] is start, nested[0] is state, long(x) and previous is start


@program
def a_dead_tuple_keeps_no_view_alive(x):
    y = x * 1
    pair = (y[:, 0], 0) if long(x) else (y[:, -1], 1)
    first = pair[0] * 1
    del pair
    y += 1
    return y, first


@program
def tensors_as_keys(x):
    a, b = x[:, 0], -x
    key = a if long(x) else a + 1
    table = {a: 1, b: 2, (a, 0): 3}
    found = [key in table, table.get(key), table.get((key, 0)), (key, 1) in table]
    table[key] = 5
    found += [table[a], len(table), table.pop(key), a in table]
    counts = collections.defaultdict(int)
    for tensor in (key, a, key):
        counts[tensor] += 1
    return found, counts[a], SCALES[FIRST if long(x) else SECOND]


@program
def tensors_as_members(x):
    a, b = x * 1, -x
    key = a if long(x) else b if x.size(1) == 1 else x
    seen = {a}
    found = [key in seen, len(seen | {key}), len(seen & {key}), seen == {key}, seen.issubset([key])]
    seen.add(key)
    seen.discard(b)
    sizes = len({a, b, key}), len({a: 0, key: 1}), len(frozenset([key, a])), len(seen)
    return found, sizes, collections.Counter([key, a, a])[a], {key: 1} == {a: 1}


@pytest.mark.parametrize("function", PROGRAMS)
def test_matches_the_loop(x, function):
    assert_matches_loop(matchbox.batch(function), x)


def test_a_size_is_a_number_without_the_decorator(x):
    def kinds(x):
        n = x.size(1)
        found = [isinstance(n, int), isinstance(n / 2, numbers.Real), isinstance(n, float)]
        return found, isinstance(x.shape, torch.Size), n.__class__ is int

    assert_matches_loop(kinds, x)


def test_joined_tuples_do_not_pile_up(make):
    @matchbox.batch
    def f(x):
        state, refs = (x[:, 0], 0), []
        for step in x.unbind(1):
            state = (state[0] + 1, 0) if step.sum() > 0 else (state[0] - 1, 1)
            refs.append(weakref.ref(state[0]))
        return sum(ref() is not None for ref in refs)

    with torch.no_grad():
        assert f(make((40,) * 8, 2)) < 5
