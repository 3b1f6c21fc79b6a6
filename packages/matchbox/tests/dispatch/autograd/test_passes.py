"""Hooks, checkpoints, grad modes and gradients."""

import functools

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import matchbox
from matchbox import BatchError
from matchbox.testing import assert_matches_loop

either_way = pytest.mark.parametrize("decorate", [matchbox.batch, lambda f: f], ids=["@", "bare"])


def unit(gradient):
    """Depends on the example's whole gradient, so packed rows would give another answer."""
    return gradient / gradient.norm()


class Gate(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4, dtype=torch.float64)

    def forward(self, x):
        return self.linear(x) if x.size(1) > 2 else x.tanh()


@either_way
def test_tensor_hook_sees_each_examples_gradient(x, decorate):
    def f(x):
        y = x.tanh()
        view = y.transpose(1, 2)
        early = view * 3
        view.register_hook(unit)
        return early, view.sin(), y * 2

    assert_matches_loop(decorate(f), x, strict=True)


def test_tensor_hook_in_a_branch_may_branch_too(x):
    @matchbox.batch
    def f(x):
        y = x * 2
        if y.size(1) > 1:
            y.register_hook(matchbox.batch(lambda g: unit(g) if g.size(1) > 3 else -g))
        return y.sin()

    assert_matches_loop(f, x, strict=True)


def test_tensor_hook_can_be_removed(x):
    y = x.requires_grad_() * 2
    y.register_hook(lambda g: g * 0).remove()
    y.sum().backward()
    assert (x.grad == 2).all().data.all()


def test_tensor_hook_of_the_wrong_shape_raises(x):
    y = x.requires_grad_() * 2
    y.register_hook(lambda g: g[:, :1])
    with pytest.raises(RuntimeError, match="shape of its tensor"):
        y.sum().backward()


def test_a_view_retains_only_its_own_gradient(x):
    y = x.requires_grad_() * 1
    view = y.transpose(1, 2)
    view.retain_grad()
    (view.sum() + y.sum()).backward()
    assert (view.grad == 1).all().data.all()


def test_a_module_with_hooks_may_branch_and_so_may_a_decorated_hook(x):
    @matchbox.batch
    def residual(module, args, kwargs, out):
        return out + args[0] if out.sum() > 0 else out

    gate, seen = Gate(), []
    gate.register_forward_pre_hook(lambda _, args: args[0][:, :4])
    gate.register_forward_hook(lambda module, *_: seen.append(module))
    gate.register_forward_hook(residual, with_kwargs=True)
    f = matchbox.batch(lambda x: gate(x))
    assert_matches_loop(f, x, parameters=gate.parameters(), strict=True)
    assert set(seen) == {gate}


@either_way
def test_backward_hooks_of_a_module(x, decorate):
    linear = nn.Linear(4, 4, dtype=torch.float64)
    linear.register_full_backward_pre_hook(lambda _, outputs: (unit(outputs[0]),))
    linear.register_full_backward_hook(lambda _, inputs, outputs: (inputs[0] * outputs[0].max(),))
    f = decorate(lambda x: linear(x.sin()).cos())
    assert_matches_loop(f, x, parameters=linear.parameters(), strict=True)


def test_the_deprecated_backward_hook_is_refused(x):
    linear = nn.Linear(4, 4, dtype=torch.float64)
    linear.register_backward_hook(lambda *_: None)
    with pytest.raises(BatchError, match="register_full_backward_hook"):
        matchbox.batch(lambda x: linear(x))(x)


def test_a_module_with_its_own_call_is_batched_inside(x):
    class Doubled(Gate):
        def __call__(self, x):
            return 2 * super().__call__(x)

    gate = Doubled()
    assert_matches_loop(matchbox.batch(lambda x: gate(x)), x, parameters=gate.parameters())


def after_backward(f, x, module):
    """A reentrant checkpoint allows only `backward()`, which the oracle does not use."""
    module.zero_grad()
    x = x.detach().requires_grad_()
    f(x).square().sum().backward()
    return x.grad, [p.grad.clone() for p in module.parameters()]


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("decorated", [False, True])
def test_checkpoint(x, reentrant, decorated):
    gate = Gate()
    layer = gate if decorated else gate.linear

    def block(x, length, scale):
        return layer(x).softmax(1) * length * scale

    def f(x, wrap):
        inner = functools.partial(block, scale=x.detach().mean(1, keepdim=True))
        if decorated and x.size(1) == 1:
            return x
        return wrap(inner, x.sin(), x.size(1))

    run = matchbox.batch(f) if decorated else f
    saving = functools.partial(checkpoint, use_reentrant=reentrant)
    with matchbox.explain(strict=True):
        actual = after_backward(lambda x: run(x, saving), x, gate)
    expected = after_backward(lambda x: run(x, lambda g, *args: g(*args)), x, gate)
    torch.testing.assert_close(actual[0].examples(), expected[0].examples())
    torch.testing.assert_close(actual[1], expected[1])


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoint_draws_the_same_numbers_again(x, reentrant):
    @matchbox.batch
    def f(x):
        return checkpoint(lambda x: x * torch.rand(4), x, use_reentrant=reentrant)

    out = f(x.requires_grad_())
    out.sum().backward()
    torch.testing.assert_close((x.grad * x).examples(), out.examples())


@either_way
def test_gradient_with_respect_to_a_batch(x, decorate):
    linear = nn.Linear(4, 4, dtype=torch.float64)

    def penalty(x):
        (gradient,) = torch.autograd.grad(linear(x).tanh().mean(), x, create_graph=True)
        return (gradient.norm() - 1) ** 2

    assert_matches_loop(decorate(penalty), x, parameters=linear.parameters(), strict=True)


