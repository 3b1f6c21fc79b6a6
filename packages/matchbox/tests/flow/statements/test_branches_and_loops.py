"""Programs whose examples really take different paths, checked against the loop."""

import contextlib
import heapq
import math

import numpy as np
import pytest
import torch
from torch import nn

import matchbox
from matchbox import BatchError, MaskedBatch
from matchbox.testing import assert_matches_loop

PROGRAMS = []


def program(function):
    PROGRAMS.append(function)
    return function


@program
def branches(x):
    total = x.sum()
    if total > 1:
        y = x * 2
    elif total > -1:
        y = x[:, :1] - 1
    else:
        y = x.tanh()
    return y + 1


@program
def nested_branches(x):
    y = x.mean(1)
    if x.size(1) > 2:
        if y[0, 0] > 0:
            y = y * 3
        y = y + 1
    else:
        y = -y
    return y


@program
def untaken_branch_poisons_no_gradient(x):
    total = x.sum()
    return total.sqrt() if total > 0 else (-total).log()


@program
def untaken_branch_raises_nothing(x):
    if x.size(1) > 3:
        return x[:, 3] / (x.size(1) - 1)
    return x[:, 0]


@program
def halving(x):
    steps = 0
    while x.abs().sum() > 1:
        x = x / 2
        steps += 1
    return x, steps


@program
def break_continue_else(x):
    total, seen = x.new_zeros(1, 4), 0
    for step in x.unbind(1):
        if step[0, 0] > 0.8:
            break
        seen += 1
        if step[0, 1] > 0:
            continue
        total = total + step
    else:
        total = -total
    return total, seen


@program
def return_from_nested_loops(x):
    for i, step in enumerate(x.unbind(1)):
        for j in range(4):
            if step[0, j] > 1.2:
                return step * i, (i, j)
    return x.sum(1), (-1, -1)


@program
def while_true(x):
    n = 0
    while True:
        n += 1
        if n % 2:
            continue
        if n >= x.size(1):
            break
    return x * n


@program
def value_carried_past_continue(x):
    previous = total = x.new_zeros(1, 4)
    for step in x.unbind(1):
        total = total + previous
        if step.sum() > 0:
            previous = step
            continue
        previous = previous * 2
    return total


@program
def loop_variable_survives(x):
    for step in x.unbind(1):  # noqa: B007
        pass
    return step


@program
def ranges(x):
    total = 0
    for i in range(x.size(1)):
        for j in range(i, x.size(1), 2):
            total = total + x[:, i] * x[:, j]
    for i in range(x.size(1) - 1, -1, -1):
        total = total * 0.5 + x[:, i]
    return total


@program
def both_directions(x):
    h, backward = x.new_zeros(1, 4), []
    for step in reversed(x.unbind(1)):
        h = (h + step).tanh()
        backward.append(h)
    pairs = [a * b for a, b in zip(x.unbind(1), backward[::-1], strict=True)]
    return torch.stack(pairs, 1), backward[-1], backward[0], len(backward)


@program
def filtered_list(x):
    kept = [x.sum(1)]
    alias = kept
    for step in x[0]:
        if step[0] > 0:
            list.append(kept, step[None])
    total = 0
    for index, item in enumerate(alias):
        total = total + index * item
    return torch.cat(kept), total, kept, [*kept[1:], total]


@program
def stack_machine(x):
    stack = []
    for step in x.unbind(1):
        if len(stack) >= 2 and step.sum() > 0:
            stack.append(stack.pop() * stack.pop())
        elif stack and step[0, 0] > 0.5:
            stack[-1] = stack[-1] + step
        else:
            stack += [step]
    return torch.stack(stack)


@program
def comprehensions(x):
    steps = x.unbind(1)
    positive = [value for step in steps for value in step[0] if value > 0]
    return sum(s * 2 for s in steps), len(positive), max([s.sum() for s in steps]), any(positive)


@program
def growing(x):
    y = x[:, :1]
    while y.size(1) < 2 * x.size(1):
        y = torch.cat([y, y[:, -1:] * 0.5], 1)
    return y


@program
def logic(x):
    t = x.size(1)
    return 1 < t <= 4, not t % 2, t > 2 and x[0, 2, 0] > 0, t in (1, 6) or t / 4, min(t, 3)


@program
def python_numbers(x):
    t = x.size(1)
    mixed = 1 if t > 2 else 0.5
    sizes = -t // 4, t**30, math.log(t), int(x.sum()), float(t), isinstance(t, int), str(t)
    return sizes, (x > 0).long() * mixed, [0] * t, torch.Size([1, t]).numel()


@program
def values_that_cannot_be_vectorised(x):
    best, label = None, "none"
    for step in x.unbind(1):
        if step[0, 0] > 0.3 and (best is None or step.sum() > best.sum()):
            best, label = step, label + "+"
    y = x.sum(1) if x.size(1) > 2 else x
    return best, label.upper(), y.dim(), y * 2, [torch.sin, torch.cos][x.size(1) % 2](x)


@program
def dicts_and_attributes(x):
    class Box:
        pass

    box, state = Box(), {"n": 0, "last": None}
    box.total = 0
    for step in x.unbind(1):
        state["n"] += 1
        if step.sum() > 0:
            state["last"] = step
            box.total += step.sum().item()
    if state["n"] > 2:
        return {"state": state, "total": box.total}
    return {"state": state, "total": -1}


def power(x, n):
    return x if n <= 1 else x * power(x, n - 1)


