"""Keep the results that an example never uses out of its gradient.

The loop's backward pass never visits them. Ours visits the op for all its examples at once, with
a gradient of zero for those that dropped out, and zero times an infinite derivative is NaN.

The forward pass only labels autograd's nodes. If the backward pass finds an example without a
gradient where a batch was narrowed, the nodes above check their results. Only if one finds NaN, or
zeros that no example may use, is the whole graph walked, to learn which examples use each node.
"""

import functools
import heapq
import math
import re
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.hooks import unserializable_hook

from matchbox import private
from matchbox.errors import refusal
from matchbox.masked.absorbing import Gradients, has_nan, rerun_absorbing
from matchbox.state.lanes import ACTIVE, Lanes
from matchbox.values.layout import Layout, index_tensor

# From the bits of a node's examples to those of each of its inputs.
Route = Callable[[int], Iterable[int]]

_ALL = -1
# A node's `metadata` has these keys, and the layout of each output that holds a batch's rows.
_ROUTE, _USERS, _EXIT, _WATCHED, _CHECKED = "route", "users", "exit", "watched", "checked"
_MOVES, _REQUIRED, _LEAVES, _FOLLOWED = "moves", "required", "leaves", "followed"
_RENUMBERS, _COPY, _PLAIN, _WHOLE = "renumbers", "copy", "plain", "whole"
_OPAQUE, _ACROSS, _POOLED = "opaque", "across", "pooled"
BYPASSED = "_bypassed"  # On a copy of a fork's result, past which gradients may reach that.
CONSTANT = "_constant_for"  # On a leaf: the bits of the examples that require no gradient.
_LABELLING = ContextVar("matchbox.labelling", default=True)


def _notes(tensor: Tensor) -> dict[Any, Any] | None:
    with private.unobserved():
        node = tensor.grad_fn
    return node.metadata if node is not None and _LABELLING.get() else None  # type: ignore[return-value]


def label(rows: Tensor, layout: Layout) -> None:
    """Record whose rows these are."""
    if (node := rows.grad_fn) is not None and _LABELLING.get():
        node.metadata.setdefault(rows.output_nr, layout)  # type: ignore[attr-defined]
    elif node is None and rows.requires_grad:
        follow(rows)


@contextmanager
def unlabelled() -> Iterator[None]:
    """For code that numbers the examples in a way of its own, but keeps them apart."""
    token = _LABELLING.set(False)
    try:
        yield
    finally:
        _LABELLING.reset(token)


def routed(result: Tensor, route: Route, renumbers: bool = True) -> Tensor:
    """Record which examples of its inputs an op's result holds."""
    if (notes := _notes(result)) is not None:
        notes[_ROUTE], notes[_RENUMBERS] = route, renumbers
        notes[_ACROSS] = renumbers and ACTIVE.get() is None
    return result


def joined(result: Tensor, parts: Sequence[Lanes] | Lanes, holders: Sequence[Lanes] = ()) -> Tensor:
    """`routed` for a `cat` or `stack` of a tensor for each part, or for each lane.

    `holders` are the lanes of those tensors, which may come from around the running fork.
    """

    def route(bits: int) -> Iterable[int]:
        own = parts.singles() if isinstance(parts, Lanes) else parts
        return [
            bits & part.bits
            if part.cohort.fork is holder.cohort.fork
            else part.some(bits & part.bits).owning(holder).bits
            for part, holder in zip(own, holders or own, strict=True)
        ]

    first = parts if isinstance(parts, Lanes) else parts[0]
    return routed(result, route, first.cohort.fork is not None)


def lent(rows: Tensor, holders: Lanes, items: Lanes) -> Tensor:
    """The rows of `holders`, for an op that reads them on behalf of their `items` in a fork."""
    if not rows.requires_grad or not torch.is_grad_enabled():
        return rows
    if items.owning(holders).count < holders.count:
        watch(rows)
    return joined(rows.view_as(rows), [items], [holders])


def copied(
    result: Tensor, source: Tensor, index: Callable[[], Any], counts: Sequence[int] = ()
) -> None:
    """Record that `result` is `source[index()]`, and in the loop would be those very tensors.

    With `counts`, `source` is the `cat` of tensors with so many rows, and those are meant.
    """
    if (notes := _notes(result)) is not None and (node := source.grad_fn) is not None:
        notes[_COPY] = node, None if counts else source.output_nr, index, counts or [len(source)]


