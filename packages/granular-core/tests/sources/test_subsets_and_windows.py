"""Sources that give part of the data: some items, some keys, or a window of a sequence."""

import collections
import itertools

import numpy as np
import pytest

import granular
from granular.loader import Loader
from granular.sources import Concat, Epochs, Mix, Select, Subset, Transform, Truncate, Window, split

SPEC = {"id": "int", "obs": "array[]", "act": "int[]", "wave": "array", "text": "utf8"}


def episode(number, length):
    return {
        "id": number,
        "obs": [np.full(2, t, np.float32) for t in range(length)],
        "act": [100 * number + t for t in range(length)],
        "wave": np.arange(length, dtype=np.int16),
        "text": "".join(chr(0x100 + t) for t in range(length)),
    }


def items(source):
    return [source(step) for step in range(len(source))]


def loaded(source):
    with Loader(Transform(source, lambda x: {"x": x}), 7, workers=0) as loader:
        return [x for batch in loader for x in batch["x"].tolist()]


@pytest.fixture
def episodes(tmp_path, write):
    points = [episode(number, (7 * number + 5) % 40) for number in range(30)]
    with granular.open(write(tmp_path / "data", SPEC, points, shardlen=8)) as reader:
        yield reader, points


@pytest.mark.parametrize("indices", [[3, 0, 3], np.uint8([9]), range(8, 1, -3), [], range(0)])
def test_subset(indices):
    subset = Subset(range(10, 20), indices)
    assert items(subset) == loaded(subset) == [10 + int(index) for index in indices]


def test_subset_keeps_its_own_indices_and_they_are_part_of_the_order():
    indices, data = np.array([1, 0]), [{"x": 0}, {"x": 1}]
    loader = Loader(Subset(data, indices), 2)
    indices[:] = 0, 1
    assert next(loader)["x"].tolist() == [1, 0]
    with pytest.raises(ValueError, match="different order"):
        Loader(Subset(data, indices), 2).load(loader.save())


def test_concat():
    source = Concat([range(3), [], Epochs([7, 8], shuffle=False, epochs=2), [9], []])
    assert items(source) == loaded(source) == [0, 1, 2, 7, 8, 7, 8, 9]
    assert sorted(loaded(Epochs(source, epochs=1))) == [0, 1, 2, 7, 7, 8, 8, 9]


@pytest.mark.parametrize(
    ("length", "weights", "sizes"),
    [(2, [1, 1], [1, 1]), (10, [0.7, 0.2, 0.1], [7, 2, 1]), (1500, [1499, 1], [1499, 1])],
)
def test_split_deals_each_item_once(length, weights, sizes):
    parts = split(range(length), weights)
    assert [len(part) for part in parts] == sizes
    assert [items(part) for part in parts] == [loaded(part) for part in parts]
    assert sorted(x for part in parts for x in items(part)) == list(range(length))


def test_a_source_with_a_length_acts_as_a_list():
    for source in *split(range(9), [2, 1]), Truncate(range(9), 4), Epochs(range(3), epochs=2):
        assert list(source) == items(source)
        assert source[np.int64(-1)] == items(source)[-1]
        with pytest.raises(IndexError, match="out of range"):
            source[len(source)]
    with pytest.raises(TypeError, match="never ends"):
        list(Epochs(range(3)))


def test_a_part_is_a_torch_dataset(episodes):
    data = pytest.importorskip("torch.utils.data")
    part, _ = split(Select(episodes[0], "id"), [2, 1])
    batches = [batch["id"].tolist() for batch in data.DataLoader(part, 20)]
    assert batches == [[point["id"] for point in items(part)]]


def test_a_count_may_be_a_float_if_it_is_whole():
    assert len(Truncate(range(2000), 1e3)) == 1000
    with pytest.raises(TypeError, match=r"limit must be an integer, but it is 2\.5"):
        Truncate(range(9), 2.5)


