"""Saving a loader's position, and going on from it."""

import copy
import itertools
import json
import pickle
import shutil

import pytest

import granular
from granular.loader import Bucket, Loader
from granular.sources import Epochs, Interleave, Mix, Sample, Transform, Truncate, Window, split

EXECUTORS = ["inline", "thread", "process"]


def points(count, start=0):
    return [{"x": x} for x in range(start, start + count)]


def take(loader, count):
    return [batch["x"].tolist() for batch in itertools.islice(loader, count)]


def scramble(point, seed):
    return {"x": (point["x"] * 31 + seed[0] * 7 + sum(seed[1:])) % 1_000_003}


@pytest.mark.parametrize("executor", EXECUTORS)
def test_resume(executor):
    source = Transform(Epochs(points(10), seed=5), scramble)
    with Loader(source, 4, executor=executor) as loader:
        assert iter(loader) is loader
        take(loader, 5)
        state = json.loads(json.dumps(loader.save()))
        expected = take(loader, 30)
        loader.load(state)
        assert take(loader, 30) == expected
    assert (state["step"], state["seed"]) == (20, 5)
    other = Loader(source, 8, workers=0)
    other.load(state)
    assert take(other, 1) == [expected[0] + expected[1]]


def test_the_saved_state_is_frozen():
    data = points(10)
    inner = [Epochs(data, seed=3), Sample(Truncate(data, 4)), Interleave([data, Epochs(data)])]
    loader = Loader(Transform(Mix(inner, [0.5, 0.25, 0.25]), scramble, 9), 2, workers=0)
    next(loader)
    state = loader.save()
    assert state.pop("mix") == (
        '{"branches":[["75cffb758a6fcbd9",[],0],["4d86e6849a818c54",[],0],'
        '["e37ed5214947fc18",[],0],["e605aefb4895114a",[],0]],"trees":[[0,{"of":[0,1,{"of":[2,3]}],"weights":[2,1,1],'
        '"seed":0}]],"reweighted":false}'
    )
    assert state == {"step": 2, "seed": 9, "fingerprint": "2d2c25e48d85ab52"}


@pytest.mark.parametrize(
    "other",
    [
        Epochs(points(10), seed=2),
        Epochs(points(11), seed=1),
        Epochs(points(10), shuffle=False, seed=1),
        Sample(points(10), seed=1),
        Transform(Epochs(points(10), seed=2), scramble, seed=1),
        points(10),
    ],
)
def test_a_state_from_another_order_is_refused(other):
    with pytest.raises(ValueError, match="different order"):
        Loader(other, 2).load(Loader(Epochs(points(10), seed=1), 2).save())


class Own(Epochs):
    def __getitem__(self, index):
        return super().__getitem__(index)


@pytest.mark.parametrize("plan", [None, Bucket("t", window=4)])
@pytest.mark.parametrize(
    "chain",
    [
        lambda reader: reader,
        lambda reader: granular.join(reader, reader),
        lambda reader: Transform(Epochs(Window(split(reader, [3, 1])[0], "t", 1)), dict),
        lambda reader: Mix([[{"x": 0, "t": ""}] * 20, Own(reader)], [1, 1]),
    ],
)
def test_a_state_is_refused_by_another_dataset_but_not_by_a_copy(chain, plan, tmp_path, write):
    def loader(name):
        return Loader(chain(granular.open(tmp_path / name)), 2, plan=plan, workers=0)

    rows = [{"x": x, "t": "ab"} for x in range(20)]
    shutil.copytree(write(tmp_path / "one", {"x": "int", "t": "utf8"}, rows), tmp_path / "copy")
    write(tmp_path / "other", {"x": "int", "t": "utf8"}, rows[::-1])
    one, same, other = map(loader, ["one", "copy", "other"])
    take(one, 3)
    state = json.loads(json.dumps(one.save()))
    with pytest.raises(ValueError, match=r"another dataset: reader 0"):
        other.load(state)
    same.load(state)
    assert take(same, 3) == take(one, 3)


