"""Read what users write between square brackets, as PyTorch does."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from matchbox.masked import MaskedBatch, wrap
from matchbox.masked.packing import flat_layout, flat_values
from matchbox.rules.index.selections import WHOLE, Index, Run, Selection, cached_selection, choose
from matchbox.rules.operands.broadcasting import on_rows, sizes_of
from matchbox.rules.operands.sizes import host_bound
from matchbox.state.lanes import Lanes
from matchbox.values.base import unpack
from matchbox.values.layout import Layout, Size, index_tensor, same_size
from matchbox.values.lists import UnevenList
from matchbox.values.number import DTYPES, Number, as_size

INTEGERS = (torch.int64, torch.int32)
_SEQUENCES = (list, tuple, range, np.ndarray)


def is_basic(key: Any) -> bool:
    """Whether indexing with this key gives a view."""
    for item in key if isinstance(key, tuple) else (key,):
        if (kind := type(item)) is int or kind is slice or item is None:
            continue
        if kind is Number:
            if bool in map(type, item._numbers[:1]):
                return False
        elif isinstance(item, Tensor):
            if item.dim() or item.dtype in (torch.bool, torch.uint8):
                return False
        elif isinstance(item, (bool, *_SEQUENCES)):
            return False
    return True


def is_mask(item: Any) -> bool:
    return isinstance(item, Tensor) and item.dtype == torch.bool


def to_size(size: Any) -> Size:
    """A result of NumPy's as a `Size`, which is never a NumPy scalar."""
    return size if isinstance(size, np.ndarray) else int(size)


def _any(flags: Any) -> bool:
    """`np.any`, in a fifth of the time."""
    return flags if type(flags) is bool else bool(np.count_nonzero(flags))


def position(index: Any, size: Size, device: torch.device) -> Run | Index:
    if isinstance(index, Tensor) and not isinstance(index, Number):
        if index.dim() or index.dtype not in INTEGERS:
            raise TypeError("A position must be one integer.")
        if isinstance(index, MaskedBatch) or not index.is_cpu:
            return Index(_on_device(index, device))
        index = int(index)
    index = as_size(index)
    if _any((index < -size) | (index >= size)):
        raise IndexError("An index is out of range.")
    return Run(to_size(index + size * (index < 0)), None)