def test_splits_are_frozen_and_follow_the_seed():
    assert [items(part) for part in split(range(10), [4, 1])] == [[9, 4, 2, 8, 0, 5, 6, 1], [7, 3]]
    assert items(split(range(10**10), [10**10 - 3, 3], seed=1)[1]) == [
        7966138744,
        2480565090,
        8819241169,
    ]
    assert items(split(range(10), [4, 1], seed=1)[0]) != items(split(range(10), [4, 1])[0])


def test_mixing_the_parts_of_one_source_is_no_repeat(recwarn):
    data = range(100)
    Mix([Epochs(part) for part in split(data, [1, 1])], [1, 1])
    Mix([Epochs(Subset(data, range(start, 100, 2))) for start in (0, 1)], [1, 1])
    assert not recwarn.list


@pytest.mark.parametrize("size", [1, 4, 30])
@pytest.mark.parametrize("where", ["reader", "list", "under a transform", "over a transform"])
def test_windows_are_aligned_runs(episodes, plain, where, size):
    reader, points = episodes
    keys = ["obs", "act", "wave", "text"]
    source = Epochs(points if where == "list" else reader, epochs=2)
    source = Window(Transform(source, dict) if "over" in where else source, keys, size)
    source = Transform(source, dict) if "under" in where else source
    in_memory = items(Window(Epochs(points, epochs=2), keys, size))
    for clip in in_memory:
        whole = points[clip["id"]]
        start = int(clip["wave"][0]) if len(clip["wave"]) else 0
        assert len(clip["act"]) == min(size, len(whole["act"]))
        assert plain(clip) == plain(whole | {k: whole[k][start : start + size] for k in keys})
    assert plain(items(source)) == plain(in_memory)
    batches = list(Loader(source, 7, workers=0, ragged=keys[:3]))
    for key in keys:
        got = [np.asarray(row).tolist() for batch in batches for row in batch[key]]
        assert got == [np.asarray(clip[key]).tolist() for clip in in_memory]


def test_windows_are_even_frozen_and_follow_the_seed():
    def starts(count, seed=0):
        source = Window(Epochs([{"x": range(6)}]), "x", 3, seed)
        return [source(step)["x"][0] for step in range(count)]

    assert starts(12) == [3, 2, 0, 1, 2, 0, 2, 1, 3, 1, 2, 2]
    assert starts(12, seed=1) != starts(12)
    counts = collections.Counter(starts(1200))
    assert sorted(counts) == [0, 1, 2, 3]
    assert all(240 < count < 360 for count in counts.values())


def test_a_window_of_a_window(episodes):
    def clips(data):
        source = Window(Window(data, ["act", "wave"], 9), ["act", "wave"], 3, seed=1)
        batch = next(Loader(Select(source, ["act", "wave"]), 30, ragged=["act", "wave"]))
        assert (batch["act"].values % 100 == batch["wave"].values).all()
        return batch["act"].padded(-1).tolist()

    assert clips(episodes[0]) == clips(episodes[1])


def test_what_is_left_out_is_not_read(tmp_path, write):
    point = {"id": 1, "big": bytes(20000), "frames": [bytes([t]) * 20000 for t in range(40)]}
    path = write(tmp_path / "data", {"id": "int", "big": "bytes", "frames": "bytes[]"}, [point])
    wanted = Window([point], "frames", 2)(0)["frames"]
    for name, offsets in ("big", [10000]), ("frames", range(10000, 800000, 20000)):
        with open(path / f"{name}.bag", "r+b") as file:
            for offset in offsets:
                if name == "big" or offset // 20000 not in (wanted[0][0], wanted[1][0]):
                    file.seek(offset)
                    file.write(b"\xff")
    with granular.open(path) as reader:
        source = Select(Window(reader, "frames", 2), ["frames", "id"])
        assert source(0) == {"frames": wanted, "id": 1}
        assert next(Loader(source, 1))["frames"] == [wanted]
        assert next(Loader(Transform(source, dict), 1, workers=0))["frames"] == [wanted]
        for whole in Select(reader, "frames"), Window(reader, "frames", 2):
            with pytest.raises(granular.CorruptBagError):
                whole(0)


