"""PyTorch's own samples for each of its ops, made uneven, against the loop.

By default a few samples of each op run. With `OP_DB=all` in the environment, every sample runs,
in more dtypes and more uneven forms. Pick ops with `-k`, and add `-s` to see how many were batched.
"""

import collections
import itertools
import os
import random

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

import matchbox
from matchbox.dispatch import by_shape
from matchbox.masked import pack
from matchbox.state.lanes import Lanes
from matchbox.testing import assert_matches_loop

pytest.importorskip("expecttest")  # op_db imports it.
with torch.backends.__allow_nonbracketed_mutation():  # Undoes a lock that the import sets.
    from torch.testing._internal.common_methods_invocations import op_db

pytestmark = [pytest.mark.exhaustive, pytest.mark.filterwarnings("ignore")]

EVERYTHING = os.environ.get("OP_DB") == "all"
DTYPES = [torch.float64, torch.int64, torch.bool, torch.complex128]
# Their values are random or unset, so only shapes and dtypes can be compared.
ARBITRARY = """empty empty_like empty_strided empty_permuted new_empty new_empty_strided rand_like
    randn randn_like randint randint_like bernoulli cauchy exponential geometric log_normal normal
    uniform multinomial pca_lowrank svd_lowrank dropout dropout2d dropout3d alpha_dropout
    feature_alpha_dropout fractional_max_pool2d fractional_max_pool3d rrelu""".split()  # noqa: SIM905
# These read memory outside the tensor, or sizes that a cut would make unsafe. CUDA only: jiterator.
LEFT_OUT = ("as_strided", "resize", "jiterator", "sparse.", "torch.", "_", "max_unpool", "lu_")
LEFT_OUT += ("max_pool2d_with_indices_backward",)  # It trusts its indices.
LEFT_OUT += ("item",)  # Its wrapper asks the result whether it is a tensor, in plain Python.


def name_of(op):
    return op.name.removeprefix("nn.functional.")


OPS = [op for op in op_db if not name_of(op).startswith(LEFT_OUT) or op.name.startswith("__")]


def cut(tensor, dims, old, new, shift):
    """One example's version of a tensor: other values, and `new` positions along `dims`."""
    for dim in dims:
        tensor = tensor.narrow(dim, 0, new)
    if tensor.is_floating_point() or tensor.is_complex():
        return tensor * (1 - shift / 16)  # Stays in the domain of most ops.
    if tensor.dtype == torch.int64 and new < old:  # It may be an index into what was cut.
        return tensor.where(tensor.abs() < new, tensor % max(new, 1))
    return tensor


def uneven(leaves, rng, shrink):
    """The sample's leaves, with some tensors as batches whose size `old` varies."""
    tensors = [i for i, x in enumerate(leaves) if is_dense(x)]
    old = rng.choice([size for i in tensors for size in leaves[i].shape if size > 1] or [0])
    sizes = [old] * 3
    if shrink and old:
        sizes = rng.sample([old, rng.randint(1, old - 1), rng.randint(rng.random() > 0.2, old)], 3)
    some, every_dim = rng.random() < 0.4, rng.random() < 0.6
    chosen = [i for i in tensors if not some or i == tensors[0] or rng.random() < 0.3]
    result = list(leaves)
    for i in chosen:
        dims = [dim for dim, size in enumerate(leaves[i].shape) if size == old]
        dims = dims if every_dim else rng.sample(dims, min(len(dims), 1))
        examples = [cut(leaves[i].detach(), dims, old, new, n) for n, new in enumerate(sizes)]
        result[i] = pack(examples, Lanes.all(3), tuple(dims))
    return result


def is_dense(x):
    return isinstance(x, torch.Tensor) and x.layout is torch.strided


def outline(result):
    if isinstance(result, torch.Tensor):
        return torch.zeros(result.shape, dtype=result.dtype)
    return [outline(item) for item in result] if isinstance(result, (tuple, list)) else result


def is_arbitrary(op, sample):
    if name_of(op) == "multi_head_attention_forward":
        return sample.args[9]
    return name_of(op) in ARBITRARY or sample.kwargs.get("dropout_p")


def pools_examples(op, sample):
    """BatchNorm in training is a documented difference from the loop."""
    if op.name == "native_batch_norm":
        return sample.args[4]
    return name_of(op) == "batch_norm" and sample.kwargs.get("training")


