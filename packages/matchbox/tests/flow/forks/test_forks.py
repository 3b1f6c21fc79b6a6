"""Items that run at once give what they give in order, and so do those that may not."""

import dataclasses
import hashlib
import random
from collections import namedtuple

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import matchbox
from matchbox import BatchError
from matchbox.testing import assert_matches_loop

W = nn.Parameter(torch.randn(4, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0)))
State = namedtuple("State", "h c")


@dataclasses.dataclass
class Node:
    word: str
    children: list

    def height(self):
        return 1 + max([child.height() for child in self.children], default=0)


@dataclasses.dataclass
class Scored:
    vector: torch.Tensor
    size: int


def grow(rng, size):
    cut = rng.randint(0, size - 1)
    word = "".join(rng.choices("abc", k=rng.randint(0, 4)))
    return Node(word, [grow(rng, own) for own in (cut, size - 1 - cut) if own])


@pytest.fixture
def trees():
    rng = random.Random(0)
    return matchbox.each([grow(rng, size) for size in (9, 1, 20, 4, 14, 7)])


def report_of(function, *args):
    batched = matchbox.batch(function)
    assert_matches_loop(batched, *args, parameters=[W])
    with matchbox.explain() as report:
        batched(*args)
    return report


def forks(function, *args):
    return sum(loop.forks for loop in report_of(function, *args).loops)


def reasons(function, *args):
    return " ".join(loop.reason for loop in report_of(function, *args).loops)


def spell(word):
    h = W[0].tanh()
    for letter in word:
        h = (h @ W + ord(letter)).sin()
    return h


def by_comprehension(node):
    return sum([by_comprehension(child) @ W for child in node.children], spell(node.word)).tanh()


def by_generator(node):
    return (spell(node.word) + sum(by_generator(child) @ W for child in node.children)).tanh()


def by_map(node):
    return torch.stack([spell(node.word), *map(by_map, node.children)]).mean(0) @ W


def by_loop(node):
    total, count = spell(node.word), 1
    for child in node.children:
        if not child.word:
            continue
        total = total + by_loop(child) @ W
        count += 1
    return total / count


def by_siblings(node):
    if len(node.children) < 2:
        return spell(node.word)
    return (by_siblings(node.children[0]) @ W - by_siblings(node.children[1])).tanh()


def by_statements(node, scale=1.0):
    left = by_statements(node.children[0], scale=0.5) if node.children else W[1]
    right = by_statements(node.children[1], scale=2.0) if len(node.children) > 1 else W[2]
    return (scale * left * right + spell(node.word)).sin()


def with_records(node):
    below = [with_records(child) for child in node.children]
    h = sum([own.h.vector * own.h.size + own.c["c"] for own in below], spell(node.word)).sin()
    return State(Scored(h, 1 + len(below)), {"c": h.cos()})


def to_a_leaf(node):
    if not node.children:
        return W[len(node.word) % 4]
    return torch.stack([to_a_leaf(child) for child in node.children]).sum(0).tanh()


RECURSIONS = [
    by_comprehension,
    by_generator,
    by_map,
    by_loop,
    by_siblings,
    by_statements,
    to_a_leaf,
]


@pytest.mark.parametrize("function", [*RECURSIONS, lambda node: with_records(node).h.vector])
def test_a_recursion_runs_once_for_each_depth(trees, function):
    deepest = max(tree.height() for tree in trees.examples())
    report = report_of(function, trees)
    assert not report.fallbacks
    assert 0 < max(loop.forks for loop in report.loops) < deepest
    assert not any(
        "outlives" in loop.reason or "another name" in loop.reason for loop in report.loops
    )


def test_methods_of_objects_are_entered_together(trees):
    report = report_of(lambda node: node.height(), trees)
    assert not report.splits
    assert report.loops[0].forks


