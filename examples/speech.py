"""Fine-tune a pretrained speech recogniser, with a budget of seconds of sound for each batch.

The corpus is a LibriSpeech folder, or anything else that imports with the keys `audio` and `text`.
Its files may have any formats, rates and channels. The loss is written for one recording, so no
padding reaches the model. Needs `pip install transformers`, which downloads the model (380 MB).
"""

import argparse
import functools
import itertools
import tempfile
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCTC, AutoProcessor

import granular
import matchbox
from granular import sources


def prepare(processor, datapoint):
    """Normalise one recording and spell its text, as the model's own processor does."""
    sound, tokenizer = datapoint["audio"], processor.tokenizer
    inputs = processor.feature_extractor(sound["samples"], sampling_rate=sound["rate"])
    text = " ".join(datapoint["text"].split())
    letters = np.array(tokenizer(text.upper() if "A" in tokenizer.get_vocab() else text).input_ids)
    known = letters[letters != tokenizer.unk_token_id]  # Punctuation is not spoken.
    return {"wave": inputs.input_values[0], "letters": known.astype(np.int64)}


def batches(source, processor, seconds):
    plan = granular.Bucket("audio", budget=int(seconds * processor.feature_extractor.sampling_rate))
    source = sources.Transform(source, functools.partial(prepare, processor))
    with granular.Loader(source, 256, ragged=["wave", "letters"], plan=plan, workers=0) as loader:
        yield from matchbox.data.batches(loader)


def train(reader, processor, args):
    # The model's masking and its dropping of layers would draw once for a whole batch.
    settings = {"apply_spec_augment": False, "layerdrop": 0.0, "ctc_zero_infinity": True}
    torch.manual_seed(0)
    model = AutoModelForCTC.from_pretrained(args.model, ctc_loss_reduction="mean", **settings)
    model.to(args.device).freeze_feature_encoder()
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], args.lr)

    @matchbox.batch
    def loss_of(wave, letters):
        """The loss for each letter of one recording of shape (1, samples)."""
        return model(wave.to(args.device), labels=letters.to(args.device)).loss

    @torch.no_grad()
    def evaluate(part):
        model.eval()
        found = batches(part, processor, args.seconds)
        total = sum(loss_of(batch["wave"], batch["letters"]).batch_sum() for batch in found)
        model.train()
        return total / len(part)

    rate = processor.feature_extractor.sampling_rate
    seconds = reader.lengths(slice(None), "audio") / rate  # This decodes nothing.
    fitting = np.flatnonzero((seconds >= 0.1) & (seconds <= args.seconds))
    print(
        f"{len(fitting):,} of {len(reader):,} recordings fit, with {seconds[fitting].sum():,.0f} s"
    )
    if len(fitting) < 5:
        raise SystemExit("It takes 5 recordings that fit. Raise --seconds.")
    share = min(0.2, 200 / len(fitting))
    training, held_out = sources.split(sources.Subset(reader, fitting), [1 - share, share])

    before = evaluate(held_out)
    passes = (sources.Epochs(training, epochs=1, seed=seed) for seed in itertools.count())
    stream = (batch for one in passes for batch in batches(one, processor, args.seconds))
    for step, batch in zip(range(1, args.steps + 1), stream, strict=False):
        loss = loss_of(batch["wave"], batch["letters"]).batch_mean()
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        sizes = [wave.shape[1] / rate for wave in batch["wave"].examples()]
        print(
            f"step {step}  loss {loss:.3f}  {len(sizes)} recordings, {sum(sizes):.1f} s", flush=True
        )
    print(f"Held-out loss: {before:.3f} before, {evaluate(held_out):.3f} after")
    return model


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--model", default="facebook/wav2vec2-base-960h", help="one for CTC")
    parser.add_argument("--seconds", type=float, default=40, help="in a batch (default: 40)")
    parser.add_argument("--steps", type=int, default=100, help="(default: 100)")
    parser.add_argument("--lr", type=float, default=2e-5, help="learning rate (default: 2e-5)")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--output", type=Path, help="a folder to save the model in")
    args = parser.parse_args()
    processor = AutoProcessor.from_pretrained(args.model)
    sound = {"rate": processor.feature_extractor.sampling_rate, "channels": 1, "dtype": "float32"}
    with tempfile.TemporaryDirectory() as temporary:
        data = Path(temporary, "data")
        try:
            found = granular.tools.import_data(args.corpus, data)  # What `granular import` calls.
        except (OSError, ValueError) as error:
            raise SystemExit(f"`granular import` refuses that corpus: {error}") from None
        if not {"audio", "text"} <= found.spec.keys():
            raise SystemExit(f"It takes the keys audio and text, not {list(found.spec)}.")
        with granular.open(data, options={"audio": sound}) as reader:
            model = train(reader, processor, args)
    if args.output:
        model.save_pretrained(args.output)
        processor.save_pretrained(args.output)


if __name__ == "__main__":
    main()
