"""Train a transformer that is written for one sentence pair, and translate with beam search.

PAIRS is a UTF-8 file with a sentence, a tab and its translation on each line, or a folder with
gettext catalogues, such as /usr/share/locale. The default is Django's messages.
"""

import argparse
import importlib.resources
import math
import re
import sys
import tempfile
from collections import Counter
from pathlib import Path

import polib
import torch
import torch.nn.functional as F
from torch import nn

import granular
import matchbox
import matchbox.functional  # Gives plain tensors split_dim, join_dims and causal_mask too.

MAX_WORDS = 40
START, END = 2, 3  # After <unk> and <pad>.


class Attention(nn.Module):
    def __init__(self, width, heads=4, causal=False):
        super().__init__()
        self.query, self.key, self.value, self.out = (nn.Linear(width, width) for _ in range(4))
        self.heads, self.causal = heads, causal

    def forward(self, x, context):
        query, key, value = (
            y.split_dim(-1, self.heads).join_dims(0, -1)  # (n, t, width) -> (n * heads, t, part)
            for y in (self.query(x), self.key(context), self.value(context))
        )
        scores = query @ key.mT / math.sqrt(query.size(-1))
        if self.causal:
            scores = scores.causal_mask(in_dim=2, out_dim=1)
        return self.out((scores.softmax(-1) @ value).split_dim(0, self.heads).join_dims(-1, 1))


class Layer(nn.Module):
    def __init__(self, width, decoder):
        super().__init__()
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(2 + decoder))
        self.own = Attention(width, causal=decoder)
        self.source = Attention(width) if decoder else None
        self.mix = nn.Sequential(
            nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width)
        )
        self.drop = nn.Dropout(0.1)

    def forward(self, x, memory=None):
        normed = self.norms[0](x)
        x = x + self.drop(self.own(normed, normed))
        if self.source is not None:
            x = x + self.drop(self.source(self.norms[2](x), memory))
        return x + self.drop(self.mix(self.norms[1](x)))


class Translator(nn.Module):
    def __init__(self, words, width=128, depth=2):
        super().__init__()
        self.words, self.places = nn.Embedding(words, width), nn.Embedding(MAX_WORDS + 2, width)
        self.encoder = nn.Sequential(
            *(Layer(width, False) for _ in range(depth)), nn.LayerNorm(width)
        )
        self.decoder = nn.ModuleList(Layer(width, True) for _ in range(depth))
        self.norm = nn.LayerNorm(width)
        for table in self.words, self.places:
            nn.init.normal_(table.weight, std=width**-0.5)

    def embed(self, tokens):
        return 4 * (self.words(tokens) + self.places(torch.arange(tokens.size(1))))

    def decode(self, tokens, memory):
        x = self.embed(tokens)
        for layer in self.decoder:
            x = layer(x, memory)
        return self.norm(x)

    @matchbox.batch
    def forward(self, source, target):
        """Return the loss of each word of one target. Both have the shape (1, length)."""
        states = self.decode(target[:, :-1], self.encoder(self.embed(source)))
        logits = F.linear(states[0], self.words.weight)
        return F.cross_entropy(logits, target[0, 1:], reduction="none")

    @matchbox.batch
    def translate(self, source, width=4):
        """Return the best words for one source. A hypothesis that ends leaves the beam."""
        memory = self.encoder(self.embed(source))
        beam, scores, finished = torch.tensor([[START]]), torch.zeros(1), []
        for _ in range(min(2 * source.size(1), MAX_WORDS + 1)):
            states = self.decode(beam, memory.expand(len(beam), -1, -1))
            following = F.linear(states[:, -1], self.words.weight).log_softmax(1)
            scores, best = (scores[:, None] + following).flatten().topk(width - len(finished))
            parents, tokens = best // following.size(1), best % following.size(1)
            beam, ended = torch.cat([beam[parents], tokens[:, None]], 1), tokens == END
            finished += zip(scores[ended], beam[ended], strict=True)
            beam, scores = beam[~ended], scores[~ended]
            if len(beam) == 0:
                break
        finished += zip(scores, beam, strict=True)
        _, tokens = max(finished, key=lambda pair: pair[0] / (len(pair[1]) - 1))
        return tokens[tokens > END]


