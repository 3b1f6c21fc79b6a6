import io
import json
import zipfile

import numpy as np
import pytest
import zarr
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import granular
from granular.codecs import decoders, encoders, find_decoder, find_encoder
from granular.testing import check_codec

decode, part = decoders["zarr"], find_decoder("zarr", decoders).decode_part
VOLUME = np.arange(6 * 5 * 4, dtype=np.int16).reshape(6, 5, 4)


def encode(array, **options):
    return find_encoder("zarr", encoders, options).encode(array)


def members(record):
    with zipfile.ZipFile(io.BytesIO(record)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def pack(files, compression=zipfile.ZIP_STORED):
    record = io.BytesIO()
    with zipfile.ZipFile(record, "w", compression) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return record.getvalue()


def with_metadata(**changes):
    files = members(encode(VOLUME))
    return pack(files | {"zarr.json": json.dumps(json.loads(files["zarr.json"]) | changes)})


def test_the_codec_keeps_the_rules():
    odd = np.array([np.nan, -0.0, np.inf], "f2")
    check_codec("zarr", [VOLUME, VOLUME.T, odd, np.array(True), np.zeros((0, 3), "c8")])
    check_codec("zarr", [VOLUME], options={"chunks": (4, 2, -1)})


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(data=st.data(), shape=hnp.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=7))
def test_any_slice_of_any_chunks_is_numpys(data, shape):
    array = np.arange(np.prod(shape), dtype="f4").reshape(shape)
    record = encode(array, chunks=[data.draw(st.integers(2, 5)) for _ in shape])
    np.testing.assert_array_equal(decode(record), array, strict=True)
    for index in data.draw(st.lists(hnp.basic_indices(shape), min_size=5, max_size=5)):
        found = part(memoryview(record), index)
        assert type(found) is type(array[index])
        np.testing.assert_array_equal(found, array[index], strict=True)


@pytest.mark.parametrize("dtype", ["?", "i1", "u8", ">i4", "f2", ">f8", "c16"])
def test_zarr_opens_a_record(dtype, tmp_path):
    array = (VOLUME % 7).astype(dtype).T
    native = array.astype(dtype.lstrip(">"))
    (tmp_path / "a.zip").write_bytes(record := encode(array, chunks=(3, 3, -1)))
    with zarr.storage.ZipStore(tmp_path / "a.zip") as store:
        stored = zarr.open_array(store, mode="r")
        assert stored.chunks == (3, 3, 6)
        np.testing.assert_array_equal(stored[...], native, strict=True)
        assert encode(stored, chunks=(3, 3, 99)) == record
    np.testing.assert_array_equal(decode(record), native, strict=True)


def test_a_slice_reads_only_its_chunks():
    files = members(encode(VOLUME, chunks=(2, 5, 2)))
    record = pack({k: v if k in ("zarr.json", "c/1/0/1") else b"junk" for k, v in files.items()})
    np.testing.assert_array_equal(part(memoryview(record), np.s_[2:4, :, 3]), VOLUME[2:4, :, 3])
    with pytest.raises(ValueError, match="c/2/0/1"):
        part(memoryview(record), np.s_[2:5, :, 3])


def test_large_arrays_are_chunked_unasked():
    metadata = json.loads(members(encode(np.zeros((64, 128, 128), "f4")))["zarr.json"])
    assert metadata["chunk_grid"]["configuration"]["chunk_shape"] == [32, 32, 64]


def test_the_level_changes_the_size():
    array = np.frombuffer(str(list(range(0, 30000, 7))).encode(), "u1")
    fast, slow = encode(array, level=1), encode(array, level=15)
    assert len(fast) != len(slow)
    np.testing.assert_array_equal(decode(slow), decode(fast))


def test_bad_options_values_and_indices():
    for options in [{"chunks": 4}, {"chunks": (0,)}, {"chunks": (1.5,)}, {"level": 0}]:
        with pytest.raises(ValueError, match=next(iter(options))):
            find_encoder("zarr", encoders, options)
    with pytest.raises(ValueError, match="each axis"):
        encode(VOLUME, chunks=(2, 2))
    for value in (np.array(["a"]), np.array([None]), np.zeros(1, "M8[s]"), [1], np.ma.ones(2)):
        with pytest.raises(TypeError, match="The type 'zarr' stores"):
            encode(value)
    record = memoryview(encode(VOLUME))
    for index in [(6,), (0, 0, 0, 0), (..., ...)]:
        with pytest.raises(IndexError):
            part(record, index)
    with pytest.raises(TypeError, match="integers, slices"):
        part(record, ([0, 1],))


@pytest.mark.parametrize(
    "changes",
    [
        {"codecs": [{"name": "numcodecs.pickle"}]},
        {"codecs": [{"name": "bytes"}, {"name": "zstd"}, {"name": "numcodecs.pickle"}]},
        {"codecs": [{"name": "bytes", "configuration": {"endian": "big"}}, {"name": "zstd"}]},
        {"data_type": "object"},
        {"zarr_format": 2},
        {"storage_transformers": [{"name": "elsewhere"}]},
        {"shape": [6, 5]},
        {"shape": [-6, 5, 4]},
        {"shape": [600, 5, 4]},
    ],
)
def test_a_record_cannot_choose_another_form(changes):
    np.testing.assert_array_equal(decode(with_metadata()), VOLUME)
    with pytest.raises(ValueError, match="Not a zarr array"):
        decode(with_metadata(**changes))


def test_nothing_expands_past_its_stated_shape():
    files = members(encode(VOLUME))
    with pytest.raises(ValueError, match="does not hold 240 bytes"):
        decode(pack(files | {"c/0/0/0": zstandard.compress(bytes(10**6))}))
    with pytest.raises(ValueError, match="compressed by ZIP"):
        decode(pack(files, zipfile.ZIP_DEFLATED))


def test_any_damage_gives_the_array_or_an_error():
    record = encode(VOLUME, chunks=(3, -1, -1))
    for at in range(len(record)):
        for damaged in (record[:at], record[:at] + bytes([record[at] ^ 65]) + record[at + 1 :]):
            try:
                found = decode(damaged)
            except ValueError as error:
                assert "damaged" in str(error)
            else:
                np.testing.assert_array_equal(found, VOLUME, strict=True)


def test_the_size_limit(monkeypatch):
    with pytest.raises(granular.LimitError, match=r"limits\.decoded_bytes"):
        decode(with_metadata(shape=[2**40] * 3))
    record = encode(VOLUME)
    monkeypatch.setenv("GRANULAR_MAX_DECODED_BYTES", str(VOLUME.nbytes))
    np.testing.assert_array_equal(decode(record), VOLUME)
    granular.limits.decoded_bytes -= 1
    for function, value in [(decode, record), (encode, VOLUME)]:
        with pytest.raises(granular.LimitError, match=r"limits\.decoded_bytes"):
            function(value)
