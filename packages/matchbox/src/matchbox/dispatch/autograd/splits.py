"""Rules that split the gradient which an autograd node sends to a shared tensor, by example.

A node's gradient is *owned* by a layout if its elements, in C order, divide evenly among that
layout's rows. A rule says of each of the node's edges whether the gradient is still owned there, or
how to split it. It reads what the node has saved, so the forward pass does nothing for it.
"""

import functools
import re
from collections.abc import Callable, Container, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from matchbox import private
from matchbox.dispatch.autograd.copies import Edge
from matchbox.masked import unused, wrap
from matchbox.masked.absorbing import Gradients
from matchbox.rules.linalg.contraction import contract
from matchbox.rules.nn import projections
from matchbox.state.call import CALL
from matchbox.state.lanes import Ints, Lanes
from matchbox.values.layout import Layout, index_tensor

_SMALL_PRODUCT = 2**12  # With fewer elements in a result, a call costs more than padding does.
_FEW_PRODUCTS = 64  # So many calls cost no more than a plan for padding does.
_IN_ORDER = {"View", "UnsafeView", "ReshapeAlias", "Squeeze", "Unsqueeze", "Alias", "ToCopy"}
_PIECES = "Split UnsafeSplit SplitWithSizes UnsafeSplitWithSizes"
_USUAL = """T Transpose Permute Slice Select Unbind Cat Stack Repeat Sum Mean Bmm Softmax
    LogSoftmax Norm LinalgVectorNorm"""


class Terms(NamedTuple):
    """`add(owners, lanes, shape, *rows)` sums each example's terms. `owners` ascend."""

    add: Callable[..., Tensor]
    rows: tuple[Tensor, ...]


class Link(NamedTuple):
    """An edge, whose gradient may have an `owner`, and may be `split` given the node's."""

    edge: Edge
    owner: Layout | None = None
    split: Callable[[Any], Terms | None] | None = None
    among: Layout | None = None  # Who owns the terms, if not the node's owner.


def row_counts(layout: Layout, rows: int) -> Ints | None:
    """How many of so many rows each example has, unless some row has several owners."""
    if rows == layout.total:
        return layout.counts
    counts, rest = np.divmod(layout.counts * rows, max(layout.total, 1))
    return None if rest.any() or not layout.total else counts


def _wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def sums(owners: Ints, lanes: Lanes, shape: torch.Size, rows: Tensor) -> Tensor:
    if len(owners) != lanes.count or (owners[1:] == owners[:-1]).any():
        rows = _wide(rows)
        zeros = rows.new_zeros(lanes.count, *rows.shape[1:])
        rows = zeros.index_add_(0, index_tensor(owners, rows.device), rows)
    return rows.reshape(lanes.count, *shape)


def products(owners: Ints, lanes: Lanes, shape: torch.Size, a: Tensor, b: Tensor) -> Tensor:
    counts = np.bincount(owners, minlength=lanes.count)
    is_plain = a.is_cpu and not torch.is_grad_enabled()
    if (counts == counts[0]).all():
        a, b = (x.reshape(lanes.count, counts[0], x.size(1)) for x in (a, b))
        out = a.mT @ b
    elif is_plain and (shape.numel() >= _SMALL_PRODUCT or lanes.count <= _FEW_PRODUCTS):
        out, sizes = a.new_empty(lanes.count, a.size(1), b.size(1)), counts.tolist()
        pieces = out.unbind(), a.mT.split_with_sizes(sizes, 1), b.split_with_sizes(sizes)
        for own, left, right in zip(*pieces, strict=True):
            torch.mm(left, right, out=own)
    else:
        layout = Layout.of(lanes, [counts])
        terms = [(wrap(a, layout, (0,)), "na"), (wrap(b, layout, (0,)), "nb")]
        out = contract(terms, "ab")._rows  # type: ignore[attr-defined]
    return out.reshape(lanes.count, *shape)


