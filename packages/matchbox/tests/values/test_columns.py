"""Python's values that differ by example, used in one pass and not once for each group."""

import math
import types

import pytest
import torch

import matchbox
from matchbox.testing import assert_matches_loop

VOCABULARY = {"the": 0, "cat": 1, "sat": 2}
SENTENCES = ["The cat sat", "a cat", "", "sat on the mat", "the"]


def tokens(text):
    return [VOCABULARY.get(word.lower(), -1) for word in text.split()]


@pytest.mark.parametrize(
    "function",
    [
        tokens,
        lambda text: (len(text), text[::-1], text + "!", "cat" in text, text == "the", not text),
        lambda text: (text + " end").split()[0] in VOCABULARY,
        lambda text: torch.tensor([ord(letter) for letter in text + "."]),
        lambda text: (math.sqrt(len(text)), isinstance(text or None, str), (text or None) is None),
        lambda text: sorted(text.split(), key=lambda word: len(word) - ord(word[0])),
    ],
)
def test_strings_need_no_call_for_each_group(function):
    batched, texts = matchbox.batch(function), matchbox.each(SENTENCES)
    assert_matches_loop(batched, texts)
    with matchbox.explain() as report:
        batched(texts)
    assert not report.splits
    assert not report.fallbacks


def test_each_example_has_its_own_error():
    @matchbox.batch
    def first(text):
        try:
            return VOCABULARY[text.split()[0]]
        except LookupError as error:
            return type(error).__name__

    assert_matches_loop(first, matchbox.each(SENTENCES))


class Corridor:
    def __init__(self, length):
        self.length, self.position = length, 0

    def step(self, stride):
        self.position += stride
        return self.position / self.length, self.position >= self.length


def test_objects_change_each_for_its_own_example():
    @matchbox.batch
    def episode(corridor):
        done, total = False, 0
        while not done:
            seen, done = corridor.step(1 + corridor.position % 2)
            total += seen
        return total

    looped, batched = ([Corridor(length) for length in (5, 2, 9, 4)] for _ in range(2))
    with matchbox.explain() as report:
        assert episode(matchbox.each(batched)).examples() == list(map(episode, looped))
    assert [own.position for own in batched] == [own.position for own in looped]
    assert not report.splits


def test_an_object_that_two_examples_share_carries_no_state():
    @matchbox.batch
    def add(box, amount):
        box.total = box.total + amount

    shared, own = types.SimpleNamespace(total=0), types.SimpleNamespace(total=0)
    with pytest.raises(matchbox.BatchError, match="is read, and then left"):
        add(matchbox.each([shared, own, shared]), matchbox.each([1, 2, 3]))


def test_tensors_from_each_are_no_tables():
    class Remembers(torch.nn.Module):
        last = None

        def forward(self, x):
            if self.last is None:
                self.last = x * 2
            return x + self.last

    with pytest.raises(matchbox.BatchError, match="is read, and then left"):
        matchbox.batch(Remembers())(matchbox.each([torch.ones(2), torch.ones(2) * 3]))