def copied_plain(result: Tensor, values: Sequence[Any]) -> None:
    """Record that for some examples `result` would be one of the plain tensors in `values`."""
    plain = [x for x in values if type(x) in (Tensor, torch.nn.Parameter) and x.requires_grad]
    if plain and (notes := _notes(result)) is not None:
        notes[_PLAIN] = [(x.grad_fn or id(x), x.output_nr) for x in plain]


def plain_originals(node: Any) -> list[tuple[Any, int]]:
    """The edges to those of `copied_plain`. A leaf has its id in the place of a node."""
    return [] if node is None else list(node.metadata.get(_PLAIN, ()))


def originals(node: Any) -> tuple[Sequence[tuple[Any, int]], Sequence[int], Any] | None:
    """For the node of a `copied` result: the edges to its sources, their rows, and the index."""
    if node is None or _COPY not in node.metadata:
        return None
    source, output, index, counts = node.metadata[_COPY]
    return source.next_functions if output is None else [(source, output)], counts, index()


def moving(result: Tensor) -> Tensor:
    """Record that a custom function only moves gradients. It may not be run twice in a pass."""
    if (node := result.grad_fn) is not None:
        node.metadata[_MOVES] = True  # type: ignore[index]
    return result


def opaque(result: Tensor) -> None:
    """Record that the result may come from a compiled graph, whose gradient cannot be mended."""
    if private.function_of(node := result.grad_fn) is not None:
        node.metadata[_OPAQUE] = True  # type: ignore[union-attr,index]


def pooled(result: Tensor) -> Tensor:
    """Record that each example's part of a result depends on the other examples."""
    if (node := result.grad_fn) is not None:
        node.metadata[_POOLED] = True  # type: ignore[index]
    return result


def is_pooled(node: Any) -> bool:
    return _POOLED in node.metadata or private.function_of(node) is private.SYNC_BATCH_NORM


def is_across(node: Any) -> bool:
    """Whether code that sees all examples has taken a node's rows, and so may have mixed them."""
    return bool(node.metadata.get(_ACROSS))


def labels(node: Any) -> dict[int, Layout]:
    """The layouts of those of a node's outputs that are a batch's rows."""
    return {key: layout for key, layout in node.metadata.items() if type(key) is int}


def holds_examples(node: Any) -> bool:
    return any(type(key) is int or key is _ROUTE for key in node.metadata)


def examples_by_input(node: Any) -> list[int] | None:
    """For a node that joins the values of several sets of examples: the bits of each set."""
    notes = node.metadata
    return list(notes[_ROUTE](_ALL)) if _ROUTE in notes and not notes[_RENUMBERS] else None


def usage(roots: Iterable[Any], bits: int) -> dict[Any, int]:
    """The lanes that use each node, if these examples start a backward pass from those nodes."""
    walk = _Walk(through_exits=True)
    for root in roots:
        walk.start(root, bits)
    for _ in walk.go_on():
        pass
    return {node: users for node, (users, _) in walk.usage.items()}


def suspect_idle() -> None:
    """For a running node, which has found that some examples gave it no gradient."""
    _pass().walk()


def watch(rows: Tensor) -> None:
    """Record that something is about to use the rows of some examples only."""
    with private.unobserved():
        node: Any = rows.grad_fn
    if node is not None and _WATCHED not in (notes := node.metadata) and _LABELLING.get():
        notes[_WATCHED] = True
        node.register_prehook(_look_for_idle)


def leave(rows: Tensor, bits: int = _ALL) -> Tensor:
    """The rows as a plain tensor. If that gets a gradient, these examples have used them."""
    if _notes(rows) is None:
        return rows
    with private.unobserved(), torch.enable_grad():
        rows = rows.view_as(rows)  # A node of its own, which runs only if this tensor is used.
    _exit(rows, lambda gradients: _pass().start(bits, bits != _ALL))
    return rows


def leave_apart(pieces: Sequence[Tensor], lanes: Lanes) -> Sequence[Tensor]:
    """`leave` for the results of one op that gives a plain tensor for each lane."""

    def start(gradients: Sequence[Tensor | None]) -> None:
        used = lanes.where(np.array([gradient is not None for gradient in gradients]))
        _pass().start(used.bits, used.count < lanes.count)

    if pieces:
        _exit(pieces[0], start)
    return pieces


