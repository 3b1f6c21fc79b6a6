"""Store lines of text, load them shuffled and ragged, and train a model written for one line.

The model predicts each byte of a line from those before it. Nothing in it pads or masks.
At the end, a recursive model runs on a batch of syntax trees, which nobody would batch by hand.
"""

import argparse
import ast
import inspect
import math
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

import granular
import matchbox

BATCH = 128
MAX_NODES = 100
MAX_LINES = 200_000
MAX_LINE_LENGTH = 256  # Longer lines are cut into pieces.


class LineModel(nn.Module):
    def __init__(self, width=128):
        super().__init__()
        self.embed = nn.Embedding(256, 32)
        self.cell = nn.GRUCell(32, width)
        self.predict = nn.Linear(width, 256)

    @matchbox.batch
    def forward(self, line):
        """Return the summed loss of one line of shape (1, length), or of each in a batch."""
        line = line.long()
        x = self.embed(line[:, :-1])
        h = x.new_zeros(1, self.cell.hidden_size)
        states = []
        for step in x.unbind(1):
            h = self.cell(step, h)
            states.append(h)
        logits = self.predict(torch.stack(states, 1))
        return F.cross_entropy(logits[0], line[0, 1:], reduction="sum")


class TreeModel(nn.Module):
    def __init__(self, kinds, width=64):
        super().__init__()
        self.embed = nn.Embedding(kinds, width)
        self.cell = nn.GRUCell(width, width)

    def forward(self, tree):
        kind, children = tree
        states = [self.forward(child) for child in children]
        h = self.embed.weight[kind]
        for state in states:
            h = self.cell(state, h)
        return h


def padded_by_hand(model, lines):
    """The same losses, the way they are written without Matchbox."""
    padded = nn.utils.rnn.pad_sequence([line[0].long() for line in lines], batch_first=True)
    real = torch.arange(1, padded.size(1)) < torch.tensor([[line.size(1)] for line in lines])
    h = torch.zeros(len(lines), model.cell.hidden_size)
    states = []
    for step in model.embed(padded[:, :-1]).unbind(1):
        h = model.cell(step, h)
        states.append(h)
    logits = model.predict(torch.stack(states, 1))
    losses = F.cross_entropy(logits.flatten(0, 1), padded[:, 1:].flatten(), reduction="none")
    return losses.view_as(real).masked_fill(~real, 0).sum(1)


def text_files(folder):
    """Yield the files under a folder in a fixed order, without hidden ones."""
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        paths = (Path(parent, name) for name in sorted(names) if not name.startswith("."))
        yield from filter(Path.is_file, paths)


def read_lines(paths):
    """Return the distinct lines, so that no held-out line is also trained on."""
    lines, skipped = {}, []
    for path in paths:
        found = {}
        try:
            with path.open(encoding="utf-8-sig") as file:
                while len(found) < MAX_LINES and (line := file.readline(MAX_LINE_LENGTH)):
                    found[line.strip().encode()] = None
        except (UnicodeDecodeError, OSError):
            skipped.append(path)
        else:
            lines.update(found)
        if len(lines) >= MAX_LINES:
            print(f"Stopped reading at {path}: the demo takes {MAX_LINES:,} lines.")
            break
    if skipped:
        print(f"Skipped {len(skipped)} files that are not readable UTF-8, such as {skipped[0]}.")
    return [line for line in lines if line][:MAX_LINES]


def store(lines, path):
    with granular.ShardedDatasetWriter(path, {"line": "array"}, shardlen=10_000) as writer:
        for line in lines:
            # The first newline starts the model off, and the last teaches it to stop.
            writer.append({"line": np.frombuffer(b"\n" + line + b"\n", np.uint8)}, flush=False)
    print(f"  {path.name}: {len(writer):,} lines in {writer.shards} shards, {writer.size:,} bytes")
    return granular.open(path)


def predicted_bytes(lines):
    return sum(line.size(1) - 1 for line in lines.examples())


@torch.no_grad()
def held_out_loss(model, reader):
    total = count = 0
    for batch in matchbox.data.batches(granular.Loader(reader, 512, ragged=["line"])):
        total += model(batch["line"]).batch_sum().item()
        count += predicted_bytes(batch["line"])
    return total / count / math.log(2)


