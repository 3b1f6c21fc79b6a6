"""DistributedDataParallel around a model that takes and returns batches, in a group of one."""

import copy
import dataclasses
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import matchbox
from matchbox import MaskedBatch

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="names the loopback interface")


@pytest.fixture(scope="module", autouse=True)
def _group():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@dataclasses.dataclass
class Output:
    y: torch.Tensor


FORMS = {
    "batch": (lambda y: y, lambda out: out),
    "nest": (lambda y: {"y": [y], "n": y.size(1), "ids": y.argmax(2)}, lambda out: out["y"][0]),
    "dataclass": (Output, lambda out: out.y),
    "steps": (lambda y: list(y.unbind(1)), lambda out: torch.stack(out, 1)),
}


class Branching(nn.Module):
    def __init__(self, form):
        super().__init__()
        self.first, self.long, self.short = (nn.Linear(4, 4) for _ in range(3))
        self.form = form

    @matchbox.batch
    def forward(self, x):
        x = self.first(x)
        return self.form(self.long(x) if x.size(1) > 2 else self.short(x))


@pytest.mark.parametrize("decorate", [matchbox.batch, lambda f: f], ids=["@", "bare"])
@pytest.mark.parametrize("form", FORMS)
def test_a_branch_that_no_example_takes_leaves_its_parameters_alone(form, decorate):
    pack, unpack = FORMS[form]
    model = Branching(pack)
    looped = copy.deepcopy(model)
    parallel = DistributedDataParallel(model, find_unused_parameters=True)
    for lengths in [(1, 3, 4), (3, 4), (1, 2), (5, 1)]:
        examples = [torch.randn(1, length, 4) for length in lengths]
        model.zero_grad()
        looped.zero_grad()
        with matchbox.explain(strict=True):
            y = decorate(lambda x: unpack(parallel(x)))(MaskedBatch.fromlist(examples))
        y.square().batch_sum().backward()
        sum(unpack(looped(x)).square().sum() for x in examples).backward()
        for found, expected in zip(model.parameters(), looped.parameters(), strict=True):
            torch.testing.assert_close(found.grad, expected.grad)
