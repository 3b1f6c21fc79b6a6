"""The rules, tested as data. Each file of `cases/` lists expressions, parted by `;` or newline.

A file may define these strings of cases:

    ANY_LENGTH      batched, and equal to the loop in values and gradients
    NOT_EMPTY       the same, for examples that have at least one position
    READS_VALUES    as NOT_EMPTY, but the host must wait for the device, as for `x[x > 0]`
    RANDOM          batched, with the loop's shapes and dtypes
    NO_RULE         equal to the loop, by any means

An expression sees the file's globals, `torch`, `F`, the lengths `t` and `s`, the `INPUTS` below
and the file's own `INPUTS`, which may be batches, tensors or modules.
"""

import contextlib
import runpy
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F

import matchbox
from matchbox import MaskedBatch
from matchbox.dispatch import arithmetic
from matchbox.rules.table import RULES, op_name
from matchbox.testing import assert_matches_loop
from matchbox.tracking import strides
from matchbox.values.base import leaves, unpack

LENGTHS = {
    "uneven": ((3, 1, 6, 2), (2, 4, 1, 5)),
    "equal": ((3, 3, 3), (3, 3, 3)),
    "ones": ((1, 1), (1, 2)),
    "single": ((5,), (2,)),
    "empty": ((0, 4, 2, 0), (3, 0, 2, 0)),
}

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


class Case(NamedTuple):
    family: str
    kind: str
    code: str
    names: dict

    def __str__(self):
        return f"{self.family}: {self.code}"


def read_cases():
    for path in sorted((Path(__file__).parent / "cases").glob("*.py")):
        names = {"torch": torch, "F": F, **runpy.run_path(str(path))}
        for kind in ("ANY_LENGTH", "NOT_EMPTY", "READS_VALUES", "RANDOM", "NO_RULE"):
            for code in names.get(kind, "").replace("\n", ";").split(";"):
                if code.strip():
                    yield Case(path.stem, kind, code.strip(), names)


CASES = list(read_cases())
# Here the loop itself is at fault in torch 2.11.
NEED_TORCH_2_13 = {
    "m[0].trace()": "a tall matrix gets a wrong gradient",
    "sdpa(grid, grid, grid)": "zero heads crash the process",
}


@matchbox.batch
def evaluate(expression, inputs, anchor):
    return expression(inputs)


@matchbox.batch
def evaluate_for_some(expression, inputs, anchor):
    return expression(inputs) if anchor.size(1) != 3 else None


def prepare(case, make, lengths, device, dtype=torch.float64):
    """The arguments of `evaluate`, and the plain tensors among them that have a gradient."""
    code = compile(case.code, "<case>", "eval")
    builders = INPUTS | case.names.get("INPUTS", {})
    inputs, parameters = {}, []
    for name in filter(builders.__contains__, names_in(code)):
        value = builders[name](make, *LENGTHS[lengths])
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
        return eval(code, case.names | own)

    # The anchor makes a batched call of a case that has no batch of its own.
    return (expression, inputs, make(LENGTHS[lengths][0])), parameters


def names_in(code):
    nested = [name for c in code.co_consts if hasattr(c, "co_names") for name in names_in(c)]
    return dict.fromkeys([*code.co_names, *nested])


def outline(result):
    """What is left to compare when values are random or absent."""
    if isinstance(result, torch.Tensor):
        return torch.zeros(result.shape, dtype=result.dtype, device="cpu")
    return [outline(item) for item in result] if isinstance(result, (tuple, list)) else result


def outlined(expression):
    return lambda inputs: outline(expression(inputs))


@pytest.mark.exhaustive
@pytest.mark.parametrize("case", CASES, ids=str)
def test_case(make, case, device):
    if case.code in NEED_TORCH_2_13 and torch.__version__ < "2.13":
        pytest.skip(NEED_TORCH_2_13[case.code])
    runs = [(evaluate, name) for name in LENGTHS if name != "empty" or case.kind == "ANY_LENGTH"]
    for function, lengths in [*runs, (evaluate_for_some, "uneven")]:
        (expression, *rest), parameters = prepare(case, make, lengths, device)
        expression = outlined(expression) if case.kind == "RANDOM" else expression
        strict = case.kind != "NO_RULE"
        try:
            with contextlib.nullcontext() if device == "cpu" else torch.device(device):
                assert_matches_loop(
                    function, expression, *rest, parameters=parameters, strict=strict
                )
        except Exception as error:
            error.add_note(f"In {function.__name__}, with the lengths {LENGTHS[lengths]}.")
            raise


@pytest.mark.exhaustive
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("family", sorted({case.family for case in CASES}))
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_autocast_gives_the_loops_dtypes(make, family, dtype, device):
    wrong = []
    for case in CASES:
        if case.family != family or case.kind == "NO_RULE":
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


def order(x):
    return [step for step, size in zip(x.stride(), x.shape, strict=True) if size > 1 and x.numel()]


@pytest.mark.exhaustive
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("family", sorted({case.family for case in CASES}))
@pytest.mark.parametrize("moved", [False, True])
def test_every_rule_knows_the_loops_strides_or_says_so(make, family, moved):
    def arranged(x):
        wanted = moved and isinstance(x, torch.Tensor) and x.dim() > 1
        return x.movedim(1, -1).contiguous().movedim(-1, 1) if wanted else x

    for case in [case for case in CASES if case.family == family]:
        (expression, inputs, anchor), _ = prepare(case, make, "uneven", "cpu")

        def run(inputs, expression=expression):
            return expression({name: arranged(x) for name, x in inputs.items()})

        try:
            looped = [list(leaves(run(own))) for own in unpack(inputs, anchor._lanes)]
        except RuntimeError:
            continue  # `view` needs the strides that it was written for.
        for x, *wanted in zip(leaves(evaluate(run, inputs, anchor)), *looped, strict=False):
            if type(x) is MaskedBatch:
                for found, example in zip(strides.ask(order, [x], x._lanes), wanted, strict=True):
                    assert found in (None, order(example)), case


@pytest.mark.parametrize("family", sorted({case.family for case in CASES}))
def test_rules_never_wait_for_the_device(make, family):
    """A meta tensor has no values, so whatever would make a GPU synchronise raises."""
    for case in CASES:
        if case.family == family and case.kind in ("ANY_LENGTH", "NOT_EMPTY", "RANDOM"):
            args, _ = prepare(case, make, "uneven", "meta")
            try:
                with matchbox.explain(strict=True), torch.device("meta"):
                    evaluate(*args)
            except Exception as error:
                error.add_note(f"In {case}.")
                raise


def test_every_rule_has_a_case(make, monkeypatch):
    # PyTorch hands most operators over under the name of their method.
    untested = {name for name in map(op_name, RULES) if not name.startswith("__")}
    untested.remove("cuda")  # It shares the rule of `cpu`.

    def watched(op, rule):
        def run(*args, **kwargs):
            result = rule(*args, **kwargs)
            if result is not NotImplemented:
                untested.discard(op_name(op))
            return result

        return run

    monkeypatch.setattr(arithmetic, "run", lambda *_: None)
    for op, rule in list(RULES.items()):
        monkeypatch.setitem(RULES, op, watched(op, rule))
    for case in CASES:
        if case.kind != "NO_RULE":
            evaluate(*prepare(case, make, "uneven", "cpu")[0])
    assert not untested, " ".join(sorted(untested))
