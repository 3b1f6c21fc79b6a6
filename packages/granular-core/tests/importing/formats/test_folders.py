"""Folders of media or text, with their labels, captions and tables of metadata."""

import io
import json
import os

import numpy as np
import pytest

import granular
from granular.tools import import_data


def test_a_folder_of_images(load, picture, make, tmp_path):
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


def test_several_folders_are_each_a_label(make, tmp_path):
    make(tmp_path, {"dog/1.txt": b"woof", "cat/1.txt": b"meow"})
    import_data([tmp_path / "dog", tmp_path / "cat"], tmp_path / "out")
    assert granular.open(tmp_path / "out")[:] == {
        "text": ["woof", "meow"],
        "path": ["dog/1.txt", "cat/1.txt"],
        "label": [1, 0],
        "label_name": ["dog", "cat"],
    }


def test_captions_beside_images(load, picture, make, tmp_path):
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
def test_a_table_of_metadata(load, picture, make, format, tmp_path):
    pd = pytest.importorskip("pandas")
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


def test_only_a_table_that_names_files_is_joined(load, picture, make, tmp_path):
    files = {f"{name}.png": picture("PNG") for name in "abc"} | {"metadata.csv": b'a|"One\nb|2'}
    result, reader = load(make(tmp_path / "in", files), skip_unused=True)
    assert len(reader) == 3 and result.skipped == [("metadata.csv", "not images")]
    make(tmp_path / "in", {"metadata.jsonl": b'{"file_name": "b.png", "n": 1}'})
    assert load(tmp_path / "in", skip_unused=True)[1][:]["n"] == [1, None, None]


@pytest.mark.parametrize(
    ("names", "columns"),
    [
        ("a b", {}),
        ("cat/a", {}),
        ("a cat/b dog/b", {"label": [None, 0, 1], "label_name": [None, "cat", "dog"]}),
        ("2/a 10/a", {"label": [2, 10], "label_name": ["2", "10"]}),
        ("bus/a car/a train/a", {"label": [0, 1, 2], "label_name": ["bus", "car", "train"]}),
        ("a test/x/a train/x/a", {"split": [None, "test", "train"]}),
        ("train2017/a val2017/a", {"split": ["train2017", "val2017"]}),
        ("test_1 train_1", {"split": ["test", "train"]}),
        (
            "x/test/a y/train/a",
            {"split": ["test", "train"], "label": [0, 1], "label_name": ["x", "y"]},
        ),
        ("all/cat/a all/dog/a", {"label": [0, 1], "label_name": ["cat", "dog"]}),
        ("test/a train/a", {"split": ["test", "train"]}),
        (
            "test/a train/cat/a val/dog/a",
            {
                "split": ["test", "train", "val"],
                "label": [None, 0, 1],
                "label_name": [None, "cat", "dog"],
            },
        ),
    ],
)
def test_labels_and_splits(load, make, names, columns, tmp_path):
    paths = [f"{name}.txt" for name in names.split()]
    _, reader = load(make(tmp_path / "in", dict.fromkeys(paths, b"\xef\xbb\xbf007\r\n")))
    assert reader[:] == {"text": ["007\n"] * len(paths), "path": paths} | columns


def test_text_in_another_encoding(make, tmp_path):
    source = make(tmp_path / "in", {"a.TXT": "größe".encode("utf-16")})
    with pytest.raises(ValueError, match=r"a\.TXT is not utf-8.*--encoding"):
        import_data(source, tmp_path / "out")
    import_data(source, tmp_path / "out", encoding="utf-16")
    assert granular.open(tmp_path / "out")[0]["text"] == "größe"


def test_folders_of_audio_and_video(load, make, tmp_path):
    pytest.importorskip("granular_codecs")
    soundfile = pytest.importorskip("soundfile")
    sounds, frames = {}, np.zeros((2, 16, 16, 3), np.uint8)
    for format in "FLAC", "MP3", "OGG", "WAV":
        soundfile.write(file := io.BytesIO(), np.zeros(800), 8000, format=format)
        sounds[f"a.{format}"] = file.getvalue()
    clips = {f"a.{name}": granular.encoders[name](frames) for name in ("mp4", "webm")}
    for kind, files in ("audio", sounds), ("video", clips):
        result, reader = load(make(tmp_path / kind, files))
        assert result.spec[kind] == kind and reader[:][kind] == list(files.values())


