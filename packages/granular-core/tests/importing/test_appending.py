import gzip
import json
import random

import numpy as np
import pytest

import granular
from granular.tools import import_data


def lines(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def append(source, out, **options):
    return import_data(source, out, workers=0, append=True, **options)


def stored(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_growing_folder_gives_each_row_once(tmp_path):
    rng, rows, out = random.Random(0), [], tmp_path / "out"
    for day in range(5):
        new = [{"n": len(rows) + n, "text": "x" * n} for n in range(rng.randint(1, 9))]
        lines(tmp_path / f"logs/{rng.random()}-{day}.jsonl", new)
        assert append(tmp_path / "logs", out, shardlen=None if day else 4).written == len(new)
        rows += new
        assert list(granular.open(out)) == rows
    assert len(list(out.iterdir())) == -(-len(rows) // 4)
    before = stored(out)
    assert append((tmp_path / "logs").rename(tmp_path / "moved"), out).written == 0
    assert stored(out) == before


def test_files_of_one_name_and_content_each_count(tmp_path):
    for day in "ab":
        lines(tmp_path / f"logs/{day}/x.jsonl", [{"n": 1}])
        append(tmp_path / "logs", tmp_path / "out")
    assert granular.open(tmp_path / "out")[:] == {"n": [1, 1]}


def test_a_file_that_has_grown_is_refused(tmp_path):
    append(lines(tmp_path / "a.jsonl", [{"n": 1}]), tmp_path / "out")
    with pytest.raises(ValueError, match=r"a\.jsonl has changed since"):
        append(lines(tmp_path / "a.jsonl", [{"n": 1}, {"n": 2}]), tmp_path / "out")


def test_without_append_the_refusal_names_it(tmp_path):
    append(lines(tmp_path / "a.jsonl", [{"n": 1}]), tmp_path / "out")
    with pytest.raises(FileExistsError, match="--append"):
        import_data(lines(tmp_path / "b.jsonl", [{"n": 2}]), tmp_path / "out")


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ([0.5], [2]),
        ([1, None], [None]),
        ([1, None], [2]),
        ([[0.5]], [[1, 2], []]),
        ([[[1, 2]]], [[]]),
        ([["a"]], [[]]),
        ([1, "a"], [[1, 2], [3]]),
        ([{"a": 1}], [{"a": 2}]),
    ],
)
def test_new_values_take_the_stored_type(tmp_path, old, new):
    """The oracle is an import of both files at once."""
    files = [
        lines(tmp_path / f"{n}.jsonl", [{"x": x} for x in xs]) for n, xs in enumerate([old, new])
    ]
    for file in files:
        append(file, tmp_path / "out")
    import_data(files, tmp_path / "whole", workers=0)
    ours, whole = granular.open(tmp_path / "out"), granular.open(tmp_path / "whole")
    assert ours.spec == whole.spec
    assert repr(list(ours)) == repr(list(whole))


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ({"x": 1}, {"x": 0.5}, r"'x' is int .* but float .*b\.jsonl, line 1"),
        ({"x": 0.5}, {"x": 2**60 + 1}, "is float"),
        ({"x": "a"}, {"x": 1}, "is utf8"),
        ({"x": 1}, {"x": None}, "is int"),
        ({"x": [1]}, {"x": [0.5]}, "of int64"),
        ({"x": [1]}, {"x": [True]}, "of bool"),
        ({"x": [0.5]}, {"x": [2**60 + 1]}, "of float64"),
        ({"x": [1]}, {"x": [[1]]}, "1 axes"),
        ({"x": {"a": 1}}, {"x": {"b": 1}}, "another form"),
        ({"x": 1}, {"x": 1, "y": 1}, "'y', which .* lacks"),
        ({"x": 1, "y": 1}, {"x": 1}, "lack the column 'y'"),
    ],
)
def test_values_that_do_not_fit_change_nothing(tmp_path, old, new, words):
    append(lines(tmp_path / "a.jsonl", [old]), out := tmp_path / "out")
    before = stored(out)
    with pytest.raises(ValueError, match=words):
        append(lines(tmp_path / "b.jsonl", [new]), out)
    assert stored(out) == before