def is_undefined(op, x, args, kwargs):
    """Whether a cut gave arguments that PyTorch does not check: it crashes, or reads garbage."""
    match name_of(op):
        case "native_batch_norm":  # The backward pass divides by the number of channels.
            return x.numel() == 0
        case "embedding_bag":  # No bags at all.
            return kwargs.get("include_last_offset") and len(kwargs["offsets"]) < 2
        case "max_pool2d" | "max_pool3d":  # A window that meets only padding has no index.
            gaps = np.resize(kwargs["dilation"], int(op.name[-2]))
            return np.any(kwargs["padding"]) and np.any(x.shape[-len(gaps) :] < gaps)
        case "ctc_loss":  # A label beyond the classes.
            return args[0].numel() and args[0].max() >= x.size(-1)
        case "pad" if "circular" in args:  # More is wrapped round than a negative amount leaves.
            ends = zip(reversed(x.shape), args[0][::2], args[0][1::2], strict=False)
            return any(min(pair) < 0 and max(pair) > size + min(pair) for size, *pair in ends)
    return False


def loop_has_backward(call, columns):
    """PyTorch runs some ops forward on shapes that it cannot run backward, as for `scatter`."""
    for own in zip(*columns, strict=True):
        own = [x.detach().requires_grad_() if is_differentiable(x) else x for x in own]
        results = [x for x in tree_flatten(call(*own))[0] if is_dense(x) and x.requires_grad]
        try:
            torch.autograd.backward(results, list(map(torch.randn_like, results)))
        except RuntimeError:
            return False
    return True


def is_differentiable(x):
    return is_dense(x) and (x.is_floating_point() or x.is_complex())


@matchbox.batch
def run(call, leaves):
    return call(*leaves)


def compare(op, variant, sample, rng, shrink):
    """Check one uneven form of a sample, and say how it went."""
    plain, spec = tree_flatten((sample.input, sample.args, sample.kwargs))
    if not any(map(is_dense, plain)) or pools_examples(op, sample):
        return "skipped"
    leaves = uneven(plain, rng, shrink)
    arbitrary = is_arbitrary(op, sample)
    frozen = [is_dense(x) and not x.requires_grad for x in plain]

    def call(*own):
        # A copy of what has no gradient, since it may be state, such as running statistics.
        own = [x.detach().clone() if stop else x for x, stop in zip(own, frozen, strict=True)]
        first, args, kwargs = tree_unflatten(own, spec)
        if variant is op.inplace_variant:
            first = first.clone()
        result = variant(first, *args, **kwargs)
        result = first if variant is op.inplace_variant else result
        return outline(result) if arbitrary else result

    call.__code__ = call.__code__.replace(co_filename="<sample>")  # Runs as plain Python.
    columns = [x.examples() if type(x) is matchbox.MaskedBatch else [x] * 3 for x in leaves]
    if any(is_undefined(op, *tree_unflatten(own, spec)) for own in zip(*columns, strict=True)):
        return "skipped"
    try:
        looped = [call(*own) for own in zip(*columns, strict=True)]
    except Exception:
        with pytest.raises(Exception):  # noqa: B017
            run(call, leaves)
        return "raised, as the loop does"
    if not all(is_dense(x) for x in tree_flatten(looped)[0] if isinstance(x, torch.Tensor)):
        return "skipped"
    parameters = [x for x in leaves if type(x) is torch.Tensor and is_dense(x)]
    try:
        with matchbox.explain() as report:
            assert_matches_loop(run, call, leaves, parameters=parameters, rtol=1e-4, atol=1e-5)
    except matchbox.BatchError:
        return "refused"
    except Exception as error:
        if not loop_has_backward(call, columns):
            return "skipped"
        shapes = [[getattr(x, "shape", x) for x in own] for own in zip(*columns, strict=True)]
        error.add_note(f"{variant} on {sample.summary()}\nas {shapes}")
        raise
    if any(entry.each == "shape" for entry in report.fallbacks):
        return "ran for each shape"
    return "fell back" if report.fallbacks else "batched"


@pytest.mark.parametrize("op", OPS, ids=lambda op: op.full_name)
def test_op(op, record_property, monkeypatch):
    monkeypatch.setattr(by_shape, "GROUP_COST", 0)
    rng, outcomes = random.Random(op.full_name), collections.Counter()
    dtypes = [dtype for dtype in DTYPES if dtype in op.supported_dtypes("cpu")]
    variants = [v for v in (op.op, op.method_variant, op.inplace_variant) if v is not None]
    for dtype in dtypes if EVERYTHING else dtypes[:1]:
        differentiable = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
        samples = op.sample_inputs("cpu", dtype, requires_grad=differentiable)
        if not EVERYTHING:
            samples = list(itertools.islice(samples, 12))
            samples = rng.sample(samples, min(len(samples), 2))
        for sample in samples:
            rounds = 3 if EVERYTHING and dtype is dtypes[0] else 1
            for index in range(rounds):
                variant = rng.choice(variants) if index else op.op
                outcome = compare(op, variant, sample, rng, shrink=True)
                # If the cut broke it, or left `vmap` single examples, try equal sizes too.
                if outcome.startswith(("raised", "ran for")):
                    outcomes[compare(op, variant, sample, rng, shrink=False)] += 1
                outcomes[outcome] += 1
    record_property("outcomes", dict(outcomes))
    print(op.full_name, dict(outcomes))
