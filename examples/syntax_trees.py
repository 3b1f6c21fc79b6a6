"""Guess the first word of a function's name from its syntax tree, with a recursive TreeLSTM.

The functions are those of Python's standard library, or of any folder of source files. The model is
a recursion over one tree. `matchbox.map` runs it on a batch, with one step for each level.
"""

import argparse
import ast
import math
import sysconfig
import tempfile
import time
import zlib
from collections import Counter
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

import granular
import matchbox
from granular import sources

SKIPPED = {"test", "tests", "idle_test", "site-packages", "dist-packages", "encodings"}
MAX_NODES, BATCH = 100, 64


class TreeLSTM(nn.Module):
    """The Child-Sum TreeLSTM of Tai et al. (2015). A tree is `[label, children]`."""

    def __init__(self, labels, classes, width=64):
        super().__init__()
        self.numbers = {label: number for number, label in enumerate(labels, 1)}
        self.embed = nn.Embedding(len(labels) + 1, 4 * width)
        self.from_sum, self.from_child = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.choose, self.width = nn.Linear(2 * width, classes), width
        nn.init.normal_(self.embed.weight, std=0.3)

    def visit(self, tree):
        label, children = tree
        states = [self.visit(child) for child in children]
        own = self.embed.weight[self.numbers.get(label, 0)]
        gates, forget = own.split([3 * self.width, self.width])
        total, kept = torch.zeros(self.width), torch.zeros(self.width)
        for h, c in states:
            total = total + h
            kept = kept + torch.sigmoid(forget + self.from_child(h) + 1) * c
        admit, show, new = (gates + self.from_sum(total)).chunk(3)
        c = admit.sigmoid() * new.tanh() + kept
        return show.sigmoid() * c.tanh(), c

    def forward(self, tree):
        return self.choose(torch.cat(self.visit(tree)))


def to_tree(node, secret):
    """A name is labelled with its first word, unless it would give the function's own away."""
    label = type(node).__name__
    name = getattr(node, "id", None) or getattr(node, "attr", None) or getattr(node, "arg", None)
    if name:
        label += " itself" if name == secret else f" {first_word(name)}"
    elif isinstance(node, ast.Constant):
        label = type(node.value).__name__
    children = [x for x in ast.iter_child_nodes(node) if not isinstance(x, ast.expr_context)]
    return [label, [to_tree(child, secret) for child in children]]


def first_word(name):
    return name.strip("_").partition("_")[0].lower()


def labels_of(tree):
    label, children = tree
    return [label, *(x for child in children for x in labels_of(child))]


def functions(folder):
    """Yield the small functions of each file, and no tree twice, as copies would be easy marks."""
    seen = set()
    for path in sorted(folder.rglob("*.py")):
        file = path.relative_to(folder)
        if not SKIPPED.isdisjoint(file.parts):
            continue
        try:
            top = ast.parse(path.read_bytes()).body
        except (SyntaxError, ValueError):
            continue
        members = [x for node in top if isinstance(node, ast.ClassDef) for x in node.body]
        for node in top + members:
            if isinstance(node, ast.FunctionDef) and sum(1 for _ in ast.walk(node)) <= MAX_NODES:
                tree = to_tree(node, node.name)
                if repr(tree) not in seen:
                    seen.add(repr(tree))
                    yield {"file": file.as_posix(), "word": first_word(node.name), "tree": tree}


def batches(part, epochs):
    with granular.Loader(sources.Epochs(part, epochs=epochs), BATCH, workers=0) as loader:
        yield from loader


def train(model, part, words, epochs):
    steps = math.ceil(epochs * len(part) / BATCH)
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.1)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-2, total_steps=steps)
    for step, batch in enumerate(batches(part, epochs), 1):
        logits = torch.stack(matchbox.map(model, batch["tree"]))
        loss = F.cross_entropy(logits, torch.tensor([words.index(x) for x in batch["word"]]))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        if step == 1 or step % math.ceil(steps / 10) == 0:
            print(f"step {step}  loss {loss.item():.3f}", flush=True)


def naive_bayes(datapoints):
    """A baseline that sees which labels a tree has, but not how they are arranged."""
    priors, counts = Counter(x["word"] for x in datapoints), Counter()
    for x in datapoints:
        counts.update((x["word"], label) for label in set(labels_of(x["tree"])))
    known, totals = {label for _, label in counts}, Counter(word for word, _ in counts.elements())

    def score(word, labels):
        chances = ((counts[word, x] + 0.1) / (totals[word] + 0.1 * len(known)) for x in labels)
        return math.log(priors[word]) + sum(map(math.log, chances))

    return lambda tree: max(priors, key=lambda word: score(word, known & set(labels_of(tree))))


def compare_with_the_loop(model, trees):
    results, seconds = [], []
    for run in matchbox.map, map:
        start = time.process_time()
        logits = torch.stack(list(run(model, trees)))
        results.append([logits, *torch.autograd.grad(logits.mean(), list(model.parameters()))])
        seconds.append(time.process_time() - start)
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-3)
    speed = seconds[1] / seconds[0]
    print(f"A step on {len(trees)} trees equals the loop's, at {speed:.1f} times its speed.")


def learn(reader, classes, epochs):
    columns = reader.take(slice(None), ["file", "word"])
    words = [word for word, _ in Counter(columns["word"]).most_common(classes)]
    parts = [], []  # Functions of one file are alike, so a fifth of the files is held out whole.
    for index, (file, word) in enumerate(zip(columns["file"], columns["word"], strict=True)):
        if word in words:
            parts[zlib.crc32(file.encode()) % 5 == 0].append(index)
    if len(parts[0]) < BATCH or not parts[1]:
        raise SystemExit("That folder has too few files with small functions.")
    training, held_out = (sources.Subset(reader, part) for part in parts)
    print(f"Training on {len(training):,} whose names start with: {' '.join(words)}")

    datapoints = [reader[index] for index in parts[0]]
    counts = Counter(label for x in datapoints for label in labels_of(x["tree"]))
    torch.manual_seed(0)
    model = TreeLSTM([label for label, count in counts.items() if count >= 5], len(words))
    train(model, training, words, epochs)

    right, bayes = Counter(), naive_bayes(datapoints)
    for batch in batches(held_out, 1):
        with torch.no_grad():
            guesses = matchbox.map(lambda tree: words[model(tree).argmax().item()], batch["tree"])
        for tree, word, guess in zip(batch["tree"], batch["word"], guesses, strict=True):
            right["TreeLSTM"] += guess == word
            right["naive Bayes"] += bayes(tree) == word
            right["the commonest word"] += words[0] == word
    print(f"Accuracy on {len(held_out):,} functions of held-out files:")
    for name, count in right.items():
        print(f"  {count / len(held_out):.3f}  {name}")
    sample = datapoints[:: len(datapoints) // BATCH][:BATCH]
    compare_with_the_loop(model, [x["tree"] for x in sample])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=sysconfig.get_path("stdlib"))
    parser.add_argument("--classes", type=int, default=20, help="words to tell apart (default: 20)")
    parser.add_argument("--epochs", type=int, default=6, help="passes (default: 6)")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as data:
        spec = {"file": "utf8", "word": "utf8", "tree": "msgpack"}
        with granular.DatasetWriter(data, spec) as writer:
            for datapoint in functions(args.folder):
                writer.append(datapoint, flush=False)
        with granular.open(data) as reader:
            print(f"Stored the syntax trees of {len(reader):,} functions.")
            learn(reader, args.classes, args.epochs)


if __name__ == "__main__":
    main()
