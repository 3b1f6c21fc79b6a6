"""An import gives all of its source, in a form that loads, or it is refused."""

import bz2
import gzip
import json
import lzma

import pytest

import granular
from granular.importing.formats import _text_files
from granular.tools import import_data

ROW = b'{"n": 1}\n'


@pytest.mark.parametrize(
    ("names", "splits"),
    [
        ("test.jsonl train.jsonl", ["test", "train"]),
        ("mnist_test.csv mnist_train.csv", ["test", "train"]),
        ("evaluation/0.csv extra/0.csv training/0.csv", ["evaluation", None, "training"]),
        ("a-00000-of-00001.jsonl b-00000-of-00001.jsonl", ["a", "b"]),
        ("dev-0.tar train-0.tar", ["dev", "train"]),
        ("contest.csv latest.csv", [None, None]),
        ("train-0.csv train-1.csv", [None, None]),
    ],
)
def test_splits_are_kept(load, make, pack, tmp_path, names, splits):
    files = {name: ROW if "jsonl" in name else b"n\n1\n" for name in names.split()}
    source = make(tmp_path / "train_test", files)
    for path in source.glob("*.tar"):
        pack(path, [("a.cls", b"1")])
    assert [row.get("split") for row in load(source)[1]] == splits
    import_data([source / name for name in files], tmp_path / "named", workers=0)
    assert [row.get("split") for row in granular.open(tmp_path / "named")] == splits


def test_a_table_keeps_its_own_split(load, make, tmp_path):
    source = make(tmp_path / "in", dict.fromkeys(["test.csv", "train.csv"], b"split\nx\n"))
    assert load(source, workers=1)[1][:] == {"split": ["x", "x"], "split_2": ["test", "train"]}


def test_splits_that_are_imported_apart_agree_on_classes(load, make, tmp_path):
    names = "train/ant", "train/dog", "val/cat", "val/dog", "test/unknown"
    make(tmp_path / "in", {f"{name}/a.txt": b"x" for name in names})
    for split, labels in ("train", [0, 2]), ("val", [1, 2]):
        reader = load(tmp_path / "in" / split)[1]
        assert reader[:]["label"] == labels
        assert reader.attrs["class_names"] == {"label": ["ant", "cat", "dog"]}


@pytest.mark.parametrize(
    "name", ["b.jsonl.lz4", "b.json", "labels.xml", "notice.zip", "license_plates.txt"]
)
def test_data_that_would_be_left_out_stops_the_import(load, make, tmp_path, name):
    clutter = dict.fromkeys(["README.md", "LICENSE", "load.py", "_SUCCESS", "paper.pdf"], b"x")
    source = make(tmp_path / "in", {"a.jsonl": ROW} | clutter)
    assert len(load(source)[1]) == 1
    make(source, {name: ROW})
    with pytest.raises(ValueError, match=f"{name} may hold data.*--skip-unused"):
        load(source)
    assert name in dict(load(source, skip_unused=True)[0].skipped)


@pytest.mark.parametrize("mask", ["masks/a.png", "images/a_mask.png"])
def test_masks_are_no_datapoints(load, make, picture, tmp_path, mask):
    source = make(tmp_path / "in", {"images/a.png": picture("PNG"), mask: picture("GIF")})
    paired = [{"image": picture("PNG"), "mask": picture("GIF"), "path": "images/a.png"}]
    assert list(load(source)[1]) == paired
    make(source, {"metadata.csv": f"file_name,mask_file_name\nimages/a.png,{mask}\n".encode()})
    assert list(load(source)[1]) == paired


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", "5.1,0\n4.9,1\n", "--header 0"),
        ("a.csv", "ann,1990\nbob,1985\n", "--header 0"),
        ("a.csv", "a1.jpg,cat\na2.jpg,dog\n", "--header 0"),
        ("a.csv", "name,\nann,x\nbob,y\n", "may be a title.*--header 2"),
        ("a.csv", "a,b,c\n1,2,3\n4,5", "line 3.*cut short.*--skip-broken"),
        ("a.csv", "version https://git-lfs.github.com/spec/v1\nsize 9\n", "git lfs pull"),
        ("a.json", "version https://git-lfs.github.com/spec/v1\nsize 9\n", "git lfs pull"),
        ("a.json", '{"v": 1, "rows": [{"n": 1}]}', r"--field.*\['rows'\]"),
    ],
)
def test_ambiguous_and_cut_tables_are_refused(load_text, name, text, message):
    with pytest.raises(ValueError, match=message):
        load_text(text, name)


def test_dotted_names_in_a_tar_need_a_choice(load, pack, tmp_path):
    source = pack(tmp_path / "a.tar", [("cat.1.txt", b"x"), ("cat.2.txt", b"y")])
    with pytest.raises(ValueError, match="--key-dot"):
        load(source)
    assert load(source, key_dot="last")[1][:] == {"__key__": ["cat.1", "cat.2"], "txt": ["x", "y"]}
    assert len(load(source, key_dot="first")[1]) == 1


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", "n,x\n1,a\nno,b,c\n2,b\n3"),
        ("a.jsonl", '{"n": 1}\n{"n": "a", "x": ["\\ud83d"]}\n{"n": 2}\n{"n'),
    ],
)
def test_broken_rows_can_be_skipped(load_text, name, text):
    found, columns = load_text(text, name, skip_broken=True, keys=["n", "x"])
    assert (columns["n"], found.spec["n"], found.skipped_count) == ([1, 2], "int", 2)


