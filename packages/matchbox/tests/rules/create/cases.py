"""Cases of constructors and random draws."""

import torch
import torch.nn.functional as F

# fmt: off
ANY_LENGTH = [
    lambda t: torch.arange(t, -t, -1.0, dtype=torch.int64),
    lambda t: torch.arange(t), lambda s, t: torch.arange(s, s + t),
    lambda t: torch.arange(t, 0, -2), lambda t: torch.zeros(1, t, 2),
    lambda s: torch.arange(0, 9, s + 1),
    lambda t: (torch.arange(0.5, t + 1, 0.75), torch.arange(end=t, dtype=torch.float64)),
    lambda t, s: torch.ones(t, s), lambda x, t: x.new_zeros(1, t), lambda x: x.new_ones(x.shape),
    lambda x, s: x.new_full((s,), 3.0), lambda t: torch.tensor(t), lambda t: torch.full((t, 2), 7),
    lambda s, t, x: (torch.full((2, s), t / 2), x.new_full((t,), s)),
    lambda t, ids: torch.full((t,), ids.sum()),
    lambda x, s, w, t: (torch.full_like(x, 3), torch.full_like(x, s), torch.full_like(w, t)),
    lambda t: torch.scalar_tensor(t), lambda t: torch.eye(t),
    lambda t, s: (torch.eye(t, s, dtype=torch.bool), torch.eye(3, t)),
    lambda t: torch.linspace(0, 1, t), lambda t, s: torch.linspace(-t, s, 5),
    lambda t, s: (torch.logspace(0, 1, t), torch.logspace(s, 1, t, base=2)),
    lambda t, s: torch.tensor([t, s]), lambda t, ids: torch.tensor([[t, 0.5], [ids.sum(), 1]]),
    lambda t: torch.as_tensor((t, 2)),
    lambda x, t: (x.new_tensor([t, 1]), torch.as_tensor(x, dtype=torch.float32)),
    lambda t: (
        torch.ones(t, requires_grad=True).is_leaf,
        torch.eye(t, requires_grad=True).requires_grad,
    ),
]

READS_VALUES = [
    lambda ids: torch.arange(ids.sum()), lambda ids: torch.zeros(2, ids.max()),
    lambda ids, t: torch.binomial(ids * 2.0, torch.ones(t)),
]

RANDOM = [
    lambda t, x, s: (torch.empty(t, 2), x.new_empty(s), torch.empty_like(x)),
    lambda t, s: (torch.rand(t), torch.randn(2, s)),
    lambda x, w: (torch.rand_like(x), torch.randn_like(w)),
    lambda t, s: (torch.randint(5, (t,)), torch.randint(-t, s, (2, t))),
    lambda x, ids, t: (torch.randint_like(x, 3), torch.randint_like(ids, 1, t + 1)),
    lambda t: (torch.randperm(t), torch.randperm(4)),
    lambda x, y, w, v, t: (
        torch.normal(x, y.abs()),
        torch.normal(0.0, w.abs()),
        torch.normal(v),
        torch.normal(x, t),
    ),
    lambda t: (torch.normal(0.0, 1.0, (t, 2)), torch.normal(t, 0.5, size=(2,))),
    lambda x, v: (
        torch.bernoulli(x.sigmoid()),
        x.clone().bernoulli_(v.sigmoid()),
        x.clone().bernoulli_(0.3),
    ),
    lambda x: torch.poisson(x.abs()), lambda x: F.rrelu(x, training=True),
    lambda x: x[0].exp().multinomial(2), lambda m: m[0].exp().multinomial(1),
    lambda x, t: x[..., 0].exp().multinomial(t),
    lambda x: x[0, :, 0].exp().multinomial(3, replacement=True),
    lambda x: F.gumbel_softmax(x, dim=1, hard=True), lambda x: F.gumbel_softmax(x, tau=0.5),
    lambda x: x.clone().normal_().uniform_().exponential_().random_(3),
    lambda x: x.clone().geometric_(0.5).cauchy_().log_normal_(),
]
