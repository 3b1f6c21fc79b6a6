"""What `@batch` accepts, and what it keeps of the function."""

import abc
import collections
import contextlib
import copy
import dataclasses
import functools
import inspect
import io
import pickle
import subprocess
import sys
import types

import pytest
import torch
from torch import nn

import matchbox
from matchbox import BatchError, MaskedBatch
from matchbox.testing import assert_matches_loop


class Base(nn.Module):
    def forward(self, x):
        return x if x.size(1) > 2 else -x


@matchbox.batch
class Child(Base):
    def __init__(self):
        super().__init__()
        self.__scale = 3

    def forward(self, x, shift=1, *, times=2):
        if x.sum() > 0:
            x = super().forward(x) * self.__scale
        return Child.fold(x) * times + shift

    @staticmethod
    def fold(x):
        return x if x.sum() > 0 else x.abs()

    @classmethod
    def twice(cls, x):
        return cls.fold(x) * 2 if x.size(1) > 1 else x

    @torch.no_grad()
    def sign(self, x):
        return 1 if x.sum() > 0 else -1


def test_classes_keep_super_defaults_and_private_names(x):
    for method in (Child(), Child.fold, Child.twice, Child().sign, nn.Sequential(Child(), Child())):
        assert_matches_loop(method, x, strict=True)


def logged(function):
    @functools.wraps(function)
    def wrapper(*args):
        return function(*args)

    return wrapper


def test_closures_stay_live_and_other_decorators_stack(x):
    @matchbox.batch
    @logged
    def scaled(x):
        return x * factor if x.sum() > 0 else x

    for factor in (2, 3):  # noqa: B007
        assert_matches_loop(scaled, x, strict=True)
    assert scaled.__name__ == "scaled"


def test_a_variable_that_was_never_set(x):
    @matchbox.batch
    def unset(x):
        if x.size(1) > 100:
            y = x
        return y

    with pytest.raises(UnboundLocalError):
        unset(x)


def test_results_are_plain_containers_that_pickle(x):
    result = matchbox.batch(lambda x: {"items": [x.sum(), x.size(1)]})(x)
    assert (type(result), type(result["items"])) == (dict, list)
    assert pickle.loads(pickle.dumps(result))["items"][1].examples() == [3, 1, 6, 2, 6, 4]


def flip(x, scale: float = 2.0):
    """Make the sum positive."""
    if x.sum() > 0:
        return x * scale
    return -x


class Gate(abc.ABC, nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4, bias=False, dtype=torch.float64)

    def forward(self, x):
        return flip(self.linear(x)) if self.training else x


class Flipper:
    def __call__(self, x):
        return flip(x)


@matchbox.batch
class Heir(Gate):
    pass


TARGETS = {
    "function": lambda: flip,
    "partial": lambda: functools.partial(flip, scale=3),
    "bound method": lambda: Gate().forward,
    "callable": Flipper,
    "module": Gate,
    "heir": Heir,
    "sequential": lambda: nn.Sequential(Gate(), nn.Tanh(), Gate()),
}


def saved(value):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("kind", TARGETS)
def test_each_kind_of_target_runs_copies_and_shows_its_source(x, kind):
    cloudpickle = pytest.importorskip("cloudpickle")
    decorated = matchbox.batch(TARGETS[kind]())
    assert matchbox.batch(decorated) is decorated
    assert_matches_loop(decorated, x, strict=True)
    for clone in (copy.copy, copy.deepcopy, saved, lambda f: pickle.loads(cloudpickle.dumps(f))):
        torch.testing.assert_close(clone(decorated)(x).examples(), decorated(x).examples())
    text = matchbox.source(decorated)
    assert "_mb_flow.call(" in text
    compile(text, "<rewritten>", "exec")


def test_source_of_a_class_has_each_method():
    text = matchbox.source(Child)
    assert all(f"def {name}(" in text for name in ("forward", "fold", "twice", "sign"))
    with pytest.raises(TypeError, match="no Python code"):
        matchbox.source(nn.Tanh())


