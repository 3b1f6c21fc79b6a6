"""Embed sentences with a pretrained model, with no padding and no attention mask.

Needs `pip install transformers`, which downloads the model (90 MB) on first use.
"""

import argparse

import torch
import torch.nn.functional as F
from transformers import AutoModel, AutoTokenizer

import matchbox

SENTENCES = [
    "A cat naps.",
    "The kitten is asleep on the sofa, curled up in a patch of afternoon sun.",
    "Shares fell.",
    "The stock market dropped sharply after the central bank raised interest rates again.",
    "Knead the dough for ten minutes, then leave it to rise.",
    "How do I bake bread?",
]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sentences", nargs="*", default=SENTENCES, help="two or more")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    args = parser.parse_args()
    if len(args.sentences) < 2:
        parser.error("give at least two sentences to compare")
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = AutoModel.from_pretrained(args.model).eval()

    @matchbox.batch
    def embed(tokens):
        """One sentence's tokens, of shape (1, length), to a unit vector."""
        return F.normalize(model(tokens).last_hidden_state.mean(1))

    examples = [
        tokenizer(text, truncation=True, return_tensors="pt").input_ids for text in args.sentences
    ]
    with torch.inference_mode(), matchbox.explain() as report:
        vectors = embed(matchbox.MaskedBatch.fromlist(examples)).data
        looped = torch.cat([embed(tokens) for tokens in examples])

    scores, nearest = (vectors @ vectors.T).fill_diagonal_(-1).max(1)
    for text, score, other in zip(args.sentences, scores, nearest, strict=True):
        print(f"{text}\n  nearest ({score:.2f}): {args.sentences[other]}")
    print(f"\nLargest difference from a loop: {(vectors - looped).abs().max():.1e}\n{report}")


if __name__ == "__main__":
    main()
