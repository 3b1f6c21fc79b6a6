"""The interface of salesforce/matchbox."""

import random
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import matchbox
from matchbox import BatchError, MaskedBatch
from matchbox import functional as F
from matchbox.test_utils import mb_assert, mb_assert_allclose, mb_rand, mb_test
from matchbox.testing import assert_matches_loop

LENGTHS = pytest.mark.parametrize("lengths", [(3, 1, 4), (2, 2, 2), (3,)], ids=str)


def test_the_import_only_adds():
    code = """
import torch, matchbox
before = dict(vars(torch.Tensor)), dict(vars(torch.nn.functional))
inherited = set(dir(torch.Tensor))
assert not hasattr(torch.Tensor, "split_dim") and hasattr(matchbox.MaskedBatch, "split_dim")
matchbox.functional
assert before[1] == vars(torch.nn.functional) and before[0].items() <= vars(torch.Tensor).items()
print(*(vars(torch.Tensor).keys() - before[0].keys()) & inherited)
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "softmax\n"


def test_names():
    assert F.gelu is nn.functional.gelu
    assert {"relu", "softmax", "cross_entropy", "stack", "causal_mask"} <= set(dir(F))
    assert all(callable(getattr(F, name)) for name in F.__all__)
    assert {"batch_ones", "join_dims", "maxsize", "unbind", "softmax"} <= set(dir(MaskedBatch))
    assert not hasattr(F, "missing") and not hasattr(matchbox, "missing")


def test_what_the_helpers_mean():
    x = torch.arange(24.0).view(1, 2, 3, 4)
    assert x.split_dim(-1, 2).equal(x.view(1, 2, 3, 2, 2))
    assert x.join_dims(0, 2).equal(x.permute(0, 2, 1, 3).reshape(3, 2, 4))
    assert x.join_dims(2, 1).equal(x.permute(0, 2, 1, 3).reshape(1, 6, 4))
    assert x.join_dims(-1, 1).equal(x.permute(0, 2, 3, 1).reshape(1, 3, 8))
    assert (x.maxsize(), x.maxsize(-1), x.size_as_tensor(2).tolist()) == (x.shape, 4, [3])
    assert x.batch_ones(5).equal(torch.ones(1, 5)) and x.batch_zeros().equal(x * 0)
    assert (x.batch_empty().shape, x.batch_empty(2, 2).shape) == (x.shape, (1, 2, 2))
    assert x.softmax().equal(x.softmax(-1)) and F.softmax(x).equal(x.softmax(dim=3))
    assert x.softmax(dtype=torch.float64).equal(x.double().softmax(-1))
    assert x.dropout(1.0).equal(x) and not x.dropout(1.0, training=True).any()
    with pytest.raises(ValueError, match="must differ"):
        x.join_dims(3, -1)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_causal_mask(dtype):
    scores = torch.zeros(1, 2, 3, dtype=dtype)
    assert scores.causal_mask(2, 1).softmax().tolist() == [[[1, 0, 0], [0.5, 0.5, 0]]]
    assert scores.causal_mask(1, -1).softmax(1).tolist() == [[[1, 0.5, 0.5], [0, 0.5, 0.5]]]


def test_a_learned_scale_after_causal_mask_has_a_gradient():
    scale = torch.tensor(0.5, requires_grad=True)
    (torch.randn(1, 3, 3).causal_mask(2, 1) / scale).softmax().square().sum().backward()
    assert scale.grad.isfinite()


@LENGTHS
@pytest.mark.parametrize("decorate", [matchbox.batch, lambda f: f], ids=["decorated", "bare"])
def test_helpers_match_the_loop(make, lengths, device, decorate):
    def helpers(x):
        t, scores = x.size_as_tensor(1), F.matmul(x, F.transpose(x, 1, 2))
        heads = x.split_dim(-1, 2).join_dims(0, -1)
        return [
            (x.batch_zeros(), x.batch_ones(), x.batch_ones(3, x.size(1)), x.batch_empty(2).zero_()),
            (t, x.new_zeros(1, t, x.size_as_tensor(-1)), x.new_ones((t, 2)), x.new(1, 2).zero_()),
            (x.new_empty(1, t, t).zero_(), torch.ones(1, device=device).new_zeros(1, t)),
            (heads, heads.split_dim(0, 2).join_dims(-1, 1), x.join_dims(1, 2), x.join_dims(2, 1)),
            (scores.causal_mask(2, 1).softmax(), F.causal_mask(scores, 1, 2), x.causal_mask(1, 2)),
            (x[..., None, :, None].causal_mask(3, 1), heads.maxsize(2), F.softmax(x)),
            (F.cat(iter(F.chunk(x, 2, 2)), 1), F.stack(F.split(x, 2, -1), 1), F.unbind(x, 2)),
            (F.view(F.contiguous(F.permute(x, 0, 2, 1)), 1, -1), F.sqrt(F.cos(x) + 1), F.tan(x)),
        ]

    assert_matches_loop(decorate(helpers), make(lengths, 4).to(device), strict=True)


def test_maxsize_of_folded_heads_in_a_branch(x):
    @matchbox.batch
    def scaled(x):
        heads = x.split_dim(-1, 2).join_dims(0, -1)
        return heads / (heads + 1).maxsize(2) if x.size(1) > 1 else heads

    assert_matches_loop(scaled, x, strict=True)
    assert x[0].maxsize(1) == x[0].data.size(1)


def test_dimensions_stay_dynamic_when_sizes_happen_to_agree(make):
    x = make((2, 2), 4)
    assert x.new_zeros(1, x.size_as_tensor(1), x.size_as_tensor(2)).dims == (True, False)
    assert x.batch_zeros().dims == F.stack(x.unbind(1), -2, True).dims == (True, False)
    assert F.stack(x.unbind(1), 1).dims == (False, False)


@LENGTHS
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("ignore_index", [-1, 2])
def test_cross_entropy_pools_all_tokens(make, lengths, weighted, ignore_index):
    logits, target = make(lengths, 5).requires_grad_(), make(lengths, high=5)
    target = target.masked_fill(target == 1, ignore_index)
    weight = torch.rand(5, dtype=logits.dtype) if weighted else None

    def loss(logits, target, **options):
        return F.cross_entropy(logits, target, weight, ignore_index=ignore_index, **options)

    assert_matches_loop(lambda *a: loss(*a, reduce=False), logits, target, strict=True)
    for reduction, options in [("mean", {}), ("sum", {"size_average": False})]:
        values = logits.values.detach().requires_grad_()
        expected = nn.functional.cross_entropy(
            values, target.values, weight, ignore_index=ignore_index, reduction=reduction
        )
        assert_close(loss(values[None], target.values[None], **options), expected)
        assert_close(matchbox.batch(loss)(logits, target, reduction=reduction), expected)
        actual = loss(logits, target, **options)
        assert type(actual) is torch.Tensor
        assert_close(actual, expected)
        logits.requires_grad_(False).requires_grad_()
        loss(logits, target, **options).backward()
        assert_close(logits.grad.values, *torch.autograd.grad(expected, values))


def test_cross_entropy_with_one_label_an_example():
    logits, labels = torch.randn(3, 5), torch.tensor([4, 0, 1])
    batches = [MaskedBatch.fromlist(x.split(1)) for x in (logits, labels)]
    assert_close(F.cross_entropy(*batches), nn.functional.cross_entropy(logits, labels))
    with pytest.raises(ValueError, match="reduction must be"):
        F.cross_entropy(*batches, reduction="average")


class Attend(nn.Module):
    def __init__(self, width, causal):
        super().__init__()
        self.maps = nn.ModuleList(nn.Linear(width, width) for _ in range(4))
        self.causal = causal

    def forward(self, x, memory):
        inputs = zip(self.maps, (x, memory, memory), strict=False)
        q, k, v = [layer(y).split_dim(2, 2).join_dims(0, 3) for layer, y in inputs]
        scores = F.matmul(q, k.transpose(1, 2)) / q.maxsize(2) ** 0.5
        weights = F.softmax(scores.causal_mask(2, 1) if self.causal else scores)
        return x + self.maps[3]((weights @ v).split_dim(0, 2).join_dims(3, 1))


class Translator(nn.Module):
    def __init__(self, words=7, width=6):
        super().__init__()
        self.words, self.places = nn.Embedding(words, width), nn.Embedding(9, width)
        self.encode, self.look_back, self.look_across = (Attend(width, i == 1) for i in range(3))

    def embed(self, tokens):
        x = self.words(tokens)
        places = torch.arange(x.maxsize(1), out=tokens.new(x.maxsize(1)))
        x += self.places(places).expand(x.maxsize())
        return x + x.new_ones(1, x.size_as_tensor(1), 1) / x.size_as_tensor(1)

    def forward(self, source, target, reduce=False):
        memory, y = self.embed(source), self.embed(target[:, :-1])
        y = self.look_across(self.look_back(y, y), F.relu(self.encode(memory, memory)))
        return F.cross_entropy(F.linear(y, self.words.weight), target[:, 1:], reduce=reduce)


@pytest.mark.parametrize(
    "lengths", [((3, 1, 5), (2, 6, 4)), ((3, 3), (4, 4)), ((1, 1), (2, 3)), ((2,), (3,))], ids=str
)
def test_an_encoder_decoder_in_the_old_style(make, lengths, device):
    model = Translator().to(device, torch.float64)
    source, target = (make(own, high=7).to(device) for own in lengths)
    assert_matches_loop(model, source, target, strict=True)
    decorated = matchbox.batch(lambda *args: model(*args))
    assert_matches_loop(decorated, source, target, parameters=model.parameters(), strict=True)
    tokens = torch.cat(list(map(model, source.examples(), target.examples())), 1)
    assert_close(model(source, target, reduce=True), tokens.mean())


def test_mb_rand():
    random.seed(0)
    examples, batch = mb_rand(20, (True, 3), (), (False, 2))
    assert {x.shape for x in examples} == {(1, 1, 2), (1, 2, 2), (1, 3, 2)}
    assert batch.dims == (True, False)
    assert mb_rand(4, ())[1].data.shape == (4,)
    for same in (batch, batch.examples(), iter(batch.examples())):
        mb_assert_allclose(examples, same)
    mb_assert_allclose([(x, [x.sum()]) for x in examples], (batch, [batch.sum()]))
    mb_assert_allclose([examples[0]] * 2, examples[0])
    for wrong in (batch + 0.01, batch.batch_select(slice(19)), batch[None], examples[0]):
        with pytest.raises(AssertionError):
            mb_assert_allclose(examples, wrong)


def test_mb_test():
    calls = []
    mb_test(
        lambda *a: calls.append(a) or (a[0] @ a[1], a[1]), (4, (True, 3), (False, 2)), (2, 5), 0
    )
    assert [type(args[0]) for args in calls] == [torch.Tensor] * 4 + [MaskedBatch]
    assert all(x is again and plain is calls[0][1] for x, plain, again in calls)
    with pytest.raises(AssertionError):
        mb_test(lambda x: x + isinstance(x, MaskedBatch), (2, ()))
    with pytest.raises(ValueError, match=r"one batch size, but have \[2, 3\]"):
        mb_test(torch.add, (2, ()), (3, ()))
    examples, batch = mb_rand(3, (False, 2))
    with pytest.raises(AssertionError):
        mb_assert(torch.mul, (examples, 2), (batch, 3), 3)


@pytest.mark.parametrize(
    "steps",
    [
        lambda x, y: x.unbind(1),
        lambda x, y: iter(x.unbind(1)),
        lambda x, y: x.transpose(0, 1),
        lambda x, y: reversed(x.unbind(1)),
        lambda x, y: map(torch.tanh, F.unbind(x, 1)),
        lambda x, y: (step * x.mean(1) / y.size(1) for step in x.unbind(1)),
        lambda x, y: (step + i for i, step in enumerate(reversed(x.unbind(1))) if i != 1),
        lambda x, y: (a * b for a, b in zip(x.unbind(1), y.unbind(1), strict=False)),
        lambda x, y: (a * n for n, a in zip(range(3), x.unbind(1), strict=False)),
        lambda x, y: (b + 1 for b in (a * n for a in x.unbind(1) for n in (1, 2))),
        lambda x, y: (torch.ones(1, 2) for _ in x.unbind(1)),
        lambda x, y: (F.stack((a * b for b in y.unbind(1)), 1) for a in x.unbind(1)),
    ],
)
@pytest.mark.parametrize("join", [F.stack, F.cat])
def test_uneven_steps_are_joined_without_the_decorator(make, steps, join):
    x, y = make((3, 1, 5, 2), 2), make((2, 4, 3, 6), 2)
    assert_matches_loop(lambda x, y: join(steps(x, y), 1), x, y, strict=True)


def test_uneven_steps_are_joined_under_the_decorator(x):
    @matchbox.batch
    def joined(x):
        if x.size(1) == 2:
            return x
        states = [x[:, 0]]
        for step in x.unbind(1):
            states.append(states[-1].tanh() + step)
        return F.stack(reversed(states), 1, True) * F.stack((h + 1 for h in states), 1)

    assert_matches_loop(joined, x, strict=True)


def test_a_steps_mask_is_zero_for_dormant_examples(make):
    x, masks = make((3, 1, 2), 2), []

    def note(step):
        masks.append(step.mask.tolist())
        return step

    F.stack(map(note, x.unbind(1)), 1)
    assert masks == [[[1], [1], [1]], [[1], [0], [1]], [[1], [0], [0]]]


def then_their_number(x):
    count = 0
    for step in x.unbind(1):
        count += 1
        yield step
    yield x[:, 0] * count


def counted(x):
    count = 0
    return F.stack((step * (count := count + 1) for step in x.unbind(1)), 1) / count


def counted_by_a_function(x, direct):
    count = 0

    def tick(step):
        nonlocal count
        count += 1
        return step

    def through(step):
        return tick(step)

    steps = map(tick, x.unbind(1)) if direct else (through(step) for step in x.unbind(1))
    return F.stack(steps) / count


def resumed(x):
    steps = iter(x.unbind(1))
    return F.stack(step for _, step in zip(range(2), steps, strict=False)), F.stack(steps)


@pytest.mark.parametrize(
    "use",
    [
        lambda x: F.stack(then_their_number(x)),
        lambda x: F.stack([step for step in x.unbind(1)]),  # noqa: C416
        lambda x: F.stack(a * b for a in x.unbind(1) for b in x.unbind(1)),
        lambda x: F.stack(a for a, _ in zip(x.unbind(1), range(6), strict=True)),
        lambda x: F.stack(a for a in x.unbind(1) if a.sum() > 0),
        lambda x: list(reversed(x.unbind(1))),
        counted,
        lambda x: counted_by_a_function(x, direct=True),
        lambda x: counted_by_a_function(x, direct=False),
        resumed,
    ],
)
def test_what_could_miscount_names_the_decorator(x, use):
    with pytest.raises(BatchError, match=r"@matchbox\.batch"):
        use(x)
    assert x.batch_numel() == 88  # No lanes were left running.
