"""Random resized crops of 12-megapixel JPEGs, against Pillow's `draft` in torch's DataLoader.

Both sides cut the same rectangles, decode each at the smallest scale that still has 224 x 224
pixels for it, and resize it with Pillow's bilinear filter. Their pixels must agree. torch's workers
are running before its epoch starts. Ours start within it, so it is timed in both ways.
"""

import functools
import io
import math
import warnings

import images
import loading
import numpy as np
import simplejpeg
from loading import CORES, Contender, compare, fastest, publish, require
from PIL import Image

import granular
from granular.sources import Epochs, Transform

HEIGHT, WIDTH, SIDE = 3000, 4000, 224
BATCH = 8


def make_files(count):
    rng = np.random.default_rng(0)
    picture = np.tile(images.make_picture(rng), (4, 5, 1))
    cuts = (picture[y : y + HEIGHT, x : x + WIDTH] for y, x in rng.integers(0, 1024, (count, 2)))
    files = [simplejpeg.encode_jpeg(cut.copy(), 85, colorsubsampling="420") for cut in cuts]
    print(f"{count} JPEGs of {sum(map(len, files)) / count / 1e6:.1f} MB on average")
    return files


def random_box(index, height, width):
    """Draw as torchvision's RandomResizedCrop does: 8% to 100% of the area, at 3:4 to 4:3."""
    rng = np.random.default_rng(index)
    for _ in range(10):
        area = height * width * rng.uniform(0.08, 1)
        ratio = math.exp(rng.uniform(math.log(3 / 4), math.log(4 / 3)))
        rows, columns = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
        if rows <= height and columns <= width:
            top, left = rng.integers([height - rows + 1, width - columns + 1]).tolist()
            return top, left, rows, columns
    return 0, 0, height, width


def our_crop(row):
    image = row["image"]
    box = random_box(row["index"], image.height, image.width)
    return {"index": row["index"], "image": image.crop(*box, (SIDE, SIDE))}


def pillow_crop(index, file):
    image = Image.open(io.BytesIO(file))
    width, height = image.size
    top, left, rows, columns = random_box(index, height, width)
    factor = max(min(rows, columns) // SIDE, 1)
    scale = image.draft("RGB", (width // factor, height // factor))[1][2] / width
    box = [edge * scale for edge in (left, top, left + columns, top + rows)]
    pixels = np.array(image.resize((SIDE, SIDE), Image.Resampling.BILINEAR, box))
    return {"index": index, "image": pixels}


def tuned_torch(reader):
    import torch

    warnings.filterwarnings("ignore", "This DataLoader will create")  # The trial decides.

    class Crops(torch.utils.data.Dataset):
        def __len__(self):
            return len(reader)

        def __getitem__(self, index):
            return pillow_crop(index, reader[index])

    def epoch(loader):
        yield from loader

    settings = {}
    for workers in CORES, 2 * CORES:
        loader = torch.utils.data.DataLoader(
            Crops(), BATCH, True, num_workers=workers, persistent_workers=True
        )
        settings[f"num_workers={workers}"] = Contender(functools.partial(epoch, loader))
        next(iter(loader))  # Starts the workers, which is then no part of any epoch.
    return fastest("torch", settings, 1)


def check(contenders):
    def by_index(contender):
        batches = loading.sample(contender)
        rows = [row for batch in batches for row in zip(*batch.values(), strict=True)]
        return {int(index): np.asarray(image) for index, image in rows}, len(rows)

    (ours, count), (theirs, their_count) = map(by_index, contenders.values())
    require(count == their_count == len(ours) == len(theirs), "one side")
    require(all(np.abs(ours[i].astype(int) - theirs[i]).max() <= 1 for i in ours), "granular")


def crops(folder, count=256):
    files = make_files(16) * (count // 16)  # The copies of a file get different rectangles.
    spec, trusted = {"index": "int", "image": "jpg"}, granular.encoders | {"jpg": bytes}
    with granular.DatasetWriter(folder / "ours", spec, trusted) as writer:
        writer.extend({"index": index, "image": file} for index, file in enumerate(files))
    reader = granular.open(folder / "ours", options={"image": {"lazy": True}})
    source = Transform(Epochs(reader, epochs=1), our_crop)
    theirs = loading.open_bagz(loading.write_bagz(folder / "theirs", files))
    contenders = {
        "granular": Contender(lambda: granular.Loader(source, BATCH)),
        "Pillow's draft in torch DataLoader": tuned_torch(theirs),
    }
    check(contenders)
    paces, title = compare(contenders, 3), "Random resized crops of 12-megapixel JPEGs"
    running = {name: pace.running for name, pace in paces.items()}
    publish(f"{title}, after the first batch", running, BATCH, 1.2)
    whole = {name: pace.whole for name, pace in paces.items()}
    publish(f"{title}, starting our workers too", whole, BATCH, 1.2)


if __name__ == "__main__":
    loading.main(crops)
