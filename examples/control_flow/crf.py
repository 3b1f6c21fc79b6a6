"""A linear-chain CRF: the likelihood of given tags, and the best tags by Viterbi's algorithm."""

import compare
import torch
from torch import nn

import matchbox


class CRF(nn.Module):
    def __init__(self, words=50, tags=5):
        super().__init__()
        self.emit = nn.Embedding(words, tags)
        self.transitions = nn.Parameter(torch.randn(tags, tags))  # From a row to a column.

    def log_likelihood(self, emissions, tags):
        alpha, score = emissions[0], emissions[0, tags[0]]
        for t in range(1, len(emissions)):
            alpha = torch.logsumexp(alpha[:, None] + self.transitions, 0) + emissions[t]
            score = score + self.transitions[tags[t - 1], tags[t]] + emissions[t, tags[t]]
        return score - torch.logsumexp(alpha, 0)

    def viterbi(self, emissions):
        scores, pointers = emissions[0], []
        for emission in emissions[1:]:
            scores, previous = (scores[:, None] + self.transitions).max(0)
            scores = scores + emission
            pointers.append(previous)
        path = [scores.argmax().item()]
        for previous in reversed(pointers):
            path.append(previous[path[-1]].item())
        path.reverse()
        return path

    @matchbox.batch
    def forward(self, tokens, tags):
        emissions = self.emit(tokens[0])
        return self.log_likelihood(emissions, tags[0]), self.viterbi(emissions)


def build(count):
    lengths = torch.randint(1, 20, (count,))
    tokens = matchbox.MaskedBatch.fromlist([torch.randint(50, (1, n)) for n in lengths])
    tags = matchbox.MaskedBatch.fromlist([torch.randint(5, (1, n)) for n in lengths])
    return CRF(), tokens, tags


if __name__ == "__main__":
    compare.main(build)
