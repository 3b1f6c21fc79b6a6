"""The packed face, against PyTorch's own packed types."""

import numpy as np
import pytest
import torch
from torch.nn.utils import rnn
from torch.testing import assert_close

import matchbox
from matchbox import BatchError, MaskedBatch, PackedBatch
from matchbox.testing import assert_matches_loop


@pytest.fixture(params=[(2, 4, 1, 4), (3, 2, 1), (2, 2), (1,)], ids=str)
def sequences(request, device):
    return [torch.randn(n, 2, 3, device=device, requires_grad=True) for n in request.param]


def assert_same(actual, expected, sources):
    """Two lists of tensors agree in their values, and in the gradients of `sources`."""
    actual, expected = list(actual), list(expected)
    assert_close(actual, expected)
    weights = [torch.randn_like(x) for x in expected]
    sides = [
        sum((x * w).sum() for x, w in zip(side, weights, strict=True))
        for side in (actual, expected)
    ]
    assert_close(*(torch.autograd.grad(side, sources, retain_graph=True) for side in sides))


def rows(batch):
    return [example[0] for example in batch.examples()]


def batch_of(sequences):
    return MaskedBatch.fromlist(x[None] for x in sequences)


@pytest.mark.parametrize("kind", [list, np.array, torch.tensor, torch.IntTensor])
def test_values_are_not_copied(kind):
    values = torch.randn(5, 2, requires_grad=True)
    lengths = kind([2, 0, 3])
    batches = PackedBatch(values, kind([0, 2, 2, 5])), PackedBatch(values, lengths=lengths)
    lengths[0] = 9
    for x in batches:
        x.lengths.zero_()
        assert x.values.data_ptr() == values.data_ptr()
        assert (x.lengths.tolist(), x.offsets.tolist()) == ([2, 0, 3], [0, 2, 2, 5])
        assert_same(rows(x), values.split([2, 0, 3]), values)


def test_both_faces_are_one_type(x):
    packed = PackedBatch(x.values, x.offsets)
    result = torch.nn.Linear(4, 2, dtype=x.dtype)(packed + x)
    for batch in (x, packed, result):
        assert isinstance(batch, PackedBatch) and isinstance(batch, MaskedBatch)
        assert issubclass(type(batch), PackedBatch)
    assert not isinstance(x.values, PackedBatch) and not isinstance(x.size(1), PackedBatch)
    assert result.values.equal(torch.cat(rows(result))) and result.offsets.equal(x.offsets)
    assert_matches_loop(lambda a, b: (a @ b.mT).softmax(-1) @ b, packed, x, strict=True)


def test_the_packed_names_do_not_depend_on_whether_lengths_differ(sequences):
    x = batch_of(sequences)
    assert_same([x.values], [torch.cat(sequences)], sequences)
    assert x.lengths.tolist() == [len(s) for s in sequences]


def test_no_examples():
    x = PackedBatch(torch.zeros(0, 3), lengths=[])
    assert (x.values.shape, x.offsets.tolist(), x.to_padded()[0].shape) == ((0, 3), [0], (0, 0, 3))
    assert PackedBatch.from_padded(*x.to_padded()).batch_size == 0
    assert PackedBatch.from_nested(x.to_nested()).batch_size == 0


@pytest.mark.parametrize("batch_first", [True, False])
def test_padded(sequences, batch_first):
    data, lengths = batch_of(sequences).to_padded(batch_first, padding_value=-7)
    assert_same([data], [rnn.pad_sequence(sequences, batch_first, -7)], sequences)
    junk = rnn.pad_sequence([*sequences, sequences[0].new_zeros(6, 2, 3)], batch_first, torch.nan)
    x = PackedBatch.from_padded(junk, [*lengths.tolist(), 0], batch_first)
    assert_same(rows(x), [*sequences, sequences[0][:0]], sequences)


def test_packed_sequence(sequences):
    packed = batch_of(sequences).to_packed_sequence()
    assert_same(rnn.unpack_sequence(packed), sequences, sequences)
    ordered = sorted(sequences, key=len, reverse=True)
    for given, is_sorted in ((sequences, False), (ordered, True)):
        x = PackedBatch.from_packed_sequence(rnn.pack_sequence(given, enforce_sorted=is_sorted))
        assert_same(rows(x), given, sequences)


def test_a_fused_module_takes_and_gives_the_right_order(x):
    lstm = torch.nn.LSTM(4, 3, bidirectional=True, batch_first=True, dtype=x.dtype)
    out, (last, _) = lstm(x.to_packed_sequence())
    looped = [lstm(example) for example in x.examples()]
    assert_close(PackedBatch.from_packed_sequence(out).examples(), [y for y, _ in looped])
    assert_close(last, torch.cat([h for _, (h, _) in looped], 1))


