"""Training steps of deep, narrow models. Their kernels are nearly free, as on a GPU."""

import torch
import torch.nn.functional as F
from timing import race, report
from torch import Tensor
from transformer_peers import in_buckets, narrow_bert, narrow_llama, pad, uneven_tokens

import matchbox


def bert():
    model = narrow_bert()

    def loss(tokens: Tensor) -> Tensor:
        return model(tokens).last_hidden_state[..., 0].mean()

    def padded(examples: list[Tensor]) -> Tensor:
        tokens, mask = pad(examples)
        hidden = model(tokens, attention_mask=mask).last_hidden_state
        return (hidden[..., 0] * mask).sum(1) / mask.sum(1)

    return model, loss, padded


def llama():
    model = narrow_llama()

    def loss(tokens: Tensor) -> Tensor:
        return model(tokens, labels=tokens, use_cache=False).loss

    def padded(examples: list[Tensor]) -> Tensor:
        tokens, mask = pad(examples)
        logits = model(tokens, attention_mask=mask, use_cache=False).logits
        losses = F.cross_entropy(logits[:, :-1].mT, tokens[:, 1:], reduction="none")
        return (losses * mask[:, 1:]).sum(1) / mask[:, 1:].sum(1)

    return model, loss, padded


def contenders(build) -> dict:
    model, loss, padded = build()
    examples, batched = uneven_tokens(16, 12), matchbox.batch(loss)
    forwards = {
        "matchbox": lambda: batched(matchbox.MaskedBatch.fromlist(examples)).batch_mean(),
        "loop": lambda: torch.stack([loss(x) for x in examples]).mean(),
        "padded": lambda: padded(examples).mean(),
        "2 sorted buckets": lambda: torch.stack(in_buckets(padded, examples, 2)).mean(),
    }

    def step(name: str) -> list[Tensor]:
        out = forwards[name]()
        return [out, *torch.autograd.grad(out, list(model.parameters()))]

    with matchbox.explain(strict=True):
        expected = step("loop")
        for name in forwards:
            torch.testing.assert_close(step(name), expected, rtol=1e-3, atol=1e-5)
    return {name: lambda name=name: step(name) for name in forwards}


if __name__ == "__main__":
    torch.set_num_threads(1)
    for name, build in ("BERT", bert), ("Llama", llama):
        title = f"{name} step, 12 layers of width 16, 16 examples, median length 12"
        report(title, race(contenders(build), rounds=15), "matchbox", targets={"padded": 0.67})
