import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from granular.ragged import Ragged


@st.composite
def rows(draw):
    rank = draw(st.integers(0, 3))
    dtype = draw(st.sampled_from(["u1", "<i4", ">i4", "f8", "?", "M8[s]"]))
    shapes = draw(st.lists(st.tuples(*[st.integers(0, 3)] * rank), min_size=1, max_size=6))
    if draw(st.booleans()):
        shapes = [shape[:1] + shapes[0][1:] for shape in shapes]
    rng = np.random.default_rng(0)
    return [rng.integers(0, 99, shape[::-1]).astype(dtype).T for shape in shapes]


def same(ragged, arrays):
    return len(ragged) == len(arrays) and all(
        a.dtype == b.dtype and np.array_equal(a, b) for a, b in zip(ragged, arrays, strict=True)
    )


@settings(max_examples=150, deadline=None, derandomize=True)
@given(rows(), st.slices(7), st.integers(1, 4))
def test_acts_like_a_list_of_arrays(arrays, part, size):
    ragged = Ragged.fromlist(arrays)
    assert ragged.dtype == arrays[0].dtype
    assert same(ragged, arrays)
    assert np.array_equal(ragged[-1], arrays[-1])
    assert same(ragged[part], arrays[part])
    assert same(Ragged(ragged[part].values, ragged[part].shapes), arrays[part])
    assert same(pickle.loads(pickle.dumps(ragged, 5)), arrays)
    for number, piece in enumerate(ragged._split(size, 8)):
        assert same(piece, arrays[number * size : (number + 1) * size])
        assert piece.offsets.tolist() == Ragged(piece.values, piece.shapes).offsets.tolist()


@settings(max_examples=150, deadline=None, derandomize=True)
@given(rows(), st.sampled_from([0, 1]))
def test_padding(arrays, fill):
    size = [max(sizes) for sizes in zip(*(array.shape for array in arrays), strict=True)]
    expected = np.full((len(arrays), *size), fill, arrays[0].dtype)
    for row, array in enumerate(arrays):
        expected[(row, *map(slice, array.shape))] = array
    padded = Ragged.fromlist(arrays).padded(fill)
    assert padded.dtype == expected.dtype and padded.flags.writeable
    assert np.array_equal(padded, expected)


@pytest.mark.parametrize("width", [1500, 20_000])
def test_padding_of_long_rows_and_strided_values(width):
    values = np.arange(2 * (width + 5))[::2]
    padded = Ragged(values, [[width], [0], [5]]).padded(-1)
    assert padded[0].tolist() == values[:width].tolist()
    assert padded[1].tolist() == [-1] * width
    assert padded[2].tolist() == values[width:].tolist() + [-1] * (width - 5)


@pytest.mark.parametrize(
    ("dtype", "fill"),
    [
        ("u1", -1),
        ("i4", 0.5),
        ("i8", np.nan),
        ("?", 2),
        ("f2", -1e9),
        ("f2", np.float64(7e4)),
        ("f4", 10**40),
        ("c8", 1e40j),
        ("f8", 1j),
        ("U1", "<pad>"),
    ],
)
def test_a_fill_that_the_dtype_cannot_hold_is_refused(dtype, fill):
    with pytest.raises(ValueError, match="Cannot pad"):
        Ragged.fromlist([np.ones(1, dtype)]).padded(fill)


def test_floats_pad_with_nan_and_with_the_sign_of_zero():
    ragged = Ragged.fromlist([np.ones(1, "f4"), np.ones(2, "f4")])
    assert np.isnan(ragged.padded(np.nan)[0, 1])
    assert ragged.padded(-np.inf)[0, 1] == -np.inf
    assert ragged.padded(0.1)[0, 1] == np.float32(0.1)
    assert np.signbit(ragged.padded(-0.0)[0, 1])


def test_rows_are_views():
    ragged = Ragged.fromlist([[1, 2], [3]])
    ragged[1][0] = 9
    assert ragged.values.tolist() == [1, 2, 9]
    assert repr(ragged) == "Ragged(2 rows, int64, shapes=[[2], [1]])"


def test_no_rows():
    empty = Ragged.fromlist([np.ones((2, 3))])[:0]
    assert list(empty) == []
    assert empty.padded().shape == (0, 0, 0)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: Ragged([1, 2], [[3]]), ValueError, "3 elements, but there are 2"),
        (lambda: Ragged([[1]], [[1]]), ValueError, "flat values"),
        (lambda: Ragged([1], [1]), ValueError, r"\(rows, rank\)"),
        (lambda: Ragged([1], [[-1, -1]]), ValueError, "zero or more"),
        (lambda: Ragged([1], [[1.5]]), TypeError, "float64"),
        (lambda: Ragged.fromlist([]), ValueError, "at least one"),
        (lambda: Ragged.fromlist([[1], [1.5]]), ValueError, "Row 1 is float64"),
        (lambda: Ragged.fromlist([[1], [[1]]]), ValueError, "rank 2"),
        (lambda: Ragged.fromlist([[1]])[1], IndexError, "out of range"),
    ],
)
def test_bad_input(make, error, message):
    with pytest.raises(error, match=message):
        make()


@pytest.mark.parametrize(
    ("options", "shape"),
    [
        ({"multiple": 4}, (8, 3, 2)),
        ({"multiple": 5}, (5, 3, 2)),
        ({"multiple": (4, 2)}, (8, 4, 2)),
        ({"length": 7}, (7, 3, 2)),
        ({"length": (None, 6)}, (5, 6, 2)),
        ({"length": 9, "multiple": [4, 4]}, (12, 4, 2)),
    ],
)
@pytest.mark.parametrize("width", [1, 3])
def test_padding_to_a_multiple_or_a_length(options, shape, width):
    rows = [np.arange(30).reshape(5, 3, 2), np.arange(4 * width).reshape(2, width, 2)]
    expected = np.full((2, *shape), -1)
    expected[0, :5, :3], expected[1, :2, :width] = rows
    assert np.array_equal(Ragged.fromlist(rows).padded(-1, **options), expected)


def test_a_batch_without_rows_has_the_length_too():
    assert Ragged.fromlist([np.arange(3)])[:0].padded(length=8).shape == (0, 8)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"length": 4}, r"Row 1 has shape \(5,\), which does not fit length=4"),
        ({"multiple": 0}, "multiple must be at least 1"),
        ({"multiple": (2, 2)}, "the rows have 1 dimensions"),
    ],
)
def test_padding_never_cuts_a_row(options, message):
    with pytest.raises(ValueError, match=message):
        Ragged.fromlist([np.arange(3), np.arange(5)]).padded(**options)
