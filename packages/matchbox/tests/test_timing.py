"""When items are read, clean-up code runs and variables have a value."""

import contextlib
import functools
import math

import pytest

import matchbox
from matchbox.testing import assert_matches_loop

PROGRAMS = []


def program(function):
    PROGRAMS.append(function)
    return function


def long(x):
    return x.size(1) > 2


@program
def a_sum_of_one_tensor_that_changes(x):
    running = x.new_zeros(1, 4)
    return sum(running.add_(step) for step in x.unbind(1) if step.sum() > -1)


@program
def a_sum_of_one_list_that_grows(x):
    seen = []
    return sum((seen.append(i) or seen for i in range(x.size(1))), []), sum([], 3)  # noqa: RUF017


@program
def nested_and_filtered_folds(x):
    steps = x.unbind(1)
    pairs = sum(a * b for a in steps if a.sum() > 0 for b in steps if b.max() > 0.5)
    later = functools.reduce(lambda a, b: 2 * a - b, (i for i in range(x.size(1)) if i != 1))
    return pairs, later, math.prod(i for i in range(1, x.size(1)) if i != 2)


@program
def a_key_sees_the_state_of_its_item(x):
    score = 0

    def visit(i):
        nonlocal score
        score = x[:, i].sum()
        return i

    best = max((visit(i) for i in range(x.size(1))), key=lambda _: score)
    return best, min(map(visit, range(x.size(1))), key=lambda i: (score > 0, -i))


@program
def an_extreme_of_tensors_that_change(x):
    sums = [x.new_zeros(()), x.new_zeros(())]
    return max(sums[i % 2].add_(step.sum()) for i, step in enumerate(x.unbind(1))) * 1


@program
def an_extreme_of_nothing(x):
    first = max((i for i in range(x.size(1)) if i > 2), default=None)
    try:
        return first, min(f"{9 - i}" for i in range(x.size(1)) if i > 1)
    except ValueError:
        return first


@program
def an_error_stops_a_fold_at_its_item(x):
    read = []
    try:
        sum(read.append(i) or ("text" if i == 2 else i) for i in range(x.size(1)))
    except TypeError:
        read.append("failed")
    try:
        max(read.append(i) or ("text" if i == 3 else i) for i in range(x.size(1)))
    except TypeError:
        read.append("failed")
    return read


@program
def a_function_with_a_builtins_name(x):
    def sorted(items):
        return next(items)

    read = []
    return sorted(read.append(i) or i for i in range(x.size(1))), read


@program
def an_exit_assigns_for_examples_that_jumped(x):
    total = 0

    class Toll:
        def __enter__(self):
            pass

        def __exit__(self, *error):
            nonlocal total
            total += 10

    @contextlib.contextmanager
    def doubling():
        nonlocal total
        yield
        total *= 2

    for i in range(5):
        with Toll(), doubling():
            total += 1
            if i == x.size(1):
                break
            if i == 1 and long(x):
                continue
            if i == 4:
                return total
            total += 2
    return total


@program
def listed_variables(x):
    if long(x):
        y = 1
    if x.size(1) > 9:
        z = 2
    return "y" in locals(), sorted(vars()), dir(), locals().get("y", 0), locals().get("z", 0)


@program
def an_unbound_variable_in_eval(x):
    if x.size(1) > 9:
        z = 2  # noqa: F841
    try:
        return eval("z is None")
    except NameError:
        return eval("x + 1")


@program
def a_closure_passes_on_an_unbound_variable(x):
    def pair():
        return [y, 1]

    def never():
        return (z, 2)

    if long(x):
        y = x
    if x.size(1) > 9:
        z = 0
    found = []
    for closure in (pair, never, lambda: y is None):
        try:
            closure()
            found.append("bound")
        except NameError as error:
            found.append(type(error).__name__)
    return found


@pytest.mark.parametrize("function", PROGRAMS)
def test_matches_the_loop(x, function):
    assert_matches_loop(matchbox.batch(function), x)
