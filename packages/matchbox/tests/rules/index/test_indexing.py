"""What the cases of indexing cannot show: errors, copies and caches."""

import gc
import weakref

import pytest
import torch
from torch import Tensor

import matchbox
from matchbox import MaskedBatch
from matchbox.masked import wrap
from matchbox.mutation.writes import overwrite
from matchbox.rules.index.keys import selected
from matchbox.rules.table import RULES
from matchbox.state.lanes import Lanes
from matchbox.testing import assert_matches_loop


def positions(*values):
    return MaskedBatch.fromlist([torch.tensor([value]) for value in values])[0]


# Each takes positions `i` of shape (1,) along dimension 1.
LOOK_UPS = {
    "getitem": (Tensor.__getitem__, lambda x, i: (x, (slice(None), i))),
    "getitem twice": (Tensor.__getitem__, lambda x, i: (x, (0, i, i * 0))),
    "position": (Tensor.select, lambda x, i: (x, 1, i[0])),
    "index_select": (Tensor.index_select, lambda x, i: (x, 1, i)),
    "gather": (Tensor.gather, lambda x, i: (x, 1, i[None, None])),
    "scatter": (Tensor.scatter, lambda x, i: (x, 1, i[None, None], 1.0)),
    "index_add": (Tensor.index_add, lambda x, i: (x, 1, i, x[:, :1])),
    "index_fill": (Tensor.index_fill, lambda x, i: (x, 1, i, 1.0)),
}


@pytest.mark.parametrize("name", LOOK_UPS)
@pytest.mark.parametrize("width", [4, (2, 3, 1)])
def test_an_index_never_reaches_a_neighbour(make, name, width, monkeypatch):
    op, arguments = LOOK_UPS[name]
    x = make((3, 2, 4), width)
    calls = [arguments(x, positions([0], [bad], [0])) for bad in (2, -3)]
    for args in calls:
        with pytest.raises((IndexError, RuntimeError)) as caught:
            op(*args)
        assert "example 1" in caught.value.__notes__[0]

    # Off the CPU nothing looks at the index, so it is the kernel that must reject it.
    monkeypatch.setattr(Tensor, "is_cpu", False, raising=False)
    good = positions([2], [1], [3])
    assert_matches_loop(lambda x, i: op(*arguments(x, i)), x, good, strict=True)
    for args in calls:
        with pytest.raises((IndexError, RuntimeError), match=r"out of (bounds|range in|DATA)"):
            RULES[op](*args)


def test_masked_scatter_does_not_borrow_from_a_neighbour(make):
    x, source = make((2, 3)), make((1, 9))
    with pytest.raises(RuntimeError, match="Number of elements of source"):
        x.masked_scatter(x == x, source)


def test_index_maps_are_built_once(x):
    first = selected(x, (slice(None), slice(None, -1)), x._lanes)
    assert selected(x * 2, (slice(None), slice(None, -1)), x._lanes) is first
    assert x[:, 0].shape == (1, 4)
    assert x[:, False].examples()[0].shape == (1, 0, 3, 4)  # False == 0, but is another key.


def test_a_growing_tensor_does_not_keep_its_old_layouts(x):
    grown = torch.cat([x, x[:, -1:]], 1)
    early = weakref.ref(grown._layout)
    for _ in range(60):
        grown = torch.cat([grown, grown[:, -1:]], 1)
    gc.collect(1)
    assert early() is None


@pytest.mark.parametrize("key", [(slice(None), 0), (..., 1), (0, slice(1, None), 2)])
@pytest.mark.parametrize("bits", [0b111111, 0b010110])
def test_overwriting_matches_the_loop(x, key, bits):
    lanes = Lanes(bits, 6)

    def write(x, chosen):
        out = x * 2
        for value in (x.sum(), x.mean()):
            if isinstance(x, MaskedBatch):
                assert overwrite(out, key, value + out.sum(), lanes)
            elif chosen:
                out[key] = value + out.sum()
        return out

    assert_matches_loop(write, x, positions(*(bits >> lane & 1 for lane in range(6))))


def test_overwriting_copies_only_rows_that_others_see(x):
    def copies(out):
        before = out._rows.data_ptr()
        assert overwrite(out, (slice(None), 0), 7.0, out._lanes)
        return out._rows.data_ptr() != before

    assert not copies(x * 2)
    assert copies(wrap(x._rows, x._layout, x._axes))
    assert copies(wrap(torch.from_numpy(x._rows.numpy()), x._layout, x._axes))
    assert copies(x.clone().requires_grad_().exp())  # Its backward pass reads the result.
    assert not (x.data == 7).any()


def test_assignment_in_a_loop_does_not_copy(x):
    @matchbox.batch
    def fill(x):
        out = x * 2
        before = id(out._rows)
        for t, step in enumerate(x.unbind(1)):
            out[:, t] = step
        return out, id(out._rows) == before

    out, kept = fill(x)
    assert kept
    assert torch.equal(out.data, x.data)
