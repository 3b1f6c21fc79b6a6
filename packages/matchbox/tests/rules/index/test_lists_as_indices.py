"""A list or a range whose length differs between examples indexes as it does for each."""

import pytest
import torch

import matchbox
from matchbox.testing import assert_matches_loop

TABLE = torch.arange(40.0).view(10, 4)


def positive(x):
    return [t for t in range(len(x)) if x[t, 0] > 0]


def put(x, key, value):
    x = x.clone()
    x[key] = value
    return x


BATCHED = {
    "diagonal": lambda x: x[range(len(x)), x.argmax(1)],
    "range": lambda x: x[range(len(x) - 1, 0, -2)],
    "list": lambda x: x[positive(x)],
    "negative": lambda x: x[[-1 - t for t in positive(x)], 1:],
    "table": lambda x: TABLE[positive(x)],
    "columns": lambda x: x[:, [t % 4 for t in positive(x)]],
    "tuple in a key": lambda x: x[tuple(positive(x)), :],
    "flags": lambda x: x[(x[:, 0] > 0).tolist()],
    "write": lambda x: put(x, (range(len(x)), x.argmax(1)), 0),
    "write a list": lambda x: put(x, positive(x), x[0]),
}
OTHERS = {
    "tensors": lambda x: x[list(x[:, 0].argsort()), :],
    "nested": lambda x: x[[[t, 0] for t in range(len(x))], :],
    "tuple as the key": lambda x: x[(0,) * (len(x) % 3)].sum(),
}


@pytest.mark.parametrize("name", BATCHED | OTHERS)
def test_it_matches_the_loop(make, name):
    function = (BATCHED | OTHERS)[name]
    batched = matchbox.batch(lambda x: function(x[0]))
    assert_matches_loop(batched, make((3, 1, 7, 5), 4), strict=name in BATCHED)
