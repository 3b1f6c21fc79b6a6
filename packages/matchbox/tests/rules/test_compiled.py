"""The cases under `torch.compile`. `COMPILED=all` in the environment runs all, and not a sample."""

import os
import zlib

import pytest
import torch

import matchbox
from matchbox import MaskedBatch
from matchbox.lowering import sizes
from matchbox.testing import assert_matches_loop
from matchbox.values.number import Number

from .harness import CASES, LENGTHS, NEED_TORCH_2_13, outlined, prepare

EVERY = 1 if os.environ.get("COMPILED") == "all" else 250
# With these, the cases meet each length from 0 to 6 on both sides of their guards.
LONGER = (6, 2, 5, 3, 4), (3, 5, 2, 4, 6)
FAULTS = ("compiling or running it raised", "the compiled graph gave")


def carried(inputs):
    """A graph takes no per-example number, so a length comes as a tensor of that size."""
    names = [name for name, x in inputs.items() if type(x) is Number and x._from_sizes]
    carriers = {
        name: MaskedBatch.fromlist([torch.zeros(1, n) for n in inputs[name].examples()], [True])
        for name in names
        if min(inputs[name].examples()) >= 0 and inputs[name]._kind is int
    }
    return {name: x for name, x in inputs.items() if name not in carriers}, carriers


@pytest.mark.exhaustive
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "case", [case for case in CASES if zlib.crc32(case.code.encode()) % EVERY == 0], ids=str
)
def test_case(make, case, monkeypatch):
    if case.code in NEED_TORCH_2_13 and torch.__version__ < "2.13":
        pytest.skip(NEED_TORCH_2_13[case.code])
    torch.compiler.reset()
    monkeypatch.setitem(LENGTHS, "longer", LONGER)
    if len(case.code) % 2:
        monkeypatch.setitem(sizes._GROUP_COST, "cpu", 0)
    run = case.run

    def written(inputs, carriers, anchor):
        return run({**inputs, **{name: x.size(1) for name, x in carriers.items()}})

    compiled = torch.compile(matchbox.batch(written), backend="eager")

    def either(given):
        return (compiled if isinstance(given[-1], MaskedBatch) else written)(*given)

    for lengths in "longer", "uneven", "equal", *["empty"] * (case.kind == "ANY_LENGTH"):
        (_, inputs, anchor), parameters = prepare(case, make, lengths, "cpu")
        given = *carried(inputs), anchor
        function = outlined(either) if case.kind == "RANDOM" else either
        with matchbox.explain() as report:
            assert_matches_loop(function, given, parameters=parameters)
        assert not [entry for entry in report.uncompiled if entry.reason.startswith(FAULTS)]
