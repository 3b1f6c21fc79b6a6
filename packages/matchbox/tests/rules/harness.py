"""Reads the cases of the rules, and runs them. Each family's folder has them in `cases*.py`.

A case is a lambda, such as `lambda x, t: x.view(t, 4)`. Its parameters name its inputs, from
`INPUTS` below or from the file's own `INPUTS`. A file may define these lists of cases:

    ANY_LENGTH      batched, and equal to the loop in values and gradients
    NOT_EMPTY       the same, for examples that have at least one position
    READS_VALUES    as NOT_EMPTY, but the host must wait for the device, as for `x[x > 0]`
    RANDOM          batched, with the loop's shapes and dtypes
    NO_RULE         equal to the loop, by any means

The lists are under `# fmt: off`, so that short cases can share a line.
"""

import ast
import collections
import functools
import importlib
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

import matchbox
from matchbox import MaskedBatch
from matchbox.testing import assert_matches_loop
from matchbox.values.base import unpack

KINDS = ("ANY_LENGTH", "NOT_EMPTY", "READS_VALUES", "RANDOM", "NO_RULE")

# Two lengths for each example, `t` and `s`.
LENGTHS = {
    "uneven": ((3, 1, 6, 2), (2, 4, 1, 5)),
    "equal": ((3, 3, 3), (3, 3, 3)),
    "ones": ((1, 1), (1, 2)),
    "single": ((5,), (2,)),
    "empty": ((0, 4, 2, 0), (3, 0, 2, 0)),
}

# An input may be a batch, a per-example number, a plain tensor or a module.
INPUTS = {
    "x": lambda make, t, s: make(t, 4),
    "y": lambda make, t, s: make(t, 4),
    "z": lambda make, t, s: make(s, 4),
    "m": lambda make, t, s: make(t, s),
    "ids": lambda make, t, s: make(t, high=4),
    "v": lambda make, t, s: MaskedBatch.fromlist(torch.randn(len(t), 1, 4).double()),
    "w": lambda make, t, s: torch.randn(4, 4).double(),
    "table": lambda make, t, s: torch.randn(12, 4).double(),
    "t": lambda make, t, s: make(t).size(1),
    "s": lambda make, t, s: make(s).size(1),
}

# Here the loop itself is at fault in torch 2.11.
NEED_TORCH_2_13 = {
    "m[0].trace()": "a tall matrix gets a wrong gradient",
    "sdpa(grid, grid, grid)": "zero heads crash the process",
}

# On a GPU these fall back, since the kernels for a batch choose other signs.
RULE_ON_CPU_ONLY = ("linalg.eigh(", "linalg.qr(", "linalg.svd(")


class Expression(NamedTuple):
    """What a lambda stands for. A file that generates cases lists these instead."""

    code: str  # The test's id.
    names: tuple[str, ...]
    run: Callable  # It takes a dict that has those inputs.

    @classmethod
    def of(cls, function):
        names = tuple(inspect.signature(function).parameters)
        return cls(_body(function), names, lambda inputs: function(*map(inputs.get, names)))


class Case(NamedTuple):
    group: str  # Its file, as "index" or "nn.losses".
    kind: str
    builders: dict
    code: str
    names: tuple[str, ...]
    run: Callable

    def __str__(self):
        return f"{self.group}: {self.code}"


@functools.cache
def _lambdas_by_line(path):
    found = collections.defaultdict(list)
    for node in ast.walk(ast.parse(Path(path).read_text("utf-8"))):
        if isinstance(node, ast.Lambda):
            found[node.lineno].append(node.body)
    return found


def _body(function):
    """The text of a lambda's body. Where its instructions lie tells it from its neighbours."""
    code = function.__code__
    starts = [(line, column) for line, _, column, end in code.co_positions() if end]
    for body in _lambdas_by_line(code.co_filename)[code.co_firstlineno]:
        first, last = (body.lineno, body.col_offset), (body.end_lineno, body.end_col_offset)
        if any(first <= start < last for start in starts):
            return ast.unparse(body)
    raise TypeError(f"{function} is not a lambda.")


def _read_cases():
    for path in sorted(Path(__file__).parent.glob("*/cases*.py")):
        family = path.parent.name
        names = vars(importlib.import_module(f".{family}.{path.stem}", __package__))
        group = family + path.stem.removeprefix("cases").replace("_", ".", 1)
        for kind in KINDS:
            for entry in names.get(kind, ()):
                expression = entry if isinstance(entry, Expression) else Expression.of(entry)
                yield Case(group, kind, INPUTS | names.get("INPUTS", {}), *expression)


@matchbox.batch
def evaluate(expression, inputs, anchor):
    return expression(inputs)


@matchbox.batch
def evaluate_for_some(expression, inputs, anchor):
    return expression(inputs) if anchor.size(1) != 3 else None


def prepare(case, make, lengths, device, dtype=torch.float64):
    """The arguments of `evaluate`, and the plain tensors among them that have a gradient."""
    inputs, parameters = {}, []
    for name in case.names:
        value = case.builders[name](make, *LENGTHS[lengths])
        if isinstance(value, torch.nn.Module):
            value.to(device, dtype)
            parameters += value.parameters()
        elif isinstance(value, MaskedBatch):
            value = value.to(device, dtype if value.dtype == torch.float64 else value.dtype)
        elif type(value) is torch.Tensor:
            value = value.to(device, dtype if value.dtype == torch.float64 else value.dtype)
            value.requires_grad_(value.is_floating_point())
            parameters.append(value)
        inputs[name] = value

    def expression(own):
        # `batch` does not rewrite what `eval` calls, so each op reaches its rule as it is written.
        return eval("run(own)", {"run": case.run, "own": own})

    # The anchor makes a batched call of a case that has no batch of its own.
    return (expression, inputs, make(LENGTHS[lengths][0])), parameters


def _outline(result):
    if isinstance(result, torch.Tensor):
        return torch.zeros(result.shape, dtype=result.dtype, device="cpu")
    return [_outline(item) for item in result] if isinstance(result, (tuple, list)) else result


def outlined(expression):
    """The expression with zeros for its values, which leaves shapes and dtypes to compare."""
    return lambda inputs: _outline(expression(inputs))


def assert_autocast_matches_loop(make, group, dtype, device):
    wrong = []
    for case in CASES:
        if case.group != group or case.kind == "NO_RULE":
            continue
        (expression, inputs, anchor), _ = prepare(case, make, "uneven", device, dtype)
        with torch.autocast(device, torch.bfloat16), torch.device(device), torch.no_grad():
            try:
                expression(unpack(inputs, anchor._lanes)[0])
            except (RuntimeError, TypeError):
                continue  # PyTorch has no kernel for this dtype.
            try:
                assert_matches_loop(evaluate, outlined(expression), inputs, anchor)
            except AssertionError as error:
                wrong.append(f"{case.code}: {error}")
    assert not wrong, "\n".join(wrong)


CASES = list(_read_cases())
each_group = pytest.mark.parametrize("group", sorted({case.group for case in CASES}))
