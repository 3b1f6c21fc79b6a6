"""Products that a loop repeats give the loop's answer, whatever happens between its steps."""

import gc
import random
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import matchbox
from matchbox.rules.nn import projections
from matchbox.testing import assert_matches_loop

CELLS = {
    "gru": lambda: nn.GRUCell(4, 4),
    "lstm": lambda: nn.LSTMCell(4, 4),
    "tanh": lambda: nn.RNNCell(4, 4, bias=False),
    "relu": lambda: nn.RNNCell(4, 4, nonlinearity="relu"),
}


@pytest.fixture(autouse=True)
def _small_weights_count(monkeypatch):
    for name, value in {"_REUSED": 0, "_WIDE": 0, "_MANY": 16}.items():
        monkeypatch.setattr(projections, name, value)


@pytest.fixture
def layer():
    return nn.Linear(4, 4).double()


@pytest.fixture
def products(monkeypatch):
    """The number of rows of each product."""
    counts = []

    class Counting:
        @staticmethod
        def linear(rows, *parameters):
            counts.append(len(rows))
            return F.linear(rows, *parameters)

    monkeypatch.setattr(projections, "F", Counting)
    return counts


def check(function, module, *args):
    batched = matchbox.batch(function)
    assert_matches_loop(batched, *args, parameters=module.parameters(), strict=True)


@pytest.mark.parametrize("kind", CELLS)
@pytest.mark.parametrize("wide", [0, 2**20])
@pytest.mark.parametrize("vectors", [False, True])
@pytest.mark.parametrize("same_input", [False, True])
def test_cells(x, kind, wide, vectors, same_input, monkeypatch):
    monkeypatch.setattr(projections, "_WIDE", wide)
    cell = CELLS[kind]().double()

    def run(x):
        steps = x[0].unbind(0) if vectors else x.unbind(1)
        first = steps[0] * 2
        state = (first, -first) if kind == "lstm" else first
        for step in steps:
            state = cell(first if same_input else step, state)
        return state

    check(run, cell, x)


@pytest.mark.parametrize(
    ("kind", "options"),
    [(nn.GRU, {}), (nn.GRU, {"bias": False}), (nn.RNN, {}), (nn.LSTM, {"proj_size": 2})],
)
@pytest.mark.parametrize("both_ways", [False, True])
def test_fused_layers(x, kind, options, both_ways, products):
    model = kind(4, 3, 2, batch_first=True, bidirectional=both_ways, **options).double()
    assert_matches_loop(model, x, strict=True)
    assert products


@pytest.mark.parametrize("sizes", [(3, 4), (4, 1), (4, 3)])
def test_a_cell_raises_for_wrong_sizes(x, sizes):
    cell = nn.GRUCell(4, 4).double()
    with pytest.raises(RuntimeError, match="inconsistent"):
        matchbox.batch(lambda x: cell(x[0, 0, : sizes[0]], x[0, 0, : sizes[1]]))(x)


def test_a_cell_computes_a_parametrized_weight_once(x):
    cell, calls = nn.GRUCell(4, 4).double(), []
    nn.utils.parametrize.register_parametrization(cell, "weight_hh", nn.Tanh())
    check(lambda x: cell(x[0, 0], x[0, -1]), cell, x)
    cell.parametrizations.weight_hh.register_forward_hook(lambda *_: calls.append(1))
    matchbox.batch(lambda x: cell(x[0, 0], x[0, -1]))(x)
    assert len(calls) == 1


def test_steps_are_computed_ahead_but_not_far(make, layer, products):
    @matchbox.batch
    def run(x, limit):
        h = x[:, 0]
        for t, step in enumerate(x.unbind(1)):
            if t == limit:
                break
            h = (h + layer(step)).tanh() * h
        return h

    x = make((100, 100), 4)
    run(x, 100)
    assert (len(products) < 25, sum(products)) == (True, 200)
    products.clear()
    run(x, 5)
    assert sum(products) <= 20


def test_a_batch_that_comes_again_is_projected_once(x, layer, products):
    def run(x):
        h = x[:, 0]
        for _ in range(x.size(1)):
            h = (layer(x).add_(h).tanh()).mean(1)
        return h

    check(run, layer, x)
    assert len(products) <= 3


