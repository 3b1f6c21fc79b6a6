"""Take compressed JSON Lines through filtering, tokenising and splitting to packed batches.

Each line is an object with a text. By default, the texts are the docstrings of Python's standard
library. Needs `pip install tokenizers`.
"""

import argparse
import ast
import gzip
import json
import sysconfig
import tempfile
from pathlib import Path

from tokenizers import ByteLevelBPETokenizer

import granular
from granular import sources, tools


def prepare(files, folder, args):
    """Make a dataset with the column `tokens`, and return the tokeniser and the two parts."""
    tools.import_data(files, folder / "raw", keys=[args.key])
    raw = granular.open(folder / "raw")

    good = sources.Filter(raw, lambda row: len((row[args.key] or "").split()) >= args.min_words)
    print(f"Kept {tools.save(good, folder / 'clean'):,} of {len(raw):,} texts")

    # A part keeps its datapoints when columns are added, so no held-out text shapes the tokens.
    train, _ = sources.split(granular.open(folder / "clean"), [0.9, 0.1])
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator((row[args.key] for row in train), 4096, show_progress=False)

    def tokenise(batch):
        return {"tokens": [each.ids for each in tokenizer.encode_batch(batch[args.key])]}

    tools.add_columns(folder / "clean", tokenise)
    tokens = sources.Select(granular.open(folder / "clean"), "tokens")
    return tokenizer, sources.split(tokens, [0.9, 0.1])


def packed(part, length):
    """Load one epoch. A text that does not fit in the rest of a row goes on in another."""
    plan = granular.Pack("tokens", length, split=True)
    return granular.Loader(sources.Epochs(part, epochs=1), 8, plan=plan)


def write_docstrings(path):
    documented = ast.Module | ast.ClassDef | ast.FunctionDef
    with gzip.open(path, "wt") as file:
        for module in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
            for node in ast.walk(ast.parse(module.read_bytes())):
                if isinstance(node, documented) and (text := ast.get_docstring(node)):
                    print(json.dumps({"text": text, "module": module.stem}), file=file)
    return path


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", help="such as part-0.jsonl.gz or part-0.jsonl.zst")
    parser.add_argument("--key", default="text", help="the field that has the text")
    parser.add_argument("--min-words", type=int, default=8, help="leave shorter texts out")
    parser.add_argument("--length", type=int, default=512, help="the tokens in a row")
    parser.add_argument("--output", type=Path, help="a new folder to keep the datasets in")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as temporary:
        files = args.files or write_docstrings(Path(temporary, "docstrings.jsonl.gz"))
        tokenizer, parts = prepare(files, args.output or Path(temporary), args)
        for name, part in zip(["Training", "Held out"], parts, strict=True):
            filled = places = 0
            with packed(part, args.length) as loader:
                for batch in loader:
                    filled += (batch["segment_ids"] > 0).sum()
                    places += batch["tokens"].size
            rows = places // args.length
            print(f"{name}: {filled:,} tokens in {rows:,} rows, {filled / places:.1%} full")
        first = batch["tokens"][0][batch["segment_ids"][0] == 1]
        print(f"The last batch starts with: {tokenizer.decode(first)!r:.200}")


if __name__ == "__main__":
    main()
