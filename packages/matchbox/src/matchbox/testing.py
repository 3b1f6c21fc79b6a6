"""Check batched code against its definition: a loop over the examples."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from matchbox.diagnostics.report import explain
from matchbox.masked import MaskedBatch
from matchbox.masked.packing import like
from matchbox.values.base import find, leaves, substitute, unpack

__all__ = ["assert_matches_loop"]

_IN_TRAINING = (
    "The module is in training mode, where dropout and BatchNorm differ from the loop by design. "
    "If it has those, call its eval() first."
)


def assert_matches_loop(
    function: Callable[..., Any],
    *args: Any,
    parameters: Iterable[Tensor] | None = None,
    strict: bool = False,
    rtol: float | None = None,
    atol: float | None = None,
) -> None:
    """Raise `AssertionError` unless `function(*args)` equals a loop over the examples.

    It compares the results' shapes, dtypes and values. It also compares the gradients of
    `parameters`, and of the floating-point batches in `args`. If `function` is a module or a
    module's method, `parameters` defaults to that module's parameters.

    With `strict=True`, an op that falls back is an error. `rtol` and `atol` work as in
    `torch.testing.assert_close`. The check changes neither `args` nor any `.grad`.
    """
    first = find(args)
    if first is None:
        raise ValueError("assert_matches_loop needs a MaskedBatch among the arguments.")
    lanes = first._lanes.everyone()
    module = getattr(function, "__self__", function)
    if parameters is None:
        parameters = module.parameters() if isinstance(module, torch.nn.Module) else ()
    sources = {f"parameter {i}": p for i, p in enumerate(parameters) if p.requires_grad}
    fresh: dict[int, MaskedBatch] = {}
    for x in leaves(args):
        if isinstance(x, MaskedBatch) and id(x) not in fresh:
            fresh[id(x)] = like(x, x._rows.detach().requires_grad_(_is_inexact(x)))
            if _is_inexact(x):
                sources[f"batch {len(fresh) - 1}"] = fresh[id(x)]._rows

    def copies(split: bool) -> Any:
        """Arguments that the function may change in place."""
        own = {key: like(x, x._rows.clone()) for key, x in fresh.items()}
        if not split:
            return substitute(args, lambda x: own.get(id(x), x))
        columns = {key: [_dense(e) for e in x.examples()] for key, x in own.items()}
        return [
            substitute(args, lambda x, i=i: (columns.get(id(x)) or x.examples())[i])  # type: ignore[misc]
            for i in range(lanes.count)
        ]

    looped = [function(*example) for example in copies(split=True)]
    with explain(strict=strict):
        result = function(*copies(split=False))
    pairs: list[tuple[Tensor, Tensor]] = []
    for index, (actual, expected) in enumerate(zip(unpack(result, lanes), looped, strict=True)):
        try:
            _compare(actual, expected, f"Example {index}: result", pairs, rtol, atol)
        except AssertionError as error:
            if isinstance(module, torch.nn.Module) and module.training:
                error.add_note(_IN_TRAINING)
            raise
    if sources:
        tensors = list(sources.values())
        gradients = [_gradients([pair[side] for pair in pairs], tensors) for side in (0, 1)]
        for name, actual, expected in zip(sources, *gradients, strict=True):
            _compare(actual, expected, f"The gradient of {name}", [], rtol, atol)


def _is_inexact(x: Tensor) -> bool:
    return x.is_floating_point() or x.is_complex()


def _dense(x: Tensor) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format)


def _compare(actual: Any, expected: Any, where: str, pairs: list[Any], *tolerances: Any) -> None:
    rtol, atol = tolerances
    if isinstance(expected, Mapping):
        same = isinstance(actual, Mapping) and actual.keys() == expected.keys()
        for key in expected if same else ():
            _compare(actual[key], expected[key], f"{where}[{key!r}]", pairs, *tolerances)
    elif isinstance(expected, (tuple, list)):
        same = isinstance(actual, (tuple, list)) and len(actual) == len(expected)
        for index, item in enumerate(expected if same else ()):
            _compare(actual[index], item, f"{where}[{index}]", pairs, *tolerances)
    elif isinstance(expected, Tensor | float) or hasattr(expected, "__array__"):
        same = isinstance(actual, Tensor if isinstance(expected, Tensor) else type(expected))
        if same and isinstance(expected, float) and rtol is None:
            rtol, atol = 1e-5, 1e-5  # It may be the `item()` of a float32 tensor.
        if same:
            torch.testing.assert_close(
                actual,
                expected,
                rtol=rtol,
                atol=atol,
                equal_nan=True,
                msg=lambda message: f"{where} differs from the loop's. {message}",
            )
        if isinstance(expected, Tensor) and _is_inexact(expected):
            pairs.append((actual, expected))
    else:
        same = type(actual) is type(expected) and actual == expected
    if not same:
        raise AssertionError(f"{where} is {actual!r}, but the loop gives {expected!r}.")


def _gradients(outputs: list[Tensor], sources: list[Tensor]) -> list[Tensor]:
    """Random weights on the outputs, since a plain sum hides errors: softmax sums to one."""
    generator = torch.Generator().manual_seed(0)
    outputs = [torch.stack([out.real, out.imag]) if out.is_complex() else out for out in outputs]
    weights = [torch.randn(x.shape, generator=generator, device="cpu").to(x) for x in outputs]
    terms = [(out * w).sum() for out, w in zip(outputs, weights, strict=True) if out.requires_grad]
    if not terms:
        return [torch.zeros_like(source) for source in sources]
    found = torch.autograd.grad(terms, sources, materialize_grads=True, retain_graph=True)
    return [gradient.to_dense() for gradient in found]
