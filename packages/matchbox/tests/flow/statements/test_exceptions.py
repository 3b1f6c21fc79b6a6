"""Exceptions, `finally`, `match`, `nonlocal` and `:=`, where the examples disagree."""

import contextlib
import math
from dataclasses import dataclass

import pytest
import torch
from torch import nn

import matchbox
from matchbox import BatchError
from matchbox.state.call import CALL
from matchbox.state.lanes import ACTIVE
from matchbox.testing import assert_matches_loop

PROGRAMS = []


def program(function):
    PROGRAMS.append(function)
    return function


def checked(x):
    if x.size(1) > 4:
        raise ValueError("long")
    assert x.size(1) != 2, "two"
    return x.tanh()


@program
def raise_in_a_branch(x):
    y, stage = x.sum(1), 0
    try:
        y, stage = y * 2, 1
        if x.size(1) > 2:
            raise KeyError
        y, stage = y * 3, 2
    except KeyError:
        y = -y
    else:
        stage += 10
    return y, stage


@program
def raise_in_a_callee_in_the_middle_of_an_expression(x):
    try:
        y = x.sin() * checked(x) + 1
    except ValueError as error:
        return str(error)
    except AssertionError as error:
        y = x * len(error.args[0][:3])
    return y


@program
def an_op_raises_for_some(x):
    try:
        y = x[:, 2]
        y = y + x[:, 5]
    except IndexError:
        y = x[:, 0]
    return y


@program
def an_op_raises_for_all(x):
    try:
        return x.view(7, 7)
    except RuntimeError:
        return x


@program
def numbers_and_lists_raise_for_some(x):
    results = []
    for step in range(3):
        try:
            results.append(1 / (x.size(1) - 1 - step))
            results.append(math.sqrt(3 - x.size(1)))
            results.append(x.unbind(1)[step])
            results.append({3: "three"}[x.size(1)])
        except (ZeroDivisionError, IndexError):
            continue
        except ValueError:
            break
        except KeyError:
            results.append(None)
    return results


@program
def raise_out_of_nested_loops(x):
    total, count = x.new_zeros(1, 4), 0
    try:
        for step in x.unbind(1):
            while count < 2 or checked(x[:, count:]).sum() > 9:
                count += 1
                if step.sum() > 0:
                    continue
                total = total + step
            if step[0, 0] > 1:
                raise StopIteration
            count += 1
    except (StopIteration, AssertionError):
        count += 100
    return total, count


@program
def nested_handlers_and_a_bare_raise(x):
    log = []
    try:
        try:
            x = checked(x) if x.size(1) > 1 else x
        except ValueError:
            log.append("inner")
            if x.sum() > 0:
                raise
            log.append("kept")
        finally:
            log.append("finally")
        log.append("after")
    except Exception as error:
        log.append(type(error).__name__)
    return x, log


@program
def raise_through_grad_modes_and_recursion(x):
    def descend(y, depth):
        if y.size(1) == 0:
            raise LookupError(depth)
        return y.sum() if depth == 3 else descend(y[:, 1:], depth + 1) * 2

    try:
        with torch.enable_grad():
            return descend(x, 0)
    except LookupError as error:
        return error.args[0]


@program
def jumps_through_finally(x):
    seen, y = 0, x[:, 0]
    for step in x.unbind(1):
        try:
            try:
                if step[0, 0] > 1:
                    return y, seen
                if step[0, 1] > 0.5:
                    break
                if step[0, 2] > 0:
                    continue
                y = y + step
            finally:
                seen += 1
        finally:
            if seen > 1:
                y = y * 2
        seen += 10
    return y, seen


@program
def closures_count_for_each_example(x):
    calls, best = 0, None

    def visit(step):
        nonlocal calls, best
        calls += 1
        if best is None or step.sum() > best.sum():
            best, calls = step, calls + 10

    for step in x.unbind(1):
        if step[0, 0] > -0.5:
            visit(step)
        else:
            calls -= 1
    return calls, best


@program
def a_closure_outlives_two_returns(x):
    def make():
        scale = 2

        def apply(y):
            return y * scale

        if x.size(1) > 2:
            return apply
        scale = 3
        return apply

    return make()(x)


