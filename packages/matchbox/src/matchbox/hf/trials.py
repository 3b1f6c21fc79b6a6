"""Trial runs that show whether a model counts on seeing its whole batch.

Under Matchbox each example is alone, so such a model would give other results, with no error.
"""

import contextlib
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from matchbox.dispatch.pooled_losses import pooling
from matchbox.errors import refusal
from matchbox.masked import MaskedBatch
from matchbox.outside import seeds
from matchbox.values.base import leaves

Run = Callable[[dict[str, Any]], Any]  # From a model's arguments to its outputs.

_PASSED: weakref.WeakKeyDictionary[nn.Module, set[Any]] = weakref.WeakKeyDictionary()
_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
_MOST_ROWS = 16


def check_divisor(model: nn.Module, padded: Run, batched: Run, given: dict[str, Any]) -> None:
    """Refuse a model that divides a summed loss by the batch's size, which it sees as 1.

    Nothing shows that division. But two copies of an example have no padding, so the model must
    give them the loss that it gives without Matchbox.
    """
    if _is_trusted(model, "divisor"):
        return
    pair = {
        name: torch.cat(x.examples()[:1] * 2)
        for name, x in given.items()
        if isinstance(x, MaskedBatch)
    }
    apart = {name: MaskedBatch.fromlist(x.clone().chunk(2)) for name, x in pair.items()}
    expected = None
    with _trial(model, nn.Module), contextlib.suppress(Exception):  # It may take one example only.
        expected = loss_of(padded(given | pair))
    if expected is not None:
        if not expected.abs() > 0:  # The example has no label, so try with the next batch.
            return
        with _trial(model, nn.Module), pooling():
            found = loss_of(batched(given | apart))
        if not torch.isclose(found.float(), expected.float(), rtol=0.02):  # Allows for bf16.
            raise refusal(
                f"{type(model).__name__} seems to divide a summed loss by the size of the batch, "
                "but here each example is alone, and that size is 1. Use reduction='mean', or "
                "compute the loss outside the model, such as in the Trainer's compute_loss_func."
            )
    _PASSED[model].add("divisor")


def check_independence(model: nn.Module, padded: Run, given: dict[str, Any]) -> None:
    """Refuse a model whose outputs for half of the rows change when the other half is replaced.

    Both runs have the same shapes and random numbers. BatchNorm pools under Matchbox too.
    """
    if _is_trusted(model, name := ("independence", model.training)):
        return
    rows = {key: x[:_MOST_ROWS] for key, x in given.items() if isinstance(x, Tensor) and x.dim()}
    count = len(next(iter(rows.values())))
    kept = (count + 1) // 2
    others = {key: torch.cat([x[:kept], x[: count - kept]]) for key, x in rows.items()}
    if all(torch.equal(x, others[key]) for key, x in rows.items()):  # Try with the next batch.
        return
    results = []
    with contextlib.suppress(Exception):  # It may take one example only.
        for own in {key: x.clone() for key, x in rows.items()}, others:
            with _trial(model, _NORMS):
                outputs = padded(given | own)
            found = leaves(list(outputs.values()) if isinstance(outputs, Mapping) else outputs)
            results.append([x for x in found if isinstance(x, Tensor) and x.shape[:1] == (count,)])
    if any(_differ(a[:kept], b[:kept]) for a, b in zip(*results, strict=False) if results[1:]):
        raise refusal(
            f"{type(model).__name__} mixes the examples of a batch, as x.mean(0), mixup and "
            "in-batch negatives do, but here each example is alone. Do that outside the model, "
            "such as in the Trainer's compute_loss or in a data_collator."
        )
    _PASSED[model].add(name)


def _differ(a: Tensor, b: Tensor) -> bool:
    """Beyond rounding, which may depend on the other rows, as in a mixture of experts."""
    if a.shape != b.shape or not a.is_floating_point():
        return False
    finite = a.isfinite() & b.isfinite()
    a, b = a[finite].float(), b[finite].float()
    return bool((a - b).norm() > 0.02 * a.norm())


def _is_trusted(model: Any, trial: Any) -> bool:
    """The models of transformers keep examples apart, and divide sums by the Trainer's count."""
    inner = model.get_base_model() if hasattr(model, "get_base_model") else model
    is_theirs = type(inner).__module__.startswith("transformers.")
    return is_theirs or trial in _PASSED.setdefault(model, set())


@contextlib.contextmanager
def _trial(model: nn.Module, evaluated: Any) -> Iterator[None]:
    """Run a model with some kinds of module in `eval()`, and put back buffers and generators."""
    modes = {module: module.training for module in model.modules()}
    buffers = [(own, name, x) for own in modes for name, x in own.named_buffers(recurse=False)]
    devices = {x.device for x in model.parameters() if x.is_cuda}
    states = {generator: seeds.save(generator) for generator in seeds.shared()}
    try:
        for module in modes:
            module.training &= not isinstance(module, evaluated)
        for module, name, x in buffers:
            setattr(module, name, x.clone())
        with torch.no_grad(), torch.random.fork_rng(devices):
            yield
    finally:
        for generator, state in states.items():
            seeds.load(generator, state)
        for module, name, x in buffers:
            setattr(module, name, x)
        for module, mode in modes.items():
            module.training = mode


def loss_of(outputs: Any) -> Any:
    if isinstance(outputs, Mapping):
        return outputs.get("loss")
    first = outputs[0] if isinstance(outputs, tuple | list) and outputs else None
    return first if isinstance(first, Tensor) and not first.dim() else None
