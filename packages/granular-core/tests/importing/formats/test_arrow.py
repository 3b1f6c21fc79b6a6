"""Parquet, Arrow and Hugging Face datasets, as pyarrow, pandas and datasets write them."""

import datetime as dt
import io
import json
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import feather, parquet

import granular
from granular.importing.formats.arrow import conversion
from granular.importing.formats.arrow.batches import read_pieces
from granular.tools import export, import_data

ZONED = 1_700_000_000_123_456_789
F32 = pa.float32()


def floats(*values):
    return np.array(values, np.float32)


# For each column: its Arrow type, two values, our type, and the values if they read otherwise.
CASES = {
    "bool": (pa.bool_(), [True, False], "bool"),
    "int8": (pa.int8(), [-128, 127], "int"),
    "int64": (pa.int64(), [-(2**63), 2**53 + 1], "int"),
    "uint64": (pa.uint64(), [2**64 - 1, 0], "u64"),
    "float16": (pa.float16(), [0.5, -2.0], "float"),
    "float32": (F32, [0.1, np.nan], "float", [float(np.float32(0.1)), np.nan]),
    "string": (pa.large_string(), ["007", ""], "utf8"),
    "binary": (pa.binary(2), [b"\0\xff", b"ab"], "bytes"),
    "decimal": (
        pa.decimal256(50, 9),
        [Decimal(f"{'9' * 40}.5"), Decimal("-1e-9")],
        "utf8",
        [f"{'9' * 40}.500000000", "-0.000000001"],
    ),
    "zoned": (
        pa.timestamp("ns", "Asia/Kolkata"),
        [ZONED, -1],
        "utf8",
        ["2023-11-15T03:43:20.123456789+05:30", "1970-01-01T05:29:59.999999999+05:30"],
    ),
    "local_mean": (
        pa.timestamp("ms", "America/New_York"),
        [-3_000_000_000_000, 0],
        "utf8",
        ["1874-12-07T13:43:58.000-04:56:02", "1969-12-31T19:00:00.000-05:00"],
    ),
    "naive": (
        pa.timestamp("us"),
        [dt.datetime(9999, 1, 2), 1],
        "utf8",
        ["9999-01-02T00:00:00.000000", "1970-01-01T00:00:00.000001"],
    ),
    "date": (pa.date32(), [dt.date(1, 2, 3), 0], "utf8", ["0001-02-03", "1970-01-01"]),
    "time": (pa.time64("ns"), [1, 0], "utf8", ["00:00:00.000000001", "00:00:00.000000000"]),
    "duration": (pa.duration("ms"), [-1500, 0], "utf8", ["-PT1.500S", "PT0.000S"]),
    "dictionary": (pa.dictionary(pa.int32(), pa.string()), ["b", "a"], "utf8"),
    "list": (pa.list_(F32), [[1, 2], []], "array", [floats(1, 2), floats()]),
    "fixed": (pa.list_(F32, 2), [[1, 2], [3, 4]], "array", [floats(1, 2), floats(3, 4)]),
    "points": (
        pa.list_(pa.list_(F32, 2)),
        [[[1, 2]], []],
        "array",
        [floats([1, 2]), floats().reshape(0, 2)],
    ),
    "ragged": (pa.list_(pa.list_(F32)), [[[1], []], []], "array[]", [[floats(1), floats()], []]),
    "holes": (
        pa.list_(pa.int64()),
        [[2**53 + 1, None], [1]],
        "tree",
        [[2**53 + 1, None], np.array([1])],
    ),
    "words": (pa.large_list(pa.string()), [["a", None], []], "utf8?[]"),
    "struct": (
        pa.struct({"day": pa.date32(), "box": pa.list_(F32)}),
        [{"day": 1, "box": [1]}, {}],
        "tree",
        [{"day": "1970-01-02", "box": floats(1)}, {"day": None, "box": None}],
    ),
    "structs": (pa.list_(pa.struct({"a": pa.uint64()})), [[{"a": 2**64 - 1}], []], "msgpack[]"),
    "map": (
        pa.map_(pa.int8(), pa.string()),
        [[(1, "a"), (2, None)], [(1, "a"), (1, "b")]],
        "msgpack",
        [{1: "a", 2: None}, [[1, "a"], [1, "b"]]],
    ),
}


