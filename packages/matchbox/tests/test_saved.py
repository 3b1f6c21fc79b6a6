"""What users saved with a release still loads.

The files in `golden/` were written by running this file with commit 1cd5cc2 on the path. Add files
for a new release; never write these again.
"""

import functools
import pickle
from pathlib import Path

import pytest
import torch
from torch import nn

import matchbox
from matchbox import MaskedBatch

GOLDEN = Path(__file__).with_name("golden")


def examples():
    def ramp(*shape):
        return torch.arange(torch.Size(shape).numel()).reshape(1, *shape)

    return {
        "sequences": [ramp(n, 2).float() for n in (3, 0, 1)],
        "images": [ramp(2, h, w).to(torch.bfloat16) for h, w in ((2, 3), (1, 4))],
        "tokens": [ramp(n) for n in (2, 5)],
        "even": [ramp(2) > n for n in (0, 1)],
    }


def layers():
    model = nn.Sequential(nn.Linear(2, 3), nn.Tanh())
    with torch.no_grad():
        model[0].weight.copy_(torch.arange(6.0).view(3, 2) / 10)
        model[0].bias.fill_(-0.5)
    return model


def results(x):
    """One of each kind of value that may differ between examples."""
    words = {"long": x} if x.size(1) > 2 else {}
    words["length"] = x.size(1)
    return [x.size(1), x.unbind(1), x.shape, "long" if x.size(1) > 2 else None, words]


def keep_results(holder, x):
    holder.results = results(x)


def as_text(x, value):
    return str(value)


def equal(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def load_pickle():
    return pickle.loads((GOLDEN / "batches.pickle").read_bytes())


def load_weights_only():
    with torch.serialization.safe_globals([MaskedBatch]):
        return torch.load(GOLDEN / "batches.pt", weights_only=True)


@pytest.mark.parametrize("load", [load_pickle, load_weights_only])
def test_batches(load):
    saved = load()
    assert saved.keys() == examples().keys()
    for name, expected in examples().items():
        equal(saved[name].examples(), expected)
        equal((saved[name] * 2).sum().examples(), [(x * 2).sum() for x in expected])


@pytest.mark.parametrize("name", ["returned", "left on a module"])
def test_values_that_differ_between_examples(name):
    saved = torch.load(GOLDEN / "results.pt", weights_only=False)[name]
    saved = getattr(saved, "results", saved)
    expected = zip(*map(results, examples()["tokens"]), strict=True)
    for value, own in zip(saved, expected, strict=True):
        texts = matchbox.batch(as_text)(load_pickle()["tokens"], value)
        assert texts.examples() == list(map(str, own))


@pytest.mark.parametrize("name", ["module", "method", "partial"])
def test_what_was_decorated_still_is(name):
    saved = torch.load(GOLDEN / "decorated.pt", weights_only=False)[name]
    assert matchbox.batch(saved) is saved and "_mb_" in matchbox.source(saved)
    inputs = examples()["sequences"]
    found = saved(MaskedBatch.fromlist(inputs)).examples()
    torch.testing.assert_close(found, [layers()(x) for x in inputs])


def test_a_decorated_module_branches_for_each_example():
    class Signed(nn.Module):
        def forward(self, x):
            return x if x.sum() > 0 else -x

    saved = torch.load(GOLDEN / "decorated.pt", weights_only=False)["module"]
    inputs = examples()["sequences"]
    found = saved.append(Signed())(MaskedBatch.fromlist(inputs)).examples()
    torch.testing.assert_close(found, [Signed()(layers()(x)) for x in inputs])


if __name__ == "__main__":
    batches = {name: MaskedBatch.fromlist(own) for name, own in examples().items()}
    (GOLDEN / "batches.pickle").write_bytes(pickle.dumps(batches))
    torch.save(batches, GOLDEN / "batches.pt")
    tokens, holder = batches["tokens"], nn.Identity()
    matchbox.batch(keep_results)(holder, tokens)
    kept = {"returned": matchbox.batch(results)(tokens), "left on a module": holder}
    torch.save(kept, GOLDEN / "results.pt")
    decorated = {
        "module": matchbox.batch(layers()),
        "method": matchbox.batch(layers().forward),
        "partial": matchbox.batch(functools.partial(layers().forward)),
    }
    torch.save(decorated, GOLDEN / "decorated.pt")