def _exit(tensor: Tensor, start: Callable[[Any], None]) -> None:
    def hook(gradients: Sequence[Tensor | None]) -> None:
        if any(gradient is not None for gradient in gradients):
            start(gradients)

    if (notes := _notes(tensor)) is not None:
        notes[_EXIT], notes[_ACROSS] = True, ACTIVE.get() is None
        with private.unobserved():
            tensor.grad_fn.register_prehook(hook)  # type: ignore[union-attr]


def users_of_output(output: int) -> int:
    """The bits of the examples that use one output of the node which autograd is running."""
    if (current := _pass()).suspects:
        current.walk()
    running, usage, bits = private.running_node(), current.usage, 0
    for node, state in usage.items():
        edges = node.next_functions
        for edge, (users, _) in zip(edges, _routes(node.metadata, state, len(edges)), strict=True):
            bits |= users if edge == (running, output) else 0
    return bits if running in usage else _ALL


def users(gradient: Tensor | None, output: int) -> int:
    """`users_of_output`, for a hook on the rows that are getting this gradient."""
    with private.unobserved():
        if gradient is None or gradient.is_meta or not _may_have_idle(gradient):
            return 0 if gradient is None else _ALL
    _pass().walk()
    return users_of_output(output)


class _Book:
    """A hook that records which examples have taken part in the backward passes through rows."""

    def __init__(self, rows: Tensor) -> None:
        self._rows, self._output = weakref.ref(rows), rows.output_nr
        self.latest = _ALL  # The bits of those in the latest pass.
        self._users, self._gradient = _ALL, self._rows

    def users(self, gradient: Tensor | None) -> int:
        return 0 if gradient is None else self._users if self._gradient() is gradient else _ALL

    def record(self, gradient: Tensor, users: int) -> None:
        self._users, self._gradient = users, weakref.ref(gradient)

    def _kept(self) -> tuple[Tensor | None, int]:
        with private.unobserved():
            rows = self._rows()
            kept = rows.grad if rows is not None and (rows.is_leaf or rows.retains_grad) else None
            return kept, 0 if kept is None else private.version(kept)

    def __call__(self, gradient: Tensor | None) -> None:
        self.latest = users(gradient, self._output)
        old, version = self._kept()
        all_users, before = self.users(old) | self.latest, (id(old), version)

        def commit() -> None:  # `torch.autograd.grad` adds nothing to a leaf's.
            new, version = self._kept()
            if new is not None and (id(new), version) != before:
                self.record(new, all_users)

        private.after_pass(commit)


def follow(rows: Tensor) -> _Book:
    """From now on, record who has a part in the gradient of these rows."""
    with private.unobserved():
        if (book := _book(rows)) is None:
            rows.register_hook(unserializable_hook(book := _Book(rows)))  # type: ignore[no-untyped-call]
            mark_followed(rows)
    return book


def mark_followed(tensor: Tensor) -> None:
    if tensor.grad_fn is not None:
        tensor.grad_fn.metadata[_FOLLOWED] = True  # type: ignore[index]


def is_followed(node: Any) -> bool:
    """Whether the user has asked for the gradient that goes through a node."""
    return _FOLLOWED in node.metadata


def _book(rows: Tensor) -> _Book | None:
    return next((hook for hook in private.hooks_of(rows) if type(hook) is _Book), None)


def contributors(rows: Tensor, gradient: Tensor) -> int:
    """The bits of the examples that have a part in the `grad` of these rows."""
    return book.users(gradient) if (book := _book(rows)) else _ALL


def set_contributors(rows: Tensor, bits: int) -> None:
    """For a `grad` that has just been assigned."""
    if rows.requires_grad and rows.grad is not None:
        follow(rows).record(rows.grad, bits)


def requiring(rows: Tensor, bits: int) -> int:
    """Those of some examples for which the rows depend on a tensor that requires a gradient."""
    with private.unobserved():
        root: Any = rows.grad_fn
        if root is None:
            return bits & ~vars(rows).get(CONSTANT, 0) if rows.requires_grad else 0
    return _requiring(root, bits)


