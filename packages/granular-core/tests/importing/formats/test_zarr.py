"""Zarr groups, by rows and by episodes."""

import json
import shutil

import numpy as np
import pytest

PIXELS = np.arange(36, dtype=np.uint8).reshape(3, 4, 3)


@pytest.mark.filterwarnings("ignore:The data type")
@pytest.mark.parametrize("format", [2, 3])
def test_zarr_rows(load, group, format, tmp_path):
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
        assert (result.skipped, reader.attrs[f"{path.name}/version"]) == ([], 1)


@pytest.mark.parametrize("format", [2, 3])
def test_zarr_episodes(load, group, format, tmp_path):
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


@pytest.mark.filterwarnings("ignore:The data type")
def test_zarr_records_become_dicts(load, group, tmp_path):
    records = np.array([(1, 0.5)], [("id", "i4"), ("at", "f4")])
    assert load(group(tmp_path / "a.zarr", 2, {"x": records}))[1][:] == {
        "x": [{"id": 1, "at": 0.5}]
    }


def test_zarr_opens_only_the_metadata_that_was_checked(load, group, tmp_path):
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


def test_zarr_refusals(load, group, tmp_path):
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


def test_attributes_are_kept(load, group, tmp_path):
    source = group(tmp_path / "a.zarr", 3, {"x": np.arange(2)})
    root = pytest.importorskip("zarr").open_group(source, mode="a")
    root.attrs["fps"], root["x"].attrs["unit"] = 30, "m"
    assert load(source)[1].attrs == {"a.zarr": {"fps": 30}, "a.zarr/x": {"unit": "m"}}


def test_arrays_outside_the_rows_are_attributes_or_refused(load, group, make, tmp_path):
    arrays = {"data/x": np.arange(5), "meta/episode_ends": np.array([2, 5]), "meta/K": np.eye(3)}
    source = group(tmp_path / "a", 3, arrays | {"meta/task": np.array([7, 8])})
    assert load(source)[1].attrs["a/meta/K"] == np.eye(3).tolist()
    attrs = load(source, rows=True)[1].attrs
    assert (attrs["a/meta/task"], attrs["a/meta/episode_ends"]) == ([7, 8], [2, 5])
    large = group(tmp_path / "b", 3, arrays | {"meta/map": np.zeros((400, 400))})
    for path, name in (large, "meta/map"), (make(source, {"labels.csv": b"a"}), "labels.csv"):
        with pytest.raises(ValueError, match=f"{name} would be left out.*--skip-unused"):
            load(path)
        assert load(path, skip_unused=True)[0].skipped_count == 1
