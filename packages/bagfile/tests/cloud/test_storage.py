"""The `Storage` of a bucket and of a web server."""

import pytest

from bagfile import as_path
from bagfile.storage import file_size, make_folder, read_file, storage_of, write_file


def test_files_are_written_found_and_read(bucket):
    top = as_path(bucket)
    storage, path = storage_of(top), top / "a/x"
    assert (file_size(path), read_file(path)) == (0, None)
    write_file(path, [b"ab", b"c"])
    assert (file_size(path), read_file(path)) == (3, b"abc")
    assert storage.list_folder(top) == [top / "a"]
    assert storage.is_folder(top / "a") and not storage.is_folder(path)
    assert storage.sizes_below(top) == {"a/x": 3}


def test_a_rivals_change_is_neither_replaced_nor_removed(bucket):
    path = as_path(f"{bucket}/x")
    storage = storage_of(path)
    assert storage.swap(path, None, b"rival")
    assert not storage.swap(path, None, b"ours") and not storage.swap(path, b"old", b"ours")
    storage.remove(path, b"null", old=b"ours")
    assert read_file(path) == b"rival"
    storage.remove(path, b"null", old=b"rival")
    assert read_file(path) == b"null"
    storage.remove(path, b"null")
    assert read_file(path) is None


def test_objects_too_large_to_copy_are_moved_too(bucket, monkeypatch):
    monkeypatch.setattr("bagfile.cloud.storage.MAX_COPY_BYTES", 5)
    top, sizes = as_path(bucket), {"small": 5, "large": 6}
    storage = storage_of(top)
    for name, size in sizes.items():
        write_file(top / "a" / name, [bytes(size)])
    storage.move([(top / "a" / name, top / "b" / name, size) for name, size in sizes.items()])
    storage.remove_folder(top / "a")
    assert storage.sizes_below(top) == {"b/small": 5, "b/large": 6}


def test_a_web_server_is_asked_for_no_listing_lock_or_write(proxy):
    folder = as_path(f"{proxy.url}/a")
    storage = storage_of(folder)
    assert (storage.list_folder(folder), storage.is_folder(folder)) == ([], False)
    assert not storage.is_locked(folder / "lock")
    with pytest.raises(PermissionError, match="s3://"):
        make_folder(folder)
    assert not proxy.requests
