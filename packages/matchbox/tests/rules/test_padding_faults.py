"""What goes wrong in code batched by padding, one test each, with and without the decorator."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import matchbox
from matchbox import BatchError, MaskedBatch
from matchbox.testing import assert_matches_loop


@pytest.fixture(params=[matchbox.batch, lambda function: function], ids=["decorated", "bare"])
def decorate(request):
    return request.param


@pytest.fixture
def check(decorate, device):
    def check(function, x, module=None):
        parameters = module.to(device, torch.float64).parameters() if module else ()
        assert_matches_loop(decorate(function), x.to(device), parameters=parameters, strict=True)

    return check


def test_an_op_with_no_rule_is_exact_and_named_with_its_line(x, decorate):
    area = decorate(lambda x: torch.trapezoid(x, dim=1))
    assert_matches_loop(area, x)
    with pytest.raises(
        BatchError, match=r"test_padding_faults.py:\d+: trapezoid ran once for each"
    ):
        assert_matches_loop(area, x, strict=True)


def test_any_number_of_dimensions_may_vary(make, check):
    video = make((2, 3, 1), 2, (4, 2, 5), (3, 6, 2))
    check(lambda x: (x.softmax(1) @ x.mT).amax((1, 3)), video)


@pytest.mark.parametrize("op", [torch.sqrt, torch.log, torch.reciprocal, lambda x: x / x.sum(1)])
def test_padding_makes_no_nan_gradient(x, check, op):
    check(lambda x: op(x.abs()).cumsum(1).amax(1), x)


def test_padded_input_may_hold_nan(decorate):
    data = torch.tensor([[4.0, torch.nan], [1.0, 9.0]], requires_grad=True)
    x = MaskedBatch(data, torch.tensor([[1, 0], [1, 1]]), (True,))
    decorate(lambda x: x.sqrt().sum())(x).backward()
    torch.testing.assert_close(data.grad, torch.tensor([[1 / 4, 0], [1 / 2, 1 / 6]]))


@pytest.mark.parametrize("draw", [F.dropout, F.dropout1d, torch.randn_like, torch.bernoulli])
def test_draws_are_independent(decorate, draw):
    x = MaskedBatch.fromlist([torch.full((1, 64, n), 0.5) for n in (3, 3, 2)])
    with matchbox.explain(strict=True):
        first, second, _ = decorate(lambda x: draw(x))(x).examples()
    assert not torch.equal(first, second)


def test_stacked_convolutions_and_group_norm(make, check):
    stack = nn.Sequential(
        nn.Conv1d(4, 6, 3, padding=2),
        nn.GroupNorm(2, 6),
        nn.Conv1d(6, 6, 4, stride=2, padding=1),
        nn.ConvTranspose1d(6, 2, 3, stride=2),
    )
    check(lambda x: stack(x), make(4, (9, 1, 14, 4)), stack)


def test_batch_norm_counts_real_positions_only(make, decorate):
    x, norm = make(4, (9, 1, 3)), nn.BatchNorm1d(4, momentum=1.0, dtype=torch.float64)
    out, real = decorate(lambda x: norm(x))(x), torch.cat(x.examples(), 2)
    torch.testing.assert_close(norm.running_mean, real.mean((0, 2)))
    torch.testing.assert_close(torch.cat(out.examples(), 2), norm(real))


def test_last_token_and_bidirectional_layers_follow_each_length(x, check):
    lstm = nn.LSTM(4, 3, 2, batch_first=True, bidirectional=True)

    def encode(x):
        out, (h, _) = lstm(x)
        return out[:, -1], h, torch.ones_like(x).cumsum(1)

    check(encode, x, lstm)


def test_a_mean_of_means_is_not_a_mean_of_tokens():
    losses = MaskedBatch.fromlist([torch.tensor([[8.0]]), torch.tensor([[0.0, 0.0, 0.0]])])
    assert losses.batch_mean(per="example") == 4
    assert losses.batch_mean(per="element") == losses.batch_sum() / losses.batch_numel() == 2


@pytest.mark.parametrize(
    "use",
    [
        lambda x: (x.size(1) / 2, (x.size(1) / 2).is_integer(), x.size(1).bit_length()),
        lambda x: x.size(1) // -4 + x.size(1) % -4,
        lambda x: x.size(1) ** -0.5 * x.float(),
        lambda x: x.half() * x.size(1),
        lambda x: x.to(torch.int8) + x.size(1),
        lambda x: x.int() * (x.size(1) / 4),
        lambda x: (x.size(1) > 2) + (x.size(1) > 3),
    ],
)
def test_a_size_promotes_and_divides_as_a_python_number(x, decorate, use):
    assert_matches_loop(decorate(use), x, strict=True)


def test_a_composite_of_pytorchs_runs_through_the_rules(x, check):
    attention = nn.MultiheadAttention(4, 2, batch_first=True)
    check(lambda x: attention(x, x, x), x, attention)
