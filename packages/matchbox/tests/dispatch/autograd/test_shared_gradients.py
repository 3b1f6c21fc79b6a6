"""Code that gets a plain tensor's gradient gives the loop's result if it is linear, or raises."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import matchbox
from matchbox import BatchError
from matchbox.testing import assert_matches_loop

MASK = torch.eye(4, dtype=torch.bool)
SEEN = []
SUM = "would get the sum of all examples"


def zeroed(g):
    g = g.clone()
    g[MASK] = 0
    return g


def scattered(g):
    out = torch.zeros_like(g)
    out[MASK] = g[MASK]
    return out


def checked(g):
    assert not g.isnan().any()
    return g


LINEAR = {
    "same": lambda g: g,
    "scaled": lambda g: -g * MASK / 3,
    "where": lambda g: torch.where(MASK, g, 0),
    "products": lambda g: (g + g.T) @ MASK.double() - g.mean(),
    "zeros": torch.zeros_like,
    "numpy": lambda g: torch.from_numpy(g.numpy() * 2),
    **{f.__name__: f for f in (zeroed, scattered, checked)},
}
OTHER = {
    "clamp": lambda g: g.clamp(-1, 1),
    "wide clamp": lambda g: g.clamp(-1e4, 1e4),
    "in place": lambda g: g.clone().clamp_(min=0),
    "hardtanh": F.hardtanh,
    "unit": lambda g: g / g.norm(),
    "sign": lambda g: g.sign(),
    "square": lambda g: g * g,
    "offset": lambda g: g + MASK,
    "fill": lambda g: g.masked_fill(MASK, 1),
    "threshold": lambda g: g * (g > 0),
    "ones": lambda g: torch.ones_like(g),
    "numpy": lambda g: torch.from_numpy(g.numpy().clip(-1, 1)),
    "item": lambda g: SEEN.append(g.sum().item()) or g,
    "kept": lambda g: SEEN.append(g.detach()) or g,
}


def custom(change):
    class Function(torch.autograd.Function):
        @staticmethod
        def forward(ctx, w):
            return w.round()

        @staticmethod
        def backward(ctx, g):
            return change(g)

    return lambda w: Function.apply(w)


def hooked(change):
    def hook(w):
        w = w * 2
        w.register_hook(change)
        return w

    return hook


def checkpointed(change):
    return lambda w: checkpoint(custom(change), w, use_reentrant=False)


class Model(nn.Module):
    def __init__(self, prepare):
        super().__init__()
        self.weight, self.prepare = nn.Parameter(torch.randn(4, 4).double()), prepare

    def forward(self, x):
        return (x @ self.prepare(self.weight)).tanh()


either_way = pytest.mark.parametrize("decorate", [matchbox.batch, lambda f: f], ids=["@", "bare"])
ways = pytest.mark.parametrize("way", [custom, hooked, checkpointed])


@either_way
@ways
@pytest.mark.parametrize("change", LINEAR.values(), ids=LINEAR)
def test_linear_code_works_on_the_sum(x, way, change, decorate):
    assert_matches_loop(decorate(Model(way(change))), x, strict=True)


@either_way
@ways
@pytest.mark.parametrize("change", OTHER.values(), ids=OTHER)
def test_other_code_is_refused(x, way, change, decorate):
    model = decorate(Model(way(change)))
    for _ in range(2):
        with pytest.raises(BatchError, match=SUM):
            model(x).batch_sum().backward()
    model(x.batch_select([0])).batch_sum().backward()


def test_the_remedies_work(x):
    weight, clip = torch.randn(4, 4).double().requires_grad_(), custom(OTHER["clamp"])
    own = matchbox.batch(lambda x: x @ clip(weight + x.new_zeros(())))
    assert_matches_loop(own, x, parameters=[weight])
    matchbox.batch(torch.matmul)(x, clip(weight)).batch_sum().backward()
    torch.testing.assert_close(weight.grad[:, 0], x.values.sum(0).clamp(-1, 1))


def test_a_backward_runs_once(x):
    calls = []
    Model(custom(lambda g: calls.append(1) or g * 2))(x).batch_sum().backward()
    assert calls == [1]


@matchbox.batch
def train(model, x):
    model(x).sum().backward()


@pytest.mark.parametrize(
    "change", [OTHER["clamp"], OTHER["kept"], lambda g: SEEN.append(g.tolist())]
)
def test_a_parameters_hook_gets_the_sum_only_outside(x, change):
    model = Model(torch.sin)
    handle = model.weight.register_hook(change)
    with pytest.raises(BatchError, match=SUM):
        train(model, x)
    matchbox.batch(model)(x).batch_sum().backward()
    handle.remove()
    with pytest.raises(BatchError, match=SUM):
        matchbox.batch(lambda x: (model.weight.register_hook(change), model(x)))(x)[
            1
        ].batch_sum().backward()
    model(x.examples()[0]).sum().backward()


def test_a_parameters_linear_hook_works_inside(x):
    model = Model(torch.sin)
    model.weight.register_hook(zeroed)
    for example in x.examples():
        train(model, example)
    expected, model.weight.grad = model.weight.grad, None
    train(model, x)
    torch.testing.assert_close(model.weight.grad, expected)


def test_nor_does_a_hook_after_accumulation_get_it_inside(x):
    model, seen = Model(torch.sin), []
    model.weight.register_post_accumulate_grad_hook(seen.append)
    with pytest.raises(BatchError, match=SUM):
        train(model, x)
    model(x).batch_sum().backward()
    assert len(seen) == 1


@either_way
def test_a_modules_backward_hook_gets_each_examples_own(x, decorate):
    inner = nn.Tanh()
    inner.register_full_backward_hook(lambda _, inputs, outputs: (inputs[0].clamp(-0.1, 0.1),))
    assert_matches_loop(decorate(Model(inner)), x)
