"""Shuffled 224 x 224 JPEGs, against spdl, torch's DataLoader, Lance, LitData and upstream Granular.

Every peer decodes with simplejpeg, as we do, and must give Pillow's pixels.
"""

import functools
import io
import itertools
import math
import warnings

import loading
import numpy as np
import pyarrow as pa
import simplejpeg
from loading import CORES, Contender, compare, fastest, publish, require, shuffled
from PIL import Image
from xxhash import xxh3_64_digest as digest

SHAPE = (224, 224, 3)
BATCH = 64


def make_picture(rng):
    """Return a picture that has detail at every scale, like a photograph, and mild colours."""
    frequencies = np.hypot(np.fft.fftfreq(1024)[:, None], np.fft.rfftfreq(1024)) + 0.002
    noise = np.fft.rfft2(rng.normal(size=(3, 1024, 1024)))
    fields = np.fft.irfft2(noise / frequencies**1.45).transpose(1, 2, 0)
    fields /= fields.std()
    return np.clip(128 + 50 * fields[..., :1] + 15 * fields, 0, 255).astype(np.uint8)


def make_files(count):
    rng = np.random.default_rng(0)
    picture, files = make_picture(rng), []
    for y, x in zip(*divmod(rng.choice(800**2, count, replace=False), 800), strict=True):
        crop = np.ascontiguousarray(picture[y : y + SHAPE[0], x : x + SHAPE[1]])
        files.append(simplejpeg.encode_jpeg(crop, 85, colorsubsampling="420"))
    print(f"{count:,} JPEGs of {sum(map(len, files)) / count / 1000:.1f} KB on average")
    return files


def write(folder, files):
    """Return our reader and that of bagz."""
    ours = loading.write_ours(folder / "ours", {"image": "jpg"}, ({"image": f} for f in files))
    return ours, loading.open_bagz(loading.write_bagz(folder / "theirs", files))


def decode_into(images, files):
    for image, file in zip(images, files, strict=True):
        simplejpeg.decode_jpeg(file, buffer=image)
    return images


def load(reader, indices):
    return decode_into(np.empty((len(indices), *SHAPE), np.uint8), reader.read_indices(indices))


def collate(files, batch):
    for start in range(0, len(files), batch):
        part = files[start : start + batch]
        yield {"image": decode_into(np.empty((len(part), *SHAPE), np.uint8), part)}


def collate_table(table, batch):
    return collate(table["image"].to_pylist(), batch)


def tuned_spdl(reader):
    from spdl.pipeline import PipelineBuilder

    def epoch(threads, ahead):
        builder = PipelineBuilder().add_source(shuffled(len(reader), BATCH))
        builder.pipe(functools.partial(load, reader), concurrency=threads).add_sink(ahead)
        pipeline = builder.build(num_threads=threads)
        with pipeline.auto_stop():
            yield from ({"image": images} for images in pipeline)

    settings = {
        f"{threads} threads, a sink of {ahead}": Contender(functools.partial(epoch, threads, ahead))
        for threads, ahead in itertools.product((CORES, CORES + 1, 2 * CORES), (2, 8))
    }
    return fastest("spdl", settings)


def tuned_torch(reader, transform=None):
    """torch's DataLoader on bagz, with forked workers that outlive an epoch."""
    import torch

    warnings.filterwarnings("ignore", "This DataLoader will create")  # The trial decides.

    class Rows(torch.utils.data.Dataset):
        def __len__(self):
            return len(reader)

        def __getitems__(self, indices):
            rows = ({"image": simplejpeg.decode_jpeg(f)} for f in reader.read_indices(indices))
            return list(map(transform, rows) if transform else rows)

    class Batches(Rows):
        def __getitems__(self, indices):
            # The default collate allocates like this too, but then copies each image.
            shape = (len(indices), *SHAPE)
            shared = torch.UntypedStorage._new_shared(math.prod(shape))
            batch = {"image": torch.empty(0, dtype=torch.uint8).set_(shared).view(shape)}
            images = decode_into(batch["image"].numpy(), reader.read_indices(indices))
            if transform:
                batch["score"] = np.array([transform({"image": i})["score"] for i in images])
            return batch

    def epoch(loader):
        yield from loader

    kinds = {"the default collate": (Rows(), None), "decoding in place": (Batches(), lambda x: x)}
    loaders = {
        f"{name}, num_workers={workers}": torch.utils.data.DataLoader(
            rows, BATCH, True, num_workers=workers, collate_fn=join, persistent_workers=True
        )
        for name, (rows, join) in kinds.items()
        for workers in (CORES, 2 * CORES)
    }
    settings = {name: Contender(functools.partial(epoch, each)) for name, each in loaders.items()}
    for loader in loaders.values():
        iter(loader)  # Starts the workers, which is then no part of any epoch.
    return fastest("torch", settings, 1 if transform else 2)


def check(contenders, files, transform=dict):
    def mark(row):
        return digest(np.asarray(row["image"])), int(row.get("score", 0))

    places = {
        mark(transform({"image": np.asarray(Image.open(io.BytesIO(file)))})): place
        for place, file in enumerate(files)
    }
    for name, contender in contenders.items():
        seen = [
            places.get(mark(dict(zip(batch, row, strict=True))))
            for batch in loading.sample(contender)
            for row in zip(*batch.values(), strict=True)
        ]
        require(None not in seen and seen != sorted(seen) and len(set(seen)) == len(seen), name)
        require(contender.seconds or len(seen) == len(files), name)


def images(folder, count=5000):
    files = make_files(count)
    ours, theirs = write(folder, files)
    contenders = {
        "granular": Contender(functools.partial(loading.our_epoch, ours, BATCH)),
        "spdl + bagz": tuned_spdl(theirs),
        "torch DataLoader": tuned_torch(theirs),
        "LitData": loading.tuned_litdata(folder / "litdata", files, collate, BATCH, reads=[1]),
        "Lance": loading.tuned_lance(
            folder / "lance", pa.table({"image": files}), collate_table, BATCH, reads=[1, 4]
        ),
        "upstream Granular": loading.tuned_upstream(
            folder / "ours", BATCH, jpg=simplejpeg.decode_jpeg
        ),
    }
    check(contenders, files)
    seconds = {name: pace.whole for name, pace in compare(contenders, 7).items()}
    batch = count / math.ceil(count / BATCH)  # The last one is short.
    publish("Images", seconds, batch, 1.1)


if __name__ == "__main__":
    loading.main(images)
