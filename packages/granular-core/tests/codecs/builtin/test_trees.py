import tracemalloc

import msgpack
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bagfile import LimitError, limits
from granular.codecs import decoders, encoders

quick = settings(max_examples=60, derandomize=True, deadline=None, database=None)
both = pytest.mark.parametrize("name", ["msgpack", "tree"])

leaves = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(-(2**63), 2**64 - 1),
    st.floats(allow_nan=False),
    st.text(max_size=4),
    st.binary(max_size=4),
)
keys = leaves | st.tuples(leaves, st.tuples(leaves))
values = st.recursive(
    leaves, lambda inner: st.lists(inner) | st.dictionaries(keys, inner), max_leaves=10
)


def through(name, value):
    return decoders[name](encoders[name](value))


@both
@quick
@given(value=values)
def test_plain_values_are_plain_msgpack_and_read_back(name, value):
    assert encoders[name](value) == msgpack.packb(value)
    assert repr(through(name, value)) == repr(value)


@both
@pytest.mark.parametrize(
    "value",
    [
        {1: 2},
        {(1, 2): [3]},
        ["_", 1, 2, 3],
        ["_", "<f4", [1], "text"],
        list(range(5000)),
        [msgpack.ExtType(1, b"a"), msgpack.Timestamp(1, 2)],
    ],
)
def test_awkward_values_read_back(name, value):
    assert through(name, value) == value


@both
def test_tuples_become_lists_and_numpy_numbers_become_pythons(name):
    value = (np.int8(-1), np.uint64(2**64 - 1), np.float32(0.5), np.True_, {np.int64(1): 2})
    assert repr(through(name, value)) == repr([-1, 2**64 - 1, 0.5, True, {1: 2}])


@both
def test_any_depth_reads_back_or_is_refused(name):
    value, outcomes = [], set()
    for _ in range(1100):
        value = [value]
        try:
            record = encoders[name](value)
        except (ValueError, RecursionError):
            outcomes.add("refused")
            break
        assert msgpack.packb(decoders[name](record)) == record
        outcomes.add("read")
    assert outcomes == {"read", "refused"}


@both
def test_other_values_are_refused(name):
    with pytest.raises(TypeError, match="Cannot store set"):
        encoders[name]({"a": {1}})
    with pytest.raises(OverflowError, match="type 'int'"):
        encoders[name]([2**64])


def test_msgpack_sends_arrays_to_tree():
    with pytest.raises(TypeError, match="'tree'"):
        encoders["msgpack"]([np.zeros(2)])


def test_arrays_in_a_tree():
    array = np.arange(6, dtype=">i2").reshape(2, 3).T
    record = encoders["tree"]({"a": [array]})
    assert record == msgpack.packb({"a": [["_", ">i2", [3, 2], array.tobytes()]]})
    [decoded] = decoders["tree"](record)["a"]
    assert decoded.dtype == array.dtype and decoded.flags.writeable
    assert decoded.tolist() == array.tolist()


def test_arrays_beside_tuple_keys_and_in_lists_of_four():
    decoded = through("tree", {(1, 2): [np.arange(2), np.datetime64(3, "ns"), np.str_("a"), 0]})
    array, date, *rest = decoded[1, 2]
    assert (array.tolist(), date, rest) == ([0, 1], np.datetime64(3, "ns"), ["a", 0])


def test_tensors_in_a_tree():
    torch = pytest.importorskip("torch")
    assert through("tree", [torch.ones(2, requires_grad=True)])[0].tolist() == [1, 1]


def test_a_tree_refuses_what_would_read_back_as_something_else():
    twin = ("_", "|u1", (1,), b"a")
    for value in ([twin], {twin: 1}):
        with pytest.raises(ValueError, match="would read back as an array"):
            encoders["tree"](value)
    with pytest.raises(TypeError, match="dtype object"):
        encoders["tree"]([np.array([None])])


@pytest.mark.parametrize("parts", [("|O8", [1], bytes(8)), ("<i4", [2**40], bytes(4))])
def test_a_damaged_array_in_a_tree_is_refused(parts):
    with pytest.raises(ValueError, match=r"^Not a stored array"):
        decoders["tree"](msgpack.packb([["_", *parts]]))


@both
@pytest.mark.parametrize("record", [b"", b"\xc1", b"\1\2", b"\x92\1", b"\xa1\xff", b"\x81\x80\1"])
def test_damaged_records_are_refused(name, record):
    with pytest.raises(ValueError, match="Not a msgpack value"):
        decoders[name](record)


@both
def test_lists_are_not_allocated_on_a_records_word(name):
    record = (b"\xdd" + (100_000).to_bytes(4, "big")) * 200 + bytes(100_000)
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="Not a msgpack value"):
            decoders[name](record)
        assert tracemalloc.get_traced_memory()[1] < 10 * len(record)
    finally:
        tracemalloc.stop()


def nest(depth, inner):
    for level in range(depth):
        inner = [0, inner] if level % 2 else {"a": inner}
    return inner


@both
@pytest.mark.parametrize("limit", [32, 200, 250])
@pytest.mark.parametrize("leaf", [None, b"\x91" * 5000], ids=["small", "large"])
def test_the_nesting_limit_is_exact_on_writing_and_reading(name, limit, leaf, monkeypatch):
    monkeypatch.setenv("GRANULAR_MAX_NESTING", str(limit))
    assert through(name, nest(limit, leaf)) == nest(limit, leaf)
    for value in (nest(limit + 1, leaf), nest(limit, [])):
        with pytest.raises(LimitError, match=rf"of {limit}\b.*limits\.nesting"):
            encoders[name](value)
        with pytest.raises(LimitError, match=r"limits\.nesting"):
            decoders[name](msgpack.packb(value))


@both
def test_width_is_not_depth(name):
    wide = [[{}] for _ in range(10 * limits.nesting)]
    assert through(name, wide) == wide


@both
def test_bottomless_values_are_refused(name):
    loop = []
    loop.append(loop)
    with pytest.raises(LimitError, match="contains itself"):
        encoders[name](loop)
    with pytest.raises(LimitError, match="nesting"):
        decoders[name](b"\x91" * 10**6 + b"\0")
