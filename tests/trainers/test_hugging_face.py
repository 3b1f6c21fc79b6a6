"""Granular's data in our Trainer, and sentence-transformers. As a script, it starts two ranks."""

import copy
import datetime
import gc
import multiprocessing
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers as hf
from torch.testing import assert_close

import granular
import matchbox.hf
from granular import Bucket, Loader, Pack
from granular.sources import Epochs

pytestmark = pytest.mark.timeout(600)  # For starting ranks, and for the imports of a first test.

COUNT = 25
RAGGED = ["input_ids", "labels"]
SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}


@pytest.fixture(autouse=True)
def _quick_collections():
    """The Trainer collects garbage as it starts, which would walk all that is imported."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Each example's first token is its number."""
    path, rng = tmp_path_factory.mktemp("hf") / "data", np.random.default_rng(0)
    spec = {"input_ids": "array", "labels": "array", "name": "utf8"}
    with granular.DatasetWriter(path, spec) as writer:
        for index in range(COUNT):
            ids = np.array([index, *rng.integers(0, COUNT, rng.integers(1, 9))], np.uint16)
            writer.append({"input_ids": ids, "labels": ids, "name": str(index)})
    return path


class Recording(matchbox.hf.Trainer):
    kill = None  # The step at which to stop, and how.

    def training_step(self, model, inputs, num_items_in_batch=None):
        if self.kill and self.state.global_step == self.kill[0]:
            self.kill[1]()
        self.seen.append(inputs["input_ids"][:, 0].tolist())
        return super().training_step(model, inputs, num_items_in_batch)


def trainer_of(folder, train=None, evaluation=None, **options):
    torch.manual_seed(0)
    model = hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=COUNT, num_hidden_layers=1, **SIZES))
    quiet = {"report_to": "none", "disable_tqdm": True, "use_cpu": True}
    saving = "steps" if "save_steps" in options else "no"
    args = hf.TrainingArguments(str(folder), save_strategy=saving, **quiet, **options)
    trainer = Recording(model, args, None, train, evaluation)
    trainer.seen = []
    return trainer


def interrupt():
    raise KeyboardInterrupt


def shuffled(path, epochs=1, batch=4, **options):
    return Loader(Epochs(granular.open(path), epochs=epochs), batch, ragged=RAGGED, **options)


