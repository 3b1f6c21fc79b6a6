"""Our Trainer against the stock one, which pads. Run as a script, this file starts two ranks."""

import copy
import datetime
import gc
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.testing import assert_close

import matchbox

hf = pytest.importorskip("transformers")
pytest.importorskip("accelerate")
pytestmark = pytest.mark.timeout(600)  # For starting ranks, and for the imports of a first test.

SMALL = {
    "vocab_size": 30,
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 24,
    "pad_token_id": 0,
    "initializer_range": 0.3,
}
BERT = SMALL | {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
T5 = {"vocab_size": 30, "d_model": 16, "d_kv": 4, "d_ff": 24, "num_layers": 1, "num_heads": 2}
GPT2 = SMALL | {"bos_token_id": 1, "eos_token_id": 2, "resid_pdrop": 0.0, "embd_pdrop": 0.0}
CLOSE = {"rtol": 2e-4, "atol": 2e-5}


@pytest.fixture(autouse=True)
def _quick_collections():
    """The Trainer collects garbage as it starts, which would walk all that is imported."""
    gc.freeze()
    yield
    gc.unfreeze()


def some(rng, labels):
    return np.where(rng.random(len(labels)) < 0.4, -100, labels).tolist()


def per_token(rng, ids):
    return {"labels": some(rng, ids)}


def target(rng, ids):
    return {"labels": rng.integers(3, 30, rng.integers(1, 7)).tolist()}


# For each task: the model, its configuration, and a row's labels.
TASKS = {
    "classes": ("BertForSequenceClassification", BERT, lambda r, ids: {"label": len(ids) % 2}),
    "regression": (
        "BertForSequenceClassification",
        BERT | {"num_labels": 1},
        lambda rng, ids: {"label": rng.random()},
    ),
    "several labels": (
        "BertForSequenceClassification",
        BERT | {"num_labels": 9},  # As many as the longest rows have tokens.
        lambda rng, ids: {"labels": rng.random(9).round().tolist()},
    ),
    "last token": ("LlamaForSequenceClassification", SMALL, lambda r, ids: {"label": ids[0] % 2}),
    "tags": ("BertForTokenClassification", BERT | {"num_labels": 30}, per_token),
    "masked": ("BertForMaskedLM", BERT, per_token),
    "two losses": (
        "BertForPreTraining",
        BERT,
        lambda rng, ids: per_token(rng, ids) | {"next_sentence_label": ids[0] % 2},
    ),
    "causal": ("LlamaForCausalLM", SMALL, per_token),
    "gpt2": ("GPT2LMHeadModel", GPT2 | {"attn_pdrop": 0.0}, per_token),
    "seq2seq": (
        "T5ForConditionalGeneration",
        T5 | {"dropout_rate": 0.0, "decoder_start_token_id": 0},
        target,
    ),
}


def build(task, count=14, **settings):
    """A model and rows, one of which has no label that counts."""
    name, config, label = TASKS[task]
    torch.manual_seed(0)
    rng, cls, rows = np.random.default_rng(0), getattr(hf, name), []
    for index in range(count):
        ids = rng.integers(3, 30, 1 + index * 4 % 9).tolist()
        rows.append({"input_ids": ids, "text": "unused", **label(rng, ids)})
    if label is not target and isinstance(rows[2].get("labels", [0.0])[0], int):
        rows[2]["labels"] = [-100] * len(rows[2]["labels"])
    return cls(cls.config_class(**config | settings)), rows


def pad(rows, width=0):
    """What the collators of transformers do, without a tokenizer."""
    rows = [{"attention_mask": [1] * len(row["input_ids"]), **row} for row in rows]
    inputs = {}
    for key in rows[0].keys() - {"text"}:
        values, filler = [torch.tensor(row[key]) for row in rows], -100 * (key == "labels")
        if values[0].dim():
            x = pad_sequence(values, batch_first=True, padding_value=filler)
            inputs[key] = F.pad(x, (0, max(0, width - x.size(1))), value=filler)
        else:
            inputs["labels" if key == "label" else key] = torch.stack(values)
    return inputs


def arguments(folder, cls=hf.TrainingArguments, **options):
    usual = {
        "per_device_train_batch_size": 3,
        "per_device_eval_batch_size": 4,
        "num_train_epochs": 1,
        "optim": "sgd",  # Adam would hide a wrong scale, and magnify rounding.
        "learning_rate": 0.1,
        "logging_steps": 1,
        "logging_nan_inf_filter": False,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
        "use_cpu": True,
    }
    return cls(str(folder), **usual | options)


def both(folder, model, rows, options=None, ours=None, mixin=object, **shared):
    """Our trainer and the stock one, each with its own copy of the model."""
    for base, own in (matchbox.hf.Trainer, ours or {}), (hf.Trainer, {"data_collator": pad}):
        cls = base if mixin is object else type("Custom", (mixin, base), {})
        args = arguments(folder, **options or {})
        yield cls(copy.deepcopy(model), args, **{"train_dataset": rows} | own | shared)


def history(trainer):
    return [(log["loss"], log["grad_norm"]) for log in trainer.state.log_history if "loss" in log]


def assert_train_alike(trainers):
    done = []
    for trainer in trainers:
        with matchbox.explain(strict=True):
            trainer.train()
        done.append(trainer)
    ours, stock = done
    assert len(history(ours)) > 1
    assert_close(history(ours), history(stock), **CLOSE)
    assert_close(ours.model.state_dict(), stock.model.state_dict(), **CLOSE)
    return done


def assert_predict_alike(ours, stock, rows):
    found, expected = ours.predict(rows), stock.predict(rows)
    assert_close(found.metrics["test_loss"], expected.metrics["test_loss"], **CLOSE)
    assert_close(found.label_ids, expected.label_ids)
    outputs = [x if isinstance(x, tuple) else (x,) for x in (found[0], expected[0])]
    for own, padded in zip(*outputs, strict=True):
        assert_close(own, np.where(own == -100, own, padded), **CLOSE)
        assert (own[:, 0] != -100).all()
    return found


@pytest.mark.parametrize("task", TASKS)
def test_losses_weights_and_predictions_are_the_stock_trainers(task, tmp_path):
    model, rows = build(task)
    trainers = both(tmp_path, model, rows, {"gradient_accumulation_steps": 2})
    assert_predict_alike(*assert_train_alike(trainers), rows)


def test_the_model_gets_no_padding_and_is_left_as_it_was(tmp_path):
    model, rows = build("causal")
    seen, before = [], set(vars(model))
    model.lm_head.register_forward_hook(lambda _, args, out: seen.append(out))
    args = arguments(tmp_path, train_sampling_strategy="sequential")
    matchbox.hf.Trainer(model, args, train_dataset=rows).train()
    assert [n for x in seen for n in x.lengths.tolist()] == [len(r["input_ids"]) for r in rows]
    assert type(model) is hf.LlamaForCausalLM
    assert "forward" not in set(vars(model)) - before


@pytest.mark.parametrize(
    ("task", "options"),
    [
        ("causal", {"label_smoothing_factor": 0.1}),
        ("causal", {"activation_checkpointing": True}),
        ("masked", {"train_sampling_strategy": "group_by_length"}),
        ("classes", {"dataloader_num_workers": 1, "include_num_input_tokens_seen": "non_padding"}),
    ],
)
def test_arguments(task, options, tmp_path):
    ours, stock = assert_train_alike(both(tmp_path, *build(task), options))
    assert ours.state.num_input_tokens_seen == stock.state.num_input_tokens_seen


def test_label_smoothing_needs_no_collator_to_shift_the_decoders_inputs(tmp_path):
    model, rows = build("seq2seq")
    ours, stock = both(tmp_path, model, rows, {"label_smoothing_factor": 0.1})
    shift = model.prepare_decoder_input_ids_from_labels
    stock.data_collator = lambda rows: pad(rows) | {"decoder_input_ids": shift(pad(rows)["labels"])}
    assert_train_alike([ours, stock])


def test_mixed_precision_and_noisy_embeddings(tmp_path):
    losses = []
    for options in {}, {"neftune_noise_alpha": 0.1}, {"bf16": True}, {}:
        trainer = next(both(tmp_path, *build("causal"), options))
        losses.append(trainer.train().training_loss)
    assert len(set(losses)) == 3
    assert_close(losses, losses[:1] * 4, rtol=0.02, atol=0)


@pytest.mark.parametrize("task", ["masked", "causal"])
def test_a_step_without_labels_adds_nothing(task, tmp_path):
    model, rows = build(task)
    options = {"per_device_train_batch_size": 1, "train_sampling_strategy": "sequential"}
    trainer = next(both(tmp_path, model, rows[1:4], options))
    trainer.train()
    assert history(trainer)[1] == (0, 0)
    assert np.isfinite(history(trainer)).all()


@pytest.mark.parametrize("task", ["tags", "causal", "seq2seq", "several labels"])
def test_a_collator_of_the_users_is_honoured(task, tmp_path):
    model, rows = build(task)
    width = 9 if task == "several labels" else 12  # There, the labels look like those of tokens.
    trainers = both(tmp_path, model, rows, data_collator=lambda rows: pad(rows, width))
    assert_predict_alike(*assert_train_alike(trainers), rows)


def test_rows_that_are_padded_already_with_labels_on_the_padding(tmp_path):
    model, rows = build("causal")
    inputs = pad(rows, width=12)
    inputs["labels"][::2] = inputs["input_ids"][::2]
    inputs["attention_mask"][3, 1] = 0
    rows = [{key: x[row].tolist() for key, x in inputs.items()} for row in range(len(rows))]
    assert_train_alike(both(tmp_path, model, rows))


def test_a_loss_function_gets_padded_outputs(tmp_path):
    def loss(outputs, labels, num_items_in_batch):
        losses = F.cross_entropy(outputs.logits.mT, labels, reduction="none")
        return losses.square().sum() / num_items_in_batch

    assert_train_alike(both(tmp_path, *build("tags"), compute_loss_func=loss))


class Contrastive:
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        mask = inputs["attention_mask"]
        views = [model.bert(inputs["input_ids"], mask)[0], model(inputs["input_ids"] // 2, mask)[0]]
        a, b = ((x[..., :16] * mask[..., None]).sum(1) for x in views)
        return F.cross_entropy(a @ b.T / 10, torch.arange(len(a)))


def test_a_subclass_may_compare_the_examples(tmp_path):
    assert_train_alike(both(tmp_path, *build("tags"), mixin=Contrastive))


class Tagger(nn.Module):
    """It takes no mask, so it is right only for one example."""

    def __init__(self, loss):
        super().__init__()
        self.embed, self.loss = nn.Embedding(30, 30), loss

    def forward(self, tokens, labels):
        x = self.embed(tokens)
        logits = x + x.mean(1, keepdim=True)
        return {"loss": self.loss(logits, labels), "logits": logits}


def two_terms(logits, labels):
    loss = F.cross_entropy(logits.mT, labels, torch.arange(30.0), label_smoothing=0.1)
    loss += F.mse_loss(logits, torch.zeros_like(logits), reduction="sum").sqrt()
    return loss


def test_a_model_of_ones_own_has_its_losses_reduced_over_the_batch(tmp_path):
    rows = [{"tokens": row["input_ids"], "labels": row["labels"]} for row in build("tags")[1]]
    model = Tagger(two_terms)
    tokens, labels = ([torch.tensor([row[key]]) for row in rows] for key in rows[0])
    logits = [model(*example)["logits"] for example in zip(tokens, labels, strict=True)]
    expected = two_terms(torch.cat(logits, 1), torch.cat(labels, 1)).item()
    args = arguments(tmp_path, per_device_train_batch_size=len(rows))
    trainer = matchbox.hf.Trainer(model, args, train_dataset=rows)
    assert_close(trainer.train().training_loss, expected, **CLOSE)


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda logits, labels: logits.square().mean(), "part of its loss by hand"),
        (lambda x, _: F.cross_entropy(x[:, 0] @ x[:, 0].T, torch.arange(len(x))), "in-batch"),
        (lambda x, y: F.cross_entropy(x.mT, y, reduction="sum") / len(y), "size of the batch"),
    ],
)
def test_a_loss_that_would_differ_from_the_padded_one_is_refused(loss, message, tmp_path):
    rows = [{"tokens": row["input_ids"], "labels": row["labels"]} for row in build("tags")[1]]
    trainer = matchbox.hf.Trainer(Tagger(loss), arguments(tmp_path), train_dataset=rows)
    with pytest.raises(matchbox.BatchError, match=message):
        trainer.train()
    assert "forward" not in vars(trainer.model)