def sliced(cut: slice, size: Size) -> Any:
    step = 1 if cut.step is None else host_bound(cut.step)
    if _any(step < 1):
        raise ValueError("The step must be positive.")

    def bound(given: Any, default: Size) -> Size:
        if given is None:
            return default
        if type(given) is int and type(size) is not int:
            return np.minimum(size, given) if given >= 0 else np.maximum(size + given, 0)
        given = host_bound(given)
        return to_size(np.minimum(np.maximum(given + size * (given < 0), 0), size))

    start, stop = bound(cut.start, 0), bound(cut.stop, size)
    length = to_size(np.maximum(stop - start if cut.step is None else -((start - stop) // step), 0))
    return WHOLE if same_size(length, size) else Run(start, length, step)


def coordinates(x: Tensor, device: torch.device) -> list[Tensor]:
    """Where `x` is nonzero, with one tensor for each dimension. It reads `x` from its device."""
    if not isinstance(x, MaskedBatch):
        return [index.to(device) for index in x.nonzero(as_tuple=True)]
    if x._rank == len(x._axes) == 1:
        own, rest = x._layout, x._rows.detach().bool().cpu().numpy().nonzero()[0]
        owners = own.owners[rest]
        layout = Layout.of(own.lanes, [np.bincount(owners, minlength=own.lanes.count)])
        return [wrap(index_tensor(rest - own.starts[owners], device), layout, (0,))]
    flat = flat_layout(x)
    rest = np.flatnonzero(flat_values(x).detach().bool().cpu().numpy())
    found = np.diff(rest.searchsorted(flat.starts), append=len(rest))
    layout = Layout.of(x._lanes, [found])
    rest, coords = rest - np.repeat(flat.starts, found), []
    sizes = x._sizes()
    for size in sizes[:0:-1]:
        rest, coord = np.divmod(rest, size if isinstance(size, int) else np.repeat(size, found))
        coords.append(coord)
    return [wrap(index_tensor(c, device), layout, (0,)) for c in (rest, *coords[::-1])]


def _on_device(index: Tensor, device: torch.device) -> Any:
    if index.device == device:
        return index
    if not index.is_cpu:
        raise ValueError("An index is on another device.")
    return on_rows(index, lambda rows: rows.to(device))


def _from_sequence(items: Any, lanes: Lanes) -> Tensor:
    if isinstance(items, np.ndarray):
        return torch.from_numpy(items.copy())
    if type(items) is UnevenList:
        lists = unpack(items, lanes)
        flat = [item for own in lists for item in own]
        kinds = set(map(type, flat))
        if not (kinds <= {int} or (kinds == {bool} and all(lists))):  # An empty list is no mask.
            raise TypeError("A list must hold only integers or only bools.")
        layout = Layout.of(lanes, [np.array(list(map(len, lists)), np.int64)])
        return wrap(torch.tensor(flat, dtype=DTYPES[bool if bool in kinds else int]), layout, (0,))
    if any(isinstance(item, Number) for item in items):
        columns = [np.full(lanes.count, as_size(item)) for item in items]
        return wrap(torch.from_numpy(np.stack(columns, 1)), Layout.of(lanes))
    array = np.array(items, object)
    kinds = set(map(type, array.flat)) if _only_numbers(items) else {object}
    if kinds - {int, np.int64} and kinds != {bool}:
        raise TypeError("A list must hold only integers or only bools.")
    return torch.from_numpy(array.astype(np.bool_ if kinds == {bool} else np.int64))


def _only_numbers(items: Any) -> bool:
    return all(_only_numbers(i) if type(i) in (list, tuple) else np.isscalar(i) for i in items)


def items_of(key: Any, rank: int, lanes: Lanes) -> list[Any]:
    """The key's items, with tensors for lists and with a slice for every dimension left out."""
    if type(key) is UnevenList:
        if key._kind is tuple:
            raise TypeError("The number of indices differs between examples.")
    elif isinstance(key, (list, range)) and not all(
        np.isscalar(i) or type(i) is Number for i in key
    ):
        raise TypeError("PyTorch may read this list as a tuple.")
    items: list[Any] = []
    spare, gap = rank, None
    for item in key if isinstance(key, tuple) else (key,):
        if isinstance(item, _SEQUENCES):
            item = _from_sequence(item, lanes)
        elif isinstance(item, bool):
            item = torch.tensor(item)
        elif isinstance(item, Number) and item.dtype == torch.bool:
            item = wrap(torch.tensor(item._numbers), Layout.of(lanes))
        if item is ... and gap is None:
            gap = len(items)
            continue
        spare -= item.dim() if is_mask(item) else item is not None
        items.append(item)
    if spare < 0:
        raise IndexError("There are too many indices.")
    gap = len(items) if gap is None else gap
    return [*items[:gap], *[WHOLE] * spare, *items[gap:]]


def check_mask(mask: Tensor, sizes: list[Size]) -> None:
    if not all(map(same_size, sizes_of(mask), sizes)):
        raise IndexError("The mask's shape does not match.")


def _entries_of(x: Tensor, items: list[Any]) -> list[Any]:
    entries: list[Any] = []
    sizes, device = sizes_of(x), x.device
    for item in items:
        if item is None:
            entries.append(None)
        elif is_mask(item):
            check_mask(item, sizes)
            del sizes[: item.dim()]
            found = coordinates(item, device)
            entries += [Index(index, trusted=True, new=not item.dim()) for index in found]
        elif isinstance(item, slice):
            size = sizes.pop(0)
            entries.append(item if item is WHOLE else sliced(item, size))
        elif isinstance(item, Tensor) and item.dim() and item.dtype in INTEGERS:
            del sizes[0]
            entries.append(Index(_on_device(item, device)))
        else:
            entries.append(position(item, sizes.pop(0), device))
    return entries


def _cache_key(item: Any) -> Any:
    """An item as part of a cache's key, or `False` if it involves a tensor's values."""
    kind = type(item)
    if kind is int or item is None or item is ...:
        return item
    if kind is slice:
        start, stop, step = _cache_key(item.start), _cache_key(item.stop), _cache_key(item.step)
        known = start is not False and stop is not False and step is not False
        return known and (":", start, stop, step)
    return kind is Number and item.dtype == torch.int64 and tuple(item._numbers)


def selected(x: Tensor, key: Any, lanes: Lanes) -> Selection:
    """The selection of `x[key]`."""
    names = tuple(map(_cache_key, key)) if type(key) is tuple else (_cache_key(key),)
    for name in names:
        if name is False:
            return choose(x, _entries_of(x, items_of(key, x.dim(), lanes)), lanes)
    return cached_selection(x, names, lanes, lambda: _entries_of(x, items_of(key, x.dim(), lanes)))
