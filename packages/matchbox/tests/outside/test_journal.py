"""State that outlives a call: on a module, in a global, or in another object."""

import copy
import types
from collections import deque

import pytest
import torch
from torch import nn

import matchbox
from matchbox import BatchError, MaskedBatch
from matchbox.testing import assert_matches_loop
from matchbox.values.base import differs

LENGTHS = [(3, 5, 9), (4, 7), (2, 2), 6, (12, 1, 6), (1, 8, 6), 2, (3,)]
CARRIED = r"test_journal.py:\d+: .* is read, and then left with a value for each example"
TOTAL = LAST = TABLE = None


@pytest.fixture(params=[matchbox.batch, lambda module: module], ids=["decorated", "bare"])
def decorate(request):
    return request.param


class Stateful(nn.Module):
    def __init__(self, step, **attributes):
        super().__init__()
        self.step = step
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, x):
        return self.step(self, x)


def waves(length):
    return torch.arange(length).sin()[:, None]


def longest_so_far(self, x):
    if x.size(1) > len(self.table):
        self.table = waves(x.size(1))
    return x + self.table[: x.size(1)]


def with_its_length(self, x):
    if x.size(1) > self.length:
        self.length = x.size(1)
        self.register_buffer("cos", waves(self.length).cos(), persistent=False)
    return x * self.cos[: x.size(1)]


def exact_length(self, x):
    if self.table is None or self.table.size(0) != x.size(1):
        self.table = waves(x.size(1)) / x.size(1)
    return x + self.table


def made_when_missing(self, x):
    if not hasattr(self, "pair") or len(self.pair[0]) < x.size(1):
        self.pair = waves(x.size(1)), waves(x.size(1)) * 2
    return x * self.pair[1][: x.size(1)]


def grown(self, x):
    while len(self.table) < x.size(1):
        self.table = torch.cat([self.table, waves(2 * len(self.table))[len(self.table) :]])
    return x + self.table[: x.size(1)]


def doubled(self, x):
    while self.length < x.size(1):
        self.length *= 2
        self.table = waves(self.length)
    return x + self.table[: x.size(1)]


def in_blocks(self, x):
    while self.length < x.size(1):
        self.length += 2
        self.table = waves(self.length)
    return x + self.table[: x.size(1)]


def by_length(self, x):
    if x.size(1) not in self.cache:
        self.cache[x.size(1)] = waves(x.size(1)) / x.size(1)
    return x + self.cache[x.size(1)]


def by_get(self, x):
    table = self.cache.get((x.size(1), x.dtype))
    if table is None:
        table = self.cache[x.size(1), x.dtype] = waves(x.size(1)) / x.size(1)
    return x + table


def by_setdefault(self, x):
    return x + self.cache.setdefault(x.size(1), waves(x.size(1)) / x.size(1))


def by_key_error(self, x):
    try:
        table = self.cache[x.size(1)]
    except KeyError:
        table = self.cache[x.size(1)] = waves(x.size(1)) / x.size(1)
    return x + table


def by_device(self, x):
    if x.device not in self.cache or len(self.cache[x.device]) < x.size(1):
        self.cache[x.device] = waves(x.size(1))
    return x + self.cache[x.device][: x.size(1)]


def in_a_lazy_dict(self, x):
    if self.cache is None:
        self.cache = {}
    return by_length(self, x)


def filled_in_place(self, x):
    self.scale.copy_(torch.where(x.new_tensor(x.size(1)) > 4, 2.0, 3.0))
    return x * self.scale


CACHES = {
    longest_so_far: lambda: {"table": waves(0)},
    with_its_length: lambda: {"length": 0},
    exact_length: lambda: {"table": None},
    made_when_missing: dict,
    grown: lambda: {"table": nn.Buffer(waves(2))},
    doubled: lambda: {"length": 1, "table": waves(1)},
    in_blocks: lambda: {"length": 1, "table": waves(1)},
    by_length: lambda: {"cache": {}},
    by_get: lambda: {"cache": {}},
    by_setdefault: lambda: {"cache": {}},
    by_key_error: lambda: {"cache": {}},
    by_device: lambda: {"cache": {}},
    in_a_lazy_dict: lambda: {"cache": None},
    filled_in_place: lambda: {"scale": nn.Buffer(torch.ones(4, dtype=torch.float64))},
}


