"""`matchbox.per_example`."""

import copy
import dataclasses
import pickle
import struct
import zlib

import numpy as np
import pytest
import torch
from torch import nn

import matchbox
from matchbox import BatchError, per_example
from matchbox.testing import assert_matches_loop


@per_example
def above_median(x, scale=1):
    assert type(x) is torch.Tensor and type(scale) is int
    x.data_ptr()
    return x[:, np.flatnonzero(x[0, :, 0].detach() >= x[0, :, 0].median())] * scale


@per_example
def change(x, items, table, record):
    assert (type(items), type(table)) == (list, dict)
    x.mul_(x.size(1))
    items += [x.sum()] * (x.size(1) % 3)
    table[x.size(1) % 2] = "new"
    record.best = x.max()
    return items


@dataclasses.dataclass
class Record:
    best: object = None


def in_a_branch(x):
    return above_median(x, scale=x.size(1)) if x.sum() > 0 else x


def in_a_comprehension(x):
    return torch.stack([above_median(step[:, None]) for step in x.unbind(1)])


def on_an_uneven_list(x):
    return per_example(lambda steps: torch.stack(steps[::2]))(list(x.unbind(1)))


def with_a_closure(x):
    total, count = x.sum(), x.size(1)
    return per_example(lambda: [total * i for i in range(count) if i % 2])()


def with_changed_arguments(x):
    x, items, table, record = x + 1, [x.mean()], {}, Record()
    same = change(x, items, table, record)
    same.append(x.min())
    return x, items, table.get(0), record.best


def with_a_buffer(x):
    out = torch.zeros(4, dtype=x.dtype)
    per_example(lambda x, out: out.numpy().__iadd__(x[0, 0].detach().numpy()).size)(x, out)
    return out


def with_a_changed_result(x):
    if x.size(1) == 1:
        x = above_median(x)
        x += 1
    return x


def with_a_changed_list(x):
    steps = per_example(lambda x: [x.sum()] * x.size(1))(x)
    steps.append(x.mean())
    return torch.stack(steps)


def with_an_error_for_some(x):
    try:
        return per_example(lambda x: x[0, 3] * 2)(x)
    except IndexError:
        return x[0, 0]


def with_an_unused_result(x):
    root = per_example(torch.sqrt)(x.abs() * (x.size(1) % 2))
    return root if x.size(1) % 2 else x


PROGRAMS = [above_median, in_a_branch, in_a_comprehension, on_an_uneven_list, with_a_closure]
PROGRAMS += [with_changed_arguments, with_a_buffer, with_a_changed_result]
PROGRAMS += [with_an_error_for_some, with_an_unused_result, with_a_changed_list]


@pytest.mark.parametrize("program", PROGRAMS)
def test_matches_the_loop(program, x):
    assert_matches_loop(matchbox.batch(program), x, strict=True)


def test_needs_no_decorator(x):
    assert_matches_loop(above_median, x)
    assert_matches_loop(per_example(nn.Linear(4, 2).double()), x)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(4, dtype=torch.float64))
        self.select = per_example(torch.relu)

    @per_example
    def scale(self, x):
        return x * self.weight * len(x[0])

    def forward(self, x):
        return self.scale(above_median(self.select(x)))


def test_in_a_module_that_is_pickled_and_copied(x):
    for model in (Model(), pickle.loads(pickle.dumps(Model())), copy.deepcopy(Model())):
        assert_matches_loop(model, x)
    assert pickle.loads(pickle.dumps(above_median)) is above_median


def test_each_example_runs_once_and_in_order(x):
    seen = []
    log = per_example(lambda x, name: seen.append((x.size(1), name)))
    matchbox.batch(lambda x, name: log(x, name))(x, matchbox.each("abaabb"))
    assert seen == list(zip((3, 1, 6, 2, 6, 4), "abaabb", strict=True))


def test_each_example_draws_its_own(x):
    draws = matchbox.batch(lambda x: per_example(torch.rand)(2))(x)
    assert len({tuple(own.tolist()) for own in draws.examples()}) == 6


def writes_to_a_returned_view(x):
    per_example(lambda x: x[0])(x).add_(1)


def writes_under_a_returned_view(x):
    view = per_example(lambda x: x[0])(x)
    x += 1
    return view


def assigns_a_variable(x):
    count = 0

    def step():
        nonlocal count
        count += 1

    per_example(step)()
    return count


@pytest.mark.parametrize(
    "program", [writes_to_a_returned_view, writes_under_a_returned_view, assigns_a_variable]
)
def test_what_cannot_be_passed_on_is_refused(program, x):
    with pytest.raises(BatchError):
        matchbox.batch(program)(x)


@pytest.mark.parametrize("inside", [False, True])
def test_a_batch_that_it_was_not_given_is_refused(x, inside):
    holder = nn.Module()
    outer = per_example(lambda: holder.memory.sum())

    @matchbox.batch
    def run(x):
        holder.memory = x
        return (per_example(lambda: holder.memory.sum()) if inside else outer)()

    with pytest.raises(BatchError):
        run(x)


def test_errors_name_it(x):
    for read in (np.asarray, float, lambda x: len(x[0])):
        with pytest.raises(BatchError, match=r"matchbox\.per_example"):
            read(x.sum() if read is float else x)


def test_takes_only_a_function():
    with pytest.raises(TypeError, match="takes a function"):
        per_example(3)


class Slotted:
    __slots__ = ("count",)


def writes_a_buffer(x):
    buffer = bytearray(4)
    struct.pack_into("i", buffer, 0, x.size(1))


def compresses(x):
    stream = zlib.compressobj()
    return stream.compress(b"a" * x.size(1))


def writes_a_slot(x):
    box = Slotted()
    per_example(lambda x: setattr(box, "count", x.size(1)))(x)


def reads_half_an_iterator(x):
    per_example(lambda x, items: next(items))(x, iter([1, 2]))


def hooks_a_copy(x):
    per_example(lambda y: y.register_hook(torch.neg) and None)(x * 1)


def takes_a_gradient_between_copies(x):
    per_example(lambda a, b: torch.autograd.grad((a * b).sum(), a))(x, x * 2)


def writes_what_a_result_holds(x):
    y = x * 1
    read = per_example(lambda y: lambda: y * 2)(y)
    y += 1
    return read()


@pytest.mark.parametrize(
    "function",
    [
        writes_a_buffer,
        compresses,
        writes_a_slot,
        reads_half_an_iterator,
        hooks_a_copy,
        takes_a_gradient_between_copies,
        writes_what_a_result_holds,
    ],
)
def test_what_a_copy_cannot_pass_on_is_refused(make, function):
    x = make((3, 1, 4), 2).requires_grad_()
    function(x.examples()[0])
    with pytest.raises(BatchError):
        matchbox.batch(function)(x)


def test_changes_before_an_error_are_kept(make):
    def add(x, items):
        items.append(x.size(1))
        if x.size(1) > 2:
            raise KeyError

    def collect(x):
        items = []
        try:
            per_example(add)(x, items)
        except KeyError:
            items.append(None)
        return items

    assert_matches_loop(matchbox.batch(collect), make((3, 1, 4), 2))


def test_an_array_is_scaled_in_place_by_each_examples_number(make):
    def scale(x):
        array = alias = np.ones(2)
        array *= x.size(1)
        return alias.tolist()

    assert_matches_loop(matchbox.batch(scale), make((3, 1, 4), 2))
