"""Gathers and sums along many edges, which take a route of their own in float32."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import matchbox
from matchbox.testing import assert_matches_loop

NODES, EDGES = (30, 7, 2, 255), (400, 200, 0, 600)


def by_scatter(x, source, target):
    messages = x.index_select(0, source).view(-1, 2, 8).sin()
    index = target.view(-1, 1, 1).expand_as(messages)
    return x.new_zeros(x.size(0), 2, 8).scatter_add_(0, index, messages).flatten(1)


def by_index(x, source, target):
    return x.index_add(0, target, x[source - x.size(0)].cos())


def by_maximum(x, source, target):
    messages, index = x[source].detach(), target[:, None].expand(-1, 16)
    holed = messages.masked_fill(messages > 2, torch.nan)
    with_self = x.detach().scatter_reduce(
        0, index, messages.masked_fill(messages < 0, -torch.inf), "amax"
    )
    without = x.detach().scatter_reduce(0, index, messages - 9, reduce="amax", include_self=False)
    trained = x.scatter_reduce(0, index, x[source], "amax")
    return with_self + without + trained + x.detach().scatter_reduce(0, index, holed, "amax")


def after_a_write(x, source, target):
    out = by_index(x, source, target).clone()
    picked = out[source]
    picked += 1
    return out.index_add_(0, source, picked)


def unused_for_some(x, source, target):
    root = by_scatter(x * (x.size(0) % 2), source, target).abs().add(x.size(0) % 2).sqrt()
    return root if x.size(0) % 2 else x


def checkpointed(x, source, target):
    return checkpoint(by_scatter, x, source, target, use_reentrant=False)


def second_derivative(x, source, target):
    x = x.detach().requires_grad_()
    (slope,) = torch.autograd.grad(by_index(x, source, target).sin().sum(), x, create_graph=True)
    return torch.autograd.grad(slope.sum(), x)[0] / 100


LAYERS = [
    by_scatter,
    by_index,
    by_maximum,
    after_a_write,
    unused_for_some,
    checkpointed,
]


@pytest.mark.parametrize("layer", [*LAYERS, second_derivative])
def test_matches_the_loop(make, layer):
    @matchbox.batch
    def model(x, edges):
        x, (source, target) = x[0], edges[0]
        return layer(x, source, target) + layer(-x, target, source)

    edges = [torch.randint(n, (1, 2, count)) for n, count in zip(NODES, EDGES, strict=True)]
    x, edges = make(NODES, 16, dtype=torch.float32), matchbox.MaskedBatch.fromlist(edges)
    with torch.profiler.profile() as profile:
        assert_matches_loop(model, x, edges, rtol=1e-3, atol=1e-3)
    assert "aten::embedding_bag" in {event.key for event in profile.key_averages()}
