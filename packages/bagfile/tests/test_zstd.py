import pickle
import struct
import tracemalloc

import pytest

from bagfile import BagReader, CorruptBagError, LimitError, zstd

zstandard = pytest.importorskip("zstandard")


def bagz(folder, frame):
    (folder / "x.bagz").write_bytes(frame + struct.pack("<Q", len(frame)))
    return BagReader(folder / "x.bagz")


def unsized(data):
    stream = zstandard.ZstdCompressor().compressobj()
    return stream.compress(data) + stream.flush()


def test_a_bagz_file_is_compressed_and_sealed(tmp_path, write, via):
    records = [b"a" * 100_000, b"", bytearray(b"b")]
    write(tmp_path / "x.bag", [b"its neighbour"])
    path = write(tmp_path / "x.bagz", records[:1])
    reader = pickle.loads(pickle.dumps(BagReader(via(write(path, records[1:], append=True)))))
    assert reader[:] == [reader[index] for index in range(3)] == records
    assert path.stat().st_size < 100
    frames = BagReader(path, compressed=False)[:]
    assert (zstandard.decompress(frames[0]), frames[1]) == (records[0], b"")


@pytest.mark.parametrize("size", [0, 5, 3_000_000])
@pytest.mark.parametrize("compress", [zstd.compress, unsized])
def test_only_one_whole_frame_is_accepted(tmp_path, compress, size):
    frame = compress(bytes(size))
    assert zstd.decompress(frame) == bytes(size)
    for bad in frame[:-1], frame + b"x", frame * 2, b"not a frame":
        with pytest.raises(CorruptBagError, match=r"record 0 of .*x\.bagz"):
            bagz(tmp_path, bad)[0]


@pytest.mark.parametrize("compress", [zstd.compress, unsized])
def test_the_limit_on_decompressed_size(tmp_path, monkeypatch, compress):
    reader = bagz(tmp_path, compress(bytes(1_000_000)))
    monkeypatch.setenv("GRANULAR_MAX_DECODED_BYTES", "999999")
    with pytest.raises(LimitError, match=r"x\.bagz.*decoded_bytes"):
        reader[:]


@pytest.mark.parametrize("stated", [None, 0, 1000, 90 << 20, 1 << 40])
def test_a_frame_past_the_limit_is_refused_before_it_takes_memory(tmp_path, monkeypatch, stated):
    header = b"\0\x38" if stated is None else b"\xc0\x38" + struct.pack("<Q", stated)
    run = [(131072 << 3 | 2 | last).to_bytes(3, "little") + b"x" for last in (0, 1)]
    reader = bagz(tmp_path, b"\x28\xb5\x2f\xfd" + header + run[0] * 999 + run[1])
    monkeypatch.setenv("GRANULAR_MAX_DECODED_BYTES", str(100 << 20))
    tracemalloc.start()
    try:
        with pytest.raises(LimitError if stated in (None, 1 << 40) else CorruptBagError):
            reader[0]
        assert tracemalloc.get_traced_memory()[1] < 4 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("compress", [zstd.compress, unsized])
def test_a_large_frame_within_the_limit_is_read(compress):
    assert zstd.decompress(compress(b"ab" * 10_000_000)) == b"ab" * 10_000_000
