"""`matchbox.map` gives what a list comprehension gives, and leaves the examples as that does."""

import copy
import dataclasses
import functools
import itertools
import random
from collections import OrderedDict, defaultdict, deque, namedtuple
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import matchbox
from matchbox import BatchError, MaskedBatch

Pair = namedtuple("Pair", "x name")


@dataclasses.dataclass
class Node:
    word: int
    children: list


@dataclasses.dataclass(slots=True, frozen=True)
class Slotted:
    total: torch.Tensor


def tensors(*lengths):
    return [torch.randn(n, 3, dtype=torch.float64, requires_grad=True) for n in lengths]


def tree(rng, depth=3):
    return Node(rng.randrange(9), [tree(rng, depth - 1) for _ in range(rng.randint(0, depth))])


def assert_same(actual, expected, pairs):
    assert type(actual) is type(expected)
    if isinstance(expected, torch.Tensor | np.ndarray | float):
        torch.testing.assert_close(actual, expected)
        if getattr(expected, "requires_grad", False):
            pairs.append((actual, expected))
    elif isinstance(expected, dict):
        assert_same(list(actual.items()), list(expected.items()), pairs)
    elif isinstance(expected, list | tuple | deque):
        for ours, theirs in zip(actual, expected, strict=True):
            assert_same(ours, theirs, pairs)
    elif isinstance(expected, Slotted):
        assert_same(actual.total, expected.total, pairs)
    elif hasattr(expected, "__dict__"):
        assert_same(dict(sorted(vars(actual).items())), dict(sorted(vars(expected).items())), pairs)
    else:
        assert actual == expected


def check(function, *columns, sources=()):
    """Compare results, gradients and the examples afterwards. The copies share their tensors."""
    ours, theirs = (copy.deepcopy(columns, {id(x): x for x in sources}) for _ in range(2))
    actual, pairs = matchbox.map(function, *ours), []
    assert_same([actual, ours], [list(map(function, *theirs)), theirs], pairs)
    if sources:
        weights = [torch.randn_like(x) for x, _ in pairs]
        options = {"materialize_grads": True, "retain_graph": True}
        sides = zip(*pairs, strict=True)
        torch.testing.assert_close(
            *(torch.autograd.grad(s, sources, weights, **options) for s in sides)
        )
    return actual


def partly_set(x):
    result = SimpleNamespace(total=x.sum())
    if len(x) > 2:
        result.last, result.long = x[2], True
    return result


def chain(x):
    node = None
    for row in x:
        node = SimpleNamespace(row=row, before=node)
    return node


RESULTS = {
    "tensor": lambda x: x.softmax(0) @ x.T,
    "itself": lambda x: x,
    "number": lambda x: (len(x), x.sum().item()),
    "none or tensor": lambda x: x[2] if len(x) > 2 else None,
    "ranks": lambda x: x if len(x) > 2 else x[0],
    "list": lambda x: [row * 2 for row in x],
    "dict": lambda x: {"mean": x.mean(0), "name": f"{len(x)} rows"},
    "uneven dict": lambda x: {i: x[i] for i in range(len(x))},
    "containers": lambda x: [deque([x]), OrderedDict(a=x), defaultdict(list, a=x), {len(x)}],
    "named": lambda x: Pair(x.sum(), x.shape),
    "max": lambda x: x.max(0),
    "dataclass": lambda x: Node(len(x), [Node(0, [x])]),
    "slots": lambda x: Slotted(x.sum()),
    "array": lambda x: (x.detach().numpy(), x * 2),
    "partly set": partly_set,
    "chain": chain,
}


@pytest.mark.parametrize("name", RESULTS)
@pytest.mark.parametrize("lengths", [(2, 5, 1, 5), (3, 3), (4,)])
def test_any_result_is_the_loops(name, lengths):
    xs = tensors(*lengths)
    check(lambda x: (RESULTS[name](x), x.sum()), xs, sources=xs)


def test_a_distribution_is_each_examples_own():
    xs = tensors(2, 3)
    found = matchbox.map(lambda x: torch.distributions.Normal(x, 1.0), xs)
    torch.testing.assert_close([(d.mean, d.batch_shape) for d in found], [(x, x.shape) for x in xs])


def test_examples_of_any_kind():
    check(lambda text: text.title().split(), ["an apple", "", "two green pears"])
    check(lambda n, scale: torch.arange(n) * scale, range(4), [0.5, 1, 2.0, True])
    check(lambda x: x.sum(), [torch.ones(2), torch.ones(2, 2), torch.tensor(3), np.ones(3)])
    check(lambda x: x * 2, torch.randn(4, 2))
    check(lambda rows: torch.stack(rows).sum(0), [list(torch.randn(n, 2)) for n in (1, 3)])
    check(lambda x, y: x + len(y), [1, 1], ["a", "a"])
    assert matchbox.map(abs, (n for n in (-1, 2))) == [1, 2]


