"""Loops that are long enough for their batch to be unbound behind the scenes."""

import weakref

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import matchbox
from matchbox.dispatch import positions
from matchbox.testing import assert_matches_loop


def forwards(x):
    h = x[:, 0]
    for t in range(x.size(1)):
        h = (h + x[:, t]).sin() * x[0, t, 1:2]
    return h


def with_neighbours(x):
    h = x[:, 0]
    for t in range(x.size(1) - 1):
        h = (h + x[:, t] * x[:, t + 1, None].sum()).sin()
    return h


def leaving_early(x):
    h = x[:, 0]
    for t in range(x.size(1)):
        h = (h + x[:, t]).sin()
        if t > 5 and h.sum() > 0:
            break
    return h


def writing_ahead(x):
    x, h = x.clone(), 0
    for t in range(x.size(1)):
        h = h + x[:, t]
        if t == 6:
            x[:, 7:] *= 2
    return h


def writing_through(x):
    x = x.clone()
    for t in range(x.size(1)):
        step = x[:, t]
        if t == 6:
            step += 1
    return x


def partly_without_gradient(x):
    h = 0
    for t in range(x.size(1)):
        with torch.set_grad_enabled(t > 5):
            step = x[:, t] * 1
        h = h + step.sin()
    return h


def checkpointed(x):
    h = x[:, 0]
    for t in range(x.size(1)):
        h = checkpoint(lambda h, t: (h * x[:, t]).sin(), h, t, use_reentrant=False)
    return h


def unused_infinities(x):
    h, roots = 0, (x * (x.size(1) > 6)).abs().sqrt()  # The short examples never use theirs.
    for t in range(x.size(1)):
        step = roots[:, t]
        if t > 5:
            h = h + step
    return h + x[:, 0]


@pytest.fixture
def x(make):
    return make((9, 1, 12, 5, 12, 8), 3)


@pytest.mark.parametrize(
    "function",
    [
        forwards,
        with_neighbours,
        leaving_early,
        writing_ahead,
        writing_through,
        partly_without_gradient,
        checkpointed,
        unused_infinities,
    ],
)
def test_reads_by_position_match_the_loop(x, function):
    assert_matches_loop(matchbox.batch(function), x)


def test_one_gather_serves_the_loop_and_goes_with_the_call(x, monkeypatch):
    unbound, made = positions._unbound, []

    def watched(x):
        pieces = unbound(x)
        made.append(weakref.ref(pieces[0][1]))
        return pieces

    monkeypatch.setattr(positions, "_unbound", watched)
    matchbox.batch(forwards)(x)
    assert [piece() for piece in made] == [None]
