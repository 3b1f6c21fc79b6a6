"""The loader over datasets on disk, against the loader over a plain list of their datapoints."""

import itertools

import numpy as np
import pytest

import granular
from granular.loader import Loader
from granular.ragged import Ragged
from granular.sources import Epochs, Interleave, Mix, Sample, Transform

SPEC = {
    "id": "int",
    "hash": "u64",
    "score": "float",
    "flag": "bool",
    "name": "utf8",
    "meta": "msgpack",
    "vector": "array",
    "scalar": "array",
    "tokens": "array",
    "words": "utf8[]",
    "labels": "int[]",
    "frames": "array[]",
}
RAGGED = ["tokens", "labels", "frames"]


def datapoint(index):
    return {
        "id": index * 37 - 100,
        "hash": 2**64 - 1 - index,
        "score": index / 7,
        "flag": index % 2 == 0,
        "name": "x" * (index % 5),
        "meta": {"index": index, "pair": [index, 1], "note": "n"},
        "vector": np.full((2, 3), index, np.float32),
        "scalar": np.array(index, np.int16),
        "tokens": np.arange(index % 6, dtype=np.int32),
        "words": ["w"] * (index % 3),
        "labels": list(range(index % 4)),
        "frames": [np.full(2, index % 256, np.uint8)] * (index % 3),
    }


def write(path, spec, points, shardlen=None):
    if shardlen:
        writer = granular.ShardedDatasetWriter(path, spec, shardlen=shardlen)
    else:
        writer = granular.DatasetWriter(path, spec)
    with writer:
        for point in points:
            writer.append(point, flush=False)
    return granular.open(path)


def plain(value):
    """A form that is equal only for equal types, dtypes, shapes and values."""
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [plain(item) for item in value]
    if isinstance(value, Ragged):
        return "ragged", plain(value.values), value.shapes.tolist(), value.offsets.tolist()
    if isinstance(value, np.ndarray):
        return value.dtype.str, value.shape, value.tolist()
    return type(value).__name__, value


def batches(source, count=40, batch=4, **options):
    with Loader(source, batch, **options) as loader:
        return [plain(batch) for batch in itertools.islice(loader, count)]


@pytest.fixture(scope="module")
def readers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    with (
        write(folder / "one", SPEC, map(datapoint, range(30))) as one,
        write(folder / "two", SPEC, map(datapoint, range(30, 75)), shardlen=7) as two,
    ):
        yield one, two


CHAINS = {
    "reader": lambda one, two: one,
    "epochs": lambda one, two: Epochs(two, seed=1, epochs=3),
    "mix": lambda one, two: Mix([Epochs(one), Sample(two)], [1, 2]),
    "with a list": lambda one, two: Interleave([Epochs(one), Epochs(list(two))]),
    "transforms": lambda one, two: Transform(
        Interleave([Transform(Epochs(one), lambda p, seed: {**p, "id": seed[1]}), two]),
        lambda p, seed: {**p, "score": p["score"] + seed[1] + np.random.random()},
    ),
}


@pytest.mark.parametrize(
    ("name", "executor"),
    [
        *itertools.product(CHAINS, ["inline", "thread"]),
        ("mix", "process"),
        ("transforms", "process"),
    ],
)
def test_readers_give_the_batches_of_lists(readers, name, executor):
    if (name, executor) == ("transforms", "thread"):
        with pytest.raises(ValueError, match="global random"):
            Loader(CHAINS[name](*readers), 4, ragged=RAGGED, executor=executor)
        return
    options = {"ragged": RAGGED, "shard_id": 1, "num_shards": 2}
    expected = batches(CHAINS[name](*map(list, readers)), workers=0, **options)
    assert batches(CHAINS[name](*readers), executor=executor, workers=1, **options) == expected


def test_a_chain_over_a_reader_ends_in_few_takes(tmp_path):
    sizes = []

    class Counting(granular.DatasetReader):
        def take(self, indices, *args, **options):
            sizes.append(len(indices))
            return super().take(indices, *args, **options)

    write(tmp_path / "data", {"x": "int"}, ({"x": x} for x in range(2000))).close()
    with Counting(tmp_path / "data") as reader:
        loader = Loader(Epochs(reader, epochs=1), 10)
        assert loader.executor == "inline"
        assert sorted(np.concatenate([batch["x"] for batch in loader])) == list(range(2000))
    assert sizes[0] == 10 and sum(sizes) == 2000 and len(sizes) < 100


def test_a_transform_sees_the_types_of_a_single_read(readers):
    source = Transform(Epochs(readers[1]), lambda point: {"seen": repr(plain(point))})
    seen = [text for batch in batches(source, 10, workers=0) for _, text in batch["seen"]]
    assert seen == [source(step)["seen"] for step in range(40)]


def test_held_batches_are_never_overwritten(tmp_path):
    points = ({"x": np.full(50_000, x, np.uint8)} for x in range(64))
    with write(tmp_path / "data", {"x": "array"}, points) as reader:
        held = list(Loader(Epochs(reader, shuffle=False, epochs=5), 8))
    for number, batch in enumerate(held):
        assert (batch["x"] == np.arange(8)[:, None] + number * 8 % 64).all()
        batch["x"][:] = 255