KINDS = {
    "reader": granular.open,
    "loader": shuffled,
    "batches": lambda path: matchbox.data.batches(shuffled(path)),
    "endless": lambda path: shuffled(path, None),
    "budget": lambda path: shuffled(path, 1, 9, plan=Bucket("input_ids", budget=32, window=9)),
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_resumed_run_sees_the_examples_of_an_unbroken_one(kind, data, tmp_path):
    options = {"max_steps": 10, "gradient_accumulation_steps": 2}
    options["restore_callback_states_from_checkpoint"] = kind == "batches"
    whole, resumed = (trainer_of(tmp_path, KINDS[kind](data), **options) for _ in range(2))
    broken = trainer_of(tmp_path, KINDS[kind](data), save_steps=2, **options)
    whole.train()
    broken.kill = 3 if kind == "loader" else 6, interrupt
    with pytest.raises(KeyboardInterrupt):
        broken.train()
    resumed.train(resume_from_checkpoint=True)
    seen = [index for step in whole.seen for index in step]
    assert sorted(seen[:COUNT]) == sorted(seen[COUNT : 2 * COUNT]) == list(range(COUNT))
    assert seen[:COUNT] != seen[COUNT : 2 * COUNT]
    assert 0 < len(resumed.seen) < len(whole.seen)
    assert resumed.seen == whole.seen[-len(resumed.seen) :]
    assert_close(resumed.model.state_dict(), whole.model.state_dict(), rtol=0, atol=0)


def test_each_epoch_is_one_pass_though_they_differ_in_length(data, tmp_path):
    def loader():
        return shuffled(data, 1, 9, plan=Bucket("input_ids", budget=20, window=5))

    plain = loader()
    passes = [[[int(x[0]) for x in batch["input_ids"]] for batch in plain] for _ in range(3)]
    assert len({len(each) for each in passes}) > 1
    first, second, third = passes
    whole = trainer_of(tmp_path, loader(), num_train_epochs=2.5, save_steps=len(first + second))
    whole.train()
    assert whole.seen == first + second + third[: (len(third) + 1) // 2]
    ends = [f"checkpoint-{len(steps)}" for steps in (first + second, whole.seen)]
    for name, rest in zip(ends, [whole.seen[len(first + second) :], []], strict=True):
        resumed = trainer_of(tmp_path, loader(), num_train_epochs=2.5)
        resumed.train(str(tmp_path / name))
        assert resumed.seen == rest


def test_evaluating_on_the_training_loader_does_not_move_it(data, tmp_path):
    options = {"eval_steps": 3, "num_train_epochs": 1, "per_device_train_batch_size": 4}
    plain, loader = trainer_of(tmp_path, shuffled(data), **options), shuffled(data)
    evaluating = trainer_of(tmp_path, loader, loader, eval_strategy="steps", **options)
    plain.train()
    evaluating.train()
    assert evaluating.seen == plain.seen
    found = evaluating.predict(Loader(granular.open(data), 7, ragged=RAGGED))
    assert_close(found[:2], plain.predict(granular.open(data))[:2])


def test_what_a_loader_cannot_honour_is_refused(data, tmp_path):
    for option in (
        {"per_device_train_batch_size": 3},
        {"dataloader_drop_last": True},
        {"train_sampling_strategy": "group_by_length"},
        {"accelerator_config": {"split_batches": True}},
    ):
        with pytest.raises(ValueError, match="has no effect on a Granular Loader"):
            trainer_of(tmp_path, shuffled(data), **option).get_train_dataloader()
    with pytest.raises(ValueError, match="for evaluation must end"):
        trainer_of(tmp_path).evaluate(shuffled(data, None))
    with pytest.raises(ValueError, match="packed row"):
        trainer_of(tmp_path, Loader(granular.open(data), 2, plan=Pack(RAGGED, 16))).train()
    trainer_of(tmp_path, granular.open(data), max_steps=2, save_steps=2).train()
    with pytest.raises(ValueError, match="ignore_data_skip"):
        trainer_of(tmp_path, shuffled(data)).train(resume_from_checkpoint=True)


def test_the_losses_of_sentence_transformers(tmp_path):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdef"]
    hf.BertTokenizer(vocab={word: n for n, word in enumerate(words)}).save_pretrained(tmp_path)
    config = hf.BertConfig(
        vocab_size=len(words), num_hidden_layers=1, initializer_range=0.5, **SIZES
    )
    hf.BertModel(config).save_pretrained(tmp_path)
    model = SentenceTransformer(str(tmp_path), device="cpu", local_files_only=True).eval()
    loss, weight = MultipleNegativesRankingLoss(model), next(model.parameters())
    columns = ["a b c", "d", "e f a b c"], ["b", "d d e f", "c a"]
    features = [model.preprocess(texts) for texts in columns]

    def with_gradient(value):
        return value, torch.autograd.grad(value, weight)

    expected = with_gradient(loss(copy.deepcopy(features), None))
    assert expected[0] > 0.1

    @matchbox.batch
    def embed(tokens):
        return model({"input_ids": tokens})["sentence_embedding"]

    with matchbox.explain(strict=True):
        tokens = [matchbox.data.collate(model.tokenizer(texts).input_ids) for texts in columns]
        found = loss.compute_loss_from_embeddings([embed(x).data for x in tokens], None)
    assert_close(with_gradient(found), expected, rtol=1e-3, atol=1e-4)

    seen, encoder = [], model.transformers_model
    encoder.embeddings.register_forward_hook(lambda *call: seen.append(call[2]))
    with matchbox.hf.unpadded(encoder), matchbox.explain(strict=True):
        found = loss(features, None)
    assert_close(with_gradient(found), expected, rtol=1e-3, atol=1e-4)
    assert [n for x in seen for n in x.lengths.tolist()] == [5, 3, 7, 3, 6, 4]


def one_rank(rank, run, data, folder):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
    store, patience = (folder / f"{run}.store").as_uri(), datetime.timedelta(seconds=300)
    torch.distributed.init_process_group("gloo", store, patience, world_size=2, rank=rank)
    share = {"shard_id": "auto"} if run == "broken" else {}  # The Trainer's default.
    saving = {"save_steps": 6} if run == "broken" else {}
    trainer = trainer_of(folder, shuffled(data, **share), num_train_epochs=2, **saving)
    if run == "broken":
        trainer.kill = 7, lambda: os.kill(os.getpid(), signal.SIGKILL)
    trainer.train(resume_from_checkpoint=run == "resumed")
    found = trainer.predict(Loader(granular.open(data), 4, ragged=RAGGED, **share))
    assert found.label_ids[:, 0].tolist() == list(range(COUNT))
    torch.save((trainer.seen, trainer.model.state_dict()), folder / f"{run}{rank}")


@pytest.mark.skipif(sys.platform != "linux", reason="forks, and names the loopback interface")
def test_two_ranks_share_a_loader_and_resume_after_a_kill(data, tmp_path):
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "WORLD_SIZE": "2"}
    env |= {"LOCAL_WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"}
    subprocess.run([sys.executable, __file__, data, tmp_path], env=env, check=True)
    whole, resumed = (
        [torch.load(tmp_path / f"{run}{rank}") for rank in (0, 1)] for run in ("whole", "resumed")
    )
    for epoch in slice(4), slice(4, 8):
        seen = [index for steps, _ in whole for step in steps[epoch] for index in step]
        assert sorted(seen) == list(range(COUNT))
    assert [steps for steps, _ in resumed] == [steps[6:] for steps, _ in whole]
    assert_close(resumed[0][1], whole[1][1])


if __name__ == "__main__":
    fork, paths = multiprocessing.get_context("fork"), [Path(path) for path in sys.argv[1:]]
    assert hf.LlamaForCausalLM  # Imported once, for all ranks.
    gc.freeze()
    for run, code in ("whole", 0), ("broken", -signal.SIGKILL), ("resumed", 0):
        ranks = [fork.Process(target=one_rank, args=(rank, run, *paths)) for rank in (0, 1)]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join()
        assert [process.exitcode for process in ranks] == [code, code]
