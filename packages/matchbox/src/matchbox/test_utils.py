"""The test helpers of salesforce/matchbox. `matchbox.testing` also compares gradients."""

import random
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

import matchbox.functional  # noqa: F401  The loop needs the helper methods on plain tensors.
from matchbox.masked import MaskedBatch
from matchbox.state.lanes import Lanes
from matchbox.values.base import find, lanes_for, unpack

__all__ = ["mb_assert", "mb_assert_allclose", "mb_rand", "mb_test"]


def mb_rand(batch_size: int, *sizes: tuple[Any, ...]) -> tuple[list[Tensor], MaskedBatch]:
    """Return a list of uniformly random examples, and the batch of those examples.

    Each of `sizes` is `(dynamic, size)`, or `()`, which is ignored. In a dynamic dimension, each
    example has between 1 and `size` entries.
    """
    dims = [pair for pair in sizes if pair != ()]
    examples = [
        torch.rand(1, *(random.randint(1, size) if dynamic else size for dynamic, size in dims))
        for _ in range(batch_size)
    ]
    return examples, MaskedBatch.fromlist(examples, [dynamic for dynamic, _ in dims])


def mb_assert_allclose(examples: Any, batch: Any) -> None:
    """Assert that a list of results, one for each example, is close to `batch`.

    `batch` may also be a tuple, list or dict of batches.
    """
    if find(batch) is not None:
        batch = unpack(batch, lanes_for(batch))
    elif isinstance(batch, Tensor) and not isinstance(examples, Tensor):
        examples = list(examples)
        batch = [batch] * len(examples)  # A plain tensor is shared by all examples.
    if not isinstance(examples, Tensor):
        examples, batch = list(examples), list(batch)
    torch.testing.assert_close(batch, examples, rtol=1e-3, atol=1e-5, equal_nan=True)


def mb_assert(
    function: Callable[..., Any],
    example_args: Sequence[Any],
    batch_args: Sequence[Any],
    batch_size: int,
) -> None:
    """Assert that `function(*batch_args)` equals a loop over the examples.

    The loop takes its arguments from `example_args`. A list there has one item for each example,
    and any other argument is given to every example.
    """
    looped = [
        function(*(arg[index] if isinstance(arg, list) else arg for arg in example_args))
        for index in range(batch_size)
    ]
    mb_assert_allclose(looped, unpack(function(*batch_args), Lanes.all(batch_size)))


def mb_test(function: Callable[..., Any], *specs: int | tuple[Any, ...]) -> None:
    """Run `mb_assert` on random arguments.

    Each spec describes one argument. It is a tuple of arguments for `mb_rand`, the shape of an
    ordinary tensor, or the position of an earlier argument to pass again.
    """
    pairs: list[tuple[Any, Any]] = []
    for spec in specs:
        if isinstance(spec, int):
            pairs.append(pairs[spec])
        elif any(isinstance(item, tuple) for item in spec):
            pairs.append(mb_rand(*spec))
        else:
            pairs.append((tensor := torch.rand(spec), tensor))
    counts = {len(examples) for examples, _ in pairs if isinstance(examples, list)}
    if len(counts) != 1:
        raise ValueError(
            f"The specs must have one batch size, but have {sorted(counts)}. A batch's spec "
            "looks like (4, (True, 3), (False, 2))."
        )
    example_args, batch_args = zip(*pairs, strict=True)
    mb_assert(function, example_args, batch_args, counts.pop())
