"""Each example's own gradient of a tensor that all examples share.

That is what a backward pass from one example's loss gives, and for any graph it can be had so. But
usually one pass does for all. It stops at the nodes where shared tensors met the rows. Rules split
those nodes' results by example, and the parts go through the shared rest of the graph under `vmap`.
"""

import contextlib
import functools
import math
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from matchbox import private
from matchbox.diagnostics import report
from matchbox.dispatch.autograd import replays, splits
from matchbox.dispatch.autograd.copies import Edge
from matchbox.dispatch.autograd.splits import Link
from matchbox.errors import refusal
from matchbox.masked import MaskedBatch, unused, wrap
from matchbox.masked.gathering import take
from matchbox.state.lanes import Lanes
from matchbox.values.layout import Layout, index_tensor

_SMALL = 2**16
_UNUSED = (
    "One of the differentiated Tensors appears to not have been used in the graph. Set "
    "allow_unused=True if this is the desired behavior."
)


class _Use(NamedTuple):
    """One edge into a node, seen from there."""

    node: Any
    link: Link
    among: Layout | None  # Who owns the terms of its split.
    users: int  # The bits of the examples whose gradient comes this way.


class _Graph:
    """The nodes between the roots and the wanted edges, and where each gradient can be split."""

    def __init__(self, roots: list[Any], wanted: set[Edge], lanes: Lanes, replay: bool) -> None:
        self.lanes, self._wanted = lanes, wanted
        self._replayed: dict[Any, list[Link]] = {}
        self.sites: list[_Use] = []  # The edges from nodes with rows to those that are shared.
        self.held: dict[Edge, Layout] = {}  # The edges to a batch's rows.
        self.shared: set[Any] = set()
        self.users: dict[Edge, int] = defaultdict(int)
        self._places = np.full(lanes.total, -1)
        self._places[lanes.ids] = np.arange(lanes.count)
        self._most = max(sum(map(_size, wanted)), _SMALL)
        self._ends = {node for node, _ in wanted}
        self._needed: set[Any] = set()
        self._has_rows: set[Any] = set()  # It or a node that it was computed from holds a batch.
        order = self._survey(roots, replay)
        if any(map(unused.is_pooled, order)):
            raise refusal(
                "BatchNorm in training pools all examples, so none has a gradient of its own. "
                "Use GroupNorm or LayerNorm, or put that layer in eval() mode."
            )
        if any(map(unused.is_across, order)):  # Then the rows may be other examples' too.
            self.users.update({edge: lanes.bits for edge in wanted if edge[0] in self._needed})
            return
        self._usage = unused.usage(roots, lanes.bits)
        with private.observed():  # A checkpoint may run again when a rule reads what is saved.
            self._trace(roots, order)

    def counts_twice(self) -> bool:
        """A second derivative may have a site within a replayed op, whose result reaches it too."""
        within: set[Any] = set()
        for node, links in self._replayed.items():
            ends, waiting = {None, *(link.edge[0] for link in links)}, [node]
            while waiting:
                found = {x for x, _ in waiting.pop().next_functions} - ends - within
                within |= found
                waiting += found
        return not within.isdisjoint(x.node for x in self.sites)

    def _survey(self, roots: list[Any], replay: bool) -> list[Any]:
        """The nodes that lead to a wanted edge, each ahead of those that it has an edge to."""
        children: dict[Any, list[Any]] = {}
        parents, waiting = Counter[Any](), list(roots)
        while waiting:
            if (node := waiting.pop()) not in children:
                edges = node.next_functions
                if replay and (links := replays.links(node)) and unused.labels(node):
                    self._replayed[node], edges = links, [link.edge for link in links]
                own = children[node] = [x for x, _ in edges if x is not None]
                parents.update(own)
                waiting += own
        order = [root for root in roots if not parents[root]]
        for node in order:
            for child in children[node]:
                parents[child] -= 1
                if not parents[child]:
                    order.append(child)
        for node in reversed(order):
            if node in self._ends or not self._needed.isdisjoint(children[node]):
                self._needed.add(node)
            if not self._has_rows.isdisjoint(children[node]) or unused.holds_examples(node):
                self._has_rows.add(node)
        return [node for node in order if node in self._needed]

    def _trace(self, roots: list[Any], order: list[Any]) -> None:
        """Find out who owns each node's gradient, or else whether it arrives split."""
        uses: dict[Any, list[_Use]] = defaultdict(list)
        for node in order:
            own, labels = uses.pop(node, []), unused.labels(node)
            if not own and node not in roots:  # It lies within an op that a link has skipped.
                continue
            owners = [labels.get(x.link.edge[1], x.link.owner) for x in own] or [*labels.values()]
            owner = owners[0] if all(_same(x, owners[0]) for x in owners) else None
            users = 0
            for use in own:
                users |= use.users
                if use.link.edge in self._wanted:
                    self.users[use.link.edge] |= use.users
            for output, layout in labels.items():
                self.held[node, output], users = layout, self._users(node, layout.lanes)
            if (owner is None or node in self._ends) and self._is_shared(node, own):
                self.shared.add(node)
                self.sites += [x for x in own if x.node not in self.shared]
                links = [Link(edge) for edge in node.next_functions]
            else:
                replayed = self._replayed.get(node)
                links = replayed or splits.links(node, owner, self._wanted, self.lanes)
            for link in links:
                if link.edge[0] in self._needed:
                    among = link.among or owner
                    bits = users & among.lanes.owning().bits if among else users
                    uses[link.edge[0]].append(_Use(node, link, among, bits))

    def _is_shared(self, node: Any, uses: list[_Use]) -> bool:
        """One that is larger than all the inputs likely holds rows. A copy for each is too much."""
        return node not in self._has_rows and all(
            x.node in self.shared or (x.link.split and _size(x.link.edge) <= self._most)
            for x in uses
        )

    def _users(self, node: Any, held: Lanes) -> int:
        bits = self._usage.get(node, 0)
        if held.cohort.fork is not None:
            bits = held.some(bits & held.bits).owning().bits if bits & held.bits else 0
        return bits & self.lanes.bits

    def rows(self, site: _Use, terms: splits.Terms) -> tuple[Any, ...]:
        """The place in `lanes` of each term's example, or -1 if it has none. Then the terms."""
        assert site.among is not None
        held, size = site.among.lanes, len(terms.rows[0])
        counts: Any = size if held.count == 1 else splits.row_counts(site.among, size)
        places = self._places[held.owners(self.lanes)].repeat(counts)
        users = site.users if held.cohort.fork is None else self._usage.get(site.node, 0)
        idle = _idle(held, users)
        rows = [x if idle is None else _tamed(x, idle.repeat(counts)) for x in terms.rows]
        if torch.is_grad_enabled() and held.cohort.fork is None:  # For a second derivative.
            rows = [x.view_as(x) for x in rows]
            for x in rows:
                unused.label(x, site.among)
                if idle is not None:
                    unused.used_by(x, site.among, users)
        return places, *rows