@program
def undecorated_helpers(x):
    def clip(step):
        if step.sum() > limit:
            return step * 0
        return step

    limit = x.mean()
    scale = lambda y: y if y.sum() > 0 else -y  # noqa: E731
    return [scale(clip(step)) for step in x.unbind(1)], power(x, x.size(1))


@program
def with_and_try(x):
    y = x * 2
    with torch.no_grad():
        if x.sum() > 0:
            y = y + 1
    try:
        {}["missing"]
    except KeyError:
        y = y * 3
    else:
        y = y * 5
    finally:
        y = y - 1
    with contextlib.nullcontext():
        if x.size(1) > 2:
            return y
    try:
        return -y
    finally:
        del y


@program
def writes(x):
    out, total = torch.zeros(1, x.size(1), 4, dtype=x.dtype), torch.zeros(1, 4, dtype=x.dtype)
    count = torch.zeros(1)
    for i, step in enumerate(x.unbind(1)):
        total += step
        out[:, i] = total
        if step.sum() > 0:
            count += 1
    return out, total, count


@pytest.mark.parametrize("lengths", [(3, 1, 6, 2, 6, 4, 5, 2), (4, 4, 4, 4), (1, 1, 1), (5,)])
@pytest.mark.parametrize("function", PROGRAMS)
def test_program(make, function, lengths):
    for _ in range(3):
        assert_matches_loop(matchbox.batch(function), make(lengths, 4), strict=True)


@pytest.mark.parametrize("function", [break_continue_else, halving, ranges, filtered_list])
def test_program_with_empty_examples(make, function):
    assert_matches_loop(matchbox.batch(function), make((0, 3, 0, 1), 4), strict=True)


def test_numpy_runs_per_example(x):
    @matchbox.batch
    def median(x):
        return x * float(np.median(x.detach().numpy()))

    assert_matches_loop(median, x)


def test_a_branch_runs_only_for_those_that_take_it(x):
    seen = []
    layer = nn.Identity()
    layer.register_forward_hook(lambda _, args, out: seen.append(len(out.examples())))

    @matchbox.batch
    def run(x):
        if x.size(1) > 100:
            layer(x)
        for step in x.unbind(1):
            layer(step)

    run(x)
    assert seen == [6, 5, 4, 3, 2, 2]


def test_a_module_chosen_by_each_example(x):
    experts = nn.ModuleList(nn.Linear(4, n).double() for n in (2, 2, 3))

    @matchbox.batch
    def route(x):
        return experts[x.mean(1)[0, :3].argmax()](x), experts[int(x.sum() > 0)](x)

    assert_matches_loop(route, x, parameters=experts.parameters(), strict=True)


REFUSED = []
SHARED = []
NUMBERS = iter(range(99))


def refused(message):
    return lambda function: REFUSED.append((function, message)) or function


@refused("missing for example")
def set_in_one_branch(x):
    if x.size(1) > 2:
        y = x
    return y + 1


@refused("missing for example")
def number_set_in_one_branch(x):
    if x.size(1) > 2:
        n = 1
    return x * n


@refused("all of them share it")
def appends_to_an_outer_list(x):
    for step in x.unbind(1):
        SHARED.append(step)


@refused("all of them share it")
def adds_to_an_outer_set(x, seen=set()):  # noqa: B006
    if x.size(1) > 2:
        seen.add(1)


@refused("all of them share it")
def advances_an_outer_iterator(x):
    if x.size(1) > 2:
        next(NUMBERS)


@refused("all of them share it")
def leaves_an_outer_iterator_at_different_points(x):
    for n in NUMBERS:
        if n >= x.size(1):
            break


@refused("all of them share it")
def pushes_on_an_outer_heap(x):
    if x.size(1) > 2:
        heapq.heappush(SHARED, 1)


@refused("add the key")
def adds_a_key_to_an_outer_dict(x, found={}):  # noqa: B006
    if x.size(1) > 2:
        found["long"] = True


@refused("missing for example")
def reads_an_attribute_that_only_some_have(x):
    module = nn.Identity()
    if x.size(1) > 2:
        module.flag = True
    return x * module.flag


@refused("outside the decorated call")
def assigns_a_global(x):
    global COUNT
    if x.size(1) > 2:
        COUNT = 1


@refused("only some may have raised")
def suppresses_a_raise_in_a_branch(x):
    with contextlib.suppress(ValueError):
        if x.size(1) > 2:
            raise ValueError


@refused("one element for each example")
def ambiguous_condition(x):
    if x > 0:
        return 1


@pytest.mark.parametrize(("function", "message"), REFUSED)
def test_refusal_names_the_line_and_leaves_no_state(x, function, message):
    with pytest.raises(BatchError, match=rf"test_branches_and_loops.py:\d+: .*{message}"):
        matchbox.batch(function)(x)
    assert type(torch.randn(2)) is torch.Tensor
    assert len((x + 1).examples()) == x.batch_size


def test_one_example_can_raise_or_fail_an_assertion():
    @matchbox.batch
    def check(x):
        assert x.sum() < 10, "too large"
        if x.sum() < 0:
            raise ValueError("negative")

    def batch(*values):
        return MaskedBatch.fromlist([torch.tensor([value]) for value in values])

    assert check(batch(1, 2)) is None
    with pytest.raises(ValueError, match="negative"):
        check(batch(1, -1))
    with pytest.raises(AssertionError, match="too large"):
        check(batch(1, 11))