class Mixing(Tagger):
    def __init__(self, mix):
        super().__init__(lambda logits, labels: F.cross_entropy(logits.mT, labels))
        self.mix = mix

    def forward(self, tokens, labels):
        x = self.embed(tokens)
        logits = self.mix(x) if self.training else x
        return {"loss": self.loss(logits, labels), "logits": logits}


def mixing_trainer(mix, folder):
    rows = [{"tokens": row["input_ids"], "labels": row["labels"]} for row in build("tags")[1]]
    args = arguments(folder, per_device_train_batch_size=len(rows))
    return matchbox.hf.Trainer(Mixing(mix), args, train_dataset=rows)


@pytest.mark.parametrize(
    "mix",
    [
        lambda x: x - x.mean(0),
        lambda x: x.lerp(x[torch.randperm(len(x))], np.random.uniform(0.3, 0.7)),
        lambda x: x + x.roll(1, 0),
    ],
)
def test_a_model_that_mixes_examples_is_refused(mix, tmp_path):
    with pytest.raises(matchbox.BatchError, match="mixes the examples"):
        mixing_trainer(mix, tmp_path).train()


def test_noise_and_batch_norm_are_no_mixing(tmp_path):
    class Noisy(nn.BatchNorm1d):
        def forward(self, x):
            return F.dropout(super().forward(x.mT).mT) * np.random.uniform()

    trainer = mixing_trainer(Noisy(30), tmp_path)
    assert trainer.train().global_step == trainer.model.mix.num_batches_tracked


