"""A module that is given a batch draws for each example, without the decorator too."""

import random
import threading

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrize
from torch.utils.checkpoint import checkpoint

import matchbox
from matchbox import BatchError, MaskedBatch
from matchbox.testing import assert_matches_loop
from matchbox.values.base import differs


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@pytest.fixture
def zeros():
    return MaskedBatch.fromlist([torch.zeros(1, 64)] * 3)


def count(batch):
    return len(batch.data.unique(dim=0))


DRAWS = {
    "randn": lambda x: x + torch.randn(x.shape),
    "scalar": lambda x: x + torch.rand([]),
    "integers": lambda x: x + torch.randperm(64),
    "in place": lambda x: x + torch.empty(1, 64).normal_(),
    "data.new": lambda x: x + x.new(64).uniform_(),
    "plain input": lambda x: x + F.dropout(torch.ones(64)),
    "distribution": lambda x: x + torch.distributions.Normal(0.0, 1.0).sample((64,)),
    "no batch argument": lambda x: x + Calling(torch.randn)(64),
    "decorated": lambda x: x + matchbox.batch(Calling(torch.randn))(64),
}


@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
def test_draws(zeros, draw):
    model = Calling(draw)
    assert count(model(zeros)) == count(model(x=zeros)) == 3
    assert count(nn.Sequential(model)(zeros)) == 3
    assert count(Calling(lambda given: draw(given["x"]))({"x": zeros})) == 3
    assert type(model(torch.zeros(1, 64))) is torch.Tensor
    assert not torch.overrides.has_torch_function((torch.ones(1),))


@pytest.mark.parametrize("name", ["add_state", "add_metrics"])
def test_a_module_with_the_methods_of_a_metric_draws_for_each_example(zeros, name):
    lookalike = type("Lookalike", (Calling,), {name: lambda self: None})
    assert count(lookalike(lambda x: x + torch.rand(64))(zeros)) == 3


def test_in_a_hook_of_one_of_pytorchs_modules(zeros):
    layer = nn.Tanh()
    layer.register_forward_hook(lambda module, inputs, output: output + torch.randn(64))
    assert count(layer(zeros)) == 3


class Augmenter:
    def __init__(self, draw):
        self.draw = draw

    def __call__(self, x):
        return x + self.draw()


class Inheriting(Calling):
    def forward(self, x):
        return super().forward(x)


class Shifted(nn.Module):
    @property
    def shift(self):
        return random.random()

    def forward(self, x):
        return x + self.shift


def hooked():
    layer = nn.Tanh()
    layer.register_forward_hook(lambda module, inputs, output: output + random.random())
    return layer


def parametrized():
    layer, noise = nn.Linear(64, 64), Calling(lambda bias: bias + random.random())
    return parametrize.register_parametrization(layer, "bias", noise)


def layer_drop(x):
    for bit in range(30):
        if torch.rand([]) < 0.5:
            continue
        x = x + 1.3**bit
    return x


class Noisy(nn.Module):
    def __init__(self, fill):
        super().__init__()
        self.fill, self.noise = fill, nn.Buffer(torch.zeros(64))

    def forward(self, x):
        self.fill(self)
        return x + self.noise


def fill(self):
    self.noise.normal_()


def copy_in(self):
    self.noise.copy_(torch.randn(64).tanh())


REWRITTEN = {
    "python": lambda: Calling(lambda x: x + random.random()),
    "numpy": lambda: Calling(lambda x: x + np.random.normal()),
    "own generator": lambda: Calling(Augmenter(np.random.default_rng(0).normal)),
    "new generator": lambda: Calling(lambda x: x + np.random.default_rng().normal()),
    "object": lambda: Calling(Augmenter(random.random)),
    "super": lambda: Inheriting(Augmenter(random.random)),
    "property": Shifted,
    "hook": hooked,
    "parametrization": parametrized,
    "condition": lambda: Calling(layer_drop),
    "FloatTensor": lambda: Calling(lambda x: x + torch.FloatTensor(x.size()).normal_()),
    "data.new": lambda: Calling(lambda x: x + x.data.new(x.size()).normal_()),
    "filled buffer": lambda: Noisy(fill),
    "copied buffer": lambda: Noisy(copy_in),
}


@pytest.mark.parametrize("build", REWRITTEN.values(), ids=REWRITTEN)
def test_draws_that_need_rewritten_code(zeros, build):
    def pooled(x):
        y = inner(x)
        return y, y.batch_mean()

    inner, outer = build(), Calling(pooled)
    for model in build(), matchbox.batch(nn.Sequential(build())), lambda x: outer(x)[0]:
        assert count(model(zeros)) == count(model(zeros)) == 3
    assert not differs([vars(inner)])


def test_a_batch_in_an_object_and_a_parametrization(zeros):
    assert count(Calling(lambda given: given.draw + torch.randn(64))(Augmenter(zeros))) == 3
    layer = nn.Linear(64, 4)
    parametrize.register_parametrization(layer, "bias", Calling(lambda w: w + torch.randn(4)))
    assert count(layer(zeros)) == 3


