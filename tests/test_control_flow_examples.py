import importlib
import sys

import pytest
import torch

from matchbox.testing import assert_matches_loop

# For each example: how many times fewer kernels than the loop it must launch for 64 examples,
# and what shows, from one example's inputs and result, which path it took.
EXAMPLES = {
    "bilstm": (20, lambda inputs, states: states.size(1)),
    "halting": (8, lambda inputs, out: int(out[1] / inputs[0].size(1))),
    "greedy": (20, lambda inputs, out: 2 * inputs[0].size(1) - len(out[0])),
    "beam_search": (8, lambda inputs, out: 2 * inputs[0].size(1) - len(out[0])),
    "crf": (12, lambda inputs, out: tuple(out[1])),
    "experts": (15, lambda inputs, out: tuple(out[1].tolist())),
    "tree": (10, lambda inputs, out: tuple(inputs[1][0, :5].tolist())),
    "solver": (10, lambda inputs, out: inputs[1].size(1) - out[1]),
}


@pytest.fixture
def load(root, monkeypatch):
    monkeypatch.syspath_prepend(root / "examples" / "control_flow")
    dtype, threads = torch.get_default_dtype(), torch.get_num_threads()
    torch.set_num_threads(1)
    torch.set_default_dtype(torch.float64)
    torch.manual_seed(0)
    yield importlib.import_module
    torch.set_default_dtype(dtype)
    torch.set_num_threads(threads)
    for name in [*EXAMPLES, "compare"]:
        sys.modules.pop(name, None)


def test_every_example_is_listed(root):
    names = {path.stem for path in (root / "examples" / "control_flow").glob("*.py")}
    assert names == {*EXAMPLES, "compare"}


@pytest.mark.parametrize("name", EXAMPLES)
def test_diverging_examples_match_the_loop(load, name):
    model, *batches = load(name).build(24)
    assert_matches_loop(model, *batches, strict=True)
    path = EXAMPLES[name][1]
    examples = zip(*(batch.examples() for batch in batches), strict=True)
    with torch.no_grad():
        assert len({path(inputs, model(*inputs)) for inputs in examples}) >= 3


@pytest.mark.parametrize("name", EXAMPLES)
def test_far_fewer_kernels_than_the_loop(load, name):
    with torch.no_grad():
        batched, looped = load("compare").count_kernels(*load(name).build(64))
    assert 0 < batched * EXAMPLES[name][0] <= looped


def test_the_script_reports_both_counts(load, capsys):
    load("compare").main(load("experts").build)
    agreement, kernels = capsys.readouterr().out.splitlines()
    assert agreement.startswith("64 examples agree with the loop")
    assert kernels.endswith("for the batch, 1,152 for the loop.")