def in_branches(model, x):
    if x.sum() > 0:
        return model(x)
    return model(model(x)[:, 1:]) if x.size(1) > 1 else x


def assert_as_fresh_copies(model, run, inputs, written=None):
    unused = copy.deepcopy(model)
    for x in inputs:
        given, result = x, run(model, x)
        if isinstance(x, MaskedBatch):
            given, result = x.examples(), result.examples()
        else:
            given, result = [x], [result]
        torch.testing.assert_close(
            result, [(written or run)(copy.deepcopy(unused), e) for e in given]
        )
        assert not differs([vars(own) for own in model.modules()])


@pytest.mark.parametrize("run", [lambda model, x: model(x), in_branches], ids=["all", "branches"])
@pytest.mark.parametrize("step", CACHES, ids=lambda step: step.__name__)
def test_a_table_cached_by_length_serves_any_inputs(make, step, run):
    inputs = [make(n, 4) if type(n) is tuple else make((n,), 4).examples()[0] for n in LENGTHS]
    assert_as_fresh_copies(Stateful(step, **CACHES[step]()), matchbox.batch(run), inputs)


def test_a_table_of_an_undecorated_module(make):
    class Positions(nn.Module):
        length = 0

        def forward(self, x):
            if x.size(1) > self.length:
                self.extend(x.size(1))
            return x + self.table[: x.size(1)]

        def extend(self, length):
            self.length = length
            self.register_buffer("table", waves(length))

    inputs = [make(n, 4) for n in [(3, 5, 9), (4, 7), (1, 2, 3)]]
    assert_as_fresh_copies(Positions(), lambda model, x: model(x), inputs)


def test_one_cache_serves_two_batches_in_one_call(make):
    class Both(nn.Module):
        def forward(self, a, b):
            return self.encode(a).batch_sum(), self.encode(b).batch_sum()

    model, a, b = Both(), make((3, 5), 4), make((2, 7, 4), 4)
    model.encode = matchbox.batch(Stateful(longest_so_far, table=waves(0)))
    expected = [sum((e + waves(e.size(1))).sum() for e in x.examples()) for x in (a, b)]
    torch.testing.assert_close(list(model(a, b)), expected)


def cleared_first(self, x):
    if self.table is not None and self.table.shape[0] == x.size(1):
        return x + self.table
    self.table = None
    self.table = waves(x.size(1))
    return x + self.table


@pytest.mark.parametrize("step", [cleared_first, by_device])
def test_more_tables_of_undecorated_modules(make, step):
    inputs = [make(n, 4) for n in [(3, 5, 9), (4, 7), (1, 2, 3)]]
    assert_as_fresh_copies(Stateful(step, table=None, cache={}), lambda model, x: model(x), inputs)


def test_a_table_in_a_global(make):
    global TABLE

    @matchbox.batch
    def add(x):
        global TABLE
        if TABLE is None or len(TABLE) != x.size(1):
            TABLE = waves(x.size(1)) / x.size(1)
        return x + TABLE

    TABLE = waves(3) / 3
    for x in make((3, 5, 2), 4), make((4, 3), 4):
        expected = [e + waves(e.size(1)) / e.size(1) for e in x.examples()]
        torch.testing.assert_close(add(x).examples(), expected)
        assert type(TABLE) is torch.Tensor


def test_a_table_leaves_the_other_writes_of_its_owner(make):
    def step(self, x, scale):
        self.eval()
        self.steps = min(self.steps + 1, 100)
        self.scale = scale
        if self.weight is None:
            self.weight = nn.Parameter(torch.ones(4))
        return longest_so_far(self, x) * self.weight

    model = Stateful(None, table=waves(0), steps=0, scale=None, weight=None)
    for scale in 5, 5, 7:
        matchbox.batch(step)(model, make((3, 5), 4), scale)
    assert (model.training, model.steps, model.scale) == (False, 3, 7)
    assert list(model.state_dict()) == ["weight"] and not differs(vars(model))


