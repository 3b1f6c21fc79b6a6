"""Each case is an expression, checked against the loop in values and gradients.

x, y: (1, T, 4)    z: (1, S, 4)    m: (1, T, S)    ids: (1, T) below 4    v: (1, 4)
w: (4, 4) and table: (12, 4) are plain    t, s: the lengths T and S
"""

import math

import pytest
import torch
import torch.nn.functional as F

import matchbox
from matchbox import MaskedBatch
from matchbox.rules.elementwise import NARY, UNARY
from matchbox.testing import assert_matches_loop

LENGTHS = {
    "uneven": ((3, 1, 6, 2), (2, 4, 1, 5)),
    "equal": ((3, 3, 3), (3, 3, 3)),
    "ones": ((1, 1), (1, 2)),
    "single": ((5,), (2,)),
    "empty": ((0, 4, 2, 0), (3, 0, 2, 0)),
}

ANY_LENGTH = """
x + y; x - v; v * x; 2 / (x.abs() + 1); 1 - x; x ** 2; 2 ** x; -x; x % 2; ids // 2; x + w[0]
x > y; (x > 0) & (y < 0); ~(x > 0); ids + 1; ids / 2; ids * 0.5; x + ids[..., None]
x.detach().float() + x.detach().sum()
ids * x.sum(); x * t; t * x; ids + t; ids / (t + 1); w * t; x + 0.5 * t
x[:, :, None] * z[:, None]; m + x[..., :1]; m * z[:, None, :, 0]; torch.add(x, y, alpha=2)
torch.where(x > 0, x, y); torch.where(x > 0, x, 0.0); x.where(v > 0, y); torch.where(x > 0, 1, 2)
x.masked_fill(y > 0, -1.0); x.clamp(min=0); x.clamp(-v.abs(), v.abs()); torch.max(x, y)
x.to(torch.float32); ids.to(x); ids.type_as(x); x.detach(); x.clone(); torch.zeros_like(x)
x.transpose(0, 1); x.transpose(1, 2); m.transpose(1, 2); m.mT; x.permute(2, 0, 1); x[0].T
x.movedim(1, -1); x.unsqueeze(0); x.unsqueeze(-1); x.squeeze(0); x.transpose(1, 2).contiguous()
x.view(1, t, 2, 2); x.view(-1, 4); x.reshape(-1); x.flatten(1); x.view(1, -1, 2); m.flatten()
x.transpose(1, 2).reshape(-1); x.reshape(1, 4, t); x.reshape(2, t, 2); m.reshape(1, s, t)
x.unflatten(-1, (2, -1)); x.view_as(y); x.view(*x.shape[:-1], 2, 2); x.view(t * 2, 2)
v[:, None].expand(1, t, 4); v[:, None].expand_as(x); w[0].expand(t, 4); x.expand(3, -1, -1)
x[:, :-1]; x[:, 1:]; x[:, ::2]; x[:, -2:]; x[:, 1:-1:2]; x[..., 1]; x[0]; x[:, None, :, 1:3]
x[:, : t // 2]; m[:, 1:, :-1]; table[:t]; table[None, s : s + t]; table[t]; table[ids]; v[:, :t]
x.narrow(1, 0, t // 2); x.flip(1); m.flip(1, 2); x.flip([2]); x.gather(2, ids[..., None])
m.tril(); m.triu(1); x.tril(-1); torch.ones(t, t).tril(); x.chunk(2, -1); x.split([1, 3], 2)
x.unbind(2); x.unbind(1); m.unbind(2); torch.cat([x, y], -1); torch.cat([x, z], 1)
torch.cat([w[None], x, v[:, None]], 1); torch.cat([m, x], 2); torch.stack([x, y], 2)
x.sum(); x.sum(1); x.sum(-1); x.sum((1, 2), keepdim=True); m.sum(1); m.sum(2); ids.sum()
(x > 0).sum(1); x.mean(-1); (x > 0).any(1); (x > -1).all(); x.prod(1); x.amax(-1); x.max(2)
x.argmax(-1); x.var(-1); x.norm(dim=-1); x.norm(dim=1); x.norm(); F.normalize(x, dim=-1)
x.softmax(-1); x.softmax(1); m.softmax(-1); F.log_softmax(m, dim=1); x.cumsum(1); x.topk(2)
torch.arange(t); torch.arange(s, s + t); torch.arange(t, 0, -2); torch.zeros(1, t, 2)
torch.ones(t, s); x.new_zeros(1, t); x.new_ones(x.shape); x.new_full((s,), 3.0); torch.tensor(t)
torch.full((t, 2), 7); x.numel(); x.shape; len(x[0]); v[0, 0].item(); math.sqrt(t)
F.one_hot(ids, 4); ids[0].float() + w[0, :1]
F.linear(x, w, w[0]); F.linear(v, w); F.embedding(ids, w); F.embedding(ids, w, padding_idx=1)
F.layer_norm(x, (4,), w[0], w[1]); F.rms_norm(x, (4,)); F.gelu(x); F.dropout(x, 0.5, False)
x @ w; x @ w[0]; x @ z.mT; m @ z; x.mT @ y; w @ x.mT; torch.bmm(m, z); v @ x[0].T; x @ v[0]
x[0, :, 0] @ y[0, :, 1]; x[0, :, 0] @ y; v @ v.T; (x @ y.mT / 2).softmax(-1) @ y
F.cross_entropy(x[0], ids[0], reduction="sum"); F.cross_entropy(x.mT, ids, reduction="none")
F.mse_loss(x, y, reduction="sum"); sdpa(x, y, y); sdpa(x, y, x, is_causal=True)
sdpa(heads(x), heads(y), heads(y), is_causal=True); sdpa(x[0], y[0], y[0], scale=0.3)
"""

