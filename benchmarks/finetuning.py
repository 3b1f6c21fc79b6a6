"""Fine-tuning a pretrained MiniLM with our Trainer and the stock one. It downloads the model.

The task is to tell which of Python's own modules a docstring is from.
"""

import ast
import contextlib
import copy
import functools
import io
import random
import sysconfig
import tempfile
from pathlib import Path

import torch
from timing import race, report
from transformer_peers import transformers

import matchbox.hf

NAME = "sentence-transformers/all-MiniLM-L6-v2"
BATCH, LONGEST, STEPS = 32, 128, 5
POOL = 50  # How many batches `group_by_length` sorts together, in a dataset that is large enough.


def docstrings(tokenizer) -> list[dict]:
    rows, kinds = [], (ast.Module, ast.ClassDef, ast.FunctionDef)
    for label, path in enumerate(sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))):
        nodes = [node for node in ast.walk(ast.parse(path.read_bytes())) if isinstance(node, kinds)]
        for text in filter(None, map(ast.get_docstring, nodes)):
            rows.append({**tokenizer(text, truncation=True, max_length=LONGEST), "label": label})
    return rows


def grouped(rows: list[dict]) -> list[dict]:
    """A few of the batches that `group_by_length` makes, evenly spread from long to short.

    On just these rows it would have little to sort, and would pad more than in a real run.
    """
    lengths = [len(row["input_ids"]) for row in rows]
    order = transformers.trainer_pt_utils.get_length_grouped_indices(lengths, BATCH, POOL)
    starts = range(POOL // STEPS // 2 * BATCH, POOL * BATCH, POOL // STEPS * BATCH)
    return [rows[index] for start in starts for index in order[start : start + BATCH]]


def contenders(folder: str) -> tuple[str, dict]:
    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    rows = docstrings(tokenizer)
    classifier = transformers.AutoModelForSequenceClassification
    model = classifier.from_pretrained(NAME, num_labels=rows[-1]["label"] + 1)
    by_length = grouped(rows)
    shuffled = random.Random(0).sample(by_length, len(by_length))
    args = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=BATCH,
        num_train_epochs=1,
        train_sampling_strategy="sequential",
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        use_cpu=True,
    )

    def trainer(cls, rows):
        return cls(copy.deepcopy(model), args, train_dataset=rows, processing_class=tokenizer)

    def quietly(method, *args):
        with contextlib.redirect_stdout(io.StringIO()):
            return method(*args)

    trainers = {
        "matchbox": trainer(matchbox.hf.Trainer, shuffled),
        "dynamic padding": trainer(transformers.Trainer, shuffled),
        "group_by_length": trainer(transformers.Trainer, by_length),
    }
    with matchbox.explain(strict=True):
        found = [quietly(own.predict, shuffled[:BATCH]).predictions for own in trainers.values()]
    torch.testing.assert_close(found[0], found[1], rtol=1e-3, atol=1e-5)
    lengths = torch.tensor([len(row["input_ids"]) for row in shuffled]).view(STEPS, BATCH)
    real = lengths.sum() / (lengths.amax(1).sum() * BATCH)
    title = (
        f"Fine-tuning MiniLM-L6, {STEPS} steps of {BATCH} docstrings, median length "
        f"{lengths.median()} ({real:.0%} real)"
    )
    return title, {name: functools.partial(quietly, own.train) for name, own in trainers.items()}


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    with tempfile.TemporaryDirectory() as folder:
        title, runs = contenders(folder)
        targets = {"dynamic padding": 1.8, "group_by_length": 1}
        report(title, race(runs, rounds=3), "matchbox", STEPS * BATCH, targets)
