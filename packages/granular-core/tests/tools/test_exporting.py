import gzip
import io
import json
import os
from decimal import Decimal

import numpy as np
import pytest

import granular
from granular import tools


@pytest.fixture
def pq():
    return pytest.importorskip("pyarrow.parquet")


def store(path, type_name, values, encoders=granular.encoders):
    with granular.DatasetWriter(path / "d", {"v": type_name}, encoders) as writer:
        writer.extend({"v": value} for value in values)
    return path / "d"


def column(pq, path, type_name, values):
    tools.export(store(path, type_name, values), path / "x.parquet")
    return pq.read_table(path / "x.parquet")["v"]


def test_json_lines_of_a_sharded_dataset(tmp_path):
    rows = [{"a": i, "b": ["é\u2028\n"] * i, "c": None if i else 0.5} for i in range(5)]
    spec = {"a": "int", "b": "utf8[]", "c": "float?"}
    with granular.ShardedDatasetWriter(tmp_path / "d", spec, shardlen=2) as writer:
        writer.extend(rows)
    assert tools.export(tmp_path / "d", tmp_path / "new/x.JSONL.gz") == 5
    text = gzip.decompress((tmp_path / "new/x.JSONL.gz").read_bytes()).decode()
    assert list(map(json.loads, text.splitlines())) == rows and "é" in text
    file = io.BytesIO()
    tools.export(tmp_path / "d", file, format="jsonl", keys=["c", "a"], raw=["a"])
    assert file.getvalue().splitlines()[1] == b'{"c": null, "a": {"base64": "AQ=="}}'


@pytest.mark.parametrize("name", ["x.jsonl", "x.parquet"])
def test_a_file_is_replaced_only_if_asked_and_only_by_a_whole_one(tmp_path, name):
    if name.endswith("parquet"):
        pytest.importorskip("pyarrow")
    dataset = store(tmp_path, "utf8", [b"a", b"\xff"], None)
    (tmp_path / name).write_text("mine")
    with pytest.raises(FileExistsError, match="--overwrite"):
        tools.export(dataset, tmp_path / name)
    with pytest.raises(granular.CorruptBagError, match="Datapoint 1, key 'v'"):
        tools.export(dataset, tmp_path / name, overwrite=True)
    assert (tmp_path / name).read_text() == "mine" and sorted(os.listdir(tmp_path)) == ["d", name]
    assert tools.export(dataset, tmp_path / name, raw=["v"], overwrite=True) == 2
    assert (tmp_path / name).read_bytes() != b"mine"
    with pytest.raises(ValueError, match="--format"):
        tools.export(dataset, tmp_path / "x.txt")


@pytest.mark.parametrize(
    ("type_name", "values", "arrow"),
    [
        ("int?", [None, -(2**63)], "int64"),
        ("int", [0, 2**64 - 1], "uint64"),
        ("int", [-1, Decimal(2**70)], "decimal128(38, 0)"),
        ("utf8?", [None, None], "string"),
        ("bytes[]", [[], [b"a"]], "list<element: binary>"),
        ("utf8?[]?", [None, [], ["a", None]], "list<element: string>"),
        ("msgpack", [{"a": [1, 0.5]}, None, {"a": None}], "struct<a: list<element: double>>"),
        ("float", [], "double"),
        ("msgpack", [[None, None], [None]], "list<element: null>"),
    ],
)
def test_parquet_types(pq, tmp_path, type_name, values, arrow):
    found = column(pq, tmp_path, type_name, [int(v) if type(v) is Decimal else v for v in values])
    assert (found.to_pylist(), str(found.type)) == (values, arrow)


@pytest.mark.parametrize(
    "values", [[1, "1"], [{"a": 1}, {"b": None}], [{}], [0.5, 2**60 + 1], [True, 1], [[1], 1, None]]
)
def test_values_of_no_one_type_become_json_text(pq, tmp_path, values):
    with pytest.warns(UserWarning, match="'v', so they are written as JSON text"):
        texts = column(pq, tmp_path, "msgpack", values).to_pylist()
    assert repr([text and json.loads(text) for text in texts]) == repr(values)


@pytest.mark.parametrize(
    ("dtype", "shapes", "arrow"),
    [
        ("u1", [(2, 3), None, (0, 3)], "list<element: fixed_size_list<element: uint8>[3]>"),
        (">i2", [(1, 2), (2, 1), (2, 0)], "list<element: list<element: int16>>"),
        ("f2", [(), None], "halffloat"),
        ("?", [(0,), (3,)], "list<element: bool>"),
        ("U2", [(2,), None], "list<element: string>"),
        ("M8[ms]", [(2,)], "list<element: timestamp[ms]>"),
        ("f4", [(0, 2), (1, 3), None], None),
        ("f4", [(2,), (1, 2)], None),
        ("c8", [(2,)], None),
    ],
)
def test_arrays_keep_their_dtype_and_shape(pq, tmp_path, dtype, shapes, arrow):
    arrays = [
        None if shape is None else np.arange(np.prod(shape, dtype=int)).astype(dtype).reshape(shape)
        for shape in shapes
    ]
    found = column(pq, tmp_path, "array?", arrays)
    assert str(found.type).startswith(arrow or "struct<dtype")
    for array, value in zip(arrays, found.to_pylist(), strict=True):
        if array is None or arrow:
            assert value == (None if array is None else array.tolist())
        else:
            back = np.frombuffer(value["data"], value["dtype"]).reshape(value["shape"])
            np.testing.assert_array_equal(back, array, strict=True)


def test_a_late_value_widens_the_row_groups_before_it(pq, tmp_path, monkeypatch):
    monkeypatch.setattr("granular.tools.exporting.parquet.GROUP_BYTES", 1 << 13)
    monkeypatch.setattr("granular.interchange.batches.BATCH_BYTES", 1 << 12)
    with granular.DatasetWriter(tmp_path / "d", {"n": "int", "x": "bytes"}) as writer:
        writer.extend({"n": 2**63 * (i == 39), "x": bytes(1000)} for i in range(40))
    tools.export(tmp_path / "d", tmp_path / "x.parquet")
    file = pq.ParquetFile(tmp_path / "x.parquet")
    assert file.num_row_groups > 1
    assert file.read(["n"])["n"].to_pylist() == [0] * 39 + [2**63]


@pytest.mark.skipif(os.name != "posix", reason="needs modes")
def test_what_is_replaced_keeps_its_mode(tmp_path):
    dataset, file, folder = store(tmp_path, "int", [1]), tmp_path / "x.jsonl", tmp_path / "copy"
    file.touch(0o600)
    folder.mkdir(0o700)
    tools.export(dataset, file, overwrite=True)
    tools.verify(dataset, copy_to=folder)
    assert file.read_text() == '{"v": 1}\n' and len(granular.open(folder)) == 1
    assert [path.stat().st_mode & 0o777 for path in (file, folder)] == [0o600, 0o700]


def test_views_are_exported(tmp_path):
    reader = granular.open(store(tmp_path, "int", [5, 6, 7]))
    assert tools.export(reader, tmp_path / "all.jsonl") == 3
    assert tools.export(granular.sources.Subset(reader, [2, 0]), tmp_path / "x.jsonl") == 2
    assert (tmp_path / "x.jsonl").read_text() == '{"v": 7}\n{"v": 5}\n'
