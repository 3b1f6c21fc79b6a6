"""Run Dynamo's graph on fake tensors, to learn ATen's ops behind each node and what it writes.

The result has no effects: a write makes a new `Var`. A graph whose effects could be seen from
outside is refused, so a compiled call can be abandoned at any point and made again uncompiled.
"""

import contextlib
import operator
import re
from typing import Any

import torch
from torch import Tensor, fx

from matchbox import private
from matchbox.errors import is_library
from matchbox.lowering.decompositions import decompose
from matchbox.lowering.graphs import (
    SYMBOLIC,
    Call,
    Graph,
    Step,
    Uncompiled,
    Var,
    is_symbolic,
    mapped,
)
from matchbox.lowering.ops import lowering_of
from matchbox.rules.table import op_name
from matchbox.values.base import leaves

aten = torch.ops.aten
_HOMES = re.compile(r"(torch(\.(_C\..*|_jit_internal|_ops.*|_tensor|[a-z].*))?|_operator|builtins)")
# Their effect is on the tensor as an object, which no op of ATen's shows.
_SETTINGS = frozenset({"requires_grad_", "detach_", "retain_grad", "register_hook", "backward"})
_READ_VALUES = (aten.nll_loss, aten.nll_loss_nd)  # Their fake form does, for a scalar target.
_NORMS = (aten.batch_norm, aten.instance_norm)  # They update statistics without declaring it.


def trace(module: fx.GraphModule, varying: list[bool]) -> Graph:
    """`varying` says which of the module's inputs stand for batches."""
    tracer = _Tracer()
    nodes = list(module.graph.nodes)
    fakes = [private.example_value(node) for node in nodes[: len(varying)]]
    tracer.values.update(zip(nodes, fakes, strict=False))
    inputs = [tracer.admit(*pair) for pair in zip(fakes, varying, strict=True)]
    shapes = [x.fake.shape for x in inputs if x and x.varies]
    tracer.symbols = {name for size in leaves(shapes) for name in private.symbols_in(size)}
    if not private.assumed_symbols(fakes[varying.index(True)]) <= tracer.symbols:
        raise Uncompiled("it reads a tensor's value, or makes a shape that depends on values")
    with private.faking(fakes):
        for node in nodes[len(varying) : -1]:
            tracer.visit(node)
    if tracer.grad != torch.is_grad_enabled() or tracer.autocasts:
        raise Uncompiled("it leaves gradients or autocast switched")
    outputs = mapped(nodes[-1].args[0], lambda x: tracer.name(tracer.value(x)))
    return Graph(inputs, tracer.calls, list(outputs), tracer.draws)


