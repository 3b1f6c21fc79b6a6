"""A collective on a batch would pair one rank's examples with another's, or wait for ever."""

import sys

import pytest
import torch.distributed as dist
import torch.distributed._functional_collectives as traceable
import torch.distributed.nn.functional as differentiable

import matchbox

COLLECTIVES = [
    lambda x: dist.all_reduce(x),
    lambda x: dist.broadcast(x, 0),
    lambda x: differentiable.all_reduce(x),
    lambda x: differentiable.all_gather(x),
    lambda x: traceable.all_reduce(x, "sum", dist.group.WORLD),
]


@pytest.fixture(scope="module", autouse=True)
def group():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.skipif(sys.platform != "linux", reason="names the loopback interface")
@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("decorate", [lambda f: f, matchbox.batch])
@pytest.mark.parametrize("collective", COLLECTIVES)
def test_it_is_refused(make, collective, decorate):
    with pytest.raises(matchbox.BatchError, match=r"do not pair up|directly, in c10d"):
        decorate(collective)(make((3, 2), 4).sum(1))
