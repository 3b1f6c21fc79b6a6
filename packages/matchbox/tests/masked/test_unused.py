"""A result that an example computes but never uses adds nothing to any gradient."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import matchbox
from matchbox import MaskedBatch
from matchbox.masked import unused
from matchbox.testing import assert_matches_loop


def examples(bad, lengths=(3, 2, 4)):
    """Positive examples, but for one entry of the second."""
    rows = [torch.rand(1, n, 4, dtype=torch.float64) + 0.5 for n in lengths]
    rows[1][0, 0, 0] = bad
    return rows


def is_good(x):
    return ((x > 0) & x.isfinite()).all()


class Layers(nn.Module):
    def __init__(self, compute):
        super().__init__()
        self.compute, self.w = compute, nn.Parameter(torch.rand(4) + 0.5)
        self.linear, self.norm = nn.Linear(4, 4), nn.LayerNorm(4)
        self.convolve, self.group = nn.Conv1d(4, 4, 3, padding=1), nn.GroupNorm(2, 4)
        self.gru, self.cell = nn.GRU(4, 4, batch_first=True), nn.LSTMCell(4, 4)
        self.attend = nn.TransformerEncoderLayer(4, 2, 8, dropout=0, batch_first=True)
        self.double()

    @matchbox.batch
    def forward(self, x):
        result = self.compute(self, x * self.w)
        if not is_good(x):
            return x[:, 1] * self.w
        return result


class Root(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(root := x.sqrt())
        return root

    @staticmethod
    def backward(ctx, gradient):
        return gradient / ctx.saved_tensors[0] / 2


def recur(m, x):
    state = None
    for step in x.log().unbind(1):
        state = m.cell(step, state)
    return state[0]


def written(m, x):
    out = torch.zeros_like(x)
    for t in range(x.size(1)):
        out[:, t] = x[:, t].log() * m.w
    return out


COMPUTATIONS = {
    "root": lambda m, x: x.sqrt(),
    "division": lambda m, x: x.sum(1) / x.min(),
    "by a number": lambda m, x: x / x.min().item() if x.isfinite().all() else x,
    "of a parameter": lambda m, x: m.w / x,
    "power": lambda m, x: x ** (m.w - 2),
    "norm": lambda m, x: x.min().square().sqrt(),
    "linear": lambda m, x: m.linear(m.linear(x.log()).tanh()),
    "layer norm": lambda m, x: m.norm(x.log()).softmax(1),
    "convolution": lambda m, x: m.group(m.convolve(x.log().mT)),
    "recurrent": lambda m, x: m.gru(x.log())[0],
    "steps": recur,
    "written": written,
    "attention": lambda m, x: m.attend(x.log()),
    "products": lambda m, x: (x.log() @ x.log().mT).logsumexp(2),
    "loss": lambda m, x: F.mse_loss(m.linear(x.log()), x),
    "fallback": lambda m, x: torch.trapezoid(x.log() * m.w),
    "fourier": lambda m, x: torch.fft.rfft(x.log() * m.w).abs(),
    "custom": lambda m, x: Root.apply(x),
    "branches": lambda m, x: m.linear(x.log()) if x.size(1) < 4 else x.sqrt(),
    "checkpoint": lambda m, x: checkpoint(lambda x: m.linear(x.log()), x, use_reentrant=False),
}


@pytest.mark.usefixtures("unchecked")
@pytest.mark.parametrize("bad", [0.0, -1.0, torch.inf, torch.nan])
@pytest.mark.parametrize("name", COMPUTATIONS)
def test_gradients_are_the_loops(name, bad, device):
    model = Layers(COMPUTATIONS[name]).to(device)
    x = MaskedBatch.fromlist(examples(bad)).to(device)
    assert_matches_loop(model, x)


def gradients(run, parameters, rows):
    """Those of the parameters and the inputs, with None for what has none."""
    leaves = [*parameters, *(rows := [x.clone().requires_grad_() for x in rows])]
    for leaf in leaves:
        leaf.grad = None
    run(rows)
    return [leaf.grad for leaf in leaves]


def assert_same_gradients(batched, looped, parameters, rows):
    parameters = list(parameters)
    actual = gradients(lambda rows: batched(MaskedBatch.fromlist(rows)), parameters, rows)
    assert_close(actual, gradients(looped, parameters, rows), equal_nan=True)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("inside", [False, True])
def test_checkpoints(reentrant, inside):
    model = Layers(lambda m, x: m.linear(x.log()))

    @matchbox.batch
    def run(x):
        if inside:
            return checkpoint(model, x, use_reentrant=reentrant).sum()
        result = checkpoint(model.compute, model, x, use_reentrant=reentrant)
        return result.sum() if is_good(x) else x.sum()

    assert_same_gradients(
        lambda x: run(x).backward(),
        lambda rows: [run(x).backward() for x in rows],
        model.parameters(),
        examples(-1.0),
    )


USES = {
    "examples": lambda y: y.examples()[0].sum() + y.examples()[2].sum(),
    "select": lambda y: y.batch_select([2, 0]).batch_sum(),
    "select twice": lambda y: y.batch_select([2, 1, 0]).batch_select([0, 2]).values.sum(),
    "joined": lambda y: y.batch_cat(y).batch_select([0, 5]).data.sum(),
    "looked at": lambda y: (y.data, y.batch_mean(), y.batch_select([0, 2]).batch_sum())[2],
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_examples_that_the_caller_leaves_out(use):
    layer = nn.Linear(4, 2, dtype=torch.float64)
    assert_same_gradients(
        lambda x: use(layer(x.log())).backward(),
        lambda rows: [layer(x.log()).sum().backward() for x in rows[::2]],
        layer.parameters(),
        examples(-1.0),
    )


def test_a_parameter_that_only_unused_results_read_has_no_gradient():
    short, long = (nn.Linear(4, 2, dtype=torch.float64) for _ in range(2))

    @matchbox.batch
    def run(x):
        y = short(x) if x.size(1) < 3 else long(x)
        return x.sum() if x.size(1) < 3 else y.sum()

    assert_same_gradients(
        lambda x: run(x).backward(),
        lambda rows: [run(x).backward() for x in rows],
        [*short.parameters(), *long.parameters()],
        examples(1.0),
    )
    assert short.weight.grad is None


def test_the_loops_own_nan_stays():
    """The third example uses its root, though with a weight of zero."""
    w = torch.ones(4, dtype=torch.float64, requires_grad=True)

    @matchbox.batch
    def run(x):
        root = (x * w).sqrt()
        return x.sum() if x.size(1) == 2 else torch.where(x > 0, root, 0).sum()

    rows = examples(-1.0)
    rows[2][0, 1, 3] = -1.0
    assert_matches_loop(run, MaskedBatch.fromlist(rows), parameters=[w])
    run(MaskedBatch.fromlist(rows)).backward()
    assert w.grad.isnan().tolist() == [False, False, False, True]


def test_steps_that_only_longer_examples_use():
    @matchbox.batch
    def run(x):
        return sum(x.sqrt().unbind(1)[2:], x[:, 1])

    assert_matches_loop(run, MaskedBatch.fromlist(examples(-1.0)))


def test_second_derivatives():
    model = Layers(lambda m, x: m.linear(x.log()).tanh())

    @matchbox.batch
    def penalty(x):
        (slope,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
        return slope.square().sum()

    assert_matches_loop(penalty, MaskedBatch.fromlist(examples(-1.0)), parameters=[model.w])


def test_each_pass_over_one_graph_has_its_own_users():
    w = torch.ones(4, dtype=torch.float64, requires_grad=True)
    y = (MaskedBatch.fromlist(examples(-1.0)) * w).sqrt()
    for chosen, finite in ([0, 2], True), ([0, 1], False), ([2], True), ([0, 1, 2], False):
        (found,) = torch.autograd.grad(y.batch_select(chosen).batch_sum(), w, retain_graph=True)
        assert found.isfinite().all() == finite
    assert not unused._PASSES


def test_a_rule_of_the_users(monkeypatch):
    monkeypatch.setattr("matchbox.dispatch.user_rules.USER_RULES", {})

    @matchbox.rule(Root)
    def root(x):
        return matchbox.PackedBatch(Root.apply(x.values), x.offsets)

    model = Layers(lambda m, x: Root.apply(x) if x.size(1) != 3 else x)
    assert_matches_loop(model, MaskedBatch.fromlist(examples(-1.0)), strict=True)


def test_a_loop_that_only_sheds_examples_is_not_walked(x, monkeypatch):
    @matchbox.batch
    def run(x):
        h = x[:, 0]
        for step in x.unbind(1):
            h = (h + step).tanh()
        return h

    walks = []
    monkeypatch.setattr(unused._Pass, "walk", walks.append)
    run(x.requires_grad_() * 2).batch_sum().backward()
    assert x.grad is not None and not walks
