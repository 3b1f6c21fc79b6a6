"""The images again, with a millisecond of pure Python for each, against torch's DataLoader.

torch's workers are running before its epoch starts. Ours start within it, as fresh interpreters,
so the epoch is timed both whole and from its first batch.
"""

import functools
import math
import timeit

import images
import loading
from images import BATCH
from loading import CORES, Contender, compare, publish

from granular import Loader
from granular.sources import Epochs, Transform


def spin(turns, row):
    score = int(row["image"][0, 0, 0])
    for turn in range(turns):
        score = (score * 31 + turn) % 65521
    return {**row, "score": score}


def transformed(folder, count=5000):
    files = images.make_files(count)
    ours, theirs = images.write(folder, files)
    trial = min(timeit.repeat(functools.partial(spin, 10_000, ours[0]), number=1, repeat=200))
    transform = functools.partial(spin, round(10_000 * 0.001 / trial))
    contenders = {
        "granular": Contender(lambda: Loader(Transform(Epochs(ours, epochs=1), transform), BATCH)),
        "torch DataLoader": images.tuned_torch(theirs, transform),
    }
    images.check(contenders, files, transform)
    paces = compare(contenders, 3)
    batch = count / math.ceil(count / BATCH)
    print(f"The transform alone, on {CORES} cores: {CORES * 1000:,} /s")
    running = {name: pace.running for name, pace in paces.items()}
    publish("Images + 1 ms of Python, after the first batch", running, batch, 1)
    whole = {name: pace.whole for name, pace in paces.items()}
    publish("Images + 1 ms of Python, starting our workers too", whole, batch, 1)


if __name__ == "__main__":
    loading.main(transformed)
