"""Split one example's graph into compiled regions and the eager ops between them, and run it."""

import cmath
import contextlib
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from matchbox import private
from matchbox.diagnostics import report
from matchbox.lowering.graphs import Call, Formula, Graph, Uncompiled, Var, mapped, settled
from matchbox.lowering.isolation import Context
from matchbox.lowering.ops import lower
from matchbox.lowering.regions import Region
from matchbox.lowering.sizes import Sizes
from matchbox.masked import MaskedBatch, unused, wrap
from matchbox.masked.axes import store_as
from matchbox.masked.packing import narrowed, shared
from matchbox.rules.table import UncoveredError, op_name
from matchbox.tracking import provenance, strides
from matchbox.values.base import leaves
from matchbox.values.layout import index_tensor

Values = dict[Var, Any]


class Program:
    """What runs in place of Dynamo's graph. `backend` is the caller's."""

    def __init__(self, graph: Graph, backend: Any, group_count: int) -> None:
        self._inputs, self._outputs = graph.inputs, mapped(graph.outputs, settled)
        self.group_count, self.draws = group_count, graph.draws
        self._origins = _origins(graph)
        levels = _partition(graph, group_count)
        needed = {x for x in leaves(self._outputs) if type(x) is Var}
        self._stages: list[tuple[Callable[[Values, Sizes], None], set[Var]]] = []
        for calls, region, made in reversed(levels):
            stages: list[Any] = [_Eager(call) for call in calls]
            if outputs := [x for x in made if x in needed]:
                stages.append(_Compiled(region, outputs, backend))
            for stage in reversed(stages):
                # An unused op may still raise, and a handler may be waiting for that.
                if any(x in needed or x.varies for x in stage.made):
                    self._stages.insert(0, (stage, set(stage.reads) - needed))
                    needed |= set(stage.reads)

    def __call__(self, given: Iterable[Any], sizes: Sizes) -> list[Any]:
        values = {var: x for var, x in zip(self._inputs, given, strict=True) if var}
        marks = {}
        for out, (varying, plain) in self._origins.items():
            if provenance.is_from_sizes([values[x] for x in varying]):
                marks[out] = provenance.sources_of([values[x] for x in (*varying, *plain)])
        for stage, last_reads in self._stages:
            stage(values, sizes)
            for var in last_reads:
                del values[var]
        for out, sources in marks.items():
            provenance.mark(values[out], sources)
        return _filled(self._outputs, values, sizes)  # type: ignore[no-any-return]


def _filled(nest: Any, values: Values, sizes: Sizes) -> Any:
    def fill(x: Any) -> Any:
        return values[x] if type(x) is Var else sizes.number(x) if type(x) is Formula else x

    return mapped(nest, fill)


def _origins(graph: Graph) -> dict[Var, tuple[list[Var], list[Var]]]:
    """For each output, the batches and the plain inputs whose values it may have read.

    If it follows from sizes alone, as a table of positions does, the caller may cache it.
    """
    found = {x: frozenset([x]) for x in graph.inputs if x}
    for call in () if graph.draws else graph.calls:
        is_blank = op_name(call.function).startswith("new_") or op_name(call.function).endswith(
            "_like"
        )
        reads = (
            []
            if is_blank and Var not in map(type, leaves((call.args[1:], call.kwargs)))
            else call.reads
        )
        found |= dict.fromkeys(call.made, frozenset().union(*(found[x] for x in reads)))
    outputs = [x for x in leaves(graph.outputs) if type(x) is Var and x in found]
    return {
        out: ([x for x in found[out] if x.varies], [x for x in found[out] if not x.varies])
        for out in outputs
        if out.varies and out not in graph.inputs
    }


def _partition(graph: Graph, group_count: int) -> list[tuple[list[Call], Region, list[Var]]]:
    """At each level some eager calls run, and then a region, which makes the listed tensors.

    An eager call runs as early as it can, so that one region ends for many of them.
    """
    levels = [(list[Call](), Region(group_count), list[Var]())]
    ready: dict[Var, int] = {}  # The first level whose eager calls may read it.
    observable = _observable(graph)
    for call in graph.calls:
        _, region, made = levels[-1]
        if call not in observable and _lowered(region, call, made):
            made += call.made
            ready |= dict.fromkeys(call.made, len(levels))
            continue
        level = max((ready.get(x, 0) for x in call.reads), default=0)
        if level == len(levels):
            levels.append(([], Region(group_count), []))
        levels[level][0].append(call)
        ready |= dict.fromkeys(call.made, level)
    return levels


def _observable(graph: Graph) -> set[Call]:
    """The calls that make a plain output or an alias, of which only the eager rules keep track."""
    makers = {var: call for call in graph.calls for var in call.made}
    outputs = {x for x in leaves(graph.outputs) if type(x) is Var}
    storages = [x.storage for x in {*outputs, *filter(None, graph.inputs)}]
    waiting = [x for x in outputs if not x.varies or storages.count(x.storage) > 1]
    found = set()
    while waiting:
        var = waiting.pop()
        call = makers.get(var)
        parents = [x for x in call.reads if x.storage == var.storage] if call else []
        if call and (parents or not var.varies):
            found.add(call)
            waiting += parents
    return found


