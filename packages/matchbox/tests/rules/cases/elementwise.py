"""Cases for `test_rules.py`: elementwise."""

import torch
import torch.nn.functional as F

from matchbox.rules.elementwise.pointwise import NARY, SPECIAL, UNARY

INPUTS = {
    "u": lambda make, t, s: make(t, 2).sigmoid() * 0.8 + 0.1,  # In the domain of most ops.
    "r": lambda make, t, s: make(t, 1).sigmoid() + 1,
    "n": lambda make, t, s: make(t, 1, high=3),
}

ARGUMENTS = {
    "acosh arccosh": "r",
    "bitwise_not __invert__": "ids",
    "threshold": "u, 0.5, 2.0",
    "mvlgamma multigammaln": "r, 2",
    "polygamma": "1, u",
    "addcmul addcdiv lerp": "u, r, u.sqrt()",
    "gcd lcm bitwise_and bitwise_or bitwise_xor": "ids, n[..., 0]",
    "bitwise_left_shift bitwise_right_shift": "ids, n[..., 0]",
    "xlogy xlog1py": "u, r",
    "ldexp": "u, n",
    # PyTorch lacks a gradient for these.
    "floor_divide heaviside nextafter igamma igammac": "u.detach(), r.detach()",
    "gammainc gammaincc zeta": "r.detach(), u.detach()",
}
ARGUMENTS = {name: given for names, given in ARGUMENTS.items() for name in names.split()}


def calls(names, default, space=None):
    for name in names:
        owner = space or (
            "torch" if hasattr(torch, name) and not callable(getattr(F, name, None)) else "F"
        )
        if not space and not callable(getattr({"torch": torch, "F": F}[owner], name, None)):
            owner = "torch.Tensor"
        given = "u, n" if "polynomial" in name else ARGUMENTS.get(name, default)
        yield f"{owner}.{name}({given})"


def in_threes(codes):
    """A case has a fixed cost, which these small ones share."""
    codes = list(codes)
    return "\n".join(", ".join(codes[start : start + 3]) for start in range(0, len(codes), 3))


# The CUDA session moves batches with `cuda`. Draws are among the cases of `creation`.
ELSEWHERE = ("cuda", "cpu", "empty_like", "rand_like", "randn_like")

ANY_LENGTH = f"""
{in_threes(calls([name for name in UNARY.split() if name not in ELSEWHERE], "u"))}
{in_threes(calls(NARY.split(), "u, r"))}
{in_threes(calls(SPECIAL, "u", "torch.special"))}
x + y; x - v; v * x; 2 / (x.abs() + 1); 1 - x; x ** 2; 2 ** x; -x; x % 2; ids // 2; x + w[0]; x > y
(x > 0) & (y < 0); ~(x > 0); ids + 1; ids / 2; ids * 0.5; x + ids[..., None]; ids << 2, 64 >> ids
x.detach().float() + x.detach().sum(); ids * x.sum(); x * t; t * x; ids + t; ids / (t + 1); w * t
x + 0.5 * t; x[:, :, None] * z[:, None]; m + x[..., :1]; m * z[:, None, :, 0]; ids ** t, t << ids
t & ids, t | ids, t ^ ids, t >> ids, t // (ids + 1), t % (ids + 1); torch.threshold(x, 0.1, 2.0)
torch.add(x, y, alpha=2); torch.mul(input=x, other=v), torch.sin(input=x)
torch.where(x > 0, x, y); torch.where(x > 0, x, 0.0); x.where(v > 0, y); torch.where(x > 0, 1, 2)
torch.where(x > 0, t, x), torch.where(x > 0, t, 0.5), torch.where(x.sum() > 0, t, s)
x.masked_fill(y > 0, -1.0); x.masked_fill(y > 0, t); x.masked_fill(v > 0, z.sum())
x.clamp(min=0); x.clamp(-v.abs(), v.abs()); ids.clamp(1, s), x.clip(max=t / 4), x.clamp(-t, t)
torch.max(x, y); x.to(torch.float32); ids.to(x); ids.type_as(x); x.type(torch.float32); x.detach()
x.numel(); x.shape; ids[0].float() + w[0, :1]; x.half() * t; x.bfloat16() + t; ids.byte() < s
x.detach().half() * x.detach().sum(); ids.float().sum() + w.detach().sum()
x.clone().add_(v).mul_(t); x.clone().copy_(v); x.clone().fill_(t), x.clone().zero_()
torch.fill(x, z.sum()), torch.fill(x, 2); F.threshold_(x.clone(), 0.1, 2.0)
[op(x.clone()) for op in (F.elu_, F.celu_, F.selu_, F.hardtanh_, F.leaky_relu_, F.rrelu_)]
torch.complex(x, y).conj().imag, torch.complex(x, y).real; torch.view_as_real(torch.polar(u, r))
torch.view_as_complex(u).abs(), torch.real(x), torch.imag(x.cdouble())
torch.bucketize(x, w[0].sort().values), torch.searchsorted(w[0].sort().values, x, right=True)
torch.bucketize(t, torch.arange(4)); torch.isin(ids, torch.arange(2), invert=True)
"""

READS_VALUES = """
torch.where(x > 0); v[0, 0].item(); x.cpu()
torch.equal(x, x), x.equal(y), x.equal(z), ids.equal(ids.clamp(max=2))
torch.allclose(x, x + 0.1, atol=0.2), x.allclose(v); ids[0, 0].is_nonzero()
"""

NOT_EMPTY = """
x / t; t / x; x.half() / t
"""

NO_RULE = """
x.tolist(); x.detach().numpy(); torch.add(x, y, alpha=t); torch.isin(ids, ids[:, :1])
"""
