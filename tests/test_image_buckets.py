"""`Bucket` goes by the area of images wherever they are held, and early runs go on by rows.

`image_states.jsonl` was written by running this file as a script with the packages of commit
1cd5cc2 on `PYTHONPATH`. Never change that file.
"""

import io
import itertools
import json
import tempfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import granular
from granular import Bucket, Loader, sources

SHAPES = [(2 + 7 * n % 11, 2 + 5 * n % 13) for n in range(30)]
POINTS = [{"id": n, "x": np.zeros((*shape, 3), np.uint8)} for n, shape in enumerate(SHAPES)]
STATES = Path(__file__).with_name("image_states.jsonl")


def store(folder, points=POINTS):
    with granular.DatasetWriter(folder, {"id": "int", "x": "png"}) as writer:
        for point in points:
            writer.append(point)
    return folder


def load(data, batch=4, **options):
    source = sources.Epochs(data, seed=1, epochs=2)
    return Loader(source, batch, workers=0, ragged=["x"], plan=Bucket("x", window=12, **options))


def ids(loader, count=None):
    return [batch["id"].tolist() for batch in itertools.islice(loader, count)]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return store(tmp_path_factory.mktemp("images") / "data")


@pytest.mark.parametrize("stored", [True, False])
def test_a_run_of_an_early_release_keeps_its_order(stored, path):
    data = granular.open(path) if stored else POINTS
    lines = [json.loads(line) for line in STATES.read_bytes().splitlines()]
    assert {bool(line["state"]["cursor"]["done"]) for line in lines} == {False, True}
    for line in lines:
        first, second = (load(data, budget=line["budget"]) for _ in range(2))
        first.load(line["state"])
        before = ids(first, 2)
        second.load(first.save())
        assert before + ids(second) == line["batches"]


def test_a_loader_follows_each_state_that_it_loads():
    by_rows, by_area, loader = load(POINTS, area=False), load(POINTS), load(POINTS)
    for other in by_rows, by_area:
        next(other)
        loader.load(other.save())
        assert ids(loader) == ids(other)
    assert ids(load(POINTS, area=False)) != ids(load(POINTS))


def test_a_budget_in_rows_does_not_pass_for_one_in_pixels(path, tmp_path):
    squares = [{"id": n, "x": np.zeros((8, 8, 3), np.uint8)} for n in range(24)]
    for data in granular.open(store(tmp_path / "data", squares)), squares:
        with pytest.raises(ValueError, match=r"a batch of one.*counts pixels.*area=False"):
            next(load(data, 8, budget=64))
        assert len(next(load(data, 8, budget=32, area=False))["id"]) == 4
        assert len(next(load(data, 1, budget=64))["id"]) == 1
    with pytest.raises(ValueError, match=r"has room for 30.*counts pixels.*area=False"):
        next(load(granular.open(path), budget=30))
    with pytest.warns(UserWarning, match="a batch of one"):
        next(load([*squares[:9], *[{"id": 0, "x": np.zeros((2, 2, 3), np.uint8)}] * 3], budget=64))


def test_images_are_measured_alike_wherever_they_are_held(path):
    def decode(record):
        return np.asarray(Image.open(io.BytesIO(record)))

    def as_array(point):
        return {**point, "x": np.asarray(point["x"])}

    reader, lazy = granular.open(path), granular.open(path, options={"x": {"lazy": True}})
    expected = ids(load(reader, budget=400))
    assert all(len(batch) * np.prod(SHAPES, 1)[batch].max() <= 400 for batch in expected)
    for data in (
        POINTS,
        [{**point, "x": point["x"][..., 0]} for point in POINTS],
        sources.Transform([{**p, "x": Image.fromarray(p["x"])} for p in POINTS], as_array),
        sources.Transform([lazy[n] for n in range(30)], as_array),
        granular.open(path, decoders=granular.decoders | {"png": decode}),
    ):
        assert ids(load(data, budget=400)) == expected


def test_a_window_of_an_image_counts_the_pixels_that_it_keeps(path):
    cropped = [{**point, "x": point["x"][:3]} for point in POINTS]
    for data in granular.open(path), POINTS:
        windows = sources.Window(data, "x", 3)
        assert ids(load(windows, budget=100)) == ids(load(cropped, budget=100))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        for budget, done in itertools.product([None, 30], [0, 1, 3, 10]):
            loader = load(granular.open(folder if done or budget else store(folder)), budget=budget)
            ids(loader, done)
            state = {key: value for key, value in loader.save().items() if key != "datasets"}
            print(json.dumps({"budget": budget, "state": state, "batches": ids(loader)}))
