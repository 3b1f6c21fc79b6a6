"""Greedy decoding. Each example stops at its own end token."""

import compare
import torch
from torch import nn

import matchbox

START, END = 0, 1


class Translator(nn.Module):
    def __init__(self, words=6, width=16):
        super().__init__()
        self.embed = nn.Embedding(words, width)
        self.encoder = nn.GRU(width, width, batch_first=True)
        self.cell = nn.GRUCell(width, width)
        self.out = nn.Linear(2 * width, words)
        for weight in (self.cell.weight_hh, self.out.weight):
            nn.init.normal_(weight)  # Untrained, it would say the same about every source.

    def encode(self, source):
        memory, h = self.encoder(self.embed(source))
        return memory[0], h[0]

    def step(self, token, h, memory):
        h = self.cell(self.embed(token), h)
        context = (h @ memory.T).softmax(-1) @ memory
        return self.out(torch.cat([h, context], -1)).log_softmax(-1), h

    @matchbox.batch
    def forward(self, source):
        memory, h = self.encode(source)
        token, tokens, score = torch.tensor([START]), [], 0
        while len(tokens) < 2 * source.size(1):
            scores, h = self.step(token, h, memory)
            best, token = scores.max(-1)
            tokens.append(token)
            score += best
            if token == END:
                break
        return torch.cat(tokens), score


def sources(count):
    lengths = torch.randint(2, 8, (count,))
    return matchbox.MaskedBatch.fromlist([torch.randint(2, 6, (1, n)) for n in lengths])


def build(count):
    return Translator(), sources(count)


if __name__ == "__main__":
    compare.main(build)
