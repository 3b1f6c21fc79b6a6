"""Loops that each example leaves in its own time, and what long loops and the decorator cost.

Words on the command line pick workloads.
"""

import functools
import sys
from collections.abc import Callable

import torch
from batching import Workload
from timing import FLAT, figure, race, report
from torch import Tensor, nn

import matchbox
from matchbox import MaskedBatch

START, END = 0, 1


class Ponderer(nn.Module):
    """Adaptive computation time: a cell runs until its halting probabilities add up to one."""

    def __init__(self, width: int, limit: int) -> None:
        super().__init__()
        self.cell, self.halt, self.limit = nn.GRUCell(width, width), nn.Linear(width, 1), limit
        # Untrained, all examples would halt together. This gives them roughly log-normal times.
        nn.init.normal_(self.halt.weight, std=1.75 * width**-0.5)
        nn.init.constant_(self.halt.bias, -2.3)

    @matchbox.batch
    def forward(self, x: Tensor) -> Tensor:
        h, mixed, total = torch.zeros_like(x), torch.zeros_like(x), x.new_zeros(1, 1)
        for step in range(self.limit):
            h = self.cell(x, h)
            p = self.halt(h).sigmoid()
            if total + p > 0.99 or step == self.limit - 1:
                break
            mixed, total = mixed + p * h, total + p
        return mixed + (1 - total) * h

    def masked(self, examples: list[Tensor]) -> Tensor:
        x = torch.cat(examples)
        h, mixed, total = torch.zeros_like(x), torch.zeros_like(x), x.new_zeros(len(x), 1)
        running = torch.ones_like(total, dtype=torch.bool)
        for step in range(self.limit):
            h = self.cell(x, h)
            p = self.halt(h).sigmoid()
            going = running & (total + p <= 0.99) & (step < self.limit - 1)
            weight = torch.where(going, p, (1 - total) * running)
            mixed, total, running = mixed + weight * h, total + weight, going
            if not running.any():
                break
        return mixed

    def expert(self, examples: list[Tensor]) -> Tensor:
        """Drops each example from the state as it halts."""
        x = torch.cat(examples)
        h, mixed, total = torch.zeros_like(x), torch.zeros_like(x), x.new_zeros(len(x), 1)
        ids, results, order = torch.arange(len(x)), [], []
        for step in range(self.limit):
            h = self.cell(x, h)
            p = self.halt(h).sigmoid()
            halts = (total + p)[:, 0] > (0.99 if step < self.limit - 1 else -1)
            if halts.any():
                done, left = halts.nonzero()[:, 0], (~halts).nonzero()[:, 0]
                results.append((mixed + (1 - total) * h).index_select(0, done))
                order.append(ids[done])
                if not len(left):
                    break
                state = (x, h, p, mixed, total, ids)
                x, h, p, mixed, total, ids = (part.index_select(0, left) for part in state)
            mixed, total = mixed + p * h, total + p
        return torch.cat(results)[torch.cat(order).argsort()]


