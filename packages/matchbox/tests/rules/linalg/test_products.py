"""Products, distances and their padding, beyond the cases."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from matchbox import MaskedBatch
from matchbox.testing import assert_matches_loop


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.ops = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if not func.is_view and "view" not in func.__name__ and "empty" not in func.__name__:
            self.ops.append(func.__name__.split(".")[0])
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("dims", [None, (False, True, False)])
def test_attention_on_equal_lengths_is_one_kernel(dims):
    x = MaskedBatch.fromlist(torch.randn(3, 1, 2, 5, 8), dims)
    with Recorder() as recorder:
        F.scaled_dot_product_attention(x, x, x)
    assert recorder.ops == ["_scaled_dot_product_flash_attention_for_cpu"]


def test_a_shared_matrix_on_either_side_is_one_product(x):
    w = torch.randn(4, 4).double()
    with Recorder() as recorder:
        _ = x @ w, w @ x.mT
    assert recorder.ops == ["mm", "bmm"]


@pytest.mark.parametrize(
    "op",
    [
        lambda x, w: x @ w,
        lambda x, w: x @ x.mT,
        lambda x, w: x[0].mv(w[0]),
        lambda x, w: x[0, :, 0].dot(x[0, :, 1]),
        lambda x, w: torch.addmm(w[0], x[0], w),
        lambda x, w: torch.einsum("btc,bsc->bts", x, x),
        lambda x, w: torch.einsum("btc,c->btc", x, w[0]),
        lambda x, w: torch.linalg.vecdot(x, x),
        lambda x, w: torch.cdist(x.bfloat16(), w),
    ],
)
def test_autocast_gives_the_dtype_of_the_loop(make, device, op):
    x, w = make((3, 2, 5), 4, dtype=torch.float32).to(device), torch.randn(4, 4, device=device)
    with torch.autocast(device, torch.bfloat16), torch.no_grad():
        assert_matches_loop(op, x, w, strict=True, rtol=0.05, atol=0.1)


def test_autocast_dtype_may_depend_on_an_example_of_length_one(make):
    x = make((0, 1, 3), 4, dtype=torch.float32)
    with torch.autocast("cpu"), torch.no_grad():
        assert_matches_loop(torch.einsum, "btc,btd->cd", x, x)


@pytest.mark.parametrize(
    "op",
    [
        lambda x: x[..., :1] @ x.new_ones(4, 4)[None],  # Only einsum stretches an inner size.
        lambda x: x[..., :1] @ x[..., :1].mT.float(),
        lambda x: torch.bmm(x, x.mT.expand(2, -1, -1)),
        lambda x: torch.addmm(x, x[0], x.new_ones(4, 4)),
        lambda x: torch.einsum("btt->b", x[..., :1]),
        lambda x: torch.einsum("btc->tt", x),
        lambda x: F.scaled_dot_product_attention(x, x, x, (x @ x.mT).expand(2, -1, -1)),
    ],
)
def test_what_the_loop_rejects_is_rejected(x, op):
    for argument in (x.examples()[0], x):
        with pytest.raises(RuntimeError):
            op(argument)


def test_complex_products_conjugate_their_first_operand(make):
    a, b = (make((3, 1, 2), dtype=torch.complex128)[0] for _ in range(2))
    assert_matches_loop(lambda a, b: (a.vdot(b), torch.linalg.vecdot(a, b)), a, b, strict=True)


def test_few_points_are_at_distance_zero_from_themselves_beside_many(make):
    x = (make((3, 30), 4, dtype=torch.float32) + 10).requires_grad_()
    distances = torch.cdist(x, x).examples()[0][0].diagonal()
    distances.sum().backward()
    assert not distances.any()
    assert not x.grad.examples()[0].any()


@pytest.mark.usefixtures("unchecked")
def test_padding_meets_no_infinity_in_a_third_operand():
    x = MaskedBatch.fromlist([torch.ones(1, 1), torch.ones(1, 3)])
    scale = MaskedBatch.fromlist([torch.full((1, 2), torch.inf)] * 2)
    with torch.no_grad():
        assert_matches_loop(torch.einsum, "bt,bc,bt->bc", x, scale, x, strict=True)


def test_a_write_through_an_einsum_that_only_permutes(x):
    def change(x):
        torch.einsum("btc->bct", x).mul_(2)
        return x

    assert_matches_loop(change, x)


def test_second_derivatives_pass_through_padding():
    def total(*examples):
        x = MaskedBatch.fromlist(examples)
        return (x @ x.mT @ x).batch_sum()

    examples = [torch.randn(1, n, 2, dtype=torch.float64, requires_grad=True) for n in (1, 3)]
    assert torch.autograd.gradgradcheck(total, examples)


def test_autocast_leaves_a_product_in_place_alone(make):
    weight = torch.randn(4, 4)

    @torch.autocast("cpu")
    def update(x):
        return x[0].clone().addmm_(x[0], weight)

    assert_matches_loop(update, make((3, 1, 5), 4, dtype=torch.float32))