def test_a_local_function_goes_through_cloudpickle(x):
    cloudpickle = pytest.importorskip("cloudpickle")
    decorated = matchbox.batch(lambda x: x if x.sum() > 0 else -x)
    assert_matches_loop(pickle.loads(cloudpickle.dumps(decorated)), x)


def test_a_module_stays_what_it_was(x):
    model, calls = Gate(), []
    model.register_forward_hook(lambda module, args, out: calls.append(module))

    def describe():
        return repr(model), list(model.state_dict()), list(map(id, model.parameters()))

    before = describe()
    assert matchbox.batch(model) is model
    assert isinstance(model, Gate) and describe() == before
    assert list(inspect.signature(model.forward).parameters) == ["x"]
    assert model.to(torch.float32)(x.float()).dtype == torch.float32
    assert calls == [model]
    assert model.eval()(x) is x
    with pytest.raises(BatchError, match="differs"):
        Gate()(x)  # The class is as it was.


def test_a_hugging_face_model(make):
    hf = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = hf.LlamaConfig(vocab_size=30, intermediate_size=8, **sizes)
    model = saved(matchbox.batch(hf.LlamaForCausalLM(config)).eval())

    def run(x):
        out = model(x, output_hidden_states=True)
        return out.logits, out.hidden_states

    assert_matches_loop(run, make((5, 1, 3), high=30), strict=True)


def test_a_copy_of_a_module_is_its_own(x):
    model = matchbox.batch(Gate())
    expected = model(x).data
    assert copy.copy(model).eval()(x) is x
    for clone in (copy.deepcopy(model), copy.deepcopy(matchbox.batch(model.forward)).__self__):
        nn.init.zeros_(clone.linear.weight)
        assert not torch.equal(clone(x).data, expected)
    assert torch.equal(model(x).data, expected)


def test_modules_that_manage_their_own_class(x):
    class Registered(Gate):
        def __init_subclass__(cls, *, name):
            raise AssertionError(name)

    patched = Gate()
    patched.forward = functools.partial(Gate.forward, patched)
    for model in (Registered(), patched):
        assert_matches_loop(matchbox.batch(model), x)

    lazy = matchbox.batch(nn.LazyLinear(2, dtype=torch.float64))
    lazy(torch.ones(1, 4, dtype=torch.float64))
    assert_matches_loop(saved(lazy), x)
    assert type(lazy) is type(matchbox.batch(nn.Linear(1, 1)))

    normed = nn.utils.parametrizations.weight_norm
    for model in (matchbox.batch(normed(Gate().linear)), normed(matchbox.batch(Gate().linear))):
        assert_matches_loop(copy.deepcopy(model), x)
        assert_matches_loop(nn.utils.parametrize.remove_parametrizations(model, "weight"), x)


def test_subclasses_of_a_decorated_class(x):
    class Plain(Heir):
        pass

    class Doubled(Gate):
        def forward(self, x):
            return 2 * flip(x)

    class Diamond(Heir, Doubled):
        pass

    @matchbox.batch
    class Override(Heir):
        def forward(self, x):
            return super().forward(x) if x.size(1) > 2 else x

    for model in (Plain(), Override()):
        assert_matches_loop(model, x, strict=True)
    torch.testing.assert_close(Diamond()(x).examples(), [2 * flip(e) for e in x.examples()])


def test_dataclasses_and_properties(x):
    @matchbox.batch
    @dataclasses.dataclass(frozen=True, slots=True)
    class Item:
        x: torch.Tensor

        @matchbox.batch
        @property
        def positive(self):
            return flip(self.x)

        @property
        def negative(self):
            return -flip(self.x)

        @property
        def padded(self):
            return self.x.data

        def total(self):
            return self.negative.sum()

    assert_matches_loop(lambda x: (Item(x).positive, Item(x).total()), x, strict=True)
    assert Item(x).padded.shape == (6, 6, 4)


@contextlib.contextmanager
def managed():
    yield


WRAPPERS = [logged, torch.no_grad(), torch.autocast("cpu"), managed(), functools.cache]


