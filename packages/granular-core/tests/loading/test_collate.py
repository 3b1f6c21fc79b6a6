"""What form each kind of value has in a batch."""

import itertools
import tracemalloc

import numpy as np
import pytest

from granular.loader import Loader
from granular.ragged import Ragged

EXECUTORS = ["inline", "thread", "process"]


def column(values, **options):
    data = [{"k": value} for value in values]
    return next(Loader(data, len(data), **options))["k"]


@pytest.mark.parametrize("executor", EXECUTORS)
def test_batches_have_every_kind_of_value_and_stay_as_they_are(executor):
    def source(step):
        return {
            "int": step,
            "float": step / 3,
            "bool": step % 2 == 0,
            "image": np.full((2, 3), step, ">u2").T,
            "none": np.zeros((0, 2)),
            "text": "é" * step,
            "bytes": b"\0" * step,
            "words": ["a"] * (step % 3),
            "nested": {"half": np.float16(step), "tokens": list(range(step % 4))},
        }

    with Loader(source, 3, ragged=["nested/tokens"], executor=executor) as loader:
        assert loader.spec == {
            "int": (np.int64, ()),
            "float": (np.float64, ()),
            "bool": (bool, ()),
            "image": (np.dtype(">u2"), (3, 2)),
            "none": (np.float64, (0, 2)),
            **dict.fromkeys(["text", "bytes", "words"], (object, ())),
            "nested": {"half": (np.float16, ()), "tokens": (np.int64, (None,))},
        }
        batches = list(itertools.islice(loader, 60))
    for number, batch in enumerate(batches):
        rows = [source(3 * number + row) for row in range(3)]
        for key in ("int", "float", "bool", "image", "none"):
            assert batch[key].dtype == loader.spec[key][0]
            assert batch[key].flags.c_contiguous and batch[key].flags.aligned
            assert np.array_equal(batch[key], [row[key] for row in rows])
            batch[key][...] = 0  # Which must not show in later batches.
        for key in ("text", "bytes", "words"):
            assert batch[key] == [row[key] for row in rows]
        tokens = batch["nested"]["tokens"]
        assert [row.tolist() for row in tokens] == [row["nested"]["tokens"] for row in rows]
        tokens.values[:] = -1


def test_a_source_may_reuse_its_arrays():
    buffer = np.zeros(2)

    def source(step):
        buffer[:] = step
        return {"dense": buffer, "uneven": buffer}

    batch = next(Loader(source, 3, workers=0, ragged=["uneven"]))
    assert batch["dense"][:, 0].tolist() == batch["uneven"].padded()[:, 0].tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        ([-(2**63), 2**63 - 1], "i8"),
        ([2**64 - 1, 1], "u8"),
        ([[2**63, 1], [2, 3]], "u8"),
        ([[1, 2.5], [0.5, 1.5]], "f8"),
        ([((1, 2), (3, 4)), [[5, 6], [7, 8]]], "i8"),
        ([[True], [False]], "?"),
        ([1j, 2j], "c16"),
        ([np.int64(1), 2], "i8"),
    ],
)
def test_python_numbers_are_exact(values, dtype):
    assert column(values).dtype == dtype
    assert np.array_equal(column(values), np.array(values, dtype))


def test_other_objects_come_as_lists():
    for values in ([None, "a", {"b": 1}], [[1, "a"], [2]], [[], []], [[2**60, 0.5], [1.5]]):
        assert column(values) == values
    objects = np.array([None, 1])
    assert column([objects])[0] is objects


def test_ragged_lists():
    assert column([[], [], [0.5]], ragged=["k"]).padded(9).tolist() == [[9], [9], [0.5]]
    assert column([[], []], ragged="k").shapes.tolist() == [[0], [0]]
    frames = column([[], [np.ones(3, "f4")] * 2], ragged=["k"])
    assert isinstance(frames, Ragged) and frames.dtype == "f4"
    assert frames.shapes.tolist() == [[0, 3], [2, 3]]


@pytest.mark.parametrize(
    ("usual", "odd", "ragged", "message"),
    [
        (1, 1.75, [], "float64 of shape.*was int64.*Transform"),
        (1.5, 1, [], "int64 of shape.*was float64"),
        (True, 2, [], "int64 of shape.*was bool"),
        (np.uint8(1), 300, [], "int64 of shape.*was uint8"),
        (1, 2**63, [], "uint64"),
        (1, 2**64, [], "too large"),
        (1, None, [], "None"),
        (1, "1", [], "type str"),
        ("a", 1, [], "no number"),
        (np.ones(3), np.ones(1), [], r"shape \(1,\).*shape \(3,\).*ragged=\['k'\]"),
        ([1, 2], [], [], r"empty list.*ragged=\['k'\]"),
        ([[1], [2]], [[1], [2, 3]], [], "do not form one array"),
        (np.ones(3), np.ones(3, "f4"), ["k"], "float32"),
        (np.ones(3), np.ones((3, 1)), ["k"], "dtype and rank"),
        ({"a": 1}, {"a": 1, "b": 2}, [], r"keys \['a', 'b'\]"),
        ({"a": 1}, 1, [], "was a dict"),
    ],
)
def test_drift_is_an_error_after_the_sound_batches(usual, odd, ragged, message):
    loader = Loader([{"k": odd if step == 45 else usual} for step in range(99)], 2, ragged=ragged)
    assert len(list(itertools.islice(loader, 22))) == 22
    with pytest.raises(ValueError, match=f"At step 45, key 'k' .*{message}"):
        next(loader)


@pytest.mark.parametrize("executor", EXECUTORS)
def test_keeping_a_column_does_not_keep_the_others(executor):
    def source(step):
        return {"image": np.zeros(1 << 20, np.uint8), "wide": np.full(2000, step), "x": step}

    tracemalloc.start()
    try:
        with Loader(source, 4, executor=executor, workers=1) as loader:
            kept = [(batch["x"], batch["wide"]) for batch in itertools.islice(loader, 20)]
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert kept[-1][0].tolist() == kept[-1][1][:, -1].tolist() == [76, 77, 78, 79]
    assert held < 16 << 20  # The images are 80 MB.
