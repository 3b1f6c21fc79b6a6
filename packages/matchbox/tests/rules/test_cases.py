"""Every case against the loop. `harness.py` says how to write one. `-k nn.losses` picks a file."""

import contextlib

import pytest
import torch

import matchbox
from matchbox import MaskedBatch
from matchbox.dispatch import plans
from matchbox.rules.table import COMPOSITES, RULES, op_name
from matchbox.testing import assert_matches_loop
from matchbox.tracking import strides
from matchbox.values.base import leaves, unpack

from . import harness
from .harness import CASES, LENGTHS, NEED_TORCH_2_13, each_group, evaluate, outlined, prepare


@pytest.mark.parametrize("case", CASES, ids=str)
def test_case(make, case, device):
    if case.code in NEED_TORCH_2_13 and torch.__version__ < "2.13":
        pytest.skip(NEED_TORCH_2_13[case.code])
    runs = [(evaluate, name) for name in LENGTHS if name != "empty" or case.kind == "ANY_LENGTH"]
    for function, lengths in [*runs, (harness.evaluate_for_some, "uneven")]:
        (expression, *rest), parameters = prepare(case, make, lengths, device)
        expression = outlined(expression) if case.kind == "RANDOM" else expression
        declines = device != "cpu" and case.code.startswith(harness.RULE_ON_CPU_ONLY)
        strict = case.kind != "NO_RULE" and not declines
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
@each_group
def test_rules_do_without_plans(make, group, monkeypatch):
    """A plan takes the usual calls of many ops, but their rules still serve other rules."""
    run, planned = plans.run, []

    def declining(*call):
        planned.append(run(*call) is not None)

    monkeypatch.setattr(plans, "run", declining)
    for case in CASES:
        if case.group == group and case.kind in ("ANY_LENGTH", "NOT_EMPTY", "READS_VALUES"):
            args, parameters = prepare(case, make, "uneven", "cpu")
            planned.clear()
            evaluate(*args)
            if any(planned) and case.code not in NEED_TORCH_2_13:
                assert_matches_loop(evaluate, *args, parameters=parameters, strict=True)


@pytest.mark.exhaustive
@pytest.mark.filterwarnings("ignore")
@each_group
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_autocast_gives_the_loops_dtypes(make, group, dtype, device):
    harness.assert_autocast_matches_loop(make, group, dtype, device)


def order(x):
    return [step for step, size in zip(x.stride(), x.shape, strict=True) if size > 1 and x.numel()]


@pytest.mark.exhaustive
@pytest.mark.filterwarnings("ignore")
@each_group
@pytest.mark.parametrize("moved", [False, True])
def test_every_rule_knows_the_loops_strides_or_says_so(make, group, moved):
    def arranged(x):
        wanted = moved and isinstance(x, torch.Tensor) and x.dim() > 1
        return x.movedim(1, -1).contiguous().movedim(-1, 1) if wanted else x

    for case in [case for case in CASES if case.group == group]:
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


@each_group
def test_rules_never_wait_for_the_device(make, group):
    """A meta tensor has no values, so whatever would make a GPU synchronise raises."""
    if group == "spatial.fourier" and torch.__version__ < "2.13":
        pytest.skip("the meta kernels of the FFTs fail")
    for case in CASES:
        if case.group == group and case.kind in ("ANY_LENGTH", "NOT_EMPTY", "RANDOM"):
            args, _ = prepare(case, make, "uneven", "meta")
            try:
                with matchbox.explain(strict=True), torch.device("meta"):
                    evaluate(*args)
            except Exception as error:
                error.add_note(f"In {case}.")
                raise


def test_every_rule_has_a_case(make, monkeypatch):
    def sentinel():
        """An op with a rule and no case, which shows that such an op is found."""

    monkeypatch.setitem(RULES, sentinel, sentinel)
    # PyTorch hands most operators over under the name of their method.
    untested = {name for name in map(op_name, RULES | COMPOSITES) if not name.startswith("__")}
    untested.remove("cuda")  # It shares the rule of `cpu`.

    def watched(op, rule):
        def run(*args, **kwargs):
            result = rule(*args, **kwargs)
            if result is not NotImplemented:
                untested.discard(op_name(op))
            return result

        return run

    monkeypatch.setattr(plans, "run", lambda *_: None)
    for table in (RULES, COMPOSITES):
        for op, rule in list(table.items()):
            monkeypatch.setitem(table, op, watched(op, rule))
    for case in CASES:
        if case.kind != "NO_RULE":
            evaluate(*prepare(case, make, "uneven", "cpu")[0])
    assert untested == {"sentinel"}