@program
def assignment_expressions(x):
    y = last = None
    if x.size(1) > 1 and (y := x[:, 1]).sum() > 0:
        x = x + 1
    kept = [(last := step) * 2 for step in x.unbind(1) if step.sum() > 0]
    size = (n := x.size(1)) if x.sum() > 0 else (n := -1) * 2
    while (n := n - 2) > 0:
        size += n
    return x, y, kept, last, size, n


@dataclass
class Span:
    start: int
    stop: int


@program
def match_numbers(x):
    match x.size(1):
        case 1 | 2 as short:
            return x * short
        case int(n) if x.sum() > 0:
            x = x + n
        case 6:
            x = None
    return x


@program
def match_structures(x):
    n, results = x.size(1), []
    values = [x.unbind(1), Span(n % 3, n), {"n": n, "x": x}, "long" if n > 3 else None, (n > 2, n)]
    for value in values:
        match value:
            case [True, 3 | 4]:
                results.append("flagged")
            case [only]:
                results.append(only)
            case [first, *middle, torch.Tensor() as last]:
                results.append((first + last, middle))
            case Span(0, stop=stop):
                results.append(stop)
            case {"n": 6, **rest}:
                results.append(rest)
            case str() | None:
                results.append(value)
            case _:
                results.append("other")
    return results


@program
def match_a_tensor(x):
    match x.sum(1).argmax():
        case 0:
            return x
        case 1 | 2:
            return -x
    return x[:, :1]


@program
def many_elifs(x):
    n = x.size(1)
    try:
        if n == 0:
            pass
        elif n == 1:
            x = x + 1
        elif checked(x).sum() > 0:
            x = x + 2
    except (ValueError, AssertionError):
        x = -x
    return x


@program
def in_a_comprehension(x):
    try:
        return [checked(x[:, :n]) for n in range(x.size(1))]
    except (ValueError, AssertionError):
        return None


@program
def a_try_in_a_branch_keeps_the_others_variables(x):
    name = "long" if x.size(1) > 3 else "short"

    def rename():
        nonlocal name
        name = "renamed"

    if x.size(1) > 2:
        try:
            checked(x)
        except ValueError:
            rename()
    return name


@program
def errors_in_finally_replace_the_first(x):
    results = []
    for least in (0, 3):
        outcome = None
        try:
            try:
                raise ValueError
            finally:
                if x.size(1) > least:
                    raise KeyError(x.size(1))
        except KeyError as error:
            outcome = error.args[0]
        except ValueError:
            outcome = "first"
        results.append(outcome)
    return results


@pytest.mark.parametrize("function", PROGRAMS)
def test_matches_the_loop(make, function):
    for lengths in [(3, 1, 6, 2, 6, 4), (2, 5), (5, 5), (2,), (1, 3, 4, 3, 1, 2, 2, 4)]:
        assert_matches_loop(matchbox.batch(function), make(lengths, 4))


def test_super_in_a_conditional_expression(x):
    class Sometimes(nn.Tanh):
        @matchbox.batch
        def forward(self, x):
            return super().forward(x) if x.size(1) > 2 else x

    assert_matches_loop(Sometimes(), x, strict=True)


def test_finally_runs_once_for_examples_that_leave_at_different_points(x):
    events = []

    @matchbox.batch
    def f(x):
        try:
            if x.size(1) > 2:
                return x
            return -x
        finally:
            events.append("released")

    f(x)
    assert events == ["released"]


def test_an_error_with_no_handler_ends_the_call(x):
    @matchbox.batch
    def f(x):
        try:
            return checked(x)
        except ValueError:
            return x

    with pytest.raises(AssertionError, match="two"):
        f(x)
    assert ACTIVE.get() is None
    assert CALL.get().catcher is None


def in_a_manager_that_may_suppress(x):
    try:
        with contextlib.suppress(ValueError):
            return checked(x)
    except AssertionError:
        return None


def test_an_error_that_the_others_cannot_go_on_from_is_refused(x):
    with pytest.raises(BatchError, match=r"test_exceptions.py:\d+.*only some may have raised"):
        matchbox.batch(in_a_manager_that_may_suppress)(x)


def test_a_variable_from_outside_the_call_is_not_split(x):
    count = 0

    @matchbox.batch
    def f(x):
        nonlocal count
        count += 1
        if x.size(1) > 2:
            count += 1

    with pytest.raises(BatchError, match="assign to count"):
        f(x)
    assert count == 1