def test_a_table_stays_with_the_plain_value_that_describes_it(make):
    @matchbox.batch
    def add(model, x, scale):
        if len(model.table) < x.size(1) or model.scale != scale:
            model.table, model.scale = waves(x.size(1)) * scale, scale
        return x + model.table[: x.size(1)]

    model = Stateful(None, table=waves(2), scale=1)
    for x in make((3, 5), 4), make((1, 2), 4):
        expected = [e + waves(e.size(1)) * 2 for e in x.examples()]
        torch.testing.assert_close(add(model, x, 2).examples(), expected)


def offset(self, x):
    self.offset = self.offset + x.size(1)
    return longest_so_far(self, x)


def augmented_offset(self, x):
    self.offset += x.size(1)
    return longest_so_far(self, x)


def offset_by_other_names(self, x):
    start = self.offset
    end = start + x.size(1)
    if len(self.table) < end:
        self.table = waves(end)
    self.offset = end % 100
    return x + self.table[start:end]


@pytest.mark.parametrize("step", [offset, augmented_offset, offset_by_other_names])
def test_an_offset_beside_a_table_is_refused(x, decorate, step):
    with pytest.raises(BatchError, match=CARRIED):
        decorate(Stateful(step, offset=0, table=waves(0)))(x)


class Rescaled(nn.Module):
    """Its table follows the longest input, until a short one resets it."""

    def __init__(self):
        super().__init__()
        self.first, self.length = torch.ones(4), 4
        self.register_buffer("table", self.first, persistent=False)

    def forward(self, x, log=None):
        longest = self.length
        if x.size(1) > longest:
            self.table, self.length = torch.ones(4) / x.size(1), x.size(1)
        if x.size(1) < 4 < longest:
            self.table, self.length = self.first, 4
        return x * self.table


def test_a_reset_by_some_examples_reaches_the_others(make):
    inputs = [make((12,), 4).examples()[0], make((3, 5, 2), 4), make((6, 7), 4)]
    assert_as_fresh_copies(Rescaled(), matchbox.batch(lambda model, x: model(x)), inputs)


def test_or_is_refused_if_the_module_cannot_run_again(make):
    model = matchbox.batch(Rescaled())
    model(torch.ones(1, 12, 4))
    with pytest.raises(BatchError, match="Only some examples reset the table"):
        model(make((3, 5), 4), [object()])
    assert model.length == 4


@pytest.mark.parametrize("owner", [nn.Module, types.SimpleNamespace])
def test_what_both_arms_assign_may_be_read(make, owner):
    @matchbox.batch
    def run(x):
        if x.size(1) > 2:
            state.value = x * 2
        else:
            state.value = x * 3
        return state.value

    state = owner()
    for lengths in (3, 1, 5), (2, 4):
        assert_matches_loop(run, make(lengths, 4))


def total(self, x):
    self.total = self.total + x.sum()
    return x


def added(self, x):
    self.total += x.sum().item()
    return x


def tokens(self, x):
    self.total += x.size(1)
    return x


def first_mean(self, x):
    if self.previous is None:
        self.previous = x.mean()
    return x - self.previous


def previous(self, x):
    y = x if self.previous is None else x + self.previous
    self.previous = x.mean(1)
    return y


def histogram(self, x):
    self.bins = 0.9 * self.bins + (torch.arange(8) == x.size(1))
    return x


def longest(self, x):
    self.total = max(self.total, x.size(1))
    return x


def item(self, x):
    self.items["sum"] += x.sum().item()
    return x


def by_label(self, x):
    self.counts[int(x.sum() > 0)] += 1
    return x


def flag(self, x):
    y = x * 2 if self.seen else x
    if x.sum() > 0:
        self.seen = True
    return y


def switched_table(self, x):
    y = x + self.bins[:4]
    if x.sum() > 0:
        if x.size(1) > 2:
            y = y * 2
        self.bins = torch.ones(8)
    return y


def memory(self, x):
    self.queue.append(x.mean())
    return x - torch.stack(list(self.queue)).mean()


def last_item(self, x):
    y = x - self.counts[-1]
    self.counts.append(x.mean())
    return y


def nested(self, x):
    self.other.total += x.sum()
    return x


def correct(self, x):
    if x.sum() > 0:
        self.total += 1
    return x