def _lowered(region: Region, call: Call, made: list[Var]) -> bool:
    grids = [x for x in call.reads if len(x.axes) > 1]
    if grids and not any(x.axes and (len(x.axes) == 1 or x in made) for x in call.reads):
        return False  # Images are better left packed than padded.
    known, checked = len(region.parts), len(region.must_be_finite)
    try:
        for step in call.steps:
            lower(region, step)
    except UncoveredError:
        while len(region.parts) > known:
            region.parts.popitem()
        del region.must_be_finite[checked:]
        return False
    for var in () if call.grad else call.made:
        region.parts[var] = [part.detach() for part in region.parts[var]]
    return True


class _Eager:
    """An op that runs by its rule, on batches."""

    def __init__(self, call: Call) -> None:
        self._call, self.reads, self.made = call, call.reads, call.made
        self._given = mapped((call.args, call.kwargs), settled)
        moves = {x.storage for x in self.made} <= {x.storage for x in self.reads}
        self._is_listed = any(x.varies for x in self.made) and bool(call.writes or not moves)

    def __call__(self, values: Values, sizes: Sizes) -> None:
        call = self._call
        if self._is_listed:
            name = op_name(call.function)
            report.record_uncompiled(name, "it has no compiled form for these sizes", call.where)
        own = {
            var: values[var].clone() if var in call.writes else values[var] for var in self.reads
        }
        args, kwargs = _filled(self._given, own, sizes)
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.set_grad_enabled(call.grad))
            for options in call.autocasts:
                stack.enter_context(torch.autocast(*options))
            result = call.function(*args, **kwargs)
        values.update({x: y for x, y in zip(call.results, leaves(result), strict=True) if x})
        values.update({after: own[before] for before, after in call.writes.items()})


class _Compiled:
    """A region, with the way from batches to its inputs and from its outputs to batches."""

    def __init__(self, region: Region, outputs: list[Var], backend: Any) -> None:
        self.made = outputs
        graph, self._sources = region.finish(outputs)
        self._forward = type(graph).forward
        self._compiled = private.compile_with(self._forward, backend)
        self.reads = [x for x in self._sources if isinstance(x, Var)]
        self._maps = [x for x in self._sources if not isinstance(x, Var)]
        self._devices = {x.device.type for x in (*self.reads, *outputs)}
        self._strides = [x.strides for x in outputs]

    def __call__(self, values: Values, sizes: Sizes) -> None:
        with private.unobserved():
            everything = sizes.layout(list(sizes.symbols))
            maps = everything.keep(self, lambda: [_upload(sizes, *own) for own in self._maps])
            rows = {x: _rows(x, values[x], sizes) for x in self.reads if x.varies}
            dynamic = [(x, [0]) for x in rows.values()] + [(x, range(x.dim())) for x in maps]
        given: dict[Any, Any] = {**values, **rows}
        given.update(zip(self._maps, maps, strict=True))
        args = [given[source] for source in self._sources]
        with (
            Context.plain().entered(),
            private.with_dynamic_sizes(dynamic),
            _as_written(self._devices),
        ):
            # A compiler would make another graph for a size of 1.
            is_special = any(x.size(0) < 2 for x, _ in dynamic)
            results = (self._forward if is_special else self._compiled)(None, *args)
            if len(results) > len(self.made) and not cmath.isfinite(results[-1].item()):
                raise Uncompiled("attention met inf or NaN")
        with private.unobserved():
            for var, steps, out in zip(self.made, self._strides, results, strict=False):
                unused.opaque(out)
                private.allow_more_passes(out)
                values[var] = _batch(var, steps, out, sizes) if var.varies else out


def _as_written(devices: set[str]) -> contextlib.ExitStack:
    """Autocast's casts are in the graph already."""
    stack = contextlib.ExitStack()
    for device in devices:
        if torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device):
            stack.enter_context(torch.autocast(device, enabled=False))
    return stack


def _upload(sizes: Sizes, device: Any, dtype: Any, method: Any, *args: Any) -> Tensor:
    # A copy, since two inputs with the same memory would need a graph of their own.
    return index_tensor(np.array(method(sizes, *args)), device, dtype)


def _rows(var: Var, value: Any, sizes: Sizes) -> Tensor:
    x = narrowed(value, sizes.lanes) if type(value) is MaskedBatch else shared(value, sizes.lanes)
    x = x if x._axes == var.axes else store_as(x, var.axes)
    rows = x._rows
    if rows.stride() == private.contiguous_strides(rows.shape):
        return rows
    return wrap(rows.clone(memory_format=torch.contiguous_format), x._layout, x._axes)._rows


def _batch(var: Var, steps: Any, rows: Tensor, sizes: Sizes) -> MaskedBatch:
    layout = sizes.layout(var.lengths)
    static = [size for size in var.shape if isinstance(size, int)]
    if rows.dtype != var.dtype or list(rows.shape) != [layout.total, *static]:
        raise Uncompiled("the compiled graph gave another shape or dtype")
    x = wrap(rows, layout, var.axes)
    if steps is not None:
        strides.note(x, torch.empty_strided, _filled((var.shape, steps), {}, sizes), {})
    return x
