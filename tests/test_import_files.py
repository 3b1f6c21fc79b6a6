"""WebDataset tars, folders of files and Zarr groups, as their own tools write them."""

import base64
import contextlib
import gzip
import io
import json
import os
import pickle
import shutil
import subprocess
import tarfile

import numpy as np
import pandas as pd
import pytest
import soundfile
import zarr
from PIL import Image

import granular
from granular.tools import export, import_data

PIXELS = np.arange(36, dtype=np.uint8).reshape(3, 4, 3)
RAW = granular.decoders | dict.fromkeys(["image", "audio", "video"], bytes)


def load(source, **options):
    target = source.parent / f"out{len(list(source.parent.iterdir()))}"
    result = import_data(source, target, **{"workers": 0} | options)
    return result, granular.open(target, RAW)


def picture(format):
    Image.fromarray(PIXELS).save(file := io.BytesIO(), format)
    return file.getvalue()


def make(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def pack(path, files):
    with tarfile.open(path, "w") as tar:
        for name, content in files:
            (member := tarfile.TarInfo(name)).size = len(content)
            tar.addfile(member, io.BytesIO(content))
    return path


def test_tars_from_webdataset_read_as_it_reads_them(tmp_path):
    import webdataset

    (tmp_path / "shards").mkdir()
    paths = [str(tmp_path / "shards" / name) for name in ("2.tar", "10.TAR.gz")]
    for n, path in enumerate(paths):
        with webdataset.TarWriter(path) as writer:
            sample = {"jpg": PIXELS, "seg.PNG": PIXELS, "cls": n, "pyd": {1}, "npy": PIXELS}
            writer.write({"__key__": f"v1.0/{n}", "json": {"a": [2**60, None]}, **sample})
            writer.write({"__key__": f"b{n}", "txt": "größe\r\n", "id": b"007", **sample})
    result, reader = load(tmp_path / "shards", workers=1)
    assert result.spec == {
        "__key__": "utf8",
        "jpg": "image",
        "seg.png": "image",
        "cls": "int",
        "pyd": "bytes",
        "npy": "array",
        "json": "msgpack?",
        "txt": "utf8?",
        "id": "utf8?",
    }
    samples = list(webdataset.WebDataset(paths, shardshuffle=False))
    for key in "__key__", "jpg", "seg.png", "pyd":
        assert reader[:][key] == [sample[key] for sample in samples]
    assert reader[:]["cls"] == [0, 0, 1, 1] and np.array_equal(reader[3]["npy"], PIXELS)
    assert reader[:2]["json"] == [{"a": [2**60, None]}, None]
    assert reader[:2]["txt"] == [None, "größe\r\n"] and reader[1]["id"] == "007"


@pytest.mark.skipif(not shutil.which("tar"), reason="needs tar")
def test_a_tar_of_a_mac_folder(tmp_path):
    files = {"._a.txt": b"x", "a.cls": b"03\n", "a.txt": b"\xe9", ".DS_Store": b"", "README": b""}
    command = ["tar", "-czf", "../a.tgz", *(f"./{name}" for name in files)]
    subprocess.run(command, cwd=make(tmp_path / "in", files), check=True)
    with pytest.raises(ValueError, match=r"a\.txt in a\.tgz is not utf-8.*--encoding"):
        load(tmp_path / "a.tgz")
    result, reader = load(tmp_path / "a.tgz", encoding="cp1252")
    assert reader[:] == {"__key__": ["./a"], "cls": [3], "txt": ["é"]}
    assert [what for what, _ in result.skipped] == ["2 members of a.tgz", "1 member of a.tgz"]


def test_a_damaged_tar_is_never_a_shorter_one(tmp_path):
    whole = pack(tmp_path / "a.tar", [(f"{n}.bin", bytes([n + 1]) * 600) for n in range(3)])
    whole = whole.read_bytes()
    damaged = [whole[:size] for size in (0, 100, 700, 1200, 1536, 1600, 4608)]
    damaged += [whole[:1536] + b"x" + whole[1537:], gzip.compress(whole)[:-4]]
    for content in damaged:
        (tmp_path / "a.tar").write_bytes(content)
        with pytest.raises(ValueError, match=r"a\.tar: cannot read it as a tar"):
            load(tmp_path / "a.tar")
    (tmp_path / "a.tar").write_bytes(whole * 2)
    assert load(tmp_path / "a.tar")[1][:]["__key__"] == list("012012")


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("a.txt b.txt a.cls", "--sort=name"),
        ("a.txt a.TXT", "a.txt twice"),
        ("a.json", r"a\.json in a\.tar"),
        ("a.jpg", r"a\.tar, sample a"),
    ],
)
def test_a_tars_faults_are_named(names, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        load(pack(tmp_path / "a.tar", [(name, b"{") for name in names.split()]))


@pytest.mark.parametrize("text", ['{"a": 1, "a": 2}', f'{{"a": {2**70}}}', '{"a": 1e999}'])
def test_json_in_a_tar_that_would_change_is_refused_before_writing(text, tmp_path):
    source = pack(
        tmp_path / "a.tar", [("0.json", b'\xef\xbb\xbf{"a": 0.1}\r\n'), ("1.json", text.encode())]
    )
    with pytest.raises(ValueError, match=r"1\.json in a\.tar|a\.tar, sample 1"):
        import_data(source, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_several_folders_are_each_a_label(tmp_path):
    make(tmp_path, {"dog/1.txt": b"woof", "cat/1.txt": b"meow"})
    import_data([tmp_path / "dog", tmp_path / "cat"], tmp_path / "out")
    assert granular.open(tmp_path / "out")[:] == {
        "text": ["woof", "meow"],
        "path": ["dog/1.txt", "cat/1.txt"],
        "label": [1, 0],
        "label_name": ["dog", "cat"],
    }


def test_pickles_in_a_tar_stay_bytes(tmp_path):
    np.save(objects := io.BytesIO(), np.array([{}]))
    files = {"a.npy": objects.getvalue(), "a.pkl": pickle.dumps(1), "a.pth": b"PK"}
    _, reader = load(pack(tmp_path / "a.tar", files.items()))
    assert reader[0] == {"__key__": "a"} | {name[2:]: data for name, data in files.items()}


def test_a_folder_of_images(tmp_path):
    images = {"cat/2.jpg": picture("PNG"), "cat/10.JPG": picture("JPEG")}
    images |= {"dog/deep/a.gif": picture("GIF"), "e\u0301/b.tif": picture("TIFF")}
    clutter = [".DS_Store", "cat/._2.jpg", "cat/Thumbs.db", "__MACOSX/cat/2.jpg", ".git/a.png"]
    source = make(tmp_path / "in", images | dict.fromkeys([*clutter, "cat/notes.pdf"], b"x"))
    if os.name == "posix":
        (source / "dog" / "loop").symlink_to(source)
    result, reader = load(source)
    assert result.spec == {"image": "image", "path": "utf8", "label": "int", "label_name": "utf8"}
    assert reader[:] == {
        "image": list(images.values()),
        "path": list(images),
        "label": [0, 0, 1, 2],
        "label_name": ["cat", "cat", "dog", "é"],
    }
    assert "cat/notes.pdf" in dict(result.skipped)


@pytest.mark.parametrize("format", ["images", "webdataset", "parquet"])
def test_broken_media_stops_the_import_before_it_writes_or_is_skipped(format, tmp_path):
    good = picture("JPEG")
    files = {f"{n}.jpg": good[:-30] if n in (1, 299) else good + bytes(n) for n in range(301)}
    if format == "images":
        source, key, where = make(tmp_path / "in", files), "image", "1.jpg"
    elif format == "webdataset":
        source, key, where = pack(tmp_path / "a.tar", files.items()), "jpg", "a.tar, sample 1"
    else:
        source, key, where = tmp_path / "a.parquet", "image", "a.parquet, row 2"
        with granular.DatasetWriter(tmp_path / "raw", {key: "image"}, {"image": bytes}) as writer:
            for file in files.values():
                writer.append({key: file})
        export(tmp_path / "raw", source)
    with pytest.raises(ValueError, match=f"^{where}, column '{key}'.*--skip-broken"):
        import_data(source, tmp_path / "out", workers=0)
    assert not (tmp_path / "out").exists()
    assert load(source, types={key: "bytes"})[1][:][key] == list(files.values())

    def interrupt(done, total):
        if total and done < total:
            raise KeyboardInterrupt

    options = {"skip_broken": True, "workers": 0}
    with contextlib.suppress(KeyboardInterrupt):
        import_data(source, tmp_path / "out", progress=interrupt, **options)
    result = import_data(source, tmp_path / "out", **options)
    assert (result.length, result.skipped_count, result.skipped[0].what) == (299, 2, where)
    sound = [file for file in files.values() if file.startswith(good)]
    assert granular.open(tmp_path / "out", RAW)[:][key] == sound


def test_captions_beside_images(tmp_path):
    files = dict.fromkeys(["a.jpg", "b.1.png", "c.png"], picture("PNG"))
    files |= {"a.txt": b"A cat.\r\n", "b.1.TXT": b"007", "README.txt": b"", "LICENSE.txt": b""}
    result, reader = load(source := make(tmp_path / "in", files))
    assert result.spec == {"image": "image", "path": "utf8", "text": "utf8?"}
    assert reader[:]["text"] == ["A cat.\n", "007", None] and result.skipped_count == 2
    assert len(load(source, format="text")[1]) == 4
    # Two sources can have files of one name.
    other = make(tmp_path / "other", {"a.jpg": picture("PNG"), "a.txt": b"A dog."})
    import_data([other, source], tmp_path / "both")
    assert granular.open(tmp_path / "both")[:2]["text"] == ["A dog.", "A cat.\n"]


@pytest.mark.parametrize("format", ["csv", "jsonl", "parquet"])
def test_a_table_of_metadata(format, tmp_path):
    names = ["train/x/a.png", "train/y/b.png", "train/y/c.png", "val/a.png"]
    files = {name: picture("PNG") + name.encode() for name in names}
    source = make(tmp_path / "in", files)
    (tmp_path / "outside.png").write_bytes(picture("PNG"))

    def write(folder, named):
        frame = pd.DataFrame({"file_name": named, "label": range(len(named)), "path": "007"})
        path = source / folder / f"metadata.{format}"
        if format == "jsonl":
            frame.to_json(path, orient="records", lines=True)
        else:
            getattr(frame, f"to_{format}")(path, index=False)

    write("train", ["y\\b.png", "./x/a.png", "x/a.png"])
    write("val", ["a.png"])
    paths = [names[n] for n in (1, 0, 0, 3, 2)]
    assert load(source, workers=1 if format == "csv" else 0)[1][:] == {
        "image": [files[path] for path in paths],
        "path": paths,
        "split": ["train", "train", "train", "val", "train"],
        "label": [0, 1, 2, 0, None],
        "path_2": ["007"] * 4 + [None],
    }
    for name in "gone.png", "../../outside.png", str(tmp_path / "outside.png"):
        write("val", [name])
        with pytest.raises(ValueError, match=r"val/metadata.* not among the files"):
            load(source)


def test_only_a_table_that_names_files_is_joined(tmp_path):
    files = {f"{name}.png": picture("PNG") for name in "abc"} | {"metadata.csv": b'a|"One\nb|2'}
    result, reader = load(make(tmp_path / "in", files))
    assert len(reader) == 3 and result.skipped == [("metadata.csv", "not images")]
    make(tmp_path / "in", {"metadata.jsonl": b'{"file_name": "b.png", "n": 1}'})
    assert load(tmp_path / "in")[1][:]["n"] == [1, None, None]


@pytest.mark.parametrize(
    ("names", "columns"),
    [
        ("a b", {}),
        ("cat/a", {"label": [0], "label_name": ["cat"]}),
        ("a cat/b", {"label": [None, 0], "label_name": [None, "cat"]}),
        ("all/cat/a all/dog/a", {"label": [0, 1], "label_name": ["cat", "dog"]}),
        ("test/a train/a", {"split": ["test", "train"]}),
        (
            "test/a train/cat/a val/cat/a",
            {
                "split": ["test", "train", "val"],
                "label": [None, 0, 0],
                "label_name": [None, "cat", "cat"],
            },
        ),
    ],
)
def test_labels_and_splits(names, columns, tmp_path):
    paths = [f"{name}.txt" for name in names.split()]
    _, reader = load(make(tmp_path / "in", dict.fromkeys(paths, b"\xef\xbb\xbf007\r\n")))
    assert reader[:] == {"text": ["007\n"] * len(paths), "path": paths} | columns


def test_text_in_another_encoding(tmp_path):
    source = make(tmp_path / "in", {"a.TXT": "größe".encode("utf-16")})
    with pytest.raises(ValueError, match=r"a\.TXT is not utf-8.*--encoding"):
        import_data(source, tmp_path / "out")
    import_data(source, tmp_path / "out", encoding="utf-16")
    assert granular.open(tmp_path / "out")[0]["text"] == "größe"


def test_folders_of_audio_and_video(tmp_path):
    sounds, frames = {}, np.zeros((2, 16, 16, 3), np.uint8)
    for format in "FLAC", "MP3", "OGG", "WAV":
        soundfile.write(file := io.BytesIO(), np.zeros(800), 8000, format=format)
        sounds[f"a.{format}"] = file.getvalue()
    clips = {f"a.{name}": granular.encoders[name](frames) for name in ("mp4", "webm")}
    for kind, files in ("audio", sounds), ("video", clips):
        result, reader = load(make(tmp_path / kind, files))
        assert result.spec[kind] == kind and reader[:][kind] == list(files.values())


def group(path, format, arrays):
    root = zarr.open_group(path, mode="w", zarr_format=format)
    for name, values in arrays.items():
        array = root.create_array(name, shape=values.shape, dtype=values.dtype)
        array[...] = values
    return path


@pytest.mark.filterwarnings("ignore:The data type")
@pytest.mark.parametrize("format", [2, 3])
def test_zarr_rows(format, tmp_path):
    arrays = {
        "obs/image": PIXELS,
        "id": np.array([2**64 - 1, 0, 1], np.uint64),
        "name": np.array(["007", "", "é"], "T" if np.__version__ >= "2" else "U"),
        "day": np.arange(3).astype("M8[ns]"),
    }
    source = group(tmp_path / "a.zarr", format, arrays | {"version": np.array(1)})
    archives = [(tmp_path / "flat", "zip", source), (tmp_path / "deep", "zip", tmp_path, "a.zarr")]
    for path in source, *(tmp_path / shutil.make_archive(*archive) for archive in archives):
        result, reader = load(path)
        assert result.spec == {"obs_image": "array", "id": "u64", "name": "utf8", "day": "array"}
        for name, values in arrays.items():
            assert np.array_equal(np.array(reader[:][name.replace("/", "_")], values.dtype), values)
        assert result.skipped[0].what == f"version in {path.name}"


@pytest.mark.parametrize("format", [2, 3])
def test_zarr_episodes(format, tmp_path):
    frames = np.random.default_rng(0).integers(0, 256, (9, 700, 1000), np.uint8)
    arrays = {"data/img": frames, "data/reward": np.arange(9.0), "meta/task": np.arange(4)}
    source = group(tmp_path / "a", format, arrays | {"meta/episode_ends": np.array([2, 2, 8, 9])})
    result, reader = load(source)
    assert result.spec == {"img": "array[]", "reward": "float[]", "meta_task": "int"}
    assert reader[:]["reward"] == [[0, 1], [], [2, 3, 4, 5, 6, 7], [8]]
    assert reader[:]["meta_task"] == [0, 1, 2, 3]
    assert np.array_equal(reader[2, {"img": range(1, 4)}]["img"], frames[3:6])
    assert load(source, rows=True, array=["data/reward"])[1][:] == {"reward": list(range(9))}
    with pytest.raises(ValueError, match="the 3 rows that its episodes have"):
        load(source, episode_ends="meta/task")
    with pytest.raises(ValueError, match="integers that never fall"):
        load(source, episode_ends="data/reward")
    with pytest.raises(ValueError, match="has no array 'ends'"):
        load(source, episode_ends="ends")


@pytest.mark.parametrize("format", ["images", "webdataset", "zarr"])
def test_exports_give_the_values_back(format, tmp_path):
    files = {"cat/a.jpg": picture("JPEG"), "dog/b.gif": picture("GIF")}
    if format == "images":
        source = make(tmp_path / "in", files)
    elif format == "webdataset":
        for name, array in ("dog/b.npy", PIXELS), ("c.npy", np.array(1j)):
            np.save(file := io.BytesIO(), array)
            files[name] = file.getvalue()
        source = pack(tmp_path / "a.tar", files.items())
    else:
        source = group(tmp_path / "in", 3, {"x": PIXELS, "meta/episode_ends": np.array([1, 3])})
    import_data(source, tmp_path / "data")
    export(tmp_path / "data", tmp_path / "back.parquet")
    export(tmp_path / "data", tmp_path / "back.jsonl")
    lines = list(map(json.loads, (tmp_path / "back.jsonl").read_bytes().splitlines()))
    if format == "zarr":
        assert lines == [{"x": PIXELS[:1].tolist()}, {"x": PIXELS[1:].tolist()}]
    else:
        media = [line.get("image") or line.get("jpg") or line["gif"] for line in lines[:2]]
        assert [base64.b64decode(file["base64"]) for file in media] == list(files.values())[:2]
        key, wanted = ("label", 1) if format == "images" else ("npy", PIXELS.tolist())
        assert lines[1][key] == wanted
    first, second = granular.open(tmp_path / "data", RAW), load(tmp_path / "back.parquet")[1]
    for key in first.spec:
        for a, b in zip(first[:][key], second[:][key], strict=True):
            assert np.array_equal(a, b) and np.asarray(a).dtype == np.asarray(b).dtype


@pytest.mark.filterwarnings("ignore:The data type")
def test_zarr_records_become_dicts(tmp_path):
    records = np.array([(1, 0.5)], [("id", "i4"), ("at", "f4")])
    assert load(group(tmp_path / "a.zarr", 2, {"x": records}))[1][:] == {
        "x": [{"id": 1, "at": 0.5}]
    }


def test_zarr_opens_only_the_metadata_that_was_checked(tmp_path):
    source = group(tmp_path / "a.zarr", 2, {"x": np.arange(3)})
    plain = json.loads((source / "x" / ".zarray").read_text())
    (source / "x" / "zarr.json").write_text(json.dumps(plain))
    (source / "x" / ".zarray").write_text(json.dumps(plain | {"filters": [{"id": "pickle"}]}))
    assert load(source)[1][:] == {"x": [0, 1, 2]}
    source = group(tmp_path / "b.zarr", 3, {"x": np.arange(3)})
    metadata = json.loads((source / "x" / "zarr.json").read_text())
    metadata["codecs"].append({"id": "zstd", "name": "numcodecs.pickle"})
    (source / "x" / "zarr.json").write_text(json.dumps(metadata))
    with pytest.raises(ValueError, match=r"uses the codec 'numcodecs\.pickle'"):
        load(source)


def test_zarr_refusals(tmp_path):
    source = group(tmp_path / "a.zarr", 2, {"x": np.arange(1, 4), "y": np.arange(1, 3)})
    with pytest.raises(ValueError, match=r"one length, but has: x \(3,\), y \(2,\)"):
        load(source)
    metadata = json.loads((source / "y" / ".zarray").read_text())
    (source / "y" / ".zarray").write_text(json.dumps(metadata | {"filters": [{"id": "pickle"}]}))
    with pytest.raises(ValueError, match="'y' uses the codec 'pickle'"):
        load(source, array=["y"])
    assert load(source, array=["x"])[1][:] == {"x": [1, 2, 3]}
    for name, content in ("0", b"cut"), (".zarray", b'{"shape": 3}'):
        (source / "x" / name).write_bytes(content)
        with pytest.raises(ValueError, match=r"a\.zarr: cannot read it as Zarr"):
            load(source, array=["x"])
