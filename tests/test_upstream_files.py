"""Files written by Granular's releases and by bagz give the values that were written."""

import contextlib
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import granular

FILES = Path(__file__).resolve().parents[2] / "shared" / "data" / "upstream"
pytestmark = pytest.mark.skipif(not FILES.is_dir(), reason="upstream's files are not at hand")


def cases(kind):
    for path in sorted(FILES.glob("*/expected.json")):
        for name, expected in json.loads(path.read_bytes()).get(kind, {}).items():
            yield pytest.param(path.parent / name, expected, id=f"{path.parent.name}/{name}")


def check(found, expected):
    if isinstance(expected, list):
        assert type(found) is list
        for pair in zip(found, expected, strict=True):
            check(*pair)
    elif not isinstance(expected, dict):
        assert (type(found), found) == (type(expected), expected)
    elif "$bytes" in expected:
        assert (type(found), found.hex()) == (bytes, expected["$bytes"])
    elif "$array" in expected or "$lossy" in expected:
        assert (found.dtype.str, list(found.shape)) == (expected["dtype"], expected["shape"])
        if "$lossy" in expected:
            assert abs(found.mean() - expected["$lossy"]) <= 3
        else:
            values = np.array(expected["$array"], expected["dtype"]).reshape(expected["shape"])
            np.testing.assert_array_equal(found, values)
    else:
        assert found.keys() == expected.keys()
        for key in expected:
            check(found[key], expected[key])


@pytest.mark.parametrize(("path", "expected"), list(cases("bags")))
def test_bags(path, expected):
    reader = granular.BagReader(path, layout="tail" if expected.get("ambiguous") else None)
    check(reader[:], expected["records"])
    check([reader[index] for index in range(len(reader))], expected["records"])


@pytest.mark.parametrize(("path", "expected"), list(cases("datasets")))
def test_datasets(path, expected):
    with (
        pytest.warns(match="different numbers") if path.name == "torn" else contextlib.nullcontext()
    ):
        reader = granular.open(path)
    datapoints = expected["datapoints"]
    assert reader.spec == expected["spec"]
    check(list(reader), datapoints)
    check(reader[:], {key: [row[key] for row in datapoints] for key in reader.spec})
    for key, column in reader.take(range(len(reader))).items():
        numbers = isinstance(column, np.ndarray) and column.ndim == 1
        check(column.tolist() if numbers else list(column), [row[key] for row in datapoints])


@pytest.mark.parametrize(("path", "expected"), list(cases("datasets")))
def test_a_writer_extends_each_or_leaves_it_untouched(tmp_path, path, expected):
    def contents():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    copy = shutil.copytree(path, tmp_path / "copy", copy_function=shutil.copyfile)
    for folder in copy, *copy.glob("*/"):
        folder.chmod(0o755)
    stored, before = list(granular.open(copy, None, strict=False)), contents()
    kind = granular.ShardedDatasetWriter if expected["shard_lengths"] else granular.DatasetWriter
    try:
        with kind(copy, expected["spec"], None, append=True, repair=path.name == "torn") as writer:
            writer.extend(stored)
    except ValueError as error:
        assert "before 0.20" in str(error) and contents() == before
    else:
        check(list(granular.open(copy)), expected["datapoints"] * 2)


def test_stray_indexes_hide_nothing(tmp_path):
    copy = shutil.copytree(
        FILES / "0.21.0" / "skipped", tmp_path / "copy", copy_function=shutil.copyfile
    )
    copy.chmod(0o755)
    reader = granular.open(FILES / "0.21.0" / "skipped")
    for bag in list(copy.glob("*.bag")):
        bag.with_suffix(".idx").touch()
    assert list(granular.open(copy)) == list(reader)
    with granular.DatasetWriter(copy, reader.spec, append=True) as writer:
        writer.append(reader[0])
    assert list(granular.open(copy)) == [*reader, reader[0]]