def state():
    return {
        "total": 0,
        "previous": None,
        "seen": False,
        "bins": torch.zeros(8),
        "items": {"sum": 0.0},
        "counts": [0, 0],
        "queue": deque(maxlen=3),
        "other": types.SimpleNamespace(total=0),
    }


CARRIES = [total, added, tokens, first_mean, previous, histogram, longest, item, by_label, flag]
CARRIES += [switched_table, memory, last_item, nested, correct]


@pytest.mark.parametrize("step", CARRIES, ids=lambda step: step.__name__)
def test_what_one_example_would_hand_to_the_next_is_refused_and_undone(x, step):
    model = matchbox.batch(Stateful(step, **state()))
    with pytest.raises(BatchError, match=CARRIED):
        model(x)
    assert repr({name: getattr(model, name) for name in state()}) == repr(state())


@pytest.mark.parametrize("step", [total, added, tokens, first_mean, previous, histogram])
def test_so_it_is_without_the_decorator(x, step):
    model = Stateful(step, **state())
    for run in model, model.forward:
        with pytest.raises(BatchError, match=CARRIED):
            run(x)
        assert not differs(vars(model))


def test_globals_and_nonlocals(x):
    global TOTAL
    TOTAL = count = 0

    @matchbox.batch
    def into_global(x):
        global TOTAL
        TOTAL += x.sum()

    @matchbox.batch
    def into_nonlocal(x):
        nonlocal count
        count = count + x.size(1)

    with pytest.raises(BatchError, match="The global TOTAL is read"):
        into_global(x)
    with pytest.raises(BatchError, match="This nonlocal variable is read"):
        into_nonlocal(x)
    assert (TOTAL, count) == (0, 0)


def test_a_total_is_refused_in_an_argument_too(x):
    def add(x, meter):
        meter.total += x.sum().item()

    with pytest.raises(BatchError, match=CARRIED):
        matchbox.batch(add)(x, types.SimpleNamespace(total=0.0))


def test_a_statement_with_no_input_runs_once(x):
    def step(self, x):
        self.calls += 1
        if x.sum() > 0 and not self.warned:
            self.warned = True
        if x.size(1) > 2:
            if self.ones is None:
                self.ones = torch.ones(4)
            x = x + self.ones
        return x

    model = matchbox.batch(Stateful(step, calls=0, warned=False, ones=None))
    model(x), model(x)
    assert (model.calls, model.warned, model.ones.tolist()) == (2, True, [1] * 4)
    model.table, model.step = waves(0), lambda self, x: longest_so_far(self, step(self, x))
    model(x), model(x)
    assert model.calls == 4


def save(self, x):
    self.weights = x.softmax(1)
    self.saved.append(self.weights)
    self.length = x.size(1)
    return x * self.weights


def test_what_is_saved_can_be_read_after_each_call(make, decorate):
    model = decorate(Stateful(save, saved=[], weights=torch.zeros(1)))
    for lengths in (3, 5), (2, 4), (1, 2, 3):
        model(x := make(lengths, 4))
        torch.testing.assert_close(model.weights.examples(), [e.softmax(1) for e in x.examples()])
        assert model.saved[-1] is model.weights and model.length.examples() == list(lengths)


def test_what_some_examples_save_is_not_filled_up_from_the_last_batch(make):
    def step(self, x):
        if x.size(1) > 2:
            self.long = x.sum()

    model = matchbox.batch(Stateful(step))
    model(make((3, 1), 4))
    model(make((1, 3), 4))
    with pytest.raises(BatchError, match="missing for example 0"):
        model.long.examples()


@pytest.mark.parametrize(
    "use",
    [
        lambda self, x: x + self.weights.sum(),
        lambda self, x: x * self.length,
        lambda self, x: self.weights,
        lambda self, x: x + self.saved[0].mean(),
    ],
)
def test_what_is_saved_never_reaches_another_batch(make, decorate, use):
    model = decorate(Stateful(save, saved=[]))
    model(make((3, 5), 4))
    model.step = use
    with pytest.raises(BatchError, match="belongs to the examples of an earlier batch"):
        model(make((3, 5), 4))