def _size(edge: Edge) -> int:
    return math.prod(private.output_of(*edge).shape)


def _idle(lanes: Lanes, users: int) -> Any:
    """A flag for each lane, unless all are users."""
    return ~np.isin(lanes.ids, lanes.some(lanes.bits & users).ids) if lanes.bits & ~users else None


def _tamed(rows: Tensor, idle: Any) -> Tensor:
    """The loop never visits an unused result, so zero times inf must be no NaN there."""
    return rows.masked_fill(_flags(idle, rows) & ~rows.isfinite(), 0)


def _flags(flags: Any, rows: Tensor) -> Tensor:
    return index_tensor(flags, rows.device).view(-1, *[1] * (rows.dim() - 1))


def _same(a: Layout | None, b: Layout | None) -> bool:
    if a is b or a is None or b is None:
        return a is b
    return a.lanes == b.lanes and (a.lanes.count == 1 or np.array_equal(a.counts, b.counts))


def gradients(
    lanes: Lanes,
    outputs: list[MaskedBatch],
    seeds: list[Tensor],
    inputs: list[Tensor],
    options: dict[str, Any],
) -> list[tuple[Any, int]]:
    """For each input, a batch of gradients or None, and the bits of the examples that use it."""
    replays.expect()
    with private.unobserved(), torch.set_grad_enabled(bool(options.get("create_graph"))):
        roots, layouts = [x._rows for x in outputs], [x._layout for x in outputs]
        if not all(x.requires_grad for x in (*roots, *inputs)):
            torch.autograd.grad(roots, inputs, seeds)  # For PyTorch's own error.
        with torch.enable_grad():  # Each root gets a node that nothing else has an edge to.
            roots = [wrap(x._rows.view_as(x._rows), x._layout)._rows for x in outputs]
        edges = [get_gradient_edge(x)[:2] for x in inputs]
        starts = [root.grad_fn for root in roots]
        if (graph := _Graph(starts, set(edges), lanes, True)).counts_twice():
            graph = _Graph(starts, set(edges), lanes, False)
        used = {edge: x for edge, x in zip(edges, inputs, strict=True) if edge in graph.users}
        # A hook must get all of one example's gradient at once.
        together = {e for e, x in used.items() if e[0] in graph.shared and not private.is_hooked(x)}
        found = _in_one_pass(graph, roots, seeds, together) if together else {}
        if apart := {edge: x for edge, x in used.items() if edge not in together}:
            found |= _in_turn(graph, roots, layouts, seeds, apart)
        results: list[tuple[Any, int]] = []
        for edge, x in zip(edges, inputs, strict=True):
            rows = found.get(edge)
            if rows is None and options.get("materialize_grads"):
                rows = x.new_zeros(lanes.count, *x.shape, requires_grad=torch.is_grad_enabled())
            elif rows is None and not options.get("allow_unused"):
                raise RuntimeError(_UNUSED)
            own = None if rows is None else wrap(rows, Layout.of(lanes))
            results.append((own, graph.users[edge]))
    return results


