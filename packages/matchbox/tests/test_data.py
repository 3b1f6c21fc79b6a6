from types import SimpleNamespace

import numpy as np
import pytest
import torch

from matchbox.data import batches


def ragged(rows, rank):
    shapes = np.array([row.shape for row in rows], np.int64).reshape(len(rows), rank)
    values = np.concatenate([np.zeros(0, np.float32), *(row.ravel() for row in rows)])
    return SimpleNamespace(values=values, shapes=shapes)


def convert(value, **options):
    return next(batches([{"x": value}], **options))["x"]


@pytest.mark.parametrize(
    "shapes",
    [
        [(3,), (0,), (1,)],
        [(2, 4), (5, 4)],
        [(3, 2), (3, 5)],
        [(2, 3, 2), (1, 4, 2)],
        [(), ()],
        [(2,)],
    ],
)
def test_ragged_rows_become_examples_without_a_copy(shapes):
    rows = [np.random.default_rng(0).random(shape, np.float32) for shape in shapes]
    source = ragged(rows, len(shapes[0]))
    batch = convert(source)
    torch.testing.assert_close(batch.examples(), [torch.tensor(row)[None] for row in rows])
    source.values[:] = 7
    assert all((example == 7).all() for example in batch.examples())


def test_columns_line_up_by_example():
    text = ragged([np.ones(2, np.float32), np.ones(3, np.float32)], 1)
    names = np.array(["a", "b"])
    item = {"text": text, "meta": {"label": np.array([10, 20]), "path": ["a", "b"], "name": names}}
    (batch,) = batches([item])
    assert (batch["text"].sum(1) + batch["meta"]["label"]).data.tolist() == [12, 23]
    assert batch["meta"]["path"] == ["a", "b"]
    assert batch["meta"]["name"] is names


def test_a_tensor_is_a_batch_too():
    labels = convert(torch.tensor([10, 20]))
    torch.testing.assert_close(labels.examples(), [torch.tensor([10]), torch.tensor([20])])


def test_a_dict_with_no_examples_is_skipped():
    items = [{"x": np.zeros(rows), "names": ["a"] * rows} for rows in (2, 0, 1, 0)]
    assert [batch["x"].batch_size for batch in batches(items)] == [2, 1]


def test_an_empty_batch_can_be_kept():
    for value in (ragged([], 1), ragged([], 2), np.zeros((0, 3))):
        batch = convert(value, keep_empty=True)
        assert (batch.batch_size, batch.examples(), len(batch.data)) == (0, [], 0)
        assert (batch * 2).sum().batch_sum() == 0


def test_memory_that_torch_cannot_share_is_copied():
    frozen = np.frombuffer(bytes([1, 2]), np.uint8)
    for array in (frozen, np.array([1, 2], ">i4"), np.array([2, 1])[::-1]):
        assert convert(array).data.tolist() == [1, 2]


def test_device():
    assert convert(np.zeros(2), device="meta").device.type == "meta"


def test_bad_input():
    with pytest.raises(TypeError, match="must yield dicts"):
        next(batches([np.zeros(2)]))
    with pytest.raises(ValueError, match=r"batch\['x'\]"):
        convert(SimpleNamespace(values=np.zeros(3), shapes=np.array([[2]])))


def rows(stream):
    return [batch["x"].data.tolist() for batch in stream]


def test_batches_can_be_iterated_again_but_an_iterator_cannot():
    again = batches([{"x": np.array([i])} for i in range(3)])
    assert len(again) == 3 and rows(again) == rows(again) == [[0], [1], [2]]
    assert next(again, None) is None
    once = iter(again)
    assert rows(once) and not rows(once)
    assert not hasattr(again, "state_dict")  # Or a trainer would think that it can resume.


def test_batches_of_a_generator_have_no_length():
    stream = batches({"x": np.array([i])} for i in range(3))
    assert stream and next(stream)["x"].data.tolist() == [0] and rows(stream) == [[1], [2]]
    with pytest.raises(TypeError):
        len(stream)


def test_the_epoch_reaches_a_sampler():
    data = [{"x": i} for i in range(8)]
    sampler = torch.utils.data.DistributedSampler(data, num_replicas=1, rank=0)
    stream = batches(torch.utils.data.DataLoader(data, 8, sampler=sampler))
    first = rows(stream)
    stream.set_epoch(1)
    assert first != rows(stream) == [list(sampler)]
