"""What the examples in this folder share: run a batch and the loop, and count their kernels."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import matchbox


class Kernels(TorchDispatchMode):
    """Counts the ops that reach PyTorch's dispatcher, other than views, which compute nothing."""

    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += not func.is_view
        return func(*args, **(kwargs or {}))


def count_kernels(function, *batches):
    """The kernels of a forward pass on the batch, and of one on each example."""
    examples = list(zip(*(batch.examples() for batch in batches), strict=True))
    with Kernels() as batched:
        function(*batches)
    with Kernels() as looped:
        for example in examples:
            function(*example)
    return batched.count, looped.count


def main(build, count=64):
    """`build(count)` gives a model and the batches to call it with."""
    torch.manual_seed(0)
    torch.set_default_dtype(torch.float64)  # So that rounding does not tip a close decision.
    model, *batches = build(count)
    matchbox.testing.assert_matches_loop(model, *batches, strict=True)
    print(f"{count} examples agree with the loop in values and gradients, with no fallback.")
    batched, looped = count_kernels(model, *batches)
    print(f"Kernels: {batched:,} for the batch, {looped:,} for the loop.")
