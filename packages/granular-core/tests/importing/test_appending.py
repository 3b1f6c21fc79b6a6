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
