"""What all examples share, when only some change it: modes, seeds, flags and gradients."""

import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import matchbox
from matchbox import BatchError
from matchbox.testing import assert_matches_loop

HERE = r"test_modes.py:\d+: "


@pytest.fixture
def layer():
    return nn.Linear(4, 4, dtype=torch.float64)


class Doubling(nn.Module):
    def forward(self, x):
        return x * 2 if self.training else x


@pytest.mark.parametrize(
    "model",
    [
        nn.Dropout(1.0),
        Doubling(),
        nn.Sequential(Doubling(), nn.Sequential(nn.Dropout(1.0))),
        nn.TransformerEncoderLayer(4, 2, 8, dropout=1.0, batch_first=True, dtype=torch.float64),
    ],
    ids=lambda model: type(model).__name__,
)
@pytest.mark.parametrize("switch", [nn.Module.eval, lambda model: model.train(False)])
def test_eval_in_a_branch_is_for_its_examples(x, model, switch):
    @matchbox.batch
    def run(x):
        if x.size(1) > 2:
            switch(model)
        y = model(x)
        model.train()
        return y

    assert_matches_loop(run, x, parameters=model.parameters())
    assert all(module.training is True for module in model.modules())


def test_a_mode_may_be_given_by_a_value_for_each_example(x):
    @matchbox.batch
    def run(x):
        y = model.train(x.size(1) > 2)(x)
        model.train()
        return y

    model = nn.Sequential(Doubling())
    assert_matches_loop(run, x)
    with pytest.raises(BatchError, match=HERE + "The grad mode would differ"):
        matchbox.batch(lambda x: torch.set_grad_enabled(x.size(1) > 2))(x)


def test_a_mode_cannot_be_left_to_differ(x):
    model = nn.Sequential(nn.Dropout())
    with pytest.raises(BatchError, match=HERE + "Only some examples leave this Sequential"):
        matchbox.batch(lambda x: x.size(1) > 2 and model.eval() is None)(x)
    assert model.training is model[0].training is True


CHANGES = {
    "manual_seed": lambda layer: torch.manual_seed(0),
    "set_rng_state": lambda layer: torch.set_rng_state(torch.get_rng_state()),
    "generator": lambda layer: torch.default_generator.manual_seed(0),
    "random": lambda layer: random.seed(0),
    "numpy": lambda layer: np.random.seed(0),
    "requires_grad_": lambda layer: layer.weight.requires_grad_(False),
    "module": lambda layer: layer.requires_grad_(False),
    "requires_grad": lambda layer: setattr(layer.weight, "requires_grad", False),
    "grad": lambda layer: setattr(layer.bias, "grad", layer.bias.detach()),
    "float": lambda layer: layer.float(),
    "tensor hook": lambda layer: layer.weight.register_hook(torch.neg),
    "module hook": lambda layer: layer.register_forward_hook(print),
    "grad mode": lambda layer: torch.set_grad_enabled(False),
    "dtype": lambda layer: torch.set_default_dtype(torch.float64),
    "autocast": lambda layer: torch.set_autocast_enabled("cpu", True),
    "device": lambda layer: torch.set_default_device("meta"),
}


def in_a_branch(x, change, layer):
    if x.size(1) > 2:
        change(layer)


def in_a_loop(x, change, layer):
    for step in range(x.size(1)):
        if step == 2:
            change(layer)


def after_a_return(x, change, layer):
    if x.size(1) <= 2:
        return
    change(layer)


def in_an_expression(x, change, layer):
    return x.size(1) > 2 and change(layer) is None


@pytest.mark.parametrize("place", [in_a_branch, in_a_loop, after_a_return, in_an_expression])
@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_that_would_reach_the_others_is_refused(x, layer, change, place):
    with pytest.raises(BatchError, match=HERE + "Only some examples"):
        matchbox.batch(place)(x, change, layer)
    assert layer(torch.ones(4, dtype=torch.float64)).requires_grad and layer.weight.requires_grad
    assert (torch.ones(2, 2) @ torch.ones(2, 2)).dtype is torch.float32


