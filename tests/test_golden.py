"""Datasets as released versions wrote them. Every later version must read and extend them."""

import json
import shutil
import struct
from pathlib import Path

import msgpack
import numpy as np
import pytest
from xxhash import xxh3_64_digest as digest
from xxhash import xxh3_128_hexdigest

import granular

VERSIONS = sorted((Path(__file__).parent / "golden").iterdir())

COLUMNS = {
    "blob": "bytes",
    "count": "int",
    "flag": "bool",
    "meta": "msgpack",
    "nest": "tree",
    "ratio": "float",
    "signed": "i64",
    "tensor": "array",
    "text": "utf8",
    "unsigned": "u64",
}
DATASETS = {
    "columns": (COLUMNS, 5, {}),
    "refs": ({"count": "int", "text": "utf8", "words": "utf8[]"}, 5, {}),
    "long": ({"count": "int"}, 600, {}),
    "sharded": ({"count": "int", "words": "utf8[]"}, 5, {"shardlen": 2}),
    "optional": ({"age": "int?", "scores": "float?[]", "tags": "utf8[]?"}, 4, {}),
    "files": ({"picture": "image", "speech": "audio"}, 2, {}),
    "media": (
        {
            "clip": "mp4",
            "mask": "png",
            "notes": "utf8+zstd",
            "photo": "jpg",
            "sound": "flac",
            "volume": "zarr",
        },
        2,
        {},
    ),
}


def datapoint(i, spec):
    values = {
        "blob": bytes([i % 256]) * 900 * i,
        "clip": np.zeros((3, 15, 17, 3), np.uint8),
        "count": (-129) ** (i % 10) - 1,
        "flag": i % 2 == 0,
        "mask": np.arange(6, dtype=np.uint16).reshape(2, 3) * 999 + i,
        "meta": {"a": [i, None], 1: b"b"},
        "nest": {"x": [np.arange(i % 5, dtype="<i2")], "y": "text"},
        "notes": "note " * i,
        "photo": np.zeros((8, 8, 3), np.uint8),
        "ratio": i / 3,
        "signed": -i,
        "sound": {"samples": np.arange(40, dtype=np.int16) * i, "rate": 8000},
        "tensor": np.arange(6 * i, dtype="<f4").reshape(-1, 3),
        "text": "é" * i,
        "unsigned": 2**64 - 1 - i,
        "volume": np.arange(24, dtype="<i4").reshape(2, 3, 4) + i,
        "words": ["w" * j for j in range(i % 4)],
    }
    values |= {"age": i % 3 or None, "scores": [None, i / 3][: i % 3], "picture": values["mask"]}
    values |= {"tags": values["words"] if i % 2 else None, "speech": values["sound"]}
    return {key: values[key] for key in spec}


@pytest.fixture(params=VERSIONS, ids=lambda folder: folder.name)
def golden(request):
    return request.param


def write(folder, name, start=0):
    spec, count, options = DATASETS[name]
    kind = granular.ShardedDatasetWriter if options else granular.DatasetWriter
    with kind(folder / name, spec, append=True, **options) as writer:
        writer.extend(datapoint(i, spec) for i in range(start, start + count))


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder): path.read_bytes() for path in files}


@pytest.mark.parametrize("name", DATASETS)
def test_reads_and_extends(tmp_path, golden, name):
    golden = golden if (golden / name).exists() else VERSIONS[0]  # Media are stored only once.
    spec, count, _ = DATASETS[name]
    wanted = [datapoint(i, spec) for i in range(2 * count)]
    np.testing.assert_equal(list(granular.open(golden / name)), wanted[:count])
    shutil.copytree(golden / name, tmp_path / name)
    write(tmp_path, name, count)
    np.testing.assert_equal(list(granular.open(tmp_path / name)), wanted)
    assert granular.tools.verify(tmp_path / name).ok
    min((tmp_path / name).rglob("*.sum")).unlink()
    with pytest.raises(granular.CorruptBagError, match=r"\.sum is missing"):
        granular.open(tmp_path / name)


@pytest.mark.parametrize("name", [name for name in DATASETS if name not in ("media", "files")])
def test_the_same_values_still_give_the_same_bytes(tmp_path, name):
    write(tmp_path, name)
    assert contents(tmp_path / name) == contents(VERSIONS[-1] / name)


