"""Variable-length attention. Without CUDA, the kernel's documented meaning stands in for it."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import matchbox
from matchbox import private
from matchbox.rules.nn import varlen
from matchbox.testing import assert_matches_loop

sdpa = F.scaled_dot_product_attention
CLOSE = {"rtol": 0.05, "atol": 0.08}
T, S = (3, 1, 9, 2), (2, 4, 1, 7)


def reference(query, key, value, cu_q, cu_k, max_q, max_k, dropout, causal, debug, **options):
    for x in (query, key, value):
        assert x.dtype in (torch.float16, torch.bfloat16)
        assert x.size(2) == query.size(2) and query.size(1) % x.size(1) == 0
        assert x.stride(2) == 1
        assert not any(n % 8 for n in (x.size(2), x.stride(0), x.stride(1), x.storage_offset()))
    for offsets, longest, x in ((cu_q, max_q, query), (cu_k, max_k, key)):
        assert offsets.dtype == torch.int32
        assert (offsets[0], offsets[-1], offsets.diff().max()) == (0, len(x), longest)
    left, right = options["window_size_left"], 0 if causal else options["window_size_right"]
    key, value = (x.repeat_interleave(query.size(1) // x.size(1), 1) for x in (key, value))
    outputs = []
    for own, other in zip(itertools.pairwise(cu_q), itertools.pairwise(cu_k), strict=True):
        q, k, v = query[slice(*own)].float(), key[slice(*other)].float(), value[slice(*other)]
        scores = torch.einsum("qhc,khc->hqk", q, k) * (options["scale"] or q.size(2) ** -0.5)
        # The last query lines up with the last key, and both limits are inclusive.
        gap = torch.arange(len(k)) - torch.arange(len(k) - len(q), len(k))[:, None]
        hidden = (gap < (-max_k if left is None else -left)) | (
            gap > (max_q if right is None else right)
        )
        weights = F.dropout(scores.masked_fill(hidden, -torch.inf).softmax(2), dropout)
        outputs.append(torch.einsum("hqk,khc->qhc", weights, v.float()))
    return [torch.cat(outputs).to(query.dtype).contiguous()]


def on_meta(x):
    return x.detach().to("meta").requires_grad_(x.is_floating_point()) if torch.is_tensor(x) else x


@pytest.fixture
def calls(device, monkeypatch):
    """The arguments of each call of the kernel. The real op gets them too, if only on `meta`."""
    real, calls = private.FLASH_ATTENTION, []

    def kernel(*args, **kwargs):
        calls.append((*args, kwargs))
        if device == "cuda":
            return real(*args, **kwargs)
        with torch.enable_grad():
            given = list(map(on_meta, args))
            gradients = torch.autograd.grad(real(*given, **kwargs)[0].sum(), given[:3])
        assert [x.shape for x in gradients] == [x.shape for x in args[:3]]
        return reference(*args, **kwargs)

    if device == "cpu":
        monkeypatch.setattr(varlen, "has_flash", lambda device: True)
        monkeypatch.setattr(varlen, "runs_flash", lambda *rows: True)
    elif torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("needs a device with flash attention")
    monkeypatch.setattr(private, "FLASH_ATTENTION", kernel)
    return calls


def heads(x, count=4):
    return x[..., : 8 * count].unflatten(-1, (count, 8)).transpose(1, 2)


@pytest.mark.parametrize(
    ("used", "op"),
    [
        (1, lambda x, z: sdpa(heads(x), heads(z), heads(-z))),
        (1, lambda x, z: sdpa(heads(x), heads(x), heads(-x), is_causal=True, scale=0.1)),
        (1, lambda x, z: sdpa(heads(x), heads(z, 2), heads(-z, 2), enable_gqa=True)),
        (1, lambda x, z: sdpa(heads(x), heads(z, 1), heads(-z, 1))),
        (1, lambda x, z: sdpa(x[0, :, 1:9], z[0, :, 3:11], z[0, :, :8])),
        (0, lambda x, z: sdpa(heads(x), heads(z), heads(z), is_causal=True)),
        (0, lambda x, z: sdpa(heads(x, 1), heads(z), heads(z))),
        (0, lambda x, z: sdpa(x, z, z, x[..., :1] * z[:, None, :, 0])),
        (0, lambda x, z: sdpa(x, z, z[..., :8])),
        (0, lambda x, z: sdpa(x[..., :4], z[..., :4], z[..., :4])),
        (0, lambda x, z: sdpa(x.float(), z.float(), z.float())),
    ],
)
def test_the_kernel_runs_where_it_gives_the_answer_of_the_loop(make, device, calls, used, op):
    x, z = ((make(lengths, 32) / 2).to(device, torch.bfloat16) for lengths in (T, S))
    assert_matches_loop(op, x, z, strict=True, **CLOSE)
    assert len(calls) == used


def test_offsets_leave_out_empty_examples_and_are_sent_once(make, device, calls):
    x = heads(make((3, 0, 5), 32).to(device, torch.bfloat16))
    y = sdpa(x, x, x)
    sdpa(y, y, y)
    assert calls[0][3].tolist() == [0, 3, 8]
    assert calls[0][3] is calls[0][4] is calls[1][3]


def test_autocast_reaches_the_kernel(make, device, calls):
    x = heads(make(T, 32).to(device, torch.float32))
    with torch.autocast(device, torch.bfloat16), torch.no_grad():
        assert_matches_loop(sdpa, x, x, x, strict=True, **CLOSE)
    assert len(calls) == 1


def test_equal_lengths_take_the_dense_kernels(make, device, calls):
    equal = make((3, 3), 32).to(device, torch.bfloat16)
    sdpa(equal, equal, equal)
    assert not calls


def test_grouped_keys_are_not_repeated(make, device, calls):
    x = make(T, 32).to(device, torch.bfloat16)
    sdpa(heads(x), heads(x, 2), heads(x, 2), enable_gqa=True)
    assert [rows.size(1) for rows in calls[0][:3]] == [4, 2, 2]


def test_dropout_zeroes_weights_and_the_gradient_knows_which(make, device, calls):
    """Each key's value is one-hot, so the output shows the weights."""
    lengths = (8, 3, 5) * 20
    eyes = [torch.eye(8)[None, None, :length] for length in lengths]
    v = matchbox.MaskedBatch.fromlist(eyes).to(device, torch.bfloat16).requires_grad_()
    out = sdpa(v.detach() * 0, v.detach(), v, dropout_p=0.25)
    out.sum().batch_sum().backward()
    kept = []
    for length, weights, gradient in zip(lengths, out.examples(), v.grad.examples(), strict=True):
        weights = weights[0, 0, :, :length].float()
        kept.append(weights.flatten() != 0)
        torch.testing.assert_close(weights, (weights != 0) / (0.75 * length), **CLOSE)
        torch.testing.assert_close(gradient[0, 0, :, 0].float(), weights.sum(0), **CLOSE)
    assert len(calls) == 1
    assert 0.7 < torch.cat(kept).float().mean() < 0.8


