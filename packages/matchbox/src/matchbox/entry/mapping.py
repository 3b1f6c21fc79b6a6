"""`matchbox.map`: from a list of ordinary examples to one decorated call, and back."""

import builtins
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property, partial
from itertools import zip_longest
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from matchbox import private, upcalls
from matchbox.diagnostics import tracebacks
from matchbox.entry.arguments import BatchlessTypes, first_batch
from matchbox.entry.decorated_calls import enter, wrap
from matchbox.entry.separation import Separator
from matchbox.errors import BatchError
from matchbox.flow.calls.functions import batched
from matchbox.flow.containers.local import UnevenContainer, localize
from matchbox.masked import MaskedBatch, pack
from matchbox.merge import merge_column
from matchbox.state.lanes import ACTIVE, Lanes
from matchbox.tracking import ownership
from matchbox.values.base import PerExample, rebuild
from matchbox.values.lists import Entries

T = TypeVar("T")

_MISSING = object()
_RECORD_DEPTH = 4  # Deeper dicts are nodes of a tree, or of a graph with cycles.


def map(function: Callable[..., T], examples: Iterable[Any], /, *more: Iterable[Any]) -> list[T]:
    """Return `[function(example) for example in examples]`, computed as one batch.

    `function` is any function or module, with or without `@batch`, and is left unchanged. An
    example is whatever it takes: a tensor of any shape, an array, a string, a number, a tree, or a
    dict or tuple of such. With several iterables, it gets an argument from each. The results are
    ordinary values, and their gradients reach parameters and examples as in the loop.

    No examples give `[]`, and one example runs as plain Python. Raises `ValueError` if the
    iterables differ in length, and `BatchError` where a decorated call would, or if `function`
    changes an example's tensor in place.

    >>> def longest_word(text):
    ...     return max(text.split(), key=len)
    >>> map(longest_word, ["an apple", "two green pears"])
    ['apple', 'green']
    >>> map(torch.dot, [torch.ones(2), torch.ones(3)], [torch.ones(2), torch.ones(3)])
    [tensor(2.), tensor(3.)]
    """
    if not callable(function):
        raise TypeError(f"matchbox.map takes a function first, not a {type(function).__name__}.")
    scope = ownership.current()
    is_nested = scope is not None and not scope.has_ended
    if is_nested and ACTIVE.get() is not None:
        strict = {"strict": True} if more else {}
        items = upcalls.call(builtins.map, function, examples, *more, **strict)
        return upcalls.call(list, items)  # type: ignore[no-any-return]
    rows = _rows([examples, *more])
    if is_nested or len(rows) < 2 or first_batch(rows, BatchlessTypes()) is not None:
        return [wrap(function)(*row) for row in rows]  # There is a batch already, or no need.
    upcalls.install_patches()
    try:
        return _MappedCall(function, Lanes.all(len(rows))).run(rows)
    except Exception as error:
        tracebacks.hide_frames(error)
        raise


def _rows(iterables: list[Any]) -> list[tuple[Any, ...]]:
    """The arguments of each example. It stops at the first gap, as an iterable may be endless."""
    if any(isinstance(iterable, Mapping) for iterable in iterables):
        raise TypeError(
            "matchbox.map takes an iterable of examples, but got a dict. For a dict of columns, "
            'pass the columns: matchbox.map(function, batch["x"], batch["y"]).'
        )
    columns = [x.examples() if isinstance(x, PerExample) else x for x in iterables]
    rows: list[tuple[Any, ...]] = []
    for row in zip_longest(*columns, fillvalue=_MISSING):
        ended = [value is _MISSING for value in row]
        if any(ended):
            raise ValueError(
                f"Iterable {ended.index(True) + 1} of matchbox.map has {len(rows)} examples, but "
                f"iterable {ended.index(False) + 1} has more. To give all examples one value, "
                "use functools.partial or a closure."
            )
        rows.append(row)
    return rows


