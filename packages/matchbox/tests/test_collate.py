import collections
import multiprocessing

import numpy as np
import pytest
import torch

import matchbox
from matchbox.data import batches, collate

Pair = collections.namedtuple("Pair", "image label")


def sample(n):
    return {
        "tokens": list(range(n)),
        "pair": Pair(torch.ones(2, n + 1, 4 - n) * n, n),
        "frames": [np.full(2, i, ">f4") for i in range(n)],
        "words": ["w"] * n,
        "weight": n / 2,
    }


@pytest.mark.parametrize("workers", [0, 1])
def test_torchs_loader_gives_each_sample_as_an_example(workers):
    samples = [sample(n) for n in (0, 3, 1)]
    if workers and "fork" not in multiprocessing.get_all_start_methods():
        pytest.skip("a fresh interpreter cannot import Pair")
    options = {"num_workers": workers, "multiprocessing_context": "fork" if workers else None}
    (batch,) = torch.utils.data.DataLoader(samples, 3, collate_fn=collate, **options)
    assert [x[0].tolist() for x in batch["tokens"].examples()] == [[], [0, 1, 2], [0]]
    images = [x[0] for x in batch["pair"].image.examples()]
    torch.testing.assert_close(images, [each["pair"].image for each in samples])
    assert [x.shape for x in batch["frames"].examples()] == [(1, 0, 2), (1, 3, 2), (1, 1, 2)]
    assert batch["words"] == [[], ["w"] * 3, ["w"]]
    total = batch["tokens"].sum(1) + batch["pair"].label + batch["weight"]
    assert (total.dtype, total.data.tolist()) == (torch.float64, [0, 7.5, 1.5])


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"a": 0.5}, r"sample\['a'\] is torch.float64 of rank 0 in row 1"),
        ({"a": [1]}, "rank 1 in row 1"),
        ({"a": None}, "None in row 1"),
        ({"b": 1}, "other keys"),
        ((1,), "other keys"),
    ],
)
def test_samples_that_disagree_are_named(other, message):
    with pytest.raises(ValueError, match=message):
        collate([{"a": 1}, other])


def test_batches_moves_what_collate_made():
    (batch,) = batches([collate([sample(1), sample(2)])], "meta")
    assert batch["tokens"].is_meta and batch["pair"].image.is_meta


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_copies_beside_queued_work_arrive_whole():
    arrays = [np.full((8, 100_000), n, np.float32) for n in range(30)]
    busy, means = torch.ones(2048, 2048, device="cuda"), []
    for batch in batches(({"x": array} for array in arrays), "cuda"):
        busy = busy @ busy / 2048
        means.append(batch["x"].batch_mean("element"))
    torch.testing.assert_close(torch.stack(means).cpu(), torch.arange(30.0))


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_torchs_loader_can_pin_a_batch():
    samples = [{"x": torch.arange(n)} for n in (2, 3)]
    loader = torch.utils.data.DataLoader(samples, 2, collate_fn=collate, pin_memory=True)
    assert next(iter(loader))["x"].is_pinned()
    (batch,) = matchbox.data.batches(loader, "cuda")
    assert batch["x"].sum(1).data.tolist() == [1, 3]


def test_pinning_keeps_the_pinned_memory(monkeypatch):
    pinned = []  # Real pinning needs an accelerator.
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda x: pinned.append(x + 0) or pinned[-1])
    batch = collate([torch.arange(2), torch.arange(3)]).pin_memory()
    assert [batch.values.data_ptr()] == [x.data_ptr() for x in pinned]
    assert batch.sum(1).data.tolist() == [1, 3]


def test_lists_may_mix_integers_and_floats():
    batch = collate([[1, 2.5], [0.5]])
    assert [x[0].tolist() for x in batch.examples()] == [[1, 2.5], [0.5]]
    assert collate([[2**53 + 1, 0.5]]) == [[2**53 + 1, 0.5]]


def test_the_largest_integers_arrive_exactly():
    assert collate([2**64 - 1]).examples()[0].tolist() == [2**64 - 1]
    (batch,) = batches([{"x": np.array([2**64 - 1], np.ulonglong)}])
    assert batch["x"].examples()[0].tolist() == [2**64 - 1]


def test_a_numpy_mask_is_not_dropped():
    array = np.ma.array([1, 2], mask=[False, True])
    assert collate([array])[0] is array
    assert next(batches([{"x": array}]))["x"] is array
