"""Whole models, written for one example."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import matchbox
from matchbox import MaskedBatch
from matchbox.testing import assert_matches_loop

CUDA = pytest.param(
    "cuda",
    marks=[
        pytest.mark.cuda,
        pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
    ],
)
DEVICES = ["cpu", CUDA]
CELLS = [nn.RNNCell, lambda *sizes: nn.RNNCell(*sizes, False, "relu"), nn.GRUCell, nn.LSTMCell]


class RNN(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.RNNCell(4, 4)

    @matchbox.batch
    def forward(self, x):
        h = x.new_zeros(x.size(0), x.size(-1))
        for xt in x.unbind(1):
            h = self.cell(xt, h)
        return h


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("lengths", [(3, 1, 5), (0, 2, 0), (0, 0), (4, 4), (1,)])
def test_rnn_cell_loop(make, lengths, device):
    assert_matches_loop(RNN().double().to(device), make(lengths, 4).to(device), strict=True)


def test_rnn_cell_loop_on_a_plain_tensor():
    model, x = RNN(), torch.randn(3, 5, 4)
    expected = None
    for xt in x.unbind(1):
        expected = model.cell(xt, expected)
    assert type(model(x)) is torch.Tensor
    assert torch.equal(model(x), expected)


@matchbox.batch
class LanguageModel(nn.Module):
    def __init__(self, cell):
        super().__init__()
        self.embed, self.cell, self.out = nn.Embedding(256, 6), cell(6, 5), nn.Linear(5, 256)

    def forward(self, text):
        state, states = None, []
        for step in self.embed(text[:, :-1].long()).unbind(1):
            state = self.cell(step, state)
            states.append(state[0] if isinstance(state, tuple) else state)
        logits = self.out(torch.stack(states, 1))
        return F.cross_entropy(logits.transpose(1, 2), text[:, 1:].long())


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("cell", CELLS)
def test_language_model(make, cell, device):
    text = make((5, 2, 9, 3), high=256).to(device, torch.uint8)
    assert_matches_loop(LanguageModel(cell).double().to(device), text, strict=True)


class Transformer(nn.Module):
    def __init__(self, fused, causal):
        super().__init__()
        self.fused, self.causal = fused, causal
        self.tokens, self.positions = nn.Embedding(9, 8), nn.Embedding(20, 8)
        self.norm, self.qkv = nn.LayerNorm(8), nn.Linear(8, 24)
        self.mlp = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Dropout(0.0), nn.Linear(16, 8))

    @matchbox.batch
    def forward(self, ids):
        b, t = ids.shape
        x = self.tokens(ids) + self.positions(torch.arange(t, device=ids.device))
        q, k, v = self.qkv(self.norm(x)).view(b, t, 3, 2, 4).permute(2, 0, 3, 1, 4)
        if self.fused:
            y = F.scaled_dot_product_attention(q, k, v, is_causal=self.causal)
        else:
            scores = q @ k.transpose(-2, -1) / k.size(-1) ** 0.5
            if self.causal:
                future = ids.new_ones((t, t), dtype=torch.bool).triu(1)
                scores = scores.masked_fill(future, -torch.inf)
            y = scores.softmax(-1) @ v
        x = x + y.transpose(1, 2).contiguous().view(b, t, 8)
        x += self.mlp(x.clone())
        return x, x.mean(1), x.max(1).values, x[:, -1]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("fused", [False, True])
def test_transformer(make, fused, causal, device):
    model = Transformer(fused, causal).double().to(device)
    ids = make((5, 1, 17, 3), high=9).to(device)
    assert_matches_loop(model, ids, strict=True)


def test_steps_that_a_loop_never_reaches_poison_no_gradient():
    cell = nn.GRUCell(2, 2)

    @matchbox.batch
    def run(x):
        h = None
        for step in x.unbind(1):
            if step.isnan().any():
                break
            h = cell(step, h)
        return h

    tail = torch.full((1, 1, 2), torch.nan)
    batch = MaskedBatch.fromlist([torch.cat([torch.randn(1, n, 2), tail], 1) for n in (3, 4)])
    assert_matches_loop(run, batch, parameters=cell.parameters(), strict=True)


def test_backward_inside_a_recurrent_loop(x):
    cell = nn.GRUCell(4, 4).double()

    @matchbox.batch
    def truncated(x):
        h = x.new_zeros(1, 4)
        for step in x.unbind(1):
            h = cell(step, h.detach())
            h.sum().backward()

    truncated(x)
    batched, cell.weight_ih.grad = cell.weight_ih.grad, None
    for example in x.examples():
        truncated(example)
    torch.testing.assert_close(batched, cell.weight_ih.grad)


def test_checkpoint_recomputes_on_the_same_examples(x):
    model = RNN().double()

    @matchbox.batch
    def run(x):
        return checkpoint(model, x, use_reentrant=False) if x.size(1) > 2 else x.sum(1)

    assert_matches_loop(run, x, parameters=model.parameters(), strict=True)


@pytest.mark.parametrize("device", DEVICES)
def test_autocast(make, device):
    model, ids = Transformer(True, True).to(device), make((5, 2, 9), high=9).to(device)
    with torch.autocast(device, torch.bfloat16), torch.no_grad():
        assert_matches_loop(model, ids, strict=True, rtol=0.05, atol=0.05)


def test_training_after_inference_mode_on_the_same_batch(x):
    model = RNN().double()
    with torch.inference_mode():
        expected = model(x).data
    torch.testing.assert_close(model(x).data, expected)
    assert_matches_loop(model, x, strict=True)