def test_nor_by_way_of_a_global_or_a_hook(make):
    layer, seen = nn.Tanh(), []
    layer.register_forward_hook(lambda *given: seen.append(given[-1]))

    @matchbox.batch
    def keep(x):
        global LAST
        LAST = layer(x)

    keep(x := make((3, 5), 4))
    for use in (lambda x: x + LAST), (lambda x: x + seen[0]):
        torch.testing.assert_close(matchbox.batch(use)(x).data, (x + x.tanh()).data)
        with pytest.raises(BatchError, match="an earlier batch"):
            matchbox.batch(use)(make((3, 5), 4))


def test_state_that_is_reset_or_passed_along_is_each_examples_own(make, decorate):
    class Cache:
        def __init__(self):
            self.keys, self.seen, self.all = None, 0, []

    class Attend(nn.Module):
        def forward(self, x, cache):
            cache.keys = x if cache.keys is None else torch.cat([cache.keys, x], 1)
            cache.seen += x.size(1)
            cache.all.append(x.sum())
            self.total = 0
            self.total = self.total + cache.keys.sum()
            return self.total / cache.seen + sum(cache.all)

    model, chunks = decorate(Attend()), [make((3, 1), 4), make((2, 5), 4), make((1, 1), 4)]
    cache, caches = Cache(), [Cache(), Cache()]
    for x in chunks:
        expected = list(map(model, x.examples(), caches))
        torch.testing.assert_close(model(x, cache).examples(), expected)


def test_objects_that_the_call_copies_are_its_own(x):
    template = types.SimpleNamespace(total=0)

    @matchbox.batch
    def add(x):
        dropped, returned = copy.copy(template), copy.copy(template)
        dropped.total += x.sum()
        returned.total += dropped.total
        return returned

    torch.testing.assert_close(add(x).total.examples(), [e.sum() for e in x.examples()])


def into_buffer(self, x):
    self.mean = x.mean(1)


def new_buffer(self, x):
    self.register_buffer("other", x.mean(1))


def new_parameter(self, x):
    self.other = nn.Parameter(x.mean(1))


@pytest.mark.parametrize("step", [into_buffer, new_buffer, new_parameter])
def test_a_state_dict_never_holds_examples(x, decorate, step):
    model = decorate(Stateful(step, mean=nn.Buffer(torch.zeros(1, 4))))
    for run in model, model.forward:
        with pytest.raises(BatchError, match=r"test_journal.py:\d+: .*state_dict"):
            run(x)
        torch.testing.assert_close(model.state_dict(), {"mean": torch.zeros(1, 4)})


def test_nor_does_its_extra_state(x, decorate):
    class Extra(Stateful):
        def get_extra_state(self):
            return {"mean": self.mean}

    model = decorate(Extra(into_buffer, mean=None))
    with pytest.raises(BatchError, match="state_dict"):
        model(x)
    assert model.state_dict() == {"_extra_state": {"mean": None}}


def test_a_buffer_that_is_not_persistent_may_hold_examples(x, decorate):
    model = decorate(Stateful(into_buffer, mean=nn.Buffer(torch.zeros(1), persistent=False)))
    model(x)
    torch.testing.assert_close(model.mean.data, x.mean(1).data)


def test_an_error_leaves_no_table_behind(x):
    def fail(self, x):
        longest_so_far(self, filled_in_place(self, x))
        raise KeyError

    model = matchbox.batch(Stateful(fail, table=waves(0), scale=(scale := torch.ones(4))))
    with pytest.raises(KeyError):
        model(x)
    assert len(model.table) == 0 and model.scale is scale and scale.tolist() == [1] * 4


@pytest.mark.parametrize("name", ["Accuracy", "AUROC"])
def test_a_metric_is_refused_under_the_decorator(name):
    torchmetrics = pytest.importorskip("torchmetrics")
    scores = MaskedBatch.fromlist([torch.rand(1, n) for n in (3, 5)])
    labels = MaskedBatch.fromlist([torch.arange(n)[None] % 2 for n in (3, 5)])
    metric = getattr(torchmetrics, name)("binary")
    with pytest.raises(BatchError):
        matchbox.batch(metric.update)(scores, labels), metric.compute()
