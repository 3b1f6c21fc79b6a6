import json

import pytest

import granular
from granular.importing import named_files
from granular.tools import import_data

IMAGE = {"file": "image"}


def manifest(*names):
    return "".join(
        json.dumps({"file": name, "n": n}) + "\n" for n, name in enumerate(names)
    ).encode()


@pytest.fixture
def files(picture):
    return {f"pictures/{n}.{kind}": picture(kind) for n, kind in enumerate(["png", "jpeg", "bmp"])}


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.parquet"])
@pytest.mark.parametrize("whole_folder", [False, True])
def test_names_become_files(tmp_path, make, load, files, name, whole_folder):
    source, names = make(tmp_path / "s", files), [*files, None]
    if name == "a.parquet":
        table = pytest.importorskip("pyarrow").table({"file": names, "n": range(4)})
        pytest.importorskip("pyarrow.parquet").write_table(table, source / name)
    else:
        cells = "".join(f"{each or ''},{n}\r\n" for n, each in enumerate(names)).replace("/", "\\")
        make(
            source, {name: manifest(*names) if name == "a.jsonl" else f"file,n\r\n{cells}".encode()}
        )
    found, reader = load(source if whole_folder else source / name, types=IMAGE, workers=1)
    assert reader[:] == {"file": [*files.values(), None], "n": [0, 1, 2, 3]}
    assert (found.spec["file"], found.skipped, found.notes) == ("image?", [], [])


def test_a_name_is_relative_to_its_own_table(tmp_path, make, picture):
    contents = {"a": picture("png"), "b": picture("bmp")}
    for folder, content in contents.items():
        make(tmp_path / folder, {"x": content, "m.jsonl": manifest("x")})
    import_data([tmp_path / "a/m.jsonl", tmp_path / "b/m.jsonl"], tmp_path / "out", types=IMAGE)
    assert granular.open(tmp_path / "out", None)[:]["file"] == list(contents.values())


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv"])
def test_lists_of_names(tmp_path, make, load, files, name):
    cell = json.dumps(list(files)).replace('"', '""')
    text = manifest(list(files)) if name == "a.jsonl" else f'file,n\n"{cell}",0\n'.encode()
    _, reader = load(make(tmp_path / "s", files | {name: text}), types={"file": "image[]"})
    assert reader[0]["file"] == list(files.values())


@pytest.mark.parametrize("how", ["absolute", "relative", "link"])
def test_other_folders_need_the_media_root(tmp_path, make, load, picture, how):
    secret = make(tmp_path / "s2", {"x.png": picture("png")}) / "x.png"
    name = {"absolute": str(secret), "relative": "../s2/x.png", "link": "y.png"}[how]
    source = make(tmp_path / "s", {"a.jsonl": manifest(name)})
    (source / "y.png").symlink_to(secret)
    with pytest.raises(ValueError, match=r"line 1: column 'file'.*outside.*--media-root"):
        load(source, types=IMAGE)
    assert load(source, types=IMAGE, media_root=secret.parent)[1][0]["file"] == picture("png")


@pytest.mark.parametrize("name", ["gone.png", "cut.png", "pictures", "\0", "x" * 5000])
def test_a_row_without_a_sound_file_is_broken(tmp_path, make, load, files, name):
    more = {"cut.png": files["pictures/0.png"][:40], "a.jsonl": manifest(name, "pictures/0.png")}
    source = make(tmp_path / "s", files | more)
    with pytest.raises(ValueError, match=r"a\.jsonl, line 1.*'file'.*--skip-broken"):
        load(source, types=IMAGE)
    found, reader = load(source, types=IMAGE, skip_broken=True)
    assert (found.spec["file"], found.skipped_count, reader[:]["n"]) == ("image", 1, [1])


def test_few_files_are_in_memory_at_once(tmp_path, make, load, files, monkeypatch):
    monkeypatch.setattr(named_files, "_CHUNK_FILES", 2)
    source, steps = make(tmp_path / "s", files | {"a.jsonl": manifest(*files)}), []
    load(source, types=IMAGE, progress=lambda done, total: total and steps.append(done))
    assert steps == [2, 3]
