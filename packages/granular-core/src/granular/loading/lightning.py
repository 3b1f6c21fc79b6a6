"""Keeps a loader in step with the loop of Lightning's Trainer that iterates over it.

Lightning takes every iterable to start anew in each loop, and to have the same length each time.
It has no hook that says what a loop is for, so the loader finds the loop on the stack.
"""

import contextlib
import functools
import inspect
import sys
from types import FrameType
from typing import Any

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")


def begin_loop(loader: Any) -> None:
    """If Lightning is starting a loop over the loader, move the loader to where that must begin."""
    frame, index = _calling_loop(loader)
    if frame is None:
        return
    loop = frame.f_locals["self"]
    loader.spread_last_batches()
    if not hasattr(loop, "epoch_loop") or loop.trainer.overfit_batches:
        _refuse_moving_training(loop.trainer, loader)
        loader.consumed = 0  # The sanity check, for one, stops in the middle.
        return
    # Lightning reads ahead to find the end of a loader that has no length, and a checkpoint would
    # then be a batch too far. Such a loader has no end.
    loop._data_fetcher.prefetch_batches = 0
    if frame.f_back and frame.f_back.f_code.co_name == "estimated_stepping_batches":
        loop.run = functools.partial(_set_up_again, loop)
    _load_left_state(loop, index)
    if loader._schedule.source._end is not None:
        _begin_epoch(loop, loader)
        _update_length(loop, index, len(loader))
    else:
        _take_over(loop, index, loader)


def is_amid_batch(loader: Any) -> bool:
    """Say whether Lightning is saving during a training step, which a resumed run takes again."""
    frame, _ = _calling_loop(loader)
    if frame is None:
        return False
    progress = frame.f_locals["self"].epoch_loop.batch_progress.current
    return bool(progress.ready > progress.processed)


def _calling_loop(loader: Any) -> tuple[FrameType | None, int]:
    """Return the frame of the loop that calls the loader, and the loader's place among its own."""
    frame = inspect.currentframe() if any(name in sys.modules for name in _PACKAGES) else None
    while frame and not frame.f_globals.get("__name__", "").startswith(_PACKAGES):
        frame = frame.f_back
    # Calls from the user's hooks are not the loop's. In `__next__`, it repeats a short loader.
    if not frame or not frame.f_globals["__name__"].endswith(".combined_loader"):
        return None, 0
    if frame.f_code.co_name == "__next__":
        return None, 0
    while frame := frame.f_back:
        loop: Any = frame.f_locals.get("self")
        if type(loop).__name__ in ("_FitLoop", "_EvaluationLoop", "_PredictionLoop"):
            for index, each in enumerate(loop._combined_loader.flattened):
                if _holds(each, loader):
                    return frame, index
            break
    return None, 0


def _holds(given: Any, loader: Any) -> bool:
    return given is loader or getattr(given, "loader", None) is loader


def _refuse_moving_training(trainer: Any, loader: Any) -> None:
    """Refuse to validate on the training loader, unless its pass is over."""
    if trainer.state.fn != "fit" or not trainer.validating or trainer.overfit_batches:
        return
    loop = trainer.fit_loop
    is_over = loop.epoch_loop.batch_progress.is_last_batch and loader._schedule.source._end
    if not is_over and any(_holds(each, loader) for each in loop._combined_loader.flattened):
        raise ValueError(
            "Validation would move the loader that training is in the middle of, so training "
            "would repeat some examples and miss others. Make a second Loader for validation."
        )


def _take_over(loop: Any, index: int, loader: Any) -> None:
    """Have an endless loader that was made anew for this epoch go on where the last one stopped."""
    latest = vars(loop).setdefault("_granular_loaders", {})
    before, latest[index] = latest.get(index, loader), loader
    if before is not loader and not _has_begun(loader):
        with contextlib.suppress(ValueError):  # It has other data or another order.
            loader.load(before.save())


def _has_begun(loader: Any) -> bool:
    state = loader.save()
    return bool(state["step"] or state.get("cursor", {}).get("done"))


def _set_up_again(loop: Any) -> None:
    """Run a loop whose loaders were set up before the checkpoint was read, and would not get it."""
    del loop.run
    if loop._combined_loader_states_to_load:
        loop._combined_loader = None
    loop.run()


def _load_left_state(loop: Any, index: int) -> None:
    """Load the state from the end of an epoch, which Lightning saves but does not restore."""
    states, loaders = loop._combined_loader_states_to_load, loop._combined_loader.flattened
    stateful = [each for each in loaders if hasattr(each, "load_state_dict")]
    if len(states) == len(stateful) and loop.is_resuming:
        loaders[index].load_state_dict(states[stateful.index(loaders[index])])


def _begin_epoch(loop: Any, loader: Any) -> None:
    """Start a pass, unless the run resumes within an epoch."""
    progress, epoch = loop.epoch_loop.batch_progress, loop.epoch_progress.current.processed
    # If it was saved right after an epoch's last batch, Lightning goes straight to the next one.
    skips_rest = progress.is_last_batch and progress.total.completed < progress.total.processed
    if loop.restarting and progress.total.ready and not skips_rest:
        return
    state = loader.save()
    if not progress.total.ready:
        loader.set_epoch(state.get("pass", 0) + loader.at_end)  # Takes back a look at a batch.
    elif _has_begun(loader):
        loader.next_pass()
    elif "pass" not in state:  # A new loader, as `reload_dataloaders_every_n_epochs` makes them.
        loader.set_epoch(epoch)


def _update_length(loop: Any, index: int, length: int) -> None:
    """Give the loop this pass's length, or it would drop batches or miss the time to validate."""
    trainer, loaders = loop.trainer, loop._combined_loader
    limit = trainer.limit_train_batches
    count = min(length, limit) if isinstance(limit, int) else int(length * limit)
    if count != loaders.limits[index]:
        loaders.limits[index] = count
        loop.max_batches = (min if loaders._mode == "min_size" else max)(loaders.limits)
        if isinstance(trainer.val_check_interval, float) and loop.max_batches != float("inf"):
            trainer.val_check_batch = max(1, int(loop.max_batches * trainer.val_check_interval))
