import json
import subprocess
import sys

import numpy as np
import pytest

import granular
from bagfile import Records
from granular.codecs import decoders, encoders, find_decoder, find_encoder

zstandard = pytest.importorskip("zstandard")
TEXT = str(list(range(0, 30000, 7)))


@pytest.mark.parametrize("text", ["", TEXT], ids=["empty", "long"])
def test_a_record_is_one_frame_around_the_plain_record(text):
    assert zstandard.decompress(find_encoder("utf8+zstd", encoders).encode(text)) == text.encode()
    assert find_decoder("utf8+zstd", decoders).decode(zstandard.compress(text.encode())) == text


def test_the_fast_paths_stay():
    def batch(name, values):
        records = Records.of(list(map(find_encoder(name, encoders).encode, values)))
        return find_decoder(name, decoders).decode_many(records)

    assert batch("int+zstd", [1, -300]).dtype == np.int64
    assert batch("int+zstd", [1, 2**70]) == [1, 2**70]
    assert type(batch("array+zstd", [np.zeros(1), np.zeros(2)])) is granular.Ragged
    assert find_decoder("array+zstd", decoders).decode_part is not None
    assert find_decoder("utf8+zstd", decoders).decode_part is None


def test_the_level_changes_the_record():
    fast, slow = (find_encoder("utf8+zstd", encoders, {"zstd_level": n}) for n in (1, 15))
    assert fast.encode(TEXT) == zstandard.compress(TEXT.encode(), 1) != slow.encode(TEXT)
    for level in (0, 23, True, "3"):
        with pytest.raises(ValueError, match="from 1 to 22"):
            find_encoder("utf8+zstd", encoders, {"zstd_level": level})
    with pytest.raises(ValueError, match="Its options are: zstd_level"):
        find_encoder("utf8+zstd", encoders, {"level": 1})
    with pytest.raises(ValueError, match=r"Use the type 'utf8\+zstd'"):
        find_encoder("utf8", encoders, {"zstd_level": 1})


def test_a_callers_functions_are_compressed_too():
    table = {"json": lambda value, indent=None: bytearray(json.dumps(value, indent=indent), "utf8")}
    record = find_encoder("json+zstd", table, {"indent": 0, "zstd_level": 9}).encode([1])
    assert zstandard.decompress(record) == b"[\n1\n]"
    codec = find_decoder("json+zstd", {"json": json.loads})
    assert codec.decode(record) == [1] and not codec.installed
    with pytest.raises(TypeError, match="must be bytes, not int"):
        find_encoder("size+zstd", {"size": len}).encode("abc")


def test_a_tables_own_entry_comes_first():
    assert find_encoder("utf8+zstd", encoders | {"utf8+zstd": bytes}).encode is bytes


@pytest.mark.parametrize("name", ["nothing+zstd", "utf8+zstd+zstd", "+zstd", "utf8+gzip"])
def test_unknown_types_are_refused(name):
    with pytest.raises(KeyError, match="No codec is installed"):
        find_decoder(name, decoders)


def test_the_size_limit(monkeypatch):
    encode = find_encoder("bytes+zstd", encoders).encode
    record = encode(bytes(10**6))
    monkeypatch.setenv("GRANULAR_MAX_DECODED_BYTES", str(10**5))
    decode = find_decoder("bytes+zstd", decoders).decode
    for function, value in [(decode, record), (encode, bytes(10**6))]:
        with pytest.raises(granular.LimitError, match=r"limits\.decoded_bytes"):
            function(value)


def test_a_missing_library_is_named_on_lookup():
    script = (
        "import sys; sys.modules['zstandard'] = None; from granular.codecs import *; "
        "find_decoder('utf8+zstd', decoders)"
    )
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "ImportError" in run.stderr and "pip install zstandard" in run.stderr
