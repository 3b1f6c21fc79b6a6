"""The way past PyTorch's parser and the router must change neither results nor errors."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import matchbox
from matchbox.dispatch import direct, router
from matchbox.rules.table import RULES
from matchbox.testing import assert_matches_loop


def test_each_op_has_a_rule_and_no_route_of_its_own():
    assert RULES.keys() >= direct.OPS
    assert direct.OPS.isdisjoint(router._ROUTES)


@pytest.mark.parametrize(
    ("good", "bad"),
    [
        (lambda x: x.transpose(1, 2), lambda x: x.transpose(True, 2)),
        (lambda x: x.view(1, -1, 2, 2), lambda x: x.view((1, -1), 2, 2)),
        (lambda x: x.sum(2, keepdim=True), lambda x: x.sum(2, keepdim=1)),
        (lambda x: x.softmax(2), lambda x: x.softmax(2, _stacklevel=3)),
    ],
)
def test_a_call_that_the_parser_rejects_still_raises(x, good, bad):
    for _ in range(2):
        assert_matches_loop(matchbox.batch(good), x, strict=True)
        with pytest.raises(TypeError):
            matchbox.batch(bad)(x)


def test_layers_call_a_function_that_a_library_has_replaced(x, monkeypatch):
    layers = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.Dropout(0.5)).double().eval()
    run = matchbox.batch(lambda x: layers(x))
    assert_matches_loop(run, x, parameters=layers.parameters(), strict=True)
    linear = F.linear
    monkeypatch.setattr(F, "linear", lambda *args: linear(*args).sin())
    assert_matches_loop(run, x, parameters=layers.parameters(), strict=True)


def test_a_sequential_with_an_order_of_its_own(x):
    class Backwards(nn.Sequential):
        def __iter__(self):
            return reversed(list(super().__iter__()))

    layers = Backwards(nn.Linear(3, 2), nn.Linear(4, 3)).double()
    assert_matches_loop(matchbox.batch(lambda x: layers(x)), x)


def test_a_view_of_a_view_takes_writes_on_later_calls_too(x):
    @matchbox.batch
    def write(x):
        y = x * 1
        y.view(1, y.size(1), 2, 2).transpose(1, 2).unsqueeze(0).mul_(2)
        copy = (y.transpose(1, 2) * 2).reshape(-1)
        copy += 1
        return y, copy

    for _ in range(2):
        assert_matches_loop(write, x)


def test_a_property_and_a_default_that_are_set_during_the_call(x):
    class Scale:
        factor = 1

    @matchbox.batch
    def run(x):
        scale = Scale()
        x = x * scale.factor * scale.factor * scale.factor + shifted(x)
        Scale.factor = property(lambda self: 2 if x.sum() > 0 else 3)
        shifted.__defaults__ = (5,)
        result = x * scale.factor + shifted(x)
        Scale.factor, shifted.__defaults__ = 1, (1,)
        return result

    assert_matches_loop(run, x)


def shifted(x, by=1):
    return x + by


@pytest.mark.parametrize("mask", [None, "plain", "own"])
def test_attention_on_examples_of_one_shape(mask):
    @matchbox.batch
    def attend(q, k, bias):
        return F.scaled_dot_product_attention(q, k, k.cos(), bias, enable_gqa=True)

    q, k = (matchbox.each(torch.randn(3, 2, h, n, 4).double()) for h, n in ((4, 2), (2, 5)))
    masks = {"plain": torch.randn(1, 4, 1, 5), "own": matchbox.each(torch.randn(3, 2, 1, 2, 5))}
    assert_matches_loop(attend, q, k, mask and masks[mask].double(), strict=True)
