import pickle
import struct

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
