"""Greedy `generate` of Hugging Face models on uneven prompts. It downloads two small models."""

import torch
from timing import race, report
from torch import Tensor
from transformer_peers import in_buckets, narrow_llama, pad, transformers, uneven_tokens

import matchbox

SENTENCES = """\
The train was late again.
She opened the window and looked at the garden.
Nobody in the village had ever seen so much snow in April.
Thank you.
The committee will publish its report on the state of the rivers at the end of next month.
We are hungry.
After a long day at work, he likes to cook dinner for his friends and listen to old records.
Prices rose by three percent last year.
The museum is closed on Mondays.
If you want to learn a language, you should speak it every day, even when you make mistakes.
My brother lives in a small town near the sea.
The children played outside until it was dark.
Scientists have found a new kind of frog in the forests of the south, and they say that it may \
be in danger because the trees are being cut down faster than ever before.
It is raining.
The new bridge will make the journey to the capital much shorter.
Please close the door when you leave.""".splitlines()


def narrow():
    return narrow_llama(), uneven_tokens(16, 12), {"max_new_tokens": 16, "min_new_tokens": 16}


def distilgpt2():
    """It completes a sentence of which the last two words are missing."""
    name = "distilbert/distilgpt2"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    prompts = [" ".join(text.split()[:-2] or ["Thank"]) for text in SENTENCES]
    options = {"max_new_tokens": 32, "eos_token_id": tokenizer.convert_tokens_to_ids(".")}
    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    return model, [tokenizer(x, return_tensors="pt").input_ids for x in prompts], options


def t5_small():
    name = "google-t5/t5-small"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    prompts = [f"translate English to German: {text}" for text in SENTENCES]
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(name)
    tokens = [tokenizer(x, return_tensors="pt").input_ids for x in prompts]
    return model, tokens, {"max_new_tokens": 64}


def contenders(build) -> dict:
    model, prompts, options = build()
    options = {**options, "do_sample": False, "pad_token_id": 0}
    end = options.get("eos_token_id", model.generation_config.eos_token_id)
    continues = not model.config.is_encoder_decoder

    def generate(tokens: Tensor) -> Tensor:
        return model.generate(tokens, **options)[0, tokens.size(1) if continues else 1 :]

    def padded(prompts: list[Tensor]) -> list[Tensor]:
        tokens, mask = pad(prompts, side="left" if continues else "right")
        out = model.generate(tokens, attention_mask=mask, **options)
        out = out[:, tokens.size(1) if continues else 1 :]
        return [row[: [*row.tolist(), end].index(end) + 1] for row in out]

    batched = matchbox.batch(generate)
    runs = {
        "matchbox": lambda: batched(matchbox.MaskedBatch.fromlist(prompts)).examples(),
        "loop": lambda: [generate(x) for x in prompts],
        "padded": lambda: padded(prompts),
        "2 sorted buckets": lambda: in_buckets(padded, prompts, 2),
    }
    with matchbox.explain(strict=True):
        expected = runs["loop"]()
        for run in runs.values():
            torch.testing.assert_close(run(), expected)
    return runs


WORKLOADS = [
    ("Llama `generate`, 12 layers of width 16, 16 prompts, 16 new tokens", narrow, 0.5),
    ("distilgpt2 `generate`, 16 prompts, each to the end of its sentence", distilgpt2, 1.2),
    ("t5-small `generate`, 16 sentences into German", t5_small, 1.2),
]

if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    for title, build, target in WORKLOADS:
        report(title, race(contenders(build), rounds=3), "matchbox", targets={"padded": target})
