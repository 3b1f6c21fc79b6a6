"""Where CUDA and MPS behave otherwise than the CPU. Each is imitated, so that no GPU is needed."""

import copy
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import matchbox
from matchbox import MaskedBatch
from matchbox.masked.packing import like
from matchbox.rules.operands.size_groups import SizeGroups
from matchbox.testing import assert_matches_loop
from matchbox.values.base import unpack
from matchbox.values.number import Number

from . import harness
from .harness import CASES, NEED_TORCH_2_13, each_group, evaluate, prepare

aten = torch.ops.aten
pytestmark = pytest.mark.filterwarnings("ignore")


def cases(group, leave=()):
    """The cases that have a rule, and that the loop gets right in every release."""
    found = (case for case in CASES if case.code not in NEED_TORCH_2_13)
    return [c for c in found if c.group == group and c.kind not in ("NO_RULE", *leave)]


class Watch(TorchDispatchMode):
    """Collects the kernels for which `matters(op, args, kwargs)` holds."""

    def __init__(self, matters):
        super().__init__()
        self.matters, self.seen = matters, set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if self.matters(op, args, kwargs or {}):
            self.seen.add(op.overloadpacket.__name__)
        return op(*args, **(kwargs or {}))


def backward(results):
    tensors = [x for x in tree_leaves(results) if isinstance(x, torch.Tensor) and x.requires_grad]
    if tensors:
        sum(x.sum().real for x in tensors).backward(retain_graph=True)


def kernels(matters, make, case, dtype=torch.float64):
    """The kernels that matter, forward and backward: the loop's, and the batch's."""
    (expression, inputs, anchor), _ = prepare(case, make, "uneven", "cpu", dtype)
    for name, x in inputs.items():
        if isinstance(x, MaskedBatch) and x.is_floating_point():
            inputs[name] = like(x, x._rows.detach().requires_grad_().clone())
    examples = tree_map_only(torch.Tensor, torch.clone, unpack(inputs, anchor._lanes))
    with Watch(matters) as looped:
        try:
            backward([expression(own) for own in examples])
        except RuntimeError:
            if dtype == torch.float64:
                raise
            return set(), set()  # PyTorch has no kernel for this dtype.
    with Watch(matters) as batched:
        backward(unpack(evaluate(expression, inputs, anchor), anchor._lanes))
    return looped.seen, batched.seen


def adds_halves_in_place(op, args, kwargs):
    """Whether a scatter adds twice to one half-precision element, and so rounds in between."""
    name = op.overloadpacket.__name__.strip("_")
    puts = name in ("put", "index_put", "index_put_impl") and args[3:4] == (True,)
    if not (puts or name in ("index_add", "scatter_add")) or args[0].dtype != torch.bfloat16:
        return False
    at = 2 if puts else 3
    ones = torch.ones(args[at].shape)
    counts = op(torch.zeros(args[0].shape), *args[1:at], ones, *args[at + 1 :])
    spare = name == "index_add" and args[1] == 0  # Some rules read a constant from a last row.
    return bool((counts[: -1 if spare else None] > 1).any())


@pytest.mark.exhaustive
@each_group
def test_no_rule_adds_in_half_precision_where_the_loop_does_not(make, group):
    found = {c.code: kernels(adds_halves_in_place, make, c, torch.bfloat16) for c in cases(group)}
    assert not [code for code, (looped, batched) in found.items() if batched and not looped]


