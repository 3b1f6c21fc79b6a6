"""Train with Lightning or accelerate on forked ranks, which share the time that imports take.

Each run writes what each of its ranks saw to FOLDER/NAME-RANK.pt.
"""

import gc
import multiprocessing
import os
import signal
import socket
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torchmetrics
from torch import nn

import granular
import matchbox
from granular.sources import Epochs

EARLY_METRIC = torchmetrics.MeanSquaredError()  # From before the first batch.
matchbox.data.batches([])
assert not {"accelerate", "lightning"} & set(sys.modules)

import accelerate  # noqa: E402  After the first batch.
import lightning  # noqa: E402

FOLDER = Path(sys.argv[1])
# With 4 in a batch, the last step has one example for two ranks.
ROWS = [{"id": i, "x": np.full((1 + i % 4, 2), i / 10, np.float32)} for i in range(17)]


def batches(kind, rows=ROWS):
    if kind == "torch":
        loader = torch.utils.data.DataLoader(rows, 4, collate_fn=matchbox.data.collate)
    else:
        loader = granular.Loader(Epochs(rows, epochs=1), 4, ragged=["x"], shard_id="auto")
    return matchbox.data.batches(loader)


class Model(nn.Linear):
    def __init__(self):
        torch.manual_seed(0)
        super().__init__(2, 1)

    @matchbox.batch
    def forward(self, x):
        return (super().forward(x) - 1).square().mean()


def die():
    torch.distributed.is_initialized() and torch.distributed.barrier()
    os.kill(os.getpid(), signal.SIGKILL)


class Module(lightning.LightningModule):
    def __init__(self, dies_at):
        super().__init__()
        self.model, self.error, self.dies_at = Model(), EARLY_METRIC, dies_at
        self.trained, self.validated = [], []

    def training_step(self, batch, index):
        if self.global_step == self.dies_at:
            die()
        self.trained.append(batch["id"].data.tolist())
        loss = self.model(batch["x"]).batch_mean()
        self.log("loss", loss, sync_dist=True)  # So every rank must take every step.
        return loss

    def validation_step(self, batch, index):
        self.validated += batch["id"].data.tolist()
        self.log("id", batch["id"].float().batch_mean(), sync_dist=True)
        self.error(batch["x"], 0 * batch["x"])
        self.log("error", self.error)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def with_lightning(ranks, kind="granular", dies_at=None, resumes=False):
    module, folder = Module(dies_at), FOLDER / f"lightning{ranks}"
    saving = lightning.pytorch.callbacks.ModelCheckpoint(folder, "last", every_n_train_steps=5)
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=ranks,
        max_epochs=3,
        callbacks=[saving] if dies_at else [],
        enable_checkpointing=bool(dies_at),
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    checkpoint = folder / "last.ckpt" if resumes else None
    trainer.fit(module, batches(kind), batches(kind), ckpt_path=checkpoint)
    logged = {key: float(value) for key, value in trainer.callback_metrics.items()}
    module.validated.clear()
    trainer.validate(module, batches(kind, ROWS[:3]), verbose=False)
    weight = module.model.weight.detach()
    return {"trained": module.trained, "weight": weight, "few": module.validated, **logged}


def with_accelerate(ranks, kind="granular", dies_at=None, resumes=False):
    train, validation, model = batches(kind), batches(kind), Model()
    accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    model, optimizer, train, validation = accelerator.prepare(model, optimizer, train, validation)
    folder, trained, synced = FOLDER / f"accelerate{ranks}", [], []
    if resumes:
        accelerator.load_state(folder)
    saved = len(train) + 2  # After an accumulation, in the second epoch.
    step = saved if resumes else 0
    for _ in range(int(resumes), 3):
        for batch in train:
            if step == dies_at:
                die()
            with accelerator.accumulate(model):
                accelerator.backward(model(batch["x"]).batch_mean())
                optimizer.step()
                optimizer.zero_grad()
            trained.append(batch["id"].data.tolist())
            synced.append(accelerator.sync_gradients)
            step += 1
            if dies_at and step == saved:
                accelerator.save_state(folder)
    next(iter(validation))
    gathered = {"ids": [], "plain": [], "x": []}
    for batch in validation:
        x = accelerator.pad_across_processes(batch["x"], dim=1)
        both = accelerator.gather_for_metrics({"id": batch["id"].sum(), "x": x})
        gathered["ids"] += both["id"].data.tolist()
        gathered["x"] += both["x"].examples()
        gathered["plain"] += accelerator.gather_for_metrics(batch["id"].data).tolist()
    if ranks > 1:
        with pytest.raises(matchbox.BatchError, match="batch_sum"):
            accelerator.reduce(batch["id"])
    weight = accelerator.unwrap_model(model).weight.detach()
    return {"trained": trained, "synced": synced, "weight": weight, **gathered}


def with_a_group(ranks):
    def outcome(run):
        try:
            return [batch["id"].tolist() for batch in run()]
        except ValueError as error:
            return str(error)

    def make(batch=4, **options):
        return granular.Loader(ROWS, batch, ragged=["x"], **options)

    def by_default(loader):
        loader.shard_by_default()
        return loader

    def in_processes():
        source = granular.sources.Transform(ROWS, lambda row: next(make(1)) and row)
        return granular.Loader(source, 4, workers=1, ragged=["x"], shard_id="auto")

    untold, automatic, working = make(), make(shard_id="auto"), iter(in_processes())
    torch.distributed.init_process_group("gloo")
    runs = {
        "untold": make,
        "untold before": lambda: untold,
        "only counted": lambda: make(num_shards=2),
        "whole": lambda: make(num_shards=1),
        "automatic": lambda: make(shard_id="auto"),
        "by default": lambda: by_default(make()),
        "whole by default": lambda: by_default(make(num_shards=1)),
        "automatic before": lambda: automatic,
        "workers": lambda: working,
        "too few": lambda: (
            {"id": b["id"].data} for b in matchbox.data.batches(make(1, shard_id="auto"))
        ),
    }
    return {name: outcome(run) for name, run in runs.items()}


def run_rank(name, function, rank, ranks, port, options):
    signal.alarm(300)  # A rank that hangs must not outlive the test.
    if ranks > 1:
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), WORLD_SIZE=str(ranks))
        os.environ.update(LOCAL_RANK=str(rank), LOCAL_WORLD_SIZE=str(ranks))
        if function is not with_lightning:  # Its own launcher does not set this.
            os.environ["RANK"] = str(rank)
    torch.save(function(ranks, **options), FOLDER / f"{name}-{rank}.pt")
    if ranks > 1:
        torch.distributed.barrier()


def launch(name, function, ranks, **options):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    fork = multiprocessing.get_context("fork")
    arguments = [(name, function, rank, ranks, port, options) for rank in range(ranks)]
    processes = [fork.Process(target=run_rank, args=each) for each in arguments]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    codes = {process.exitcode for process in processes}
    assert -signal.SIGKILL in codes if "dies_at" in options else codes == {0}, (name, codes)


gc.freeze()  # Or the ranks' collections would walk, and so copy, all that is imported.
launch("group", with_a_group, 2)
for trainer, function in {"lightning": with_lightning, "accelerate": with_accelerate}.items():
    for ranks in (1, 2):
        launch(f"{trainer}-{ranks}-whole", function, ranks)
        launch(f"{trainer}-{ranks}-killed", function, ranks, dies_at=8)
        launch(f"{trainer}-{ranks}-resumed", function, ranks, resumes=True)
    launch(f"{trainer}-2-torch", function, 2, kind="torch")
