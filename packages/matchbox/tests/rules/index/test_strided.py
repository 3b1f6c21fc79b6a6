"""`as_strided`, which reads an example's memory as the loop would have laid it out."""

import random

import pytest

import matchbox
from matchbox.testing import assert_matches_loop

ORDERS = [lambda x: x, lambda x: x.mT, lambda x: x.mT.cos(), lambda x: x[0].T.contiguous().T]


@pytest.mark.parametrize("seed", range(24))
def test_random_windows(make, seed):
    rng, x = random.Random(seed), make((5, 8, 6), 4)
    sizes = [rng.randint(1, 3) for _ in range(rng.randint(0, 2))]
    steps = [rng.randint(0, 3) for _ in sizes]

    @matchbox.batch
    def run(x):
        y = ORDERS[seed % len(ORDERS)](x)
        return y.as_strided((x.size(1) - 3, *sizes, 4), (4, *steps, 1))

    assert_matches_loop(run, x, strict=True)


def test_strides_in_a_branch_and_a_later_write(x):
    @matchbox.batch
    def run(x):
        y = x.mT * 2
        if x.size(1) > 2:
            pairs = y.as_strided((2, 2), (y.stride(2), y.stride(1)))
            y.add_(1)
            return pairs
        return y[0, :2, :1]

    assert_matches_loop(run, x, strict=True)


@pytest.mark.parametrize(
    "op",
    [
        lambda x: x[..., :2].as_strided((3,), (1,)),
        lambda x: x.as_strided((2,), (1,), 1),
        lambda x: x.expand(2, -1, -1).as_strided((2,), (1,)),
        lambda x: x.as_strided((2,), (1,)).zero_(),
    ],
)
def test_what_depends_on_other_memory_is_refused(x, op):
    with pytest.raises(matchbox.BatchError, match="as_strided"):
        op(x)
