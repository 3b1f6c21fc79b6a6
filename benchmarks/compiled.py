"""The steps of narrow.py under torch.compile, against padding that is compiled too."""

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

    def masked_loss(tokens: Tensor, mask: Tensor) -> Tensor:
        hidden = model(tokens, attention_mask=mask).last_hidden_state
        return (hidden[..., 0] * mask).sum(1) / mask.sum(1)

    return model, loss, masked_loss


def llama():
    model = narrow_llama()

    def loss(tokens: Tensor) -> Tensor:
        return model(tokens, labels=tokens, use_cache=False).loss

    def masked_loss(tokens: Tensor, mask: Tensor) -> Tensor:
        logits = model(tokens, attention_mask=mask, use_cache=False).logits
        losses = F.cross_entropy(logits[:, :-1].mT, tokens[:, 1:], reduction="none")
        return (losses * mask[:, 1:]).sum(1) / mask[:, 1:].sum(1)

    return model, loss, masked_loss


def contenders(model, loss, masked_loss, count: int) -> dict:
    examples = uneven_tokens(count, 12)
    eager, ours = matchbox.batch(loss), torch.compile(matchbox.batch(loss))
    theirs = torch.compile(masked_loss, fullgraph=True)

    def padded(examples: list[Tensor]) -> Tensor:
        """Like ours, its one graph serves all lengths and batch sizes."""
        given = pad(examples)
        for x in given:
            torch._dynamo.mark_dynamic(x, [0, 1])
        return theirs(*given)

    forwards = {
        "matchbox": lambda: ours(matchbox.MaskedBatch.fromlist(examples)).batch_mean(),
        "padded, compiled": lambda: padded(examples).mean(),
        "2 sorted buckets, compiled": lambda: torch.stack(in_buckets(padded, examples, 2)).mean(),
        "uncompiled padding": lambda: masked_loss(*pad(examples)).mean(),
        "uncompiled matchbox": lambda: eager(matchbox.MaskedBatch.fromlist(examples)).batch_mean(),
    }

    def step(forward) -> list[Tensor]:
        out = forward()
        return [out, *torch.autograd.grad(out, list(model.parameters()))]

    expected = step(lambda: torch.stack([loss(x) for x in examples]).mean())
    with matchbox.explain(strict=True) as found:
        for forward in forwards.values():
            torch.testing.assert_close(step(forward), expected, rtol=1e-3, atol=1e-5)
    assert not found.uncompiled, str(found)
    with torch.compiler.set_stance("fail_on_recompile"), matchbox.explain() as found:
        ours(matchbox.MaskedBatch.fromlist(uneven_tokens(50, 17))).batch_mean().backward()
    assert not found.uncompiled, str(found)
    return {name: lambda forward=forward: step(forward) for name, forward in forwards.items()}


if __name__ == "__main__":
    torch.set_num_threads(1)
    for name, build in ("BERT", bert), ("Llama", llama):
        parts = build()
        for count, targets in (16, {"padded": 1}), (64, {}):  # The second reuses the graphs.
            title = (
                f"Compiled {name} step, 12 layers of width 16, {count} examples, median length 12"
            )
            report(title, race(contenders(*parts, count), rounds=31), "matchbox", targets=targets)
