import pytest
import torch

import matchbox
from matchbox import MaskedBatch
from matchbox.testing import assert_matches_loop


class Check:
    """A backend that counts its graphs, and a comparison of compiled code with the plain loop."""

    def __init__(self):
        self.graphs = []

    def backend(self, graph, inputs):
        self.graphs.append(graph)
        return graph.forward

    def compile(self, target, **options):
        return torch.compile(target, **{"backend": self.backend, **options})

    def __call__(self, function, *batches, compiled=None, **options):
        """Each of `batches` is one call's arguments. Returns the reasons for what ran eagerly."""
        if compiled is None:
            compiled = self.compile(matchbox.batch(function))

        def either(*args):
            return (compiled if MaskedBatch in map(type, args) else function)(*args)

        with matchbox.explain() as report:
            for args in batches:
                assert_matches_loop(either, *(args if type(args) is tuple else [args]), **options)
        return {entry.name: entry.reason for entry in report.uncompiled}


@pytest.fixture
def check():
    torch.compiler.reset()
    return Check()
