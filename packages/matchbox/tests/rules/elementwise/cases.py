"""Cases of elementwise ops."""

import torch
import torch.nn.functional as F

from matchbox.rules.elementwise.pointwise import NARY, SPECIAL, UNARY

from ..harness import Expression

INPUTS = {
    "u": lambda make, t, s: make(t, 2).sigmoid() * 0.8 + 0.1,  # In the domain of most ops.
    "r": lambda make, t, s: make(t, 1).sigmoid() + 1,
    "n": lambda make, t, s: make(t, 1, high=3),
}

# The arguments of the ops that do not take `u`, or `u, r`.
ARGUMENTS = {
    "acosh arccosh": lambda r: [r],
    "bitwise_not __invert__": lambda ids: [ids],
    "threshold": lambda u: [u, 0.5, 2.0],
    "mvlgamma multigammaln": lambda r: [r, 2],
    "polygamma": lambda u: [1, u],
    "addcmul addcdiv lerp": lambda u, r: [u, r, u.sqrt()],
    "gcd lcm bitwise_and bitwise_or bitwise_xor": lambda ids, n: [ids, n[..., 0]],
    "bitwise_left_shift bitwise_right_shift": lambda ids, n: [ids, n[..., 0]],
    "xlogy xlog1py": lambda u, r: [u, r],
    " ".join(["ldexp", *(name for name in SPECIAL if "polynomial" in name)]): lambda u, n: [u, n],
    # PyTorch lacks a gradient for these.
    "floor_divide heaviside nextafter igamma igammac": lambda u, r: [u.detach(), r.detach()],
    "gammainc gammaincc zeta": lambda r, u: [r.detach(), u.detach()],
}
ARGUMENTS = {name: given for names, given in ARGUMENTS.items() for name in names.split()}
SPACES = {"F": F, "torch": torch, "torch.Tensor": torch.Tensor}


def call(name, default, spaces):
    space = next(space for space in spaces if callable(getattr(spaces[space], name, None)))
    op, given = getattr(spaces[space], name), Expression.of(ARGUMENTS.get(name, default))
    code = f"{space}.{name}({given.code[1:-1]})"
    return Expression(code, given.names, lambda inputs: op(*given.run(inputs)))


def together(parts):
    names = tuple(dict.fromkeys(name for part in parts for name in part.names))
    code = ", ".join(part.code for part in parts)
    return Expression(code, names, lambda inputs: tuple(part.run(inputs) for part in parts))


def in_threes(names, default, spaces=SPACES):
    """A call of each of these ops. A case has a fixed cost, which three of them share."""
    calls = [call(name, default, spaces) for name in names]
    return [together(calls[start : start + 3]) for start in range(0, len(calls), 3)]


# The CUDA session moves batches with `cuda`. Draws are among the cases of `create`.
ELSEWHERE = ("cuda", "cpu", "empty_like", "rand_like", "randn_like")


