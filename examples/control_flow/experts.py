"""A mixture of experts. Each expert runs on just the examples that were routed to it."""

import compare
import torch
from torch import nn

import matchbox


class Mixture(nn.Module):
    def __init__(self, width=16, experts=4):
        super().__init__()
        self.router = nn.Linear(width, experts)
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))
            for _ in range(experts)
        )

    @matchbox.batch
    def forward(self, x):
        logits, chosen = self.router(x.mean(1))[0].topk(2)
        out = torch.zeros_like(x)
        for weight, index in zip(logits.softmax(0), chosen, strict=True):
            out += weight * self.experts[index](x)
        return x + out, chosen


def build(count):
    inputs = [torch.randn(1, length, 16) for length in torch.randint(1, 12, (count,))]
    return Mixture(), matchbox.MaskedBatch.fromlist(inputs)


if __name__ == "__main__":
    compare.main(build)