def gaps(x, z):
    """How far each key lies after a query, if the last query lines up with the last key."""
    keys = torch.arange(z.size(1), device=z.device)
    return keys - torch.arange(x.size(1), device=x.device)[:, None] - (z.size(1) - x.size(1))


@pytest.mark.parametrize(
    ("window", "mask"),
    [
        ((2, 0, False), lambda gap, x: (gap <= 0) & (gap > -3)),
        ((1, 1, False), lambda gap, x: (gap.abs() <= 1)[None, None]),
        ((0, 0, False), lambda gap, x: gap == 0),
        ((None, None, True), lambda gap, x: gap <= 0),
        ((None, None, False), lambda gap, x: gap < 99),
        (None, lambda gap, x: gap % 2 == 0),
        (None, lambda gap, x: (gap == 0) | (gap == x.size(1) - 2)),
        (None, lambda gap, x: (gap == 0) | (x[0, :, :1] > -99)),
        (None, lambda gap, x: (gap <= 0).to(x.dtype)),
        (None, lambda gap, x: torch.stack([gap <= 0, gap == 0] * 2)),
    ],
)
@pytest.mark.parametrize("keys", [T, (5, 4, 9, 3)])
def test_a_mask_that_is_a_band_becomes_a_window(make, device, calls, window, mask, keys):
    @matchbox.batch
    def attend(x, z):
        return sdpa(heads(x), heads(z), heads(-z), mask(gaps(x, z), x))

    x, z = ((make(lengths, 32) / 2).to(device, torch.bfloat16) for lengths in (T, keys))
    assert_matches_loop(attend, x, z, strict=True, **CLOSE)
    found = [
        (own["window_size_left"], own["window_size_right"], causal) for *_, causal, _, own in calls
    ]
    assert found == [window] * (window is not None)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_mask_is_read_again_after_a_write(make, device, calls, mode):
    @matchbox.batch
    def attend(x):
        mask, x = gaps(x, x) <= 0, heads(x)
        before = sdpa(x, x, x, mask)
        mask[-1, 0] = x.size(2) == 1
        return before, sdpa(x, x, -x, mask)

    with mode():
        x = (make(T, 32) / 2).to(device, torch.bfloat16)
        expected = [attend(own) for own in x.examples()]
        actual = list(zip(*(own.examples() for own in attend(x)), strict=True))
    torch.testing.assert_close(actual, expected, **CLOSE)


