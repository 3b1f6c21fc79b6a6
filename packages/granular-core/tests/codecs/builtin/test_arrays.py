import tracemalloc

import msgpack
import numpy as np
import pytest

from bagfile import Records
from granular.codecs import decoders, find_decoder
from granular.formats import decode_array, encode_array
from granular.ragged import Ragged

NUMBERS = ["?", "i1", "u1", "<i2", ">i2", "<i4", ">u4", "<i8", "f2", "f4", ">f8", "g", "c8", "c16"]
DTYPES = [*NUMBERS, "M8[ns]", ">M8[D]", "m8[25s]", "S3", "U2", "V5"]
SHAPES = [(), (0,), (1,), (127,), (128,), (256,), (70000,), (2, 3), (0, 3), (3, 1, 4), (1,) * 17]


def sample(dtype, shape, seed=0):
    numbers = np.random.default_rng(seed).integers(0, 2 if dtype == "?" else 100, shape)
    return np.asarray(numbers).astype("S5" if dtype == "V5" else dtype).view(dtype)


def same(a, b):
    return (a.dtype, a.shape, a.tobytes()) == (b.dtype, b.shape, b.tobytes())


def many(records):
    return find_decoder("array", decoders).decode_many(Records.of(records))


def pack(*parts):
    return msgpack.packb(parts)


def check_batch(batch, arrays):
    assert len(batch) == len(arrays)
    values = batch.values if isinstance(batch, Ragged) else batch
    assert values.flags.writeable and values.flags.c_contiguous and values.flags.aligned
    for index, array in enumerate(arrays):
        assert same(batch[index] if isinstance(batch, Ragged) else batch[index, ...], array)


@pytest.mark.parametrize("dtype", DTYPES)
def test_arrays_are_plain_msgpack_and_read_back(dtype):
    for shape in SHAPES:
        array = sample(dtype, shape)
        record = encode_array(array)
        assert record == pack(array.dtype.str, shape, array.tobytes())
        for _ in range(2):  # The second time, the header is known.
            decoded = decode_array(record)
            assert type(decoded) is np.ndarray and same(decoded, array)
            assert decoded.flags.writeable and decoded.flags.aligned


@pytest.mark.parametrize("size", [255, 256, 65535, 65536])
def test_each_form_of_the_data_header(size):
    assert encode_array(np.zeros(size, "u1")) == pack("|u1", [size], bytes(size))


@pytest.mark.parametrize("dtype", ["f4", "M8[s]"])
@pytest.mark.parametrize("side", [6, 300])
def test_any_strides(dtype, side):
    base = sample(dtype, (side, side))
    for view in (base.T, base[::2, ::-1], base[:, 1], np.broadcast_to(base[0], base.shape)):
        assert same(decode_array(encode_array(view)), view)


def test_a_numpy_scalar_is_an_array_of_rank_zero():
    assert same(decode_array(encode_array(np.float16(2))), np.array(2, "f2"))


def test_records_of_one_size_are_told_apart():
    arrays = [sample("i4", (2, 3)), sample("f4", (2, 3)), sample("i4", (3, 2))] * 2
    assert all(same(decode_array(encode_array(array)), array) for array in arrays)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (np.array([None]), "dtype object"),
        (np.zeros(2, [("a", "i4")]), "dict of its fields"),
        (np.zeros(2, "V0"), "Cannot store"),
        (np.ma.array([1, 2], mask=[0, 1]), "mask"),
        ([1, 2], "np.asarray"),
        ("text", "np.asarray"),
    ],
)
def test_what_would_not_read_back_is_refused(value, message):
    with pytest.raises(TypeError, match=message):
        encode_array(value)


def test_an_array_too_large_for_msgpack_is_refused():
    with pytest.raises(ValueError, match="under 4 GiB"):
        encode_array(np.broadcast_to(np.uint8(0), (2**16, 2**16)))


def test_cpu_tensors():
    torch = pytest.importorskip("torch")
    tensor = torch.arange(6.0, requires_grad=True).reshape(2, 3).T
    assert same(decode_array(encode_array(tensor)), np.arange(6, dtype="f4").reshape(2, 3).T)
    assert decode_array(encode_array(torch.tensor([1j]).conj())).tolist() == [-1j]
    for other in (tensor.bfloat16(), tensor.to("meta"), tensor.to_sparse()):
        with pytest.raises(TypeError, match="Make it a dense CPU tensor"):
            encode_array(other)