@pytest.mark.parametrize("extra", [lambda x: 3 * torch.randn_like(x), lambda x: x.sum().item()])
def test_a_summed_loss_may_be_noisy_or_for_one_example(extra, tmp_path):
    rows = [{"tokens": row["input_ids"], "labels": row["labels"]} for row in build("tags")[1]]
    model = Tagger(lambda x, y: F.cross_entropy((x + extra(x)).mT, y, reduction="sum"))
    trainer = matchbox.hf.Trainer(model, arguments(tmp_path), train_dataset=rows)
    assert trainer.train().training_loss > 0
    assert model.embed.training


def test_images_of_different_sizes(tmp_path):
    config = hf.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1], num_labels=3)
    model = hf.ResNetForImageClassification(config).eval()
    images = [torch.randn(3, *size) for size in [(20, 31), (33, 17), (9, 17)]]
    trainer = matchbox.hf.Trainer(model, arguments(tmp_path))
    found = trainer.predict([{"pixel_values": image.double().numpy()} for image in images])
    expected = torch.cat([model(image[None]).logits for image in images])
    assert_close(found.predictions, expected.detach().numpy(), **CLOSE)


def test_metrics_on_hugging_face_datasets(tmp_path):
    datasets = pytest.importorskip("datasets")
    model, rows = build("tags")
    table = datasets.Dataset.from_list(rows)

    def metrics(found):
        counted = found.label_ids != -100
        return {"hits": (found.predictions == found.label_ids)[counted].sum()}

    trainers = both(
        tmp_path,
        model,
        table.to_iterable_dataset(),
        {"max_steps": 3},
        eval_dataset={"lists": table, "arrays": table.with_format("numpy")},
        compute_metrics=metrics,
        preprocess_logits_for_metrics=lambda logits, labels: logits.argmax(2),
    )
    found, expected = (trainer.evaluate() for trainer in assert_train_alike(trainers))
    for key in "eval_lists_hits", "eval_arrays_hits", "eval_arrays_loss":
        assert_close(found[key], expected[key], **CLOSE)