@pytest.mark.parametrize("other", WRAPPERS)
def test_decorators_stack_either_way(x, other):
    for stacked in (matchbox.batch(other(flip)), other(matchbox.batch(flip))):
        assert_matches_loop(stacked, x, strict=True)
        assert (stacked.__name__, stacked.__doc__) == ("flip", flip.__doc__)
        assert inspect.signature(stacked) == inspect.signature(flip)
        assert "def flip(" in matchbox.source(stacked)


@pytest.mark.parametrize("other", WRAPPERS)
def test_a_wrapped_callee_needs_no_decorator(x, other):
    callee = other(flip)
    assert_matches_loop(matchbox.batch(lambda x: callee(x)), x, strict=True)


def test_static_and_class_methods_stack_either_way(x):
    class Holder:
        a, b = staticmethod(matchbox.batch(flip)), matchbox.batch(staticmethod(flip))
        c = classmethod(matchbox.batch(lambda cls, x: flip(x)))
        d = matchbox.batch(classmethod(lambda cls, x: flip(x)))

    for name in "abcd":
        assert_matches_loop(getattr(Holder(), name), x, strict=True)


@pytest.mark.parametrize(
    "cached",
    [
        functools.cache,
        lambda f: matchbox.batch(functools.cache(f)),
        lambda f: functools.cache(matchbox.batch(f)),
    ],
)
def test_a_cache_holds_one_plain_result_for_each_key(x, cached):
    @cached
    def noise(length):
        return torch.randn(length)

    @matchbox.batch
    def shift(x):
        return x.sum(2) + noise(x.size(1)) if x.sum() > 0 else noise(2)

    first = shift(x)
    torch.testing.assert_close(first.examples(), [shift(e) for e in x.examples()])
    assert_matches_loop(shift, -x)


@dataclasses.dataclass
class Box:
    item: object


@pytest.mark.parametrize(
    ("put", "get"),
    [
        (lambda x: [*range(1000), {"a": (1, [[[[x]]]])}], lambda v: v[-1]["a"][1][0][0][0][0]),
        (lambda x: Box([Box(x)]), lambda v: v.item[0].item),
        (lambda x: collections.UserDict(x=x), lambda v: v["x"]),
        (lambda x: types.SimpleNamespace(x=x), lambda v: v.x),
    ],
)
def test_a_batch_is_found_in_containers(x, put, get):
    decorated = matchbox.batch(lambda value: flip(get(value)))
    assert_matches_loop(lambda x: decorated(value=put(x)), x)


def test_a_list_that_holds_itself():
    items = [1]
    items += [items, items]
    assert matchbox.batch(len)(items) == 3


def test_a_batch_that_is_no_argument_is_explained(x):
    with pytest.raises(BatchError, match=r"(?s)differs.*was given no batch"):
        matchbox.batch(lambda: flip(x))()
    assert_matches_loop(lambda x: matchbox.batch(lambda _: flip(x))(x), x)
    assert_matches_loop(lambda x: matchbox.batch(functools.partial(flip, x))(), x)


def test_what_cannot_be_decorated():
    def generator(x):
        yield x

    async def coroutine(x):
        return x

    with pytest.raises(BatchError, match=r"test_decorator.py:\d+: A generator"):
        matchbox.batch(generator)
    with pytest.raises(BatchError, match="async"):
        matchbox.batch(coroutine)
    with pytest.raises(BatchError, match="no source"):
        matchbox.batch(eval("lambda x: x"))
    with pytest.raises(TypeError, match="not a str"):
        matchbox.batch("f")
    with pytest.raises(TypeError, match="ModuleList has no forward"):
        matchbox.batch(nn.ModuleList())
    with pytest.raises(BatchError, match="A generator"):
        matchbox.batch(contextlib.contextmanager(generator))


def test_an_empty_batch_is_refused():
    with pytest.raises(BatchError, match="empty batch"):
        Child()(MaskedBatch(torch.ones(0, 2), torch.ones(0, 2), [True]))


def test_importing_patches_nothing():
    code = """
import torch
owners = torch.Tensor, torch.autograd.function._SingleLevelFunction, torch.nn.functional
owners += torch.nn.Module, torch.jit.ScriptFunction
before = [dict(vars(owner)) for owner in owners]
import matchbox
print(before == [dict(vars(owner)) for owner in owners])
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "True\n"