def test_a_table_names_files_of_any_kind(load, picture, make, tmp_path):
    soundfile = pytest.importorskip("soundfile")
    soundfile.write(sound := io.BytesIO(), np.zeros(80), 8000, format="WAV")
    files = dict.fromkeys(["1.png", "2.png", "3.png"], picture("PNG")) | {"notes.pdf": b"x"}
    files |= {"a.wav": sound.getvalue(), "t/a.txt": b"Hi.", "a.mid": b"MThd"}
    row = {"cover_file_names": ["1.png", "2.png", "3.png"], "file_name": "a.wav"}
    row |= {"lyrics_file_name": "t/a.txt", "score_file_name": "a.mid", "old_file_name": "x.wav"}
    source = make(tmp_path / "in", files | {"metadata.jsonl": json.dumps(row).encode()})
    found, reader = load(source)
    assert (found.format, found.spec["cover"], len(reader)) == ("audio", "image[]", 1)
    assert reader[0] == {
        "audio": files["a.wav"],
        "cover": [picture("PNG")] * 3,
        "path": "a.wav",
        "lyrics": "Hi.",
        "score": b"MThd",
        "old_file_name": "x.wav",
    }
    with pytest.raises(ValueError, match=r"4\.png would be left out.*--skip-unused"):
        load(make(source, {"4.png": picture("PNG")}))


def test_a_table_of_pairs_needs_no_file_name(load, picture, make, tmp_path):
    files = {"a.png": picture("PNG"), "b.gif": picture("GIF")}
    table = {"metadata.csv": b"input_file_name,output_file_name\na.png,b.gif\n"}
    assert list(load(make(tmp_path / "in", files | table))[1]) == [
        {"input": picture("PNG"), "output": picture("GIF"), "path": "a.png"}
    ]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("csv", b"file_name,n\na.txt,1\nc.txt,x,y\ngone.txt,x\nb.txt,2\n"),
        ("jsonl", b'{"file_name":"a.txt","n":1}\n{"f\n{"n":"x"}\n{"file_name":"b.txt","n":2}\n'),
    ],
)
def test_broken_rows_of_a_table_can_be_skipped(load, make, tmp_path, name, text):
    source = make(tmp_path / "in", {"a.txt": b"A", "b.txt": b"B", f"metadata.{name}": text})
    with pytest.raises(ValueError, match=rf"metadata\.{name}, line [23].*--skip-broken"):
        load(source)
    found, reader = load(source, skip_broken=True)
    assert (reader[:]["n"], found.spec["n"], found.skipped_count) == ([1, 2], "int", 2)


def test_a_missing_first_mask_does_not_make_its_column_text(load, make, picture, tmp_path):
    files = dict.fromkeys(["a.png", "b.png", "m.png"], picture("PNG"))
    table = b"file_name,mask_file_name,old_file_name\na.png,gone.png,a.png\nb.png,m.png,x.png\n"
    source = make(tmp_path / "in", files | {"metadata.csv": table})
    with pytest.raises(ValueError, match=r"line 2: .*'gone\.png'.*--skip-broken"):
        load(source)
    assert list(load(source, skip_broken=True)[1]) == [
        {"image": picture("PNG"), "mask": picture("PNG"), "path": "b.png", "old_file_name": "x.png"}
    ]


def test_an_append_stops_at_a_broken_row(make, tmp_path):
    files = {"1/a.txt": b"A", "1/metadata.csv": b"file_name,n\na.txt,1\n"}
    import_data(make(tmp_path / "in", files), tmp_path / "out")
    files = {"2/b.txt": b"B", "2/metadata.csv": b"file_name,n\nb.txt,2\ngone.txt,3\n"}
    with pytest.raises(ValueError, match=r"gone\.txt"):
        import_data(make(tmp_path / "in", files), tmp_path / "out", append=True)
