"""A graph runs only for the examples and the state that it holds for."""

import collections
import dataclasses
import random

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import matchbox
from matchbox import BatchError

Pair = collections.namedtuple("Pair", "hidden count")


@dataclasses.dataclass
class Output:
    hidden: torch.Tensor
    extras: list


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.scale = nn.Linear(4, 4, dtype=torch.float64), 1

    def forward(self, x):
        return self.layer(x).tanh() * self.scale


def test_guards_hold_for_each_example(make, check):
    def function(x):
        if x.size(1) > 4:
            return x[:, :5].sum(1), x.size(1) * 2
        return x.sum(1) if x.size(1) % 2 == 0 else x.squeeze(1).sin(), 0

    batches = [
        make(own, 4) for own in [(6, 2, 4, 7), (0, 1, 2, 3, 4, 5, 6), (4, 2), (9, 5), (1, 0)]
    ]
    assert set(check(function, *batches).values()) == {"some examples have a length of 0 or 1"}


def test_lengths_that_one_graph_takes_for_equal(make, check):
    def function(x, y):
        return x + y if x.size(1) == y.size(1) else x.sum(1) * y.sum(1)

    check(function, (make((6, 3, 4, 2), 4), make((6, 4, 4, 5), 4)))


def test_split_examples_fill_one_object(make, check):
    compiled = check.compile(matchbox.batch(lambda x: Output(x.sin(), [x.sum(), x])))
    out = compiled(x := make((3, 1, 4), 4))
    assert type(out) is Output and type(out.extras) is list and out.extras[1] is x
    torch.testing.assert_close(out.hidden.data, x.sin().data)


def test_a_loop_over_the_length_is_given_up_once(make, check):
    block = Block()

    def function(x):
        h = x[:, 0]
        for step in x.unbind(1):
            h = block(h + step)
        return h

    found = check(
        function, make((3, 4, 4), 4), make((6, 5, 6), 4), parameters=[*block.parameters()]
    )
    assert "needs a length as a constant" in found.pop("function") and not found
    assert len(check.graphs) <= 2  # The block's, with and without an input that has a gradient.


def test_modules_are_compiled_where_their_caller_is_not(make, check):
    a, b = Block(), Block()

    def function(x):
        return a(x) if x.sum() > 0 else b(x)

    found = check(function, make((3, 4, 2, 5, 2, 3, 4, 4), 4))
    assert "test_capture.py" in found.pop("function") and not found
    assert len(check.graphs) == 1  # Modules of one build share it.


@pytest.mark.parametrize("spelling", ["wrapped", "in place", "inner", "inner in place"])
def test_the_callers_backend_gets_its_options(make, check, spelling):
    seen, block = [], Block()

    def backend(graph, inputs, **options):
        seen.append(options)
        return graph.forward

    twin = Block()
    twin.layer = block.layer
    own = twin.compile(backend=backend, mode="fast") if "place" in spelling else None
    own = twin if "place" in spelling else torch.compile(twin, backend=backend, mode="fast")
    own = matchbox.batch(lambda x, run=own: run(x)) if "inner" in spelling else own
    assert not check(block, make((3, 5), 4), make((2, 4, 6), 4), compiled=own)
    assert seen == [{"mode": "fast"}]


def test_a_change_of_state_is_seen(make, check):
    block, x = Block(), make((3, 5), 4)
    compiled = check.compile(block)
    for block.scale in 1, 2, 1:
        assert not check(block, x, compiled=compiled)
    assert len(check.graphs) == 2
    block.layer.register_forward_hook(lambda module, args, out: -out)
    assert not check(block, x, compiled=compiled)


def test_a_plain_argument_may_change_its_size(make, check):
    batches = [(make((3, 5), 4), torch.randn(n, 4).double()) for n in (2, 3, 4, 5)]
    assert not check(lambda x, memory: x @ memory.T, *batches)
    assert len(check.graphs) == 2