EVENTS = {
    "input": lambda layer, x, v: (x.mul_(0.5), v.mul_(0.5)),
    "part": lambda layer, x, v: (x[:, -1].zero_(), v[:, 0].zero_()),
    "weight": lambda layer, x, v: layer.weight.neg_(),
    "data": lambda layer, x, v: layer.weight.data.neg_(),
    "bias": lambda layer, x, v: layer.bias.data.neg_(),
    "assigned": lambda layer, x, v: setattr(layer.weight, "data", -layer.weight.data),
}


@pytest.mark.parametrize("event", EVENTS)
def test_writes_between_steps(make, layer, event):
    change = EVENTS[event]

    @torch.no_grad()
    def run(x):
        v = x[:, 0].clone()
        h = k = torch.zeros_like(v)
        for t, step in enumerate(x.unbind(1)):
            h = h.tanh() + layer(step)
            if t in (5, 9):  # The second negation undoes the first, for the next example.
                change(layer, x, v)
        for t in range(12):
            k = k.tanh() + layer(v)
            if t in (5, 9):
                change(layer, x, v)
        return h, k

    check(run, layer, make((12, 14), 4))


@pytest.mark.parametrize("same_input", [False, True])
@pytest.mark.parametrize("setting", ["grad", "autocast", "checkpoint", "reentrant", "frozen"])
def test_a_setting_for_some_steps(make, setting, same_input):
    layer = nn.Linear(4, 4)
    layer.weight.requires_grad_(setting != "frozen")

    def thrice(v):
        return layer(v) * layer(v) * layer(v)

    @matchbox.batch
    def run(x):
        first, h = x[:, 0] * 1, x[:, 0]
        for t, step in enumerate(x.unbind(1)):
            v = first if same_input else step
            if t % 4 != 3 or setting == "frozen":
                y = layer(v)
            elif setting in ("checkpoint", "reentrant"):
                y = checkpoint(thrice, v, use_reentrant=setting == "reentrant")
            else:
                with torch.no_grad() if setting == "grad" else torch.autocast("cpu"):
                    y = layer(v)
            h = h.tanh() + y
        return h.sum()

    examples = [torch.randn(1, n, 4, requires_grad=True) for n in (9, 12, 5)]
    sources = [*examples, *(p for p in layer.parameters() if p.requires_grad)]
    assert_same_gradients(run, examples, sources, lambda total: total.backward(), 0.05)


def assert_same_gradients(run, examples, sources, backward, tolerance=None):
    found = []
    for batched in (False, True):
        for source in sources:
            source.grad = None
        if batched:
            backward(run(matchbox.MaskedBatch.fromlist(examples)).batch_sum())
        else:
            backward(sum(map(run, examples)))
        found.append([source.grad for source in sources])
    torch.testing.assert_close(*found, rtol=tolerance, atol=tolerance)


def after_another_pass(total, layer):
    torch.autograd.grad(total, layer.bias, retain_graph=True)
    total.backward()


def second_order(total, layer):
    gradients = torch.autograd.grad(total, list(layer.parameters()), create_graph=True)
    sum(gradient.square().sum() for gradient in gradients).backward()


def with_other_data(total, layer):
    layer.weight.data = -layer.weight.data
    total.backward()
    layer.weight.data = -layer.weight.data


@pytest.mark.parametrize("backward", [after_another_pass, second_order, with_other_data])
@pytest.mark.parametrize("same_input", [False, True])
def test_several_passes(x, layer, backward, same_input):
    @matchbox.batch
    def run(x):
        first = h = x[:, 0].sin()
        for step in x.unbind(1):
            h = layer(first if same_input else h).tanh() * h + step
        return h.sum()

    examples = [example.requires_grad_() for example in x.examples()]
    sources = [*examples, *layer.parameters()]
    assert_same_gradients(run, examples, sources, lambda total: backward(total, layer))


