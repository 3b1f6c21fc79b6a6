"""Choosing a storage back end, and adding one."""

import pytest

from bagfile import BagReader, as_path, paths
from bagfile.storage import Storage, read_file, storage_of


@pytest.mark.parametrize("version", [None, 2])
def test_a_back_end_is_a_path_class_and_one_line(
    tmp_path, own_path, write, make_records, monkeypatch, version
):
    monkeypatch.setitem(paths._BACK_ENDS, "toy", lambda url: own_path(tmp_path / url[6:]))
    records = make_records(900)
    reader = BagReader(write("toy://a/x.bag", records, version=version))
    assert reader[:] == BagReader(tmp_path / "a/x.bag")[:] == records


def test_a_path_may_name_a_storage_of_its_own(tmp_path, own_path):
    class Quicker(Storage):
        def read_file(self, path):
            return b"in one request"

    path = own_path(tmp_path / "x")
    path.storage = "something else"
    assert read_file(path) is None
    path.storage = Quicker()
    assert storage_of(as_path(path)) is path.storage and read_file(path) == b"in one request"