@pytest.mark.parametrize(
    "stretch",
    [
        lambda gate, x: gate * x,
        lambda gate, x: gate.expand_as(x),
        lambda gate, x: gate.repeat(1, x.size(1), 1),
        lambda gate, x: gate.repeat_interleave(x.size(1), 1),
        lambda gate, x: gate[:, x[0, :, 0].long() - 1],
        lambda gate, x: F.pad(gate.mT, (0, x.size(1) - 1), "replicate"),
        lambda gate, x: F.interpolate(gate.mT, x.size(1)),
    ],
)
def test_a_long_sum_of_half_precision_gradients(stretch):
    lengths = (1024, 2048)
    x = MaskedBatch.fromlist([torch.ones(1, n, 2, dtype=torch.bfloat16) for n in lengths])
    gates = [torch.ones(1, 1, 2, dtype=torch.bfloat16, requires_grad=True) for _ in lengths]
    with Watch(adds_halves_in_place) as watch, matchbox.explain(strict=True):
        out = stretch(MaskedBatch.fromlist(gates), x)
        out.float().sum().backward()
    assert out.dtype == torch.bfloat16
    assert not watch.seen
    assert [gate.grad.tolist() for gate in gates] == [[[[n, n]]] for n in lengths]


def test_an_example_that_is_selected_many_times():
    example = torch.ones(1, 2, dtype=torch.bfloat16, requires_grad=True)
    MaskedBatch.fromlist([example]).batch_select([0] * 512).sum().backward()
    assert example.grad.tolist() == [[512, 512]]


def test_a_slice_of_half_precision_rows_is_not_widened(make):
    x = make((3, 5), 2, dtype=torch.bfloat16).requires_grad_()
    with Watch(lambda op, args, kwargs: kwargs.get("dtype") == torch.float32) as watch:
        x[:, 1:], x[:, -1], x.flip(1)
    assert not watch.seen


def is_unwaited(op, args, kwargs):
    flag = kwargs.get("non_blocking") or (op is aten.copy_.default and args[2:] == (True,))
    return flag and args[0].numel()


@pytest.mark.exhaustive
@each_group
def test_only_cuda_gets_a_copy_that_is_not_waited_for(make, group):
    """MPS reads the source later, when it may be freed. `meta` stands in for it."""
    for case in cases(group, ["READS_VALUES"]):
        args, _ = prepare(case, make, "uneven", "meta")
        with Watch(is_unwaited) as watch, torch.device("meta"):
            evaluate(*args)
        assert not watch.seen, case.code


@pytest.mark.parametrize(
    "move",
    [
        lambda x: x.to("meta", non_blocking=True),
        lambda x: x.to("meta", torch.float64, True),
        lambda x: x.to("meta", torch.float64, True, True),
    ],
)
def test_the_rows_of_a_branch_are_copied_before_they_are_freed(x, move):
    @matchbox.batch
    def some(x):
        return move(x).is_meta if x.size(1) > 2 else True

    with Watch(is_unwaited) as watch, matchbox.explain(strict=True):
        assert some(x)
    assert not watch.seen


# Under `torch.use_deterministic_algorithms`, CUDA's scatters change to a repeatable kernel, and
# these raise. A rule that raises falls back, but that is too late in the backward pass.
UNREPEATABLE = """avg_pool3d _adaptive_avg_pool2d _adaptive_avg_pool3d adaptive_max_pool2d
    adaptive_max_pool3d max_pool3d_with_indices upsample_linear1d upsample_bilinear2d
    upsample_bicubic2d upsample_trilinear3d _upsample_bilinear2d_aa _upsample_bicubic2d_aa
    reflection_pad1d reflection_pad2d reflection_pad3d _ctc_loss grid_sampler_2d grid_sampler_3d"""
UNREPEATABLE = {*(f"{name}_backward" for name in UNREPEATABLE.split()), "put", "put_", "cumsum"}


def is_unrepeatable(op, args, kwargs):
    return op.overloadpacket.__name__ in UNREPEATABLE and args[0].is_floating_point()


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.exhaustive
@each_group
def test_no_rule_is_less_repeatable_than_the_loop(make, group):
    found = {case.code: kernels(is_unrepeatable, make, case) for case in cases(group)}
    assert not {code: ours - loops for code, (loops, ours) in found.items() if ours - loops}


