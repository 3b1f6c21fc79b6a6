"""Has a metric of torchmetrics pool the examples of the batches that it is given."""

import functools
import gc
from collections.abc import Callable
from typing import Any

import torch

from matchbox.masked import MaskedBatch
from matchbox.state.lanes import ACTIVE
from matchbox.trainers.wrapping import around
from matchbox.values.base import PerExample, find, leaves, substitute


def adapt(torchmetrics: Any) -> None:
    # Each metric has an `update` of its own, so those that exist already must be found.
    for each in gc.get_objects():
        if type.__subclasscheck__(torchmetrics.Metric, type(each)) and "update" in vars(each):
            _pool(each)
    for name in ("__init__", "__setstate__"):
        around(torchmetrics.Metric, name, _set_up)


def _set_up(original: Callable[..., None], metric: Any, /, *args: Any, **kwargs: Any) -> None:
    original(metric, *args, **kwargs)
    _pool(metric)


def _pool(metric: Any) -> None:
    original = metric.update

    @functools.wraps(original)
    def update(*args: Any, **kwargs: Any) -> None:
        if find((args, kwargs)) is None or ACTIVE.get() is not None:
            original(*args, **kwargs)
            return
        for own_args, own_kwargs in _plain_calls((args, kwargs)):
            original(*own_args, **own_kwargs)

    metric.update = update


def _plain_calls(given: Any) -> list[Any]:
    """Return the arguments of one call for all examples if they can be joined, or one for each."""
    tensors = [x for x in leaves(given) if isinstance(x, PerExample | torch.Tensor)]
    examples = {id(x): x.examples() for x in tensors if isinstance(x, PerExample)}
    counts = {len(own) for own in examples.values()}
    if len(counts) > 1:
        raise ValueError(f"A metric was given batches of {sorted(counts)} examples in one call.")
    (count,) = counts

    def can_join(x: Any) -> bool:
        return isinstance(x, MaskedBatch) and len({e.shape[1:] for e in examples[id(x)]}) == 1

    def join(x: MaskedBatch) -> torch.Tensor:
        return (torch.cat if x.dim() else torch.stack)(examples[id(x)])

    def example(index: int) -> Any:
        return substitute(given, lambda x: examples[id(x)][index])

    if all(map(can_join, tensors)):
        return [substitute(given, join)]
    return [example(index) for index in range(count)]
