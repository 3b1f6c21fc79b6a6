"""In a loop over `reversed`, shorter examples begin later, so that all have the same item."""

import copy

import pytest
import torch

import matchbox
from matchbox.testing import assert_matches_loop


def backwards(x):
    h, seen = x.sum(1), []
    for step in reversed(x.unbind(1)):
        h = (2 * h + step).sin()
        seen.append(h)
    return h, seen, seen[::-1], list(reversed(seen))


def by_position(x):
    h = x.sum(1)
    for t in reversed(range(x.size(1))):
        h = (h * t + x[:, t]).cos()
    return h


def in_pairs(x):
    steps, total = x.unbind(1), 0
    for a, b in zip(reversed(steps), reversed([s * 2 for s in steps]), strict=True):
        total = total * 0.5 + a * b
    for at, a in enumerate(reversed(steps)):
        total = total * at + a
    return total


def with_jumps(x):
    count = 0
    for step in reversed(x.unbind(1)):
        if step.sum() > 1:
            break
        if step.sum() < -1.5:
            return -count
        if step[0, 0] > 0:
            continue
        count = count * 2 + 1
    else:
        count += 100
    return count


def with_errors(x):
    count, pairs = 0, [(1, 2) if s.sum() < 1 else (1,) for s in x.unbind(1)]
    try:
        for a, b in reversed(pairs):
            count = count * b + a
            if count > 5:
                raise KeyError(count)
    except (ValueError, KeyError) as error:
        return count, type(error).__name__
    return count, ""


def with_edits(x):
    steps, total = list(x.unbind(1)), 0
    for step in reversed(steps):
        total = total * 0.5 + step
        if len(steps) > 2 and step.sum() > 0:
            del steps[-2:]
        elif steps:
            steps[0] = step * 3
    return total, steps


def with_a_pair_cut_short(x):
    steps, others, count = x.unbind(1), list(x.unbind(1)), 0
    try:
        for a, _ in zip(reversed(steps), reversed(others), strict=True):
            count = count * 2 + 1
            if a.sum() > 0:
                others.clear()
    except ValueError:
        count = -count
    return count


def partly_read(x):
    items = reversed(x.unbind(1))
    first = next(items, None)
    return first, list(items), list(items)


@pytest.mark.parametrize("lengths", [(5, 2, 4, 2, 7), (0, 3, 1), (3, 3), (1, 6, 6, 5, 4, 3, 2, 9)])
@pytest.mark.parametrize(
    "function",
    [
        backwards,
        by_position,
        in_pairs,
        with_jumps,
        with_errors,
        with_edits,
        with_a_pair_cut_short,
        partly_read,
    ],
)
def test_it_matches_the_loop(make, function, lengths):
    assert_matches_loop(matchbox.batch(function), make(lengths, 3))


def test_all_running_examples_are_at_one_position(capsys):
    @matchbox.batch
    def positions(x):
        for t in reversed(range(x.size(1))):
            print(t)

    positions(matchbox.MaskedBatch.fromlist([torch.ones(1, n) for n in (1, 3, 2)]))
    assert capsys.readouterr().out.split() == ["2", "1", "0"]


def test_a_copy_of_an_iterator_keeps_its_own_place(make):
    def twice(x):
        items = reversed(x.unbind(1))
        other = copy.copy(items)
        return next(items), list(items), list(other)

    assert_matches_loop(matchbox.batch(twice), make((5, 2, 4), 3))