@pytest.mark.usefixtures("deterministic")
def test_sums_are_repeatable_on_request(make, device):
    x = make((3000, 10, 5000), 8, dtype=torch.float32).to(device).requires_grad_()

    def run():
        with matchbox.explain(strict=True):
            out = (x - x.mean(1, keepdim=True)).square().sum(1)
        return out.data, torch.autograd.grad(out.sum(), x)[0].data

    torch.testing.assert_close(run(), run(), rtol=0, atol=0)


@pytest.mark.usefixtures("deterministic")
def test_a_kernel_that_refuses_to_be_repeatable_is_left_for_the_loops(x):
    def refuse(op, args, kwargs):
        if op is aten.median.dim:
            raise RuntimeError("median CUDA with indices output has no deterministic algorithm")

    with Watch(refuse):
        assert_matches_loop(torch.median, x)


@pytest.mark.usefixtures("deterministic")
def test_ctc_is_left_to_cudnn_where_only_that_is_repeatable(make):
    scores, labels = make((4, 6), 3)[0].to("meta"), (make((1, 2), high=2)[0] + 1).int()
    with pytest.raises(matchbox.BatchError, match="does not cover"), matchbox.explain(strict=True):
        F.ctc_loss(scores, labels, (scores.size(0),), (labels.size(0),))


def test_one_layout_is_padded_on_two_devices(make):
    """As CTC's scores and targets are."""
    x = make((3, 1, 2))
    groups = SizeGroups.of(x._lanes, x._sizes(), 1, torch.device("meta"))
    assert groups.pad(x.to("meta"), 0)[0].is_meta
    (padded,) = groups.pad(x, 0)
    torch.testing.assert_close(padded[:, 0], x.data[groups.members[0]] * x.mask[groups.members[0]])


@pytest.mark.exhaustive
@each_group
def test_no_plan_is_reused_on_another_device(make, group):
    def on_meta(x):
        x = copy.deepcopy(x) if isinstance(x, torch.nn.Module) else x
        return x.to("meta") if hasattr(x, "to") and not isinstance(x, Number) else x

    def mixes_devices(op, args, kwargs):
        return any(type(x) is torch.Tensor and x.is_meta for x in tree_leaves((args, kwargs)))

    for case in cases(group, ["READS_VALUES"]):
        (expression, inputs, anchor), _ = prepare(case, make, "uneven", "cpu")
        with torch.device("meta"):
            evaluate(expression, {name: on_meta(x) for name, x in inputs.items()}, anchor)
        with Watch(mixes_devices) as watch, matchbox.explain(strict=True):
            evaluate(expression, inputs, anchor)
        assert not watch.seen or "meta" in case.code, case.code


# CUDA's autocast lists, as in ATen/autocast_mode.h.
LOWERED = """conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d convolution
    prelu addmm addmv addr matmul einsum mm mv linalg_vecdot linear addbmm baddbmm bmm lstm_cell
    gru_cell rnn_tanh_cell rnn_relu_cell scaled_dot_product_attention"""
WIDENED = """acos asin cosh erfinv exp expm1 log log10 log2 log1p reciprocal rsqrt sinh tan pow
    softplus layer_norm native_layer_norm rms_norm group_norm frobenius_norm cosine_similarity
    poisson_nll_loss cosine_embedding_loss nll_loss nll_loss2d hinge_embedding_loss kl_div l1_loss
    smooth_l1_loss huber_loss mse_loss margin_ranking_loss multilabel_margin_loss soft_margin_loss
    triplet_margin_loss multi_margin_loss binary_cross_entropy_with_logits dist cdist logsumexp norm
    upsample_nearest1d upsample_nearest2d upsample_nearest3d _upsample_nearest_exact1d
    _upsample_nearest_exact2d _upsample_nearest_exact3d upsample_linear1d upsample_bilinear2d
    upsample_trilinear3d upsample_bicubic2d _upsample_bilinear2d_aa _upsample_bicubic2d_aa"""
