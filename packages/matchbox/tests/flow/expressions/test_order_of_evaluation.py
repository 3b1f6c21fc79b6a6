"""When items are read, clean-up code runs and variables have a value."""

import contextlib
import functools
import math
import threading
import types

import pytest
import torch

import matchbox
from matchbox import BatchError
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


def noting(log, count):
    try:
        for i in range(count):
            log.append(i)
            yield i
    finally:
        log.append(("closed", i))


@program
def a_finally_runs_where_each_example_stops(x):
    log = []
    for i in noting(log, 4):
        if i == x.size(1):
            break
    log.append("after")
    log.append(any(i > x.size(1) for i in noting(log, 3)))
    log.append(next(noting(log, x.size(1))))
    kept = noting(log, 2)
    next(kept)
    if long(x):
        kept.close()
    return tuple(log)


@program
def a_finally_runs_before_a_handler_or_a_caller_goes_on(x):
    log = []

    def search():
        for _, i in enumerate(noting(log, 5)):
            if i == x.size(1):
                return i

    log.append(search())
    for limit in (x.size(1), 0):
        try:
            for i in noting(log, 5):
                if i == limit:
                    raise KeyError
        except KeyError:
            log.append("caught")
    return log


@program
def a_finally_assigns_a_variable(x):
    total = 0

    def steps():
        nonlocal total
        try:
            yield from range(4)
        finally:
            total *= 10

    for i in steps():
        total += 1
        if i == x.size(1):
            break
    return total


STACK, OPTIONS, LOCK = [], types.SimpleNamespace(scale=1), threading.Lock()


def scaled():
    OPTIONS.scale = 2
    try:
        yield from range(4)
    finally:
        OPTIONS.scale = 1


def stacked():
    with LOCK:
        STACK.append(3)
        OPTIONS.scale = 5
        try:
            yield from range(4)
        finally:
            STACK.pop()
            OPTIONS.scale = 1


@program
def a_finally_restores_what_is_outside(x):
    for steps in (scaled, stacked):
        for i in steps():
            x = x * OPTIONS.scale + len(STACK)
            if i == x.size(1):
                break
        x = x * OPTIONS.scale + len(STACK)
    return x


def test_a_generator_cannot_hold_a_mode_for_those_that_have_left_it(x):
    def steps(log):
        with torch.no_grad():
            for i in range(9):
                log.append(i)
                yield i

    @matchbox.batch
    def f(x):
        for i in steps([]):
            if i == x.size(1):
                break

    with pytest.raises(matchbox.BatchError, match="grad mode"):
        f(x)
    assert torch.is_grad_enabled()


@pytest.mark.parametrize("count", [4, 9])
def test_one_clean_up_for_examples_that_stop_apart_is_refused(x, count):
    def steps(log):
        with LOCK:
            yield from noting(log, count)

    @matchbox.batch
    def f(x, limit):
        log = []
        for i in steps(log):
            if i == limit:
                break
        return log

    assert_matches_loop(f, x, 2)
    with pytest.raises(
        BatchError, match=r"test_order_of_evaluation.py:\d+: The examples stop at different"
    ):
        f(x, x.size(1))
    assert not LOCK.locked()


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
