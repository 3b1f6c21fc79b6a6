"""Attention beyond the cases: long examples, masks, and PyTorch's transformer modules."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import matchbox
from matchbox import BatchError, MaskedBatch
from matchbox.testing import assert_matches_loop

sdpa = F.scaled_dot_product_attention


@pytest.mark.parametrize("causal", [False, True])
def test_lengths_far_apart_are_padded_in_several_groups(make, causal):
    def attend(x):
        fused = sdpa(x, x, x, is_causal=causal)
        return fused, (x @ x.mT).softmax(-1) @ x, (x @ x.mT).amax(1)

    assert_matches_loop(attend, make((300, 2, 1, 150, 3, 290, 20), 4), strict=True)


@pytest.mark.usefixtures("unchecked")
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
@pytest.mark.parametrize(
    "op",
    [
        lambda x: sdpa(x, x, x),
        lambda x: sdpa(x, x, x, is_causal=True),
        lambda x: (x @ x.mT).softmax(-1) @ x,
        lambda x: torch.einsum("btc,bsc,bsd->btd", x, x, x),
        lambda x: torch.cdist(x, x),
        lambda x: x.logsumexp(1),
        lambda x: x.sum(1),
        lambda x, mha=nn.MultiheadAttention(4, 2, batch_first=True): mha(x, x, x)[0],  # noqa: B008
        lambda x, lstm=nn.LSTM(4, 2, batch_first=True, bidirectional=True): lstm(x)[0],  # noqa: B008
    ],
)
def test_nan_stays_in_its_own_example(op, poison):
    clean = torch.randn(1, 2, 4, requires_grad=True)
    batch = MaskedBatch.fromlist([torch.full((1, 5, 4), poison), clean])
    out = op(batch).examples()[1]
    torch.testing.assert_close(out, op(clean))
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), clean) for y in (out, op(clean))))


@pytest.mark.parametrize("hidden", [-torch.inf, torch.finfo(torch.float64).min])
def test_a_fully_masked_query_sees_no_padding(x, hidden):
    def attend(x):
        mask = torch.zeros_like(x @ x.mT)
        mask[:, 0] = hidden
        return sdpa(x, x, x, mask), sdpa(x, x, x, mask != hidden)

    assert_matches_loop(attend, x, strict=True)


def test_relative_position_bias_gets_its_gradient(x):
    table = nn.Embedding(11, 2).double()

    @matchbox.batch
    def attend(x):
        steps = torch.arange(x.size(1))
        bias = table(steps[:, None] - steps + 5).permute(2, 0, 1)
        q = x.unflatten(2, (2, 2)).transpose(1, 2)
        return sdpa(q, q, q, bias)

    assert_matches_loop(attend, x, parameters=table.parameters(), strict=True)


def test_dropout_is_drawn_for_each_example_even_from_shared_queries():
    queries, x = torch.randn(1, 8, 4), MaskedBatch.fromlist([torch.randn(1, 8, 4)] * 2)
    first, second = sdpa(queries, x, x, dropout_p=0.5).examples()
    assert not torch.allclose(first, second)


def test_an_empty_operand_gives_the_shape_that_pytorch_gives(make):
    q, k = make(1, (0, 2), 4), make(3, (1, 2), 4)
    assert_matches_loop(sdpa, q, k, k)


@pytest.mark.parametrize("decorate", [lambda f: f, matchbox.batch], ids=["plain", "decorated"])
@pytest.mark.parametrize("mode", ["train", "eval", "no_grad"])
def test_transformer_module(make, device, mode, decorate):
    model = nn.Transformer(4, 2, 1, 1, 8, 0.0, batch_first=True, device=device, dtype=torch.float64)

    def translate(source, target):
        mask = model.generate_square_subsequent_mask(target.size(1), device, torch.float64)
        return model(source, target, tgt_mask=mask)

    model.train(mode == "train")
    source, target = make((3, 1, 6), 4).to(device), make((2, 4, 1), 4).to(device)
    with torch.set_grad_enabled(mode != "no_grad"):
        assert_matches_loop(
            decorate(translate), source, target, parameters=model.parameters(), strict=True
        )


@pytest.mark.filterwarnings("ignore:enable_nested_tensor")
def test_transformer_module_with_time_first_and_every_mask(make):
    model = nn.Transformer(4, 2, 1, 1, 8, 0.0, "gelu", norm_first=True).double()
    t, s = (3, 1, 6), (2, 4, 1)

    def translate(x, z, xx, zz, zx):
        masks = (xx[0], zz[0], zx[0], xx[:, 0], zz[:, 0], zx[:, 0])
        return model(x.transpose(0, 1), z.transpose(0, 1), *masks)

    batches = make(t, 4), make(s, 4), make(t, t), make(s, s), make(s, t)
    assert_matches_loop(translate, *batches, parameters=model.parameters(), strict=True)


def positions(x):
    return torch.ones_like(x[0, :, 0]).cumsum(0) - 1


def encoder(**options):
    layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
    return nn.TransformerEncoder(layer, 1, **options).double().eval()


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("decorate", [matchbox.batch, lambda f: f])
@pytest.mark.parametrize("mask_check", [False, True])
def test_encoder_that_would_zero_the_padding_is_refused(x, decorate, mask_check):
    model = encoder(mask_check=mask_check)

    @decorate
    def encode(x):
        return model(x, src_key_padding_mask=positions(x)[None] > 2)

    assert_matches_loop(encode, x, strict=True)  # With gradients there is no shortcut.
    with torch.no_grad():
        assert not encode(x.examples()[2])[:, 3:].any()
        with pytest.raises(BatchError, match="enable_nested_tensor=False"):
            encode(x)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@torch.no_grad()
def test_encoder_that_keeps_masked_positions(x):
    usual, dense = encoder(), encoder(enable_nested_tensor=False)

    def encode(x):
        position = positions(x)
        return (
            dense(x, src_key_padding_mask=position[None] > 2),
            usual(x, position > position[:, None], position[None] > 2),
            usual(x, src_key_padding_mask=(position[None] == 1) & (position[-1] > 1)),
        )

    assert_matches_loop(encode, x, strict=True)


@pytest.mark.parametrize("decorate", [matchbox.batch, lambda f: f])
def test_mask_that_is_causal_for_only_some_examples(x, decorate):
    model = nn.Transformer(4, 2, 1, 1, 8, 0.0, batch_first=True).double()

    @decorate
    def attend(x):
        age = positions(x)[:, None] - positions(x)
        window = (age < 0) | (age > 2)
        return model(x, x, window, window)

    assert_matches_loop(attend, x, parameters=model.parameters(), strict=True)


def test_attention_module_for_only_some_examples(x):
    mha = nn.MultiheadAttention(4, 2, batch_first=True).double()

    @matchbox.batch
    def attend(x):
        return mha(x, x, x)[0] if x.size(1) > 2 else x

    assert_matches_loop(attend, x, parameters=mha.parameters(), strict=True)