def exact(value):
    """Return a form whose equality covers types, dtypes and NaN."""
    if isinstance(value, dict):
        return {key: exact(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(exact, value))
    return repr((value.dtype, value.shape, value.tolist()) if hasattr(value, "dtype") else value)


def load(source, raw=(), **options):
    target = source.parent / f"out{len(list(source.parent.iterdir()))}"
    import_data(source, target, **{"workers": 0} | options)
    reader = granular.open(target, granular.decoders | dict.fromkeys(raw, bytes))
    return dict(reader.spec), reader[:]


def write_stream(table, path):
    with pa.ipc.new_stream(path, table.schema) as writer:
        writer.write_table(table, 2)


WRITERS = {
    "a.PARQUET": parquet.write_table,
    "a.feather": feather.write_feather,
    "a.arrow": write_stream,
}


@pytest.mark.parametrize("nulls", [[], [None]])
@pytest.mark.parametrize("name", WRITERS)
def test_every_type_keeps_its_values(name, nulls, tmp_path):
    arrays = {key: pa.array(case[1] + nulls + case[1], case[0]) for key, case in CASES.items()}
    WRITERS[name](pa.table(arrays), tmp_path / name)
    spec, columns = load(tmp_path / name)
    uneven = CASES if nulls else ("holes", "struct", "map")
    assert spec == {key: case[2] + "?" * (key in uneven) for key, case in CASES.items()}
    for key, (_, given, _, *read) in CASES.items():
        values = read[0] if read else given
        assert exact(columns[key]) == exact(values + nulls + values), key


def test_export_gives_the_values_back(tmp_path):
    arrays = {key: pa.array([*case[1], None], case[0]) for key, case in CASES.items()}
    del arrays["map"]  # Parquet has no one type for dicts and pairs.
    parquet.write_table(table := pa.table(arrays), tmp_path / "a.parquet")
    import_data(tmp_path / "a.parquet", tmp_path / "data")
    for name in "back.parquet", "back.jsonl":
        export(tmp_path / "data", tmp_path / name)
    back = parquet.read_table(tmp_path / "back.parquet")
    lines = list(map(json.loads, (tmp_path / "back.jsonl").read_text().splitlines()))
    for key, (kind, _, _, *read) in CASES.items():
        if key in arrays and key != "float32":
            is_text = read and not pa.types.is_list(kind) and isinstance(read[0][0], str)
            wanted = [*read[0], None] if is_text else table[key].to_pylist()
            if key == "struct":
                wanted[0]["day"] = "1970-01-02"
            if key in ("decimal", "zoned", "local_mean", "naive", "date", "time", "duration"):
                assert back[key].equals(table[key]), key
            else:
                assert back[key].to_pylist() == wanted, key
            assert key == "binary" or [line[key] for line in lines] == wanted, key
    assert exact(load(tmp_path / "back.parquet")[1]) == exact(granular.open(tmp_path / "data")[:])


def test_tensors_and_the_types_that_only_arrow_has(tmp_path):
    tensors = np.arange(24, dtype=np.int16).reshape(2, 3, 4).transpose(0, 2, 1)
    children = [pa.array([1, 2]), pa.array(["a", "b"])]
    table = {
        "tensor": pa.FixedShapeTensorArray.from_numpy_ndarray(tensors),
        "union": pa.UnionArray.from_sparse(pa.array([0, 1], pa.int8()), children),
        "runs": pa.RunEndEncodedArray.from_arrays([2], ["x"]),
        "view": pa.array([["a"], None], pa.large_list(pa.string_view())),
        "category": pa.DictionaryArray.from_arrays([0, None], pa.array(["a"], pa.string_view())),
        "interval": pa.array([(1, 2, 3)] * 2, pa.month_day_nano_interval()),
        "nothing": pa.nulls(2),
    }
    write_stream(pa.table(table), tmp_path / "a.arrows")
    assert exact(load(tmp_path / "a.arrows", workers=1)[1]) == exact(
        {
            "tensor": list(tensors),
            "union": [1, "b"],
            "runs": ["x", "x"],
            "view": [["a"], None],
            "category": ["a", None],
            "interval": [{"months": 1, "days": 2, "nanoseconds": 3}] * 2,
            "nothing": [None, None],
        }
    )


def test_a_late_hole_in_a_list_widens_the_column(tmp_path):
    table = pa.table({"a": [[1], [None]], "b": [[[1]], [[None]]]})
    parquet.write_table(table, tmp_path / "a.parquet", row_group_size=1)
    spec, columns = load(tmp_path / "a.parquet")
    assert spec == {"a": "tree?", "b": "tree[]?"}
    assert exact(columns) == exact({"a": [np.array([1]), [None]], "b": [[np.array([1])], [[None]]]})


@pytest.mark.parametrize(
    ("value", "unit", "text"),
    [
        (dt.datetime(9999, 12, 31), "us", "9999-12-31T00:00:00.000000"),
        (ZONED, "ns", "2023-11-14T22:13:20.123456789"),
    ],
)
def test_sparks_timestamps_neither_wrap_nor_lose_digits(value, unit, text, tmp_path):
    table = pa.table({"at": pa.array([value], pa.timestamp(unit))})
    parquet.write_table(table, tmp_path / "a.parquet", use_deprecated_int96_timestamps=True)
    assert load(tmp_path / "a.parquet")[1] == {"at": [text]}


@pytest.mark.parametrize("name", WRITERS)
def test_a_large_batch_is_cut_up_and_a_cut_file_is_named(name, tmp_path):
    table = pa.table({"n": range(300), "same": [bytes(100_000)] * 300})
    WRITERS[name](table, path := tmp_path / name)
    batches = [piece.load() for piece in read_pieces(path, name)]
    assert max(batch.nbytes for batch in batches) < 9e6
    assert pa.Table.from_batches(batches).equals(table)
    (cut := tmp_path / f"cut-{name}").write_bytes(path.read_bytes()[:-100])
    with pytest.raises(ValueError, match=f"cut-{name}: cannot read it"):
        load(cut)
    WRITERS[name](table.slice(0, 0), empty := tmp_path / f"empty-{name}")
    assert load(empty) == ({"n": "int", "same": "bytes"}, {"n": [], "same": []})


def test_partitions_and_splits_in_names_become_columns(tmp_path):
    pd = pytest.importorskip("pandas")
    frame = pd.DataFrame({"x": [1, 2], "year": [9, 10], "code": ["007", "a/b"]})
    frame.to_parquet(tmp_path / "a.parquet", partition_cols=["year", "code"])
    assert load(tmp_path / "a.parquet")[1] == frame.to_dict("list")
    (tmp_path / "hub").mkdir()
    for split in "train", "test":
        frame[["x"]].to_parquet(tmp_path / "hub" / f"{split}-00000-of-00001.parquet")
    assert load(tmp_path / "hub")[1]["split"] == ["test", "test", "train", "train"]
    for name in "train/year=9/0", "train/year=9/_temporary/0", "val":
        (path := tmp_path / "plain" / f"{name}.parquet").parent.mkdir(parents=True, exist_ok=True)
        frame[["year"]][:1].to_parquet(path)
    assert load(tmp_path / "plain")[1] == {"year": [9, 9], "split": ["train", "val"]}


def test_times_and_decimals_are_noted_and_exported_as_they_were(tmp_path):
    keys = "date", "decimal", "naive", "zoned"
    table = pa.table({key: pa.array(CASES[key][1], CASES[key][0]) for key in keys})
    parquet.write_table(table, tmp_path / "a.parquet")
    notes = import_data(tmp_path / "a.parquet", tmp_path / "data").notes
    assert len(notes) == 4 and notes[2].startswith("'naive' is timestamp[us]. It is kept")
    export(tmp_path / "data", tmp_path / "back.parquet")
    assert parquet.read_table(tmp_path / "back.parquet").equals(table)


def test_the_index_that_pandas_keeps_in_its_metadata(tmp_path):
    pd = pytest.importorskip("pandas")
    frame = pd.DataFrame({"x": range(40)}, pd.RangeIndex(5, 85, 2, name="id"))
    frame.to_parquet(tmp_path / "a.parquet")
    frame.to_feather(tmp_path / "a.feather", chunksize=16)
    for name in "a.parquet", "a.feather":
        assert load(tmp_path / name)[1] == frame.reset_index().to_dict("list")


@pytest.mark.parametrize("far", [1, 10**4])
@pytest.mark.parametrize("zone", [None, "UTC"])
def test_arrow_spells_times_as_numpy_does(zone, far):
    counts = np.random.default_rng(0).integers(-(10**9), 10**9, 500) * far
    arrays = [
        pa.array([*counts.tolist(), None], pa.timestamp(u, zone)) for u in ("s", "ms", "us", "ns")
    ]
    for array in *arrays, pa.array((counts // 10**5).astype(np.int32), pa.date32()):
        plain = conversion.plain_array(array, None)
        if far == 1 or plain is not None:
            assert plain.to_pylist() == conversion.convert(array, None, None).values()


def test_periods_are_kept_as_pandas_spells_them(tmp_path):
    pd = pytest.importorskip("pandas")
    frame = pd.DataFrame({"at": pd.PeriodIndex(["2020Q1", None, "2021Q3"], freq="Q")})
    frame.to_parquet(tmp_path / "a.parquet")
    assert load(tmp_path / "a.parquet") == ({"at": "utf8?"}, {"at": ["2020Q1", None, "2021Q3"]})


@pytest.mark.parametrize("workers", [0, 3])
@pytest.mark.parametrize("statistics", [True, False])
def test_late_gaps_are_found_with_or_without_statistics(tmp_path, statistics, workers):
    count = 150_000
    columns = {
        "n": [*range(count - 1), None],
        "text": [str(n) for n in range(count)],
        "tokens": [[n] * (n % 3 + 1) for n in range(count)],
    }
    options = {"row_group_size": 140_000, "write_statistics": statistics}
    parquet.write_table(pa.table(columns), source := tmp_path / "a.parquet", **options)

    def interrupt(done, total):
        if total and done > 1000:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        import_data(source, tmp_path / "out", workers=workers, progress=interrupt)
    found = import_data(source, tmp_path / "out", workers=workers)
    assert 0 < found.written < count
    assert found.spec == {"n": "int?", "text": "utf8", "tokens": "array"}
    assert pa.table(granular.open(tmp_path / "out")).to_pydict() == columns


def test_large_integers_beside_lists_of_floats_stay_as_they_are(tmp_path):
    (source := tmp_path / "in").mkdir()
    files = [[1]] * 500 + [[2**53 + 1]], [[0.5]]
    for at, lists in enumerate(files):
        parquet.write_table(pa.table({"x": lists}), source / f"{at}.parquet", row_group_size=100)
    assert import_data(source, tmp_path / "out").spec == {"x": "array?"}
    with granular.Loader(granular.open(tmp_path / "out"), 502, workers=0) as loader:
        assert [row.tolist() for row in next(loader)["x"]] == files[0] + files[1]


def test_a_late_text_that_stands_for_a_missing_value(tmp_path):
    parquet.write_table(pa.table({"x": ["a"] * 500 + ["NA"]}), tmp_path / "a.parquet")
    spec, columns = load(tmp_path / "a.parquet", missing=["NA"])
    assert (spec, columns["x"][-2:]) == ({"x": "utf8?"}, ["a", None])


def test_text_that_is_not_utf8_is_refused(tmp_path):
    texts = pa.array([b"a"] * 500 + [b"\xff"]).view(pa.string())
    parquet.write_table(pa.table({"x": texts}), tmp_path / "a.parquet")
    with pytest.raises(ValueError, match=r"a\.parquet: cannot read it.*utf-8"):
        load(tmp_path / "a.parquet")


def test_a_delta_table_is_refused(tmp_path):
    for folder in "_delta_log", "year=1":
        (tmp_path / "table" / folder).mkdir(parents=True)
    parquet.write_table(pa.table({"x": [1]}), tmp_path / "table" / "year=1" / "a.parquet")
    with pytest.raises(ValueError, match="is a Delta table"):
        load(tmp_path / "table")


@pytest.mark.parametrize("saved", [False, True])
def test_hugging_faces_features(picture, saved, datasets, tmp_path):
    soundfile = pytest.importorskip("soundfile")
    soundfile.write(sound := io.BytesIO(), np.zeros(80, np.int16), 8000, format="FLAC")
    images, grids = [picture("JPEG"), picture("PNG"), None], np.ones((3, 2, 2), np.float32)
    features = {
        "image": datasets.Image(),
        "frames": datasets.List(datasets.Image()),
        "label": datasets.ClassLabel(names=["dog", "cat"]),
        "grid": datasets.Array2D((None, 2), "float32"),
        "audio": datasets.Value("binary"),
    }
    columns = {
        "image": [data and {"bytes": data, "path": "a.jpg"} for data in images],
        "frames": [[{"bytes": images[1], "path": None}]] * 3,
        "label": [1, 0, -1],
        "grid": list(grids),
        "audio": [sound.getvalue()] * 3,
    }
    table = datasets.Dataset.from_dict(columns, datasets.Features(features))
    table = table.cast_column("audio", datasets.Audio(decode=False))
    if saved:
        table.save_to_disk(source := tmp_path / "saved", num_shards=2)
        write_stream(pa.table({"stale": [1]}), source / "cache-1.arrow")
    else:
        table.to_parquet(source := tmp_path / "a.parquet")
    spec, found = load(source, raw=["image", "audio"])
    assert [spec[key] for key in columns] == ["image?", "image[]", "int", "array", "audio"]
    columns |= {"image": images, "frames": [images[1:2]] * 3}
    columns |= {"image_path": ["a.jpg", "a.jpg", None], "label_name": ["cat", "dog", None]}
    assert exact(found) == exact(columns)


def test_a_dataset_dict_keeps_its_splits_apart(datasets, tmp_path):
    splits = {name: datasets.Dataset.from_dict({"n": [n]}) for n, name in enumerate("ba")}
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "saved")
    assert load(tmp_path / "saved")[1] == {"n": [0, 1], "split": ["b", "a"]}
    (tmp_path / "saved" / "dataset_dict.json").write_text(json.dumps({"splits": ["../saved/a"]}))
    with pytest.raises(ValueError, match="not in its folder"):
        load(tmp_path / "saved")


@pytest.mark.parametrize("name", ["../outside.png", "{}/outside.png"])
def test_a_path_in_a_row_stays_within_the_source(picture, name, datasets, tmp_path):
    (source := tmp_path / "source").mkdir()
    for path in source / "inside.png", tmp_path / "outside.png":
        path.write_bytes(picture("PNG"))

    def write(name):
        table = datasets.Dataset.from_dict({"n": [1], "image": [name]})
        table = table.cast_column("image", datasets.Image())
        table.to_parquet(source / "a.parquet", batch_size=1)

    write("inside.png")
    assert load(source, raw=["image"])[1]["image"] == [picture("PNG")]
    write(name.format(tmp_path))
    with pytest.raises(ValueError, match=r"outside the source's folder.*--media-root"):
        import_data(source, tmp_path / "refused")
    assert not (tmp_path / "refused").exists()
    assert load(source, keys=["n"])[1] == {"n": [1]}
    assert load(source, raw=["image"], media_root=tmp_path)[1]["image"] == [picture("PNG")]
