"""Lightning's Trainer on one process. An unbroken run is the oracle for a resumed one."""

import contextlib

import numpy as np
import pytest
import torch
from torch import nn

import granular
import matchbox
from granular.sources import Epochs

lightning = pytest.importorskip("lightning")
ModelCheckpoint = lightning.pytorch.callbacks.ModelCheckpoint

ROWS = [{"id": i, "x": np.full((1 + i * 7 % 5, 2), i, np.float32)} for i in range(14)]
# With this budget, the first three passes differ in length.
BUDGET = granular.Bucket("x", budget=8, window=5)
QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}


def loader(epochs=1, plan=None):
    return granular.Loader(Epochs(ROWS, epochs=epochs), 4, ragged=["x"], plan=plan)


def batches(**options):
    return matchbox.data.batches(loader(**options))


def ids(batch):
    return (batch["id"].data if torch.is_tensor(batch["id"]) else batch["id"]).tolist()


class Module(lightning.LightningModule):
    def __init__(self, fails_at=None):
        super().__init__()
        self.layer, self.fails_at = nn.Linear(2, 1), fails_at
        self.trained, self.validated = [], []

    def training_step(self, batch, index):
        if self.global_step == self.fails_at:
            raise ZeroDivisionError
        self.trained.append(ids(batch))
        return self.layer.weight.sum()

    def on_validation_start(self):
        self.validated.append([])

    def validation_step(self, batch, index):
        self.validated[-1] += ids(batch)

    def predict_step(self, batch):
        return self.layer(batch["x"])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def trainer(*callbacks, **options):
    saves = bool(callbacks)
    return lightning.Trainer(
        accelerator="cpu", callbacks=list(callbacks), enable_checkpointing=saves, **QUIET, **options
    )


def fit(train, validation=None, *callbacks, resume=None, **options):
    module = Module()
    trainer(*callbacks, **options).fit(module, train, validation, ckpt_path=resume)
    return module


def flat(lists):
    return [item for each in lists for item in each]


def passes(source, count):
    return [[ids(batch) for batch in source] for _ in range(count)]


@pytest.mark.parametrize("make", [loader, batches])
@pytest.mark.parametrize("plan", [None, BUDGET])
def test_each_epoch_is_a_whole_pass_and_is_validated_on_everything(make, plan):
    expected = passes(loader(plan=plan), 3)
    assert plan is None or len({len(each) for each in expected}) > 1
    train, validation = make(plan=plan), make(plan=plan)
    next(iter(train)), next(iter(validation))  # A look at a batch loses nothing.
    module = fit(train, validation, max_epochs=3)
    assert module.trained == flat(expected)
    assert [sorted(each) for each in module.validated[1:]] == [list(range(14))] * 3


def test_limited_epochs_shuffle_anew_and_validate_on_the_same_batches():
    limits = {"limit_train_batches": 2, "limit_val_batches": 2}
    module = fit(batches(), batches(), max_epochs=3, **limits)
    assert module.trained == [batch for each in passes(loader(), 3) for batch in each[:2]]
    assert module.validated == [module.trained[0] + module.trained[1]] * 4


@pytest.mark.parametrize("epochs", [1, None])
def test_a_loader_that_is_made_anew_for_each_epoch_goes_on(epochs):
    module, options = Module(), {"max_epochs": 3, "limit_train_batches": 4}
    module.train_dataloader = lambda: batches(epochs=epochs)
    trainer(reload_dataloaders_every_n_epochs=1, **options).fit(module)
    assert module.trained == fit(batches(epochs=epochs), **options).trained


def test_the_training_loader_may_validate_only_between_its_passes():
    both = batches()
    assert fit(both, both, max_epochs=2).trained == flat(passes(loader(), 2))
    for both in batches(), loader(epochs=None):
        with pytest.raises(ValueError, match="second Loader"):
            fit(both, both, max_steps=4, val_check_interval=2)


@pytest.mark.parametrize("lost", [{4, 5, 6, 7}, {12, 13}, {8, 9, 10, 11, 12, 13}])
def test_an_epoch_whose_batches_are_damaged_ends_as_usual(lost):
    def read(row):
        if row["id"] in lost:
            raise granular.CorruptBagError("damaged")
        return row

    class Scheduled(Module):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]

    source = granular.sources.Transform(ROWS, read)
    train = granular.Loader(source, 4, workers=0, ragged=["x"], skip_damaged=True)
    module, fitting = Scheduled(), trainer(max_epochs=2, accumulate_grad_batches=4)
    fitting.fit(module, matchbox.data.batches(train), batches())
    assert flat(module.trained) == [i for i in range(14) if i not in lost] * 2
    assert len(module.validated[1:]) == fitting.global_step == 2
    assert fitting.optimizers[0].param_groups[0]["lr"] == 0.1 / 4
    assert train.stats()["skipped"] == 2 * len(lost)


