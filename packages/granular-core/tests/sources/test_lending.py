"""Transforms leave the user's data alone, and get its objects themselves."""

import collections
import copy
import dataclasses
import pickle

import numpy as np
import pytest

from granular.loader import Loader
from granular.sources import Epochs, Transform, Window

Pair = collections.namedtuple("Pair", "array words")


@dataclasses.dataclass
class Record:
    array: np.ndarray
    words: list


@dataclasses.dataclass(slots=True)
class Slotted:
    array: np.ndarray
    words: list


@pytest.mark.parametrize("kind", [Pair, Record, Slotted])
@pytest.mark.parametrize("size", [2, 200_000])
@pytest.mark.parametrize("first", [0, 9])
def test_changes_reach_the_result_and_not_the_list(kind, size, first):
    def change(point):
        item = point["item"]
        if point["n"] >= first:
            item.array[0] += 1
            item.words[0].append("end")
            if kind is not Pair:
                item.words = [*item.words, ["more"]]
        return item

    data = [{"n": n, "item": kind(np.zeros(size), [["a"]])} for n in range(12)]
    before = copy.deepcopy(data)
    source = Transform(Epochs(data, shuffle=False), change)
    found = [source(step) for step in range(24)]
    expected = [change(copy.deepcopy(point)) for point in 2 * before]
    for items, wanted in (
        (found, expected),
        ([p["item"] for p in data], [p["item"] for p in before]),
    ):
        assert [(x.array[0], x.words) for x in items] == [(x.array[0], x.words) for x in wanted]


def test_a_function_may_hand_out_namedtuples_that_it_keeps():
    kept = Pair(np.zeros(2), [])
    source = Transform(lambda step: kept, lambda pair: np.add(pair.array, 1, out=pair.array))
    assert source(0).tolist() == source(1).tolist() == [1, 1]


def test_objects_keep_their_identity():
    class Speaker:
        pass

    speakers = [Speaker(), Speaker()]
    numbers = {speaker: number for number, speaker in enumerate(speakers)}
    data = [{"s": speakers[n % 2]} for n in range(8)]
    assert list(Transform(data, lambda point: numbers[point["s"]])) == [0, 1] * 4
    assert Transform(data, dict)(1)["s"] is speakers[1]
    number = {"batch_transform": lambda batch: {"n": [numbers[s] for s in batch["s"]]}}
    assert next(Loader(data, 8, workers=0, **number))["n"] == [0, 1] * 4


def test_a_batch_transform_leaves_objects_alone():
    def change(batch):
        for record in batch["r"]:
            record.words.append("end")
        return batch

    data = [{"r": Record(np.zeros(1), ["a"])} for _ in range(4)]
    before = pickle.dumps(data)
    batch = next(Loader(data, 4, workers=0, batch_transform=change))
    assert [record.words for record in batch["r"]] == [["a", "end"]] * 4
    assert pickle.dumps(data) == before


def test_large_values_that_are_only_read_are_not_copied():
    torch = pytest.importorskip("torch")
    array, tensor = np.zeros(1 << 18), torch.zeros(5 << 20)

    def look(point):
        if point["n"] == 9:
            point["tensor"].add_(1)
        return np.shares_memory(point["array"], array), point["tensor"] is tensor

    source = Transform([{"n": n, "array": array, "tensor": tensor} for n in range(10)], look)
    assert [source(step) for step in range(9)][-1] == (True, True)
    with pytest.raises(ValueError, match="in place"):
        source(9)


@dataclasses.dataclass
class Box:
    items: list


def held_rows():
    return [
        {"a": np.full(4, n), "d": {"b": [np.zeros(2)]}, "box": Box([n]), "words": [["w"]]}
        for n in range(3)
    ]


def spoil(point):
    point["a"] += 1
    point["d"]["b"][0] += 1
    point["words"][0].append("more")
    return point


def spoil_boxes(point):
    point["box"].items.append(0)
    return spoil(point)


@pytest.mark.parametrize(
    "make",
    [
        lambda rows: Transform(Epochs(rows), spoil_boxes),
        lambda rows: Transform(Window(Epochs(rows), "a", 2), spoil_boxes),
        lambda rows: Transform(Epochs(lambda index: rows[index], 3), spoil),
        lambda rows: Transform(Transform(Epochs(range(3)), rows.__getitem__), spoil),
    ],
)
def test_a_transform_in_place_leaves_the_list_alone(make):
    rows = held_rows()
    batch = next(Loader(make(rows), 9, workers=0))
    assert sorted(batch["a"][:, 0]) == [1, 1, 1, 2, 2, 2, 3, 3, 3]
    assert repr(rows) == repr(held_rows())


def test_an_array_too_large_to_copy_cannot_be_changed():
    rows = [{"a": np.zeros(17 << 20, np.uint8)}]
    assert Transform(rows, lambda point: point["a"][:2].tolist())(0) == [0, 0]
    with pytest.raises(ValueError, match="read-only"):
        Transform(rows, lambda point: point["a"].fill(1))(0)
    assert rows[0]["a"].flags.writeable


def test_a_batch_transform_may_work_in_place_and_reuse_its_output():
    rows, buffer = held_rows(), np.zeros(1, np.int64)

    def transform(batch):
        batch["box"][0].items.append(0)
        buffer[:] = batch["a"][:, 0]
        return {"a": buffer[:]}

    source = Epochs(rows, shuffle=False, epochs=4)
    batches = list(Loader(source, 1, workers=0, batch_transform=transform))
    assert [batch["a"][0] for batch in batches] == [0, 1, 2] * 4
    assert repr(rows) == repr(held_rows())
