"""Build a graph on rows, whose index maps are inputs, so that it serves batches of any sizes.

A tensor that varies has one more dimension, in front of the example's own:

    no length      [examples, *shape]
    one length     [positions of all examples, *shape], with size 1 in the place of the length
    more lengths   for each group of examples, a rectangle [its examples, *padded shape]

So each is a list of *parts*, and an op on static dimensions is the same op on each part.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from matchbox.lowering.graphs import Var
from matchbox.lowering.sizes import Sizes
from matchbox.masked.gathering import HALVES
from matchbox.rules.table import decline_if
from matchbox.values.layout import logical_order, stored_order

Parts = list[Any]  # Of `fx.Proxy`.
Map = tuple[Any, ...]  # A device, a dtype or None, a method of `Sizes` and its arguments.


def take(rows: Any, index: Any, dtype: torch.dtype) -> Any:
    """`rows[index]`. As in `gathering.repeatable`, the gradient is added up in float32."""
    return rows.float()[index].to(dtype) if dtype in HALVES else rows[index]


class Region:
    def __init__(self, group_count: int) -> None:
        self.groups = range(group_count)
        self.parts: dict[Var, Parts] = {}
        self.inputs: dict[fx.Node, Var | Map] = {}
        self.constants: set[Var] = set()  # Some of those that take no gradient.
        self.must_be_finite: list[Any] = []
        self._graph = fx.Graph()
        self._tracer = fx.proxy.GraphAppendingTracer(self._graph)
        self._known: dict[Any, Any] = {}

    def call(self, op: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self._tracer.create_proxy("call_function", op, args, kwargs)

    def _once(self, key: Any, make: Callable[[], Any]) -> Any:
        if key not in self._known:
            self._known[key] = make()
        return self._known[key]

    def _input(self, source: Var | Map) -> Any:
        def make() -> Any:
            with self._graph.inserting_before():
                node = self._graph.placeholder(f"input{len(self.inputs)}")
            self.inputs[node] = source
            return fx.Proxy(node, self._tracer)

        return self._once(source, make)

    def map(self, like: Var, method: Callable[..., Any], *args: Any, dtype: Any = None) -> Any:
        """The array that a method of `Sizes` will give, on the device of `like`."""
        return self._input((like.device, dtype, method, *args))

    def of(self, x: Var) -> Parts:
        """The parts of a tensor. A shared one has one, with no dimension in front."""
        if x not in self.parts:
            decline_if(x.varies and 0 in x.shape)
            rows = self._input(x)
            if len(x.axes) > 1:
                self.parts[x] = self._rectangles(x, rows)
            else:
                self.parts[x] = [rows.unsqueeze(1 + x.axes[0]) if x.axes else rows]
        return self.parts[x]

    def _rectangles(self, x: Var, rows: Any) -> Parts:
        order = [0, *(1 + dim for dim in logical_order(x.axes, x.rank))]
        cells = [self.map(x, Sizes.cells, x.lengths, group) for group in self.groups]
        return [take(rows, own, x.dtype).permute(order) for own in cells]

    def rows(self, x: Var) -> Any:
        """The tensor as a batch stores it."""
        parts = self.of(x)
        if len(x.axes) > 1:
            return self._packed(x, parts)
        return parts[0].squeeze(1 + x.axes[0]) if x.axes else parts[0]

    def _packed(self, x: Var, rectangles: Parts) -> Any:
        order = [0, *(1 + dim for dim in stored_order(x.axes, x.rank))]
        cells = [own.permute(order).flatten(0, len(x.axes)) for own in rectangles]
        joined = torch.cat(cells) if len(cells) > 1 else cells[0]
        return joined[self.map(x, Sizes.places, x.lengths)]

    def padded(self, x: Var, rank: int) -> Parts:
        """The tensor's rectangles, with at least `rank` dimensions after the first."""
        if not x.varies:
            return self.of(x) * len(self.groups)
        if len(x.axes) > 1:
            return _with_rank(self.of(x), x, rank)
        if x.axes:
            parts = self._once((x, "padded"), lambda: self._rectangles(x, self.rows(x)))
        else:
            parts = [take(self.rows(x), index, x.dtype) for index in self.members(x)]
        return _with_rank(parts, x, rank)

    def members(self, like: Var) -> Parts:
        return [self.map(like, Sizes.members, group) for group in self.groups]

    def unpadded(self, out: Var, rectangles: Parts) -> Parts:
        """The parts of `out`, from its rectangles."""
        if len(out.axes) > 1:
            return rectangles
        rows = self._packed(out, rectangles)
        return [rows.unsqueeze(1 + out.axes[0]) if out.axes else rows]

    def real(self, x: Var, dim: int) -> Parts:
        """For each of the rectangles of `x`, a mask that is false at the padding of a length."""
        key = (slice(None), *(slice(None) if d == dim else None for d in range(x.rank)))
        return [self.map(x, Sizes.real, x.shape[dim], group)[key] for group in self.groups]

    def owners(self, out: Var) -> Parts:
        """The example of each entry along the first dimension of the parts of `out`."""
        if len(out.axes) > 1:
            return self.members(out)
        return [self.map(out, Sizes.owners if out.axes else Sizes.examples, *out.lengths)]

    def aligned(self, x: Any, out: Var, rank: int | None = None) -> Parts:
        """An operand that broadcasts against `out`, for each of the parts of `out`."""
        rank = out.rank if rank is None else rank
        count = len(self.groups) if len(out.axes) > 1 else 1
        if not isinstance(x, Var):
            return [x] * count
        if not x.varies:
            return self.of(x) * count
        decline_if(x.device != out.device or len(x.axes) > len(out.axes))
        if len(out.axes) > 1:
            return self.padded(x, rank)
        if x.axes or not out.axes:
            return _with_rank(self.of(x), x, rank)
        return _with_rank([take(self.rows(x), self.owners(out)[0], x.dtype)], x, rank)

    def shapes(self, out: Var) -> list[list[Any]]:
        """The shape of each part of `out`."""
        if len(out.axes) > 1:
            return [self.padded_shape(out, out.shape, group) for group in self.groups]
        static = [1 if isinstance(size, str) else size for size in out.shape]
        return [[self.owners(out)[0].size(0), *static]]

    def padded_shape(self, like: Var, shape: Sequence[Any], group: int) -> list[Any]:
        sizes = [
            self.map(like, Sizes.real, size, group).size(1) if isinstance(size, str) else size
            for size in shape
        ]
        return [self.members(like)[group].size(0), *sizes]

    def finish(self, outputs: Sequence[Var]) -> tuple[fx.GraphModule, list[Var | Map]]:
        """The graph, and what to give it. It returns the outputs' rows and then one to check."""
        # A compiler drops the copy, unless the rows would share memory with an input.
        dense = torch.contiguous_format
        rows = [
            self.rows(x).clone(memory_format=dense) if x.varies else self.rows(x) for x in outputs
        ]
        # Not a sum, for which Inductor would compile again once it is long.
        peaks = [x.abs().amax().float() for x in self.must_be_finite]
        rows += [sum(peaks[1:], peaks[0])] if peaks else []
        self._graph.output(tuple(x.node for x in rows))
        for node in reversed(self._graph.nodes):
            if not node.users and node.op != "output":
                self._graph.erase_node(node)
        given = [self.inputs[node] for node in self._graph.nodes if node.op == "placeholder"]
        return fx.GraphModule({}, self._graph), given


def _with_rank(parts: Parts, x: Var, rank: int) -> Parts:
    key = (slice(None), *[None] * (rank - x.rank))
    return [part[key] for part in parts] if rank > x.rank else parts
