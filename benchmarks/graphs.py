"""Unmodified torch_geometric layers under matchbox, against that library's own batching.

Every contender starts from a list of graphs, and runs forward and backward. Point clouds are
measured against the loop. Words on the command line pick workloads.
"""

import functools
import sys
from collections.abc import Callable

import numpy as np
import torch
from timing import race, report
from torch import Tensor, nn
from torch_geometric import nn as gnn
from torch_geometric.data import Batch, Data

import matchbox
from matchbox import MaskedBatch

WIDTH, GRAPHS = 64, 256
LAYERS: dict[str, Callable[[], nn.Module]] = {
    "GCN": lambda: gnn.GCNConv(WIDTH, WIDTH),
    "GAT": lambda: gnn.GATConv(WIDTH, WIDTH // 4, heads=4),
    "SAGE": lambda: gnn.SAGEConv(WIDTH, WIDTH),
    "GIN": lambda: gnn.GINConv(gnn.MLP([WIDTH] * 3, norm=None)),
}
Contenders = dict[str, Callable[[], Tensor]]


class Network(nn.Module):
    """Three layers, then the mean and the maximum over each graph's nodes."""

    def __init__(self, layer: Callable[[], nn.Module]) -> None:
        super().__init__()
        self.layers = nn.ModuleList(layer() for _ in range(3))

    def forward(self, x: Tensor, edges: Tensor, owners: Tensor | None = None) -> Tensor:
        for layer in self.layers:
            x = layer(x, edges).relu()
        return gnn.global_mean_pool(x, owners) + gnn.global_max_pool(x, owners)


def make_graphs() -> list[Data]:
    """About the size of molecules, with 4 edges for each node."""
    sizes = np.random.default_rng(0).lognormal(np.log(25), 0.5, GRAPHS).round().astype(int)
    return [Data(torch.randn(n, WIDTH), torch.randint(n, (2, 4 * n))) for n in sizes.tolist()]


def network(name: str) -> tuple[str, Contenders, list[Tensor]]:
    model, graphs = Network(LAYERS[name]), make_graphs()
    embed = matchbox.batch(lambda x, edges: model(x[0], edges[0]))

    def ours() -> Tensor:
        x = MaskedBatch.fromlist([graph.x[None] for graph in graphs])
        return embed(x, MaskedBatch.fromlist([graph.edge_index[None] for graph in graphs])).data

    def theirs() -> Tensor:
        batch = Batch.from_data_list(graphs)
        return model(batch.x, batch.edge_index, batch.batch)

    contenders = {
        "matchbox": ours,
        "loop": lambda: torch.cat([model(graph.x, graph.edge_index) for graph in graphs]),
        "torch_geometric": theirs,
    }
    title = f"3 {name} layers and pooling, width {WIDTH}, {GRAPHS} graphs, median 25 nodes"
    return title, contenders, list(model.parameters())


def chamfer(count: int, least: int, most: int) -> tuple[str, Contenders, list[Tensor]]:
    shift = torch.zeros(3, requires_grad=True)
    sides = [[torch.randn(1, n, 3) for n in torch.randint(least, most, (count,))] for _ in "pq"]

    @matchbox.batch
    def distance(p: Tensor, q: Tensor) -> Tensor:
        distances = torch.cdist(p + shift, q)
        return distances.min(1).values.mean(1) + distances.min(2).values.mean(1)

    contenders = {
        "matchbox": lambda: distance(*map(MaskedBatch.fromlist, sides)).data,
        "loop": lambda: torch.cat(list(map(distance, *sides))),
    }
    return f"Chamfer distance, {count} clouds of {least} to {most} points", contenders, [shift]


WORKLOADS = {
    **{name: functools.partial(network, name) for name in LAYERS},
    "large": functools.partial(chamfer, 16, 200, 800),
    "small": functools.partial(chamfer, 256, 30, 100),
}


def measure(name: str) -> None:
    torch.manual_seed(0)
    title, contenders, parameters = WORKLOADS[name]()

    def step(contender: str) -> list[Tensor]:
        out = contenders[contender]()
        return [out, *torch.autograd.grad(out.square().mean(), parameters)]

    with matchbox.explain(strict=True):
        expected = step("loop")
        for contender in contenders:
            torch.testing.assert_close(step(contender), expected, rtol=1e-3, atol=1e-4)
    seconds = race({own: functools.partial(step, own) for own in contenders}, rounds=11)
    targets = {"torch_geometric": 0.9} if name in LAYERS else {"loop": 1}
    report(title, seconds, "matchbox", targets=targets)


if __name__ == "__main__":
    if not set(sys.argv[1:]) <= WORKLOADS.keys():
        sys.exit(f"Pick workloads from: {' '.join(WORKLOADS)}.")
    for workload in sys.argv[1:] or WORKLOADS:
        measure(workload)