@pytest.mark.parametrize("seed", range(4))
def test_recursion_over_trees(seed):
    rng, embed, mix = random.Random(seed), nn.Embedding(9, 4), nn.Linear(4, 4)

    def encode(node):
        return mix(embed.weight[node.word] + sum(map(encode, node.children))).tanh()

    def keep_states(node):
        node.state = embed.weight[node.word] + sum(keep_states(x) for x in node.children)
        node.both = [node.state, node.word]
        return node.state

    trees = [tree(rng) for _ in range(5)]
    check(encode, trees, sources=[embed.weight, mix.weight])
    check(keep_states, trees, sources=[embed.weight])
    assert all(a is b for a, b in zip(matchbox.map(lambda x: x, trees), trees, strict=True))


def test_records_of_tensors_become_batches():
    xs = tensors(2, 5, 1)
    examples = [{"in": {"pair": Pair(x, str(len(x)))}, "label": i} for i, x in enumerate(xs)]
    with matchbox.explain(strict=True):
        check(lambda e: e["in"]["pair"].x.sum(0)[e["label"]], examples, sources=xs)
    check(lambda e: (lambda label, **_: label)(**e), examples)


@pytest.mark.parametrize("convert", [torch.tensor, torch.as_tensor, torch.from_numpy])
def test_arrays_stay_arrays(convert):
    rng = np.random.default_rng(0)
    examples = [{"x": rng.random((n, 3)), "label": n % 3} for n in (2, 0, 5, 2)]
    check(
        lambda e: (convert(e["x"]).sum(0)[e["label"]], e["x"].astype(int), e["x"].shape), examples
    )
    check(lambda x: convert(x) + 1, [np.ones(2), np.ones((1, 2)), np.ones(3, int)])
    check(lambda x: convert(x) + 1, [np.ones(2), np.ones(3)[::2], np.ones(())[None]])


@pytest.mark.parametrize("seed", range(12))
def test_arrays_of_any_shape_become_one_batch(seed):
    def scale(x):
        y = torch.as_tensor(x, dtype=torch.float32)
        y *= 2
        return y, torch.from_numpy(x), torch.tensor(x).add_(1)

    rng = np.random.default_rng(seed)
    uneven = rng.random(seed % 4) < 0.6
    shapes = [[rng.integers(4) if varies else 2 for varies in uneven] for _ in range(4)]
    check(scale, [rng.integers(9, size=shape) for shape in shapes])


def test_a_write_through_a_tensor_to_an_examples_array_is_refused():
    with pytest.raises(BatchError, match="in place"):
        matchbox.map(lambda x: torch.from_numpy(x).add_(1), [np.ones(1), np.ones(2)])


def test_dicts_that_differ_in_keys_or_their_order():
    a, b = tensors(2, 3)
    check(lambda e: (list(e), e.get("y"), e["x"]), [{"x": a, "y": 1}, {"x": b}], sources=[a, b])
    check(lambda e: (list(e), e["x"]), [{"x": a, "y": 1}, {"y": 2, "x": b}], sources=[a, b])


def test_changes_to_a_dict_reach_the_example():
    def change(example):
        example["x"] = example["x"] * example.pop("scale")
        if len(example["x"]) > 2:
            example["long"] = [example["kept"].sum()]
        return example

    xs = tensors(2, 5, 3)
    examples = [{"x": x, "scale": i, "kept": x} for i, x in enumerate(xs)]
    check(change, examples, sources=xs)
    matchbox.map(change, examples)
    assert all(example["kept"] is x for example, x in zip(examples, xs, strict=True))


def test_one_value_in_two_places():
    xs = tensors(1, 2)
    assert matchbox.map(lambda x, y: x is y, xs, xs) == [True, True]
    examples = [{"x": x, "n": 0} for x in xs]
    check(lambda a, b: a["x"] @ b["x"].T, examples, examples[::-1], sources=xs)
    with pytest.raises(BatchError, match="several places"):
        matchbox.map(lambda a, b: (a.pop("n"), len(b)), examples, examples)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("examples", [[[1.0], [2.0, 3.0]], [[1.0], [2.0]]])
def test_a_write_to_an_examples_tensor_is_refused(examples, mode):
    def add(x):
        x += 1

    def assign(example):
        if example["x"][0] > 1:
            example["x"][:1][0] = 0

    xs = list(map(torch.tensor, examples))
    for function, given in (add, xs), (assign, [{"x": x} for x in xs]), (add, [xs[0].clone()] * 2):
        with pytest.raises(BatchError, match="in place"), mode():
            matchbox.map(function, given)
    assert [x.tolist() for x in xs] == examples


