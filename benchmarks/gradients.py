"""Clipped per-example gradients of a small transformer, as in DP-SGD, against padded `vmap`."""

import warnings
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from sequence_models import Transformer, lengths_of, pad
from timing import race, report
from torch import Tensor, nn
from torch.func import functional_call, grad, vmap

import matchbox

WORDS, CLASSES, LONGEST, BOUND = 1000, 4, 512, 1.0


class Classifier(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.words, self.places = nn.Embedding(WORDS, width), nn.Embedding(LONGEST, width)
        self.encoder, self.head = Transformer(width), nn.Linear(width, CLASSES)

    def forward(self, tokens: Tensor, mask: Tensor | None = None) -> Tensor:
        x = self.words(tokens) + self.places(torch.arange(tokens.size(1)))
        keys = None if mask is None else mask[:, None, None]
        for block in self.encoder.blocks:
            x = block(x, partial(self.encoder.attention, mask=keys))
        if mask is None:
            return self.head(x.mean(1))
        return self.head((x * mask[..., None]).sum(1) / mask.sum(1, keepdim=True))


def contenders(width: int, lengths: np.ndarray) -> dict[str, Callable[[], list[Tensor]]]:
    """Each starts from a list of examples, and gives the sum of their clipped gradients."""
    torch.manual_seed(0)
    model, unfused = Classifier(width), Classifier(width)
    unfused.encoder = Transformer(width, fused=False)  # `vmap` loops over the CPU's fused kernel.
    parameters = list(model.parameters())
    weights = {name: w.detach() for name, w in model.named_parameters()}
    examples = [torch.randint(WORDS, (1, int(length))) for length in lengths]
    labels = torch.randint(CLASSES, (len(examples), 1))

    @matchbox.batch
    def measured(tokens: Tensor, label: Tensor) -> tuple[tuple[Tensor, ...], Tensor]:
        gradients = torch.autograd.grad(F.cross_entropy(model(tokens), label), parameters)
        norm = torch.stack([g.norm() for g in gradients]).norm()
        return gradients, (BOUND / norm).clamp(max=1)

    @matchbox.batch
    def clipped(tokens: Tensor, label: Tensor) -> list[Tensor]:
        gradients, scale = measured(tokens, label)
        return [g * scale for g in gradients]

    def batched() -> list[Tensor]:
        batches = map(matchbox.MaskedBatch.fromlist, (examples, labels))
        return [g.batch_sum(keep_shape=True) for g in clipped(*batches)]

    def in_the_sum() -> list[Tensor]:
        """As the padded peers do, with no scaled copy of the gradients."""
        gradients, scale = measured(*map(matchbox.MaskedBatch.fromlist, (examples, labels)))
        return [g.batch_sum(keep_shape=True, scales=scale) for g in gradients]

    def loop() -> list[Tensor]:
        totals = [torch.zeros_like(w) for w in parameters]
        for example in zip(examples, labels, strict=True):
            for total, g in zip(totals, clipped(*example), strict=True):
                total += g
        return totals

    def padded(module: nn.Module, chosen: list[int]) -> list[Tensor]:
        def loss(weights: dict, tokens: Tensor, mask: Tensor, label: Tensor) -> Tensor:
            scores = functional_call(module, weights, (tokens[None], mask[None]))
            return F.cross_entropy(scores, label)

        tokens, mask = pad([examples[i] for i in chosen])
        gradients = vmap(grad(loss), (None, 0, 0, 0))(
            weights, tokens, mask, labels[chosen]
        ).values()
        norms = [torch.linalg.vector_norm(g, dim=tuple(range(1, g.dim()))) for g in gradients]
        scale = (BOUND / torch.stack(norms).norm(dim=0)).clamp(max=1)
        return [torch.tensordot(scale, g, 1) for g in gradients]

    def buckets() -> list[Tensor]:
        parts = [padded(unfused, own.tolist()) for own in lengths_of(examples).argsort().chunk(4)]
        return [sum(own) for own in zip(*parts, strict=True)]

    everyone = list(range(len(examples)))
    return {
        "matchbox": in_the_sum,
        "matchbox with scaled copies": batched,
        "loop": loop,
        "padded vmap": partial(padded, unfused, everyone),
        "padded vmap, fused attention": partial(padded, model, everyone),
        "4 buckets of vmap": buckets,
    }


def measure(width: int, count: int, spread: float) -> tuple[str, dict[str, float]]:
    lengths = np.random.default_rng(0).lognormal(np.log(24), spread, count).round().clip(1, LONGEST)
    runs = contenders(width, lengths)
    with matchbox.explain(strict=True):
        expected = runs["loop"]()
        for run in runs.values():
            torch.testing.assert_close(run(), expected, rtol=1e-3, atol=1e-5)
    real = lengths.mean() / lengths.max()
    title = f"Clipped gradients, transformer of width {width}, {count} examples ({real:.0%} real)"
    return title, race(runs, rounds=5)


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "There is a performance drop")
    for width, count in ((32, 32), (64, 64), (128, 64)):
        report(*measure(width, count, 0.7), "matchbox", targets={"padded": 1})
    report(*measure(64, 64, 0), "matchbox")
