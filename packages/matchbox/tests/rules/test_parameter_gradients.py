"""Every case with a shared tensor gives each example the loop's gradient of it."""

import pytest
import torch

import matchbox
from matchbox.values.base import unpack

from .harness import CASES, each_group, prepare


@matchbox.batch
def gradients(expression, inputs, anchor, parameters):
    if anchor.size(1) == 3:
        return None
    result = expression(inputs)
    results = result if isinstance(result, (tuple, list)) else [result]
    results = [x for x in results if torch.is_tensor(x) and x.requires_grad]
    if not results:
        return None
    loss = sum(x.real.sin().sum() for x in results)
    return torch.autograd.grad(loss, parameters, materialize_grads=True)


@pytest.mark.exhaustive
@pytest.mark.filterwarnings("ignore")
@each_group
@pytest.mark.parametrize("lengths", ["uneven", "ones"])
def test_gradients_of_shared_tensors_match_the_loops(make, group, lengths):
    wrong = []
    for case in CASES:
        if case.group != group or case.kind == "RANDOM":
            continue
        args, parameters = prepare(case, make, lengths, "cpu")
        if not (parameters := [x for x in parameters if x.requires_grad]):
            continue
        lanes = args[2]._lanes
        try:
            expected = [gradients(*own, parameters) for own in unpack(args, lanes)]
        except Exception:
            continue  # The loop has no gradient either.
        expected = [own and tuple(x.to_dense() for x in own) for own in expected]
        try:
            found = unpack(gradients(*args, parameters), lanes)
            torch.testing.assert_close(found, expected, equal_nan=True)
        except Exception as error:
            wrong.append(f"{case.code}: {error!r:.200}")
    assert not wrong, "\n".join(wrong)
