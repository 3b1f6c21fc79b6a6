import datetime
import tempfile
from decimal import Decimal

import numpy as np
import pytest

import granular
from granular.tools import import_data

pa = pytest.importorskip("pyarrow")
COLUMNS = {"n": [1, 2], "text": ["007", "b"]}


@pytest.fixture
def load(tmp_path, monkeypatch):
    (spool := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(spool))

    def load(data, **options):
        try:
            import_data(data, tmp_path / "out", **{"workers": 0} | options)
        finally:
            assert not list(spool.glob("granular*"))
        return granular.open(tmp_path / "out")

    return load


@pytest.mark.parametrize(
    "make",
    [
        pa.table,
        pa.record_batch,
        lambda columns: pa.table(columns).to_reader(1),
        lambda columns: pa.table(columns).to_pylist(),
        lambda columns: iter(pa.table(columns).to_pylist()),
        lambda columns: columns | {"n": np.int32(columns["n"])},
        lambda columns: pytest.importorskip("pandas").DataFrame(columns),
        lambda columns: pytest.importorskip("polars").DataFrame(columns),
        lambda columns: pytest.importorskip("duckdb").from_arrow(pa.table(columns)),
    ],
)
def test_each_kind_of_table_gives_its_rows_once(load, make):
    assert load(make(COLUMNS))[:] == COLUMNS
    assert load(make(COLUMNS))[:] == COLUMNS


def test_a_generator_may_reuse_its_dict_and_array(load):
    def rows():
        row = {"x": np.zeros(2, np.float16)}
        for row["n"] in range(40_000):
            row["x"][0] = row["n"] % 7
            yield row

    batch = load(rows(), workers=1).take(range(40_000))
    assert batch["n"].tolist() == list(range(40_000))
    assert batch["x"].dtype == "float16"
    assert batch["x"][:, 0].tolist() == [n % 7 for n in range(40_000)]


def test_objects_in_a_frame_are_not_evened_out(load):
    pandas = pytest.importorskip("pandas")
    columns = {"meta": [{"a": 1}, {"b": 0.5}], "mixed": [1, "1"], "huge": [2**70, None]}
    frame = pandas.DataFrame(columns, pandas.Index([5, 7], name="id"))
    frame[0] = pandas.to_datetime(["2020-01-02", "2020-01-03"]).as_unit("s")
    before = frame.copy()
    times = ["2020-01-02T00:00:00", "2020-01-03T00:00:00"]
    assert load(frame)[:] == columns | {"id": [5, 7], "0": times}
    assert frame.equals(before)


def test_a_hugging_face_dataset_keeps_its_order_splits_and_classes(load, datasets):
    features = datasets.Features({"label": datasets.ClassLabel(names=["a", "b", "c"])})
    whole = datasets.Dataset.from_dict({"label": [0, 1, 2]}, features)
    reader = load(datasets.DatasetDict({"train": whole.select([2, 0]), "x/y": whole.select([1])}))
    assert reader[:] == {
        "label": [2, 0, 1],
        "label_name": ["c", "a", "b"],
        "split": ["train", "train", "x/y"],
    }
    assert reader.attrs["class_names"] == {"label": ["a", "b", "c"]}


@pytest.mark.parametrize("lazy", [False, True])
def test_a_hugging_face_transform_is_applied(load, datasets, lazy):
    def double(batch):
        return {"n": [2 * n for n in batch["n"]]}

    whole = datasets.Dataset.from_dict({"n": [1, 2]})
    if lazy:
        whole = whole.to_iterable_dataset().map(double, batched=True)
    assert load(whole if lazy else whole.with_transform(double))[:] == {"n": [2, 4]}


@pytest.mark.parametrize(
    ("data", "words"),
    [
        ([{"n": 1}, 2], "row 2 is 2, and not a dict"),
        ([{"n": 1}, {"n": lambda: 0}], "row 2: .*Give text"),
        ([{"n": 1}, {"n": range(3)}], "row 2, column 'n'"),
        ({"n": 1}, "put the dict in a list"),
        ({"a": [1], "b": []}, "different lengths"),
        (iter([]), "nothing to import"),
    ],
)
def test_bad_data_is_named(load, data, words):
    with pytest.raises((TypeError, ValueError), match=words):
        load(data)


def test_paths_may_come_from_a_generator(load, tmp_path):
    (tmp_path / "a.csv").write_text("n\n1\n")
    assert load(tmp_path.glob("*.csv"))[:] == {"n": [1]}


def test_objects_import_as_a_typed_column_of_them_does(load, tmp_path):
    moment = datetime.datetime(2020, 1, 2, 3, 4, 5)
    row = {"at": moment, "day": moment.date(), "time": moment.time(), "price": Decimal("1.50")}
    row["span"] = datetime.timedelta(1, 2, 3)
    import_data(pa.Table.from_pylist([row]), tmp_path / "typed", workers=0)
    typed = granular.open(tmp_path / "typed")[0]
    assert load([row | {"inner": row}])[0] == typed | {"inner": typed}


def test_pandas_columns_that_arrow_would_change(load):
    pandas = pytest.importorskip("pandas")
    days = pandas.Series([datetime.date(2020, 1, 1), datetime.datetime(2020, 1, 1, 5)])
    found = load(pandas.DataFrame({"day": days, "time": datetime.time(1, tzinfo=datetime.UTC)}))
    assert found[1] == {"day": "2020-01-01T05:00:00.000000", "time": "01:00:00.000000+00:00"}


def test_equal_tensors_are_the_same_data(load):
    torch = pytest.importorskip("torch")
    for _ in range(2):
        reader = load({"x": torch.ones(3, 2), "y": torch.arange(3)}, append=True)
    assert (reader.spec, reader[:]["y"]) == ({"x": "array", "y": "int"}, [0, 1, 2])


def test_names_of_media_start_from_the_current_folder(load, tmp_path, monkeypatch, picture):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.png").write_bytes(picture("PNG"))
    rows = [{"x": "a.png"}, {"x": tmp_path / "a.png"}, {"x": "NA"}]
    found = load(rows, types={"x": "image"}, missing=["NA"])[:]["x"]
    assert np.array_equal(found[0], found[1]) and found[2] is None


def test_what_is_no_table_is_named(load):
    for data in [(1, 2)], np.ones((2, 2)), pa.chunked_array([[1]]), object():
        with pytest.raises(TypeError, match="an iterable of dicts"):
            load(data)
    with pytest.raises(TypeError, match=r"tools\.save"):
        load(load(COLUMNS))