class _Method:
    def __init__(self, name: str) -> None:
        self.__name__ = name

    def __call__(self, owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(owner, self.__name__)(*args, **kwargs)


def _where(node: fx.Node) -> str:
    lines = re.findall(r'File "(.*)", line (\d+)', node.stack_trace or "")
    return next((":".join(line) for line in lines[::-1] if not is_library(line[0])), "PyTorch")


class _Tracer(private.DispatchMode):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.values: dict[fx.Node, Any] = {}
        self.calls: list[Call] = []
        self.symbols: set[str] = set()  # The lengths. Any other stands for a value.
        self.grad, self.draws = torch.is_grad_enabled(), False
        self.autocasts: tuple[Any, ...] = ()
        self._has_grad = self.grad
        self._vars: dict[int, Var | None] = {}  # By a fake's id. None if an alias was written to.
        self._fakes: dict[int, list[Tensor]] = {}  # By storage.
        self._outside: set[int] = set()
        self._written: dict[int, Tensor] = {}  # By the running call.

    def admit(self, fake: Any, varies: bool) -> Var | None:
        if isinstance(fake, torch.SymInt):
            return None
        if not private.is_plain_fake(fake):
            raise Uncompiled("it reads a tensor of a special kind")
        self._outside.add(private.storage_id(fake))
        if not varies and any(map(is_symbolic, fake.shape)):
            raise Uncompiled("a tensor that it reads is marked as dynamic")
        return self._define(fake, Var(fake, varies))

    def _define(self, fake: Tensor, var: Var) -> Var:
        self._vars[id(fake)] = var
        self._fakes.setdefault(private.storage_id(fake), []).append(fake)
        return var

    def value(self, argument: Any) -> Any:
        return self.values[argument] if isinstance(argument, fx.Node) else argument

    def name(self, value: Any) -> Any:
        """The present `Var` of a fake tensor."""
        var = self._vars.get(id(value), value)
        if var is None and value is not None:
            raise Uncompiled("it writes to a tensor and then reads another view of it")
        return var

    def visit(self, node: fx.Node) -> None:
        if node.op not in ("call_function", "call_method"):
            raise Uncompiled("it uses a checkpoint, an autograd.Function or a constant subgraph")
        function: Any = _Method(node.target) if isinstance(node.target, str) else node.target
        args, kwargs = mapped((node.args, node.kwargs), self.value)
        expected = private.example_value(node)
        if function is private.SET_GRAD:
            self.grad = args[0]
            if self.grad and not self._has_grad:
                raise Uncompiled("it switches gradients on")
        elif function is private.ENTER_AUTOCAST:
            self.autocasts, self.values[node] = (*self.autocasts, args), None
        elif function is private.EXIT_AUTOCAST:
            self.autocasts = self.autocasts[:-1]
        elif isinstance(expected, torch.Size) or any(
            isinstance(x, SYMBOLIC) for x in leaves(expected)
        ):
            if not all(
                not isinstance(x, Tensor) and private.symbols_in(x) <= self.symbols
                for x in leaves(expected)
            ):
                raise Uncompiled(f"{_where(node)} reads a tensor's value")
            self.values[node] = expected
        elif function is aten.alias.default and private.storage_id(args[0]) in self._outside:
            self.values[node] = args[0]  # See `step`.
        elif function is operator.getitem and not isinstance(args[0], Tensor):
            self.values[node] = args[0][args[1]]
        elif function is not private.LOG_USAGE:
            call = Call(function, _where(node), self.grad, self.autocasts)
            _check(call, expected)
            self.values[node] = self._run(call, args, kwargs, expected)

    def _run(self, call: Call, args: Any, kwargs: Any, expected: Any) -> Any:
        call.args, call.kwargs = mapped((args, kwargs), self.name)
        given = {id(x): x for x in leaves((args, kwargs)) if isinstance(x, Tensor)}
        before = {key: self.name(fake) for key, fake in given.items()}
        call.reads, self._written = list(before.values()), {}
        self.calls.append(call)
        with contextlib.ExitStack() as stack:
            for options in self.autocasts:
                device, dtype, enabled = options[:3]
                stack.enter_context(torch.autocast(device, dtype, enabled, cache_enabled=False))
            with self:
                result = call.function(*args, **kwargs)
        if not call.steps:
            self.calls.pop()  # It returned its argument.
        for storage, target in self._written.items():
            self._note_write(call, storage, target, given, before)
        found = list(leaves(result))
        call.results = [None if id(x) in given else self._vars.get(id(x)) for x in found]
        for own, theirs in zip(found, leaves(expected), strict=True):
            if isinstance(own, Tensor) and (id(own) not in self._vars or own.dtype != theirs.dtype):
                raise Uncompiled(f"{call.where} calls {op_name(call.function)}, which is opaque")
        return result

    def _note_write(self, call: Call, storage: int, target: Any, given: Any, before: Any) -> None:
        if storage in self._outside:
            raise Uncompiled(f"{call.where} writes to an argument, a parameter or a buffer")
        owners = [x for x in given.values() if private.storage_id(x) == storage]
        if not owners:
            return
        if len(owners) > 1 or call.grad != self._has_grad:
            raise Uncompiled(f"{call.where} writes to a tensor from a view of it, or under no_grad")
        (owner,) = owners
        after = self.name(owner) if owner is target else Var(owner, True)
        self._vars.update(dict.fromkeys(map(id, self._fakes[storage])))
        call.writes[before[id(owner)]] = self._vars[id(owner)] = after

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.namespace == "prim":
            return op(*args, **kwargs)
        if op is aten.detach_.default:  # The last step of `torch.tensor`.
            return args[0]
        if torch.Tag.data_dependent_output in op.tags:
            raise Uncompiled(f"{self.calls[-1].where} reads a tensor's value")
        args = private.with_defaults(op, args)
        if op is aten.dropout.default and not (args[1] and args[2]):
            return args[0]  # As the real kernel does. The fake one makes a copy.
        if op.overloadpacket in _NORMS and args[5] and args[3] is not None:
            raise Uncompiled(f"{self.calls[-1].where} updates running statistics")
        written = [x for x in leaves(private.written_by(op, args, kwargs)) if x is not None]
        if written:
            return self._write(op, args, kwargs, written)
        with self:
            result = decompose(op, args, kwargs)
            if result is NotImplemented and lowering_of(op) is None:
                result = op.decompose(*args, **kwargs)
                if result is not NotImplemented:
                    return result
        if result is not NotImplemented and op.overloadpacket in _READ_VALUES:
            return result
        with private.with_symbolic_kernels():
            real = op(*args, **kwargs)
        if result is NotImplemented:
            self._record(op, args, kwargs, real)
        else:  # Its strides and aliases are those of the op itself.
            for fake, source in zip(leaves(real), leaves(result), strict=True):
                if id(fake) not in self._vars:
                    self._rename(fake, source)
        return real

    def _rename(self, fake: Tensor, source: Tensor) -> None:
        old = self.name(source)
        new = self._define(fake, Var(fake, old.varies))
        self.calls[-1].steps.append(Step(aten.alias.default, (old,), {}, new))

    def _write(self, op: Any, args: Any, kwargs: Any, written: list[Tensor]) -> Any:
        if torch.Tag.inplace_view in op.tags:
            raise Uncompiled(f"{self.calls[-1].where} changes a tensor's shape in place")
        if op is aten.fill_.Tensor and args[0].dtype != args[1].dtype:
            # Dynamo spells `torch.full(size, tensor)` so, and loses the tensor's dtype.
            raise Uncompiled(f"{self.calls[-1].where} fills a tensor with one of another dtype")
        pure = private.out_of_place(op)
        is_given = any(written[0] is var.fake for var in self.calls[-1].reads)
        is_alone = len(set(map(id, self._fakes[private.storage_id(written[0])]))) == 1
        if pure is not None and len(written) == 1 and (is_given or is_alone):
            with self:
                self._rename(args[0], pure(*args, **kwargs).to(args[0].dtype))
        else:
            self._record(op, args, kwargs, op(*args, **kwargs))
            for fake in written:
                self._define(fake, Var(fake, True))
        self._written.update({private.storage_id(fake): fake for fake in written})
        return op(*args, **kwargs)

    def _record(self, op: Any, args: Any, kwargs: Any, result: Any) -> None:
        args, kwargs = mapped((args, kwargs), self.name)
        draws = torch.Tag.nondeterministic_seeded in op.tags
        if op is aten.scaled_dot_product_attention.default:
            draws = bool(args[4])
        self.draws |= draws
        varies = draws or any(
            x.varies if isinstance(x, Var) else is_symbolic(x) for x in leaves((args, kwargs))
        )

        def define(fake: Any) -> Any:
            if not isinstance(fake, Tensor):
                return fake
            names = set().union(*map(private.symbols_in, fake.shape))
            if not private.is_plain_fake(fake) or not names <= self.symbols:
                raise Uncompiled(f"{self.calls[-1].where} makes a tensor that values give a shape")
            return self._vars.get(id(fake)) or self._define(fake, Var(fake, varies))

        self.calls[-1].steps.append(Step(op, args, kwargs, mapped(result, define)))


def _check(call: Call, expected: Any) -> None:
    """Only PyTorch's public ops are known to do nothing but what ATen's ops show."""
    name, home = op_name(call.function), getattr(call.function, "__module__", None)
    is_op = type(call.function) is _Method or home is None or _HOMES.fullmatch(home)
    is_private = name.startswith("_") and not name.startswith("__")
    gives_tensors = all(x is None or isinstance(x, Tensor) for x in leaves(expected))
    is_silent = expected is None and call.function is not operator.setitem
    if not is_op or is_private or is_silent or not gives_tensors or name in _SETTINGS:
        raise Uncompiled(f"{call.where} calls {name}")