def words(text):
    return re.findall(r"%\(\w+\)\w|%?\w+|\S", text.lower())  # A placeholder is one word.


def read_pairs(path, language):
    if path.is_dir():
        for file in sorted(path.glob(f"**/{language}/LC_MESSAGES/*.mo")):
            yield from ((entry.msgid, entry.msgstr) for entry in polib.mofile(file))
        return
    for number, line in enumerate(path.read_text("utf-8-sig").split("\n"), 1):
        if line.strip() and "\t" not in line:
            sys.exit(f"{path}, line {number}: put a tab between the sentence and its translation.")
        if line.strip():
            yield line.split("\t")[:2]


def store(pairs, path):
    """Keep one translation of each sentence, so that no held-out one is also trained on."""
    tokenized = {tuple(words(source)): words(target) for source, target in pairs}
    with granular.DatasetWriter(path, {"source": "utf8[]", "target": "utf8[]"}) as writer:
        writer.extend(
            {"source": source, "target": target}
            for source, target in tokenized.items()
            if 0 < len(source) <= MAX_WORDS and 0 < len(target) <= MAX_WORDS
        )
    print(f"Stored {len(writer):,} distinct pairs of 1 to {MAX_WORDS} words.")
    return granular.open(path)


def word_f1(guesses, targets):
    pairs = list(zip(guesses, targets, strict=True))
    shared = sum((Counter(guess) & Counter(target)).total() for guess, target in pairs)
    return 2 * shared / sum(len(guess) + len(target) for guess, target in pairs)


@torch.no_grad()
def report(name, model, field, part):
    batch = next(granular.Loader(part, 200))
    sources, targets = batch["source"], batch["target"]
    source = field.process(sources)
    loss = model(source, field.process(targets)).batch_mean(per="element")
    found = [tokens.tolist() for tokens in model.translate(source).examples()]
    guesses = [[field.vocab.itos[token] for token in tokens] for tokens in found]
    exact = sum(guess == target for guess, target in zip(guesses, targets, strict=True))
    alone = [model.translate(one).tolist() for one in source.examples()[:10]]
    print(
        f"{name}: loss {loss:.2f}, {exact} of {len(targets)} exact, word F1 "
        f"{word_f1(guesses, targets):.2f} (copying the source: {word_f1(sources, targets):.2f}), "
        f"{sum(map(list.__eq__, alone, found))} of {len(alone)} the same when translated alone"
    )
    for sentence, guess in zip(sources[:3], guesses, strict=False):
        print("   ", *sentence, "->", *guess)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pairs", nargs="?", type=Path)
    parser.add_argument("--language", default="de", help="of the catalogues (default: de)")
    parser.add_argument("--steps", type=int, default=600, help="training steps (default: 600)")
    args = parser.parse_args()
    if args.pairs and not args.pairs.exists():
        parser.error(f"{args.pairs} does not exist")
    pairs = read_pairs(args.pairs or importlib.resources.files("django"), args.language)
    with tempfile.TemporaryDirectory() as folder, store(pairs, folder) as reader:
        if len(reader) < 20:
            sys.exit("That is too few: it takes 20.")
        training, held_out = granular.sources.split(reader, [0.9, 0.1])
        field = matchbox.data.MaskedBatchField(init_token="<s>", eos_token="</s>")
        texts = (text for batch in granular.Loader(training, 1024) for text in batch.values())
        field.build_vocab(*texts, max_size=8000)

        torch.manual_seed(0)
        model = Translator(len(field.vocab))
        optimizer = torch.optim.AdamW(model.parameters())
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, total_steps=args.steps)
        loader = granular.Loader(granular.sources.Epochs(training), 64)
        for step, batch in zip(range(1, args.steps + 1), loader, strict=False):
            losses = model(field.process(batch["source"]), field.process(batch["target"]))
            loss = losses.batch_mean(per="element")
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
            if step == 1 or step % math.ceil(args.steps / 10) == 0:
                print(f"step {step}  loss {loss:.3f}", flush=True)
        report("Training", model.eval(), field, training)
        report("Held out", model, field, held_out)


if __name__ == "__main__":
    main()