class _MappedCall:
    """Joins the examples into arguments, makes the call, and separates what it gives and leaves."""

    def __init__(self, function: Callable[..., Any], lanes: Lanes) -> None:
        self._function, self._lanes = function, lanes
        self._tensors: list[tuple[Tensor, Any]] = []  # Each with its state before the call.
        self._packed: dict[tuple[int, ...], Tensor] = {}  # By ids, so that `x is y` holds.
        self._originals: dict[int, Sequence[dict[Any, Any]]] = {}  # By id of a dict of batches.
        self._records: list[tuple[Any, dict[Any, Any], Sequence[dict[Any, Any]]]] = []

    def run(self, rows: list[tuple[Any, ...]]) -> list[Any]:
        # The function may switch gradients on, and only ordinary tensors count their writes.
        with torch.inference_mode(False), torch.enable_grad():
            arguments = [self._join(column) for column in zip(*rows, strict=True)]
        # A library's method would be called once for each distinct argument, but a function is not.
        result = enter(lambda *given: self._call(given), self._lanes, *arguments)
        if any(_state(x) != before for x, before in self._tensors):
            raise BatchError(
                "The function changes an example's tensor in place, but matchbox.map gave it a "
                "copy. Write x = x + y for x += y, or clone() it first."
            )
        with torch.enable_grad():
            separator = Separator(self._scope, self._lanes, arguments)
            separator.settle_examples()
            for local, before, originals in self._records:
                self._update(separator, local, before, originals)
            return [separator.own(result, lane) for lane in range(len(rows))]

    def _join(self, values: Sequence[Any], depth: int = 0) -> Any:
        """One value for all examples."""
        first, kinds = values[0], set(builtins.map(type, values))
        if kinds <= {Tensor, nn.Parameter}:
            if all(x is first for x in values):
                return self._watch(first)
            if _can_pack(values):
                if (ids := tuple(builtins.map(id, values))) not in self._packed:
                    self._packed[ids] = self._watch(pack(values, self._lanes))
                return self._packed[ids]
        elif len(kinds) == 1 and _holds_tensors(first, depth) and _are_like_records(values):
            if type(first) is not dict:
                items = zip(*values, strict=True)
                return rebuild(first, [self._join(column, depth + 1) for column in items])
            joined = {key: self._join([x[key] for x in values], depth + 1) for key in first}
            self._originals[id(joined)] = values
            return joined
        return merge_column(list(values), self._lanes, from_sizes=type(first) is int)

    def _watch(self, x: Tensor) -> Tensor:
        self._tensors.append((x, _state(x)))
        return x

    def _call(self, arguments: Sequence[Any]) -> Any:
        self._scope: Any = ownership.current()
        function, given = self._function, list(builtins.map(self._localize, arguments))
        options: dict[str, Any] = {}
        while isinstance(function, partial) and type(function).__call__ is partial.__call__:
            given, options = [*function.args, *given], function.keywords | options
            function = function.func
        return batched(function)(*given, **options)

    def _localize(self, value: Any) -> Any:
        """Let the examples change their dicts of batches as if each had made its own."""
        if id(value) in self._originals:
            items = {key: self._localize(item) for key, item in value.items()}
            self._records.append((local := localize(items), items, self._originals[id(value)]))
            return local
        if issubclass(type(value), tuple):
            items_now = [self._localize(item) for item in value]
            if any(new is not old for new, old in zip(items_now, value, strict=True)):
                return rebuild(value, items_now)
        return value

    @cached_property
    def _shares_a_dict(self) -> bool:
        ids = [id(x) for originals in self._originals.values() for x in originals]
        return len(set(ids)) < len(ids)

    def _update(
        self, separator: Separator, local: Any, before: dict[Any, Any], originals: Sequence[Any]
    ) -> None:
        """Repeat on the examples' dicts what the function did to their dict of batches."""
        groups: Entries = [(self._lanes, local)]
        if isinstance(local, UnevenContainer):
            groups = local._groups
        for lanes, after in groups:
            items = dict.items(after)
            changed = {key: x for key, x in items if x is not before.get(key, _MISSING)}
            if not changed and list(dict.keys(after)) == list(before):
                continue
            if self._shares_a_dict:
                raise BatchError(
                    "The function changes an example's dict, but matchbox.map was given a dict in "
                    "several places. Change a copy: example = dict(example)."
                )
            for lane in lanes.ids.tolist():
                original = originals[lane]
                now = original | {key: separator.own(x, lane) for key, x in changed.items()}
                original.clear()
                original.update((key, now[key]) for key, _ in items)


def _state(x: Tensor) -> Any:
    """Changes at any write. A batch may get new rows for one."""
    rows = x._rows if isinstance(x, MaskedBatch) else x
    if rows.layout is not torch.strided:
        return None
    return private.storage_id(rows), rows.shape, rows.is_inference() or private.version(rows)


def _can_pack(tensors: Sequence[Tensor]) -> bool:
    kinds = {(x.dim(), x.dtype, x.device, x.layout, x.is_nested) for x in tensors}
    return len(kinds) == 1 and kinds.pop()[3:] == (torch.strided, False)


def _is_record(value: Any) -> bool:
    return type(value) in (dict, tuple) or (isinstance(value, tuple) and hasattr(value, "_make"))


def _holds_tensors(value: Any, depth: int) -> bool:
    """Other records are quicker as a column, in which each stays the object that it is."""
    if not _is_record(value) or depth == _RECORD_DEPTH:
        return isinstance(value, Tensor)
    items = value.values() if type(value) is dict else value
    return any(_holds_tensors(item, depth + 1) for item in items)


def _are_like_records(values: Sequence[Any]) -> bool:
    """Whether these are tuples of one length, or separate dicts with the same keys in one order."""
    if type(values[0]) is not dict:
        return _is_record(values[0]) and len(set(builtins.map(len, values))) == 1
    keys = set(builtins.map(tuple, values))
    is_named = all(type(key) is str for key in values[0])  # 1 equals 1.0 and True.
    return len(keys) == 1 and is_named and len(set(builtins.map(id, values))) == len(values)