def _requiring(root: Any, bits: int) -> int:
    found, seen, waiting = 0, dict[Any, int](), [(root, bits)]
    while waiting and found != bits:
        node, own = waiting.pop()
        notes, edges = node.metadata, node.next_functions
        own &= (_labelled(notes) or _ALL) & ~found & ~seen.get(node, 0)
        seen[node] = seen.get(node, 0) | own
        if not edges and hasattr(node, "variable"):
            own &= ~vars(node.variable).get(CONSTANT, 0)
        found |= own & (notes.get(_REQUIRED, 0) if edges and _EXIT not in notes else _ALL)
        own &= ~found
        if own and notes.get(_RENUMBERS):  # Usually all that went into these requires a gradient.
            above = zip(edges, notes[_ROUTE](own), strict=True)
            if all(not part or (x and _requiring(x, part) == part) for (x, _), part in above):
                found, own = found | own, 0
        while own and notes.get(_RENUMBERS):  # Above it, the bits are those of other lanes.
            own ^= (bit := own & -own)
            above = zip(edges, notes[_ROUTE](bit), strict=True)
            if any(x is not None and part and _requiring(x, part) for (x, _), part in above):
                found |= bit
        if own:
            routes = zip(edges, _routes(notes, (own, own), len(edges)), strict=True)
            waiting += [(child, part) for (child, _), (part, _) in routes if child is not None]
    root.metadata[_REQUIRED] = root.metadata.get(_REQUIRED, 0) | found
    return found


def require_whole_gradient(x: Tensor) -> None:
    """Before the user asks for the gradient of a batch, or watches it."""
    if BYPASSED in vars(x):
        raise refusal(
            "This tensor comes from a loop whose steps ran at once, and only a part of its "
            "gradient passes through it. Call retain_grad() on it inside the loop, which keeps "
            "the steps in order."
        )
    with private.unobserved():
        node: Any = getattr(x, "_rows", x).grad_fn
    if _merged_from(node) is not None and _WHOLE not in node.metadata:
        node.metadata[_WHOLE] = node.register_prehook(_require_no_bypass) is not None


def _merged_from(node: Any) -> Any:
    """The node of the `cat` that a merge has copied its rows from."""
    source, output, *_ = (node and node.metadata.get(_COPY)) or (None, None)
    return source if output is None else None


def _require_no_bypass(gradients: Sequence[Tensor | None]) -> None:
    """In the loop, a merged value is one of its sources, and has the gradient of all their uses."""
    consumers, waiting = _pass().consumers(), [(private.running_node(), _ALL)]
    while waiting:
        node, bits = waiting.pop()
        if (joint := _merged_from(node)) is None:
            continue
        for edge, own in zip(joint.next_functions, joint.metadata[_ROUTE](bits), strict=True):
            others = consumers.get(edge, ()) if edge[0] is not None else ()
            if any(other is not joint and users & own for other, users in others):
                raise refusal(
                    "A hook or retain_grad() would miss a part of this tensor's gradient: a branch "
                    "or loop chose it among tensors that are also used under other names. Call it "
                    "where each of those is made, or on a clone() of this one."
                )
            waiting += [(edge[0], own)] if own else []


def require(rows: Tensor, bits: int) -> None:
    """After `requires_grad_()`: the examples whose rows were constants are leaves now."""
    with private.unobserved():
        if (node := rows.grad_fn) is not None:
            if not (bits := bits & ~requiring(rows, bits)):
                return
            for key in (_REQUIRED, _LEAVES):
                node.metadata[key] = node.metadata.get(key, 0) | bits  # type: ignore[attr-defined,index]
            rows.retain_grad()
        elif CONSTANT in vars(rows):
            vars(rows)[CONSTANT] &= ~bits
    follow(rows)


def leaves(rows: Tensor) -> int:
    return int((_notes(rows) or {}).get(_LEAVES, 0))


class _Walk:
    """Spreads the exits' users up the graph. Latest first, so a node is usually seen once."""

    def __init__(self, through_exits: bool = False) -> None:
        self._through_exits = through_exits
        self.usage: dict[Any, tuple[int, int]] = {}  # By node: who uses it, and whom it holds.
        self._waiting: list[tuple[int, int, Any]] = []
        self._queued: set[Any] = set()

    def start(self, node: Any, bits: int) -> None:
        self.usage[node] = bits, bits
        heapq.heappush(self._waiting, (-private.age(node), id(node), node))

    def go_on(self, oldest: int = 0) -> Iterator[tuple[Any, dict[Any, Any], int]]:
        """Visit the nodes down to an age. Yields those with idle examples, and their users."""
        usage, waiting, queued = self.usage, self._waiting, self._queued
        while waiting and -waiting[0][0] >= oldest:
            node = heapq.heappop(waiting)[2]
            queued.discard(node)
            state, notes, edges = usage[node], node.metadata, node.next_functions
            if notes and (held := _labelled(notes)) is not None:
                state = usage[node] = state[0] & held & notes.get(_USERS, _ALL), held
            if state[0] != state[1] and edges:
                yield node, notes, state[0]
            for (child, _), own in zip(edges, _routes(notes, state, len(edges)), strict=True):
                if child is None:
                    continue
                if (old := usage.get(child)) is not None:
                    own = old[0] | own[0], old[1] | own[1]
                # In a backward pass, an exit speaks for itself.
                if own != old and (_EXIT not in child.metadata or self._through_exits):
                    usage[child] = own
                    if child not in queued:
                        queued.add(child)
                        heapq.heappush(waiting, (-private.age(child), id(child), child))


