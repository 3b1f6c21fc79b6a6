"""Beam search. A hypothesis that ends leaves the beam, so each example has its own width."""

import compare
import torch
from greedy import END, START, Translator, sources

import matchbox


class BeamSearch(Translator):
    @matchbox.batch
    def forward(self, source, width=4):
        memory, h = self.encode(source)
        beam, scores, finished = torch.tensor([[START]]), torch.zeros(1), []
        for _ in range(2 * source.size(1)):
            following, h = self.step(beam[:, -1], h, memory)
            scores, best = (scores[:, None] + following).flatten().topk(width - len(finished))
            parents, tokens = best // following.size(1), best % following.size(1)
            beam, h = torch.cat([beam[parents], tokens[:, None]], 1), h[parents]
            ended = tokens == END
            finished += zip(scores[ended], beam[ended], strict=True)
            beam, scores, h = beam[~ended], scores[~ended], h[~ended]
            if len(beam) == 0:
                break
        finished += zip(scores, beam, strict=True)
        score, tokens = max(finished, key=lambda pair: pair[0] / len(pair[1]))
        return tokens[1:], score


def build(count):
    return BeamSearch(), sources(count)


if __name__ == "__main__":
    compare.main(build)
