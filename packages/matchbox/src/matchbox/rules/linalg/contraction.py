"""Sums of products over labelled dimensions: the one engine behind every product."""

from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from matchbox.masked import MaskedBatch, wrap
from matchbox.masked.axes import store_as
from matchbox.masked.packing import split_sizes
from matchbox.rules.operands.broadcasting import broadcast_sizes, expanded, sizes_of
from matchbox.rules.operands.size_groups import SizeGroups
from matchbox.values.base import lanes_for
from matchbox.values.layout import Size, same_size
from matchbox.values.number import Number

Labels = Sequence[Hashable]  # A name for each dimension of a tensor.
Term = tuple[Tensor, Labels]

_EXAMPLE = object()  # The label of the first dimension of rows, or of a group.
# A multiply-add is much cheaper than an element of an elementwise op.
_MULTIPLY_ADD = 1 / 16


def _is_one(size: Size) -> bool:
    return isinstance(size, int) and size == 1


def from_end(count: int) -> list[Hashable]:
    """Labels for dimensions that broadcast, which are matched from the last."""
    return list(range(-count, 0))


def fit_labels(terms: Sequence[Term]) -> tuple[list[Tensor], dict[Hashable, Size]]:
    """The tensors, stored so that each dimension has its label's size or a static 1."""
    found: dict[Hashable, list[Size]] = {}
    for x, labels in terms:
        if isinstance(x, Number):
            raise TypeError("A number is not a tensor.")
        for label, size in zip(labels, sizes_of(x), strict=True):
            found.setdefault(label, []).append(size)
    sizes: dict[Hashable, Size] = {}
    for label, own in found.items():
        full = own[0]
        if any(size is not full for size in own):
            (full,) = broadcast_sizes([[size] for size in own])
        sizes[label] = next((s for s in own if isinstance(s, int) and s != 1), full)
    tensors = []
    for x, labels in terms:
        if isinstance(x, MaskedBatch) and x._axes:
            own = x._sizes()
            wanted = [1 if _is_one(s) else sizes[n] for n, s in zip(labels, own, strict=True)]
            if not all(map(same_size, own, wanted)):  # Only some examples broadcast.
                x = expanded(x, wanted, x._lanes)
            x = store_as(x, [dim for dim, s in enumerate(wanted) if not isinstance(s, int)])
        tensors.append(x)
    return tensors, sizes


def contract(terms: Sequence[Term], out: Labels) -> Tensor:
    """`einsum` with any labels. It goes two at a time, so padding only ever meets padding."""
    terms = list(terms)
    while len(terms) > 2:
        later = {*out, *(label for _, labels in terms[2:] for label in labels)}
        kept = [label for label in dict.fromkeys([*terms[0][1], *terms[1][1]]) if label in later]
        terms[:2] = [(contract(terms[:2], kept), kept)]
    if not any(isinstance(x, MaskedBatch) for x, _ in terms):
        return _einsum(terms, out)
    lanes, (tensors, sizes) = lanes_for(terms), fit_labels(terms)
    dynamic = {label for label, size in sizes.items() if not isinstance(size, int)}
    terms = [(x, labels) for x, (_, labels) in zip(tensors, terms, strict=True)]
    result = [sizes[label] for label in out]
    along = [label for label in out if label in dynamic]
    if all(_varying(x, labels) == along for x, labels in terms if isinstance(x, MaskedBatch)):
        # Each row of the result comes from the same row of each batch, so nothing is padded.
        rows = _einsum([_as_rows(*term) for term in terms], [_EXAMPLE, *_except(out, dynamic)])
        return wrap(rows, *split_sizes(result, lanes)[:2])
    groups = SizeGroups.of(lanes, list(sizes.values()), _MULTIPLY_ADD, tensors[0].device)
    columns = [[(p, [_EXAMPLE, *labels]) for p in groups.pad(x, 0)] for x, labels in terms]
    pieces = [_einsum(group, [_EXAMPLE, *out]) for group in zip(*columns, strict=True)]
    return groups.unpad(pieces, result)


def _varying(x: MaskedBatch, labels: Labels) -> list[Hashable]:
    return [labels[axis] for axis in x._axes]


def _except(labels: Labels, dropped: set[Hashable]) -> list[Hashable]:
    return [label for label in labels if label not in dropped]


def _as_rows(x: Tensor, labels: Labels) -> Term:
    if not isinstance(x, MaskedBatch):
        return x, labels
    return x._rows, [_EXAMPLE, *(label for dim, label in enumerate(labels) if dim not in x._axes)]


def _einsum(terms: Sequence[Term], out: Labels) -> Tensor:
    numbers: dict[Hashable, int] = {}
    args: list[object] = []
    for x, labels in terms:
        args += [x, [numbers.setdefault(label, len(numbers)) for label in labels]]
    return torch.einsum(*args, [numbers[label] for label in out])
