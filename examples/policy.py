"""Store demonstrations as MP4 videos with actions, and train a policy on every window of them.

A camera learns to follow a moving ball. The policy sees the last two frames and plans the next
four moves. Each window is decoded from the key frame before it, and no frame is stored twice.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from torch import nn

import granular
from granular import sources

SIDE, SEEN, PLANNED, SPEED = 32, 2, 4, 3.0


class World:
    """A ball that rolls over a tiled floor, seen from above."""

    def __init__(self, seed):
        rng = self.rng = np.random.default_rng(seed)
        self.floor = rng.integers(0, 90, (8, 8, 3), np.uint8).repeat(8, 0).repeat(8, 1)
        self.camera, self.ball = np.zeros(2), rng.uniform(-12, 12, 2)
        self.velocity = rng.uniform(-1, 1, 2)

    def frame(self):
        pixels = np.roll(self.floor, -self.camera.astype(int), (0, 1))[:SIDE, :SIDE]
        places = np.moveaxis(np.indices((SIDE, SIDE)), 0, -1) - SIDE / 2
        pixels[np.linalg.norm(places - (self.ball - self.camera), axis=-1) < 3] = 255, 220, 60
        return pixels

    def step(self, action):
        self.camera += SPEED * np.clip(action, -1, 1)
        self.ball += self.velocity


def demonstrate(seed):
    """Return an episode of 20 to 80 steps by an expert, who is jolted and must recover."""
    world, frames, actions = World(seed), [], []
    for _ in range(world.rng.integers(20, 81)):
        frames.append(world.frame())
        actions.append(np.clip((world.ball + world.velocity - world.camera) / 8, -1, 1))
        world.step(actions[-1])
        world.camera += world.rng.normal(0, 2, 2)
    return {"video": frames, "action": np.array(actions, np.float32)}


class Policy(nn.Module):
    def __init__(self, width=16):
        super().__init__()
        self.layers = nn.Sequential(
            *(nn.Conv2d(3 * SEEN, width, 4, stride=4), nn.ReLU(), nn.Flatten()),
            *(nn.Linear(width * (SIDE // 4) ** 2, 64), nn.ReLU(), nn.Linear(64, 2 * PLANNED)),
        )

    def forward(self, frames):
        """From uint8 frames of (batch, SEEN, height, width, 3) to moves of (batch, PLANNED, 2)."""
        pixels = torch.as_tensor(frames).permute(0, 1, 4, 2, 3).flatten(1, 2) / 128 - 0.5
        return self.layers(pixels).unflatten(1, (PLANNED, 2))


@torch.no_grad()
def follows(policy, seed):
    """Let the policy steer in a new world, and tell whether the ball ends near the centre."""
    world = World(seed)
    frames = [world.frame()] * SEEN  # Windows pads the start of an episode in the same way.
    for _ in range(30):
        world.step(policy(np.stack(frames[-SEEN:])[None])[0, 0].numpy())
        frames.append(world.frame())
    return np.linalg.norm(world.ball - world.camera) < 5


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the dataset")
    parser.add_argument("--episodes", type=int, default=100, help="to store (default: 100)")
    parser.add_argument("--epochs", type=int, default=3, help="passes (default: 3)")
    args = parser.parse_args()

    spec, options = {"video": "mp4", "action": "array"}, {"video": {"gop": 4}}
    with granular.DatasetWriter(args.folder, spec, options=options, append=True) as writer:
        writer.extend(map(demonstrate, range(len(writer), args.episodes)))
    reader = granular.open(args.folder)
    offsets = {"video": range(1 - SEEN, 1)}  # The actions run from the step on.
    windows = sources.Windows(reader, list(spec), PLANNED, offsets=offsets, pad=True)
    print(f"{len(reader)} episodes give {len(windows)} windows, in {reader.size / 1e6:.1f} MB")

    torch.manual_seed(0)
    policy = Policy()
    optimizer = torch.optim.Adam(policy.parameters(), lr=2e-3)
    tests = range(10**6, 10**6 + 20)
    print(f"Untrained, it follows {sum(follows(policy, seed) for seed in tests)} of 20 balls.")
    with granular.Loader(sources.Epochs(windows, epochs=args.epochs), 32) as loader:
        for step, batch in enumerate(loader, 1):
            errors = policy(batch["video"]) - torch.from_numpy(batch["action"])
            loss = errors[torch.from_numpy(batch["action_mask"])].square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if step % 50 == 0:
                print(f"step {step}  loss {loss:.3f}", flush=True)
    print(f"Trained, it follows {sum(follows(policy, seed) for seed in tests)} of 20 balls.")


if __name__ == "__main__":
    main()