def test_a_sum_and_a_list_wait_for_the_end_of_a_loop(x):
    def tag(x):
        h, loss, scores = x.new_zeros(4), 0, []
        for step in x[0]:
            h = (h @ W + step).tanh()
            if h[0] > 0.9:
                break
            loss += F.cross_entropy(h @ W, step.argmax())
            scores.append((h @ W).softmax(0))
        return h, loss, scores

    (loop,) = report_of(tag, x).loops
    assert loop.forks == 2
    assert loop.reason == "each step needs h from the one before"


def test_a_chart_forks_where_its_cells_are_independent(x):
    def inside(x):
        n = x.size(1)
        chart = {(i, i + 1): x[0, i] for i in range(n)}
        for size in range(2, n + 1):
            for i in range(n - size + 1):
                splits = [chart[i, k] * chart[k, i + size] for k in range(i + 1, i + size)]
                chart[i, i + size] = (torch.stack(splits).sum(0) @ W).tanh()
        return chart[0, n]

    def neighbours(x):
        table = {0: x[0, 0]}
        for i in range(1, x.size(1)):
            table[i] = (table[i - 1] @ W).tanh()
        return table[x.size(1) - 1]

    def replaced(x):
        table = {i: x[0, i].sin() for i in range(x.size(1))}
        for i in range(1, x.size(1)):
            table[i] = (table[i - 1] @ W).tanh()
        return table[x.size(1) - 1]

    assert forks(inside, x) > 4
    assert not forks(neighbours, x)
    assert "replaces an item" in reasons(replaced, x)


def over_results(x):
    states = [((row @ W).tanh(), row.sum().item(), "a") for row in x[0]]
    return sum((h @ W).sin() * size * len(tag) for h, size, tag in states), states


def over_some_results(x):
    roots = [(row @ W).abs().sqrt() for row in x[0].relu() if row[0] >= 0]
    return torch.stack([(own @ W).sin() if own.sum() > 2 else W[0] * 1 for own in roots])


def finds_a_result(x):
    states = [((row @ W).tanh(), 1) for row in x[0]]
    first = [(own[0] @ W).sin() * (own is states[0]) for own in states]
    rows = [(row @ W).tanh() for row in x[0]]
    return first, [(own @ W).sin() * (own is rows[0]) for own in rows]


def writes_a_result_that_it_handed_on(x):
    rows = [(row @ W) + 1 for row in x[0]]
    pairs = [(own, (own + 1).neg() + 2) for own in rows]
    rows[0].add_(1)
    return pairs


@pytest.mark.parametrize(
    "function", [over_results, over_some_results, finds_a_result, writes_a_result_that_it_handed_on]
)
def test_a_fork_takes_the_results_of_another_as_they_lie(make, function):
    assert forks(function, make((5, 2, 4), 4)) > (function in (over_results, over_some_results))


def test_requires_grad_through_forks(trees):
    def encode(node, leaf):
        below = [encode(child, leaf).tanh() * 2 for child in node.children]
        return sum(below) if below else leaf * 1 if node.word else torch.ones(4, dtype=W.dtype)

    assert forks(lambda tree: encode(tree, W[0]).requires_grad, trees)


def test_a_search_keeps_its_hypotheses_by_example(x):
    def search(x):
        beam = [(0.0, [], x[0, 0])]
        for _ in range(x.size(1)):
            found = []
            for score, tokens, h in beam:
                if tokens and tokens[-1] == 0:
                    found.append((score, tokens, h))
                    continue
                h = (h @ W).tanh()
                gains, choices = h.log_softmax(0).topk(3)
                for gain, choice in zip(gains.tolist(), choices.tolist(), strict=True):
                    found.append((score + gain, [*tokens, choice], h))
            beam = sorted(found, key=lambda own: -own[0] / len(own[1]))[:3]
            if all(tokens[-1] == 0 for _, tokens, _ in beam):
                break
        return torch.tensor(beam[0][1]), beam[0][2]

    assert forks(search, x) > 3


def appends(x):
    seen = []

    def visit(step):
        seen.append(step.sum())
        return step * len(seen)

    return [visit(step) for step in x[0]]