def _backward(roots: Any, edges: Sequence[Edge], seeds: Any) -> Sequence[Tensor | None]:
    inputs = [GradientEdge(*edge) for edge in edges]
    with private.observed():  # For the ops of hooks and checkpoints.
        return torch.autograd.grad(roots, inputs, seeds, True, torch.is_grad_enabled(), True, True)


def _in_turn(
    graph: _Graph,
    roots: list[Tensor],
    layouts: list[Layout],
    seeds: list[Tensor],
    inputs: dict[Edge, Tensor],
) -> dict[Edge, Tensor]:
    """A backward pass for each example, in which the others' seeds are zero."""
    start, passes, lanes = time.perf_counter(), [], graph.lanes
    for place, lane in enumerate(lanes.singles()):
        with torch.enable_grad():
            own = [unused.leave(root, lane.bits) for root in roots]
        masked = [
            seed.masked_fill(_flags(layout.owners != place, seed), 0)
            for seed, layout in zip(seeds, layouts, strict=True)
        ]
        # The hooks of an input that this example does not use must not run.
        edges = [
            e for e, x in inputs.items() if graph.users[e] & lane.bits or not private.is_hooked(x)
        ]
        found = dict(zip(edges, _backward(own, edges, masked) if edges else (), strict=True))
        passes.append(list(map(found.get, inputs)))
    if lanes.count > 1:
        reason = "no rule splits a shared tensor's gradient here, so each has a backward pass"
        report.record("grad", reason, time.perf_counter() - start)
    return _stacked(list(inputs), passes)


def _stacked(
    edges: Sequence[Edge], passes: Sequence[Sequence[Tensor | None]]
) -> dict[Edge, Tensor]:
    found = {}
    for edge, column in zip(edges, zip(*passes, strict=True), strict=True):
        if (like := next((x for x in column if x is not None), None)) is not None:
            zeros = torch.zeros(like.shape, dtype=like.dtype, device=like.device)
            found[edge] = torch.stack([zeros if x is None else x.to_dense() for x in column])
    return found


