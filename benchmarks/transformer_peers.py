"""What the benchmarks of Hugging Face models share: uneven tokens, and the ways to pad them."""

import os
from collections.abc import Callable

import numpy as np
import torch
from offline import OFFLINE
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

# The library reads these as it is imported. It may download weights, but reports nothing.
os.environ.update(OFFLINE, HF_HUB_OFFLINE="0")

import transformers

NARROW = {
    "vocab_size": 100,
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_attention_heads": 2,
    "num_hidden_layers": 12,
    "pad_token_id": 0,
}


def narrow_llama() -> torch.nn.Module:
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**NARROW)).eval()


def narrow_bert() -> torch.nn.Module:
    torch.manual_seed(0)
    return transformers.BertModel(transformers.BertConfig(**NARROW), False).eval()


def uneven_tokens(count: int, median: int) -> list[Tensor]:
    lengths = np.random.default_rng(0).lognormal(np.log(median), 0.5, count).round().clip(2)
    return [torch.randint(3, NARROW["vocab_size"], (1, int(length))) for length in lengths]


def pad(examples: list[Tensor], value: int = 0, side: str = "right") -> tuple[Tensor, Tensor]:
    """The padded tokens and their attention mask."""
    rows = [x[0] for x in examples]
    mask = pad_sequence([torch.ones_like(row) for row in rows], True, 0, side)
    return pad_sequence(rows, True, value, side), mask


def in_buckets(run: Callable[[list[Tensor]], list], examples: list[Tensor], count: int) -> list:
    """`run` on groups of similar lengths. The results are in the order of the examples."""
    order = np.argsort([x.size(1) for x in examples], kind="stable")
    results = [y for part in np.array_split(order, count) for y in run([examples[i] for i in part])]
    return [results[i] for i in order.argsort()]