RUNS = {
    "epochs": ({}, {"max_epochs": 3}),
    "steps": ({}, {"max_steps": 10}),
    "budget": ({"plan": BUDGET}, {"max_epochs": 3}),
    "limited": ({}, {"max_epochs": 3, "limit_train_batches": 2}),
    "endless": ({"epochs": None}, {"max_steps": 6, "val_check_interval": 2}),
    "endless epochs": ({"epochs": None}, {"max_epochs": 3, "limit_train_batches": 2}),
}
SAVES = {
    "step": {"every_n_train_steps": 1},
    "epoch": {"save_on_train_epoch_end": True},
    "validation": {"save_on_train_epoch_end": False},
}


@pytest.mark.parametrize("save", SAVES)
@pytest.mark.parametrize("run", RUNS)
def test_a_run_resumes_from_every_checkpoint(run, save, tmp_path):
    data, options = RUNS[run]
    saving = ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, **SAVES[save])
    whole = fit(batches(**data), batches(), saving, **options).trained
    files = list(tmp_path.iterdir())
    assert files
    for file in files:
        step = int(file.stem.removeprefix("step="))
        assert fit(batches(**data), batches(), resume=file, **options).trained == whole[step:], step


@pytest.mark.parametrize("make", [loader, batches])
@pytest.mark.parametrize("epochs", [1, None])
@pytest.mark.parametrize("stop", [3, 4])
def test_a_run_that_has_stopped_can_be_saved_and_extended(make, epochs, stop, tmp_path):
    whole = fit(make(epochs=epochs), max_steps=10).trained
    first = trainer(max_steps=stop)
    first.fit(Module(), make(epochs=epochs))
    first.save_checkpoint(tmp_path / "last.ckpt")
    rest = fit(make(epochs=epochs), resume=tmp_path / "last.ckpt", max_steps=10).trained
    assert rest == whole[stop:]


@pytest.mark.parametrize("save", ["step", "epoch"])
def test_a_module_that_asks_for_the_number_of_steps_resumes(save, tmp_path):
    class Scheduled(Module):
        def configure_optimizers(self):
            assert self.trainer.estimated_stepping_batches == 8
            return super().configure_optimizers()

    whole, saving = Scheduled(), ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, **SAVES[save])
    trainer(saving, max_epochs=2).fit(whole, batches())
    for step in {"step": [3, 4, 5], "epoch": [4]}[save]:
        rest = Scheduled()
        trainer(max_epochs=2).fit(rest, batches(), ckpt_path=tmp_path / f"step={step}.ckpt")
        assert rest.trained == whole.trained[step:]


@pytest.mark.parametrize("step", [2, 3, 4])
def test_a_step_that_raised_is_taken_again(step, tmp_path):
    saving = lightning.pytorch.callbacks.OnExceptionCheckpoint(tmp_path, "last")
    with contextlib.suppress(ZeroDivisionError):
        trainer(saving, max_epochs=2).fit(Module(fails_at=step), batches())
    rest = fit(batches(), resume=tmp_path / "last.ckpt", max_epochs=2).trained
    assert rest == flat(passes(loader(), 2))[step:]


@pytest.mark.parametrize("kind", ["granular", "torch"])
def test_logged_values_count_each_example_once(kind):
    class Logging(Module):
        def validation_step(self, batch, index):
            own = batch["x"].mean()
            self.log("mean", own.batch_mean())
            self.log_dict({"own": own, "length": batch["x"].size(1)})
            self.log("most", own, reduce_fx="max")
            self.log(
                "element", batch["x"].batch_mean("element"), batch_size=batch["x"].batch_numel()
            )
            with pytest.raises(ValueError, match="one number for each example"):
                self.log("all", batch["x"])
            with pytest.raises(matchbox.BatchError, match="batch_sum"):
                self.all_gather(own)
            assert self.all_gather(own.batch_sum()) == own.batch_sum()

    plain = torch.utils.data.DataLoader(ROWS, 4, collate_fn=matchbox.data.collate)
    (logged,) = trainer().validate(
        Logging(), plain if kind == "torch" else batches(), verbose=False
    )
    expected = {"mean": 6.5, "own": 6.5, "most": 13}
    expected["length"] = np.mean([len(row["x"]) for row in ROWS])
    expected["element"] = np.concatenate([row["x"] for row in ROWS]).mean()
    assert logged == pytest.approx(expected)


def test_batches_are_converted_moved_and_predicted():
    module = Module()
    outputs = trainer(precision="64-true").predict(module, batches())
    order = flat(passes(loader(), 1)[0])
    expected = [module.layer(torch.tensor(ROWS[i]["x"])[None].double()) for i in order]
    torch.testing.assert_close([x for output in outputs for x in output.examples()], expected)
    moved = module.transfer_batch_to_device(next(batches()), torch.device("meta"), 0)
    assert moved["x"].is_meta and moved["x"].batch_size == 4
