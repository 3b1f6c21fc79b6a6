"""Loops that read `x[:, t]` or write `out[:, t]` cost what their steps hold, and no more."""

import pytest
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import matchbox
from matchbox import MaskedBatch
from matchbox.mutation import writes
from matchbox.testing import assert_matches_loop

pytestmark = pytest.mark.usefixtures("as_if_large")

READS = [
    "x[:, t]",
    "x[0, t]",
    "x[:, t, :]",
    "x[..., t, :]",
    "x[:, t : t + 1][:, 0]",
    "x[:, t : t + 3].sum(1)",
    "x.select(1, t)",
    "torch.select(x, dim=1, index=t)",
    "x.narrow(1, t, 1).squeeze(1)",
    "x[:, -1 - t]",
    "x[:, x.size(1) - 1 - t]",
    "x[:, torch.tensor(t)]",
    "x[0][t]",
    "x.transpose(0, 1)[t]",
    "x.squeeze(0).mT[:, t]",
    "x[..., 1:][:, t, :1]",
    "x.index_select(1, torch.tensor([t]))[:, 0]",
    "torch.index_select(x, 1, x.new_full((2,), t).long()).sum(1)",
    "x.gather(1, torch.full((1, 1, 4), t))[:, 0]",
    "x.gather(1, x.new_full((1, 1, 1), t).long())[:, 0]",
    "x[:, t, :1] + x.new_ones(1, 4)",
]


def reading(code):
    read = eval(f"lambda x, t: {code}")

    def loop(x):
        h = x.new_zeros(1, 4)
        for t in range(x.size(1)):
            h = (h + read(x, t)).tanh()
        return h

    return loop


def own_position(x):
    h, t = x.new_zeros(1, 4), x.size(1) - 1
    while t >= 0:
        h = (h + x[:, t]).tanh()
        t -= 2 if h.sum() > 0 else 1
    return h


def position_in_a_tensor(x):
    out, t = torch.zeros_like(x), (x[0, 0, 0] > 0).long()
    while t < x.size(1):
        out[:, t] = x[:, t] + out[:, t - 1]
        t += 1
    return out


def assigned(x):
    h, out = x.new_zeros(1, 4), x.new_zeros(1, x.size(1), 4)
    for t in range(x.size(1)):
        h = (h + x[:, t]).tanh()
        out[:, t] = h
    return out