@pytest.mark.parametrize("dim", [1, 2, 3])
def test_nested(sequences, dim):
    nested = torch.nested.as_nested_tensor(sequences, layout=torch.jagged).transpose(1, dim)
    x, expected = PackedBatch.from_nested(nested), [s.transpose(0, dim - 1) for s in sequences]
    assert_same(rows(x), expected, sequences)
    assert x.transpose(1, dim).values.data_ptr() == nested.values().data_ptr()
    back = x.to_nested()
    assert_same([back.values()], [torch.cat(expected, dim - 1)], sequences)
    assert_close(list((back + (x * 2).to_nested(dim)).unbind()), [3 * e for e in expected])


@pytest.mark.parametrize("dim", [1, 2])
def test_nested_with_holes(dim):
    data = torch.randn(3, 4, 2, requires_grad=True)
    starts, lengths = torch.tensor([1, 0, 2]), torch.tensor([2, 0, 1])
    nested = torch.nested.nested_tensor_from_jagged(
        data.flatten(0, 1), torch.cat([starts + torch.arange(3) * 4, torch.tensor([12])]), lengths
    )
    expected = [
        x[s : s + n].transpose(0, dim - 1) for x, s, n in zip(data, starts, lengths, strict=True)
    ]
    assert_same(rows(PackedBatch.from_nested(nested.transpose(1, dim))), expected, data)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_strided_nested():
    parts = [torch.randn(2, 3, requires_grad=True), torch.randn(1, 4, requires_grad=True)]
    assert_same(rows(PackedBatch.from_nested(torch.nested.as_nested_tensor(parts))), parts, parts)


V = torch.zeros(3, 2)
GOOD = PackedBatch(V, lengths=[1, 2])


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: PackedBatch(V), "either offsets or lengths"),
        (lambda: PackedBatch(V, [0, 3], lengths=[3]), "either offsets or lengths"),
        (lambda: PackedBatch(V, [1, 2]), "pass them as lengths="),
        (lambda: PackedBatch(V, [0, 2]), "end at 3"),
        (lambda: PackedBatch(V, []), "start at 0"),
        (lambda: PackedBatch(V, [0, 2, 1, 3]), "1 follows 2"),
        (lambda: PackedBatch(V, [0, 4]), r"offsets\[1\] is 4"),
        (lambda: PackedBatch(V, lengths=[2, 2, -1]), r"lengths\[2\] is -1"),
        (lambda: PackedBatch(V, lengths=[1, 1]), "add up to 2"),
        (lambda: PackedBatch(V, lengths=[1.5, 1.5]), "integers"),
        (lambda: PackedBatch(V, lengths=[True] * 3), "integers"),
        (lambda: PackedBatch(V, lengths=3), "one dimension"),
        (lambda: PackedBatch(V, lengths=GOOD.size(1)), r"x\.lengths"),
        (lambda: PackedBatch(V.sum(), lengths=[1]), "rank 1"),
        (lambda: PackedBatch(GOOD, lengths=[1]), "plain tensor"),
        (lambda: PackedBatch.from_padded(V, [1, 1]), "2 lengths"),
        (lambda: PackedBatch.from_padded(V, [1, 3, 1]), "only 0 to 2"),
        (lambda: PackedBatch.from_nested(V), "nested tensor"),
        (lambda: PackedBatch.from_packed_sequence(V), "Expected a PackedSequence"),
        (
            lambda: PackedBatch.from_packed_sequence(rnn.PackedSequence(V, torch.tensor([1, 2]))),
            "not increase",
        ),
        (lambda: GOOD[:, 1:].to_packed_sequence(), "length 0"),
        (lambda: GOOD.mT.values, "dimension 2 is dynamic"),
        (lambda: (GOOD @ GOOD.mT).to_nested(), "dimension 2 is dynamic"),
        (lambda: GOOD.sum().offsets, r"\(1, length, ...\)"),
        (lambda: GOOD[0].values, r"\(1, length, ...\)"),
        (lambda: GOOD.to_nested(0), "is the batch"),
    ],
)
def test_bad_input(build, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build()


def test_under_the_decorator_a_batch_is_one_example(x):
    assert matchbox.batch(lambda x: callable(x.values))(x)
    with pytest.raises(BatchError, match="call it outside"):
        matchbox.batch(lambda x: x.offsets)(x)
