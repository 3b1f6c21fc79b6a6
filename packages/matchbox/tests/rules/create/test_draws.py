"""Random draws: their distribution, their independence, and `generator=`."""

import pytest
import torch
import torch.nn.functional as F

import matchbox
from matchbox import MaskedBatch

COUNT = 1500  # Examples of each length. A mean's standard error is below 0.03 deviations.

# A draw for an example `x` of `t` ones, with the mean and variance of its first element.
DRAWS = {
    "randperm": (lambda x, t, g: torch.randperm(t, generator=g), "uniform"),
    "randint": (lambda x, t, g: torch.randint(t, (2,), generator=g), "uniform"),
    "randint_like": (lambda x, t, g: torch.randint_like(x, t, generator=g), "uniform"),
    "multinomial": (lambda x, t, g: x.multinomial(1, generator=g), "uniform"),
    "multinomial of all": (lambda x, t, g: x.multinomial(t, generator=g), "uniform"),
    "normal": (lambda x, t, g: torch.normal(x, t, generator=g), lambda t: (1, t * t)),
    "normal of a size": (lambda x, t, g: torch.normal(t, 2, (1,), generator=g), lambda t: (t, 4)),
    "poisson": (lambda x, t, g: torch.poisson(x * t, generator=g), lambda t: (t, t)),
    "bernoulli_": (
        lambda x, t, g: x.clone().bernoulli_(x / t, generator=g),
        lambda t: (1 / t, (t - 1) / t**2),
    ),
    "shared mean": (
        lambda x, t, g: torch.normal(mean=torch.ones(2, device=x.device), std=1.0, generator=g),
        lambda t: (1, 1),
    ),
}


@matchbox.batch
def run(draw, x, generator):
    return draw(x, x.size(1), generator).flatten()[0].double()


@pytest.fixture(scope="module")
def ones():
    return MaskedBatch.fromlist([torch.ones(1, t) for t in (2, 5) * COUNT])


def assert_moments(drawn, moments):
    for values, t in zip(drawn.view(COUNT, 2).T, (2, 5), strict=True):
        mean, variance = ((t - 1) / 2, (t * t - 1) / 12) if moments == "uniform" else moments(t)
        assert values.mean().item() == pytest.approx(mean, abs=5 * (variance / COUNT) ** 0.5)
        assert values.var().item() == pytest.approx(variance, rel=0.25)


@pytest.mark.parametrize(("draw", "moments"), DRAWS.values(), ids=DRAWS)
def test_a_draw_has_its_distribution_and_uses_its_generator(ones, draw, moments, device):
    def sample(seed):
        with matchbox.explain(strict=True), torch.device(device):
            return run(draw, ones.to(device), torch.Generator(device).manual_seed(seed)).data

    state, drawn = torch.get_rng_state(), sample(0)
    assert_moments(drawn, moments)
    assert torch.equal(drawn, sample(0))
    assert not torch.equal(drawn, sample(1))
    assert torch.equal(state, torch.get_rng_state())


def test_gumbel_softmax_picks_among_an_examples_own_positions(ones):
    assert_moments(F.gumbel_softmax(ones, hard=True).argmax().data.double(), "uniform")


def test_a_draw_without_replacement_is_a_permutation(x):
    @matchbox.batch
    def orders(x):
        return torch.randperm(x.size(1)), x[0, :, 0].exp().multinomial(x.size(1))

    for batch in orders(x):
        for order, length in zip(batch.examples(), x.size(1).examples(), strict=True):
            assert sorted(order.tolist()) == list(range(length))