def _in_one_pass(
    graph: _Graph, roots: list[Tensor], seeds: list[Tensor], wanted: set[Edge]
) -> dict[Edge, Tensor]:
    sites = graph.sites
    nodes = {x.node: [(x.node, n) for n in range(private.output_count(x.node))] for x in sites}
    edges = [edge for own in nodes.values() for edge in own]
    held = graph.held if torch.is_grad_enabled() else {}
    edges = list({*edges, *held})
    with torch.enable_grad():
        roots = list(map(unused.leave, roots))
    hooked: dict[Edge, Any] = {}  # For a node that runs, autograd reports what precedes its hooks.
    with contextlib.ExitStack() as stack:
        for node, outputs in nodes.items():
            record = functools.partial(_record, hooked, outputs)
            stack.callback(node.register_prehook(record).remove)
        arrived = dict(zip(edges, _backward(roots, edges, seeds), strict=True)) | hooked
    for edge, layout in held.items():  # So that a second derivative can be split too.
        if (rows := arrived[edge]) is not None and rows.grad_fn and not layout.lanes.cohort.fork:
            unused.label(rows, layout)
    terms: dict[tuple[Any, ...], list[Any]] = defaultdict(list)
    users: dict[Edge, int] = defaultdict(int)
    with private.without_autocast():
        for site in sites:
            given = [arrived[edge] for edge in nodes[site.node]]
            if any(x is not None for x in given):
                with private.unpacking_again(), private.observed():
                    own = site.link.split(given)  # type: ignore[misc]
                if own is not None:
                    key = site.link.edge, own.add, *(x.dtype for x in own.rows)
                    terms[key].append(graph.rows(site, own))
                    users[site.link.edge] |= site.users
        hooked.clear()
        del arrived, given
        parts: dict[Edge, Tensor] = {}
        while terms:
            (edge, add, *_), group = terms.popitem()
            with unused.unlabelled():
                _add(parts, edge, _total(add, group, graph.lanes, private.output_of(*edge)))
        return _carried(parts, users, wanted, graph)


def _record(found: dict[Edge, Any], edges: list[Edge], gradients: Any) -> None:
    found.update(zip(edges, gradients, strict=True))


def _add(totals: dict[Edge, Tensor], edge: Edge, rows: Tensor) -> None:
    totals[edge] = totals[edge] + rows if edge in totals else rows


def _total(add: Any, group: list[Any], lanes: Lanes, like: Any) -> Tensor:
    """All the uses of a weight, such as the steps of a loop, are added up in one kernel."""
    places, *columns = zip(*group, strict=True)
    owners, rows = np.concatenate(places), [torch.cat(x) if len(x) > 1 else x[0] for x in columns]
    if len(owners) and (owners[0] < 0 or (owners[1:] < owners[:-1]).any()):
        order = owners.argsort(kind="stable")[np.count_nonzero(owners < 0) :]
        owners, rows = owners[order], [take(x, order) for x in rows]
    return add(owners, lanes, torch.Size(like.shape), *rows).to(like.dtype)  # type: ignore[no-any-return]


def _carried(
    parts: dict[Edge, Tensor], users: dict[Edge, int], wanted: set[Edge], graph: _Graph
) -> dict[Edge, Tensor]:
    """Take the examples' gradients through the shared nodes, as of `w * mask` or `w.half()`."""
    found, groups = dict[Edge, Tensor](), defaultdict(list)
    for edge, rows in parts.items():
        if edge[0].next_functions:
            groups[users[edge]].append(edge)
        elif edge in wanted:
            found[edge] = rows
    for bits, edges in groups.items():
        idle, stacks = _idle(graph.lanes, bits), [parts[edge] for edge in edges]
        for edge, rows in _mapped(edges, list(wanted), stacks, graph).items():
            _add(found, edge, rows if idle is None else _tamed(rows, idle))
    return found


def _mapped(
    starts: list[Edge], ends: list[Edge], stacks: list[Tensor], graph: _Graph
) -> dict[Edge, Tensor]:
    roots, reached = [GradientEdge(*edge) for edge in starts], list[Edge]()

    def run(seeds: list[Tensor]) -> list[Tensor]:
        own = dict(zip(ends, _backward(roots, ends, seeds), strict=True))
        reached.extend(edge for edge in ends if own[edge] is not None)
        return [x for x in own.values() if x is not None]

    if all(map(splits.can_vmap, graph.shared)):
        with contextlib.suppress(RuntimeError):  # As from a hook that reads a value.
            results = private.vmap(run, stacks)
            return {edge: x.contiguous() for edge, x in zip(reached, results, strict=True)}
    examples = zip(*(stack.unbind() for stack in stacks), strict=True)
    return _stacked(ends, [_backward(roots, ends, seeds) for seeds in examples])
