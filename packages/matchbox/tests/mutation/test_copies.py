"""A write reaches what PyTorch would have viewed, and not what it would have copied."""

import copy
import weakref

import pytest
import torch
import torch.nn.functional as F

import matchbox
from matchbox import BatchError, MaskedBatch
from matchbox.testing import assert_matches_loop
from matchbox.tracking import strides

LAST = torch.channels_last
KERNEL = torch.randn(3, 2, 1, 1, dtype=torch.float64)
TABLE = torch.randn(4, 8, dtype=torch.float64)


def function(code):
    return eval(f"lambda x: {code}", {**globals(), "F": F})


SOURCES = [
    "x + 1",
    "x.mT.tanh()",
    "x.mT.clone()",
    "x.mT.clone().mT",
    "x.mT.tanh().mT.abs()",
    "x.mT.clone(memory_format=torch.contiguous_format)",
    "x.mT.contiguous() * 2",
    "x.mT.float()",
    "torch.zeros_like(x.mT)",
    "torch.full_like(x.mT, x.size(1))",
    "x.mT + x.mT.contiguous()",
    "x.mT.contiguous() + x.mT",
    "x.mT[:, 1:3].exp()[:, :1]",
    "x[..., ::2] * 2",
    "x.mT.long() // (x.mT.long().abs() + 1)",
    "TABLE.T[: x.size(1)] * x",
    "TABLE[:, :4].T * x.sum(1)",
    "x.mT.softmax(1)",
    "x.mT.sort(1).values",
    "x.mT.cummax(1).values",
    "torch.einsum('btd,de->bet', x, TABLE)",
    "torch.linalg.qr(x.mT @ x + torch.eye(4)).R",
    "F.conv2d(x.unflatten(2, (2, 2)).permute(0, 3, 1, 2), KERNEL)",
    "F.conv2d(x.unflatten(2, (2, 2)).permute(0, 3, 1, 2).contiguous(), KERNEL)",
    "F.conv2d(x[..., None].permute(0, 3, 1, 2).contiguous(), KERNEL[:, :1])",
    "x.unflatten(2, (2, 2)).clone(memory_format=LAST)",
    "x.unflatten(2, (2, 2)).to(torch.float32, memory_format=LAST).relu()",
    "torch.cat([x.unflatten(2, (2, 2)).contiguous(memory_format=LAST)] * 2, 1)",
    "torch.zeros(1, 2, x.size(1), 2).to(memory_format=LAST) + 1",
]
TAKERS = [
    "x.reshape(-1)",
    "x.flatten(-2)",
    "x.ravel()",
    "x.contiguous()",
    "x.mT.contiguous()",
    "x.mT.reshape(-1)",
    "x.to(memory_format=torch.contiguous_format)",
    "x.to(memory_format=LAST)",
    "x.contiguous(memory_format=LAST)",
]


@pytest.mark.parametrize("source", SOURCES)
def test_writes_reach_the_views_alone(x, source):
    make = function(source)

    @matchbox.batch
    def write(x, take):
        base = make(x)
        other = take(base)
        other += 1
        seen = base.clone()
        base *= 2
        return base, seen, other, base.is_contiguous(), other is base

    rank = make(x.examples()[0]).dim()
    for code in TAKERS:
        if rank == 4 or "LAST" not in code:
            with torch.no_grad():
                assert_matches_loop(write, x, function(code))


def after_a_branch(x):
    y = x.mT * 2 if x.size(1) > 2 else x.mT.contiguous() * 3
    y = y.sin()
    z = y + 1
    z.reshape(-1).zero_()
    return z


def after_waiting(x):
    y = x.mT * 2
    for _ in range(x.size(1)):
        y = y + 1
    y.flatten().mul_(3)
    return y


def with_gaps(x):
    y = (x * 2)[..., :2] if x.size(1) > 2 else x[..., :2] * 2
    y.reshape(-1).mul_(3)
    return y


def once_plain(x):
    y = torch.zeros(3, 4, dtype=x.dtype).T + 1
    y[:, 0] = x[0, 0]
    y.reshape(-1).zero_()
    return y


def after_a_change_of_rank(x):
    y = x.mT * 2
    y.unsqueeze_(0)
    y.reshape(-1).zero_()
    return y


def through_a_checkpoint(x):
    y = torch.utils.checkpoint.checkpoint(lambda x: x.mT * 2, x, use_reentrant=True).clone()
    y.reshape(-1).zero_()
    return y.detach()


def nobody_sees_the_base(x):
    y = x.mT[:, :, x[0, :, 0] > -1].reshape(-1)
    y += 1
    return y


@pytest.mark.parametrize(
    "write",
    [
        after_a_branch,
        after_waiting,
        with_gaps,
        once_plain,
        after_a_change_of_rank,
        through_a_checkpoint,
        nobody_sees_the_base,
    ],
)
def test_strides_are_kept(x, write):
    assert_matches_loop(matchbox.batch(write), x, strict=True)


def long_chain(x):
    y = x.mT
    for _ in range(1000):
        y = y.erf()
    return y


@pytest.mark.parametrize(
    ("step", "count"),
    [
        ("x + F.layer_norm(x, (4,)) * 0.1", 700),
        ("x.softmax(-1) + x", 700),
        ("(0.9 * x.mT - 0.1).mT", 700),
        ("by_length(x)", 700),
        ("x.erf()", 600),
    ],
)
def test_strides_last_through_a_deep_model(make, step, count):
    change = by_length if step == "by_length(x)" else function(step)

    @matchbox.batch
    def write(x):
        y = x.mT.contiguous().mT
        for _ in range(count):
            y = change(y)
        flat = y.reshape(-1)
        y[:, 0] = 0
        return flat, y.is_contiguous()

    with torch.no_grad():
        assert_matches_loop(write, make((3, 1, 2), 4), strict=True)