def test_an_empty_sequence_has_one_shape_whatever_is_fetched_with_it(tmp_path):
    points = [{"x": [np.ones(width)] * count} for width, count in [(2, 1), (2, 0), (5, 1), (5, 0)]]
    with write(tmp_path / "data", {"x": "array[]"}, points) as reader:
        assert batches(reader, batch=2, ragged=["x"]) == batches(points, batch=2, ragged=["x"])


def test_u64_keeps_its_dtype_whatever_comes_first(tmp_path):
    with write(tmp_path / "data", {"x": "u64"}, [{"x": 1}, {"x": 2**63}]) as reader:
        for source in (reader, Transform(reader, lambda point: point)):
            assert batches(source, workers=0) == [{"x": ("<u8", (2,), [1, 2**63])}]


def test_an_optional_key_is_a_list_of_single_reads_however_it_is_read(tmp_path):
    class Own(granular.DatasetReader):
        def __getitem__(self, index):
            return super().__getitem__(index)

    with (
        write(tmp_path / "gaps", {"x": "int?"}, [{"x": 1}, {"x": None}]) as gaps,
        write(tmp_path / "full", {"x": "int"}, [{"x": 2}, {"x": 3}]) as full,
        Own(tmp_path / "gaps") as own,
    ):
        for first in gaps, own:
            assert batches(Interleave([first, full]), workers=0) == [plain({"x": [1, 2, None, 3]})]


def test_an_optional_key_is_ragged_on_request_until_a_value_is_missing(tmp_path):
    points = [{"x": np.arange(2)}, {"x": np.arange(1)}, {"x": None}]
    with write(tmp_path / "data", {"x": "array?"}, points) as reader:
        loader = Loader(reader, 2, ragged=["x"])
        assert next(loader)["x"].padded(-1).tolist() == [[0, 1], [0, -1]]
        with pytest.raises(ValueError, match="At step 2, key 'x' is None"):
            next(loader)


@pytest.mark.parametrize(
    ("kind", "usual", "odd", "ragged"),
    [
        ("array", np.ones(3), np.ones(4), []),
        ("array", np.ones(3), np.ones(3, "f4"), []),
        ("array", np.ones(3), np.ones((3, 1)), ["x"]),
        ("int", 1, 2**70, []),
        ("int[]", [1], [1, 2], []),
        ("msgpack", {"a": 1}, {"b": 1}, []),
    ],
)
def test_batches_before_an_odd_record_are_delivered(tmp_path, kind, usual, odd, ragged):
    points = [{"x": odd if index == 91 else usual} for index in range(200)]
    with write(tmp_path / "data", {"x": kind}, points) as reader:
        loader = Loader(reader, 2, ragged=ragged)
        delivered = [plain(batch) for batch in itertools.islice(loader, 45)]
        assert delivered == batches(points, 45, 2, ragged=ragged)
        with pytest.raises(ValueError, match="At step 91, key 'x'"):
            next(loader)


@pytest.mark.parametrize("transform", [False, True])
def test_batches_before_a_damaged_record_are_delivered(tmp_path, transform):
    points = [{"x": bytes([index]) * 8192} for index in range(100)]
    write(tmp_path / "data", {"x": "bytes"}, points).close()
    with open(tmp_path / "data" / "x.bag", "r+b") as file:
        file.seek(61 * 8192 + 5000)
        file.write(b"\xff")
    with granular.open(tmp_path / "data") as reader:
        loader = Loader(Transform(reader, lambda p: p) if transform else reader, 2, workers=0)
        delivered = [x for batch in itertools.islice(loader, 30) for x in batch["x"]]
        assert delivered == [point["x"] for point in points[:60]]
        with pytest.raises(RuntimeError, match=r"step 61: .*x\.bag"):
            next(loader)


def test_readers_that_disagree_are_an_error(tmp_path):
    with (
        write(tmp_path / "a", {"x": "int"}, [{"x": 1}]) as ints,
        write(tmp_path / "b", {"x": "float"}, [{"x": 1.5}]) as floats,
        write(tmp_path / "c", {"x": "int", "y": "int"}, [{"x": 1, "y": 2}]) as wider,
    ):
        with pytest.raises(ValueError, match="At step 1, key 'x' is float64"):
            next(Loader(Interleave([ints, floats]), 2))
        with pytest.raises(ValueError, match="At step 1, the datapoint has the keys"):
            next(Loader(Interleave([ints, wider]), 2))


def test_a_users_decoder_runs_seeded_in_processes(tmp_path):
    write(tmp_path / "data", {"x": "bytes"}, [{"x": b"ab"}] * 8).close()
    decoders = {"bytes": lambda data: len(data) + np.random.random()}
    with granular.DatasetReader(tmp_path / "data", decoders) as reader:
        assert Loader(reader, 4).executor == "process"
        assert batches(reader, workers=1) == batches(reader, workers=0)


def test_images_are_decoded_on_threads(tmp_path):
    pytest.importorskip("granular_codecs")
    images = np.random.default_rng(0).integers(0, 256, (9, 8, 8, 3), np.uint8)
    with write(tmp_path / "data", {"x": "png"}, ({"x": image} for image in images)) as reader:
        loader = Loader(reader, 2)
        assert loader.executor == "thread"
        assert np.array_equal(np.concatenate([batch["x"] for batch in loader]), images)