def test_cells_are_read_as_the_first_files_were(tmp_path):
    (tmp_path / "a.csv").write_text("zip,n,id,other\n00123,NA,007,a\n10115,1,8,b\n")
    (tmp_path / "b.csv").write_text("id,n,zip,other\n009,NA,20095,c\n")
    options = {"missing": ["NA"], "types": {"id": "int"}, "keys": ["zip", "n", "id"]}
    append(tmp_path / "a.csv", tmp_path / "out", **options)
    append(tmp_path / "b.csv", tmp_path / "out")
    assert granular.open(tmp_path / "out")[2] == {"id": 9, "n": None, "zip": "20095"}


def test_splits_stay_apart(tmp_path):
    files = [lines(tmp_path / f"{name}.jsonl", [{"x": name}]) for name in ("train", "test", "dev")]
    append(files[:2], tmp_path / "out")
    append(files[2], tmp_path / "out")
    assert granular.open(tmp_path / "out")[:]["split"] == ["train", "test", "dev"]
    append(files[0], tmp_path / "one")
    with pytest.raises(ValueError, match=r"'split', which .* lacks"):
        append(files[1], tmp_path / "one")


def test_new_pictures_keep_their_classes(tmp_path, make, picture):
    tmp_path /= "below"  # A folder named `test_...` would pass for a split, and lend its classes.
    png, out = picture("PNG"), tmp_path / "out"
    append(make(tmp_path / "s", {"cat/1.png": png, "dog/1.png": png}), out)
    assert append(make(tmp_path / "s", {"dog/2.png": png, "elk/1.png": png}), out).written == 2
    reader = granular.open(out)
    assert reader[:]["label"] == [0, 1, 1, 2]
    assert reader.attrs["class_names"] == {"label": ["cat", "dog", "elk"]}
    with pytest.raises(ValueError, match="the label 0 is 'cat'"):
        append(make(tmp_path / "s", {"ant/1.png": png}), out)


def test_arrays_and_narrow_types_of_parquet(tmp_path):
    pa = pytest.importorskip("pyarrow")
    for dtype in "int32", "int16":
        append(pa.table({"x": [np.ones(2, dtype)], "n": np.ones(1, dtype)}), tmp_path / "out")
    reader = granular.open(tmp_path / "out")
    assert [row["x"].dtype for row in reader] == ["int32"] * 2
    assert not reader.attrs["source_types"]
    with pytest.raises(ValueError, match="of int32"):
        append(pa.table({"x": [np.ones(2, "int64")], "n": [1]}), tmp_path / "out")


def test_a_stopped_append_goes_on_before_newer_files(tmp_path):
    def stop(done, total):
        if total:
            raise KeyboardInterrupt

    logs, out = tmp_path / "logs", tmp_path / "out"
    append(lines(logs / "1.jsonl", [{"n": 1}]), out)
    lines(logs / "2.jsonl", [{"n": 2}]), lines(logs / "3.jsonl", [{"n": 3}])
    with pytest.raises(KeyboardInterrupt):
        append(logs, out, progress=stop)
    with pytest.raises(granular.UnfinishedError):
        granular.open(out)
    with pytest.raises(FileExistsError, match="Run that --append again"):
        append(lines(logs / "0.jsonl", [{"n": 4}]), out)
    append(logs, out)
    assert granular.open(out)[:] == {"n": [1, 2, 3, 4]}


def test_rows_that_another_writer_adds_meanwhile_displace_none(tmp_path):
    def intrude(found):
        with granular.ShardedDatasetWriter(out, {"n": "int"}, append=True) as writer:
            writer.append({"n": 2})

    append(lines(tmp_path / "a.jsonl", [{"n": 1}]), out := tmp_path / "out")
    with pytest.raises(ValueError, match="has just changed"):
        append(lines(tmp_path / "b.jsonl", [{"n": 3}]), out, planned=intrude)
    append(tmp_path / "b.jsonl", out)
    assert granular.open(out)[:] == {"n": [1, 2, 3]}


