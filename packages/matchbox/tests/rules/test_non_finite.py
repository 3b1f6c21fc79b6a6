"""With inf and NaN among the operands, a batch has them in the same places as the loop."""

import pytest
import torch
import torch.nn.functional as F
from torch import inf, nan, nn

import matchbox
from matchbox import MaskedBatch
from matchbox.masked.packing import like
from matchbox.testing import assert_matches_loop
from matchbox.values.base import unpack

from .harness import CASES, NEED_TORCH_2_13, each_group, evaluate, prepare

pytestmark = pytest.mark.filterwarnings("ignore")

# Each goes to random places of one run's operands. A zero changes the formula of some gradients.
POISONS = [[inf], [-inf], [nan], [inf, -inf], [inf, 0, 0], [nan, 0, 0], [-inf] * 6]
# The gradient at NaN depends on whether a vector or a scalar instruction meets the element.
NO_ONE_ANSWER_FOR_NAN = ("elu", "relu6", "hardtanh", "hardswish")
# The loop's backward pass raises at a matrix that is not finite.
NO_GRADIENT = ("linalg.cond",)
# Only the examples are poisoned here.
FINITE_PARAMETERS = (
    "F.batch_norm(x.mT",  # PyTorch's formula depends on the strides.
    "torch.addmm(v, w, w)",  # The examples' gradients are added before they meet the shared `w`.
)


def poison(inputs, values, plain):
    tensors = [x._rows for x in inputs.values() if isinstance(x, MaskedBatch)]
    tensors += [x.detach() for x in inputs.values() if plain and type(x) is torch.Tensor]
    tensors = [x for x in tensors if x.is_floating_point() and x.numel()]
    for value in values if tensors else ():
        x = tensors[torch.randint(len(tensors), ())]
        x[tuple(torch.randint(size, ()) for size in x.shape)] = value


def mismatch(make, case, seed):
    torch.manual_seed(seed)
    values = POISONS[seed % len(POISONS)]
    if nan in values and any(name in case.code for name in NO_ONE_ANSWER_FOR_NAN):
        return None
    if any(name in case.code for name in NO_GRADIENT):
        return None
    lengths = "empty" if seed % 5 == 4 and case.kind == "ANY_LENGTH" else "uneven"
    (expression, inputs, anchor), parameters = prepare(case, make, lengths, "cpu")
    poison(inputs, values, plain=not case.code.startswith(FINITE_PARAMETERS))
    try:
        assert_matches_loop(evaluate, expression, inputs, anchor, parameters=parameters)
    except AssertionError as error:
        return f"{case.code}, seed {seed}: {error}"
    except RuntimeError:  # An op that checks its values must do so in both.
        with pytest.raises(RuntimeError):
            list(map(expression, unpack(inputs, anchor._lanes)))
        with pytest.raises(RuntimeError):
            evaluate(expression, inputs, anchor)
    return None


@pytest.mark.exhaustive
@each_group
def test_every_case(make, group):
    wrong = [
        mismatch(make, case, seed)
        for case in CASES
        if case.group == group and case.kind not in ("RANDOM", "NO_RULE")
        if case.code not in NEED_TORCH_2_13 or torch.__version__ >= "2.13"
        for seed in range(2 * len(POISONS))
    ]
    assert not any(wrong), "\n".join(filter(None, wrong))


@pytest.mark.parametrize("value", [inf, -inf, nan])
@pytest.mark.parametrize(
    "op",
    [
        lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True),
        lambda x: torch.einsum("btc,bsd->bt", x, x[:, :1].expand_as(x)),
        lambda x: F.interpolate(x.mT, x.size(1), mode="linear"),
        lambda x: x.prod(1),
        lambda x: x.cumprod(1),
        lambda x: torch.var_mean(x, 1),
        lambda x: torch.cdist(x, x),
        lambda x: F.group_norm(x.mT, 2),
    ],
)
def test_the_report_says_why_an_op_ran_per_example(make, op, value):
    x = make((3, 2, 5), 4)
    x._rows[1, 0, 0], x._rows[4, 0, 1] = value, 0
    assert_matches_loop(op, x)
    with pytest.raises(matchbox.BatchError, match="inf or NaN"), matchbox.explain(strict=True):
        op(x)


def test_a_position_that_no_window_reads_stays_out_of_the_gradient():
    examples = [torch.randn(1, 2, length) for length in (5, 8)]
    examples[0][..., -1] = inf
    layer = nn.Conv1d(2, 2, 2, stride=2)
    layer(MaskedBatch.fromlist(examples)).sum().backward()
    assert layer.weight.grad.isfinite().all()


def test_running_statistics_are_updated_once(make):
    x = make(2, (3, 5, 4), dtype=torch.float32)
    x._rows[4, 0, 0] = inf
    ours, loops = (nn.InstanceNorm1d(2, track_running_stats=True) for _ in range(2))
    torch.testing.assert_close(ours(x).examples(), list(map(loops, x.examples())), equal_nan=True)
    torch.testing.assert_close(ours.running_mean, loops.running_mean, equal_nan=True)


def test_large_values_are_not_taken_for_infinite(make):
    x = make(2, (3, 5), dtype=torch.float16)
    with matchbox.explain(strict=True):
        assert like(x, torch.full_like(x._rows, 60_000)).var(2).data.eq(0).all()


def test_smoothed_labels_whose_weights_add_up_to_zero(make):
    x, weight = make((2, 3), 2)[0], torch.tensor([0.0, 1.0]).double()

    def loss(x):
        return F.cross_entropy(x, torch.zeros_like(x[:, 0]).long(), weight, label_smoothing=0.1)

    assert_matches_loop(loss, x)


@pytest.mark.parametrize("shape", [(4,), (2, 4)])
@pytest.mark.parametrize("length", [3, 20])
def test_attention_on_equal_lengths(shape, length):
    x = MaskedBatch.fromlist(torch.randn(2, 1, *shape[:-1], length, 4).double())
    x._rows.view(-1)[0] = nan
    assert_matches_loop(lambda x: F.scaled_dot_product_attention(x, x, x), x)


@pytest.mark.usefixtures("unchecked")
@pytest.mark.parametrize("size", [3, 7])
def test_linear_interpolation_reads_the_loops_positions(make, size):
    """A weight of zero spreads NaN too, forward and backward."""
    x = make(2, (3, 7, 4))
    x._rows[1::3] = nan
    assert_matches_loop(lambda x: F.interpolate(x, size, mode="linear").square(), x, strict=True)