class _Pass:
    """What is known during one backward pass."""

    def __init__(self) -> None:
        self._whole, self._recent = _Walk(), _Walk()  # The second stops at the running node.
        self.usage = self._whole.usage
        self._walking = False
        self._consumers: tuple[int, dict[Any, list[tuple[Any, int]]]] = 0, {}
        self.suspects: set[Any] = set()
        self._spared: list[Any] | None = []  # Nodes that can pass a NaN on, but cannot make one.

    def clear(self) -> None:
        self._whole, self._recent, self.usage = _Walk(), _Walk(), {}
        self._consumers = 0, {}
        self.suspects.clear()

    def consumers(self) -> dict[Any, list[tuple[Any, int]]]:
        """For each edge of the graph, the nodes that have it, and for which examples."""
        self.walk()
        if self._consumers[0] != len(self.usage):
            found: dict[Any, list[tuple[Any, int]]] = {}
            self._consumers = len(self.usage), found
            for node, state in self.usage.items():
                edges = node.next_functions
                routes = _routes(node.metadata, state, len(edges))
                for edge, (users, _) in zip(edges, routes, strict=True):
                    found.setdefault(edge, []).append((node, users))
        return self._consumers[1]

    def start(self, bits: int, walk: bool) -> None:
        """These examples use the exit that is running."""
        for each in (self._whole, self._recent):
            each.start(private.running_node(), bits)
        if walk or self._walking:
            self.walk()

    def suspect(self, node: Any) -> None:
        """Have the nodes from here up check their results, until one that looks for itself."""
        waiting, seen = [] if self._walking else [node], self.suspects
        while waiting:
            node = waiting.pop()
            notes, edges = node.metadata, node.next_functions
            if edges and _CHECKED not in notes and not _moves(node, notes):
                notes[_CHECKED] = node.register_hook(_drop_idle) is not None
            for child, _ in edges:
                if child is not None and child not in seen:
                    seen.add(child)
                    if _WATCHED not in (above := child.metadata) and _EXIT not in above:
                        waiting.append(child)

    def has_walked(self, results: Gradients, gradients: Gradients) -> bool:
        """Walk, unless a node's results would be the same whoever used it."""
        if not self._walking:
            sums = list(map(_magnitude, results))
            if any(map(math.isnan, sums)) or (0 in sums and not self._are_used(sums, gradients)):
                self.walk()
        return self._walking

    def _are_used(self, sums: list[float], gradients: Gradients) -> bool:
        """Whether an example surely uses each input of the running node that may have got zeros."""
        node = private.running_node()
        if _ROUTE not in node.metadata and any(
            x is not None and _magnitude(x) > 0 for x in gradients
        ):
            return True
        for _ in self._recent.go_on(private.age(node)):
            pass
        routes = _routes(node.metadata, self._recent.usage.get(node, (0, 0)), len(sums))
        return all(total or users for total, (users, _) in zip(sums, routes, strict=True))

    def walk(self) -> None:
        """Learn who uses each node, and have those with idle examples check their results."""
        self._walking = True
        for node, notes, users in self._whole.go_on():
            if _CHECKED not in notes:
                self._check(node, notes, users)

    def _check(self, node: Any, notes: dict[Any, Any], users: int) -> None:
        if self._spared is not None and users and _moves(node, notes):
            self._spared.append(node)
        else:
            notes[_CHECKED] = node.register_hook(_drop_idle) is not None

    def check_all(self) -> None:
        spared, self._spared = self._spared, None
        for node in spared or ():
            if _CHECKED not in node.metadata:
                self._check(node, node.metadata, _ALL)


_PASSES: "weakref.WeakValueDictionary[int, _Pass]" = weakref.WeakValueDictionary()


def _pass() -> _Pass:
    key = private.running_pass()
    if (found := _PASSES.get(key)) is None:
        found = _PASSES[key] = _Pass()
        private.after_pass(found.clear)  # Autograd owns it, and so frees it after an error too.
    return found


