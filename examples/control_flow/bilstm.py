"""A bidirectional LSTM from cells. The backward pass starts at each sentence's own end."""

import compare
import torch
from torch import nn

import matchbox


class BiLSTM(nn.Module):
    def __init__(self, words=50, width=16):
        super().__init__()
        self.embed = nn.Embedding(words, width)
        self.ahead = nn.LSTMCell(width, width)
        self.back = nn.LSTMCell(width, width)

    @matchbox.batch
    def forward(self, tokens):
        steps = self.embed(tokens).unbind(1)
        ahead = scan(self.ahead, steps)
        back = scan(self.back, reversed(steps))[::-1]
        return torch.cat([torch.stack(ahead, 1), torch.stack(back, 1)], -1)


def scan(cell, steps):
    state, outputs = None, []
    for step in steps:
        state = cell(step, state)
        outputs.append(state[0])
    return outputs


def build(count):
    tokens = [torch.randint(50, (1, length)) for length in torch.randint(1, 20, (count,))]
    return BiLSTM(), matchbox.MaskedBatch.fromlist(tokens)


if __name__ == "__main__":
    compare.main(build)