def test_gradient_inside_a_branch(x):
    @matchbox.batch
    def f(x):
        if x.size(1) > 2:
            return torch.autograd.grad(x.sin(), [x], [x.cos()], create_graph=True)[0]
        return x

    assert_matches_loop(f, x, strict=True)


def test_gradient_of_a_shared_tensor_needs_no_decorator(x):
    weight = torch.ones(4, dtype=x.dtype, requires_grad=True)
    assert_matches_loop(lambda x: torch.autograd.grad((x * weight).sum(), weight), x, strict=True)


@either_way
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_grad_modes_leave_nothing_behind(x, decorate, mode):
    linear = nn.Linear(4, 4, dtype=torch.float64)

    def f(x):
        y = linear(x)
        y[:, -1] += 1
        return (y @ y.mT).softmax(-1).cumsum(1).mean(1)

    with mode():
        out = decorate(f)(x)
        torch.testing.assert_close(out.examples(), [f(e) for e in x.examples()])
    assert not out.requires_grad
    # The index maps that were cached just now must be fit for autograd.
    assert_matches_loop(decorate(f), x, parameters=linear.parameters(), strict=True)


def test_the_fallback_hands_kernels_an_ordinary_gradient(make):
    """BatchNorm's kernel misreads a gradient whose leading 1 has a small stride."""
    weight, ones = torch.randn(3, dtype=torch.float64, requires_grad=True), torch.ones(3).double()

    def f(x):
        return torch.ops.aten.native_batch_norm(x, weight, None, ones, ones, False, 0.1, 1e-5)[0]

    assert_matches_loop(f, make(3, (4, 2), (5, 3)), parameters=[weight])


def zeroed(x):
    x.grad.zero_()


def edited(x):
    last = x.grad[:, -1]
    x.grad.clamp_(-0.5, 0.5)
    x.grad[:, 0] = 3
    x.grad *= 2
    return last.clone()


def replaced(x):
    x.grad = x.grad.flip(1)


def dropped(x):
    x.grad = None


def copied(x):
    copy = x.grad.mT.contiguous()
    x.grad.zero_()
    return copy.clone()


def clipped(x):
    return torch.nn.utils.clip_grad_norm_([x], 0.1)


@pytest.mark.parametrize("change", [zeroed, edited, replaced, dropped, copied, clipped])
@pytest.mark.parametrize("decorate", [matchbox.batch, lambda f: f])
def test_changes_to_a_gradient_last(x, change, decorate):
    @decorate
    def twice(x):
        x = x.detach().requires_grad_()
        x.square().sum().backward()
        seen = change(x)
        x.sin().sum().backward()
        return seen, x.grad

    assert_matches_loop(twice, x)


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.Adam])
def test_optimising_the_examples_themselves(x, kind):
    def descend(x):
        x = x.detach().clone().requires_grad_()
        optimizer = kind([x], lr=0.1)
        for _ in range(3):
            optimizer.zero_grad()
            x.sin().sum().backward()
            optimizer.step()
        return x.detach()

    assert_matches_loop(descend, x)


def test_retained_gradient_follows_writes(x):
    def retained(x):
        y = x.detach().requires_grad_() * 2
        y.retain_grad()
        y.mul_(3)
        y[:, 0] = 1
        y.square().sum().backward()
        return y.grad

    assert_matches_loop(retained, x)


@pytest.mark.parametrize("which", [0, 1])
def test_write_without_gradient_spares_a_copy(x, which):
    def write(x):
        pair = x, x.mT.contiguous()
        with torch.no_grad():
            pair[which].add_(1)
        return [y.detach() for y in pair]

    assert_matches_loop(write, x)


def test_views_whose_ranks_differ_follow_writes(x):
    @matchbox.batch
    def write(x):
        view = x.squeeze()
        view.add_(1)
        x.mul_(2)
        return x, view

    assert_matches_loop(write, x)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("transform", [torch.vmap, torch.func.grad, torch.func.jacrev])
def test_transforms_of_torch_func_run_for_each_example(x, transform):
    assert_matches_loop(matchbox.batch(lambda x: transform(lambda v: v.sin().sum())(x)), x)


def test_grad_of_a_value_that_is_a_plain_tensor_for_some_examples():
    start = torch.ones(1, 3, requires_grad=True)

    @matchbox.batch
    def slope(x, again):
        first = start * 2
        h = first if x.size(1) > 2 else x.sum(1) * start
        return torch.autograd.grad((h.sin() + (first if again else 0)).sum(), h)[0]

    x = matchbox.MaskedBatch.fromlist([torch.ones(1, n, 3) for n in (2, 4, 3)])
    expected = [slope(own, False) for own in x.examples()]
    torch.testing.assert_close(slope(x, False).examples(), expected)
    with pytest.raises(matchbox.BatchError, match="under another name"):
        slope(x, True)


@pytest.mark.parametrize("again", [None, "first", "second"])
def test_a_hook_on_a_chosen_value_sees_its_whole_gradient_or_raises(make, again):
    def step(x):
        first = h = x.sum(1) * 2
        for row in x.unbind(1)[2:]:
            h = (h + row).tanh()
        second = h
        h = h if x.size(1) % 2 else h.sin()
        h.register_hook(unit)
        return h.square() + (first if again == "first" else second if again else 0)

    if again is None:
        assert_matches_loop(matchbox.batch(step), make((1, 4, 5, 2), 3))
    else:
        with pytest.raises(BatchError, match="would miss a part"):
            assert_matches_loop(matchbox.batch(step), make((1, 4, 5, 2), 3))
