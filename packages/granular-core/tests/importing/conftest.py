import io
import json
import os
import subprocess
import sys
import tarfile

import numpy as np
import pytest

import granular
from granular.tools import import_data

PIXELS = np.arange(36, dtype=np.uint8).reshape(3, 4, 3)
RAW = granular.decoders | dict.fromkeys(["image", "mask", "audio", "video"], bytes)


@pytest.fixture
def load():
    """Import a source, and return the findings and a reader that leaves media as bytes."""

    def load(source, **options):
        target = source.parent / f"out{len(list(source.parent.iterdir()))}"
        result = import_data(source, target, **{"workers": 0} | options)
        return result, granular.open(target, RAW)

    return load


def plain(value):
    return value.tolist() if isinstance(value, np.ndarray) else value


@pytest.fixture
def load_text(tmp_path):
    """Import some text, and return the findings and the columns."""

    def load_text(content, name="a.csv", **options):
        source = tmp_path / name
        source.write_bytes(content.encode() if isinstance(content, str) else content)
        dataset = tmp_path / f"out{len(list(tmp_path.iterdir()))}"
        found = import_data(source, dataset, workers=0, **options)
        reader = granular.open(dataset)
        assert (reader.spec, len(reader)) == (found.spec, found.length)
        return found, {key: [plain(row[key]) for row in reader] for key in found.spec}

    return load_text


@pytest.fixture
def picture():
    """Make an image file. Importing one needs granular-codecs."""
    pytest.importorskip("granular_codecs")
    pillow = pytest.importorskip("PIL.Image")

    def picture(format):
        pillow.fromarray(PIXELS).save(file := io.BytesIO(), format)
        return file.getvalue()

    return picture


@pytest.fixture
def make():
    """Write a folder of files."""

    def make(folder, files):
        for name, content in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)
        return folder

    return make


@pytest.fixture
def pack():
    """Write a tar file."""

    def pack(path, files):
        with tarfile.open(path, "w") as tar:
            for name, content in files:
                (member := tarfile.TarInfo(name)).size = len(content)
                tar.addfile(member, io.BytesIO(content))
        return path

    return pack


@pytest.fixture
def group():
    """Write a Zarr group."""

    def group(path, format, arrays):
        root = pytest.importorskip("zarr").open_group(path, mode="w", zarr_format=format)
        for name, values in arrays.items():
            array = root.create_array(name, shape=values.shape, dtype=values.dtype)
            array[...] = values
        return path

    return group


@pytest.fixture
def write_rows():
    """Write a file of JSON Lines."""

    def write_rows(path, count, start=0):
        rows = [
            {"n": n, "words": ["w"] * (n % 3), "text": "x" * (n % 300)} for n in range(start, count)
        ]
        path.parent.mkdir(exist_ok=True)
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        return rows

    return write_rows


@pytest.fixture
def python():
    """Start a script that has no `__main__` guard, and finds plugins in this folder."""

    def python(tmp_path, script, *args, **options):
        (tmp_path / "script.py").write_text(script)
        return subprocess.Popen(
            [sys.executable, "script.py", *args],
            cwd=tmp_path,
            env={**os.environ, "PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            **options,
        )

    return python


@pytest.fixture
def datasets(monkeypatch):
    """Hugging Face's library, with its telemetry and look-ups off."""
    for name in "HF_DATASETS_OFFLINE", "HF_HUB_OFFLINE", "HF_HUB_DISABLE_TELEMETRY", "DO_NOT_TRACK":
        monkeypatch.setenv(name, "1")
    monkeypatch.setenv("HF_HUB_DISABLE_UPDATE_CHECK", "1")
    monkeypatch.setenv("HF_UPDATE_DOWNLOAD_COUNTS", "0")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("NO_GCE_CHECK", "true")
    pytest.importorskip("granular_codecs")
    return pytest.importorskip("datasets")
