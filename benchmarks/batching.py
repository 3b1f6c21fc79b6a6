"""Per-example code under matchbox, against the same models batched by hand.

Every contender starts from a list of examples, and runs forward and backward in float32.
"""

from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from timing import race, report
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_sequence, pad_sequence

import matchbox

# Takes examples of shape (1, length, width), and returns one row for each.
Contender = Callable[[list[Tensor]], Tensor]


def make_examples(count: int, median: int, width: int) -> list[Tensor]:
    lengths = np.random.default_rng(0).lognormal(np.log(median), 0.7, count).round().clip(1)
    return [torch.randn(1, int(length), width) for length in lengths]


def lengths_of(examples: list[Tensor]) -> Tensor:
    return torch.tensor([x.size(1) for x in examples])


def pad(examples: list[Tensor]) -> tuple[Tensor, Tensor]:
    data = pad_sequence([x[0] for x in examples], batch_first=True)
    return data, torch.arange(data.size(1)) < lengths_of(examples)[:, None]


def in_buckets(padded: Contender, examples: list[Tensor]) -> Tensor:
    order = lengths_of(examples).argsort()
    outputs = [padded([examples[i] for i in bucket.tolist()]) for bucket in order.chunk(4)]
    return torch.cat(outputs)[order.argsort()]


class Recurrent(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.cell = nn.GRUCell(width, width)

    @matchbox.batch
    def forward(self, x: Tensor) -> Tensor:
        h = x.new_zeros(x.size(0), x.size(-1))
        for step in x.unbind(1):
            h = self.cell(step, h)
        return h

    def padded(self, examples: list[Tensor]) -> Tensor:
        x, mask = pad(examples)
        h = x.new_zeros(x.size(0), x.size(-1))
        for step, real in zip(x.unbind(1), mask[..., None].unbind(1), strict=True):
            h = torch.where(real, self.cell(step, h), h)
        return h

    def expert(self, examples: list[Tensor]) -> Tensor:
        """Longest first, so that the examples still running are a prefix of the state."""
        packed = pack_sequence([x[0] for x in examples], enforce_sorted=False)
        h = packed.data.new_zeros(len(examples), packed.data.size(-1))
        finished = []
        for step in packed.data.split(packed.batch_sizes.tolist()):
            if len(step) < len(h):
                h, done = h.split([len(step), len(h) - len(step)])
                finished.append(done)
            h = self.cell(step, h)
        return torch.cat([h, *reversed(finished)])[packed.unsorted_indices]


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor, attend: Callable[[Tensor], Tensor]) -> Tensor:
        x = x + self.out(attend(self.qkv(self.norm(x))))
        return x + self.mlp(x)


def attention(qkv: Tensor, mask: Tensor | None = None) -> Tensor:
    batch, length, width = qkv.shape
    q, k, v = (part.view(batch, length, 4, -1).transpose(1, 2) for part in qkv.chunk(3, -1))
    out = F.scaled_dot_product_attention(q, k, v, mask)
    return out.transpose(1, 2).reshape(batch, length, width // 3)


class Transformer(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.blocks = nn.ModuleList([Block(width), Block(width)])

    @matchbox.batch
    def forward(self, x: Tensor) -> Tensor:
        for block in self.blocks:
            x = block(x, attention)
        return x.mean(1)

    def padded(self, examples: list[Tensor]) -> Tensor:
        x, mask = pad(examples)
        for block in self.blocks:
            x = block(x, lambda qkv: attention(qkv, mask[:, None, None]))
        return (x * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)

    def packed(self, examples: list[Tensor], attend: Callable[[Tensor], Tensor]) -> Tensor:
        x, lengths = torch.cat(examples, 1)[0], lengths_of(examples)
        for block in self.blocks:
            x = block(x, attend)
        sums = x.new_zeros(len(examples), x.size(1)).index_add(
            0, torch.repeat_interleave(lengths), x
        )
        return sums / lengths[:, None]

    def expert_each(self, examples: list[Tensor]) -> Tensor:
        """Packed rows, with attention for one example at a time."""
        lengths = lengths_of(examples).tolist()
        return self.packed(
            examples, lambda qkv: torch.cat([attention(x[None])[0] for x in qkv.split(lengths)])
        )

    def expert_groups(self, examples: list[Tensor]) -> Tensor:
        """Packed rows, with attention padded in eight groups of similar length."""
        lengths = lengths_of(examples)
        starts = lengths.cumsum(0) - lengths
        masks, rows = [], []
        for group in lengths.argsort().chunk(8):
            steps = torch.arange(lengths[group].max())
            masks.append(steps < lengths[group, None])
            rows.append((starts[group, None] + steps * masks[-1]).flatten())
        index, real = torch.cat(rows), torch.cat([mask.flatten() for mask in masks])
        back = real.nonzero()[:, 0][index[real].argsort()]

        def attend(qkv: Tensor) -> Tensor:
            pieces = qkv.index_select(0, index).split([mask.numel() for mask in masks])
            outputs = [
                attention(piece.view(*mask.shape, -1), mask[:, None, None]).flatten(0, 1)
                for piece, mask in zip(pieces, masks, strict=True)
            ]
            return torch.cat(outputs).index_select(0, back)

        return self.packed(examples, attend)


def compare(
    title: str,
    model: Recurrent | Transformer,
    examples: list[Tensor],
    experts: dict[str, Contender],
    rounds: int,
) -> None:
    contenders: dict[str, Contender] = {
        "matchbox": lambda xs: model(matchbox.MaskedBatch.fromlist(xs)).data,
        "loop": lambda xs: torch.cat([model(x) for x in xs]),
        "padded": model.padded,
        "4 buckets": lambda xs: in_buckets(model.padded, xs),
        **experts,
    }

    def step(contender: Contender) -> list[Tensor]:
        out = contender(examples)
        return [out, *torch.autograd.grad(out.square().mean(), list(model.parameters()))]

    with matchbox.explain(strict=True):
        results = {name: step(contender) for name, contender in contenders.items()}
    for result in results.values():
        torch.testing.assert_close(result, results["loop"], rtol=1e-3, atol=1e-5)
    seconds = race({name: lambda c=c: step(c) for name, c in contenders.items()}, rounds)
    lengths = lengths_of(examples)
    real = lengths.float().mean() / lengths.max()
    report(f"{title} ({real:.0%} of the padded batch is real)", seconds, "matchbox")


def main() -> None:
    torch.manual_seed(0)
    gru = Recurrent(128)
    title = "GRUCell loop, width 128, 128 examples, median length 24"
    compare(title, gru, make_examples(128, 24, 128), {"expert": gru.expert}, rounds=5)
    for width, count, median, rounds in ((64, 128, 16, 7), (256, 64, 40, 3)):
        model = Transformer(width)
        title = f"2 transformer blocks, width {width}, {count} examples, median length {median}"
        experts: dict[str, Contender] = {
            "expert, by group": model.expert_groups,
            "expert, by example": model.expert_each,
        }
        compare(title, model, make_examples(count, median, width), experts, rounds)


if __name__ == "__main__":
    main()
