"""Variable-length attention. Without CUDA, the kernel's documented meaning stands in for it."""

import inspect
import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import matchbox
from matchbox.rules.nn import varlen
from matchbox.testing import assert_matches_loop

sdpa = F.scaled_dot_product_attention
CLOSE = {"rtol": 0.05, "atol": 0.08}
T, S = (3, 1, 9, 2), (2, 4, 1, 7)


def reference(query, key, value, cu_q, cu_k, max_q, max_k, *, scale, window_size):
    for x in (query, key, value):
        assert x.dtype in (torch.float16, torch.bfloat16)
        assert x.shape[1:] == query.shape[1:]
        assert x.stride(2) == 1
        assert not any(n % 8 for n in (x.size(2), x.stride(0), x.stride(1), x.storage_offset()))
    for offsets, longest, x in ((cu_q, max_q, query), (cu_k, max_k, key)):
        assert offsets.dtype == torch.int32
        assert (offsets[0], offsets[-1], offsets.diff().max()) == (0, len(x), longest)
    outputs = []
    for own, other in zip(itertools.pairwise(cu_q), itertools.pairwise(cu_k), strict=True):
        q, k, v = query[slice(*own)].float(), key[slice(*other)].float(), value[slice(*other)]
        scores = torch.einsum("qhc,khc->hqk", q, k) * (scale or q.size(2) ** -0.5)
        if window_size == (-1, 0):  # The last query lines up with the last key.
            future = torch.ones(len(q), len(k), dtype=torch.bool).triu(1 + len(k) - len(q))
            scores = scores.masked_fill(future, -torch.inf)
        outputs.append(torch.einsum("hqk,khc->qhc", scores.softmax(2), v.float()))
    return torch.cat(outputs).to(query.dtype).contiguous()


@pytest.fixture
def calls(device, monkeypatch):
    """The arguments of each call of the kernel."""
    real, calls = varlen.kernel(), []

    def kernel(*args, **kwargs):
        inspect.signature(real).bind(*args, **kwargs)
        calls.append(args)
        return (real if device == "cuda" else reference)(*args, **kwargs)

    if device == "cpu":
        monkeypatch.setattr(varlen, "has_flash", lambda device: True)
        monkeypatch.setattr(varlen, "runs_flash", lambda *rows: True)
    elif torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("needs a device with flash attention")
    monkeypatch.setattr(varlen, "kernel", lambda: kernel)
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


def test_dropout_and_equal_lengths_take_the_dense_kernels(make, device, calls):
    x, equal = (make(lengths, 32).to(device, torch.bfloat16) for lengths in (T, (3, 3)))
    sdpa(x, x, x, dropout_p=0.5)
    sdpa(equal, equal, equal)
    assert not calls


def test_pytorch_is_asked_whether_it_can_run_flash():
    rows = torch.zeros(3, 2, 8, dtype=torch.bfloat16)
    assert varlen.runs_flash(rows, rows, rows) is False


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
    model = nn.Transformer(32, 2, 1, 1, 64, 0.0, batch_first=True, device=device, dtype=dtype)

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
