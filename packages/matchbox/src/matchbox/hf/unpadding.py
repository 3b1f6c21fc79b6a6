"""A model's `forward` that takes and returns padded tensors, and computes on no padding."""

import contextlib
import functools
import inspect
from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from matchbox.decorator import batch
from matchbox.dispatch.pooled_losses import pooling
from matchbox.errors import refusal
from matchbox.hf import trials
from matchbox.hf.collating import IGNORED
from matchbox.masked import MaskedBatch
from matchbox.state.lanes import ACTIVE, Ints
from matchbox.values.base import PerExample


@contextlib.contextmanager
def unpadded(model: nn.Module) -> Iterator[None]:
    """Make `model` skip the padding at the end of each row of its `attention_mask`.

    Inside the `with` block, the model still takes and returns padded tensors. The code that calls
    it therefore needs no change, and may compare the examples with each other. The outputs are -100
    at the skipped positions. The model's loss is reduced over the whole batch, as it is with
    padding.
    """
    with Forward.of(model):
        yield


class Forward:
    """Stands in for a model's `forward`."""

    def __init__(self, model: nn.Module) -> None:
        functools.update_wrapper(self, model.forward, updated=())  # Libraries read the signature.
        self.padded, self.batched = model.forward, batch(model.forward)
        self.model = model
        self.collated: dict[str, tuple[Tensor, Ints]] = {}  # Inputs, with their rows' sizes.
        self.only_loss = False

    @classmethod
    @contextlib.contextmanager
    def of(cls, model: nn.Module) -> Iterator["Forward"]:
        before = vars(model).get("forward")
        if isinstance(before, cls):
            yield before
            return
        model.forward = forward = cls(model)
        try:
            yield forward
        finally:
            del model.forward
            if before is not None:
                model.forward = before

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        names = list(inspect.signature(self.padded).parameters)[: len(args)] if args else []
        given = dict(zip(names, args, strict=False)) | kwargs
        rows = {name: x for name, x in given.items() if isinstance(x, Tensor) and x.dim()}
        if ACTIVE.get() is not None or len(names) < len(args) or not _are_rows(rows, given):
            return self.padded(*args, **kwargs)
        sizes = {name: self._sizes(name, x) for name, x in rows.items()}
        lengths, width = self._cut_by_mask(rows, sizes)
        given |= {name: _unpad(x, sizes[name]) for name, x in rows.items()}

        def call(forward: Any, inputs: dict[str, Any]) -> Any:
            return forward(*map(inputs.get, names), **{name: inputs[name] for name in kwargs})

        with pooling() as reductions:
            outputs = call(self.batched, given)
        self._check_loss(outputs)
        padded = functools.partial(call, self.padded)
        if "sum" in reductions:
            trials.check_divisor(self.model, padded, functools.partial(call, self.batched), given)
        trials.check_independence(self.model, padded, given | rows)
        if self.only_loss and isinstance(outputs, Mapping) and "loss" in outputs:
            return {"loss": outputs["loss"]}
        return _pad(outputs, lengths, width)

    def _sizes(self, name: str, x: Tensor) -> Ints:
        """The collator's sizes for an input, or for the one that it was evidently made from."""
        found = next((pair for pair in self.collated.values() if pair[0] is x), None)
        found = found or self.collated.get(name)
        if found is None or found[0].shape != x.shape:
            return np.tile(np.array(x.shape[1:], np.int64), (len(x), 1))
        return found[1].copy()

    def _cut_by_mask(self, rows: dict[str, Tensor], sizes: dict[str, Ints]) -> tuple[Any, int]:
        """Shorten the `sizes` of the inputs that the mask covers. Gives their lengths and width."""
        mask = rows.get("attention_mask")
        if mask is None or mask.dim() != 2 or not mask.numel():
            return None, 0
        names = [name for name, x in rows.items() if self._is_under_mask(name, x, mask)]
        if not set(names) & {"input_ids", "inputs_embeds", "input_values"}:
            return None, 0
        real, width = mask != 0, mask.size(1)
        for name in names:
            if name.endswith("labels"):  # The padded model counts a label, whatever the mask says.
                real = real | (rows[name] != IGNORED).reshape(*mask.shape, -1).any(2)
        lengths = (real.numpy(force=True) * np.arange(1, width + 1)).max(1, initial=1)
        if (lengths == lengths[0]).all():  # Or the outputs' lengths would look like other sizes.
            lengths[:] = width
        for name in names:
            sizes[name][:, 0] = lengths
        return lengths, width

    def _is_under_mask(self, name: str, x: Tensor, mask: Tensor) -> bool:
        if x.shape[:2] != mask.shape or name.startswith("decoder_"):
            return False
        decodes = getattr(getattr(self.model, "config", None), "is_encoder_decoder", False)
        if decodes and name.endswith("labels"):
            return False
        known = [
            next((sizes[:, 0] for held, sizes in self.collated.values() if held is own), None)
            for own in (x, mask)
        ]
        return known[0] is None or known[1] is None or np.array_equal(known[0], known[1])

    def _check_loss(self, outputs: Any) -> None:
        if isinstance(trials.loss_of(outputs), PerExample):
            raise refusal(
                f"{type(self.model).__name__} computes a part of its loss by hand, as with "
                "output_router_logits=True, so Matchbox cannot tell how much each example counts. "
                "Use the losses of torch.nn with reduction='mean' or 'sum', or compute the loss "
                "outside the model, such as in the Trainer's compute_loss_func."
            )


def _are_rows(rows: dict[str, Tensor], given: dict[str, Any]) -> bool:
    """Whether the arguments can be split by example. A cache or a list of boxes cannot."""
    simple = Tensor | int | float | str | None
    if not all(isinstance(x, simple) and not isinstance(x, PerExample) for x in given.values()):
        return False
    counts = set(map(len, rows.values()))
    return len(counts) == 1 and counts != {0}


def _unpad(x: Tensor, sizes: Ints) -> MaskedBatch:
    x = x[(slice(None), *map(slice, sizes.max(0).tolist()))]
    dims = (sizes != sizes[0]).any(0).tolist()
    mask = np.ones((len(x), *[1] * len(dims)), np.bool_)
    for dim in np.flatnonzero(dims).tolist():
        shape = [len(x), *(-1 if other == dim else 1 for other in range(len(dims)))]
        mask = mask & (np.arange(x.size(1 + dim)) < sizes[:, dim, None]).reshape(shape)
    return MaskedBatch(x, torch.from_numpy(mask), dims)


def _pad(value: Any, lengths: Ints | None, width: int) -> Any:
    """The outputs as plain tensors, in which sizes that are the inputs' `lengths` are `width`."""
    if isinstance(value, MutableMapping):
        for key in list(value):
            value[key] = _pad(value[key], lengths, width)
    elif isinstance(value, tuple | list):
        return getattr(value, "_make", type(value))([_pad(x, lengths, width) for x in value])
    elif isinstance(value, MaskedBatch):
        data, filler = value.data, IGNORED if value.dtype.is_signed else 0
        if any(value.dims):
            data = data.masked_fill_(~value.mask, filler)
        extra = [
            width - int(np.max(size))
            if lengths is not None and np.array_equal(size, lengths)
            else 0
            for size in reversed(value._sizes())
        ]
        pads = [side for more in extra for side in (0, more)]
        return F.pad(data, pads, value=filler) if any(extra) else data
    return value
