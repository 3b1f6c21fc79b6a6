"""A plain operand with exactly a batch's padded shape is read as padded data."""

import pickle

import pytest
import torch

import matchbox
from matchbox import MaskedBatch
from matchbox.testing import assert_matches_loop

OPS = {
    "add": lambda x, p: x + p,
    "reflected": lambda x, p: p - x,
    "keyword": lambda x, p: torch.mul(x, other=p),
    "in place": lambda x, p: x.clone().mul_(p),
    "where": lambda x, p: torch.where(p > 0, x, p),
    "masked_fill": lambda x, p: x.masked_fill(p > 0, 2.0) + p,
}


def slices(table, x):
    """Each example's part of the table, by hand."""
    examples = enumerate(x.examples())
    return [table[(slice(i, i + 1), *map(slice, own.shape[1:]))] for i, own in examples]


def assert_same(actual, expected, table):
    torch.testing.assert_close(actual, expected)
    sums = [sum(own.square().sum() for own in side) for side in (actual, expected)]
    torch.testing.assert_close(*(torch.autograd.grad(total, table) for total in sums))


@pytest.mark.parametrize("op", OPS.values(), ids=OPS)
@pytest.mark.parametrize("sizes", [((3, 0, 2), 4), ((2, 2), 3), ((1, 3), 2, (4, 2))], ids=str)
def test_each_example_gets_its_slice(make, op, sizes, device):
    x = make(*sizes).to(device)
    table = torch.randn(x.maxsize(), dtype=x.dtype, device=device, requires_grad=True)
    with matchbox.explain(strict=True):
        actual = op(x, table).examples()
    assert_same(actual, list(map(op, x.examples(), slices(table, x))), table)


def test_the_longest_example_need_not_be_running(make):
    @matchbox.batch
    def add_to_short(x, table):
        if x.size(1) < 4:
            x = x.tanh() + table
        return x

    x = make((3, 5, 1), 2)
    table = torch.randn(x.maxsize(), dtype=x.dtype, requires_grad=True)
    pairs = zip(x.examples(), slices(table, x), strict=True)
    expected = [add_to_short(*pair) for pair in pairs]
    assert_same(add_to_short(x, table).examples(), expected, table)


def test_other_shapes_broadcast_as_in_the_loop(make):
    static = MaskedBatch.fromlist(torch.randn(2, 1, 3, 4))
    assert_matches_loop(torch.add, static, torch.randn(2, 3, 4))
    assert_matches_loop(torch.add, make((3, 3), 4), torch.randn(2, 3, 1))
    with pytest.raises(RuntimeError, match="must match"):
        make((3, 2), 4) + torch.randn(2, 4, 4)


@pytest.mark.parametrize("op", [OPS["add"], OPS["where"]])
@pytest.mark.parametrize("lengths", [(3, 3), (1, 3)])
def test_a_tensor_that_only_happens_to_have_that_shape_broadcasts(make, op, lengths):
    table = torch.randn(2, 3, 4, dtype=torch.float64)
    examples = make(lengths, 4).examples()
    for run in op, matchbox.batch(op):
        actual = run(MaskedBatch.fromlist(examples, (True, False)), table).examples()
        torch.testing.assert_close(actual, [op(x, table) for x in examples])
    with pytest.raises(RuntimeError, match="must match"):
        make((2, 3), 4) + table


def test_padded_data_is_read_as_such_unless_the_loop_has_another_answer(make):
    x = make((2, 3), 4)
    torch.testing.assert_close((x + x.data).data, x.data * 2)
    with pytest.raises(matchbox.BatchError, match="could be padded data of this batch"):
        (x := make((3, 3), 4)) + x.data


def evens(make):
    return make((3, 1, 3), 4)


TABLES = {
    "whole": lambda x: torch.ones(x.maxsize()).cumsum(0),
    "starred": lambda x: torch.eye(3, 4).expand(*x.maxsize()),
    "by size": lambda x: torch.ones(x.maxsize(0), x.maxsize(1), 4).cumsum(0),
}


@pytest.mark.parametrize("table", TABLES.values(), ids=TABLES)
@pytest.mark.parametrize("decorate", [matchbox.batch, lambda f: f], ids=["@", "bare"])
def test_a_table_from_maxsize_is_padded_though_it_could_broadcast(make, table, decorate):
    x = evens(make)
    y, own = decorate(lambda x: (x + (own := table(x)), own))(x)
    torch.testing.assert_close(y.examples(), list(map(torch.add, x.examples(), slices(own, x))))


@pytest.mark.parametrize("log", [lambda x: f"{x.maxsize()}", lambda x: x.maxsize(0) * x.maxsize(1)])
def test_a_look_at_maxsize_makes_no_tensor_padded(make, log):
    log(x := evens(make))
    with pytest.raises(matchbox.BatchError, match="could be padded"):
        x + torch.randn(3, 3, 4)


def test_nor_does_a_table_of_another_length(make):
    x = make((3, 1, 5), 4)
    x = x + torch.randn(x.maxsize())
    with pytest.raises(matchbox.BatchError, match="could be padded"):
        x[:, :2] + torch.randn(3, 2, 4)


def test_any_maxsize_is_enough_where_the_loop_has_no_answer(make):
    x, even = make((3, 1, 5), 4), evens(make)
    table = torch.randn(3, x.maxsize(1), 4)
    found = (x + table).examples()
    torch.testing.assert_close(found, list(map(torch.add, x.examples(), slices(table, x))))

    table, even = torch.randn(3, even.maxsize(1), 4), even * 0
    assert (even + table).size(0) == 3
    even += table
    torch.testing.assert_close(even.examples(), slices(table.double(), even))


def test_the_batch_size_from_maxsize_is_an_int(x):
    def use(x, n):
        m = n if x.size(1) > 2 else 3
        cut = x[:, :n].repeat(n, 1, 1).view(n, -1)
        return x / n, x.size(1) * n, m + 1, x.new_ones(n, x.size(1)), x.new(n).shape, cut, x * m

    found, expected = (matchbox.batch(use)(x, n) for n in (x.maxsize(0), 6))
    assert repr(found) == repr(expected)
    assert type(pickle.loads(pickle.dumps(x.maxsize()))[0]) is int
