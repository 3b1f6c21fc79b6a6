"""The fallback runs examples of one shape together, but only where that is the loop's answer."""

import warnings

import pytest
import torch
import torch.nn.functional as F

import matchbox
from matchbox.testing import assert_matches_loop

LENGTHS = (3, 5, 3, 3, 5, 5) * 2
WEIGHT = torch.linspace(-1, 1, 16, dtype=torch.float64).view(4, 4).requires_grad_()


@pytest.fixture
def x(make):
    return make(LENGTHS, 4)


def square(x):
    return x[0] @ x[0].mT + torch.eye(x.size(1), dtype=x.dtype)


def check(function, *args):
    """How each fallback ran."""
    with warnings.catch_warnings(action="error"), matchbox.explain() as report:
        assert_matches_loop(matchbox.batch(function), *args, parameters=[WEIGHT])
    return {entry.each for entry in report.fallbacks}


@pytest.mark.parametrize(
    "op",
    [
        lambda x: torch.trapezoid(x),
        lambda x: torch.fft.rfft2(square(x)),
        lambda x: torch.linalg.vander(x.sum(1), N=x.size(1)),
        lambda x: torch.linalg.solve(square(x), x[0] @ WEIGHT),
        lambda x: torch.linalg.slogdet(square(x)).logabsdet,
        lambda x: torch.kron(x @ x.mT, WEIGHT),
        lambda x: square(x).inverse().is_contiguous(),
        lambda x: torch.fft.rfft2(square(x).mT).is_contiguous(),
        lambda x: torch.trapezoid(x).add_(1),
    ],
)
def test_ops_run_for_each_shape(x, op):
    assert check(op, x) == {"shape"}


@pytest.mark.parametrize(
    "op",
    [
        lambda x: torch.kron(x.sum(), WEIGHT.detach().float()),  # Promotion.
        lambda x: torch.unique(x.detach(), sorted=False),
        lambda x: torch.linalg.eigh(square(x)).eigenvalues,
        lambda x: torch.histogram(x.detach(), 3),  # `vmap` would loop.
        lambda x: torch.kron(x[:, :0], x),
    ],
)
def test_others_run_for_each_example(x, op):
    assert check(op, x) == {"example"}


def test_few_examples_of_each_shape_run_alone(make):
    assert check(lambda x: torch.trapezoid(x), make((1, 2, 3, 3), 4)) == {"example"}


def test_a_result_that_is_a_view_stays_one(x):
    def write(x):
        torch.linalg.diagonal(x[:, :3]).zero_()
        torch.atleast_3d(x).mul_(2)
        return x

    check(write, x)


def test_each_example_draws_for_itself(x):
    draws = matchbox.batch(lambda x: torch.poisson(x.new_full((50,), 9.0)))(x)
    assert len({tuple(example.tolist()) for example in draws.examples()}) == len(LENGTHS)


def test_only_the_examples_with_an_error_go_to_its_handler(x):
    def factor(x):
        try:
            return torch.linalg.cholesky(square(x) * x[0, 0, 0].sign())
        except RuntimeError:
            return x.new_zeros(2, 2)

    assert "example" in check(factor, x)


def test_an_unused_result_stays_out_of_the_gradient(x):
    def run(x):
        used = x[0, 0, 0] > 0
        value = torch.linalg.slogdet(square(x) * used * WEIGHT[0, 0].exp())[1]
        return value if used else x.sum()

    assert check(run, x) == {"shape"}


def test_a_fork_goes_on(make):
    def run(x):
        return torch.stack([torch.trapezoid(step).abs() for step in x[0]])

    x = make((2, 5, 3), 4)
    assert check(run, x) == {"shape"}
    with matchbox.explain() as report:
        matchbox.batch(run)(x)
    assert [entry.calls for entry in report.fallbacks] == [1]
    assert "trapezoid ran per shape (it has no rule)" in str(report)


def test_strict_refuses_it(x):
    with pytest.raises(matchbox.BatchError, match="for each shape"), matchbox.explain(strict=True):
        torch.trapezoid(x)


def test_a_value_out_of_range_raises_as_in_the_loop(x):
    with pytest.raises(RuntimeError, match="between 0 and 1"):
        F.binary_cross_entropy(x, x.sigmoid())


def test_the_users_vmap_may_still_loop(x):
    torch.histogram(x, 3)
    with warnings.catch_warnings(action="ignore"):
        assert torch.vmap(lambda row: torch.histc(row, 3))(torch.ones(2, 4)).shape == (2, 3)