def test_lora_and_its_checkpoint(tmp_path):
    peft = pytest.importorskip("peft")
    model, rows = build("causal")
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=2, target_modules=["q_proj", "v_proj"])
    tuned = peft.get_peft_model(copy.deepcopy(model), config)
    ours, stock = assert_train_alike(both(tmp_path, tuned, rows))
    ours.save_model(tmp_path / "adapter")
    loaded = peft.PeftModel.from_pretrained(model, tmp_path / "adapter")
    assert_close(loaded(**pad(rows)).loss, stock.model(**pad(rows)).loss, **CLOSE)


def test_generating_predictions(tmp_path):
    class Generating(matchbox.hf.Trainer, hf.Seq2SeqTrainer):
        pass

    model, rows = build("seq2seq")
    options = {"predict_with_generate": True, "generation_max_length": 6}
    args = arguments(tmp_path, hf.Seq2SeqTrainingArguments, **options)
    stock = hf.Seq2SeqTrainer(model, args, pad).predict(rows)
    found = Generating(model, args).predict(rows)
    assert_close(found.predictions, stock.predictions)
    assert_close(found.metrics["test_loss"], stock.metrics["test_loss"], **CLOSE)
    with pytest.raises(ValueError, match="predict_with_generate needs Seq2SeqTrainer"):
        matchbox.hf.Trainer(model, args)


