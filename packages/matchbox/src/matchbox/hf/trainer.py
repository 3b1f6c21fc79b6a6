"""The Trainer of transformers, whose model runs on no padding."""

import contextlib
import functools
import inspect
import json
from collections.abc import Iterator, Sized
from pathlib import Path
from typing import Any

import torch
import transformers
from torch.utils.data import IterableDataset
from transformers.trainer_pt_utils import LengthGroupedSampler

from matchbox.data import collate
from matchbox.hf import loading
from matchbox.hf.collating import SIZES, Collator
from matchbox.hf.unpadding import Forward
from matchbox.values.base import find

_STOCK = "or use transformers.Trainer"
# The training arguments that replace the model's code, or split its tensors.
_REFUSED = ("deepspeed", "fsdp", "parallelism_config", "torch_compile", "use_liger_kernel")
_LOADING = (
    "auto_find_batch_size",
    "data_seed",
    "dataloader_drop_last",
    "per_device_train_batch_size",
    "train_sampling_strategy",
)


class Trainer(transformers.Trainer):
    """A `transformers.Trainer` that runs the model without padding.

    It takes the same arguments and gives the same losses. A dataset's rows may have any sizes, and
    need no `data_collator`. The dataset may also be a Granular reader or `Loader`. The model is not
    changed, so its checkpoints load anywhere. `compute_loss`, `compute_loss_func` and
    `compute_metrics` get padded tensors, as usual.

    If an argument is not supported, it raises a `ValueError` that names the argument.
    """

    _passes: loading.TrainingBatches | None = None  # If the epochs are the passes of a loader.

    @functools.wraps(transformers.Trainer.__init__, assigned=())  # type: ignore[misc]
    def __init__(
        self,
        model: Any = None,
        args: Any = None,
        data_collator: Any = None,
        *rest: Any,
        **named: Any,
    ) -> None:
        self._refuse_arguments(args)
        data_collator = None if data_collator is collate else data_collator
        loading.shared_loader(rest[0] if rest else named.get("train_dataset"))  # Before its `len`.
        super().__init__(model, args, data_collator, *rest, **named)
        if self.is_deepspeed_enabled or self.is_fsdp_enabled or self.args.n_gpu > 1:
            raise ValueError(
                "matchbox.hf.Trainer supports neither DeepSpeed, FSDP nor several GPUs in one "
                f"process. Start one process for each GPU with torchrun, {_STOCK}."
            )
        if data_collator is None:
            self.data_collator = self._default_collator()
            if self.args.world_size > 1:  # One rank cannot join batches of different widths.
                if self.accelerator.dispatch_batches:
                    raise ValueError("dispatch_batches needs a data_collator with one width.")
                self.accelerator.dataloader_config.dispatch_batches = False

    def _refuse_arguments(self, args: Any) -> None:
        for name in _REFUSED:
            if getattr(args, name, None):
                raise ValueError(
                    f"matchbox.hf.Trainer does not support {name}. Unset it, {_STOCK}."
                )
        generates = isinstance(self, transformers.Seq2SeqTrainer)
        if getattr(args, "predict_with_generate", False) and not generates:
            raise ValueError(
                "predict_with_generate needs Seq2SeqTrainer. Derive a class from both: "
                "class Trainer(matchbox.hf.Trainer, transformers.Seq2SeqTrainer)."
            )

    def _default_collator(self) -> Collator:
        model: Any = self.model
        model = model.get_base_model() if hasattr(model, "get_base_model") else model
        owners = self.processing_class, getattr(model, "config", None)
        ids = (getattr(owner, "pad_token_id", None) for owner in owners)
        pad = next((token for token in ids if token is not None), 0)
        return Collator(self.label_names, list(inspect.signature(model.forward).parameters), pad)

    def _get_dataloader(
        self,
        dataset: Any,
        description: str,
        batch_size: int,
        sampler_fn: Any = None,
        is_training: bool = False,
        dataloader_key: str | None = None,
    ) -> Any:
        if (loader := loading.shared_loader(dataset)) is not None:
            if is_training:
                return self._batches_of(loader)
            dataset = loading.all_rows(loader)
        elif self._shares_stream(dataset):
            # Without a length, the rows that fill the last step would count in the metrics.
            dataset = loading.Stream(dataset) if is_training else list(dataset)
        options = batch_size, sampler_fn, is_training, dataloader_key
        return super()._get_dataloader(dataset, description, *options)

    def _shares_stream(self, dataset: Any) -> bool:
        is_stream = isinstance(dataset, IterableDataset) and not isinstance(dataset, Sized)
        return is_stream and self.args.world_size > 1 and isinstance(self.data_collator, Collator)

    def _batches_of(self, loader: Any) -> loading.TrainingBatches:
        given = {name: getattr(self.args, name) for name in _LOADING}
        for name, value in (given | {"split_batches": self.accelerator.split_batches}).items():
            is_its_size = name == "per_device_train_batch_size" and value == loader.batch
            if value != getattr(transformers.TrainingArguments, name, False) and not is_its_size:
                raise ValueError(
                    f"{name}={value!r} has no effect on a Granular Loader, which makes its "
                    "own batches. Unset it, or pass the reader in place of the Loader."
                )
        collator = self._get_collator_with_removed_columns(self.data_collator, "training")
        return loading.TrainingBatches(loader, collator, self)

    def set_initial_training_values(self, args: Any, dataloader: Any) -> Any:
        """Count the run's epochs and steps. A Granular loader's epochs may differ in length."""
        epochs, *others, steps = super().set_initial_training_values(args, dataloader)
        is_finite = isinstance(dataloader, loading.TrainingBatches) and dataloader.length
        self._passes = dataloader if is_finite else None
        if is_finite and args.max_steps > 0:
            epochs = steps  # As many as it takes.
        elif is_finite:
            steps = dataloader.total_steps(args.num_train_epochs)
        return epochs, *others, steps

    def _init_training_state(self, max_steps: int, *args: Any, **kwargs: Any) -> Any:
        found = super()._init_training_state(max_steps, *args, **kwargs)
        if self._passes is None:
            return found
        if self.state.global_step >= max_steps:
            return self.state.num_train_epochs, 0
        epoch, steps = self._passes.locate(self.state.global_step)
        done = 0 if self.args.ignore_data_skip else steps * self.args.gradient_accumulation_steps
        return epoch, done

    def _run_epoch(self, *args: Any, **given: Any) -> None:
        if self._passes is not None:
            given["num_update_steps_per_epoch"] = self._passes.begin(given["epoch"])
            given["steps_in_epoch"] = len(self._passes)
        super()._run_epoch(*args, **given)  # type: ignore[no-untyped-call]

    def _get_train_sampler(self, train_dataset: Any = None) -> Any:
        sampler = super()._get_train_sampler(train_dataset)
        is_unseeded = isinstance(sampler, LengthGroupedSampler) and sampler.generator is None
        return loading.ReseededEachEpoch(sampler, self) if is_unseeded else sampler

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        """Return the rest of an epoch. A Granular loader skips the earlier batches unread."""
        if not isinstance(dataloader, loading.TrainingBatches):
            return super().get_resumed_dataloader(dataloader, num_batches)
        dataloader.skipped = num_batches
        return dataloader

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        """Train the model. `resume_from_checkpoint=True` skips an unfinished checkpoint."""
        if resume_from_checkpoint is True:
            resume_from_checkpoint = _last_whole_checkpoint(self.args.output_dir) or True
        return super().train(resume_from_checkpoint, *args, **kwargs)

    @contextlib.contextmanager
    def _unpadded(self, inputs: Any) -> Iterator[tuple[Forward, Any]]:
        """The model's stand-in, and the inputs without their sizes.

        The stand-in lasts for one step, so that whatever saves or wraps the model sees its own.
        """
        if find(dict(inputs)) is not None:
            raise TypeError(
                "The Trainer's inputs must be plain tensors, not batches. Leave out data_collator, "
                "or have it pad: the model skips the padding."
            )
        model = self.accelerator.unwrap_model(self.model)
        with Forward.of(model) as forward:
            if SIZES in inputs:
                inputs = self._prepare_inputs(inputs)
                sizes = dict(inputs.pop(SIZES))
                shift = getattr(model, "prepare_decoder_input_ids_from_labels", None)
                if shift and "labels" in inputs and "decoder_input_ids" not in inputs:
                    # With label smoothing or a loss function, the model does not get the labels.
                    inputs["decoder_input_ids"] = shift(labels=inputs["labels"])
                    sizes["decoder_input_ids"] = sizes["labels"]
                forward.collated = {
                    name: (x, sizes[name].numpy(force=True))
                    for name, x in inputs.items()
                    if name in sizes
                }
            yield forward, inputs

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Any:
        """Run the forward and backward passes for one batch."""
        if num_items_in_batch is not None:  # A step with no label has a loss of 0, not 0 / 0.
            count = torch.as_tensor(num_items_in_batch)
            num_items_in_batch = count.where(count != 0, 1)
        with self._unpadded(inputs) as (_, inputs):
            return super().training_step(model, inputs, num_items_in_batch)

    def prediction_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """The loss, the padded predictions and the padded labels of one batch."""
        with self._unpadded(inputs) as (_, inputs):
            return super().prediction_step(model, inputs, *args, **kwargs)

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        """Return the batch's loss. If you override this, you get padded inputs and outputs."""
        with self._unpadded(inputs) as (forward, inputs):
            forward.only_loss = not (
                return_outputs or self.compute_loss_func or self.label_smoother
            )
            try:
                return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
            finally:
                forward.only_loss = False


def _last_whole_checkpoint(folder: Any) -> str | None:
    """The Trainer writes its state last."""
    steps = {}
    for path in Path(folder).glob("checkpoint-*/trainer_state.json"):
        with contextlib.suppress(json.JSONDecodeError):
            steps[json.loads(path.read_bytes())["global_step"]] = str(path.parent)
    return steps[max(steps)] if steps else None
