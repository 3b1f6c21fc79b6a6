"""The gradient of a batch that a merge or a fork has copied from others.

In the loop it is the same tensor as those, so it also has the gradient that goes to them past it.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from matchbox import private
from matchbox.errors import refusal
from matchbox.masked import unused
from matchbox.masked.gathering import take

Edge = tuple[Any, int]


def sources(rows: Sequence[Tensor]) -> list[Edge]:
    """The edges to all that these are copies of. The latest comes first."""
    found: dict[Edge, None] = {}
    waiting = [x.grad_fn for x in rows]
    while waiting:
        edges, _, _ = unused.originals(waiting.pop()) or ((), (), None)
        new = [edge for edge in edges if edge[0] is not None and edge not in found]
        found |= dict.fromkeys(new)
        waiting += [node for node, _ in new]
    return sorted(found, key=lambda edge: -private.age(edge[0]))


def _require_no_bypass(roots: Sequence[Tensor], nodes: list[Any]) -> None:
    """A plain tensor's gradient is a sum over the examples, so it cannot complete a copy's."""
    plain = {edge for node in nodes for edge in unused.plain_originals(node)}
    seen = set(nodes)
    waiting: list[Edge] = [(x.grad_fn, x.output_nr) for x in roots] if plain else []
    while waiting:
        node, output = waiting.pop()
        if (id(node.variable) if hasattr(node, "variable") else node, output) in plain:
            raise refusal(
                "For some examples this input of torch.autograd.grad is a plain tensor that the "
                "output also uses under another name, so a part of its gradient would be missed. "
                "Make it each example's own first, as by adding 0 * x.sum() of a batch x."
            )
        if node is not None and node not in seen:
            seen.add(node)
            waiting += node.next_functions


def gradients(roots: Any, rows: list[Tensor], seeds: Any, **options: Any) -> list[Tensor | None]:
    """`torch.autograd.grad`, for rows that may be copies."""
    edges = sources(rows)
    _require_no_bypass(roots, [*(x.grad_fn for x in rows), *(node for node, _ in edges)])
    if not edges:
        return list(torch.autograd.grad(roots, rows, seeds, **options))
    lenient = {**options, "allow_unused": True, "materialize_grads": False}
    inputs: Any = [*rows, *(GradientEdge(*edge) for edge in edges)]
    found = torch.autograd.grad(roots, inputs, seeds, **lenient)
    whole: dict[Edge, Tensor | None] = dict(zip(edges, found[len(rows) :], strict=True))
    with torch.set_grad_enabled(bool(options.get("create_graph"))):
        for edge in reversed(edges):
            whole[edge] = _completed(edge[0], whole[edge], whole)
        results = [_completed(x.grad_fn, own, whole) for x, own in zip(rows, found, strict=False)]
    if options.get("materialize_grads"):
        return [
            torch.zeros_like(x) if own is None else own
            for x, own in zip(rows, results, strict=True)
        ]
    if any(own is None for own in results) and not options.get("allow_unused"):
        raise RuntimeError(
            "An input appears to not have been used in the graph. Set allow_unused=True if this "
            "is the desired behavior."
        )
    return results


def _completed(node: Any, own: Tensor | None, whole: dict[Edge, Tensor | None]) -> Tensor | None:
    """The gradient of a node's rows, from that of their sources where those have one."""
    if (found := unused.originals(node)) is None:
        return own
    edges, counts, index = found
    parts = [whole.get(edge) for edge in edges]
    like = next((part for part in parts if part is not None), None)
    if like is None:
        return own
    pairs = list(zip(parts, counts, strict=True))
    rows = [like.new_zeros(count, *like.shape[1:]) if x is None else x for x, count in pairs]
    result = take(torch.cat(rows), index)
    if own is None or all(x is not None for x in parts):
        return result
    known = torch.cat(
        [like.new_full((count,), x is not None, dtype=torch.bool) for x, count in pairs]
    )
    return torch.where(take(known, index).view(-1, *[1] * (own.dim() - 1)), result, own)
