"""Turn what a loader yields into batches."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from matchbox import upcalls
from matchbox.masked import MaskedBatch, wrap
from matchbox.masked.packing import from_flat, like
from matchbox.state.lanes import Lanes
from matchbox.text_field import MaskedBatchField
from matchbox.values.base import PerExample, find
from matchbox.values.layout import Layout, Size

__all__ = ["MaskedBatchField", "batches", "collate"]

Move = Callable[[torch.Tensor], torch.Tensor]
_Stream = tuple[Iterator[Any], Move, bool]  # The last says whether other ranks take each step too.
_END: Any = object()


class Batches:
    """What `batches` returns: a loader's dicts as batches, for any number of loops."""

    def __init__(
        self, loader: Any, device: torch.device | str | None = None, *, keep_empty: bool = False
    ) -> None:
        upcalls.install_patches()
        self.loader, self.device, self.keep_empty = loader, device, keep_empty
        self._stream: _Stream | None = None  # What `next()` reads.
        self._ended = False  # Whether the latest loop has met the loader's end.

    def __iter__(self) -> Iterator[dict[str, Any]]:
        """Begin a loop over the loader. The iterator stays at its end once it is there."""
        self._stream = self._begin()
        return self._converted(*self._stream)

    def __next__(self) -> dict[str, Any]:
        if self._stream is None:
            self._stream = self._begin()
        return next(self._converted(*self._stream))

    def __len__(self) -> int:
        """The loader's length, which counts empty batches too."""
        return len(self.loader)

    def __bool__(self) -> bool:
        return True

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_stream": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        upcalls.install_patches()  # This may be a rank's new process.
        vars(self).update(state)

    @property
    def sampler(self) -> Any:
        """The sampler of a `DataLoader`, which trainers tell the epoch."""
        return self.loader.sampler

    @property
    def batch_sampler(self) -> Any:
        """Its batch sampler, which trainers expect beside a sampler."""
        return self.loader.batch_sampler

    def set_epoch(self, epoch: int) -> None:
        """Pass the epoch on to the loader or, for a `DataLoader`, to its sampler or dataset."""
        self._stream, self._ended = None, False
        inner = [
            getattr(self.loader, name, None) for name in ("sampler", "batch_sampler", "dataset")
        ]
        inner.append(getattr(inner[1], "sampler", None))
        for part in [self.loader] if hasattr(self.loader, "set_epoch") else inner:
            if part is not None and hasattr(part, "set_epoch"):
                part.set_epoch(epoch)

    def _is_spent(self) -> bool:
        """Whether the loader says that its pass has no batch left that a loop would get."""
        if self.keep_empty or not hasattr(self.loader, "has_examples_left"):
            return bool(getattr(self.loader, "at_end", False))
        return not self.loader.has_examples_left()

    def _begin(self) -> _Stream:
        spread = getattr(self.loader, "spread_last_batches", None)
        in_step = bool(not self.keep_empty and _has_ranks() and spread and spread())
        self._ended = False
        return iter(self.loader), _mover(self.device), in_step

    def _converted(
        self, items: Iterator[Any], move: Move, in_step: bool
    ) -> Iterator[dict[str, Any]]:
        # A `for` would call iter() again, which for Granular's loader can start another pass.
        while (item := next(items, _END)) is not _END:
            if not isinstance(item, Mapping):
                raise TypeError(
                    f"The loader must yield dicts, but yielded a {type(item).__name__}."
                )
            known: dict[int, Lanes] = {}  # By number of rows.
            batch = _convert(item, "batch", known, move)
            if self.keep_empty or set(known) != {0}:
                yield batch
            elif in_step:
                raise ValueError(
                    "This rank has no examples for a step that the other ranks take, and they "
                    "could wait for it for ever. Too few examples are left, or all in the batch "
                    "are damaged. Use a larger batch or fewer ranks, or pass keep_empty=True and "
                    "handle a batch_size of 0."
                )
        self._ended = True


