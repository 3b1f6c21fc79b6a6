"""Store episodes of video frames and actions, and learn from random clips which action was taken.

Each frame is a record, so a clip is read without the rest of its episode. Stop the run at any time
and start it again: it goes on in the middle of its epoch, and ends with the same weights.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

import granular
import matchbox
from granular import sources

SPEC = {"frames": "jpg[]", "actions": "int[]"}
MOVES = np.array([(0, 0), (-3, 0), (3, 0), (0, -3), (0, 3)])
SIDE, CLIP = 32, 8


def play(seed):
    """Return an episode of 3 to 300 frames from a camera that moves over a random floor."""
    rng = np.random.default_rng(seed)
    floor = rng.integers(0, 256, (16, 16, 3), np.uint8).repeat(6, 0).repeat(6, 1)
    actions = rng.integers(len(MOVES), size=int(3 * 100 ** rng.random()))
    places = np.cumsum(MOVES[actions], 0) - MOVES[actions]  # An action follows its frame.
    return {
        "frames": [np.roll(floor, at, (0, 1))[:SIDE, :SIDE] for at in places],
        "actions": actions,
    }


class InverseDynamics(nn.Module):
    def __init__(self, width=32):
        super().__init__()
        self.compare = nn.Sequential(
            nn.Conv2d(6, width, 5, stride=3), nn.ReLU(), nn.Conv2d(width, width, 3), nn.ReLU()
        )
        self.choose = nn.Linear(width, len(MOVES))

    @matchbox.batch
    def forward(self, frames, actions):
        """Return the loss of each move in one clip, and whether it was recognised."""
        frames = frames[0].permute(0, 3, 1, 2) / 64 - 2  # (length, 3, height, width)
        logits = self.choose(self.compare(torch.cat([frames[:-1], frames[1:]], 1)).mean((2, 3)))
        taken = actions[0, :-1]
        return F.cross_entropy(logits, taken, reduction="none"), logits.argmax(1) == taken


def clips(episodes, epochs):
    """An episode that is shorter than a clip comes whole, so the batches are ragged."""
    source = sources.Window(sources.Epochs(episodes, epochs=epochs), list(SPEC), CLIP)
    return granular.Loader(source, 16, ragged=list(SPEC))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the dataset and the checkpoint")
    parser.add_argument("--episodes", type=int, default=1000, help="to store (default: 1000)")
    parser.add_argument("--epochs", type=int, default=10, help="passes (default: 10)")
    parser.add_argument("--stop-after", type=int, metavar="STEPS", help="to try resuming")
    args = parser.parse_args()

    data, checkpoint = args.folder / "episodes", args.folder / "checkpoint.pt"
    with granular.ShardedDatasetWriter(data, SPEC, shardlen=200, append=True) as writer:
        writer.extend(map(play, range(len(writer), args.episodes)))
    reader = granular.open(data)
    lengths = reader.lengths(slice(None), "frames")
    print(f"{len(reader)} episodes of {lengths.min()} to {lengths.max()} frames")
    training, held_out = sources.split(reader, [0.9, 0.1])

    torch.manual_seed(0)
    model = InverseDynamics()
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    with clips(training, args.epochs) as loader:
        parts = {"model": model, "optimizer": optimizer, "loader": loader}
        if checkpoint.exists():
            for name, state in torch.load(checkpoint, weights_only=True).items():
                parts[name].load_state_dict(state)
            print(f"Resuming at epoch {loader.consumed / len(training):.2f}")
        for step, batch in enumerate(matchbox.data.batches(loader), 1):
            losses, _ = model(batch["frames"], batch["actions"])
            loss = losses.batch_mean(per="element")
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if step % 50 == 0 or step == args.stop_after:
                draft = checkpoint.with_suffix(".tmp")
                torch.save({name: part.state_dict() for name, part in parts.items()}, draft)
                draft.replace(checkpoint)  # A kill leaves the old one or the new.
                print(f"epoch {loader.consumed / len(training):.2f}  loss {loss:.3f}", flush=True)
            if step == args.stop_after:
                return

    right = moves = 0
    with torch.no_grad(), clips(held_out, 1) as loader:
        for batch in matchbox.data.batches(loader):
            _, recognised = model(batch["frames"], batch["actions"])
            right, moves = right + recognised.batch_sum().item(), moves + recognised.batch_numel()
    total = sum(parameter.double().sum().item() for parameter in model.parameters())
    print(f"Recognised {right} of {moves} held-out moves. The weights add up to {total:.9f}.")


if __name__ == "__main__":
    main()