@pytest.mark.parametrize("options", [{"types": {"s": "float?"}}, {"keys": ["x", "s"]}])
def test_new_files_may_lack_a_column_that_earlier_options_name(tmp_path, options):
    append(lines(tmp_path / "a.jsonl", [{"x": 1, "s": 0.5}, {"x": 2}]), tmp_path / "out", **options)
    append(lines(tmp_path / "b.jsonl", [{"x": 3}]), tmp_path / "out")
    assert granular.open(tmp_path / "out")[:] == {"s": [0.5, None, None], "x": [1, 2, 3]}


def test_like_names_keep_their_keys(tmp_path):
    append(lines(tmp_path / "a.jsonl", [{"a/b": 1, "a:b": 10}]), tmp_path / "out")
    append(lines(tmp_path / "b.jsonl", [{"a:b": 20, "a/b": 2}]), tmp_path / "out")
    assert granular.open(tmp_path / "out")[:] == {"a_b": [1, 2], "a_b_2": [10, 20]}


def test_an_empty_file_adds_nothing_until_it_is_filled(tmp_path):
    for name, rows in ("a", [{"n": 1}]), ("b", []), ("b", [{"n": 2}]):
        source = lines(tmp_path / f"logs/{name}.jsonl", rows).parent
        assert append(source, tmp_path / "out").written == len(rows)


@pytest.mark.parametrize("how", ["renamed", "compressed", "moved and grown"])
def test_an_imported_file_is_never_taken_for_a_new_one(tmp_path, how):
    lines(tmp_path / "logs/0.jsonl", [{"n": 0}])
    append(logs := (file := lines(tmp_path / "logs/a.jsonl", [{"n": 1}])).parent, tmp_path / "out")
    if how == "renamed":
        file.rename(logs / "a.1.jsonl")
    elif how == "compressed":
        (logs / "a.jsonl.gz").write_bytes(gzip.compress(file.read_bytes()))
        file.unlink()
    else:
        lines(file, [{"n": 1}, {"n": 2}])
        logs = logs.rename(tmp_path / "moved")
    with pytest.raises(ValueError, match=r"has changed since|has the content of a\.jsonl"):
        append(logs, tmp_path / "out")


def test_a_folder_of_another_split_is_not_merged(tmp_path, make):
    source = make(tmp_path / "s", {"train/a.txt": b"A.", "val/b.txt": b"B."})
    append(source / "train", tmp_path / "out")
    with pytest.raises(ValueError, match="would tell 'val'"):
        append(source / "val", tmp_path / "out")


@pytest.mark.parametrize(
    "more",
    [
        {"a.txt": b"Late."},
        {"metadata.csv": b"file_name,y\na.png,5\nb.png,2\n"},
        {"metadata.csv": b"file_name,y\na.png,1.5\na.png,1.5\nb.png,2\n"},
    ],
)
def test_news_about_an_old_picture_is_not_dropped(tmp_path, make, picture, more):
    files = {"a.png": picture("PNG"), "metadata.csv": b"file_name,y\na.png,1.5\n"}
    append(make(tmp_path / "s", files), out := tmp_path / "out")
    files |= {"b.png": picture("PNG"), "metadata.csv": b"file_name,y\nb.png,2\na.png,1.50\n"}
    assert append(make(tmp_path / "s", files), out).written == 1
    with pytest.raises(ValueError, match=r"caption or metadata of a\.png"):
        append(make(tmp_path / "s", more), out)


def test_exports_keep_their_arrays_and_attributes(tmp_path):
    for n, name in enumerate(["a.parquet", "b.jsonl", "c.parquet"]):
        granular.tools.save([{"x": np.full(2, n, "f4")}], tmp_path / str(n), attrs={"v": n % 2})
        granular.tools.export(tmp_path / str(n), tmp_path / name)
        append(tmp_path / name, tmp_path / "out")
    reader = granular.open(tmp_path / "out")
    assert repr(reader[:]["x"]) == repr([np.full(2, n, "f4") for n in range(3)])
    assert reader.attrs == {"v": 0, "v_2": 1}
