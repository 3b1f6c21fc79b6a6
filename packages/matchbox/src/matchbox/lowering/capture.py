"""Have Dynamo capture a call on plain stand-ins, and run a `Program` in place of its graph.

Dynamo's guards cover Python's state and the sizes of one example. The guards on sizes are then
checked for every other example here, and those that fail them are left for another capture.
"""

import contextvars
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx

from matchbox import private
from matchbox.errors import is_library
from matchbox.lowering.graphs import Graph, Lasting, Uncompiled, Var
from matchbox.lowering.isolation import Context
from matchbox.lowering.programs import Program
from matchbox.lowering.reads import Reads
from matchbox.lowering.sizes import Sizes
from matchbox.lowering.step import step
from matchbox.lowering.tracing import trace
from matchbox.masked import MaskedBatch, unused
from matchbox.outside import journal
from matchbox.rules.operands.broadcasting import sizes_of
from matchbox.state.lanes import Ints, Lanes, running
from matchbox.tracking import strides
from matchbox.values.base import leaves

_ATTEMPT: contextvars.ContextVar["Attempt"] = contextvars.ContextVar("matchbox.attempt")
_ENCODER = torch.nn.TransformerEncoder.forward.__code__
# A stand-in would answer for itself where the code uses one of these names.
_SEES_STRIDES = frozenset({"is_contiguous", "stride", "storage_offset"})
_SEES_AUTOGRAD = frozenset({"grad", "grad_fn", "is_leaf", "retains_grad"})
_SEES_BATCHES = frozenset(
    name for name in vars(MaskedBatch) if name[0] != "_" and not hasattr(Tensor, name)
) - {"mask", "dims", "lengths", "offsets"}


