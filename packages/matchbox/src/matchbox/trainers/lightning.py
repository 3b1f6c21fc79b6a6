"""Has Lightning count a batch's examples, log them, end epochs, and see a wrapped DataLoader."""

import copy
import importlib
import inspect
from collections.abc import Callable
from typing import Any

import torch

from matchbox.data import Batches
from matchbox.errors import refusal
from matchbox.masked import MaskedBatch
from matchbox.trainers.wrapping import around
from matchbox.values.base import PerExample, find, leaves


def adapt(lightning: Any) -> None:
    connectors = f"{lightning.__name__}.trainer.connectors"
    results = importlib.import_module(f"{connectors}.logger_connector.result")
    data = importlib.import_module(f"{connectors}.data_connector")
    loops = importlib.import_module(f"{lightning.__name__}.loops")
    around(loops.fetchers._DataFetcher, "__next__", _fetch)
    around(loops._TrainingEpochLoop, "_should_check_val_fx", _validates)
    around(lightning.LightningModule, "log", _log)
    around(lightning.LightningModule, "all_gather", _all_gather)
    around(results._ResultCollection, "_extract_batch_size", _weight)
    around(data._DataConnector, "_prepare_dataloader", _prepare)


def _fetch(original: Callable[..., Any], fetcher: Any) -> Any:
    """Say which batch is an epoch's last, which comes early if empty batches were skipped."""
    fetched, loaders = original(fetcher), fetcher.combined_loader
    if not fetcher.done and loaders._mode != "sequential" and _are_batches(loaders):
        fetcher.done = all(each._is_spent() for each in loaders.flattened)
    return fetched


def _validates(original: Callable[..., bool], loop: Any, fetcher: Any) -> bool:
    """Validate at the end of an epoch that skipped batches, if that was still to come."""
    if original(loop, fetcher):
        return True
    if not (fetcher.done and fetcher.length and _are_batches(fetcher.combined_loader)):
        return False
    trainer, every = loop.trainer, loop.trainer.val_check_batch
    by_epoch = isinstance(trainer.val_check_interval, float) and loop._should_check_val_epoch()
    return bool(by_epoch and fetcher.length // every > (loop.batch_idx + 1) // every)


def _are_batches(loaders: Any) -> bool:
    return all(isinstance(each, Batches) for each in loaders.flattened)


def _log(original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    """Reduce a value that each example has, as Lightning then reduces those of the batches."""
    if not any(isinstance(x, PerExample) for x in (*args, *kwargs.values())):
        return original(*args, **kwargs)
    call = inspect.signature(original).bind(*args, **kwargs)
    call.apply_defaults()
    given = call.arguments
    examples = [torch.as_tensor(x) for x in given["value"].examples()]
    if any(x.numel() != 1 for x in examples):
        raise ValueError(
            f"self.log({given['name']!r}, ...) needs one number for each example. Log "
            "value.mean(), or for the mean of all elements value.batch_mean(per='element') with "
            "batch_size=value.batch_numel()."
        )
    if examples:
        values = torch.cat([x.reshape(1) for x in examples])
        name = getattr(given["reduce_fx"], "__name__", given["reduce_fx"]).lower()
        reduce = getattr(torch, name if name in ("sum", "max", "min") else "mean")
        given["value"] = reduce(values if values.is_floating_point() else values.float())
    else:
        given["value"] = 0.0
    if given["batch_size"] is None:
        given["batch_size"] = len(examples)
    return original(*call.args, **call.kwargs)


def _all_gather(
    original: Callable[..., Any], module: Any, data: Any, *args: Any, **kwargs: Any
) -> Any:
    if find(data) is not None:
        raise refusal(
            "self.all_gather needs a tensor of one shape on all ranks, which a batch is not. Give "
            "it a plain tensor, such as x.batch_sum(), or use a metric of torchmetrics."
        )
    return original(module, data, *args, **kwargs)


def _weight(original: Callable[..., Any], results: Any, value: Any, size: Any, meta: Any) -> Any:
    """Return a logged value's weight in the epoch's mean: by default, the number of examples."""
    batch = next((x for x in leaves(results.batch) if isinstance(x, MaskedBatch)), None)
    if batch is None:
        return original(results, value, size, meta)
    # Lightning averages the ranks' total weights, and would round the average of integers down.
    return 1.0 * (batch.batch_size if size is None else size)


def _prepare(
    original: Callable[..., Any], connector: Any, loader: Any, *args: Any, **kwargs: Any
) -> Any:
    """Give a `DataLoader` inside `batches` the sampler that shares it among the ranks."""
    if not isinstance(loader, Batches):
        return original(connector, loader, *args, **kwargs)
    if (inner := original(connector, loader.loader, *args, **kwargs)) is not loader.loader:
        loader = copy.copy(loader)
        loader.loader = inner
    return loader
