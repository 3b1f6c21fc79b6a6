"""The random orders are even, independent and frozen.

Seeds are fixed, so the statistical tests cannot fail by chance from one run to the next.
"""

import hashlib
import itertools
import math
import tracemalloc
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from granular.sources import Epochs, Mix, Sample
from granular.sources.order import MixOrder, Shuffle, hashed


def head(source, count, start=0):
    return [source(step) for step in range(start, start + count)]


def deviation(counts, expected=None):
    """The chi-squared statistic of counts, in standard deviations from its mean."""
    counts = np.ravel(counts)
    expected = counts.mean() if expected is None else expected
    freedom = len(counts) - 1
    return abs(((counts - expected) ** 2 / expected).sum() - freedom) / math.sqrt(2 * freedom)


def letters(count):
    return [lambda step, letter=letter: f"{letter}{step}" for letter in "abcdefgh"[:count]]


def digest(values):
    return hashlib.sha256(repr(values).encode()).hexdigest()[:16]


def test_hash_is_splitmix64():
    # The generator's first outputs for seed 0, as Python integers and as an array.
    known = [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4, 0x06C45D188009454F]
    assert [hashed(0, position) for position in (1, 2, 3)] == known
    assert hashed(0, np.arange(1, 4, dtype=np.uint64)).tolist() == known


@pytest.mark.parametrize("length", [1, 2, 3, 7, 1023, 1024, 1025, 1089, 1090, 4099, 100_003])
def test_every_epoch_is_a_permutation(length):
    epochs = Shuffle(length, 3).many(np.arange(3 * length)).reshape(3, length)
    assert (np.sort(epochs) == np.arange(length)).all()


@settings(max_examples=150, deadline=None, derandomize=True)
@given(
    length=st.integers(1, 3000) | st.integers(1, 10**8) | st.integers(1, 2**62),
    seed=st.integers(0, 2**70),
    start=st.integers(0, 5000) | st.integers(0, 2**61),
    stride=st.sampled_from([1, 1, 3, 1000, 10**9]),
    count=st.sampled_from([1, 5, 3000]),
)
def test_all_ways_to_shuffle_agree(length, seed, start, stride, count):
    steps = start + stride * np.arange(count)
    indices = Shuffle(length, seed).many(steps)
    assert indices.dtype == np.int64
    assert indices.min() >= 0 and indices.max() < length
    assert indices[::97].tolist() == list(map(Shuffle(length, seed).at, steps[::97].tolist()))


@pytest.mark.parametrize("length", [2, 3, 4, 5])
def test_all_permutations_of_a_tiny_range_are_equally_likely(length):
    over_epochs = Shuffle(length, 0).many(np.arange(30_000 * length)).reshape(-1, length)
    over_seeds = [Shuffle(length, seed).many(np.arange(length)) for seed in range(2400)]
    for orders in (over_epochs.tolist(), over_seeds):
        counts = Counter(map(tuple, orders))
        assert len(counts) == math.factorial(length)
        assert deviation(list(counts.values())) < 4


@pytest.mark.parametrize("length", [100, 1025, 1100, 5000])
def test_positions_and_distances_are_even(length):
    shuffle, starts = Shuffle(length, 1), np.arange(40_000) * length
    first = shuffle.many(starts)
    assert deviation(np.bincount(first, minlength=length)) < 4
    # Cells that share a row or a column are where a Feistel network is weakest.
    for offset in (1, shuffle.width, length - 1):
        distance = (shuffle.many(starts + offset) - first) % length
        assert deviation(np.bincount(distance, minlength=length)[1:]) < 4


def test_odd_and_even_permutations_both_occur():
    def parity(order):
        return int(np.triu(order[:, None] > order).sum() % 2)

    orders = Shuffle(33 * 33, 0).many(np.arange(33 * 33 * 60)).reshape(60, -1)
    assert 18 <= sum(map(parity, orders)) <= 42


