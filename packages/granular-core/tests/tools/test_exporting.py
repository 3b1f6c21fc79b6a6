import contextlib
import gzip
import io
import itertools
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


@pytest.fixture
def small_batches(monkeypatch):
    monkeypatch.setattr("granular.interchange.batches.BATCH_BYTES", 256)
    monkeypatch.setattr("granular.sources.scanning.BATCH_BYTES", 64)


def test_a_view_is_streamed_in_one_pass(pq, tmp_path, small_batches):
    file, sizes = io.BytesIO(), []

    def double(row):
        sizes.append(file.tell())
        return {"v": row["v"], "pair": np.full(2, row["v"])}

    view = granular.sources.Transform(granular.open(store(tmp_path, "int", range(100))), double)
    tools.export(view, file, format="jsonl")
    assert len(sizes) == 100 and sizes[-1] > file.tell() / 2
    tools.export(view, tmp_path / "x.parquet")
    assert len(sizes) == 200
    rows = [{"v": n, "pair": [n, n]} for n in range(100)]
    assert pq.read_table(tmp_path / "x.parquet").to_pylist() == rows


@pytest.mark.parametrize("is_open", [False, True])
def test_a_late_change_in_a_view(pq, tmp_path, small_batches, is_open):
    attrs = {"class_names": {"v": ["a"], "w": ["b"]}}
    with granular.DatasetWriter(tmp_path / "d", {"v": "i64", "w": "i64"}, attrs=attrs) as writer:
        writer.extend({"v": n, "w": 0} for n in range(100))
    reader, path = granular.open(tmp_path / "d"), tmp_path / "x.parquet"
    view = granular.sources.Transform(reader, lambda row: row | {"v": min(row["v"], 98)})
    with path.open("wb") if is_open else contextlib.nullcontext(path) as target:
        tools.export(view, target, format="parquet")
    tools.import_data(path, tmp_path / "back", workers=0)
    back = granular.open(tmp_path / "back")
    assert back[:]["v"] == [*range(99), 98] and back.attrs == {"class_names": {"w": ["b"]}}


def test_a_view_that_never_settles_is_refused(pq, tmp_path, small_batches):
    calls = itertools.count()
    reader = granular.open(store(tmp_path, "int", range(100)))
    view = granular.sources.Transform(reader, lambda _: {"v": 10 ** (next(calls) // 90 * 30)})
    with pytest.raises(ValueError, match=r"differed in the values of the key 'v'.*tools\.save"):
        tools.export(view, tmp_path / "x.parquet")
    assert os.listdir(tmp_path) == ["d"]


def test_a_view_reads_only_its_keys_and_takes_their_types(tmp_path):
    with granular.DatasetWriter(tmp_path / "d", {"n": "int", "x": "bytes"}) as writer:
        writer.extend({"n": n, "x": b"abc"} for n in range(2))
    (tmp_path / "d/x.bag").write_bytes(b"broken")
    view = granular.sources.Subset(granular.open(tmp_path / "d"), [1])
    tools.export(view, tmp_path / "x.jsonl", keys=["n"], spec={"n": "float"})
    assert (tmp_path / "x.jsonl").read_text() == '{"n": 1.0}\n'


@pytest.mark.parametrize("type_name", ["bytes", "bytes[]", "bytes+zstd?"])
def test_a_run_of_large_values_does_not_fill_the_memory(tmp_path, monkeypatch, type_name):
    if "zstd" in type_name:
        pytest.importorskip("zstandard")
    monkeypatch.setattr("granular.interchange.batches.BATCH_BYTES", 1 << 18)
    values = [b""] * 20_000 + [bytes(1 << 16)] * 200
    dataset = store(tmp_path, type_name, [[v, v] for v in values] if "[]" in type_name else values)
    batches = list(granular.open(dataset).arrow())
    assert sum(map(len, batches)) == len(values) and max(b.nbytes for b in batches) < 1 << 20


def test_times_get_their_types_back_until_a_value_is_spelled_otherwise(pq, tmp_path):
    import pyarrow as pa
    from pyarrow import feather

    kinds = [pa.time32("s"), pa.time64("us"), pa.duration("s"), pa.duration("ns"), pa.date64()]
    kinds += [pa.timestamp("s"), pa.timestamp("s", "America/St_Johns"), pa.timestamp("us", "UTC")]
    numbers = {"t": [0, 86399, None], "d": [0, -86_400_000, None]}
    table = pa.table({f"k{n}": pa.array(numbers[str(k)[0]], k) for n, k in enumerate(kinds)})
    feather.write_feather(table, tmp_path / "a.feather")
    spec = tools.import_data(tmp_path / "a.feather", tmp_path / "d", workers=0).spec
    for name in "same", "longer":
        tools.export(tmp_path / "d", tmp_path / f"{name}.parquet")
        tools.import_data(tmp_path / f"{name}.parquet", tmp_path / name, workers=0)
        first, second = granular.open(tmp_path / "d"), granular.open(tmp_path / name)
        assert (second[:], second.attrs) == (first[:], first.attrs)
        with granular.ShardedDatasetWriter(tmp_path / "d", spec, append=True) as writer:
            writer.append(dict.fromkeys(spec, "2024-05-01T10:00") | {"k0": "10:00", "k2": "5"})
    assert pq.read_table(tmp_path / "same.parquet").to_pylist() == table.to_pylist()
    assert set(pq.read_schema(tmp_path / "longer.parquet").types) == {pa.string()}


@pytest.mark.parametrize("name", ["x.jsonl", "x.parquet"])
def test_an_early_release_and_a_missing_codec(pq, tmp_path, name):
    (tmp_path / "d").mkdir()
    (tmp_path / "d/spec.json").write_text('{"n": "int(1)", "x": "unheard"}')
    for key, record in ("n", bytes([200])), ("x", b"abc"), ("refs", b"\x92\x00\x00"):
        table = np.array([0, len(record)], "<u8").tobytes()
        (tmp_path / f"d/{key}.bag").write_bytes(record + table)
    with pytest.warns(UserWarning, match="'x' is given as stored bytes"):
        tools.export(tmp_path / "d", tmp_path / name)
    assert tools.import_data(tmp_path / name, tmp_path / "b").spec == {"n": "int", "x": "bytes"}
    assert list(granular.open(tmp_path / "b")) == [{"n": 200, "x": b"abc"}]


def test_only_values_that_repeat_get_a_dictionary(tmp_path):
    rows = [{"id": str(n), "label": n % 2, "tokens": np.arange(3)} for n in range(100)]
    tools.export(rows, tmp_path / "x.parquet")
    group = (
        pytest.importorskip("pyarrow.parquet").read_metadata(tmp_path / "x.parquet").row_group(0)
    )
    assert [group.column(n).has_dictionary_page for n in range(3)] == [False, True, True]
