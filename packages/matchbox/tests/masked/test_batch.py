"""The batch's own names, `explain`, and the oracle."""

import copy
import io
import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import matchbox
from matchbox import BatchError, MaskedBatch
from matchbox.testing import assert_matches_loop


@st.composite
def examples_and_dims(draw):
    dims = draw(st.lists(st.booleans(), max_size=3))
    fixed = [draw(st.integers(0, 3)) for _ in dims]
    shapes = [
        [draw(st.integers(1, 3)) if dynamic else n for dynamic, n in zip(dims, fixed, strict=True)]
        for _ in range(draw(st.integers(1, 4)))
    ]
    return [torch.randn(1, *shape, dtype=torch.float64) for shape in shapes], dims


@settings(deadline=None, database=None, derandomize=True)
@given(examples_and_dims())
def test_round_trips(case):
    examples, dims = case
    batch = MaskedBatch.fromlist(examples, dims)
    assert batch.dims == tuple(dims)
    assert batch.data.shape == batch.maxsize()
    junk = batch.data.masked_fill(~batch.mask, torch.nan)
    rebuilt = MaskedBatch(junk, batch.mask.float(), dims)
    for same in (batch, rebuilt, pickle.loads(pickle.dumps(batch)), copy.deepcopy(batch)):
        torch.testing.assert_close(same.examples(), examples, rtol=0, atol=0)


@settings(deadline=None, database=None, derandomize=True)
@given(examples_and_dims(), st.randoms(use_true_random=False))
def test_any_dimensions_may_vary(case, rng):
    batch = MaskedBatch.fromlist(*case)
    order, dim = rng.sample(range(batch.dim()), batch.dim()), rng.randrange(batch.dim())

    def ops(x):
        y = x.permute(order)
        centred = y - y.sum(dim, keepdim=True)
        return centred, y.flatten(dim), torch.cat([y, y.flip(dim)], dim), y.cumsum(dim), y[1:]

    assert_matches_loop(ops, batch, strict=True)


def test_padded_view():
    batch = MaskedBatch.fromlist([torch.tensor([[[1], [2]]]), torch.tensor([[[3]]])])
    assert batch.data.tolist() == [[[1], [2]], [[3], [0]]]
    assert batch.mask.tolist() == [[[True], [True]], [[True], [False]]]
    assert (batch.batch_size, batch.maxsize(1), batch.size(0)) == (2, 2, 1)
    assert batch.size(1).examples() == [2, 1]
    assert batch.sum().data.tolist() == [3, 3]
    assert repr(batch).startswith("MaskedBatch(2 examples of shape (1, 1..2, 1), torch.int64\n")


def test_gradients_reach_the_padded_data_and_the_batch():
    data = torch.ones(2, 2, requires_grad=True)
    (MaskedBatch(data, torch.tensor([[1, 1], [1, 0]]), [True]) * 3).sum().backward()
    assert data.grad.tolist() == [[3, 3], [3, 0]]
    batch = MaskedBatch.fromlist([torch.ones(1, 2), torch.ones(1, 1)]).requires_grad_()
    batch.mean().backward()
    assert batch.grad.data.tolist() == [[0.5, 0.5], [1, 0]]
    with pytest.raises(RuntimeError, match="scalar outputs"):
        (batch * 2).backward()


def test_reductions_across_examples():
    batch = MaskedBatch.fromlist([torch.tensor([[1.0, 2.0, 3.0]]), torch.tensor([[6.0]])])
    assert batch.batch_sum() == 12
    assert batch.batch_mean() == batch.batch_mean(per="example") == 4
    assert batch.batch_mean(per="element") == 3
    with pytest.raises(ValueError, match="per='element'"):
        batch.batch_mean(per="token")
    with pytest.raises(BatchError, match="call it outside"):
        matchbox.batch(lambda x: x.batch_sum())(batch)


def test_data_is_detach_under_the_decorator(x):
    assert_matches_loop(matchbox.batch(lambda x: x.data * x), x, strict=True)


def test_torch_load_needs_only_the_class_to_be_allowed(x):
    many = MaskedBatch.fromlist([torch.ones(1, n % 3) for n in range(2100)])
    batches = [x.requires_grad_(), x.sum().long(), x @ x.mT, many, x.batch_select([])]
    torch.save(batches, file := io.BytesIO())
    with pytest.raises(pickle.UnpicklingError, match="MaskedBatch"):
        torch.load(io.BytesIO(file.getvalue()))
    with torch.serialization.safe_globals([MaskedBatch]):
        loaded = torch.load(io.BytesIO(file.getvalue()))
        assert torch.load(io.BytesIO(file.getvalue()), map_location="meta")[0].is_meta
    for new, old in zip(loaded, batches, strict=True):
        assert (new.dims, new.requires_grad) == (old.dims, old.requires_grad)
        assert new.mask.equal(old.mask) and new.data.equal(old.data)
    assert_matches_loop(torch.add, loaded[0], x, strict=True)


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_a_copy_has_a_gradient_of_its_own(x, duplicate):
    twin = duplicate(x.requires_grad_())
    (twin * 2).sum().backward()
    assert x.grad is None
    assert twin.grad.batch_mean() == 2


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_a_copy_shares_what_a_tensors_would(x, duplicate):
    def write(x):
        x = x.detach().clone()
        twin = duplicate(x)
        twin += 1
        x *= 2
        return x, twin

    assert_matches_loop(write, x)
    assert_matches_loop(matchbox.batch(write), x)