def _look_ups(owners: Ints, lanes: Lanes, shape: torch.Size, ids: Tensor, rows: Tensor) -> Tensor:
    height = shape.numel() // max(rows.shape[1:].numel(), 1)
    rows, places = _wide(rows), index_tensor(owners * height, rows.device) + ids.to(rows.device)
    zeros = rows.new_zeros(lanes.count * height, *rows.shape[1:])
    return zeros.index_add_(0, places, rows).view(lanes.count, *shape)


def _summed(rows: Tensor, shape: torch.Size) -> Terms:
    """For an operand of this shape that was broadcast to that of the rows."""
    own = (1,) * (rows.dim() - len(shape)) + tuple(shape)
    return Terms(sums, (rows.sum_to_size(len(rows), *own[1:]).reshape(len(rows), shape.numel()),))


def _has_no_hook(node: Any) -> bool:
    """A node does not show its tensor's hooks, and only those under the decorator are seen."""
    state = CALL.get()
    is_seen = state.decorated and private.age(node) >= state.scope.first_age
    return bool(is_seen) and not unused.is_followed(node)


def _weight(edge: Edge, operand: Callable[[], Tensor], wanted: Container[Edge]) -> Link:
    """For the matrix on the right of a product. Each `linear` transposes its weight anew."""
    if _kind(edge[0]) == "T" and edge not in wanted and _has_no_hook(edge[0]):
        return Link(edge[0].next_functions[0], None, lambda g: Terms(products, (g[0], operand())))
    return Link(edge, None, lambda g: Terms(products, (operand(), g[0].reshape(len(g[0]), -1))))


def _product(node: Any, owner: Layout, wanted: Container[Edge]) -> list[Link] | None:
    *bias, left, right = node.next_functions
    if bias and (private.saved_value(node, "alpha"), private.saved_value(node, "beta")) != (1, 1):
        return None
    operand = functools.partial(private.saved_value, node, "mat1" if bias else "self")
    weight = _weight(right, operand, wanted if _kind(node) != "Mv" else {right})
    offsets = [_broadcast(node, edge, owner, lambda g: g[0]) for edge in bias]
    return [Link(left, owner), weight, *offsets]


def _step(node: Any, owner: Layout, wanted: Container[Edge]) -> list[Link] | None:
    (token, _), rows = node.next_functions
    if token is None:
        return None
    weight, *bias = token.next_functions
    return [
        Link(rows, owner),
        Link(weight, None, lambda g: Terms(products, (g[0], projections.saved_by(node)[0]))),
        *(Link(edge, None, lambda g: Terms(sums, (g[0],))) for edge in bias),
    ]


def _broadcast(node: Any, edge: Edge, owner: Layout, unsummed: Callable[[Any], Tensor]) -> Link:
    if edge[0] is None:
        return Link(edge)
    whole, shape = private.output_of(node, 0).shape, torch.Size(private.output_of(*edge).shape)
    if len(shape) == len(whole) and shape[0] == whole[0]:
        return Link(edge, owner)
    return Link(edge, None, lambda g: _summed(unsummed(g), shape))


def _elementwise(node: Any, owner: Layout, wanted: Container[Edge]) -> list[Link]:
    def unsummed(at: int, gradients: Gradients) -> Any:
        is_expansion = _kind(node) == "Expand"
        own = gradients[0] if is_expansion else private.run_node(node, gradients)[at]
        return own.expand_as(gradients[0])  # type: ignore[union-attr,arg-type]  # It may be zeros.

    edges = enumerate(node.next_functions)
    return [_broadcast(node, edge, owner, functools.partial(unsummed, at)) for at, edge in edges]


