import functools
import pickle
import warnings

import numpy as np
import pytest

import granular
from granular import sources
from granular.sources import Epochs, Interleave, Mix, Sample, Transform, Truncate


def head(source, count):
    return [source(step) for step in range(count)]


def everything(source):
    with pytest.raises(IndexError, match=f"ends after {len(source)} steps"):
        source(len(source))
    return head(source, len(source))


def test_public_names():
    assert sources.__all__ == [
        "Concat",
        "Epochs",
        "Filter",
        "Interleave",
        "Mix",
        "Piece",
        "Sample",
        "Scan",
        "Select",
        "Subset",
        "Transform",
        "Truncate",
        "Window",
        "Windows",
        "split",
    ]


def test_epochs_visit_every_item_in_a_new_order():
    first, second = np.reshape(head(Epochs(range(20)), 40), (2, 20)).tolist()
    assert sorted(first) == sorted(second) == list(range(20))
    assert list(range(20)) != first != second


def test_epochs_without_shuffling():
    assert head(Epochs(list("abc"), shuffle=False), 7) == list("abcabca")


@pytest.mark.parametrize("make", [Epochs, Sample])
def test_seed_and_length_are_honoured(make):
    assert len({tuple(head(make(range(50), seed=seed), 50)) for seed in (0, 1, 7, 2**80)}) == 4
    assert set(head(make(range(50), 3), 60)) == {0, 1, 2}
    assert set(head(make(lambda step: -step, length=3), 60)) == {0, -1, -2}


def test_epochs_can_end():
    assert everything(Epochs(range(5), epochs=3)) == head(Epochs(range(5)), 15)
    assert everything(Epochs(range(5), epochs=0)) == everything(Epochs([], epochs=2)) == []


def test_an_endless_source_has_no_length_but_is_true():
    source = Epochs(range(5))
    assert source
    with pytest.raises(TypeError, match="never ends"):
        len(source)


def test_transform_passes_seed_and_step():
    source = Transform([10, 20], lambda value, seed: (value, seed), seed=7)
    assert everything(source) == [(10, [7, 0]), (20, [7, 1])]
    assert Transform([10], lambda value, **options: options)(0) == {"seed": [0, 0]}
    assert Transform([10], lambda value: value + 1)(0) == 11


def test_transform_leaves_the_datapoints_of_a_list_alone():
    def double(point):
        point["x"] *= 2
        return point

    data = [{"x": 1}]
    assert head(Transform(Epochs(data), double), 3) == [{"x": 2}] * 3
    assert data == [{"x": 1}]


def test_truncate_repeats_the_first_items():
    assert head(Truncate(range(10), 3), 7) == [0, 1, 2, 0, 1, 2, 0]
    assert head(Truncate(range(2), 3), 5) == [0, 1, 0, 1, 0]
    assert head(Truncate(range(10), 5, length=2), 5) == [0, 1, 0, 1, 0]
    assert head(Truncate(lambda step: step, 2), 5) == [0, 1, 0, 1, 0]


def test_lengths_pass_through():
    source = Epochs(Transform(Truncate(range(100), 6), lambda value: value * 2), epochs=1)
    assert sorted(everything(source)) == [0, 2, 4, 6, 8, 10]


def test_interleave_takes_turns_until_a_source_runs_out():
    assert everything(Interleave([[1, 2], [3, 4]])) == [1, 3, 2, 4]
    assert everything(Interleave([lambda step: -step, [5, 6]])) == [0, 5, -1, 6, -2]


def test_mix_gives_each_source_whole_epochs():
    source = Mix([Epochs(range(1000)), Epochs(range(1000, 2000))], [1, 1])
    assert sorted(head(source, 2000)) == list(range(2000))


def test_mix_honours_seed_and_zero_weights_and_leaves_weights_alone():
    weights = np.array([1, 0, 3], np.float32)
    parts = [Epochs([name]) for name in "abc"]
    one, other = (head(Mix(parts, weights, seed), 1000) for seed in (0, 1))
    assert one != other
    assert sorted(one) == sorted(other) == ["a"] * 250 + ["c"] * 750
    assert weights.tolist() == [1, 0, 3]


def test_mix_ends_when_a_source_has_nothing_left():
    endless = head(Mix([lambda step: step, lambda step: None, []], [1, 2, 0]), 5000)
    ending = Mix([range(700), lambda step: None, []], [1, 2, 0])
    assert everything(ending) == endless[: endless.index(700)]


def test_sources_take_numpy_steps_and_survive_pickling():
    source = Mix([Epochs(range(5000)), Sample(range(9))], [1, 2])
    expected = head(source, 20)
    copy = pickle.loads(pickle.dumps(source))
    assert [copy(step) for step in np.arange(20)] == expected


