import copy

import pytest
import torch
from torch.testing import assert_close

from matchbox import MaskedBatch

tm = pytest.importorskip("torchmetrics")


def classes():
    return [torch.randn(1, 3) for _ in range(6)], [torch.tensor([i % 3]) for i in range(6)]


def tokens():
    lengths = (2, 5, 3)
    return [torch.randn(1, n, 4) for n in lengths], [torch.randint(4, (1, n)) for n in lengths]


def signals():
    return tuple([torch.randn(1, n) for n in (2, 5, 3)] for _ in range(2))


def losses():
    return (list(torch.rand(4, 1)),)


CASES = {
    "accuracy": (lambda: tm.Accuracy("multiclass", num_classes=3), classes),
    "auroc": (lambda: tm.AUROC("multiclass", num_classes=3), classes),
    "perplexity": (lambda: tm.text.Perplexity(), tokens),
    "error": (tm.MeanSquaredError, signals),
    "mean": (tm.MeanMetric, losses),
    "cat": (tm.CatMetric, losses),
    "copy": (lambda: copy.deepcopy(tm.MeanSquaredError()), signals),
    "collection": (
        lambda: tm.MetricCollection(tm.MeanSquaredError(), tm.MeanAbsoluteError()),
        signals,
    ),
    "arithmetic": (lambda: tm.MeanSquaredError() + tm.MeanAbsoluteError(), signals),
    "wrapper": (
        lambda: tm.ClasswiseWrapper(tm.Recall("multiclass", num_classes=3, average=None)),
        classes,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_a_metric_pools_the_examples_as_a_loop_would(name):
    make, data = CASES[name]
    torch.manual_seed(0)
    looped, updated, called = make(), make(), make()
    for _ in range(2):
        columns, latest = data(), make()
        for example in zip(*columns, strict=True):
            looped.update(*example)
            latest.update(*example)
        batches = [MaskedBatch.fromlist(column) for column in columns]
        updated.update(*batches)
        assert_close(called(*batches), latest.compute())
    assert_close(updated.compute(), looped.compute())
    assert_close(called.compute(), looped.compute())


def test_batches_must_have_as_many_examples():
    two, three = (MaskedBatch.fromlist([torch.ones(1, 2)] * count) for count in (2, 3))
    with pytest.raises(ValueError, match=r"\[2, 3\] examples"):
        tm.MeanSquaredError().update(two, three)
