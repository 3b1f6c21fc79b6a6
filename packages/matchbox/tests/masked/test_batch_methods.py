"""Joining, selecting and averaging examples."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import matchbox
from matchbox import BatchError, MaskedBatch


def assert_holds(batch, examples, sources):
    """The batch has these examples, and passes gradients to `sources` as they do."""
    assert_close(batch.examples(), examples)
    assert batch.batch_size == len(examples)
    if examples:
        sides = [
            sum((i + 1) * e.sin().sum() for i, e in enumerate(side))
            for side in (batch.examples(), examples)
        ]
        assert_close(*(torch.autograd.grad(s, sources, materialize_grads=True) for s in sides))


@pytest.fixture
def examples(device):
    shapes = [(3, 2), (0, 1), (1, 4), (2, 2)]
    return [torch.randn(1, a, 2, b, device=device, requires_grad=True) for a, b in shapes]


@pytest.mark.parametrize(
    ("index", "chosen"),
    [
        (2, [2]),
        (-1, [3]),
        (np.int32(1), [1]),
        (torch.tensor(-4), [0]),
        (slice(1, None), [1, 2, 3]),
        (slice(None, None, -2), [3, 1]),
        ([3, -4, 3, 1], [3, 0, 3, 1]),
        ((torch.tensor(2), 0), [2, 0]),
        (range(2), [0, 1]),
        (np.array([2, 0], np.uint8), [2, 0]),
        (torch.tensor([-2, 2]), [2, 2]),
        ([True, False, False, True], [0, 3]),
        (torch.tensor([False, True, True, False]), [1, 2]),
        ([], []),
        (lambda x: x.size(1) > 1, [0, 3]),
        (lambda x: x.size(1) < 9, [0, 1, 2, 3]),  # A plain True, not position 1.
        (lambda x: x.size(1) > 9, []),
        (lambda x: (x * 0 + 1).sum() > 8, [0]),
        (lambda x: (x == x).flatten(1).any(1), [0, 2, 3]),
    ],
)
def test_select(examples, index, chosen):
    batch = MaskedBatch.fromlist(examples)
    selected = batch.batch_select(index(batch) if callable(index) else index)
    assert selected.dims == batch.dims
    assert_holds(selected, [examples[i] for i in chosen], examples)


def test_selections_line_up_and_own_their_memory(x):
    before = x.data
    part = x.batch_select(slice(2))
    part += x.sum().batch_select([0, 1])
    assert_close(part.examples(), [e + e.sum() for e in x.examples()[:2]])
    assert x.data.equal(before)


@pytest.mark.parametrize(
    ("index", "kind", "message"),
    [
        (6, IndexError, "Example 6 is out of range"),
        ([0, -7], IndexError, "Example -7 is out of range"),
        ([True], IndexError, "has 1 entries"),
        ([0.5], TypeError, "float64"),
        ([[0]], TypeError, r"shape \(1, 1\)"),
        (None, TypeError, "takes an int"),
        (lambda x: x > 0, TypeError, "one bool for each"),
        (lambda x: x.size(1), TypeError, "one bool for each"),
        (lambda x: x.batch_select([0]).sum() > 0, IndexError, "has 1 entries"),
    ],
)
def test_a_bad_selection(x, index, kind, message):
    with pytest.raises(kind, match=message):
        x.batch_select(index(x) if callable(index) else index)


@pytest.mark.parametrize("cuts", [[], [1], [2], [1, 2, 3]])
def test_cat(examples, cuts):
    parts = [examples[a:b] for a, b in zip([0, *cuts], [*cuts, 4], strict=True)]
    first, *rest = map(MaskedBatch.fromlist, parts)
    joined = first.batch_cat(first.batch_select([]), *rest)
    assert joined.dims == (True, False, True)
    assert_holds(joined, examples, examples)
    assert_close(first.sum().batch_cat(*(x.sum() for x in rest)).data, joined.sum().data)


def test_a_bad_join(x):
    with pytest.raises(ValueError, match=r"Batch 1 is torch\.float32"):
        x.batch_cat(x.float())
    with pytest.raises(ValueError, match="rank 2"):
        x.batch_cat(x.sum(1))
    with pytest.raises(TypeError, match="separate arguments"):
        x.batch_cat([x, x])


@pytest.mark.parametrize(
    "use", [lambda x: x.batch_cat(x), lambda x: x.batch_select(0), lambda x: x.batch_numel()]
)
def test_one_example_cannot_see_the_others(x, use):
    with pytest.raises(BatchError, match="call it outside"):
        matchbox.batch(use)(x)


def test_micro_batches_add_up_to_the_whole(x):
    layer = torch.nn.Linear(4, 2, dtype=x.dtype)
    parts = [layer(x.batch_select(part)).square() for part in (slice(2), slice(2, None), [])]
    totals = {
        "element": sum(p.batch_sum() for p in parts) / sum(p.batch_numel() for p in parts),
        "example": sum(p.mean().batch_sum() for p in parts) / sum(p.batch_size for p in parts),
    }
    assert not totals["element"].isclose(totals["example"])
    for per, total in totals.items():
        sides = total, layer(x).square().batch_mean(per)
        assert_close(*sides)
        assert_close(*(torch.autograd.grad(s, layer.weight, retain_graph=True) for s in sides))


def test_a_sum_that_keeps_the_shape(make):
    for x in (make((2, 2, 2), 3).sum(1), make(3, (2, 2, 2))):
        torch.testing.assert_close(x.batch_sum(keep_shape=True), sum(x.examples()))
        scaled = sum(own * own.max() for own in x.examples())
        torch.testing.assert_close(x.batch_sum(keep_shape=True, scales=x.max()), scaled)
        torch.testing.assert_close(x.batch_sum(scales=x.max()), scaled.sum())
        with pytest.raises(ValueError, match="one number"):
            x.batch_sum(scales=x)
    with pytest.raises(ValueError, match="one shape"):
        make((2, 3), 3).batch_sum(keep_shape=True)


@pytest.mark.parametrize("form", ["counts", "list", "tensor", "mask", "mask per element"])
def test_weights_give_the_mean_over_labels_though_an_example_has_none(form):
    layer = torch.nn.Linear(4, 3)
    labels = [torch.tensor([own]) for own in ([0, -100, 2], [-100, -100], [1], [2, 2, 0, 1])]
    inputs = [torch.randn(1, own.size(1), 4) for own in labels]
    expected = F.cross_entropy(layer(torch.cat(inputs, 1)).mT, torch.cat(labels, 1))
    x, y = MaskedBatch.fromlist(inputs), MaskedBatch.fromlist(labels)
    counts = (y != -100).sum()
    if form.startswith("mask"):
        losses = F.cross_entropy(layer(x).mT, y, reduction="none")
        found = losses.batch_mean("element" if "per" in form else None, weights=y != -100)
    else:
        losses = F.cross_entropy(layer(x).mT, y, reduction="sum") / counts  # One is 0 / 0.
        weights = {"counts": counts, "list": counts.data.tolist(), "tensor": counts.data}[form]
        found = losses.batch_mean(weights=weights)
    assert_close(found, expected)
    assert_close(*(torch.autograd.grad(loss, layer.weight) for loss in (found, expected)))


def test_weights_for_examples_and_for_elements():
    x = MaskedBatch.fromlist([torch.tensor([[1.0, 3.0]]), torch.tensor([[8.0]])])
    assert x.batch_mean(weights=[3, 1]) == (3 * 2 + 8) / 4
    assert x.batch_mean("element", weights=[1, 2]) == (1 + 3 + 2 * 8) / 4
    assert x.batch_mean(weights=x.size(1)) == x.batch_mean("element")
    assert x.batch_mean(weights=x.size(0)) == x.batch_mean()
    assert x.batch_mean("example", weights=x > 2) == (3 + 8) / 2
    assert x.where(x > 2, torch.nan).batch_mean(weights=x > 2) == (3 + 8) / 2
    scale = torch.ones((), requires_grad=True)
    nothing = (x * scale).batch_mean(weights=x > 9)
    nothing.backward()
    assert (nothing.item(), scale.grad) == (0, None)
    with pytest.raises(ValueError, match="there are 2 examples"):
        x.batch_mean(weights=[1, 2, 3])
    with pytest.raises(ValueError, match="weights have rank 2"):
        x[..., None].batch_mean(weights=x)
