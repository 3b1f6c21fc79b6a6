"""Unmodified torch_geometric layers, given one graph at a time."""

import pytest
import torch

import matchbox
from matchbox.rules.index import positions
from matchbox.rules.table import RULES, named
from matchbox.testing import assert_matches_loop

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
NODES, EDGES = (3, 7, 2, 5), (4, 20, 0, 9)


@pytest.fixture(autouse=True)
def _as_if_edges_were_many(monkeypatch):
    monkeypatch.setattr(positions, "_MANY", 1)


@pytest.fixture
def graphs(make):
    edges = [torch.randint(n, (1, 2, count)) for n, count in zip(NODES, EDGES, strict=True)]
    return make(NODES, 4), matchbox.MaskedBatch.fromlist(edges)


@pytest.mark.parametrize("name", ["GCNConv", "GATConv", "SAGEConv"])
def test_layers_and_pooling(graphs, name):
    gnn = pytest.importorskip("torch_geometric.nn")
    layer, pool = getattr(gnn, name)(4, 4).double(), gnn.TopKPooling(4).double()

    @matchbox.batch
    def embed(x, edges):
        x = layer(layer(x[0], edges[0]).tanh(), edges[0])
        x, _, _, owners, *_ = pool(x, edges[0])
        return gnn.global_mean_pool(x, owners) + gnn.global_max_pool(x, None)

    assert_matches_loop(embed, *graphs, parameters=layer.parameters(), strict=True)


def test_edges_that_change_between_layers(graphs):
    @matchbox.batch
    def spread(x, edges):
        x, edges = x[0].detach(), edges[0]
        for step in range(3):
            x = x.index_add(0, edges[1], x[edges[0]])
            if step:
                edges[0] = (edges[0] + 1) % x.size(0)
        return x

    assert_matches_loop(spread, *graphs, strict=True)


def test_rules_are_for_the_functions_that_it_has_replaced(x):
    """Matchbox may be imported after it, too."""
    pytest.importorskip("torch_geometric")
    for name in ("select", "index_select"):
        assert all(op in RULES for op in named(name))
    pick = matchbox.batch(
        lambda x: torch.index_select(torch.select(x, 0, 0), 0, x.new_zeros(2).long())
    )
    assert_matches_loop(pick, x, strict=True)
