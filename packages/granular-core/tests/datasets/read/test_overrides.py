"""A subclass's own `__getitem__` decides what every batched read gives."""

import pickle
import random

import numpy as np
import pytest

import granular
from granular.loader import Bucket, Loader, Pack
from granular.sources import Epochs, Select, Subset, Transform, Truncate, Window

SPEC = {"n": "int", "t": "int[]"}
POINTS = [{"n": n, "t": list(range(1 + n % 4))} for n in range(12)]


def doubled(point):
    return {"n": 2 * point["n"], "t": 2 * point["t"]}


EXPECTED = list(map(doubled, POINTS))


class Doubling:
    def __getitem__(self, index):
        return doubled(super().__getitem__(index))


class Plain(Doubling, granular.DatasetReader):
    pass


class Sharded(granular.ShardedDatasetReader):
    def __getitem__(self, index):  # Within the override, batched reads give the stored values.
        return doubled({"n": int(self.take([index])["n"][0]), "t": super().__getitem__(index)["t"]})


@pytest.fixture(params=["plain", "sharded", "joined"])
def reader(request, tmp_path, write):
    if request.param == "sharded":
        return Sharded(write(tmp_path / "data", SPEC, POINTS, shardlen=5))
    plain = Plain(write(tmp_path / "data", SPEC, POINTS))
    return plain if request.param == "plain" else granular.join(tmp_path / "data", plain)


def test_reads_of_many_agree_with_single_ones(reader):
    indices = [7, 2, 2, 11]
    points = [EXPECTED[index] for index in indices]
    columns = {key: [point[key] for point in points] for key in SPEC}
    assert list(reader) == list(pickle.loads(pickle.dumps(reader))) == EXPECTED
    assert reader.__getitems__(indices) == points
    assert reader[indices] == reader[np.array(indices)] == columns
    assert reader[2:4] == {"n": [4, 6], "t": [EXPECTED[2]["t"], EXPECTED[3]["t"]]}
    assert reader[indices, {"t": slice(1, 3)}] == {"t": [t[1:3] for t in columns["t"]]}
    assert reader[:0] == {"n": [], "t": []}
    table = reader.take(indices, ragged=["t"])
    assert table["n"].tolist() == columns["n"]
    assert [row.tolist() for row in table["t"]] == columns["t"]
    assert reader.take([3], {"t": np.array([[3, 6]])}) == {"t": [[3, 0, 1]]}
    assert reader.lengths(indices, "t").tolist() == list(map(len, columns["t"]))


def rows(source, **options):
    loader = Loader(source, 3, ragged=["t"], **{"workers": 0, **options})
    pairs = [pair for b in loader for pair in zip(b["n"].tolist(), b["t"], strict=True)]
    return [{"n": n, "t": t.tolist()} for n, t in pairs]


def test_loaders_and_plans_read_through_it(reader):
    assert rows(Select(reader, ["n", "t"]), workers=1) == EXPECTED
    assert rows(Window(reader, "t", 5)) == rows(Window(EXPECTED, "t", 5))
    plan = Bucket("t", budget=12)
    assert rows(reader, plan=plan) == rows(EXPECTED, plan=plan)


def test_torch_gets_whatever_it_returns(tmp_path, write):
    data = pytest.importorskip("torch.utils.data")

    class Pairs(granular.DatasetReader):
        def __getitem__(self, index):
            return super().__getitem__(index)["n"], -index

    pairs = Pairs(write(tmp_path / "data", SPEC, POINTS))
    (batch,) = data.DataLoader(data.Subset(pairs, [4, 1]), 2)
    assert [column.tolist() for column in batch] == [[4, 1], [-4, -1]]
    assert pairs[1:3] == [(1, -1), (2, -2)]
    with pytest.raises(TypeError, match=r"Pairs.__getitem__ must return dicts"):
        pairs.take([0])


def test_ranks_agree_on_lengths_that_it_draws_at_random(tmp_path, write):
    class Cropping(granular.DatasetReader):
        def __getitem__(self, index):
            return {"n": index, "crop": np.arange(random.randint(1, 9))}

    source = Cropping(write(tmp_path / "data", SPEC, POINTS))
    options = {"plan": Pack("crop", 10), "num_shards": 2, "workers": 1}
    ranks = [Loader(source, 2, shard_id=rank, **options) for rank in (0, 1)]
    assert sorted(n for rank in ranks for batch in rank for n in batch["n"]) == list(range(12))


@pytest.mark.parametrize(
    ("kind", "arguments"),
    [(Subset, [range(12)]), (Epochs, []), (Truncate, [5]), (Transform, [dict])],
)
def test_a_source_is_read_through_it(kind, arguments):
    class Changed(Doubling, kind):
        pass

    plain, changed = (Subset(each(POINTS, *arguments), range(12)) for each in (kind, Changed))
    expected = list(map(doubled, plain))
    assert list(changed) == rows(changed) == expected
    plan = Bucket("t", budget=12)
    assert rows(changed, plan=plan) == rows(expected, plan=plan)


def test_a_window_moves_below_it():
    class Changed(Doubling, Window):
        pass

    plain, changed = (Epochs(kind(POINTS, "t", 2), epochs=4) for kind in (Window, Changed))
    assert list(changed) == rows(changed) == list(map(doubled, plain))


def test_a_source_keeps_its_state_and_its_passes():
    class Changed(Doubling, Epochs):
        pass

    plain, changed = (
        Loader(kind(POINTS, seed=3, epochs=1), 12, ragged=["t"], workers=0)
        for kind in (Epochs, Changed)
    )
    for _ in range(2):
        assert (2 * next(iter(plain))["n"] == next(iter(changed))["n"]).all()
        assert plain.save() == changed.save()


@pytest.mark.parametrize("base", [granular.DatasetReader, granular.ShardedDatasetReader])
def test_it_may_filter_rows(base, tmp_path, write):
    class Odd(base):
        def __len__(self):
            return super().__len__() // 2

        def __getitem__(self, index):
            return super().__getitem__(range(1, 12, 2)[index])

    class Short(base):
        def __len__(self):
            return 3

    options = {} if base is granular.DatasetReader else {"shardlen": 5}
    path = write(tmp_path / "data", SPEC, POINTS, **options)
    odd, plan = Odd(path), Bucket("t", budget=12)
    assert list(odd) == rows(odd) == POINTS[1::2]
    assert rows(odd, plan=plan) == rows(POINTS[1::2], plan=plan)
    assert odd[-2:]["n"] == odd.take([4, 5])["n"].tolist() == [9, 11]
    assert Short(path)[-1] == POINTS[2]
