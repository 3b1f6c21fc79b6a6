"""What constructors, managers and ordinary Python change in a branch stays with its examples."""

import contextlib
import functools
import types

import numpy as np
import pytest
import torch
from torch import nn

import matchbox
from matchbox import BatchError
from matchbox.testing import assert_matches_loop

SCALE = 1


def long(x):
    return x.size(1) > 2


def sourceless(text, **names):
    scope = {"torch": torch, **names}
    exec(text, scope)
    return scope["f"]


class Slotted:
    __slots__ = ("scale",)


class Table(dict):
    pass


class Settings:
    level = 1

    def __init__(self):
        self.items, self.table = [1, 1], Table()
        self.inner, self.slotted = types.SimpleNamespace(), Slotted()
        self.reset()

    def reset(self):
        global SCALE
        self.scale = self.items[0] = self.table["scale"] = self.inner.scale = 1
        self.slotted.scale = Settings.level = SCALE = 1

    def change(self):
        global SCALE
        self.scale = 2
        self.inner.scale += 2
        self.slotted.scale = 4
        self.items[0] = 5
        self.table["scale"] = "six"
        Settings.level = 7
        SCALE = 8

    def read(self):
        nested = self.inner.scale, self.slotted.scale, self.items[0], self.table["scale"]
        return self.scale, nested, Settings.level, SCALE

    __enter__ = __neg__ = __abs__ = change

    def __exit__(self, *error):
        pass

    def __mul__(self, other):
        self.change()

    __radd__ = __gt__ = __mul__
    changed = property(change, __mul__)


class Changer:
    def __init__(self, settings):
        settings.change()


class Descriptor:
    def __init__(self, on_get):
        self.on_get = on_get

    def __get__(self, instance, owner):
        return self if instance is None else self.on_get and instance.change()

    def __set__(self, instance, value):
        instance.change()


Settings.described, Settings.assigned = Descriptor(True), Descriptor(False)


@contextlib.contextmanager
def changing(settings):
    yield
    settings.change()


def by_a_manager(settings, x):
    with settings:
        pass


def by_a_generator_as_a_manager(settings, x):
    with changing(settings):
        pass


def by_a_generator(settings, x):
    def steps():
        settings.change()
        yield

    list(steps())


class Setter:
    def __init__(self, settings, x):
        settings.changed = 1


def by_a_descriptor(settings, x):
    settings.assigned = 1


def by_an_augmented_operator(settings, x):
    settings *= 2