NOT_EMPTY = """
x[:, -1]; x[:, 0]; x[:, t - 1]; m[:, -1]; m[:, :, 0]; x.select(1, t // 2); x[:, x.sum(2).argmax()]
x.mean(); x.mean(1); m.mean(2, keepdim=True); x.max(); x.max(1); x.min(1, keepdim=True)
m.amin((1, 2))
x.argmax(); x.argmin(1); m.logsumexp(-1); x.var(1, correction=0); x.std(); x / t
x.view(1, t, 2, -1)
torch.stack(x.unbind(1), 1); torch.stack(m.unbind(1), 0); torch.cat(x.unbind(1), 1)
F.cross_entropy(x.transpose(1, 2), ids); F.cross_entropy(x.view(-1, 4), ids.view(-1))
F.cross_entropy(x[0], ids[0], weight=w[0].detach().abs(), label_smoothing=0.1)
F.cross_entropy(x[0], ids[0], ignore_index=2); F.cross_entropy(v, ids[:, 0])
F.cross_entropy(x[0], y[0].softmax(-1)); F.nll_loss(x.log_softmax(-1).flatten(0, 1), ids.flatten())
F.mse_loss(x, y); F.l1_loss(x, y); F.binary_cross_entropy_with_logits(x, y.sigmoid())
sdpa(x, z, z); sdpa(x, z, z, is_causal=True); sdpa(heads(x), heads(z), heads(z), m[:, None])
sdpa(x, y, y, torch.ones(t, t, dtype=torch.bool).tril()); sdpa(w[None], x, y)
sdpa(heads(x), heads(z)[:, :1], heads(z)[:, :1], enable_gqa=True)
"""

NO_RULE = """
x.sort(1); x[x > 0]; x.median(1); torch.einsum("btc,bsc->bts", x, z); x.roll(1, 1); x.tolist()
F.conv1d(x.mT, w[..., None].expand(4, 4, 3), padding=1); F.pad(x, (0, 0, 1, 2)); x.split(2, 1)
x.squeeze(); ids.unique(); x[:, [0, 0]]; torch.eye(t); x.repeat(1, 2, 1); x.half() * t
torch.cdist(x, z); x.detach().numpy(); F.embedding(ids, w, scale_grad_by_freq=True)
torch.tensor([t, s]); torch.linspace(0, 1, t); x.float().half() * x.sum(); F.one_hot(ids)
"""


def cases(text):
    return [case.strip() for line in text.split("\n") for case in line.split(";") if case.strip()]


def heads(x):
    return x.view(1, x.size(1), 2, 2).transpose(1, 2)


@matchbox.batch
def evaluate(code, x, y, z, m, ids, v, w, table):
    tools = {"torch": torch, "F": F, "heads": heads, "sdpa": F.scaled_dot_product_attention}
    names = {"x": x, "y": y, "z": z, "m": m, "ids": ids, "v": v, "w": w, "table": table}
    if code == "math.sqrt(t)":  # These two need the rewriter, which cannot see into eval.
        return math.sqrt(x.size(1))
    if code == "len(x[0])":
        return len(x[0])
    return eval(code, {**tools, **names, "t": x.size(1), "s": z.size(1)})


