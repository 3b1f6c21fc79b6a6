"""Datasets as released versions wrote them. Every later version must read and extend them."""

import json
import shutil
import struct
from pathlib import Path

import msgpack
import numpy as np
import pytest
from xxhash import xxh3_64_digest as digest

import granular

GOLDEN = Path(__file__).parent / "golden" / "1"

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


def write(folder, name, start=0):
    spec, count, options = DATASETS[name]
    kind = granular.ShardedDatasetWriter if options else granular.DatasetWriter
    with kind(folder / name, spec, append=True, **options) as writer:
        writer.extend(datapoint(i, spec) for i in range(start, start + count))


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder): path.read_bytes() for path in files}


@pytest.mark.parametrize("name", DATASETS)
def test_reads_and_extends(tmp_path, name):
    spec, count, _ = DATASETS[name]
    wanted = [datapoint(i, spec) for i in range(2 * count)]
    np.testing.assert_equal(list(granular.open(GOLDEN / name)), wanted[:count])
    shutil.copytree(GOLDEN / name, tmp_path / name)
    write(tmp_path, name, count)
    np.testing.assert_equal(list(granular.open(tmp_path / name)), wanted)


@pytest.mark.parametrize("name", [name for name in DATASETS if name not in ("media", "files")])
def test_the_same_values_still_give_the_same_bytes(tmp_path, name):
    write(tmp_path, name)
    assert contents(tmp_path / name) == contents(GOLDEN / name)


def test_a_finished_import_is_still_known_for_one(tmp_path):
    shutil.copytree(GOLDEN / "imported", tmp_path / "imported")
    assert granular.tools.import_data(GOLDEN / "rows.csv", tmp_path / "imported").written == 0
    assert granular.tools.verify(tmp_path / "imported").ok
    assert granular.open(tmp_path / "imported")[:] == {"a_b": ["007", "8"], "n": [1, None]}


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
def test_the_format_page_is_enough_to_write_a_reader(name):
    folder = GOLDEN / name
    spec = json.loads((folder / "spec.json").read_bytes())
    columns = {key: read_as_the_format_page_says(folder / f"{key}.bag") for key in spec}
    if (folder / "refs.bag").exists():
        rows = map(msgpack.unpackb, read_as_the_format_page_says(folder / "refs.bag"))
        for key, items in zip(spec, zip(*rows, strict=True), strict=True):
            bag = columns[key]
            columns[key] = [bag[i] if isinstance(i, int) else bag[i[0] : sum(i)] for i in items]
    assert columns == granular.open(folder, None)[:]
