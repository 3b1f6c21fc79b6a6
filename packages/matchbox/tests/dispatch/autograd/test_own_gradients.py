"""`torch.autograd.grad` of shared tensors gives each example's own gradient."""

import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import matchbox
from matchbox import BatchError, MaskedBatch
from matchbox.dispatch.autograd import replays
from matchbox.rules.nn import projections
from matchbox.testing import assert_matches_loop

LENGTHS = (3, 1, 6, 2, 6, 4)


class Sign(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.sign()

    @staticmethod
    def backward(ctx, gradient):
        return gradient


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w):
        ctx.save_for_backward(x, w)
        return x * w

    @staticmethod
    def backward(ctx, gradient):
        x, w = ctx.saved_tensors
        return gradient * w, (gradient * x).sum((0, 1))


class Model(nn.Module):
    """Runs `function(self, x)`, with these layers and parameters."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, nn.Parameter(torch.randn(part)) if type(part) is tuple else part)
        for parameter in self.parameters():
            nn.init.normal_(parameter, std=0.5)
        self.double()

    def forward(self, x):
        return self.function(self, x)


def ids(x):
    return x.argmax(-1)


def layer(module, before=lambda x: x):
    return Model(lambda m, x: m.a(before(x)), a=module)


def image(x):
    return x.mT.unsqueeze(-1) * x.mT.unsqueeze(-2)[..., :3]


def branches(m, x):
    h = m.a(x) if x.size(1) > 2 else m.b(x).tanh()
    return m.a(h) if x.sum() > 0 else h


def steps(m, x):
    h = x.new_zeros(1, 4)
    for t in range(x.size(1)):
        h = m.a(x[:, t], h)
    return h


def lstm_steps(m, x):
    state = x.new_zeros(1, 4), x.new_zeros(1, 4)
    for step in x.unbind(1):
        state = m.a(step, state)
    return state[0]


def halting(m, x):
    h = x.mean(1)
    for _ in range(x.size(1)):
        h = (m.a(h) + m.b(x).mean(1)).tanh()
    return h


def items(m, x):
    return torch.stack([m.a(step).tanh() * m.w for step in x.unbind(1)], 1)


def written(m, x):
    h = m.a(x)
    h[:, 0] = m.w
    return F.relu(h, inplace=True)


def dropped(m, x):
    wild = m.a(x / 0 if x.size(1) == 2 else x)
    return m.a(x) if x.size(1) == 2 else wild


def reversed_gradient(h):
    h.register_hook(lambda g: -2 * g)
    return h


def frozen(model, *names):
    for name in names:
        model.get_parameter(name).requires_grad_(False)
    return model


def recurrent(module, before=lambda x: x):
    return Model(lambda m, x: (out := m.a(before(x)))[0].sum() * out[1][-1], a=module)


def encoder():
    return nn.TransformerEncoderLayer(4, 2, 8, 0.0, batch_first=True)


def linear():
    return nn.Linear(4, 4)


# The layers that are also batched when each example has its own weights.
LAYERS = {
    "linear": lambda: layer(linear()),
    "wide": lambda: layer(nn.Sequential(nn.Linear(4, 70), nn.Tanh(), nn.Linear(70, 70, False))),
    "embedding": lambda: layer(nn.Embedding(4, 3), ids),
    "padding_idx": lambda: layer(nn.Embedding(4, 3, padding_idx=-2), ids),
    "layer_norm": lambda: layer(nn.LayerNorm(4)),
    "rms_norm": lambda: layer(nn.RMSNorm(4, eps=1e-3)),
    "group_norm": lambda: layer(nn.GroupNorm(2, 4), lambda x: x.mT),
    "instance_norm": lambda: layer(
        nn.InstanceNorm1d(4, affine=True), lambda x: x.mT.repeat(1, 1, 2)
    ),
    "batch_norm": lambda: layer(nn.BatchNorm1d(4).eval(), lambda x: x.mT),
    "conv1d": lambda: layer(nn.Conv1d(4, 6, 3, 2, 2, groups=2), lambda x: x.mT),
    "strided_conv": lambda: layer(nn.Conv2d(4, 2, (2, 3), (2, 1), (2, 1), (2, 1)), image),
    "pointwise": lambda: layer(nn.Conv1d(4, 2, 1), lambda x: x.mT),
    "conv2d": lambda: layer(nn.Conv2d(4, 2, 3, padding="same", dilation=2), image),
    "unbatched_conv": lambda: layer(nn.Conv1d(4, 2, 2, padding=1), lambda x: x[0].mT),
    "static_conv": lambda: layer(nn.Conv1d(1, 2, 2), lambda x: x.transpose(0, 1)),
    "transposed": lambda: layer(nn.ConvTranspose2d(4, 2, 3, 2, 1, 1), image),
    "transformer": lambda: layer(nn.TransformerEncoder(encoder(), 2, None, False)),
    "cross_attention": lambda: Model(
        lambda m, x: m.a(x[:, :1], x, x)[0], a=nn.MultiheadAttention(4, 2, batch_first=True)
    ),
    "tied": lambda: Model(lambda m, x: m.a(ids(x)).tanh() @ m.a.weight.t(), a=nn.Embedding(4, 3)),
    "branches": lambda: Model(branches, a=linear(), b=linear()),
}
BATCHED = LAYERS | {
    "masked": lambda: Model(lambda m, x: F.linear(x, m.w * (m.w > 0)) @ m.w.exp(), w=(4, 4)),
    "weight_norm": lambda: layer(nn.utils.parametrizations.weight_norm(linear())),
    "by_frequency": lambda: layer(nn.Embedding(4, 3, scale_grad_by_freq=True), ids),
    "straight_through": lambda: Model(lambda m, x: x @ Sign.apply(m.w), w=(4, 2)),
    "vector": lambda: Model(lambda m, x: x @ m.w / m.s + m.s, w=(4,), s=()),
    "decay": lambda: Model(lambda m, x: m.a(x).sum() + m.a.weight.square().sum(), a=linear()),
    "positions": lambda: Model(lambda m, x: x * m.w[:, : x.size(1)], w=(1, 8, 4)),
    "look_up": lambda: Model(lambda m, x: m.w[ids(x)], w=(4, 2)),
    "first_token": lambda: Model(lambda m, x: m.a(torch.cat([m.w, x], 1)), w=(1, 1, 4), a=linear()),
    "on_the_left": lambda: Model(lambda m, x: m.w @ x.mT, w=(2, 4)),
    "einsum": lambda: Model(lambda m, x: torch.einsum("btd,hde->bhte", x, m.w), w=(2, 4, 3)),
    "queries": lambda: Model(
        lambda m, x: m.a(m.w, x, x)[0], w=(1, 2, 4), a=nn.MultiheadAttention(4, 2, batch_first=True)
    ),
    "rnn_cell": lambda: Model(steps, a=nn.RNNCell(4, 4)),
    "gru_cell": lambda: Model(steps, a=nn.GRUCell(4, 4)),
    "lstm_cell": lambda: Model(lstm_steps, a=nn.LSTMCell(4, 4)),
    "halting": lambda: Model(halting, a=linear(), b=linear()),
    "items": lambda: Model(items, a=linear(), w=(4,)),
    "written": lambda: Model(written, a=linear(), w=(4,)),
    "dropped": lambda: Model(dropped, a=linear()),
    "filled": lambda: Model(
        lambda m, x: x.masked_fill(x > 0, m.s) + x.copysign(m.w) * m.w, s=(), w=(4,)
    ),
    "hooked_linear": lambda: Model(
        lambda m, x: reversed_gradient(m.b(m.a(x[0]))), a=linear(), b=linear()
    ),
    "hooked_norm": lambda: Model(
        lambda m, x: reversed_gradient(m.b(m.a(x))), a=linear(), b=nn.LayerNorm(4)
    ),
    "hooked_conv": lambda: Model(
        lambda m, x: reversed_gradient(m.b(m.a(x).mT)), a=linear(), b=nn.Conv1d(4, 2, 3, 1, 1)
    ),
    "hooked_weight": lambda: Model(lambda m, x: x @ reversed_gradient(m.w.t()), w=(2, 4)),
    "lstm": lambda: recurrent(nn.LSTM(4, 3, 2, batch_first=True, bidirectional=True)),
    "projected_lstm": lambda: recurrent(nn.LSTM(4, 3, 2, False, proj_size=2), lambda x: x[0]),
    "gru": lambda: recurrent(nn.GRU(4, 3, 2, bidirectional=True), lambda x: x * x.mT[:, :1].mT),
    "rnn": lambda: recurrent(nn.RNN(4, 3), lambda x: torch.cat([x, -x]).transpose(0, 1)),
    "checkpoint": lambda: Model(lambda m, x: checkpoint(m.a, x, use_reentrant=False), a=encoder()),
}
# Some op of these runs once for each example, but the whole backward pass does not.
OTHERS = {
    "first_state": lambda: Model(
        lambda m, x: m.a(m.b(x), (m.w, m.w * 2))[0],
        a=nn.LSTM(4, 4, batch_first=True),
        b=linear(),
        w=(1, 1, 4),
    ),
    "prelu": lambda: layer(nn.PReLU(4), lambda x: x.mT),
    "bilinear": lambda: Model(lambda m, x: m.a(x, x), a=nn.Bilinear(4, 4, 2)),
    "bag": lambda: layer(nn.EmbeddingBag(4, 3), ids),
    "custom": lambda: Model(lambda m, x: Scale.apply(m.a(x), m.w), a=linear(), w=(4,)),
    "per_example": lambda: Model(lambda m, x: matchbox.per_example(m.a)(x), a=linear()),
}
IN_TURN = {
    "distances": lambda: Model(lambda m, x: torch.cdist(m.a(x), m.w), a=linear(), w=(1, 3, 4)),
    "complex": lambda: Model(lambda m, x: (x * (m.w * 1j).exp()).imag, w=(4,)),
}
MODELS = BATCHED | OTHERS | IN_TURN


def gradients_of(model, **options):
    parameters = [p for p in model.parameters() if p.requires_grad]

    @matchbox.batch
    def gradients(x):
        loss = model(x).sin().sum()
        return torch.autograd.grad(loss, parameters, allow_unused=True, **options)

    return gradients


def check(function, x, **tolerances):
    """Returns the ops that fell back."""
    with matchbox.explain() as report:
        found = function(x)
    for at, example in enumerate(x.examples()):
        own = [g if g is None else g.examples()[at] for g in found]
        assert_close(own, list(function(example)), **tolerances)
    return {each.op for each in report.fallbacks}


@pytest.mark.parametrize("name", MODELS)
def test_each_example_gets_its_own_gradient(x, name, device):
    fallbacks = check(gradients_of(MODELS[name]().to(device)), x.to(device))
    assert not fallbacks if name in BATCHED else name in IN_TURN or "grad" not in fallbacks


@pytest.mark.parametrize("name", sorted(MODELS.keys() - {"distances", "bag"}))
def test_the_gradients_have_gradients(x, name):
    model = MODELS[name]()
    with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
        function = gradients_of(model, create_graph=True)
        assert_matches_loop(function, x, parameters=model.parameters())


@pytest.mark.parametrize(
    "name",
    [
        "tied",
        "conv1d",
        "transformer",
        "branches",
        "by_frequency",
        "gru_cell",
        "items",
        "lstm",
        "first_state",
    ],
)
def test_each_examples_own_hessian_vector_product(x, name):
    parameters = list((model := MODELS[name]()).parameters())

    @matchbox.batch
    def product(x):
        loss = model(x).sin().sum()
        first = torch.autograd.grad(loss, parameters, create_graph=True, materialize_grads=True)
        return torch.autograd.grad(sum(g.sum() for g in first), parameters, materialize_grads=True)

    with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
        fallbacks = check(product, x)
    assert not fallbacks or name in ("gru_cell", "items", "lstm", "first_state")


@pytest.mark.parametrize("name", LAYERS)
def test_maml_is_batched(x, name):
    model = LAYERS[name]()

    @matchbox.batch
    def adapted_loss(x):
        weights = dict(model.named_parameters())
        for _ in range(2):
            loss = functional_call(model, weights, (x,)).sin().sum()
            found = torch.autograd.grad(
                loss, list(weights.values()), create_graph=True, materialize_grads=True
            )
            weights = {key: w - 0.1 * g for (key, w), g in zip(weights.items(), found, strict=True)}
        return functional_call(model, weights, (x.cos(),))

    with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
        assert_matches_loop(adapted_loss, x, parameters=model.parameters(), strict=True)
    assert all(type(p) is nn.Parameter for p in model.parameters())


@pytest.mark.parametrize("name", ["transformer", "tied", "conv1d", "gru_cell", "masked"])
def test_autocast(x, name):
    function = torch.autocast("cpu", torch.bfloat16)(gradients_of(MODELS[name]().float()))
    assert not check(function, x.float(), rtol=0.1, atol=0.15)


@pytest.mark.parametrize("name", ["halting", "gru_cell", "lstm_cell", "lstm", "gru"])
def test_weights_whose_products_are_joined(x, name, monkeypatch):
    monkeypatch.setattr(projections, "_REUSED", 0)
    monkeypatch.setattr(projections, "_WIDE", 0)
    assert not check(gradients_of(MODELS[name]()), x)


@pytest.mark.parametrize("lengths", [(3,), (3, 3, 3), (1, 1), (0, 2, 5)])
@pytest.mark.parametrize("name", ["wide", "tied", "vector", "positions", "layer_norm", "branches"])
def test_any_lengths(make, name, lengths):
    assert not check(gradients_of(MODELS[name]()), make(lengths, 4))


@pytest.mark.parametrize(
    ("name", "parts"),
    [
        ("gru", "weight_ih_l0 bias_ih_l0 weight_hh_l0_reverse"),
        ("lstm", "weight_hh_l0 bias_ih_l1"),
        ("strided_conv", "weight"),
        ("strided_conv", "bias"),
    ],
)
def test_frozen_parameters(make, name, parts):
    model = frozen(MODELS[name](), *(f"a.{part}" for part in parts.split()))
    for lengths in (LENGTHS, (3, 3)):
        assert not check(gradients_of(model), make(lengths, 4).detach())


def test_operands_are_kept_only_where_own_gradients_are_expected(x, monkeypatch):
    monkeypatch.setattr(replays, "_was_asked", False)
    model, kept = MODELS["conv1d"](), []

    def loss(x):
        h = x + 1
        rows, out = weakref.ref(h._rows), model(h).sum()
        del h
        kept.append(rows() is not None)
        return out

    def gradient_of(loss):
        return torch.autograd.grad(loss, model.a.weight)

    matchbox.batch(loss)(x.detach())
    with matchbox.explain(strict=True):
        matchbox.batch(lambda x: torch.autograd.grad(loss(x), model.a.weight))(x.detach())
    assert kept == [False, True]

    monkeypatch.setattr(replays, "_was_asked", False)
    unforeseen = matchbox.batch(lambda x: gradient_of(model(x).sin().sum()))
    assert [check(unforeseen, x) for _ in range(2)] == [{"grad"}, set()]


def test_an_input_that_some_examples_do_not_use(x):
    model, idle = MODELS["branches"](), torch.ones(2, requires_grad=True)

    @matchbox.batch
    def gradient(x, w, **options):
        return torch.autograd.grad(model(x).sum(), w, **options)[0]

    for w in (model.b.weight, idle):
        assert_matches_loop(lambda x, w=w: gradient(x, w, allow_unused=True), x)
        assert_matches_loop(lambda x, w=w: gradient(x, w, materialize_grads=True), x)
        with pytest.raises(RuntimeError, match="allow_unused=True"):
            gradient(x, w)
    with pytest.raises(RuntimeError, match="does not require grad"):
        gradient(x, torch.ones(2))


def test_in_a_branch_with_batches_seeds_and_inputs_that_are_no_leaves(x):
    model = MODELS["linear"]()

    @matchbox.batch
    def gradients(x):
        w, h = model.a.weight.t(), model(x)
        outputs = [(h @ w).sin(), h, w.exp()]
        if x.size(1) > 2:
            return torch.autograd.grad(outputs, [w, h, model.a.weight], [x, x.cos(), w])
        return torch.autograd.grad(h.sum(), [model.a.bias] * 2)

    assert_matches_loop(gradients, x.detach(), strict=True)


@pytest.mark.parametrize("in_place", [False, True])
def test_descent_on_a_leaf_that_the_call_makes(x, in_place):
    @matchbox.batch
    def fit(x):
        w = torch.zeros(4, dtype=x.dtype, requires_grad=True)
        for _ in range(x.size(1)):
            (gradient,) = torch.autograd.grad((x @ w - 1).square().mean(), w)
            if in_place:
                with torch.no_grad():
                    w -= 0.1 * gradient
            else:
                w = w - 0.1 * gradient
        return w.detach()

    assert_matches_loop(fit, x, strict=True)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="Older versions take no dict.")
def test_inputs_by_name(x):
    model = MODELS["linear"]()

    @matchbox.batch
    def gradients(x):
        return torch.autograd.grad(model(x).sin().sum(), dict(model.named_parameters()))

    assert_matches_loop(gradients, x, strict=True)


def test_examples_that_were_reordered_after_the_layer(x):
    model = MODELS["linear"]()

    @matchbox.batch
    def gradient(h):
        return torch.autograd.grad(h.sin().sum(), model.a.weight, retain_graph=True)

    check(gradient, model(x).batch_select([5, 0, 0, 2, 1, 3]))


def test_dropout_has_the_mask_of_the_forward_pass(x):
    model = MODELS["linear"]()

    @matchbox.batch
    def gradient(x):
        out = F.dropout(model(x))
        return torch.autograd.grad(out.sum(), model.a.bias)[0], (out != 0).sum((0, 1)) * 2.0

    found, expected = gradient(x)
    assert_close(found.data, expected.data.double())


def test_a_hook_on_a_parameter_gets_each_examples_gradient(x):
    model = MODELS["branches"]()
    model.a.weight.register_hook(lambda g: g.clamp(-0.1, 0.1))
    check(gradients_of(model), x)


@pytest.mark.parametrize("decorate", [matchbox.batch, lambda function: function])
def test_a_hook_on_a_weight_that_was_transposed_before_the_call(x, decorate):
    weight = MODELS["linear"]().a.weight
    transposed = weight.t()
    transposed.register_hook(lambda g: g.clamp(-0.1, 0.1))

    def gradient(x):
        return torch.autograd.grad((x @ transposed).sin().sum(), weight, retain_graph=True)[0]

    found = decorate(gradient)(x).examples()
    torch.testing.assert_close(found, [gradient(own) for own in x.examples()])


def test_a_plain_tensor_that_comes_from_all_examples(x):
    model = MODELS["linear"]()
    centre = model(x).batch_mean(per="element")

    @matchbox.batch
    def gradient(x):
        return torch.autograd.grad((model(x) - centre).sin().sum(), model.a.bias, retain_graph=True)

    check(gradient, x)


def test_batch_norm_in_training_is_refused_unless_each_example_has_its_own(make):
    x, model = make((3, 2, 5), 4), layer(nn.BatchNorm1d(4), lambda x: x.mT)
    with pytest.raises(BatchError, match="pools all examples"):
        gradients_of(model)(x)

    @matchbox.batch
    def own(x, statistics):
        return F.batch_norm(x.mT, *statistics, x[0, 0], x[0, 1], training=True)

    assert_matches_loop(own, x, [None, None], strict=True)
    batched, looped = ([torch.zeros(4).double(), torch.ones(4).double()] for _ in range(2))
    own(x, batched)
    for example in x.examples():
        own(example, looped)
    assert_close(batched, looped)


def test_an_id_never_reaches_a_neighbours_table():
    tables = MaskedBatch.fromlist([torch.ones(1, n, 2) for n in (2, 3)])
    look_up = matchbox.batch(lambda x, table: F.embedding(x, table[0]))
    assert_matches_loop(
        look_up, MaskedBatch.fromlist(torch.tensor([[[1]], [[2]]])), tables, strict=True
    )
    for wrong in ([[[2]], [[0]]], [[[0]], [[-1]]]):
        with pytest.raises(IndexError):
            look_up(MaskedBatch.fromlist(torch.tensor(wrong)), tables)


TRANSFORMS = {
    "grad": lambda f, w: torch.func.grad(f)(w),
    "grad_and_value": lambda f, w: torch.func.grad_and_value(f)(w),
    "vmap": lambda f, w: torch.func.vmap(f)(torch.stack([w, -w])),
    "vmap_of_grad": lambda f, w: torch.vmap(torch.func.grad(f))(torch.stack([w, -w])),
    "jacrev": lambda f, w: torch.func.jacrev(f)(w),
    "jacfwd": lambda f, w: torch.func.jacfwd(f)(w),
    "hessian": lambda f, w: torch.func.hessian(f)(w),
    "jvp": lambda f, w: torch.func.jvp(f, (w,), (w.cos(),)),
    "vjp": lambda f, w: (pair := torch.func.vjp(f, w))[1](pair[0]),
    "functional.jacobian": lambda f, w: torch.autograd.functional.jacobian(f, w, True),
    "vectorized": lambda f, w: torch.autograd.functional.jacobian(f, w, vectorize=True),
    "functional.hessian": lambda f, w: torch.autograd.functional.hessian(f, w, True),
    "functional.jvp": lambda f, w: torch.autograd.functional.jvp(f, w, w.cos(), True),
    "functional.vjp": lambda f, w: torch.autograd.functional.vjp(f, w, create_graph=True),
    "functional.hvp": lambda f, w: torch.autograd.functional.hvp(f, w, w.cos(), True),
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms_of_a_closure(x, name):
    model, weight = MODELS["linear"](), torch.randn(4).double()

    @matchbox.batch
    def transformed(x):
        def loss(w):
            h = model(x) if x.size(1) > 2 else x
            return (h @ w).sin().sum()

        return TRANSFORMS[name](loss, weight), TRANSFORMS[name](loss, x[0, 0])

    assert_matches_loop(transformed, x, parameters=model.parameters())


@pytest.mark.parametrize("name", ["jvp", "hvp", "vhp"])
def test_products_with_a_batch_stay_batched(x, name):
    @matchbox.batch
    def product(x):
        transform = getattr(torch.autograd.functional, name)
        return transform(lambda v: v.sin().sum() if x.size(1) > 2 else v.exp().sum(), x, x.cos())

    assert_matches_loop(product, x, strict=True)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:There is a performance drop")
@pytest.mark.parametrize("name", ["tied", "branches", "gru_cell", "written", "conv1d"])
def test_transforms_around_a_decorated_call(x, name):
    model = MODELS[name]()
    weights = {key: w.detach() for key, w in model.named_parameters()}

    @matchbox.batch
    def loss(x, weights):
        return functional_call(model, weights, (x,)).sin().sum()

    for transform in (
        lambda f: torch.func.grad(f)(weights),
        lambda f: torch.func.jacrev(f)(weights),
        lambda f: torch.func.jvp(f, (weights,), (weights,)),
        lambda f: torch.vmap(f)({key: torch.stack([w, -w]) for key, w in weights.items()}),
    ):
        expected = transform(lambda w: sum(loss(example, w) for example in x.examples()))
        assert_close(transform(lambda w: loss(x, w).batch_sum()), expected)


def test_a_nan_that_a_transform_cannot_mend_is_refused(x):
    model = MODELS["dropped"]()
    loss = matchbox.batch(lambda x, weights: functional_call(model, weights, (x,)).sum())
    with pytest.raises(BatchError, match="cannot be mended"):
        torch.func.grad(lambda w: loss(x, w).batch_sum())(dict(model.named_parameters()))