def _masked_fill(node: Any, owner: Layout, wanted: Container[Edge]) -> list[Link]:
    """Unlike other elementwise nodes, it adds up the gradient of its value itself."""

    def part(is_value: bool, gradients: Any) -> Any:
        return gradients[0].masked_fill(private.saved_value(node, "mask") != is_value, 0)

    edges = enumerate(node.next_functions)
    return [_broadcast(node, edge, owner, functools.partial(part, at == 1)) for at, edge in edges]


def _norm(node: Any, owner: Layout, wanted: Container[Edge]) -> list[Link] | None:
    shape = torch.Size(private.saved_value(node, "normalized_shape"))
    if len(shape) == len(private.output_of(node, 0).shape):
        return None
    centres, dims = _kind(node) == "NativeLayerNorm", list(range(-len(shape), 0))

    def of_weight(gradients: Any) -> Terms:
        x = _wide(private.saved_value(node, "input"))
        scale = private.saved_value(node, "result2" if centres else "result1").detach()
        x = x - x.mean(dims, keepdim=True) if centres else x
        if torch.is_grad_enabled():  # The node keeps no eps, and its scale has no gradient.
            square = x.square().mean(dims, keepdim=True)
            scale = (square - square.detach() + _wide(scale) ** -2).rsqrt()
        return _summed(x * scale * gradients[0], shape)

    x, weight, *bias = node.next_functions
    offsets = [Link(edge, None, lambda g: _summed(g[0], shape)) for edge in bias]
    return [Link(x, owner), Link(weight, None, of_weight), *offsets]


def _norm_gradient(node: Any, owner: Layout, wanted: Container[Edge]) -> list[Link] | None:
    """The input's gradient is a symmetric map of the weight times the result's gradient."""
    shape = torch.Size(private.saved_value(node, "normalized_shape"))
    if len(shape) == len(private.output_of(node, 0).shape):
        return None

    def of_weight(gradients: Any) -> Terms:
        names = "grad_out", "input", "mean", "rstd"
        first, x, *statistics = (_wide(private.saved_value(node, name)) for name in names)
        mapped = torch.ops.aten.native_layer_norm_backward(
            _wide(gradients[0]), x, shape, *statistics, None, None, [True, False, False]
        )
        return _summed(first * mapped[0], shape)

    first, x, _, _, weight, bias = node.next_functions
    weights = Link(weight, None, of_weight), Link(bias, None, lambda g: None)
    return [Link(first, owner), Link(x, owner), *weights]


def _embedding(node: Any, owner: Layout, wanted: Container[Edge]) -> list[Link] | None:
    if private.saved_value(node, "scale_grad_by_freq") or len(private.output_of(node, 0).shape) < 2:
        return None

    def split(gradients: Any) -> Terms:
        ids, rows = private.saved_value(node, "indices").flatten(), gradients[0].flatten(0, -2)
        if (padding := private.saved_value(node, "padding_idx")) >= 0:
            rows = rows.masked_fill((ids == padding)[:, None], 0)
        return Terms(_look_ups, (ids, rows))

    return [Link(node.next_functions[0], None, split)]


def _index_select(node: Any, owner: Layout, wanted: Container[Edge]) -> list[Link] | None:
    def split(gradients: Any) -> Terms:
        return Terms(_look_ups, (private.saved_value(node, "index").flatten(), gradients[0]))

    return None if private.saved_value(node, "dim") else [Link(node.next_functions[0], None, split)]


def _index(node: Any, owner: Layout, wanted: Container[Edge]) -> list[Link] | None:
    def split(gradients: Any) -> Terms:
        indices = torch.broadcast_tensors(*private.saved_value(node, "indices"))  # type: ignore[no-untyped-call]
        shape, ids = private.output_of(*node.next_functions[0]).shape, torch.zeros_like(indices[0])
        for index, size in zip(indices, shape, strict=False):
            ids = ids * size + index % size
        return Terms(_look_ups, (ids.flatten(), gradients[0].flatten(0, ids.dim() - 1)))

    if not all(
        x is not None and x.dim() and x.dtype is torch.int64
        for x in private.saved_value(node, "indices")
    ):
        return None
    return [Link(node.next_functions[0], None, split)]