def is_batchs_pass() -> bool:
    """Whether the running backward pass has come through a batch."""
    return private.running_pass() in _PASSES


def _labelled(notes: dict[Any, Any]) -> int | None:
    """The bits of the examples that a node's outputs hold."""
    bits = None
    for key, layout in notes.items():
        if type(key) is int:
            bits = (bits or 0) | layout.lanes.bits
    return bits


def _routes(notes: dict[Any, Any], state: tuple[int, int], count: int) -> Iterable[tuple[int, int]]:
    if _ROUTE in notes:
        return zip(*map(notes[_ROUTE], state), strict=True)
    return [state] * count


def _moves(node: Any, notes: dict[Any, Any]) -> bool:
    kind: Any = type(node)
    return _MOVES in notes or (_ROUTE not in notes and _only_moves(kind))


@functools.cache
def _only_moves(kind: Any) -> bool:
    """Whether a node is one of PyTorch's formulas, and keeps no values of the forward pass."""
    positions = {"index", "indices", "mask", "condition"}
    return bool(re.search(r"Backward\d+$", kind.__name__)) and private.saved(kind) <= positions


def _look_for_idle(gradients: Sequence[Tensor | None]) -> None:
    """On the CPU a glance can save the walk. Elsewhere it would wait for the device."""
    with private.unobserved():
        for gradient in gradients:
            if gradient is not None and not gradient.is_meta and _may_have_idle(gradient):
                return _pass().suspect(private.running_node())


def _may_have_idle(gradient: Tensor) -> bool:
    if not gradient.is_cpu or gradient.layout is not torch.strided or private.is_transforming():
        return True
    if not gradient.numel():
        return False
    first = gradient.as_strided(size := gradient.shape[:1], gradient.stride()[:1])
    return 0 in first.tolist() if size and size[0] < 256 else not first.all()


def _magnitude(gradient: Tensor | None) -> float:
    """0 if a gradient may be all zeros, and NaN if it may need mending in any other way."""
    if gradient is None or gradient.is_meta:
        return 1
    if gradient.requires_grad or gradient.layout is not torch.strided:
        return math.nan
    return abs(private.unwrapped(gradient).sum().item())


def _drop_idle(results: Sequence[Tensor | None], gradients: Sequence[Tensor | None]) -> Any:
    """A node's results as if it held only the examples that use it. No finite value changes."""
    if not (current := _pass()).has_walked(results, gradients):
        return None
    state = current.usage.get(node := private.running_node())
    if state is None or state[0] == state[1]:
        return None
    edges, mended, again = node.next_functions, list(results), None
    for at, (users, held) in enumerate(_routes(node.metadata, state, len(edges))):
        result, (child, output) = results[at], edges[at]
        if result is None or users == held or result.is_meta:
            continue
        if not users and (result.is_sparse or not private.unwrapped(result).nan_to_num().any()):
            mended[at] = None  # Not zeros, which an optimiser would take a step for.
        elif (wrong := has_nan(result)) or result.requires_grad:
            current.check_all()
            layout = child.metadata.get(output)
            if layout is not None and layout.total == result.size(0):
                mended[at] = _without_idle(result, layout, users)
            elif wrong and _OPAQUE in node.metadata:
                if not any(x is not None and not x.isfinite().all() for x in gradients):
                    raise refusal(
                        "A compiled graph's gradient is NaN, perhaps only because of examples that "
                        "do not use its result. Call it for the others alone, or uncompiled."
                    )
            elif wrong and _MOVES not in node.metadata:
                again = again or rerun_absorbing(node, gradients, results)
                mended[at] = again[at]
    return tuple(mended)


def _without_idle(rows: Tensor, layout: Layout, users: int) -> Tensor:
    idle = np.array([not users >> lane & 1 for lane in layout.lanes.ids.tolist()])[layout.owners]
    flags = index_tensor(idle, rows.device).view(-1, *[1] * (rows.dim() - 1))
    rows = rows.masked_fill(flags & (rows.isnan() | (rows == 0)), 0)
    used_by(rows, layout, users)
    return rows


def used_by(rows: Tensor, layout: Layout, users: int) -> None:
    """For rows that a backward pass has made: idle examples are idle in a second derivative too."""
    if (node := rows.grad_fn) is not None:
        node.metadata.update({0: layout, _USERS: users})  # type: ignore[attr-defined]
        node.register_prehook(lambda _: _pass().walk())