@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.parametrize("same_input", [False, True])
def test_a_pass_for_each_step(make, layer, inside, same_input):
    @matchbox.batch
    def run(x):
        first, losses, h = x[:, 0], [], x[:, 0]
        for step in x.unbind(1):
            loss = (layer(first if same_input else step) * h).square().sum()
            h = h.sin() * loss.detach().cos()
            if inside:
                loss.backward()
            else:
                losses.append(loss)
        return losses

    x, found = make((7, 7, 7), 4), []
    for inputs in (x.examples(), [x]):
        layer.zero_grad()
        for losses in map(run, inputs):
            for loss in losses:
                loss.backward()
        found.append([p.grad for p in layer.parameters()])
    torch.testing.assert_close(*found)


def test_a_changed_weight_fails_the_backward_pass(x, layer):
    @matchbox.batch
    def run(v):
        return [layer(v), layer(v), layer(v), layer(v)][-1].sum()

    total = run(x.sum(1).requires_grad_())
    with torch.no_grad():
        layer.weight.neg_()
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        total.backward()


@pytest.mark.parametrize("same_input", [False, True])
@pytest.mark.parametrize("computed", [False, True])
def test_what_an_example_never_uses_may_be_infinite(make, layer, same_input, computed):
    def run(x):
        h = x[:, 0]
        x = torch.cat([x, torch.full((1, 1, 4), torch.inf)], 1)
        first = h * (torch.inf if x.size(1) == 3 else 1.0) if computed else h
        if same_input and not computed and x.size(1) == 3:
            first = x[:, -1]
        for t, step in enumerate(x.unbind(1)):
            new = layer(first if same_input else step).sin() if computed else None
            if t == x.size(1) - 1 or x.size(1) == 3:
                break
            h = h.tanh() + (new if computed else layer(first if same_input else step))
        return h

    check(run, layer, make((9, 2, 6, 7), 4))


@pytest.mark.parametrize("kind", [nn.GRU, nn.LSTM])
def test_a_fused_layers_unused_result_may_be_nan(x, kind):
    model = kind(4, 4, batch_first=True).double()

    def run(x):
        used = x.size(1) % 2 == 0
        out = model(x + (0.0 if used else torch.nan))[0]
        return out if used else x

    check(run, model, x)


@pytest.mark.parametrize("seed", range(25))
def test_random_loops(make, layer, seed):
    rng = random.Random(seed)
    cell, actions = nn.GRUCell(4, 4).double(), rng.choices(range(9), k=4)

    def run(x):
        x = x * 1
        fixed, h = x[:, 0].cos(), x[:, -1].sin()
        for t, step in enumerate(x.unbind(1)):
            for action in actions:
                if action == 0:
                    h = cell(step, h)
                elif action == 1:
                    h = cell(fixed, h)
                elif action == 2:
                    h = (h + layer(step)).tanh()
                elif action == 3:
                    h = h * layer(x).mean(1)
                elif action == 4 and h.sum() > 0:
                    h = layer(fixed).sub_(h).sin()
                elif action == 5 and t == 4:
                    fixed.mul_(0.5 + h.detach().mean())
                elif action == 6:
                    h = h + torch.stack([layer(fixed) * row for row in x[0]]).mean(0)
                elif action == 7 and h[0, 0] > 0:
                    with torch.no_grad():
                        scale = layer(fixed)
                    h = h * scale
            if 8 in actions and t > 2 and step[0, 0] > 0.8:
                break
        return h

    with torch.set_grad_enabled(5 not in actions):  # The write would spoil what autograd saved.
        check(run, nn.ModuleList([layer, cell]), make(tuple(rng.choices(range(1, 12), k=5)), 4))


def test_a_result_goes_with_its_input(x, layer, monkeypatch):
    made, like = [], projections.like

    def noting(x, rows):
        made.append(weakref.ref(rows))
        return like(x, rows)

    def is_freed():
        return [ref() is None for ref in made]

    @matchbox.batch
    def run(x):
        y = x * 2
        layer(y), layer(y), layer(y)
        del y
        return is_freed()

    monkeypatch.setattr(projections, "like", noting)
    gc.disable()
    try:
        with torch.no_grad():
            assert set(run(x)) == {True}
    finally:
        gc.enable()
