"""A `with` statement whose manager differs between examples."""

import contextlib

import pytest
import torch

import matchbox
from matchbox.testing import assert_matches_loop

SCALES = []


@contextlib.contextmanager
def scaled(names):
    SCALES.append({"odd": 2, "even": 3}[names[0]])
    try:
        yield SCALES[-1]
    finally:
        SCALES.pop()


def parity(x):
    return ["odd" if x.size(1) % 2 else "even"]


def settings_differ(x):
    y = x
    with scaled(parity(x)) as scale:
        y = y * scale + SCALES[-1]
    return y


def modes_differ(x):
    with torch.no_grad() if x.size(1) % 2 else contextlib.nullcontext():
        y = x * 2
    return x + y


def jumps(x):
    for step in range(4):
        with scaled(parity(x)) as scale:
            if x.size(1) == step:
                return x * scale
            if x.size(1) == 4 + step:
                break
            if scale == 2:
                continue
        x = x + step
    return x


def one_group_raises(x):
    try:
        with scaled(parity(x)) as scale:
            x = x / {3: 3}[scale]
        x = x + 1
    except KeyError:
        x = -x
    return x


@pytest.mark.parametrize("program", [settings_differ, modes_differ, jumps, one_group_raises])
def test_runs_for_each_group(program, x):
    assert_matches_loop(matchbox.batch(program), x)
    assert not SCALES
