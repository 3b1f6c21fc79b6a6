"""`Bucket` over stored sounds, videos and images groups them as it does their lengths."""

import numpy as np
import pytest

import granular
from granular import Bucket, Loader

SIZES = [3, 9, 1, 7, 4, 2, 8, 6, 5, 10]
# For each type: the value of a size, the length of that value, and the key that is ragged.
MEDIA = {
    "audio": (
        lambda n: {"samples": np.zeros(800 * n, np.int16), "rate": 8000},
        lambda n: 800 * n,
        "x/samples",
    ),
    "mp4": (lambda n: np.zeros((n, 16, 16, 3), np.uint8), lambda n: n, "x"),
    "png": (lambda n: np.zeros((11 - n, n * n, 3), np.uint8), lambda n: (11 - n) * n * n, "x"),
}


def store(folder, kind):
    with granular.DatasetWriter(folder, {"id": "int", "x": kind}) as writer:
        writer.extend({"id": n, "x": MEDIA[kind][0](n)} for n in SIZES)
    return folder


def ids(loader):
    return [batch["id"].tolist() for batch in loader]


@pytest.mark.parametrize("kind", MEDIA)
def test_media_are_grouped_by_samples_frames_and_pixels(kind, tmp_path):
    _, length, ragged = MEDIA[kind]
    reader = granular.open(store(tmp_path / "data", kind))
    lengths = [{"id": n, "x": length(n)} for n in SIZES]
    for budget in None, 2 * max(map(length, SIZES)):
        plan = Bucket("x", budget=budget)
        assert ids(Loader(reader, 4, ragged=[ragged], plan=plan)) == ids(
            Loader(lengths, 4, plan=plan)
        )


def test_a_budget_of_seconds_counts_the_rate_that_sounds_are_read_at(tmp_path):
    reader = granular.open(store(tmp_path / "data", "audio"), options={"x": {"rate": 16_000}})
    loader = Loader(reader, 64, ragged=["x/samples"], plan=Bucket("x", budget=2 * 16_000))
    shapes = sorted(batch["x"]["samples"].padded().shape[:2] for batch in loader)
    assert shapes == [(2, 12_800), (2, 16_000), (3, 4_800), (3, 9_600)]
