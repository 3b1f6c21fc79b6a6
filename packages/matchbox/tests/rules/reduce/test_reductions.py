"""What the cases cannot show: precision, several groups of lines, and errors."""

import pytest
import torch

import matchbox
from matchbox import MaskedBatch, private
from matchbox.testing import assert_matches_loop


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(200_000,), (3_000, 16)])
def test_long_sums_keep_their_precision(dtype, shape, device):
    examples = [torch.full((1, n, *shape[1:]), 0.1, dtype=dtype) for n in (shape[0], 3)]
    batch = MaskedBatch.fromlist(examples).to(device)
    assert_matches_loop(lambda x: (x.sum(), x.mean(1)), batch, strict=True)


def test_lines_in_several_groups_return_to_their_examples(make, device):
    def reduce(x):
        return x.softmax(1), x.logsumexp(1), x.max(1), x.amin(1), x.topk(1, 1), x.cumsum(2)

    assert_matches_loop(reduce, make((2, 9000, 5, 1), (2, 3, 1, 2), 3).to(device), strict=True)


def test_ties_fall_as_in_the_loop(make):
    def order(x):
        return x.sort(), x.sort(stable=True), x.topk(9), x.kthvalue(9), x.mode(), x.median(1)

    assert_matches_loop(order, make((300, 40, 1500, 40), high=5), strict=True)


def test_constant_values_have_no_deviation_and_no_gradient():
    x = MaskedBatch.fromlist([torch.full((1, n, 2), 0.1) for n in (7, 3, 1001)])
    assert_matches_loop(lambda x: x.std(1), x, strict=True, rtol=0, atol=0)


@pytest.mark.parametrize("width", [2, 40])
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_a_bad_value_stays_in_its_example(make, value, width):
    examples = make((3, 5, 2), width).examples()
    examples[1][0, 2] = value
    examples[2][0, :, 0] = value

    def reduce(x):
        return x.mean(1), x.max(1), x.amax(1), x.argmin(1), x.softmax(1), x.norm(dim=1), x.max()

    for index in range(7):  # One at a time, since a NaN gradient would hide the others.
        batch = MaskedBatch.fromlist(examples)
        assert_matches_loop(lambda x, index=index: reduce(x)[index], batch, strict=True)


def test_second_derivatives_pass_through_extremes(make):
    def gradient(x):
        return torch.autograd.grad(x.sum(), weight, create_graph=True)[0].square().sum()

    x, weight = make((3, 1, 4), 2), torch.randn(2).double().requires_grad_()
    batched = (x * weight).sin().amax(1).data
    looped = torch.cat([(own * weight).sin().amax(1) for own in x.examples()])
    torch.testing.assert_close(
        *(torch.autograd.grad(gradient(y), weight) for y in (batched, looped))
    )


@pytest.mark.parametrize(
    "op", ["max(1)", "amin()", "argmax(1)", "median(1)", "topk(1, 1)", "norm(torch.inf, 1)"]
)
def test_an_empty_example_raises_as_in_the_loop(make, op):
    with pytest.raises((IndexError, RuntimeError)) as caught:
        eval(f"x.{op}", {"x": make((2, 0), 3), "torch": torch})
    assert "example 1" in caught.value.__notes__[0]


def test_a_batch_of_no_examples_reduces_to_none():
    x = MaskedBatch(torch.zeros(0, 3, 2), torch.zeros(0, 3, 1), (True, False))
    for out in (x.mean(1), x.max(1).values, x.softmax(1), x.norm(), x.any()):
        assert out.examples() == []


@pytest.mark.parametrize("name", ["softmax", "softmin", "log_softmax"])
def test_softmax_chooses_a_dimension_as_pytorch_does(make, name):
    for x in (make((2, 3)), make((2, 3), 2)):
        with pytest.warns(UserWarning, match="Implicit dimension"):
            assert_matches_loop(getattr(torch.nn.functional, name), x, strict=True)


def test_autocast_gives_the_loops_dtypes(make, device):
    def reduce(x):
        return x.sum(1), x.mean(1), x.prod(1), x.softmax(1), x.norm(dim=1), x.cumsum(1)

    x = make((3, 1, 2), 2).to(device, torch.bfloat16)
    with torch.autocast(device, torch.bfloat16), torch.no_grad():
        assert_matches_loop(reduce, x, strict=True, rtol=0.02, atol=0.02)


def test_only_all_may_be_a_transformers_question(x, monkeypatch):
    monkeypatch.setattr(private, "is_detecting_causality", lambda: pytest.fail("It was asked."))
    assert_matches_loop(lambda x: (x[0] > 0).any(), x, strict=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("bins", [3, 7, 10, 64])
def test_histc_rounds_a_value_on_an_edge_as_the_kernel_does(dtype, bins):
    for low, high in (0, bins - 1), (-0.3, 1.1), (0.1, 0.7):
        edges = torch.linspace(low, high, bins + 1, dtype=dtype)
        near = [edges, edges.nextafter(edges + 1)[1:], edges.nextafter(edges - 1)[2:]]
        x = MaskedBatch.fromlist([own[None] for own in (*near, torch.arange(bins, dtype=dtype))])
        for ends in (low, high), ():
            assert_matches_loop(lambda x, e=ends: x.detach().histc(bins, *e), x, strict=True)


def test_in_searches_all_examples_at_once(make):
    @matchbox.batch
    def search(ids):
        return 2 in ids, ids.size(1) in torch.arange(3), ids[0, 0] not in ids[:, [0, -1]][:, 1:]

    with matchbox.explain() as report:
        assert_matches_loop(search, make((3, 1, 6, 2), high=4))
    assert not report.fallbacks
    assert not report.splits
