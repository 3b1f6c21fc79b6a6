"""Closures made in a comprehension share its variable, which ends at each example's last item."""

# ruff: noqa: B023

import pytest

import matchbox
from matchbox.testing import assert_matches_loop


def keep(value):
    return value


def results(functions):
    return [function() for function in functions]


def read_at_different_times(x):
    functions = (lambda: i + j for i in range(3) for j in range(x.size(1)))
    first = next(functions) if x.size(1) > 2 else keep(lambda: -1)
    return first(), next(functions)(), first()


CASES = {
    "a tensor": lambda x: results([lambda: step.sum() for step in x.unbind(1)]),
    "through a call": lambda x: results([keep(lambda: i) for i in range(x.size(1))]),
    "filtered": lambda x: results([lambda: i for i in range(4) if i < x.size(1)]),
    "unpacked": lambda x: results([lambda: (i, rest) for i, *rest in enumerate(x.unbind(1))]),
    "two clauses": lambda x: results([lambda: j for i in range(3) for j in range(x.size(1) - i)]),
    "in a dict": lambda x: results({i: lambda: i for i in range(x.size(1))}.values()),
    "bound early": lambda x: results([lambda *, i=i: i for i in range(x.size(1))]),
    "named as its iterable": lambda x: results([lambda: x for x in x.unbind(1)]),
    "as a key": lambda x: [max(range(3), key=lambda k: (k + i) % 3) for i in range(x.size(1))],
    "called at once": lambda x: results(lambda: i for i in range(x.size(1))),
    "called afterwards": lambda x: results([*(keep(lambda: i) for i in range(x.size(1)))]),
    "a generator": lambda x: [list(g) for g in [(i + k for k in (1, 2)) for i in range(x.size(1))]],
    "read at different times": read_at_different_times,
}


@pytest.mark.parametrize("name", CASES)
def test_matches_the_loop(x, name):
    assert_matches_loop(matchbox.batch(CASES[name]), x)