@pytest.mark.parametrize("name", ["Bert", "Llama", "Mistral"])
def test_models_in_training_run_the_kernel(make, device, calls, name):
    hf = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 8, "num_attention_heads": 4}
    sizes |= {"num_key_value_heads": 2, "sliding_window": 3} if name != "Bert" else {}
    config = getattr(hf, f"{name}Config")(vocab_size=9, num_hidden_layers=2, **sizes)
    model = hf.AutoModel.from_config(config).to(device, torch.bfloat16).train()
    with matchbox.explain(strict=True):
        matchbox.batch(lambda x: model(x)[0].sum())(make((4, 9, 6), high=9).to(device))
    found = [(call[1].size(1), call[7], call[-1]["window_size_left"]) for call in calls]
    # With a mask, transformers itself repeats the keys.
    assert (
        found == [{"Bert": (4, 0.1, None), "Llama": (2, 0, None), "Mistral": (4, 0, 2)}[name]] * 2
    )


def test_pytorch_is_asked_whether_it_can_run_flash():
    rows = torch.zeros(3, 2, 8, dtype=torch.bfloat16)
    assert varlen.runs_flash(rows, rows[:, :1], rows[:, :1], 0.1) is False


def cuda(test):
    needs = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
    return pytest.mark.cuda(needs(pytest.mark.parametrize("device", ["cuda"])(test)))


@cuda
def test_the_choice_of_backend_is_respected(make, device, calls):
    x = make(T, 32).to(device, torch.bfloat16)
    with sdpa_kernel(SDPBackend.MATH):
        sdpa(x, x, x)
    assert not calls


@cuda
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_transformer_never_waits_for_the_device(make, device, calls, dtype):
    model = nn.Transformer(32, 2, 1, 1, 64, 0.1, batch_first=True, device=device, dtype=dtype)

    @matchbox.batch
    def loss(source, target):
        mask = model.generate_square_subsequent_mask(target.size(1), device, dtype)
        # Without the hint, PyTorch itself reads the mask to see whether it is causal.
        return model(source, target, tgt_mask=mask, tgt_is_causal=True).mean()

    first, second = ([make(n, 32).to(device, dtype) for n in pair] for pair in ((T, S), (S, T)))
    loss(*first).backward()  # Libraries may wait while they start.
    torch.cuda.set_sync_debug_mode("error")
    try:
        with matchbox.explain(strict=True):
            loss(*second).backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len(calls) == (6 if dtype == torch.bfloat16 else 0)
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())