def test_a_state_survives_an_append_that_the_source_does_not_use(tmp_path, write):
    path = write(tmp_path / "data", {"x": "int"}, points(10))
    loader = Loader(Epochs(granular.open(path)), 2)
    take(loader, 2)
    state, expected = loader.save(), take(loader, 9)
    write(path, {"x": "int"}, points(5, 10), append=True)
    grown = Loader(Epochs(granular.open(path), 10), 2)
    grown.load(state)
    assert take(grown, 9) == expected


def test_a_state_without_ids_resumes(tmp_path, write):
    loader = Loader(Epochs(granular.open(write(tmp_path, {"x": "int"}, points(10))), seed=1), 2)
    loader.load({"step": 4, "seed": 1, "fingerprint": "e8a53a5a08bc854c"})
    assert take(loader, 3) == [[5, 9], [3, 7], [4, 8]]


def test_a_state_survives_changes_that_keep_the_order():
    loader = Loader(Epochs(points(10), epochs=1), 4)
    take(loader, 9)
    longer = Loader(Transform(Epochs(points(12), 10, epochs=2), lambda point: point), 4, workers=0)
    longer.load(loader.save())
    assert sorted(itertools.chain(*take(longer, 9))) == list(range(10))


def test_upstream_states_load_only_where_the_order_cannot_matter():
    loader = Loader(points(10), 2)
    loader.load({"step": 4, "other": 1})
    assert take(loader, 1) == [[4, 5]]
    loader = Loader(Epochs(points(10)), 2)
    with pytest.raises(ValueError, match=r"upstream.*loader.consumed"):
        loader.load({"step": 4, "seed": 0})
    loader.load({"step": 20, "seed": 0})
    assert sorted(itertools.chain(*take(loader, 5))) == list(range(10))


@pytest.mark.filterwarnings("ignore:Sources 0 and 1")
def test_a_mix_whose_branches_repeat_each_other_only_resumes():
    data = points(10)
    source = Transform(Mix([Epochs(data), Epochs(data)], [1, 1]), dict)
    loader = Loader(source, 2, workers=0)
    for use in (lambda: next(loader), lambda: iter(loader), lambda: Truncate(source, 3)[0]):
        with pytest.raises(ValueError, match="repeats the other's items"):
            use()
    loader.load({**loader.save(), "step": 4})
    assert take(loader, 1) == [[source(4)["x"], source(5)["x"]]]


@pytest.mark.parametrize("step", [-1, 11, 1.5, None])
def test_a_bad_step_is_refused(step):
    loader = Loader(points(10), 2)
    with pytest.raises((TypeError, ValueError), match="step"):
        loader.load({**loader.save(), "step": step})
    with pytest.raises(ValueError, match="'step'"):
        loader.load({})
    assert loader.consumed == 0


def test_a_closed_loader_saves_but_gives_no_batches():
    with Loader(points(9), 2) as loader:
        take(loader, 2)
    loader.close()
    assert loader.save()["step"] == 4
    with pytest.raises(ValueError, match="closed"):
        next(loader)


def test_state_dict():
    loader, other = Loader(Epochs(points(10)), 3), Loader(Epochs(points(10)), 3)
    next(loader)
    other.load_state_dict(loader.state_dict())
    assert other.state_dict() == loader.save()
    assert next(other)["x"].tolist() == next(loader)["x"].tolist()


@pytest.mark.parametrize("plan", [None, Bucket("t", window=4)])
@pytest.mark.parametrize("clone", [copy.copy, lambda loader: pickle.loads(pickle.dumps(loader))])
def test_a_copy_goes_on_by_itself(plan, clone):
    loader = Loader([{"x": x, "t": "a" * (x % 3)} for x in range(40)], 2, plan=plan)
    take(loader, 3)
    other = clone(loader)
    rest = take(loader, 99)
    assert len(rest) == 17 and take(other, 99) == rest
