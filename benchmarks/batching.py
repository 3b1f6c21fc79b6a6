"""Per-example code under matchbox, against the same models batched by hand.

Every contender starts from a list of examples, and runs forward and backward, in float32 on the
CPU. Words on the command line pick workloads.
"""

import functools
import itertools
import sys
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from sequence_models import (
    POOL,
    SORTED,
    Bidirectional,
    Contender,
    Recurrent,
    Transformer,
    in_buckets,
    lengths_of,
    sorted_by_length,
)
from timing import FLAT, figure, race, report
from torch import Tensor, nn
from torch.profiler import ProfilerActivity, profile

import matchbox


class Workload(NamedTuple):
    title: str
    model: nn.Module
    examples: list[Tensor]
    contenders: dict[str, Contender]
    rounds: int

    def step(self, name: str, examples: list[Tensor] | None = None) -> list[Tensor]:
        out = self.contenders[name](examples or self.examples)
        gradients = torch.autograd.grad(out.square().mean(), list(self.model.parameters()))
        return [out.detach(), *gradients]

    def seconds(self) -> dict[str, float]:
        with matchbox.explain(strict=True):
            ours, *others = map(self.step, self.contenders)
        for result in others:
            torch.testing.assert_close(ours, result, rtol=1e-3, atol=1e-5)
        runs = {name: functools.partial(self.step, name) for name in self.contenders}
        if isinstance(self.model, Transformer) and "padded" in runs:
            batches = sorted_by_length(self.examples)
            runs[SORTED] = lambda: [self.step("padded", batch)[0] for batch in batches]
        seconds = race(runs, self.rounds)
        return {name: spent / POOL if name == SORTED else spent for name, spent in seconds.items()}


def peak_tensor_bytes(run: Callable[[], object]) -> int:
    """The most memory that a call's tensors hold at once, from the allocator's own events."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
        run()
    events = [e for e in trace.profiler.kineto_results.events() if e.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events))


def make_examples(count: int, median: int, width: int) -> list[Tensor]:
    lengths = np.random.default_rng(0).lognormal(np.log(median), 0.7, count).round().clip(1)
    return [torch.randn(1, int(length), width) for length in lengths]


def batched(model: nn.Module, dims: tuple[bool, ...] | None = None) -> Contender:
    return lambda examples: model(matchbox.MaskedBatch.fromlist(examples, dims)).data


def usual(model: Recurrent | Bidirectional | Transformer) -> dict[str, Contender]:
    return {
        "matchbox": batched(model),
        "loop": lambda examples: torch.cat([model(x) for x in examples]),
        "padded": model.padded,
        "4 buckets": functools.partial(in_buckets, model.padded),
    }


def cell_loop() -> Workload:
    model, title = Recurrent(128), "GRUCell loop, width 128, 128 examples, median length 24"
    contenders = usual(model) | {"expert": model.expert}
    return Workload(title, model, make_examples(128, 24, 128), contenders, 11)


def lstm() -> Workload:
    model = Bidirectional(128)
    title = "Bidirectional LSTM, width 128, 128 examples, median length 24"
    contenders = usual(model) | {"pack_sequence": model.packed}
    return Workload(title, model, make_examples(128, 24, 128), contenders, 5)


def transformer(width: int, count: int, median: int, rounds: int, fused: bool = True) -> Workload:
    model, kind = Transformer(width, fused=fused), "" if fused else ", unfused"
    title = f"2 transformer blocks{kind}, width {width}, {count} examples, median length {median}"
    experts = {"expert, by group": model.expert_groups, "expert, by example": model.expert_each}
    examples = make_examples(count, median, width)
    return Workload(title, model, examples, usual(model) | experts, rounds)


def equal_lengths() -> Workload:
    model, title = Transformer(256), "2 transformer blocks, width 256, 64 examples of length 48"
    contenders = {
        "matchbox": batched(model),
        "matchbox, declared dynamic": batched(model, (True, False)),
        "plain batch": lambda examples: model(torch.cat(examples)),
    }
    return Workload(title, model, list(torch.randn(64, 1, 48, 256)), contenders, 15)


# The first contender of an early round may pay for growing the heap again, so medians need many.
WORKLOADS: dict[str, Callable[[], Workload]] = {
    "cell": cell_loop,
    "lstm": lstm,
    "narrow": lambda: transformer(64, 128, 16, rounds=41),
    "wide": lambda: transformer(256, 64, 40, rounds=9),
    "written": lambda: transformer(64, 128, 16, rounds=9, fused=False),
    "equal": equal_lengths,
}
# The least speed over each peer's.
BY_HAND = {"padded": 2, "loop": 1, "4 buckets": 1, "expert": 1 / 1.15}
TARGETS = {
    "cell": BY_HAND,
    "narrow": BY_HAND,
    "wide": BY_HAND,
    "equal": {"plain batch": 1 / 1.1},
}


def workloads(names: list[str]) -> Iterator[Workload]:
    for name in filter(WORKLOADS.__contains__, names):
        torch.manual_seed(0)
        yield WORKLOADS[name]()


def memory() -> None:
    for workload in workloads(["narrow", "wide", "lstm"]):
        steps = (functools.partial(workload.step, name) for name in ("matchbox", "padded"))
        ours, padded = map(peak_tensor_bytes, steps)
        figure(f"Peak memory: {workload.title}", ours / padded, "of padding's", at_most=1)


def growth() -> None:
    """Repeating the same examples keeps the mix of lengths, so time should grow in proportion."""
    for workload in workloads(["narrow", "lstm"]):
        copies = [workload._replace(examples=workload.examples * times) for times in (1, 16)]
        runs = {str(len(w.examples)): functools.partial(w.step, "matchbox") for w in copies}
        few, many = race(runs, 3).values()
        title = f"Time for each example, at 16 times as many: {workload.title}"
        figure(title, many / few / 16, "times as much", at_most=FLAT)


def main() -> None:
    known = [*WORKLOADS, "memory", "growth"]
    names = sys.argv[1:] or known
    if not set(names) <= set(known):
        sys.exit(f"Pick workloads from: {' '.join(known)}.")
    for name, workload in zip(filter(WORKLOADS.__contains__, names), workloads(names), strict=True):
        lengths = lengths_of(workload.examples)
        real = lengths.float().mean() / lengths.max()
        title = f"{workload.title} ({real:.0%} real)"
        report(title, workload.seconds(), "matchbox", targets=TARGETS.get(name))
    if "memory" in names:
        memory()
    if "growth" in names:
        growth()


if __name__ == "__main__":
    main()
