"""Per-example code that calls NumPy, `torch.distributions` and constructors."""

import numpy as np
import pytest
import torch
from torch import distributions as D

import matchbox
from matchbox import BatchError
from matchbox.testing import assert_matches_loop


def fills_a_buffer(x):
    marks = np.zeros((1, x.size(1)), dtype=bool)
    where = np.array([[int(x.sum(2).argmax())]]) + np.arange(2)
    where[where >= x.size(1)] = 0
    np.put_along_axis(marks, where, True, -1)
    return x[torch.tensor(marks)]


def adds_to_a_buffer_in_a_loop(x):
    counts = np.zeros(4)
    for step in x.unbind(1):
        counts[int(step.argmax())] += 1
    return counts, x * torch.from_numpy(counts)


def reads_a_batch(x):
    return np.median(np.asarray(x.detach()), axis=1), float(np.log1p(x.size(1)))


class Window:
    def __init__(self, x, size):
        self.short = x.size(1) < size
        self.values = x
        if not self.short:
            self.values = x[:, :size]
        self.parts = [step * 2 for step in self.values.unbind(1)]


def builds_an_object_in_a_branch(x):
    if x.sum() > 0:
        window = Window(x, 3)
        window.extra = 1
        return window.short, window.values, window.parts, window.extra
    return None


def extends_a_shape(x):
    lead, tail = torch.ones(2, 3).shape, (x.size(1),)
    both = lead + tail, tail + lead, tail + x.shape, x.shape[:1] + tail
    tail += lead
    return [(x.new_ones(shape), shape.numel()) for shape in (*both, tail)]


@pytest.mark.parametrize("lengths", [(3, 1, 6, 2, 6, 4), (3, 3, 3), (2,)])
@pytest.mark.parametrize(
    "function",
    [
        fills_a_buffer,
        adds_to_a_buffer_in_a_loop,
        reads_a_batch,
        builds_an_object_in_a_branch,
        extends_a_shape,
    ],
)
def test_matches_the_loop(make, function, lengths):
    assert_matches_loop(matchbox.batch(function), make(lengths, 4))


def test_an_array_that_no_example_changed_comes_back_as_one(x):
    assert type(matchbox.batch(lambda x: np.ones(3))(x)) is np.ndarray


@pytest.mark.parametrize(
    "write",
    [
        lambda array, n: np.put(array, n, 1),
        lambda array, n: array.fill(n),
        lambda array, n: np.add(array, n, out=array),
        lambda array, n: np.add(array, n, array),
        lambda array, n: np.add.at(array, n, 1),
        lambda array, n: np.copyto(array[1:], n),
        lambda array, n: np.random.shuffle(array),
    ],
)
def test_examples_cannot_each_write_to_one_array(x, write):
    array = np.arange(9)
    with pytest.raises(BatchError, match="all of them share it"):
        matchbox.batch(lambda x: write(array, x.size(1)))(x)
    assert array.tolist() == list(range(9))


DISTRIBUTIONS = {
    "normal": lambda x: D.Normal(x, x.abs() + 1),
    "categorical": lambda x: D.Categorical(logits=x),
    "over positions": lambda x: D.Categorical(logits=x[..., 0]),
    "bernoulli": lambda x: D.Bernoulli(logits=x),
    "independent": lambda x: D.Independent(D.Normal(x, 1.0), 1),
    "squashed": lambda x: D.TransformedDistribution(D.Normal(x / 9, 0.1), [D.TanhTransform()]),
}


@pytest.mark.parametrize("name", ["normal", "categorical", "bernoulli"])
@pytest.mark.parametrize("ragged", [False, True])
def test_distributions_check_their_arguments_with_no_fallback(x, name, ragged, monkeypatch):
    monkeypatch.setattr(D.Distribution, "_validate_args", True)  # Any compiling switches it off.

    @matchbox.batch
    def score(x):
        distribution = DISTRIBUTIONS[name](x if ragged else x[0, 0])
        return distribution.log_prob(distribution.sample()) + distribution.entropy()

    with matchbox.explain(strict=True):
        score(x)
    with pytest.raises(ValueError, match="to satisfy the constraint"):
        score(x.masked_fill(x.sum() > 0, torch.nan))


@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_distributions_over_a_dynamic_dimension(x, name):
    build = DISTRIBUTIONS[name]
    drawn = matchbox.batch(lambda x: build(x).sample((2,)))(x)
    assert [e.shape for e in drawn.examples()] == [
        build(e).sample((2,)).shape for e in x.examples()
    ]
    assert_matches_loop(matchbox.batch(lambda x, y: build(x).log_prob(y.detach())), x, drawn)
