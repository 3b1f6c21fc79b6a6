"""Lists, iterators, dicts, sets, attributes and text that differ between examples."""

import bisect
import collections
import copy
import functools
import heapq
import itertools
import math
import operator
from collections import Counter, OrderedDict, defaultdict, deque
from dataclasses import dataclass, field
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import matchbox
from matchbox import BatchError
from matchbox.testing import assert_matches_loop

PROGRAMS = []


def program(function):
    PROGRAMS.append(function)
    return function


def ids(x):
    return [int(step.argmax()) for step in x.unbind(1)]


@program
def sorting(x):
    steps, numbers = list(x.unbind(1)), ids(x)
    steps.sort(key=lambda step: step.sum(), reverse=x.size(1) > 3)
    pairs = sorted(zip(numbers, steps, strict=True), key=operator.itemgetter(0), reverse=True)
    scored = sorted((step.sum(), [i], step) for i, step in enumerate(steps))
    words = sorted(["pear", "fig", "apple"], key=lambda word: len(word) % (x.size(1) + 1))
    return torch.stack(steps), pairs, scored[:2], sorted(numbers), words


@program
def extremes(x):
    kept = [step for step in x.unbind(1) if step.sum() > 0]
    best = max(kept, key=lambda step: step[0, 0] if step[0, 1] > 0 else -step[0, 0], default=None)
    tied = min(x.float().sum().clamp(0.1, 0.1), 0.1)  # Equal only once 0.1 is rounded.
    top = heapq.nlargest(2, kept, key=torch.sum)
    return best, min(ids(x), default=-1), max(x.size(1), 2.5), max(x.sum(), x.mean()), tied, top


@program
def searching(x):
    items, steps = ids(x), x.unbind(1)
    where = items.index(2) if 2 in items else None
    tensors = [step.argmax() for step in steps]
    same = items == [1], items != items[::-1], items < [2, 1], items == [1], tuple(items) == (1,)
    return (
        where,
        items.count(1),
        same,
        1 in tensors,
        x.size(1) in [1, 6],
        (3, 1, 6).count(len(items)),
    )