def test_changes_that_reach_no_others_are_made(x, layer):
    @matchbox.batch
    def run(x):
        if x.size(1) > 2:
            layer.weight.requires_grad_()
            own = layer.bias.detach().requires_grad_()
            with torch.no_grad():
                if x.size(1) > 3:
                    return x + own
            return layer(x) * torch.ones(4).requires_grad_()
        return x

    assert_matches_loop(run, x, parameters=layer.parameters())


def own_generator(x):
    if x.size(1) > 2:
        generator = torch.Generator()
        generator.manual_seed(x.size(1))
        return torch.rand(3, generator=generator), torch.empty(2).normal_(generator=generator)
    return random.Random(1).random(), np.random.default_rng(x.size(1)).normal()


def fixed_projection(x):
    generator = torch.Generator().manual_seed(0)
    return x @ torch.randn(4, 2, generator=generator, dtype=x.dtype)


def seeded_by_all(x):
    torch.manual_seed(1), random.seed(2), np.random.seed(3)
    return x * torch.rand(4) + torch.randn(()) + random.random() + np.random.rand()


class Running(nn.Module):
    def forward(self, x):
        return seeded_by_all(x), fixed_projection(x)


@pytest.mark.parametrize("function", [own_generator, fixed_projection, seeded_by_all, Running()])
def test_a_seed_gives_the_loops_numbers(x, function):
    assert_matches_loop(function if isinstance(function, Running) else matchbox.batch(function), x)


def test_draws_are_independent_again_after_fork_rng(x):
    @matchbox.batch
    def draw(x):
        with torch.random.fork_rng():
            torch.manual_seed(0)
            fixed = torch.rand(())
        return fixed, torch.rand(())

    torch.rand(1)
    fixed, free = draw(x)
    assert type(fixed) is torch.Tensor and len(free.data.unique()) == 6


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_after_a_seed_draws_the_same_again(x, reentrant):
    @matchbox.batch
    def run(x):
        torch.manual_seed(0)
        return checkpoint(lambda x: x * torch.rand(4), x, use_reentrant=reentrant)

    y = run(x.requires_grad_())
    y.batch_sum().backward()
    torch.testing.assert_close((x.grad * x).data, y.data)


READS = {
    "norm": lambda layer: layer.weight.grad.norm(),
    "clip": lambda layer: nn.utils.clip_grad_norm_(layer.parameters(), 1.0),
    "clip values": lambda layer: nn.utils.clip_grad_value_(layer.parameters(), 1.0),
    "step": lambda layer: torch.optim.SGD(layer.parameters()).step(),
    "getattr": lambda layer: [getattr(p, "grad", None) for p in layer.parameters()],
}


@pytest.mark.parametrize("read", READS.values(), ids=READS)
def test_the_sum_of_gradients_is_not_passed_off_as_one_examples(x, layer, read):
    @matchbox.batch
    def train(x):
        layer.zero_grad()
        layer(x).sum().backward()
        return read(layer)

    with pytest.raises(BatchError, match=HERE + "The .grad of a plain tensor holds the sum"):
        train(x)
    alone = x.batch_select([0])
    train(alone)


def test_nor_by_a_name_from_before_the_pass(x, layer):
    @matchbox.batch
    def train(x):
        gradient = layer.weight.grad
        layer(x).sum().backward()
        return gradient.norm()

    layer.weight.grad = torch.zeros_like(layer.weight)
    with pytest.raises(BatchError, match="holds the sum"):
        train(x)


def test_gradients_can_be_cleared_and_added_up(x, layer):
    optimizer = torch.optim.SGD(layer.parameters())

    @matchbox.batch
    def train(x):
        optimizer.zero_grad(set_to_none=False)
        if layer.bias.grad is not None:
            layer.bias.grad.zero_()
        layer(x).sum().backward()

    train(x), train(x)
    assert layer.bias.grad.tolist() == [22] * 4