def test_a_subclass_that_overrides_call_is_not_bypassed():
    class Negated(Epochs):
        def __call__(self, step):
            return -super().__call__(step)

    assert everything(Transform(Negated([1, 2], shuffle=False, epochs=1), lambda x: x)) == [-1, -2]


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: Epochs([]), ValueError, "empty"),
        (lambda: Sample([]), ValueError, "empty"),
        (lambda: Truncate([], 3), ValueError, "empty"),
        (lambda: Epochs(abs), TypeError, "length=n"),
        (lambda: Epochs(Epochs([1])), TypeError, "length=n"),
        (lambda: Epochs([1], 2), ValueError, "length=2, but the source has 1"),
        (lambda: Epochs([1], seed=-1), ValueError, "seed must be at least 0"),
        (lambda: Epochs([1], seed=0.5), TypeError, "seed must be an integer"),
        (lambda: Epochs([1], True), TypeError, "length must be an integer"),
        (lambda: Epochs([1], epochs=-1), ValueError, "epochs"),
        (lambda: Epochs("data/train"), TypeError, "granular.open"),
        (lambda: Epochs(iter([1])), TypeError, "list_iterator"),
        (lambda: Epochs([1])(-1), IndexError, "from 0"),
        (lambda: Truncate([1], 0), ValueError, "limit"),
        (lambda: Transform([1], None), TypeError, "function"),
        (lambda: Interleave([]), ValueError, "at least one"),
        (lambda: Interleave(Epochs([1])), TypeError, "list of sources"),
        (lambda: Mix([[1], [2]], [1]), ValueError, "2 sources but 1 weights"),
        (lambda: Mix([[1]], [0]), ValueError, "above zero"),
        (lambda: Mix([[1], [2]], [2, -1]), ValueError, "zero or more"),
        (lambda: Mix([[1]], [float("nan")]), ValueError, "finite"),
        (lambda: Mix([[1]], ["1"]), TypeError, "numbers"),
    ],
)
def test_bad_arguments(make, error, message):
    with pytest.raises(error, match=message):
        make()


def seed_of(value, seed):
    return tuple(seed)


def test_merged_transforms_get_the_outermost_step():
    a, b, c = (Transform(Epochs(range(9), seed=seed), seed_of) for seed in range(3))
    for source in (
        Mix([a, b], [1, 1]),
        Interleave([a, b]),
        Mix([Interleave([a, b]), c], [1, 2]),
        Interleave([Transform(Mix([a, b], [3, 1]), lambda value: value), c]),
    ):
        assert head(source, 1200) == [(0, step) for step in range(1200)]


def test_a_transform_inside_epochs_gets_the_index_and_its_branches():
    def items():
        return Epochs(Transform([None] * 2, seed_of, seed=5))

    assert set(head(items(), 50)) == {(5, 0), (5, 1)}
    seeds = set(head(Mix([items(), Interleave([items(), items()])], [1, 1]), 99))
    assert seeds == {(5, index, *way) for index in (0, 1) for way in ([1], [2, 1], [2, 2])}


def test_mix_warns_if_branches_repeat_each_other(tmp_path):
    with granular.DatasetWriter(tmp_path / "data", {"x": "int"}) as writer:
        writer.append({"x": 1})
    data = list(range(9))
    shared = Epochs(data)
    with granular.open(tmp_path / "data") as one, granular.open(tmp_path / "data") as other:
        for pair in (
            [Transform(shared, abs), Transform(shared, str)],
            [shared, Epochs(Transform(data, abs), epochs=2)],
            [shared, Interleave([range(3), shared])],
            [Sample(range(9)), Sample(range(9))],
            [data, Epochs(data, shuffle=False)],
            [Epochs(one), Epochs(other)],
        ):
            with pytest.warns(UserWarning, match=r"Sources 0 and 1 .* seed=1") as caught:
                Mix(pair, [1, 1])
            assert caught[0].filename == __file__
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for different in (Epochs(data, seed=1), Sample(data), Epochs([0] * 9), Epochs(data, 3)):
            Mix([shared, different], [1, 1])
        Mix([shared, shared], [1, 0])
    assert not caught


def test_wrappers_get_a_seed_only_if_what_they_wrap_takes_one():
    def passing(fn):
        return functools.wraps(fn)(lambda *args, **kwargs: fn(*args, **kwargs))

    class Negate:
        @passing
        def __call__(self, value):
            return -value

    negate = passing(passing(lambda value: -value))
    for fn in (negate, functools.partial(negate), Negate(), Negate().__call__):
        assert Transform([3], fn)(0) == -3
    for fn in (passing(seed_of), functools.wraps(abs)(lambda value, seed: tuple(seed))):
        assert Transform([3], fn)(0) == (0, 0)
    assert Transform([{"x": 1}], dict)(0) == {"x": 1}


def test_torch_modules_and_decorators_as_transforms():
    torch = pytest.importorskip("torch")

    class Seeded(torch.nn.Module):
        @torch.no_grad()
        def forward(self, value, seed):
            return seed

    for fn in (torch.nn.ReLU(), torch.no_grad()(lambda x: x.relu()), torch.relu):
        assert Transform([torch.tensor([-1, 2])], fn)(0).tolist() == [0, 2]
    assert Transform([0], Seeded(), seed=4)(0) == [4, 0]