class Hooked(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_forward_hook(lambda module, args, out: args[0].change())

    def forward(self, settings):
        return 0


HOOKED = Hooked()
CHANGES = {
    "manager": by_a_manager,
    "generator as a manager": by_a_generator_as_a_manager,
    "generator": by_a_generator,
    "setter": Setter,
    "descriptor set": by_a_descriptor,
    "descriptor get": lambda settings, x: settings.described,
    "getter": lambda settings, x: settings.changed,
    "constructor": lambda settings, x: Changer(settings) and None,
    "operator": lambda settings, x: settings * 2,
    "reflected": lambda settings, x: 2 + settings,
    "augmented": by_an_augmented_operator,
    "unary": lambda settings, x: -settings,
    "comparison": lambda settings, x: settings > 0,
    "builtin": lambda settings, x: abs(settings),
    "hook": lambda settings, x: HOOKED(settings),
    "callback": lambda settings, x: HOOKED.apply(lambda _: settings.change()) and None,
    "no source": sourceless("def f(settings, x): settings.change()"),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_is_for_the_examples_that_made_it(x, change):
    @matchbox.batch
    def f(x, settings):
        settings.reset()
        if long(x):
            change(settings, x)
        first = settings.read()
        if x.size(1) in (1, 6):
            change(settings, x)
        return first, settings.read()

    assert_matches_loop(f, x, settings := Settings())
    assert type(settings.scale) is int and settings.read()[2:] == (7, 8)  # As the loop leaves it.


def test_a_constructor_that_branches(x):
    class Tagged:
        count = 0

        def __init__(self, x, options):
            if long(x):
                options["scale"] = 2
                Tagged.count += 1
            else:
                self.seen = options["scale"]

    options = {"scale": 1}

    @matchbox.batch
    def f(x):
        options["scale"], Tagged.count = 1, 0
        return getattr(Tagged(x, options), "seen", None), options["scale"], Tagged.count

    assert_matches_loop(f, x)


def test_a_variable_of_an_outer_function(x):
    scale = 1

    class Doubler:
        def __init__(self):
            nonlocal scale
            scale *= 2

    def reset():
        nonlocal scale
        scale = 1

    @matchbox.batch
    def f(x):
        reset()
        if long(x):
            Doubler()
        return x * scale

    assert_matches_loop(f, x)


class Adder:
    def __init__(self, items):
        if isinstance(items, list):
            items.append(1)
        elif isinstance(items, dict):
            items["new"] = 1
        else:
            items.add("new")


ADD = sourceless("def f(items): Adder(items)", Adder=Adder)


@pytest.mark.parametrize("add", [Adder, ADD])
@pytest.mark.parametrize(
    ("kind", "read"),
    [
        (list, len),
        (list, sum),
        (list, torch.tensor),
        (list, lambda items: 1 if items else 0),
        (list, lambda items: [item for item in items]),  # noqa: C416
        (list, lambda items: items + items),
        (list, lambda items: items[-1:]),
        (list, lambda items: f"{items}"),
        (list, sourceless("def f(items): return len(items)")),
        (dict, lambda items: items.get("new", 0)),
        (dict, lambda items: dict(**items)),
        (set, lambda items: "new" in items),
    ],
)
def test_the_others_may_not_read_a_container_that_grew(x, add, kind, read):
    @matchbox.batch
    def f(x, items, everyone):
        if long(x):
            add(items)
            read(items)
        if isinstance(items, dict):
            items.get("other")
        if everyone:
            read(items)

    f(x, kind(), False)
    with pytest.raises(BatchError, match=r"test_changes.py:\d+: Only some examples changed this"):
        f(x, kind(), True)


def test_the_others_may_not_read_an_array_that_changed(x):
    write = sourceless("def f(counts): counts[0] += 1")

    @matchbox.batch
    def f(x, counts):
        if long(x):
            write(counts)
        return counts[0]

    with pytest.raises(BatchError, match="Only some examples changed this ndarray"):
        f(x, np.zeros(2))


def test_caches_logs_and_clocks_serve_both_branches_and_later_batches(x, make):
    memo, log = {}, []

    def square(n):
        if n not in memo:
            memo[n] = n * n
        return memo[n]

    class Tool:
        shared, calls = None, 0

        def __init__(self):
            if Tool.shared is None:
                Tool.shared = torch.ones(4)
            Tool.calls += 1
            self.area = square(3)

        @property
        def table(self):
            if not hasattr(self, "_table"):
                self._table = torch.arange(4)
            return self._table

        def __enter__(self):
            self.calls += 1

        def __exit__(self, *error):
            log.append(self.calls)

    tool = object.__new__(Tool)

    def use(x):
        with tool:
            return x * Tool().area + Tool.shared + tool.table + square(3)

    @matchbox.batch
    def f(x):
        return use(use(x) if long(x) else x) + (use(x) if x.size(1) < 4 else 0)

    actual = f(x)
    assert type(tool._table) is type(Tool.shared) is torch.Tensor
    assert type(tool.calls) is type(Tool.calls) is int
    torch.testing.assert_close(actual.examples(), [f(example) for example in x.examples()])
    assert_matches_loop(f, make((1, 5), 4), strict=True)


def test_a_hook_keeps_the_output_of_each_example(x, make):
    layer, kept = nn.Linear(4, 4).double(), {}
    layer.register_forward_hook(lambda module, args, out: kept.update(out=out))

    @matchbox.batch
    def f(x):
        layer(x) if long(x) else layer(-x)
        return kept["out"]

    assert_matches_loop(f, x, strict=True)
    f(x)
    assert len(f(make((1, 5), 4)).examples()) == 2


def test_a_cached_property_is_each_examples_own(x):
    class Span:
        def __init__(self, length):
            self.length = length

        @functools.cached_property
        def double(self):
            return self.length * 2

    @matchbox.batch
    def f(x):
        span = Span(x.size(1))
        first = span.double if x.size(1) == 6 else 0
        span.length += 1
        return first, span.double

    assert_matches_loop(f, x)


def test_an_object_that_ordinary_python_made_keeps_its_values(x):
    make = sourceless("def f(): return Settings()", Settings=Settings)

    @matchbox.batch
    def f(x):
        settings = make()
        if long(x):
            settings * 2
        return settings

    assert f(x).scale.examples() == [2, 1, 2, 1, 2, 2]


def test_ordinary_python_sees_real_types(x):
    kind = sourceless(
        "def f(v, box):\n"
        "    values = v[0] if type(v) in (tuple, torch.Size) else v, box.length, box.name\n"
        "    return [type(v).__name__ for v in values] == ['int', 'int', 'str'], box.name is None"
    )

    class Length:
        def __add__(self, other):
            return 0 if isinstance(other, torch.Tensor) else other

    @matchbox.batch
    def f(x):
        n = x.size(1)
        box = types.SimpleNamespace(length=n, name="long" if long(x) else None)
        return kind(n, box), kind((n, 0), box), kind(x.shape[1:], box), Length() + n

    assert_matches_loop(f, x)
