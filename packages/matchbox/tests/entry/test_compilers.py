"""`torch.compile` and TorchScript give the loop's result, however they are spelt."""

import functools
import subprocess
import sys

import pytest
import torch
from torch import nn

import matchbox
from matchbox import BatchError, MaskedBatch
from matchbox.testing import assert_matches_loop

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*(deprecated|not supported)")


class Graphs(list):
    """A backend that keeps what it is given."""

    def __call__(self, graph, inputs):
        self.append(graph)
        return graph

    __hash__ = object.__hash__
    __eq__ = object.__eq__


@pytest.fixture
def graphs():
    torch.compiler.reset()
    return Graphs()


@pytest.fixture(params=[False, True], ids=["breaks", "fullgraph"])
def options(request, graphs):
    return {"backend": graphs, "fullgraph": request.param}


def wave(x):
    return (x.sin().cos() * x.sum(1, keepdim=True) / x.size(1)).tanh().exp()


def gate(x):
    return x.sin().cos() if x.sum() > 0 else x.exp().mean(1)


class Net(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.layer, self.function = nn.Linear(4, 4, dtype=torch.float64), function

    def forward(self, x):
        return self.function(self.layer(x))


def in_place(module, **options):
    module.compile(**options)
    return module


def assert_as_written(compiled, written, x, parameters=()):
    """The loop runs the original, so that it compiles nothing."""

    def either(x):
        return (compiled if isinstance(x, MaskedBatch) else written)(x)

    assert_matches_loop(either, x, parameters=parameters, strict=True)


def test_functions(x, options, graphs):
    def compiled(target):
        return torch.compile(target, **options)

    inner = compiled(gate)
    assert_as_written(compiled(wave), wave, x)
    assert_as_written(compiled(torch.sin), torch.sin, x)
    assert_as_written(lambda x: compiled(lambda given: wave(given["x"]))({"x": x}), wave, x)
    assert_as_written(compiled(matchbox.batch(gate)), gate, x)
    assert_as_written(matchbox.batch(compiled(gate)), gate, x)
    assert_as_written(compiled(matchbox.batch(compiled(gate))), gate, x)
    assert_as_written(matchbox.batch(lambda x: inner(x)), gate, x)
    assert_as_written(matchbox.batch(lambda x: torch.compiler.disable(gate)(x)), gate, x)
    assert not graphs  # Each of these has no decorator or branches on a value.


@pytest.mark.parametrize("compiled", [torch.compile, in_place])
def test_modules(x, options, graphs, compiled):
    spellings = [
        (wave, lambda net: compiled(net, **options)),
        (gate, lambda net: compiled(matchbox.batch(net), **options)),
        (gate, lambda net: matchbox.batch(compiled(net, **options))),
        (gate, lambda net: matchbox.batch(nn.Sequential(compiled(net, **options)))),
        (gate, lambda net: matchbox.batch(compiled(nn.Sequential(net), **options))),
    ]
    for function, spell in spellings:
        net = Net(function)
        assert_as_written(
            spell(net), lambda x, net=net: net.function(net.layer(x)), x, [*net.parameters()]
        )
    assert len(graphs) == 1


def test_hooks_of_a_compiled_module_run_once(x, graphs):
    net, seen = Net(gate), []
    net.register_forward_hook(lambda *_: seen.append(1))
    for compiled in torch.compile(net, backend=graphs), in_place(net, backend=graphs):
        matchbox.batch(lambda x, run: run(x))(x, compiled)
    assert seen == [1, 1]


def test_a_batch_that_is_no_argument(make, graphs):
    class Holder:
        pass

    holder, net, decorated = Holder(), Net(wave), matchbox.batch(gate)
    steps = [
        (lambda examples: wave(holder.x), wave),
        (lambda examples: net(holder.x), net),
        (lambda examples: decorated(holder.x.cos()), lambda x: gate(x.cos())),
        (lambda examples: wave(MaskedBatch.fromlist(examples)), wave),
    ]
    for step, written in steps:
        compiled = torch.compile(step, backend=graphs)
        for lengths in (3, 1, 4), (2, 5, 2), (6, 6):
            holder.x = make(lengths, 4)
            examples = holder.x.examples()
            torch.testing.assert_close(compiled(examples).examples(), list(map(written, examples)))


def test_plain_tensors_are_still_compiled_whole(x, graphs):
    class Caching(Net):
        def forward(self, x):
            self.last = super().forward(x)
            return self.last

    net = nn.Sequential(Net(wave), Caching(wave))
    compiled = torch.compile(net, backend=graphs, fullgraph=True)
    example = x.examples()[0]
    for given in example, x, example:
        graphs.clear()
        compiled(given)
    assert not graphs
    expected = net(example)
    torch.testing.assert_close(compiled(example), expected)
    for strict in False, True:
        exported = torch.export.export(net[0], (example,), strict=strict).module()
        torch.testing.assert_close(exported(example), net[0](example))
    torch.testing.assert_close(torch.fx.symbolic_trace(net[0])(example), net[0](example))


@matchbox.batch
class Whole(Net):
    @property
    def scale(self):
        return 2

    def forward(self, x):
        return super().forward(x) * self.scale


@pytest.mark.parametrize(
    "build",
    [
        lambda: matchbox.batch(lambda x: wave(x)),
        lambda: matchbox.batch(wave),
        lambda: matchbox.batch(functools.partial(torch.add, other=2)),
        lambda: matchbox.batch(nn.Tanh().forward),
        lambda: matchbox.batch(nn.Linear(4, 2).double()),
        lambda: matchbox.batch(Net(matchbox.batch(wave))),
        lambda: Whole(wave),
    ],
)
def test_the_decorator_does_not_hinder_plain_tensors(x, graphs, build):
    decorated, example = build(), x.examples()[0]
    outer, expected = Net(decorated), decorated(example)
    held = [getattr(module, "function", None) for module in outer.modules()]
    if any(isinstance(own, functools.partial) for own in held) and torch.__version__ < "2.13":
        pytest.skip("Dynamo takes the attribute for a descriptor of the class")
    compiled = torch.compile(decorated, backend=graphs, fullgraph=True)
    torch.testing.assert_close(compiled(example), expected)
    assert len(graphs) == 1
    for module in [outer, decorated][: 1 + isinstance(decorated, nn.Module)]:
        exported = torch.export.export(module, (example,), strict=True).module()
        torch.testing.assert_close(exported(example), module(example))


def test_many_kinds_of_module_each_get_a_graph(x, graphs):
    example = x.examples()[0]
    for index in range(12):
        scope = {"nn": nn}
        exec(f"class Own(nn.Module):\n def forward(self, x): return x + {index}", scope)
        torch.compile(scope["Own"](), backend=graphs, fullgraph=True)(example)
    assert len(graphs) == 12


@pytest.mark.parametrize("order", ["compile, build", "build, compile", "compile"])
def test_whichever_comes_first(order):
    code = f"""
import sys, torch, matchbox
from torch import compile as early
examples = [torch.randn(1, n) for n in (2, 3)]
for step in {order!r}.split(", "):
    if step == "build":
        x = matchbox.MaskedBatch.fromlist(examples)
        assert ("torch._dynamo" in sys.modules) == ("f" in globals())
    else:
        f = early(lambda x: x.sin().cos(), backend="eager", fullgraph=True)
        graphs, model = [], torch.nn.Sequential(torch.nn.Tanh(), torch.nn.Tanh())
        model.compile(backend=lambda graph, inputs: graphs.append(graph) or graph, fullgraph=True)
if "x" in globals():
    y = f(x)
    model(x)
    assert len(graphs) == 1
else:
    y = early(lambda e: matchbox.MaskedBatch.fromlist(e).sin().cos(), backend="eager")(examples)
torch.testing.assert_close(y.examples(), [e.sin().cos() for e in examples])
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def share(total: torch.Tensor, x: torch.Tensor):
    return total / x.numel()


def ramp(length: int):
    return torch.arange(length) * 2


def halve(x: torch.Tensor):
    while bool(x.abs().max() > 1):
        x = x / 2
    return x, x.size(1)


def noise(wanted: bool):
    return torch.rand(4) if wanted else torch.zeros(4)


@pytest.mark.parametrize("decorate", [matchbox.batch, lambda f: f], ids=["decorated", "bare"])
def test_torchscript(x, decorate):
    total, example = torch.ones(1), x.examples()[0]
    scripts = {f: torch.jit.script(f) for f in (share, ramp, halve)}
    traced, module = torch.jit.trace(wave, example), torch.jit.trace(Net(wave), example)
    assert_matches_loop(decorate(lambda x: x * scripts[share](total, x=x)), x)
    assert_matches_loop(decorate(lambda x: scripts[ramp](x.size(1))), x)
    assert_matches_loop(decorate(lambda x: scripts[halve](x * 3)), x)
    assert_matches_loop(decorate(traced), x)
    assert_matches_loop(decorate(lambda x: module(x)), x, parameters=module.parameters())
    with pytest.raises(BatchError, match=r"halve ran once for each example \(it is TorchScript"):
        assert_matches_loop(decorate(scripts[halve]), x, strict=True)


def test_a_script_draws_for_each_example(x):
    scripted = torch.jit.script(noise)
    assert len(matchbox.batch(lambda x: scripted(True))(x).data.unique(dim=0)) == 6


class Remembering(nn.Module):
    def __init__(self):
        super().__init__()
        self.last = torch.zeros(())

    def forward(self, x):
        self.last = x.sum()
        return x


class Adding(Remembering):
    def forward(self, x):
        self.last.add_(x.sum())
        return x


@pytest.mark.parametrize("kind", [Remembering, Adding])
def test_a_script_with_state_is_refused(x, kind):
    with pytest.raises(matchbox.BatchError, match=r"changes '0\.last' of its module"):
        torch.jit.script(nn.Sequential(kind()))(x)


def test_so_is_its_mode_in_a_branch(x):
    model = torch.jit.script(nn.Dropout())
    with pytest.raises(matchbox.BatchError, match="'training' of this TorchScript module"):
        matchbox.batch(lambda x: x.size(1) > 2 and model.eval() is None)(x)
    assert model.training


class Boxed:
    def __init__(self, x: torch.Tensor):
        self.x = x


def unbox(box: Boxed):
    return box.x


def test_and_a_batch_inside_a_scripted_class(x):
    with pytest.raises(matchbox.BatchError, match="is given a batch inside an object"):
        torch.jit.script(unbox)(Boxed(x))


def average(x):
    return x.sum(1) / x.size(1)


def test_a_decorated_function_can_be_scripted(x):
    matchbox.testing.assert_matches_loop(torch.jit.script(matchbox.batch(average)), x)
