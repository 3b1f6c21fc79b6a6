"""FSDP2 and SyncBatchNorm on two processes. Run as a script, this file is one of them."""

import copy
import os
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

import matchbox
from matchbox import MaskedBatch

# For each step, each rank's lengths. The ranks differ in their number of examples too.
STEPS = [[(3, 1, 5), (2, 4)], [(4,), (1, 1, 6, 2)], [(2, 2), (5, 3)]]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.attend, self.norm = nn.MultiheadAttention(4, 2, batch_first=True), nn.LayerNorm(4)

    def forward(self, x):
        x = x + self.attend(x, x, x, need_weights=False)[0]
        return self.norm(x)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.blocks = nn.Linear(4, 4), nn.Sequential(Block(), Block())
        self.out = nn.Linear(4, 1)

    @matchbox.batch
    def forward(self, x):
        x = self.first(x)
        x = x.flip(1) if x.size(1) > 2 else x.tanh()
        return self.out(self.blocks(x).cumsum(1))


def sharded_training_is_the_loops(rank):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    looped = Model().double()
    model, mesh = copy.deepcopy(looped), init_device_mesh("cpu", (2,))
    for module in *model.blocks, model:
        fully_shard(module, mesh=mesh)
    optimizers = [torch.optim.SGD(own.parameters(), 0.01) for own in (model, looped)]
    for step in STEPS:
        ranks = [[torch.randn(1, n, 4, dtype=torch.float64) for n in own] for own in step]
        with matchbox.explain() as report:
            y = model(MaskedBatch.fromlist(ranks[rank]))
        assert {entry.op for entry in report.fallbacks} <= {"_base"}  # FSDP asks only to warn.
        assert_close(y.examples(), [looped(x) for x in ranks[rank]])
        (2 * y.square().batch_sum()).backward()  # FSDP takes the mean over the ranks.
        sum(looped(x).square().sum() for own in ranks for x in own).backward()
        for found, expected in zip(model.parameters(), looped.parameters(), strict=True):
            assert_close(found.grad.full_tensor(), expected.grad)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


def give_sync_batch_norm_kernels_for_the_cpu():
    """PyTorch has them for accelerators only. Its module and its collectives stay its own."""

    def over(x):
        return [0, *range(2, x.dim())]

    def on(x, channels):
        return channels.view(-1, *[1] * (x.dim() - 2))

    def stats(x, eps):
        return x.mean(over(x)), (x.var(over(x), correction=0) + eps).rsqrt()

    def gather(x, means, scales, running_mean, running_var, momentum, eps, counts):
        shares = counts / counts.sum()
        mean = shares @ means
        variance = shares @ (scales**-2 - eps + (means - mean) ** 2)
        running_mean.lerp_(mean, momentum)
        running_var.lerp_(variance * counts.sum() / (counts.sum() - 1), momentum)
        return mean, (variance + eps).rsqrt()

    def normalise(x, weight, bias, mean, scale, eps):
        return (x - on(x, mean)) * on(x, scale * weight) + on(x, bias)

    def reduce(grad, x, mean, scale, *_):
        total, product = grad.sum(over(x)), (grad * (x - on(x, mean))).sum(over(x))
        return total, product, product * scale, total.clone()

    def backward(grad, x, mean, scale, weight, total, product, counts):
        shift = on(x, total) + (x - on(x, mean)) * on(x, scale**2 * product)
        return (grad - shift / counts.sum()) * on(x, scale * weight)

    torch.batch_norm_stats, torch.batch_norm_gather_stats_with_counts = stats, gather
    torch.batch_norm_elemt = normalise
    torch.batch_norm_backward_reduce, torch.batch_norm_backward_elemt = reduce, backward
    torch._C._get_privateuse1_backend_name = lambda: "cpu"


def sync_batch_norm_pools_the_real_positions_of_all_ranks(rank):
    plain = nn.Sequential(nn.Conv1d(4, 3, 1), nn.BatchNorm1d(3)).double()
    synced = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(plain))
    with pytest.raises(ValueError, match="to be on GPU"):
        synced(MaskedBatch.fromlist([torch.ones(1, 4, 2, dtype=torch.float64)]))
    give_sync_batch_norm_kernels_for_the_cpu()
    for step, call in zip(STEPS, (synced, matchbox.batch(synced.forward), synced), strict=True):
        ranks = [[torch.randn(1, 4, n, dtype=torch.float64) for n in own] for own in step]
        with matchbox.explain(strict=True):
            y = call(MaskedBatch.fromlist(ranks[rank]))
        whole = plain(torch.cat([*ranks[0], *ranks[1]], 2))
        assert_close(torch.cat(y.examples(), 2), whole.split([sum(own) for own in step], 2)[rank])
        found = torch.autograd.grad(y.sin().batch_sum(), list(synced.parameters()))
        for grad in found:
            dist.all_reduce(grad)
        assert_close(found, torch.autograd.grad(whole.sin().sum(), list(plain.parameters())))
        assert_close(synced[1].running_var, plain[1].running_var)

    @matchbox.batch
    def own_gradients(x):
        return torch.autograd.grad(synced(x).sin().sum(), list(synced.parameters()))

    # Even for one example, which is pooled with those of the other rank.
    for examples in (ranks[rank], ranks[rank][:1]):
        with pytest.raises(matchbox.BatchError, match="pools all examples"):
            own_gradients(MaskedBatch.fromlist(examples))
    synced.eval()
    matchbox.testing.assert_matches_loop(own_gradients, MaskedBatch.fromlist(ranks[rank]))
    matchbox.testing.assert_matches_loop(synced, MaskedBatch.fromlist(ranks[1]), strict=True)


@pytest.mark.skipif(sys.platform != "linux", reason="names the loopback interface")
def test_fsdp_and_sync_batch_norm(tmp_path):
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, __file__, (tmp_path / "store").as_uri()]
    ranks = [subprocess.Popen([*command, str(rank)], env=env) for rank in range(2)]
    try:
        assert [rank.wait() for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()


if __name__ == "__main__":
    dist.init_process_group("gloo", sys.argv[1], rank=int(sys.argv[2]), world_size=2)
    torch.manual_seed(0)
    sharded_training_is_the_loops(dist.get_rank())
    sync_batch_norm_pools_the_real_positions_of_all_ranks(dist.get_rank())
    dist.destroy_process_group()