def _pieces(node: Any, owner: Layout, wanted: Container[Edge]) -> list[Link] | None:
    is_along_rows = private.saved_value(node, "dim") % len(private.output_of(node, 0).shape) == 0
    return None if is_along_rows else [Link(node.next_functions[0], owner)]


_RULES: dict[str, Callable[..., list[Link] | None]] = {
    **dict.fromkeys(("Addmm", "Mm", "Mv"), _product),
    **dict.fromkeys(("NativeLayerNorm", "FusedRmsNorm"), _norm),
    **dict.fromkeys(_PIECES.split(), _pieces),
    "NativeLayerNormBackward": _norm_gradient,
    "Embedding": _embedding,
    "Index": _index,
    "IndexSelect": _index_select,
    "Expand": _elementwise,
    "MaskedFill": _masked_fill,
}


def _kind(node: Any) -> str:
    return _describe(type(node).__name__)[0]


def _rule(node: Any) -> Any:
    return _describe(type(node).__name__)[1]


@functools.cache
def _describe(name: str) -> tuple[str, Any]:
    """The op in the name of one of PyTorch's own classes of nodes, and its rule."""
    if (found := re.fullmatch(r"(\w+)Backward\d+", name)) is None:
        return "", None
    is_pointwise = private.is_pointwise(re.sub(r"(?<!^)(?=[A-Z])", "_", found[1]).lower())
    return found[1], _RULES.get(found[1], _elementwise if is_pointwise else None)


def is_elementwise(node: Any) -> bool:
    return _rule(node) is _elementwise


def can_vmap(node: Any) -> bool:
    """Only for the usual ops, since `vmap` gets the gradient of `cdist` wrong."""
    kind = _kind(node)
    is_usual = kind in _IN_ORDER or kind in _USUAL.split() or _rule(node) is not None
    return is_usual or not node.next_functions


def links(node: Any, owner: Layout | None, wanted: Container[Edge], lanes: Lanes) -> list[Link]:
    """The edges of a node whose gradient has this owner. None of `wanted` is skipped."""
    edges, found = node.next_functions, None
    if owner is not None and _kind(node) in _IN_ORDER:
        found = [Link(edges[0], owner)]
    elif owner is not None and (rule := _step if projections.is_step(node) else _rule(node)):
        out = private.output_of(node, 0)
        if out.shape and not out.dtype.is_complex and row_counts(owner, out.shape[0]) is not None:
            found = rule(node, owner, wanted)
    is_alone = owner is not None and owner.lanes.count == 1
    if found is not None and not (is_alone and not any(link.split for link in found)):
        return found
    if is_alone:
        return _for_one_each(node, [owner] * len(edges))
    if (routes := unused.examples_by_input(node)) is not None:
        return _for_one_each(node, [_single(lanes, bits) for bits in routes])
    return [Link(edge) for edge in edges]


def _single(lanes: Lanes, bits: int) -> Layout | None:
    if bits.bit_count() != 1:
        return None
    return Layout.of(lanes.some(bits))


def _for_one_each(node: Any, owners: Sequence[Layout | None]) -> list[Link]:
    """If one example has all the gradient on an edge, any node can split it: it only has to run."""
    results: list[Any] = []

    def split(at: int, gradients: Gradients) -> Terms | None:
        results[:] = results or private.run_node(node, gradients)
        if results[at] is None:
            return None
        shape = private.output_of(*node.next_functions[at]).shape
        return Terms(sums, (results[at].to_dense().sum_to_size(shape).reshape(1, -1),))

    can_run = private.can_run_node(node)
    return [
        Link(edge, own, functools.partial(split, at) if own and can_run else None, own)
        for at, (edge, own) in enumerate(zip(node.next_functions, owners, strict=True))
    ]