DAMAGED = [
    b"",
    msgpack.packb(5),
    pack("<i4", [1]),
    pack("<i4", [1], bytes(4), 0),
    pack("<i4", [1], bytes(4)) + b"\0",
    pack("<i4", [1], bytes(4))[:-1],
    pack("<i4", [2], bytes(4)),
    pack("<i4", [1], bytes(8)),
    pack("<i4", [1], "text"),
    pack("<i4", [-1], bytes(4)),
    pack("<i4", [True], bytes(4)),
    pack("<i4", [1.0], bytes(4)),
    pack("<i4", 1, bytes(4)),
    pack("<i4", [2**29], bytes(4)),
    pack("<i4", [2**31, 2**31], b""),  # Wraps around to 0 bytes in 64 bits.
    pack("<i4", [0, 2**31, 2**31, 2**31], b""),
    pack("<i3", [1], bytes(3)),
    pack("|O", [1], bytes(8)),
    pack("|O8", [1], bytes(8)),
    pack("<i4,O", [1], bytes(12)),
    pack("|S0", [2**30], b""),
    pack({}, [1], bytes(4)),
    b"\x93\xa3<i4\xdd\x7f\xff\xff\xff",
    b"\x93\xa3<i4\x91\xce\x10\0\0\0\xc6\x40\0\0\0",
]


@pytest.mark.parametrize("record", DAMAGED)
def test_damaged_records_are_refused_without_allocating(record):
    neighbours = [encode_array(sample("i4", (1,) * rank)) for rank in (1, 2, 4)]
    assert many(neighbours[:1]) is not None
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="Not a stored array"):
            decode_array(record)
        for sound in neighbours:
            assert many([sound, record]) is None
            assert many([record, sound]) is None
        assert tracemalloc.get_traced_memory()[1] < 2**22
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("dtype", DTYPES)
def test_one_shape_decodes_as_one_array(dtype):
    for shape in SHAPES[:6] + SHAPES[7:]:
        arrays = [sample(dtype, shape, seed) for seed in range(3)]
        batch = many([encode_array(array) for array in arrays])
        assert type(batch) is np.ndarray
        check_batch(batch, arrays)


@pytest.mark.parametrize("dtype", ["u1", "i4", ">f8", "M8[ns]", "U2"])
@pytest.mark.parametrize(
    "shapes",
    [
        [(size,) for size in (3, 0, 63, 64, 127, 128, 255, 256, 16384, 65535, 65536)],
        [(size % 300,) for size in range(1100)],
        [(2, 3), (3, 2)],
        [(0, 2), (5, 0)],
        [(1, 200, 3), (300, 1, 3), (2, 2, 0), (1, 1, 1)],
    ],
)
def test_uneven_shapes_decode_as_ragged(dtype, shapes):
    numbers = sample(dtype, 70000)
    arrays = [numbers[i : i + np.prod(shape)].reshape(shape) for i, shape in enumerate(shapes)]
    batch = many([encode_array(array) for array in arrays])
    assert type(batch) is Ragged
    check_batch(batch, arrays)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (("i4", 2), ("f4", 2)),
        (("<i4", 2), (">i4", 3)),
        (("M8[ns]", 2), ("M8[us]", 2)),
        (("i4", 2), ("i4", (2, 1))),
        (("i4", ()), ("i4", 1)),
    ],
)
def test_mixed_dtypes_or_ranks_are_declined(first, second):
    assert many([encode_array(sample(*first)), encode_array(sample(*second))]) is None


def test_longer_spellings_of_a_header_are_read():
    record = b"\x93\xa3|u1\x91\xcd\0\2\xc6\0\0\0\2ab"
    assert decode_array(record).tobytes() == b"ab"
    assert many([encode_array(sample("u1", 3)), record])[1].tobytes() == b"ab"


@pytest.mark.parametrize("shapes", [[(2,), (2,)], [(1,), (130,)], [(2, 1), (0, 3)]])
def test_a_batch_accepts_no_header_that_the_single_decoder_reads_otherwise(shapes):
    sound, victim = (encode_array(sample("i2", shape)) for shape in shapes)
    flips = [
        victim[:at] + bytes([byte]) + victim[at + 1 :] for at in range(12) for byte in range(256)
    ]
    accepted = 0
    for record in flips + [victim[:size] for size in range(len(victim))]:
        batch = many([sound, record])
        if batch is not None:
            name, shape, data = msgpack.unpackb(record)
            check_batch(batch, [decode_array(sound), np.frombuffer(data, name).reshape(shape)])
            accepted += 1
    assert accepted >= 12