def added(x):
    out = torch.ones(1, x.size(1), 4, dtype=x.dtype)
    for t in range(x.size(1)):
        out[:, t] += x[:, t].sin()
        out[0, t // 2, 1:] -= x[0, t, :3]
    return out


def copied(x):
    out = x * 2
    for t in range(x.size(1)):
        out[:, t].copy_(x[:, -1 - t])
        out.narrow(1, t, 1).add_(1)
        out[:, t][0, 2:] = x[0, t, :2]
    return out


def recurrence(x):
    out = x.clone()
    for t in range(1, x.size(1)):
        before = out[:, t - 1]
        out[:, t] = (before + x[:, t]).tanh()
    return out


def into_a_plain_tensor(x):
    longest = x.maxsize(1) if hasattr(x, "maxsize") else x.size(1)
    out = torch.zeros(1, longest + 1, 4, dtype=x.dtype)
    for t in range(x.size(1)):
        out[:, t + 1] += (out[:, t] + x[:, t]).tanh()
    return out[:, : x.size(1) + 1]


def in_branches(x):
    out = torch.zeros_like(x)
    for t in range(x.size(1)):
        if x[0, t, 0] > 0:
            out[:, t] = x[:, t].exp()
        elif x[0, t, 1] > 0:
            out[:, t : t + 2] += out[:, t - 1] + x[:, t]
    return out


def keeping_every_view(x):
    out, steps = x.clone(), []
    for t in range(x.size(1)):
        steps.append(out[:, t])
        out[:, t // 2] += x[:, t].cos()
    return out, torch.stack(steps, 1)


def while_unbound(x):
    out = x.detach().clone()
    for t, step in enumerate(out.unbind(1)):
        step += 1
        out[:, (t + 1) % x.size(1)] += step
    return out * x


def through_a_view(x):
    out = x.clone()
    steps = out.transpose(0, 1)[:, 0]
    for t in range(x.size(1)):
        steps[t] = (steps[t - 1] + x[0, t]).tanh()
        steps[t, 1] += 1
    return out


def chained(x):
    out = torch.zeros_like(x)
    for t in range(x.size(1)):
        out[0][t] = (x[0][t] + out[0][t - 1]).tanh()
        out.mT[0][:, t] += 1
    return out


def through_halves(x):
    out = x * 1
    front, back = out[..., :2], out[..., 2:]
    out += 1
    for t in range(x.size(1)):
        front[:, t] = (x[:, t, 2:] + back[:, t]).tanh()
        back[:, -1 - t] += x[:, t, :2]
    return out, front, back


def through_chunks(x):
    fixed = x.detach()  # PyTorch refuses these writes if they have a gradient.
    out = torch.zeros_like(x)
    front, back = out.chunk(2, -1)
    for t in range(x.size(1)):
        front[:, t], back[:, t] = fixed[:, t, 2:].sin(), fixed[:, t, :2]
    return out * x, back


def beside_a_view(x):
    out = torch.zeros_like(x)
    turned, heads = out.transpose(0, 1), out.view(1, -1, 2, 2)
    for t in range(x.size(1)):
        out[:, t] = (x[:, t] + turned[t - 1]).tanh()
    return turned, heads


def into_a_copy(x):
    turned = x.mT
    out = turned.contiguous()
    for t in range(x.size(1)):
        out[..., t] += x[:, t] * 2
    return out, turned


def under_no_grad(x):
    out = x + 1
    with torch.no_grad():
        for t in range(x.size(1)):
            out[:, t] += out[:, t - 1]
    return out


LOOPS = [
    *(pytest.param(reading(code), id=code) for code in READS),
    own_position,
    position_in_a_tensor,
    assigned,
    added,
    copied,
    recurrence,
    into_a_plain_tensor,
    in_branches,
    keeping_every_view,
    while_unbound,
    through_a_view,
    chained,
    through_halves,
    through_chunks,
    beside_a_view,
    into_a_copy,
    under_no_grad,
]


def batch(lengths, requires_grad=False):
    examples = [torch.randn(1, length, 4, dtype=torch.float64) for length in lengths]
    return MaskedBatch.fromlist(examples).requires_grad_(requires_grad)


@pytest.mark.parametrize("lengths", [(9, 1, 6, 2, 9), (7, 7), (2, 1)])
@pytest.mark.parametrize("loop", LOOPS)
def test_matches_the_loop(loop, lengths):
    for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode):
        with mode():
            assert_matches_loop(matchbox.batch(loop), batch(lengths), strict=True)


class Elements(TorchDispatchMode):
    """Counts the elements that ops make or change."""

    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func is torch.ops.aten.index_put_.default:
            self.count += args[2].numel()
        elif isinstance(result, Tensor) and not func.is_view:
            self.count += result.numel()
        return result


def cost(loop, lengths, requires_grad):
    x = batch(lengths, requires_grad)
    with Elements() as elements:
        result = matchbox.batch(loop)(x)
        if requires_grad:
            sum(y.batch_sum() for y in (result if type(result) is tuple else [result])).backward()
    return elements.count / sum(lengths)


@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize("even", [False, True])
@pytest.mark.parametrize("loop", LOOPS)
def test_a_step_costs_the_same_however_long_the_examples(loop, even, requires_grad):
    short, long = (
        cost(loop, [n] * 2 if even else range(n, n // 2, -2), requires_grad) for n in (12, 60)
    )
    assert long < 1.3 * short


def test_a_write_does_not_visit_the_views_of_all_earlier_steps(monkeypatch):
    visits, real = [], writes.aliasing_lanes
    monkeypatch.setattr(writes, "aliasing_lanes", lambda *args: visits.append(1) or real(*args))
    matchbox.batch(keeping_every_view)(batch((100, 50)))
    assert len(visits) < 20 * 100


def test_an_example_that_reads_no_step_stays_out_of_the_gradient():
    weight = torch.ones(4, dtype=torch.float64, requires_grad=True)

    @matchbox.batch
    def function(x):
        y, out = (x * weight).sqrt(), torch.zeros_like(x)
        for t in range(x.size(1)):
            out[:, t] = (x[:, t] * weight).sqrt()
        return y[:, 0] + y[:, 1] + out[:, 2] if x.size(1) > 5 else x[:, 0]

    x = batch((8, 5, 9)).abs()
    assert_matches_loop(function, x * (x.size(1) != 5), parameters=[weight], strict=True)


@pytest.mark.parametrize("way", ["grad", "hook", "retain", "inputs"])
def test_a_view_that_steps_read_through_has_its_gradient(way):
    @matchbox.batch
    def function(x):
        outer = (x * 2)[0]
        view, seen = outer.mT, []
        loss = sum(view[:, t].sin().sum() for t in range(x.size(1)))
        if way == "grad":
            return torch.autograd.grad(loss, [outer, view])
        if way == "inputs":
            loss.backward(inputs=[outer])
            return outer.grad
        outer.register_hook(seen.append) if way == "hook" else outer.retain_grad()
        torch.autograd.grad(loss, x) if way == "hook" else loss.backward()
        return seen or outer.grad

    x = batch((9, 5, 6), True)
    found = function(x)
    expected = [function(own.detach().requires_grad_()) for own in x.examples()]
    if isinstance(found, MaskedBatch):
        found, expected = [found], [[own] for own in expected]
    for own, wanted in zip(found, zip(*expected, strict=True), strict=True):
        torch.testing.assert_close(own.examples(), list(wanted))


def test_a_view_made_in_a_branch_is_the_branchs_own():
    @matchbox.batch
    def function(x):
        out = x * 2
        if x.size(1) > 5:
            view = out[0]
            view.unsqueeze_(0)
            view += 1
            return out, view, out.mT
        return out, x, x

    assert_matches_loop(function, batch((9, 5, 6)), strict=True)


def test_a_write_under_no_grad_through_a_view_made_there():
    @matchbox.batch
    def function(x):
        out = x * 2
        with torch.no_grad():
            out[0][0] += 1
            out.unsqueeze(3)[:, :1] += 1
        return out

    assert_matches_loop(function, batch((9, 5, 6)), strict=True)


def test_second_derivatives():
    @matchbox.batch
    def function(x):
        (gradient,) = torch.autograd.grad(recurrence(x).pow(2).sum(), x, create_graph=True)
        return gradient

    assert_matches_loop(function, batch((9, 5, 6)), strict=True)


def test_gradients_that_the_user_sees_are_whole_and_stay_so():
    @matchbox.batch
    def function(x):
        out, seen = x * 1, []
        for t in range(4):
            out[:, t] = x[:, t] * x[:, t + 1]
            if t == 1:
                out.register_hook(seen.append)
        loss = out[:, 2].sum() + (out[:, 0] + out[:, 3] + out[:, 1]).pow(2).sum()
        seed = torch.ones_like(out)
        found = [torch.autograd.grad(loss, y, retain_graph=True)[0] for y in (out, x, x)]
        found += torch.autograd.grad(out, x, seed, retain_graph=True)
        return found, seen, seed

    assert_matches_loop(function, batch((9, 5, 6)), strict=True)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoints(reentrant):
    gradients = []
    x = batch((9, 5, 6), True)
    for run in (lambda f, x: f(x), lambda f, x: checkpoint(f, x, use_reentrant=reentrant)):
        x.grad, first = None, x[:, 0]
        (run(matchbox.batch(recurrence), x).sum(1) * first).batch_sum().backward()
        gradients.append(x.grad.data)
    torch.testing.assert_close(*gradients)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_forward_mode():
    forward = torch.autograd.forward_ad

    @matchbox.batch
    def function(x):
        with forward.dual_level():
            return forward.unpack_dual(recurrence(forward.make_dual(x, x.cos()))).tangent

    assert_matches_loop(function, batch((9, 5, 6)))


def test_a_view_follows_its_base_through_a_change_of_rank():
    @matchbox.batch
    def function(x):
        step = x[:, 1]
        x[:, 1] = x[:, 0]
        x.unsqueeze_(0)
        x += 1
        return step

    assert_matches_loop(function, batch((9, 5, 6)), strict=True)


def test_a_view_of_a_view_sees_a_write_after_one_for_other_examples():
    @matchbox.batch
    def function(x):
        step, long, kept = x[:, 1], x.size(1) > 5, []
        if long:
            kept.append(step[0])
        if not long:
            x[:, 1] = 1
        if long:
            x[:, 1] = 2
        return [inner + 0 for inner in kept]

    assert_matches_loop(function, batch((9, 5, 6)), strict=True)


def test_a_bad_position_in_a_tensor_changes_nothing():
    out = MaskedBatch.fromlist([torch.zeros(1, 8)] * 2)
    t = MaskedBatch.fromlist([torch.tensor([1]), torch.tensor([8])])[0]
    with pytest.raises(IndexError) as caught:
        out[:, t] = 1
    assert "example 1" in caught.value.__notes__[0]
    assert not out.data.any()