class ResumableBatches(Batches):
    """The batches of a loader that has a state. Trainers tell it by these two methods."""

    def state_dict(self) -> dict[str, Any]:
        """Return the loader's state after the last batch that was yielded."""
        state: dict[str, Any] = self.loader.state_dict()
        ended = self._ended and getattr(self.loader, "at_end", False)
        return state | {"ended": True} if ended else state

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go on from a state. If it was saved after a loop's end, the next loop is a new pass."""
        self.loader.load_state_dict(state_dict)
        self._stream, self._ended = None, False
        if hasattr(self.loader, "next_pass") and state_dict.get("ended"):
            self.loader.next_pass()


def batches(
    loader: Iterable[Mapping[str, Any]],
    device: torch.device | str | None = None,
    *,
    keep_empty: bool = False,
) -> Any:
    """Wrap a loader so that each array in its dicts is a `MaskedBatch`, on `device` if given.

    Each loop over the wrapper is a loop over the loader. The wrapper also supports `next()` and
    `set_epoch`, and has `len`, `state_dict` and `load_state_dict` if the loader does. Trainers
    therefore take it in place of a `DataLoader`.

    The wrapper converts NumPy arrays and tensors whose first axis is the batch, ragged arrays, and
    nested dicts of these. A ragged array has flat `values`, and `shapes` that lists each example's
    sizes. An item of shape `s` becomes an example of shape `(1, *s)`. Lists, arrays of strings and
    NumPy's masked arrays stay as they are.

    A dict with no examples is skipped, unless `keep_empty` is true. In a process group, skipping
    would put the ranks out of step, so a sharded Granular loader instead spreads its last examples
    over all ranks.

    On the CPU, a batch shares the loader's memory unless that memory is read-only. Copies to a CUDA
    device overlap the work that is queued there. The wrapper reads nothing ahead, so the loader's
    saved state is always the state after the latest batch that you received.
    """
    kind = ResumableBatches if hasattr(loader, "load_state_dict") else Batches
    return kind(loader, device, keep_empty=keep_empty)


def _has_ranks() -> bool:
    distributed = torch.distributed
    started = distributed.is_available() and distributed.is_initialized()
    return started and distributed.get_world_size() > 1