def check(make, code, lengths, strict):
    t, s = LENGTHS[lengths]
    v = MaskedBatch.fromlist(torch.randn(len(t), 1, 4, dtype=torch.float64))
    plain = [torch.randn(n, 4, dtype=torch.float64, requires_grad=True) for n in (4, 12)]
    batches = [make(t, 4), make(t, 4), make(s, 4), make(t, s), make(t, high=4), v]
    assert_matches_loop(evaluate, code, *batches, *plain, parameters=plain, strict=strict)


@pytest.mark.parametrize("lengths", LENGTHS)
@pytest.mark.parametrize("code", cases(ANY_LENGTH))
def test_rule(make, code, lengths):
    check(make, code, lengths, strict=True)


@pytest.mark.parametrize("lengths", [name for name in LENGTHS if name != "empty"])
@pytest.mark.parametrize("code", cases(NOT_EMPTY))
def test_rule_that_needs_an_element(make, code, lengths):
    check(make, code, lengths, strict=True)


@pytest.mark.parametrize("lengths", ["uneven", "equal"])
@pytest.mark.parametrize("code", cases(NO_RULE))
def test_fallback(make, code, lengths):
    check(make, code, lengths, strict=False)


@pytest.mark.parametrize("name", sorted(set(UNARY.split()) - {"cuda", "empty_like"}))
def test_every_unary_op(make, name):
    if name.startswith("rand"):
        drawn = getattr(torch, name)(make((2, 2), 3)).examples()
        assert not torch.equal(*drawn)
        return
    op = getattr(F, name, None) or getattr(torch.Tensor, name, None) or getattr(torch, name)
    extra = {"threshold": (0.1, 2.0), "full_like": (3,)}.get(name, ())
    batch = make((3, 0, 1), 2, high=5 if name in ("bitwise_not", "__invert__") else None)
    assert_matches_loop(lambda x: op(x, *extra), batch, strict=True)


@pytest.mark.parametrize("name", NARY.split())
def test_every_nary_op(make, name):
    high = 5 if name.startswith("bitwise") else None
    operands = [make((3, 0, 1), 2, high=high), make((3, 0, 1), 1, high=high)]
    if name in ("addcmul", "addcdiv", "lerp"):
        operands.append(make((1, 1, 1), 2))
    if name == "floor_divide":  # PyTorch has no gradient for it.
        operands = [(10 * x.abs()).long() + 1 for x in operands]
    assert_matches_loop(getattr(torch, name), *operands, strict=True)


@pytest.mark.parametrize("causal", [False, True])
def test_lengths_far_apart_are_padded_in_several_groups(make, causal):
    def attend(x):
        fused = F.scaled_dot_product_attention(x, x, x, is_causal=causal)
        return fused, (x @ x.mT).softmax(-1) @ x, (x @ x.mT).amax(1)

    assert_matches_loop(attend, make((300, 2, 1, 150, 3, 290, 20), 4), strict=True)


@pytest.mark.parametrize(
    "op",
    [
        lambda x: F.scaled_dot_product_attention(x, x, x),
        lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True),
        lambda x: (x @ x.mT).softmax(-1) @ x,
        lambda x: x.logsumexp(1),
        lambda x: x.sum(1),
    ],
)
def test_nan_stays_in_its_own_example(op):
    clean = torch.randn(1, 2, 4, requires_grad=True)
    batch = MaskedBatch.fromlist([torch.full((1, 5, 4), torch.nan), clean])
    out = op(batch).examples()[1]
    torch.testing.assert_close(out, op(clean))
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), clean) for y in (out, op(clean))))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_long_sums_keep_their_precision(dtype):
    batch = MaskedBatch.fromlist([torch.full((1, n), 0.1, dtype=dtype) for n in (200_000, 3)])
    assert_matches_loop(lambda x: (x.sum(), x.mean(1)), batch, strict=True)


@pytest.mark.parametrize(
    ("op", "kind"),
    [
        (lambda x: x[:, 2], IndexError),
        (lambda x: x + torch.ones(3, 4), RuntimeError),
        (lambda x: x.view(1, 3, 4), RuntimeError),
        (lambda x: x[:, 1:].amax(1), IndexError),
        (lambda x: torch.stack(x[:, 1:].unbind(1)), RuntimeError),
    ],
)
def test_the_loops_error_names_the_example_and_the_line(make, op, kind):
    with pytest.raises(kind) as caught:
        op(make((3, 1, 2), 4)[:, :2])
    assert "on example" in caught.value.__notes__[0]
    assert "test_rules.py" in caught.value.__notes__[0]