@program
def editing(x):
    items = alias = ids(x)
    if 1 in items:
        items.remove(1)
    items[1:2] = [7] * x.size(1)
    del items[-1]
    items.insert(x.size(1) // 2, 9)
    del items[::3]
    items *= 2
    doubled = 2 * items + [0] * len(items)
    if x.sum() > 0:
        items.clear()
    return alias, doubled, [1, 2, 3][: x.size(1)]


@program
def stars(x):
    first, *rest = x.unbind(1)
    (a, *b), *_, c = ids(x), 1, (*rest, first)
    if rest:
        b.append(5)
    numbers, steps = zip(*[(i, step) for i, step in enumerate(c)], strict=True)
    heads = [(head, tail) for head, *tail in (ids(x), [1, 2])]
    return first, rest, a, b, max(0, *ids(x)), numbers, torch.cat(steps), {*ids(x), 9}, heads


@program
def unpacking_raises_for_some(x):
    try:
        a, b = x.unbind(1)
    except ValueError:
        a, b = (step * 2 for step in (x[:, 0], x[:, -1]))
    return a, b


@program
def arithmetic(x):
    n, items = x.size(1), ids(x)
    simple = divmod(n, 4), divmod(9, n), round(n / 3, 1), pow(n, 2, 5), abs(2 - n), 7 % n
    whole = math.fsum(i / 3 for i in items), math.prod(items, start=2), math.hypot(*items)
    more = math.isclose(n, 3, abs_tol=n / 4), math.comb(6, n), math.dist(items, items[::-1])
    return simple, whole, more, math.trunc(n / 2)


@program
def callbacks(x):
    kept = filter(lambda step: step.sum() > 0, x.unbind(1))
    signed = list(map(lambda step, i: step if i % 2 else -step, kept, ids(x)))
    larger = functools.reduce(lambda a, b: a if a.sum() > b.sum() else b, x.unbind(1))
    return signed, larger, list(filter(None, ids(x))), "-".join(map(str, ids(x)))


@program
def tools(x):
    steps, items = x.unbind(1), ids(x)
    return [
        list(itertools.accumulate(steps)),
        [a - b for a, b in itertools.pairwise(steps)],
        list(itertools.chain(items, [7], steps)),
        list(itertools.chain.from_iterable([i] * i for i in items)),
        list(itertools.islice(itertools.count(), x.size(1))),
        list(itertools.takewhile(lambda step: step.sum() > -1, steps)),
        [(key, len(list(group))) for key, group in itertools.groupby(items)],
        list(itertools.zip_longest(items, range(2))),
        list(itertools.combinations(items[:3], 2)),
        list(zip(itertools.cycle("ab"), items, strict=False)),
    ]


@program
def a_heap(x):
    heap, ordered = [], []
    for i, step in enumerate(x.unbind(1)):
        heapq.heappush(heap, (step.sum().item(), i, step))
        bisect.insort(ordered, int(step.argmax()))
        if len(heap) > 2:
            heapq.heappop(heap)
    return heap, ordered, bisect.bisect(ordered, 1)


@program
def generators_stop_early(x):
    n, seen = x.size(1), []

    def note(i):
        seen.append(i)
        return x[0, i, 0] > 0

    found = any(i == n - 1 or note(i) for i in range(99))  # A later step would raise.
    first = next((step for step in x.unbind(1) if step.sum() > 0), None)
    return found, seen, first, all(step.sum() > -1 for step in x.unbind(1))


@program
def generators_are_stored(x):
    scale = 1
    items = (step * scale * j for step in x.unbind(1) for j in range(int(step.argmax())) if j != 1)
    head = next(items, None) if x.sum() > 0 else None
    scale, taken = x.size(1), []
    for i, item in enumerate(items, x.size(1)):
        taken.append(item + i)
        if item.sum() > 0:
            break
    return head, taken, list(items), list(items), torch.stack(tuple(s * 2 for s in x.unbind(1)))


@program
def iterators(x):
    numbers, pairs = iter(range(9)), zip(ids(x), x.unbind(1), strict=True)
    if x.size(1) > 2:
        next(numbers)
        next(pairs)
    for n in numbers:
        if n >= x.size(1):
            break
    try:
        item = next(pairs), next(pairs)
    except StopIteration:
        item = None
    return next(numbers), item, list(pairs)


@program
def an_ordinary_iterator_is_read_at_different_speeds(x):
    pairs = zip(range(9), range(9), strict=True)
    head = list(zip(ids(x), pairs, strict=False))
    return head, next(pairs), list(itertools.islice(pairs, x.size(1) % 3)), list(pairs)


@program
def a_loop_sees_writes_ahead(x):
    items, queue, seen = [1, 2, 3], deque([1, 2]), []
    for item, queued in zip(reversed(items), queue, strict=False):
        if x.size(1) > 2:
            items[1] = queue[1] = x.size(1)
        seen.append((item, queued))
    return seen, queue.count(3), range(x.size(1))[1:], [f() for f in (lambda: i for i in "ab")]  # noqa: B023


@program
def views_read_from_different_positions(x):
    table = {"a": 1, "b": 2, "c": 3}
    readers = iter(table.values()), iter(table.items()), iter(deque([4, 5, 6]))
    if x.size(1) > 2:
        for reader in readers:
            next(reader)
    return [list(reader) for reader in readers]


def runs(x):
    run = []
    for step in x.unbind(1):
        run.append(step)
        if step.sum() > 0:
            yield torch.cat(run)
            run = []
    yield from run


@program
def a_generator_function(x):
    return [run.sum() for run in runs(x)], next(runs(x))


@program
def errors_in_comprehensions(x):
    results = []
    for make in (
        lambda: [6 // i for i in ids(x) if 1 / (i - 3)],
        lambda: {j for i in ids(x) for j in range(3 // i)},
        lambda: list(zip(ids(x), range(3), strict=True)),
        lambda: max(i for i in ids(x) if i > 2),
        lambda: any(1 / i > 0.9 for i in ids(x)),
        lambda: sorted(ids(x), key=lambda i: 1 / i),
    ):
        try:
            results.append(make())
        except (ZeroDivisionError, ValueError) as error:
            results.append(type(error).__name__)
    return results


@program
def dicts(x):
    table = alias = {"start": x.sum()}
    for i, step in zip(ids(x), x.unbind(1), strict=True):
        if i in table:
            table[i] = table[i] + step
        elif i == 3:
            table.pop("start", None)
            table.update({"three": step}, size=len(table))
        else:
            table.setdefault(i, step)
    table.pop(0, None)
    merged = {**table, x.size(1): None} | {"last": 1}
    return list(alias.items()), list(merged), table.get(1, "none"), bool(table), dict(table)


@program
def one_dict_or_another(x):
    mine, other = {}, {"a": 1}
    if x.size(1) > 1:
        mine = {i: x.size(1) for i in ids(x)}
    return mine if x.size(1) < 6 else other, str([x.shape])


@program
def counting(x):
    counts, groups, fixed = defaultdict(int), defaultdict(list), dict.fromkeys(range(4), 0)
    for step in x.unbind(1):
        counts[int(step.argmax()), bool(step.sum() > 0)] += 1
        groups[int(step.argmin())].append(step)
        fixed[int(step.argmax())] += 1
    counter = Counter(ids(x))
    counter[x.size(1)] += 2
    counter.update(i + 1 for i in ids(x))
    sums = {key: torch.cat(steps).sum() for key, steps in groups.items()}
    return counts, sums, max(fixed, key=fixed.get), counter.most_common(2), sum(counter.values())


@program
def sets_and_queues(x):
    seen, window, recent = set(), deque(maxlen=2), OrderedDict(a=1)
    for i, step in zip(ids(x), x.unbind(1), strict=True):
        if i not in seen:
            seen.add(i)
            window.append(step)
        elif window:
            window.popleft()
        recent[i] = step
        recent.move_to_end("a", last=i > 1)
    seen -= {3}
    twice = {1}
    if seen:
        twice ^= twice
    window.append((twice, recent.keys() & seen, copy.deepcopy(seen)))
    window.append(frozenset({0, 1}) - seen)
    both = {0, 1} & seen, seen | {8}, seen <= {0, 1}, frozenset(seen), {i % 2 for i in ids(x)}
    return seen, sorted(seen), both, list(window), len(window), list(reversed(recent))


@program
def nested_containers(x):
    state = {"log": [], "by": {}}
    keys, before = state["by"].keys(), copy.copy(state)
    for i in ids(x):
        state["by"].setdefault(i % 2, set()).add(i)
        if i > 1:
            state["log"] += [{"i": i}]
            state["log"][0]["last"] = i
    return (
        state,
        before["log"],
        1 in keys,
        len(keys),
        isinstance(state["by"], dict),
        type(keys) is set,
    )


@dataclass
class Result:
    total: object = None
    parts: list = field(default_factory=list)


@program
def attributes(x):
    box, result = SimpleNamespace(gone=1), Result()
    for step in x.unbind(1):
        if step.sum() > 0:
            box.first = box.first if hasattr(box, "first") else step
            result.parts.append(step)
    if x.size(1) > 2:
        del box.gone
        setattr(box, f"n{x.size(1)}", 1)
    try:
        first = box.first
    except AttributeError:
        first = None
    return (
        first is None,
        getattr(box, "first", None),
        hasattr(box, "gone"),
        hasattr(box, "n6"),
        result.parts,
    )


@program
def text(x):
    n, total = x.size(1), x.detach().sum()
    name = "long" if n > 2 else None
    formatted = f"{n:0{n}d} {total:.2f} {name!r} {name} {ids(x)} {x.shape} {x.argmax()}"
    old = "%d/%s" % (n, name), "{} {a}".format(n, a=ids(x))  # noqa: UP031, UP032
    return formatted, old, str(ids(x)), repr({n: name}), format(n / 3, ".1f"), str(Result(n))


@program
def messages(x):
    try:
        assert x.size(1) != 2, f"short: {ids(x)}"
        if x.size(1) > 2:
            raise ValueError(f"length {x.size(1)}") from None
    except (AssertionError, ValueError) as error:
        return f"{type(error).__name__}: {error}".splitlines()[0]  # pytest adds lines.


class Bag:
    def __init__(self, items):
        self.items = items

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        return self.items[index] if index < len(self) else None

    def __contains__(self, item):
        return any(item == own for own in self.items)

    def __iter__(self):
        return (item for item in self.items if item)

    def __lt__(self, other):
        return len(self) < len(other)


@program
def special_methods(x):
    bag = Bag([i for i in ids(x) if i < 3])
    total = 0
    for item in bag:
        total += item
    return len(bag), bag[1], 2 in bag, not bag, total, bag < Bag([1, 2]), list(bag)


@pytest.mark.parametrize("function", PROGRAMS)
def test_matches_the_loop(make, function):
    for lengths in [(3, 1, 6, 2, 6, 4), (3, 3), (2,)]:
        assert_matches_loop(matchbox.batch(function), make(lengths, 4))


def test_choosing_a_module_by_name_or_position(x):
    layers = nn.ModuleDict({name: nn.Linear(4, 2).double() for name in ("a", "b")})

    @matchbox.batch
    def route(x):
        index = (x.sum() > 0).long()
        name = "ab"[index]
        return layers[name](x), getattr(layers, name)(x), list(layers.values())[index](x)

    assert_matches_loop(route, x, parameters=layers.parameters(), strict=True)


def test_a_recursion_over_each_examples_tree_is_batched(x):
    layer, calls = nn.Linear(4, 4).double(), []
    layer.register_forward_hook(
        lambda *_: calls.append(1) if matchbox.state.lanes.ACTIVE.get() else None
    )

    @matchbox.batch
    def encode(tree, x):
        if isinstance(tree, int):
            return x[:, tree]
        return layer(sum(encode(child, x) for child in tree))

    trees = [[0, [1, 2]], 0, [[5, 4], [3, [2, 1]]], [1, 0], [0, [1, 2, 3]], [[0], 3]]
    assert_matches_loop(encode, matchbox.each(trees), x, parameters=layer.parameters())
    assert len(calls) == 4  # One for each place where some tree has a node. The loop makes 11.


@pytest.mark.parametrize(
    "values", [[1, 2], [1, 1], ["a", None], [(1, "a"), (2, "b")], [{}, {1: 2}]]
)
def test_each_gives_back_its_values(values):
    assert matchbox.each(values).examples() == values
    assert_matches_loop(matchbox.batch(lambda value: (value, repr(value))), matchbox.each(values))


def test_results_hold_ordinary_containers(x):
    @matchbox.batch
    def build(x):
        shared = [{1}, deque([x.size(1)])]
        own = Result(x.size(1), ids(x)) if x.size(1) > 2 else None
        return Result(shared, [defaultdict(list)]), shared, own

    result, shared, own = build(x)
    assert result.total is shared
    kinds = [type(value) for value in (shared, *shared, *result.parts)]
    assert kinds == [list, set, deque, collections.defaultdict]
    assert own.examples() == [build(example)[2] for example in x.examples()]


def test_an_error_has_its_examples_message(x):
    @matchbox.batch
    def check(x):
        if x.size(1) > 3:
            raise ValueError(f"length {x.size(1)}")

    with pytest.raises(ValueError, match=r"^length 6\b"):
        check(x)


def test_a_stack_is_not_walked_at_each_step(x, monkeypatch):
    @matchbox.batch
    def run(x):
        stack = [0, 1]
        for i in range(50):
            if (i + x.size(1)) % 3:
                stack.append(stack[-1] + stack[-2] + len(stack))
            elif len(stack) > 2:
                stack.pop()
        return stack[-1]

    monkeypatch.setattr("matchbox.values.lists.regroup", None)
    assert_matches_loop(run, x)


def test_a_generator_with_side_effects_is_not_repeated(x):
    log = []

    def start():
        log.append("started")

    def steps(x):
        start()
        yield from x.unbind(1)

    with pytest.raises(BatchError, match=r"test_containers.py:\d+"):
        matchbox.batch(lambda x: list(steps(x)))(x)
    assert log == ["started"]


def test_only_all_examples_can_send_to_a_generator(x):
    def totals():
        total = 0
        while True:
            total += yield total

    @matchbox.batch
    def run(x, limit):
        running = totals()
        next(running)
        if x.size(1) > limit:
            running.send(2)
        return running.send(x.size(1))

    assert_matches_loop(run, x, 0)
    with pytest.raises(BatchError, match="Only some examples send"):
        run(x, 2)


def test_some_examples_add_a_key_to_their_own_user_dict(x):
    @matchbox.batch
    def run(x):
        found = collections.UserDict()
        if x.size(1) > 2:
            found["long"] = x.sum()
        else:
            found["short"] = x.mean()
        found["size"] = len(found)
        return found["size"], found["long"] if x.size(1) > 2 else found["short"], "long" in found

    assert_matches_loop(run, x)
