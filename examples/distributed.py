"""Train a language model, written for one line, on any number of ranks.

    torchrun --standalone --nproc-per-node 2 examples/distributed.py runs/lines

Kill it and start it again, on as many ranks or on 1, 3 or 6: it goes on from its last checkpoint
with the same examples at each step. By default it learns the lines of Python's own source.
"""

import argparse
import contextlib
import itertools
import os
import zlib
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import granular
import matchbox

LONG = 40


class LineModel(nn.Module):
    def __init__(self, width=64):
        super().__init__()
        self.embed = nn.Embedding(256, width)
        self.short, self.long = (nn.Conv1d(width, width, size) for size in (3, 9))
        self.predict = nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.Linear(width, 256))

    @matchbox.batch
    def forward(self, tokens):
        """Return the summed loss of one line. Long lines get a wider view of their past."""
        tokens = tokens.long()
        x = self.embed(tokens[:, :-1]).mT
        layer = self.long if tokens.size(1) > LONG else self.short
        x = x + F.gelu(layer(F.pad(x, (layer.kernel_size[0] - 1, 0))))
        return F.cross_entropy(self.predict(x.mT)[0], tokens[0, 1:], reduction="sum")


class SummedLoss(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, tokens):
        if not tokens.batch_size:  # The data has run out here, but other ranks wait for this one.
            return 0 * self.model.embed.weight.sum()
        return self.model(tokens).batch_sum()


def store_python_source(path):
    """Write the default dataset, or the part of it that a killed run left unwritten."""
    files = sorted(Path(os.__file__).parent.glob("*.py"))
    lines = [line for file in files for line in file.read_bytes().splitlines() if line.strip()]
    with granular.DatasetWriter(path, {"tokens": "array"}, append=True) as writer:
        writer.extend(
            {"tokens": np.frombuffer(b"\n" + line.strip()[:200] + b"\n", np.uint8)}
            for line in lines[len(writer) :]
        )


def step(parallel, optimizer, parts, device):
    """Take one step on the mean loss of a token, over all parts of all ranks."""
    lines = [line.cpu().numpy() for part in parts for line in part.examples()]
    counts = len(lines), sum(line.size - 1 for line in lines), sum(map(zlib.crc32, lines))
    counts = torch.tensor(counts, device=device)
    dist.all_reduce(counts)
    examples, tokens, checksum = counts.tolist()

    optimizer.zero_grad()
    mean = torch.zeros((), device=device)
    for part in parts:
        with contextlib.nullcontext() if part is parts[-1] else parallel.no_sync():
            share = parallel(part) / tokens
            (share * dist.get_world_size()).backward()  # DDP divides by the number of ranks.
        mean += share.detach()
    optimizer.step()
    dist.all_reduce(mean)
    return f"loss {mean:.6f}  examples {examples}  tokens {tokens}  checksum {checksum:x}"


def save(state, path):
    """Replace the checkpoint at one stroke, so that a kill leaves the old one or the new."""
    draft = path.with_suffix(".tmp")
    with draft.open("wb") as file:
        torch.save(state, file)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)


def train(args, device):
    rank, ranks = dist.get_rank(), dist.get_world_size()
    if rank == 0:
        args.folder.mkdir(parents=True, exist_ok=True)
        if not args.data:
            store_python_source(args.folder / "data")
    dist.barrier()

    torch.manual_seed(0)
    model = LineModel().to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    loader = granular.Loader(
        granular.sources.Epochs(
            granular.open(args.data or args.folder / "data"), epochs=args.epochs
        ),
        batch=args.budget,  # So that only the budget ends a batch.
        ragged=["tokens"],
        plan=granular.Bucket("tokens", budget=args.budget),
        shard_id="auto",
    )
    stateful = {"model": model, "optimizer": optimizer, "loader": loader}
    checkpoint, done = args.folder / "checkpoint.pt", 0
    if checkpoint.exists():
        state = torch.load(checkpoint, map_location=device, weights_only=True)
        if state["parts"] != args.parts:
            raise SystemExit(f"{checkpoint} was made with --parts {state['parts']}. Pass that.")
        done = state["step"]
        for name, each in stateful.items():
            each.load_state_dict(state[name])

    def keep():
        if rank == 0:  # The loader's state is the same on all ranks.
            state = {name: each.state_dict() for name, each in stateful.items()}
            save({**state, "step": done, "parts": args.parts}, checkpoint)

    # A rank whose lines are all short gives the other layer no gradient, and must not wait for one.
    parallel = DistributedDataParallel(SummedLoss(model), find_unused_parameters=True)
    with loader:
        batches = iter(matchbox.data.batches(loader, device, keep_empty=True))
        while parts := [b["tokens"] for b in itertools.islice(batches, args.parts // ranks)]:
            report = step(parallel, optimizer, parts, device)
            done += 1
            if rank == 0:
                print(f"step {done}  {report}", flush=True)
            if done % args.save_every == 0:
                keep()
        keep()


def main():
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=formatter)
    parser.add_argument("folder", type=Path, help="for the checkpoint; all ranks must see it")
    parser.add_argument("--data", help="a dataset, by path or URL, whose `tokens` are below 256")
    parser.add_argument("--budget", type=int, default=2048, help="tokens in a part (default: 2048)")
    parser.add_argument("--parts", type=int, default=6, help="parts in a step (default: 6)")
    parser.add_argument("--epochs", type=int, default=1, help="passes (default: 1)")
    parser.add_argument("--save-every", type=int, default=20, help="in steps (default: 20)")
    args = parser.parse_args()
    if "WORLD_SIZE" not in os.environ:
        parser.error("start this with torchrun, as --help shows")
    if min(args.budget, args.parts, args.epochs, args.save_every) < 1:
        parser.error("each number must be at least 1")
    if args.parts % int(os.environ["WORLD_SIZE"]):
        parser.error(f"--parts must be a multiple of the {os.environ['WORLD_SIZE']} ranks")

    device = torch.device("cpu")
    if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        train(args, device)
    finally:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
