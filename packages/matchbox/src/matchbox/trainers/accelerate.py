"""Has an `Accelerator` prepare `batches(loader)`, and gather batches of any sizes."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sized
from typing import Any, NoReturn

import torch
from torch import Tensor

from matchbox.data import Batches, ResumableBatches, batches
from matchbox.masked import MaskedBatch
from matchbox.trainers.wrapping import around
from matchbox.values.base import PerExample, find, leaves


def adapt(accelerate: Any) -> None:
    accelerator, each_tensor = accelerate.Accelerator, accelerate.utils.recursively_apply
    around(accelerator, "_prepare_one", _prepare_one)
    around(accelerator, "prepare_data_loader", _prepare_data_loader)
    around(accelerator, "pad_across_processes", functools.partial(_pad, each_tensor))
    around(accelerator, "gather", functools.partial(_gather, each_tensor))
    around(accelerator, "gather_for_metrics", functools.partial(_gather_for_metrics, each_tensor))


class PreparedBatches(ResumableBatches):
    """Batches with the attributes that an `Accelerator` reads from a prepared `DataLoader`."""

    dataset = None
    remainder = 0  # No example is repeated to fill the last step, so none is dropped.
    end_of_dataloader = False

    def __init__(self, given: Batches, device: Any, gradient_state: Any) -> None:
        super().__init__(given.loader, device, keep_empty=given.keep_empty)
        self.use_stateful_dataloader = isinstance(given, ResumableBatches)
        self._gradient_state = gradient_state
        if given._stream is not None and hasattr(self.loader, "next_pass"):
            # Take back a look at the data, which perhaps only this rank had.
            with contextlib.suppress(TypeError):  # An endless loader goes on.
                len(self.loader)
                self.loader.consumed = 0

    def __iter__(self) -> Iterator[dict[str, Any]]:
        """Begin a loop. As with a `DataLoader`, one that follows a `break` starts anew."""
        if self._stream is not None and hasattr(self.loader, "next_pass"):
            with contextlib.suppress(ValueError):  # An endless loader goes on.
                self.loader.next_pass()
        return self._announced(super().__iter__())

    @property
    def sampler(self) -> NoReturn:
        raise AttributeError(
            "Prepared batches have no sampler, and need no skip_first_batches(): "
            "accelerator.load_state() resumes them at the next batch."
        )

    def _announced(self, stream: Iterator[dict[str, Any]]) -> Iterator[dict[str, Any]]:
        """Tell the accelerator which batch is the last, as that ends an accumulation."""
        self._gradient_state._add_dataloader(self)
        try:
            for count, batch in enumerate(stream, 1):
                counts = isinstance(self.loader, Sized) and not hasattr(self.loader, "at_end")
                self.end_of_dataloader = count == len(self) if counts else self._is_spent()
                yield batch
        finally:
            self.end_of_dataloader = False
            self._gradient_state._remove_dataloader(self)


def _prepare_one(
    original: Callable[..., Any],
    accelerator: Any,
    obj: Any,
    first_pass: bool = False,
    device_placement: bool | None = None,
) -> Any:
    if first_pass and isinstance(obj, Batches):
        return accelerator.prepare_data_loader(obj, device_placement)
    return original(accelerator, obj, first_pass, device_placement)


def _prepare_data_loader(
    original: Callable[..., Any],
    accelerator: Any,
    data_loader: Any,
    device_placement: bool | None = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    given = data_loader
    if not isinstance(given, Batches):
        return original(accelerator, given, device_placement, *args, **kwargs)
    if isinstance(given.loader, torch.utils.data.DataLoader):
        inner = original(accelerator, given.loader, device_placement, *args, **kwargs)
        return batches(inner, given.device, keep_empty=given.keep_empty)
    if not isinstance(given, PreparedBatches):
        moves = accelerator.device_placement if device_placement is None else device_placement
        device = accelerator.device if moves else given.device
        given = PreparedBatches(given, device, accelerator.gradient_state)
    if given not in accelerator._dataloaders:
        accelerator._dataloaders.append(given)  # For `save_state` and `load_state`.
    return given


def _pad(
    each_tensor: Any,
    original: Callable[..., Any],
    accelerator: Any,
    tensor: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Pad only plain tensors, since batches are gathered as they are."""

    def pad(x: Tensor) -> Any:
        return x if isinstance(x, PerExample) else original(accelerator, x, *args, **kwargs)

    if find(tensor) is None:
        return pad(tensor)
    return each_tensor(pad, tensor, error_on_other_type=True)


def _gather(each_tensor: Any, original: Callable[..., Any], accelerator: Any, tensor: Any) -> Any:
    """Gather batches, and the tensors that come from them, whose sizes differ between ranks."""
    uneven = any(isinstance(each, PreparedBatches) for each in accelerator._dataloaders)
    if accelerator.num_processes == 1 or not (uneven or find(tensor) is not None):
        return original(accelerator, tensor)
    return each_tensor(_join_ranks, tensor, error_on_other_type=True)


def _join_ranks(x: Tensor) -> Any:
    if isinstance(x, PerExample) and not isinstance(x, MaskedBatch):
        raise TypeError("To gather a number for each example, pass torch.tensor(x.examples()).")
    parts: list[Any] = [None] * torch.distributed.get_world_size()
    # A copy, since pickling a view sends all the memory that it is a view of.
    torch.distributed.all_gather_object(parts, x.detach().to("cpu", copy=True))
    if isinstance(x, MaskedBatch):
        return MaskedBatch.batch_cat(*[p for p in parts if p.batch_size] or parts).to(x.device)
    if len({part.shape[1:] for part in parts}) > 1:
        raise ValueError(
            f"The ranks' tensors have the shapes {[tuple(part.shape) for part in parts]}, and only "
            "the first size may differ. Gather the batch itself, not its padded data."
        )
    return (torch.cat if x.dim() else torch.stack)(parts).to(x.device)


def _gather_for_metrics(
    each_tensor: Any,
    original: Callable[..., Any],
    accelerator: Any,
    input_data: Any,
    use_gather_object: bool = False,
) -> Any:
    """Gather batches, without the examples that a `DataLoader` repeats to fill its last step."""
    as_objects = use_gather_object and isinstance(input_data, list)
    if as_objects or find(input_data) is None:
        return original(accelerator, input_data, use_gather_object)
    if not all(isinstance(x, Tensor) for x in leaves(input_data)):
        raise TypeError(
            "gather_for_metrics takes batches together with tensors only. Gather other values, "
            "such as a list of strings, in a call of their own."
        )
    gathered, state = accelerator.gather(input_data), accelerator.gradient_state
    if not state.end_of_dataloader or state.remainder <= 0:
        return gathered
    kept = slice(state.remainder)
    return each_tensor(
        lambda x: x.batch_select(kept) if isinstance(x, MaskedBatch) else x[kept], gathered
    )
