"""Small matrices, where one example's trouble must not reach the others."""

import pytest
import torch
from torch import linalg

import matchbox
from matchbox.testing import assert_matches_loop


def moments(x):
    return x[0].mT @ x[0] + torch.eye(4, dtype=x.dtype)


@pytest.mark.parametrize("op", [linalg.eigh, lambda a: linalg.svd(a)[1::-1]])
def test_equal_values_where_only_others_use_the_vectors(x, op):
    @matchbox.batch
    def run(x):
        short = x.size(1) < 4
        values, vectors = op(moments(x * (0 if short else 1)))
        return values if short else vectors

    assert_matches_loop(run, x, strict=True)


def test_an_unused_singular_matrix_stays_out_of_the_gradient(x):
    weight = torch.randn(4, 4, dtype=torch.float64, requires_grad=True)

    @matchbox.batch
    def run(x):
        used = x.size(1) > 2
        value = linalg.slogdet(moments(x) * weight * used).logabsdet
        return value if used else x.sum()

    assert_matches_loop(run, x, parameters=[weight], strict=True)


def test_only_the_examples_with_an_error_go_to_its_handler(x):
    @matchbox.batch
    def run(x):
        try:
            return linalg.cholesky(moments(x) * (x.size(1) - 2.5))
        except RuntimeError:
            return x.new_zeros(4, 4)

    assert_matches_loop(run, x)


def test_a_right_side_that_is_vectors_for_some_examples_only(make):
    a, b = make((2, 3, 4), 3, 3)[0], torch.randn(3, 3, dtype=torch.float64)
    assert_matches_loop(matchbox.batch(lambda a: linalg.solve(a, b).sum()), a)


def test_a_reshape_of_the_result_copies_as_in_the_loop(x):
    def run(x):
        inverse = linalg.inv(moments(x).detach())
        inverse.reshape(-1).zero_()
        return inverse

    assert_matches_loop(matchbox.batch(run), x, strict=True)