def counts(x):
    calls = 0

    def visit(step):
        nonlocal calls
        calls += 1
        return step * calls

    return [visit(step) for step in x[0]]


def sets_an_attribute(x):
    state = Scored(x[0, 0], 0)

    def visit(step):
        state.vector = (state.vector + step).sin()
        return state.vector * 2

    return [visit(step) for step in x[0]]


def writes_a_tensor(x):
    total = x.new_zeros(4)
    return [total.add_(step).sin().detach() for step in x[0].detach()]


def writes_its_item(x):
    y = x[0].detach().clone()
    return [step.mul_(2).sum() for step in y], y


def advances_an_iterator(x):
    weights = iter([*range(1, x.size(1) + 1)])
    return [step * next(weights) for step in x[0]]


def draws_in_order(x):
    dice = random.Random(x.size(1))
    return [step * dice.random() for step in x[0]]


def draws_from_a_generator(x):
    generator = torch.Generator().manual_seed(x.size(1))
    return [step + torch.rand(4, generator=generator) for step in x[0]]


def reads_its_list_by_another_name(x):
    outputs = []
    same = outputs
    for step in x[0]:
        outputs.append(step.sin() * len(same))
    return outputs


def reads_its_sum_by_another_name(x):
    total = x.new_zeros(4)
    same = total
    for step in x[0].detach():
        total += (step * same.sum()).cos()
    return total


def writes_what_it_has_used(x):
    h, total = x.new_zeros(4), 0
    for step in x[0].detach():
        h += step
        total = total + (h * step).sin()
    return total


def keeps_a_closure(x):
    h, later = x[0, 0], []
    for step in x[0]:
        h = h + step
        later.append(lambda: h.sin())  # noqa: B023
    return [own() for own in later]


def writes_through_a_result(x):
    y = x[0].detach().clone()
    rows = [y[i].view(2, 2) for i in range(len(y))]
    rows[0] += 1
    y *= 2
    return y, rows


def asks_for_identity(x):
    rows = [step.sin() for step in x[0]]
    best = rows[-1]
    return [step * 2 if step is best else -step for step in rows]


def keeps_identity(x):
    rows = [step.sin() for step in x[0]]
    kept = [row for row in rows if row.sum() > 0]
    return [any(row is own for own in kept) for row in rows]


def gives_each_item_its_own_list(x):
    lists = [[step.sum().item(), 1] for step in x[0]]
    lists[0].append(2)
    return lists


def raises_for_its_earliest_item(x):
    def check(step):
        if step[0] > 0.5:
            raise KeyError(round(step[1].item(), 3))
        if step[0] < -0.5:
            raise IndexError(round(step[2].item(), 3))
        return step.sin()

    try:
        return [check(step) for step in x[0]]
    except LookupError as error:
        return type(error).__name__, error.args[0]


def stops_before_a_bad_step(x):
    h, total = x[0, 0], 0
    for i in range(10):
        if i == x.size(1):
            break
        h = h.sin()
        total = total + (x[0, i] * h).sum()
    return total


def adds_floats_in_order(x):
    total = 1e16
    for step in x[0]:
        total += abs(step[0].item()) % 1
    return total - 1e16


ORDERED = [appends, counts, sets_an_attribute, writes_a_tensor, writes_its_item]
ORDERED += [advances_an_iterator, draws_in_order, draws_from_a_generator, keeps_a_closure]
ORDERED += [reads_its_list_by_another_name, reads_its_sum_by_another_name, writes_what_it_has_used]
ORDERED += [writes_through_a_result, asks_for_identity, keeps_identity, adds_floats_in_order]
ORDERED += [gives_each_item_its_own_list, raises_for_its_earliest_item, stops_before_a_bad_step]


@pytest.mark.parametrize("function", ORDERED)
@pytest.mark.parametrize("lengths", [(3, 1, 6, 2, 6, 4), (7, 7), (8,)])
def test_what_depends_on_the_order_has_the_loops_result(make, function, lengths):
    assert_matches_loop(matchbox.batch(function), make(lengths, 4))


