"""Tokenising into a new column, against `map` of Hugging Face datasets.

Both run in one process, on batches of 1,000 texts, and write to disk. Ours also makes checksums
and syncs. The peer stores the ids as 32-bit integers because of their name, and we as 64-bit.
"""

import itertools
import random
import shutil
import tempfile
from pathlib import Path

import datasets
import tokenizers
from timing import race, report

import granular
from granular import tools


def main(folder, count=30_000):
    rng = random.Random(0)
    words = ["".join(rng.choices("abcdefghij", k=rng.randint(2, 9))) for _ in range(5000)]
    texts = [" ".join(rng.choices(words, k=rng.randint(5, 100))) for _ in range(count)]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=8000, show_progress=False)
    tokenizer.train_from_iterator(texts[:2000], trainer)

    def tokenise(batch):
        return {"input_ids": [each.ids for each in tokenizer.encode_batch_fast(batch["text"])]}

    with granular.DatasetWriter(folder / "text", {"text": "utf8"}) as writer:
        writer.append_batch({"text": texts})
    datasets.disable_progress_bars()
    datasets.Dataset.from_dict({"text": texts}).save_to_disk(folder / "peer")
    numbers = itertools.count()

    def reset():
        shutil.rmtree(folder / "ours", ignore_errors=True)
        shutil.copytree(folder / "text", folder / "ours")

    def ours():
        tools.add_columns(folder / "ours", tokenise, workers=0)
        return granular.open(folder / "ours")

    def theirs():
        cache = str(folder / f"{next(numbers)}.arrow")
        source = datasets.load_from_disk(folder / "peer")
        return source.map(tokenise, batched=True, cache_file_name=cache)

    reset()
    if ours()[-1]["input_ids"].tolist() != theirs()[-1]["input_ids"]:
        raise SystemExit("The results differ.")
    seconds = race({"ours": ours, "datasets.map": theirs}, 7, reset)
    report(f"Tokenise {count:,} texts into a new column", seconds, "ours", count, {"datasets": 1})


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