def test_effects_run_uncompiled(make, check):
    state, total, norm = Block(), torch.zeros(()), nn.BatchNorm1d(4).double()
    reasons = {
        "changes 'last'": lambda x: setattr(state, "last", x.sum()) or x * 2,
        "writes to an argument": lambda x: x.mul_(2) + total,
        "another view": lambda x: ((y := x * 2)[..., 0].zero_(), y)[1],
        "reads a gradient": lambda x: x * (x.grad is None or 1),
    }
    for reason, function in reasons.items():
        with torch.no_grad():
            assert reason in check(function, make((3, 5), 4))["<lambda>"]
    with matchbox.explain() as report:
        check.compile(norm)(make(4, (3, 5)))
    assert "a buffer" in report.uncompiled[0].reason and norm.num_batches_tracked == 1
    assert len(state.last.examples()) == 2 and not check.graphs


def test_nothing_is_read_from_a_stand_in(make, check):
    x = make((3, 5, 4), 4)
    assert not check(lambda x: (x.mT, x.mT.sin(), x.size(1), x.shape[1], x.numel()), x)
    check(lambda x: (x.shape, x.size()[1:]), x)


def test_containers_among_the_arguments(make, check):
    def inner(given, log):
        log += log[:1] * given["repeats"]
        return given, given["pair"].hidden * log[-1]

    def function(x, run, repeats):
        given, log = {"pair": Pair(x, 1), "repeats": repeats}, [x]
        same, y = run(given, log)
        return same is given, y, len(log)

    x, compiled = make((3, 5), 4), check.compile(inner)
    outer = matchbox.batch(lambda x, repeats: function(x, compiled, repeats))
    assert not check(lambda x, n: function(x, inner, n), (x, 0), compiled=outer)
    assert (
        "changes a list"
        in check(lambda x, n: function(x, inner, n), (x, 1), compiled=outer)["inner"]
    )


def test_no_value_of_a_stand_in_is_read(make, check):
    x = make((3, 5, 4), 4)
    at = matchbox.batch(lambda x: x.new_zeros((), dtype=torch.int64) + x.size(1) - 3)(x)
    for function in (
        lambda x, at: x[:, at],
        lambda x, at: x * [1, 2, 3][at.item()],
        lambda x, at: x * 2 if at.item() else x,
        lambda x, at: f"{x.size(1)!r} {at}",
    ):
        assert "raised" not in check(function, (x, at))["<lambda>"]


def test_pythons_draws_and_seeded_ones_are_the_loops(make, check):
    x = make((3, 5, 4), 4)
    draw = matchbox.batch(lambda x: x.new_ones(1) * random.random())
    noise = check.compile(lambda x: x.new_ones(4) * torch.rand(4))
    assert len(check.compile(draw)(x).data.unique()) == 3
    seeded = matchbox.batch(lambda x: (torch.manual_seed(0), noise(x))[1])
    assert len(seeded(x).data.unique(dim=0)) == 1


def test_state_that_a_graph_reads_is_not_carried_unseen(make, check):
    block, log = Block(), [1]
    compiled, last = check.compile(block), check.compile(lambda x: x * len(log))

    def by_attribute(x):
        block.scale = compiled(x).sum().detach()

    def by_list(x):
        log.append(last(x).sum())

    for function in by_attribute, by_list:
        with pytest.raises(BatchError, match="is read, and then left"):
            matchbox.batch(function)(make((3, 5), 4))
    assert len(check.graphs) == 2


def test_a_table_from_a_compiled_module_may_be_cached(make, check):
    class Table(nn.Module):
        def forward(self, x):
            return x.new_ones(x.size(1), 1) * torch.arange(x.size(1))[:, None].sin()

    class Caching(nn.Module):
        def __init__(self):
            super().__init__()
            self.make, self.table = Table(), torch.zeros(0, 1)

        def forward(self, x):
            if x.size(1) > len(self.table):
                self.table = self.make(x)
            return x + self.table[: x.size(1)]

    compiled = check.compile(matchbox.batch(Caching()))
    check(Caching(), make((3, 5), 4), make((7, 6, 8), 4), compiled=compiled)
    assert check.graphs


