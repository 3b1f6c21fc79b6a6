"""Adaptive computation time (Graves, 2016): at each input, think until confident enough."""

import compare
import torch
from torch import nn

import matchbox


class Ponderer(nn.Module):
    def __init__(self, width=16, limit=10):
        super().__init__()
        self.cell = nn.GRUCell(width, width)
        self.halt = nn.Linear(width, 1)
        self.limit = limit

    def ponder(self, x, h):
        total, mixed = 0, 0
        for steps in range(1, self.limit + 1):
            h = self.cell(x, h)
            p = torch.sigmoid(self.halt(h))
            if total + p > 0.99 or steps == self.limit:
                break
            mixed += p * h
            total += p
        remainder = 1 - total
        return mixed + remainder * h, steps + remainder

    @matchbox.batch
    def forward(self, inputs):
        h, cost = torch.zeros(1, self.cell.hidden_size), 0
        for x in inputs.unbind(1):
            h, spent = self.ponder(x, h)
            cost += spent
        return h, cost


def build(count):
    model = Ponderer()
    nn.init.normal_(model.halt.weight)  # Untrained, it would halt at the same step every time.
    inputs = [torch.randn(1, length, 16) for length in torch.randint(1, 8, (count,))]
    return model, matchbox.MaskedBatch.fromlist(inputs)


if __name__ == "__main__":
    compare.main(build)