def capturer(backend: Any, reset: Callable[[], None]) -> Callable[..., Any]:
    """What keeps the graphs of one function. `torch.compiler.reset()` will call `reset`."""

    def compile_graph(module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        return _compile(module, inputs, backend)

    vars(compile_graph)["reset"] = reset
    return private.compile_with(step, compile_graph)  # type: ignore[no-any-return]


class Attempt:
    """One call, with a stand-in for each batch that has the sizes of the longest example.

    A plain tensor whose sizes change from call to call counts as a batch.
    `sizes` has a row for each of `lanes`, and a column for each dimension in `axes`.
    """

    def __init__(
        self, batches: list[Tensor], axes: list[list[int]], sizes: Ints, lanes: Lanes
    ) -> None:
        self.batches, self.axes, self.sizes, self.lanes = batches, axes, sizes, lanes
        self.served = lanes  # Those that the graph holds for.
        self.is_captured = self.has_run = False
        self.stand_ins: list[Tensor] = []
        longest = iter(sizes[sizes.sum(1).argmax()].tolist())
        with private.unobserved():
            for x, own in zip(batches, axes, strict=True):
                shape = [next(longest) if d in own else s for d, s in enumerate(sizes_of(x))]
                blank = torch.empty(shape, dtype=x.dtype, device=x.device)  # type: ignore[arg-type]
                self.stand_ins.append(blank.requires_grad_(getattr(x, "_rows", x).requires_grad))

    def run(self, capture: Any, function: Any, args: Any, kwargs: Any) -> Any:
        """`function(*args, **kwargs)` for the lanes that are then `served`."""
        self.given = {"function": function, "args": args, "kwargs": kwargs}
        self.context, token = Context.current(), _ATTEMPT.set(self)
        dynamic = list(zip(self.stand_ins, self.axes, strict=True))
        try:
            with Context.plain().entered(), private.with_dynamic_sizes(dynamic):
                return capture(tuple(self.stand_ins), function, args, kwargs)
        except Exception as error:
            if self.has_run:
                raise Lasting(f"Dynamo cannot build its result from batches: {error}") from error
            if self.is_captured or hasattr(error, "inner_exception"):  # The second is a backend's.
                raise
            raise Lasting(f"Dynamo cannot capture it: {private.describe_break(error)}") from error
        finally:
            _ATTEMPT.reset(token)


def _compile(module: fx.GraphModule, inputs: Sequence[Any], backend: Any) -> Callable[..., Any]:
    """A refusal is raised by what this returns, so that Dynamo's guards say when it holds."""
    facts = private.captured()
    if facts.draws:  # Dynamo would draw before it calls the graph.
        raise Uncompiled("it draws from Python's random")
    try:
        if facts.changed:
            raise Uncompiled(f"it changes {facts.changed[0]}, which outlives the call")
        return _Captured(module, inputs, facts, backend).run
    except Uncompiled as error:
        kind, reason = type(error), str(error)

    def refuse(*args: Any) -> Any:
        _ATTEMPT.get().is_captured = True
        raise kind(reason)

    return refuse


class _Captured:
    def __init__(self, module: Any, inputs: Sequence[Any], facts: Any, backend: Any) -> None:
        attempt = _ATTEMPT.get()
        names = {x for code in facts.codes for x in (*code.co_names, *code.co_consts)}
        if not names.isdisjoint({"MaskedBatch", *_SEES_BATCHES}):
            raise Uncompiled("it looks across the examples")
        own = {
            name
            for code in facts.codes
            if not is_library(code.co_filename)
            for name in code.co_names
        }
        if not own.isdisjoint(_SEES_AUTOGRAD):
            raise Uncompiled("it reads a gradient, or asks which op has made a tensor")
        if _ENCODER in facts.codes and any(map(_infers_with_padding, module.graph.nodes)):
            raise Uncompiled("uncompiled, a TransformerEncoder may give zeros at the padding")
        if "numpy" in own:
            raise Uncompiled("it uses NumPy")
        self._sees_strides, self._sees_flags = (
            not own.isdisjoint(_SEES_STRIDES),
            "requires_grad" in own,
        )
        self._reads = Reads(facts.sources, *facts.scope)
        numbers = {id(x): at for at, x in enumerate(attempt.stand_ins)}
        self._batches = [numbers.get(id(x)) for x in inputs]
        fakes = dict(
            zip(self._batches, map(private.example_value, module.graph.nodes), strict=False)
        )
        symbolic = [fakes[at].size(dim) for at, own in enumerate(attempt.axes) for dim in own]
        _check_fixed(attempt, _are_fixed(symbolic))  # Before the work of tracing a long loop.
        graph = trace(module, [at is not None for at in self._batches])
        self._symbols = {private.symbol_of(size): at for at, size in enumerate(symbolic)}
        self._symbols.pop(None, None)
        self._fixed = _are_fixed(symbolic)
        self._guard = private.guard_on(symbolic)
        self._lengths = _lengths(graph)
        self._verdicts: dict[tuple[int, ...], bool] = {}
        sizes = self._sizes(attempt.lanes, attempt.sizes)
        count = sizes.best_group_count(attempt.stand_ins[0].device.type)
        self._program = Program(graph, backend, count)

    def _sizes(self, lanes: Lanes, table: Ints, group_count: int = 1) -> Sizes:
        symbols: dict[Any, Ints] = {x: table[:, at].copy() for x, at in self._symbols.items()}
        return Sizes(lanes, symbols, group_count)

    def _admits(self, row: tuple[int, ...]) -> bool:
        if row not in self._verdicts:
            if len(self._verdicts) > 2**16:
                self._verdicts.clear()
            own = self._sizes(Lanes.all(1), np.array([row], np.int64))
            self._verdicts[row] = self._guard(row) and all(own.array(x) > 0 for x in self._lengths)
        return self._verdicts[row]

    def run(self, *inputs: Any) -> list[Any]:
        attempt = _ATTEMPT.get()
        attempt.is_captured = True
        _check_fixed(attempt, self._fixed)
        if self._sees_strides and not all(map(strides.is_contiguous, attempt.batches)):
            raise Uncompiled("it reads the strides of a view")
        if self._sees_flags and any(map(_has_mixed_flags, attempt.batches)):
            raise Uncompiled("it reads requires_grad, which differs between the examples")
        admitted = np.array([self._admits(tuple(row)) for row in attempt.sizes.tolist()])
        if not admitted.any():
            raise Uncompiled("it makes an empty tensor")
        lanes = attempt.served = attempt.lanes if admitted.all() else attempt.lanes.where(admitted)
        sizes = self._sizes(lanes, attempt.sizes[admitted], self._program.group_count)
        pairs = zip(inputs, self._batches, strict=True)
        given = [x if at is None else attempt.batches[at] for x, at in pairs]
        with attempt.context.entered(), running(lanes):
            if self._program.draws and attempt.context.state.scope.seeded:
                raise Uncompiled("it draws from a generator that each example has seeded")
            journal.read_unseen(*self._reads.of(attempt.given))
            outputs, attempt.has_run = self._program(given, sizes), True
        return outputs


def _infers_with_padding(node: fx.Node) -> bool:
    return node.kwargs.get("key_padding_mask") is not None and not node.kwargs.get("training")


def _are_fixed(sizes: list[Any]) -> list[bool]:
    return [type(private.expression(size)) is int for size in sizes]


def _check_fixed(attempt: Attempt, fixed: list[bool]) -> None:
    if np.ptp(attempt.sizes[:, fixed], 0).any():
        raise Lasting("its code needs a length as a constant, as a loop over it does")


def _has_mixed_flags(x: Tensor) -> bool:
    if type(x) is not MaskedBatch or not x._rows.requires_grad:
        return False
    return unused.requiring(x._rows, x._lanes.bits) != x._lanes.bits


def _lengths(graph: Graph) -> set[str]:
    outs = (x for call in graph.calls for step in call.steps for x in leaves(step.out))
    return {length for x in outs if type(x) is Var for length in x.lengths}
