"""A shift-reduce encoder, as in SPINN (Bowman et al., 2016). Each sentence has its own tree."""

import compare
import torch
from torch import nn

import matchbox

SHIFT, REDUCE = 0, 1


class TreeEncoder(nn.Module):
    def __init__(self, words=50, width=16):
        super().__init__()
        self.embed = nn.Embedding(words, width)
        self.gates = nn.Linear(2 * width, 3 * width)

    def compose(self, left, right):
        keep_left, keep_right, new = self.gates(torch.cat([left, right], -1)).chunk(3, -1)
        return keep_left.sigmoid() * left + keep_right.sigmoid() * right + new.tanh()

    @matchbox.batch
    def forward(self, tokens, transitions):
        buffer, stack = list(self.embed(tokens).unbind(1)), []
        for transition in transitions[0]:
            if transition == SHIFT:
                stack.append(buffer.pop(0))
            else:
                right, left = stack.pop(), stack.pop()
                stack.append(self.compose(left, right))
        return stack.pop()


def random_tree(leaves):
    if leaves == 1:
        return [SHIFT]
    left = int(torch.randint(1, leaves, ()))
    return [*random_tree(left), *random_tree(leaves - left), REDUCE]


def build(count):
    lengths = torch.randint(1, 16, (count,)).tolist()
    tokens = matchbox.MaskedBatch.fromlist([torch.randint(50, (1, n)) for n in lengths])
    transitions = matchbox.MaskedBatch.fromlist([torch.tensor([random_tree(n)]) for n in lengths])
    return TreeEncoder(), tokens, transitions


if __name__ == "__main__":
    compare.main(build)