def test_the_chain_reads_whole_columns(tmp_path, write):
    calls = collections.Counter()

    class Counting(granular.DatasetReader):
        def take(self, *args, **kwargs):
            calls["take"] += 1
            return super().take(*args, **kwargs)

        def _one(self, *args):
            calls["one"] += 1
            return super()._one(*args)

    with Counting(write(tmp_path / "data", SPEC, [episode(n, 9) for n in range(20)])) as reader:
        data = Concat([split(reader, [3, 1])[0], Subset(reader, [1, 2])])
        loader = Loader(Select(Window(Epochs(data), ["obs", "act"], 4), ["obs", "act"]), 64)
        batches = list(itertools.islice(loader, 5))
    assert loader.executor == "inline"
    assert calls["one"] == 1
    assert calls["take"] <= 10
    for batch in batches:
        assert batch["obs"].shape == (64, 4, 2)
        assert (batch["obs"][:, :, 0] == batch["act"] % 100).all()


def test_keys_that_cannot_be_aligned_or_are_missing(tmp_path, write):
    points = [{"a": [1, 2], "b": [1, 2]}, {"a": [1, 2], "b": [1, 2, 3]}]
    with granular.open(write(tmp_path / "data", {"a": "int[]", "b": "int[]"}, points)) as reader:
        for data in reader, points:
            loader = Loader(Window(data, ["a", "b"], 1), 1)
            next(loader)
            with pytest.raises(RuntimeError, match=r"step 1: .*'a', of length 2, .*of length 3"):
                next(loader)
            with pytest.raises(KeyError, match=r"Window names the key 'b', .* are \['a'\]"):
                Window(Select(data, "a"), "b", 1)(0)
        with pytest.raises(KeyError, match="Select names the key 'c'"):
            Select(Epochs(reader), ["c"])


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: Subset([1, 2], [2]), IndexError, "stay below 2"),
        (lambda: Subset([1, 2], range(-1, 1)), IndexError, "index -1"),
        (lambda: Subset([1, 2], [True, False]), TypeError, "flatnonzero"),
        (lambda: Subset([1, 2], [0.5]), TypeError, "integers"),
        (lambda: Concat([[1], Epochs([1])]), TypeError, "Source 1 .* no length"),
        (lambda: split(range(9), 0.1), TypeError, "a weight for each part"),
        (lambda: split(range(9), {0.9, 0.1}), TypeError, "a weight for each part"),
        (lambda: Mix([[1], [2]], {0: 0.5, 1: 0.5}), TypeError, "a weight for each part"),
        (lambda: Epochs({"x": [1, 2]}), TypeError, "got dict.*items in a list"),
        (lambda: split(range(9), [0.1]), ValueError, "two or more"),
        (lambda: split(range(3), [99, 1]), ValueError, r"parts of \[3, 0\]"),
        (lambda: split(Epochs([1]), [1, 1]), TypeError, "with a length"),
        (lambda: Select([{}], []), ValueError, "at least one key"),
        (lambda: Select([{}], {"a": False}), TypeError, "list of keys"),
        (lambda: Select([1], "a")(0), TypeError, "need dicts"),
        (lambda: Window([{}], "a", 0), ValueError, "size must be at least 1"),
    ],
)
def test_bad_arguments(make, error, message):
    with pytest.raises(error, match=message):
        make()


def test_a_subclass_of_window_moves_in_each_epoch_and_pass():
    class Own(Window):
        def __call__(self, step):
            return super().__call__(step)

    def clips(kind):
        source = Epochs(kind([{"x": np.arange(1000)}], "x", 2), epochs=3)
        loader = Loader(source, 1, workers=0)
        starts = [int(batch["x"][0, 0]) for _ in range(2) for batch in loader]
        assert starts[:3] == [source(step)["x"][0] for step in range(3)]
        return starts

    assert clips(Own) == clips(Window)
    assert len(set(clips(Own))) == 6
