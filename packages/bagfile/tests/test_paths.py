"""Choosing a storage back end, and adding one."""

import io
import pickle

import pytest

from bagfile import BagReader, as_path, paths
from bagfile.storage import Storage, StoragePath, storage_of


class Toy(Storage):
    """A whole back end, which keeps its files in a dict."""

    root = "toy://top"

    def __init__(self):
        self.files = {}

    def exists(self, path):
        return path.key in self.files or bool(self.list_folder(path))

    def list_folder(self, folder):
        prefix = f"{folder.key}/".lstrip("/")
        below = (key.removeprefix(prefix) for key in self.files if key.startswith(prefix))
        return [folder / name for name in sorted({key.partition("/")[0] for key in below})]

    def open(self, path, mode):
        files = self.files

        class Handle(io.BytesIO):
            def write(self, data):
                files[path.key] += data

        if mode == "wb":
            files[path.key] = b""
        return Handle(files[path.key])


@pytest.mark.parametrize("version", [None, 2])
def test_a_back_end_is_one_class_and_one_line(write, make_records, monkeypatch, version):
    top = StoragePath(Toy())
    monkeypatch.setitem(paths._BACK_ENDS, "toy", lambda url: top / url.removeprefix(Toy.root))
    records = make_records(900)
    reader = BagReader(write("toy://top/a/x.bag", records, version=version))
    assert reader[:] == pickle.loads(pickle.dumps(reader))[:] == records
    sizes = storage_of(as_path("toy://top")).sizes_below(top)
    assert sizes == {key: len(content) for key, content in top.storage.files.items()}
    assert [str(path) for path in (top / "a").glob("*.bag")] == ["toy://top/a/x.bag"]
