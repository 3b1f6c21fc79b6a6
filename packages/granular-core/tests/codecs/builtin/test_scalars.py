import math
import struct

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bagfile import Records
from granular.codecs import decoders, encoders, find_decoder

quick = settings(max_examples=60, derandomize=True, deadline=None, database=None)
EDGES = [sign * 2**bits + d for bits in range(131) for d in (-1, 0, 1) for sign in (1, -1)]


def many(name, records):
    return find_decoder(name, decoders).decode_many(Records.of(records))


@pytest.mark.parametrize(
    ("name", "value", "record"),
    [
        ("bytes", b"", ""),
        ("bytes", b"\0a\0", "006100"),
        ("utf8", "", ""),
        ("utf8", "ö\0", "c3b600"),
        ("int", 0, "00"),
        ("int", 127, "7f"),
        ("int", 128, "8000"),
        ("int", 256, "0001"),
        ("int", -1, "ff"),
        ("int", -128, "80"),
        ("int", -129, "7fff"),
        ("int", 2**64, "000000000000000001"),
        ("i64", -2, "feffffffffffffff"),
        ("u64", 2**64 - 2, "feffffffffffffff"),
        ("float", 1.0, "000000000000f03f"),
        ("bool", True, "01"),
        ("bool", False, "00"),
    ],
)
def test_stored_bytes(name, value, record):
    assert encoders[name](value) == bytes.fromhex(record)
    decoded = decoders[name](bytes.fromhex(record))
    assert decoded == value and type(decoded) is type(value)


def test_every_integer_takes_the_fewest_bytes():
    for value in EDGES:
        record = encoders["int"](value)
        assert int.from_bytes(record, "little", signed=True) == decoders["int"](record) == value
        limit = 2 ** (8 * len(record) - 9)
        assert len(record) == 1 or not -limit <= value < limit


@pytest.mark.parametrize("dtype", ["i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8"])
def test_numpy_integers(dtype):
    for value in (np.iinfo(dtype).min, np.iinfo(dtype).max):
        for given_as in (np.dtype(dtype).type(value), np.array(value, dtype)):
            for name in ("int", dtype[0] + "64"):
                assert decoders[name](encoders[name](given_as)) == value


@pytest.mark.parametrize(
    ("name", "dtype", "values"),
    [
        ("int", "i8", st.sampled_from([v for v in EDGES if -(2**63) <= v < 2**63])),
        ("i64", "i8", st.integers(-(2**63), 2**63 - 1)),
        ("u64", "u8", st.integers(0, 2**64 - 1)),
        ("float", "f8", st.floats()),
        ("bool", "?", st.booleans()),
    ],
)
@quick
@given(data=st.data())
def test_numbers_decode_as_one_array(name, dtype, values, data):
    values = data.draw(st.lists(values, min_size=1))
    records = [encoders[name](value) for value in values]
    batch = many(name, records)
    assert batch.dtype == dtype and batch.flags.writeable and batch.flags.c_contiguous
    assert batch.tobytes() == np.array(values, dtype).tobytes()
    assert batch.tobytes() == np.array([decoders[name](r) for r in records], dtype).tobytes()


@quick
@given(st.lists(st.binary(max_size=8), min_size=1))
def test_any_short_record_is_the_same_integer_in_a_batch(records):
    assert many("int", records).tolist() == [decoders["int"](record) for record in records]


def test_integers_beyond_64_bits_are_left_to_the_single_decoder():
    assert many("int", [encoders["int"](1), encoders["int"](2**63)]) is None


@quick
@given(st.lists(st.text(), min_size=1), st.lists(st.binary(), min_size=1))
def test_text_and_bytes_decode_as_lists(texts, blobs):
    assert many("utf8", [encoders["utf8"](text) for text in texts]) == texts
    assert many("bytes", [encoders["bytes"](blob) for blob in blobs]) == blobs


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("bytes", bytearray(b"a"), b"a"),
        ("bytes", memoryview(b"abc")[::2], b"ac"),
        ("utf8", np.str_("a"), "a"),
        ("float", 3, 3.0),
        ("float", np.float32(0.1), struct.unpack("f", struct.pack("f", 0.1))[0]),
        ("float", np.array(-math.inf), -math.inf),
        ("bool", np.True_, True),
        ("bool", 0, False),
    ],
)
def test_equal_values_of_other_types_are_taken(name, value, expected):
    record = encoders[name](value)
    assert type(record) is bytes
    assert decoders[name](record) == expected


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("bytes", 5),
        ("bytes", "text"),
        ("bytes", np.zeros(2)),
        ("utf8", b"bytes"),
        ("int", 1.0),
        ("int", "1"),
        ("int", np.array([1])),
        ("int", np.timedelta64(1, "ns")),
        ("int", np.ma.array(1, mask=True)),
        ("i64", 1.5),
        ("u64", None),
        ("float", "1.0"),
        ("float", np.complex64(1j)),
        ("float", np.datetime64(1, "ns")),
        ("float", np.ones(1)),
        ("float", np.ma.masked),
        ("bool", 2),
        ("bool", "False"),
        ("bool", None),
    ],
)
def test_other_kinds_of_value_are_refused(name, value):
    with pytest.raises(TypeError, match=f"The type '{name}' stores"):
        encoders[name](value)


@pytest.mark.parametrize(("name", "value"), [("i64", 2**63), ("u64", -1), ("u64", 2**64)])
def test_integers_out_of_range_are_refused(name, value):
    with pytest.raises(OverflowError, match=f"{value} does not fit"):
        encoders[name](value)


@pytest.mark.parametrize("value", [2**53 + 1, np.int64(2**53 + 1)])
def test_a_float_does_not_round_an_integer(value):
    with pytest.raises(ValueError, match="exactly"):
        encoders["float"](value)


@pytest.mark.parametrize(
    ("name", "record"),
    [("i64", bytes(7)), ("u64", bytes(9)), ("float", bytes(4)), ("bool", b""), ("bool", b"\2")],
)
def test_damaged_records_are_refused(name, record):
    with pytest.raises(ValueError, match="damaged"):
        decoders[name](record)
    assert many(name, [record]) is None
    assert many(name, [encoders[name](1), record]) is None


def test_tensors_of_rank_zero_are_numbers():
    torch = pytest.importorskip("torch")
    for name, value in [("int", -3), ("float", 0.5), ("bool", True)]:
        assert encoders[name](torch.tensor(value)) == encoders[name](value)
        with pytest.raises(TypeError, match=name):
            encoders[name](torch.tensor([value]))