def train(model, batches, held_out, steps):
    optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)
    losses = [held_out_loss(model, held_out)]
    print(f"  step {0:>4}/{steps}   held-out loss {losses[0]:.3f} bits a byte", flush=True)
    for step in range(1, steps + 1):
        lines = next(batches)["line"]
        optimizer.zero_grad()
        (model(lines).batch_sum() / predicted_bytes(lines)).backward()
        optimizer.step()
        if step % max(steps // 10, 1) == 0 or step == steps:
            losses.append(held_out_loss(model, held_out))
            print(f"  step {step:>4}/{steps}   held-out loss {losses[-1]:.3f}", flush=True)
    print(f"  The held-out loss went from {losses[0]:.3f} to {losses[-1]:.3f} bits a byte.")


def compare_on_lines(model, batches, rounds):
    ways = {
        "Matchbox": lambda lines, _: torch.stack(model(lines).examples()),
        "loop": lambda _, examples: torch.stack([model(line) for line in examples]),
        "hand padding": lambda _, examples: padded_by_hand(model, examples),
    }
    lines = [next(batches)["line"] for _ in range(rounds)]
    compare(model, ways, [(batch, batch.examples()) for batch in lines])


def compare_on_trees(rounds):
    kinds = {}

    def to_tree(node):
        kind = kinds.setdefault(type(node), len(kinds))
        return kind, [to_tree(child) for child in ast.iter_child_nodes(node)]

    nodes = ast.walk(ast.parse(inspect.getsource(argparse)))
    functions = [node for node in nodes if isinstance(node, ast.FunctionDef)]
    trees = [to_tree(node) for node in functions if len(list(ast.walk(node))) <= MAX_NODES]
    print(f"Running this recursion on the syntax trees of {len(trees)} functions at once\n")
    print(inspect.getsource(TreeModel.forward))
    model = TreeModel(len(kinds))
    ways = {
        "Matchbox": lambda: torch.stack(matchbox.map(model, trees)),
        "loop": lambda: torch.stack([model(tree) for tree in trees]),
    }
    compare(model, ways, [()] * min(rounds, 3))


def compare(model, ways, rounds):
    """Time each way on the arguments of each round, and check that all give the same numbers."""
    seconds = {name: [] for name in ways}
    worst = 0.0
    for arguments in rounds:
        results = {}
        for name, way in ways.items():
            start = time.perf_counter()
            losses = way(*arguments)
            gradients = torch.autograd.grad(losses.sum(), list(model.parameters()))
            seconds[name].append(time.perf_counter() - start)
            results[name] = [losses.detach(), *gradients]
        for result in results.values():
            for found, looped in zip(result, results["loop"], strict=True):
                worst = max(worst, ((found - looped).abs().max() / looped.abs().max()).item())
    if not worst < 1e-3:
        sys.exit(f"The batched and looped results differ, by {worst:.1e} of their scale.")
    print(f"  Batched and looped results and gradients agree, to {worst:.1e} of their scale.")
    ours = statistics.median(seconds["Matchbox"])
    for name, times in seconds.items():
        median = statistics.median(times)
        ratio = f"   Matchbox is {median / ours:.1f}x as fast" if name != "Matchbox" else ""
        print(f"  {name:<13}{median * 1e3:>7.0f} ms a batch{ratio}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "folder", nargs="?", type=Path, help="UTF-8 text (default: Python's source)"
    )
    parser.add_argument("--steps", type=int, default=400, help="training steps (default: 400)")
    parser.add_argument("--rounds", type=int, default=5, help="batches to time (default: 5)")
    args = parser.parse_args()
    if args.folder and not args.folder.is_dir():
        parser.error(f"{args.folder} is not a folder")
    if min(args.steps, args.rounds) < 1:
        parser.error("--steps and --rounds must be at least 1")
    folder = args.folder or Path(os.__file__).parent
    print(f"Storing the lines of {folder}")
    lines = read_lines(text_files(folder) if args.folder else sorted(folder.glob("*.py")))
    if len(lines) < 20:
        sys.exit(f"{folder} has {len(lines)} distinct lines of UTF-8 text. The demo needs 20.")
    every = max(len(lines) // 1000, 10)
    torch.manual_seed(0)
    model = LineModel()
    with (
        tempfile.TemporaryDirectory() as data,
        store([x for i, x in enumerate(lines) if i % every], Path(data, "train")) as training,
        store(lines[::every], Path(data, "held-out")) as held_out,
        granular.Loader(granular.sources.Epochs(training), BATCH, ragged=["line"]) as loader,
    ):
        batches = matchbox.data.batches(loader)
        print(f"Training on shuffled batches of {BATCH} lines")
        train(model, batches, held_out, args.steps)
        print("Comparing a forward and backward pass with a loop and with hand padding")
        compare_on_lines(model, batches, args.rounds)
    compare_on_trees(args.rounds)


if __name__ == "__main__":
    main()
