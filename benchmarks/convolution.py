"""Convolutional models on uneven signals and images, against the same models batched by hand.

Every contender starts from a list of examples, and runs forward and backward in float32.
"""

from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from timing import race, report
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

import matchbox

# Takes examples of shape (1, channels, *sizes), and returns one row for each.
Contender = Callable[[list[Tensor]], Tensor]


def make_examples(count: int, channels: int, medians: list[int], sigma: float) -> list[Tensor]:
    sizes = np.random.default_rng(0).lognormal(np.log(medians), sigma, (count, len(medians)))
    return [torch.randn(1, channels, *size) for size in sizes.round().astype(int).tolist()]


def sizes_of(examples: list[Tensor]) -> Tensor:
    return torch.tensor([x.shape[2:] for x in examples])


def pad(examples: list[Tensor]) -> tuple[Tensor, Tensor]:
    """Images padded with zeros, and their sizes. Channels come last, which is fastest here."""
    sizes = sizes_of(examples)
    data = torch.zeros(len(examples), *sizes.amax(0).tolist(), examples[0].size(1)).movedim(3, 1)
    for slot, x in zip(data, examples, strict=True):
        slot[:, : x.size(2), : x.size(3)] = x[0]
    return data, sizes


def masked(x: Tensor, sizes: Tensor) -> Tensor:
    rows, columns = (torch.arange(x.size(2 + dim)) < sizes[:, dim, None] for dim in (0, 1))
    return x * (rows[:, None, :, None] & columns[:, None, None, :]).to(x.dtype)


def in_buckets(padded: Contender, examples: list[Tensor]) -> Tensor:
    order = sizes_of(examples).prod(1).argsort()
    outputs = [padded([examples[i] for i in bucket.tolist()]) for bucket in order.chunk(4)]
    return torch.cat(outputs)[order.argsort()]


class Signals(nn.Module):
    def __init__(self, channels: int, width: int) -> None:
        super().__init__()
        shapes = [(channels, 1), (width, 2), (width, 1), (width, 1)]
        self.convs = nn.ModuleList(nn.Conv1d(n, width, 5, stride, 2) for n, stride in shapes)

    @matchbox.batch
    def forward(self, x: Tensor) -> Tensor:
        for conv in self.convs:
            x = F.gelu(conv(x))
        return x.mean(2)

    def padded(self, examples: list[Tensor]) -> Tensor:
        x, lengths = pad_sequence([x[0].T for x in examples], True).mT, sizes_of(examples)
        for conv in self.convs:
            x, lengths = F.gelu(conv(x)), (lengths - 1) // conv.stride[0] + 1
            x = x * (torch.arange(x.size(2)) < lengths)[:, None].to(x.dtype)
        return x.sum(2) / lengths


class Images(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.stem = nn.Conv2d(3, width, 3, 1, 1)
        shapes = [(1, 2, 1), (2, 2, 1), (2, 4, 2), (4, 4, 1)]
        self.convs = nn.ModuleList(nn.Conv2d(a * width, b * width, 3, s, 1) for a, b, s in shapes)
        self.to(memory_format=torch.channels_last)  # For every contender.

    @matchbox.batch
    def forward(self, x: Tensor) -> Tensor:
        x = F.max_pool2d(F.relu(self.stem(x)), 2)
        for conv in self.convs:
            x = F.relu(conv(x))
        return F.adaptive_avg_pool2d(x, 1).flatten(1)

    def padded(self, examples: list[Tensor]) -> Tensor:
        x, sizes = pad(examples)
        sizes = sizes // 2
        x = masked(F.max_pool2d(F.relu(self.stem(x)), 2), sizes)
        for conv in self.convs:
            sizes = (sizes - 1) // conv.stride[0] + 1
            x = masked(F.relu(conv(x)), sizes)
        return x.sum((2, 3)) / sizes.prod(1, keepdim=True)


def compare(model: Signals | Images, examples: list[Tensor]) -> dict[str, float]:
    contenders: dict[str, Contender] = {
        "matchbox": lambda xs: model(matchbox.MaskedBatch.fromlist(xs)).data,
        "loop": lambda xs: torch.cat([model(x) for x in xs]),
        "padded": model.padded,
        "4 buckets": lambda xs: in_buckets(model.padded, xs),
    }

    def step(contender: Contender) -> list[Tensor]:
        out = contender(examples)
        return [out, *torch.autograd.grad(out.square().sum(), list(model.parameters()))]

    with matchbox.explain(strict=True):
        results = {name: step(contender) for name, contender in contenders.items()}
    for result in results.values():
        for actual, expected in zip(result, results["loop"], strict=True):
            torch.testing.assert_close(
                actual, expected, rtol=0, atol=1e-3 * expected.abs().max().item()
            )
    return race({name: lambda c=c: step(c) for name, c in contenders.items()}, 5)


def measure() -> dict[str, dict[str, float]]:
    """Each contender's seconds for a step, by workload."""
    torch.manual_seed(0)
    signals, images = Signals(40, 128), Images(32)
    workloads = {
        "4 convolutions, 128 signals, median length 100": (signals, 128, 40, [100], 0.7),
        "5 convolutions, 64 images, median side 32": (images, 64, 3, [32, 32], 0.35),
        "5 convolutions, 16 images, median side 64": (images, 16, 3, [64, 64], 0.47),
    }
    results = {}
    for title, (model, *arguments) in workloads.items():
        examples = make_examples(*arguments)
        sizes = sizes_of(examples)
        real = sizes.prod(1).float().mean() / sizes.amax(0).prod()
        results[f"{title} ({real:.0%} real)"] = compare(model, examples)
    return results


def main() -> None:
    for title, seconds in measure().items():
        report(title, seconds, "matchbox", targets={"padded": 1.5})


if __name__ == "__main__":
    main()
