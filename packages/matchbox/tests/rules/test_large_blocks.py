"""Large examples are moved and measured block by block. Here small ones pass for large."""

import pytest
import torch

import matchbox
from matchbox.rules.linalg import distances
from matchbox.rules.operands import size_groups
from matchbox.testing import assert_matches_loop
from matchbox.values import layout

from .harness import CASES, NEED_TORCH_2_13, evaluate, evaluate_for_some, prepare

WITH_BLOCKS = [
    case
    for case in CASES
    if case.kind in ("ANY_LENGTH", "NOT_EMPTY") and ("m" in case.names or "cdist" in case.code)
]


@pytest.fixture(autouse=True, params=["together", "alone"])
def _as_if_blocks_were_large(request, monkeypatch, as_if_large):
    monkeypatch.setattr(layout, "_BLOCK_ROWS", 0)
    if request.param == "alone":
        monkeypatch.setitem(size_groups._GROUP_COST, "cpu", 0)


def test_the_cases_with_two_dynamic_dimensions(make):
    for case in WITH_BLOCKS:
        if case.code in NEED_TORCH_2_13 and torch.__version__ < "2.13":
            continue
        runs = [(evaluate_for_some, "uneven"), (evaluate, "empty")]
        for function, lengths in runs[: 1 + (case.kind == "ANY_LENGTH")]:
            args, parameters = prepare(case, make, lengths, "cpu")
            try:
                assert_matches_loop(function, *args, parameters=parameters, strict=True)
            except Exception as error:
                error.add_note(f"In {case}, with {lengths} lengths.")
                raise


def chamfer(p, q):
    gaps = torch.cdist(p, q)
    return gaps.min(1).values.mean() + gaps.min(2, keepdim=True).values.mean(), gaps.argmax(-2)


def neighbours(p, q):
    return torch.cdist(p[0], q[0]).topk(2, largest=False)


def kernel(p, q):
    return (-torch.cdist(p, q)).softmax(1).mT @ p


def ties_and_nan(p, q):
    gaps = torch.cdist(p, q).round()
    gaps = gaps.masked_fill(gaps == 3, torch.nan).detach()
    return gaps.min(1), gaps.max(2), gaps.nan_to_num().long().max(1)


def unused_for_some(p, q):
    scaled = (torch.cdist(p, q) * (p.size(1) % 2)).min(1).values.sqrt()
    return scaled if p.size(1) % 2 else q[..., 0]


def second_derivative(p, q):
    p = p.detach().requires_grad_()
    (slope,) = torch.autograd.grad(chamfer(p, q)[0], p, create_graph=True)
    return slope.square()


@pytest.mark.parametrize("sparse", [0, 10**6])
@pytest.mark.parametrize("program", [chamfer, neighbours, kernel, ties_and_nan, unused_for_some])
def test_distances(make, program, sparse, monkeypatch):
    monkeypatch.setattr(distances, "_SPARSE", sparse)
    p, q = make((30, 3, 41, 2), 3), make((27, 9, 5, 33), 3)
    assert_matches_loop(matchbox.batch(program), p, q, strict=True)


def test_the_gradient_of_distances_has_a_gradient(make):
    p, q = make((30, 41), 3), make((27, 5), 3)
    assert_matches_loop(matchbox.batch(second_derivative), p, q)


def test_few_points_are_at_no_distance_from_themselves(make):
    p = make((5, 40), 3).float() + 100
    assert not torch.cdist(p, p).examples()[0][0].diagonal().any()


def test_a_vectorised_jacobian(make):
    p, q = make((30, 3), 3), make((4, 9), 3)

    def batched(scale):
        return matchbox.batch(kernel)(p * scale, q).sum().data

    def looped(scale):
        return torch.stack(
            [kernel(a * scale, b).sum() for a, b in zip(p.examples(), q.examples(), strict=True)]
        )

    scale, jacobian = torch.ones(3).double(), torch.autograd.functional.jacobian
    torch.testing.assert_close(jacobian(batched, scale, vectorize=True), jacobian(looped, scale))
