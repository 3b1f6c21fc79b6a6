"""Models written for one example, each with the ways to batch it by hand."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_sequence, pad_sequence

import matchbox

# Takes examples of shape (1, length, width), and returns one row for each.
Contender = Callable[[list[Tensor]], Tensor]
POOL, SORTED = 16, "length-sorted"


def lengths_of(examples: list[Tensor]) -> Tensor:
    return torch.tensor([x.size(1) for x in examples])


def pad(examples: list[Tensor]) -> tuple[Tensor, Tensor]:
    data = pad_sequence([x[0] for x in examples], batch_first=True)
    mask = torch.arange(data.size(1)) < lengths_of(examples)[:, None]
    return data, mask.to(data.device, non_blocking=True)


def sorted_by_length(examples: list[Tensor]) -> list[list[Tensor]]:
    """Batches of this size, from a data set of `POOL` such batches that was sorted by length.

    Each has little padding. Together they hold `POOL` times the work of `examples`.
    """
    pool = sorted(examples * POOL, key=lambda x: x.size(1))
    return [pool[start : start + len(examples)] for start in range(0, len(pool), len(examples))]


def in_buckets(padded: Contender, examples: list[Tensor]) -> Tensor:
    order = lengths_of(examples).argsort()
    outputs = [padded([examples[i] for i in bucket.tolist()]) for bucket in order.chunk(4)]
    return torch.cat(outputs)[order.argsort().to(outputs[0].device, non_blocking=True)]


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


class Bidirectional(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.lstm = nn.LSTM(width, width, batch_first=True, bidirectional=True)

    @matchbox.batch
    def forward(self, x: Tensor) -> Tensor:
        return self.lstm(x)[0].mean(1)

    def padded(self, examples: list[Tensor]) -> Tensor:
        """One direction at a time, since the backward one must start at each example's end."""
        x, mask = pad(examples)
        mirrored, _ = pad([example.flip(1) for example in examples])
        state, sums = [x.new_zeros(1, len(x), x.size(2))] * 2, []
        for data, weights in zip((x, mirrored), self.lstm.all_weights, strict=True):
            out = torch.lstm(data, state, weights, True, 1, 0.0, True, False, True)[0]
            sums.append((mask[:, None].to(out.dtype) @ out)[:, 0])
        return torch.cat(sums, 1) / mask.sum(1, keepdim=True)

    def packed(self, examples: list[Tensor]) -> Tensor:
        out = self.lstm(pack_sequence([x[0] for x in examples], enforce_sorted=False))[0]
        owners = torch.cat([out.sorted_indices[:size] for size in out.batch_sizes.tolist()])
        sums = out.data.new_zeros(len(examples), out.data.size(1)).index_add(0, owners, out.data)
        return sums / lengths_of(examples)[:, None]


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


def written_out(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
    scores = (q * q.size(-1) ** -0.5) @ k.mT
    if mask is not None:
        scores += torch.where(mask, 0, -torch.inf)
    return scores.softmax(-1) @ v


class Transformer(nn.Module):
    def __init__(self, width: int, heads: int = 4, fused: bool = True) -> None:
        super().__init__()
        self.blocks = nn.ModuleList([Block(width), Block(width)])
        self.heads, self.kernel = heads, F.scaled_dot_product_attention if fused else written_out

    def attention(self, qkv: Tensor, mask: Tensor | None = None) -> Tensor:
        batch, length, width = qkv.shape
        q, k, v = (x.view(batch, length, self.heads, -1).transpose(1, 2) for x in qkv.chunk(3, -1))
        return self.kernel(q, k, v, mask).transpose(1, 2).reshape(batch, length, width // 3)

    @matchbox.batch
    def forward(self, x: Tensor) -> Tensor:
        for block in self.blocks:
            x = block(x, self.attention)
        return x.mean(1)

    def padded(self, examples: list[Tensor]) -> Tensor:
        x, mask = pad(examples)
        for block in self.blocks:
            x = block(x, lambda qkv: self.attention(qkv, mask[:, None, None]))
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
            examples,
            lambda qkv: torch.cat([self.attention(x[None])[0] for x in qkv.split(lengths)]),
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
                self.attention(piece.view(*mask.shape, -1), mask[:, None, None]).flatten(0, 1)
                for piece, mask in zip(pieces, masks, strict=True)
            ]
            return torch.cat(outputs).index_select(0, back)

        return self.packed(examples, attend)
