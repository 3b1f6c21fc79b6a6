"""A codec that measures and seeks gets a view of each record, of which little is read."""

import contextlib
import pickle
import struct

import numpy as np
import pytest

import granular
from bagfile.read import opening
from granular import sources
from granular.codecs import Header, registry
from granular.datasets.read import seeking
from granular.testing import check_codec

measured = []


def encode(sound):
    return struct.pack("<I", sound["rate"]) + sound["samples"].astype("<i4").tobytes()


def decode(record):
    (rate,) = struct.unpack_from("<I", record)
    return {"samples": np.frombuffer(record, "<i4", offset=4).copy(), "rate": rate}


def measure(content):
    measured.append(content.size)
    return Header(content.size // 4 - 1)


def decode_slice(content, header, index):
    places, data = np.arange(header.length)[index], b""
    with contextlib.suppress(Exception):  # As a C library does with its callback's errors.
        if places.size:
            data = content.read(4 + 4 * int(places.min()), 8 + 4 * int(places.max()))
    sound = decode(content.read(0, 4) + data)
    return {
        **sound,
        "samples": sound["samples"][places - places.min()] if data else sound["samples"],
    }


RAW = granular.Codec(
    "raw", encode=encode, decode=decode, measure=measure, decode_slice=decode_slice
)
ROWS = [
    {"id": i, "audio": {"samples": np.arange(n, dtype=np.int32) + i, "rate": 8000 + i}}
    for i, n in enumerate([20_000, 7, 50_000, 300, 9_000])
]


@pytest.fixture(autouse=True)
def installed(monkeypatch):
    monkeypatch.setitem(registry.installed_codecs().usable, "raw", RAW)
    measured.clear()


def write(folder, name="raw", rows=ROWS):
    with granular.ShardedDatasetWriter(folder, {"id": "int", "audio": name}, shardlen=2) as writer:
        writer.extend(rows)
    return folder


def same(found, row, index):
    wanted = ROWS[row]["audio"]
    return found["rate"] == wanted["rate"] and np.array_equal(
        found["samples"], wanted["samples"][index]
    )


@pytest.fixture(params=["mapped", "paged", "ranged"])
def any_bags(request, monkeypatch):
    kinds = {
        "paged": lambda bags, **_: opening.PagedBags(bags),
        "ranged": lambda bags, **_: opening.RangedBags(bags, True),
    }
    if request.param in kinds:
        monkeypatch.setattr(opening, "MappedBags", kinds[request.param])


def test_the_codec_keeps_the_rules():
    check_codec(RAW, [ROWS[1]["audio"]])
    wrong = granular.Codec("raw", encode=encode, decode=decode, measure=off_by_one)
    with pytest.raises(AssertionError, match="measure of value 0"):
        check_codec(wrong, [ROWS[1]["audio"]])


def off_by_one(content):
    return Header(content.size // 4)


@pytest.mark.parametrize("name", ["raw", "raw?", "raw+zstd", "raw+zstd?"])
@pytest.mark.parametrize("key", ["audio", "audio/samples"])
def test_lengths_masks_and_windows(name, key, tmp_path, any_bags):
    if "zstd" in name:
        pytest.importorskip("zstandard")
    plain = granular.open(write(tmp_path, name))
    for reader in plain, granular.join(plain, plain), pickle.loads(pickle.dumps(plain)):
        assert reader.lengths([4, 0, 1], key).tolist() == [9_000, 20_000, 7]
        assert not len(reader.lengths([], key))
        for index in np.s_[3:900, -5:, ::-70, 9:2]:
            assert same(reader[2, {key: index}]["audio"], 2, index)
            assert same(reader[[0, 3], {key: index}]["audio"][1], 3, index)
        first, second = reader.take([4, 1], {key: np.array([[10, 20], [5, 99]])})["audio"]
        assert same(first, 4, np.s_[10:20]) and same(second, 1, np.s_[5:])

        def batches(data):
            plan, source = granular.Bucket(key), sources.Window(data, key, 500)
            loader = granular.Loader(source, 2, ragged=["audio/samples"], plan=plan, workers=0)
            return [[row.tolist() for row in batch["audio"]["samples"]] for batch in loader]

        assert batches(reader) == batches(ROWS)


def test_a_missing_value_has_no_length_and_slices_as_none(tmp_path):
    reader = granular.open(write(tmp_path, "raw?", [ROWS[0], {"id": 1, "audio": None}]))
    first, second = reader.take([0, 1], {"audio": slice(3)})["audio"]
    assert same(first, 0, slice(3)) and second is None
    with pytest.raises(TypeError, match=r"'audio' has no length: it holds None.*Filter"):
        reader.lengths([0, 1], "audio")


def test_a_record_is_measured_once_while_there_is_room(tmp_path, monkeypatch):
    window = sources.Window(granular.open(write(tmp_path)), "audio", 5)
    for _ in range(2):
        assert len(list(map(window, range(5)))) == len(measured) == 5
    monkeypatch.setattr(seeking, "CACHE_BYTES", 1024)
    window = sources.Window(granular.open(tmp_path), "audio", 5)
    list(map(window, [0, 1, 2, 3, 4, 0]))
    assert len(measured) == 5 + 6


def test_damage_reaches_only_the_slices_that_touch_it(tmp_path, any_bags):
    file = write(tmp_path) / "000001" / "audio.bag"
    data = bytearray(file.read_bytes())
    data[100_000] ^= 1
    file.write_bytes(data)
    reader = granular.open(tmp_path)
    assert reader.lengths([2], "audio").tolist() == [50_000]
    assert same(reader[2, {"audio": slice(22_000, 24_000)}]["audio"], 2, slice(22_000, 24_000))
    with pytest.raises(granular.CorruptBagError, match=r"Datapoint 2, key 'audio'.* checksum"):
        reader.take([0, 2], {"audio": slice(24_000, 26_000)})
