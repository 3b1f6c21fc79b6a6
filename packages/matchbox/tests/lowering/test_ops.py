"""What models do along a length becomes one graph, for all lengths and batch sizes."""

import pytest
import torch
import torch.nn.functional as F

import matchbox
from matchbox.lowering import sizes

sdpa = F.scaled_dot_product_attention
TABLE = torch.randn(12, 12, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


def heads(x, count=2):
    return x.view(1, x.size(1), count, -1).transpose(1, 2)


def pooling(x, z):
    weights = x.sum(2, keepdim=True).softmax(1)
    return x.mean(1), x.max(1), x[:, -1], (x * weights).sum(1), x.std(1), x.sum() / z.size(1)


def moving(x, z):
    joined = torch.cat([TABLE[None, :1, :4], x, z], 1)
    return joined.flip(1), F.pad(x, (0, 0, 1, 0))[:, :-1] + TABLE[: x.size(1), :4], x[:, :9].sum(1)


def losses(x, z):
    labels = x.detach().argmax(2)
    smooth = F.cross_entropy(x.mT, labels, TABLE[0, :4].abs(), ignore_index=1, label_smoothing=0.1)
    return smooth.nan_to_num(), F.mse_loss(x, x.cos()), F.cross_entropy(z[:, 0], labels[:, 0])


def attention(x, z):
    fewer = heads(z[..., :2], 1)
    biased = sdpa(heads(x), fewer, fewer, TABLE[: x.size(1), : z.size(1)], enable_gqa=True)
    return biased, sdpa(x, x, x, is_causal=True)


def by_hand(x, z):
    scores = x @ x.mT / x.size(1) ** 0.5
    scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -torch.inf)
    return scores.softmax(-1) @ x, (x @ z.mT).log_softmax(1), x.mT @ x


def in_place(x, z):
    y = x * 2
    y += x
    with torch.no_grad():
        scale = y.abs().amax()
    return F.relu(y, inplace=True) / scale


@pytest.mark.parametrize("function", [pooling, moving, losses, attention, by_hand, in_place])
def test_one_graph_serves_all_sizes(make, check, function, monkeypatch):
    monkeypatch.setitem(sizes._GROUP_COST, "cpu", 0)
    monkeypatch.setattr(sizes, "_MOST_GROUPS", 2 if function is attention else 1)
    lengths = [
        ((3, 9, 2, 4, 8, 3, 5), (4, 2, 6, 3, 9, 2, 5)),
        ((7, 2), (2, 8)),
        ((5, 5, 5), (5, 5, 5)),
        ((4,), (3,)),
    ]
    assert not check(function, *[(make(t, 4), make(s, 4)) for t, s in lengths])
    assert len(check.graphs) == 1


def test_pytorchs_encoder_in_inference(make, check):
    layer = torch.nn.TransformerEncoderLayer(4, 2, 4, batch_first=True, dtype=torch.float64)
    encoder, x = torch.nn.TransformerEncoder(layer, 1).eval(), make((3, 5), 4)

    def padded(x):
        return encoder(x, src_key_padding_mask=torch.arange(x.size(1))[None] > 1)

    with torch.no_grad():
        assert not check(lambda x: encoder(x).view(x.size()), x)
        with pytest.raises(matchbox.BatchError, match="writes zeros"):  # As it does uncompiled.
            check(padded, x)


def test_an_op_without_a_compiled_form_runs_between_graphs(make, check):
    def function(x):
        y = x.sin().cumsum(1).cos()
        y[:, 0] = 1
        return y.tanh() + x.cumsum(1)

    assert check(function, make((3, 5, 2), 4), make((6, 2), 4)).keys() == {"cumsum", "setitem"}
    assert len(check.graphs) == 3


def test_each_example_has_its_own_draws(make, check):
    def function(x):
        ones = torch.ones(1, x.size(1), 32)
        return (
            F.dropout(ones),
            F.dropout(torch.ones(64)),
            torch.rand(4),
            sdpa(ones, ones, ones, None, 0.5),
        )

    compiled = check.compile(matchbox.batch(function))
    for out in compiled(make((9, 9, 9, 5), 4)):
        a, b, c, _ = out.examples()
        assert not a.equal(b) and not b.equal(c)
    assert len(check.graphs) == 1


def test_a_bad_index_raises_and_reaches_no_neighbour(make, check):
    compiled = check.compile(matchbox.batch(lambda x, i: x[:, i[0]] * 2))
    x = make((3, 6), 4)
    for index, fits in (2, True), (3, False), (-4, False), (-3, True):
        i = matchbox.MaskedBatch.fromlist(torch.full((2, 1, 1), index))
        if fits:
            assert not check(lambda x, i: x[:, i[0]] * 2, (x, i), compiled=compiled)
        else:
            with pytest.raises(IndexError, match="size 3"):
                compiled(x, i)


def test_attention_leaves_inf_to_the_rule(make, check):
    x = make((3, 6, 4), 4)
    x._rows[2, 0, 1] = torch.inf
    with torch.no_grad():
        found = check(lambda x: sdpa(x.tanh(), x.tanh(), x), x)
    assert found == {"<lambda>": "attention met inf or NaN"}


def test_autocast_and_inference_mode(make, check):
    layer = torch.nn.Linear(4, 4)

    def function(x):
        with torch.autocast("cpu", enabled=False):
            exact = layer(x)
        return layer(x).mean(1) / x.size(1), exact

    with torch.autocast("cpu"), torch.inference_mode():
        assert not check(function, make((3, 5), 4, dtype=torch.float32), atol=0.02, rtol=0.02)