@pytest.mark.parametrize("length", [1000, 50_000, 10**10])
def test_neighbouring_steps_seeds_and_epochs_are_unrelated(length):
    steps = np.arange(min(length, 50_000))
    orders = [
        Shuffle(length, seed).many(steps + epoch * length)
        for seed, epoch in itertools.product(range(3), range(3))
    ]
    eighths = [order * 8 // length for order in orders]
    pairs = list(itertools.combinations(eighths, 2))
    pairs += [(order[1:], order[:-1]) for order in eighths]
    pairs += [(order, steps * 8 // len(steps)) for order in eighths]
    for one, other in pairs:
        assert deviation(np.bincount(one * 8 + other, minlength=64)) < 4.5


def test_ten_billion_indices_shuffle_in_little_memory():
    tracemalloc.start()
    try:
        indices = Shuffle(10**10, 0).many(np.arange(4096))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert len(set(indices.tolist())) == 4096
    assert peak < 1 << 20


@pytest.mark.parametrize("length", [2, 3, 10])
def test_samples_are_even_and_independent(length):
    one, other = (np.array(head(Sample(range(length), seed=seed), 20_000)) for seed in (0, 1))
    for a, b in [(one, other), (one[1:], one[:-1]), (one[1:], other[:-1])]:
        assert deviation(np.bincount(a * length + b)) < 4


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    weights=st.lists(st.integers(0, 9) | st.integers(0, 10**11), min_size=1, max_size=6).filter(
        any
    ),
    seed=st.integers(0, 99),
    block=st.integers(0, 3) | st.integers(0, 10**15),
)
def test_mix_numbers_each_source_in_order_and_keeps_proportions(weights, seed, block):
    schedule, start = MixOrder(weights, seed), block * 1000
    sources, positions = schedule.many(start + np.arange(3000))
    for source, weight in enumerate(weights):
        own = positions[sources == source]
        assert (np.diff(own) == 1).all()
        assert abs(len(own) - 3000 * weight / sum(weights)) <= (len(weights) if weight else 0)
        if len(own):
            assert abs(int(own[0]) - start * weight // sum(weights)) <= len(weights)
            first = start + int(np.argmax(sources == source))
            assert schedule.step_of(source, int(own[0])) == first
    assert schedule.at(start + 1234) == (sources[1234], positions[1234])


def test_mix_favours_no_step_and_no_succession():
    shares = np.array([1, 2, 5]) / 8
    one, other = (MixOrder([1, 2, 5], seed).many(np.arange(200_000))[0] for seed in (0, 1))
    for a, b in [(one, other), (one[1:], one[:-1]), (one[1000:], one[:-1000])]:
        assert deviation(np.bincount(a * 3 + b), np.outer(shares, shares).ravel() * len(a)) < 4
    assert deviation((one.reshape(-1, 1000) == 0).sum(0)) < 5


@pytest.mark.parametrize(
    "weights", [[10, 20, 70], [0.1, 0.2, 0.7], [1 / 3, 2 / 3, 7 / 3], np.array([1, 2, 7], "f4")]
)
def test_only_the_proportions_of_weights_matter(weights):
    assert head(Mix(letters(3), weights), 50) == head(Mix(letters(3), [1, 2, 7]), 50)


def test_a_tiny_weight_keeps_its_share():
    first, last = (Mix(letters(2), weights)._turns for weights in ([1e-9, 1], [1, 1e-9]))
    for position in (0, 99):
        expected = pytest.approx((position + 0.5) * 1e9, rel=0.001)
        assert first.step_of(0, position) == expected == last.step_of(1, position)


# Saved states depend on the values below. If one of these tests fails, fix the code.


def test_golden_orders():
    assert head(Epochs(range(10)), 10) == [6, 9, 1, 4, 2, 8, 7, 5, 0, 3]
    assert head(Epochs(range(10)), 10, start=10) == [7, 4, 6, 1, 9, 2, 3, 0, 8, 5]
    assert head(Epochs(range(10), seed=1), 10) == [1, 0, 6, 2, 5, 9, 3, 7, 4, 8]
    assert head(Epochs(range(2)), 12) == [0, 1, 1, 0, 0, 1, 1, 0, 1, 0, 1, 0]
    assert head(Epochs(range(10**6)), 5) == [57381, 813798, 828378, 605163, 628905]
    assert head(Sample(range(10)), 12) == [8, 8, 3, 3, 1, 2, 2, 7, 2, 9, 6, 8]
    assert " ".join(head(Mix(letters(3), [1, 2, 3]), 12)) == "c0 b0 c1 c2 c3 c4 b1 b2 c5 c6 a0 c7"


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (Epochs(range(3), seed=5), "e317793c88815a4b"),
        (Epochs(range(1024), seed=1), "202bce2434058002"),
        (Epochs(range(1025), seed=1), "943a686855371a85"),
        (Epochs(range(500_000), seed=2**64), "2fd501889eedab5e"),
        (Epochs(range(10**10), seed=7), "00fccd169c4bb136"),
        (Sample(range(7), seed=3), "2be0a785f7b99fa3"),
        (Sample(range(10**10), seed=3), "bea4b277d292e886"),
        (Mix(letters(2), [1, 1], seed=1), "2f6f6568674c0d10"),
        (Mix(letters(4), [0.3, 0, math.pi, 0.001], seed=2), "f9f8f73964fdbf75"),
    ],
)
def test_golden_digests(source, expected):
    assert digest(head(source, 2500) + head(source, 100, start=10**15)) == expected