class Decoder(nn.Module):
    """Greedy decoding from a state. It returns the mean log-probability of its words."""

    def __init__(self, width: int, words: int, limit: int) -> None:
        super().__init__()
        self.embed, self.cell = nn.Embedding(words, width), nn.GRUCell(width, width)
        self.out = nn.Linear(width, words)
        self.register_buffer("positions", torch.randn(limit, width))
        # Untrained, it would hardly ever end. This makes it say about ten words.
        nn.init.normal_(self.out.weight, std=width**-0.5)
        self.out.bias.data[END] = 0.8

    def step(self, position: Tensor, token: Tensor, h: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        h = self.cell(self.embed(token) + position, h)
        best, token = self.out(h).log_softmax(-1).max(-1)
        return best, token, h

    @matchbox.batch
    def forward(self, h: Tensor) -> Tensor:
        token, score, length = torch.tensor([START]), 0, 0
        for position in self.positions:
            best, token, h = self.step(position, token, h)
            score, length = score + best, length + 1
            if token == END:
                break
        return score / length

    def masked(self, examples: list[Tensor]) -> Tensor:
        h = torch.cat(examples)
        token, score, length = torch.full((len(h),), START), 0, 0
        running = torch.ones(len(h), dtype=torch.bool)
        for position in self.positions:
            best, token, h = self.step(position, token, h)
            score, length = score + torch.where(running, best, 0), length + running
            running = running & (token != END)
            if not running.any():
                break
        return score / length


def against_masks(title: str, model: Ponderer | Decoder, examples: list[Tensor]) -> Workload:
    contenders = {
        "matchbox": lambda examples: model(MaskedBatch.fromlist(examples)).data,
        "loop": lambda examples: torch.cat([model(x) for x in examples]),
        "masked": model.masked,
    }
    if isinstance(model, Ponderer):
        contenders["expert"] = model.expert
    return Workload(title, model, examples, contenders, 5)


def halting(width: int) -> Workload:
    title = f"Adaptive halting, width {width}, 128 examples"
    return against_masks(title, Ponderer(width, 100), list(torch.randn(128, 1, width)))


def decoding() -> Workload:
    title = "Greedy decoding, width 128, 1,000 words, 128 examples"
    return against_masks(title, Decoder(128, 1000, 100), list(torch.randn(128, 1, 128).tanh()))


WORKLOADS: dict[str, Callable[[], Workload]] = {
    "halting": lambda: halting(128),
    "wide": lambda: halting(384),
    "decoding": decoding,
}


@matchbox.batch
def over_steps(x: Tensor) -> Tensor:
    h = x.new_zeros(1, 4)
    for step in x.unbind(1):
        h = (h + step).tanh()
    return h


@matchbox.batch
def with_counter(x: Tensor) -> Tensor:
    h, count = x.mean(1), 0
    while count < x.size(1):
        h = h.sin()
        count += 1
    return h


@matchbox.batch
def with_list(x: Tensor) -> Tensor:
    states = [x.new_zeros(1, 4)]
    for step in x.unbind(1):
        states.append((states[-1] + step).tanh())
    return torch.stack(states, 1)


@matchbox.batch
def with_branch(x: Tensor) -> Tensor:
    h = x.new_zeros(1, 4)
    for step in x.unbind(1):
        if step.sum() > 0:
            h = (h + step).tanh()
    return h


def long_loop(function: Callable[[Tensor], Tensor], steps: int) -> None:
    examples = [torch.randn(1, steps * share // 8, 4, requires_grad=True) for share in range(1, 9)]
    function(MaskedBatch.fromlist(examples)).sum().backward()


def growth() -> None:
    for function in (over_steps, with_counter, with_list, with_branch):
        runs = {str(n): functools.partial(long_loop, function, n) for n in (1_000, 10_000)}
        short, long = race(runs, 3).values()
        title = f"Time for each step, at 10,000 against 1,000: the loop `{function.__name__}`"
        figure(title, long / short / 10, "times as much", at_most=FLAT)


def on_plain_tensors() -> tuple[str, dict[str, float]]:
    """The shortest function is the hardest case, since the decorator costs the same for any."""

    def layer(x: Tensor, weight: Tensor) -> Tensor:
        return (x @ weight).relu()

    def calls(function: Callable[..., Tensor]) -> None:
        for _ in range(1_000):
            function(x, weight)

    x, weight, decorated = torch.randn(1, 128), torch.randn(128, 128), matchbox.batch(layer)
    torch.testing.assert_close(decorated(x, weight), layer(x, weight))
    runs = {"matchbox": lambda: calls(decorated), "undecorated": lambda: calls(layer)}
    return "1,000 calls of one layer on plain tensors", race(runs, 21)


def seconds(name: str) -> tuple[str, dict[str, float]]:
    torch.manual_seed(0)
    workload = WORKLOADS[name]()
    return workload.title, workload.seconds()


def main() -> None:
    known = [*WORKLOADS, "plain", "growth"]
    names = sys.argv[1:] or known
    if not set(names) <= set(known):
        sys.exit(f"Pick workloads from: {' '.join(known)}.")
    for name in filter(WORKLOADS.__contains__, names):
        report(*seconds(name), "matchbox", targets={"masked": 1.5, "loop": 5})
    if "plain" in names:
        report(*on_plain_tensors(), "matchbox")
    if "growth" in names:
        growth()


if __name__ == "__main__":
    main()