@pytest.mark.parametrize("name", ["deepspeed", "fsdp", "torch_compile", "use_liger_kernel"])
def test_an_argument_that_cannot_be_honoured_is_refused(name, tmp_path):
    args = arguments(tmp_path)
    setattr(args, name, True)
    with pytest.raises(ValueError, match=f"does not support {name}"):
        matchbox.hf.Trainer(build("causal")[0], args)


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ({}, "Only some rows have the column 'labels'"),
        ({"labels": None}, "'labels' must hold numbers of one rank"),
        ({"labels": [[1], [1, 2]]}, "'labels' is a list that does not form an array"),
    ],
)
def test_rows_that_form_no_batch_are_refused(second, message, tmp_path):
    trainer = matchbox.hf.Trainer(build("causal")[0], arguments(tmp_path))
    with pytest.raises(ValueError, match=message):
        trainer.evaluate([{"input_ids": [3], "labels": [3]}, {"input_ids": [4], **second}])


class Kill(hf.TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_step_end(self, args, state, control, **_):
        if state.global_step == self.step:
            raise KeyboardInterrupt


@pytest.mark.parametrize("order", ["random", "group_by_length"])
def test_a_run_that_is_killed_as_it_saves_resumes_as_if_unbroken(order, tmp_path):
    model, rows = build("causal", attention_dropout=0.2)
    options = {"num_train_epochs": 3, "save_strategy": "steps", "save_steps": 1}

    def trainer(name, *callbacks):
        args = arguments(tmp_path / name, train_sampling_strategy=order, **options)
        return matchbox.hf.Trainer(copy.deepcopy(model), args, None, rows, callbacks=[*callbacks])

    (whole := trainer("whole")).train()
    with pytest.raises(KeyboardInterrupt):
        trainer("broken", Kill(9)).train()
    (tmp_path / "broken" / "checkpoint-8" / "trainer_state.json").write_text('{"epo')
    (resumed := trainer("broken")).train(resume_from_checkpoint=True)
    assert history(resumed) == history(whole)
    loaded = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "broken" / "checkpoint-15")
    assert_close(loaded.state_dict(), whole.model.state_dict(), rtol=0, atol=0)


def on_two_ranks(rank, folder):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
    store, patience = f"file://{folder}/store", datetime.timedelta(seconds=300)
    torch.distributed.init_process_group("gloo", store, patience, world_size=2, rank=rank)
    for task, accumulated in ("causal", 2), ("masked", 1), ("classes", 2), ("seq2seq", 1):
        model, rows = build(task, count=19)
        options = {"gradient_accumulation_steps": accumulated}
        ours, stock = assert_train_alike(both(folder, model, rows, options))
        assert ours.args.world_size == 2
        assert len(assert_predict_alike(ours, stock, rows).label_ids) == 19

    class Rows(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(rows)

    options = {"max_steps": 3, "train_sampling_strategy": "sequential"}
    trainers = both(folder, model, rows, options, ours={"train_dataset": Rows()})
    ours, stock = assert_train_alike(trainers)
    assert_close(ours.predict(Rows()).label_ids, stock.predict(rows).label_ids)


@pytest.mark.skipif(sys.platform != "linux", reason="forks, and names the loopback interface")
def test_two_ranks_are_as_the_stock_trainers(tmp_path):
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "WORLD_SIZE": "2"}
    env |= {"LOCAL_WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"}
    subprocess.run([sys.executable, __file__, tmp_path], env=env, check=True)


if __name__ == "__main__":
    assert matchbox.hf.Trainer  # This and the models are imported once, for both ranks.
    assert all(getattr(hf, name) for name, *_ in TASKS.values())
    gc.freeze()
    torch.multiprocessing.start_processes(on_two_ranks, sys.argv[1:], 2, start_method="fork")