@pytest.mark.parametrize("suffix", ["gz", "bz2", "xz", "zst"])
def test_compressed_files_are_read_whole_or_refused(load_text, suffix):
    library = {"gz": gzip, "bz2": bz2, "xz": lzma}.get(suffix) or pytest.importorskip("zstandard")
    content = library.compress(ROW * 2) + library.compress(ROW)
    assert load_text(content, f"a.jsonl.{suffix}")[1] == {"n": [1, 1, 1]}
    for damaged in content[:-3], ROW:
        with pytest.raises(ValueError, match="is not a whole"):
            load_text(damaged, f"a.jsonl.{suffix}")


@pytest.mark.parametrize("indent", [None, 2])
def test_rows_that_an_object_wraps(load_text, monkeypatch, indent):
    monkeypatch.setattr(_text_files, "BLOCK", 50)
    rows = [{"n": n} for n in range(40)]
    whole = {"about": {"text": "x" * 300}, "others": rows[:20], "rows": rows, "version": 1.5}
    found, columns = load_text(text := json.dumps(whole, indent=indent), "a.json", field="rows")
    assert (columns, found.skipped_count) == ({"n": list(range(40))}, 3)
    with pytest.raises(ValueError, match="cut short"):
        load_text(text[:-1], "a.json", field="rows")


@pytest.mark.parametrize("block", [1, 1000])
@pytest.mark.parametrize(
    "values",
    [
        [{"a": 1}, {"a": 0.5}],
        [{"a": 1}, {"b": 1}],
        [{"a": {"b": 1}}, {"a": {"b": None}}],
        [{"a": [1]}, {"a": ["x"]}],
        [{"a": 1}, {"a": 2**63}],
        [{"a": 1}, []],
        [{"a": [1]}, {"a": [1, 2]}],
        [{"a": {"b": []}}, {"a": {"b": [0.5]}}],
        [1, "1"],
        [1, 2**63],
        [[1], [2**70]],
        [[[1], [2]], [[1], []]],
    ],
)
def test_uneven_values_load(load, make, tmp_path, monkeypatch, values, block):
    monkeypatch.setattr(_text_files, "BLOCK", block)
    text = "".join(json.dumps({"x": value}) + "\n" for value in values)
    reader = load(make(tmp_path / "in", {"a.jsonl": text.encode()}))[1]
    with granular.Loader(reader, 2, workers=0) as loader:
        assert next(loader)["x"] == values


def test_even_objects_still_stack_and_empty_lists_keep_their_width(load, make, tmp_path):
    text = b'{"m": {"a": 1}, "boxes": []}\n{"m": {"a": 2}, "boxes": [[1, 2, 3, 4]]}\n'
    found, reader = load(make(tmp_path / "in", {"a.jsonl": text}))
    assert (found.spec["m"], reader[0]["boxes"].shape) == ("msgpack", (0, 4))


def test_lists_whose_type_differs_between_files_load(load, tmp_path):
    pa, pq = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    (source := tmp_path / "in").mkdir()
    lists = [([], pa.null()), ([1], pa.int32()), ([2**40], pa.int64()), ([0.5], pa.float32())]
    for at, (value, kind) in enumerate(lists):
        pq.write_table(pa.table({"x": pa.array([value], pa.list_(kind))}), source / f"{at}.parquet")
    with granular.Loader(load(source)[1], 4, ragged=["x"], workers=0) as loader:
        assert next(loader)["x"].values.tolist() == [1, 2**40, 0.5]


def test_signed_and_unsigned_files_load_together(load, tmp_path):
    pa, pq = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    (source := tmp_path / "in").mkdir()
    pq.write_table(pa.table({"x": [-1]}), source / "0.parquet")
    pq.write_table(pa.table({"x": pa.array([2**63], pa.uint64())}), source / "1.parquet")
    with granular.Loader(load(source)[1], 2, workers=0) as loader:
        assert next(loader)["x"] == [-1, 2**63]


@pytest.mark.parametrize(("ending", "library"), [("gz", "gzip"), ("bz2", "bz2"), ("xz", "lzma")])
def test_a_damaged_later_stream_is_not_the_end_of_a_file(load, make, tmp_path, ending, library):
    """Parallel compressors write a file as many streams."""
    compress, name = pytest.importorskip(library).compress, f"a.jsonl.{ending}"
    first, second = compress(b'{"n": 1}\n' * 20_000) + bytes(4), compress(b'{"n": 2}\n')
    assert load(make(tmp_path / "in", {name: first + second}))[1][-2:] == {"n": [1, 2]}
    for damaged in second[:-5], second[:14] + bytes(8) + second[22:], b"?" + second[1:]:
        with pytest.raises(ValueError, match="is not a whole"):
            load(make(tmp_path / "in", {name: first + damaged}))