def step_two(x):
    """A value that only the examples of three steps or more have."""
    steps = []
    layer = torch.nn.Identity()
    layer.register_forward_hook(lambda _, args, out: steps.append(out))
    matchbox.batch(lambda x: layer(x[:, 2]) if x.size(1) > 2 else None)(x)
    return steps[0]


def test_a_batch_that_lacks_some_examples_prints_and_pickles():
    step = step_two(MaskedBatch.fromlist([torch.arange(n)[None] * n for n in (3, 1, 4)]))
    text = "MaskedBatch(2 of 3 examples of shape (1), torch.int64\n  0: [6]\n  2: [8])"
    assert repr(step) == repr(pickle.loads(pickle.dumps(step))) == text
    assert step.mask.tolist() == [True, False, True]


DTYPES = sorted({d for d in vars(torch).values() if isinstance(d, torch.dtype)}, key=str)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_every_dtype_prints():
    for dtype in (dtype for dtype in DTYPES if "q" not in str(dtype)):
        values = torch.zeros(3 * dtype.itemsize, dtype=torch.uint8).view(dtype)
        head, *lines = str(matchbox.PackedBatch(values, lengths=[1, 2])).splitlines()
        assert head == f"MaskedBatch(2 examples of shape (1, 1..2), {dtype}"
        assert len(lines) == 2


def test_printing(make):
    x = MaskedBatch.fromlist([torch.full((1, n), 0.5) for n in range(5)])
    head = "MaskedBatch(5 examples of shape (1, 0..4), torch.float32"
    assert f"{x}" == f"{head}\n  []\n  [[0.5]]\n  [[0.5 0.5]]\n  [[0.5 0.5 0.5]]\n  ...)"
    assert repr(x.to("meta").requires_grad_()) == f"{head}, meta, requires_grad=True)"
    assert repr(x.batch_select([])) == "MaskedBatch(0 examples of shape (1, *), torch.float32)"
    assert "0.-0.5j" in repr((x * 1j).conj())
    assert len(repr(make((500, 400), 300)).splitlines()) < 15


def test_to(x):
    moved = x.to("meta", torch.float16)
    assert (moved.device.type, moved.dtype, moved.dims) == ("meta", torch.float16, x.dims)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: MaskedBatch.fromlist([]), "at least one"),
        (lambda: MaskedBatch.fromlist([torch.ones(3)]), "unsqueeze"),
        (lambda: MaskedBatch.fromlist([[1]]), "plain tensors"),
        (lambda: MaskedBatch.fromlist([torch.ones(1), torch.ones(1).long()]), "Example 1"),
        (lambda: MaskedBatch.fromlist([torch.ones(1, 2), torch.ones(1, 3)], [False]), "static"),
        (lambda: MaskedBatch.fromlist([torch.ones(1, 2)], [True, True]), "2 entries"),
        (lambda: MaskedBatch(torch.ones(2, 3), torch.ones(2, 3), []), "0 entries"),
        (lambda: MaskedBatch(torch.ones(2, 3), torch.ones(2, 1), [True]), "must have shape"),
        (lambda: MaskedBatch(torch.ones(1, 2), torch.tensor([[0, 1]]), [True]), "one block"),
        (lambda: MaskedBatch(torch.ones(1, 2), torch.zeros(1, 1), [False]), "one block"),
    ],
)
def test_bad_input(build, message):
    with pytest.raises((ValueError, TypeError), match=message):
        build()


def test_explain_lists_fallbacks_with_their_lines(x):
    with matchbox.explain() as report:
        for _ in range(2):
            torch.trapezoid(x + 1)
    (entry,) = report.fallbacks
    assert (entry.op, entry.calls, entry.reason) == ("trapezoid", 2, "it has no rule")
    assert "test_batch.py:" in entry.where
    assert entry.where in str(report)
    with pytest.raises(BatchError, match="trapezoid"), matchbox.explain(strict=True):
        torch.trapezoid(x)


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        (lambda x: x + 1, "Example 0"),
        (lambda x: x.float(), "dtype"),
        (lambda x: x[:, :1], "shape"),
        (lambda x: (x, x), "Example 0"),
        (lambda x: x.detach(), "gradient of batch 0"),
    ],
)
def test_the_oracle_notices(x, wrong, message):
    with pytest.raises(AssertionError, match=message):
        assert_matches_loop(lambda x: wrong(x) if isinstance(x, MaskedBatch) else x, x)


def test_maxsize_follows_data_when_there_is_no_leading_one(x):
    assert [x[0].maxsize(dim) for dim in range(3)] == [*x[0].data.shape] == [6, 6, 4]


def test_data_is_a_copy_when_no_size_varies(x):
    sums = x.sum(1)
    sums.data.zero_()
    assert sums.data.all()
