"""The short routes must give what the rules give, whatever calls came before."""

import itertools
import operator
import random

import pytest
import torch
import torch.nn.functional as F

import matchbox
from matchbox import MaskedBatch
from matchbox.dispatch import plans, router
from matchbox.rules.index import stepping
from matchbox.testing import assert_matches_loop

DTYPES = (torch.float32, torch.float64, torch.int64, torch.int32, torch.bfloat16, torch.bool)
OPERATORS = (operator.add, operator.sub, operator.mul, operator.truediv, operator.lt, operator.eq)


def values(shape, dtype):
    return torch.randint(1, 5, shape).to(dtype)


def operand(rng):
    """A batch, a plain tensor or a number, which may differ between three examples."""
    shape, dtype = rng.choice([(), (), (1,), (3,), (3, 3), (2, 1, 3)]), rng.choice(DTYPES)
    return rng.choice(
        [
            lambda: matchbox.each([values(shape, dtype) for _ in range(3)]),
            lambda: matchbox.each([values(shape, dtype) for _ in range(3)]),
            lambda: matchbox.each([values((n, 3), dtype) for n in (3, 1, 3)]),
            lambda: matchbox.each([values((n, 3), dtype) for n in (2, 0, 1)]),  # Three rows too.
            lambda: matchbox.each(rng.choice([[1, 2, 3], [0.5, 2.0, 1e300], [True, False, True]])),
            lambda: values(shape, dtype),
            lambda: rng.choice([2, 0.5, True]),
        ]
    )()


@matchbox.batch
def attempt(function, running, *args):
    try:
        return function(*args) if running else None
    except (RuntimeError, TypeError, IndexError, ValueError):
        return "raises"


@pytest.mark.parametrize("seed", range(4))
def test_operators_broadcast_and_promote_as_in_the_loop(seed):
    rng = random.Random(seed)
    for _ in range(100):
        running = matchbox.each([True, rng.random() < 0.5, True])
        assert_matches_loop(attempt, rng.choice(OPERATORS), running, operand(rng), operand(rng))


def test_a_number_reaches_its_own_rows_though_there_are_as_many_rows_as_examples(make):
    scale = matchbox.batch(lambda x, rate: rate * x)
    assert_matches_loop(scale, make((2, 0, 1), 3), matchbox.each([2, 3, 4]), strict=True)


@pytest.mark.parametrize("few", [0, stepping.FEW])
@pytest.mark.parametrize("seed", range(2))
def test_keys_of_integers_read_as_in_the_loop(seed, few, monkeypatch):
    monkeypatch.setattr(stepping, "FEW", few)
    rng = random.Random(seed)

    def item():
        own = [rng.randint(-3, 2) + 2 * (rng.random() < 0.05) for _ in range(3)]
        each = [own, list(map(torch.tensor, own))]
        return rng.choice(
            [own[0], *map(matchbox.each, each * 2), slice(None), slice(1, 3), None, ...]
        )

    for _ in range(80):
        ragged = [rng.random() < 0.3 for _ in range(3)]
        shapes = [[3 + extra * flag for flag in ragged] for extra in range(3)]
        x = [torch.randn(shape, dtype=torch.float64) for shape in shapes]
        shared = [x[0].requires_grad_()] if rng.random() < 0.25 else []
        running = matchbox.each([True, rng.random() < 0.5, True])
        key = [item() for _ in range(rng.randint(1, 4))]
        key = key[:1] if sum(x is ... for x in key) > 1 else key
        given = shared[0] if shared else matchbox.each(x)
        assert_matches_loop(
            attempt, lambda x, *key: x[key], running, given, *key, parameters=shared
        )


def test_a_later_write_to_an_index_moves_neither_the_view_nor_its_gradient():
    @matchbox.batch
    def read(x, at):
        at = at.clone()
        view = x[at]
        at += 1
        return view * x[at]

    x, at = torch.randn(3, 4).double(), torch.tensor([0, 2, 1])
    assert_matches_loop(read, matchbox.each(x), matchbox.each(at), strict=True)


@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
def test_losses_of_static_examples(reduction):
    @matchbox.batch
    def loss(x, labels):
        return (
            F.cross_entropy(x, labels, reduction=reduction, ignore_index=3, label_smoothing=0.1),
            F.nll_loss(x[0], labels[0], reduction=reduction),
            F.mse_loss(x, x.sin(), reduction=reduction),
            F.binary_cross_entropy_with_logits(x[0, 0], x[1, 0].sigmoid(), reduction=reduction),
        )

    x, labels = torch.randn(3, 2, 4).double(), torch.tensor([[0, 3], [1, 2], [3, 1]])
    assert_matches_loop(loss, matchbox.each(x), matchbox.each(labels), strict=True)


def test_a_step_of_a_loop_needs_no_rule_and_no_new_plan(monkeypatch):
    layer, table = torch.nn.Linear(4, 4), torch.randn(9, 4)

    @matchbox.batch
    def run(x, rate):
        h = x[0]
        for t in range(len(x)):
            h = layer(h + rate * x[t]).tanh() / h.norm() + table[h.argmax()]
            h = (h[:, None] + h).logsumexp(0) * h.sum().item()
        return h

    def given(*lengths):
        x = matchbox.each([torch.randn(n, 4) for n in lengths])
        return x, matchbox.each([1 / n for n in lengths])

    run(*given(2, 3, 4))
    routed, route = [], router._route
    monkeypatch.setattr(router, "_route", lambda *call: routed.append(call[0]) or route(*call))
    monkeypatch.setattr(plans, "_plan", None)
    run(*given(5, 1, 9, 9, 3))
    assert not routed


def test_constants_that_compare_equal_do_not_share_a_plan():
    x = MaskedBatch.fromlist(torch.randn(2, 1, 3))
    assert x.sum(1, keepdim=True).shape == (1, 1)
    assert x.sum(1).shape == (1,)
    for first, second in itertools.permutations([1, 1.0], 2):
        assert ((x > 0).long() * first).dtype != ((x > 0).long() * second).dtype
    with pytest.raises(TypeError):
        x.sum(1, keepdim=1)


def test_the_cache_of_plans_is_bounded(monkeypatch):
    monkeypatch.setattr(plans, "_MOST_PLANS", 8)
    x = MaskedBatch.fromlist(torch.randn(2, 1, 3))
    for alpha in range(20):
        torch.add(x, x, alpha=alpha + 0.123)
    assert len(plans._PLANS) <= 8
