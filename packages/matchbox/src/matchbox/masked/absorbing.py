"""Run one step of a backward pass again, so that a gradient of zero absorbs inf and NaN.

A parameter's gradient is a sum over examples within one kernel, so the idle examples' part cannot
be taken out afterwards.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from matchbox import private
from matchbox.errors import refusal

Gradients = Sequence[Tensor | None]


def has_nan(tensor: Tensor) -> bool:
    """True for infinities of both signs too. A sum is several times quicker than `isnan`."""
    total = private.unwrapped(tensor).detach().sum().item()
    return total != total


def rerun_absorbing(node: Any, gradients: Gradients, results: Gradients) -> Gradients:
    """The `results` that `node` gave for `gradients`, without the NaN that their zeros made."""
    if private.is_transforming():
        raise refusal(
            "A gradient is NaN, perhaps only because of examples that do not use a result. Under "
            "torch.func that cannot be mended. Use torch.autograd.grad."
        )
    with private.unpacking_again(), _Absorbing(gradients):
        again = private.run_node(node, gradients)
    return [
        old if old is None or new is None else new.sum_to_size(old.shape).to(old.dtype)
        for old, new in zip(results, again, strict=True)
    ]


def _tensors(values: Any) -> list[Tensor]:
    if isinstance(values, (tuple, list)):
        return [tensor for value in values for tensor in _tensors(value)]
    inexact = isinstance(values, Tensor) and (values.is_floating_point() or values.is_complex())
    return [values] if inexact and values.layout is torch.strided else []


class _Absorbing(private.DispatchMode):  # type: ignore[misc]
    """Each op of a backward formula is linear in the gradients. Its other operands are factors."""

    def __init__(self, gradients: Gradients) -> None:
        super().__init__()
        self._gradients = {id(gradient): gradient for gradient in _tensors(gradients)}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, operands = kwargs or {}, _tensors(args)
        gradients = [x for x in operands if id(x) in self._gradients]
        if not gradients:
            return op(*args, **kwargs)
        if torch.Tag.pointwise in op.tags:
            zeros = functools.reduce(torch.logical_and, [x == 0 for x in gradients])
            result = op(*args, **kwargs)
            for x in _tensors(result):
                x.masked_fill_(zeros.to(x.device) & x.isnan(), 0)
        else:
            result = op(*args, **kwargs)
            wild = {id(x) for x in operands if not x.isfinite().all()} - self._gradients.keys()
            if wild and not private.is_in_place(op):
                self._mend(result, lambda value: op(*_tamed(args, wild, value), **kwargs))
        self._gradients |= {id(x): x for x in _tensors(result)}
        return result

    @staticmethod
    def _mend(result: Any, run: Any) -> None:
        """What is the same whatever stands for the wild factors met them with zeros only."""
        for x, one, other in zip(*map(_tensors, (result, run(0), run(1))), strict=True):
            same = one.isclose(other, rtol=8 * torch.finfo(x.dtype).eps, atol=0)
            x.copy_(torch.where(x.isnan() & same, one, x))


def _tamed(value: Any, wild: set[int], stand_in: int) -> Any:
    if isinstance(value, (tuple, list)):
        return [_tamed(item, wild, stand_in) for item in value]
    return value.nan_to_num(stand_in, stand_in, stand_in) if id(value) in wild else value