def test_an_effect_outside_happens_once_for_each_step(make, capsys):
    @matchbox.batch
    def noisy(x):
        return [print("step") or step.sin() for step in x[0]]

    noisy(make((3, 5), 4))
    assert capsys.readouterr().out == "step\n" * 5


def test_a_batch_norm_pools_one_step_at_a_time(make):
    x, norm = make((5, 5, 5), 4), nn.BatchNorm1d(4, dtype=torch.float64)
    with matchbox.explain() as report:
        matchbox.batch(lambda x: [norm(step[None]) for step in x[0]])(x)
    assert norm.num_batches_tracked == 5
    assert not report.loops[0].forks


def test_each_item_draws_for_itself(make):
    x = make((3, 5, 4), 4)
    function = matchbox.batch(lambda x: torch.stack([torch.rand(()) + 0 * v[0] for v in x[0]]))
    torch.manual_seed(0)
    draws = torch.cat(function(x).examples())
    assert len(draws.unique()) == 12
    torch.manual_seed(0)
    assert torch.equal(torch.cat(function(x).examples()), draws)


def test_items_that_are_not_used_add_nothing_to_a_gradient(x):
    def roots(x):
        found = [(step @ W).sqrt() for step in x[0]]
        sound = [own for own in found if not own.isnan().any()]
        return sum(sound, x[0, 0])

    assert forks(roots, x)


def test_strides_of_a_result_are_the_loops(x):
    def turned(x):
        found = [(step[:, None] * step).T for step in x[0]]
        flat = found[-1].reshape(-1)
        flat += 1
        return found[-1], found[0].is_contiguous()

    assert forks(turned, x)


def test_a_leaf_that_a_recursion_hands_up_cannot_be_written_to(trees, x):
    def pick(node, y):
        below = [pick(child, y) for child in node.children]
        if node.word == "write" or not below:
            return y[0]
        return below[0] + 1

    @matchbox.batch
    def write(node, x):
        y = x[0].detach().clone()
        below = [pick(child, y) for child in node.children]
        y += 1
        return below

    try:
        assert_matches_loop(write, trees, x)
    except BatchError as error:
        assert "in place" in str(error)


def test_without_gradients_a_fork_takes_a_few_steps_at_a_time(make):
    x = make((300, 280, 7), 4)
    with torch.no_grad(), matchbox.explain() as report:
        result = matchbox.batch(lambda x: torch.stack([(v @ W).sin() for v in x[0]]))(x)
    assert report.loops[0].forks > 1
    torch.testing.assert_close(result.examples(), [(own[0] @ W).sin() for own in x.examples()])


def test_the_report_names_lines_reasons_and_pythons_share(x):
    def run(x):
        h = x[0, 0]
        for step in x[0]:
            h = [torch.sin, torch.cos][int(step[0] > 0)](h)
        return h

    report = report_of(run, x)
    (loop,), (split, *_) = report.loops, report.splits
    assert (loop.steps, loop.examples) == (6, 22)
    assert f"{loop.where}: the loop ran 6 steps in lockstep, with 3.7 examples" in str(report)
    assert int(split.where.rpartition(":")[2]) == int(loop.where.rpartition(":")[2]) + 1
    assert 0 < report.python_share < 1


def test_a_result_has_the_gradient_that_passes_it_by(x):
    def forked(x):
        states, total = [], 0
        for step in x[0]:
            h = (step @ W).tanh()
            states.append(h)
            total = total + h.square().sum()
        return torch.autograd.grad(total + torch.stack(states).sin().sum(), [states[0], states[-1]])

    def merged(x):
        h, total = x[0, 0] @ W, 0
        for step in x[0]:
            h = (h @ W + step).tanh()
            total = total + (h @ W).square().sum()
        return torch.autograd.grad(total, h, create_graph=True)

    assert forks(forked, x)
    assert forks(merged, x)