def test_per_example_state_is_not_taken_for_one_object(make, check):
    def function(x, run):
        state.bias = None if x.size(1) > 3 else "some"
        return run(x)

    def read(x):
        return x if state.bias is None else x * 2

    state, compiled = Block(), check.compile(read)
    outer = matchbox.batch(lambda x: function(x, compiled))
    assert check(lambda x: function(x, read), make((3, 5), 4), compiled=outer)


def test_results_keep_their_aliases_strides_and_owners(make, check):
    def inner(x):
        y = x.sin()
        return x[:, 0], y, y[..., 0], x.mT.cos(), [], x

    def function(x, run):
        x = x * 1
        first, y, column, turned, log, same = run(x)
        first += 1
        y *= 2
        if x.size(1) > 3:
            log.append(1)
        return x, column, turned.is_contiguous(), len(log), same is x

    compiled = check.compile(inner)
    outer = matchbox.batch(lambda x: function(x, compiled))
    with torch.no_grad():
        assert not check(lambda x: function(x, inner), make((3, 5), 4), compiled=outer)


def test_a_checkpoint_runs_the_same_ops_twice(make, check):
    block = Block()
    for reentrant in False, True:
        compiled = check.compile(
            matchbox.batch(lambda x, own=reentrant: checkpoint(block, x, use_reentrant=own))
        )
        compiled(make((3, 5), 4).requires_grad_()).batch_sum().sum().backward()
    assert not check.graphs


def test_a_module_may_look_across_the_examples(make, check):
    class Pooling(Block):
        def forward(self, x):
            y = self.layer(x).sum()
            return y.batch_mean() if isinstance(y, matchbox.MaskedBatch) else y

    class Padding(Block):
        def forward(self, x):
            return self.layer(x).data

    for module in Pooling(), Padding():
        x = make((3, 5), 4)
        torch.testing.assert_close(check.compile(module)(x), module(x))


def test_unused_results_stay_out_of_the_gradient_or_are_refused(make, check):
    weight = torch.ones(4, dtype=torch.float64, requires_grad=True)

    def root(x):
        return (x * weight).sqrt()

    def function(x, run):
        y = run(x)
        return y if x.min() >= 0 else x

    def outer(backend):
        compiled = torch.compile(root, backend=backend)
        return matchbox.batch(lambda x: function(x, compiled))

    x = make((3, 5), 4)
    x._rows[:3].abs_()
    check(lambda x: function(x, root), x, compiled=outer("eager"), parameters=[weight])
    with pytest.raises(BatchError, match="compiled graph's gradient is NaN"):
        check(lambda x: function(x, root), x, compiled=outer("aot_eager"), parameters=[weight])


def test_a_stance_or_a_failing_backend_leaves_the_call_uncompiled(make, check):
    def failing(graph, inputs):
        raise ValueError("No kernels today.")

    block, x = Block(), make((3, 5), 4)
    with torch.compiler.set_stance("force_eager"):
        assert not check(block, x, compiled=check.compile(block))
    found = check(block, x, compiled=torch.compile(block, backend=failing))
    assert "No kernels today" in found["Block"] and not check.graphs


@pytest.mark.parametrize(
    "idle",
    [
        nn.Dropout().eval(),
        nn.Dropout(0),
        nn.Dropout1d().eval(),
        nn.AlphaDropout().eval(),
        torch.Tensor.contiguous,
        lambda x: x.to(x),
        lambda x: torch.dropout(x, 0.5, False),
    ],
)
def test_an_op_that_returns_its_argument_shares_a_later_write(make, check, idle):
    def function(x):
        y = x.sin()
        z = idle(y)
        z += x
        return y + z

    check(function, make((3, 5, 2), 4))