# fmt: off
ANY_LENGTH = [
    *in_threes([name for name in UNARY.split() if name not in ELSEWHERE], lambda u: [u]),
    *in_threes(NARY.split(), lambda u, r: [u, r]),
    *in_threes(SPECIAL, lambda u: [u], {"torch.special": torch.special}),

    lambda x, y: x + y, lambda x, v: x - v, lambda v, x: v * x, lambda x: 2 / (x.abs() + 1),
    lambda x: 1 - x, lambda x: x ** 2, lambda x: 2 ** x, lambda x: -x, lambda x: x % 2,
    lambda ids: ids // 2, lambda x, w: x + w[0], lambda x, y: x > y, lambda x, y: (x > 0) & (y < 0),
    lambda x: ~(x > 0), lambda ids: ids + 1, lambda ids: ids / 2, lambda ids: ids * 0.5,
    lambda x, ids: x + ids[..., None], lambda ids: (ids << 2, 64 >> ids),
    lambda x: x.detach().float() + x.detach().sum(), lambda ids, x: ids * x.sum(),
    lambda x, t: x * t, lambda t, x: t * x, lambda ids, t: ids + t, lambda ids, t: ids / (t + 1),
    lambda w, t: w * t, lambda x, t: x + 0.5 * t, lambda x, z: x[:, :, None] * z[:, None],
    lambda m, x: m + x[..., :1], lambda m, z: m * z[:, None, :, 0],
    lambda ids, t: (ids ** t, t << ids),
    lambda t, ids: (t & ids, t | ids, t ^ ids, t >> ids, t // (ids + 1), t % (ids + 1)),
    lambda x: torch.threshold(x, 0.1, 2.0), lambda x, y: torch.add(x, y, alpha=2),
    lambda x, v: (torch.mul(input=x, other=v), torch.sin(input=x)),
    lambda x, y: torch.where(x > 0, x, y), lambda x: torch.where(x > 0, x, 0.0),
    lambda x, v, y: x.where(v > 0, y), lambda x: torch.where(x > 0, 1, 2),
    lambda x, t, s: (
        torch.where(x > 0, t, x),
        torch.where(x > 0, t, 0.5),
        torch.where(x.sum() > 0, t, s),
    ),
    lambda x, y: x.masked_fill(y > 0, -1.0), lambda x, y, t: x.masked_fill(y > 0, t),
    lambda x, v, z: x.masked_fill(v > 0, z.sum()), lambda x: x.clamp(min=0),
    lambda x, v: x.clamp(-v.abs(), v.abs()),
    lambda ids, s, x, t: (ids.clamp(1, s), x.clip(max=t / 4), x.clamp(-t, t)),
    lambda x, y: torch.max(x, y), lambda x: x.to(torch.float32), lambda ids, x: ids.to(x),
    lambda ids, x: ids.type_as(x), lambda x: x.type(torch.float32), lambda x: x.detach(),
    lambda x: x.numel(), lambda x: x.shape, lambda ids, w: ids[0].float() + w[0, :1],
    lambda x, t: x.half() * t, lambda x, t: x.bfloat16() + t, lambda ids, s: ids.byte() < s,
    lambda x: x.detach().half() * x.detach().sum(),
    lambda ids, w: ids.float().sum() + w.detach().sum(), lambda x, v, t: x.clone().add_(v).mul_(t),
    lambda x, v: x.clone().copy_(v), lambda x, t: (x.clone().fill_(t), x.clone().zero_()),
    lambda x, z: (torch.fill(x, z.sum()), torch.fill(x, 2)),
    lambda x: F.threshold_(x.clone(), 0.1, 2.0),
    lambda x: [
        op(x.clone()) for op in (F.elu_, F.celu_, F.selu_, F.hardtanh_, F.leaky_relu_, F.rrelu_)
    ],
    lambda x, y: (torch.complex(x, y).conj().imag, torch.complex(x, y).real),
    lambda u, r: torch.view_as_real(torch.polar(u, r)),
    lambda u, x: (torch.view_as_complex(u).abs(), torch.real(x), torch.imag(x.cdouble())),
    lambda x, w: (
        torch.bucketize(x, w[0].sort().values),
        torch.searchsorted(w[0].sort().values, x, right=True),
    ),
    lambda t: torch.bucketize(t, torch.arange(4)),
    lambda ids: torch.isin(ids, torch.arange(2), invert=True),
    lambda x, ids: (x.is_mps, torch.is_floating_point(ids), torch.is_complex(x), x.is_signed()),
]

NOT_EMPTY = [
    lambda x, t: x / t, lambda t, x: t / x, lambda x, t: x.half() / t,
]

READS_VALUES = [
    lambda x: torch.where(x > 0), lambda v: v[0, 0].item(), lambda x: x.cpu(),
    lambda x: x.tolist(), lambda v: v.tolist(), lambda x: x.sum().tolist(),
    lambda x: (x @ x.mT).tolist(), lambda v: v[:, :0].tolist(), lambda x: (x > 0).tolist(),
]

NO_RULE = [
    lambda x: x.detach().numpy(), lambda x, y, t: torch.add(x, y, alpha=t),
    lambda ids: torch.isin(ids, ids[:, :1]),
]