def test_a_hook_sees_a_whole_gradient_or_is_refused(x):
    def states(x):
        found = [(step @ W).tanh() for step in x[0]]
        return torch.stack(found).sum(), found[0]

    def watched(x):
        found = [(step @ W).tanh() for step in x[0]]
        total = torch.stack(found).sum()
        found[0].register_hook(lambda gradient: 2 * gradient)
        return total

    assert_matches_loop(matchbox.batch(watched), x, parameters=[W])
    with pytest.raises(BatchError, match="only a part of its gradient"):
        matchbox.batch(states)(x)[1].retain_grad()


def with_flags(x):
    found = [step @ W if step[0] > 0 else step.detach() * 2 for step in x[0]]
    return [own.requires_grad for own in found]


def with_plain_lists(x):
    found = [(torch.zeros(2).tolist(), torch.zeros(2).numpy(), step.sin()) for step in x[0]]
    found[0][0][0] = found[0][1][0] = 7
    return [float(own[0][0] + own[1][0]) for own in found]


def with_keys_that_differ(x):
    table = {}
    for step in x[0]:
        table["abcd"[step.argmax()]] = step @ W
    return table


def with_an_input_handed_up(x):
    def descend(y, depth):
        if depth == 0 or y.sum() > 0.5:
            return y
        left, right = descend(y.sin(), depth - 1), descend(y, depth - 1)
        return right if left.sum() > 0 else left * 2

    y = x[0, 0].detach().clone()
    found = descend(y, 3)
    y += 1
    return found, found is y


def ending_by_an_error(x):
    i, total = 0, 0
    try:
        while i != -1:
            total += x[0, i].sum() * 2
            i = i * 1 + 2
    except IndexError:
        return i


def with_a_hash(x):
    def digest(word):
        state = hashlib.sha256()
        state.update(word.encode())
        return state.hexdigest()

    return digest("abcd"[x[0, 0].argmax()])


@pytest.mark.parametrize(
    "function",
    [
        with_flags,
        with_plain_lists,
        with_keys_that_differ,
        with_an_input_handed_up,
        ending_by_an_error,
        with_a_hash,
    ],
)
def test_what_leaves_a_fork_is_what_the_loop_has(x, function):
    assert_matches_loop(matchbox.batch(function), x, parameters=[W])


def test_one_opaque_object_takes_no_differing_values():
    @matchbox.batch
    def digest(word):
        state = hashlib.sha256()
        state.update(word.encode())
        return state.hexdigest()

    with pytest.raises(BatchError, match="made one HASH together"):
        digest(matchbox.each(["a", "b"]))


def test_a_recursion_that_a_cache_or_a_test_cuts_short_ends():
    def fibonacci(n, known):
        if n not in known:
            known[n] = n if n < 2 else fibonacci(n - 1, known) + fibonacci(n - 2, known)
        return known[n]

    def remembered(n, known):
        return known[n] if n in known else known.setdefault(n, paths(n, known))

    def paths(n, known):
        return sum(remembered(own, known) for own in range(max(n - 3, 0), n)) or 1

    def splits(text):
        return not text or any(
            text.startswith(w) and splits(text[len(w) :]) for w in words[text[0]]
        )

    words = {"a": ["a", "aa", "aaa"], "b": ["b", "bb"]}
    assert_matches_loop(matchbox.batch(lambda n: fibonacci(n, {})), matchbox.each([40, 35]))
    assert_matches_loop(matchbox.batch(lambda n: paths(n, {})), matchbox.each([26, 24]))
    assert_matches_loop(matchbox.batch(splits), matchbox.each(["a" * 45, "b" * 40]))


def test_a_first_look_in_inference_mode_keeps_the_gradient(x):
    def look(x):
        found = [(step @ W).sin() for step in x[0]]
        with torch.inference_mode():
            seen = found[0].sum().item()
        return found[0] * seen

    assert forks(look, x)


def test_each_object_lists_its_own_attributes(trees):
    def listed(node):
        return vars(node)["word"], node.__dict__["word"], "word" in dir(node), sorted(vars(node))

    report_of(lambda tree: [listed(node) for node in [tree, *tree.children]], trees)