def test_a_call_that_is_made_again_has_its_effects_once(x):
    class Busy(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.calls, self.log = nn.BatchNorm1d(4, dtype=x.dtype), 0, []

        def forward(self, x, cache):
            self.calls += 1
            self.log.append(1), seen.append(1)
            cache["keys"] = torch.cat([cache["keys"], x], 1)
            return self.norm(x.mT) + torch.rand(()) + random.random()

    def outcome(model):
        torch.manual_seed(0), random.seed(0), seen.clear()
        y = model(x, cache := {"keys": x})
        return y.data, cache["keys"].data, model.state_dict(), model.calls, model.log, [*seen]

    seen = []
    torch.testing.assert_close(outcome(Busy()), outcome(matchbox.batch(Busy())))


def test_a_call_that_cannot_be_made_again_is_refused(zeros):
    with pytest.raises(BatchError, match="drew with Python or NumPy"):
        Calling(lambda x: x.add_(1) + random.random())(zeros)


def test_a_draw_that_starts_later_is_refused(zeros, monkeypatch):
    monkeypatch.setattr(threading, "active_count", lambda: 1)  # Other tests leave threads.
    for draw in random.random, np.random.random:
        model = Calling(torch.neg)
        model(zeros)
        model.function = Augmenter(draw)
        with pytest.raises(BatchError, match="drew with Python or NumPy"):
            model(zeros)


def test_a_draw_on_the_whole_batch_counts_once(x):
    def contrast(x):
        left = F.dropout(plain, 1e-12)
        return (left @ torch.cat(x.mean(1).examples()).T).logsumexp(1).mean()

    def pooled(x):
        return x.batch_mean() * plain.sum() * (1 + random.random() * 0)

    plain = torch.randn(x.batch_size, 4, dtype=x.dtype, requires_grad=True)
    for function in contrast, pooled:
        loss, expected = Calling(function)(x), function(x)
        assert type(loss) is torch.Tensor
        torch.testing.assert_close(*((y, torch.autograd.grad(y, plain)) for y in (loss, expected)))


def test_but_cannot_serve_the_examples_too(x):
    def both(x):
        noise = torch.randn(4)
        return noise * (x + noise).batch_mean()

    with pytest.raises(BatchError, match="then used them with a tensor that holds the whole"):
        Calling(both)(x)


def test_a_seed_is_refused_in_a_module_that_looks_across(x):
    def project(x):
        return (x * torch.randn(4, generator=torch.Generator().manual_seed(0))).batch_mean()

    with pytest.raises(BatchError, match="seeded a generator"):
        Calling(project)(x)


def test_a_module_may_still_look_across_examples(x):
    def padded(x):
        return MaskedBatch(F.dropout(x.data) + torch.randn(x.data.shape), x.mask, x.dims)

    def by_hand(x):
        return MaskedBatch.fromlist([e + torch.randn(e.shape) for e in x.examples()])

    def shuffled(x):
        return x.batch_select(torch.randperm(x.batch_size))

    for function in padded, by_hand, shuffled, lambda x: x + torch.randn(x.maxsize()):
        torch.manual_seed(0)
        expected = function(x).data
        torch.manual_seed(0)
        assert Calling(function)(x).data.equal(expected)
    assert type(Calling(lambda x: (x + torch.rand(4)).batch_mean())(x)) is torch.Tensor


def test_but_then_cannot_share_a_draw(zeros):
    def peek(x):
        return x - x.batch_mean() + torch.randn(x.shape) * 2

    with pytest.raises(BatchError, match=r"test_modules.py:\d+: All examples would share"):
        Calling(peek)(zeros)


def test_weights_are_drawn_once(zeros):
    model = Calling(nn.LazyLinear(3))
    assert model(zeros).shape == (1, 3) and type(model.function.weight) is nn.Parameter


class Missing(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = None
        self.register_buffer("features", None)

    def forward(self, x):
        if self.weight is None:
            self.weight = nn.Parameter(torch.randn(x.size(-1), dtype=x.dtype) / 2)
        if self.features is None:
            self.features = torch.randn(4)
        return x * self.weight + self.features


@pytest.mark.parametrize("decorate", [matchbox.batch, lambda module: module])
def test_so_are_those_that_a_module_finds_missing(x, decorate):
    model = decorate(Missing())
    torch.testing.assert_close(model(x).examples(), list(map(model, x.examples())))
    assert type(model.weight) is nn.Parameter and type(model.features) is torch.Tensor
    assert_matches_loop(model, x, parameters=model.parameters())


def test_and_those_of_a_lazy_module_in_a_branch(x):
    layer, norm = nn.LazyLinear(4, dtype=x.dtype), nn.LazyBatchNorm1d(dtype=x.dtype).eval()
    run = matchbox.batch(lambda x: norm(layer(x).mT).mT if x.size(1) > 2 else x)
    torch.testing.assert_close(run(x).examples(), list(map(run, x.examples())))


def test_noise_that_the_next_example_would_use_is_refused(zeros):
    class Late(Noisy):
        def forward(self, x):
            x = x + self.noise
            self.noise.normal_()
            return x

    noise = torch.zeros(64)
    for model in Late(None), Calling(lambda x: x + noise.normal_()):
        with pytest.raises(BatchError, match="normal_ would write each example's own values"):
            model(zeros)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_draws_the_same_again(x, reentrant):
    def scale(x):
        return x * torch.rand(4)

    for inner in Calling(scale), scale:
        x = x.detach().requires_grad_()
        y = Calling(lambda x, inner=inner: checkpoint(inner, x, use_reentrant=reentrant))(x)
        y.batch_sum().backward()
        torch.testing.assert_close((x.grad * x).data, y.data)