def test_a_finished_import_is_still_known_for_one(tmp_path, golden):
    shutil.copytree(golden / "imported", tmp_path / "imported")
    assert granular.tools.import_data(VERSIONS[0] / "rows.csv", tmp_path / "imported").written == 0
    assert granular.tools.verify(tmp_path / "imported").ok
    assert granular.open(tmp_path / "imported")[:] == {"a_b": ["007", "8"], "n": [1, None]}


def write_history(folder):
    """Three uneven writers, of which one has appended since."""
    for start, values in (1, range(10, 13)), (0, range(10)), (2, []), (1, range(13, 30)):
        options = {"shardlen": 4, "shardstart": start, "shardstep": 3, "attrs": {"last": start}}
        with granular.ShardedDatasetWriter(folder, {"n": "int"}, append=True, **options) as writer:
            writer.extend({"n": n} for n in values)


def test_a_history_gives_the_same_id_and_parts(tmp_path):
    write_history(tmp_path)
    assert contents(tmp_path) == contents(VERSIONS[-1] / "history")
    reader = granular.open(VERSIONS[1] / "history")
    assert (reader.id, reader.attrs) == ("1f4c201d5264bb22722afb5da80bca95", {"last": 1})
    held_out = granular.sources.split(reader, [0.75, 0.25])[1]
    assert [row["n"] for row in held_out] == [2, 7, 6, 15, 21, 25, 29]


@pytest.mark.parametrize("name", ["columns", "refs", "long", "sharded"])
def test_the_format_page_is_enough_to_check_a_manifest(name):
    path = VERSIONS[-1] / name / ("000000/shards.json" if name == "sharded" else "manifest.json")
    manifest = json.loads(path.read_bytes())
    assert manifest.pop("checksum") == xxh3_128_hexdigest(json.dumps(manifest).encode())
    facts = [[*manifest["spec"].items()], [shard[1] for shard in manifest["shards"]]]
    assert manifest["id"] == xxh3_128_hexdigest(json.dumps(facts).encode())
    file = path.with_name(f"{min(manifest['spec'])}.bag")
    records = read_as_the_format_page_says(file)
    data = b"".join(records)
    table = np.cumsum([*map(len, records)], dtype="<u8").tobytes()
    lists = [
        b"".join(digest(stream[at : at + 4096]) for at in range(0, len(stream), 4096))
        for stream in (data, table)
    ]
    found = digest(struct.pack("<QQ", len(records), len(data)) + b"".join(map(digest, lists)))
    assert found.hex() == manifest["shards"][0][1][0][4]
    assert file.with_suffix(".bag.sum").read_bytes()[88 + len(data) // 4096 * 8 :][:8] == found


def read_as_the_format_page_says(path):
    data, index = path.read_bytes(), path.with_suffix(".idx")
    if index.exists():
        table = index.read_bytes()
    else:
        (offset,) = struct.unpack("<Q", data[-8:] or bytes(8))
        data, table = data[:offset], data[offset:].removeprefix(bytes(8))
    sums, tails = path.with_suffix(".bag.sum").read_bytes(), []
    for page, stream in enumerate([data, table]):
        for b in range(len(stream) // 4096):
            at = 88 + 8192 * (b // 512) + 8 * (b % 512) + 4096 * page
            assert sums[at : at + 8] == digest(stream[4096 * b :][:4096])
        tails.append(digest(stream[len(stream) // 4096 * 4096 :]))
    slot = struct.pack("<QQ8s8s", len(table) // 8, len(data), *tails)
    assert sums[:88] == b"BAGSUMS\1" + 2 * (slot + digest(slot))
    ends = struct.unpack(f"<{len(table) // 8}Q", table)
    return [data[start:end] for start, end in zip((0, *ends), ends, strict=False)]


@pytest.mark.parametrize("name", ["columns", "refs", "long", "sharded/000001"])
def test_the_format_page_is_enough_to_write_a_reader(golden, name):
    folder = golden / name
    spec = json.loads((folder / "spec.json").read_bytes())
    columns = {key: read_as_the_format_page_says(folder / f"{key}.bag") for key in spec}
    if (folder / "refs.bag").exists():
        rows = map(msgpack.unpackb, read_as_the_format_page_says(folder / "refs.bag"))
        for key, items in zip(spec, zip(*rows, strict=True), strict=True):
            bag = columns[key]
            columns[key] = [bag[i] if isinstance(i, int) else bag[i[0] : sum(i)] for i in items]
    assert columns == granular.open(folder, None)[:]
