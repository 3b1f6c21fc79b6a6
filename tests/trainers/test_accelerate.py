"""An Accelerator on one process."""

import numpy as np
import pytest
import torch

import granular
import matchbox

accelerate = pytest.importorskip("accelerate")

ROWS = [{"id": i, "x": np.ones((1 + i % 3, 2), np.float32)} for i in range(10)]


@pytest.fixture
def accelerator():
    def reset():  # Accelerators share their state.
        accelerate.state.AcceleratorState._reset_state(True)
        accelerate.state.GradientState._reset_state()

    reset()
    yield accelerate.Accelerator(cpu=True)
    reset()


def batches(epochs=1):
    source = granular.sources.Epochs(ROWS, epochs=epochs)
    return matchbox.data.batches(granular.Loader(source, 4, ragged=["x"]))


def ids(stream):
    return [batch["id"].data.tolist() for batch in stream]


def test_a_state_from_after_an_epoch_resumes_at_the_next_one(accelerator, tmp_path):
    train = accelerator.prepare(batches())
    first = ids(train)
    accelerator.save_state(tmp_path)
    second = ids(train)
    accelerator.load_state(tmp_path)
    assert ids(train) == second != first


def test_a_state_from_an_epochs_last_step_has_nothing_left_of_it(accelerator, tmp_path):
    train = accelerator.prepare(batches())
    for _ in train:
        accelerator.save_state(tmp_path)
    second = ids(train)
    accelerator.load_state(tmp_path)
    assert [ids(train), ids(train)] == [[], second]


def test_each_loop_starts_anew_unless_the_loader_is_endless(accelerator):
    looked_at = batches()
    next(looked_at)
    finite, endless = accelerator.prepare(looked_at, batches(None))
    assert ids(finite) == ids(batches())  # As on a rank that had no look.
    next(iter(finite))
    assert len(ids(finite)) == 3
    assert ids(next(iter(endless)) for _ in range(2)) == ids(batches())[:2]
    assert not accelerator.gradient_state.in_dataloader


def test_the_last_sound_batch_ends_an_accumulation(accelerator):
    def read(row):
        if row["id"] >= 8:
            raise granular.CorruptBagError("damaged")
        return row

    source = granular.sources.Transform(ROWS, read)
    loader = granular.Loader(source, 4, workers=0, ragged=["x"], skip_damaged=True)
    train = accelerator.prepare(matchbox.data.batches(loader))
    assert [accelerator.gradient_state.end_of_dataloader for _ in train] == [False, True]


def test_batches_go_to_the_accelerators_device(accelerator):
    accelerator.state.device = torch.device("meta")
    assert next(iter(accelerator.prepare(batches())))["x"].is_meta
    assert next(iter(accelerator.prepare(batches(), device_placement=[False])))["x"].is_cpu


def test_a_loader_without_a_state_can_be_prepared(accelerator, tmp_path):
    train = accelerator.prepare(matchbox.data.batches([{"id": np.arange(2)}] * 2))
    assert [accelerator.gradient_state.end_of_dataloader for _ in train] == [False, True]
    accelerator.save_state(tmp_path)


def test_mistakes(accelerator):
    train = accelerator.prepare(batches())
    with pytest.raises(AttributeError, match="need no skip_first_batches"):
        accelerator.skip_first_batches(train, 1)
    with pytest.raises(TypeError, match="call of their own"):
        accelerator.gather_for_metrics((next(train)["x"], ["a"]))
