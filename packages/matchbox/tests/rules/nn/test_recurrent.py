"""The fused recurrent layers, beyond the cases."""

import pytest
import torch
from torch import nn

from matchbox.rules.nn import recurrent
from matchbox.testing import assert_matches_loop

KINDS = [nn.RNN, nn.GRU, nn.LSTM]


@pytest.mark.parametrize("kind", KINDS)
def test_the_packed_kernel_that_accelerators_use(x, kind, monkeypatch):
    monkeypatch.setattr(recurrent, "STEPWISE_DEVICES", set())
    model = kind(4, 2, 2, batch_first=True, bidirectional=True).double()

    def run(x):
        h = x[:, 0, :, None].transpose(0, 1).expand(4, 1, 2).contiguous()
        return model(x, (h, -h) if kind is nn.LSTM else h)

    assert_matches_loop(run, x, parameters=model.parameters(), strict=True)


@pytest.mark.parametrize("kind", KINDS)
def test_autocast_gives_the_dtypes_of_the_loop(x, kind, device, monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)  # Not every CPU has its bfloat16.
    model = kind(4, 3, 2, batch_first=True).to(device)
    with torch.autocast(device, torch.bfloat16), torch.no_grad():
        assert_matches_loop(model, x.to(device, torch.float32), strict=True, rtol=0.05, atol=0.05)


@pytest.mark.parametrize("training", [False, True])
def test_dropout_falls_between_layers_in_training_only(x, training):
    model = nn.GRU(4, 3, 2, dropout=1.0, batch_first=True).double().train(training)
    assert_matches_loop(model, x, strict=True)


def test_an_empty_example_raises_as_in_the_loop(make):
    with pytest.raises(RuntimeError, match="sequence length"):
        nn.GRU(4, 3, batch_first=True).double()(make((2, 0), 4))