def by_length(x):
    return x * 0.9 if x.size(1) > 2 else x.tanh()


def test_a_loop_that_copies_alike_at_each_step_asks_once(x, monkeypatch):
    asked, real = [], strides.ask
    monkeypatch.setattr(strides, "ask", lambda *args: asked.append(1) or real(*args))

    def write(x):
        y = x.mT
        for _ in range(10):
            z = y.contiguous()
            z += 1
            y = (x.mT + z) * 0.9
        return y

    assert_matches_loop(write, x)
    assert len(asked) < 3


@pytest.mark.parametrize("code", ["x.mT", "x.mT.tanh()", "x[..., :2]", "x[:, 1:]", "x * 2"])
def test_a_handler_gets_the_error_of_view(make, code):
    source = function(code)

    def flat(x):
        try:
            return source(x).view(-1)
        except RuntimeError:
            return source(x).reshape(-1) * 2

    assert_matches_loop(matchbox.batch(flat), make((3, 1, 2), 4))
    assert_matches_loop(flat, make((3, 4, 2), 4))


@pytest.mark.parametrize("source", [long_chain, lambda x: (x > -1).nonzero()])
def test_unknown_strides_are_refused_with_a_remedy(x, source):
    y = source(x)
    flat, before = y.reshape(-1), y.data
    for target in (flat, y, y[:1]):
        with pytest.raises(BatchError, match="contiguous_format"):
            target.zero_()
    with pytest.raises(BatchError, match="contiguous_format"):
        y[0] = 0
    with pytest.raises(BatchError, match="contiguous_format"):
        y.is_contiguous()
    assert torch.equal(y.data, before)
    y = y.clone(memory_format=torch.contiguous_format)
    y.reshape(-1).zero_()
    assert not y.data.any()


def test_a_copy_that_another_name_holds_for_some_examples_is_refused(x):
    @matchbox.batch
    def write(x):
        y = x.mT.contiguous()
        z = y if x.size(1) > 2 else y * 2
        y += 1
        return z

    with pytest.raises(BatchError, match="clone"):
        write(x)


def test_without_a_write_no_recipe_runs_or_keeps_values(x, monkeypatch):
    monkeypatch.setattr(strides, "_Blanks", None)
    y = x.mT.tanh()
    rows = weakref.ref(y._rows)
    z = (y * 2).reshape(-1).contiguous()
    del y
    assert rows() is None
    assert (z + 1)._recipe is None
    x.view(1, -1).reshape(-1).zero_()  # What is plainly contiguous needs none either.
    assert not x.data.any()


def test_the_wrong_rank_for_a_format_raises(x):
    for code in ("x.clone(memory_format=LAST)", "x.contiguous(memory_format=LAST)"):
        with pytest.raises(RuntimeError, match="rank 4"):
            function(code)(x)


def test_contiguous_gives_the_tensor_itself(x):
    @matchbox.batch
    def same(x):
        y = x.mT
        return y.contiguous() is y, y.contiguous() is not y.contiguous(), x[0].contiguous() is x

    assert x.contiguous() is x
    assert_matches_loop(same, x, strict=True)
    y = x[:, 1:]
    with pytest.raises(BatchError, match="another name"):
        y.contiguous().unsqueeze_(0)


@pytest.mark.parametrize("code", ["x[:, :1]", "x.mT[0]", "x.mT.reshape(-1)", "x.detach()"])
def test_deep_copies_share_memory_as_the_originals_do(x, code):
    def write(x):
        x = x.detach()
        view = function(code)(x)
        own_view, own = copy.deepcopy([view, x])
        own_view += 1
        own *= 2
        return x, view, own, own_view

    assert_matches_loop(write, x, strict=True)


def test_deep_copies_of_twins_are_twins(x):
    @matchbox.batch
    def make(x):
        return x, x if x.size(1) > 2 else x * 2

    def write(x):
        one, other = copy.deepcopy(make(x.detach().clone()))
        one += 1
        return one, other

    assert_matches_loop(write, x, strict=True)


def test_views_of_a_gradient_see_later_passes(x):
    def run(x, total):
        x.requires_grad_()
        total(x * x).backward()
        g = x.grad
        taken = [g[:, 0], g[:, -1][0], g.mT, g.mT.contiguous(), g.mT.reshape(-1), g.flatten()]
        total(x.sin()).backward()
        return taken

    expected = zip(*(run(e.clone(), torch.sum) for e in x.examples()), strict=True)
    for found, wanted in zip(run(x, MaskedBatch.batch_sum), expected, strict=True):
        torch.testing.assert_close(found.examples(), list(wanted))


def test_views_of_a_plain_tensor_see_writes_after_the_call(x):
    table = torch.nn.Parameter(torch.randn(8, 3))

    @matchbox.batch
    def take(x):
        rows = table[: x.size(1)]
        return rows, rows[-1], rows.T, rows.T.contiguous()

    found, expected = take(x), [take(example) for example in x.examples()]
    for _ in range(2):
        with torch.no_grad():
            table.mul_(2)
        found = (*found[:4], found[0][0])
        for own, wanted in zip(found, zip(*expected, strict=True), strict=False):
            torch.testing.assert_close(own.examples(), list(wanted))
    found[1].batch_sum().backward()
    assert table.grad.sum() == 3 * x.batch_size