def _mover(device: torch.device | str | None) -> Move:
    if device is None or torch.device(device).type != "cuda":
        return lambda tensor: tensor.to(device=device)
    copying = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]

    def move(tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.is_cpu or tensor.requires_grad:
            return tensor.to(device)
        computing = torch.cuda.current_stream(copying.device)
        with torch.cuda.stream(copying):
            moved = tensor.pin_memory().to(copying.device, non_blocking=True)
        computing.wait_stream(copying)
        moved.record_stream(computing)  # Or the next copy could reuse memory that is in use.
        return moved

    return move


def collate(samples: Sequence[Any]) -> Any:
    """Batch samples of different sizes without padding: a `collate_fn` for torch's `DataLoader`.

    Numbers, arrays and tensors become a `MaskedBatch`, in which a sample of shape `s` is an example
    of shape `(1, *s)`. A list of numbers, or of arrays with the same shape, is treated as an array,
    unless that list is empty in every sample. Dicts and tuples keep their structure. Any other
    values are collected in a list.
    """
    if not len(samples):
        raise ValueError("collate needs at least one sample.")
    return _collate(samples, "sample")


def _collate(values: Sequence[Any], name: str) -> Any:
    first = values[0]
    if isinstance(first, Mapping | tuple):
        keys = list(first) if isinstance(first, Mapping) else range(len(first))
        for row, value in enumerate(values):
            same = isinstance(value, Mapping) == isinstance(first, Mapping)
            if not (same and isinstance(value, Mapping | tuple) and len(value) == len(keys)) or (
                isinstance(value, Mapping) and any(key not in value for key in keys)
            ):
                raise ValueError(f"{name} has other keys or items in row {row} than in row 0.")
        parts = {key: _collate([v[key] for v in values], f"{name}[{key!r}]") for key in keys}
        if isinstance(first, Mapping):
            return parts
        return getattr(first, "_make", tuple)(parts.values())
    tensors = [_tensor(value) for value in values]
    model = next((tensor for tensor in tensors if tensor is not None), None)
    if model is None:
        return list(values)
    examples = []
    for row, (value, tensor) in enumerate(zip(values, tensors, strict=True)):
        if isinstance(value, list) and not value and model.dim():
            tensor = model[:0]
        if tensor is None or (tensor.dtype, tensor.dim()) != (model.dtype, model.dim()):
            found = repr(value)[:60] if tensor is None else f"{tensor.dtype} of rank {tensor.dim()}"
            raise ValueError(
                f"{name} is {found} in row {row}, but {model.dtype} of rank {model.dim()} in "
                "another. Give it one dtype and rank."
            )
        examples.append(tensor[None])
    return MaskedBatch.fromlist(examples)


def _tensor(value: Any) -> torch.Tensor | None:
    """Return a value as a tensor of its own dtype, if it is numeric."""
    if isinstance(value, torch.Tensor):
        return value
    if isinstance(value, np.ma.MaskedArray):
        return None  # A tensor would lose the mask.
    if isinstance(value, list):
        types = set(map(type, value))
        if types == {int, float} and all(abs(x) <= 2**53 for x in value if type(x) is int):
            return torch.tensor(value, dtype=torch.float64)
        items = [_tensor(item) for item in value]
        kinds = {None if item is None else (item.dtype, item.shape) for item in items}
        return torch.stack(items) if len(kinds) == 1 and None not in kinds else None  # type: ignore[arg-type]
    if isinstance(value, np.ndarray | np.generic | int | float):
        array = np.asarray(value)
        if array.dtype.kind in "biufc":
            return _from_numpy(array)
    return None


def _from_numpy(array: NDArray[Any]) -> torch.Tensor:
    # PyTorch takes neither read-only memory, negative strides nor a foreign byte order, and of
    # NumPy's two names for uint64 only one.
    dtype = np.dtype(array.dtype.newbyteorder("=").str)
    return torch.from_numpy(np.require(array, dtype, ["C", "W", "A"]).view(dtype))


def _convert(value: Any, name: str, known: dict[int, Lanes], move: Move) -> Any:
    if isinstance(value, Mapping):
        return {k: _convert(v, f"{name}[{k!r}]", known, move) for k, v in value.items()}
    if isinstance(value, tuple) and find(value) is not None:  # As `collate` makes them.
        items = (_convert(v, f"{name}[{i}]", known, move) for i, v in enumerate(value))
        return getattr(value, "_make", tuple)(items)
    if isinstance(value, MaskedBatch):
        return like(value, move(value._rows))
    if isinstance(value, torch.Tensor) and not isinstance(value, PerExample) and value.dim():
        lanes = known.setdefault(len(value), Lanes.all(len(value)))
        return wrap(move(value).unsqueeze(1), Layout.of(lanes))
    if isinstance(value, np.ma.MaskedArray):
        return value  # A tensor would lose the mask.
    sizes: list[Size]
    if isinstance(value, np.ndarray) and value.ndim and value.dtype.kind in "biufc":
        values, count, sizes = value.reshape(-1), len(value), list(value.shape[1:])
    elif hasattr(value, "values") and hasattr(value, "shapes"):
        values, count = np.asarray(value.values), len(value.shapes)
        sizes = _ragged_sizes(values, np.asarray(value.shapes), name)
    else:
        return value
    try:
        tensor = _from_numpy(values)
    except TypeError:
        raise TypeError(
            f"{name} has dtype {values.dtype}, which PyTorch lacks. Convert it in the loader."
        ) from None
    lanes = known.setdefault(count, Lanes.all(count))
    return from_flat(move(tensor), [1, *sizes], lanes)


def _ragged_sizes(values: Any, shapes: Any, name: str) -> list[Size]:
    valid = values.ndim == 1 and shapes.ndim == 2 and shapes.dtype.kind in "iu"
    if not valid or (shapes < 0).any() or shapes.prod(1).sum() != len(values):
        raise ValueError(
            f"{name} has values of shape {values.shape} and shapes of shape {shapes.shape}. A "
            "ragged array needs flat values, and one line of sizes a row that accounts for them."
        )
    # Every dimension up to the last uneven one is dynamic, so the values are already in order.
    uneven = (shapes != shapes[:1]).any(0).nonzero()[0]
    dynamic = max(uneven, default=0) + 1 if len(shapes) else shapes.shape[1]
    return [
        column.astype(np.int64) if dim < dynamic else int(column[0])
        for dim, column in enumerate(shapes.T)
    ]