def test_a_gradient_with_respect_to_the_example():
    def slope(x):
        with torch.enable_grad():
            return torch.autograd.grad(x.requires_grad_().square().sum(), x)[0]

    with torch.no_grad():
        found = matchbox.map(slope, [torch.ones(1), torch.ones(2)])
    assert [x.tolist() for x in found] == [[2], [2, 2]]


def test_results_share_nothing_that_the_function_made():
    def fresh(x):
        return [], torch.zeros(2), np.zeros(2), Node(0, []), x.sum()

    first, second = matchbox.map(fresh, xs := tensors(1, 2))
    first[0].append(1), first[1].add_(1), first[2].fill(1), first[3].children.append(1)
    first[4].add_(1)
    assert_same(second, fresh(xs[1]), [])


def test_a_result_that_is_not_used_adds_no_nan():
    weight = torch.ones((), requires_grad=True)
    matchbox.map(lambda x: (x * weight).sqrt(), torch.tensor([4.0, 0.0]))[0].backward()
    assert weight.grad == 1


class Halver(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3, 3).double()

    def forward(self, x, limit=1):
        while len(x) > limit:
            x = self.layer(x[::2])
        return x


def test_a_module_keeps_its_class_and_runs_its_hooks():
    model, xs = Halver(), tensors(1, 5, 2)
    model.register_forward_hook(lambda module, args, result: result + 1)
    for function in model, model.forward, functools.partial(model, limit=2), model.layer:
        check(function, xs, sources=[*xs, model.layer.weight])
    assert (type(model), type(model.layer), "forward" in vars(model)) == (Halver, nn.Linear, False)
    check(matchbox.batch(model.forward), xs, [1, 2, 1], sources=xs)
    check(matchbox.batch(model), xs, sources=xs)


class Reader(nn.Module):
    def forward(self, word, calls):
        calls.append(1)
        return len(word)


def test_the_function_is_entered_once_for_all_examples():
    def read(word, calls):
        return Reader().forward(word, calls)

    for function in (
        read,
        matchbox.batch(read),
        Reader(),
        Reader().forward,
        matchbox.batch(Reader()),
    ):
        calls = []
        assert matchbox.map(function, ["a", "bc"], [calls] * 2) == [1, 2]
        assert matchbox.map(functools.partial(function, calls=calls), ["a", "bc"]) == [1, 2]
        assert len(calls) == 2


def test_no_examples_make_no_call():
    assert matchbox.map(pytest.fail, []) == matchbox.map(pytest.fail, [], iter(())) == []


def test_mistakes_are_named():
    with pytest.raises(ValueError, match=r"Iterable 2 .* has 1 examples, but iterable 1 has more"):
        matchbox.map(max, [1, 2], [1])
    with pytest.raises(ValueError, match="partial"):
        matchbox.map(max, [1, 2], itertools.repeat(1))
    with pytest.raises(TypeError, match="pass the columns"):
        matchbox.map(len, {"x": [1, 2]})
    with pytest.raises(TypeError, match="function first"):
        matchbox.map([1, 2], len)
    with pytest.raises(ZeroDivisionError):
        matchbox.map(lambda n: 1 / n, [1, 0])


def rows_of(x):
    yield from x


@pytest.mark.parametrize("function", [rows_of, lambda x: (row for row in x), lambda x: zip(x, x)])  # noqa: B905
def test_an_iterator_is_no_result(function):
    with pytest.raises(BatchError, match="iterator"):
        matchbox.map(function, tensors(1, 2))


def test_within_a_call_it_maps_over_each_examples_items():
    def inner(words, x):
        return matchbox.map(len, words), matchbox.map(torch.dot, x, x)

    xs = tensors(2, 1)
    check(inner, [["a", "bc"], ["def"]], xs, sources=xs)
    with pytest.raises(ValueError, match="different lengths"):
        matchbox.map(lambda x: matchbox.map(torch.dot, x, x[:1]), xs)


def test_batches_among_the_examples():
    class Twice(nn.Module):
        def forward(self, x):
            return torch.cat(matchbox.map(lambda n: x * n, [1, 2]), 1)

    x = MaskedBatch.fromlist([torch.ones(1, 2), torch.ones(1, 3)])
    assert matchbox.map(torch.sum, x) == [2, 3]
    assert [y.examples() for y in matchbox.map(torch.sum, [x, x + 1])] == [[2, 3], [4, 6]]
    matchbox.testing.assert_matches_loop(Twice(), x)
    with pytest.raises(BatchError):  # Its examples are not those of the map.
        matchbox.map(lambda n: x * n, [1, 2])
    with pytest.raises(BatchError):
        matchbox.map(lambda n: x, [1, 2])
