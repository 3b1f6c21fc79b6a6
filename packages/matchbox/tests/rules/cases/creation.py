"""Cases for `test_rules.py`: constructors and random draws."""

ANY_LENGTH = """
torch.arange(t); torch.arange(s, s + t); torch.arange(t, 0, -2); torch.zeros(1, t, 2)
torch.arange(0, 9, s + 1); torch.arange(0.5, t + 1, 0.75), torch.arange(end=t, dtype=torch.float64)
torch.ones(t, s); x.new_zeros(1, t); x.new_ones(x.shape); x.new_full((s,), 3.0); torch.tensor(t)
torch.full((t, 2), 7); torch.full((2, s), t / 2), x.new_full((t,), s); torch.full((t,), ids.sum())
torch.full_like(x, 3), torch.full_like(x, s), torch.full_like(w, t); torch.scalar_tensor(t)
torch.eye(t); torch.eye(t, s, dtype=torch.bool), torch.eye(3, t); torch.linspace(0, 1, t)
torch.linspace(-t, s, 5); torch.logspace(0, 1, t), torch.logspace(s, 1, t, base=2)
torch.tensor([t, s]); torch.tensor([[t, 0.5], [ids.sum(), 1]]); torch.as_tensor((t, 2))
x.new_tensor([t, 1]), torch.as_tensor(x, dtype=torch.float32)
torch.ones(t, requires_grad=True).is_leaf, torch.eye(t, requires_grad=True).requires_grad
"""

READS_VALUES = """
torch.arange(ids.sum()); torch.zeros(2, ids.max()); torch.binomial(ids * 2.0, torch.ones(t))
"""

RANDOM = """
torch.empty(t, 2), x.new_empty(s), torch.empty_like(x); torch.rand(t), torch.randn(2, s)
torch.rand_like(x), torch.randn_like(w); torch.randint(5, (t,)), torch.randint(-t, s, (2, t))
torch.randint_like(x, 3), torch.randint_like(ids, 1, t + 1); torch.randperm(t), torch.randperm(4)
torch.normal(x, y.abs()), torch.normal(0.0, w.abs()), torch.normal(v), torch.normal(x, t)
torch.normal(0.0, 1.0, (t, 2)), torch.normal(t, 0.5, size=(2,))
torch.bernoulli(x.sigmoid()), x.clone().bernoulli_(v.sigmoid()), x.clone().bernoulli_(0.3)
torch.poisson(x.abs()); F.rrelu(x, training=True)
x[0].exp().multinomial(2); m[0].exp().multinomial(1); x[..., 0].exp().multinomial(t)
x[0, :, 0].exp().multinomial(3, replacement=True); F.gumbel_softmax(x, dim=1, hard=True)
F.gumbel_softmax(x, tau=0.5); x.clone().normal_().uniform_().exponential_().random_(3)
x.clone().geometric_(0.5).cauchy_().log_normal_()
"""
