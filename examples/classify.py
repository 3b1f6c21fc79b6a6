"""Import a folder of images of any sizes, and train a classifier that is written for one image.

Nothing here resizes, crops or pads. The folder has a subfolder for each class; by default it is
filled with digits in random sizes, angles and colours. Time and memory grow with the pixels, so
scale large photographs down first.
"""

import argparse
import math
import random
import tempfile
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageDraw, ImageFont
from torch import nn

import granular
import matchbox
from granular import sources


class Classifier(nn.Module):
    def __init__(self, classes, width=32):
        super().__init__()
        layers = []
        for before, after in (3, width), (width, width), (width, 2 * width), (2 * width, 2 * width):
            stride = 1 if before == width == after else 2
            layers += nn.Conv2d(before, after, 3, stride, 1), nn.GroupNorm(4, after), nn.ReLU()
        self.features, self.choose = nn.Sequential(*layers), nn.Linear(2 * width, classes)

    def forward(self, image):
        """Return the logits of one image of shape (1, height, width, 3)."""
        return self.choose(self.features(image.permute(0, 3, 1, 2) - 0.5).amax((2, 3)))


def rgb(datapoint):
    """Images come as they were saved: some are grey, have alpha, or have 1 or 16 bits."""
    image = np.atleast_3d(datapoint["image"])
    image = image[..., [0, 1, 2] if image.shape[2] >= 3 else [0, 0, 0]]
    white = 1 if image.dtype == bool else np.iinfo(image.dtype).max
    return {"image": image.astype(np.float32) / white, "label": datapoint["label"]}


def batches(part, epochs):
    source = sources.Transform(sources.Epochs(part, epochs=epochs), rgb)
    with granular.Loader(source, 32, ragged=["image"], workers=0) as loader:
        yield from matchbox.data.batches(loader)


def draw_digits(folder, count):
    rng = random.Random(0)
    for number in range(count):
        digit, size = str(number % 10), rng.randint(16, 32)
        width, height = (size + rng.randint(0, 32) for _ in range(2))
        dark, light = (tuple(rng.randint(low, low + 90) for _ in range(3)) for low in (0, 165))
        ink, paper = rng.sample([dark, light], 2)
        image = Image.new("RGB", (width, height), paper)
        at = tuple(rng.uniform(size / 2, side - size / 2) for side in image.size)
        ImageDraw.Draw(image).text(at, digit, ink, ImageFont.load_default(size), anchor="mm")
        image = image.rotate(rng.uniform(-25, 25), Image.BILINEAR, center=at, fillcolor=paper)
        (folder / digit).mkdir(parents=True, exist_ok=True)
        image.save(folder / digit / f"{number}.{rng.choice(['jpg', 'png'])}")
    return folder


def train(reader, epochs):
    labels = reader.take(slice(None), ["label"])["label"] if "label" in reader.spec else [None]
    if "image" not in reader.spec or None in labels or len(reader) < 20:
        raise SystemExit("It takes 20 images, each in the subfolder of its class.")
    training, held_out = sources.split(reader, [0.9, 0.1])
    torch.manual_seed(0)
    model, steps = Classifier(max(labels) + 1), math.ceil(epochs * len(training) / 32)
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, total_steps=steps)
    for step, batch in enumerate(batches(training, epochs), 1):
        loss = F.cross_entropy(model(batch["image"]), batch["label"]).batch_mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        if step == 1 or step % math.ceil(steps / 10) == 0:
            print(f"step {step}  loss {loss:.3f}", flush=True)

    right = 0
    with torch.no_grad():
        for batch in batches(held_out, 1):
            right += (model(batch["image"]).argmax(1) == batch["label"]).batch_sum().item()
        matchbox.testing.assert_matches_loop(model, batch["image"], rtol=1e-3, atol=1e-3)
    print(f"Classified {right} of {len(held_out)} held-out images correctly.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path)
    parser.add_argument("--digits", type=int, default=4000, help="to draw (default: 4000)")
    parser.add_argument("--epochs", type=int, default=5, help="passes (default: 5)")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        folder = args.folder or draw_digits(Path(temporary, "digits"), args.digits)
        data = Path(temporary, "data")
        try:
            found = granular.tools.import_data(folder, data)  # What `granular import` calls.
        except (OSError, ValueError) as error:
            raise SystemExit(f"`granular import` refuses that folder: {error}") from None
        print(f"Imported {found.length:,} images with the spec {found.spec}")
        with granular.open(data) as reader:
            train(reader, args.epochs)


if __name__ == "__main__":
    main()
