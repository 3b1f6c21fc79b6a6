"""An unmodified Hugging Face BERT under matchbox, against padding with an attention mask."""

import os

import numpy as np
import torch
from offline import OFFLINE
from sequence_models import POOL, SORTED, sorted_by_length
from timing import race, report
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

import matchbox

os.environ.update(OFFLINE)  # The library reads these as it is imported.

from transformers import BertConfig, BertModel


def measure() -> tuple[str, dict[str, float]]:
    torch.manual_seed(0)
    sizes = {"hidden_size": 256, "intermediate_size": 1024, "num_attention_heads": 4}
    config = BertConfig(vocab_size=2000, num_hidden_layers=4, **sizes)
    model = BertModel(config, add_pooling_layer=False).eval()  # No dropout, so outputs agree.
    lengths = np.random.default_rng(0).lognormal(np.log(24), 0.7, 64).round().clip(1)
    examples = [torch.randint(2000, (1, int(length))) for length in lengths]

    @matchbox.batch
    def embed(tokens: Tensor) -> Tensor:
        return model(tokens).last_hidden_state.mean(1)

    def padded(examples: list[Tensor]) -> Tensor:
        tokens = pad_sequence([x[0] for x in examples], batch_first=True)
        mask = torch.arange(tokens.size(1)) < torch.tensor([[x.size(1)] for x in examples])
        hidden = model(tokens, attention_mask=mask).last_hidden_state
        return (hidden * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)

    def buckets() -> Tensor:
        order = torch.from_numpy(lengths).argsort()
        outputs = [padded([examples[i] for i in bucket]) for bucket in order.chunk(4)]
        return torch.cat(outputs)[order.argsort()]

    forwards = {
        "matchbox": lambda: embed(matchbox.MaskedBatch.fromlist(examples)).data,
        "loop": lambda: torch.cat([embed(x) for x in examples]),
        "padded": lambda: padded(examples),
        "4 buckets": buckets,
    }
    target = torch.randn(len(examples), config.hidden_size)

    def backward(out: Tensor) -> list[Tensor]:
        return [out, *torch.autograd.grad((out * target).mean(), list(model.parameters()))]

    with matchbox.explain(strict=True):
        expected = backward(forwards["loop"]())
        for name in forwards:
            torch.testing.assert_close(backward(forwards[name]()), expected, rtol=1e-3, atol=1e-5)
    real = lengths.mean() / lengths.max()
    title = f"BERT, 4 layers of width 256, 64 examples, median length 24 ({real:.0%} real)"
    runs = {name: lambda run=run: backward(run()) for name, run in forwards.items()}
    batches = sorted_by_length(examples)
    runs[SORTED] = lambda: [backward(padded(batch))[0] for batch in batches]
    seconds = race(runs, rounds=5)
    return title, seconds | {SORTED: seconds[SORTED] / POOL}


if __name__ == "__main__":
    report(*measure(), "matchbox", targets={"padded": 2})