WIDENED_BY_DEFAULT = """prod softmax log_softmax cumprod cumsum linalg_vector_norm
    linalg_matrix_norm sum"""
PROMOTED = "addcdiv addcmul atan2 bilinear cross dot vdot index_put tensordot scatter_add"


def is_eligible(x):
    return isinstance(x, torch.Tensor) and x.is_floating_point() and x.dtype != torch.float64


def autocast_kernel(op, name):
    def kernel(*args, **kwargs):
        dtype = torch.get_autocast_dtype("cpu")
        found = {x.dtype for x in tree_leaves((args, kwargs)) if is_eligible(x)}
        if name in PROMOTED.split() and torch.float32 not in found and found - {dtype}:
            raise RuntimeError("Unexpected floating ScalarType in at::autocast::prioritize")
        if name in WIDENED.split() or (name in PROMOTED.split() and torch.float32 in found):
            dtype = torch.float32
        if name not in WIDENED_BY_DEFAULT.split():
            args, kwargs = tree_map_only(is_eligible, lambda x: x.to(dtype), (args, kwargs))
        elif is_eligible(args[0]) and torch.dtype not in map(type, tree_leaves((args, kwargs))):
            kwargs["dtype"] = torch.float32
        with torch.autocast("cpu", enabled=False):
            return op(*args, **kwargs)

    return kernel


@pytest.fixture(scope="module")
def cuda_lists():
    """The CPU's autocast follows CUDA's lists, inside PyTorch's composite ops too."""
    known = f"{LOWERED} {WIDENED} {WIDENED_BY_DEFAULT} {PROMOTED}".split()
    listed = torch._C._dispatch_has_kernel_for_dispatch_key
    with torch.library._scoped_library("aten", "IMPL") as library, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # About replacing kernels.
        for full in torch._C._dispatch_get_all_op_names():
            name, _, overload = full.removeprefix("aten::").partition(".")
            if name in known and listed(full, "AutocastCUDA"):
                op = getattr(getattr(aten, name), overload or "default")
                library.impl(op, autocast_kernel(op, name), "AutocastCPU")
            elif full.startswith("aten::") and listed(full, "AutocastCPU"):
                library.impl(full, torch.library.fallthrough_kernel, "AutocastCPU")
        yield


@pytest.mark.exhaustive
@pytest.mark.usefixtures("cuda_lists")
@each_group
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_cudas_autocast_gives_the_loops_dtypes(make, group, dtype):
    harness.assert_autocast_matches_loop(make, group, dtype, "cpu")


@pytest.mark.usefixtures("cuda_lists")
@pytest.mark.parametrize(
    ("op", "dtype"),
    [
        (lambda x: x.size(1) / x, torch.float32),
        (lambda x: x ** x.size(1), torch.float32),
        (lambda x: x / x.size(1), torch.bfloat16),
        (lambda x: x.sum(1), torch.float32),
        (lambda x: x.nansum(1), torch.bfloat16),
        (lambda x: x.nanmean(1), torch.bfloat16),
        (lambda x: x.masked_fill(x > 0, x.sum()), torch.bfloat16),
        (lambda x: x.clone().fill_(x.sum()), torch.bfloat16),
    ],
)
def test_where_cudas_autocast_differs_from_the_cpus(make, op, dtype):
    x = make((3, 1, 6), 4, dtype=torch.bfloat16)
    with torch.autocast("cpu", torch.bfloat16), torch.no_grad():
        assert op(x).dtype == dtype
        assert_matches_loop(op, x, strict=True)


def test_a_fill_value_beyond_float16_raises_as_in_the_loop(make):
    x = make((3, 1), 4, dtype=torch.float16)
    with pytest.raises(RuntimeError, match="overflow"):
        x.masked_fill(x > 0, x.float().abs().sum() + 1e6)
