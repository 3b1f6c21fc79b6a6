"""WebDataset tars, as their own tools write them."""

import gzip
import io
import pickle
import shutil
import subprocess

import numpy as np
import pytest

from granular.tools import import_data

PIXELS = np.arange(36, dtype=np.uint8).reshape(3, 4, 3)


def test_tars_from_webdataset_read_as_it_reads_them(load, tmp_path):
    pytest.importorskip("granular_codecs")
    webdataset = pytest.importorskip("webdataset")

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
        "seg.png": "mask",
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
def test_a_tar_of_a_mac_folder(load, make, tmp_path):
    files = {"._a.txt": b"x", "a.cls": b"03\n", "a.txt": b"\xe9", ".DS_Store": b"", "README": b""}
    command = ["tar", "-czf", "../a.tgz", *(f"./{name}" for name in files)]
    subprocess.run(command, cwd=make(tmp_path / "in", files), check=True)
    with pytest.raises(ValueError, match=r"a\.txt in a\.tgz is not utf-8.*--encoding"):
        load(tmp_path / "a.tgz")
    result, reader = load(tmp_path / "a.tgz", encoding="cp1252")
    assert reader[:] == {"__key__": ["./a"], "cls": [3], "txt": ["é"]}
    assert [what for what, _ in result.skipped] == ["2 members of a.tgz", "1 member of a.tgz"]


def test_a_damaged_tar_is_never_a_shorter_one(load, pack, tmp_path):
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
def test_a_tars_faults_are_named(load, pack, names, message, tmp_path):
    if "jpg" in names:
        pytest.importorskip("granular_codecs")
    with pytest.raises(ValueError, match=message):
        load(pack(tmp_path / "a.tar", [(name, b"{") for name in names.split()]))


@pytest.mark.parametrize("text", ['{"a": 1, "a": 2}', f'{{"a": {2**70}}}', '{"a": 1e999}'])
def test_json_in_a_tar_that_would_change_is_refused_before_writing(pack, text, tmp_path):
    source = pack(
        tmp_path / "a.tar", [("0.json", b'\xef\xbb\xbf{"a": 0.1}\r\n'), ("1.json", text.encode())]
    )
    with pytest.raises(ValueError, match=r"1\.json in a\.tar|a\.tar, sample 1"):
        import_data(source, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_pickles_in_a_tar_stay_bytes(load, pack, tmp_path):
    np.save(objects := io.BytesIO(), np.array([{}]))
    files = {"a.npy": objects.getvalue(), "a.pkl": pickle.dumps(1), "a.pth": b"PK"}
    _, reader = load(pack(tmp_path / "a.tar", files.items()))
    assert reader[0] == {"__key__": "a"} | {name[2:]: data for name, data in files.items()}


@pytest.mark.parametrize("suffix", ["bz2", "xz", "zst"])
def test_compressed_shards_are_whole_or_refused(load, pack, tmp_path, suffix):
    library = pytest.importorskip({"xz": "lzma", "zst": "zstandard"}.get(suffix, suffix))
    members = [("a.txt", b"A" * 700), ("README", b"x" * 2000), ("b" * 200 + ".txt", b"B")]
    tar = pack(tmp_path / "a.tar", members).read_bytes()
    content = library.compress(tar[:900]) + library.compress(tar[900:])
    (source := tmp_path / f"a.tar.{suffix}").write_bytes(content)
    assert load(source)[1][:]["txt"] == ["A" * 700, "B"]
    source.write_bytes(content[:-3])
    with pytest.raises(ValueError, match="cut short"):
        load(source)


@pytest.mark.parametrize(("name", "flag"), [("b.json", "broken"), ("__meta__/b.json", "unused")])
def test_members_are_left_out_only_on_request(load, pack, tmp_path, name, flag):
    source = pack(tmp_path / "a.tar", [("a.json", b"1"), (name, b"{")])
    with pytest.raises(ValueError, match=f"--skip-{flag}"):
        load(source)
    found, reader = load(source, **{f"skip_{flag}": True})
    assert (reader[:]["json"], found.skipped_count) == ([1], 1)
